"""Work beyond the caches is stored around them, which needs aligned addresses."""

import numpy as np
import pytest
from helpers import assert_same, kernels, needs_simd

import ukernel as uk
from ukernel.planning import elementwise

RANDOM = np.random.default_rng(9)


@pytest.fixture
def everything_is_huge(monkeypatch):
    monkeypatch.setattr(elementwise, "bytes_touched", lambda *_: 1 << 40)
    with uk.use(threads=1):
        yield


@pytest.mark.usefixtures("everything_is_huge")
@pytest.mark.parametrize("dtype", ["int8", "float16", "float32", "float64"])
@pytest.mark.parametrize(
    ("shape", "other"), [((9001,), (9001,)), ((5000, 3), (3,)), ((3, 5001), ())]
)
def test_every_alignment_and_nothing_beyond(dtype, shape, other):
    a, b = (RANDOM.integers(0, 40, size).astype(dtype) for size in (shape, other))
    for kernel in kernels(uk.add, a, b):
        for offset in range(1, 66):
            memory = np.full(a.size + 130, -1, dtype)
            out = memory[offset : offset + a.size].reshape(shape)
            assert_same(kernel.run(a, b, out=out), a + b, kernel.name)
            assert_same(kernel.run(out, b, out=out), a + b + b, kernel.name)
            assert np.count_nonzero(memory == -1) == 130


@pytest.mark.usefixtures("everything_is_huge")
def test_long_rows_that_each_start_at_another_alignment():
    x = RANDOM.normal(size=(40, 5003)).astype(np.float32)
    for kernel in kernels(uk.cast, x[:, :5000], dtype="float16"):
        out = np.zeros(x.shape, np.float16)
        kernel.run(x[:, :5000], out=out[:, :5000])
        assert_same(out[:, :5000], x[:, :5000].astype(np.float16), kernel.name)
        assert not out[:, 5000:].any()


@needs_simd
@pytest.mark.skipif(uk.host_cpu().arch != "x86_64", reason="only x86 targets stream")
@pytest.mark.parametrize("dtype", ["int8", "float16", "float32"])
def test_the_code_keeps_its_streaming_store_and_fence(dtype):
    x = uk.TensorInfo((None,), dtype)
    code = uk.add.configure(x, x).assembly()
    assert "vmovnt" in code and "sfence" in code
