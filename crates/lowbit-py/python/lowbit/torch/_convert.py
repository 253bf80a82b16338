"""Quantizing a model that is in memory."""

from collections.abc import Iterable
from fnmatch import fnmatchcase
from typing import TypeVar

from torch import Tensor, nn

from lowbit._native import block_len
from lowbit.torch._layers import QuantLinear, quantized

_Model = TypeVar("_Model", bound=nn.Module)


def quantize_model(
    model: _Model,
    format: str,
    *,
    fallback: str = "q8_0",
    skip: Iterable[str] = ("lm_head", "*.lm_head"),
    activations: str = "auto",
) -> _Model:
    """Replaces each `nn.Linear` and each `Conv1D` of `transformers` with a `QuantLinear`, and returns the model.

    A layer whose inputs are no whole number of the format's blocks takes `fallback`, or failing that stays as it is.
    So do those that have forward hooks, and those whose full dotted names match a glob of `skip`. If one layer cannot be
    encoded, none is replaced.
    """
    blocks = [(name, block_len(name)) for name in (format, fallback)]
    patterns = [skip] if isinstance(skip, str) else list(skip)
    layers: dict[nn.Module, QuantLinear] = {}
    places: dict[str, QuantLinear] = {}
    for name, module in model.named_modules(remove_duplicate=False):
        matrix = _matrix(module)
        if matrix is None or any(fnmatchcase(name, pattern) for pattern in patterns):
            continue
        if not name:
            raise ValueError("the model is itself a layer; use QuantLinear.from_linear")
        fitting = next((candidate for candidate, block in blocks if matrix.shape[1] % block == 0), None)
        if fitting is None:
            continue
        if module not in layers:
            try:
                weight = quantized(matrix, fitting)
                layers[module] = QuantLinear(weight, getattr(module, "bias", None), activations=activations)
            except ValueError as error:
                raise ValueError(f"{name}: {error}") from None
        places[name] = layers[module].train(module.training)
    for name, layer in places.items():
        model.set_submodule(name, layer)
    for module in model.modules():
        # Their fused paths would read the layers' weights as tensors.
        if isinstance(module, nn.TransformerEncoderLayer):
            module.activation_relu_or_gelu = 0
        elif isinstance(module, nn.TransformerEncoder):
            module.use_nested_tensor = False
    return model


def _matrix(module: nn.Module) -> Tensor | None:
    """A plain layer's weight as `[N, K]`. A subclass, a hook or a replaced `forward` may compute something else."""
    if module._forward_hooks or module._forward_pre_hooks or "forward" in vars(module):
        return None
    if type(module) is nn.Linear:
        return module.weight
    is_conv1d = type(module).__name__ == "Conv1D" and type(module).__module__.startswith("transformers.")
    return module.get_parameter("weight").T if is_conv1d else None
