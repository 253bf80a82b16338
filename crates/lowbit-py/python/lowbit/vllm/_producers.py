"""Fuses the norm or the SwiGLU before a ParoQuant layer into the launch that rotates its input.

That is right only if nothing else reads or changes the value between the two, so it is done only in the classes of
vLLM's that are known to be like that.
"""

from typing import Any

from torch import Tensor, nn

from lowbit.vllm._ops import MAX_MERGED, PackedLinear, add_norm_linear, norm_linear, swiglu_linear

_MODELS = "vllm.model_executor.models."
# Each gives the result of `input_layernorm` only to `self_attn`, and that of `post_attention_layernorm` only to `mlp`.
_DECODER_LAYERS = (
    "llama.LlamaDecoderLayer",
    "qwen2.Qwen2DecoderLayer",
    "qwen3.Qwen3DecoderLayer",
    "qwen3_moe.Qwen3MoeDecoderLayer",
    "qwen3_5.Qwen3_5DecoderLayer",
)
# Each gives its input only to `qkv_proj`.
_ATTENTIONS = (
    "llama.LlamaAttention",
    "qwen2.Qwen2Attention",
    "qwen3.Qwen3Attention",
    "qwen3_moe.Qwen3MoeAttention",
    "qwen3_next.Qwen3NextAttention",
)
# Each is `down_proj(act_fn(gate_up_proj(x)))` with SwiGLU. Only as a shared expert does one read `x` again.
_MLPS = ("llama.LlamaMLP", "qwen2.Qwen2MLP", "qwen2_moe.Qwen2MoeMLP")
# Whether each multiplies by `1 + weight`.
_NORMS = {"RMSNorm": False, "GemmaRMSNorm": True}


def fuse_producers(model: nn.Module) -> None:
    layer: Any
    for layer in list(model.modules()):
        if _is_one_of(layer, _MLPS) and _is_rotated(layer.down_proj):
            layer.act_fn, layer.down_proj.packed = nn.Identity(), SwiGluLinear(layer.down_proj.packed)
        # With sequence parallelism, the ranks exchange their tokens after the norm.
        if not _is_one_of(layer, _DECODER_LAYERS) or getattr(layer, "use_attn_reduce_scatter_for_moe", False):
            continue
        if _is_one_of(getattr(layer, "self_attn", None), _ATTENTIONS):
            _fuse_norm(layer, "input_layernorm", layer.self_attn, "qkv_proj")
        if _is_one_of(layer.mlp, _MLPS):
            _fuse_norm(layer, "post_attention_layernorm", layer.mlp, "gate_up_proj")


def _is_one_of(module: object, classes: tuple[str, ...]) -> bool:
    return f"{type(module).__module__}.{type(module).__name__}".removeprefix(_MODELS) in classes


def _is_rotated(linear: nn.Module) -> bool:
    packed = getattr(linear, "packed", None)
    return packed is not None and len(packed.weights) <= MAX_MERGED and any(packed.rotations)


def _fuse_norm(layer: nn.Module, norm_name: str, block: nn.Module, linear_name: str) -> None:
    """The norm's place takes the matmul too, as it is the one that must give the new residual."""
    norm, linear = getattr(layer, norm_name), getattr(block, linear_name)
    one_plus_weight = _NORMS.get(type(norm).__name__)
    if one_plus_weight is not None and _is_rotated(linear):
        fused = NormLinear(norm.weight, norm.variance_epsilon, one_plus_weight, linear.packed, linear.bias)
        setattr(layer, norm_name, fused)
        setattr(block, linear_name, _Done())


class NormLinear(nn.Module):
    """An RMS norm and a matmul. It is called as vLLM's norms are: with a residual, it gives the new one too."""

    def __init__(
        self, weight: Tensor, eps: float, one_plus_weight: bool, packed: PackedLinear, bias: Tensor | None
    ) -> None:
        super().__init__()
        self.weight, self.eps, self.one_plus_weight = weight, eps, one_plus_weight
        self.packed, self.bias = packed, bias

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Any:
        operands = (x, self.packed.key, self.packed.rows, self.bias, self.weight, self.eps, self.one_plus_weight)
        return norm_linear(*operands) if residual is None else add_norm_linear(*operands, residual)


class SwiGluLinear(nn.Module):
    """SwiGLU of the two halves of its input, and a matmul."""

    def __init__(self, packed: PackedLinear) -> None:
        super().__init__()
        self.packed = packed

    def forward(self, x: Tensor, bias: Tensor | None = None) -> Tensor:
        return swiglu_linear(x, self.packed.key, self.packed.rows, bias)


class _Done(nn.Module):
    """In the place of a linear layer whose input is its result already."""

    def forward(self, x: Tensor) -> tuple[Tensor, None]:
        return x, None
