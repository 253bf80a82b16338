"""What a quantized matrix and a stack of experts share: they move, and are saved, with their model."""

import weakref
from collections.abc import Callable, Mapping
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor, nn

from lowbit import Experts, Rotation, Weight
from lowbit.torch._as_tensor import AsTensor, plain
from lowbit.torch._devices import device_name, torch_device
from lowbit.torch._handles import register
from lowbit.torch._rotation import ROTATION_KEYS

_Packed = TypeVar("_Packed", Weight, Experts)
# Of what a pickle holds. Version 1 had no rotation, and `_marker` among the buffers.
_VERSION = 2
STATE_KEYS = ("blocks", "format", *ROTATION_KEYS)


class Held(AsTensor, nn.Module, Generic[_Packed]):
    """Holds what lowbit has packed as `packed`, and packs it again when the module moves.

    Its state is `blocks`, the on-disk bytes with a row for each output, `format`, that name in ASCII, and the arrays of
    any `rotation`.
    """

    packed: _Packed
    rotation: Rotation | None
    # Whether it stays on the CPU, and is multiplied there, though its model runs on a GPU.
    is_offloaded = False
    # Tells `transformers` not to fill it with random values.
    _is_hf_initialized = True

    def __init__(self, packed: _Packed, dtype: torch.dtype = torch.float32, rotation: Rotation | None = None) -> None:
        super().__init__()
        self.shape = torch.Size(packed.shape)
        # It follows `.to()`, and so tells the device and the type of the model around it.
        self._marker = torch.empty(0, dtype=dtype, device=torch_device(packed.device))
        self._begin()
        self._hold(packed, None if rotation is None else rotation.to_arrays())

    def _begin(self) -> None:
        """Makes what belongs to this object alone, and so is never copied or pickled."""
        register(self)
        self._owners: weakref.WeakKeyDictionary[nn.Module, str] = weakref.WeakKeyDictionary()

    def _hold(self, packed: _Packed, rotation_arrays: Any) -> None:
        rotation = None
        if rotation_arrays is not None:
            scales, pairs, theta = rotation_arrays
            rotation = Rotation(scales, pairs, theta, packed.device)
            if rotation.columns != packed.shape[-1]:
                raise ValueError(f"the rotation has {rotation.columns} channels, but the weight has {packed.shape[-1]}")
        self.packed, self.rotation = packed, rotation

    def _pack(self, blocks: Any, format: str, device: str) -> _Packed:
        """From what `to_blocks` gave, which must be of this module's shape."""
        raise NotImplementedError

    def _state(self) -> dict[str, Tensor]:
        state = {
            "blocks": torch.from_numpy(self.packed.to_blocks()),
            "format": torch.tensor(list(self.packed.format.encode()), dtype=torch.uint8, device="cpu"),
        }
        if self.rotation is not None:
            state |= zip(ROTATION_KEYS, map(torch.from_numpy, self.rotation.to_arrays()), strict=True)
        return state

    def _restore(self, state: Mapping[str, Tensor], device: str) -> None:
        self._hold(self._pack(state["blocks"], format_in(state), device), rotation_in(state))

    @property
    def device(self) -> torch.device:
        """Where its inputs and results are."""
        return self._marker.device

    @property
    def dtype(self) -> torch.dtype:
        """The float type that the model computes in."""
        return vars(self).get("_cast_with", self._marker).dtype

    @property
    def nbytes(self) -> int:
        """The memory that it takes."""
        rotation_bytes = 0 if self.rotation is None else sum(array.nbytes for array in self.rotation.to_arrays())
        return self.packed.packed_bytes + rotation_bytes

    def cast_with(self, parameter: nn.Parameter) -> None:
        """Has `dtype` follow one of the model's parameters, for code that casts those one by one, as PEFT does."""
        self.__dict__["_cast_with"] = parameter

    def offload_from(self, device: torch.device) -> None:
        """Has a weight on the CPU take its inputs from `device`, and give its results there."""
        self._marker, self.is_offloaded = self._marker.to(device), device.type != "cpu"

    def nearby(self, x: Tensor) -> Tensor:
        """An operand, where the kernels can read it."""
        return x.cpu() if self.is_offloaded else x

    def attach(self, owner: nn.Module, name: str) -> None:
        """Notes that it is this attribute of a module, which is to get a parameter in its place if it is written."""
        self._owners[owner] = name

    def _places(self) -> list[tuple[nn.Module, str]]:
        return [(owner, name) for owner, name in self._owners.items() if owner._modules.get(name) is self]

    @property
    def is_shared(self) -> bool:
        return len(self._places()) > 1

    def alias(self) -> Any:
        """Another holder of the same memory, which can be made dense on its own."""
        other = object.__new__(type(self))
        other.__dict__.update(vars(self))
        other._begin()
        return other

    def make_dense(self, values: Tensor) -> None:
        if "_dense" not in vars(self):
            places = self._places()
            if not places:
                raise RuntimeError("a quantized weight cannot be written outside its layer; dequantize() gives a copy")
            with torch.inference_mode(False):
                self.__dict__["_dense"] = nn.Parameter(plain(values), requires_grad=False)
            for owner, name in places:
                setattr(owner, name, self._dense)
        self._dense.data = plain(values)

    def decode_in_place(self) -> None:
        """Has its layers use its decoded values in its place."""
        self.make_dense(self.dequantize())

    def dequantize(self) -> Tensor:
        # Whoever wrote to it may still hold it, and must see what was written.
        return self._dense.detach() if "_dense" in vars(self) else self._decode()

    def _decode(self) -> Tensor:
        raise NotImplementedError

    def extra_repr(self) -> str:
        return f"{self.packed.format}, {list(self.shape)}{'' if self.rotation is None else ', rotated'}"

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        marker = fn(self._marker.to(self.dtype))
        if marker.device != self.device:
            self._restore(self._state(), device_name(marker.device))
            self.is_offloaded = False
        if marker.dtype != self.dtype:
            self.__dict__.pop("_cast_with", None)
        self._marker = marker
        return self

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        destination.update({prefix + key: tensor for key, tensor in self._state().items()})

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
        state = {key.removeprefix(prefix): value for key, value in state_dict.items() if key.startswith(prefix)}
        unexpected_keys += [prefix + key for key in state if key not in STATE_KEYS]
        missing = [prefix + key for key in required_keys(state) if key not in state]
        missing_keys += missing
        if not missing:
            try:
                self._restore(state, self.packed.device)
            except (TypeError, ValueError) as error:
                error_msgs.append(f"{prefix}blocks: {error}")

    def __getstate__(self) -> dict[str, Any]:
        own = ("packed", "rotation", "_serial_handle", "_random_handle", "_owners")
        attributes = {name: value for name, value in super().__getstate__().items() if name not in own}
        # Not the weight itself, which would ignore `map_location`.
        return {**attributes, "state": self._state(), "version": _VERSION}

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        version = attributes.pop("version")
        if version > _VERSION:
            raise ValueError(f"this weight was pickled in version {version}; this lowbit reads up to {_VERSION}")
        if version == 1:
            _upgrade_from_version_1(attributes)
        state = attributes.pop("state")
        super().__setstate__(attributes)
        self._begin()
        self._restore(state, "cpu" if self.is_offloaded else device_name(self.device))


