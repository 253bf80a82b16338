import copy
import io
import os
import pickle
import re
import subprocess
import sys
import weakref
from pathlib import Path

import pytest

import lowbit

torch = pytest.importorskip("torch")
lt = pytest.importorskip("lowbit.torch")
handle_of = lt._handles.handle_of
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
    handle, x, heads, ids = handle_of(layer.weight), r(3, 64), r(1, 2, 3, 16), torch.tensor([2, 0, 1])
    packed = layer.weight.packed
    experts = lowbit.Experts.from_blocks(packed.to_blocks(), "q4_0", (4, 10, 64), x.device)
    experts = lt.QuantExperts(experts, activations="native")
    want = (x @ dense(layer).T).view(3, 4, 10)[torch.arange(3), ids, None]
    got = torch.compile(experts, fullgraph=True, backend="eager")(x, ids[:, None])
    torch.testing.assert_close(got, want, atol=2e-2, rtol=0)
    samples = {
        "expert_linear": (r(3, 64, requires_grad=True), handle_of(experts), 10, ids[:, None], "native"),
        "expert_linear_backward": (r(3, 1, 10), handle_of(experts), 64, ids[:, None], None),
        "decode_experts": (ids, handle_of(experts), 10, 64, torch.float16),
        "merged_linear": (x, [handle, handle], 80, [None, r(40)], "native", False, torch.float32),
        "fat_relu": (x, x),
        "mxfp4_encode": (x,),
        "linear": (r(2, 3, 64, requires_grad=True), handle, 40, layer.bias, "native", torch.float32),
        "linear_backward": (r(3, 40), handle, 64),
        "embedding": (ids, handle, 64, torch.bfloat16),
        "attention": (r(1, 3, 2, 16).transpose(1, 2), heads, heads, True),
        "linear_attention": (heads, heads, r(1, 2, 3, 8)),
        "rope": (r(3, 2, 16), ids),
        "cache_write": (r(3, 2, 16), r(3, 2, 16), r(4, 2, 16), r(4, 2, 16), ids, r(3, 4, 16), r(3, 4, 16)),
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
    keywords["mxfp4_encode"] = {"shuffle": True}
    assert set(samples) == set(torch.ops.lowbit) - {"name"}
    for name, arguments in samples.items():
        torch.library.opcheck(getattr(torch.ops.lowbit, name), arguments, keywords.get(name))


def test_gradients_reach_the_input_and_the_bias(place, error, monkeypatch):
    monkeypatch.setattr("lowbit.torch._linear._CHUNK", 64 * 16)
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
        assert torch.equal(same(x), layer(x)) and handle_of(same.weight) != handle_of(layer.weight)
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
        patch.setattr("lowbit.torch._held._VERSION", 3)
        later = pickle.dumps(quantized())
    with pytest.raises(ValueError, match="version 3"):
        pickle.loads(later)


def test_what_version_1_stored_still_loads():
    transformers = pytest.importorskip("transformers")
    stored = torch.load(Path(__file__).with_name("data") / "version-1.pt", weights_only=False)
    x, ids, layers = stored["x"], stored["ids"], stored["layers"]
    emptied = copy.deepcopy(layers)
    emptied.load_state_dict({key: 0 * value if "blocks" in key else value for key, value in stored["state"].items()})
    assert not emptied.head(x).any()
    emptied.load_state_dict(stored["state"])
    for each in (layers, emptied):
        got = {
            "embedding": each.embedding(ids),
            "head": each.head(x),
            "linear": each.linear(x),
            "experts": each.experts(x, ids),
        }
        torch.testing.assert_close(got, stored["results"])
    assert layers.head.weight is layers.embedding.weight and layers.linear.float().weight.packed.format == "q5_0"
    assert (stored["weight"].to_blocks() == layers.head.weight.packed.to_blocks()).all()

    # Its experts were left dense.
    config = transformers.AutoConfig.for_model("mixtral", **stored["mixtral"]["config"])
    model = lt.quantize_model(
        transformers.AutoModelForCausalLM.from_config(config).eval(), "q4_0", activations="native"
    )
    model.load_state_dict(stored["mixtral"]["state"])
    torch.testing.assert_close(model(ids).logits, stored["mixtral"]["logits"])


def test_an_exported_program_never_runs_another_models_weights(tmp_path):
    program = """if True:
        import sys, torch, lowbit.torch as lt
        model = lt.quantize_model(torch.nn.Sequential(torch.nn.Linear(32, 8, bias=False)), "q8_0")
        x = torch.ones(1, 32)
        for strict in (False, True):
            path = f"{sys.argv[2]}/{strict}.pt2"
            if sys.argv[1] == "save":
                torch.export.save(torch.export.export(model, (x,), strict=strict), path)
            try:
                print(torch.equal(torch.export.load(path).module()(x), model(x)))
            except RuntimeError as error:
                print("refused" if "not in this process" in str(error) else error)
    """
    for step, want in [("save", "True"), ("load", "refused")]:
        assert subprocess.check_output([sys.executable, "-c", program, step, tmp_path], text=True).split() == [want] * 2


def test_a_rotated_layer_has_gradients_and_is_saved(place, error):
    values, x = torch.randn(24, 256), torch.randn(3, 256, requires_grad=True)
    rotation = lowbit.Rotation.fit(values)
    packed = lowbit.quantize(values, "int4", x.device, rotation=rotation)
    layer = lt.QuantLinear(packed, rotation=rotation, activations="native")
    restored = layer.weight.dequantize()
    assert error(restored, values) < 0.12 and error(layer(x), x @ restored.T) < 5e-3
    layer(x).sum().backward()
    assert error(x.grad[0], restored.sum(0)) < 1e-4
    assert error(layer.weight.part(columns=(128, 256)).dequantize(), restored[:, 128:]) < 1e-5
    other = lt.QuantLinear(packed, activations="native")
    other.load_state_dict(layer.state_dict())
    for same in (other, copy.deepcopy(layer).cpu().to(place)):
        assert torch.equal(same(x), layer(x))


@pytest.mark.parametrize("shape", [(5, 64), (5, 2, 64)])
def test_gradients_pass_through_gated_experts(place, shape, error):
    gate, up = (lowbit.quantize(torch.randn(4, 10, 64) / 8, "q4_0") for _ in range(2))
    packed = lowbit.Experts.from_blocks(gate.to_blocks(), "q4_0", gate.shape, torch.device(place), up=up.to_blocks())
    x, ids = torch.randn(shape, requires_grad=True), torch.randint(3, (5, 2))
    gates, ups = (
        (lt.QuantExperts(part).dequantize().to(place)[ids] * x.view(5, -1, 1, 64)).sum(-1) for part in (gate, up)
    )
    results = (lt.QuantExperts(packed, activations="native")(x, ids), torch.nn.functional.silu(gates) * ups)
    assert error(*(torch.autograd.grad(y.square().sum(), x)[0] for y in results)) < 5e-3


def test_a_weight_reads_as_a_tensor_and_a_write_makes_it_dense():
    layer, x = quantized(), torch.randn(3, 64)
    values = dense(layer)
    for read in (
        lambda w: x @ w.T,
        lambda w: w[3:5] * 2,
        lambda w: w.float(),
        lambda w: torch.cat([w, w.data.clone().zero_()]),
    ):
        torch.testing.assert_close(read(layer.weight), read(values))
    assert type(layer) is lt.QuantLinear
    with torch.inference_mode():
        layer.weight.data[0].zero_()
    values[0] = 0
    assert type(layer) is torch.nn.Linear and torch.equal(layer.weight, values)
    with pytest.raises(RuntimeError, match="outside its layer"):
        lt.QuantWeight(quantized().weight.packed).mul_(2)


def test_layers_with_one_input_share_a_launch(place, error, monkeypatch):
    layers, x = [quantized(format) for format in ("q4_0", "q8_0", "q5_0", "q4_0")], torch.randn(2, 3, 64)
    with torch.no_grad():
        want = [layer(x) for layer in layers]
        assert error(lt.merged_linear(x, layers[:2], gated=True), lt.swiglu(*want[:2])) < 5e-3
        counts, merged = [], lowbit.merged_linear
        monkeypatch.setattr(
            lowbit, "merged_linear", lambda x, w, *a, **k: counts.append(len(w)) or merged(x, w, *a, **k)
        )
        got = torch.compile(lambda x: [layer(x).view(-1) for layer in layers], fullgraph=True)(x)
    assert counts == [3] and error(torch.cat(got), torch.stack(want).flatten()) < 5e-3


def test_threads_follow_pytorch():
    before = torch.get_num_threads()
    try:
        for count in (1, min(2, len(os.sched_getaffinity(0)))):
            torch.set_num_threads(count)
            assert lowbit.threads() == count
    finally:
        torch.set_num_threads(before)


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
    with pytest.raises(ValueError, match="3.weight: .*NaN"):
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


@pytest.mark.parametrize("page", ["python", "pytorch", "transformers"])
def test_the_manuals_examples_run(page, smollm2, tmp_path, monkeypatch):
    examples = re.findall(
        r"```python\n(.*?)```", (Path(__file__).parents[3] / f"docs/{page}.md").read_text(), re.DOTALL
    )
    assert examples
    monkeypatch.chdir(tmp_path)
    exec("".join(examples).replace("HuggingFaceTB/SmolLM2-135M-Instruct", smollm2), {})  # noqa: S102


def test_two_ranks_match_one(smollm2):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    subprocess.run(
        [*torchrun, "--nproc-per-node=2", Path(__file__).with_name("ranks.py"), smollm2], check=True, timeout=600
    )
