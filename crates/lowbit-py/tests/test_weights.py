import ast
import copy
import inspect
import pickle
import signal
import struct
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

import lowbit


@pytest.mark.parametrize("format", lowbit.formats())
def test_a_weight_keeps_its_blocks_and_multiplies(format, rng, error):
    weight = lowbit.quantize(rng.standard_normal((24, 512)), format.upper())
    assert (weight.shape, weight.format, weight.device) == ((24, 512), format, "cpu")
    blocks, values = weight.to_blocks(), weight.dequantize()
    for raw in (blocks, blocks.tobytes(), bytearray(blocks), memoryview(blocks.tobytes())):
        assert np.array_equal(lowbit.Weight.from_blocks(raw, format, shape=(24, 512)).dequantize(), values)
    assert np.array_equal(weight.part(rows=(3, 20), columns=(256, 512)).dequantize(), values[3:20, 256:])
    x = rng.standard_normal((5, 512), np.float32)
    assert error(lowbit.linear(x, weight), x.astype(float) @ values.T) < 1.2e-2


def test_a_weight_moves_and_is_pickled(device, rng):
    weight = lowbit.quantize(rng.standard_normal((8, 64), np.float32), "q4_0")
    moved = weight.to(device)
    for same in (moved, moved.to("cpu"), pickle.loads(pickle.dumps(moved)), copy.deepcopy(moved)):
        assert np.array_equal(same.to_blocks(), weight.to_blocks())
    assert pickle.loads(pickle.dumps(moved)).device == device


def test_importance_lowers_the_error_of_its_columns(rng, error):
    values, importance = rng.standard_normal((64, 256)), np.where(np.arange(256) % 16, 1e-3, 1)
    plain, guided = (lowbit.quantize(values, "q2_k", importance=i).dequantize() for i in (None, importance))
    assert error(guided[:, ::16], values[:, ::16]) < 0.7 * error(plain[:, ::16], values[:, ::16])


@pytest.mark.parametrize(
    ("kind", "cause", "make"),
    [
        (ValueError, "unknown format", lambda: lowbit.quantize(np.ones((1, 32)), "q9")),
        (ValueError, "unknown device", lambda: lowbit.quantize(np.ones((1, 32)), "q4_0", "tpu")),
        (ValueError, "whole number", lambda: lowbit.quantize(np.ones((1, 33)), "q4_0")),
        (ValueError, "cannot hold", lambda: lowbit.quantize(np.full((1, 32), np.nan), "q4_0")),
        (ValueError, r"not \[N, K\]", lambda: lowbit.quantize(np.ones(32), "q4_0")),
        (TypeError, "must be floats", lambda: lowbit.quantize(np.ones((1, 32), int), "q4_0")),
        (TypeError, "not list", lambda: lowbit.quantize([[1.0] * 32], "q4_0")),
        (ValueError, "expected 18", lambda: lowbit.Weight.from_blocks(b"abc", "q4_0", (1, 32))),
        (ValueError, "overflows", lambda: lowbit.Weight.from_blocks(b"", "q4_0", (2**62, 2**62))),
        (ValueError, "cut a block", lambda: lowbit.quantize(np.ones((1, 64)), "q4_0").part(columns=(0, 16))),
        (FileNotFoundError, "absent.gguf", lambda: lowbit.open_gguf("absent.gguf")),
        (ValueError, "test_weights.py", lambda: lowbit.open_gguf(__file__)),
    ],
)
def test_bad_input_names_its_cause(kind, cause, make):
    with pytest.raises(kind, match=cause):
        make()


def test_a_gguf_file_is_a_mapping(tmp_path, device, rng):
    def text(value):
        return struct.pack("<Q", len(value)) + value.encode()

    shapes = {"norm": (8,), "matrix": (3, 32), "stack": (2, 4, 32)}
    arrays = {name: rng.standard_normal(shape, np.float32) for name, shape in shapes.items()}
    header, data = b"GGUF" + struct.pack("<IQQ", 3, 3, 1) + text("title") + struct.pack("<I", 8) + text('a "b"'), b""
    for name, array in arrays.items():
        header += text(name) + struct.pack(f"<I{array.ndim}QIQ", array.ndim, *array.shape[::-1], 0, len(data))
        data += array.tobytes()
    (tmp_path / "a.gguf").write_bytes(header + bytes(-len(header) % 32) + data)

    file = lowbit.open_gguf(tmp_path / "a.gguf", device=device)
    assert (list(file), file.metadata, file.get("other")) == (list(shapes), {"title": 'a "b"'}, None)
    assert np.array_equal(file["norm"], arrays["norm"])
    assert np.array_equal(file["matrix"].dequantize(), arrays["matrix"])
    assert (file["stack"].shape, file["stack"].device, file.format("stack")) == ((2, 4, 32), device, "f32")


def test_experts_are_encoded_each_by_its_own_importance(device, rng):
    values, importance = rng.standard_normal((3, 600, 256)), rng.random((3, 256))
    experts = lowbit.quantize(values, "q4_k", device, importance=importance)
    for expert in range(3):
        want = lowbit.quantize(values[expert], "q4_k", importance=importance[expert])
        assert np.array_equal(experts.to_blocks()[0, expert], want.to_blocks())
    assert np.array_equal(experts.dequantize(2), want.dequantize())
    values[2, 599, 255] = np.inf
    with pytest.raises(ValueError, match=f"value {values.size - 1} is inf"):
        lowbit.quantize(values, "q4_k")


def test_ctrl_c_stops_quantize():
    # It would take many minutes.
    program = """if True:
        import signal, numpy as np, lowbit
        signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job starts with it ignored
        values = np.broadcast_to(np.random.randn(4096).astype("f4"), (1 << 19, 4096))
        print(flush=True)
        lowbit.quantize(values, "iq1_s")
    """
    with subprocess.Popen(
        [sys.executable, "-c", program], stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    ) as child:
        try:
            child.stdout.readline()
            time.sleep(0.5)
            child.send_signal(signal.SIGINT)
            assert "KeyboardInterrupt" in child.communicate(timeout=10)[1]
        finally:
            child.kill()


def test_ctrl_c_stops_the_command(smollm2, tmp_path):
    arguments = ["quantize", smollm2, tmp_path / "model.gguf", "--type", "iq3_xxs"]
    with subprocess.Popen([sys.executable, "-m", "lowbit", *arguments], stderr=subprocess.DEVNULL) as child:
        while child.poll() is None and not any(tmp_path.iterdir()):
            time.sleep(0.01)
        child.send_signal(signal.SIGINT)
        assert child.wait(10) == -signal.SIGINT and not any(tmp_path.iterdir())


def test_the_command_is_there(command):
    assert command("--version").stdout == f"lowbit {lowbit.__version__}\n"
    failed = command("inspect", "absent.gguf")
    assert failed.returncode == 1 and "absent.gguf" in failed.stderr


def test_the_stubs_have_each_functions_parameters():
    stubs = ast.parse(Path(lowbit.__file__).with_name("_native.pyi").read_text())
    declared = {node.name: node.args for node in stubs.body if isinstance(node, ast.FunctionDef)}
    functions = dict(inspect.getmembers(lowbit._native, inspect.isbuiltin))
    assert set(declared) == set(functions)
    for name, arguments in declared.items():
        parameters = inspect.signature(functions[name]).parameters.values()
        want = [(parameter.name, parameter.kind == parameter.KEYWORD_ONLY) for parameter in parameters]
        assert [(a.arg, False) for a in arguments.args] + [(a.arg, True) for a in arguments.kwonlyargs] == want
