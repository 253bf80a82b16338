"""What a model of `transformers` must do differently once some of its parameters are quantized weights."""

from functools import cache
from typing import Any

import torch
from torch import nn

from lowbit.torch._held import Held


def quantized_weights(model: nn.Module) -> list[Held[Any]]:
    return [module for module in model.modules() if isinstance(module, Held)]


def _distinct_weights(model: nn.Module) -> list[Held[Any]]:
    """One of those that share their memory."""
    return list({id(weight.packed): weight for weight in quantized_weights(model)}.values())


def count_weights(model: nn.Module) -> int:
    return sum(weight.numel() for weight in (*model.parameters(), *quantized_weights(model)))


class QuantizedModel:
    """The methods of `PreTrainedModel` that would see only the dense parameters."""

    @property
    def device(self: Any) -> torch.device:
        return _first_weight(self).device

    @property
    def dtype(self: Any) -> torch.dtype:
        return _first_weight(self).dtype

    def get_memory_footprint(self: Any, return_buffers: bool = True) -> int:
        dense = dense_class(self).get_memory_footprint(self, return_buffers)
        return dense + sum(weight.nbytes for weight in _distinct_weights(self))

    def num_parameters(self: Any, only_trainable: bool = False, exclude_embeddings: bool = False) -> int:
        weights = set() if only_trainable else set(_distinct_weights(self))
        if exclude_embeddings:
            weights -= {module._modules.get("weight") for module in self.modules() if isinstance(module, nn.Embedding)}
        dense = dense_class(self).num_parameters(self, only_trainable, exclude_embeddings)
        return dense + sum(weight.numel() for weight in weights)

    def get_parameter_or_buffer(self: Any, target: str) -> Any:
        """`tie_weights` finds its source with this."""
        parent, _, name = target.rpartition(".")
        weight = self.get_submodule(parent)._modules.get(name)
        return weight if isinstance(weight, Held) else dense_class(self).get_parameter_or_buffer(self, target)

    def save_pretrained(self: Any, *args: Any, **kwargs: Any) -> Any:
        # A checkpoint's own layout may cut or transpose a tensor, which cannot be done to blocks.
        if quantized_weights(self):
            kwargs["save_original_format"] = False
        return dense_class(self).save_pretrained(self, *args, **kwargs)

    def __reduce_ex__(self: Any, protocol: Any) -> Any:
        return _new_quantized_model, (dense_class(self),), self.__getstate__()


def _first_weight(module: nn.Module) -> Any:
    """The first weight of floats, dense or quantized. `generate` asks for it several times a token."""
    if isinstance(module, Held):
        return module
    for parameter in module._parameters.values():
        if parameter is not None and parameter.is_floating_point():
            return parameter
    for child in module._modules.values():
        if child is not None and (weight := _first_weight(child)) is not None:
            return weight
    return None


@cache
def quantized_class(dense: type) -> type:
    """A subclass that goes by the same name, under which `transformers` saves a model and finds its settings."""
    return type(
        dense.__name__, (QuantizedModel, dense), {"__module__": dense.__module__, "__qualname__": dense.__qualname__}
    )


def dense_class(model: QuantizedModel) -> Any:
    classes = type(model).__mro__
    return classes[classes.index(QuantizedModel) + 1]


def _new_quantized_model(dense: type) -> Any:
    """An empty model, for a pickle or a copy to fill."""
    return object.__new__(quantized_class(dense))


def rotary_embeddings(model: Any) -> dict[str, Any]:
    """The modules that hold RoPE's frequencies, by their names in the base model, which differ among families."""
    children = model.base_model.named_children()
    return {name: module for name, module in children if type(module).__name__.endswith("RotaryEmbedding")}


def divide_rope(model: Any, divisors: list[float]) -> None:
    [rotary] = rotary_embeddings(model).values()
    rotary.inv_freq = rotary.inv_freq / torch.tensor(divisors, device=rotary.inv_freq.device)
