"""What the plugin for vLLM does without vLLM: reading, cutting and packing weights, and the ops over them."""

import json
import subprocess
import sys

import numpy as np
import pytest

import lowbit

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

from files import write_gguf
from models import formats, random_model
from safetensors.torch import load_file, save_file
from torch.nn import functional
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from lowbit._native import block_len
from lowbit.vllm._copies import Copies
from lowbit.vllm._folder import read_folder
from lowbit.vllm._gguf import TOKENIZER, write_folder
from lowbit.vllm._matrix import DenseMatrix, Matrix, StoredMatrix
from lowbit.vllm._packing import pack_experts, pack_linear
from lowbit.vllm._producers import NormLinear, SwiGluLinear
from lowbit.vllm._rope import divided_rope
from lowbit.vllm._settings import Settings, require_known_scheme

on_a_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="PyTorch has no GPU")
GPU = f"{'hip' if torch.version.hip else 'cuda'}:0"


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def stored(format, *shape, rotated=False):
    values = torch.randn(shape) / shape[-1] ** 0.5
    rotation = lowbit.Rotation.fit(values) if rotated else None
    packed = lowbit.quantize(values.flatten(0, -2), format, rotation=rotation)
    return StoredMatrix("matrix", shape, packed.format, packed.to_blocks, rotation)


def loaded(shape, sources, load, is_padded=False):
    """The sink of a parameter, after `load` has been given it and a stand-in for each matrix."""
    copies, parameter = Copies(), torch.empty(shape, device="meta")
    sink = copies.sink("the.layer", parameter, is_padded)
    given = [copies.stand_in(x, torch.float32) if isinstance(x, Matrix) else x for x in sources]
    with copies:
        load(parameter, *given)
    return sink


def stacked(parameter, *sources):
    for part, source in zip(parameter.split([len(source) for source in sources]), sources, strict=True):
        part.copy_(source)


def whole(*matrices):
    shape = (sum(matrix.shape[0] for matrix in matrices), *matrices[0].shape[1:])
    return loaded(shape, matrices, stacked)


def test_the_entry_point_imports_no_torch():
    code = "import sys, lowbit.vllm, lowbit.vllm._settings; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize("format", [name for name in lowbit.formats() if block_len(name) > 1])
def test_a_share_has_the_values_of_the_whole_and_its_padding_is_zero(format):
    matrix = stored(format, 6, 512)
    sink = loaded((4, 256), [matrix], lambda p, m: (p[:3].copy_(m[1::2, 256:]), p[3:].fill_(0)), is_padded=True)
    got = pack_linear(sink, "cpu", "native").lookup(torch.arange(4), torch.float32)
    assert torch.equal(got, functional.pad(matrix.values()[1::2, 256:], (0, 0, 0, 1)))


def test_a_share_of_floats_is_encoded_as_the_whole_would_be():
    values = torch.randn(8, 512, dtype=torch.bfloat16)
    sink = loaded((4, 256), [DenseMatrix("matrix", values, "q4_k")], lambda p, m: p.copy_(m[4:, 256:]))
    want = lowbit.quantize(values, "q4_k").part((4, 8), (256, 512))
    assert np.array_equal(pack_linear(sink, "cpu", "auto").weights[0].to_blocks(), want.to_blocks())


def test_the_ranks_of_a_rotated_layer_add_up(error):
    matrix, x = stored("int4", 16, 384, rotated=True), torch.randn(3, 384)
    total = 0
    for share in (slice(0, 128), slice(128, 256), slice(256, 384)):
        sink = loaded((16, 128), [matrix], lambda p, m, share=share: p.copy_(m[:, share]))
        total += pack_linear(sink, "cpu", "native")(x[:, share])
    assert error(total, x @ matrix.values().T) < 1e-5


def test_only_parts_that_differ_stay_apart(error):
    parts = [stored("q4_k", 8, 256), stored("q4_k", 4, 256), stored("q6_k", 4, 256), torch.randn(2, 256).half()]
    parts += [stored("int4", 8, 256, rotated=True) for _ in range(2)]
    packed, x, bias = pack_linear(whole(*parts), "cpu", "fp8"), torch.randn(5, 256), torch.randn(34)
    assert packed.heights == [12, 4, 2, 8, 8]
    values = torch.cat([part.values() if isinstance(part, Matrix) else part for part in parts])
    assert error(packed(x, bias), functional.linear(x, values, bias)) < 1e-5


def test_dense_layers_get_floats():
    matrix, values, plain = stored("q8_0", 4, 64), torch.randn(4, 64), torch.empty(2, 32)
    sink = loaded((4, 64), [values, matrix], lambda p, v, m: (p.copy_(v), plain.copy_(m[2:, 32:])))
    assert sink.is_dense and torch.equal(sink.dense_values(plain.device), values)
    assert torch.equal(plain, matrix.values()[2:, 32:])


