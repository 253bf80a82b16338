"""Runs a GGUF file in a model of `transformers`."""

import logging
import os
import re
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from numpy.typing import NDArray
from torch import nn
from transformers.utils.logging import tqdm

import lowbit
from lowbit._native import Checkpoint, resolve_model
from lowbit.torch._devices import device_name
from lowbit.torch._held import Held
from lowbit.torch._matrices import Matrix, find_matrices, install
from lowbit.torch._transformers.config import LowbitConfig
from lowbit.torch._transformers.gguf_config import config_of
from lowbit.torch._transformers.model import divide_rope
from lowbit.torch._transformers.quantizer import adopt

logger = logging.getLogger("lowbit")

# For each module's name, without its layer's prefix, the stem of its tensors in the file.
_STEMS = {
    "model.embed_tokens": "token_embd",
    "model.norm": "output_norm",
    "lm_head": "output",
    "input_layernorm": "attn_norm",
    "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v",
    "self_attn.q_norm": "attn_q_norm",
    "self_attn.k_norm": "attn_k_norm",
    "self_attn.o_proj": "attn_output",
    "post_attention_layernorm": "ffn_norm",
    "mlp.gate_proj": "ffn_gate",
    "mlp.up_proj": "ffn_up",
    "mlp.down_proj": "ffn_down",
    "mlp.gate": "ffn_gate_inp",
    "block_sparse_moe.router": "ffn_gate_inp",
    # GPT-2
    "transformer.wte": "token_embd",
    "transformer.wpe": "position_embd",
    "transformer.ln_f": "output_norm",
    "ln_1": "attn_norm",
    "attn.c_attn": "attn_qkv",
    "attn.c_proj": "attn_output",
    "ln_2": "ffn_norm",
    "mlp.c_fc": "ffn_up",
    "mlp.c_proj": "ffn_down",
}
_STACKS = {"gate_up_proj": ["ffn_gate_exps", "ffn_up_exps"], "down_proj": ["ffn_down_exps"]}
ROPE_DIVISORS = "rope_freqs.weight"
# The architectures whose files have RoPE's pairs side by side, where `transformers` has them half a head apart.
_INTERLEAVED = ("llama", "mixtral", "granite", "granitemoe")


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
    if model.config.model_type != "gpt2":
        model.model.rotary_emb = type(model.model.rotary_emb)(model.config).to(device)
        if ROPE_DIVISORS in file:
            divisors: list[float] = reader.values(ROPE_DIVISORS, model.model.rotary_emb.inv_freq.shape).tolist()
            config.rope_divisors = divisors
            divide_rope(model, divisors)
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
    model: Any, reader: "Reader", device: torch.device, dtype: torch.dtype, activations: str
) -> dict[Matrix, Held[Any]]:
    """Sets the model's dense parameters, and gives the weights for its matrices."""
    matrices = {matrix.name: matrix for matrix in find_matrices(model)}
    for matrix in matrices.values():
        # llama.cpp adds any bias that it finds.
        if getattr(matrix.module, "bias", True) is None and tensors_of(f"{matrix.module_name}.bias")[0] in reader:
            matrix.module.bias = nn.Parameter(matrix.parameter.new_empty(matrix.shape[0]))

    weights: dict[Matrix, Held[Any]] = {}
    for name, parameter in list(model.named_parameters(remove_duplicate=False)):
        if name in model.all_tied_weights_keys:
            continue
        if name in matrices:
            matrix, stored = matrices[name], tensors_of(name)
            format, blocks = reader.format(stored, matrix.shape), reader.blocks(stored, matrix.shape)
            kind = lowbit.Experts if matrix.is_stack else lowbit.Weight
            packed = kind.from_blocks(blocks, format, matrix.shape, device_name(device))
            weights[matrix] = matrix.hold(packed, dtype, activations)
        else:
            values = torch.from_numpy(reader.values(tensors_of(name)[0], parameter.shape)).to(device, dtype)
            module, _, attribute = name.rpartition(".")
            setattr(model.get_submodule(module), attribute, nn.Parameter(values, requires_grad=False))
    for target, source in model.all_tied_weights_keys.items():
        weights[matrices[target]] = weights[matrices[source]]
    return weights


