"""Quantized layers for PyTorch, and lowbit's ops in a form that `torch.compile` and CUDA graphs accept.

Importing it makes lowbit a quantization method and an attention implementation of `transformers`, if that is installed.
"""

from typing import TYPE_CHECKING, Any

from lowbit.torch import _merge, _peft, _transformers
from lowbit.torch._convert import quantize_model
from lowbit.torch._experts import QuantExperts
from lowbit.torch._held import Ownership, accept_dense_state
from lowbit.torch._layers import QuantEmbedding, QuantLinear, TransposedLinear, merged_linear
from lowbit.torch._ops import (
    add_rms_norm_,
    attention,
    cache_write,
    combine,
    fat_relu,
    gelu,
    layer_norm,
    linear_attention,
    mxfp4_encode,
    rms_norm,
    rope,
    route,
    softmax,
    swiglu,
)
from lowbit.torch._parallel import ColumnParallelLinear, RowParallelLinear
from lowbit.torch._weight import QuantWeight

__all__ = [
    "ColumnParallelLinear",
    "QuantEmbedding",
    "QuantExperts",
    "QuantLinear",
    "QuantWeight",
    "RowParallelLinear",
    "TransposedLinear",
    "add_rms_norm_",
    "attention",
    "cache_write",
    "combine",
    "fat_relu",
    "gelu",
    "layer_norm",
    "linear_attention",
    "merged_linear",
    "mxfp4_encode",
    "quantize_model",
    "rms_norm",
    "rope",
    "route",
    "softmax",
    "swiglu",
]

_merge.register()
_peft.register()

if TYPE_CHECKING or _transformers.IS_AVAILABLE:
    from lowbit.torch._transformers import attention as _attention  # noqa: F401
    from lowbit.torch._transformers.config import LowbitConfig
    from lowbit.torch._transformers.gguf.load import load_gguf
    from lowbit.torch._transformers.model import _new_quantized_model
    from lowbit.torch._transformers.quantizer import LowbitQuantizer

    __all__ += ["LowbitConfig", "LowbitQuantizer", "load_gguf"]
    _new_quantized_model.__module__ = __name__
else:

    def __getattr__(name: str) -> Any:
        if name in ("LowbitConfig", "load_gguf"):
            raise ImportError(f"{name} needs transformers 5: pip install 'lowbit[torch]'")
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


# A pickle names each class and function by its module, which must be one that stays.
Ownership.__module__ = accept_dense_state.__module__ = __name__
for _name in __all__:
    if isinstance(globals()[_name], type):
        globals()[_name].__module__ = __name__
