"""`load_gguf`."""

import copy
import shutil
from pathlib import Path

import pytest

import lowbit

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

from files import hub_of, write_gguf
from models import IDS, YARN, formats, logits, long_rope, random_model

import lowbit.torch as lt


@pytest.fixture
def as_gguf(tmp_path, command, smollm2):
    def convert(family, **settings):
        model = random_model(family, vocab_size=49152, **settings)
        model.generation_config.eos_token_id = [2, 5, 6, 7]
        model.save_pretrained(tmp_path / "source")
        shutil.copyfile(Path(smollm2, "tokenizer.json"), tmp_path / "source/tokenizer.json")
        result = command("quantize", tmp_path / "source", tmp_path / "model.gguf", "--type", "f32")
        assert result.returncode == 0, result.stderr
        return model, tmp_path / "model.gguf"

    return convert


def contents(path):
    file = lowbit.open_gguf(path)
    metadata = {
        key: value
        for key, value in file.metadata.items()
        if not key.startswith("tokenizer") and type(value) in (str, int, float)
    }
    return metadata, {name: torch.from_numpy(file.blocks(name).view("f4")).view(file.shape(name)) for name in file}


PLAIN = ["llama", "mistral", "qwen2", "qwen3", "gpt2", "granite", "phi3", "mixtral", "qwen3_moe", "granitemoe"]
RECURRENT = ["qwen3_5_text", "qwen3_5_moe_text", "qwen3_next", "lfm2", "lfm2_moe"]
GEMMA4_EXPERTS = {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 64}
GEMMA4_SMALL = {
    "num_hidden_layers": 4,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
    "hidden_size_per_layer_input": 8,
    "vocab_size_per_layer_input": 49152,
    "attention_k_eq_v": False,
}


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        *((family, {}) for family in [*PLAIN, *RECURRENT, "gemma3_text"]),
        ("lfm2", {"conv_bias": True, "tie_word_embeddings": False}),
        ("gemma4_text", GEMMA4_EXPERTS),
        ("gemma4_text", GEMMA4_SMALL),
    ],
)
def test_a_gguf_file_gives_the_logits_of_its_source_and_is_saved(family, settings, as_gguf, error, tmp_path):
    model, path = as_gguf(family, **settings)
    loaded = lt.load_gguf(path)
    assert error(logits(loaded), logits(model)) < 1e-4 and loaded.num_parameters() == model.num_parameters()
    assert all(p.numel() <= 256 for name, p in loaded.named_parameters() if p.dim() < 3)
    assert {2, 5, 6, 7} <= set(loaded.generation_config.eos_token_id)
    loaded.save_pretrained(tmp_path / "saved")
    again = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "saved")
    assert torch.equal(logits(again), logits(loaded)) and formats(again) == formats(loaded)


@pytest.mark.parametrize(
    ("family", "settings", "format", "layer", "used", "bound"),
    [
        ("qwen3_5_text", {}, "q4_0", "linear_attn.out_proj.weight", "q4_0", 1e-4),
        # A block has eight heads' columns.
        ("qwen3_5_text", {}, "q4_k", "linear_attn.out_proj.weight", "q8_0", 3e-2),
        ("qwen3_next", {}, "q4_0", "linear_attn.in_proj_qkvz.weight", "q4_0", 1e-4),
        ("qwen3_next", {}, "q4_k", "linear_attn.out_proj.weight", "q4_k", 1e-4),
        # One tensor has both NVFP4's scales and the router's.
        ("gemma4_text", GEMMA4_EXPERTS, "nvfp4", "experts.down_proj", "nvfp4_scaled", 1e-4),
    ],
)
def test_blocks_keep_their_values(family, settings, format, layer, used, bound, as_gguf, command, error, tmp_path):
    quantized, decoded = tmp_path / "quantized.gguf", tmp_path / "decoded.gguf"
    assert command("quantize", as_gguf(family, **settings)[1], quantized, "--type", format, "--pure").returncode == 0
    assert command("quantize", quantized, decoded, "--type", "f32").returncode == 0
    loaded = lt.load_gguf(quantized, activations="native")
    assert formats(loaded)[f"model.layers.0.{layer}"] == used
    assert error(logits(loaded), logits(lt.load_gguf(decoded))) < bound


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("qwen2", {"max_position_embeddings": 128, "rope_parameters": YARN}),
        ("qwen3", {"rope_parameters": YARN | {"attention_factor": 1.5, "beta_fast": 3.0, "truncate": False}}),
        # The prompt lies on one side of the original context, and then on the other.
        ("phi3", long_rope(4, 32)),
        ("phi3", long_rope(4, 16, attention_factor=1.5)),
        # The quotient of the 30 channels and the head's 88 is rounded down.
        ("qwen3_5_text", {"head_dim": 88, "partial_rotary_factor": 0.345}),
    ],
)
def test_scaled_and_partial_rope(family, settings, as_gguf, error):
    model, path = as_gguf(family, **copy.deepcopy(settings))
    assert error(logits(lt.load_gguf(path)), logits(model)) < 1e-4


