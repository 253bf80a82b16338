"""Each keyword reaches its op. The ops themselves are held to their bounds by `lowbit check`."""

import copy
import functools
import math

import numpy as np
import pytest

import lowbit


def softmax(x):
    x = np.exp(x - x.max(-1, keepdims=True))
    return x / x.sum(-1, keepdims=True)


def silu(x):
    return x / (1 + np.exp(-x))


@pytest.fixture
def normal(rng):
    return lambda *shape: rng.standard_normal(shape, np.float32)


@pytest.mark.parametrize(("activations", "bound"), [("native", 5e-3), ("INT8", 1.2e-2)])
def test_linear(device, normal, error, activations, bound):
    weight = lowbit.quantize(normal(40, 256), "q4_k", device)
    x, bias = normal(2, 3, 256).astype(np.float16), 10 * normal(40)
    y = lowbit.linear(x, weight, bias, activations)
    assert y.dtype == np.float16 and error(y, x.astype(float) @ weight.dequantize().T + bias) < bound
    assert {lowbit.linear(x, weight, dtype=t).dtype for t in ("f32", "float32", np.float32)} == {np.dtype("f4")}
    assert lowbit.linear(x[:0], weight).shape == (0, 3, 40)


def test_a_rotation_comes_before_the_product(device, normal, error):
    weight, x, scales, theta = (
        lowbit.quantize(normal(8, 128), "int4", device),
        normal(3, 128),
        normal(128),
        normal(1, 64),
    )
    rotation = lowbit.Rotation(scales, np.arange(128, dtype=np.int16)[None], theta, device=device)
    with pytest.raises(ValueError, match="krot"):
        lowbit.Rotation(scales, np.arange(128, dtype=np.int16)[None], theta.T)
    turned = ((x * scales).view("c8") * np.exp(-1j * theta.astype(float))).view(float)
    assert error(lowbit.linear(x, weight, None, "native", rotation=rotation), turned @ weight.dequantize().T) < 5e-3
    experts = lowbit.Experts.from_blocks(weight.to_blocks(), weight.format, (1, *weight.shape), device)
    y = lowbit.expert_linear(x, experts, np.zeros((len(x), 1), np.int32), activations="native", rotation=rotation)
    assert error(y[:, 0], turned @ weight.dequantize().T) < 5e-3


@pytest.mark.parametrize(("rule", "scale", "code"), [("rounded", 128, 6), ("floor", 127, 7)])
def test_mxfp4_encode(device, rule, scale, code):
    codes, scales = lowbit.mxfp4_encode(np.tile(np.float32([7.5, 0]), (2, 32)), rule, device)
    assert (codes.tolist(), scales.tolist()) == ([[code] * 32] * 2, [[scale] * 2] * 2)


def test_mxfp4_scales_in_aiters_order(device, normal, rng):
    x = np.ldexp(normal(3, 13, 11, 32), rng.integers(-90, 90, (3, 13, 11, 1))).reshape(3, 13, 352)
    (codes, plain), shuffled = (lowbit.mxfp4_encode(x, device=device, shuffle=shuffle) for shuffle in (False, True))
    padded = np.pad(plain.reshape(39, 11), [(0, 217), (0, 5)], constant_values=127)
    want = padded.reshape(8, 2, 16, 2, 2, 4).transpose(0, 3, 5, 2, 4, 1).reshape(256, 16)
    assert (shuffled[0].tolist(), shuffled[1].tolist()) == (codes.tolist(), want.tolist())


@pytest.mark.parametrize("dtype", ["u1", "i2", "i4", "u4", "i8"])
def test_embedding(device, normal, dtype):
    weight, ids = lowbit.quantize(normal(9, 64), "q8_0", device), np.array([[8, 0, 1], [3, 3, 2]], dtype).T
    assert np.array_equal(lowbit.embedding(ids, weight), weight.dequantize()[ids])


