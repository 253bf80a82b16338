"""The runner against `transformers`, on small random models that `transformers` saves and loads.

The runner must give the same perplexity from the folder and from an f32 GGUF file. The weights are large, so that every
part of a layer moves the figure.
"""

import json
import math
import random

import pytest

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
tokenizers = pytest.importorskip("tokenizers")
safetensors = pytest.importorskip("safetensors.torch")

CHUNKS, CHUNK_LEN = 2, 128
TEXT = "".join(random.Random(1).choices("abcdefghijklmnopqrstuvwxyz .,", k=CHUNKS * CHUNK_LEN))

SIZES = {
    "vocab_size": 256,
    "hidden_size": 128,
    "intermediate_size": 192,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "bos_token_id": 0,
    "eos_token_id": 0,
}
LINEAR = {"rope_type": "linear", "rope_theta": 500.0, "factor": 4.0}
LLAMA3 = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
EXPERTS = {"num_local_experts": 6, "num_experts_per_tok": 2}
QWEN_EXPERTS = {"head_dim": 64, "num_experts": 12, "num_experts_per_tok": 3, "moe_intermediate_size": 64}
GRANITE = {"embedding_multiplier": 3.0, "attention_multiplier": 0.1, "residual_multiplier": 0.25, "logits_scaling": 2.0}
BIASES = {"attention_bias": True, "mlp_bias": True}


def save(folder, model_type, settings, **options):
    torch.manual_seed(1)
    config = transformers.AutoConfig.for_model(model_type, **json.loads(json.dumps(SIZES | settings)))
    model = transformers.AutoModelForCausalLM.from_config(config)
    for name, parameter in model.named_parameters():
        parameter.data.normal_(1.0 if parameter.ndim == 1 and name.endswith("weight") else 0.0, 0.15)
    model.save_pretrained(folder, **options)

    byte_level = tokenizers.pre_tokenizers.ByteLevel
    tokenizer = tokenizers.Tokenizer(
        tokenizers.models.BPE({c: i for i, c in enumerate(sorted(byte_level.alphabet()))}, [])
    )
    tokenizer.pre_tokenizer = byte_level(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
    (folder / "text.txt").write_text(TEXT)


def edit_config(folder, remove=(), **keys):
    config = json.loads((folder / "config.json").read_text()) | keys
    (folder / "config.json").write_text(json.dumps({key: config[key] for key in config.keys() - set(remove)}))


def edit_tensors(folder, edit):
    tensors = safetensors.load((folder / "model.safetensors").read_bytes())
    edit(tensors)
    safetensors.save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})


@pytest.fixture
def agrees(command, tmp_path):
    """Holds the model in `tmp_path` against `transformers`, and gives what `quantize` warned of."""

    def check():
        model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
        tokens = tokenizers.Tokenizer.from_file(str(tmp_path / "tokenizer.json")).encode(TEXT).ids
        chunks, half = torch.tensor(tokens).view(CHUNKS, CHUNK_LEN), CHUNK_LEN // 2
        with torch.no_grad():
            logits = model(chunks).logits[:, half:-1].double()
        expected = math.exp(torch.nn.functional.cross_entropy(logits.flatten(0, 1), chunks[:, half + 1 :].flatten()))

        converted = command("quantize", tmp_path, tmp_path / "model.gguf", "--type", "f32")
        assert converted.returncode == 0, converted.stderr
        for path in [tmp_path, tmp_path / "model.gguf"]:
            options = ["--text", tmp_path / "text.txt", "--ctx", CHUNK_LEN, "--device", "cpu", "--json"]
            scored = command("perplexity", path, *options)
            assert scored.returncode == 0, scored.stderr
            assert json.loads(scored.stdout)["perplexity"] == pytest.approx(expected, rel=1e-5), path
        return converted.stderr

    return check


