"""Starts vLLM for each job of a JSON file, one after another, and writes what they gave to a second file."""

import json
import sys
import traceback
from pathlib import Path

TOKENS = 3
ALTERNATIVES = 5


def describe(model):
    """In a worker: the class of each module that is lowbit's."""
    modules = model.named_modules(remove_duplicate=False)
    return [type(module).__name__ for _, module in modules if type(module).__module__.startswith("lowbit")]


def has_one_copy(model):
    """In a worker: whether the embedding and the head hold the same weight, packed or dense."""
    from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding

    ends = [module for module in model.modules() if isinstance(module, VocabParallelEmbedding)]
    return len({getattr(module, "packed", module.weight) for module in ends}) == 1


def run(prompts, **arguments):
    """Without prompts, it only works out the configuration."""
    from vllm import LLM, EngineArgs, SamplingParams

    if not prompts:
        config = EngineArgs(**arguments).create_engine_config()
        return {"quantization": config.model_config.quantization, "load_format": config.load_config.load_format}
    small = {"max_model_len": 128, "max_num_seqs": 4, "max_num_batched_tokens": 128, "kv_cache_memory_bytes": 1 << 27}
    llm = LLM(**small | {"dtype": "float32", "enforce_eager": True} | arguments)
    try:
        sampling = SamplingParams(temperature=0, max_tokens=TOKENS, logprobs=ALTERNATIVES, ignore_eos=True)
        replies = llm.generate([{"prompt_token_ids": ids} for ids in prompts], sampling, use_tqdm=False)
        # Each is a prompt, and the log-probability and the text of each of the likeliest tokens after it.
        steps = []
        for prompt, reply in zip(prompts, replies, strict=True):
            output = reply.outputs[0]
            for index, best in enumerate(output.logprobs):
                tokens = sorted(((token.logprob, token.decoded_token) for token in best.values()), reverse=True)
                steps.append(([*prompt, *output.token_ids[:index]], tokens[:ALTERNATIVES]))
        imported = [name for name in sys.modules if name.startswith("lowbit")]
        ranks, ties = llm.apply_model(describe), llm.apply_model(has_one_copy)
        return {"steps": steps, "ranks": ranks, "ties": ties, "imported": imported}
    finally:
        llm.llm_engine.engine_core.shutdown()


def let_the_cpu_build_load_graphs():
    """vLLM calls a method on a loaded graph that only its backend for GPUs has, and so would compile again."""
    import torch

    load = torch.compiler.load_compiled_function

    def load_with_method(*arguments, **keywords):
        loaded = load(*arguments, **keywords)
        vars(loaded._artifacts.compiled_fn).setdefault("finalize_loading", lambda config: None)
        return loaded

    torch.compiler.load_compiled_function = load_with_method


def main(jobs, out):
    let_the_cpu_build_load_graphs()
    results = {}
    for name, job in json.loads(Path(jobs).read_text()).items():
        try:
            results[name] = run(**job)
        except Exception:  # noqa: BLE001
            results[name] = {"error": traceback.format_exc()}
        from vllm.distributed import cleanup_dist_env_and_memory

        cleanup_dist_env_and_memory()
    Path(out).write_text(json.dumps(results))


if __name__ == "__main__":
    main(*sys.argv[1:])
