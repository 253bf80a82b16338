"""Writes a GGUF file of random weights, in a real model's shapes and in the formats of q4_k_m."""

import argparse
from collections.abc import Iterator
from dataclasses import dataclass
from math import prod
from pathlib import Path

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Format
from numpy.typing import NDArray

HEADS, HEAD_SIZE, TOP_K = 32, 128, 8
# A tensor repeats so many blocks. It is a prime, so that rows and experts differ.
DISTINCT_BLOCKS = 65_521
# Where a block has an f16 scale, and the value that centres its weights with a deviation near 0.004.
SCALES = {Format.Q4_K: {0: 1.6e-5, 2: 1.2e-4}, Format.Q6_K: {208: 3e-6}}
# Beside so large an embedding the layers add little. Otherwise all tokens would grow alike, and meet the same experts.
EMBEDDING_GAIN = 300


@dataclass(frozen=True)
class Model:
    architecture: str
    layers: int
    width: int
    kv_heads: int
    ffn_width: int
    vocab: int
    experts: int = 0


MODELS = {
    "Llama-3-8B": Model("llama", layers=32, width=4096, kv_heads=8, ffn_width=14336, vocab=128_256),
    "Qwen3-30B-A3B": Model("qwen3moe", layers=48, width=2048, kv_heads=4, ffn_width=768, vocab=151_936, experts=128),
}

Tensor = tuple[str, Format, tuple[int, ...]]


def tensors(model: Model) -> Iterator[Tensor]:
    yield "token_embd", Format.Q4_K, (model.vocab, model.width)
    yield "output_norm", Format.F32, (model.width,)
    yield "output", Format.Q6_K, (model.vocab, model.width)
    for layer in range(model.layers):
        for stem, kind, shape in layer_tensors(model, layer):
            yield f"blk.{layer}.{stem}", kind, shape


def layer_tensors(model: Model, layer: int) -> Iterator[Tensor]:
    eighth = model.layers // 8
    gets_more_bits = not eighth <= layer < model.layers - eighth or (layer - eighth) % 3 == 2
    sensitive = Format.Q6_K if gets_more_bits else Format.Q4_K
    yield "attn_norm", Format.F32, (model.width,)
    yield "attn_q", Format.Q4_K, (HEADS * HEAD_SIZE, model.width)
    yield "attn_k", Format.Q4_K, (model.kv_heads * HEAD_SIZE, model.width)
    yield "attn_v", sensitive, (model.kv_heads * HEAD_SIZE, model.width)
    yield "attn_output", Format.Q4_K, (model.width, HEADS * HEAD_SIZE)
    yield "ffn_norm", Format.F32, (model.width,)
    if not model.experts:
        yield "ffn_gate", Format.Q4_K, (model.ffn_width, model.width)
        yield "ffn_up", Format.Q4_K, (model.ffn_width, model.width)
        yield "ffn_down", sensitive, (model.width, model.ffn_width)
        return
    yield "attn_q_norm", Format.F32, (HEAD_SIZE,)
    yield "attn_k_norm", Format.F32, (HEAD_SIZE,)
    yield "ffn_gate_inp", Format.F32, (model.experts, model.width)
    yield "ffn_gate_exps", Format.Q4_K, (model.experts, model.ffn_width, model.width)
    yield "ffn_up_exps", Format.Q4_K, (model.experts, model.ffn_width, model.width)
    yield "ffn_down_exps", sensitive, (model.experts, model.width, model.ffn_width)


def contents(name: str, kind: Format, shape: tuple[int, ...], random: np.random.Generator) -> NDArray[np.generic]:
    if name.endswith("norm"):
        return np.ones(shape, np.float32)
    if kind == Format.F32:
        return random.uniform(-0.007, 0.007, shape).astype(np.float32)
    block_len, block_bytes = gguf.GGML_QUANT_SIZES[kind]
    count = prod(shape) // block_len
    blocks = random.integers(1 << 16, size=(min(count, DISTINCT_BLOCKS), block_bytes // 2), dtype=np.uint16)
    for offset, scale in SCALES[kind].items():
        blocks.view(np.float16)[:, offset // 2] = scale * (EMBEDDING_GAIN if name == "token_embd" else 1)
    return np.resize(blocks, (count, block_bytes // 2))


def describe(writer: gguf.GGUFWriter, model: Model) -> None:
    writer.add_block_count(model.layers)
    writer.add_context_length(8192)
    writer.add_embedding_length(model.width)
    writer.add_feed_forward_length(model.ffn_width)
    writer.add_head_count(HEADS)
    writer.add_head_count_kv(model.kv_heads)
    writer.add_key_length(HEAD_SIZE)
    writer.add_value_length(HEAD_SIZE)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_rope_freq_base(500_000)
    if model.experts:
        writer.add_expert_count(model.experts)
        writer.add_expert_used_count(TOP_K)
        writer.add_expert_feed_forward_length(model.ffn_width)


def add_tokenizer(writer: gguf.GGUFWriter, vocab: int) -> None:
    """A byte-level BPE with as many merges as a real one, so that it takes as long to load."""
    # The characters that stand for the 256 bytes.
    alphabet = [chr(code) for code in range(33, 324) if not 127 <= code <= 160 and code != 173]
    pairs = [(first, second) for first in alphabet for second in alphabet]
    triples = [(first + second, third) for first, second in pairs[: vocab // 256] for third in alphabet]
    merges = (pairs + triples)[: vocab - 257]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("qwen2")
    writer.add_token_list([*alphabet, *map("".join, merges), "<|endoftext|>"])
    writer.add_token_merges([" ".join(merge) for merge in merges])
    writer.add_token_types([gguf.TokenType.NORMAL] * (vocab - 1) + [gguf.TokenType.CONTROL])
    writer.add_bos_token_id(vocab - 1)
    writer.add_eos_token_id(vocab - 1)


def write(model: Model, path: Path) -> None:
    """The file appears once it is whole."""
    partial = path.with_suffix(".partial")
    writer = gguf.GGUFWriter(partial, model.architecture)
    describe(writer, model)
    add_tokenizer(writer, model.vocab)
    for name, kind, shape in tensors(model):
        size = prod(gguf.quant_shape_to_byte_shape(shape, kind))
        writer.add_tensor_info(f"{name}.weight", shape, np.dtype(np.float32), size, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    random = np.random.default_rng(0)
    for tensor in tensors(model):
        writer.write_tensor_data(contents(*tensor, random))
    writer.close()
    partial.replace(path)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=MODELS)
    parser.add_argument("out", type=Path)
    args = parser.parse_args()
    write(MODELS[args.model], args.out)
