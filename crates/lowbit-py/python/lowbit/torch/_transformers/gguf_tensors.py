"""The tensors of a GGUF file, as `transformers` names, orders and scales them."""

import re
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

import lowbit
from lowbit._native import block_len

ROPE_DIVISORS = "rope_freqs.weight"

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
    # Qwen 3.5
    "linear_attn.in_proj_qkv": "attn_qkv",
    "linear_attn.in_proj_z": "attn_gate",
    "linear_attn.in_proj_a": "ssm_alpha",
    "linear_attn.in_proj_b": "ssm_beta",
    "linear_attn.conv1d": "ssm_conv1d",
    "linear_attn.norm": "ssm_norm",
    "linear_attn.out_proj": "ssm_out",
    "mlp.shared_expert_gate": "ffn_gate_inp_shexp",
    "mlp.shared_expert.gate_proj": "ffn_gate_shexp",
    "mlp.shared_expert.up_proj": "ffn_up_shexp",
    "mlp.shared_expert.down_proj": "ffn_down_shexp",
    # Gemma
    "pre_feedforward_layernorm": "ffn_norm",
    "pre_feedforward_layernorm_2": "pre_ffw_norm_2",
    "post_feedforward_layernorm": "post_ffw_norm",
    "post_feedforward_layernorm_1": "post_ffw_norm_1",
    "post_feedforward_layernorm_2": "post_ffw_norm_2",
    "router.proj": "ffn_gate_inp",
    "model.embed_tokens_per_layer": "per_layer_token_embd",
    "model.per_layer_model_projection": "per_layer_model_proj",
    "model.per_layer_projection_norm": "per_layer_proj_norm",
    "per_layer_input_gate": "inp_gate",
    "per_layer_projection": "proj",
    "post_per_layer_input_norm": "post_norm",
}
# The whole names of those that are no module's weight or bias.
_OTHERS = {
    "linear_attn.A_log": "ssm_a",
    "linear_attn.dt_bias": "ssm_dt.bias",
    "layer_scalar": "layer_output_scale.weight",
    "router.scale": "ffn_gate_inp.scale",
    "router.per_expert_scale": "ffn_down_exps.scale",
}
_STACKS = {"gate_up_proj": ["ffn_gate_exps", "ffn_up_exps"], "down_proj": ["ffn_down_exps"]}
# The stem under which a file may have a tensor together with others, and its place there: 0 is the first, and -1 the
# last. One at -2 has as many rows as the last.
_FUSED = {
    "attn_q": ("attn_qkv", 0),
    "attn_k": ("attn_qkv", -2),
    "attn_v": ("attn_qkv", -1),
    "attn_qkv": ("attn_qkv_gate", 0),
    "attn_gate": ("attn_qkv_gate", -1),
    "ssm_beta": ("ssm_beta_alpha", 0),
    "ssm_alpha": ("ssm_beta_alpha", -1),
}

# The architectures whose files have RoPE's pairs side by side, where `transformers` has them half a head apart.
_INTERLEAVED = ("llama", "mixtral", "granite", "granitemoe")
_WITH_DELTA_RULE = ("qwen3_5_text", "qwen3_5_moe_text")
# Those in which `transformers` holds the weights of norms less one, but for a delta rule's.
_NORMS_LESS_ONE = (*_WITH_DELTA_RULE, "gemma3_text")
# The encoders of images and sound, and what projects their results.
_OTHER_PARTS = ("v.", "a.", "mm.")


def stored_tensors(model: Any) -> Iterator[tuple[str, torch.Tensor]]:
    """The parameters and buffers that a file must have for a model."""
    state = model.state_dict(keep_vars=True)
    return ((name, tensor) for name, tensor in state.items() if name not in model.all_tied_weights_keys)


