"""`attn_implementation="lowbit"`, against the eager attention of `transformers`."""

import copy

import pytest

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

from models import IDS, logits, random_model

# Between them: GQA, windows, a soft cap, sinks, a position bias, cross-attention, and values narrower than keys.
FAMILIES = ["llama", "gpt2", "mistral", "gemma2", "gpt_oss", "deepseek_v3", "bart", "t5"]
BATCH = torch.cat([IDS, IDS.flip(1)])[:, :12]
PADDING = torch.tensor([[1] * 12, [0] * 5 + [1] * 7])


@pytest.fixture(
    params=["cpu", pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"))]
)
def place(request):
    return request.param


def pair(family, place="cpu"):
    eager = random_model(family).to(place)
    ours = copy.deepcopy(eager)
    for model, name in [(eager, "eager"), (ours, "lowbit")]:
        for module in model.modules():
            if isinstance(module, transformers.PreTrainedModel):
                module.set_attn_implementation(name)
    return ours, eager


@pytest.mark.parametrize("family", FAMILIES)
def test_a_prompt_and_its_gradients(family, place, error, monkeypatch):
    ours, eager = pair(family, place)
    assert error(logits(ours), logits(eager)) < 1e-4
    gradients, batch = [], BATCH.to(place)
    for model in (ours, eager):
        inputs = {"decoder_input_ids": batch} if model.config.is_encoder_decoder else {}
        out = model.requires_grad_(True)(batch, attention_mask=PADDING.to(place), **inputs).logits
        out[PADDING.bool()].square().sum().backward()
        gradients.append(torch.cat([p.grad.flatten() for p in model.parameters() if p.grad is not None]))
    assert error(*gradients) < 1e-3
    monkeypatch.setattr("lowbit.attention", None)
    with pytest.raises(TypeError, match="not callable"):
        logits(ours)


@pytest.mark.parametrize("family", ["llama", "mistral", "gemma2", "gpt_oss"])
@pytest.mark.parametrize(
    "cache", [{}, {"cache_implementation": "static"}, {"cache_implementation": "static", "max_cache_len": 1100}]
)
@pytest.mark.parametrize("rows", [1, 2])
def test_generating_with_padding_windows_and_a_static_cache(family, cache, rows, place, error):
    settings = {"max_new_tokens": 4, "min_new_tokens": 4, "do_sample": False, "disable_compile": True}
    inputs = {"input_ids": BATCH[:rows].to(place), "attention_mask": PADDING[:rows].to(place)}
    ours, eager = (
        model.generate(**inputs, output_logits=True, return_dict_in_generate=True, **settings, **options).logits
        for model, options in zip(pair(family, place), (cache, {}), strict=True)
    )
    assert error(torch.stack(ours), torch.stack(eager)) < 1e-4


def test_dropout_is_refused():
    with pytest.raises(NotImplementedError, match="dropout"):
        pair("gpt2")[0].train()(IDS)
