"""What a GGUF file calls the parameters of a model of `transformers`."""

import re

import lowbit

ROPE_DIVISORS = "rope_freqs.weight"
LONG_ROPE_FACTORS = "rope_factors_long.weight"
SHORT_ROPE_FACTORS = "rope_factors_short.weight"

# For each module's name, without its layer's prefix, the stem of its tensors in the file.
_STEMS = {
    "model.embed_tokens": "token_embd",
    "model.norm": "output_norm",
    "lm_head": "output",
    "input_layernorm": "attn_norm",
    "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v",
    "self_attn.q_norm": "attn_q_norm",
    "self_attn.k_norm": "attn_k_norm",
    "self_attn.o_proj": "attn_output",
    "post_attention_layernorm": "ffn_norm",
    "mlp.gate_proj": "ffn_gate",
    "mlp.up_proj": "ffn_up",
    "mlp.down_proj": "ffn_down",
    "mlp.gate": "ffn_gate_inp",
    "block_sparse_moe.router": "ffn_gate_inp",
    # GPT-2
    "transformer.wte": "token_embd",
    "transformer.wpe": "position_embd",
    "transformer.ln_f": "output_norm",
    "ln_1": "attn_norm",
    "attn.c_attn": "attn_qkv",
    "attn.c_proj": "attn_output",
    "ln_2": "ffn_norm",
    "mlp.c_fc": "ffn_up",
    "mlp.c_proj": "ffn_down",
    # Qwen 3.5 and Qwen3-Next
    "linear_attn.in_proj_qkv": "attn_qkv",
    "linear_attn.in_proj_z": "attn_gate",
    "linear_attn.in_proj_a": "ssm_alpha",
    "linear_attn.in_proj_b": "ssm_beta",
    "linear_attn.in_proj_ba": "ssm_ba",
    "linear_attn.conv1d": "ssm_conv1d",
    "linear_attn.norm": "ssm_norm",
    "linear_attn.out_proj": "ssm_out",
    "mlp.shared_expert_gate": "ffn_gate_inp_shexp",
    "mlp.shared_expert.gate_proj": "ffn_gate_shexp",
    "mlp.shared_expert.up_proj": "ffn_up_shexp",
    "mlp.shared_expert.down_proj": "ffn_down_shexp",
    # Gemma
    "pre_feedforward_layernorm": "ffn_norm",
    "pre_feedforward_layernorm_2": "pre_ffw_norm_2",
    "post_feedforward_layernorm": "post_ffw_norm",
    "post_feedforward_layernorm_1": "post_ffw_norm_1",
    "post_feedforward_layernorm_2": "post_ffw_norm_2",
    "router.proj": "ffn_gate_inp",
    "model.embed_tokens_per_layer": "per_layer_token_embd",
    "model.per_layer_model_projection": "per_layer_model_proj",
    "model.per_layer_projection_norm": "per_layer_proj_norm",
    "per_layer_input_gate": "inp_gate",
    "per_layer_projection": "proj",
    "post_per_layer_input_norm": "post_norm",
    # Phi-3
    "self_attn.qkv_proj": "attn_qkv",
    "mlp.gate_up_proj": "ffn_up",
    # LFM2
    "model.embedding_norm": "output_norm",
    "operator_norm": "attn_norm",
    "self_attn.q_layernorm": "attn_q_norm",
    "self_attn.k_layernorm": "attn_k_norm",
    "self_attn.out_proj": "attn_output",
    "conv.in_proj": "shortconv.in_proj",
    "conv.conv": "shortconv.conv",
    "conv.out_proj": "shortconv.out_proj",
    "ffn_norm": "ffn_norm",
    "feed_forward.w1": "ffn_gate",
    "feed_forward.w3": "ffn_up",
    "feed_forward.w2": "ffn_down",
    "feed_forward.gate": "ffn_gate_inp",
}
# The whole names of those that are no module's weight or bias.
_OTHERS = {
    "linear_attn.A_log": "ssm_a",
    "linear_attn.dt_bias": "ssm_dt.bias",
    "layer_scalar": "layer_output_scale.weight",
    "router.scale": "ffn_gate_inp.scale",
    "router.per_expert_scale": "ffn_down_exps.scale",
    "feed_forward.expert_bias": "exp_probs_b.bias",
}
_STACKS = {"gate_up_proj": ["ffn_gate_exps", "ffn_up_exps"], "down_proj": ["ffn_down_exps"]}
# The stem under which a file may have a tensor together with others, and its place there: 0 is the first, and -1 the
# last. One at -2 has as many rows as the last.
_FUSED = {
    "attn_q": ("attn_qkv", 0),
    "attn_k": ("attn_qkv", -2),
    "attn_v": ("attn_qkv", -1),
    "attn_qkv": ("attn_qkv_gate", 0),
    "attn_gate": ("attn_qkv_gate", -1),
    "ssm_beta": ("ssm_beta_alpha", 0),
    "ssm_alpha": ("ssm_beta_alpha", -1),
}
# The stem that a file may have in place of the usual one.
_PREFERRED = {
    "post_attention_layernorm": "post_attention_norm",
    "model.embedding_norm": "token_embd_norm",
    "linear_attn.in_proj_qkvz": "ssm_in",
}


def names_of(parameter: str, file: lowbit.GgufFile) -> list[str]:
    """The tensors whose rows, one tensor's after another's, are a parameter's."""
    in_layer = re.search(r"\.(\d+)\.(.*)", parameter)
    prefix, inner = (f"blk.{in_layer[1]}.", in_layer[2]) if in_layer else ("", parameter)
    module, _, attribute = inner.rpartition(".")
    if inner in _OTHERS:
        return [prefix + _OTHERS[inner]]
    if attribute == "gate_up_proj" and (fused := f"{prefix}ffn_gate_up_exps.weight") in file:
        return [fused]
    if attribute in _STACKS:
        return [f"{prefix}{stem}.weight" for stem in _STACKS[attribute]]
    if module in _PREFERRED and (preferred := f"{prefix}{_PREFERRED[module]}.{attribute}") in file:
        return [preferred]
    if module == "linear_attn.in_proj_qkvz":
        return [f"{prefix}{stem}.{attribute}" for stem in ("attn_qkv", "attn_gate")]
    return [f"{prefix}{_STEMS[module]}.{attribute}"]


def locate(name: str, file: lowbit.GgufFile) -> tuple[str, int]:
    """The tensor that holds it, and its place among those that are fused there."""
    for stem, (fused_stem, place) in _FUSED.items():
        if f".{stem}." in name and (fused := name.replace(stem, fused_stem)) in file:
            return fused, place
    return name, 0
