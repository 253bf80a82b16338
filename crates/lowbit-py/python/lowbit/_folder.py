"""The quantized modules of a Hugging Face folder, as a mapping."""

import os
from collections.abc import Iterator, Mapping

import numpy as np
from numpy.typing import NDArray

from lowbit._native import FolderReader, Weight


class QuantizedFolder(Mapping[str, Weight]):
    """A `Weight` for each quantized module, by the module's name. Each is loaded anew when it is asked for."""

    def __init__(self, path: str | os.PathLike[str], device: object = "cpu") -> None:
        self._reader = FolderReader(path)
        self._names = dict.fromkeys(self._reader.names())
        self._device = Weight.from_blocks(b"", "f32", (0, 0), device).device

    def with_order(self, name: str) -> tuple[Weight, NDArray[np.int64] | None]:
        """A module's weight and `order`, which is `None` without act-order. The weight takes `x[..., order]`."""
        if name not in self:
            raise KeyError(name)
        weight, order = self._reader.read(name, self._device)
        return weight, None if order is None else np.array(order, np.int64)

    def __getitem__(self, name: str) -> Weight:
        weight, order = self.with_order(name)
        if order is not None:
            raise ValueError(f"{name} has act-order, so its weight takes the inputs in another order; use with_order")
        return weight

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)


def open_folder(path: str | os.PathLike[str], device: object = "cpu") -> QuantizedFolder:
    """Opens an FP8, NVFP4, compressed-tensors, GPTQ or AWQ folder, whose weights are to be packed for `device`."""
    return QuantizedFolder(path, device)
