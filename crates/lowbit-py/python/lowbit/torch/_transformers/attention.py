"""`attn_implementation="lowbit"`."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import causal_mask_function, sdpa_mask

from lowbit.torch._ops import attention
from lowbit.torch._transformers import NAME

# The kernels take heads of a multiple of this size.
_HEAD_MULTIPLE = 8
# A static cache up to this long costs less to read whole than to find the end of.
_SHORT_CACHE = 1024


def attention_forward(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    position_bias: Tensor | None = None,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    """Padding and windows come in the mask, which is that of `sdpa`. So is the meaning of having none."""
    if dropout > 0:
        raise NotImplementedError(
            'attn_implementation="lowbit" has no dropout; set it to 0 in the config, or use "sdpa"'
        )
    queries, mask = query.shape[2], attention_mask
    causal = False
    if mask is None and queries > 1 and (getattr(module, "is_causal", True) if is_causal is None else is_causal):
        # The prompt begins a static cache, whose other keys are not there yet.
        causal, key, value = True, key[:, :, :queries], value[:, :, :queries]
    if mask is not None:
        mask = mask[..., : key.shape[2]]
    if position_bias is not None:
        bias = position_bias[..., : key.shape[2]]
        if mask is not None:
            bias = bias.masked_fill(~mask, -torch.inf) if mask.dtype == torch.bool else bias + mask
        mask = bias

    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    value_size = value.shape[-1]
    size = -(-max(query.shape[-1], value_size) // _HEAD_MULTIPLE) * _HEAD_MULTIPLE
    q, k, v = (x if x.shape[-1] == size else functional.pad(x, (0, size - x.shape[-1])) for x in (query, key, value))
    out = _Attention.apply(q, k, v, mask, s_aux, causal, scale, softcap)
    return out[..., :value_size].transpose(1, 2).contiguous(), None


def make_mask(**given: Any) -> Tensor | None:
    """The mask of `sdpa`. That for the next token of a static cache takes fewer launches, as the GPU waits for them."""
    padding, keys, position = given.get("attention_mask"), given["kv_length"], given.get("q_offset")
    is_plain = given.get("mask_function") is causal_mask_function and given.get("kv_offset", 0) == 0
    if not is_plain or given["q_length"] != 1 or padding is None or not isinstance(position, Tensor):
        return sdpa_mask(**given)
    is_past = torch.arange(keys, device=padding.device) <= position
    return (functional.pad(padding, (0, keys - padding.shape[-1])) & is_past)[:, None, None]


class _Attention(torch.autograd.Function):
    """The kernels have no backward pass, so that computes the scores again in PyTorch."""

    @staticmethod
    def forward(
        ctx: Any,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        mask: Tensor | None,
        sinks: Tensor | None,
        causal: bool,
        scale: float,
        soft_cap: float | None,
    ) -> Tensor:
        ctx.save_for_backward(q, k, v, mask, sinks)
        ctx.settings = (causal, scale, soft_cap)
        key_len = None
        if mask is not None and mask.dtype == torch.bool and q.shape[2] == 1 and k.shape[2] > _SHORT_CACHE:
            ends = mask * torch.arange(1, k.shape[2] + 1, dtype=torch.int32, device=mask.device)
            key_len = ends.amax()
        return attention(q, k, v, causal, scale, mask, soft_cap=soft_cap, sinks=sinks, key_len=key_len)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        operands = list(ctx.saved_tensors)
        wanted = [at for at in range(len(operands)) if ctx.needs_input_grad[at]]

        def attend(*varied: Tensor) -> Tensor:
            given = dict(zip(wanted, varied, strict=True))
            return _reference(*(given.get(at, operand) for at, operand in enumerate(operands)), *ctx.settings)

        _, pull_back = torch.func.vjp(attend, *(operands[at] for at in wanted))
        found = dict(zip(wanted, pull_back(grads[0]), strict=True))
        return tuple(found.get(at) for at in range(len(ctx.needs_input_grad)))


def _reference(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    sinks: Tensor | None,
    causal: bool,
    scale: float,
    soft_cap: float | None,
) -> Tensor:
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores = (q @ k.mT).float() * scale
    if soft_cap is not None:
        scores = soft_cap * torch.tanh(scores / soft_cap)
    if mask is not None:
        scores = scores.masked_fill(~mask, -torch.inf) if mask.dtype == torch.bool else scores + mask
    if causal:
        scores = scores.masked_fill(torch.ones_like(scores[0, 0], dtype=torch.bool).triu(1), -torch.inf)
    # A sink of the lowest float changes nothing, but gives a query that sees no key zeros in place of NaN.
    sinks = scores.new_full((q.shape[1],), torch.finfo(torch.float32).min) if sinks is None else sinks.float()
    weights = torch.cat([scores, sinks[:, None, None].expand(*scores.shape[:-1], 1)], -1).softmax(-1)
    return (weights[..., :-1].to(v.dtype) @ v).to(q.dtype)


AttentionInterface.register(NAME, attention_forward)
AttentionMaskInterface.register(NAME, make_mask)
