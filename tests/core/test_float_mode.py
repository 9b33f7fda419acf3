"""Reading and setting a thread's floating-point mode, judged by what arithmetic then gives."""

import contextlib
import ctypes
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from helpers import assert_same

import ukernel as uk
from ukernel.process import float_mode
from ukernel.process.architecture import interpreter_architecture
from ukernel.process.lock import built_once

ARCH = interpreter_architecture()
pytestmark = pytest.mark.skipif(ARCH not in ("x86_64", "aarch64"), reason="the mode is left alone")

TINY = np.array([1], np.uint32).view(np.float32)
IEEE = {"flushes": False, "rounds up": False}


def behaviour():
    one = np.ones(1, np.float32)
    return {
        "flushes": not (TINY + TINY).view(np.uint32)[0],
        "rounds up": bool(one + np.float32(2**-30) > one),
    }


@contextlib.contextmanager
def rounding_up():
    libm = ctypes.CDLL("ucrtbase" if sys.platform == "win32" else None)
    upward = 0x200 if sys.platform == "win32" else 0x800 if ARCH == "x86_64" else 0x400000
    assert libm.fesetround(upward) == 0
    try:
        yield {**IEEE, "rounds up": True}
    finally:
        libm.fesetround(0)


@contextlib.contextmanager
def flushing():
    torch = pytest.importorskip("torch")
    assert torch.set_flush_denormal(True)
    try:
        yield {**IEEE, "flushes": True}
    finally:
        torch.set_flush_denormal(False)


unusual_modes = pytest.mark.parametrize("unusual", [rounding_up, flushing])


@unusual_modes
def test_standard_is_ieee_inside_and_restores_the_callers_mode(unusual):
    with unusual() as expected:
        with pytest.raises(KeyError), float_mode.standard():
            inside = behaviour()
            raise KeyError
        assert (inside, behaviour()) == (IEEE, expected)


@unusual_modes
def test_a_mode_can_be_carried_to_another_thread(unusual):
    def work(mode):
        with float_mode.applied(mode):
            inside = behaviour()
        return inside, behaviour()

    with ThreadPoolExecutor(1) as pool:
        usual = pool.submit(float_mode.current).result()
        with unusual() as expected:
            assert float_mode.current() != usual
            assert pool.submit(work, float_mode.current()).result() == (expected, IEEE)


def test_exception_flags_are_no_part_of_the_mode():
    before = float_mode.current()
    assert float("1e308") * 10 == float("inf")
    assert float_mode.current() == before


@unusual_modes
def test_what_is_built_once_is_built_in_the_standard_mode(unusual):
    with unusual() as expected:
        assert (built_once(behaviour)(), behaviour()) == (IEEE, expected)


@pytest.mark.parametrize("backend", ["simd", "portable"])
def test_workers_take_the_callers_mode_for_each_job(backend):
    x = np.full(1 << 23, 1e-39, np.float32)
    with uk.use(backends=[backend, "reference"], threads=2):
        kernel = uk.add.configure(x, x)
    for _ in range(2):
        with flushing():
            flushed = kernel.run(x, x)
        assert not flushed.view(np.uint32).any()
        assert (kernel.run(x, x) == x + x).all()


@unusual_modes
@pytest.mark.parametrize("backend", ["simd", "portable"])
def test_no_table_or_parameter_depends_on_the_mode_that_it_was_made_in(unusual, backend):
    x = np.arange(1 << 16, dtype=np.uint16).view(pytest.importorskip("ml_dtypes").bfloat16)
    tiny = np.float32([1e-39, 3e-39])
    expected = uk.leaky_relu(x, alpha=0.123, kernel="reference")
    with unusual(), uk.use(backends=[backend, "reference"]):
        table = uk.leaky_relu.configure(x, alpha=0.123)
        quantize = uk.quantize.configure(tiny, quant=uk.Quantization(1e-39), dtype="int8")
    assert table.name.endswith("_lut")
    assert_same(table.run(x), expected)
    assert quantize.run(tiny).tolist() == [1, 3]
