"""Saves a small random model of each family in a folder of its own, with the logits that `transformers` gives it.

    python families.py FOLDER [LLAMA_CPP]

With llama.cpp's source, it also has that project's converter make `converted.gguf` of each.
"""

import json
import random
import shutil
import sys
from pathlib import Path

import safetensors.torch
import tokenizers
import torch
import transformers

TOKENS = 256
TEXT = "".join(random.Random(1).choices("abcdefghijklmnopqrstuvwxyz .,", k=TOKENS))

SIZES = {
    "vocab_size": 259,
    "hidden_size": 128,
    "intermediate_size": 200,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 24,
    "max_position_embeddings": 1024,
    "bos_token_id": 0,
    "eos_token_id": 0,
    "pad_token_id": 0,
}
# llama.cpp wants some families' heads to add up to the hidden size.
WHOLE_HEADS = {"num_attention_heads": 4, "head_dim": 32}
YARN = {"rope_type": "yarn", "rope_theta": 500.0, "factor": 16.0, "original_max_position_embeddings": 64}

DELTA = {
    "num_hidden_layers": 4,
    "head_dim": 64,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 8,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "rope_parameters": {"rope_type": "default", "rope_theta": 500.0, "partial_rotary_factor": 0.25},
}
ODD_DELTA = {"linear_num_key_heads": 3, "linear_num_value_heads": 6, "linear_value_head_dim": 24}
PUBLISHED_DELTA = {
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "tie_word_embeddings": True,
}
QWEN_EXPERTS = {
    "num_experts": 7,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 128,
    "shared_expert_intermediate_size": 72,
}
QWEN_VISION = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 128}
GEMMA_VISION = {"num_hidden_layers": 1, "hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}

GEMMA3 = {
    "num_hidden_layers": 7,
    "num_attention_heads": 4,
    "sliding_window": 37,
    "query_pre_attn_scalar": 24,
    "rope_scaling": {"rope_type": "linear", "factor": 8.0},
}
GEMMA4 = {
    "num_hidden_layers": 6,
    "layer_types": ["sliding_attention", "sliding_attention", "full_attention"] * 2,
    "sliding_window": 37,
    "global_head_dim": 48,
    "hidden_size_per_layer_input": 0,
    "final_logit_softcapping": 5.0,
}
GEMMA4_SMALL = GEMMA4 | {
    "hidden_size_per_layer_input": 40,
    # The converter cuts only the main embedding down to the tokens that there are.
    "vocab_size": 257,
    "vocab_size_per_layer_input": 257,
    "num_kv_shared_layers": 3,
    "use_double_wide_mlp": True,
}
KEYS_ARE_VALUES = {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
GEMMA4_EXPERTS = {"enable_moe_block": True, "num_experts": 7, "top_k_experts": 3, "moe_intermediate_size": 128}

GPT_OSS = {
    "num_hidden_layers": 3,
    "intermediate_size": 96,
    "num_local_experts": 7,
    "num_experts_per_tok": 3,
    "sliding_window": 37,
    "rope_parameters": YARN,
}
LFM2 = WHOLE_HEADS | {"num_hidden_layers": 4, "layer_types": ["conv", "full_attention", "conv", "conv"]}
LFM2_EXPERTS = {"num_dense_layers": 1, "num_experts": 7, "num_experts_per_tok": 3, "moe_intermediate_size": 128}
PHI4 = WHOLE_HEADS | {
    "tie_word_embeddings": True,
    "rope_parameters": {
        "rope_type": "longrope",
        "rope_theta": 500.0,
        "partial_rotary_factor": 0.75,
        "short_factor": [1 + pair / 20 for pair in range(12)],
        "long_factor": [1.0 + pair for pair in range(12)],
    },
}
GRANITE4 = WHOLE_HEADS | {
    "layer_types": ["attention"] * 2,
    "position_embedding_type": "rope",
    "shared_intermediate_size": 200,
    "mamba_n_heads": 4,
    "embedding_multiplier": 3.0,
    "attention_multiplier": 0.1,
    "residual_multiplier": 0.25,
    "logits_scaling": 2.0,
}

# A name, a type of model, and its settings. The last two of a multimodal model are those of the whole.
FAMILIES = [
    ("qwen3_5", "qwen3_5_text", DELTA),
    ("qwen3_5-odd", "qwen3_5_text", DELTA | ODD_DELTA | {"layer_types": ["full_attention"] + ["linear_attention"] * 3}),
    ("qwen3_5-multimodal", "qwen3_5_text", DELTA | PUBLISHED_DELTA, "qwen3_5", QWEN_VISION),
    ("qwen3_5_moe", "qwen3_5_moe_text", DELTA | QWEN_EXPERTS),
    ("qwen3_next", "qwen3_next", DELTA | QWEN_EXPERTS),
    ("gemma3", "gemma3_text", GEMMA3 | {"query_pre_attn_scalar": 50, "final_logit_softcapping": 5.0}),
    ("gemma3-multimodal", "gemma3_text", GEMMA3, "gemma3", GEMMA_VISION),
    ("gemma4-small", "gemma4_text", GEMMA4_SMALL, "gemma4", None),
    ("gemma4-wide-heads", "gemma4_text", GEMMA4 | KEYS_ARE_VALUES | {"global_head_dim": 512, "num_attention_heads": 2}),
    ("gemma4-moe", "gemma4_text", GEMMA4 | KEYS_ARE_VALUES | GEMMA4_EXPERTS),
    ("gemma4_unified", "gemma4_unified_text", GEMMA4 | KEYS_ARE_VALUES, "gemma4_unified", None),
    ("gpt_oss", "gpt_oss", GPT_OSS | {"rope_parameters": YARN | {"truncate": False}}),
    ("gpt_oss-mxfp4", "gpt_oss", GPT_OSS),
    ("lfm2", "lfm2", LFM2 | {"block_multiple_of": 32}),
    ("lfm2-biases", "lfm2", LFM2 | {"conv_bias": True, "conv_L_cache": 4, "block_auto_adjust_ff_dim": False}),
    ("lfm2_moe", "lfm2_moe", LFM2 | LFM2_EXPERTS),
    ("lfm2_moe-scaled", "lfm2_moe", LFM2 | LFM2_EXPERTS | {"routed_scaling_factor": 2.5, "norm_topk_prob": False}),
    ("phi3-window", "phi3", WHOLE_HEADS | {"sliding_window": 70, "intermediate_size": 100}),
    ("phi4-short", "phi3", PHI4 | {"original_max_position_embeddings": TOKENS}),
    ("phi4-long", "phi3", PHI4 | {"original_max_position_embeddings": TOKENS - 1}),
    ("granite4", "granitemoehybrid", GRANITE4 | {"num_local_experts": 0, "num_experts_per_tok": 0}),
    ("granite4-moe", "granitemoehybrid", GRANITE4 | {"num_local_experts": 7, "intermediate_size": 128}),
    ("granite4-no-rope", "granitemoehybrid", GRANITE4 | {"position_embedding_type": None}),
    ("prosparse", "llama", WHOLE_HEADS),
    ("mistral-window", "mistral", {"sliding_window": 37}),
    ("qwen3-yarn", "qwen3", {"rope_parameters": YARN | {"attention_factor": 1.5}}),
]
# Each of these has a setting that llama.cpp's converter drops or fails on.
LOST_IN_CONVERSION = ["gemma3", "granite4-no-rope", "lfm2-biases", "lfm2_moe-scaled", "mistral-window", "prosparse"]
FATRELU_THRESHOLD = 0.3
MXFP4_VALUES = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def gain(model_type, name):
    """Of a matrix. What a block adds is no larger than an embedding, or a small error would grow from layer to layer."""
    if any(output in name for output in ["o_proj", "out_proj", "down_proj", "w2", "output_linear"]):
        return 0.01 if model_type == "gpt_oss" and "experts" in name else 0.07
    # gpt-oss's clamps need large values to have any effect.
    return 4 if model_type == "gpt_oss" and "gate_up" in name else 1


def random_model(model_type, settings, whole_type=None, vision=None):
    settings = json.loads(json.dumps(SIZES | settings))
    config = transformers.AutoConfig.for_model(model_type, **settings)
    if whole_type is None:
        model = transformers.AutoModelForCausalLM.from_config(config)
    else:
        whole = {"text_config": config, "vision_config": vision, "tie_word_embeddings": config.tie_word_embeddings}
        model = transformers.AutoModelForImageTextToText.from_config(
            transformers.AutoConfig.for_model(whole_type, **whole)
        )
    for name, tensor in model.state_dict().items():
        if "A_log" in name:
            # Some heads forget within a token, and some remember the whole text.
            tensor.copy_(torch.linspace(-6, 2, len(tensor)))
        elif tensor.ndim == 1 or "bias" in name:
            tensor += 0.2 * torch.randn_like(tensor)
        else:
            tensor.normal_(0, gain(model_type, name) / tensor.shape[-1] ** 0.5)
        if model_type.startswith("gemma4") and "q_norm" in name:
            # Nothing else scales its scores, and a softmax that is nearly a maximum magnifies f32's rounding.
            tensor /= len(tensor) ** 0.5
    return model.eval().requires_grad_(False)


def edit_config(folder, **keys):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | keys))


