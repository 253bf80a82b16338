"""An op's schema cannot hold a weight, so it holds a number that names one."""

import itertools
import secrets
import weakref
from typing import Any

import torch

_weights: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
# Small numbers stay free, since programs that earlier releases exported hold them.
_serials = itertools.count(1 << 40)


def register(weight: Any) -> None:
    """Gives a weight its two numbers. Neither is ever given to another."""
    weight._serial_handle = next(_serials)
    weight._random_handle = (1 << 62) + secrets.randbits(62)
    _weights[weight._serial_handle] = _weights[weight._random_handle] = weight


def handle_of(weight: Any) -> int:
    """The number for the graph that is being traced.

    `torch.compile` gets the serial one, which is the same in each run of a program and so lets its cache work. Any other
    graph may be saved, and must not name some other weight in the process that loads it.
    """
    is_compiled = torch.compiler.is_compiling() and not torch.compiler.is_exporting()
    return weight._serial_handle if is_compiled else weight._random_handle


def weight_of(number: int) -> Any:
    weight = _weights.get(number)
    if weight is None:
        raise RuntimeError(
            "this graph's quantized weight is not in this process: a graph does not hold its weights, so keep the model"
            " for as long as the graph, and trace it again in another process"
        )
    return weight
