"""Layers over a quantized weight."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

import lowbit
from lowbit.torch import _linear
from lowbit.torch._devices import device_name
from lowbit.torch._handles import handle_of
from lowbit.torch._held import accept_dense_state
from lowbit.torch._linear import linear
from lowbit.torch._weight import QuantWeight


def autocast(x: Tensor) -> Tensor:
    """What `nn.Linear` would make of its input."""
    # With no argument it answers for GPUs, in half the time.
    is_enabled = torch.is_autocast_enabled() if x.is_cuda else torch.is_autocast_enabled("cpu")
    return x.to(torch.get_autocast_dtype("cuda" if x.is_cuda else "cpu")) if is_enabled else x


class QuantLayer(nn.Module):
    """A layer whose `weight` is a `QuantWeight`. Given a parameter in its place, it becomes the dense layer."""

    weight: Any

    def _dense_class(self) -> type[nn.Module]:
        raise NotImplementedError

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name == "weight" and isinstance(value, QuantWeight):
            value.attach(self, name)
        elif name == "weight":
            self.__class__ = self._dense_class()
            # The hooks of accelerate keep the method that they wrap.
            if "_old_forward" in vars(self):
                self._old_forward = type(self).forward.__get__(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self.weight.attach(self, "weight")

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *others: Any, **keywords: Any) -> None:
        accept_dense_state(self, state_dict, prefix)
        loader = nn.Module if isinstance(self, QuantLayer) else type(self)
        loader._load_from_state_dict(self, state_dict, prefix, *others, **keywords)


class QuantLinear(QuantLayer, nn.Linear):
    """`nn.Linear` over a quantized weight. Its input and its bias have gradients; the weight is frozen.

    `rotation` is the one that a ParoQuant weight was encoded for.
    """

    # Whether it stands for a `Conv1D` of `transformers`, whose checkpoints hold the transpose.
    replaces_conv1d = False

    def __init__(
        self,
        weight: lowbit.Weight | QuantWeight,
        bias: Tensor | None = None,
        *,
        activations: str = "auto",
        rotation: lowbit.Rotation | None = None,
    ) -> None:
        nn.Module.__init__(self)
        if isinstance(weight, QuantWeight) and rotation is not None:
            raise ValueError("a QuantWeight holds its own rotation")
        self.weight = weight if isinstance(weight, QuantWeight) else QuantWeight(weight, rotation=rotation)
        self.activations = activations
        self.out_features, self.in_features = self.weight.shape
        if bias is not None and bias.shape != (self.out_features,):
            raise ValueError(f"the bias is {list(bias.shape)}, but the weight has {self.out_features} rows")
        if bias is not None and not isinstance(bias, nn.Parameter):
            bias = nn.Parameter(bias.detach().to(self.weight.device), bias.requires_grad)
        self.register_parameter("bias", bias)

    @classmethod
    def from_linear(cls, layer: nn.Linear, format: str, *, activations: str = "auto") -> "QuantLinear":
        """Encodes a layer's weight, on its device, and shares its bias."""
        values = layer.weight.detach()
        weight = QuantWeight(lowbit.quantize(values, format, device_name(values.device)), values.dtype)
        return cls(weight, layer.bias, activations=activations)

    def forward(self, x: Tensor) -> Tensor:
        # `Module.__getattr__` would be a tenth of the call. Pruning and parametrizing take a bias out of the table.
        weight: Any = self._modules["weight"]
        bias = self._parameters["bias"] if "bias" in self._parameters else self.bias  # noqa: SIM401
        return linear(autocast(x), weight, bias, self.activations)

    def _dense_class(self) -> type[nn.Module]:
        return TransposedLinear if self.replaces_conv1d else nn.Linear


class TransposedLinear(nn.Linear):
    """An `nn.Linear` whose state is a `Conv1D`'s. A quantized layer of GPT-2 becomes one when it is made dense.

    It cannot become a `Conv1D` again, since PEFT goes on merging and unmerging by the layout that it first saw.
    """

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination[prefix + "weight"] = destination[prefix + "weight"].T

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *others: Any, **keywords: Any) -> None:
        if prefix + "weight" in state_dict:
            state_dict[prefix + "weight"] = state_dict[prefix + "weight"].T
        super()._load_from_state_dict(state_dict, prefix, *others, **keywords)


class QuantEmbedding(QuantLayer, nn.Embedding):
    """`nn.Embedding` over a quantized weight, which a `QuantLinear` may share."""

    def __init__(self, weight: lowbit.Weight | QuantWeight, padding_idx: int | None = None) -> None:
        nn.Module.__init__(self)
        self.weight = weight if isinstance(weight, QuantWeight) else QuantWeight(weight)
        self.num_embeddings, self.embedding_dim = self.weight.shape
        self.__dict__.update(_EMBEDDING_SETTINGS, padding_idx=padding_idx)

    def __setstate__(self, state: dict[str, Any]) -> None:
        # Version 1 of the pickle has none of them.
        super().__setstate__(_EMBEDDING_SETTINGS | state)

    def forward(self, ids: Tensor) -> Tensor:
        return self.weight.lookup(ids)

    def _dense_class(self) -> type[nn.Module]:
        return nn.Embedding


_EMBEDDING_SETTINGS: dict[str, Any] = {
    "padding_idx": None,
    "max_norm": None,
    "norm_type": 2.0,
    "scale_grad_by_freq": False,
    "sparse": False,
}


def merged_linear(x: Tensor, layers: Sequence[QuantLinear], *, gated: bool = False) -> Tensor:
    """The results of up to three layers side by side, or with `gated` `silu(first) * second`. It has no gradient."""
    if len({layer.activations for layer in layers}) != 1:
        raise ValueError("merged_linear needs layers with one kind of activations")
    x = autocast(x)
    handles = [handle_of(layer.weight) for layer in layers]
    columns = layers[0].out_features if gated else sum(layer.out_features for layer in layers)
    biases = [layer.bias for layer in layers]
    return _linear.merged_linear(x, handles, columns, biases, layers[0].activations, gated, x.dtype)
