import copy
import re
import runpy
from pathlib import Path

import pytest

torch = pytest.importorskip("torch")
peft = pytest.importorskip("peft")

from models import IDS, formats, logits, random_model, with_values_of

import lowbit.torch as lt

pytestmark = pytest.mark.filterwarnings("ignore:fan_in_fan_out")


def lora(model, **settings):
    torch.manual_seed(0)
    return peft.get_peft_model(model, peft.LoraConfig(**{"r": 4, "target_modules": "all-linear"} | settings))


def train(model, steps=8):
    optimizer, losses = torch.optim.Adam([p for p in model.parameters() if p.requires_grad], 1e-2), []
    for _ in range(steps):
        losses.append(model(input_ids=IDS.to(model.device), labels=IDS.to(model.device)).loss)
        losses[-1].backward()
        optimizer.step()
        optimizer.zero_grad()
    assert losses[-1] < 0.95 * losses[0]


@pytest.mark.parametrize("family", ["llama", "gpt2", "mixtral"])
@pytest.mark.parametrize("safe_merge", [False, True])
def test_an_adapter_trains_is_saved_and_merges(family, safe_merge, load, tmp_path, error):
    dense = random_model(family)
    model = lora(load(dense, "q4_0"), **{"target_modules": ["q_proj", "o_proj"]} if family == "mixtral" else {})
    train(model)
    want = logits(model)
    model.save_pretrained(tmp_path / "adapter")
    assert torch.equal(logits(peft.PeftModel.from_pretrained(load(dense, "q4_0"), tmp_path / "adapter")), want)

    adapted = [
        name.removeprefix("base_model.model.") for name, layer in model.named_modules() if hasattr(layer, "lora_A")
    ]
    merged = model.merge_and_unload(safe_merge=safe_merge)
    assert adapted and all(type(merged.get_submodule(name).weight) is torch.nn.Parameter for name in adapted)
    assert error(logits(merged), want) < 1e-3
    merged.save_pretrained(tmp_path / "merged")
    assert error(logits(type(dense).from_pretrained(tmp_path / "merged")), want) < 1e-3
    lt.quantize_model(merged, "q8_0", skip=(), activations="native").save_pretrained(tmp_path / "again")
    assert all(formats(merged)[f"{name}.weight"] == "q8_0" for name in adapted)
    assert torch.equal(logits(type(dense).from_pretrained(tmp_path / "again")), logits(merged))


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_quantize_model_leaves_the_adapters_trainable(family, error, tmp_path):
    model = lora(random_model(family))
    trainable = {name for name, p in model.named_parameters() if p.requires_grad}
    lt.quantize_model(model, "q4_0", activations="native")
    assert {name for name, p in model.named_parameters() if p.requires_grad} == trainable
    assert formats(model) and all(name.endswith("base_layer.weight") for name in formats(model))
    train(model)
    want = logits(model)
    merged = model.merge_and_unload()
    assert error(logits(merged), want) < 1e-3
    merged.save_pretrained(tmp_path)
    assert "lowbit" not in (tmp_path / "config.json").read_text()
    assert error(logits(type(merged).from_pretrained(tmp_path)), want) < 1e-3


def test_an_adapter_is_merged_and_unmerged_after_quantize_model(error):
    model = lora(lt.quantize_model(random_model("gpt2"), "q4_0", activations="native"))
    base = logits(model)
    train(model)
    model.merge_adapter()
    assert error(logits(model), base) > 0.1
    with model.disable_adapter():
        assert error(logits(model), base) < 1e-3


def test_the_usual_preparation_and_modules_to_save(load, error):
    model = peft.prepare_model_for_kbit_training(load(random_model("llama"), loading={"dtype": torch.bfloat16}))
    model.gradient_checkpointing_enable()
    model = lora(model, target_modules=["v_proj", "embed_tokens"], modules_to_save=["lm_head"]).train()
    head = model.get_output_embeddings().modules_to_save["default"].weight
    before = head.detach().clone()
    train(model)
    assert model.dtype == torch.float32 and not torch.equal(head, before)
    want = logits(model.eval())
    assert error(logits(model.merge_and_unload()), want) < 1e-3


