"""Times a GGUF file in llama.cpp, as `lowbit bench model --json` does in lowbit, but without drawing tokens.

All settings are llama.cpp's defaults, apart from the room for the sequences.
"""

import argparse
import json
import random
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from statistics import median
from time import perf_counter

import llama_cpp as llama

PROMPTS, STEPS = 7, 65


class Sequences:
    """A context whose sequences are fed random tokens."""

    def __init__(self, model: llama.llama_model_p, count: int, prompt: int) -> None:
        settings = llama.llama_context_default_params()
        settings.n_seq_max = count
        settings.n_ctx = count * (prompt + 1 + STEPS)
        settings.n_batch = max(settings.n_batch, prompt)
        self.context = llama.llama_init_from_model(model, settings)
        if not self.context:
            sys.exit(f"llama.cpp has no room for {count} sequences of {prompt} tokens")
        self.vocab = llama.llama_vocab_n_tokens(llama.llama_model_get_vocab(model))
        self.batch = llama.llama_batch_init(max(count, prompt), 0, 1)
        self.lengths = [0] * count

    def clear(self) -> None:
        llama.llama_memory_clear(llama.llama_get_memory(self.context), False)
        self.lengths = [0] * len(self.lengths)

    def append(self, sequences: range, tokens: int) -> float:
        """Adds so many tokens to each of these, and gives the seconds until their next logits are on the host."""
        rows = [(sequence, offset) for sequence in sequences for offset in range(tokens)]
        self.batch.n_tokens = len(rows)
        for row, (sequence, offset) in enumerate(rows):
            self.batch.token[row] = random.randrange(self.vocab)
            self.batch.pos[row] = self.lengths[sequence] + offset
            self.batch.n_seq_id[row] = 1
            self.batch.seq_id[row][0] = sequence
            self.batch.logits[row] = offset + 1 == tokens
        for sequence in sequences:
            self.lengths[sequence] += tokens
        start = perf_counter()
        if status := llama.llama_decode(self.context, self.batch):
            sys.exit(f"llama_decode gave {status}")
        llama.llama_synchronize(self.context)
        return perf_counter() - start


@contextmanager
def sequences_of(model: llama.llama_model_p, count: int, prompt: int) -> Iterator[Sequences]:
    sequences = Sequences(model, count, prompt)
    yield sequences
    llama.llama_batch_free(sequences.batch)
    llama.llama_free(sequences.context)


def time_case(model: llama.llama_model_p, op: str, m: int, cached: int) -> float:
    """The median seconds. A first round, which captures graphs, is not counted."""
    times = []
    if op == "prefill":
        with sequences_of(model, 1, m) as sequences:
            for _ in range(1 + PROMPTS):
                sequences.clear()
                times.append(sequences.append(range(1), m))
    else:
        with sequences_of(model, m, cached) as sequences:
            for sequence in range(m):
                sequences.append(range(sequence, sequence + 1), cached)
            times = [sequences.append(range(m), 1) for _ in range(1 + STEPS)]
    return median(times[1:])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Standard input has lowbit's lines for the file.")
    parser.add_argument("file", type=Path)
    file = parser.parse_args().file
    random.seed(0)
    llama._logger.set_verbose(False)
    llama.llama_backend_init()
    if not llama.llama_supports_gpu_offload():
        sys.exit("this build of llama.cpp finds no GPU")
    model = llama.llama_model_load_from_file(bytes(file), llama.llama_model_default_params())
    if not model:
        sys.exit(f"llama.cpp cannot load {file}")
    for line in map(json.loads, sys.stdin):
        seconds = time_case(model, line["op"], line["m"], line["cached"])
        case = {key: line[key] for key in ("op", "model", "m", "cached")}
        print(json.dumps({"peer": "llama.cpp", **case, "us": seconds * 1e6}), flush=True)


if __name__ == "__main__":
    main()