def weights_of(owner: nn.Module) -> dict[str, Held[Any]]:
    """A module's own quantized weights, by attribute."""
    return {name: child for name, child in owner._modules.items() if isinstance(child, Held)}


class Ownership:
    """Kept by a module that is no layer of lowbit's, so that a copy of it is known to the copies of its weights.

    `order` names the module's parameters as they were listed before any was quantized.
    """

    def __init__(self, owner: nn.Module, weights: Mapping[str, Held[Any]], order: list[str]) -> None:
        self.owner, self.order = weakref.ref(owner), order
        for name, weight in weights.items():
            weight.attach(owner, name)

    def __reduce__(self) -> tuple[Any, ...]:
        owner: Any = self.owner()
        return Ownership, (owner, weights_of(owner), self.order)


def parameter_order(owner: nn.Module) -> list[str]:
    """The names of a module's own parameters and quantized weights, in the order of the dense module."""
    ownership = vars(owner).get("_ownership")
    return [*weights_of(owner), *owner._parameters] if ownership is None else ownership.order


def accept_dense_state(owner: nn.Module, state_dict: dict[str, Any], prefix: str, *_: Any) -> None:
    """Before a module loads its state: makes dense those of its weights for which that has floats and no blocks."""
    for name, weight in weights_of(owner).items():
        if prefix + name not in state_dict:
            continue
        if f"{prefix}{name}.blocks" in state_dict:
            # It is the stub that `save_pretrained` adds.
            del state_dict[prefix + name]
        else:
            weight.decode_in_place()


def _upgrade_from_version_1(attributes: dict[str, Any]) -> None:
    blocks, format = attributes.pop("packed")
    attributes["state"] = {"blocks": blocks, "format": torch.tensor(list(format.encode()), device="cpu")}
    attributes["_marker"] = attributes["_buffers"].pop("_marker")
    del attributes["_handle"]


def required_keys(state: Mapping[str, Any]) -> tuple[str, ...]:
    """What a weight's state must have: with a part of a rotation, all of it."""
    return STATE_KEYS if any(key in state for key in ROTATION_KEYS) else ("blocks", "format")


def format_in(state: Mapping[str, Tensor]) -> str:
    return bytes(state["format"].tolist()).decode()


def rotation_in(state: Mapping[str, Tensor]) -> list[Tensor] | None:
    return [state[key] for key in ROTATION_KEYS] if "pairs" in state else None
