"""The general ops against PyTorch's, on seeded shapes, strides and types, with NaNs, infinities and empty tensors.

PyTorch computes on the CPU in float64 or int64, from the same values.
"""

import math
import random

import pytest

from lowbit import tensor as ops

torch = pytest.importorskip("torch")
F = torch.nn.functional

REALS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
INTEGERS = [torch.uint8, torch.int16, torch.int32, torch.int64]
BOUNDS = {torch.float16: 1e-3, torch.bfloat16: 8e-3, torch.float32: 4e-6, torch.float64: 1e-12}
ROUNDS = range(60)


class Draw(random.Random):
    def shape(self, least_rank=0, empty=True):
        sizes = [1, 2, 3, 5, 8, 16, 37] * 3 + [0] * empty
        while math.prod(shape := self.choices(sizes, k=self.randint(least_rank, 5))) > 30_000:
            pass
        return shape

    def partner(self, shape):
        """A shape that broadcasts to this one."""
        return [self.choice([size, size, 1]) for size in shape[self.randint(0, len(shape)) // 2 :]]

    def scattered(self, values):
        """The same values, with their dimensions in any order, gaps and an offset."""
        order, steps = self.sample(range(values.dim()), values.dim()), self.choices([1, 1, 1, 2], k=values.dim())
        skip = self.choice([0, 0, 1])
        stored = [values.shape[dim] * step + skip for dim, step in zip(order, steps, strict=True)]
        view = values.new_zeros(stored, device=self.place)[tuple(slice(skip, None, step) for step in steps)]
        return view.permute([order.index(dim) for dim in range(values.dim())]).copy_(values)

    def tensor(self, shape, dtype, odd=0.02):
        if not dtype.is_floating_point:
            return self.scattered(torch.randint(0 if dtype == torch.uint8 else -9, 10, shape, dtype=dtype))
        specials = torch.tensor([math.nan, math.inf, -math.inf, 0.0])[torch.randint(4, shape)]
        is_odd = torch.rand(shape) < self.choice([0, odd])
        return self.scattered(torch.where(is_odd, specials, 2 * torch.randn(shape)).to(dtype))

    def ids(self, shape, limit):
        return self.scattered(torch.randint(limit, shape, dtype=self.choice(INTEGERS)))


@pytest.fixture(params=["cpu", "cuda"])
def draw(request):
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    torch.manual_seed(1)
    draw = Draw(1)
    draw.place = request.param
    return draw


def wide(x):
    return x.cpu().to(torch.float64 if x.is_floating_point() else torch.int64)


def agree(got, want, terms=1):
    """A float may be off by its type's bound, and a sum by that of f32 or f64 for each of its terms too."""
    bound, sums = BOUNDS.get(got.dtype, 0), BOUNDS[torch.float64 if got.dtype == torch.float64 else torch.float32]
    slack = (bound / 1000 + sums * terms) * got.is_floating_point()
    torch.testing.assert_close(got.cpu(), want.to(got.dtype), rtol=bound, atol=slack, equal_nan=True)


UNARY = {name: getattr(torch, name) for name in ["neg", "abs", "sign", "floor", "ceil", "round", "relu"]} | {
    "sqr": torch.square,
    "affine": lambda x: 3 * x + 2,
}
OF_REALS = {name: getattr(torch, name) for name in ["sqrt", "exp", "log", "sin", "cos", "tanh", "erf", "sigmoid"]} | {
    "recip": torch.reciprocal,
    "elu": lambda x: F.elu(x, 3),
    "gelu": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "silu": F.silu,
    "powf": lambda x: x**3,
}
BINARY = {name: getattr(torch, name) for name in ["add", "sub", "mul", "eq", "ne", "lt", "le", "gt", "ge"]} | {
    "min": torch.minimum,
    "max": torch.maximum,
    "axpy": lambda a, b: a + 3 * b,
}
REDUCE = {"sum": torch.sum, "min": torch.amin, "max": torch.amax}


def test_unary(draw):
    for name, function in 3 * [*(UNARY | OF_REALS).items()]:
        x = draw.tensor(draw.shape(), draw.choice(REALS + INTEGERS * (name in UNARY)))
        settings = {"affine": {"alpha": 3, "beta": 2}, "elu": {"alpha": 3}, "powf": {"alpha": 3}}.get(name, {})
        agree(ops.unary(name, x, **settings), function(wide(x)))


def test_binary(draw):
    for name, function in 4 * [*(BINARY | {"div": torch.div, "pow": torch.pow}).items()]:
        shape, dtype = draw.shape(), draw.choice(REALS + INTEGERS * (name in BINARY))
        a, b = draw.tensor(draw.partner(shape), dtype), draw.tensor(draw.partner(shape), dtype)
        agree(ops.binary(name, a, b, alpha=3 if name == "axpy" else None), function(wide(a), wide(b)))
        condition = draw.tensor(draw.partner(shape), torch.int32) > 0
        agree(ops.where(condition, a, b), torch.where(condition, a, b).cpu(), 0)


def test_casts_and_concat(draw):
    for _ in ROUNDS:
        shape, dtype = draw.shape(1), draw.choice(REALS + INTEGERS)
        x, to = draw.tensor(shape, dtype), draw.choice(REALS + INTEGERS * (dtype in INTEGERS))
        torch.testing.assert_close(ops.copy(x, dtype=to), x.to(to), rtol=0, atol=0, equal_nan=True)
        dim = draw.randrange(-len(shape), len(shape))
        shape[dim] = draw.randrange(4)
        parts = [x, draw.tensor(shape, dtype), x]
        torch.testing.assert_close(ops.concat(parts, dim), torch.cat(parts, dim), rtol=0, atol=0, equal_nan=True)


def test_a_sum_of_narrow_integers_does_not_wrap():
    for dtype in (torch.bool, torch.uint8, torch.int16):
        total = ops.reduce("sum", torch.ones(70_000, dtype=dtype))
        assert (total.dtype, total.item()) == (torch.int64, 70_000)


def test_reductions_and_sorts(draw):
    for _ in ROUNDS:
        x = draw.tensor(draw.shape(1), draw.choice(REALS + INTEGERS))
        dims, values = draw.sample(range(x.dim()), draw.randint(1, x.dim())), wide(x)
        terms, dim = math.prod(x.shape[dim] for dim in dims), dims[0]
        for name in REDUCE if terms else ["sum"]:
            agree(ops.reduce(name, x, dims), REDUCE[name](values, dims), terms)
        if x.is_floating_point():
            agree(ops.reduce("mean", x, dims), values.mean(dims))
        for name in ["argmin", "argmax"] if x.shape[dim] else []:
            agree(ops.reduce(name, x, [dim]), getattr(values, name)(dim))
        descending, k = draw.random() < 0.5, draw.choice([x.shape[dim], x.shape[dim] // 2])
        wanted = values.sort(dim=dim, descending=descending, stable=True)
        for got, want in zip(ops.sort(x, dim, descending=descending, k=k), wanted, strict=True):
            agree(got, want.narrow(dim, 0, k), 0)


def test_indices(draw):
    for _ in ROUNDS:
        shape, dtype = draw.shape(1, empty=False), draw.choice(REALS + INTEGERS)
        x, dim = draw.tensor(shape, dtype), draw.randrange(len(shape))
        limit, shape[dim] = shape[dim], draw.randrange(7)
        ids, vector, source = draw.ids(shape, limit), draw.ids([shape[dim]], limit), draw.tensor(shape, dtype)
        agree(ops.gather(x, dim, ids), wide(x).gather(dim, wide(ids)), 0)
        agree(ops.index_select(x, dim, vector), wide(x).index_select(dim, wide(vector)), 0)
        for name, places in [("scatter", ids), ("scatter_add", ids), ("index_add", vector)]:
            want = getattr(wide(x), name)(dim, wide(places), wide(source))
            getattr(ops, name)(source, dim, places, out=x)
            agree(x, want, 7)


def test_matmul(draw):
    for _ in ROUNDS:
        (m, n, k), batch = (
            draw.choices([0, 1, 3, 8, 17, 40, 64, 131], k=3),
            draw.choices([1, 2, 3], k=draw.randrange(3)),
        )
        dtype, relu = draw.choice(REALS), draw.random() < 0.5
        a, b = (draw.tensor(draw.partner(batch) + sides, dtype, 0.002) for sides in ([m, k], [k, n]))
        bias = draw.tensor([n], dtype)
        want = wide(a) @ wide(b) + wide(bias)
        agree(ops.matmul(a, b, bias, relu=relu), want.relu() if relu else want, k)


def test_convolutions(draw):
    for _ in ROUNDS:
        rank, groups, dtype = draw.randint(1, 2), draw.randint(1, 3), draw.choice(REALS)
        taps, stride, dilation, padding = (draw.choices(range(least, 4), k=rank) for least in (1, 1, 1, 0))
        (inputs, outputs), transposed = draw.choices([1, 3, 8, 20], k=2), draw.random() < 0.5
        x = draw.tensor([draw.randrange(3), groups * inputs, *draw.choices(range(7, 15), k=rank)], dtype, 0.001)
        channels = [groups * inputs, outputs] if transposed else [groups * outputs, inputs]
        weight, bias = draw.tensor(channels + taps, dtype, 0), draw.tensor([groups * outputs], dtype)
        settings = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
        settings |= {"output_padding": [draw.randrange(step) for step in stride]} if transposed else {}
        want = getattr(F, f"conv{'_transpose' * transposed}{rank}d")(wide(x), wide(weight), wide(bias), **settings)
        for relu in (False, True):
            got = ops.conv(x, weight, bias, transposed=transposed, relu=relu, **settings)
            agree(got, want.relu() if relu else want, inputs * math.prod(taps))


def test_pooling_and_upsampling(draw):
    for _ in ROUNDS:
        rank, dtype = draw.randint(1, 2), draw.choice(REALS)
        shape = [draw.randrange(3), draw.randint(1, 9), *draw.choices(range(4, 15), k=rank)]
        x, (window, stride) = draw.tensor(shape, dtype), (draw.choices(range(1, 5), k=rank) for _ in range(2))
        padding, size = [draw.randint(0, side // 2) for side in window], draw.choices(range(1, 30), k=rank)
        for name, theirs in [("max", "max"), ("average", "avg")]:
            want = getattr(F, f"{theirs}_pool{rank}d")(wide(x), window, stride, padding)
            agree(ops.pool(name, x, window, stride=stride, padding=padding), want)
        agree(ops.upsample("nearest", x, size), F.interpolate(x, size).cpu(), 0)
        # Whether a neighbour with a weight of zero spreads its NaN is left to rounding.
        x = draw.tensor(shape, dtype, 0)
        for name, aligned in [("bilinear", False), ("bilinear_aligned", True)]:
            want = F.interpolate(wide(x), size, mode=["linear", "bilinear"][rank - 1], align_corners=aligned)
            agree(ops.upsample(name, x, size), want, 4)


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda x: ops.unary("cosh", x), "none of neg, abs"),
        (lambda x: ops.binary("add", x, x[..., :2]), r"b is \[2, 3, 2]"),
        (lambda x: ops.reduce("sum", x, [3]), "no dimension 3"),
        (lambda x: ops.sort(x, k=9), "9 of 4"),
        (lambda x: ops.concat([]), "no parts"),
        (lambda x: ops.matmul(x, x[0, 0]), "not both matrices"),
        (lambda x: ops.conv(x, x, stride=0), "the stride is"),
        (lambda x: ops.conv(x, x, dilation=9), "is longer than"),
        (lambda x: ops.pool("max", x[0], 2), "not 3 or 4"),
        (lambda x: ops.upsample("nearest", x, [2, 2]), "x has 3 dimensions"),
    ],
)
def test_bad_calls_name_their_cause(call, cause):
    with pytest.raises(ValueError, match=cause):
        call(torch.ones(2, 3, 4))
