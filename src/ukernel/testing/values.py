"""The data that trials are filled with, and whether two arrays of numbers agree."""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence

import numpy as np

from ukernel.core.dtypes import FLOATS, INTEGERS, Array, DType, is_inexact, limits, name_of
from ukernel.interop.rounding import convert
from ukernel.registry.cases import Accuracy

_AWKWARD_FLOATS = (0, 0.5, 1, 1.5, 2.5, 3, 6, 0.49999997, 17, 88.5, 89, 103, 127.5, 2**31, np.inf)

# Larger arrays repeat their data, which is far quicker. The period is prime, so rows still differ.
_RANDOM_PERIOD = 131_071
# The exponential of a number beyond this overflows or underflows, even in float64.
_FAR_FROM_ZERO = 1024
# No ordinary float comes near these, and their sum is well beyond the rounding of a long sum.
_END_MARKS = (-32, 80)


def ordinary(random: np.random.Generator, dtype: DType, shape: tuple[int, ...]) -> Array:
    """Random data: floats of a few units, or integers of every magnitude."""
    if math.prod(shape) > _RANDOM_PERIOD:
        return repeated(ordinary(random, dtype, (_RANDOM_PERIOD,)), shape)
    name = name_of(dtype)
    if name in INTEGERS:
        values = random.integers(*limits(name), shape, dtype, endpoint=True)
        shifts = 2 * random.integers(0, 4 * dtype.itemsize, shape)
        return np.asarray(values >> np.asarray(shifts, dtype))
    real = np.asarray(random.normal(0, 3, shape))
    if dtype.kind == "c":
        return np.asarray(real + 1j * random.normal(0, 3, shape), dtype)
    return np.asarray(real > 0) if name == "bool" else convert(real, dtype)


