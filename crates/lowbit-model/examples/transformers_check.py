"""Holds the runner against `transformers` on a small random model of each architecture.

    python transformers_check.py PATH/TO/lowbit

`transformers` makes and saves each model. The runner must then give its perplexity, from the folder and from an f32
GGUF file. The weights are large, so that every part of a layer moves the figure.
"""

import json
import math
import random
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, logging

BOUND = 1e-4
CHUNKS, CHUNK_LEN = 2, 128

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
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
QWEN_EXPERTS = {"head_dim": 64, "num_experts": 12, "num_experts_per_tok": 3, "moe_intermediate_size": 64}
GRANITE = {
    "num_local_experts": 6,
    "num_experts_per_tok": 2,
    "embedding_multiplier": 3.0,
    "attention_multiplier": 0.1,
    "residual_multiplier": 0.25,
    "logits_scaling": 2.0,
}
CASES: dict[str, tuple[str, dict[str, Any]]] = {
    "gpt2": ("gpt2", {}),
    "llama with biases": ("llama", {"attention_bias": True, "mlp_bias": True}),
    "llama with Llama 3's RoPE": ("llama", {"rope_parameters": LLAMA3_ROPE}),
    "llama with linear RoPE": (
        "llama",
        {"rope_parameters": {"rope_type": "linear", "rope_theta": 500.0, "factor": 4.0}},
    ),
    "qwen2": ("qwen2", {"tie_word_embeddings": True}),
    "qwen3": ("qwen3", {"head_dim": 64}),
    "qwen3moe": ("qwen3_moe", {**QWEN_EXPERTS, "norm_topk_prob": True}),
    "qwen3moe without renormalizing": ("qwen3_moe", {**QWEN_EXPERTS, "norm_topk_prob": False}),
    "granitemoe": ("granitemoe", GRANITE),
}


def byte_tokenizer() -> Tokenizer:
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({char: token for token, char in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    return tokenizer


def random_model(model_type: str, settings: dict[str, Any]) -> Any:
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **SIZES, **settings)).eval()
    for name, parameter in model.named_parameters():
        is_norm = parameter.ndim == 1 and name.endswith("weight")
        parameter.normal_(1.0 if is_norm else 0.0, 0.15)
    return model


def expected_perplexity(model: Any, tokens: list[int]) -> float:
    chunks, half = torch.tensor(tokens).view(CHUNKS, CHUNK_LEN), CHUNK_LEN // 2
    logits = model(chunks).logits[:, half:-1].double()
    return math.exp(torch.nn.functional.cross_entropy(logits.flatten(0, 1), chunks[:, half + 1 :].flatten()))


def check(lowbit: Path, folder: Path, name: str) -> bool:
    def run(command: str) -> bytes:
        return subprocess.run([lowbit, *command.split()], cwd=folder, check=True, stdout=subprocess.PIPE).stdout

    text = "".join(random.choices("abcdefghijklmnopqrstuvwxyz .,", k=CHUNKS * CHUNK_LEN))
    model, tokenizer = random_model(*CASES[name]), byte_tokenizer()
    model.save_pretrained(folder)
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "text.txt").write_text(text)
    run("quantize . model.gguf --type f32")

    expected = expected_perplexity(model, tokenizer.encode(text).ids)
    reports = [
        run(f"perplexity {path} --text text.txt --ctx {CHUNK_LEN} --device cpu --json") for path in [".", "model.gguf"]
    ]
    errors = [abs(json.loads(report)["perplexity"] / expected - 1) for report in reports]
    print(f"{name}: perplexity {expected:.3f}, off by {errors[0]:.1e} from the folder and {errors[1]:.1e} from GGUF")
    return all(error <= BOUND for error in errors)


def main() -> int:
    logging.disable_progress_bar()
    random.seed(1)
    torch.manual_seed(1)
    torch.set_grad_enabled(False)
    lowbit, failures = Path(sys.argv[1]).resolve(), 0
    for name in CASES:
        with tempfile.TemporaryDirectory() as folder:
            failures += not check(lowbit, Path(folder), name)
    return min(failures, 1)


if __name__ == "__main__":
    sys.exit(main())
