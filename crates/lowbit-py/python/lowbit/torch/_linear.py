"""The ops that stand for a quantized matrix in a traced graph, and their gradients."""

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.library import custom_op
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

import lowbit
from lowbit.torch._handles import handle_of, weight_of
from lowbit.torch._rotation import times_rotation

if TYPE_CHECKING:
    from lowbit.torch._weight import QuantWeight

# How many of a weight's values the backward pass expands at once.
_CHUNK = 1 << 24


def linear(
    x: Tensor, weight: "QuantWeight", bias: Tensor | None, activations: str, dtype: torch.dtype | None = None
) -> Tensor:
    if forward_ad._current_level >= 0 and any(
        t is not None and forward_ad.unpack_dual(t).tangent is not None for t in (x, bias)
    ):
        raise NotImplementedError("a quantized layer has no forward-mode derivative")
    is_recorded = (
        torch.compiler.is_compiling()
        or type(x) is not Tensor
        or (torch.is_grad_enabled() and (x.requires_grad or (bias is not None and bias.requires_grad)))
        or is_in_torch_dispatch_mode()
        or torch._C._is_tracing()
    )
    if is_recorded:
        return _linear(x, handle_of(weight), weight.shape[0], bias, activations, dtype or x.dtype)
    # The dispatcher would take several times as long as the call, and even a keyword has to be parsed.
    if dtype is None and weight.rotation is None and not weight.is_offloaded:
        return lowbit.linear(x, weight.packed, bias, activations)
    return _multiply(x, weight, bias, activations, dtype)


def _multiply(
    x: Tensor, weight: "QuantWeight", bias: Tensor | None, activations: str, dtype: torch.dtype | None
) -> Tensor:
    bias = None if bias is None else weight.nearby(bias)
    y = lowbit.linear(weight.nearby(x), weight.packed, bias, activations, rotation=weight.rotation, dtype=dtype)
    return y.to(x.device)


@custom_op("lowbit::linear", mutates_args=())
def _linear(x: Tensor, handle: int, rows: int, bias: Tensor | None, activations: str, dtype: torch.dtype) -> Tensor:
    return _multiply(x, weight_of(handle), bias, activations, dtype)


@_linear.register_fake
def _(x: Tensor, handle: int, rows: int, bias: Tensor | None, activations: str, dtype: torch.dtype) -> Tensor:
    return x.new_empty((*x.shape[:-1], rows), dtype=dtype)


@custom_op("lowbit::linear_backward", mutates_args=())
def _linear_backward(grad: Tensor, handle: int, columns: int) -> Tensor:
    """`grad @ weight`, expanding a few rows at a time."""
    weight = weight_of(handle)
    rows, step = weight.shape[0], max(_CHUNK // max(columns, 1), 1)
    total = grad.new_zeros((*grad.shape[:-1], columns), dtype=torch.float32)
    for start in range(0, rows, step):
        ids = weight.nearby(torch.arange(start, min(start + step, rows), dtype=torch.int32, device=grad.device))
        values = lowbit.embedding(ids, weight.packed, dtype=grad.dtype)
        total += grad[..., start : start + step] @ values.to(grad.device)
    return times_rotation(total, weight.rotation).to(grad.dtype)


@_linear_backward.register_fake
def _(grad: Tensor, handle: int, columns: int) -> Tensor:
    return grad.new_empty((*grad.shape[:-1], columns))


def remember_weight(ctx: Any, handle: int) -> None:
    """Keeps a weight alive for the backward pass."""
    ctx.handle, ctx.weight = handle, weight_of(handle)
    ctx.packed = ctx.weight.packed


def require_same_weight(ctx: Any) -> None:
    if ctx.weight.packed is not ctx.packed:
        raise RuntimeError("a quantized weight was replaced between the forward and the backward pass")


def _remember(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, handle, _, bias, *_ = inputs
    remember_weight(ctx, handle)
    ctx.dtypes = (x.dtype, None if bias is None else bias.dtype)


def _differentiate(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    require_same_weight(ctx)
    (rows, columns), (x_dtype, bias_dtype) = ctx.weight.shape, ctx.dtypes
    for_x = _linear_backward(grad, ctx.handle, columns).to(x_dtype) if ctx.needs_input_grad[0] else None
    for_bias = grad.sum_to_size(rows).to(bias_dtype, copy=True) if ctx.needs_input_grad[3] else None
    return for_x, None, None, for_bias, None, None


_linear.register_autograd(_differentiate, setup_context=_remember)


@custom_op("lowbit::merged_linear", mutates_args=())
def merged_linear(
    x: Tensor,
    handles: list[int],
    columns: int,
    biases: list[Tensor | None],
    activations: str,
    gated: bool,
    dtype: torch.dtype,
) -> Tensor:
    weights = [weight_of(handle) for handle in handles]
    if any(weight.is_offloaded for weight in weights):
        parts = [_multiply(x, weight, bias, activations, dtype) for weight, bias in zip(weights, biases, strict=True)]
        return lowbit.swiglu(*parts) if gated else torch.cat(parts, -1)
    packed = [weight.packed for weight in weights]
    rotations = [weight.rotation for weight in weights]
    return lowbit.merged_linear(x, packed, biases, activations, rotations=rotations, gated=gated, dtype=dtype)


@merged_linear.register_fake
def _(
    x: Tensor,
    handles: list[int],
    columns: int,
    biases: list[Tensor | None],
    activations: str,
    gated: bool,
    dtype: torch.dtype,
) -> Tensor:
    return x.new_empty((*x.shape[:-1], columns), dtype=dtype)


@custom_op("lowbit::embedding", mutates_args=())
def embedding(ids: Tensor, handle: int, columns: int, dtype: torch.dtype) -> Tensor:
    weight = weight_of(handle)
    rows = lowbit.embedding(weight.nearby(ids), weight.packed, dtype=dtype)
    return times_rotation(rows.to(ids.device), weight.rotation)


@embedding.register_fake
def _(ids: Tensor, handle: int, columns: int, dtype: torch.dtype) -> Tensor:
    return ids.new_empty((*ids.shape, columns), dtype=dtype)
