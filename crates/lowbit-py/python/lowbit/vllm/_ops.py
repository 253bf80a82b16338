"""Packed weights as modules, and the ops that stand for them in a compiled graph.

An op's schema cannot hold a weight, and vLLM keeps compiled graphs for later processes, so a graph must not name one
either. Each module therefore has a `key`: a buffer of one byte, which is an input of the graph like any other, and
whose address tells the op the module. No value is read from the device, so the ops can be captured in a CUDA graph.
"""

import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.library import custom_op

import lowbit
from lowbit.torch._devices import torch_device

# The most weights that `lowbit.merged_linear` takes.
MAX_MERGED = 3

_modules: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


class _Keyed(nn.Module):
    key: Tensor

    def __init__(self, device: str) -> None:
        super().__init__()
        self.register_buffer("key", torch.zeros(1, dtype=torch.uint8, device=torch_device(device)), persistent=False)
        _modules[self.key.data_ptr()] = self


def _module_of(key: Tensor) -> Any:
    module = _modules.get(key.data_ptr())
    if module is None:
        raise RuntimeError("a layer of lowbit's was moved or copied after it had loaded, and has lost its weight")
    return module


class PackedLinear(_Keyed):
    """The weights of one input, each with its rotation or `None`. Their results lie side by side."""

    def __init__(
        self, weights: Sequence[lowbit.Weight], rotations: Sequence[lowbit.Rotation | None], activations: str
    ) -> None:
        super().__init__(weights[0].device)
        self.weights, self.rotations, self.activations = list(weights), list(rotations), activations
        self.heights = [weight.shape[0] for weight in weights]
        self.rows, self.columns = sum(self.heights), weights[0].shape[1]
        self.packed_bytes = sum(weight.packed_bytes for weight in weights)

    def forward(self, x: Tensor, bias: Tensor | None = None) -> Tensor:
        return _linear(x, self.key, self.rows, bias)

    def lookup(self, ids: Tensor, dtype: torch.dtype) -> Tensor:
        """The rows that `ids` name, if there is one weight and no rotation."""
        return _embedding(ids, self.key, self.columns, dtype)

    def multiply(self, x: Tensor, bias: Tensor | None, producer: lowbit.Producer | None = None) -> Tensor:
        """What the ops do."""
        biases = [None] * len(self.weights) if bias is None else list(bias.split(self.heights))
        results = [
            lowbit.merged_linear(
                x, self.weights[run], biases[run], self.activations, rotations=self.rotations[run], producer=producer
            )
            for run in (slice(first, first + MAX_MERGED) for first in range(0, len(self.weights), MAX_MERGED))
        ]
        return results[0] if len(results) == 1 else torch.cat(results, -1)

    def extra_repr(self) -> str:
        return ", ".join(f"{weight.format} {list(weight.shape)}" for weight in self.weights)


@dataclass(frozen=True)
class Stack:
    """One of an MoE's two matmuls."""

    experts: lowbit.Experts
    rotation: lowbit.Rotation | None
    activations: str

    def run(self, x: Tensor, ids: Tensor, out: Tensor, gate: lowbit.Gate | None = None) -> None:
        lowbit.expert_linear(
            x,
            self.experts,
            ids,
            activations=self.activations,
            rotation=self.rotation,
            gate=gate,
            skip_absent=True,
            out=out,
        )


class PackedExperts(_Keyed):
    """The experts that this rank holds."""

    def __init__(self, gate_up: Stack, down: Stack, gate: lowbit.Gate) -> None:
        super().__init__(down.experts.device)
        self.gate_up, self.down, self.gate = gate_up, down, gate
        self.packed_bytes = gate_up.experts.packed_bytes + down.experts.packed_bytes

    def forward(self, x: Tensor, ids: Tensor, weights: Tensor, local_ids: Tensor | None = None) -> Tensor:
        """The sum over each token's experts. An id of -1 adds nothing.

        `local_ids` has an entry for each of the model's experts: its place among this rank's, or -1.
        """
        return _experts(x, self.key, ids, weights, local_ids)

    def multiply(self, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        """What the op does."""
        # A skipped route's row of `hidden` is read by no expert, but its row of `outputs` is part of the sum.
        _, width, inner = self.down.experts.shape
        hidden, outputs = x.new_empty((*ids.shape, inner)), x.new_zeros((*ids.shape, width))
        self.gate_up.run(x, ids, hidden, self.gate)
        self.down.run(hidden, ids, outputs)
        return lowbit.combine(outputs, weights)

    def extra_repr(self) -> str:
        return ", ".join(f"{stack.experts.format} {list(stack.experts.shape)}" for stack in (self.gate_up, self.down))


@custom_op("lowbit_vllm::linear", mutates_args=())
def _linear(x: Tensor, key: Tensor, rows: int, bias: Tensor | None) -> Tensor:
    return _module_of(key).multiply(x, bias)


@custom_op("lowbit_vllm::swiglu_linear", mutates_args=())
def swiglu_linear(x: Tensor, key: Tensor, rows: int, bias: Tensor | None) -> Tensor:
    """`x` has the gate and then the up projection."""
    gate, up = x.chunk(2, -1)
    return _module_of(key).multiply(up, bias, lowbit.Producer.silu_mul(gate))


@custom_op("lowbit_vllm::norm_linear", mutates_args=())
def norm_linear(
    x: Tensor, key: Tensor, rows: int, bias: Tensor | None, weight: Tensor, eps: float, one_plus_weight: bool
) -> Tensor:
    return _module_of(key).multiply(x, bias, lowbit.Producer.rms_norm(weight, eps, one_plus_weight=one_plus_weight))


@custom_op("lowbit_vllm::add_norm_linear", mutates_args=())
def add_norm_linear(
    x: Tensor,
    key: Tensor,
    rows: int,
    bias: Tensor | None,
    weight: Tensor,
    eps: float,
    one_plus_weight: bool,
    residual: Tensor,
) -> tuple[Tensor, Tensor]:
    """The result, and the new residual."""
    total = x.new_empty(x.shape)
    producer = lowbit.Producer.add_rms_norm(residual, total, weight, eps, one_plus_weight=one_plus_weight)
    return _module_of(key).multiply(x, bias, producer), total


@custom_op("lowbit_vllm::embedding", mutates_args=())
def _embedding(ids: Tensor, key: Tensor, columns: int, dtype: torch.dtype) -> Tensor:
    return lowbit.embedding(ids, _module_of(key).weights[0], dtype=dtype)


@custom_op("lowbit_vllm::experts", mutates_args=())
def _experts(x: Tensor, key: Tensor, ids: Tensor, weights: Tensor, local_ids: Tensor | None) -> Tensor:
    if local_ids is not None:
        ids = torch.where(ids < 0, -1, local_ids[ids])
    return _module_of(key).multiply(x, ids, weights)


def _product_like(x: Tensor, key: Tensor, rows: int, *_: Any) -> Tensor:
    return x.new_empty((*x.shape[:-1], rows))


for _op in (_linear, swiglu_linear, norm_linear):
    _op.register_fake(_product_like)
add_norm_linear.register_fake(lambda x, *others: (_product_like(x, *others), x.new_empty(x.shape)))
_embedding.register_fake(lambda ids, key, columns, dtype: ids.new_empty((*ids.shape, columns), dtype=dtype))
_experts.register_fake(lambda x, *_: x.new_empty(x.shape))
