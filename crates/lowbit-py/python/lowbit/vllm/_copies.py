"""Learns which piece of which matrix each layer holds, by watching a model load its weights.

Each of vLLM's models and layers has its own code to rename, split and shard a checkpoint's tensors, and all of it ends
in `parameter_view.copy_(tensor_view)`. Here both sides are on the meta device, where a view has no values but still has
its storage, offset and strides. Those tell the piece.
"""

from typing import Any

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode

from lowbit.vllm._matrix import DENSE_FORMATS, DenseMatrix, Matrix, Piece

aten = torch.ops.aten


class Sink:
    """What was copied into a parameter on the meta device. If it `is_padded`, its last rows may be left as zeros."""

    def __init__(self, name: str, parameter: Tensor, is_padded: bool) -> None:
        self.name, self.parameter, self.is_padded = name, parameter, is_padded
        # By their offsets: views of the parameter, and what they were given.
        self._copies: dict[int, tuple[Tensor, Piece | Tensor]] = {}

    def add(self, target: Tensor, source: Piece | Tensor) -> None:
        self._copies[int(target.storage_offset())] = (target, source)

    @property
    def is_dense(self) -> bool:
        return not any(isinstance(source, Piece) for _, source in self._copies.values())

    def dense_values(self, device: torch.device) -> Tensor:
        """The parameter that an ordinary load would have made, if it `is_dense`."""
        values = torch.zeros_like(self.parameter, device=device)
        for target, source in self._in_order():
            assert isinstance(source, Tensor)
            values.as_strided(target.shape, target.stride(), target.storage_offset()).copy_(source)
        return values

    def pieces(self) -> list[Piece]:
        """Those of its rows, from the first on."""
        return [self._as_piece(source) for _, source in self._in_order()]

    def repeats(self, other: "Sink") -> bool:
        """Whether the two are an embedding and a head that were given the same share of one matrix."""
        is_alike = self.is_padded and other.is_padded and self.parameter.shape == other.parameter.shape
        return is_alike and not other.is_dense and self.pieces() == other.pieces()

    def _as_piece(self, source: Piece | Tensor) -> Piece:
        if isinstance(source, Piece):
            return source
        rows, columns = source.shape
        return Piece(DenseMatrix(self.name, source, DENSE_FORMATS[source.dtype]), slice(0, rows), slice(0, columns))

    def _in_order(self) -> list[tuple[Tensor, Piece | Tensor]]:
        copies = [self._copies[offset] for offset in sorted(self._copies)]
        filled = 0
        for target, _ in copies:
            if target.storage_offset() != filled or not target.is_contiguous():
                break
            filled += target.numel()
        else:
            if filled == self.parameter.numel() or (self.is_padded and copies):
                return copies
        raise ValueError(f"{self.name}: the checkpoint has nothing for row {filled // self.parameter.shape[-1]}")


class Copies(TorchDispatchMode):
    """While it is entered, a copy into a sink is noted, and one from a stand-in to anywhere else gets the floats."""

    def __init__(self) -> None:
        super().__init__()
        self._sinks: dict[StorageWeakRef, Sink] = {}
        self._matrices: dict[StorageWeakRef, Matrix] = {}

    def sink(self, name: str, parameter: Tensor, is_padded: bool = False) -> Sink:
        """The sink of a parameter on the meta device. Tied layers get the same one."""
        return self._sinks.setdefault(_storage(parameter), Sink(name, parameter, is_padded))

    def stand_in(self, matrix: Matrix, dtype: torch.dtype) -> Tensor:
        tensor = torch.empty(matrix.shape, dtype=dtype, device="meta")
        self._matrices[_storage(tensor)] = matrix
        return tensor

    def __torch_dispatch__(self, function: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        if function is aten.copy_.default and (args[0].is_meta or args[1].is_meta):
            self._copy(args[0], args[1])
            return args[0]
        if function._schema.is_mutable and isinstance(args[0], Tensor) and args[0].is_meta:
            self._refuse_write(function, *args)
        return function(*args, **kwargs or {})

    def _refuse_write(self, function: Any, target: Tensor, *operands: Any) -> None:
        """Any other write than a copy would be lost, but for the zeros of padding."""
        sink, matrix = self._sinks.get(_storage(target)), self._matrices.get(_storage(target))
        if matrix is not None:
            raise _changed(matrix.name)
        is_zeroing = function is aten.zero_.default or (function is aten.fill_.Scalar and operands[0] == 0)
        if sink is not None and not is_zeroing:
            raise _changed(sink.name)

    def _copy(self, target: Tensor, source: Tensor) -> None:
        sink = self._sinks.get(_storage(target))
        name = "a dense layer" if sink is None else sink.name
        if target.shape != source.shape:
            raise ValueError(f"{name} needs {list(target.shape)}, but the checkpoint has {list(source.shape)}")
        if not source.is_meta:
            if sink is not None:
                sink.add(target, source)
            return
        matrix = self._matrices.get(_storage(source))
        if matrix is None:
            raise _changed(name)
        if sink is None:
            whole = matrix.values().contiguous().flatten()
            target.copy_(
                whole.as_strided(source.shape, source.stride(), whole.storage_offset() + source.storage_offset())
            )
        elif source.ndim > 2:
            for pair in zip(target.unbind(), source.unbind(), strict=True):
                self._copy(*pair)
        else:
            sink.add(target, _piece(name, matrix, source))


def _storage(tensor: Tensor) -> StorageWeakRef:
    return StorageWeakRef(tensor.untyped_storage())


def _piece(layer: str, matrix: Matrix, view: Tensor) -> Piece:
    """What a view of a matrix's stand-in shows."""
    inputs = matrix.shape[-1]
    if view.ndim != 2 or view.stride(1) != 1 or view.stride(0) % inputs:
        raise _changed(layer)
    row, column = divmod(int(view.storage_offset()), inputs)
    step = view.stride(0) // inputs
    piece = Piece(matrix, slice(row, row + len(view) * step, step), slice(column, column + view.shape[1]))
    piece.require_whole_blocks(layer)
    return piece


def _changed(layer: str) -> Exception:
    return NotImplementedError(
        f"vLLM's model changes the values of {layer} as it loads them, which cannot be done to blocks."
        " For a dense checkpoint, name the weight in the setting skip."
    )
