"""Reads the pieces that a layer was given, and packs them for its device."""

from collections.abc import Sequence

import torch
from torch import Tensor

import lowbit
from lowbit._native import block_len
from lowbit.torch._rotation import rotation_part
from lowbit.vllm._copies import Sink
from lowbit.vllm._matrix import Piece
from lowbit.vllm._ops import PackedExperts, PackedLinear, Stack


def pack_linear(sink: Sink, device: str, activations: str) -> PackedLinear:
    """Neighbours of one format and rotation become one weight."""
    runs: list[list[Piece]] = []
    for piece in sink.pieces():
        if runs and piece.joins(runs[-1][0]):
            runs[-1].append(piece)
        else:
            runs.append([piece])
    weights = []
    for run in runs:
        blocks = _blocks(run)
        if sink.is_padded:
            if len(runs) > 1 or run[0].matrix.rotation is not None:
                raise NotImplementedError(f"{sink.name}: an embedding or a head must have one format and no rotation")
            # Zero bytes are zeros in every format.
            blocks = torch.nn.functional.pad(blocks, (0, 0, 0, len(sink.parameter) - len(blocks)))
        weights.append(lowbit.Weight.from_blocks(blocks, run[0].matrix.format, (len(blocks), run[0].width), device))
    firsts = [run[0] for run in runs]
    return PackedLinear(weights, [_rotation(piece, device) for piece in firsts], _activations(firsts, activations))


def pack_experts(gate_up: Sink, down: Sink, gate: lowbit.Gate, device: str, activations: str) -> PackedExperts:
    """`gate_up` is `[E, 2 I, H]`, with each expert's gate before its up projection, and `down` is `[E, H, I]`."""
    count, width, inner = down.parameter.shape
    first, blocks = _read_stack(gate_up)
    gates, ups = (half.contiguous() for half in blocks.view(count, 2, inner, -1).unbind(1))
    gated = lowbit.Experts.from_blocks(gates, first.matrix.format, (count, inner, width), device, up=ups)
    second, blocks = _read_stack(down)
    downs = lowbit.Experts.from_blocks(blocks, second.matrix.format, (count, width, inner), device)
    return PackedExperts(
        Stack(gated, _rotation(first, device), _activations([first], activations)),
        Stack(downs, _rotation(second, device), _activations([second], activations)),
        gate,
    )


def _read_stack(sink: Sink) -> tuple[Piece, Tensor]:
    """The first piece, which all the others are like, and the blocks of them all."""
    pieces = sink.pieces()
    for piece in pieces:
        if not piece.joins(pieces[0]):
            names = f"{pieces[0].matrix.name} and {piece.matrix.name}"
            raise NotImplementedError(f"{sink.name}: {names} must have one format and one rotation")
    return pieces[0], _blocks(pieces)


def _blocks(pieces: Sequence[Piece]) -> Tensor:
    return torch.cat([piece.blocks() for piece in pieces])


def _rotation(piece: Piece, device: str) -> lowbit.Rotation | None:
    if piece.matrix.rotation is None:
        return None
    part = rotation_part(piece.matrix.rotation, piece.columns.start, piece.columns.stop)
    return lowbit.Rotation(*part.to_arrays(), device)


def _activations(pieces: Sequence[Piece], wanted: str) -> str:
    """A dense weight takes only floats, and so must the others of its input."""
    has_dense = any(block_len(piece.matrix.format) == 1 for piece in pieces)
    return "native" if has_dense and wanted != "auto" else wanted
