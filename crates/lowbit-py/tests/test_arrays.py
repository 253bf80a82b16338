"""How arrays get in and out, whatever their layout, library, thread or process."""

import ctypes
import multiprocessing
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import lowbit


@pytest.fixture
def weight(rng):
    return lowbit.quantize(rng.standard_normal((48, 64)), "q4_0")


def test_any_layout_gives_the_same_bits(weight, rng):
    base = rng.standard_normal((128, 6, 4), np.float32)
    for _ in range(100):
        steps = rng.choice([-2, -1, 1, 2], 3)
        x = base[:: steps[0], :: steps[1], :: steps[2]][:64].transpose(*rng.permutation([1, 2]), 0)
        assert np.array_equal(lowbit.linear(x, weight), lowbit.linear(x.copy(), weight))
        assert np.array_equal(lowbit.softmax(x), lowbit.softmax(x.copy()))
    row = base[:64, 0, 0].copy()
    unaligned = np.frombuffer(b"-" + row.tobytes(), np.float32, offset=1)
    for x in (unaligned, np.broadcast_to(row, (3, 64))):
        assert (lowbit.linear(x, weight) == lowbit.linear(row, weight)).all()


class Bare:
    """An array of a library that has nothing but DLPack."""

    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


def test_any_dlpack_tensor_is_used_in_place():
    x, residual = np.ones((1, 8), np.float32), np.ones((1, 8), np.float32)
    assert (lowbit.rms_norm(Bare(x), eps=0, residual=Bare(residual)) == 1).all() and (residual == 2).all()


def test_bad_arrays_name_their_cause(weight):
    x = np.ones((2, 64), np.float32)
    refusals = [
        (TypeError, "not booleans", lambda: lowbit.embedding(np.array([True]), weight)),
        (ValueError, "add takes no alpha", lambda: lowbit.tensor.binary("add", x, x, alpha=2)),
        (ValueError, "elu takes no beta", lambda: lowbit.tensor.unary("elu", x, beta=2)),
        (TypeError, "f64", lambda: lowbit.linear(x.astype(float), weight)),
        (TypeError, "complex64", lambda: lowbit.linear(x.astype("c8"), weight)),
        (TypeError, "no type tiny", lambda: lowbit.linear(x, weight, dtype="tiny")),
        (TypeError, "integers", lambda: lowbit.embedding(x, weight)),
        (ValueError, "64", lambda: lowbit.linear(x[:, :32], weight)),
        (ValueError, "linear", lambda: lowbit.linear(x[0, 0, ...], weight)),
        (ValueError, "rank", lambda: lowbit.softmax(x.reshape((1,) * 8 + (-1,)))),
        (ValueError, "int3", lambda: lowbit.linear(x, weight, activations="int3")),
        (ValueError, "overlap in memory", lambda: lowbit.rms_norm(x, residual=x)),
        (ValueError, "read-only", lambda: lowbit.rms_norm(x, residual=np.broadcast_to(x + 1, x.shape))),
        (ValueError, "reversed", lambda: lowbit.rms_norm(x, residual=(x + 1)[::-1])),
    ]
    for kind, cause, call in refusals:
        with pytest.raises(kind, match=cause):
            call()


def test_a_result_outlives_the_next_call_of_its_shape(weight, rng):
    x = rng.standard_normal((7, 64), np.float32)
    first = lowbit.linear(x, weight)
    kept, second = first.copy(), lowbit.linear(-x, weight)
    assert np.array_equal(first, kept) and not np.array_equal(first, second)


def test_threads_get_their_own_results(weight, rng):
    inputs = list(rng.standard_normal((64, 7, 64), np.float32))
    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(lambda x: lowbit.linear(x, weight), inputs))
    assert np.array_equal(results, [lowbit.linear(x, weight) for x in inputs])


def test_other_threads_run_during_an_op(weight):
    """With switching all but off, the other thread gets a turn only if the op lets go of the interpreter."""
    x, woken, ran = np.ones((4096, 64), np.float32), threading.Event(), []
    other, interval = threading.Thread(target=lambda: ran.append(woken.wait())), sys.getswitchinterval()
    lowbit.linear(x, weight)
    sys.setswitchinterval(1000)
    try:
        other.start()
        woken.set()
        assert any(lowbit.linear(x, weight).size and ran for _ in range(1000))
    finally:
        sys.setswitchinterval(interval)
        other.join()


def product(values):
    return lowbit.linear(values, lowbit.quantize(values, "q4_k"))


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_can_go_on(rng):
    values = rng.standard_normal((256, 256), np.float32)
    want = product(values)
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert np.array_equal(pool.apply_async(product, [values]).get(60), want)


class OnCard:
    """An array that claims to be on the stand-in's GPU, whose memory is the host's."""

    def __init__(self, array):
        self.array, self.streams = array, []

    def __dlpack_device__(self):
        return 10, 2

    def __dlpack__(self, stream=None, **_):
        self.streams.append(stream)
        capsule, pointer_of = self.array.__dlpack__(), ctypes.pythonapi.PyCapsule_GetPointer
        pointer_of.restype, pointer_of.argtypes = ctypes.c_void_p, [ctypes.py_object, ctypes.c_char_p]
        (ctypes.c_int32 * 2).from_address(pointer_of(capsule, b"dltensor") + 8)[:] = self.__dlpack_device__()
        return capsule

    def __array_namespace__(self):
        return self

    float32 = np.float32

    def empty(self, shape, dtype):
        return OnCard(np.full(shape, np.nan, dtype))


def use_a_card():
    x = OnCard(np.full((2, 8), 3, np.float32))
    y = lowbit.rms_norm(x, np.arange(8, dtype=np.float32), eps=0)
    assert x.streams == [0] and np.allclose(y.array, np.arange(8))
    with pytest.raises(ValueError, match="is on hip:2, but the op runs on cpu"):
        lowbit.linear(x, lowbit.quantize(x, "f32"))


@pytest.mark.skipif("LOWBIT_TEST_STAND_IN" not in os.environ, reason="needs the stand-in for ROCm")
def test_an_array_on_a_card_stays_there():
    folder = os.environ["LOWBIT_TEST_STAND_IN"]
    variables = {"LOWBIT_ROCM": folder, "LOWBIT_CACHE": f"{folder}/kernels"}
    subprocess.run([sys.executable, __file__], env=os.environ | variables, check=True, timeout=120)


if __name__ == "__main__":
    use_a_card()
