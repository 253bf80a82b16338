import os
import subprocess
import sys

import numpy as np
import pytest

import lowbit

GPUS = [name for name in lowbit.devices() if name != "cpu"]


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture(params=["cpu", *(["sim:sm_80"] if os.environ.get("LOWBIT_CLANG") else []), *GPUS[:1]])
def device(request):
    return request.param


@pytest.fixture
def error():
    """The relative error, which fails any bound if either side holds a NaN."""

    def measure(got, want):
        got, want = (np.asarray(x.detach().cpu().double() if hasattr(x, "detach") else x, float) for x in (got, want))
        assert got.shape == want.shape
        return np.linalg.norm(got - want) / np.linalg.norm(want)

    return measure


@pytest.fixture(scope="session")
def command():
    def run(*arguments):
        return subprocess.run(
            [sys.executable, "-m", "lowbit", *map(str, arguments)], check=False, capture_output=True, text=True
        )

    return run


@pytest.fixture(scope="session")
def smollm2():
    hub = pytest.importorskip("huggingface_hub")
    try:
        return hub.snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=FILES)
    except OSError as cause:
        pytest.skip(f"the model cannot be downloaded: {cause}")


FILES = ["config.json", "generation_config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"]


@pytest.fixture
def load(tmp_path):
    """Saves a model, and gives what `from_pretrained` makes of it with a `LowbitConfig` of these settings."""

    def run(model, format="q8_0", *, loading=None, **settings):
        from lowbit.torch import LowbitConfig

        model.save_pretrained(tmp_path / "dense")
        config = LowbitConfig(format, **settings)
        return type(model).from_pretrained(tmp_path / "dense", quantization_config=config, **loading or {})

    return run
