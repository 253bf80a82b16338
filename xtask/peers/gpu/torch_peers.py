"""Times PyTorch's kernels, and Humming's if it is installed, on the cases that `lowbit bench --json` printed.

It reads those lines from standard input, and prints one like them for each peer that has the case. The method is
lowbit's: the median replay of a graph of many calls, which go round enough copies that no cache holds them.
"""

import copy
import functools
import importlib.util
import itertools
import json
import math
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

COLD_BYTES = 200 << 20
HEADS, KV_HEADS = 32, 8

Call = Callable[[], object]
# A peer's name, and its call on each copy of the operands.
Peers = Iterator[tuple[str, list[Call]]]


def noise(*shape: int, dtype: torch.dtype = torch.bfloat16) -> torch.Tensor:
    return torch.randn(shape, device="cuda", dtype=dtype)


def on_copies(call: Callable[..., object], *tensors: torch.Tensor) -> list[Call]:
    copies = math.ceil(COLD_BYTES / sum(tensor.nbytes for tensor in tensors))
    return [functools.partial(call, *(tensor.clone() for tensor in tensors)) for _ in range(copies)]


def median_microseconds(work: Call, rounds: int) -> float:
    events = [torch.cuda.Event(enable_timing=True) for _ in range(rounds + 1)]
    for event in events:
        work()
        event.record()
    torch.cuda.synchronize()
    return statistics.median(1e3 * start.elapsed_time(end) for start, end in itertools.pairwise(events))


def microseconds(calls: list[Call]) -> float:
    once = median_microseconds(calls[0], 1)
    calls = calls * math.ceil(1500 / once / len(calls))
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin()
    for call in calls:
        call()
    graph.capture_end()
    time.sleep(min(once * 5e-4, 0.1))
    return median_microseconds(graph.replay, 11) / len(calls)


@functools.lru_cache(maxsize=1)
def humming_layers(op: str, n: int, k: int) -> list[Any]:
    from humming.layer import HummingLayer

    mxfp4 = {"dtype": "float4e2m1", "group_size": 32, "scale_dtype": "float8e8m0"}
    layer = HummingLayer(
        shape_n=n,
        shape_k=k,
        weight_config=mxfp4 if op == "linear_a4" else {"dtype": "int4", "group_size": 128},
        input_config={"dtype": "float8e4m3"} if op == "linear_a8" else {},
        torch_dtype=torch.bfloat16,
        pad_n_to_multiple=256,
    ).cuda()
    layer.load_from_unquantized(noise(n, k))
    layer.transform()
    return [copy.deepcopy(layer) for _ in range(math.ceil(2 * COLD_BYTES / (n * k)))]


def linear(op: str, m: int, n: int, k: int) -> Peers:
    x = noise(m, k)
    if op != "linear_a8":
        yield "cublas", on_copies(functools.partial(functional.linear, x), noise(n, k))
    if importlib.util.find_spec("humming"):
        from humming.tune import get_heuristics_config

        layers = humming_layers(op, n, k)
        # Left to itself, a layer would first compile its kernels for every other M.
        tiling = next(row for low, high, row in get_heuristics_config(layers[0].humming_config) if low < m <= high)
        yield "humming", [functools.partial(layer, x, tuning_config=json.dumps(tiling)) for layer in layers]