def tensors_of(parameter: str) -> list[str]:
    """The file's tensors whose rows, one tensor's after another's, are a parameter's."""
    module, _, attribute = parameter.rpartition(".")
    in_layer = re.search(r"\.(\d+)\.(.*)", module)
    prefix, module = (f"blk.{in_layer[1]}.", in_layer[2]) if in_layer else ("", module)
    if attribute in _STACKS:
        return [f"{prefix}{stem}.weight" for stem in _STACKS[attribute]]
    return [f"{prefix}{_STEMS[module]}.{attribute}"]


def _share(shape: tuple[int, ...], parts: int) -> tuple[int, ...]:
    return (*shape[:-2], shape[-2] // parts, shape[-1])


class Reader:
    """A file's tensors, with their rows as `transformers` orders them. It keeps count of those that were used."""

    def __init__(self, file: lowbit.GgufFile, config: Any) -> None:
        self.file, self.config = file, config
        self.used: set[str] = set()

    def __contains__(self, name: str) -> bool:
        return self._locate(name)[0] in self.file

    def format(self, names: list[str], shape: tuple[int, ...]) -> str:
        """The format of a matrix or a stack, to which each tensor gives an equal share of the rows."""
        formats = [self.file.format(self._claim(name, _share(shape, len(names)))[0]) for name in names]
        if len(set(formats)) > 1:
            raise NotImplementedError(f"{' and '.join(names)} are {' and '.join(formats)}, but must have one format")
        return formats[0]

    def blocks(self, names: list[str], shape: tuple[int, ...]) -> NDArray[np.uint8]:
        """The blocks of one whose `format` is known."""
        return np.concatenate([self._rows(name, _share(shape, len(names)))[1] for name in names], -2)

    def require_all_used(self) -> None:
        for name in sorted(set(self.file) - self.used):
            raise ValueError(f"the model has no place for the tensor {name}")

    def values(self, name: str, shape: tuple[int, ...]) -> NDArray[np.float32]:
        if len(shape) == 2:
            format, blocks = self._rows(name, shape)
            return lowbit.Weight.from_blocks(blocks, format, shape).dequantize()
        stored, rows = self._claim(name, shape)
        return self._reordered(name, self.file[stored][rows])

    def _rows(self, name: str, shape: tuple[int, ...]) -> tuple[str, NDArray[np.uint8]]:
        stored, rows = self._claim(name, shape)
        blocks = self.file.blocks(stored).reshape(*self.file.shape(stored)[:-1], -1)
        return self.file.format(stored), self._reordered(name, blocks[rows])

    def _locate(self, name: str) -> tuple[str, slice]:
        """The tensor that holds it, and its rows there. Queries, keys and values may be stored as one."""
        part = re.search(r"\.attn_([qkv])\.", name)
        fused = name.replace(part[0], ".attn_qkv.") if part else name
        if part is None or fused not in self.file:
            return name, slice(None)
        queries = self.config.num_attention_heads * self.config.head_dim
        keys = self.config.num_key_value_heads * self.config.head_dim
        return fused, {"q": slice(queries), "k": slice(queries, queries + keys), "v": slice(queries + keys, None)}[
            part[1]
        ]

    def _claim(self, name: str, shape: tuple[int, ...]) -> tuple[str, slice]:
        stored, rows = self._locate(name)
        if stored not in self.file:
            raise ValueError(f"the file has no tensor {name}")
        first, *others = self.file.shape(stored)
        if (len(range(first)[rows]), *others) != tuple(shape):
            raise ValueError(f"{stored} is {[first, *others]}, but the model needs {list(shape)} for {name}")
        self.used.add(stored)
        # Such blocks have their scale in them, and lowbit chooses its own for the activations.
        if self.file.format(stored) == "nvfp4_scaled":
            self.used.update(stored.removesuffix("weight") + suffix for suffix in ("scale", "input_scale"))
        return stored, rows

    def _reordered(self, name: str, rows: NDArray[Any]) -> NDArray[Any]:
        if self.config.model_type not in _INTERLEAVED or not re.search(r"\.attn_[qk]\.", name):
            return rows
        order = np.arange(len(rows)).reshape(-1, self.config.head_dim // 2, 2).swapaxes(1, 2)
        return rows[order.ravel()]
