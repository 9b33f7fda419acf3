import gc
import sys
import tracemalloc

import numpy as np
import pytest
from helpers import needs_simd, python

import ukernel as uk

MEASURE = """
    import gc, numpy as np, ukernel as uk

    def resident():
        with open("/proc/self/statm") as file:
            return int(file.read().split()[1]) * 4096

    x = np.ones(100_000, np.float32)
    pixels = np.ones(8, np.uint8)
    for n in range(1, {calls} + 1):
        {call}
        if n % 1000 == 0:
            gc.collect()  # a free-threaded Python lets megabytes of garbage gather
        if n == {calls} // 5:
            warm = resident()
    print(resident() - warm)
"""

NEW_SHAPES = "uk.add(x[:n], 1), n % 8 or uk.relu(x[: 3 * (n // 3) : 3])"
NEW_SCALES = (
    "uk.quantize(x[:8], quant=uk.Quantization(1 / n), dtype='int8'), "
    "uk.elu.configure(q := uk.TensorInfo((8,), 'uint8', uk.Quantization(1 / n)), out=q).run(pixels)"
)
NEW_TABLES = "uk.leaky_relu(x[:8].astype('f2'), alpha=n)"


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize(
    ("call", "calls"),
    [
        pytest.param(NEW_SHAPES, 15_000, id="shapes"),
        pytest.param(NEW_SHAPES, 100_000, id="many shapes", marks=pytest.mark.slow),
        pytest.param(NEW_SCALES, 10_000, id="scales"),
        pytest.param(NEW_TABLES, 2000, id="tables"),
    ],
)
@pytest.mark.medium
def test_memory_stays_flat(call, calls):
    assert int(python(MEASURE.format(call=call, calls=calls), timeout=600)) < 2 << 20


@needs_simd
@pytest.mark.slow
@pytest.mark.parametrize("threads", [1, 2])
def test_more_than_two_billion_elements(threads):
    x = np.resize(np.arange(-125, 126, dtype=np.int8), 251 * (2**31 // 251 + 1000))
    with uk.use(backends=["simd"], threads=threads):
        uk.add(x, 100, out=x)
        uk.subtract(x[::-1], 1, out=x[::-1])
    period = np.minimum(np.arange(-125, 126) + 100, 127) - 1
    rows = x.reshape(-1, 251)
    assert (rows.min(0) == period).all() and (rows.max(0) == period).all()


@needs_simd
def test_one_small_workspace_is_kept_and_no_large_one():
    small, large = (np.ones((5, n, 7), np.float32, order="F") for n in (20_000, 200_000))
    for x in (small, large):
        uk.sum(x)
    tracemalloc.start()
    try:
        for x in (large, small, large, small):
            assert uk.sum(x) == x.size
        assert tracemalloc.get_traced_memory()[0] < 2 * small.nbytes
        tracemalloc.reset_peak()
        uk.sum(small)
        now, peak = tracemalloc.get_traced_memory()
        assert peak - now < small.nbytes // 10
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("block", [None, 4], ids=["by channel", "by block"])
@pytest.mark.medium
def test_few_kernels_are_kept_whose_quantization_has_arrays(block):
    codes, scales = (
        np.ones((8192, 1) if block else (256, 1), np.int8),
        np.ones((8192, 1) if block else 256),
    )

    def call(n):
        quant = uk.Quantization(scales * n, axis=1 if block else 0, block=block)
        for _ in range(3):  # the last finds a record
            assert uk.dequantize(codes, quant=quant)[0, 0] == n

    call(1)
    uk.clear_cache()
    tracemalloc.start()
    try:
        held = []
        for n in range(1, 81):
            call(n)
            if n % 40 == 0:
                gc.collect()
                held.append(tracemalloc.get_traced_memory()[0])
    finally:
        tracemalloc.stop()
    assert held[1] < 1.1 * held[0]
