import numpy as np
import pytest
from helpers import FLOATS, assert_same, kernels, rounded, wide
from images import any_padding, laid_out, pooled

import ukernel as uk


def problems(name, count=4):
    random = np.random.default_rng(list(name.encode()))
    for _ in range(count):
        size, stride = (tuple(random.integers(1, n, 2).tolist()) for n in (5, 4))
        window = {"size": size, "stride": stride}
        window["padding"] = any_padding(random, [side - 1 for side in size])
        shape = 2, *random.integers(4, 10, 2), random.choice([3, 70])
        # Mostly negative, so that a padding of zeros would win.
        values = random.normal(-40, 30, shape).clip(-128, 127) + 128 * (name == "uint8")
        yield (
            laid_out(random, rounded(values, name) if name in FLOATS else values.astype(name)),
            window,
        )


@pytest.mark.parametrize("name", [*FLOATS, "int8", "uint8"])
def test_max_pool2d(name):
    for x, window in problems(name):
        if name in FLOATS:
            x[0, 1::3, 1::3, 1], x[1, ..., 2] = np.nan, -np.inf
        expected = pooled(x, np.max, **window).astype(x.dtype)
        for kernel in kernels(uk.max_pool2d, x, **window):
            assert_same(kernel.run(x), expected, f"{kernel.name} {window}", signed_zeros=False)


@pytest.mark.parametrize("name", FLOATS)
def test_avg_pool2d(name):
    for x, window in problems(name):
        expected = pooled(x, np.mean, **window)
        unit = 2.0**-52 if name == "float64" else 2.0**-24
        bound = sum(window["size"]) * unit * pooled(abs(x), np.mean, **window)
        bound += wide(np.spacing(abs(rounded(expected, name))))
        for kernel in kernels(uk.avg_pool2d, x, **window):
            assert (abs(wide(kernel.run(x)) - expected) <= bound).all(), (kernel.name, window)


def test_the_stride_defaults_to_the_size_and_threads_share_an_image():
    x = np.random.default_rng(0).normal(size=(1, 121, 90, 64)).astype(np.float32)
    with uk.use(threads=3):
        for kernel in kernels(uk.max_pool2d, x, size=(2, 3)):
            assert_same(kernel.run(x), x[:, :120].reshape(1, 60, 2, 30, 3, 64).max((2, 4)))


def test_a_maximum_keeps_the_quantization():
    x = uk.TensorInfo((1, 4, 4, 2), "int8", uk.Quantization(0.5, 3))
    assert uk.max_pool2d.problem(x, size=2).output == uk.TensorInfo((1, 2, 2, 2), "int8", x.quant)


X = np.zeros((1, 5, 5, 2), np.float32)


@pytest.mark.parametrize(
    ("attempt", "cause"),
    [
        (lambda: uk.max_pool2d(X[0], size=2), "shape"),
        (lambda: uk.max_pool2d(X, size=0), "size must be"),
        (lambda: uk.max_pool2d(X, size=6), "no smaller than the 6×6"),
        (lambda: uk.max_pool2d(X, size=2, padding=2), "must hold a pixel"),
        (lambda: uk.avg_pool2d(X[:, :0], size=2, padding=1), "must hold a pixel"),
        (lambda: uk.avg_pool2d(X.astype(np.int8), size=2), "given int8"),
    ],
)
def test_refusals(attempt, cause):
    with pytest.raises(uk.ValidationError, match=cause):
        attempt()


def test_an_implementation_gets_the_default_stride_as_a_pair(scratch_table):
    x, seen = np.ones((1, 6, 6, 1), np.float32), []

    @uk.max_pool2d.register("apart", when=uk.selectors.param(stride=None))
    def prepare(problem):
        seen.append(problem.params["stride"])
        return print

    assert uk.max_pool2d.configure(x, size=(2, 3)).name == "apart" and seen == [(2, 3)]
    assert uk.max_pool2d.explain(x, size=2, stride=1).chosen != "apart"
