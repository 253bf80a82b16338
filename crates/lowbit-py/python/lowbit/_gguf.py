"""GGUF files as mappings."""

import json
import math
import os
from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lowbit._native import Experts, GgufReader, Weight


class GgufFile(Mapping[str, Any]):
    """A file's tensors by name. Each is loaded anew when it is asked for.

    A matrix comes as a `Weight`, a stack of matrices as `Experts`, and anything else as a NumPy array of float32.
    `X.weight` in `nvfp4` with a tensor `X.scale` beside it comes in `nvfp4_scaled`, with that scale applied.
    """

    def __init__(self, path: str | os.PathLike[str], device: object = "cpu") -> None:
        self._reader = GgufReader(path)
        self._names = dict.fromkeys(self._reader.names())
        self._device = Weight.from_blocks(b"", "f32", (0, 0), device).device

    @cached_property
    def metadata(self) -> dict[str, Any]:
        """The file's keys and values. A float that is not finite is `None`."""
        return dict(json.loads(self._reader.metadata_json()))

    def format(self, name: str) -> str:
        """The name of a tensor's format."""
        return self._reader.describe(name)[0]

    def shape(self, name: str) -> tuple[int, ...]:
        """A tensor's shape, slowest dimension first."""
        return tuple(self._reader.describe(name)[1])

    def blocks(self, name: str) -> NDArray[np.uint8]:
        """A copy of a tensor's bytes, in its `format`."""
        return np.frombuffer(self._reader.blocks(name), np.uint8)

    def __getitem__(self, name: str) -> Any:
        blocks, format, shape = self.blocks(name), self.format(name), self.shape(name)
        if len(shape) == 2:
            return Weight.from_blocks(blocks, format, shape, self._device)
        if len(shape) == 3:
            return Experts.from_blocks(blocks, format, shape, self._device)
        return Weight.from_blocks(blocks, format, (1, math.prod(shape))).dequantize().reshape(shape)

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)


def open_gguf(path: str | os.PathLike[str], device: object = "cpu") -> GgufFile:
    """Opens a GGUF file, or any part of a split one, whose weights are to be packed for `device`."""
    return GgufFile(path, device)
