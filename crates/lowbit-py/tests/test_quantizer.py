"""lowbit as a quantization method of `transformers`."""

import copy
import io
import json
import logging
import pickle
import subprocess
import sys
import weakref
from pathlib import Path

import numpy as np
import pytest

import lowbit

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

from models import FAMILIES, IDS, formats, logits, quantized_weights, random_model, with_values_of
from safetensors.torch import load_file, save_file

import lowbit.torch as lt

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
Auto = transformers.AutoModelForCausalLM


def reloaded(model, folder, **loading):
    model.save_pretrained(folder)
    again, info = type(model).from_pretrained(folder, output_loading_info=True, **loading)
    assert not any(info.values())
    return again


def largest_dense(model):
    return max(
        (p.numel() for name, p in model.named_parameters() if "wpe" not in name and "positions" not in name), default=0
    )


@pytest.mark.parametrize("family", FAMILIES)
def test_an_architecture_is_quantized_whole_and_saved(family, load, error, tmp_path):
    dense = random_model(family)
    model = load(dense)
    assert largest_dense(model) <= 1024
    assert (model.num_parameters(), model.dtype, model.device) == (dense.num_parameters(), dense.dtype, dense.device)
    for name, weight in quantized_weights(model).items():
        values = dense.get_parameter(name)
        assert error(weight.dequantize(), values.T if family == "gpt2" and ".h." in name else values) < 1e-2
    assert error(logits(model), logits(with_values_of(dense, model))) < 1e-3
    again = reloaded(model, tmp_path / "saved")
    assert torch.equal(logits(again), logits(model)) and formats(again) == formats(model)
    assert again.get_memory_footprint() == model.get_memory_footprint()


@pytest.mark.parametrize("family", ["mixtral", "gpt_oss", "llama4_text", "jetmoe"])
def test_experts_run_on_the_kernels_and_pass_gradients(family, load, error, monkeypatch):
    dense = random_model(family)
    model = load(dense)
    with_values_of(dense, model)
    monkeypatch.setattr(lt.QuantExperts, "decode", None)
    x, gradients = torch.randn(1, 9, 64, requires_grad=True), []
    for each in (model, dense):
        gradients += torch.autograd.grad(each(inputs_embeds=x).logits.square().sum(), x)
    assert error(*gradients) < 1e-3


@pytest.mark.parametrize("family", ["llama", "qwen2", "gpt2", "mixtral", "granitemoe"])
def test_quantize_model_is_saved_too(family, tmp_path):
    model = lt.quantize_model(random_model(family), "q4_0")
    assert [name for name, p in model.named_parameters() if p.dim() == 3] == []
    assert torch.equal(logits(reloaded(model, tmp_path)), logits(model))
    assert model.half().dtype == torch.float16


def test_a_model_of_which_some_layers_were_quantized_is_saved(tmp_path):
    model = random_model("llama")
    lt.quantize_model(model.model.layers[1], "q4_0")
    assert torch.equal(logits(reloaded(model, tmp_path)), logits(model))


def test_a_folder_that_does_not_say_it_is_quantized_loads_with_a_config(tmp_path):
    model = random_model("mixtral")
    attention = model.model.layers[0].self_attn
    attention.q_proj = lt.QuantLinear.from_linear(attention.q_proj, "q4_0")
    assert torch.equal(
        logits(reloaded(model, tmp_path, quantization_config=lt.LowbitConfig(activations="auto"))), logits(model)
    )


def test_without_lowbit_a_saved_model_does_not_load(load, tmp_path):
    load(random_model("llama")).save_pretrained(tmp_path / "0")
    lt.quantize_model(random_model("mixtral"), "q4_0").save_pretrained(tmp_path / "1")
    program = """if True:
        import sys, transformers
        for folder in sys.argv[1:]:
            for options in ({}, {"ignore_mismatched_sizes": True}, {"experts_implementation": "eager"}):
                try:
                    transformers.AutoModelForCausalLM.from_pretrained(folder, **options)
                    print("loaded")
                except (ValueError, RuntimeError) as error:
                    print("named" if "lowbit" in str(error) else "refused")
    """
    run = subprocess.run(
        [sys.executable, "-c", program, tmp_path / "0", tmp_path / "1"], check=True, capture_output=True, text=True
    )
    assert run.stdout.split() == ["named", "named", "refused"] * 2


