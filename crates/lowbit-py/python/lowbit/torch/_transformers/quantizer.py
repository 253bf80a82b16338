"""The quantizer that `from_pretrained` and `save_pretrained` call.

While `transformers` loads, ties and places a model, each quantized weight has a stand-in among the parameters, which
takes no memory. Only at the end do the weights take their places.
"""

import re
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.core_model_loading import ConversionOps, WeightConverter
from transformers.quantizers import HfQuantizer, register_quantizer

from lowbit._native import row_bytes
from lowbit.torch._devices import device_name
from lowbit.torch._held import STATE_KEYS, Held
from lowbit.torch._matrices import Matrix, install
from lowbit.torch._transformers import NAME
from lowbit.torch._transformers.config import LowbitConfig
from lowbit.torch._transformers.experts import use_expert_kernels
from lowbit.torch._transformers.folder import StoredWeights, state_to_save
from lowbit.torch._transformers.model import (
    QuantizedModel,
    dense_class,
    divide_rope,
    quantized_class,
    quantized_weights,
)
from lowbit.torch._transformers.plan import Plan


@register_quantizer(NAME)
class LowbitQuantizer(HfQuantizer):
    """What `LowbitConfig` stands for in `transformers`. Once its model has loaded, it holds only that config."""

    pre_quantized: bool
    requires_calibration = False
    is_trainable = True
    is_compileable = True

    def __init__(self, quantization_config: LowbitConfig, **kwargs: Any) -> None:
        super().__init__(quantization_config, **kwargs)
        self.loading: _Encoding | StoredWeights | None = None
        self.device_map: dict[str, Any] | None = None
        self.dtype = torch.float32

    def is_serializable(self) -> bool:
        return True

    def validate_environment(self, *args: Any, device_map: Any = None, **kwargs: Any) -> None:
        # It is called again once a map such as "auto" has been worked out.
        self.device_map = device_map if isinstance(device_map, dict) else None

    def update_tp_plan(self, config: Any) -> Any:
        if getattr(config, "distributed_config", None) is not None:
            raise NotImplementedError("lowbit does not shard a model's weights; use device_map, or its parallel layers")
        return config

    def _process_model_before_weight_loading(self, model: Any, checkpoint_files: Any = None, **kwargs: Any) -> None:
        self.dtype = model.dtype
        # The files decide, since a model that was quantized layer by layer does not say so in its config.
        stored = StoredWeights(model, checkpoint_files)
        if not stored.keys and not self.pre_quantized:
            self.loading = _Encoding(Plan(model, self.quantization_config))
            return
        self.loading, self.pre_quantized = stored, True
        parts = rf"\.({'|'.join(STATE_KEYS)})$"
        model._keys_to_ignore_on_load_unexpected = {*(model._keys_to_ignore_on_load_unexpected or ()), parts}
        names = {f"^{re.escape(name)}$" for name in stored.keys}
        model._keys_to_ignore_on_load_missing = {*(model._keys_to_ignore_on_load_missing or ()), *names}

    def update_weight_conversions(self, weight_conversions: list[Any]) -> list[Any]:
        if isinstance(self.loading, StoredWeights) and self.loading.has_stubs:
            # The folder is in the model's own layout, and a stub cannot be cut or transposed.
            return [step for step in weight_conversions if not isinstance(step, WeightConverter)]
        return weight_conversions

    def param_element_size(self, model: Any, param_name: str, param: Tensor) -> float:
        size = None if self.loading is None else self.loading.sizes.get(param_name)
        if size is None:
            return param.element_size()
        # Once the map is known, this is asked in order to reserve memory in PyTorch's allocator, which is not ours.
        return size / param.numel() if self.device_map is None else 0

    def param_needs_quantization(self, model: Any, param_name: str, **kwargs: Any) -> bool:
        # One stored tensor may become several parameters, and this is asked only of the first.
        return isinstance(self.loading, _Encoding)

    def get_quantize_ops(self) -> Any:
        return self.loading

    def _process_model_after_weight_loading(self, model: Any, **kwargs: Any) -> Any:
        config, loading = self.quantization_config, self.loading
        self.loading = None
        if isinstance(loading, StoredWeights):
            install(model, loading.load(model, self.dtype, config.activations), config.activations)
            if config.rope_divisors is not None:
                divide_rope(model, config.rope_divisors)
        elif loading is not None:
            install(model, loading.finish(model), config.activations)
        adopt(model, config)
        if isinstance(loading, _Encoding):
            loading.plan.report(model)
        return model

    def get_state_dict_and_metadata(self, model: Any) -> tuple[dict[str, Tensor], dict[str, str]]:
        # Merging adapters may have left nothing quantized.
        if not quantized_weights(model) and self.quantization_config.rope_divisors is None:
            self.remove_quantization_config(model)
        return state_to_save(model), {}

    def _dequantize(self, model: Any, dtype: torch.dtype | None = None) -> Any:
        for weight in quantized_weights(model):
            weight.decode_in_place()
        return model.to(dtype)

    def remove_quantization_config(self, model: Any) -> None:
        for module in model.modules():
            if isinstance(module, QuantizedModel):
                module.__class__ = dense_class(module)
            if isinstance(module, PreTrainedModel):
                super().remove_quantization_config(module)
                vars(module.config).pop("experts_implementation", None)
        if self.quantization_config.rope_divisors is not None:
            model.config.quantization_config = self.quantization_config
            model.config.experts_implementation = NAME


