"""Saves small checkpoints with their makers' own code, each beside the dense model that this code says it stands for.

    python makers.py adapters|grids|floats FOLDER

Each case is a folder with `model` and `expected` in it, and perhaps an `adapter`.
"""

import copy
import functools
import importlib.util
import itertools
import json
import shutil
import sys
import types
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
EXPERTS = {"moe_intermediate_size": 384, "num_experts": 3, "num_experts_per_tok": 2}
DELTA_RULE = {
    "num_hidden_layers": 2,
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
}
SHARED_EXPERT = DELTA_RULE | EXPERTS | {"shared_expert_intermediate_size": 64}
LAYER_EMBEDDINGS = {"hidden_size_per_layer_input": 32, "vocab_size_per_layer_input": 259, "global_head_dim": 64}
DENSE_GRANITE = {
    "layer_types": ["attention"],
    "num_local_experts": 0,
    "num_experts_per_tok": 0,
    "shared_intermediate_size": 192,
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
    "shared-expert": ("qwen3_5_moe_text", SHARED_EXPERT, {"target_modules": r".*shared_expert(_gate|\..*_proj)"}),
    "gemma4": ("gemma4_text", LAYER_EMBEDDINGS, {"target_modules": "all-linear"}),
    "granite4": ("granitemoehybrid", DENSE_GRANITE, {"target_modules": "all-linear"}),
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
        ("int8", 8, 64, False, torch.float32),
        ("int8", 4, 128, False, torch.float32),
    ],
    "compressed_bytes": [
        ("q8_0", 8, -1, True, torch.bfloat16),
        ("int8", 8, -1, True, torch.float32),
        ("int8", 8, 128, False, torch.float16),
    ],
    "gptq": [
        ("int4", 4, 128, True, torch.float16),
        ("int4", 4, 128, False, torch.float16),
        ("int4", 4, -1, False, torch.float16),
        ("q4_0", 4, 64, True, torch.float16),
        ("q5_0", 4, 32, False, torch.float16),
        ("q8_0", 8, 128, True, torch.float16),
    ],
    "gptq_act_order": [
        ("int4", 4, 128, True, torch.float16),
        ("q5_0", 4, 32, False, torch.float16),
        ("int8", 8, 64, False, torch.float16),
    ],
    "gptq_v2": [("int4", 4, 128, False, torch.float16), ("q8_0", 8, 32, True, torch.float16)],
    "awq": [
        ("int4", 4, 128, False, torch.float16),
        ("int4", 4, 128, False, torch.bfloat16),
        ("q5_0", 4, 64, False, torch.float16),
        ("q5_0", 4, 32, False, torch.bfloat16),
    ],
}

