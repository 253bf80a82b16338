"""For each family of models, the settings that it has beyond those that all share."""

from collections.abc import Callable
from typing import Any

from lowbit.torch._transformers.gguf import rope
from lowbit.torch._transformers.gguf.keys import Keys
from lowbit.torch._transformers.gguf.names import ROPE_DIVISORS

Settings = dict[str, Any]

# llama.cpp knows Gemma 3 27B by its layers, and scales its scores otherwise.
_LAYERS_OF_GEMMA_3_27B = 62
# llama.cpp's number for a sigmoid router.
_SIGMOID = 2


def _gpt2(keys: Keys, common: Settings) -> Settings:
    keys.take("attention.head_count_kv", common["num_attention_heads"])
    epsilon = keys.take("attention.layer_norm_epsilon")
    return {"n_inner": keys.take("feed_forward_length"), "layer_norm_epsilon": epsilon}


def _llama(keys: Keys, common: Settings) -> Settings:
    return {
        "num_key_value_heads": keys.take("attention.head_count_kv", common["num_attention_heads"]),
        "intermediate_size": keys.take("feed_forward_length", keys.left.get("expert_feed_forward_length")),
    }


def _window(keys: Keys, common: Settings) -> Settings:
    return {"sliding_window": keys.take_window(common["max_position_embeddings"])}


def _experts(keys: Keys, common: Settings) -> Settings:
    return {
        "num_local_experts": keys.take("expert_count"),
        "num_experts_per_tok": keys.take("expert_used_count"),
        "intermediate_size": keys.take("expert_feed_forward_length", common["intermediate_size"]),
    }


