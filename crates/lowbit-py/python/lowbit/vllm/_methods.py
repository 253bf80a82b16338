"""lowbit behind vLLM's layers. Until a layer has been packed, its weights are on the meta device."""

from typing import Any

import torch
from torch import Tensor, nn
from vllm.model_executor.layers.fused_moe import FusedMoEMethodBase, RoutedExperts
from vllm.model_executor.layers.linear import LinearBase, LinearMethodBase

import lowbit

# By the names of vLLM's activations.
_GATES = {"silu": lowbit.Gate.swiglu(), "gelu_tanh": lowbit.Gate.geglu()}


def method_for(layer: nn.Module) -> Any:
    """Many models do not ask for their embedding's, so the loader sees to all embeddings and heads."""
    if isinstance(layer, LinearBase):
        return LowbitLinearMethod()
    if isinstance(layer, RoutedExperts):
        return LowbitExpertsMethod(layer)
    return None


def meta_parameter(shape: tuple[int, ...], dtype: torch.dtype, attributes: dict[str, Any]) -> nn.Parameter:
    parameter = nn.Parameter(torch.empty(shape, dtype=dtype, device="meta"), requires_grad=False)
    vars(parameter).update(attributes)
    return parameter


def _require_packed(layer: nn.Module) -> None:
    if not hasattr(layer, "packed"):
        raise RuntimeError("lowbit's layers must be loaded with load_format='lowbit'")


class LowbitLinearMethod(LinearMethodBase):
    """For linear layers, embeddings and heads."""

    def create_weights(
        self,
        layer: Any,
        input_size_per_partition: int,
        output_partition_sizes: list[int],
        input_size: int,
        output_size: int,
        params_dtype: torch.dtype,
        **attributes: Any,
    ) -> None:
        shape = (sum(output_partition_sizes), input_size_per_partition)
        layer.weight = meta_parameter(shape, params_dtype, {"input_dim": 1, "output_dim": 0, **attributes})

    def process_weights_after_loading(self, layer: nn.Module) -> None:
        _require_packed(layer)

    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        return layer.packed(x, bias)

    def embedding(self, layer: Any, ids: Tensor) -> Tensor:
        return layer.packed.lookup(ids, layer.params_dtype)


class LowbitExpertsMethod(FusedMoEMethodBase):
    """vLLM routes the tokens and adds up the ranks' results."""

    def __init__(self, layer: Any) -> None:
        super().__init__(layer.moe_config)
        refused = {
            f"the activation {layer.activation.value}": layer.activation.value not in _GATES,
            "a clamped activation": layer.swiglu_limit is not None,
            "biases": layer.moe_config.has_bias,
            "the router's weights on their input": layer.apply_router_weight_on_input,
        }
        for feature, is_there in refused.items():
            if is_there:
                raise NotImplementedError(f"{layer.layer_name}: in vLLM, lowbit does not run experts with {feature}")
        self.gate = _GATES[layer.activation.value]

    def create_weights(
        self,
        layer: Any,
        num_experts: int,
        hidden_size: int,
        intermediate_size_per_partition: int,
        params_dtype: torch.dtype,
        **attributes: Any,
    ) -> None:
        inner = intermediate_size_per_partition
        layer.w13_weight = meta_parameter((num_experts, 2 * inner, hidden_size), params_dtype, attributes)
        layer.w2_weight = meta_parameter((num_experts, hidden_size, inner), params_dtype, attributes)

    def process_weights_after_loading(self, layer: nn.Module) -> None:
        _require_packed(layer)

    def get_fused_moe_quant_config(self, layer: Any) -> None:
        """It is for vLLM's own kernels."""

    def apply(self, layer: Any, x: Tensor, topk_weights: Tensor, topk_ids: Tensor, **shared_experts: Any) -> Tensor:
        return layer.packed(x, topk_ids, topk_weights, layer.expert_map)
