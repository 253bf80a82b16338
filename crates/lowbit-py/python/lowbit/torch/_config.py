"""The settings of a GGUF file, as `transformers` spells them."""

from typing import Any

import lowbit

# Keys that say nothing new, and the values with which others switch nothing on.
_IGNORED = {"vocab_size", "tensor_data_layout", "rope.scaling.finetuned", "rope.scaling.original_context_length"}
_NEUTRAL: dict[str, tuple[object, ...]] = {
    "rope.scaling.type": ("none", "linear"),
    "rope.scaling.factor": (0, 1),
    "rope.scale_linear": (0, 1),
    "expert_count": (0,),
    "expert_used_count": (0,),
    "attention.sliding_window": (0,),
    "attention.causal": (True,),
}


def config_of(file: lowbit.GgufFile) -> Any:
    """Refuses a setting that it does not know, since that might change the result."""
    import transformers

    family = file.metadata.get("general.architecture")
    if family not in ("llama", "qwen2", "qwen3", "gpt2"):
        raise NotImplementedError(f"the architecture is {family}, not llama, qwen2, qwen3 or gpt2")
    prefix = f"{family}."
    left = {key.removeprefix(prefix): value for key, value in file.metadata.items() if key.startswith(prefix)}

    def take(key: str, default: float | None = None) -> Any:
        value = left.pop(key, default)
        if not isinstance(value, int | float) or value <= 0:
            raise ValueError(f"the key {prefix}{key} is {value}, not a positive number")
        return value

    layers, width, heads = take("block_count"), take("embedding_length"), take("attention.head_count")
    if layers > len(file) or "token_embd.weight" not in file:
        raise ValueError(f"the file lacks the tensors of a model of {layers} layers")
    ffn_width, context = take("feed_forward_length"), take("context_length")
    kv_heads, head = take("attention.head_count_kv", heads), take("attention.key_length", width // heads)
    settings: dict[str, Any] = {
        "vocab_size": file.shape("token_embd.weight")[0],
        "num_hidden_layers": layers,
        "hidden_size": width,
        "num_attention_heads": heads,
        "max_position_embeddings": context,
        "tie_word_embeddings": False,
        **{f"{end}_token_id": file.metadata.get(f"tokenizer.ggml.{end}_token_id") for end in ("bos", "eos")},
    }
    if family == "gpt2":
        settings |= {"n_inner": ffn_width, "layer_norm_epsilon": take("attention.layer_norm_epsilon")}
    else:
        settings |= {
            "intermediate_size": ffn_width,
            "num_key_value_heads": kv_heads,
            "head_dim": head,
            "rms_norm_eps": take("attention.layer_norm_rms_epsilon"),
            "rope_parameters": {"rope_type": "default", "rope_theta": take("rope.freq_base", 10000.0)},
        }
    neutral = _NEUTRAL | {"attention.value_length": (head,), "rope.dimension_count": (head,)}
    for key, value in left.items():
        if key not in _IGNORED and value not in neutral.get(key, ()):
            raise NotImplementedError(f"the setting {prefix}{key} = {value} is not supported")
    return transformers.AutoConfig.for_model(family, **settings)
