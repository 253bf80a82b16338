"""What PyTorch needs of a ParoQuant rotation beyond the forward pass."""

import numpy as np
import torch
from torch import Tensor

from lowbit import Rotation

# A rotation mixes channels only within groups of this many.
ROTATION_GROUP = 128
# The names of its arrays, in the order of `Rotation.to_arrays`.
ROTATION_KEYS = ("channel_scales", "pairs", "theta")


def times_rotation(rows: Tensor, rotation: Rotation | None) -> Tensor:
    """`rows @ R`, where `R x` is the rotated `x`. It gives a weight's rows, or a gradient, for the plain input."""
    if rotation is None:
        return rows
    groups = rotation.columns // ROTATION_GROUP
    columns = rotation.apply(np.tile(np.eye(ROTATION_GROUP, dtype=np.float32), groups))
    blocks = torch.from_numpy(columns).to(rows.device).unflatten(1, (groups, ROTATION_GROUP))
    product = torch.einsum("...gj,igj->...gi", rows.float().unflatten(-1, (groups, ROTATION_GROUP)), blocks)
    return product.flatten(-2).to(rows.dtype).contiguous()


def rotation_part(rotation: Rotation, start: int, stop: int) -> Rotation:
    """The rotation of a range of the channels."""
    if start % ROTATION_GROUP or stop % ROTATION_GROUP:
        raise ValueError(f"the columns {start} to {stop} cut a rotation's group of {ROTATION_GROUP}")
    scales, pairs, theta = rotation.to_arrays()
    return Rotation(scales[start:stop], pairs[:, start:stop], theta[:, start // 2 : stop // 2], rotation.device)