@pytest.mark.parametrize("bad", [9, -1, 2**32 + 1, -(2**32)])
def test_an_id_out_of_range_raises(device, normal, bad):
    weight = lowbit.quantize(normal(9, 64), "q8_0", device)
    with pytest.raises(IndexError, match="out of range"):
        lowbit.embedding(np.array([0, bad]), weight)
    assert lowbit.embedding(np.array(1), weight).shape == (64,)


def test_a_mixture_of_experts(device, normal, error):
    gate, up = (lowbit.quantize(normal(4 * 16, 64) / 8, "q8_0") for _ in range(2))
    experts = lowbit.Experts.from_blocks(gate.to_blocks(), "q8_0", (4, 16, 64), device, up=up.to_blocks())
    x, logits = normal(5, 64), normal(5, 4)
    ids, weights = lowbit.route(logits, 2, renormalize=True, device=device)
    assert np.array_equal(ids, np.argsort(-logits)[:, :2])
    assert error(weights, softmax(np.take_along_axis(logits, ids, 1))) < 1e-5
    gated, plain = (np.einsum("tk,tenk->ten", x, w.dequantize().reshape(4, 16, 64)[ids]) for w in (gate, up))
    outputs = lowbit.expert_linear(x, experts, ids, activations="native")
    assert error(outputs, silu(gated) * plain) < 1e-2
    assert error(lowbit.combine(outputs, weights, device=device), np.einsum("ten,te->tn", outputs, weights)) < 1e-5


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def test_absent_experts_are_skipped(device, normal):
    experts, x = lowbit.quantize(normal(2, 8, 32), "q8_0", device), normal(1, 32)
    ids, out = np.array([[-1, 1, 2]], np.int32), np.full((1, 3, 8), 7, np.float32)
    lowbit.expert_linear(x, experts, ids, skip_absent=True, out=out)
    assert (out[:, ::2] == 7).all() and (out[:, 1:2] == lowbit.expert_linear(x, experts, ids[:, 1:2])).all()
    with pytest.raises(ValueError, match="needs out"):
        lowbit.expert_linear(x, experts, ids, skip_absent=True)


def test_a_router_with_every_setting(device, normal, error):
    logits, bias, scales = normal(5, 8), normal(8), normal(8)
    settings = {
        "sigmoid": True,
        "selection_bias": bias,
        "renormalize": True,
        "eps": 0.5,
        "scale": 2.5,
        "expert_scales": scales,
    }
    ids, weights = lowbit.route(logits, 3, device=device, **settings)
    assert np.array_equal(ids, np.argsort(-sigmoid(logits) - bias)[:, :3])
    scores = np.take_along_axis(sigmoid(logits), ids, 1)
    assert error(weights, scores / (scores.sum(1, keepdims=True) + 0.5) * 2.5 * scales[ids]) < 1e-5


def test_gates(device, normal, error):
    gate, up = normal(3, 1), normal(3, 40)
    low = np.minimum(gate, 0.5)
    for function, want in [
        (lowbit.Gate.swiglu(), silu(gate) * up),
        (lowbit.Gate.geglu(), lowbit.gelu(gate, approximate="tanh") * up),
        (lowbit.Gate.clamped_swiglu(2, 0.5), low * sigmoid(2 * low) * (up.clip(-0.5, 0.5) + 1)),
        (lowbit.Gate.fat_relu(gate.min()), gate * (gate > gate.min()) * up),
        (lowbit.Gate.sigmoid(), sigmoid(gate) * up),
    ]:
        assert error(function(gate, up, device=device), want) < 1e-5, function


