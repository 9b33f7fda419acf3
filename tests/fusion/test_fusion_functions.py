"""The functions that have a vector body but no operator, against mpmath."""

import itertools

import mpmath
import numpy as np
import pytest
from helpers import assert_same, kernels, needs_simd

import ukernel as uk

pytestmark = needs_simd
mpmath.mp.prec = 120

ORACLES = {
    "arctan": mpmath.atan,
    "arcsin": mpmath.asin,
    "arccos": mpmath.acos,
    "tan": mpmath.tan,
    "sinh": mpmath.sinh,
    "cosh": mpmath.cosh,
    "exp2": lambda x: mpmath.mpf(2) ** x,
    "cbrt": lambda x: mpmath.sign(x) * mpmath.cbrt(abs(x)),
    "arctan2": mpmath.atan2,
    "hypot": mpmath.hypot,
    "logaddexp": lambda a, b: max(a, b) + mpmath.log1p(mpmath.exp(max(-abs(a - b), -2000))),
}


def results(name, *inputs):
    """From each vector row, which all have the same bits."""
    function = getattr(np, name)
    fused = uk.fuse((lambda x: function(x)) if function.nin == 1 else lambda x, y: function(x, y))
    first, *others = [k.run(*inputs) for k in kernels(fused, *inputs) if k.backend == "simd"]
    for other in others:
        assert_same(other, first, name)
    return first


def samples(generator, dtype, count):
    info, signs = np.finfo(dtype), generator.choice([-1, 1], count)
    anywhere = np.ldexp(
        generator.uniform(0.5, 1, count), generator.integers(info.minexp - 20, info.maxexp, count)
    )
    ranges = [
        generator.uniform(-n, n, count) for n in (1, 4, 1.01 * np.log(info.max), 1.1 * info.maxexp)
    ]
    return generator.permutation(np.concatenate([anywhere * signs, *ranges]).astype(dtype))


@pytest.mark.parametrize("count", [60, pytest.param(6000, marks=pytest.mark.slow)])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("name", ORACLES)
@np.errstate(all="ignore")
def test_within_4_ulp(name, dtype, count):
    generator, function = np.random.default_rng(0), getattr(np, name)
    inputs = [samples(generator, dtype, count) for _ in range(function.nin)]
    given, rough = results(name, *inputs), function(*inputs)
    assert_same(given[~np.isfinite(rough)], rough[~np.isfinite(rough)], name)
    worst = 0
    for k in np.flatnonzero(np.isfinite(rough) & (rough != 0)):
        operands = [mpmath.mpf(float(x[k])) for x in inputs]
        terms = [abs(max(x[k] for x in inputs)), np.log(2, dtype=dtype)] * (name == "logaddexp")
        unit = np.spacing(max([abs(rough[k]), *terms]))
        worst = max(worst, abs(float(given[k]) - ORACLES[name](*operands)) / float(unit))
    print(f"{name} {dtype}: {float(worst):.2f} ULP")
    assert 0 < worst <= 4


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("name", ORACLES)
@np.errstate(all="ignore")
def test_special_values_are_c99s(name, dtype):
    info, function = np.finfo(dtype), getattr(np, name)
    values = [
        x * sign
        for x in (0.0, 1, np.inf, np.nan, info.max, info.smallest_subnormal)
        for sign in (1, -1)
    ]
    inputs = np.array([*itertools.product(values, repeat=function.nin)], dtype).T.copy()
    given, expected = results(name, *inputs), function(*inputs)
    np.testing.assert_allclose(given, expected, 4 * info.eps, 2 * info.smallest_subnormal)
    assert np.array_equal(np.signbit(given[expected == 0]), np.signbit(expected[expected == 0]))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_whole_answers_are_exact(dtype):
    n = np.arange(-100, 100, dtype=dtype)
    assert_same(results("cbrt", n**3), n)
    assert_same(results("exp2", n), np.ldexp(np.ones_like(n), n.astype(int)))
    assert_same(results("hypot", 3 * n, 4 * n), abs(5 * n))


@pytest.mark.parametrize("dtype", ["int8", "uint16", "int32", "int64", "uint64"])
def test_bits_are_counted(dtype):
    x = np.random.default_rng(0).integers(0, 256, 800, np.uint8).view(dtype)
    x[0] = np.iinfo(dtype).min
    assert results("bitwise_count", x).tolist() == [abs(int(n)).bit_count() for n in x]
