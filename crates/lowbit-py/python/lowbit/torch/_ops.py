"""The ops without a weight, as `torch.ops.lowbit`. Each is `lowbit`'s function of its name, and has no gradient."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.library import custom_op

import lowbit


@custom_op("lowbit::attention", mutates_args=())
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    causal: bool = False,
    scale: float | None = None,
    mask: Tensor | None = None,
    window: int | None = None,
    soft_cap: float | None = None,
    sinks: Tensor | None = None,
    key_len: Tensor | None = None,
    pages: Tensor | None = None,
    query_starts: Tensor | None = None,
    max_queries: int | None = None,
) -> Tensor:
    return lowbit.attention(
        q,
        k,
        v,
        causal,
        scale,
        mask,
        window=window,
        soft_cap=soft_cap,
        sinks=sinks,
        key_len=key_len,
        pages=pages,
        query_starts=query_starts,
        max_queries=max_queries,
    )


@custom_op("lowbit::linear_attention", mutates_args=())
def linear_attention(q: Tensor, k: Tensor, v: Tensor, *, causal: bool = False) -> Tensor:
    return lowbit.linear_attention(q, k, v, causal=causal)


@custom_op("lowbit::rope", mutates_args=())
def rope(
    x: Tensor,
    position: Tensor,
    base: float | None = None,
    interleaved: bool = False,
    rotary_dim: int | None = None,
    factors: Tensor | None = None,
    magnitude: float | None = None,
    cos: Tensor | None = None,
    sin: Tensor | None = None,
    norm: Tensor | None = None,
    eps: float = 1e-6,
) -> Tensor:
    return lowbit.rope(
        x,
        position,
        base,
        interleaved=interleaved,
        rotary_dim=rotary_dim,
        factors=factors,
        magnitude=magnitude,
        cos=cos,
        sin=sin,
        norm=norm,
        eps=eps,
    )


@custom_op("lowbit::cache_write", mutates_args=("k_cache", "v_cache", "q_out"))
def _cache_write(
    k: Tensor,
    v: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    slots: Tensor,
    q_out: Tensor | None,
    q: Tensor | None = None,
    q_norm: Tensor | None = None,
    k_norm: Tensor | None = None,
    eps: float = 1e-6,
    position: Tensor | None = None,
    base: float | None = None,
    interleaved: bool = False,
    rotary_dim: int | None = None,
    factors: Tensor | None = None,
    magnitude: float | None = None,
    cos: Tensor | None = None,
    sin: Tensor | None = None,
    v_norm: Tensor | None = None,
) -> None:
    lowbit.cache_write(
        k,
        v,
        k_cache,
        v_cache,
        slots,
        q=q,
        q_norm=q_norm,
        k_norm=k_norm,
        v_norm=v_norm,
        eps=eps,
        position=position,
        base=base,
        interleaved=interleaved,
        rotary_dim=rotary_dim,
        factors=factors,
        magnitude=magnitude,
        cos=cos,
        sin=sin,
        out=q_out,
    )


@custom_op("lowbit::rms_norm", mutates_args=())
def rms_norm(x: Tensor, weight: Tensor | None = None, eps: float = 1e-6) -> Tensor:
    return lowbit.rms_norm(x, weight, eps)


@custom_op("lowbit::add_rms_norm_", mutates_args=("residual",))
def _add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor | None = None, eps: float = 1e-6) -> Tensor:
    return lowbit.rms_norm(x, weight, eps, residual=residual)


@custom_op("lowbit::layer_norm", mutates_args=())
def layer_norm(x: Tensor, weight: Tensor | None = None, bias: Tensor | None = None, eps: float = 1e-5) -> Tensor:
    return lowbit.layer_norm(x, weight, bias, eps)


@custom_op("lowbit::softmax", mutates_args=())
def softmax(x: Tensor, *, scale: float = 1.0, causal: bool = False) -> Tensor:
    return lowbit.softmax(x, scale=scale, causal=causal)


@custom_op("lowbit::swiglu", mutates_args=())
def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    return lowbit.swiglu(gate, up)


@custom_op("lowbit::gelu", mutates_args=())
def gelu(x: Tensor, up: Tensor | None = None, *, approximate: str = "none") -> Tensor:
    return lowbit.gelu(x, up, approximate=approximate)


@custom_op("lowbit::fat_relu", mutates_args=())
def fat_relu(x: Tensor, up: Tensor | None = None, *, threshold: float = 0.0) -> Tensor:
    return lowbit.fat_relu(x, up, threshold=threshold)


@custom_op("lowbit::mxfp4_encode", mutates_args=())
def mxfp4_encode(x: Tensor, rule: str = "rounded", *, shuffle: bool = False) -> tuple[Tensor, Tensor]:
    return lowbit.mxfp4_encode(x, rule, shuffle=shuffle)


@custom_op("lowbit::route", mutates_args=())
def route(logits: Tensor, k: int, *, renormalize: bool = False) -> tuple[Tensor, Tensor]:
    return lowbit.route(logits, k, renormalize=renormalize)


@custom_op("lowbit::combine", mutates_args=())
def combine(outputs: Tensor, weights: Tensor) -> Tensor:
    return lowbit.combine(outputs, weights)


def cache_write(
    k: Tensor, v: Tensor, k_cache: Tensor, v_cache: Tensor, slots: Tensor, *, q: Tensor | None = None, **settings: Any
) -> Tensor | None:
    """Writes `k` and `v` into the caches, and gives the prepared `q`. The settings are those of `lowbit.cache_write`."""
    _require_untracked("cache_write", k, v, k_cache, v_cache, q, *settings.values())
    q_out = None if q is None else q.new_empty(q.shape)
    _cache_write(k, v, k_cache, v_cache, slots, q_out, q, **settings)
    return q_out


def add_rms_norm_(x: Tensor, residual: Tensor, weight: Tensor | None = None, eps: float = 1e-6) -> Tensor:
    """Adds `x` to `residual`, in place, and gives the norm of the sum."""
    _require_untracked("add_rms_norm_", x, residual)
    return _add_rms_norm(x, residual, weight, eps)


def _require_untracked(op: str, *operands: object) -> None:
    """Autograd would not see what an op writes in place, and would give a wrong gradient."""
    if torch.is_grad_enabled() and any(isinstance(x, Tensor) and x.requires_grad for x in operands):
        raise ValueError(f"{op} has no gradient, but an operand requires one")


def _like_first(x: Tensor, *_: Any, **__: Any) -> Tensor:
    return x.new_empty(x.shape)


for _op in (attention, rope, rms_norm, _add_rms_norm, layer_norm, softmax, swiglu, gelu, fat_relu):
    _op.register_fake(_like_first)


@linear_attention.register_fake
def _(q: Tensor, k: Tensor, v: Tensor, *, causal: bool = False) -> Tensor:
    return q.new_empty((*q.shape[:-1], v.shape[-1]))


@mxfp4_encode.register_fake
def _(x: Tensor, rule: str = "rounded", *, shuffle: bool = False) -> tuple[Tensor, Tensor]:
    codes, scales = (x.new_empty((*x.shape[:-1], x.shape[-1] // each), dtype=torch.uint8) for each in (2, 32))
    if shuffle:
        rows, blocks = math.prod(x.shape[:-1]), scales.shape[-1]
        scales = scales.new_empty(((rows + 255) // 256 * 256, (blocks + 7) // 8 * 8))
    return codes, scales


@route.register_fake
def _(logits: Tensor, k: int, *, renormalize: bool = False) -> tuple[Tensor, Tensor]:
    shape = (*logits.shape[:-1], k)
    return logits.new_empty(shape, dtype=torch.int32), logits.new_empty(shape, dtype=torch.float32)


@combine.register_fake
def _(outputs: Tensor, weights: Tensor) -> Tensor:
    return outputs.new_empty((outputs.shape[0], outputs.shape[2]))
