"""Finding the matrices of a model, encoding them, and putting the results in their places."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import Tensor, nn

import lowbit
from lowbit.torch._devices import device_name
from lowbit.torch._experts import QuantExperts
from lowbit.torch._held import Held, Ownership, accept_dense_state, parameter_order
from lowbit.torch._layers import QuantEmbedding, QuantLinear, TransposedLinear
from lowbit.torch._weight import QuantWeight

# The classes of `transformers` that compute no more than `nn.Linear` does.
_LINEAR_CLASSES = ("Conv1D", "FalconLinear")
_STACK_NAMES = ("gate_up_proj", "gate_proj", "up_proj", "down_proj", "weight")
# The experts that are stored as `[E, K, N]` and have no `is_transposed` to say so.
_TRANSPOSED_STACKS = ("Llama4TextExperts", "AriaGroupedExpertsGemm")


@dataclass(frozen=True)
class Matrix:
    """A parameter that can be quantized: a layer's weight, an embedding or a stack of experts."""

    module_name: str
    module: nn.Module
    attribute: str
    # `[N, K]` or `[E, N, K]`, which is the parameter's shape unless that is `transposed`.
    shape: tuple[int, ...]
    transposed: bool

    @property
    def name(self) -> str:
        return f"{self.module_name}.{self.attribute}"

    @property
    def parameter(self) -> Tensor:
        return getattr(self.module, self.attribute)

    @property
    def is_stack(self) -> bool:
        return len(self.shape) == 3

    @property
    def is_embedding(self) -> bool:
        return isinstance(self.module, nn.Embedding)

    @property
    def storage_device(self) -> str:
        """Where its packed form belongs. What is offloaded stays in the host's memory."""
        return "cpu" if _offloading_hook(self.module) else device_name(self.parameter.device)

    def matches(self, patterns: Iterable[str]) -> bool:
        return any(fnmatchcase(name, pattern) for name in (self.module_name, self.name) for pattern in patterns)

    def read(self) -> Tensor:
        hook = _offloading_hook(self.module)
        values = hook.weights_map[self.attribute] if hook else self.parameter
        if values.is_meta:
            raise ValueError(f"{self.name} is on the meta device, and has no values to quantize")
        return values.detach()

    def encode(
        self, values: Tensor, format: str, device: str, activations: str, importance: Any = None, rotated: bool = False
    ) -> Held[Any]:
        """`values` have the parameter's layout."""
        rows = values.mT.contiguous() if self.transposed else values
        try:
            if rows.shape != self.shape:
                raise ValueError(
                    f"the values are {list(values.shape)}, but the model needs {list(self.parameter.shape)}"
                )
            rotation = lowbit.Rotation.fit(rows, importance=importance) if rotated else None
            packed = lowbit.quantize(rows, format, device, importance=importance, rotation=rotation)
        except ValueError as error:
            raise ValueError(f"{self.name}: {error}") from None
        return self.hold(packed, values.dtype, activations, rotation)

    def hold(
        self, packed: Any, dtype: torch.dtype, activations: str, rotation: lowbit.Rotation | None = None
    ) -> Held[Any]:
        if not self.is_stack:
            return QuantWeight(packed, dtype, rotation)
        return QuantExperts(packed, activations=activations, rotation=rotation, dtype=dtype, transposed=self.transposed)


def find_matrices(model: nn.Module) -> Iterator[Matrix]:
    """All that can be quantized, under each of their names."""
    for name, module in model.named_modules(remove_duplicate=False):
        kind = type(module).__name__
        for attribute, parameter in module.named_parameters(recurse=False):
            is_lookup = isinstance(module, nn.Embedding) and module.max_norm is None
            if attribute == "weight" and (_is_plain_linear(module) or is_lookup):
                transposed = kind == "Conv1D"
            elif parameter.ndim == 3 and attribute in _STACK_NAMES and "Expert" in kind and _is_of_transformers(module):
                transposed = getattr(module, "is_transposed", kind in _TRANSPOSED_STACKS)
            else:
                continue
            yield Matrix(name, module, attribute, tuple((parameter.mT if transposed else parameter).shape), transposed)


def install(model: nn.Module, weights: Mapping[Matrix, Held[Any]], activations: str) -> None:
    """Puts each weight in the place of its matrix. Plain layers are replaced, and other modules only get the weight."""
    by_module: dict[nn.Module, dict[str, Held[Any]]] = defaultdict(dict)
    for matrix, weight in weights.items():
        by_module[matrix.module][matrix.attribute] = weight
    replacements = {module: _converted(module, held, activations) for module, held in by_module.items()}
    for matrix in weights:
        model.set_submodule(matrix.module_name, replacements[matrix.module])
        # A LoRA layer that was made for a `Conv1D` would merge the transpose of its adapter.
        parent = model.get_submodule(matrix.module_name.rpartition(".")[0])
        if matrix.transposed and getattr(parent, "fan_in_fan_out", False):
            parent.fan_in_fan_out = False


def _converted(module: nn.Module, weights: Mapping[str, Held[Any]], activations: str) -> nn.Module:
    _end_offloading(module, weights)
    layer: nn.Module
    if _is_plain_linear(module):
        layer = QuantLinear(weights["weight"], module.bias, activations=activations)  # type: ignore[arg-type]
        layer.replaces_conv1d = type(module).__name__ in ("Conv1D", TransposedLinear.__name__)
    elif type(module) is nn.Embedding:
        layer = QuantEmbedding(weights["weight"], module.padding_idx)  # type: ignore[arg-type]
    else:
        if not hasattr(module, "_ownership"):
            module.register_load_state_dict_pre_hook(accept_dense_state)
        vars(module)["_ownership"] = Ownership(module, weights, parameter_order(module))
        for attribute, weight in weights.items():
            delattr(module, attribute)
            module.add_module(attribute, weight)
        return module
    if hasattr(module, "_hf_hook"):
        from accelerate.hooks import add_hook_to_module

        add_hook_to_module(layer, module._hf_hook)
    # Tells `transformers` not to zero its bias when it loads an adapter.
    layer._is_hf_initialized = True
    return layer.train(module.training)


def _offloading_hook(module: nn.Module) -> Any:
    """The hook with which accelerate fetches a module's parameters from the host or the disk for each call."""
    hook = getattr(module, "_hf_hook", None)
    return next((hook for hook in getattr(hook, "hooks", [hook]) if getattr(hook, "offload", False)), None)


def _end_offloading(module: nn.Module, weights: Mapping[str, Held[Any]]) -> None:
    """Packed weights are multiplied where they are, so only the biases go to the device, and they stay there."""
    hook = _offloading_hook(module)
    if hook is None:
        return
    from accelerate.utils import set_module_tensor_to_device

    for attribute, tensor in [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]:
        if attribute in weights:
            weights[attribute].offload_from(torch.device(hook.execution_device))
            in_memory = getattr(getattr(hook.weights_map, "dataset", None), "state_dict", {})
            in_memory.pop(getattr(hook.weights_map, "prefix", "") + attribute, None)
        elif tensor.is_meta:
            set_module_tensor_to_device(module, attribute, hook.execution_device, hook.weights_map[attribute])
    hook.offload = False


def _is_plain_linear(module: nn.Module) -> bool:
    """Any other subclass may compute something else."""
    is_known = type(module).__name__ in _LINEAR_CLASSES and _is_of_transformers(module)
    return is_known or type(module) in (nn.Linear, TransposedLinear)


def _is_of_transformers(module: nn.Module) -> bool:
    return type(module).__module__.startswith("transformers.")