@pytest.mark.parametrize(
    ("key", "cause"), [("blocks", "blocks of the quantized weight"), ("format", "format is missing")]
)
def test_a_damaged_folder_is_refused(load, tmp_path, key, cause):
    load(random_model("llama")).save_pretrained(tmp_path)
    tensors = load_file(tmp_path / "model.safetensors")
    kept = {name: tensor.clone() for name, tensor in tensors.items() if name != f"lm_head.weight.{key}"}
    save_file(kept, tmp_path / "model.safetensors")
    with pytest.raises(ValueError, match=cause):
        Auto.from_pretrained(tmp_path)


def test_a_later_version_is_refused(load, tmp_path):
    load(random_model("llama")).save_pretrained(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    config["quantization_config"]["version"] = 2
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(ValueError, match="version 2"):
        Auto.from_pretrained(tmp_path)


def test_a_saved_model_loads_in_shards_in_another_type_and_under_another_head(load, tmp_path, error):
    model = load(random_model("qwen2"))
    model.save_pretrained(tmp_path, max_shard_size="20KB")
    narrow = Auto.from_pretrained(tmp_path, dtype=torch.bfloat16)
    assert narrow.dtype == logits(narrow).dtype == torch.bfloat16 and error(logits(narrow), logits(model)) < 0.1
    hidden = transformers.AutoModel.from_pretrained(tmp_path)(IDS).last_hidden_state
    assert torch.equal(hidden, model.model(IDS).last_hidden_state)
    classifier = transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path)
    assert type(classifier.score) is torch.nn.Linear and len(formats(classifier)) == len(formats(model)) - 1


def test_a_tied_matrix_is_held_once_and_an_untied_one_is_kept(load, error):
    dense = random_model("qwen2")
    model = load(dense)
    model.tie_weights()
    assert model.lm_head.weight is model.model.embed_tokens.weight
    dense.lm_head.weight = torch.nn.Parameter(-dense.lm_head.weight)
    assert error(logits(load(dense)), -logits(model)) < 1e-2


def test_the_size_is_true_and_is_logged_with_the_fallbacks(load, caplog):
    dense = random_model("llama", hidden_size=256, intermediate_size=288)
    with caplog.at_level(logging.INFO, "lowbit"):
        model = load(dense, "q4_k", pure=True, skip="*.1.mlp.up_proj")
    stored = sum(tensor.nbytes for tensor in model.state_dict().values())
    assert stored * 0.99 < model.get_memory_footprint() < stored * 1.1
    assert f"{8 * model.get_memory_footprint(False) / dense.num_parameters():.2f} bits a weight" in caplog.text
    assert "q4_k fell back to q5_0" in caplog.text and "model.layers.*.mlp.down_proj" in caplog.text
    assert "model.layers.*.mlp.up_proj.weight stays dense" in caplog.text
    assert model.num_parameters(exclude_embeddings=True) == dense.num_parameters(exclude_embeddings=True)


@pytest.mark.parametrize("format", ["f16", "MXFP4", "int4", "paro4", "paro_mxfp4", "mxfp4_moe"])
def test_other_formats_and_recipes(load, format, error, tmp_path):
    dense = random_model("mixtral", hidden_size=128, intermediate_size=128, num_hidden_layers=1)
    model = load(dense, format)
    experts = model.model.layers[0].mlp.experts.down_proj
    assert (experts.rotation is not None) == format.startswith("paro")
    assert error(experts.dequantize(), dense.model.layers[0].mlp.experts.down_proj) < 0.15
    assert error(logits(model), logits(with_values_of(dense, model))) < 5e-3
    assert torch.equal(logits(reloaded(model, tmp_path / "saved")), logits(model))


