import shutil
import subprocess
import sys
from pathlib import Path

import pytest

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
lt = pytest.importorskip("lowbit.torch")

SIZES = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4, "initializer_range": 0.2}
LLAMA = SIZES | {"intermediate_size": 96, "num_key_value_heads": 2}
SCALED = {"rope_type": "llama3", "rope_theta": 100.0, "factor": 8.0, "original_max_position_embeddings": 16}
FAMILIES = {
    "llama": LLAMA
    | {"attention_bias": True, "rope_parameters": SCALED | {"low_freq_factor": 1.0, "high_freq_factor": 4.0}},
    "qwen2": LLAMA | {"tie_word_embeddings": True},
    "qwen3": LLAMA | {"head_dim": 32},
    "gpt2": SIZES,
}


def random_model(family):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(
        family, vocab_size=49152, bos_token_id=1, eos_token_id=2, **FAMILIES[family]
    )
    model = transformers.AutoModelForCausalLM.from_config(config).eval().requires_grad_(False)
    for vector in (parameter for parameter in model.parameters() if parameter.dim() == 1):
        vector += 0.2 * torch.randn_like(vector)
    return model


@pytest.fixture
def as_gguf(tmp_path, command, smollm2):
    def convert(model):
        model.save_pretrained(tmp_path)
        shutil.copy(Path(smollm2, "tokenizer.json"), tmp_path)
        result = command("quantize", tmp_path, tmp_path / "model.gguf", "--type", "f32")
        assert result.returncode == 0, result.stderr
        return tmp_path / "model.gguf"

    return convert


@pytest.mark.parametrize("family", FAMILIES)
def test_a_gguf_file_gives_the_logits_of_its_source(family, as_gguf, error):
    model, ids = random_model(family), torch.arange(100, 124)[None]
    loaded = lt.load_gguf(as_gguf(model))
    assert error(loaded(ids).logits, model(ids).logits) < 1e-4
    assert all(parameter.dim() == 1 for parameter in loaded.parameters())


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        (b"qwen2.rope.freq_base", b"qwen2.rope.something", "rope.something = 10000"),
        (b"blk.1.ffn_up.weight", b"blk.1.ffn_xx.weight", "no place for the tensor blk.1.ffn_xx"),
        (b"blk.1.attn_v.bias", b"blk.1.attn_x.bias", "no tensor blk.1.attn_v.bias"),
    ],
)
def test_a_file_that_is_not_understood_is_refused(as_gguf, old, new, cause):
    path = as_gguf(random_model("qwen2"))
    path.write_bytes(path.read_bytes().replace(old, new))
    with pytest.raises((ValueError, NotImplementedError), match=cause):
        lt.load_gguf(path)


def test_conv1d_layers_are_converted_and_compile(error):
    model, ids = random_model("gpt2"), torch.arange(100, 124)[None]
    want = model(ids).logits
    lt.quantize_model(model, "f32")
    assert sum(isinstance(module, lt.QuantLinear) for module in model.modules()) == 8
    assert error(torch.compile(model, fullgraph=True, backend="eager")(ids).logits, want) < 1e-4


def test_smollm2_answers(smollm2, command, tmp_path):
    tokenizer = transformers.AutoTokenizer.from_pretrained(smollm2)
    chat = [{"role": "user", "content": "What is the capital of France?"}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    assert command("quantize", smollm2, tmp_path / "q4_0.gguf", "--type", "q4_0").returncode == 0
    converted = lt.quantize_model(transformers.AutoModelForCausalLM.from_pretrained(smollm2), "q4_k")
    for model in (converted, lt.load_gguf(tmp_path / "q4_0.gguf")):
        assert "Paris" in tokenizer.decode(model.generate(**prompt, max_new_tokens=10, do_sample=False)[0])


def test_two_ranks_match_one(smollm2):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    subprocess.run(
        [*torchrun, "--nproc-per-node=2", Path(__file__).with_name("ranks.py"), smollm2], check=True, timeout=600
    )
