import copy
import io
import pickle
import re
import weakref
from pathlib import Path

import pytest

import lowbit

torch = pytest.importorskip("torch")
lt = pytest.importorskip("lowbit.torch")
needs_card = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=needs_card)])
def place(request):
    torch.manual_seed(0)
    with torch.device(request.param):
        yield request.param


def dense(layer):
    return torch.from_numpy(layer.weight.packed.dequantize()).to(layer.weight.device)


def quantized(format="q4_0"):
    return lt.QuantLinear.from_linear(torch.nn.Linear(64, 40), format, activations="native")


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_a_result_is_a_tensor(place, dtype, error):
    layer, x = quantized(), torch.randn(70, 5, 3, dtype=dtype)[3:67].permute(2, 1, 0)
    y = lowbit.linear(x, layer.weight.packed, activations="native")
    assert (y.dtype, y.device) == (dtype, x.device) and error(y, x.float() @ dense(layer).T) < 5e-3


def test_a_pruned_or_parametrized_bias_is_the_one_that_is_added(place):
    from torch.nn.utils import parametrize, prune

    layer, x = quantized(), torch.zeros(64)
    pruned, turned = copy.deepcopy(layer), copy.deepcopy(layer)
    prune.l1_unstructured(pruned, "bias", 1.0)
    parametrize.register_parametrization(turned, "bias", torch.nn.Tanh())
    assert torch.equal(pruned(x), torch.zeros(40)) and torch.equal(turned(x), layer.bias.tanh())


def test_a_tensor_that_is_not_aligned_is_copied():
    assert lowbit.softmax(torch.frombuffer(bytearray(17), dtype=torch.float32, offset=1)).tolist() == [0.25] * 4


def test_a_tensor_that_is_more_than_its_memory_is_refused():
    with pytest.raises(ValueError, match="requires a gradient"):
        lowbit.softmax(torch.ones(4, requires_grad=True))
    negated = torch.ones(4, dtype=torch.complex64).conj().imag
    for x in (negated, weakref.proxy(negated)):
        with pytest.raises(ValueError, match="negated"):
            lowbit.softmax(x)
    for odd in (torch.ones(4, device="meta"), torch.ones(4).to_sparse()):
        with pytest.raises((BufferError, RuntimeError)):
            lowbit.softmax(odd)


@pytest.mark.parametrize("start", [0, 32])
def test_a_tensor_whose_storage_was_freed_is_refused(start):
    whole = torch.ones(64)
    view = whole[start:]
    whole.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="storage was freed"):
        lowbit.softmax(view)


def test_every_op_passes_opcheck(place):
    layer, r = quantized(), torch.randn
    handle, x, heads, ids = layer.weight._handle, r(3, 64), r(1, 2, 3, 16), torch.tensor([2, 0, 1])
    packed = layer.weight.packed
    experts = lowbit.Experts.from_blocks(packed.to_blocks(), "q4_0", (4, 10, 64), x.device)
    experts = lt.QuantExperts(experts, activations="native")
    want = (x @ dense(layer).T).view(3, 4, 10)[torch.arange(3), ids, None]
    got = torch.compile(experts, fullgraph=True, backend="eager")(x, ids[:, None])
    torch.testing.assert_close(got, want, atol=2e-2, rtol=0)
    samples = {
        "expert_linear": (x, experts._handle, 10, ids[:, None], "native"),
        "fat_relu": (x, x),
        "mxfp4_encode": (x,),
        "linear": (r(2, 3, 64, requires_grad=True), handle, 40, layer.bias, "native", torch.float32),
        "linear_backward": (r(3, 40), handle, 64),
        "embedding": (ids, handle, 64, torch.bfloat16),
        "attention": (r(1, 3, 2, 16).transpose(1, 2), heads, heads, True),
        "linear_attention": (heads, heads, r(1, 2, 3, 8)),
        "rope": (r(3, 2, 16), ids),
        "cache_write": (r(3, 2, 16), r(3, 2, 16), r(4, 2, 16), r(4, 2, 16), ids),
        "rms_norm": (x, r(64)),
        "add_rms_norm_": (x, r(3, 64), r(64)),
        "layer_norm": (x, r(64), r(64)),
        "softmax": (x.T,),
        "swiglu": (x, x),
        "gelu": (x, x),
        "route": (x, 2),
        "combine": (r(3, 2, 8), r(3, 2)),
    }
    keywords = {"fat_relu": {"threshold": 0.5}, "gelu": {"approximate": "tanh"}, "route": {"renormalize": True}}
    assert set(samples) == set(torch.ops.lowbit) - {"name"}
    for name, arguments in samples.items():
        torch.library.opcheck(getattr(torch.ops.lowbit, name), arguments, keywords.get(name))


