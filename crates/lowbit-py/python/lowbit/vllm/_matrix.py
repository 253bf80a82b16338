"""A checkpoint's matrices, of which a rank reads only its own pieces."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache

import torch
from torch import Tensor

import lowbit
from lowbit._native import block_len, row_bytes
from lowbit.torch._rotation import ROTATION_GROUP, times_rotation

DENSE_FORMATS = {torch.float32: "f32", torch.float16: "f16", torch.bfloat16: "bf16"}


@dataclass(eq=False)
class Matrix:
    """`[N, K]`, or a stack `[E, N, K]` whose rows are numbered through."""

    name: str
    shape: tuple[int, ...]
    format: str
    rotation: lowbit.Rotation | None

    @property
    def grain(self) -> int:
        """The columns that must stay together."""
        return math.lcm(block_len(self.format), 1 if self.rotation is None else ROTATION_GROUP)

    def blocks(self, rows: slice, columns: slice) -> Tensor:
        """uint8, with a row for each of `rows`."""
        raise NotImplementedError

    def values(self) -> Tensor:
        """All of it as floats, for a layer that lowbit does not run."""
        raise NotImplementedError


class StoredMatrix(Matrix):
    """One that is quantized already. `read` gives all its blocks."""

    def __init__(
        self,
        name: str,
        shape: tuple[int, ...],
        format: str,
        read: Callable[[], object],
        rotation: lowbit.Rotation | None = None,
    ) -> None:
        super().__init__(name, shape, format, rotation)
        self.read = read
        if rotation is not None and rotation.columns != shape[-1]:
            raise ValueError(f"{name} has {shape[-1]} inputs, but its rotation has {rotation.columns}")

    def blocks(self, rows: slice, columns: slice) -> Tensor:
        return _all_blocks(self)[rows, row_bytes(self.format, columns.start) : row_bytes(self.format, columns.stop)]

    def values(self) -> Tensor:
        blocks = _all_blocks(self)
        weight = lowbit.Weight.from_blocks(blocks, self.format, (len(blocks), self.shape[-1]))
        return times_rotation(torch.from_numpy(weight.dequantize()), self.rotation).view(self.shape)


# The pieces of one matrix are asked for one after another.
@lru_cache(maxsize=1)
def _all_blocks(matrix: StoredMatrix) -> Tensor:
    return torch.as_tensor(matrix.read()).flatten(0, -2)


def forget_blocks() -> None:
    """Lets go of the matrix that was read last, and so of its file."""
    _all_blocks.cache_clear()


class DenseMatrix(Matrix):
    """Floats that are to be encoded. A block depends on no other, so the pieces are those of the encoded whole."""

    def __init__(self, name: str, values: Tensor, format: str) -> None:
        super().__init__(name, tuple(values.shape), format, None)
        self._values = values

    def blocks(self, rows: slice, columns: slice) -> Tensor:
        values = self._values.flatten(0, -2)[rows, columns].contiguous()
        if DENSE_FORMATS.get(values.dtype) == self.format:
            return values.view(torch.uint8)
        try:
            return torch.from_numpy(lowbit.quantize(values, self.format).to_blocks())
        except ValueError as error:
            raise ValueError(f"{self.name}: {error}") from None

    def values(self) -> Tensor:
        return self._values


@dataclass(frozen=True)
class Piece:
    """The part of a matrix that goes into a layer."""

    matrix: Matrix
    rows: slice
    columns: slice

    @property
    def width(self) -> int:
        return int(self.columns.stop - self.columns.start)

    def blocks(self) -> Tensor:
        return self.matrix.blocks(self.rows, self.columns)

    def joins(self, other: "Piece") -> bool:
        """Whether the two can be rows of one weight."""
        ours, theirs = self.matrix, other.matrix
        is_rotated_alike = ours.rotation is theirs.rotation and (ours.rotation is None or self.columns == other.columns)
        return ours.format == theirs.format and is_rotated_alike

    def require_whole_blocks(self, layer: str) -> None:
        matrix, inputs = self.matrix, self.matrix.shape[-1]
        if self.columns.start % matrix.grain == 0 and self.width % matrix.grain == 0:
            return
        runs = inputs // matrix.grain
        sizes = ", ".join(str(size) for size in range(1, runs + 1) if runs % size == 0)
        unit = f"{matrix.format}'s blocks" if matrix.rotation is None else "its rotation's groups"
        advice = " With --enable-expert-parallel, experts are not cut." if ".experts" in layer else ""
        raise ValueError(
            f"{layer}: its {inputs} inputs cannot be cut into shares of {self.width}, since {unit} have"
            f" {matrix.grain}. The tensor-parallel sizes that this layer can take are {sizes}.{advice}"
        )
