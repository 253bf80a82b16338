"""A GGUF file's RoPE, as the `rope_parameters` of `transformers`."""

import math
from typing import Any

from lowbit.torch._transformers.gguf.keys import Keys
from lowbit.torch._transformers.gguf.names import LONG_ROPE_FACTORS, ROPE_DIVISORS, SHORT_ROPE_FACTORS

# A divisor above this keeps its pair from turning.
_STILL = 1e20


def rope_parameters(keys: Keys, context: int) -> dict[str, Any]:
    """A type of scaling that it does not know is left among the keys."""
    plain = {"rope_type": "default", "rope_theta": keys.take("rope.freq_base", 10000.0)}
    kind = keys.left.get("rope.scaling.type")
    older = keys.take_factor("rope.scale_linear")
    factor = keys.take_factor("rope.scaling.factor") if "rope.scaling.factor" in keys.left else older
    is_scaled = factor != 1 and kind != "none"
    if LONG_ROPE_FACTORS in keys.file:
        if is_scaled or kind == "yarn" or ROPE_DIVISORS in keys.file:
            raise NotImplementedError("LongRoPE together with another scaling of RoPE is not supported")
        return plain | _long_rope(keys, context)
    if kind == "yarn":
        return plain | _yarn(keys, context, factor)
    return plain | {"rope_type": "linear", "factor": factor} if is_scaled else plain


def partial(keys: Keys, parameters: dict[str, Any], head: int) -> dict[str, Any]:
    """The settings of a model that may rotate only the first channels of a head."""
    channels = keys.take("rope.dimension_count", head)
    share = channels / head
    # `transformers` multiplies it by the head again, and rounds down.
    if int(share * head) < channels:
        share = math.nextafter(share, 1)
    return {"rope_parameters": parameters | {"partial_rotary_factor": share}, "partial_rotary_factor": share}


def proportional(parameters: dict[str, Any], divisors: Any) -> dict[str, Any]:
    """The RoPE in which only the first pairs turn."""
    turning = int((divisors < _STILL).sum())
    if parameters["rope_type"] != "default" or (divisors[:turning] != 1).any():
        raise NotImplementedError(f"Gemma 4's RoPE may not be scaled, nor {ROPE_DIVISORS} do more than stop pairs")
    return parameters | {"rope_type": "proportional", "partial_rotary_factor": turning / len(divisors)}


def _yarn(keys: Keys, context: int, factor: float) -> dict[str, Any]:
    del keys.left["rope.scaling.type"]
    magnitude = keys.take_factor("rope.scaling.yarn_attn_factor", 1 + 0.1 * math.log(max(factor, 1)))
    return {
        "rope_type": "yarn",
        "factor": factor,
        "original_max_position_embeddings": keys.take("rope.scaling.original_context_length", context),
        "attention_factor": magnitude * keys.take_factor("rope.scaling.attn_factor"),
        "beta_fast": keys.take_factor("rope.scaling.yarn_beta_fast", 32),
        "beta_slow": keys.take_factor("rope.scaling.yarn_beta_slow", 1),
        "truncate": bool(keys.left.pop("rope.scaling.yarn_truncate", True)),
    }


def _long_rope(keys: Keys, context: int) -> dict[str, Any]:
    if keys.left.get("rope.scaling.type") == "longrope":
        del keys.left["rope.scaling.type"]
    original_context = keys.take("rope.scaling.original_context_length", context)
    return {
        "rope_type": "longrope",
        "factor": context / original_context,
        "original_max_position_embeddings": original_context,
        "attention_factor": keys.take_factor("rope.scaling.attn_factor"),
        "long_factor": keys.file[LONG_ROPE_FACTORS].ravel().tolist(),
        "short_factor": keys.file[SHORT_ROPE_FACTORS].ravel().tolist(),
    }