def test_gradients_reach_the_input_and_the_bias(place, error, monkeypatch):
    monkeypatch.setattr("lowbit.torch._layers._CHUNK", 64 * 16)
    layer, x, grad = quantized(), torch.randn(2, 3, 64, requires_grad=True), torch.randn(2, 3, 40)
    layer(x).backward(grad)
    assert error(x.grad, grad @ dense(layer)) < 1e-5 and error(layer.bias.grad, grad.sum((0, 1))) < 1e-5


def test_a_gradient_that_would_be_wrong_is_refused():
    layer, x, residual = quantized(), torch.ones(1, 64, requires_grad=True), torch.ones(1, 64)
    with pytest.raises(ValueError, match="no gradient"):
        lt.add_rms_norm_(x, residual)
    with pytest.raises(ValueError, match="no gradient"):
        lt.cache_write(x[None], x[None], torch.ones(1, 1, 64), torch.ones(1, 1, 64), torch.tensor([0]))
    product, y = (x * residual).sum(), layer(x).sum()
    lowbit.rms_norm(x.detach(), residual=residual)
    layer.load_state_dict(quantized().state_dict())
    for result, cause in [(product, "inplace"), (y, "was replaced")]:
        with pytest.raises(RuntimeError, match=cause):
            result.backward()
    with torch.autograd.forward_ad.dual_level(), pytest.raises(NotImplementedError):
        layer(torch.autograd.forward_ad.make_dual(residual, residual))
    with torch.inference_mode():
        assert lt.add_rms_norm_(residual, torch.ones(1, 64), eps=0).allclose(torch.ones(1, 64))


def test_lora_trains_through_a_layer(place):
    frozen, x = quantized().requires_grad_(False), torch.randn(128, 64)
    down, up = torch.nn.Linear(64, 2, bias=False), torch.nn.Linear(2, 64, bias=False)
    target = frozen(x + x @ torch.randn(64, 2) @ torch.randn(2, 64) / 8)
    optimizer, losses = torch.optim.Adam([down.weight, up.weight], 0.02), []
    for _ in range(200):
        optimizer.zero_grad()
        losses.append((frozen(x + up(down(x))) - target).square().mean())
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < losses[0] / 100


def test_a_compiled_graph_matches_eager(place, error):
    layer = quantized()

    def block(x):
        return lt.swiglu(*layer(lt.rms_norm(x)).chunk(2, -1)) + 1

    compiled = torch.compile(block, fullgraph=True)
    with torch.no_grad():
        for x in (torch.randn(3, 64), torch.randn(7, 64)):
            assert error(compiled(x), block(x)) < 1e-6
    x = torch.randn(3, 64, requires_grad=True)
    torch.compile(layer, fullgraph=True, backend="aot_eager")(x).sum().backward()
    assert error(x.grad[0], dense(layer).sum(0)) < 1e-5


def test_a_layer_is_saved_as_blocks(place):
    layer, other, x = quantized("q5_0"), quantized("q8_0"), torch.randn(3, 64)
    state = layer.state_dict()
    assert list(state) == ["bias", "weight.blocks", "weight.format"] and state["weight.blocks"].shape == (40, 2 * 22)
    other.load_state_dict(state)
    torch.save(layer, file := io.BytesIO())
    reloaded = torch.load(io.BytesIO(file.getvalue()), map_location="cpu", weights_only=False)
    for same in (other, copy.deepcopy(layer), reloaded.to(place), copy.deepcopy(layer).cpu().to(place)):
        assert torch.equal(same(x), layer(x)) and same.weight._handle != layer.weight._handle
    with pytest.raises(RuntimeError, match="weight.blocks: .*40 rows"):
        other.load_state_dict(state | {"weight.blocks": state["weight.blocks"].reshape(80, 22)})
    with pytest.raises(RuntimeError, match="Missing.*weight.format"):
        other.load_state_dict({"bias": state["bias"]})