@pytest.mark.parametrize(
    ("model_type", "settings", "caveat"),
    [
        ("gpt2", {}, None),
        ("llama", BIASES, None),
        ("llama", {"rope_parameters": LLAMA3}, None),
        ("llama", {"rope_parameters": LINEAR | {"rope_type": "dynamic"}}, None),
        ("mistral", {"sliding_window": None, "head_dim": 48}, None),
        ("mixtral", EXPERTS, None),
        ("qwen2", {"tie_word_embeddings": True, "rope_parameters": LINEAR}, None),
        ("qwen2", {"rope_parameters": LLAMA3}, "has no rope_freqs.weight"),
        ("qwen2", {"head_dim": 16}, "add up to the hidden size"),
        ("qwen3", {"head_dim": 64, "rope_parameters": LINEAR}, None),
        ("qwen3", {"head_dim": 64, "attention_bias": True}, "has no blk.0.attn_output.bias"),
        ("qwen3_moe", QWEN_EXPERTS | {"norm_topk_prob": True}, None),
        ("qwen3_moe", QWEN_EXPERTS | {"norm_topk_prob": False}, "will renormalize"),
        ("granite", GRANITE | BIASES, None),
        ("granitemoe", GRANITE | EXPERTS, None),
    ],
)
def test_each_architecture(agrees, tmp_path, model_type, settings, caveat):
    save(tmp_path, model_type, settings)
    # Qwen 2's tokenizer class brings a normalizer, which is no matter of the architecture.
    warnings = "".join(line for line in agrees().splitlines() if "NFC normalizer" not in line)
    assert caveat in warnings if caveat else "llama.cpp will" not in warnings


@pytest.mark.parametrize(
    ("model_type", "settings"), [("mixtral", EXPERTS), ("qwen3_moe", QWEN_EXPERTS), ("granitemoe", GRANITE | EXPERTS)]
)
def test_experts_that_are_stacked_in_one_tensor(agrees, tmp_path, model_type, settings):
    save(tmp_path, model_type, settings, save_original_format=False)
    assert b"experts.gate_up_proj" in (tmp_path / "model.safetensors").read_bytes()
    agrees()


@pytest.mark.parametrize("stored", ["another head", "a copy", "only the head"])
def test_a_model_that_is_said_to_be_tied(agrees, command, tmp_path, stored):
    save(tmp_path, "llama", {})
    edit_config(tmp_path, tie_word_embeddings=True)
    if stored == "a copy":
        edit_tensors(tmp_path, lambda all: all.update({"lm_head.weight": all["model.embed_tokens.weight"].clone()}))
    if stored == "only the head":
        edit_tensors(tmp_path, lambda all: all.pop("model.embed_tokens.weight"))
    agrees()
    names = [
        tensor["name"] for tensor in json.loads(command("inspect", tmp_path / "model.gguf", "--json").stdout)["tensors"]
    ]
    assert ("output.weight" in names) == (stored == "another head")


def without(keys, key):
    return {name: value for name, value in keys.items() if name != key}


@pytest.mark.parametrize(
    "keys",
    [
        {"rope_parameters": LINEAR, "rope_scaling": {}},
        {"rope_parameters": LLAMA3, "rope_scaling": without(LINEAR, "rope_theta")},
        {"rope_parameters": LINEAR, "rope_theta": 50.0},
        {"rope_parameters": None, "rope_theta": 50.0, "rope_scaling": {"type": "linear", "factor": 2.0}},
        {"rope_parameters": LLAMA3, "original_max_position_embeddings": 16},
        {"rope_parameters": without(LLAMA3, "original_max_position_embeddings")},
    ],
)
def test_which_statement_of_rope_wins(agrees, tmp_path, keys):
    save(tmp_path, "llama", {})
    edit_config(tmp_path, **keys)
    agrees()


@pytest.mark.parametrize(
    ("model_type", "settings", "absent"),
    [
        ("mixtral", EXPERTS, ["rope_parameters", "rms_norm_eps", "num_experts_per_tok", "sliding_window"]),
        ("qwen3", {"head_dim": 128}, ["head_dim", "tie_word_embeddings", "use_sliding_window", "sliding_window"]),
        ("granite", {}, [*GRANITE, "max_position_embeddings"]),
    ],
)
def test_absent_keys_have_their_defaults(agrees, tmp_path, model_type, settings, absent):
    save(tmp_path, model_type, settings)
    edit_config(tmp_path, remove=absent)
    agrees()
