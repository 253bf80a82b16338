"""Lets code that expects a tensor have a quantized weight.

Models read `layer.weight` in many ways, and PEFT merges an adapter with `layer.weight.data += delta`. A read gets the
decoded values. A write makes the weight dense, since encoding it again would round the change away.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only


class AsTensor:
    shape: torch.Size
    requires_grad = False
    is_meta = False
    grad = None

    def dequantize(self) -> Tensor:
        """Its values, in the type and on the device of the model around it."""
        raise NotImplementedError

    def make_dense(self, values: Tensor) -> None:
        """Has its layers use these values in its place."""
        raise NotImplementedError

    def _shortcut(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Tensor | None:
        """The result of a function of PyTorch's, if a kernel computes it without decoding the weight."""
        return None

    @property
    def data(self) -> Tensor:
        if torch.compiler.is_compiling():
            return self.dequantize()
        # Only outside inference mode does a tensor count the writes to it.
        with torch.inference_mode(False):
            values = self.dequantize()
            return _Watched.of(values, self, values)

    @data.setter
    def data(self, values: Tensor) -> None:
        self.make_dense(values)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def dim(self) -> int:
        return len(self.shape)

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def numel(self) -> int:
        return self.shape.numel()

    def data_ptr(self) -> int:
        """Libraries compare these to find tied weights. It is no address of its values."""
        return id(self)

    def __getattr__(self, name: str) -> Any:
        if not name.startswith("_") and name not in ("data", "dtype", "device", "shape") and hasattr(Tensor, name):
            return getattr(self.data, name)
        inherited = getattr(super(), "__getattr__", self.__getattribute__)
        return inherited(name)

    @classmethod
    def __torch_function__(cls, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if len(args) > 1 and isinstance(args[1], AsTensor):
            result = args[1]._shortcut(function, *args, **kwargs)
            if result is not None:
                return result
        args, kwargs = tree_map_only(AsTensor, lambda weight: weight.data, (args, kwargs))
        return function(*args, **kwargs)


def on_values(name: str) -> Callable[..., Any]:
    """A method that is the decoded tensor's."""

    def method(self: AsTensor, *args: Any, **kwargs: Any) -> Any:
        return getattr(self.data, name)(*args, **kwargs)

    return method


# Python looks for operators on the class, and so never asks `__getattr__`.
for _operator in ("getitem", "setitem", "neg", "add", "radd", "sub", "rsub", "mul", "rmul", "truediv", "pow", "matmul"):
    setattr(AsTensor, f"__{_operator}__", on_values(f"__{_operator}__"))


class _Watched(Tensor):
    """A weight's decoded values, or a view of them, which takes the weight's place once it is written."""

    weight: AsTensor
    whole: Tensor

    @classmethod
    def of(cls, view: Tensor, weight: AsTensor, whole: Tensor) -> "_Watched":
        watched = view.as_subclass(cls)
        watched.weight, watched.whole = weight, whole
        return watched

    @classmethod
    def __torch_function__(cls, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            watched = [(x, x._version) for x in tree_leaves((args, kwargs)) if isinstance(x, cls)]
            result = function(*args, **(kwargs or {}))
            for x, version in watched:
                if x._version != version:
                    x.weight.make_dense(x.whole)
                result = tree_map_only(Tensor, x._watch_if_view, result)
            return result

    def _watch_if_view(self, x: Tensor) -> Tensor:
        is_view = type(x) is Tensor and torch._C._is_alias_of(x, self.whole)
        return self.of(x, self.weight, self.whole) if is_view else x

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.clone().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.clone()


def plain(values: Tensor) -> Tensor:
    """The same memory as an ordinary tensor."""
    with torch._C.DisableTorchFunctionSubclass():
        return values.detach().as_subclass(Tensor)
