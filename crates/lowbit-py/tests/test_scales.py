"""Scales that files keep outside the blocks: `open_folder`, and NVFP4's scale on every way in and out."""

import json
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest

import lowbit

torch = pytest.importorskip("torch")
pytest.importorskip("transformers")

from models import logits, random_model
from safetensors.torch import load_file, save_file

import lowbit.torch as lt


def folder_of(path, config, tensors):
    (path / "config.json").write_text(json.dumps({"quantization_config": config}))
    save_file(tensors, path / "model.safetensors")
    return path


def test_fp8_keeps_its_scales(tmp_path, device):
    codes, scales = (100 * torch.randn(200, 320)).clamp(-448, 448).to(torch.float8_e4m3fn), torch.rand(2, 3) / 1e4
    tensors = {"up.weight": codes, "up.weight_scale_inv": scales, "norm.weight": torch.ones(4)}
    config = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    folder = lowbit.open_folder(folder_of(tmp_path, config, tensors), device)
    assert (list(folder), folder.get("norm")) == (["up"], None)

    expected = (codes.float() * scales.repeat_interleave(128, 0).repeat_interleave(128, 1)[:200, :320]).numpy()
    weight = folder["up"]
    layer = lt.QuantLinear(lowbit.quantize(np.ones((200, 320)), "q8_0"))
    layer.load_state_dict(lt.QuantLinear(weight).state_dict())
    for same in (weight, pickle.loads(pickle.dumps(weight)), layer.weight.packed):
        assert same.format == "fp8" and np.array_equal(same.dequantize(), expected)
    assert np.array_equal(weight.part((100, 150), (64, 192)).dequantize(), expected[100:150, 64:192])


def test_act_order_comes_with_its_order(tmp_path):
    groups = torch.randperm(64).int() // 32
    tensors = {
        "up.qweight": torch.full((8, 8), 0x11111111, dtype=torch.int32),
        "up.qzeros": torch.zeros((2, 1), dtype=torch.int32),
        "up.scales": torch.tensor([[1.0] * 8, [2.0] * 8]).half(),
        "up.g_idx": groups,
    }
    config = {"quant_method": "gptq", "checkpoint_format": "gptq_v2", "bits": 4, "group_size": 32, "sym": False}
    folder = lowbit.open_folder(folder_of(tmp_path, config, tensors))
    with pytest.raises(ValueError, match="with_order"):
        folder["up"]
    weight, order = folder.with_order("up")
    assert np.array_equal(weight.dequantize()[0], 1 + groups.numpy()[order])


def test_small_weights_survive_nvfp4(rng, error):
    values = 1e-4 * rng.standard_normal((8, 128))
    weight = lowbit.quantize(values, "nvfp4")
    assert weight.format == "nvfp4_scaled" and error(weight.dequantize(), values) < 0.1


def test_the_scales_of_a_gguf_file_are_applied(tmp_path, command, smollm2, error):
    model = random_model("llama", vocab_size=49152)
    model.save_pretrained(tmp_path / "source")
    shutil.copyfile(Path(smollm2, "tokenizer.json"), tmp_path / "source/tokenizer.json")
    path, dump = tmp_path / "model.gguf", tmp_path / "dump.safetensors"
    assert command("quantize", tmp_path / "source", path, "--type", "nvfp4").returncode == 0
    assert command("dequantize", path, dump).returncode == 0

    file, name = lowbit.open_gguf(path), "blk.0.ffn_up.weight"
    values, dumped = file[name].dequantize(), load_file(dump)
    assert file.format(name) == "nvfp4_scaled" and "blk.0.ffn_up.scale" in set(file) - set(dumped)
    assert error(values, model.model.layers[0].mlp.up_proj.weight.detach().numpy()) < 0.1
    assert np.array_equal(dumped[name].numpy(), values)

    loaded = lt.load_gguf(path)
    assert np.array_equal(loaded.model.layers[0].mlp.up_proj.weight.packed.dequantize(), values)
    loaded.save_pretrained(tmp_path / "saved")
    assert torch.equal(logits(type(model).from_pretrained(tmp_path / "saved")), logits(loaded))