def test_bad_settings_and_values_name_their_cause(load, caplog):
    for settings, cause in [
        ({"format": "q9"}, "unknown type"),
        ({"format": "q4_k_m", "pure": True}, "unknown format"),
        ({"activations": "int3"}, "int3"),
    ]:
        with pytest.raises(ValueError, match=cause):
            lt.LowbitConfig(**settings)
    dense = random_model("llama")
    load(dense, skip="up_proj")
    assert "matches 'up_proj'" in caplog.text
    with pytest.raises(FileNotFoundError, match="absent"):
        load(dense, imatrix="absent.gguf")
    dense.model.layers[1].mlp.up_proj.weight[1, 2] = torch.nan
    with pytest.raises(ValueError, match="layers.1.mlp.up_proj.weight: .*value 66 is NaN"):
        load(dense)


def test_the_dense_model_is_never_held(load, monkeypatch):
    dense, storages, most = random_model("llama"), [], 0
    quantize = lowbit.quantize

    def watched(values, *arguments, **keywords):
        nonlocal most
        storages.append(weakref.ref(values.untyped_storage()))
        most = max(most, sum(storage() is not None for storage in storages))
        return quantize(values, *arguments, **keywords)

    monkeypatch.setattr(lowbit, "quantize", watched)
    # In another type than the file's, each tensor is a copy.
    load(dense, loading={"dtype": torch.bfloat16})
    assert len(storages) == 16 and most == 1


@pytest.mark.parametrize("family", ["llama", "gpt2", "granitemoe"])
@pytest.mark.parametrize("place", ["cpu", pytest.param("cuda", marks=needs_gpu)])
def test_a_device_map_may_offload(family, place, load, tmp_path, error):
    dense = random_model(family)
    want = load(dense)
    layers = "transformer.h" if family == "gpt2" else "model.layers"
    others = [name for name, _ in dense.named_modules() if name.count(".") == 1 and name != layers]
    device_map = dict.fromkeys([*others, "lm_head"], 0 if place == "cuda" else "cpu") | {
        f"{layers}.0": "cpu",
        f"{layers}.1": "disk",
    }
    loading = {"device_map": device_map, "offload_folder": tmp_path / "offload"}

    model = load(dense, loading=loading)
    again = reloaded(want, tmp_path / "saved", **loading)
    converted = lt.quantize_model(Auto.from_pretrained(tmp_path / "dense", **loading), "q8_0", activations="native")
    assert formats(model) == formats(again) == formats(want) and model.device.type == place
    assert all(name in formats(converted) for name in formats(want) if name.startswith(layers))
    for each in (model, again, reloaded(model, tmp_path / "offloaded")):
        assert error(logits(each), logits(want)) < 1e-2
    assert error(logits(converted), logits(lt.quantize_model(dense, "q8_0", activations="native"))) < 1e-2