def test_the_parts_of_qwen3_nexts_projection_may_differ_in_format(as_gguf, command, error, tmp_path):
    quantized, decoded = tmp_path / "quantized.gguf", tmp_path / "decoded.gguf"
    types = ["--type", "q4_0", "--tensor-type", "blk.*.attn_qkv=q5_0"]
    assert command("quantize", as_gguf("qwen3_next")[1], quantized, *types).returncode == 0
    assert command("quantize", quantized, decoded, "--type", "f32").returncode == 0
    loaded, want = lt.load_gguf(quantized), lt.load_gguf(decoded)
    name = "model.layers.0.linear_attn.in_proj_qkvz.weight"
    assert formats(loaded)[name] == "q8_0"
    assert error(*(model.get_submodule(name).dequantize() for model in (loaded, want))) < 2**-7


def test_an_older_qwen3_next_file_has_its_projection_whole(as_gguf, error, tmp_path):
    model, path = as_gguf("qwen3_next")
    metadata, tensors = contents(path)
    del tensors["blk.0.attn_qkv.weight"], tensors["blk.0.attn_gate.weight"]
    tensors["blk.0.ssm_in.weight"] = model.model.layers[0].linear_attn.in_proj_qkvz.weight
    assert error(logits(lt.load_gguf(write_gguf(tmp_path / "other.gguf", metadata, tensors))), logits(model)) < 1e-4


def test_a_delta_rule_may_be_fused_and_a_layer_may_only_draft(as_gguf, error, tmp_path):
    model, path = as_gguf("qwen3_5_text")
    metadata, tensors = contents(path)
    for fused, parts in {
        "attn_qkv_gate": ["attn_qkv", "attn_gate"],
        "ssm_beta_alpha": ["ssm_beta", "ssm_alpha"],
    }.items():
        tensors[f"blk.0.{fused}.weight"] = torch.cat([tensors.pop(f"blk.0.{part}.weight") for part in parts])
    tensors["blk.2.nextn.enorm.weight"] = torch.ones(64)
    metadata |= {"qwen35.block_count": 3, "qwen35.nextn_predict_layers": 1}
    assert error(logits(lt.load_gguf(write_gguf(tmp_path / "other.gguf", metadata, tensors))), logits(model)) < 1e-4


def test_the_scaling_of_rope_is_saved_after_quantizing_again(as_gguf, error, tmp_path):
    model = lt.load_gguf(as_gguf("llama")[1]).dequantize()
    lt.quantize_model(model, "q8_0", activations="native").save_pretrained(tmp_path / "again")
    assert error(logits(type(model).from_pretrained(tmp_path / "again")), logits(model)) < 1e-3


def test_fused_projections_and_linear_scaling_are_honoured(as_gguf, error, tmp_path):
    model, path = as_gguf("llama", rope_parameters={"rope_type": "linear", "rope_theta": 100.0, "factor": 4.0})
    metadata, tensors = contents(path)
    tensors.pop("rope_freqs.weight", None)
    for stem in ("blk.0.attn_{}.weight", "blk.0.attn_{}.bias"):
        tensors[stem.format("qkv")] = torch.cat([tensors.pop(stem.format(part)) for part in "qkv"])
    path = write_gguf(tmp_path / "other.gguf", metadata | {"llama.rope.scaling.factor": 4.0}, tensors)
    assert error(logits(lt.load_gguf(path, attn_implementation="lowbit")), logits(model)) < 1e-4


def test_a_file_that_is_not_understood_is_refused(as_gguf, tmp_path):
    metadata, tensors = contents(as_gguf("qwen2")[1])
    without_bias = {name: tensor for name, tensor in tensors.items() if name != "blk.1.attn_v.bias"}
    for keys, values, cause in [
        ({"qwen2.rope.something": 3}, tensors, "rope.something = 3"),
        ({"qwen2.rope.scaling.type": "longrope"}, tensors, "longrope"),
        ({}, tensors | {"blk.1.ffn_xx.weight": torch.ones(8)}, "blk.1.ffn_xx"),
        ({}, without_bias, "blk.1.attn_v.bias"),
    ]:
        with pytest.raises((ValueError, NotImplementedError), match=cause):
            lt.load_gguf(write_gguf(tmp_path / "other.gguf", metadata | keys, values))
    with pytest.raises(FileNotFoundError, match="absent.gguf"):
        lt.load_gguf("folder/absent.gguf")
    with pytest.raises(ValueError, match="from_pretrained"):
        lt.load_gguf(tmp_path / "source")


def test_a_hub_name_picks_a_file(as_gguf, tmp_path, monkeypatch):
    path = as_gguf("qwen2")[1]
    files = {"m-F32.gguf": path.read_bytes(), "m-Q4_0.gguf": b"other", "mmproj-F32.gguf": b"other", "README.md": b""}

    with hub_of(files, tmp_path / "cache") as variables:
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        want = logits(lt.load_gguf(path))
        assert torch.equal(logits(lt.load_gguf("owner/model:f32")), want)
        with pytest.raises(OSError, match="m-F32, m-Q4_0"):
            lt.load_gguf("owner/model:q8_0")
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    assert torch.equal(logits(lt.load_gguf("owner/model:F32")), want)


def test_generate_stops_at_any_end_token(as_gguf):
    model = lt.load_gguf(as_gguf("qwen2")[1])
    assert model.generate(IDS, max_new_tokens=5, sequence_bias=[[[7], 1e3]])[0, IDS.shape[1] :].tolist() == [7]
