"""The experts of an MoE as a layer, and the ops that stand for it in a traced graph."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.library import custom_op
from torch.nn import functional

import lowbit
from lowbit.torch._as_tensor import AsTensor
from lowbit.torch._handles import handle_of, weight_of
from lowbit.torch._held import Held
from lowbit.torch._linear import remember_weight, require_same_weight
from lowbit.torch._rotation import times_rotation

# The ops that read ids on the host, which a CUDA graph cannot do.
_READS_IDS = (torch.Tag.cudagraph_unsafe,)


class QuantExperts(Held[lowbit.Experts]):
    """`lowbit.expert_linear` over frozen experts, which move and are saved with their model. Its input has a gradient.

    It can stand for a parameter of shape `[E, N, K]`, or with `transposed` for one of `[E, K, N]`.
    """

    transposed = False

    def __init__(
        self,
        experts: lowbit.Experts,
        *,
        activations: str = "auto",
        rotation: lowbit.Rotation | None = None,
        dtype: torch.dtype = torch.float32,
        transposed: bool = False,
    ) -> None:
        super().__init__(experts, dtype, rotation)
        self.activations, self.gated, self.transposed = activations, experts.gated, transposed
        count, rows, columns = experts.shape
        self.shape = torch.Size((count, columns, rows) if transposed else experts.shape)

    @property
    def packed_shape(self) -> tuple[int, int, int]:
        count, first, second = self.shape
        return (count, second, first) if self.transposed else (count, first, second)

    def numel(self) -> int:
        return (1 + self.gated) * self.shape.numel()

    def forward(self, x: Tensor, ids: Tensor) -> Tensor:
        return _expert_linear(x, handle_of(self), self.packed_shape[1], ids, self.activations)

    def __getitem__(self, index: Any) -> Any:
        is_one = isinstance(index, int) or (isinstance(index, Tensor) and index.ndim == 0)
        return _Expert(self, index) if is_one else self.data[index]

    def decode(self, ids: Tensor) -> Tensor:
        """The values of the experts that a vector names."""
        if self.gated:
            raise ValueError("gated experts are two stacks, and cannot be read as one tensor")
        _, rows, columns = self.packed_shape
        values = _decode_experts(ids, handle_of(self), rows, columns, self.dtype)
        return values.mT.contiguous() if self.transposed else values

    def _decode(self) -> Tensor:
        return self.decode(torch.arange(self.shape[0], device=self.device))

    def _pack(self, blocks: Any, format: str, device: str) -> lowbit.Experts:
        shape = self.packed_shape
        if blocks.shape[:-1] != (leading := (1 + self.gated, *shape[:2])):
            raise ValueError(f"the blocks are {list(blocks.shape)}, but the experts have rows of {list(leading)}")
        return lowbit.Experts.from_blocks(blocks[0], format, shape, device, up=blocks[1] if self.gated else None)

    def _shortcut(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Tensor | None:
        if function is not torch.bmm or not self.transposed or kwargs:
            return None
        count, tokens, _ = args[0].shape
        ids = torch.arange(count, dtype=torch.int32, device=self.device).repeat_interleave(tokens)
        return self(args[0].flatten(0, 1), ids[:, None]).reshape(count, tokens, self.shape[2])


class _Expert(AsTensor):
    """`experts[index]`, for the models that loop over their experts."""

    def __init__(self, experts: QuantExperts, index: int | Tensor) -> None:
        self.experts, self.shape, self.dtype, self.device = experts, experts.shape[1:], experts.dtype, experts.device
        self.id = torch.as_tensor(index, device=experts.device)

    def dequantize(self) -> Tensor:
        return self.experts.decode(self.id[None])[0]

    def make_dense(self, values: Tensor) -> None:
        self.experts.data[self.id] = values

    def _shortcut(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Tensor | None:
        products = (torch.matmul, Tensor.matmul, Tensor.__matmul__) if self.experts.transposed else (functional.linear,)
        if function not in products or len(args) != 2 or kwargs or args[0].ndim != 2:
            return None
        return self.experts(args[0], self.id.expand(len(args[0]), 1))[:, 0]


def _values(experts: QuantExperts, expert: int, dtype: torch.dtype) -> Tensor:
    """One expert as `[N, K]`, or if it is gated as `[2, N, K]`, before any rotation."""
    shape = (2, *experts.packed_shape[1:]) if experts.gated else experts.packed_shape[1:]
    out = torch.empty(shape, dtype=dtype, device="cpu" if experts.is_offloaded else experts.device)
    return experts.packed.dequantize(expert, out=out).to(experts.device)


@custom_op("lowbit::decode_experts", mutates_args=(), tags=_READS_IDS)
def _decode_experts(ids: Tensor, handle: int, rows: int, columns: int, dtype: torch.dtype) -> Tensor:
    experts = weight_of(handle)
    values = ids.new_empty((len(ids), rows, columns), dtype=dtype)
    for out, expert in zip(values, ids.tolist(), strict=True):
        out.copy_(_values(experts, expert, dtype))
    return times_rotation(values, experts.rotation)


@_decode_experts.register_fake
def _(ids: Tensor, handle: int, rows: int, columns: int, dtype: torch.dtype) -> Tensor:
    return ids.new_empty((ids.shape[0], rows, columns), dtype=dtype)


@custom_op("lowbit::expert_linear", mutates_args=())
def _expert_linear(x: Tensor, handle: int, rows: int, ids: Tensor, activations: str) -> Tensor:
    experts = weight_of(handle)
    y = lowbit.expert_linear(
        experts.nearby(x), experts.packed, experts.nearby(ids), activations=activations, rotation=experts.rotation
    )
    return y.to(x.device)


@_expert_linear.register_fake
def _(x: Tensor, handle: int, rows: int, ids: Tensor, activations: str) -> Tensor:
    return x.new_empty((*ids.shape, rows))


@custom_op("lowbit::expert_linear_backward", mutates_args=(), tags=_READS_IDS)
def _expert_linear_backward(grad: Tensor, handle: int, columns: int, ids: Tensor, x: Tensor | None) -> Tensor:
    """The gradient of each route's input, `[tokens, k, K]`, expanding an expert at a time. Gated experts need `x`."""
    experts = weight_of(handle)
    routes = grad.new_zeros((*ids.shape, columns))
    for expert in ids.unique().tolist():
        chosen = torch.where(ids == expert)
        values = times_rotation(_values(experts, expert, grad.dtype), experts.rotation)
        if x is None:
            routes[chosen] = (grad[chosen] @ values).to(grad.dtype)
            continue
        gate, up = (x[chosen[0]] if x.ndim == 2 else x[chosen]) @ values.mT
        for_gate = torch.ops.aten.silu_backward(grad[chosen] * up, gate)
        for_up = grad[chosen] * functional.silu(gate)
        routes[chosen] = (for_gate @ values[0] + for_up @ values[1]).to(grad.dtype)
    return routes


@_expert_linear_backward.register_fake
def _(grad: Tensor, handle: int, columns: int, ids: Tensor, x: Tensor | None) -> Tensor:
    return grad.new_empty((*ids.shape, columns))


def _remember(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, handle, _, ids, _ = inputs
    remember_weight(ctx, handle)
    ctx.save_for_backward(ids, x if ctx.weight.gated else None)
    ctx.is_shared = x.ndim == 2


def _differentiate(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    require_same_weight(ctx)
    routes = _expert_linear_backward(grad, ctx.handle, ctx.weight.packed_shape[2], *ctx.saved_tensors)
    return routes.sum(1) if ctx.is_shared else routes, None, None, None, None


_expert_linear.register_autograd(_differentiate, setup_context=_remember)
