"""Packed weights that move and are saved with their model."""

import itertools
import weakref
from collections.abc import Callable
from typing import Any, Generic, TypeVar

import torch
from torch import nn

from lowbit import Experts, Weight

_Holder = TypeVar("_Holder")
_Packed = TypeVar("_Packed", Weight, Experts)
# Of what a pickle holds.
_VERSION = 1


class Handles(Generic[_Holder]):
    """An op's schema cannot hold a weight, so it holds a number. None is used twice."""

    def __init__(self) -> None:
        self._live: weakref.WeakValueDictionary[int, _Holder] = weakref.WeakValueDictionary()
        self._numbers = itertools.count()

    def add(self, holder: _Holder) -> int:
        handle = next(self._numbers)
        self._live[handle] = holder
        return handle

    def __getitem__(self, handle: int) -> _Holder:
        holder = self._live.get(handle)
        if holder is None:
            raise RuntimeError("this graph's quantized weight is gone: keep the model for as long as the graph")
        return holder


WEIGHTS: "Handles[Held[Any]]" = Handles()


def device_name(device: torch.device) -> str:
    """lowbit's name for a device of PyTorch's, which calls AMD's cards `cuda` too."""
    if device.type == "cpu":
        return "cpu"
    if device.type != "cuda":
        raise ValueError(f"a quantized weight cannot be on {device}")
    index = torch.cuda.current_device() if device.index is None else device.index
    return f"{'hip' if torch.version.hip else 'cuda'}:{index}"


def torch_device(name: str) -> torch.device:
    """Where the operands of a weight on lowbit's device are. A simulated card takes them from the host."""
    kind, _, index = name.partition(":")
    return torch.device("cuda", int(index)) if kind in ("cuda", "hip") else torch.device("cpu")


class Held(nn.Module, Generic[_Packed]):
    """Holds what lowbit has packed as `packed`, and packs it again when the module moves.

    Its state is `blocks`, the on-disk bytes with a row for each output, and `format`, that name in ASCII.
    """

    _marker: torch.Tensor
    packed: _Packed

    def __init__(self, packed: _Packed, dtype: torch.dtype = torch.float32) -> None:
        super().__init__()
        self.shape = torch.Size(packed.shape)
        # It follows `.to()`, and so tells the device and the type of the model around it.
        self.register_buffer("_marker", torch.empty(0, dtype=dtype, device=torch_device(packed.device)), False)
        self._adopt(packed)

    def _pack(self, blocks: Any, format: str, device: str) -> _Packed:
        """From what `to_blocks` gave, which must be of this module's shape."""
        raise NotImplementedError

    def _adopt(self, packed: _Packed) -> None:
        self.packed, self._handle = packed, WEIGHTS.add(self)

    @property
    def device(self) -> torch.device:
        return self._marker.device

    @property
    def dtype(self) -> torch.dtype:
        """The float type that the model computes in."""
        return self._marker.dtype

    def extra_repr(self) -> str:
        return f"{self.packed.format}, {list(self.shape)}"

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Any:
        marker = fn(self._marker)
        if marker.device != self.device:
            self.packed = self._pack(self.packed.to_blocks(), self.packed.format, device_name(marker.device))
        self._marker = marker
        return self

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        destination[prefix + "blocks"] = torch.from_numpy(self.packed.to_blocks())
        destination[prefix + "format"] = torch.tensor(
            list(self.packed.format.encode()), dtype=torch.uint8, device="cpu"
        )

    def _load_from_state_dict(
        self,
        state_dict: Any,
        prefix: str,
        local_metadata: Any,
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        keys = [prefix + "blocks", prefix + "format"]
        unexpected_keys += [key for key in state_dict if key.startswith(prefix) and key not in keys]
        missing_keys += [key for key in keys if key not in state_dict]
        if all(key in state_dict for key in keys):
            blocks, format = (state_dict[key] for key in keys)
            try:
                self.packed = self._pack(blocks, bytes(format.tolist()).decode(), self.packed.device)
            except (TypeError, ValueError) as error:
                error_msgs.append(f"{keys[0]}: {error}")

    def __getstate__(self) -> dict[str, Any]:
        # Not the weight itself, which would ignore `map_location`.
        packed = torch.from_numpy(self.packed.to_blocks()), self.packed.format
        return {**self.__dict__, "packed": packed, "version": _VERSION}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if (version := state.pop("version")) > _VERSION:
            raise ValueError(f"this weight was pickled in version {version}; this lowbit reads up to {_VERSION}")
        super().__setstate__(state)
        blocks, format = state["packed"]
        self._adopt(self._pack(blocks, format, device_name(self.device)))


class QuantWeight(Held[Weight]):
    """A `lowbit.Weight`, `packed`, as a module that moves and is saved with its model."""

    def _pack(self, blocks: Any, format: str, device: str) -> Weight:
        if blocks.shape[:-1] != self.shape[:1]:
            raise ValueError(f"the blocks are {list(blocks.shape)}, but the weight has {self.shape[0]} rows")
        return Weight.from_blocks(blocks, format, self.shape, device)
