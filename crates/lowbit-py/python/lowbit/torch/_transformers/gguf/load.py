"""Runs a GGUF file in a model of `transformers`."""

import logging
import os
from collections import Counter
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn
from transformers.utils.logging import tqdm

import lowbit
from lowbit._native import Checkpoint, resolve_model
from lowbit.torch._devices import device_name
from lowbit.torch._held import Held
from lowbit.torch._matrices import Matrix, find_matrices, install
from lowbit.torch._transformers.config import LowbitConfig
from lowbit.torch._transformers.gguf.config import config_of
from lowbit.torch._transformers.gguf.tensors import Reader, stored_tensors
from lowbit.torch._transformers.model import divide_rope, rotary_embeddings
from lowbit.torch._transformers.quantizer import adopt

logger = logging.getLogger("lowbit")


def load_gguf(
    path: str | os.PathLike[str],
    device: str | torch.device = "cpu",
    dtype: torch.dtype = torch.float32,
    *,
    activations: str = "auto",
    attn_implementation: str | None = None,
) -> Any:
    """A `transformers` model of a GGUF file, whose matrices keep the file's formats.

    `path` may be a name on the hub: `OWNER/NAME`, or `OWNER/NAME:Q4_K_M` to pick among its files. `generate` stops at
    the tokens at which `lowbit run` stops.
    """
    path, device = resolve_gguf(path), torch.device(device)
    checkpoint, file = Checkpoint(path), lowbit.open_gguf(path)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(
            config_of(file), dtype=dtype, attn_implementation=attn_implementation
        )
    reader = Reader(file, model.config)
    weights = _load_weights(model, reader, device, dtype, activations)
    install(model, weights, activations)
    commonest = Counter(weight.packed.format for weight in weights.values()).most_common(1)[0][0]
    config = LowbitConfig(commonest, pure=True, activations=activations)
    for name, rotary in rotary_embeddings(model).items():
        setattr(model.base_model, name, type(rotary)(model.config).to(device))
        if (divisors := reader.rope_divisors()) is not None:
            config.rope_divisors = divisors
            divide_rope(model, divisors)
    for module in model.modules():
        if hasattr(module, "scalar_embed_scale"):
            module.embed_scale = torch.tensor(module.scalar_embed_scale, device=device)
    reader.require_all_used()

    try:
        model.generation_config.eos_token_id = checkpoint.end_tokens() or None
    except (ValueError, NotImplementedError) as error:
        logger.warning("lowbit: generate will stop only at the file's stated EOS, since its tokenizer fails: %s", error)
    for module in model.modules():
        # Loading an adapter would otherwise fill them with new values.
        module._is_hf_initialized = True
    adopt(model, config)
    return model.eval()


def resolve_gguf(model: str | os.PathLike[str]) -> Path:
    # The delay hides the bar when there is nothing to fetch.
    with tqdm(desc=f"Fetching {model}", unit="B", unit_scale=True, delay=1) as bar:
        shown = 0

        def report(fetched: int, total: int) -> None:
            nonlocal shown
            bar.total = total
            bar.update(fetched - shown)
            shown = fetched

        path = resolve_model(model, report)
    if path.is_dir():
        raise ValueError(
            f"{model} is a model's folder and no GGUF file; load it with from_pretrained and a LowbitConfig"
        )
    return path


def _load_weights(
    model: Any, reader: Reader, device: torch.device, dtype: torch.dtype, activations: str
) -> dict[Matrix, Held[Any]]:
    """Sets the model's dense parameters, and gives the weights for its matrices."""
    matrices = {matrix.name: matrix for matrix in find_matrices(model)}
    for matrix in matrices.values():
        # llama.cpp adds any bias that it finds.
        if getattr(matrix.module, "bias", True) is None and f"{matrix.module_name}.bias" in reader:
            matrix.module.bias = nn.Parameter(matrix.parameter.new_empty(matrix.shape[0]))

    weights: dict[Matrix, Held[Any]] = {}
    for name, tensor in stored_tensors(model):
        if name in matrices:
            matrix = matrices[name]
            format, blocks = reader.format(name, matrix.shape), reader.blocks(name, matrix.shape)
            kind = lowbit.Experts if matrix.is_stack else lowbit.Weight
            packed = kind.from_blocks(blocks, format, matrix.shape, device_name(device))
            weights[matrix] = matrix.hold(packed, dtype, activations)
        else:
            values = torch.from_numpy(reader.values(name, tensor.shape)).to(device, tensor.dtype)
            if isinstance(tensor, nn.Parameter):
                values = nn.Parameter(values, requires_grad=False)
            module, _, attribute = name.rpartition(".")
            setattr(model.get_submodule(module), attribute, values)
    for target, source in model.all_tied_weights_keys.items():
        weights[matrices[target]] = weights[matrices[source]]
    return weights