def _qwen3_experts(keys: Keys, common: Settings) -> Settings:
    top_k = keys.take("expert_used_count")
    return {
        "num_experts": keys.take("expert_count"),
        "num_experts_per_tok": top_k,
        "moe_intermediate_size": keys.take("expert_feed_forward_length", common["intermediate_size"] // top_k or None),
    }


def _optional_renormalization(keys: Keys, common: Settings) -> Settings:
    return {"norm_topk_prob": bool(keys.left.pop("expert_weights_norm", True))}


def _shared_expert(keys: Keys, common: Settings) -> Settings:
    width = keys.take("expert_shared_feed_forward_length", common["intermediate_size"])
    return {"shared_expert_intermediate_size": width}


def _granite(keys: Keys, common: Settings) -> Settings:
    if not keys.left.get("rope.scaling.finetuned", True):
        raise NotImplementedError(
            f"{keys.prefix}rope.scaling.finetuned is false: Granite without RoPE is not supported"
        )
    return {
        "embedding_multiplier": keys.take_factor("embedding_scale"),
        "attention_multiplier": keys.take_factor("attention.scale", common["head_dim"] ** -0.5),
        "residual_multiplier": keys.take_factor("residual_scale"),
        "logits_scaling": keys.take_factor("logit_scale"),
    }


def _phi3(keys: Keys, common: Settings) -> Settings:
    parameters = common["rope_parameters"]
    if parameters["rope_type"] not in ("default", "longrope"):
        raise NotImplementedError(f"Phi-3 in transformers has no RoPE of the type {parameters['rope_type']}")
    original_context = parameters.get("original_max_position_embeddings", common["max_position_embeddings"])
    return rope.partial(keys, parameters, common["head_dim"]) | {
        "original_max_position_embeddings": original_context,
        # Its default may lie past the vocabulary.
        "pad_token_id": None,
    }


def _delta_rule(keys: Keys, common: Settings) -> Settings:
    value_heads = keys.take("ssm.time_step_rank")
    return rope.partial(keys, common["rope_parameters"], common["head_dim"]) | {
        "layer_types": keys.take_layer_types(
            "linear_attention", "attention.recurrent_layers", "full_attention_interval", 4, common["num_hidden_layers"]
        ),
        "linear_num_key_heads": keys.take("ssm.group_count"),
        "linear_key_head_dim": keys.take("ssm.state_size"),
        "linear_num_value_heads": value_heads,
        "linear_value_head_dim": keys.take("ssm.inner_size") // value_heads,
        "linear_conv_kernel_dim": keys.take("ssm.conv_kernel"),
        # vLLM would otherwise keep the state in 16 bits.
        "mamba_ssm_dtype": "float32",
    }


def _lfm2(keys: Keys, common: Settings) -> Settings:
    kv_heads = keys.take_for_each("attention.head_count_kv", common["num_hidden_layers"])
    if len(set(kv_heads) - {0}) != 1:
        raise NotImplementedError(f"LFM2 must have attention with one number of KV heads, and has {kv_heads}")
    return {
        "layer_types": ["full_attention" if count else "conv" for count in kv_heads],
        "num_key_value_heads": max(kv_heads),
        "intermediate_size": keys.take("feed_forward_length"),
        "block_auto_adjust_ff_dim": False,
        "norm_eps": common["rms_norm_eps"],
        "conv_L_cache": keys.take("shortconv.l_cache"),
        "conv_bias": any(name.endswith(".shortconv.conv.bias") for name in keys.file),
        # vLLM reads the width under these names.
        "block_dim": common["hidden_size"],
        "conv_dim": common["hidden_size"],
    }


def _lfm2_router(keys: Keys, common: Settings) -> Settings:
    if keys.left.get("expert_gating_func") == _SIGMOID:
        del keys.left["expert_gating_func"]
    return {
        "num_dense_layers": keys.left.pop("leading_dense_block_count", 0),
        "routed_scaling_factor": keys.take_factor("expert_weights_scale"),
        "use_expert_bias": any(name.endswith(".exp_probs_b.bias") for name in keys.file),
    }


def _gemma(keys: Keys, common: Settings) -> Settings:
    if not common["rope_parameters"].get("truncate", True):
        raise NotImplementedError("Gemma in transformers has no YaRN whose range is not truncated")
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


def _gemma3(keys: Keys, common: Settings) -> Settings:
    is_27b = common["num_hidden_layers"] == _LAYERS_OF_GEMMA_3_27B
    usual = common["hidden_size"] // common["num_attention_heads"] if is_27b else common["head_dim"]
    divisor = keys.take_factor("attention.query_pre_attn_scalar", usual)
    return _gemma(keys, common) | {"query_pre_attn_scalar": int(divisor) if divisor.is_integer() else divisor}


def _gemma4(keys: Keys, common: Settings) -> Settings:
    settings, layers, file = _gemma(keys, common), common["num_hidden_layers"], keys.file
    sharing, types = keys.left.pop("attention.shared_kv_layers", 0), settings["layer_types"]
    if "sliding_attention" not in types or types[-1] != "full_attention":
        raise NotImplementedError("Gemma 4 must have layers with a window, and end with one that has none")
    windowed, full = types.index("sliding_attention"), types.index("full_attention")
    if ROPE_DIVISORS in file:
        settings["rope_parameters"]["full_attention"] = rope.proportional(
            common["rope_parameters"], file[ROPE_DIVISORS]
        )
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


# By `model_type`. Each function gives settings from the keys, and from the settings so far.
FAMILIES: dict[str, list[Callable[[Keys, Settings], Settings]]] = {
    "gpt2": [_gpt2],
    "llama": [_llama],
    "mistral": [_llama, _window],
    "mixtral": [_llama, _window, _experts],
    "qwen2": [_llama],
    "qwen3": [_llama],
    "qwen3_moe": [_llama, _qwen3_experts, _optional_renormalization],
    "qwen3_next": [_llama, _delta_rule, _qwen3_experts, _optional_renormalization, _shared_expert],
    "qwen3_5_text": [_llama, _delta_rule],
    "qwen3_5_moe_text": [_llama, _delta_rule, _qwen3_experts, _shared_expert],
    "gemma3_text": [_llama, _gemma3],
    "gemma4_text": [_gemma4],
    "granite": [_llama, _granite],
    "granitemoe": [_llama, _experts, _granite],
    "phi3": [_llama, _window, _phi3],
    "lfm2": [_lfm2],
    "lfm2_moe": [_lfm2, _qwen3_experts, _optional_renormalization, _lfm2_router],
}
