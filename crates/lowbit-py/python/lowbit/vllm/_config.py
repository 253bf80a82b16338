"""The quantization method. Every vLLM process imports this, so the rest is imported only once a model needs it."""

from typing import Any

import torch
from vllm.model_executor.layers.quantization import QUANTIZATION_METHODS, QuantizationConfig

from lowbit.vllm import NAME
from lowbit.vllm._settings import PAROQUANT, require_known_scheme


class LowbitQuantization(QuantizationConfig):
    """`scheme` is the checkpoint's `quantization_config`, which is empty for a dense one."""

    def __init__(self, scheme: dict[str, Any] | None = None) -> None:
        super().__init__()
        self.scheme = dict(scheme or {})
        _register_loader()

    def __setstate__(self, state: dict[str, Any]) -> None:
        # A worker learns that the model is lowbit's by unpickling this.
        self.__dict__.update(state)
        _register_loader()

    def get_name(self) -> str:
        return NAME

    def get_supported_act_dtypes(self) -> list[torch.dtype]:
        return [torch.bfloat16, torch.float16, torch.float32]

    @classmethod
    def get_min_capability(cls) -> int:
        """lowbit runs on older GPUs than vLLM does."""
        return 0

    @staticmethod
    def get_config_filenames() -> list[str]:
        return []

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "LowbitQuantization":
        return cls(config)

    @classmethod
    def override_quantization_method(
        cls, hf_quant_cfg: dict[str, Any], user_quant: str | None, hf_config: Any = None
    ) -> str | None:
        """Takes a checkpoint if the user asks for that, or if neither vLLM nor another plugin has its scheme."""
        method = hf_quant_cfg["quant_method"]
        is_unclaimed = method == NAME or (method in PAROQUANT and method not in QUANTIZATION_METHODS)
        if user_quant == NAME or (user_quant is None and is_unclaimed):
            require_known_scheme(hf_quant_cfg)
            return NAME
        return None

    def maybe_update_config(self, model_name: str, hf_config: Any = None, revision: str | None = None) -> None:
        from lowbit.vllm._rope import divided_rope

        if (divisors := self.scheme.get("rope_divisors")) is not None:
            hf_config.rope_parameters = divided_rope(hf_config.rope_parameters, divisors)
        rope = getattr(hf_config, "rope_parameters", None) or {}
        if rope.get("rope_type") == "longrope" and "attention_factor" in rope:
            # vLLM knows it only by these names.
            rope["short_mscale"] = rope["long_mscale"] = rope["attention_factor"]

    def get_quant_method(self, layer: torch.nn.Module, prefix: str) -> Any:
        from lowbit.vllm._methods import method_for

        return method_for(layer)


def _register_loader() -> None:
    import lowbit.vllm._loader  # noqa: F401
