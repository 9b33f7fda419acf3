import itertools
import math

import numpy as np
import pytest
from helpers import FLOATS, assert_same, kernels, rounded

import ukernel as uk
from ukernel.core.dtypes import INTEGERS, limits


@pytest.mark.parametrize("dtype", INTEGERS)
def test_integers_are_exact_up_to_the_ends(dtype):
    low, high = limits(dtype)
    for numbers in [
        (high - 200, high + 1, 1),
        (high, low - 1, -(high // 50)),
        (low, high + 1, high - low),
        (3, 4, 10**30),
    ]:
        for kernel in kernels(uk.arange, *numbers, dtype=dtype):
            assert_same(kernel.run(), np.array(range(*numbers), dtype), kernel.name)


@pytest.mark.parametrize(
    "numbers", [(1, 1.3, 0.1), (0, 3000, 1), (5, -5, -0.013), (-1e-7, 1e-7, 3e-9)]
)
@pytest.mark.parametrize("dtype", FLOATS)
def test_floats_are_rounded_once(dtype, numbers):
    start, stop, step = numbers
    values = (start + i * step for i in itertools.count())
    expected = rounded(list(itertools.takewhile(lambda v: (stop - v) * step > 0, values)), dtype)
    for kernel in kernels(uk.arange, *numbers, dtype=dtype):
        assert_same(kernel.run(), expected, kernel.name)


def test_the_count_is_of_values_before_stop():
    assert len(uk.arange(1, 1.3, 0.1, dtype="float32")) == 3
    assert uk.arange(start=0, stop=2.5, dtype="int8").tolist() == [0, 1, 2]


@pytest.mark.parametrize(
    ("numbers", "count"),
    [
        ((0, 0.9, 0.3), 3),
        ((0, 60e-6, 1e-6), 60),
        ((0, 1, 1 / 3), 3),
        ((0, -60e-6, -1e-6), 60),
        ((1, 1 + 2**-52, 1), 1),  # the first value always counts
        ((0, 2**60 + 1, 2**59), 3),  # with no float, nothing was rounded
        ((0, 1 + 1e-12, 0.25), 5),
        ((5,), 5),
    ],
)
def test_a_last_value_that_is_stop_but_for_rounding_is_left_out(numbers, count):
    for kernel in kernels(uk.arange, *numbers, dtype="float32"):
        assert len(kernel.run()) == count


def test_every_count_of_a_decimal_step():
    for step, count in itertools.product((1e-6, 0.1, 0.3, 0.007), range(1, 200)):
        assert uk.arange.problem(0, round(count * step, 9), step, dtype="f8").output.size == count
    assert (
        uk.arange(stop=3, dtype="int8").tolist() == uk.arange(3, dtype="int8").tolist() == [0, 1, 2]
    )


def test_a_window_writes_only_its_own_part():
    for kernel in kernels(uk.arange, 10, 110, dtype="int16"):
        out = np.zeros(200, "int16")[::2]
        kernel.run(out=out, window=kernel.window().split(4)[2])
        assert out.tolist() == [0] * 50 + list(range(60, 85)) + [0] * 25


@pytest.mark.parametrize(
    ("numbers", "dtype", "cause"),
    [
        ((3, 3), "int8", "start equals stop"),
        ((0, 3, 0), "int8", "step must not be zero"),
        ((0, 3, -1), "float32", "points away"),
        ((0, math.inf), "float32", "finite"),
        ((math.nan, 1), "float32", "finite"),
        ((0.5, 3), "int32", "fractional"),
        ((0, 3, 0.5), "int32", "fractional"),
        ((0, 257), "uint8", "element 256 does not fit uint8"),
        ((1, -2, -1), "uint8", "element -1 does not fit uint8"),
        ((0, 1e5, 1000), "float16", "does not fit float16"),
        ((0, 1e18), "int64", "too large"),
        ((0, 1e18), "float32", "too large"),
        ((1e20, 2e20, 1e-300), "float64", "too large"),
        (("0", 3), "int8", "real number"),
    ],
)
def test_refusals(numbers, dtype, cause):
    assert cause in uk.arange.validate(*numbers, dtype=dtype).reason
    with pytest.raises(uk.ValidationError, match=cause):
        uk.arange(*numbers, dtype=dtype)


def test_an_out_of_another_shape_is_refused():
    with pytest.raises(uk.ValidationError, match=r"\(3,\).*given \(4,\)"):
        uk.arange(0, 3, dtype="int8", out=np.empty(4, "int8"))


def test_the_fast_path_is_for_whole_contiguous_outputs_only():
    expected = np.arange(5, 10005, dtype=np.int32)
    for kernel in kernels(uk.arange, 5, 10005, dtype="int32"):
        for step in (1, 2, -1) * 2:  # the second time, a plan may be known
            out = np.zeros(10000 * abs(step), np.int32)[::step]
            assert_same(kernel.run(out=out), expected, kernel.name)
        assert_same(kernel.run(), expected, kernel.name)
        out = np.zeros(10000, np.int32)
        kernel.run(out=out, window=kernel.window().split(2)[1])
        assert_same(out, np.where(expected >= 5005, expected, 0), kernel.name)