def linear_fp8(_: str, m: int, n: int, k: int) -> Peers:
    """The activations come encoded already, with a scale for each 128. `_scaled_mm` takes tokens in fours."""
    m = -(-m // 4) * 4
    x, x_scales = noise(m, k).to(torch.float8_e4m3fn), torch.rand(k // 128, m, device="cuda").T

    def call(weight: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
        return torch._scaled_mm(x, weight.T, x_scales, scales.T, out_dtype=torch.bfloat16)

    yield "pytorch", on_copies(call, noise(n, k).to(x.dtype), torch.rand(n // 128, k // 128, device="cuda"))


# The sequences, heads and KV heads of each of attention's shapes, and whether it is causal.
ATTENTION = {
    "attention": (1, HEADS, KV_HEADS, True),
    "mha": (1, 24, 24, False),
    "gqa": (1, 16, 2, True),
    "batch": (64, HEADS, KV_HEADS, True),
}
CUDNN_MAX_HEAD_SIZE = 256


def attention(op: str, m: int, n: int, d: int) -> Peers:
    batch, heads, kv_heads, causal = ATTENTION[op]

    def call(*qkv: torch.Tensor) -> torch.Tensor:
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
            return functional.scaled_dot_product_attention(*qkv, is_causal=causal and m > 1, enable_gqa=True)

    if d <= CUDNN_MAX_HEAD_SIZE:
        cache = (batch, kv_heads, n, d)
        yield "cudnn", on_copies(call, noise(batch, heads, m, d), noise(*cache), noise(*cache))


def linear_attention(_: str, m: int, __: int, d: int) -> Peers:
    def chunked(size: int, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
        q, k, v = (x.unflatten(1, (-1, size)) for x in (functional.elu(q) + 1, functional.elu(k) + 1, v))
        weights, states, sums = (q @ k.mT).tril(), k.mT @ v, k.sum(2).unsqueeze(3)
        states, sums = states.cumsum(1) - states, sums.cumsum(1) - sums
        return (q @ states + weights @ v) / (q @ sums + weights.sum(3, keepdim=True))

    for size in (size for size in (64, 128, 256) if m % size == 0):
        yield "pytorch", on_copies(functools.partial(chunked, size), *(noise(HEADS, m, d) for _ in "qkv"))


def rows(op: str, m: int, n: int, _: int) -> Peers:
    gain = noise(n)
    call = (lambda x: functional.rms_norm(x, (n,), gain, 1e-6)) if op == "rms_norm" else (lambda x: x.softmax(1))
    yield "pytorch", on_copies(call, noise(m, n))


MAPS: dict[str, Callable[[torch.Tensor, torch.Tensor], object]] = {
    "copy": lambda a, b: b.copy_(a),
    "transpose": lambda a, _: a.T.contiguous(),
    "exp": lambda a, _: a.exp(),
    "tanh": lambda a, _: a.tanh(),
    "silu": lambda a, _: functional.silu(a),
    "add": torch.add,
    "bias_relu": lambda a, b: (a + b[0]).relu_(),
    "sum_rows": lambda a, _: a.sum(1, dtype=torch.float32),
    "sum_columns": lambda a, _: a.sum(0, dtype=torch.float32),
    "sum": lambda a, _: a.sum(dtype=torch.float32),
    "max_rows": lambda a, _: a.amax(1),
}


def elementwise(op: str, m: int, n: int, _: int) -> Peers:
    yield "pytorch", [functools.partial(MAPS[op], noise(m, n), noise(m, n))]


def adamw(_: str, __: int, n: int, ___: int) -> Peers:
    weights = torch.nn.Parameter(noise(n, dtype=torch.float32))
    weights.grad = torch.randn_like(weights)
    yield "pytorch", [torch.optim.AdamW([weights], fused=True, capturable=True).step]


def matmul(op: str, m: int, n: int, k: int) -> Peers:
    a = noise(k, m).T if op == "matmul_tn" else noise(m, k)
    b = noise(n, k).T if op in ("matmul_nt", "matmul_bias") else noise(k, n)
    call = functools.partial(torch.addmm, noise(n)) if op == "matmul_bias" else torch.mm
    yield "pytorch", [functools.partial(call, a, b)]


def conv(op: str, m: int, channels: int, _: int) -> Peers:
    side = 56 * 64 // channels
    order = torch.channels_last if op == "conv_nhwc" else torch.contiguous_format
    x, weight = noise(m // side**2, channels, side, side), noise(channels, channels, 3, 3)
    x, weight = x.contiguous(memory_format=order), weight.contiguous(memory_format=order)
    yield "cudnn", [functools.partial(functional.conv2d, x, weight, padding=1)]


OPS: dict[str, Callable[[str, int, int, int], Peers]] = {
    **dict.fromkeys(("linear", "linear_a4", "linear_a8"), linear),
    **dict.fromkeys(("rms_norm", "softmax"), rows),
    **dict.fromkeys(MAPS, elementwise),
    **dict.fromkeys(("matmul_nt", "matmul_bias", "matmul_nn", "matmul_tn"), matmul),
    **dict.fromkeys(("conv_nhwc", "conv_nchw"), conv),
    **dict.fromkeys(ATTENTION, attention),
    "linear_fp8": linear_fp8,
    "linear_attention": linear_attention,
    "adamw": adamw,
}


def main() -> None:
    torch.manual_seed(0)
    torch.backends.cudnn.benchmark = True
    ours = [line for line in map(json.loads, sys.stdin) if line["op"] in OPS]
    # The peers of a matmul do not depend on our weight's format, so those are held against q4_k's lines alone.
    ours = [line for line in ours if line["op"] != "linear" or line["format"] == "q4_k"]
    keys = ("op", "format", "m", "n", "k")
    with torch.cuda.stream(torch.cuda.Stream()):
        # A case has a line for each kind of activations.
        for case in dict.fromkeys(tuple(line[key] for key in keys) for line in ours):
            for peer, calls in OPS[case[0]](case[0], *case[2:]):
                named = dict(zip(keys, case, strict=True))
                print(json.dumps({**named, "peer": peer, "us": microseconds(calls)}), flush=True)


if __name__ == "__main__":
    main()