def test_matmuls_take_a_gate(device, normal, error):
    weights = [lowbit.quantize(normal(16, 64) / 8, "q8_0", device) for _ in range(2)]
    blocks, up_blocks = (weight.to_blocks() for weight in weights)
    x, bias, settings = normal(5, 64), normal(1, 2, 16), {"activations": "native", "gate": lowbit.Gate.sigmoid()}
    gate, up = (x @ weight.dequantize().T for weight in weights)
    gated = lowbit.Weight.from_blocks(blocks, "q8_0", (16, 64), device, up=up_blocks)
    assert error(lowbit.linear(x, gated, **settings), sigmoid(gate) * up) < 1e-2
    assert error(lowbit.merged_linear(x, weights, gated=True, **settings), sigmoid(gate) * up) < 1e-2
    experts = lowbit.Experts.from_blocks(blocks, "q8_0", (1, 16, 64), device, up=up_blocks)
    got = lowbit.expert_linear(x, experts, np.zeros((5, 1), np.int32), bias=bias, **settings)
    assert error(got[:, 0], sigmoid(gate + bias[0, 0]) * (up + bias[0, 1])) < 1e-2


def test_rows(device, normal, error):
    x, up, weight, bias, residual = normal(3, 4, 40), normal(3, 4, 40), normal(40), normal(40), normal(3, 4, 40)
    total = x + residual
    got = lowbit.rms_norm(x, weight, 0.5, residual=residual, device=device)
    assert np.array_equal(residual, total)
    visible, centred = np.tri(4, 40, 36, dtype=bool), x - x.mean(-1, keepdims=True)
    bent = x / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))
    pairs = [
        (got, total / np.sqrt((total**2).mean(-1, keepdims=True) + 0.5) * weight),
        (
            lowbit.layer_norm(x, weight, bias, 0.5, device=device),
            centred / np.sqrt(x.var(-1)[..., None] + 0.5) * weight + bias,
        ),
        (lowbit.softmax(x, scale=2, causal=True, device=device), softmax(np.where(visible, 2 * x, -np.inf))),
        (lowbit.swiglu(x, up, device=device), silu(x) * up),
        (lowbit.gelu(x, device=device), x / 2 * (1 + np.vectorize(math.erf)(x / math.sqrt(2)))),
        (lowbit.gelu(x, up, approximate="tanh", device=device), bent * up),
        (lowbit.fat_relu(x, up, threshold=0.5, device=device), np.where(x > 0.5, x, 0) * up),
    ]
    assert [error(*pair) < 1e-5 for pair in pairs] == [True] * len(pairs)


def test_attention(device, rng, normal, error):
    q, k, v = normal(2, 4, 3, 16), normal(2, 2, 8, 16), normal(2, 2, 8, 16)
    scores, key = q @ k.repeat(2, 1).swapaxes(2, 3) / 4, np.arange(8)
    behind = np.arange(5, 8)[:, None] - key
    mask, added, sinks = (rng.random((3, 8)) < 0.5) | (key == 0), normal(4, 1, 8), normal(4)

    def hiding(visible):
        return softmax(np.where(visible, scores, -np.inf))

    cases = [
        ({"scale": 0.5}, softmax(2 * scores)),
        ({"causal": True, "window": 2}, hiding((behind >= 0) & (behind < 2))),
        ({"mask": mask}, hiding(mask)),
        ({"mask": added, "soft_cap": 1}, softmax(np.tanh(scores) + added)),
        ({"key_len": 5}, hiding(key < 5)),
        ({"key_len": np.array([2, 7])}, hiding(key < np.array([2, 7]).reshape(2, 1, 1, 1))),
        ({"sinks": sinks}, np.exp(scores) / (np.exp(scores).sum(-1) + np.exp(sinks)[:, None])[..., None]),
    ]
    for settings, weights in cases:
        assert error(lowbit.attention(q, k, v, device=device, **settings), weights @ v.repeat(2, 1)) < 1e-5, settings

    sums, want = np.empty((2, 4, 3), np.float32), softmax(scores) @ v.repeat(2, 1)
    assert (
        error(lowbit.attention(q, k[::-1], v[::-1], device=device, pages=np.array([[1], [0]]), log_sum_exp=sums), want)
        < 1e-5
    )
    assert error(sums, np.log(np.exp(scores).sum(-1))) < 1e-5
    ragged = lowbit.attention(np.concatenate(q, 1)[None], k, v, device=device, query_starts=np.array([0, 3, 6]))
    assert error(ragged[0], np.concatenate(want, 1)) < 1e-5
    del ragged
    padded = lowbit.attention(np.concatenate(q, 1)[None], k, v, device=device, query_starts=np.array([0, 1, 2]))
    assert not padded[:, :, 2:].any()


