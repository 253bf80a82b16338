"""What PEFT would get wrong about a quantized model.

PEFT has no extension point, so this watches for the moments at which it wraps a module. It never imports PEFT itself.
"""

from collections.abc import Iterator
from functools import cache, partial, wraps
from typing import Any

from torch import nn

from lowbit.torch._experts import QuantExperts
from lowbit.torch._held import Held, parameter_order, weights_of
from lowbit.torch._layers import QuantLayer


def register() -> None:
    nn.modules.module.register_module_module_registration_hook(_on_wrapping)


def revisit(model: nn.Module) -> None:
    """For a model that PEFT wrapped before it was quantized."""
    for wrapper in list(model.modules()):
        for name in ("model", "base_layer"):
            _on_wrapping(wrapper, name, wrapper._modules.get(name))


def adapter_modules(model: nn.Module) -> set[nn.Module]:
    """The modules that PEFT trains and saves, whether or not they are active now."""
    found: set[nn.Module] = set()
    for module in model.modules():
        for name in (*getattr(type(module), "adapter_layer_names", ()), "prompt_encoder"):
            child = module._modules.get(name)
            if child is not None and any(base.__module__.startswith("peft.") for base in type(module).__mro__):
                found.update(child.modules())
    return found


def _on_wrapping(wrapper: nn.Module, name: str, module: nn.Module | None) -> None:
    if module is None or not type(wrapper).__module__.startswith("peft."):
        return
    if name == "model":
        for base in type(wrapper).__mro__:
            if base.__name__ == "BaseTuner":
                _match_weights_as_parameters(base)
    elif name == "original_module":
        # It trains `modules_to_save` through copies of their parameters, and would not notice that there are none.
        for owner in list(module.modules()):
            for weight in weights_of(owner).values():
                weight.decode_in_place()
    elif name == "base_layer":
        if isinstance(module, QuantLayer) and module.weight.is_shared:
            # An adapter that is merged into the head must not reach a tied embedding too.
            module.weight = module.weight.alias()
        if type(wrapper).__name__ == "ParamWrapper":
            _supply_parameter(wrapper, module)


@cache
def _match_weights_as_parameters(tuner_class: Any) -> None:
    """While PEFT looks for an adapter's targets, has a quantized weight be listed as a parameter and not as a module.

    A name or a regex then selects what it would in the dense model.
    """
    inject_adapter = tuner_class.inject_adapter

    @wraps(inject_adapter)
    def inject(tuner: Any, model: nn.Module, *args: Any, **kwargs: Any) -> Any:
        for owner in [module for module in model.modules() if module is model or weights_of(module)]:
            vars(owner).update({name: partial(method, owner) for name, method in _LISTINGS.items()})
        try:
            return inject_adapter(tuner, model, *args, **kwargs)
        finally:
            # Not only the owners above, since PEFT may have copied some.
            for module in list(model.modules()):
                for name, method in _LISTINGS.items():
                    if getattr(vars(module).get(name), "func", None) is method:
                        del vars(module)[name]

    tuner_class.inject_adapter = inject


def _modules_without_weights(owner: nn.Module, *args: Any, **kwargs: Any) -> Iterator[tuple[str, nn.Module]]:
    modules = nn.Module.named_modules(owner, *args, **kwargs)
    return ((name, module) for name, module in modules if not isinstance(module, Held))


def _parameters_and_weights(
    root: nn.Module, prefix: str = "", recurse: bool = True, remove_duplicate: bool = True
) -> Iterator[tuple[str, Any]]:
    def members(owner: nn.Module) -> list[tuple[str, Any]]:
        found = {**owner._parameters, **weights_of(owner)}
        # PEFT nests its wrappers of one module in this order, and so an adapter's keys depend on it.
        return [(name, found[name]) for name in dict.fromkeys([*parameter_order(owner), *found]) if name in found]

    return root._named_members(members, prefix, recurse, remove_duplicate)


_LISTINGS: dict[str, Any] = {"named_modules": _modules_without_weights, "named_parameters": _parameters_and_weights}


def _supply_parameter(wrapper: Any, module: nn.Module) -> None:
    """The wrapper for `target_parameters` adds its adapter to a real parameter, at each call."""
    if isinstance(module, QuantLayer):
        module.weight.decode_in_place()
    while "base_layer" in module._modules:
        module = module.get_submodule("base_layer")
    if weights_of(module) and _decode_experts not in wrapper._forward_pre_hooks.values():
        wrapper.register_forward_pre_hook(_decode_experts)
        wrapper.register_forward_hook(_restore_experts, always_call=True)


def _decode_experts(wrapper: Any, inputs: Any) -> None:
    owner, name = wrapper.get_base_layer(), wrapper.parameter_name
    experts = getattr(owner, name)
    if isinstance(experts, QuantExperts) and not wrapper.disable_adapters:
        setattr(owner, name, nn.Parameter(experts.dequantize(), requires_grad=False))
        vars(wrapper)["_packed_experts"] = experts


def _restore_experts(wrapper: Any, inputs: Any, output: Any) -> None:
    if (experts := vars(wrapper).pop("_packed_experts", None)) is not None:
        owner, name = wrapper.get_base_layer(), wrapper.parameter_name
        delattr(owner, name)
        owner.add_module(name, experts)