def _share(shape: tuple[int, ...], parts: int) -> tuple[int, ...]:
    return (*shape[:-2], shape[-2] // parts, shape[-1])


def _squeezed(shape: tuple[int, ...]) -> list[int]:
    """A file may leave out a dimension of one."""
    return [size for size in shape if size != 1]


class Reader:
    """A file's tensors, by the names of a model's parameters. It keeps count of those that were used."""

    def __init__(self, file: lowbit.GgufFile, config: Any) -> None:
        self.file, self.config = file, config
        self._used = {ROPE_DIVISORS}

    def __contains__(self, parameter: str) -> bool:
        return all(self._locate(name)[0] in self.file for name in self._names(parameter))

    def format(self, parameter: str, shape: tuple[int, ...]) -> str:
        """The format of a matrix or a stack."""
        names = self._names(parameter)
        formats = [self.file.format(self._claim(name, _share(shape, len(names)))[0]) for name in names]
        if len(set(formats)) > 1:
            raise NotImplementedError(f"{' and '.join(names)} are {' and '.join(formats)}, but must have one format")
        return self._format_for_heads(formats[0]) if self._has_tiled_columns(names[0]) else formats[0]

    def blocks(self, parameter: str, shape: tuple[int, ...]) -> NDArray[np.uint8]:
        """The blocks of one, in its `format`."""
        names = self._names(parameter)
        blocks = np.concatenate([self._rows(name, _share(shape, len(names))) for name in names], -2)
        if not self._has_tiled_columns(names[0]):
            return blocks
        stored, format = self.file.format(names[0]), self.format(parameter, shape)
        if format != stored:
            blocks = lowbit.quantize(lowbit.Weight.from_blocks(blocks, stored, shape).dequantize(), format).to_blocks()
        order = self._value_heads()
        return blocks.reshape(shape[0], len(order), -1).take(order, 1).reshape(shape[0], -1)

    def values(self, parameter: str, shape: tuple[int, ...]) -> NDArray[np.float32]:
        """Any other tensor."""
        [name] = self._names(parameter)
        rows, format = self._rows(name, shape), self.file.format(self._locate(name)[0])
        values = lowbit.Weight.from_blocks(rows, format, (1, int(np.prod(shape)))).dequantize().reshape(shape)
        if name.endswith(".ssm_a"):
            return np.log(-values)
        if self.config.model_type in _NORMS_LESS_ONE and re.search(r"(?<!ssm)_norm\.weight", name):
            return values - 1
        # Such blocks have been given this scale already.
        if name.endswith("_exps.scale") and self.file.format(name.replace(".scale", ".weight")) == "nvfp4_scaled":
            return np.ones_like(values)
        return values

    def rope_divisors(self) -> list[float] | None:
        """What each of RoPE's frequencies is divided by, unless the model's settings say it."""
        if ROPE_DIVISORS not in self.file or self.config.model_type == "gemma4_text":
            return None
        if self.config.model_type in (*_WITH_DELTA_RULE, "gemma3_text"):
            raise NotImplementedError(f"{ROPE_DIVISORS} is not supported in {self.config.model_type}")
        return list(map(float, self.file[ROPE_DIVISORS].flat))

    def require_all_used(self) -> None:
        for name in sorted(set(self.file) - self._used):
            if not self._is_spare(name):
                raise ValueError(f"the model has no place for the tensor {name}")

    def _is_spare(self, name: str) -> bool:
        """Whether it is of another part of the model, of a layer that drafts tokens, or for keys that are shared."""
        in_layer = re.match(r"blk\.(\d+)\.(attn_[kv][._])?", name)
        if in_layer is None:
            return name.startswith(_OTHER_PARTS)
        sharing = getattr(self.config, "num_kv_shared_layers", 0) if in_layer[2] else 0
        return bool(int(in_layer[1]) >= self.config.num_hidden_layers - sharing)

    def _names(self, parameter: str) -> list[str]:
        """The tensors whose rows, one tensor's after another's, are a parameter's."""
        in_layer = re.search(r"\.(\d+)\.(.*)", parameter)
        prefix, inner = (f"blk.{in_layer[1]}.", in_layer[2]) if in_layer else ("", parameter)
        module, _, attribute = inner.rpartition(".")
        if inner in _OTHERS:
            return [prefix + _OTHERS[inner]]
        if attribute == "gate_up_proj" and (fused := f"{prefix}ffn_gate_up_exps.weight") in self.file:
            return [fused]
        if attribute in _STACKS:
            return [f"{prefix}{stem}.weight" for stem in _STACKS[attribute]]
        if module == "post_attention_layernorm" and (own := f"{prefix}post_attention_norm.weight") in self.file:
            return [own]
        return [f"{prefix}{_STEMS[module]}.{attribute}"]

    def _locate(self, name: str) -> tuple[str, int]:
        """The tensor that holds it, and its place among those that are fused there."""
        for stem, (fused_stem, place) in _FUSED.items():
            if f".{stem}." in name and (fused := name.replace(stem, fused_stem)) in self.file:
                return fused, place
        return name, 0

    def _claim(self, name: str, shape: tuple[int, ...]) -> tuple[str, slice]:
        """The tensor that holds it, and its rows there."""
        (stored, place), rows = self._locate(name), slice(None)
        if stored not in self.file:
            raise ValueError(f"the file has no tensor {name}")
        first, *others = self.file.shape(stored)
        if stored != name:
            start = place * shape[0] % first
            rows = slice(start, start + shape[0])
        if _squeezed((len(range(first)[rows]), *others)) != _squeezed(shape):
            raise ValueError(f"{stored} is {[first, *others]}, but the model needs {list(shape)} for {name}")
        self._used.add(stored)
        # Such blocks have their scale in them, and lowbit chooses its own for the activations.
        if self.file.format(stored) == "nvfp4_scaled":
            self._used.update(stored.removesuffix("weight") + suffix for suffix in ("scale", "input_scale"))
        return stored, rows

    def _rows(self, name: str, shape: tuple[int, ...]) -> NDArray[np.uint8]:
        """Its bytes, in the shape of all but the last dimension. A vector's rows are its elements."""
        stored, rows = self._claim(name, shape)
        blocks = self.file.blocks(stored)
        if stored != name:
            blocks = blocks.reshape(self.file.shape(stored)[0], -1)[rows]
        blocks = blocks.reshape(*(shape[:-1] or shape), -1)
        order = self._row_order(name, len(blocks))
        return blocks if order is None else blocks[order]

    def _row_order(self, name: str, count: int) -> NDArray[np.int_] | None:
        rows, config = np.arange(count), self.config
        if config.model_type in _INTERLEAVED and re.search(r"\.attn_[qk]\.", name):
            return rows.reshape(-1, config.head_dim // 2, 2).swapaxes(1, 2).ravel()
        if config.model_type not in _WITH_DELTA_RULE:
            return None
        if re.search(r"\.(attn_qkv|attn_gate|ssm_conv1d)\.", name):
            head_size = config.linear_value_head_dim
        elif re.search(r"\.ssm_(alpha|beta|a|dt)\b", name):
            head_size = 1
        else:
            return None
        # The values come after any queries and keys.
        values = rows[-config.linear_num_value_heads * head_size :].reshape(-1, head_size)
        values[:] = values[self._value_heads()]
        return rows

    def _value_heads(self) -> NDArray[np.int_]:
        """The file's place for each of a delta rule's value heads.

        Those of one key head are neighbours in `transformers`. In the file, the key heads take turns.
        """
        return np.arange(self.config.linear_num_value_heads).reshape(-1, self.config.linear_num_key_heads).T.ravel()

    def _has_tiled_columns(self, name: str) -> bool:
        return name.endswith(".ssm_out.weight") and bool((np.diff(self._value_heads()) != 1).any())

    def _format_for_heads(self, stored: str) -> str:
        """A block that has columns of two heads cannot be moved, so such a matrix takes a fine format of small blocks."""
        head_size = self.config.linear_value_head_dim
        return next(format for format in (stored, "q8_0", "f32") if head_size % block_len(format) == 0)