def test_linear_attention_carries_its_state(device, normal, error):
    q, k, v, state = normal(1, 2, 6, 8), normal(1, 2, 6, 8), normal(1, 2, 6, 16), np.zeros((1, 2, 17, 8), np.float32)
    parts = [
        lowbit.linear_attention(q[:, :, at], k[:, :, at], v[:, :, at], causal=True, state=state, device=device)
        for at in (slice(4), slice(4, 6))
    ]
    q, k = (np.where(x > 0, x + 1, np.exp(x)) for x in (q, k))
    weights = np.tril(q @ k.swapaxes(2, 3))
    assert error(np.concatenate(parts, 2), weights @ v / weights.sum(-1, keepdims=True)) < 1e-5


def test_rope_and_the_cache(device, normal, error):
    x, factors = normal(3, 2, 16), np.array([1, 2, 3, 4], np.float32)
    turns = np.exp(1j * np.arange(5, 8).reshape(3, 1, 1) * 100 ** (-np.arange(4) / 4) / factors)
    for position in (5, np.arange(5, 8)):
        y = lowbit.rope(x, position, 100, interleaved=True, rotary_dim=8, factors=factors, device=device)
        assert error(y, np.concatenate([(x.view("c8")[..., :4] * turns).view(float), x[..., 8:]], 2)) < 1e-5
    for position in (-1, np.array([0, -1, 2]), np.array([0, 2**32, 2])):
        with pytest.raises((ValueError, IndexError), match="position"):
            lowbit.rope(x, position, device=device)

    caches, want = np.ones((2, 6, 2, 16), np.float16), np.ones((2, 6, 2, 16), np.float16)
    lowbit.cache_write(x, y, *caches, np.array([4, 0, 2]), device=device)
    want[:, [4, 0, 2]] = x, y
    assert np.array_equal(caches, want)


def test_rope_takes_a_table_a_magnitude_and_a_norm(device, normal, error):
    x, (cos, sin), weight, caches = normal(3, 2, 16), normal(2, 9, 4), normal(16), normal(2, 3, 2, 16)
    rope = {"position": np.array([8, 0, 2]), "interleaved": True, "magnitude": 1.5, "cos": cos, "sin": sin}
    normed = lowbit.rms_norm(x, weight, 0.5)
    turns = 1.5 * (cos + 1j * sin)[rope["position"], None].astype("c16")
    want = np.concatenate([(normed.view("c8")[..., :4] * turns).view(float), normed[..., 8:]], 2)
    assert error(lowbit.rope(x, norm=weight, eps=0.5, device=device, **rope), want) < 1e-5
    lowbit.cache_write(x, x, *caches, 0, k_norm=weight, v_norm=weight, eps=0.5, device=device, **rope)
    assert error(caches[0], want) < 1e-5 and error(caches[1], normed) < 1e-5
    with pytest.raises(IndexError, match="position"):
        lowbit.rope(x, np.array([0, 9, 2]), cos=cos, sin=sin, device=device)
    for settings, cause in [({"cos": cos}, "both cos and sin"), (rope | {"base": 100}, "excludes a base")]:
        with pytest.raises(ValueError, match=cause):
            lowbit.rope(x, **settings)


