"""The tensors of a GGUF file, as `transformers` names, orders and scales them."""

import re
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

import lowbit
from lowbit._native import block_len
from lowbit.torch._transformers.gguf.names import LONG_ROPE_FACTORS, ROPE_DIVISORS, SHORT_ROPE_FACTORS, locate, names_of

# The architectures whose files have RoPE's pairs side by side, where `transformers` has them half a head apart.
_INTERLEAVED = ("llama", "mistral", "mixtral", "granite", "granitemoe")
# Those whose files have the value heads of a delta rule in another order.
_WITH_TILED_HEADS = ("qwen3_5_text", "qwen3_5_moe_text")
# Those in which `transformers` holds the weights of norms less one, but for a delta rule's.
_NORMS_LESS_ONE = (*_WITH_TILED_HEADS, "qwen3_next", "gemma3_text")
# The encoders of images and sound, and what projects their results.
_OTHER_PARTS = ("v.", "a.", "mm.")
_QKVZ = ".in_proj_qkvz.weight"


def stored_tensors(model: Any) -> Iterator[tuple[str, torch.Tensor]]:
    """The parameters and buffers that a file must have for a model."""
    state = model.state_dict(keep_vars=True)
    return ((name, tensor) for name, tensor in state.items() if name not in model.all_tied_weights_keys)


def _squeezed(shape: tuple[int, ...]) -> list[int]:
    """A file may leave out a dimension of one."""
    return [size for size in shape if size != 1]


class Reader:
    """A file's tensors, by the names of a model's parameters. It keeps count of those that were used."""

    def __init__(self, file: lowbit.GgufFile, config: Any) -> None:
        self.file, self.config = file, config
        self._used = {ROPE_DIVISORS}
        if LONG_ROPE_FACTORS in file:
            self._used |= {LONG_ROPE_FACTORS, SHORT_ROPE_FACTORS}

    def __contains__(self, parameter: str) -> bool:
        return all(locate(name, self.file)[0] in self.file for name in names_of(parameter, self.file))

    def format(self, parameter: str, shape: tuple[int, ...]) -> str:
        """The format of a matrix or a stack."""
        parts = self._parts(parameter, shape)
        formats = [self.file.format(self._claim(name, part)[0]) for name, part in parts.items()]
        if len(set(formats)) == 1:
            return self._format_for_heads(formats[0]) if self._has_tiled_columns(parameter) else formats[0]
        # Experts are most of a model, and would double its size.
        if len(shape) == 3:
            raise NotImplementedError(f"{' and '.join(parts)} are {' and '.join(formats)}, but must have one format")
        return "q8_0" if shape[-1] % block_len("q8_0") == 0 else "f32"

    def blocks(self, parameter: str, shape: tuple[int, ...]) -> NDArray[np.uint8]:
        """The blocks of one, in its `format`."""
        format, parts = self.format(parameter, shape), self._parts(parameter, shape)
        blocks = np.concatenate([self._rows_in(format, name, part) for name, part in parts.items()], -2)
        if parameter.endswith(_QKVZ) and len(parts) > 1:
            return blocks[self._qkvz_by_key_head()]
        if self._has_tiled_columns(parameter):
            order = self._value_heads()
            return blocks.reshape(shape[0], len(order), -1).take(order, 1).reshape(shape[0], -1)
        return blocks

    def values(self, parameter: str, shape: tuple[int, ...]) -> NDArray[np.float32]:
        """Any other tensor."""
        [name] = names_of(parameter, self.file)
        rows, format = self._rows(name, shape), self.file.format(locate(name, self.file)[0])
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
        if self.config.model_type in (*_WITH_TILED_HEADS, "qwen3_next", "gemma3_text"):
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

    def _parts(self, parameter: str, shape: tuple[int, ...]) -> dict[str, tuple[int, ...]]:
        """The shape of each of the tensors that make up a matrix or a stack."""
        names = names_of(parameter, self.file)
        heights = [shape[-2] // len(names)] * len(names)
        if parameter.endswith(_QKVZ) and len(names) > 1:
            *qkv, z = self._qkvz_heights()
            heights = [sum(qkv), z]
        return {name: (*shape[:-2], height, shape[-1]) for name, height in zip(names, heights, strict=True)}

    def _claim(self, name: str, shape: tuple[int, ...]) -> tuple[str, slice]:
        """The tensor that holds it, and its rows there."""
        (stored, place), rows = locate(name, self.file), slice(None)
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

    def _rows_in(self, format: str, name: str, shape: tuple[int, ...]) -> NDArray[np.uint8]:
        blocks, stored = self._rows(name, shape), self.file.format(locate(name, self.file)[0])
        if format == stored:
            return blocks
        values = lowbit.Weight.from_blocks(blocks, stored, shape).dequantize()
        return lowbit.quantize(values, format).to_blocks().reshape(shape[0], -1)

    def _row_order(self, name: str, count: int) -> NDArray[np.int_] | None:
        rows, config = np.arange(count), self.config
        if config.model_type in _INTERLEAVED and re.search(r"\.attn_[qk]\.", name):
            return rows.reshape(-1, config.head_dim // 2, 2).swapaxes(1, 2).ravel()
        if config.model_type not in _WITH_TILED_HEADS:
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

    def _qkvz_heights(self) -> list[int]:
        """The rows of a delta rule's queries, keys, values and output gates."""
        keys = self.config.linear_num_key_heads * self.config.linear_key_head_dim
        values = self.config.linear_num_value_heads * self.config.linear_value_head_dim
        return [keys, keys, values, values]

    def _qkvz_by_key_head(self) -> NDArray[np.int_]:
        """The order in which Qwen3-Next has those rows: each key head's share of all four."""
        ends = np.cumsum(self._qkvz_heights())
        parts = np.split(np.arange(ends[-1]), ends[:-1])
        return np.hstack([part.reshape(self.config.linear_num_key_heads, -1) for part in parts]).ravel()

    def _has_tiled_columns(self, parameter: str) -> bool:
        is_tiled = self.config.model_type in _WITH_TILED_HEADS and parameter.endswith(".linear_attn.out_proj.weight")
        return is_tiled and bool((np.diff(self._value_heads()) != 1).any())

    def _format_for_heads(self, stored: str) -> str:
        """A block that has columns of two heads cannot be moved, so such a matrix takes a fine format of small blocks."""
        head_size = self.config.linear_value_head_dim
        return next(format for format in (stored, "q8_0", "f32") if head_size % block_len(format) == 0)
