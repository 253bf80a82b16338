"""The product with a mixture's experts, as a layer that can be compiled."""

from typing import Any

import torch
from torch import Tensor

import lowbit
from lowbit.torch._weight import WEIGHTS, Held


@torch.library.custom_op("lowbit::expert_linear", mutates_args=())
def _expert_linear(x: Tensor, handle: int, rows: int, ids: Tensor, activations: str) -> Tensor:
    return lowbit.expert_linear(x, WEIGHTS[handle].packed, ids, activations=activations)


@_expert_linear.register_fake
def _(x: Tensor, handle: int, rows: int, ids: Tensor, activations: str) -> Tensor:
    return x.new_empty((*ids.shape, rows))


class QuantExperts(Held[lowbit.Experts]):
    """`lowbit.expert_linear`, with no gradient. The experts move and are saved with their model."""

    def __init__(self, experts: lowbit.Experts, *, activations: str = "auto") -> None:
        super().__init__(experts)
        self.activations, self.gated = activations, experts.gated

    def _pack(self, blocks: Any, format: str, device: str) -> lowbit.Experts:
        if blocks.shape[:-1] != (leading := (1 + self.gated, *self.shape[:2])):
            raise ValueError(f"the blocks are {list(blocks.shape)}, but the experts have rows of {list(leading)}")
        return lowbit.Experts.from_blocks(blocks[0], format, self.shape, device, up=blocks[1] if self.gated else None)

    def forward(self, x: Tensor, ids: Tensor) -> Tensor:
        return _expert_linear(x, self._handle, self.shape[1], ids, self.activations)
