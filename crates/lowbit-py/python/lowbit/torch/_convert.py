"""Quantizing a model that is in memory."""

import dataclasses
from collections.abc import Iterable
from typing import Any, TypeVar

from torch import nn

from lowbit._native import block_len
from lowbit.torch import _peft, _transformers
from lowbit.torch._held import Held
from lowbit.torch._matrices import Matrix, find_matrices, install

_Model = TypeVar("_Model", bound=nn.Module)


def quantize_model(
    model: _Model,
    format: str,
    *,
    fallback: str = "q8_0",
    skip: Iterable[str] = ("lm_head", "*.lm_head"),
    activations: str = "auto",
) -> _Model:
    """Quantizes each `nn.Linear`, and each `Conv1D` and stack of experts of `transformers`, and returns the model.

    A layer whose inputs are no whole number of the format's blocks takes `fallback`, or failing that stays as it is.
    So do PEFT's adapters, layers that have forward hooks, and those whose full dotted names match a glob of `skip`. If
    one layer cannot be encoded, none is replaced.
    """
    blocks = [(name, block_len(name)) for name in (format, fallback)]
    patterns = [skip] if isinstance(skip, str) else list(skip)
    adapters = _peft.adapter_modules(model)
    encoded: dict[tuple[nn.Module, str], Held[Any]] = {}
    weights: dict[Matrix, Held[Any]] = {}
    for matrix in find_matrices(model):
        if (
            matrix.is_embedding
            or matrix.module in adapters
            or _is_hooked(matrix.module)
            or _is_skipped(matrix, patterns)
        ):
            continue
        if not matrix.module_name:
            raise ValueError("the model is itself a layer; use QuantLinear.from_linear")
        fitting = next((candidate for candidate, block in blocks if matrix.shape[-1] % block == 0), None)
        if fitting is None:
            continue
        place = (matrix.module, matrix.attribute)
        if place not in encoded:
            encoded[place] = matrix.encode(matrix.read(), fitting, matrix.storage_device, activations)
        weights[matrix] = encoded[place]
    install(model, weights, activations)
    _peft.revisit(model)
    for module in model.modules():
        # Their fused paths would decode the layers' weights at each call.
        if isinstance(module, nn.TransformerEncoderLayer):
            module.activation_relu_or_gelu = 0
        elif isinstance(module, nn.TransformerEncoder):
            module.use_nested_tensor = False
    if weights and _transformers.IS_AVAILABLE:
        from lowbit.torch._transformers.config import LowbitConfig
        from lowbit.torch._transformers.quantizer import adopt

        adopt(model, LowbitConfig(format, pure=True, skip=patterns, activations=activations))
    return model


def _is_skipped(matrix: Matrix, patterns: list[str]) -> bool:
    """A layer that PEFT has wrapped also answers to the name that it had."""
    unwrapped = dataclasses.replace(matrix, module_name=matrix.module_name.removesuffix(".base_layer"))
    return matrix.matches(patterns) or unwrapped.matches(patterns)


def _is_hooked(module: nn.Module) -> bool:
    """A hook or a replaced `forward` may compute something else. Those of accelerate only move tensors."""
    is_replaced = "forward" in vars(module) and not hasattr(module, "_hf_hook")
    return bool(module._forward_hooks or module._forward_pre_hooks or is_replaced)