def edit_tensors(folder, added, removed=()):
    path = folder / "model.safetensors"
    tensors = safetensors.torch.load(path.read_bytes()) | added
    safetensors.torch.save_file({name: tensors[name] for name in tensors.keys() - set(removed)}, path)


def give_mxfp4_experts(model, folder):
    """Random codes and scales go into the folder, and what they stand for into the model."""
    for name, weight in model.named_parameters():
        if name.endswith(("gate_up_proj", "down_proj")):
            experts, columns, rows = weight.shape
            blocks = torch.randint(256, (experts, rows, columns // 32, 16), dtype=torch.uint8)
            least = 122 if "gate_up" in name else 113
            scales = torch.randint(least, least + 4, blocks.shape[:-1], dtype=torch.uint8)
            codes = torch.stack([blocks & 15, blocks >> 4], -1).flatten(-2).long()
            weight.copy_((MXFP4_VALUES[codes] * 2.0 ** (scales[..., None].float() - 127)).flatten(-2).mT)
            edit_tensors(folder, {f"{name}_blocks": blocks, f"{name}_scales": scales}, [name])
    edit_config(folder, quantization_config={"quant_method": "mxfp4"})


def add_what_published_folders_have(name, model, folder):
    if name == "qwen3_5-multimodal":
        last = {key: value for key, value in model.state_dict().items() if ".language_model.layers.3." in key}
        draft = {"mtp.layers.0." + key.partition(".layers.3.")[2]: value.clone() for key, value in last.items()}
        norms = ["norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden"]
        draft |= {f"mtp.{norm}.weight": torch.ones(128) for norm in norms} | {"mtp.fc.weight": torch.ones(128, 256)}
        edit_tensors(folder, draft)
    if name == "gemma4-small":
        edit_tensors(folder, {"model.language_model.layers.4.self_attn.k_proj.weight": torch.ones(48, 128)})
    if name == "gpt_oss-mxfp4":
        give_mxfp4_experts(model, folder)
    if name == "prosparse":
        edit_config(folder, model_type="sparsellama", hidden_act="fatrelu", hidden_act_param=FATRELU_THRESHOLD)
        for layer in model.model.layers:
            layer.mlp.act_fn = torch.nn.Threshold(FATRELU_THRESHOLD, 0.0)
    if name.startswith("granite4"):
        edit_config(folder, layer_types=GRANITE4["layer_types"])


def save_tokenizer(folder):
    byte_level = tokenizers.pre_tokenizers.ByteLevel
    vocabulary = {byte: number for number, byte in enumerate(sorted(byte_level.alphabet()))}
    # llama.cpp wants a merge. The text has nothing to merge.
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary | {"AB": 256}, [("A", "B")]))
    tokenizer.pre_tokenizer = byte_level(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
    (folder / "text.txt").write_text(2 * TEXT)
    return tokenizer.encode(TEXT).ids


def convert(folder, llama_cpp):
    """Without a vocabulary, as the converter knows only those of published models."""
    sys.path[:0] = [str(llama_cpp), str(llama_cpp / "gguf-py")]
    import conversion
    import gguf

    settings = conversion.ModelBase.load_hparams(folder, False)
    kind = conversion.get_model_class(conversion.get_model_architecture(settings, conversion.ModelType.TEXT))
    kind.no_mtp = not any(name.startswith("mtp") for name in safetensors.torch.load_file(folder / "model.safetensors"))
    converter = kind(folder, gguf.LlamaFileType.ALL_F32, folder / "converted.gguf", eager=True)
    converter.set_vocab = lambda: None
    converter.write()


def main(root, llama_cpp=None):
    shutil.rmtree(root, ignore_errors=True)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    torch.set_num_threads(1)
    for name, *family in FAMILIES:
        torch.manual_seed(1)
        model, folder = random_model(*family), root / name
        model.save_pretrained(folder)
        add_what_published_folders_have(name, model, folder)
        tokens = torch.tensor(save_tokenizer(folder))
        reference = {"tokens": tokens.float(), "logits": model(tokens[None], use_cache=False).logits[0]}
        (folder / "reference").mkdir()
        safetensors.torch.save_file(reference, folder / "reference" / "logits.safetensors")
        if llama_cpp and name not in LOST_IN_CONVERSION:
            convert(folder, llama_cpp)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
