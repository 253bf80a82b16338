"""What a user can choose, and the checkpoints' schemes that can be read."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any

import numpy as np

import lowbit
from lowbit._native import Recipe
from lowbit.vllm import NAME

PAROQUANT = ("paroquant", "paroquant_mxfp4")
# For each scheme, the values that its keys may have if they are there.
_SCHEMES: dict[str, dict[str, tuple[object, ...]]] = {
    NAME: {"version": (1,)},
    "awq": {"bits": (4,), "group_size": (128,), "version": ("gemm", "GEMM"), "zero_point": (True,)},
    "paroquant": {"bits": (4, 5), "group_size": (128,), "format": ("int5-bitplane",)},
    "paroquant_mxfp4": {"bits": (4,)},
}


def require_known_scheme(scheme: Mapping[str, Any]) -> None:
    """`scheme` is a checkpoint's `quantization_config`."""
    method = scheme["quant_method"]
    if method not in _SCHEMES:
        raise ValueError(f"in vLLM, lowbit reads {', '.join(_SCHEMES)} and not {method}; leave out --quantization")
    for key, known in _SCHEMES[method].items():
        is_checked = key != "format" or scheme.get("bits") == 5
        if is_checked and scheme.get(key) not in (None, *known):
            raise ValueError(f"in vLLM, lowbit reads {method} with {key} = {known[0]}, and not {scheme[key]}")


@dataclass(frozen=True)
class Settings:
    """The keys of `--model-loader-extra-config`. All but `gguf` are as in `LowbitConfig`."""

    format: str | None = None
    pure: bool = False
    skip: Sequence[str] = ()
    activations: str | None = None
    # For each folder that stands in for a GGUF file, that file's path or its name on the hub.
    gguf: Mapping[str, str] = field(default_factory=dict)

    @classmethod
    def parse(cls, given: Mapping[str, Any]) -> "Settings":
        """Checks all that it can, so that a mistake shows before any worker has started."""
        for key in sorted(given.keys() - {known.name for known in fields(cls)}):
            raise ValueError(f"lowbit has no setting {key!r}, but format, pure, skip and activations")
        settings = cls(**given)
        if isinstance(settings.skip, str):
            raise TypeError(f"skip is a list of globs, such as [{settings.skip!r}]")
        # These need more than the share that a rank sees: an importance matrix, a rotation, or a tensor's scale.
        if settings.recipe.needs_imatrix or str(settings.recipe).startswith(("paro", "nvfp4")):
            raise ValueError(f"{settings.format} cannot be made while vLLM loads; make it with `lowbit quantize`")
        if settings.activations is not None:
            nothing = lowbit.Weight.from_blocks(b"", "q8_0", (0, 128))
            lowbit.linear(np.zeros((0, 128), np.float32), nothing, None, settings.activations)
        return settings

    @property
    def recipe(self) -> Recipe:
        return Recipe(self.format or "q4_k_m", self.pure)

    def require_no_recipe(self) -> None:
        if self.format is not None or self.pure or self.skip:
            raise ValueError("the model is quantized already, so format, pure and skip cannot be set")
