"""The transcendental functions and `power`. test_sweep.py has their accuracy in float32."""

import math
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from helpers import FLOATS, HALF_FLOATS, assert_same, every, kernels, needs_simd, rounded, wide

import ukernel as uk
from ukernel import vector

INF, NAN = math.inf, math.nan
in_both_widths = pytest.mark.parametrize("dtype", ["float32", "float64"])

# C99's results, as {input: result}. Zeros are apart, since a dict cannot tell 0.0 from -0.0.
SPECIAL = {
    "exp": ((1, 1), {-INF: 0, INF: INF, -1000: 0, 1000: INF}),
    "expm1": ((0.0, -0.0), {-INF: -1, INF: INF, -1000: -1, 1000: INF}),
    "log": ((-INF, -INF), {-INF: NAN, INF: INF, -1: NAN, -6e-8: NAN, 1: 0}),
    "log1p": ((0.0, -0.0), {-INF: NAN, INF: INF, -1: -INF, -1.125: NAN, -2: NAN}),
    "sin": ((0.0, -0.0), {-INF: NAN, INF: NAN, math.pi / 2: 1}),
    "cos": ((1, 1), {-INF: NAN, INF: NAN, math.pi: -1}),
    "erf": ((0.0, -0.0), {-INF: -1, INF: 1, -7: -1, 7: 1}),
    "tanh": ((0.0, -0.0), {-INF: -1, INF: 1, -30: -1, 30: 1}),
    "sigmoid": ((0.5, 0.5), {-INF: 0, INF: 1, -1000: 0, 50: 1}),
    "gelu": ((0.0, -0.0), {INF: INF, 50: 50}),
}


def vector_kernels(op, *inputs):
    """Each vector implementation that this CPU can run."""
    return [kernel for kernel in kernels(op, *inputs) if kernel.backend == "simd"]


def operator_of(body, dtype):
    """The vector kernels of an operator that has only this body."""

    @uk.operator("test.function", elementwise=True)
    def function(x):
        raise AssertionError("the reference is not the oracle here")

    vector.body(function, dtype)(body)
    *implementations, _ = kernels(function, uk.TensorInfo((None,), dtype), vector=False)
    assert implementations
    return implementations


