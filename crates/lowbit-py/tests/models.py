"""Small random models of `transformers`."""

import torch
import transformers

import lowbit.torch as lt

SIZES = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4, "initializer_range": 0.2}
LLAMA = SIZES | {"intermediate_size": 96, "num_key_value_heads": 2}
MOE = LLAMA | {"num_local_experts": 4, "num_experts_per_tok": 2}
SCALED = {"rope_type": "llama3", "rope_theta": 100.0, "factor": 8.0, "original_max_position_embeddings": 16}
GRANITE = {"embedding_multiplier": 3.0, "attention_multiplier": 0.1, "residual_multiplier": 0.5, "logits_scaling": 2.0}
LATENT = {"kv_lora_rank": 32, "q_lora_rank": 32, "qk_rope_head_dim": 8, "qk_nope_head_dim": 12, "v_head_dim": 16}
GEMMA = LLAMA | {"head_dim": 16, "sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"]}
DELTA = LLAMA | {
    "head_dim": 32,
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 8,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 32,
    "linear_conv_kernel_dim": 3,
}
SHARED_EXPERT = {
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
    "shared_expert_intermediate_size": 64,
}
LFM2 = LLAMA | {"layer_types": ["conv", "full_attention"]}
YARN = {"rope_type": "yarn", "rope_theta": 100.0, "factor": 4.0, "original_max_position_embeddings": 32}
FAMILIES = {
    "llama": LLAMA
    | {"attention_bias": True, "rope_parameters": SCALED | {"low_freq_factor": 1.0, "high_freq_factor": 4.0}},
    "mistral": LLAMA | {"sliding_window": 4},
    "qwen2": LLAMA | {"tie_word_embeddings": True},
    "qwen3": LLAMA | {"head_dim": 32},
    "gpt2": SIZES,
    "granite": LLAMA | GRANITE,
    "gemma2": LLAMA | {"head_dim": 16, "sliding_window": 4, "attn_logit_softcapping": 0.5},
    "gemma3_text": GEMMA | {"query_pre_attn_scalar": 24, "final_logit_softcapping": 5.0},
    "gemma4_text": GEMMA
    | {"global_head_dim": 32, "hidden_size_per_layer_input": 0}
    | {"attention_k_eq_v": True, "num_global_key_value_heads": 1},
    "qwen3_5_text": DELTA,
    "qwen3_5_moe_text": DELTA | SHARED_EXPERT,
    "qwen3_next": DELTA | SHARED_EXPERT,
    "phi3": LLAMA | {"sliding_window": 4},
    "lfm2": LFM2 | {"block_multiple_of": 32},
    "lfm2_moe": LFM2
    | {"num_dense_layers": 1, "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
    | {"routed_scaling_factor": 1.5},
    "falcon": SIZES,
    "olmo": LLAMA,
    "bart": {
        "d_model": 64,
        "encoder_layers": 1,
        "decoder_layers": 1,
        "encoder_ffn_dim": 96,
        "decoder_ffn_dim": 96,
        "encoder_attention_heads": 4,
        "decoder_attention_heads": 4,
        "init_std": 0.2,
    },
    "t5": {"d_model": 64, "d_kv": 16, "d_ff": 96, "num_layers": 1, "num_heads": 4, "decoder_start_token_id": 0},
    "mamba": {"hidden_size": 64, "num_hidden_layers": 2, "time_step_rank": 32, "state_size": 4},
    "mixtral": MOE,
    "qwen3_moe": MOE | {"moe_intermediate_size": 32, "head_dim": 16},
    "granitemoe": MOE | GRANITE | {"tie_word_embeddings": True},
    "gpt_oss": MOE | {"head_dim": 16, "sliding_window": 4},
    "llama4_text": MOE | {"intermediate_size_mlp": 96, "head_dim": 16},
    "jetmoe": {**MOE, "kv_channels": 16},
    "deepseek_v3": MOE
    | LATENT
    | {
        "num_key_value_heads": 4,
        "moe_intermediate_size": 32,
        "first_k_dense_replace": 1,
        "n_group": 1,
        "topk_group": 1,
    },
}
IDS = torch.arange(100, 124)[None]


def long_rope(pairs, original_context, **parameters):
    """The settings of a Phi-3 of 128 tokens that rotates half of each head."""
    factors = {
        "short_factor": [1 + pair / 8 for pair in range(pairs)],
        "long_factor": [2.0 + pair for pair in range(pairs)],
    }
    rope = {"rope_type": "longrope", "rope_theta": 100.0, "partial_rotary_factor": 0.5}
    return {
        "max_position_embeddings": 128,
        "original_max_position_embeddings": original_context,
        "rope_parameters": rope | factors | parameters,
    }


def auto_class(family):
    return transformers.AutoModelForSeq2SeqLM if family in ("bart", "t5") else transformers.AutoModelForCausalLM


def random_model(family, **settings):
    torch.manual_seed(0)
    tokens = {"vocab_size": 256, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
    config = transformers.AutoConfig.for_model(family, **tokens | FAMILIES[family] | settings)
    model = auto_class(family).from_config(config).eval().requires_grad_(False)
    biases = [(name, buffer) for name, buffer in model.named_buffers() if name.endswith("expert_bias")]
    for name, parameter in [*model.named_parameters(), *biases]:
        if parameter.dim() == 1 or name.endswith("bias"):
            parameter += 0.2 * torch.randn_like(parameter)
    return model


def logits(model, ids=IDS):
    inputs = {"decoder_input_ids": ids.to(model.device)} if model.config.is_encoder_decoder else {}
    with torch.no_grad():
        return model(input_ids=ids.to(model.device), **inputs).logits


def quantized_weights(model):
    kinds = (lt.QuantWeight, lt.QuantExperts)
    return {name: module for name, module in model.named_modules(remove_duplicate=False) if isinstance(module, kinds)}


def formats(model):
    return {name: weight.packed.format for name, weight in quantized_weights(model).items()}


def with_values_of(dense, quantized):
    """The dense model, with each weight as the quantized one has rounded it."""
    for name, weight in quantized_weights(quantized).items():
        is_conv1d = type(dense.get_submodule(name.rpartition(".")[0])).__name__ == "Conv1D"
        dense.get_parameter(name).data.copy_(weight.dequantize().T if is_conv1d else weight.dequantize())
    return dense
