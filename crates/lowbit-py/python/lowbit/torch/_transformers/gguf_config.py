"""The settings of a GGUF file, as `transformers` spells them."""

from typing import Any

import transformers

import lowbit
from lowbit.torch._transformers.gguf_tensors import ROPE_DIVISORS

_MODEL_TYPES = {
    "llama": "llama",
    "qwen2": "qwen2",
    "qwen3": "qwen3",
    "qwen3moe": "qwen3_moe",
    "qwen35": "qwen3_5_text",
    "qwen35moe": "qwen3_5_moe_text",
    "gemma3": "gemma3_text",
    "gemma4": "gemma4_text",
    "granite": "granite",
    "granitemoe": "granitemoe",
    "gpt2": "gpt2",
}
# Keys that say nothing new, and the values with which others switch nothing on.
_IGNORED = {
    "vocab_size",
    "tensor_data_layout",
    "attention.layer_norm_epsilon",
    "attention.layer_norm_rms_epsilon",
    "rope.scaling.original_context_length",
    # In a text, all sections turn by the token's position.
    "rope.dimension_sections",
}
# What the keys of a multimodal model's other parts begin with.
_OTHER_PARTS = ("vision.", "audio.", "mm.")
_NEUTRAL: dict[str, tuple[object, ...]] = {
    "attention.causal": (True,),
    "attention.sliding_window": (0,),
    "expert_count": (0,),
    "expert_used_count": (0,),
    "expert_group_count": (0, 1),
    "expert_group_used_count": (0, 1),
    "expert_shared_feed_forward_length": (0,),
    "expert_weights_norm": (True,),
    "expert_weights_scale": (0, 1),
    "pooling_type": (0,),
    "rope.scaling.attn_factor": (1,),
    "rope.scaling.finetuned": (True, False),
    "rope.scaling.type": ("none", "linear"),
}
# llama.cpp knows Gemma 3 27B by its layers, and scales its scores otherwise.
_LAYERS_OF_GEMMA_3_27B = 62
# A divisor of RoPE above this keeps its pair from turning.
_STILL = 1e20


class _Keys:
    """The keys under an architecture's name that have not been read yet."""

    def __init__(self, file: lowbit.GgufFile, architecture: str) -> None:
        self.prefix = f"{architecture}."
        self.left = {
            key.removeprefix(self.prefix): value for key, value in file.metadata.items() if key.startswith(self.prefix)
        }

    def take(self, key: str, default: float | None = None) -> Any:
        value = self.left.pop(key, default)
        if not isinstance(value, int | float) or value <= 0:
            raise ValueError(f"the key {self.prefix}{key} is {value}, not a positive number")
        return value

    def take_factor(self, key: str, default: float = 1.0) -> float:
        """To llama.cpp, a factor of zero is one that is not set."""
        return float(self.left.pop(key, 0) or default)

    def take_for_each(self, key: str, layers: int) -> list[int]:
        """A size that is given once, or for each layer."""
        value = self.left.pop(key)
        return value if isinstance(value, list) else [value] * layers

    def take_layer_types(self, kind: str, list_key: str, period_key: str, period: int, layers: int) -> list[str]:
        """A list says which layers are of `kind`. Without one, the last of each period has full attention."""
        listed = self.left.pop(list_key) if isinstance(self.left.get(list_key), list) else None
        period = self.take(period_key, period)
        flags = listed or [(layer + 1) % period for layer in range(layers)]
        return [kind if flag else "full_attention" for flag in flags[:layers]]


