"""`lowbit.Model`."""

import json

import numpy as np
import pytest

import lowbit

CHAT = [{"role": "user", "content": "What is the capital of Spain?"}]
PROMPTS = ["The capital of France is", CHAT, "1, 2, 3,"]


@pytest.fixture(scope="module")
def model(smollm2):
    return lowbit.Model(smollm2, device="cpu", quant="q8_0")


def test_prompts_and_chats_get_the_replies_that_they_get_alone(model, smollm2, command):
    replies = model.generate(PROMPTS, max_tokens=12)
    assert "Paris" in replies[0] and "Madrid" in replies[1] and replies[2].startswith(" 4, 5")
    assert replies == [model.generate([prompt], max_tokens=12)[0] for prompt in PROMPTS]
    run = command("run", smollm2, "--device", "cpu", "--quant", "q8_0", "-n", 12, "-p", CHAT[0]["content"])
    assert run.stdout == replies[1] + "\n"
    assert model.generate(PROMPTS[2:], stop=[", 6"]) == [" 4, 5"]
    assert model.generate([]) == []


def test_an_adapter_is_merged_as_the_command_merges_it(model, smollm2, command, rng, tmp_path):
    module = "base_model.model.model.layers.29.mlp.down_proj"
    shapes = {f"{module}.lora_A.weight": (2, 1536), f"{module}.lora_B.weight": (576, 2)}
    tensors = {name: rng.standard_normal(shape, np.float32) for name, shape in shapes.items()}
    pytest.importorskip("safetensors.numpy").save_file(tensors, tmp_path / "adapter_model.safetensors")
    (tmp_path / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": 2, "lora_alpha": 2}))
    [reply] = lowbit.Model(smollm2, device="cpu", quant="q8_0", lora=tmp_path).generate([CHAT], max_tokens=4)
    assert [reply] != model.generate([CHAT], max_tokens=4)
    settings = ["--device", "cpu", "--quant", "q8_0", "--lora", tmp_path]
    assert command("run", smollm2, *settings, "-n", 4, "-p", CHAT[0]["content"]).stdout == reply + "\n"


def test_a_seed_decides_the_draws(model):
    first, second = model.generate(["Once"] * 2, max_tokens=12, temperature=1.5, seed=7)
    assert first != second and [second] == model.generate(["Once"], max_tokens=12, temperature=1.5, seed=8)


@pytest.mark.parametrize(
    ("prompts", "settings", "kind", "cause"),
    [
        ("text", {}, TypeError, "str"),
        (CHAT, {}, ValueError, "list of messages"),
        ([[{"content": "Hi"}]], {}, ValueError, "role"),
        ([""], {}, ValueError, "empty"),
        (["a " * 9000], {}, ValueError, "context"),
        (["a"], {"max_tokens": 0}, ValueError, "at least one"),
        (["a"], {"temperature": -1}, ValueError, "temperature"),
    ],
)
def test_bad_requests_are_refused(model, prompts, settings, kind, cause):
    with pytest.raises(kind, match=cause):
        model.generate(prompts, **settings)