@needs_simd
@pytest.mark.medium
def test_hard_cases_are_within_the_bounds():
    script = Path(__file__).parents[2] / "scripts" / "hard_cases.py"
    done = subprocess.run(
        [sys.executable, script, "--count", "150"], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    for implementation in "f64_sin", "f64_log10", "f32_power", "f64_power":
        assert f"_{implementation})" in done.stdout


@pytest.mark.parametrize("name", SPECIAL)
@pytest.mark.parametrize("dtype", FLOATS)
def test_special_values(dtype, name):
    at_zeros, others = SPECIAL[name]
    x = rounded([0.0, -0.0, NAN, *others], dtype)
    expected = rounded([*at_zeros, NAN, *others.values()], dtype)
    for kernel in kernels(getattr(uk, name), x):
        assert_same(kernel.run(x), expected, kernel.name)


@needs_simd
@in_both_widths
@pytest.mark.parametrize("op", [uk.sin, uk.cos], ids=lambda op: op.name)
def test_a_huge_angle_changes_nothing_for_its_neighbours(op, dtype):
    x = np.random.default_rng(0).uniform(-1e5, 1e5, 2000).astype(dtype)
    is_huge = np.arange(len(x)) % 7 == 0
    mixed = np.where(is_huge, x * 1e30, x)
    expected = [getattr(math, op.name)(angle) for angle in mixed.tolist()]
    for kernel in vector_kernels(op, x):
        y = kernel.run(mixed)
        assert_same(y[~is_huge], kernel.run(x)[~is_huge], kernel.name)
        np.testing.assert_allclose(y, expected, rtol=4 * np.finfo(dtype).eps)


@in_both_widths
def test_the_sine_never_passes_one(dtype):
    x = (math.pi / 2 + np.linspace(-5, 5, 20001) * np.finfo(dtype).eps ** 0.5).astype(dtype)
    for kernel in kernels(uk.sin, x):
        assert kernel.run(x).max() == 1


@needs_simd
@pytest.mark.usefixtures("scratch_table")
@in_both_widths
@pytest.mark.parametrize("base", [2, 10])
def test_the_logarithm_of_a_power_of_its_base_is_exact(base, dtype):
    info = np.finfo(dtype)
    whole = range(int(math.log(info.tiny, base)), int(math.log(info.max / 2, base)))
    x = np.array([*(base**k for k in whole), 0, -0.0, INF, -1, NAN], np.float64).astype(dtype)
    expected = np.array([*whole, -INF, -INF, INF, NAN, NAN], dtype)
    for kernel in operator_of(getattr(vector, f"log{base}"), dtype):
        assert_same(kernel.run(x), expected, kernel.name)


def c99_power(a, b):
    """Python's, which raises where C99 gives NaN or an infinity."""
    try:
        return math.pow(a, b)
    except (ValueError, OverflowError):
        if a < 0 and b % 1:
            return NAN
        return math.copysign(INF, a) if b % 2 == 1 else INF


@pytest.mark.parametrize("dtype", FLOATS)
def test_power_of_every_pair_of_special_values(dtype):
    bases = np.array([0, 2.0**-8, 1, 16, INF, NAN])
    exponents = np.array([0, 0.25, 0.5, 1, 2, 2.5, 3, 4, 5, 255, 2048, INF, NAN])
    a, b = (np.ravel(grid) for grid in np.meshgrid([*bases, *-bases], [*exponents, *-exponents]))
    expected = rounded(list(map(c99_power, a.tolist(), b.tolist())), dtype)
    a, b = rounded(a, dtype), rounded(b, dtype)
    for kernel in kernels(uk.power, a, b):
        assert_same(kernel.run(a, b), expected, kernel.name)
        for i in range(len(a)):  # with no neighbour to ask for the special cases
            alone = kernel.run(np.full_like(a, a[i]), np.full_like(b, b[i]))
            assert_same(alone[:1], expected[i : i + 1], f"{kernel.name}: {a[i]} ** {b[i]}")


@in_both_widths
def test_powers_that_a_float_can_hold_are_exact(dtype):
    info = np.finfo(dtype)
    whole = [(a, b, a**b) for a in range(-300, 300) for b in range(54)]
    roots = [(a**4, b / 4, a**b) for a in range(2, 60) for b in range(8)]
    cases = [case for case in whole + roots if abs(case[2]) <= 2 ** (info.nmant + 1)]
    cases += [(2, b, 2.0**b) for b in range(info.minexp - info.nmant, info.maxexp)]
    patterns = np.frombuffer(np.random.default_rng(0).bytes(40_000), dtype)
    cases += [(a, 1, a) for a in patterns.tolist()]
    a, b, expected = (np.array(column, dtype) for column in zip(*cases, strict=True))
    for kernel in kernels(uk.power, a, b):
        assert_same(kernel.run(a, b), expected, kernel.name)


SHORT_CUTS = {2: np.square, 0.5: np.sqrt, -1: np.reciprocal, 3: lambda x: x * x * x}


@needs_simd
@in_both_widths
def test_a_power_does_not_depend_on_the_exponents_beside_it(dtype):
    random = np.random.default_rng(1)
    a, choices = random.uniform(0.01, 50, 4000).astype(dtype), [*SHORT_CUTS, 1, 4, 2.2]
    for kernel in vector_kernels(uk.power, a, a):
        for other in choices:
            b = np.where(random.random(len(a)) < 0.9, other, random.choice(choices, len(a)))
            mixed = kernel.run(a, b.astype(dtype))
            for exponent in choices:
                alike = kernel.run(a, np.full_like(a, exponent))
                assert_same(mixed[b == exponent], alike[b == exponent], kernel.name)
                if exponent in SHORT_CUTS:
                    assert_same(alike, SHORT_CUTS[exponent](a), kernel.name)


@needs_simd
@pytest.mark.usefixtures("scratch_table")
@pytest.mark.parametrize("exponent", [2, 0.5, 2.2])
def test_power_takes_a_python_number_on_either_side(exponent):
    x = np.linspace(0, 9, 100, dtype=np.float32)
    for kernel in operator_of(lambda x: vector.power(x, exponent), "float32"):
        assert_same(kernel.run(x), uk.power(x, exponent), kernel.name)
    for kernel in operator_of(lambda x: vector.power(exponent, x), "float32"):
        assert_same(kernel.run(x), uk.power(exponent, x), kernel.name)


@pytest.mark.parametrize("exponent", [-1.3, 0.5, 2.2, 7])
@pytest.mark.parametrize("dtype", HALF_FLOATS)
def test_power_of_every_16_bit_base_is_within_one_ulp(dtype, exponent):
    a, b = every(dtype), rounded([exponent], dtype)
    expected = rounded([c99_power(base, float(b[0])) for base in wide(a).tolist()], dtype)
    is_number = ~np.isnan(wide(expected))
    for kernel in kernels(uk.power, a, b):
        y = kernel.run(a, b)
        assert_same(y[~is_number], expected[~is_number], kernel.name)
        steps = y.view(np.uint16).astype(int) - expected.view(np.uint16)
        assert np.abs(steps[is_number]).max() <= 1, kernel.name


@needs_simd
@pytest.mark.usefixtures("scratch_table")
@pytest.mark.parametrize("k", [0.5, 1e30])
def test_a_function_of_a_parameter_has_the_same_bits_as_of_an_element(k):
    @uk.operator("test.of_parameter", elementwise=True)
    def of_parameter(x, *, k):
        raise AssertionError("the reference is not the oracle here")

    @vector.body(of_parameter, "float32")
    def body(x, k):
        return vector.power(x, k) * vector.sin(k) + vector.log(k) * vector.power(0.9, k)

    x, ks = np.linspace(0, 1, 50, dtype=np.float32), np.full(50, k, np.float32)
    expected = uk.power(x, ks) * uk.sin(ks) + uk.log(ks) * uk.power(0.9, ks)
    *implementations, _ = kernels(of_parameter, x, vector=False, k=k)
    assert implementations
    for kernel in implementations:
        assert_same(kernel.run(x), expected, kernel.name)


@in_both_widths
def test_exp_near_the_ends_of_the_normal_range_does_not_depend_on_its_neighbours(dtype):
    edge = math.log(np.finfo(dtype).max)
    x = np.linspace(edge - 4, edge + 0.5, 4096)
    x = np.concatenate([x, -x, math.log(np.finfo(dtype).eps) - x]).astype(dtype)
    beside_a_mask = np.stack([x, np.full_like(x, -np.inf)], axis=1).ravel()
    with np.errstate(all="ignore"):
        exact = np.exp(x.astype(np.longdouble)).astype(dtype)
    for kernel in vector_kernels(uk.exp, uk.TensorInfo([None], dtype)):
        alone, mixed = kernel.run(x), kernel.run(beside_a_mask)
        np.testing.assert_array_max_ulp(alone, exact, 1)
        assert alone.tobytes() == mixed[::2].tobytes()
        assert mixed[1::2].tobytes() == bytes(x.nbytes)
