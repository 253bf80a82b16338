"""The recurrent ops compute what `transformers` does, and each keyword reaches its op."""

from collections.abc import Callable
from typing import Any

import pytest

import lowbit

torch = pytest.importorskip("torch")
qwen = pytest.importorskip("transformers.models.qwen3_5.modeling_qwen3_5")

Error = Callable[[Any, Any], float]


@pytest.fixture(autouse=True)
def seeded() -> None:
    torch.manual_seed(0)


def test_delta_rule(device: str, error: Error) -> None:
    q, k, v = torch.randn(12, 2, 16), torch.randn(12, 2, 16), torch.randn(12, 4, 24)
    g, beta, a, dt_bias = torch.randn(12, 4), torch.randn(12, 4), -torch.rand(4), torch.randn(4)
    log_decay = a * torch.nn.functional.softplus(g + dt_bias)
    operands = q.repeat_interleave(2, 1), k.repeat_interleave(2, 1), v, log_decay, beta.sigmoid()
    want, want_state = qwen.torch_recurrent_gated_delta_rule(
        *(x[None, 2:11] for x in operands), output_final_state=True, use_qk_l2norm_in_kernel=True
    )

    state, slots, starts = torch.zeros(3, 4, 24, 16), torch.tensor([-1, 2]), torch.tensor([0, 2, 11])
    settings: dict[str, Any] = {"l2_norm": True, "device": device}
    got = lowbit.delta_rule(q, k, v, g, beta, state, slots, starts=starts, a=a, dt_bias=dt_bias, **settings)
    assert error(got[2:11], want[0]) < 1e-5 and not got[:2].any() and not got[11].any()
    assert error(state[2], want_state[0].mT) < 1e-5 and not state[:2].any()

    tiled = [0, 2, 1, 3]
    own = q[2:11], k[2:11], *(x[2:11, tiled] for x in operands[2:])
    got = lowbit.delta_rule(*own, state, torch.tensor([0]), tiled_heads=True, scale=0.5, **settings)
    assert error(got, 2 * want[0][:, tiled]) < 1e-5

    with pytest.raises(ValueError, match="both a and dt_bias"):
        lowbit.delta_rule(q, k, v, g, beta, state, slots, a=a)
    with pytest.raises(IndexError, match="slot of a recurrent state"):
        lowbit.delta_rule(*own, state, torch.tensor([2**32]), device=device)
    with pytest.raises(IndexError, match="start of a sequence"):
        lowbit.delta_rule(q, k, v, g, beta, state, slots, starts=starts, max_tokens=8, device=device)


def test_short_conv(device: str, error: Error) -> None:
    (x, before, after), weight, bias = torch.randn(3, 7, 10), torch.randn(10, 3), torch.randn(10)
    want = after * qwen.causal_conv1d_fn((before * x).T[None], weight, bias, "silu")[0].T
    state, slot = torch.zeros(2, 2, 10), torch.tensor([1])
    settings: dict[str, Any] = {"bias": bias, "silu": True, "device": device}
    parts = [
        lowbit.short_conv(x[at], weight, state, slot, input_gate=before[at], output_gate=after[at], **settings)
        for at in (slice(6), slice(6, 7))
    ]
    assert error(torch.cat(parts), want) < 1e-5


@pytest.mark.parametrize("activation", ["silu", "sigmoid"])
def test_gated_rms_norm(device: str, error: Error, activation: str) -> None:
    (x, gate), norm = torch.randn(2, 5, 3, 16), qwen.Qwen3_5RMSNormGated(16, eps=0.1)
    norm.activation, norm.weight.data = activation, torch.randn(16)
    got = lowbit.gated_rms_norm(x, gate, norm.weight.data, 0.1, activation=activation, device=device)
    assert error(got, norm(x, gate)) < 1e-5
    with pytest.raises(ValueError, match="not silu or sigmoid"):
        lowbit.gated_rms_norm(x, gate, activation="relu")
