"""The settings of a GGUF file, as `transformers` spells them."""

from typing import Any

import transformers

import lowbit
from lowbit.torch._transformers.gguf.families import FAMILIES, Settings
from lowbit.torch._transformers.gguf.keys import Keys
from lowbit.torch._transformers.gguf.rope import rope_parameters

_MODEL_TYPES = {
    "llama": "llama",
    "qwen2": "qwen2",
    "qwen3": "qwen3",
    "qwen3moe": "qwen3_moe",
    "qwen3next": "qwen3_next",
    "qwen35": "qwen3_5_text",
    "qwen35moe": "qwen3_5_moe_text",
    "gemma3": "gemma3_text",
    "gemma4": "gemma4_text",
    "granite": "granite",
    "granitemoe": "granitemoe",
    "phi3": "phi3",
    "lfm2": "lfm2",
    "lfm2moe": "lfm2_moe",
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


def config_of(file: lowbit.GgufFile) -> Any:
    """Refuses a setting that it does not know, since that might change the result."""
    architecture = file.metadata.get("general.architecture")
    if architecture not in _MODEL_TYPES:
        raise NotImplementedError(f"the architecture is {architecture}, which is none of {', '.join(_MODEL_TYPES)}")
    keys = Keys(file, architecture)
    model_type = _MODEL_TYPES[architecture]
    if keys.left.get("expert_count"):
        model_type = {"llama": "mixtral", "granite": "granitemoe"}.get(model_type, model_type)
    elif model_type == "llama" and keys.left.get("attention.sliding_window"):
        model_type = "mistral"

    settings = _sizes(keys)
    head = keys.take("attention.key_length", settings["hidden_size"] // settings["num_attention_heads"])
    if model_type != "gpt2":
        layers = settings["num_hidden_layers"]
        settings |= {
            "head_dim": head,
            "rms_norm_eps": keys.take("attention.layer_norm_rms_epsilon"),
            "rope_parameters": rope_parameters(keys, settings["max_position_embeddings"]),
            "attention_bias": _has_biases(file, layers, ["attn_q", "attn_k", "attn_v", "attn_output"]),
            "mlp_bias": _has_biases(file, layers, ["ffn_gate", "ffn_up", "ffn_down"]),
        }
    for part in FAMILIES[model_type]:
        settings |= part(keys, settings)

    neutral = _NEUTRAL | {"attention.value_length": (head,), "rope.dimension_count": (head,)}
    for key, value in keys.left.items():
        if key not in _IGNORED and not key.startswith(_OTHER_PARTS) and value not in neutral.get(key, ()):
            raise NotImplementedError(f"the setting {keys.prefix}{key} = {value} is not supported")
    return transformers.AutoConfig.for_model(model_type, **settings)


def _sizes(keys: Keys) -> Settings:
    file = keys.file
    return {
        "vocab_size": file.shape("token_embd.weight")[0],
        # The last layers may only draft tokens.
        "num_hidden_layers": keys.take("block_count") - keys.left.pop("nextn_predict_layers", 0),
        "hidden_size": keys.take("embedding_length"),
        "num_attention_heads": keys.take("attention.head_count"),
        "max_position_embeddings": keys.take("context_length"),
        "tie_word_embeddings": "output.weight" not in file,
        **{f"{end}_token_id": file.metadata.get(f"tokenizer.ggml.{end}_token_id") for end in ("bos", "eos")},
    }


def _has_biases(file: lowbit.GgufFile, layers: int, stems: list[str]) -> bool:
    return all(f"blk.{layer}.{stem}.bias" in file for layer in range(layers) for stem in stems)