def repeated(values: Array, shape: tuple[int, ...]) -> Array:
    """An array of this shape, in which the vector `values` comes again and again."""
    size = math.prod(shape)
    return np.tile(values, size // values.size + 1)[:size].reshape(shape)


def extremes(dtype: DType) -> Array:
    """NaN, infinities, subnormals, ties and the ends of the range."""
    name = name_of(dtype)
    if name in INTEGERS:
        low, high = limits(name)
        root = int(high**0.5)
        magnitudes = (0, 1, 2, 7, root, root + 1, high // 2 + 1, high - 1, high, high + 1)
        return np.array([n for m in magnitudes for n in (m, -m) if low <= n <= high], dtype)
    if name not in FLOATS:
        return np.array([0, 1] if name == "bool" else [0, 1j, np.inf, -np.inf, np.nan], dtype)
    bits = f"u{dtype.itemsize}"
    infinity = int(np.array([np.inf], dtype).view(bits)[0])
    min_normal = infinity & -infinity  # the lowest bit of the exponent
    patterns = np.array([1, min_normal - 1, min_normal, infinity - 1], bits)
    positive = np.concatenate([patterns.view(dtype), convert(np.array(_AWKWARD_FLOATS), dtype)])
    return np.concatenate([positive, -positive, np.array([np.nan], dtype)])


def combined_extremes(random: np.random.Generator, dtypes: Sequence[DType]) -> list[Array]:
    """One array per dtype. Between them, the first two hold every pair of extremes."""
    pools = [extremes(dtype) for dtype in dtypes]
    picks = np.array(list(itertools.product(*(range(len(pool)) for pool in pools[:2])))).T
    paired = [pool[pick] for pool, pick in zip(pools, picks, strict=False)]
    return paired + [random.choice(pool, picks.shape[1]) for pool in pools[2:]]


def integer_limits(dtype: DType) -> tuple[int, ...]:
    """The lowest and the highest value of an integer or bool dtype. Other dtypes have none."""
    name = name_of(dtype)
    if name == "bool":
        return 0, 1
    return limits(name) if name in INTEGERS else ()


def with_awkward_values(array: Array) -> Iterator[Array]:
    """Copies of an ordinary array, with the values that kernels tend to get wrong.

    First one element is NaN, infinite, subnormal or at a limit. Then the whole array has many ties,
    or has only one sign, or is NaN.
    """
    name = name_of(array.dtype)
    if not array.size or name not in (*INTEGERS, *FLOATS):
        return
    singles: list[float]
    if name in INTEGERS:
        singles = list(limits(name))
        small = array % 3 + 1
        wholes = [array % 3, small] + ([-small] if limits(name)[0] else [])
    else:
        singles = [np.nan, np.inf, -np.inf, extremes(array.dtype)[0]]
        # Whole numbers add up exactly, so that a long sum of one sign needs no wider bound.
        small = np.rint(np.abs(array.astype(np.float64))) + 1
        far = small * _FAR_FROM_ZERO
        wholes = [np.sign(array), small, -small, far, -far, np.full(array.shape, np.nan)]
    in_the_middle = [(array.size // 2, value) for value in singles]
    for place, value in [*in_the_middle, (-1, singles[0])]:
        changed = array.copy()
        changed.flat[place] = value
        yield changed
    for whole in wholes:
        with np.errstate(all="ignore"):
            converted = np.asarray(whole).astype(array.dtype)
        yield converted


def for_a_long_reduction(array: Array) -> Array:
    """A copy of an ordinary array, in whose sum, minimum or maximum a lost tail would show.

    Its extremes are its last two elements. Floats become whole numbers, which add up exactly.
    """
    name = name_of(array.dtype)
    if array.size < 2 or name not in (*INTEGERS, *FLOATS):
        return array
    changed = np.ascontiguousarray(array >> 1 if name in INTEGERS else np.rint(array))
    changed.flat[-2:] = limits(name) if name in INTEGERS else _END_MARKS
    return changed


def not_finite(array: Array) -> Array:
    """A mask of the elements that are NaN or infinite."""
    with np.errstate(all="ignore"):
        return np.asarray(~np.isfinite(array) if is_inexact(array) else np.zeros(array.shape, bool))


def slack_of(accuracy: Accuracy, expected: Array, inputs: Sequence[Array]) -> Array:
    """The absolute error that each element may have."""
    with np.errstate(all="ignore"):
        slack = accuracy.slack_for(expected, *inputs)
    return np.asarray(0 if slack is None else slack)


def disagreement(given: Array, expected: Array, accuracy: Accuracy, *inputs: Array) -> Array:
    """A mask of the elements in which `given` is not close enough."""
    wrong = np.zeros(given.shape, bool)
    # Equal bits are the usual outcome, and are far quicker to see.
    if given.dtype == expected.dtype and given.tobytes() == expected.tobytes():
        return wrong
    slack = functools.cache(lambda: slack_of(accuracy, expected, inputs))  # it can be costly
    with np.errstate(all="ignore"):
        for ours, theirs in zip(_real_parts(given), _real_parts(expected), strict=True):
            beyond = ~_is_within_ulps(ours, theirs, accuracy)
            if accuracy.slack is not None and beyond.any():
                error = np.abs(ours.astype(np.float64) - theirs.astype(np.float64))
                beyond = beyond & ~(np.isfinite(error) & (error <= slack()) & (slack() > 0))
            wrong = wrong | beyond
    return np.asarray(wrong)


def distance(given: Array, expected: Array) -> Array:
    """How many values of their dtype lie from each finite element to its counterpart.

    For floats that is the error in ULP, and for complex numbers that of the worse part.
    """
    if not is_inexact(given):
        high, low = np.maximum(given, expected), np.minimum(given, expected)
        return np.asarray(np.subtract(high, low, dtype=np.uint64, casting="unsafe"))
    parts = map(_ulps_apart, _real_parts(given), _real_parts(expected))
    return np.asarray(functools.reduce(np.maximum, parts))


def _real_parts(array: Array) -> list[Array]:
    return [array.real, array.imag] if array.dtype.kind == "c" else [array]


def _is_within_ulps(given: Array, expected: Array, accuracy: Accuracy) -> Array:
    close = given == expected
    if name_of(given.dtype) in FLOATS:
        if accuracy.signed_zeros:
            close &= np.signbit(given) == np.signbit(expected)
        if accuracy.ulps:
            finite = np.isfinite(given) & np.isfinite(expected)
            close |= finite & (_ulps_apart(given, expected) <= accuracy.ulps)
        close |= np.isnan(given) & np.isnan(expected)
    return np.asarray(close)


def _ulps_apart(a: Array, b: Array) -> Array:
    """Without its sign, a float's bits count the floats between it and zero."""
    from_a, from_b = (np.asarray(np.abs(x)).view(f"u{x.itemsize}") for x in (a, b))
    on_one_side = np.maximum(from_a, from_b) - np.minimum(from_a, from_b)
    return np.asarray(np.where(np.signbit(a) == np.signbit(b), on_one_side, from_a + from_b))
