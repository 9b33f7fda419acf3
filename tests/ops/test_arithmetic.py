import functools
import itertools
import math

import numpy as np
import pytest
from helpers import FLOATS, assert_same, every, kernels, rounded, wide
from hypothesis import given, settings
from hypothesis import strategies as st

import ukernel as uk
from ukernel.core.dtypes import INTEGERS, limits, resolve
from ukernel.testing.values import extremes


def int_power(a, b, modulus):
    if b < 0:
        return a ** (b % 2) if abs(a) == 1 else 0
    if b > 200 and abs(a) > 1:  # far out of range: keep the sign and the low bits
        return pow(a, b, modulus) + 2 * modulus * (-1 if a < 0 and b % 2 else 1)
    return a**b


ON_INTS = {
    "add": lambda a, b, _: a + b,
    "subtract": lambda a, b, _: a - b,
    "multiply": lambda a, b, _: a * b,
    "divide": lambda a, b, _: a // b if b else 0,
    "minimum": lambda a, b, _: min(a, b),
    "maximum": lambda a, b, _: max(a, b),
    "squared_difference": lambda a, b, _: (a - b) ** 2,
    "power": int_power,
    "prelu": lambda a, b, _: a if a > 0 else a * b,
}


def check_integers(name, dtype, pairs):
    low, high = limits(dtype)
    modulus = high - low + 1
    a, b = (np.array(side, dtype) for side in zip(*pairs, strict=True))
    exact = [ON_INTS[name](x, y, modulus) for x, y in pairs]
    policies = {
        "saturate": [min(max(n, low), high) for n in exact],
        "wrap": [(n - low) % modulus + low for n in exact],
    }
    vector = name != "power" and "64" not in dtype
    for overflow, expected in policies.items():
        for kernel in kernels(getattr(uk, name), a, b, overflow=overflow, vector=vector):
            assert_same(kernel.run(a, b), np.array(expected, dtype), f"{kernel.name} {overflow}")


@pytest.mark.parametrize("dtype", ["int8", "uint8"])
@pytest.mark.parametrize("name", ON_INTS)
def test_every_pair_of_bytes(name, dtype):
    check_integers(name, dtype, list(itertools.product(every(dtype).tolist(), repeat=2)))


@pytest.mark.parametrize("dtype", INTEGERS[2:])
@pytest.mark.parametrize("name", ON_INTS)
def test_wider_integers(name, dtype):
    check_integers(
        name, dtype, list(itertools.product(extremes(np.dtype(dtype)).tolist(), repeat=2))
    )
    numbers = st.integers(*limits(dtype))

    @settings(max_examples=10, derandomize=True, deadline=None, database=None)
    @given(st.lists(st.tuples(numbers, numbers), min_size=1, max_size=40))
    def agrees_with_python(pairs):
        check_integers(name, dtype, pairs)

    agrees_with_python()


