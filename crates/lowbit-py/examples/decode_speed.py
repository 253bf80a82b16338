"""Times `generate` with a static cache on a GPU: a quantized model, beside the same in bf16.

    python decode_speed.py [MODEL] [--format q4_k_m] [--tokens 256]

With no MODEL, the weights are random, in Llama-3-8B's shapes. Each model loads and compiles in a process of its own.
They are then timed one after another, over whole calls of `generate` with a prompt of 32 tokens.
"""

import argparse
import multiprocessing
import statistics
import time
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import torch
import transformers
from torch._dynamo.utils import counters

from lowbit.torch import LowbitConfig

LLAMA_3_8B = {
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 8192,
}
PROMPT_TOKENS = 32
# The first call compiles, and the second records the CUDA graph.
WARM_UPS = 2
RUNS = 5


def load(name: str | None, format: str | None, attention: str) -> Any:
    settings = {
        "quantization_config": LowbitConfig(format) if format else None,
        "device_map": "cuda",
        "dtype": torch.bfloat16,
        "attn_implementation": attention,
    }
    if name is not None:
        return transformers.AutoModelForCausalLM.from_pretrained(name, **settings)
    config = transformers.LlamaConfig(**LLAMA_3_8B)
    torch.manual_seed(0)
    with torch.device("cuda"):
        dense = transformers.AutoModelForCausalLM.from_config(
            config, dtype=torch.bfloat16, attn_implementation=attention
        )
    if format is None:
        return dense.eval()
    return transformers.LlamaForCausalLM.from_pretrained(None, config=config, state_dict=dense.state_dict(), **settings)


def measure(
    name: str | None, format: str | None, attention: str, tokens: int, ready: Any, turn: Any
) -> tuple[float, str]:
    """The median of the milliseconds for a token, and a line about the run."""
    try:
        model = load(name, format, attention)
        prompt = torch.arange(100, 100 + PROMPT_TOKENS, device="cuda")[None]
        model.generation_config.eos_token_id = None

        def milliseconds() -> float:
            start = time.perf_counter()
            out = model.generate(
                prompt,
                attention_mask=torch.ones_like(prompt),
                max_new_tokens=tokens,
                do_sample=False,
                cache_implementation="static",
            )
            torch.cuda.synchronize()
            return (time.perf_counter() - start) * 1e3 / (out.shape[1] - PROMPT_TOKENS)

        for _ in range(WARM_UPS):
            milliseconds()
    finally:
        ready.wait()
    with turn:
        times = [milliseconds() for _ in range(RUNS)]
    line = (
        f"{format or 'bf16':>8}, {attention:>6} attention: {statistics.median(times):.2f} ms a token"
        f" ({min(times):.2f} to {max(times):.2f}), {model.get_memory_footprint() / 2**30:.1f} GiB;"
        f" graphs {counters['stats']['unique_graphs']}, breaks {sum(counters['graph_break'].values())},"
        f" not captured {counters['inductor']['cudagraph_skips']}"
    )
    return statistics.median(times), line


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", nargs="?")
    parser.add_argument("--format", default="q4_k_m")
    parser.add_argument("--tokens", type=int, default=256)
    arguments = parser.parse_args()

    variants = [(None, "sdpa"), (None, "lowbit"), (arguments.format, "lowbit")]
    context = multiprocessing.get_context("spawn")
    with context.Manager() as manager, ProcessPoolExecutor(len(variants), context) as pool:
        ready, turn = manager.Barrier(len(variants)), manager.Lock()
        jobs = [pool.submit(measure, arguments.model, *variant, arguments.tokens, ready, turn) for variant in variants]
        times, lines = zip(*(job.result() for job in jobs), strict=True)
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, transformers {transformers.__version__}")
    print(*lines, sep="\n")
    print(
        f"{times[0] / times[2]:.2f} times as fast as bf16 with sdpa, and {times[1] / times[2]:.2f} with lowbit's attention"
    )


if __name__ == "__main__":
    main()