@pytest.mark.parametrize(
    ("shape", "load", "cause"),
    [
        ((8, 384), lambda p, m: p.copy_(m[:, :384]), "the.layer: its 1536 inputs .* q4_k.* are 1, 2, 3, 6."),
        ((8, 1536), lambda p, m: p.copy_(m.flip(0)), "changes the values of the.layer"),
        ((8, 1536), lambda p, m: p.copy_(m.mul_(2)), "changes the values of matrix"),
        ((8, 1536), lambda p, m: p.copy_(m).add_(1), "changes the values of the.layer"),
        ((1536, 8), lambda p, m: p.copy_(m.T), "changes the values of the.layer"),
        ((9, 1536), lambda p, m: p[:8].copy_(m), "the.layer: the checkpoint has nothing for row 8"),
        ((9, 1536), lambda p, m: p[1:].copy_(m), "the.layer: the checkpoint has nothing for row 0"),
        ((8, 1536), lambda p, m: p.copy_(m[:1]), r"the.layer needs \[8, 1536\]"),
    ],
)
def test_what_cannot_be_loaded(shape, load, cause):
    with pytest.raises((ValueError, NotImplementedError), match=cause):
        loaded(shape, [stored("q4_k", 8, 1536)], load).pieces()


def mixture(gate_up, down, device="cpu", held=slice(None)):
    sinks = [loaded((len(range(4)[held]), *m.shape[1:]), [m], lambda p, m: p.copy_(m[held])) for m in (gate_up, down)]
    return pack_experts(*sinks, lowbit.Gate.swiglu(), device, "native")


def mixed(x, ids, weights, gate_up, down):
    gate, up = torch.einsum("tk,ejk->tej", x, gate_up.values().to(x)).chunk(2, -1)
    outputs = torch.einsum("tej,enj->ten", functional.silu(gate) * up, down.values().to(x))
    return (outputs[torch.arange(len(x))[:, None], ids] * (weights * (ids >= 0))[..., None]).sum(1)


def test_the_ranks_of_a_mixture_add_up(error):
    stacks = stored("int4", 4, 256, 128, rotated=True), stored("q8_0", 4, 128, 128)
    x, ids, weights = torch.randn(3, 128), torch.tensor([[0, 3], [2, 3], [-1, -1]]).int(), torch.rand(3, 2)
    first = mixture(*stacks, held=slice(2))(x, ids, weights, torch.tensor([0, 1, -1, -1]).int())
    second = mixture(*stacks, held=slice(2, 4))(x, ids, weights, torch.tensor([-1, -1, 0, 1]).int())
    assert error(first + second, mixed(x, ids, weights, *stacks)) < 1e-5


class Block(torch.nn.Module):
    """Every op of the plugin, and the same in floats."""

    def __init__(self, device, dtype):
        super().__init__()
        self.dtype, self.stacks = dtype, (stored("q4_k", 4, 512, 256), stored("int4", 4, 256, 256, rotated=True))
        self.table, self.first = stored("q6_k", 64, 256), stored("int4", 256, 256, rotated=True)
        self.gate, self.up, self.down = (stored("int4", 256, 256, rotated=True) for _ in range(3))
        place = "cpu" if device == "cpu" else "cuda"
        self.scale = torch.nn.Parameter(torch.rand(256, dtype=dtype, device=place))
        self.embedding = pack_linear(whole(self.table), device, "native")
        self.norm = NormLinear(self.scale, 1e-6, False, pack_linear(whole(self.first), device, "native"), None)
        self.add_norm = NormLinear(
            self.scale, 1e-6, True, pack_linear(whole(self.gate, self.up), device, "native"), None
        )
        self.swiglu = SwiGluLinear(pack_linear(whole(self.down), device, "native"))
        self.experts = mixture(*self.stacks, device, slice(3))
        self.register_buffer("local_ids", torch.tensor([0, 1, 2, -1], dtype=torch.int32, device=place))

    def forward(self, tokens, ids, weights):
        residual = self.embedding.lookup(tokens, self.dtype)
        x, residual = self.add_norm(self.norm(residual), residual)
        return self.embedding(self.experts(self.swiglu(x), ids, weights, self.local_ids) + residual)

    def reference(self, tokens, ids, weights):
        tokens, ids, weights, scale = (x.cpu() for x in (tokens, ids, weights, self.scale.float()))
        residual = self.table.values()[tokens]
        residual = residual + functional.rms_norm(residual, [256], scale, 1e-6) @ self.first.values().T
        x = functional.rms_norm(residual, [256], 1 + scale, 1e-6)
        x = (functional.silu(x @ self.gate.values().T) * (x @ self.up.values().T)) @ self.down.values().T
        return (mixed(x, ids.where(ids < 3, -1), weights, *self.stacks) + residual) @ self.table.values().T