def config_of(file: lowbit.GgufFile) -> Any:
    """Refuses a setting that it does not know, since that might change the result."""
    architecture = file.metadata.get("general.architecture")
    if architecture not in _MODEL_TYPES:
        raise NotImplementedError(f"the architecture is {architecture}, which is none of {', '.join(_MODEL_TYPES)}")
    keys = _Keys(file, architecture)
    model_type = _MODEL_TYPES[architecture]
    if keys.left.get("expert_count"):
        model_type = {"llama": "mixtral", "granite": "granitemoe"}.get(model_type, model_type)

    # The last layers may only draft tokens.
    layers = keys.take("block_count") - keys.left.pop("nextn_predict_layers", 0)
    width, heads = keys.take("embedding_length"), keys.take("attention.head_count")
    head = keys.take("attention.key_length", width // heads)
    settings: dict[str, Any] = {
        "vocab_size": file.shape("token_embd.weight")[0],
        "num_hidden_layers": layers,
        "hidden_size": width,
        "num_attention_heads": heads,
        "max_position_embeddings": keys.take("context_length"),
        "tie_word_embeddings": "output.weight" not in file,
        **{f"{end}_token_id": file.metadata.get(f"tokenizer.ggml.{end}_token_id") for end in ("bos", "eos")},
    }
    if model_type == "gpt2":
        keys.take("attention.head_count_kv", heads)
        epsilon = keys.take("attention.layer_norm_epsilon")
        settings |= {"n_inner": keys.take("feed_forward_length"), "layer_norm_epsilon": epsilon}
    else:
        settings |= {
            "head_dim": head,
            "rms_norm_eps": keys.take("attention.layer_norm_rms_epsilon"),
            "rope_parameters": _rope(keys),
            "attention_bias": _has_biases(file, layers, ["attn_q", "attn_k", "attn_v", "attn_output"]),
            "mlp_bias": _has_biases(file, layers, ["ffn_gate", "ffn_up", "ffn_down"]),
        }
        # Gemma 4's sizes differ by layer.
        if model_type != "gemma4_text":
            settings["num_key_value_heads"] = keys.take("attention.head_count_kv", heads)
            expert_width = keys.left.get("expert_feed_forward_length")
            settings["intermediate_size"] = keys.take("feed_forward_length", expert_width)
    if model_type in ("mixtral", "qwen3_moe", "granitemoe"):
        settings |= _experts(keys, model_type, settings["intermediate_size"])
    if model_type in ("granite", "granitemoe"):
        settings |= {
            "embedding_multiplier": keys.take_factor("embedding_scale"),
            "attention_multiplier": keys.take_factor("attention.scale", head**-0.5),
            "residual_multiplier": keys.take_factor("residual_scale"),
            "logits_scaling": keys.take_factor("logit_scale"),
        }
    if model_type in ("qwen3_5_text", "qwen3_5_moe_text"):
        settings |= _qwen3_5(keys, settings, model_type == "qwen3_5_moe_text")
    if model_type == "gemma3_text":
        settings |= _gemma3(keys, settings)
    if model_type == "gemma4_text":
        settings |= _gemma4(keys, settings, file)

    neutral = _NEUTRAL | {"attention.value_length": (head,), "rope.dimension_count": (head,)}
    if model_type in ("granite", "granitemoe"):
        # Here false means that the model has no RoPE.
        neutral["rope.scaling.finetuned"] = (True,)
    for key, value in keys.left.items():
        if key not in _IGNORED and not key.startswith(_OTHER_PARTS) and value not in neutral.get(key, ()):
            raise NotImplementedError(f"the setting {keys.prefix}{key} = {value} is not supported")
    return transformers.AutoConfig.for_model(model_type, **settings)


def _rope(keys: _Keys) -> dict[str, Any]:
    base = keys.take("rope.freq_base", 10000.0)
    older = keys.take_factor("rope.scale_linear")
    factor = keys.take_factor("rope.scaling.factor") if "rope.scaling.factor" in keys.left else older
    if factor == 1 or keys.left.get("rope.scaling.type") == "none":
        return {"rope_type": "default", "rope_theta": base}
    return {"rope_type": "linear", "rope_theta": base, "factor": factor}


def _experts(keys: _Keys, model_type: str, ffn_width: int) -> dict[str, Any]:
    top_k = keys.take("expert_used_count")
    settings = {"num_local_experts": keys.take("expert_count"), "num_experts_per_tok": top_k}
    if model_type != "qwen3_moe":
        return settings | {"intermediate_size": keys.take("expert_feed_forward_length", ffn_width)}
    return settings | {
        "moe_intermediate_size": keys.take("expert_feed_forward_length", ffn_width // top_k or None),
        "norm_topk_prob": bool(keys.left.pop("expert_weights_norm", True)),
    }


def _qwen3_5(keys: _Keys, common: dict[str, Any], has_experts: bool) -> dict[str, Any]:
    layers, head, value_heads = common["num_hidden_layers"], common["head_dim"], keys.take("ssm.time_step_rank")
    turning = keys.take("rope.dimension_count", head) / head
    settings = {
        "layer_types": keys.take_layer_types(
            "linear_attention", "attention.recurrent_layers", "full_attention_interval", 4, layers
        ),
        "rope_parameters": common["rope_parameters"] | {"partial_rotary_factor": turning},
        "partial_rotary_factor": turning,
        "linear_num_key_heads": keys.take("ssm.group_count"),
        "linear_key_head_dim": keys.take("ssm.state_size"),
        "linear_num_value_heads": value_heads,
        "linear_value_head_dim": keys.take("ssm.inner_size") // value_heads,
        "linear_conv_kernel_dim": keys.take("ssm.conv_kernel"),
        # vLLM would otherwise keep the state in 16 bits.
        "mamba_ssm_dtype": "float32",
    }
    if not has_experts:
        return settings
    return settings | {
        "num_experts": keys.take("expert_count"),
        "num_experts_per_tok": keys.take("expert_used_count"),
        "moe_intermediate_size": keys.take("expert_feed_forward_length"),
        "shared_expert_intermediate_size": keys.take("expert_shared_feed_forward_length", common["intermediate_size"]),
    }


def _gemma(keys: _Keys, common: dict[str, Any]) -> dict[str, Any]:
    pattern = "attention.sliding_window_pattern"
    windowed_rope = {"rope_type": "default", "rope_theta": keys.take_factor("rope.freq_base_swa", 10000.0)}
    # The runner has held it against the size of a head.
    keys.left.pop("rope.dimension_count_swa", None)
    return {
        "layer_types": keys.take_layer_types("sliding_attention", pattern, pattern, 6, common["num_hidden_layers"]),
        "sliding_window": keys.take("attention.sliding_window"),
        "rope_parameters": {"full_attention": common["rope_parameters"], "sliding_attention": windowed_rope},
        "final_logit_softcapping": keys.left.pop("final_logit_softcapping", 0) or None,
    }


def _gemma3(keys: _Keys, common: dict[str, Any]) -> dict[str, Any]:
    is_27b = common["num_hidden_layers"] == _LAYERS_OF_GEMMA_3_27B
    usual = common["hidden_size"] // common["num_attention_heads"] if is_27b else common["head_dim"]
    divisor = keys.take_factor("attention.query_pre_attn_scalar", usual)
    return _gemma(keys, common) | {"query_pre_attn_scalar": int(divisor) if divisor.is_integer() else divisor}


def _gemma4(keys: _Keys, common: dict[str, Any], file: lowbit.GgufFile) -> dict[str, Any]:
    settings, layers = _gemma(keys, common), common["num_hidden_layers"]
    sharing, types = keys.left.pop("attention.shared_kv_layers", 0), settings["layer_types"]
    if "sliding_attention" not in types or types[-1] != "full_attention":
        raise NotImplementedError("Gemma 4 must have layers with a window, and end with one that has none")
    windowed, full = types.index("sliding_attention"), types.index("full_attention")
    if ROPE_DIVISORS in file:
        settings["rope_parameters"]["full_attention"] = _proportional(common["rope_parameters"], file[ROPE_DIVISORS])
    kv_heads, ffn_widths = (
        keys.take_for_each(key, layers) for key in ("attention.head_count_kv", "feed_forward_length")
    )
    keys.left.pop("attention.value_length_swa", None)
    settings |= {
        "head_dim": keys.take("attention.key_length_swa"),
        "num_key_value_heads": kv_heads[windowed],
        "per_layer_config": {
            layer: {"head_dim": common["head_dim"], "num_key_value_heads": kv_heads[full]}
            for layer, kind in enumerate(types)
            if kind == "full_attention"
        },
        "attention_k_eq_v": all(f"blk.{full}.{stem}.weight" not in file for stem in ("attn_v", "attn_qkv")),
        "num_kv_shared_layers": sharing,
        "intermediate_size": ffn_widths[0],
        "use_double_wide_mlp": ffn_widths[-1] != ffn_widths[0],
        "hidden_size_per_layer_input": keys.left.pop("embedding_length_per_layer_input", 0),
        "vocab_size_per_layer_input": common["vocab_size"],
    }
    if "blk.0.ffn_gate_inp.weight" not in file:
        return settings
    return settings | {
        "enable_moe_block": True,
        "num_experts": keys.take("expert_count"),
        "top_k_experts": keys.take("expert_used_count"),
        "moe_intermediate_size": keys.take("expert_feed_forward_length"),
    }


def _proportional(rope: dict[str, Any], divisors: Any) -> dict[str, Any]:
    """The RoPE in which only the first pairs turn."""
    turning = int((divisors < _STILL).sum())
    if rope["rope_type"] != "default" or (divisors[:turning] != 1).any():
        raise NotImplementedError(f"Gemma 4's RoPE may not be scaled, nor {ROPE_DIVISORS} do more than stop pairs")
    return rope | {"rope_type": "proportional", "partial_rotary_factor": turning / len(divisors)}


def _has_biases(file: lowbit.GgufFile, layers: int, stems: list[str]) -> bool:
    return all(f"blk.{layer}.{stem}.bias" in file for layer in range(layers) for stem in stems)
