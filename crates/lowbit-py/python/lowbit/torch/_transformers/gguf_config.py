"""The settings of a GGUF file, as `transformers` spells them."""

from typing import Any

import transformers

import lowbit

_MODEL_TYPES = {
    "llama": "llama",
    "qwen2": "qwen2",
    "qwen3": "qwen3",
    "qwen3moe": "qwen3_moe",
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
}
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
    "nextn_predict_layers": (0,),
    "pooling_type": (0,),
    "rope.scaling.attn_factor": (1,),
    "rope.scaling.finetuned": (True, False),
    "rope.scaling.type": ("none", "linear"),
}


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


def config_of(file: lowbit.GgufFile) -> Any:
    """Refuses a setting that it does not know, since that might change the result."""
    architecture = file.metadata.get("general.architecture")
    if architecture not in _MODEL_TYPES:
        raise NotImplementedError(f"the architecture is {architecture}, which is none of {', '.join(_MODEL_TYPES)}")
    keys = _Keys(file, architecture)
    model_type = _MODEL_TYPES[architecture]
    if keys.left.get("expert_count"):
        model_type = {"llama": "mixtral", "granite": "granitemoe"}.get(model_type, model_type)

    layers, width, heads = keys.take("block_count"), keys.take("embedding_length"), keys.take("attention.head_count")
    ffn_width = keys.take("feed_forward_length")
    kv_heads = keys.take("attention.head_count_kv", heads)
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
        settings |= {"n_inner": ffn_width, "layer_norm_epsilon": keys.take("attention.layer_norm_epsilon")}
    else:
        settings |= {
            "intermediate_size": ffn_width,
            "num_key_value_heads": kv_heads,
            "head_dim": head,
            "rms_norm_eps": keys.take("attention.layer_norm_rms_epsilon"),
            "rope_parameters": _rope(keys),
            "attention_bias": _has_biases(file, layers, ["attn_q", "attn_k", "attn_v", "attn_output"]),
            "mlp_bias": _has_biases(file, layers, ["ffn_gate", "ffn_up", "ffn_down"]),
        }
    if model_type in ("mixtral", "qwen3_moe", "granitemoe"):
        settings |= _experts(keys, model_type, ffn_width)
    if model_type in ("granite", "granitemoe"):
        settings |= {
            "embedding_multiplier": keys.take_factor("embedding_scale"),
            "attention_multiplier": keys.take_factor("attention.scale", head**-0.5),
            "residual_multiplier": keys.take_factor("residual_scale"),
            "logits_scaling": keys.take_factor("logit_scale"),
        }

    neutral = _NEUTRAL | {"attention.value_length": (head,), "rope.dimension_count": (head,)}
    if model_type in ("granite", "granitemoe"):
        # Here false means that the model has no RoPE.
        neutral["rope.scaling.finetuned"] = (True,)
    for key, value in keys.left.items():
        if key not in _IGNORED and value not in neutral.get(key, ()):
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


def _has_biases(file: lowbit.GgufFile, layers: int, stems: list[str]) -> bool:
    return all(f"blk.{layer}.{stem}.bias" in file for layer in range(layers) for stem in stems)
