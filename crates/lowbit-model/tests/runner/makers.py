"""Saves small checkpoints with their makers' own code, each beside the dense model that this code says it stands for.

    python makers.py adapters|grids FOLDER

Each case is a folder with `model` and `expected` in it, and perhaps an `adapter`.
"""

import copy
import importlib.util
import itertools
import json
import shutil
import sys
from pathlib import Path

import safetensors.torch
import tokenizers
import torch
import transformers

# 128 divides the inputs of every matrix but the down projection.
SIZES = {
    "vocab_size": 259,
    "hidden_size": 256,
    "intermediate_size": 192,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "pad_token_id": 0,
}
WHOLE_GROUPS = {"intermediate_size": 384}
DELTA_RULE = {
    "num_hidden_layers": 2,
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
}

ADAPTERS = {
    "llama": ("llama", {}, {"target_modules": "all-linear"}),
    "llama-dora": ("llama", {}, {"target_modules": "all-linear", "use_dora": True}),
    "qwen2-patterns": (
        "qwen2",
        {},
        {
            "target_modules": ["q_proj", "v_proj", "up_proj"],
            "use_rslora": True,
            "rank_pattern": {"v_proj": 5},
            "alpha_pattern": {r"layers\.\d\.mlp\.up_proj": 3, "^q_proj": 100},
        },
    ),
    "gpt2-dora": ("gpt2", {}, {"target_modules": "all-linear", "fan_in_fan_out": True, "use_dora": True}),
    "phi3": ("phi3", {}, {"target_modules": "all-linear"}),
    "qwen3_5": ("qwen3_5_text", DELTA_RULE, {"target_modules": "all-linear"}),
}

# The format that the queries must load as, and the bits, the group, whether it is symmetric, and the scales' type.
GRIDS = {
    "compressed": [
        ("int4", 4, 128, True, torch.bfloat16),
        ("int4", 4, 128, False, torch.float16),
        ("int4", 4, -1, False, torch.bfloat16),
        ("q4_0", 4, 32, True, torch.bfloat16),
        ("q5_0", 4, 64, False, torch.bfloat16),
        ("q8_0", 8, -1, True, torch.bfloat16),
        ("q8_0", 8, 128, True, torch.float16),
    ],
    "gptq": [
        ("int4", 4, 128, True, torch.float16),
        ("int4", 4, 128, False, torch.float16),
        ("int4", 4, -1, False, torch.float16),
        ("q4_0", 4, 64, True, torch.float16),
        ("q5_0", 4, 32, False, torch.float16),
        ("q8_0", 8, 128, True, torch.float16),
    ],
    "gptq_v2": [("int4", 4, 128, False, torch.float16), ("q8_0", 8, 32, True, torch.float16)],
    "awq": [
        ("int4", 4, 128, False, torch.float16),
        ("int4", 4, 128, False, torch.bfloat16),
        ("q5_0", 4, 64, False, torch.float16),
        ("q5_0", 4, 32, False, torch.bfloat16),
    ],
}


def random_model(model_type, settings):
    config = transformers.AutoConfig.for_model(model_type, **SIZES | settings)
    return transformers.AutoModelForCausalLM.from_config(config).eval().requires_grad_(False)


def save(model, folder):
    model.save_pretrained(folder)
    byte_level = tokenizers.pre_tokenizers.ByteLevel
    vocabulary = {byte: number for number, byte in enumerate(sorted(byte_level.alphabet()))}
    tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [])).save(str(folder / "tokenizer.json"))


def linears(model):
    return [(name, it) for name, it in model.named_modules() if isinstance(it, torch.nn.Linear) and name != "lm_head"]


def save_adapters(root):
    import peft

    for name, (model_type, settings, lora) in ADAPTERS.items():
        model = random_model(model_type, settings)
        save(model, root / name / "model")
        adapted = peft.get_peft_model(model, peft.LoraConfig(r=3, lora_alpha=7, **lora))
        for key, parameter in adapted.named_parameters():
            if "lora_" in key:
                parameter.data += 0.05 * torch.randn_like(parameter)
        adapted.save_pretrained(root / name / "adapter")
        save(adapted.merge_and_unload(), root / name / "expected")


def fit(weight, bits, group, symmetric, dtype):
    """Scales and unsigned zero points, `[N, groups]`. One group is all positive, so that its zero point is 0."""
    weight[1, : None if group < 0 else group].abs_()
    groups = weight.split(weight.shape[1] if group < 0 else group, 1)
    low = torch.stack([it.amin(1) for it in groups], 1).clamp(max=0)
    high = torch.stack([it.amax(1) for it in groups], 1)
    if symmetric:
        scales = (torch.maximum(high, -low) / (2 ** (bits - 1) - 0.5)).to(dtype).float()
        return scales, torch.full_like(scales, 2 ** (bits - 1))
    scales = ((high - low) / (2**bits - 2)).to(dtype).float()
    return scales, (-low / scales).round()