@pytest.mark.filterwarnings("ignore:.*tie")
@pytest.mark.parametrize("target", ["lm_head", "embed_tokens"])
def test_a_merge_does_not_reach_a_tied_layer(target, load, tmp_path, error):
    model = lora(load(random_model("qwen2")), target_modules=[target], init_lora_weights=False)
    want = logits(model)
    merged = model.merge_and_unload()
    merged.save_pretrained(tmp_path)
    for each in (merged, type(merged).from_pretrained(tmp_path)):
        assert error(logits(each), want) < 1e-3


STACKS = ["experts.down_proj", "experts.gate_up_proj"]


def adapter_shapes(model):
    return {name: tensor.shape for name, tensor in peft.get_peft_model_state_dict(model).items()}


@pytest.mark.filterwarnings("ignore:Unsupported layer", "ignore:Could not find a config")
@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {"target_modules": r".*\.[qv]_proj.*"}),
        ("llama", {"target_modules": ["q_proj"], "target_parameters": ["v_proj.weight"]}),
        ("deepseek_v3", {"target_modules": ["down_proj"]}),
        ("mixtral", {"target_modules": ["q_proj"], "target_parameters": STACKS}),
        ("mixtral", {}),
        ("qwen3_moe", {"target_modules": r".*\.(q|down)_proj"}),
        ("gpt_oss", {"target_modules": [], "target_parameters": STACKS}),
        ("llama4_text", {"target_modules": [], "target_parameters": STACKS}),
    ],
)
def test_an_adapter_has_the_targets_that_it_has_in_the_dense_model(family, settings, load, tmp_path, error):
    base = load(random_model(family))
    dense = lora(with_values_of(random_model(family), base), init_lora_weights=False, **settings)
    dense.save_pretrained(tmp_path / "adapter")
    assert adapter_shapes(lora(base, **settings)) == adapter_shapes(dense)
    loaded = peft.PeftModel.from_pretrained(load(random_model(family)), tmp_path / "adapter")
    assert error(logits(loaded), logits(dense)) < 1e-3


@pytest.mark.filterwarnings("ignore:Unsupported layer")
@pytest.mark.parametrize("adapter_first", [False, True])
def test_an_adapter_of_experts_trains_while_they_stay_quantized(adapter_first, error):
    steps = [
        lambda model: lt.quantize_model(model, "q4_0", activations="native"),
        lambda model: lora(model, target_modules=[], target_parameters=STACKS),
    ]
    model = random_model("mixtral")
    for step in reversed(steps) if adapter_first else steps:
        model = step(model)
    before, base = formats(model), logits(model)
    model.gradient_checkpointing_enable()
    train(model.train())
    assert formats(model.eval()) == before and sum("experts" in name for name in before) == 4
    with model.disable_adapter():
        assert error(logits(model), base) < 1e-3
    want = logits(model)
    merged = copy.deepcopy(model).merge_and_unload()
    assert formats(model) == before
    assert error(logits(merged), want) < 1e-3 and not any("experts" in name for name in formats(merged))


def test_an_adapter_merges_into_offloaded_layers(load, tmp_path, error):
    device_map = {
        "model.embed_tokens": "cpu",
        "model.layers": "disk",
        "model.norm": "cpu",
        "model.rotary_emb": "cpu",
        "lm_head": "cpu",
    }
    model = load(random_model("llama"), loading={"device_map": device_map, "offload_folder": tmp_path / "offload"})
    model = lora(model, init_lora_weights=False)
    want = logits(model)
    assert error(logits(model.merge_and_unload()), want) < 1e-3


def test_the_loss_falls_on_smollm2(smollm2, tmp_path, capsys):
    runpy.run_path(str(Path(__file__).parents[1] / "examples/lora.py"))["main"](str(tmp_path), smollm2, "8")
    printed = capsys.readouterr().out
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", printed)]
    assert losses[-1] < losses[0] / 4 and "Selene" in printed and (tmp_path / "adapter_model.safetensors").exists()