# The format that the queries must load as, and compressed-tensors' scheme.
FLOATS = {
    "fp8-tensor": "FP8",
    "fp8-row": "FP8_DYNAMIC",
    "fp8-block": "FP8_BLOCK",
    "nvfp4_scaled-compressed": "NVFP4",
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


def with_compressed_tensors(model, folder, packing, bits, group, symmetric, dtype):
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config

    layout = {"strategy": "channel"} if group < 0 else {"strategy": "group", "group_size": group}
    scheme = {"targets": ["Linear"], "weights": {"num_bits": bits, "symmetric": symmetric} | layout}
    if packing == "compressed_bytes":
        scheme["input_activations"] = {"num_bits": 8, "strategy": "token", "dynamic": True}
    packed = copy.deepcopy(model.to(dtype))
    model.float()
    apply_quantization_config(packed, QuantizationConfig(config_groups={"all": scheme}, ignore=["lm_head"]))
    for _, module in linears(packed):
        scales, zeros = fit(module.weight.data, bits, group, symmetric, dtype)
        module.weight_scale.data.copy_(scales)
        if not symmetric:
            module.weight_zero_point.data.copy_(zeros - 2 ** (bits - 1))
    compress(model, packed, folder, "pack-quantized" if packing == "compressed" else "int-quantized")


def compress(model, packed, folder, format):
    """Saves `packed`, which has its scales, and gives `model` the values that it stands for."""
    from compressed_tensors import ModelCompressor
    from compressed_tensors.compressors import BaseCompressor

    compressor = ModelCompressor.from_pretrained_model(packed, quantization_format=format)
    compressor.compress_model(packed)
    save(packed, folder)
    compressor.update_config(folder)
    for name, module in linears(model):
        stored = packed.get_submodule(name)
        # In f32 the product is exact.
        state = stored.state_dict() | {"weight_scale": stored.weight_scale.float()}
        decoded = BaseCompressor.get_value_from_registry(format).decompress(state, stored.quantization_scheme)
        module.weight.copy_(decoded["weight"])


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

    act_order, packing = packing.endswith("_act_order"), packing.removesuffix("_act_order")
    method = {"quant_method": "awq", "format": "gemm"} if packing == "awq" else {"format": packing}
    config = QuantizeConfig(
        bits=bits, group_size=group, sym=symmetric, desc_act=act_order, offload_to_disk=False, **method
    )
    config.meta_set_versionable("quantizer", ["gptqmodel:7"])

    def quantize(module):
        rows, columns = module.weight.shape
        scales, zeros = fit(module.weight.data, bits, group, symmetric, dtype)
        kind = AwqTorchLinear if packing == "awq" else TorchLinear
        packed = kind(bits, group, symmetric, False, columns, rows, register_buffers=True)
        if packing == "awq":
            packed.pack(module, scales.to(dtype), zeros)
            decoded = dequantize_gemm(packed.qweight, packed.qzeros, packed.scales.float(), bits, group)
        else:
            if act_order:
                order = torch.randperm(columns)
                module.weight.data, packed.g_idx = module.weight.data[:, order], packed.g_idx[order]
            packed.pack_original(module, scales, zeros, packed.g_idx)
            exact = copy.copy(packed)
            exact._buffers = packed._buffers | {"scales": packed.scales.float()}
            decoded = exact.dequantize_weight()
        if packing == "gptq":
            convert_gptq_v2_to_v1_format_module(packed, config)
        return packed.state_dict(), decoded.T

    replace_weights(model, folder, config.to_dict(), quantize)


def save_grids(root):
    for packing, grids in GRIDS.items():
        for (format, *grid), model_type in zip(grids, itertools.cycle(["llama", "phi3"])):
            folder = root / "-".join(map(str, [format, packing, *grid]))
            # Only GPTQ lets a row's last group be shorter.
            model = random_model(model_type, {} if packing.startswith("gptq") else WHOLE_GROUPS)
            if packing.startswith("compressed"):
                with_compressed_tensors(model, folder / "model", packing, *grid)
            else:
                with_gptqmodel(model, folder / "model", packing, *grid)
            save(model, folder / "expected")


def with_compressed_floats(model, folder, preset):
    from compressed_tensors.compressors.nvfp4 import base as nvfp4
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config

    packed = copy.deepcopy(model)
    apply_quantization_config(packed, QuantizationConfig(config_groups={preset: ["Linear"]}, ignore=["lm_head"]))
    for _, module in linears(packed):
        peak, scales = module.weight.abs().max(), module.weight_scale.data
        if preset == "NVFP4":
            module.weight_global_scale.data.fill_(448 * 6 / peak)
            peaks = module.weight.view(*scales.shape, -1).abs().amax(-1)
            scales.copy_((peaks * 448 / peak).to(torch.float8_e4m3fn))
        else:
            scales.copy_(peak / 448 * (1 + torch.rand(scales.shape)))
    # It would round the values to bf16.
    nvfp4.unpack_fp4_from_uint8 = functools.partial(nvfp4.unpack_fp4_from_uint8, dtype=torch.float32)
    compress(model, packed, folder, "nvfp4-pack-quantized" if preset == "NVFP4" else "float-quantized")


def replace_weights(model, folder, config, quantize):
    """`quantize` gives a weight's stored tensors by their last names, and the values that they stand for."""
    save(model, folder)
    tensors = safetensors.torch.load((folder / "model.safetensors").read_bytes())
    for name, module in linears(model):
        del tensors[f"{name}.weight"]
        stored, decoded = quantize(module)
        tensors |= {f"{name}.{key}": tensor.contiguous() for key, tensor in stored.items()}
        module.weight.copy_(decoded)
    safetensors.torch.save_file(tensors, folder / "model.safetensors")
    settings = json.loads((folder / "config.json").read_text()) | {"quantization_config": config}
    (folder / "config.json").write_text(json.dumps(settings))


def with_transformers_fp8(model, folder):
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

    quantizer = types.SimpleNamespace(quantization_config=transformers.FineGrainedFP8Config())

    def quantize(module):
        stored = Fp8Quantize(quantizer).convert({"weight": module.weight})
        return stored, Fp8Dequantize(quantizer)._dequantize_one(stored["weight"], stored["weight_scale_inv"])

    replace_weights(model, folder, quantizer.quantization_config.to_dict(), quantize)


def with_transformers_experts(model: transformers.PreTrainedModel, folder: Path) -> None:
    """Its own loader quantizes the experts while they are stacked, and they are saved so."""
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

    with_transformers_fp8(model, folder)
    quantizer = types.SimpleNamespace(quantization_config=transformers.FineGrainedFP8Config())
    tensors = safetensors.torch.load((folder / "model.safetensors").read_bytes())
    tensors = {name: tensor for name, tensor in tensors.items() if ".experts." not in name}
    for name, stack in model.named_parameters():
        if ".experts." in name:
            tensors |= Fp8Quantize(quantizer).convert({name: stack})
            stack.copy_(Fp8Dequantize(quantizer)._dequantize_one(tensors[name], tensors[f"{name}_scale_inv"]))
    safetensors.torch.save_file(tensors, folder / "model.safetensors")


def with_modelopt_nvfp4(model, folder):
    for package in ("", ".opt", ".quantization", ".quantization.backends"):
        import_bare(f"modelopt.torch{package}")
    from modelopt.torch.quantization.qtensor.nvfp4_tensor import NVFP4QTensor

    def quantize(module):
        packed, scales, scale = NVFP4QTensor.quantize(module.weight.data, 16)
        stored = {"weight": packed._quantized_data, "weight_scale": scales, "weight_scale_2": scale}
        return stored, packed.dequantize(scale=scales, double_scale=scale, block_sizes={-1: 16})

    replace_weights(model, folder, {"quant_method": "modelopt", "quant_algo": "NVFP4"}, quantize)


def save_floats(root):
    makers = {name: functools.partial(with_compressed_floats, preset=preset) for name, preset in FLOATS.items()}
    makers |= {"fp8-transformers": with_transformers_fp8, "nvfp4_scaled-modelopt": with_modelopt_nvfp4}
    for (name, maker), model_type in zip(makers.items(), itertools.cycle(["llama", "phi3"])):
        # Only compressed-tensors lets the last blocks be smaller.
        model = random_model(model_type, WHOLE_GROUPS if name == "fp8-transformers" else {})
        maker(model, root / name / "model")
        save(model, root / name / "expected")
    model = random_model("qwen3_moe", EXPERTS)
    with_transformers_experts(model, root / "fp8-experts" / "model")
    save(model, root / "fp8-experts" / "expected")


if __name__ == "__main__":
    what, root = sys.argv[1], Path(sys.argv[2])
    shutil.rmtree(root, ignore_errors=True)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    torch.set_num_threads(1)
    torch.manual_seed(1)
    {"adapters": save_adapters, "grids": save_grids, "floats": save_floats}[what](root)
