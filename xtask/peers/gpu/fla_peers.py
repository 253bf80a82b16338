"""Times flash-linear-attention's gated delta rule on the cases that `lowbit bench recurrent --json` printed.

It reads and prints lines like torch_peers.py, and has its method. As in lowbit's cases, the kernels normalise q and k,
work out the gates, and read and write a state for each sequence. The faster layout of the state counts.
"""

import functools
import json
import sys

import torch
from fla.ops.gated_delta_rule import chunk_gated_delta_rule, fused_recurrent_gated_delta_rule
from torch_peers import Call, microseconds, noise, on_copies

KEY_HEADS, VALUE_HEADS = 16, 32
DTYPES = {"bf16": torch.bfloat16, "f16": torch.float16, "f32": torch.float32}


def delta_rule(dtype: torch.dtype, tokens: int, sequences: int, d: int, *, values_first: bool) -> list[Call]:
    rule = functools.partial(
        fused_recurrent_gated_delta_rule if tokens == 1 else chunk_gated_delta_rule,
        A_log=torch.tensor([0.002, 0.3, 0.03, 4.0], device="cuda").log().repeat(VALUE_HEADS // 4),
        dt_bias=noise(VALUE_HEADS, dtype=torch.float32),
        use_qk_l2norm_in_kernel=True,
        use_gate_in_kernel=True,
        use_beta_sigmoid_in_kernel=True,
        output_final_state=True,
        state_v_first=values_first,
    )

    def call(*operands: torch.Tensor) -> object:
        q, k, v, g, beta, state = operands
        return rule(q, k, v, g=g, beta=beta, initial_state=state)

    shapes = [(KEY_HEADS, d), (KEY_HEADS, d), (VALUE_HEADS, d), (VALUE_HEADS,), (VALUE_HEADS,)]
    inputs = (noise(sequences, tokens, *shape, dtype=dtype) for shape in shapes)
    return on_copies(call, *inputs, noise(sequences, VALUE_HEADS, d, d, dtype=torch.float32))


def main() -> None:
    torch.manual_seed(0)
    ours = [line for line in map(json.loads, sys.stdin) if line["op"] == "delta_rule"]
    with torch.cuda.stream(torch.cuda.Stream()), torch.no_grad():
        for line in ours:
            case = {key: line[key] for key in ("op", "format", "m", "n", "k")}
            for values_first in (False, True):
                calls = delta_rule(DTYPES[line["format"]], line["m"], line["n"], line["k"], values_first=values_first)
                print(json.dumps({**case, "peer": "fla", "us": microseconds(calls)}), flush=True)


if __name__ == "__main__":
    main()