class _Encoding(ConversionOps):
    """Encodes each planned matrix as it is read."""

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.weights: dict[Matrix, Held[Any]] = {}
        self.late: set[str] = set()
        self.failure: Exception | None = None
        self.sizes = {
            name: torch.Size(choice.matrix.shape[:-1]).numel()
            * row_bytes("nvfp4_scaled" if choice.used == "nvfp4" else choice.used, choice.matrix.shape[-1])
            for name, choice in plan.choices.items()
        }

    def convert(self, input_dict: dict[str, Any], model: Any = None, missing_keys: Any = None, **kwargs: Any) -> Any:
        others = {}
        for name, values in input_dict.items():
            choice = self.plan.choices.get(name)
            if choice is None or choice.is_late:
                others[name] = values
                self.late.update([name] if choice else [])
                continue
            values = values[0] if isinstance(values, list) else values
            try:
                if self.failure is None:
                    self.weights[choice.matrix] = self.plan.encode(model, choice, values, device_name(values.device))
            except Exception as error:  # noqa: BLE001
                # Raised here, it would become one that names no cause, and only after all the rest had been encoded.
                self.failure = error
            # Not returned, since `transformers` would write it to the disk if its layer is offloaded.
            stand_in = nn.Parameter(values.new_zeros(()).expand(choice.matrix.parameter.shape), requires_grad=False)
            stand_in._is_hf_initialized = True
            setattr(choice.matrix.module, choice.matrix.attribute, stand_in)
            missing_keys.discard(name)
        return others

    def finish(self, model: Any) -> dict[Matrix, Held[Any]]:
        """Encodes the late matrices, now that their ties and the last norm are known, and gives all the weights."""
        if self.failure is not None:
            raise self.failure
        late = [choice for choice in self.plan.choices.values() if choice.is_late]
        sources = model.all_tied_weights_keys
        for source in dict.fromkeys(sources.get(choice.matrix.name, choice.matrix.name) for choice in late):
            tied = [choice for choice in late if sources.get(choice.matrix.name, choice.matrix.name) == source]
            # One that the checkpoint lacks has new, random values, which are there to be trained.
            stored = next((choice for choice in tied if choice.matrix.name in self.late), None)
            if stored is None:
                continue
            on_device: dict[str, Held[Any]] = {}
            for choice in tied:
                device = choice.matrix.storage_device
                if device not in on_device:
                    on_device[device] = self.plan.encode(model, stored, stored.matrix.read(), device)
                self.weights[choice.matrix] = on_device[device]
        return self.weights


def adopt(root: nn.Module, config: LowbitConfig) -> None:
    """Makes the models of `transformers` in `root` measure, run and save their quantized weights rightly."""
    vectors = [parameter for parameter in root.parameters() if parameter.ndim == 1]
    for module in root.modules():
        if isinstance(module, Held):
            for parameter in vectors:
                if parameter.dtype == module.dtype:
                    module.cast_with(parameter)
                    break
        use_expert_kernels(module)
    models = [module for module in root.modules() if isinstance(module, PreTrainedModel) and quantized_weights(module)]
    for model in models:
        if not isinstance(model, QuantizedModel):
            model.__class__ = quantized_class(model.__class__)
        if getattr(model, "hf_quantizer", None) is None:
            # A model from a GGUF file keeps these in its config even after it has been made dense.
            earlier = getattr(model.config, "quantization_config", None)
            if isinstance(earlier, LowbitConfig) and earlier.rope_divisors is not None:
                config.rope_divisors = earlier.rope_divisors
            model.hf_quantizer = LowbitQuantizer(config)
    # If only some layers were given, their model is known by its config alone.
    for module in models or root.modules():
        model_config = vars(module).get("config")
        if isinstance(model_config, PreTrainedConfig):
            model_config.quantization_config = module.hf_quantizer.quantization_config if models else config
            # `transformers` ignores a quantization method that it does not know, and would leave the layers random.
            # It does refuse an implementation of experts that it does not know, in any model.
            model_config.experts_implementation = NAME