def test_attention_reads_pages_as_they_were_written(device, normal, error):
    (k, v), q = normal(2, 5, 4, 16), normal(1, 4, 1, 16)
    keys, values = np.zeros((2, 3, 4, 4, 16), np.float32)
    lowbit.cache_write(k, v, keys, values, np.array([8, 9, 10, 11, 0]), device=device)
    paged = lowbit.attention(q, keys, values, device=device, pages=np.array([[2, 0]]), key_len=5)
    assert error(paged, lowbit.attention(q, k.swapaxes(0, 1)[None], v.swapaxes(0, 1)[None])) < 1e-5


@pytest.mark.parametrize("dtype", [np.int32, np.int64])
def test_a_negative_slot_is_skipped_and_a_large_one_reported(device, normal, dtype):
    (k, q), caches = normal(2, 3, 2, 16), np.ones((2, 4, 2, 16), np.float32)
    got = lowbit.cache_write(k, k, *caches, np.array([-1, 2, -7], dtype), q=q, position=5, device=device)
    assert np.array_equal(got, lowbit.rope(q, 5, device=device))
    assert np.array_equal(caches[1, 2], k[1]) and (caches[:, [0, 1, 3]] == 1).all()
    lowbit.cache_write(k[:1], k[:1], *caches, np.array([-1], dtype), device=device)
    with pytest.raises(IndexError, match="slot"):
        lowbit.cache_write(k, k, *caches, np.array([0, 1, np.iinfo(dtype).max], dtype), device=device)


def test_a_cache_write_norms_and_rotates(device, normal, error):
    (k, v), q, (q_norm, k_norm), caches = normal(2, 3, 2, 16), normal(3, 4, 16), normal(2, 16), normal(2, 3, 2, 16)
    rope = {
        "position": np.array([9, 2, 5]),
        "base": 100,
        "interleaved": True,
        "rotary_dim": 8,
        "factors": normal(4) ** 2 + 1,
    }
    got = lowbit.cache_write(k, v, *caches, 0, q=q, q_norm=q_norm, k_norm=k_norm, eps=0.5, device=device, **rope)
    for result, x, weight in [(got, q, q_norm), (caches[0], k, k_norm)]:
        assert error(result, lowbit.rope(lowbit.rms_norm(x, weight, 0.5), **rope)) < 1e-5
    assert np.array_equal(caches[1], v)
    for settings, cause in [({"base": 100}, "need a position"), ({"q_norm": q_norm}, "need q")]:
        with pytest.raises(ValueError, match=cause):
            lowbit.cache_write(k, v, *caches, 0, **settings)


def test_caches_of_blocks(device, normal, error):
    (k, v), q = normal(2, 5, 2, 64), normal(1, 4, 1, 64)
    keys, values = np.zeros((1, 2, 8, 68), np.uint8), np.zeros((1, 2, 8, 36), np.uint8)
    lowbit.cache_write(k, v, keys, values, 0, device=device)
    decoded = [
        lowbit.Weight.from_blocks(cache, format, (16, 64)).dequantize().reshape(1, 2, 8, 64)[:, :, :5]
        for cache, format in [(keys, "q8_0"), (values, "q4_0")]
    ]
    assert error(decoded[0][0], k.swapaxes(0, 1)) < 1e-2 and error(decoded[1][0], v.swapaxes(0, 1)) < 0.12
    assert error(lowbit.attention(q, keys, values, key_len=5, device=device), lowbit.attention(q, *decoded)) < 5e-3
    for cache, cause in [(keys[..., :64], "holds no heads of 64"), (keys[..., :36], "cut its blocks")]:
        with pytest.raises(ValueError, match=cause):
            lowbit.attention(q, cache, values, device=device)


