"""The fused all-reduce between two processes. The second runs this file as a program."""

import subprocess
import sys
from typing import IO

import numpy as np
import pytest

import lowbit


def rank(number: int, device: str, source: IO[bytes], sink: IO[bytes]) -> None:
    def exchange(own: bytes) -> bytes:
        sink.write(own)
        sink.flush()
        return source.read(len(own))

    link = lowbit.Link(device, 3, 256)
    link.join(exchange(link.handle))
    rng = np.random.default_rng(0)
    weight = lowbit.quantize(rng.standard_normal((16, 256), np.float32), "q8_0", device)
    for tokens in [3, 1, 2]:
        *parts, residual = rng.standard_normal((3, tokens, 256), np.float32)
        sums = np.empty((2, tokens, 256), np.float32)
        fused = lowbit.Producer.add_rms_norm(residual, sums[0]).summed_over(link)
        separate = lowbit.Producer.add_rms_norm(residual, sums[1])
        total = parts[0] + parts[1]
        assert np.array_equal(fused(parts[number], device=device), separate(total, device=device))
        assert np.array_equal(sums[0], sums[1])
        got = lowbit.linear(parts[number], weight, producer=fused)
        assert np.array_equal(got, lowbit.linear(total, weight, producer=separate))

    with pytest.raises(ValueError, match="the link is on"):
        fused(parts[number])
    with pytest.raises(RuntimeError, match="the link is broken"):
        lowbit.Producer.rms_norm().summed_over(link)(np.ones((1, 128 << number), np.float32), device=device)
    # Neither ends while the other may write to it.
    exchange(b".")


@pytest.fixture
def gpu(device: str) -> str:
    if device == "cpu":
        pytest.skip("links are between GPUs")
    return device


def test_two_processes_give_the_bits_of_the_separate_steps(gpu: str) -> None:
    with subprocess.Popen([sys.executable, __file__, gpu], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as second:
        assert second.stdin and second.stdout
        rank(0, gpu, second.stdout, second.stdin)
    assert second.returncode == 0


def test_refusals(gpu: str) -> None:
    with pytest.raises(NotImplementedError, match="links"):
        lowbit.Link("cpu", 1, 8)
    with pytest.raises(ValueError, match="patience is -1"):
        lowbit.Link(gpu, 1, 8, -1)
    link = lowbit.Link(gpu, 1, 8)
    with pytest.raises(ValueError, match="has not joined"):
        lowbit.Producer.rms_norm().summed_over(link)
    with pytest.raises(ValueError, match="only the norm"):
        lowbit.Producer.silu_mul(np.ones(8)).summed_over(link)
    for handle, cause in [(b"", "128 bytes, not 0"), (link.handle, "from this process"), (link.handle, "already")]:
        with pytest.raises(ValueError, match=cause):
            link.join(handle)


if __name__ == "__main__":
    rank(1, sys.argv[1], sys.stdin.buffer, sys.stdout.buffer)
