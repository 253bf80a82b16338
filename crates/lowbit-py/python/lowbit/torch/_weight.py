"""A quantized matrix as a module."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from lowbit import Rotation, Weight
from lowbit.torch._as_tensor import on_values
from lowbit.torch._handles import handle_of
from lowbit.torch._held import Held
from lowbit.torch._linear import embedding, linear
from lowbit.torch._rotation import rotation_part


class QuantWeight(Held[Weight]):
    """A `lowbit.Weight`, `packed`, and any `rotation` that it expects. It moves and is saved with its model.

    Code that takes it for a tensor gets its decoded values, and code that writes to those makes its layers dense.
    """

    def __init__(self, packed: Weight, dtype: torch.dtype = torch.float32, rotation: Rotation | None = None) -> None:
        if packed.gated:
            raise ValueError("a layer cannot hold a gated weight; give two layers to merged_linear(..., gated=True)")
        super().__init__(packed, dtype, rotation)

    def part(self, rows: tuple[int, int] | None = None, columns: tuple[int, int] | None = None) -> "QuantWeight":
        """As `Weight.part`."""
        rotation = self.rotation
        if rotation is not None and columns is not None:
            rotation = rotation_part(rotation, *columns)
        return QuantWeight(self.packed.part(rows, columns), self.dtype, rotation)

    def lookup(self, ids: Tensor) -> Tensor:
        """The rows that `ids` name."""
        return embedding(ids, handle_of(self), self.shape[1], self.dtype)

    def _decode(self) -> Tensor:
        return self.lookup(torch.arange(self.shape[0], dtype=torch.int32, device=self.device))

    def _pack(self, blocks: Any, format: str, device: str) -> Weight:
        if blocks.shape[:-1] != self.shape[:1]:
            raise ValueError(f"the blocks are {list(blocks.shape)}, but the weight has {self.shape[0]} rows")
        return Weight.from_blocks(blocks, format, self.shape, device)

    def _shortcut(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Tensor | None:
        if function is functional.linear:
            return linear(args[0], self, args[2] if len(args) > 2 else kwargs.get("bias"), "auto")
        if function is functional.embedding and kwargs.get("max_norm") is None:
            return self.lookup(args[0])
        return None


# In `layer.weight.float()`, a model means a tensor's method and not a module's.
for _method in ("to", "type", "cpu", "cuda", "double", "float", "half", "bfloat16"):
    setattr(QuantWeight, _method, on_values(_method))
