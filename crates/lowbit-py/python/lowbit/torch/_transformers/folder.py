"""Quantized weights in a folder of `save_pretrained`.

A weight `X` is stored as in a state dict: `X.blocks`, `X.format` and so on. `X` itself is a stub, one column of uint8.
With lowbit, the stub is what `transformers` loads and ties. Without it, its shape makes the load fail.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor, nn
from transformers.utils.logging import tqdm

import lowbit
from lowbit.torch._held import STATE_KEYS, Held, format_in, required_keys, rotation_in
from lowbit.torch._matrices import Matrix, find_matrices


def state_to_save(model: Any) -> dict[str, Tensor]:
    state = model.state_dict()
    weights = {name: module for name, module in model.named_modules(remove_duplicate=False) if isinstance(module, Held)}
    for name, weight in weights.items():
        is_tied = weights.get(model.all_tied_weights_keys.get(name)) is weight
        if is_tied:
            for key in STATE_KEYS:
                state.pop(f"{name}.{key}", None)
        else:
            state[name] = torch.zeros((weight.shape[0], 1), dtype=torch.uint8, device="cpu")
    return state


def _is_stub(tensor: Tensor) -> bool:
    return tensor.dtype == torch.uint8 and tensor.shape[1:] == (1,)


class StoredWeights:
    """The quantized weights in a model's files, of which it reads the headers now and the blocks one at a time."""

    def __init__(self, model: Any, files: Sequence[str] | None) -> None:
        self.files: dict[str, str] = {}
        shapes: dict[str, list[int]] = {}
        for file in [file for file in files or () if str(file).endswith(".safetensors")]:
            with safe_open(file, "pt") as tensors:
                for key in tensors.keys():  # noqa: SIM118
                    self.files[key], shapes[key] = file, tensors.get_slice(key).get_shape()

        self.matrices = {matrix.name: matrix for matrix in find_matrices(model)}
        # For each matrix that is stored quantized, its name in the files, and its bytes.
        self.keys: dict[str, str] = {}
        self.sizes: dict[str, int] = defaultdict(int)
        for key in [key.removesuffix(".blocks") for key in shapes if key.endswith(".blocks")]:
            name = _name_in_model(key, model.base_model_prefix, self.matrices)
            if name is None:
                # `transformers` reports a stub that it has no place for, as of a head that this model does not have.
                if key not in shapes:
                    raise ValueError(f"the model has no place for the quantized weight {key}")
                continue
            self.keys[name], self.sizes[name] = key, torch.Size(shapes[f"{key}.blocks"]).numel()
            # A GGUF file may have a bias that the architecture's config cannot ask for.
            module = self.matrices[name].module
            bias_shape = shapes.get(key.removesuffix("weight") + "bias")
            if bias_shape is not None and getattr(module, "bias", True) is None:
                module.bias = nn.Parameter(module.weight.new_empty(bias_shape))

    @property
    def has_stubs(self) -> bool:
        """A model that did not know that it was quantized saved none, and kept its checkpoint's layout."""
        return any(key in self.files for key in self.keys.values())

    def load(self, model: Any, dtype: torch.dtype, activations: str) -> dict[Matrix, Held[Any]]:
        """Once `transformers` has loaded the rest: a weight for each stored matrix, and for those tied to one."""
        weights = {}
        for name in tqdm(self.keys, desc="Packing weights"):
            weights[self.matrices[name]] = self._read(self.matrices[name], dtype, activations)
        for target, source in model.all_tied_weights_keys.items():
            if source in self.keys and target in self.matrices and target not in self.keys:
                weights[self.matrices[target]] = weights[self.matrices[source]]
        names = {matrix.name for matrix in weights}
        for name, parameter in model.named_parameters(remove_duplicate=False):
            if _is_stub(parameter) and name not in names:
                raise ValueError(f"no safetensors file has the blocks of the quantized weight {name}")
        return weights

    def _read(self, matrix: Matrix, dtype: torch.dtype, activations: str) -> Held[Any]:
        key, device = self.keys[matrix.name], matrix.storage_device
        state = {}
        for part in STATE_KEYS:
            if (file := self.files.get(f"{key}.{part}")) is not None:
                with safe_open(file, "pt") as tensors:
                    state[part] = tensors.get_tensor(f"{key}.{part}")
        try:
            for part in required_keys(state):
                if part not in state:
                    raise ValueError(f"its {part} is missing")
            if state["blocks"].shape[-len(matrix.shape) : -1] != matrix.shape[:-1]:
                raise ValueError(
                    f"the blocks are {list(state['blocks'].shape)}, but the model needs {list(matrix.shape)}"
                )
            kind = lowbit.Experts if matrix.is_stack else lowbit.Weight
            packed = kind.from_blocks(state["blocks"], format_in(state), matrix.shape, device)
            arrays = rotation_in(state)
            return matrix.hold(packed, dtype, activations, None if arrays is None else lowbit.Rotation(*arrays))
        except ValueError as error:
            raise ValueError(f"the quantized weight {key}: {error}") from None


def _name_in_model(key: str, prefix: str, names: Mapping[str, Any]) -> str | None:
    """A base model can be loaded from the folder of one with a head, and the other way round."""
    return next((name for name in (key, key.removeprefix(f"{prefix}."), f"{prefix}.{key}") if name in names), None)
