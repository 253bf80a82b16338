"""Layers over a quantized weight, and the ops that stand for them in a traced graph."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

import lowbit
from lowbit.torch._weight import WEIGHTS, QuantWeight, device_name

# How many of a weight's values the backward pass expands at once.
_CHUNK = 1 << 24


@torch.library.custom_op("lowbit::linear", mutates_args=())
def _linear(x: Tensor, handle: int, rows: int, bias: Tensor | None, activations: str, dtype: torch.dtype) -> Tensor:
    return lowbit.linear(x, WEIGHTS[handle].packed, bias, activations, dtype=dtype)


@_linear.register_fake
def _(x: Tensor, handle: int, rows: int, bias: Tensor | None, activations: str, dtype: torch.dtype) -> Tensor:
    return x.new_empty((*x.shape[:-1], rows), dtype=dtype)


@torch.library.custom_op("lowbit::linear_backward", mutates_args=())
def _linear_backward(grad: Tensor, handle: int, columns: int) -> Tensor:
    """`grad @ weight`, expanding a few rows at a time."""
    weight = WEIGHTS[handle].packed
    rows, step = weight.shape[0], max(_CHUNK // max(columns, 1), 1)
    total = grad.new_zeros((*grad.shape[:-1], columns), dtype=torch.float32)
    for start in range(0, rows, step):
        ids = torch.arange(start, min(start + step, rows), dtype=torch.int32, device=grad.device)
        total += grad[..., start : start + step] @ lowbit.embedding(ids, weight, dtype=grad.dtype)
    return total.to(grad.dtype)


@_linear_backward.register_fake
def _(grad: Tensor, handle: int, columns: int) -> Tensor:
    return grad.new_empty((*grad.shape[:-1], columns))


def _remember(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, handle, _, bias, *_ = inputs
    ctx.weight, ctx.dtypes = WEIGHTS[handle], (x.dtype, None if bias is None else bias.dtype)
    ctx.packed = ctx.weight.packed


def _differentiate(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    if ctx.weight.packed is not ctx.packed:
        raise RuntimeError("a quantized weight was replaced between the forward and the backward pass")
    (rows, columns), (x_dtype, bias_dtype) = ctx.weight.shape, ctx.dtypes
    for_x = _linear_backward(grad, ctx.weight._handle, columns).to(x_dtype) if ctx.needs_input_grad[0] else None
    for_bias = grad.sum_to_size(rows).to(bias_dtype, copy=True) if ctx.needs_input_grad[3] else None
    return for_x, None, None, for_bias, None, None


_linear.register_autograd(_differentiate, setup_context=_remember)


@torch.library.custom_op("lowbit::embedding", mutates_args=())
def _embedding(ids: Tensor, handle: int, columns: int, dtype: torch.dtype) -> Tensor:
    return lowbit.embedding(ids, WEIGHTS[handle].packed, dtype=dtype)


@_embedding.register_fake
def _(ids: Tensor, handle: int, columns: int, dtype: torch.dtype) -> Tensor:
    return ids.new_empty((*ids.shape, columns), dtype=dtype)


def linear(
    x: Tensor, weight: QuantWeight, bias: Tensor | None, activations: str, dtype: torch.dtype | None = None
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
        return _linear(x, weight._handle, weight.shape[0], bias, activations, dtype or x.dtype)
    # The dispatcher would take several times as long as the call, and even a keyword has to be parsed.
    if dtype is None:
        return lowbit.linear(x, weight.packed, bias, activations)
    return lowbit.linear(x, weight.packed, bias, activations, dtype=dtype)


def autocast(x: Tensor) -> Tensor:
    """What `nn.Linear` would make of its input."""
    # With no argument it answers for GPUs, in half the time.
    is_enabled = torch.is_autocast_enabled() if x.is_cuda else torch.is_autocast_enabled("cpu")
    return x.to(torch.get_autocast_dtype("cuda" if x.is_cuda else "cpu")) if is_enabled else x


def held(weight: lowbit.Weight | QuantWeight) -> QuantWeight:
    return weight if isinstance(weight, QuantWeight) else QuantWeight(weight)


def quantized(values: Tensor, format: str) -> QuantWeight:
    return QuantWeight(lowbit.quantize(values.detach(), format, device_name(values.device)), values.dtype)


class QuantLinear(nn.Module):
    """`nn.Linear` over a quantized weight. Its input and its bias have gradients; the weight is frozen."""

    def __init__(
        self, weight: lowbit.Weight | QuantWeight, bias: Tensor | None = None, *, activations: str = "auto"
    ) -> None:
        super().__init__()
        self.weight, self.activations = held(weight), activations
        self.out_features, self.in_features = self.weight.shape
        if bias is not None and bias.shape != (self.out_features,):
            raise ValueError(f"the bias is {list(bias.shape)}, but the weight has {self.out_features} rows")
        if bias is not None and not isinstance(bias, nn.Parameter):
            bias = nn.Parameter(bias.detach().to(self.weight.device), bias.requires_grad)
        self.bias: nn.Parameter | None
        self.register_parameter("bias", bias)

    @classmethod
    def from_linear(cls, layer: nn.Linear, format: str, *, activations: str = "auto") -> "QuantLinear":
        """Encodes a layer's weight, on its device, and shares its bias."""
        return cls(quantized(layer.weight, format), layer.bias, activations=activations)

    def forward(self, x: Tensor) -> Tensor:
        # `Module.__getattr__` would be a tenth of the call. Pruning and parametrizing take a bias out of the table.
        weight: Any = self._modules["weight"]
        bias = self._parameters["bias"] if "bias" in self._parameters else self.bias  # noqa: SIM401
        return linear(autocast(x), weight, bias, self.activations)

    def extra_repr(self) -> str:
        return f"in_features={self.in_features}, out_features={self.out_features}, bias={self.bias is not None}"


class QuantEmbedding(nn.Module):
    """`nn.Embedding` over a quantized weight, which a `QuantLinear` may share."""

    def __init__(self, weight: lowbit.Weight | QuantWeight) -> None:
        super().__init__()
        self.weight = held(weight)
        self.num_embeddings, self.embedding_dim = self.weight.shape

    def forward(self, ids: Tensor) -> Tensor:
        return _embedding(ids, self.weight._handle, self.embedding_dim, self.weight.dtype)