def inputs(tokens, device):
    ids = torch.randint(-1, 4, (tokens, 2), dtype=torch.int32, device=device)
    return torch.randint(64, (tokens,), device=device), ids, torch.rand(tokens, 2, device=device)


@torch.inference_mode()
def test_one_graph_serves_any_weights_and_any_number_of_tokens(error):
    graphs = []

    def keep(graph, _):
        graphs.append(graph)
        return graph

    run = torch.compile(lambda block, *given: block(*given), backend=keep, fullgraph=True, dynamic=True)
    for tokens in (3, 9):
        block, given = Block("cpu", torch.float32), inputs(tokens, "cpu")
        assert error(run(block, *given), block.reference(*given)) < 1e-5
    assert len(graphs) == 1


@on_a_gpu
@torch.inference_mode()
def test_compiled_ops_are_captured_as_vllm_captures_them(error):
    """That is from the largest batch to the smallest, on one stream and in one pool, after one call of each size."""
    block, stream, pool = Block(GPU, torch.bfloat16), torch.cuda.Stream(), torch.cuda.graph_pool_handle()
    compiled, captured = torch.compile(block, fullgraph=True, dynamic=True), []
    for tokens in (160, 8, 2):
        graph, given = torch.cuda.CUDAGraph(), inputs(tokens, "cuda")
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            compiled(*given)
        with torch.cuda.graph(graph, pool, stream), torch.compiler.set_stance("fail_on_recompile"):
            captured.append((graph, given, compiled(*given)))
    for graph, given, result in 2 * captured:
        for old, new in zip(given, inputs(len(result), "cuda"), strict=True):
            old.copy_(new)
        graph.replay()
        assert torch.equal(result, block(*given))
        assert error(result, block.reference(*given)) < 0.02
    lowbit.check_errors()


def read(folder, settings):
    config = transformers.AutoConfig.from_pretrained(folder)
    scheme = json.loads((folder / "config.json").read_text()).get("quantization_config", {})
    tensors = read_folder(str(folder), load_file(folder / "model.safetensors"), scheme, config, settings)
    return {name: matrix for name, matrix in tensors if isinstance(matrix, Matrix)}


def test_folders_get_the_formats_of_lowbit_config(load, tmp_path):
    model = load(random_model("qwen2", hidden_size=256), "q4_k_m", skip=["*.1.mlp.up_proj"])
    model.save_pretrained(tmp_path / "saved")
    want = {name: format for name, format in formats(model).items() if name != "lm_head.weight"}
    for folder, settings in [("dense", Settings(skip=["*.1.mlp.up_proj"])), ("saved", Settings())]:
        assert {name: matrix.format for name, matrix in read(tmp_path / folder, settings).items()} == want
    with pytest.raises(ValueError, match="quantized already"):
        read(tmp_path / "saved", Settings(format="q8_0"))
    with pytest.raises(ValueError, match="'up_proj' in skip"):
        read(tmp_path / "dense", Settings(skip=["up_proj"]))


@pytest.mark.parametrize("family", ["mixtral", "qwen3_moe"])
def test_experts_that_are_stored_one_by_one_get_the_format_of_a_stack(family, tmp_path):
    random_model(family).save_pretrained(tmp_path)
    matrices = read(tmp_path, Settings(format="mxfp4_moe"))
    assert {len(matrix.shape) for matrix in matrices.values()} == {2}
    kinds = {(".experts." in name, matrix.format) for name, matrix in matrices.items()}
    assert kinds == {(True, "mxfp4"), (False, "q8_0")}


@pytest.mark.parametrize(
    ("is_tied", "head", "want"),
    [
        (True, None, ["q6_k"]),
        (True, torch.neg, ["q6_k", "q6_k"]),
        (False, torch.clone, ["q6_k"]),
        (False, torch.neg, ["q4_k", "q6_k"]),
    ],
)
def test_an_embedding_that_serves_as_the_head_is_encoded_and_skipped_as_one(is_tied, head, want, tmp_path):
    """`head` makes the one that the folder stores, and `want` has the format of each matrix that the two ends get."""
    model, ends = random_model("qwen2", hidden_size=256), ["model.embed_tokens.weight", "lm_head.weight"]
    tensors = model.state_dict()
    values = tensors.pop(ends[1])
    save_file(tensors | ({ends[1]: head(values)} if head else {}), tmp_path / "model.safetensors")
    model.config.tie_word_embeddings = is_tied
    model.config.save_pretrained(tmp_path)
    matrices = {matrix for name, matrix in read(tmp_path, Settings()).items() if name in ends}
    assert sorted(matrix.format for matrix in matrices) == want
    for skipped, other in (ends, ends[::-1]):
        encoded = read(tmp_path, Settings(skip=[skipped.removesuffix(".weight")])).keys() & ends
        assert encoded == ({other} if "q4_k" in want else set())