def with_compressed_tensors(model, folder, bits, group, symmetric, dtype):
    from compressed_tensors import ModelCompressor
    from compressed_tensors.compressors import PackedQuantizationCompressor
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config

    layout = {"strategy": "channel"} if group < 0 else {"strategy": "group", "group_size": group}
    scheme = {"targets": ["Linear"], "weights": {"num_bits": bits, "symmetric": symmetric} | layout}
    packed = copy.deepcopy(model.to(dtype))
    model.float()
    apply_quantization_config(packed, QuantizationConfig(config_groups={"all": scheme}, ignore=["lm_head"]))
    for _, module in linears(packed):
        scales, zeros = fit(module.weight.data, bits, group, symmetric, dtype)
        module.weight_scale.data.copy_(scales)
        if not symmetric:
            module.weight_zero_point.data.copy_(zeros - 2 ** (bits - 1))
    compressor = ModelCompressor.from_pretrained_model(packed, quantization_format="pack-quantized")
    compressor.compress_model(packed)
    save(packed, folder)
    compressor.update_config(folder)
    for name, module in linears(model):
        stored = packed.get_submodule(name)
        # In f32 the product is exact.
        state = stored.state_dict() | {"weight_scale": stored.weight_scale.float()}
        module.weight.copy_(PackedQuantizationCompressor.decompress(state, stored.quantization_scheme)["weight"])


def import_bare(package):
    """Without its `__init__`, which in GPTQModel imports every model that it knows, and all that those need."""
    if package not in sys.modules:
        sys.modules[package] = importlib.util.module_from_spec(importlib.util.find_spec(package))
    return sys.modules[package]


def with_gptqmodel(model, folder, packing, bits, group, symmetric, dtype):
    import_bare("gptqmodel").DEBUG_ON = False
    import_bare("gptqmodel.models")
    from gptqmodel.nn_modules.qlinear.torch import TorchLinear
    from gptqmodel.nn_modules.qlinear.torch_awq import AwqTorchLinear
    from gptqmodel.quantization import QuantizeConfig
    from gptqmodel.quantization.awq.utils.packing_utils import dequantize_gemm
    from gptqmodel.utils.model import convert_gptq_v2_to_v1_format_module

    method = {"quant_method": "awq", "format": "gemm"} if packing == "awq" else {"format": packing}
    config = QuantizeConfig(bits=bits, group_size=group, sym=symmetric, desc_act=False, offload_to_disk=False, **method)
    config.meta_set_versionable("quantizer", ["gptqmodel:7"])
    save(model, folder)
    tensors = safetensors.torch.load((folder / "model.safetensors").read_bytes())
    for name, module in linears(model):
        rows, columns = module.weight.shape
        scales, zeros = fit(module.weight.data, bits, group, symmetric, dtype)
        kind = AwqTorchLinear if packing == "awq" else TorchLinear
        packed = kind(bits, group, symmetric, False, columns, rows, register_buffers=True)
        if packing == "awq":
            packed.pack(module, scales.to(dtype), zeros)
            decoded = dequantize_gemm(packed.qweight, packed.qzeros, packed.scales.float(), bits, group)
        else:
            packed.pack_original(module, scales, zeros, packed.g_idx)
            exact = copy.copy(packed)
            exact._buffers = packed._buffers | {"scales": packed.scales.float()}
            decoded = exact.dequantize_weight()
        module.weight.copy_(decoded.T)
        if packing == "gptq":
            convert_gptq_v2_to_v1_format_module(packed, config)
        del tensors[f"{name}.weight"]
        tensors |= {f"{name}.{key}": tensor.contiguous() for key, tensor in packed.state_dict().items()}
    safetensors.torch.save_file(tensors, folder / "model.safetensors")
    settings = json.loads((folder / "config.json").read_text()) | {"quantization_config": config.to_dict()}
    (folder / "config.json").write_text(json.dumps(settings))


def save_grids(root):
    for packing, grids in GRIDS.items():
        for (format, *grid), model_type in zip(grids, itertools.cycle(["llama", "phi3"])):
            folder = root / "-".join(map(str, [format, packing, *grid]))
            # Only GPTQ lets a row's last group be shorter.
            model = random_model(model_type, {} if packing.startswith("gptq") else WHOLE_GROUPS)
            if packing == "compressed":
                with_compressed_tensors(model, folder / "model", *grid)
            else:
                with_gptqmodel(model, folder / "model", packing, *grid)
            save(model, folder / "expected")


if __name__ == "__main__":
    what, root = sys.argv[1], Path(sys.argv[2])
    shutil.rmtree(root, ignore_errors=True)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    torch.set_num_threads(1)
    torch.manual_seed(1)
    {"adapters": save_adapters, "grids": save_grids}[what](root)
