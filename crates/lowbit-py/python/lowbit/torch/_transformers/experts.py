"""The experts of `transformers` on lowbit's kernels."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers.integrations.moe import ExpertsInterface

from lowbit.torch._experts import QuantExperts
from lowbit.torch._held import weights_of
from lowbit.torch._transformers import NAME


def use_expert_kernels(module: nn.Module) -> None:
    """Selects `experts_forward` for a module with quantized stacks. One that has no such choice reads them as tensors."""
    if hasattr(module, "has_gate") and weights_of(module):
        module.config._experts_implementation = NAME


def experts_forward(module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    up = "gate_up_proj" if module.has_gate else "up_proj"
    if not all(isinstance(getattr(module, name), QuantExperts) for name in (up, "down_proj")):
        return type(module).forward.__wrapped__(module, hidden_states, top_k_index, top_k_weights)
    ids = top_k_index.to(torch.int32)

    def project(name: str, x: Tensor) -> Tensor:
        y = getattr(module, name)(x, ids)
        return y + getattr(module, f"{name}_bias")[ids] if module.has_bias else y

    routes = project(up, hidden_states).flatten(0, 1)
    routes = module._apply_gate(routes) if module.has_gate else module.act_fn(routes)
    outputs = project("down_proj", routes.unflatten(0, ids.shape))
    return (outputs * top_k_weights[..., None]).sum(1).to(hidden_states.dtype)


ExpertsInterface.register(NAME, experts_forward)
