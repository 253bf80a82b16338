"""Llama 3's scaling of RoPE, from the divisors that a GGUF file holds in its place."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

# Only its ratios to the two frequency factors matter, so Llama 3's own serves any model.
_ORIGINAL_CONTEXT = 8192


def divided_rope(parameters: Mapping[str, Any], divisors: Sequence[float]) -> dict[str, Any]:
    """The `rope_parameters` with which each frequency is divided by its one of `divisors`.

    Llama 3 divides the low frequencies by `factor` and keeps the high ones. Between them it blends the two, linearly in
    the turns that a frequency makes over the original context. So a line through the blended ones gives the settings.
    """
    wanted = np.asarray(divisors, float)
    if (wanted == 1).all():
        return dict(parameters)
    refusal = ValueError("the model's RoPE divisors are not those of Llama 3's scaling, the only ones that vLLM has")
    factor = wanted.max()
    if parameters["rope_type"] not in ("default", "llama3") or factor <= 1 or wanted.min() <= 0:
        raise refusal
    turns = _ORIGINAL_CONTEXT / (2 * np.pi) / parameters["rope_theta"] ** (np.arange(len(wanted)) / len(wanted))
    kept = (factor / wanted - 1) / (factor - 1)
    is_blended = (kept > 1e-5) & (kept < 1 - 1e-5)
    if is_blended.sum() < 2:
        raise refusal
    width, low = np.polyfit(kept[is_blended], turns[is_blended], 1)
    if low <= 0 or not np.allclose(np.clip((turns - low) / width, 0, 1), kept, atol=1e-4):
        raise refusal
    return {
        **parameters,
        "rope_type": "llama3",
        "factor": float(factor),
        "low_freq_factor": float(low),
        "high_freq_factor": float(low + width),
        "original_max_position_embeddings": _ORIGINAL_CONTEXT,
    }