@pytest.mark.parametrize("dtype", ["int32", "uint32", "int64", "uint64"])
@pytest.mark.medium
def test_products_at_the_edge_of_half_the_bits(dtype):
    root, (low, _) = 1 << 4 * np.dtype(dtype).itemsize, limits(dtype)
    near = [sign * (n + k) for sign in (1, -1) for n in (root // 2, root) for k in (-1, 0, 1)]
    for pair in itertools.product([n for n in (3, *near) if n >= low], repeat=2):
        check_integers("multiply", dtype, [pair] * 70)


# float64 has over twice the digits of the narrower types, so rounding its result is correct.
ON_FLOATS = {
    "add": lambda a, b, _: a + b,
    "subtract": lambda a, b, _: a - b,
    "multiply": lambda a, b, _: a * b,
    "divide": lambda a, b, _: a / b,
    "minimum": lambda a, b, _: np.where(np.isnan(a + b) & (a != -b), np.nan, np.where(a < b, a, b)),
    "maximum": lambda a, b, _: np.where(np.isnan(a + b) & (a != -b), np.nan, np.where(a > b, a, b)),
    "squared_difference": lambda a, b, dtype: wide(rounded(a - b, dtype)) ** 2,
    "prelu": lambda a, b, _: np.where(a > 0, a, a * b),
}


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("name", ON_FLOATS)
def test_floats_are_correctly_rounded(name, dtype):
    special = extremes(resolve(dtype))
    noise = np.frombuffer(np.random.default_rng(1).bytes(1 << 18), special.dtype).reshape(2, -1)
    a = np.concatenate([np.repeat(special, len(special)), noise[0]])
    b = np.concatenate([np.tile(special, len(special)), noise[1]])
    with np.errstate(all="ignore"):
        expected = rounded(ON_FLOATS[name](wide(a), wide(b), dtype), dtype)
    for kernel in kernels(getattr(uk, name), a, b):
        assert_same(kernel.run(a, b), expected, kernel.name, signed_zeros="imum" not in name)


@pytest.mark.parametrize(
    ("a", "b", "expected"),
    [
        (-math.inf, 0.5, math.inf),
        (-0.0, 0.5, 0.0),
        (1, math.nan, 1),
        (math.nan, 0, 1),
        (-8, 1 / 3, math.nan),
        (-0.0, -3, -math.inf),
        (-1, math.inf, 1),
        (2, 10, 1024),
    ],
)
@pytest.mark.parametrize("dtype", FLOATS)
def test_float_power_follows_c99(dtype, a, b, expected):
    assert_same(uk.power(rounded([a] * 3, dtype), b), rounded([expected] * 3, dtype))


@pytest.mark.parametrize(
    ("name", "dtype", "a", "b", "expected"),
    [
        ("add", "int16", 30000, 30000, 32767),
        ("divide", "int32", -(2**31), -1, 2**31 - 1),
        ("divide", "int32", -7, 2, -4),
        ("divide", "int32", 5, 0, 0),
        ("squared_difference", "int16", 300, 0, 32767),
        ("prelu", "int16", -300, 300, -32768),
        ("power", "uint8", 2, 15, 255),
        ("add", "float32", math.inf, 1, math.inf),
    ],
)
def test_cases_that_native_libraries_get_wrong(name, dtype, a, b, expected):
    assert getattr(uk, name)(np.full(70, a, dtype), b).tolist() == [expected] * 70


@pytest.mark.parametrize(
    ("dtype", "scalar", "cause"),
    [
        ("int8", 128, "from -128 to 127; given 128"),
        ("uint8", -1, "from 0 to 255; given -1"),
        ("int32", 1.0, "wanted an int"),
        ("float16", 65520, "range of float16"),
        ("float32", 1e39, "range of float32"),
        ("float64", 10**400, "range of float64"),
        ("float32", 1j, "real number"),
    ],
    ids=lambda value: str(value)[:12],
)
def test_a_scalar_that_does_not_fit_is_refused(dtype, scalar, cause):
    x = np.ones(4, dtype)
    for call in (
        functools.partial(uk.add, overflow="wrap"),
        uk.maximum,
        uk.add.configure(x, 1).run,
    ):
        for _ in range(3):  # a scalar is data, so the fast path has to refuse it too
            call(x, 1), call(x, 0)
        with pytest.raises(uk.ValidationError, match=cause):
            call(x, scalar)


def test_scalars_round_once_and_may_come_first():
    assert uk.subtract(1, np.array([3], "int8")).tolist() == [-2]
    assert uk.add(np.zeros(1, "float16"), 65519)[0] == 65504
    assert uk.add(np.zeros(1, "float16"), math.inf)[0] == math.inf
    assert int(uk.add(np.zeros(1, "float32"), 2**70 + 2**46 + 1)[0]) == 2**70 + 2**47


def test_numpy_scalars_have_a_dtype_unless_it_is_that_of_a_python_number():
    assert uk.add(np.ones(2, "float32"), np.float32(2)).tolist() == [3, 3]
    for _ in range(3):
        assert_same(uk.divide(np.ones(2, "float32"), np.sqrt(64)), np.full(2, 0.125, "float32"))
        assert_same(uk.add(np.ones(2, "int8"), np.int64(2)), np.full(2, 3, "int8"))
    for other in (np.float16(2), np.array(2.0)):
        with pytest.raises(uk.ValidationError, match=r"float32 and float(16|64).*uk\.cast"):
            uk.add(np.ones(2, "float32"), other)


@pytest.mark.parametrize("dtype", INTEGERS)
@pytest.mark.parametrize("name", ["add", "subtract", "multiply"])
def test_saturation_takes_any_finite_number(name, dtype):
    op, (low, high), x = getattr(uk, name), limits(dtype), extremes(np.dtype(dtype))
    working = np.float32 if x.itemsize <= 2 else np.float64

    def expected(a, b, number):
        if isinstance(number, float) or not -(2**63) <= number < 2**64:
            with np.errstate(all="ignore"):
                real = np.nan_to_num(ON_INTS[name](working(a), working(b), None))
            return min(max(round(float(real)), low), high)
        return min(max(ON_INTS[name](a, b, None), low), high)

    for number in [low - 1, high + 1, -70_000, -(2**63), 2**64 - 1, 2**70, 1.5, -0.5, -1e300]:
        if isinstance(number, int) and low <= number <= high:
            continue
        for order in (1, -1):
            wanted = np.array([expected(*[n, number][::order], number) for n in x.tolist()], dtype)
            for kernel in kernels(op, *[x, number][::order], vector="64" not in dtype):
                assert_same(kernel.run(*[x, number][::order]), wanted, f"{kernel.name} {number}")


def test_pixels_are_darkened_and_scaled_by_whatever_number_comes_next():
    pixels = np.uint8([5, 200])
    for number in [
        -30,
        -30,
        -31,
        30,
        300,
        -300,
        0,
        -1,
        255,
        256,
        40_000,
        -(2**40),
        1,
        2**53 + 1,
    ] * 2:
        assert uk.add(pixels, number).tolist() == [min(max(n + number, 0), 255) for n in (5, 200)]
    assert uk.multiply(pixels, 1.5).tolist() == [8, 255]
    assert uk.add(pixels, [-30, 0.5]).tolist() == [0, 200]
    for number, cause in [(math.nan, "finite"), (math.inf, "finite"), (np.int16([1]), "uk.cast")]:
        with pytest.raises(uk.ValidationError, match=cause):
            uk.add(pixels, number)
    with pytest.raises(uk.ValidationError, match=r"given 255.0.*uk.cast\(x, 'float32'\)"):
        uk.divide(pixels, 255.0)
