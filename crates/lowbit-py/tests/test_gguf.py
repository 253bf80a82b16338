"""`load_gguf`."""

import hashlib
import json
import shutil
import struct
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

import lowbit

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

from models import IDS, formats, logits, random_model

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


def write_gguf(path, metadata, tensors):
    """A file of f32 tensors, whose keys are texts and numbers."""

    def text(value):
        return struct.pack("<Q", len(value)) + value.encode()

    header, data = b"GGUF" + struct.pack("<IQQ", 3, len(tensors), len(metadata)), b""
    for key, value in metadata.items():
        kind = {str: 8, int: 4, float: 6}[type(value)]
        header += (
            text(key)
            + struct.pack("<I", kind)
            + (text(value) if kind == 8 else struct.pack("<I" if kind == 4 else "<f", value))
        )
    for name, tensor in tensors.items():
        header += text(name) + struct.pack(f"<I{tensor.ndim}QIQ", tensor.ndim, *tensor.shape[::-1], 0, len(data))
        data += tensor.numpy().tobytes() + bytes(-tensor.nbytes % 32)
    path.write_bytes(header + bytes(-len(header) % 32) + data)
    return path


def contents(path):
    file = lowbit.open_gguf(path)
    metadata = {
        key: value
        for key, value in file.metadata.items()
        if not key.startswith("tokenizer") and type(value) in (str, int, float)
    }
    return metadata, {name: torch.from_numpy(file.blocks(name).view("f4")).view(file.shape(name)) for name in file}


@pytest.mark.parametrize("family", ["llama", "qwen2", "qwen3", "gpt2", "granite", "mixtral", "qwen3_moe", "granitemoe"])
def test_a_gguf_file_gives_the_logits_of_its_source_and_is_saved(family, as_gguf, error, tmp_path):
    model, path = as_gguf(family)
    loaded = lt.load_gguf(path)
    assert error(logits(loaded), logits(model)) < 1e-4 and loaded.num_parameters() == model.num_parameters()
    assert all(parameter.numel() <= 256 for parameter in loaded.parameters())
    assert {2, 5, 6, 7} <= set(loaded.generation_config.eos_token_id)
    loaded.save_pretrained(tmp_path / "saved")
    again = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "saved")
    assert torch.equal(logits(again), logits(loaded)) and formats(again) == formats(loaded)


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
        ({"qwen2.rope.scaling.type": "yarn"}, tensors, "yarn"),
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

    class Hub(BaseHTTPRequestHandler):
        def do_HEAD(self):
            listing = {"sha": "a" * 40, "siblings": [{"rfilename": name} for name in files]}
            body = json.dumps(listing).encode() if "/api/" in self.path else files[self.path.rpartition("/")[2]]
            self.send_response(200)
            for name, value in [
                ("Content-Length", len(body)),
                ("X-Repo-Commit", "a" * 40),
                ("ETag", hashlib.sha256(body).hexdigest()),
            ]:
                self.send_header(name, value)
            self.end_headers()
            return body

        def do_GET(self):
            self.wfile.write(self.do_HEAD())

    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setenv("HF_HUB_DISABLE_IMPLICIT_TOKEN", "1")
        monkeypatch.delenv("HF_HUB_OFFLINE", raising=False)
        want = logits(lt.load_gguf(path))
        assert torch.equal(logits(lt.load_gguf("owner/model:f32")), want)
        with pytest.raises(OSError, match="m-F32, m-Q4_0"):
            lt.load_gguf("owner/model:q8_0")
        server.shutdown()
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    assert torch.equal(logits(lt.load_gguf("owner/model:F32")), want)


def test_generate_stops_at_any_end_token(as_gguf):
    model = lt.load_gguf(as_gguf("qwen2")[1])
    assert model.generate(IDS, max_new_tokens=5, sequence_bias=[[[7], 1e3]])[0, IDS.shape[1] :].tolist() == [7]
