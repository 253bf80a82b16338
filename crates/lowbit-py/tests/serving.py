"""A real `lowbit serve`, and small models for it."""

import contextlib
import json
import os
import re
import subprocess
import sys

import numpy as np
import pytest

httpx = pytest.importorskip("httpx")
openai = pytest.importorskip("openai")
safetensors = pytest.importorskip("safetensors.numpy")
tokenizers = pytest.importorskip("tokenizers")

COMMAND = [sys.executable, "-m", "lowbit", "serve", "--device", "cpu", "--port", "0"]


class Server:
    def __init__(self, process):
        self.process, self.log = process, ""
        while not (found := re.search(r"at http://\S+:(\d+)/v1\n", self.log)):
            line = process.stderr.readline()
            assert line, self.log
            self.log += line
        self.port = int(found[1])
        self.url = f"http://127.0.0.1:{self.port}"
        self.http = httpx.Client(base_url=self.url, trust_env=False, timeout=300)
        self.client = openai.OpenAI(base_url=f"{self.url}/v1", api_key="none", max_retries=0, http_client=self.http)

    def chat(self, content, **fields):
        messages = [{"role": "user", "content": content}] if isinstance(content, str) else content
        return self.client.chat.completions.create(model="any", messages=messages, **fields)

    def complete(self, prompt, **fields):
        return self.client.completions.create(model="any", prompt=prompt, **fields)

    def metric(self, name):
        return float(re.search(rf"^lowbit_{name} (\S+)$", self.http.get("/metrics").text, re.MULTILINE)[1])


@contextlib.contextmanager
def serve(*arguments):
    environment = {name: value for name, value in os.environ.items() if name != "LOWBIT_API_KEY"}
    with subprocess.Popen([*COMMAND, *map(str, arguments)], stderr=subprocess.PIPE, text=True, env=environment) as run:
        try:
            yield Server(run)
        finally:
            run.kill()


def save_tokenizer(folder, pieces):
    """Its tokens are the 256 bytes and `pieces`."""
    byte_level = tokenizers.pre_tokenizers.ByteLevel
    tokenizer = tokenizers.Tokenizer(
        tokenizers.models.BPE({c: i for i, c in enumerate(sorted(byte_level.alphabet()))}, [])
    )
    tokenizer.pre_tokenizer = byte_level(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.add_tokens([tokenizers.AddedToken(piece, special=piece.startswith("<|")) for piece in pieces])
    tokenizer.save(str(folder / "tokenizer.json"))
    return tokenizer


def save_llama(folder, pieces, fill):
    """A model of one layer whose tokens are the 256 bytes and `pieces`. `fill` gives each matrix."""
    tokenizer = save_tokenizer(folder, pieces)
    vocab, width = tokenizer.get_vocab_size(), 288
    config = {
        "model_type": "llama",
        "vocab_size": vocab,
        "hidden_size": width,
        "intermediate_size": 32,
        "num_hidden_layers": 1,
        "num_attention_heads": 1,
        "head_dim": 32,
        "max_position_embeddings": 1 << 16,
        "eos_token_id": tokenizer.token_to_id("<|end|>"),
    }
    (folder / "config.json").write_text(json.dumps(config))
    shapes = {"model.embed_tokens": (vocab, width), "lm_head": (vocab, width)}
    for name in ["self_attn.q", "self_attn.k", "self_attn.v", "mlp.gate", "mlp.up"]:
        shapes[f"model.layers.0.{name}_proj"] = (32, width)
    for name in ["self_attn.o", "mlp.down"]:
        shapes[f"model.layers.0.{name}_proj"] = (width, 32)
    tensors = {name: fill(name, shape, tokenizer) for name, shape in shapes.items()}
    for name in ["norm", "layers.0.input_layernorm", "layers.0.post_attention_layernorm"]:
        tensors[f"model.{name}"] = np.ones(width)
    tensors = {f"{name}.weight": values.astype(np.float32) for name, values in tensors.items()}
    safetensors.save_file(tensors, folder / "model.safetensors")
    return folder


def save_random(folder):
    """A model in whose replies every earlier token has a say."""
    rng = np.random.default_rng(0)
    return save_llama(folder, ["<|end|>"], lambda name, shape, _: rng.normal(0, 0.2, shape))


def save_scripted(folder, scripts, template):
    """A model that follows each token of a script with the next."""

    def fill(name, shape, tokenizer):
        values = np.eye(*shape) if "embed" in name else np.zeros(shape)
        for script in scripts if name == "lm_head" else []:
            ids = [tokenizer.token_to_id(piece) for piece in script]
            values[ids[1:], ids[:-1]] = 4
        return values

    (folder / "chat_template.jinja").write_text(template)
    return save_llama(folder, list(dict.fromkeys(piece for script in scripts for piece in script)), fill)


def save_reciter(folder, scripts, babbles_from, markers, likely, template):
    """A GPT-2 that goes by position alone: `scripts` has the reply to a prompt of each of some lengths.

    From the position `babbles_from` on it draws at random, and prefers the markers and the `likely` pieces.
    """
    tokenizer = save_tokenizer(folder, [*markers, *(piece for piece in likely if len(piece) > 1), "<|return|>"])
    vocab, width, context = tokenizer.get_vocab_size(), 288, 2 * babbles_from
    positions = np.zeros((context, width))
    for start, script in scripts.items():
        ids = tokenizer.encode(script + "<|return|>").ids
        positions[np.arange(len(ids)) + start - 1, ids] = 1e4
    positions[babbles_from - 1 :, tokenizer.encode("".join([*markers, *likely, "<|return|>"])).ids] = 1e4
    tensors = {"wte.weight": np.eye(vocab, width), "wpe.weight": positions}
    for name, shape in [("attn.c_attn", (1, 3)), ("attn.c_proj", (1, 1)), ("mlp.c_fc", (1, 4)), ("mlp.c_proj", (4, 1))]:
        tensors[f"h.0.{name}.weight"] = np.zeros((shape[0] * width, shape[1] * width))
        tensors[f"h.0.{name}.bias"] = np.zeros(shape[1] * width)
    for name in ["ln_f", "h.0.ln_1", "h.0.ln_2"]:
        tensors |= {f"{name}.weight": np.ones(width), f"{name}.bias": np.zeros(width)}
    safetensors.save_file({name: it.astype(np.float32) for name, it in tensors.items()}, folder / "model.safetensors")
    config = {
        "model_type": "gpt2",
        "vocab_size": vocab,
        "n_embd": width,
        "n_layer": 1,
        "n_head": 9,
        "n_positions": context,
    }
    (folder / "config.json").write_text(json.dumps(config | {"eos_token_id": vocab - 1}))
    (folder / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "PreTrainedTokenizerFast"}))
    (folder / "chat_template.jinja").write_text(template)
    return folder