def test_an_automatic_device_map_counts_the_quantized_size(load, tmp_path):
    dense = random_model("llama", num_hidden_layers=8)
    loading = {"device_map": "auto", "max_memory": {"cpu": dense.get_memory_footprint() // 2}}
    model = load(dense, loading=loading)
    for each in (model, reloaded(model, tmp_path / "saved", **loading)):
        assert not any(parameter.is_meta for parameter in each.parameters())


def test_the_experts_of_a_copy_or_a_pickle_are_made_dense(load, tmp_path, error):
    model = load(random_model("mixtral"))
    torch.save(model, tmp_path / "model.pt")
    for other in (copy.deepcopy(model), torch.load(tmp_path / "model.pt", weights_only=False)):
        assert error(logits(other.dequantize()), logits(model)) < 1e-3
        assert formats(model) and not formats(other)


def test_a_model_is_copied_pickled_resized_and_made_dense(load, tmp_path, error):
    assert b"lowbit.torch._" not in pickle.dumps(load(random_model("mixtral")))
    model = load(random_model("qwen2"))
    want = logits(model)
    torch.save(model, file := io.BytesIO())
    for same in (copy.deepcopy(model), torch.load(io.BytesIO(file.getvalue()), weights_only=False)):
        assert torch.equal(logits(same), want) and same.get_memory_footprint() == model.get_memory_footprint()
    same.resize_token_embeddings(260, mean_resizing=False)
    assert logits(same).shape[-1] == 260 and error(logits(same)[..., :256], want) < 1e-3
    assert torch.equal(logits(reloaded(same, tmp_path / "resized")), logits(same))

    dense = model.dequantize()
    assert type(dense) is transformers.Qwen2ForCausalLM and not formats(dense)
    assert error(logits(reloaded(dense, tmp_path / "saved")), want) < 1e-3
    assert "lowbit" not in (tmp_path / "saved/config.json").read_text()


@pytest.mark.parametrize("family", ["llama", "gemma2", "mixtral"])
def test_generate_compiles_with_no_break(family, load):
    model = load(random_model(family, num_hidden_layers=1), loading={"attn_implementation": "lowbit"})
    config = transformers.CompileConfig(fullgraph=True, backend="aot_eager", mode=None)
    config._compile_all_devices = True
    settings = {"max_new_tokens": 4, "min_new_tokens": 4, "do_sample": False}
    torch.compiler.reset()
    got = model.generate(IDS[:, :3], cache_implementation="static", compile_config=config, **settings)
    assert hasattr(model, "_compiled_call") and torch.equal(got, model.generate(IDS[:, :3], **settings))


@needs_gpu
@pytest.mark.parametrize("family", ["llama", "mixtral"])
def test_generate_replays_a_graph_on_a_gpu(family, load, error):
    from torch._dynamo.utils import counters

    loading = {"attn_implementation": "lowbit", "device_map": "cuda", "dtype": torch.float16}
    model = load(random_model(family), loading=loading)
    settings = {"max_new_tokens": 8, "min_new_tokens": 8, "do_sample": False}
    torch.compiler.reset()
    counters.clear()
    for _ in range(2):
        got = model.generate(
            IDS.cuda(), cache_implementation="static", output_logits=True, return_dict_in_generate=True, **settings
        )
    assert (
        counters["stats"]["unique_graphs"] == 1
        and not counters["graph_break"]
        and not counters["inductor"]["cudagraph_skips"]
    )
    assert error(torch.stack(got.logits, 1), logits(model, got.sequences)[:, -9:-1]) < 2e-2


def test_smollm2_gets_the_blocks_of_its_gguf_file_and_answers(smollm2, command, tmp_path):
    text = Path(__file__).parents[3] / "LICENSE-APACHE"
    imatrix, path = tmp_path / "imatrix.gguf", tmp_path / "model.gguf"
    assert command("imatrix", smollm2, imatrix, "--text", text, "--chunks", "1", "--ctx", "64").returncode == 0
    assert command("quantize", smollm2, path, "--type", "q4_k", "--imatrix", imatrix).returncode == 0
    model, from_file = (
        Auto.from_pretrained(smollm2, quantization_config=lt.LowbitConfig("q4_k", imatrix=imatrix)),
        lt.load_gguf(path),
    )
    assert formats(model) == formats(from_file)
    for name, weight in quantized_weights(from_file).items():
        assert np.array_equal(model.get_submodule(name).packed.to_blocks(), weight.packed.to_blocks()), name
    assert model.get_memory_footprint() < 1.1 * path.stat().st_size

    tokenizer = transformers.AutoTokenizer.from_pretrained(smollm2)
    chat = [{"role": "user", "content": "What is the capital of France?"}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    for each in (model, from_file):
        reply = tokenizer.decode(each.generate(**prompt, max_new_tokens=10, do_sample=False)[0])
        assert "Paris" in reply
    random_model("llama").save_pretrained(tmp_path / "other")
    with pytest.raises(ValueError, match="another model's"):
        Auto.from_pretrained(tmp_path / "other", quantization_config=lt.LowbitConfig(imatrix=imatrix))