def test_experts_are_saved_as_blocks(place):
    def experts():
        gate, up = (quantized().weight.packed.to_blocks() for _ in range(2))
        return lt.QuantExperts(lowbit.Experts.from_blocks(gate, "q4_0", (4, 10, 64), torch.device(place), up=up))

    layer, other, inputs = experts(), experts(), (torch.randn(3, 64), torch.tensor([[2], [0], [3]]))
    assert not torch.equal(other(*inputs), layer(*inputs))
    other.load_state_dict(state := layer.state_dict())
    for same in (other, copy.deepcopy(layer).cpu().to(place)):
        assert torch.equal(same(*inputs), layer(*inputs))
    with pytest.raises(RuntimeError, match=r"rows of \[2, 4, 10\]"):
        other.load_state_dict(state | {"blocks": state["blocks"][:1]})


def test_a_pickle_names_public_classes_and_its_version(monkeypatch):
    assert b"lowbit.torch._" not in pickle.dumps(quantized())
    with monkeypatch.context() as patch:
        patch.setattr("lowbit.torch._weight._VERSION", 2)
        later = pickle.dumps(quantized())
    with pytest.raises(ValueError, match="version 2"):
        pickle.loads(later)


def test_an_encoder_leaves_its_fused_path(error):
    model = torch.nn.TransformerEncoder(torch.nn.TransformerEncoderLayer(64, 2, 64, batch_first=True), 1).eval()
    x, padding = torch.randn(2, 3, 64), torch.zeros(2, 3, dtype=torch.bool)
    with torch.no_grad():
        want = model(x)
        assert error(lt.quantize_model(model, "q8_0")(x, src_key_padding_mask=padding), want) < 2e-2
    assert isinstance(model.layers[0].linear1, lt.QuantLinear)


def test_a_layer_follows_the_type_around_it(place):
    layer = quantized()
    with torch.autocast(place, torch.bfloat16):
        assert layer(torch.randn(3, 64)).dtype == torch.bfloat16
    assert lt.QuantEmbedding(layer.weight).half()(torch.tensor([1])).dtype == torch.float16


def test_quantize_model_fits_each_layer_and_fails_whole():
    model = torch.nn.Sequential(*(torch.nn.Linear(k, 8) for k in (256, 96, 50, 256, 256)))
    model[4].register_forward_hook(lambda _, x, y: -y)
    model[3].weight.data[0, 0] = torch.nan
    with pytest.raises(ValueError, match="3: .*NaN"):
        lt.quantize_model(model, "q4_k")
    assert type(model[0]) is torch.nn.Linear
    lt.quantize_model(model, "q4_k", skip="3")
    formats = [layer.weight.packed.format if isinstance(layer, lt.QuantLinear) else None for layer in model]
    assert formats == ["q4_k", "q8_0", None, None, None]


def test_quantize_model_keeps_a_nested_output_layer():
    inner = torch.nn.ModuleDict({name: torch.nn.Linear(32, 8) for name in ("up", "lm_head")})
    lt.quantize_model(torch.nn.ModuleDict({"language_model": inner}), "q8_0")
    assert [type(layer) for layer in inner.values()] == [lt.QuantLinear, torch.nn.Linear]


@needs_card
def test_ops_run_on_the_current_stream_and_in_its_graph():
    layer, x = quantized().cuda().requires_grad_(False), torch.zeros(3, 64, device="cuda")
    with torch.cuda.stream(torch.cuda.Stream()):
        layer(x)
        torch.cuda._sleep(100_000_000)
        y = layer(x.add_(1))
    torch.cuda.synchronize()
    assert torch.equal(y, layer(x))
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = lt.rms_norm(layer(x))
    x.normal_()
    graph.replay()
    assert torch.equal(y, lt.rms_norm(layer(x)))


@needs_card
def test_a_bad_id_on_a_card_raises_later():
    lt.QuantEmbedding(quantized().weight).cuda()(torch.tensor([40], device="cuda"))
    torch.cuda.synchronize()
    with pytest.raises(IndexError):
        lowbit.check_errors()


def test_the_manuals_examples_run():
    examples = re.findall(r"```python\n(.*?)```", (Path(__file__).parents[3] / "docs/python.md").read_text(), re.DOTALL)
    assert examples
    for example in examples:
        exec(example, {})  # noqa: S102