def test_bad_settings_and_schemes_are_refused_by_name():
    for key, value in [("formt", "q8_0"), ("format", "q9"), ("format", "paro4"), ("skip", "x"), ("activations", "y")]:
        with pytest.raises((TypeError, ValueError), match=key if key in ("formt", "skip") else value):
            Settings.parse({key: value})
    for scheme, cause in [
        ({"quant_method": "gptq"}, "gptq"),
        ({"quant_method": "awq", "group_size": 64}, "group_size"),
    ]:
        with pytest.raises(ValueError, match=cause):
            require_known_scheme(scheme)


@pytest.mark.parametrize(("head", "factor"), [(64, 32.0), (128, 8.0)])
def test_llama_3s_rope_is_found_in_its_divisors(head, factor):
    def frequencies(parameters):
        config = transformers.LlamaConfig(head_dim=head, max_position_embeddings=1 << 17, rope_parameters=parameters)
        return ROPE_INIT_FUNCTIONS["llama3"](config)[0]

    plain = {"rope_type": "default", "rope_theta": 5e5}
    scaling = {"factor": factor, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
    want = frequencies(plain | scaling | {"rope_type": "llama3", "original_max_position_embeddings": 4096})
    divisors = (5e5 ** -(torch.arange(0, head, 2) / head) / want).tolist()
    torch.testing.assert_close(frequencies(divided_rope(plain, divisors)), want, rtol=1e-5, atol=0)
    with pytest.raises(ValueError, match="Llama 3"):
        divided_rope(plain, divisors[::-1])


def test_a_gguf_file_keeps_its_own_tokenizer(smollm2, command, tmp_path):
    source, path = tmp_path / "source", tmp_path / "model.gguf"
    random_model("llama", vocab_size=49152, hidden_size=8).save_pretrained(source)
    want = transformers.AutoTokenizer.from_pretrained(smollm2)
    want.save_pretrained(source)
    assert command("quantize", source, path, "--type", "f16").returncode == 0
    folder = write_folder(str(path), tmp_path / "cache")
    got, text = transformers.AutoTokenizer.from_pretrained(folder / TOKENIZER), "In 1704,  naïve\n\n光 <|im_end|>"
    chat = [{"role": "user", "content": text}]
    assert got(text).input_ids == want(text).input_ids and got.decode(got(text).input_ids) == text
    assert got.apply_chat_template(chat) == want.apply_chat_template(chat)
    assert want.eos_token_id in transformers.GenerationConfig.from_pretrained(folder).eos_token_id


def test_sentencepiece_merges_by_score_and_starts_a_chat_with_bos(tmp_path):
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a", "b", "c", "ab", "bc", "▁a"]
    metadata = {
        # Beside a config of this architecture, `transformers` would make it a tokenizer of bytes.
        "general.architecture": "qwen2",
        **{f"qwen2.{key}_length": 8 for key in ("context", "embedding", "feed_forward")},
        "qwen2.block_count": 1,
        "qwen2.attention.head_count": 1,
        "qwen2.attention.layer_norm_rms_epsilon": 1e-5,
        "tokenizer.ggml.model": "llama",
        "tokenizer.ggml.tokens": pieces,
        "tokenizer.ggml.token_type": [2, 3, 3, *[6] * 256, *[1] * 7],
        "tokenizer.ggml.scores": [*[0.0] * 263, -2.0, -1.0, -3.0],
        "tokenizer.chat_template": "{{ messages[0].content }}",
    }
    matrices = ["attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down"]
    tensors = {f"blk.0.{stem}.weight": torch.ones(8, 8) for stem in matrices}
    tensors |= {f"{stem}_norm.weight": torch.ones(8) for stem in ("blk.0.attn", "blk.0.ffn", "output")}
    tensors |= {f"blk.0.{stem}.bias": torch.ones(8) for stem in matrices[:3]}
    path = write_gguf(tmp_path / "model.gguf", metadata, tensors | {"token_embd.weight": torch.ones(len(pieces), 8)})
    tokenizer = transformers.AutoTokenizer.from_pretrained(write_folder(str(path), tmp_path) / TOKENIZER)
    ids = tokenizer("abc abé").input_ids
    assert [pieces[id] for id in ids] == ["<s>", "▁a", "bc", "▁", "ab", "<0xC3>", "<0xA9>"]
    assert tokenizer.decode(ids, skip_special_tokens=True) == "abc abé"
    assert tokenizer.apply_chat_template([{"role": "user", "content": "abc abé"}])["input_ids"] == ids
