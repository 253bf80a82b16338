"""What PEFT would get wrong, without an error, about a quantized layer.

PEFT has no extension point, so this watches for the moment at which it wraps a module.
"""

from torch import nn

from lowbit.torch._held import Held
from lowbit.torch._layers import QuantLayer


def register() -> None:
    nn.modules.module.register_module_module_registration_hook(_on_wrapping)


def _on_wrapping(wrapper: nn.Module, name: str, module: nn.Module | None) -> None:
    if module is None or not type(wrapper).__module__.startswith("peft."):
        return
    if name == "original_module":
        # It trains `modules_to_save` through copies of their parameters, and would not notice that there are none.
        for weight in [child for child in module.modules() if isinstance(child, Held)]:
            weight.make_dense(weight.dequantize())
    elif name == "base_layer" and isinstance(module, QuantLayer) and module.weight.is_shared:
        # An adapter that is merged into the head must not reach a tied embedding too.
        module.weight = module.weight.alias()