def test_merged_and_gated_weights(device, normal, error):
    gate, up, other = (lowbit.quantize(normal(16, 128), format, device) for format in ("q4_0", "q4_0", "q8_0"))
    x, bias, rotation = normal(3, 128) / 8, normal(16), lowbit.Rotation.fit(normal(8, 128), device)
    parts = [x @ gate.dequantize().T, x @ up.dequantize().T + bias, rotation.apply(x) @ other.dequantize().T]
    got = lowbit.merged_linear(x, [gate, up, other], [None, bias, None], "native", rotations=[None, None, rotation])
    assert error(got, np.concatenate(parts, 1)) < 5e-3
    assert (
        error(lowbit.merged_linear(x, [gate, up], [None, bias], "native", gated=True), silu(parts[0]) * parts[1]) < 5e-3
    )
    gated = lowbit.Weight.from_blocks(gate.to_blocks(), "q4_0", gate.shape, up=up.to_blocks()).to(device)
    for same in (gated, copy.deepcopy(gated)):
        assert same.gated and error(lowbit.linear(x, same, None, "native"), silu(parts[0]) * (parts[1] - bias)) < 5e-3
    assert np.array_equal(copy.deepcopy(rotation).apply(x), rotation.apply(x))
    with pytest.raises(ValueError, match="1 biases for 2 weights"):
        lowbit.merged_linear(x, [gate, up], [bias])


def test_producers_come_before_the_rotation(device, normal, error):
    (x, z), scale, total = normal(2, 3, 256), normal(256), np.zeros((3, 256), np.float32)
    weight, rotation = lowbit.quantize(normal(16, 256), "int4", device), lowbit.Rotation.fit(normal(8, 256), device)
    heads = lowbit.rms_norm(x.reshape(3, 2, 128), scale[:128], 0.5).reshape(3, 256)
    for producer, produced in [
        (lowbit.Producer.rms_norm(scale, 0.5, one_plus_weight=True), lowbit.rms_norm(x, 1 + scale, 0.5)),
        (lowbit.Producer.add_rms_norm(z, total, scale), lowbit.rms_norm(x + z, scale)),
        (lowbit.Producer.silu_mul(z), silu(z) * x),
        (lowbit.Producer.sigmoid_gate(z), x / (1 + np.exp(-z))),
        (lowbit.Producer.gated_head_norm(z, scale[:128], 0.5), heads * silu(z)),
    ]:
        assert error(producer(x, device=device), produced) < 1e-5
        got = lowbit.linear(x, weight, None, "int8_group", rotation=rotation, producer=producer)
        assert error(got, lowbit.linear(produced, weight, None, "int8_group", rotation=rotation)) < 5e-3
    assert np.array_equal(total, x + z)
    with pytest.raises(ValueError, match="overlap"):
        lowbit.merged_linear(x, [weight], producer=lowbit.Producer.add_rms_norm(z, z))


def test_a_result_goes_to_out(device, normal):
    x, heads, ids = normal(3, 32), normal(1, 2, 3, 16), np.array([[1], [0], [1]])
    weight, experts = (lowbit.quantize(normal(*shape), "q8_0", device) for shape in [(8, 32), (2, 8, 32)])
    with_weights = {
        "linear": (x, weight),
        "merged_linear": (x, [weight] * 2),
        "embedding": (ids, weight),
        "expert_linear": (x, experts, ids),
    }
    others = {"combine": (heads[0], normal(2, 3)), "swiglu": (x, x), "rope": (heads[0], 3)}
    others |= dict.fromkeys(["rms_norm", "layer_norm", "softmax", "gelu", "fat_relu"], (x,))
    others |= dict.fromkeys(["attention", "linear_attention"], (heads,) * 3)
    for name, arguments in (with_weights | others).items():
        op = functools.partial(getattr(lowbit, name), *arguments, **{"device": device} if name in others else {})
        want = op()
        wider = np.full((*want.shape[:-1], 2 * want.shape[-1]), np.nan, np.float32)
        out = wider[..., : want.shape[-1]]
        assert op(out=out) is out and np.array_equal(out, want) and np.isnan(wider).sum() == want.size, name
        with pytest.raises(ValueError, match="out is"):
            op(out=wider)
    with pytest.raises(ValueError, match="overlap"):
        lowbit.softmax(x, out=x)
