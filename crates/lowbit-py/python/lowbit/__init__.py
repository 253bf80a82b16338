"""Low-precision kernels for language models, on NVIDIA, AMD and the CPU.

Arrays are NumPy's or any DLPack tensor, and a result is of the first array's kind. An op runs on its weight's device,
or on `device`, or else where its first array is. With `out`, it writes its result into that array and returns it.
`lowbit.torch` has layers and compilable ops for PyTorch, and a quantization method for `transformers`.
"""

from lowbit import tensor
from lowbit._gguf import GgufFile, open_gguf
from lowbit._native import VERSION as __version__
from lowbit._native import (
    Experts,
    Model,
    Producer,
    Rotation,
    Weight,
    attention,
    cache_write,
    check_errors,
    combine,
    devices,
    embedding,
    expert_linear,
    fat_relu,
    formats,
    gelu,
    layer_norm,
    linear,
    linear_attention,
    merged_linear,
    mxfp4_encode,
    quantize,
    rms_norm,
    rope,
    route,
    softmax,
    swiglu,
    threads,
)

__all__ = [
    "Experts",
    "GgufFile",
    "Model",
    "Producer",
    "Rotation",
    "Weight",
    "__version__",
    "attention",
    "cache_write",
    "check_errors",
    "combine",
    "devices",
    "embedding",
    "expert_linear",
    "fat_relu",
    "formats",
    "gelu",
    "layer_norm",
    "linear",
    "linear_attention",
    "merged_linear",
    "mxfp4_encode",
    "open_gguf",
    "quantize",
    "rms_norm",
    "rope",
    "route",
    "softmax",
    "swiglu",
    "tensor",
    "threads",
]
