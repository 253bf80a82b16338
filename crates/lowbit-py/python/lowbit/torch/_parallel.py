"""Layers whose weight is shared out among the ranks of a `torch.distributed` group."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from lowbit._native import block_len
from lowbit.torch._layers import QuantLinear, autocast
from lowbit.torch._linear import linear
from lowbit.torch._rotation import ROTATION_GROUP

if dist.is_available():
    # PyTorch imports this at the first call of an op, and its default arguments would then keep the world's group
    # alive. A group that outlives `destroy_process_group` can abort the process at its exit.
    import torch.distributed.nn


def _share(total: int, multiple: int, group: dist.ProcessGroup | None) -> tuple[int, int]:
    """This rank's range. Shares differ by at most one run of `multiple`."""
    rank, ranks = dist.get_rank(group), dist.get_world_size(group)
    if multiple < 1 or total % multiple or total // multiple < ranks:
        raise ValueError(f"cannot share {total} features among {ranks} ranks in runs of {multiple}")
    runs = total // multiple
    return runs * rank // ranks * multiple, runs * (rank + 1) // ranks * multiple


def _summed(x: Tensor, group: dist.ProcessGroup | None) -> Tensor:
    x = x.clone(memory_format=torch.contiguous_format)
    dist.all_reduce(x, group=group)
    return x


class _SumResults(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, group: dist.ProcessGroup | None) -> Tensor:
        return _summed(x, group)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None]:
        return grads[0], None


class _SumGradients(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, group: dist.ProcessGroup | None) -> Tensor:
        ctx.group = group
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None]:
        return _summed(grads[0], ctx.group), None


class ColumnParallelLinear(nn.Module):
    """This rank's share of a layer's outputs, which are cut in runs of `multiple`. Every rank gives the whole input.

    The result is the share, `part` of the features, or with `gather` all of them.
    """

    def __init__(
        self, whole: QuantLinear, group: dist.ProcessGroup | None = None, *, multiple: int = 1, gather: bool = False
    ) -> None:
        super().__init__()
        self.group, self.gather, self.out_features = group, gather, whole.out_features
        self.part = start, stop = _share(whole.out_features, multiple, group)
        weight = whole.weight.part(rows=self.part)
        bias = whole.bias
        if bias is not None:
            bias = nn.Parameter(bias.detach()[start:stop].clone(), bias.requires_grad)
        self.local = QuantLinear(weight, bias, activations=whole.activations)

    def forward(self, x: Tensor) -> Tensor:
        y: Tensor = self.local(_SumGradients.apply(x, self.group))
        if self.gather:
            # A sum, since not every backend gathers shares of different sizes.
            y = _SumResults.apply(nn.functional.pad(y, (self.part[0], self.out_features - self.part[1])), self.group)
        return y


class RowParallelLinear(nn.Module):
    """This rank's share of a layer's inputs, which are cut in runs of `multiple`: by default, the format's block.

    The input is the share, `part` of the features, as a `ColumnParallelLinear` of the same `multiple` gives it. The
    ranks' products are added in float32, and every rank gets the whole result.
    """

    def __init__(
        self, whole: QuantLinear, group: dist.ProcessGroup | None = None, *, multiple: int | None = None
    ) -> None:
        super().__init__()
        self.group, self.activations, self.bias = group, whole.activations, whole.bias
        block = block_len(whole.weight.packed.format)
        if whole.weight.rotation is not None:
            block = max(block, ROTATION_GROUP)
        self.part = _share(whole.in_features, block if multiple is None else multiple, group)
        self.weight = whole.weight.part(columns=self.part)

    def forward(self, x: Tensor) -> Tensor:
        x = autocast(x)
        y: Tensor = _SumResults.apply(linear(x, self.weight, None, self.activations, torch.float32), self.group)
        return (y if self.bias is None else y + self.bias).to(x.dtype)
