"""The settings that `from_pretrained` takes and `config.json` keeps."""

import os
from collections.abc import Iterable
from typing import Any

import numpy as np
from transformers.quantizers import register_quantization_config
from transformers.utils.quantization_config import QuantizationConfigMixin

import lowbit
from lowbit._native import Recipe
from lowbit.torch._transformers import NAME

# Of a folder that `save_pretrained` writes.
_VERSION = 1


@register_quantization_config(NAME)
class LowbitConfig(QuantizationConfigMixin):
    """Has `from_pretrained` quantize a model while it loads.

    `format` is a recipe or a format, read as `lowbit quantize --type` reads it: `q4_k` is the `q4_k_m` mix, unless
    `pure` asks for one format throughout. `imatrix` is the file of an importance matrix. The layers whose full dotted
    names match a glob of `skip` stay dense. `activations` is as in `lowbit.linear`; by default they stay floats, as in the
    dense model and in a layer that an adapter is merged into.
    """

    # The divisors of RoPE's frequencies in a model from a GGUF file, for which `transformers` has no setting.
    rope_divisors: list[float] | None = None

    def __init__(
        self,
        format: str = "q4_k_m",
        *,
        imatrix: str | os.PathLike[str] | None = None,
        skip: Iterable[str] = (),
        pure: bool = False,
        activations: str = "native",
    ) -> None:
        self.quant_method, self.version = NAME, _VERSION
        self.format, self.pure, self.activations = format, pure, activations
        self.imatrix = None if imatrix is None else os.fspath(imatrix)
        self.skip = [skip] if isinstance(skip, str) else list(skip)
        # A wrong name is to fail now, and not after the model has been fetched and encoded.
        Recipe(format, pure)
        lowbit.linear(
            np.zeros((0, 128), np.float32), lowbit.Weight.from_blocks(b"", "q8_0", (0, 128)), None, activations
        )

    # The dataclass that it derives from would compare only `quant_method`.
    def __eq__(self, other: object) -> bool:
        return isinstance(other, LowbitConfig) and vars(self) == vars(other)

    @classmethod
    def from_dict(cls, config_dict: dict[str, Any], return_unused_kwargs: bool = False, **kwargs: Any) -> Any:
        settings = dict(config_dict)
        settings.pop("quant_method", None)
        if (version := settings.pop("version", _VERSION)) > _VERSION:
            raise ValueError(f"this model was saved in version {version}; this lowbit reads up to {_VERSION}")
        divisors = settings.pop("rope_divisors", None)
        config = cls(**settings)
        if divisors is not None:
            config.rope_divisors = divisors
        unused = config.update(**kwargs)
        return (config, unused) if return_unused_kwargs else config
