"""Test data, and whether two results agree."""

import itertools
from collections.abc import Sequence

import numpy as np

from ukernel.core.dtypes import FLOATS, INTEGERS, Array, DType, limits, name_of
from ukernel.interop.rounding import convert
from ukernel.registry.cases import Accuracy

_AWKWARD_FLOATS = (0, 0.5, 1, 1.5, 2.5, 3, 6, 0.49999997, 17, 88.5, 89, 103, 127.5, 2**31, np.inf)


def ordinary(random: np.random.Generator, dtype: DType, shape: tuple[int, ...]) -> Array:
    """Floats of a few units; integers of every magnitude."""
    name = name_of(dtype)
    if name in INTEGERS:
        values = random.integers(*limits(name), shape, dtype, endpoint=True)
        shifts = 2 * random.integers(0, 4 * dtype.itemsize, shape)
        return np.asarray(values >> np.asarray(shifts, dtype))
    real = np.asarray(random.normal(0, 3, shape))
    if dtype.kind == "c":
        return np.asarray(real + 1j * random.normal(0, 3, shape), dtype)
    return np.asarray(real > 0) if name == "bool" else convert(real, dtype)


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
    infinity = int(np.array([np.inf], dtype).view(f"u{dtype.itemsize}")[0])
    least_normal = infinity & -infinity
    patterns = np.array([1, least_normal - 1, least_normal, infinity - 1], f"u{dtype.itemsize}")
    positive = np.concatenate([patterns.view(dtype), convert(np.array(_AWKWARD_FLOATS), dtype)])
    return np.concatenate([positive, -positive, np.array([np.nan], dtype)])


def combined_extremes(random: np.random.Generator, dtypes: Sequence[DType]) -> list[Array]:
    """One array per dtype, that between them hold every pair of extremes for the first two."""
    pools = [extremes(dtype) for dtype in dtypes]
    picks = np.array(list(itertools.product(*(range(len(pool)) for pool in pools[:2])))).T
    paired = [pool[pick] for pool, pick in zip(pools, picks, strict=False)]
    return paired + [random.choice(pool, picks.shape[1]) for pool in pools[2:]]


def disagreement(given: Array, expected: Array, accuracy: Accuracy, *inputs: Array) -> Array:
    """A mask of the elements in which `given` is not close enough."""
    # The usual outcome, and far quicker to see.
    if given.dtype == expected.dtype and given.tobytes() == expected.tobytes():
        return np.zeros(given.shape, bool)
    with np.errstate(all="ignore"):
        slack = accuracy.slack(expected, *inputs) if accuracy.slack else None
        if given.dtype.kind == "c":
            parts = zip((given.real, given.imag), (expected.real, expected.imag), strict=True)
            real, imaginary = (_differ(g, e, accuracy, slack) for g, e in parts)
            return np.asarray(real | imaginary)
        return np.asarray(_differ(given, expected, accuracy, slack))


def _differ(
    given: Array, expected: Array, accuracy: Accuracy, slack: Array | float | None
) -> Array:
    close = given == expected
    if name_of(given.dtype) in FLOATS:
        finite = np.isfinite(given) & np.isfinite(expected)
        if accuracy.signed_zeros:
            close &= np.signbit(given) == np.signbit(expected)
        if accuracy.ulps:
            a, b = _ranks(given), _ranks(expected)
            close |= finite & (np.maximum(a, b) - np.minimum(a, b) <= accuracy.ulps)
        close |= np.isnan(given) & np.isnan(expected)
    if slack is not None:
        error = np.abs(given.astype(np.float64) - expected.astype(np.float64))
        close |= np.isfinite(error) & (error <= slack) & (np.asarray(slack) > 0)
    return np.asarray(~close)


def _ranks(values: Array) -> Array:
    """Each float's place among all floats of its type, counted so that no subtraction overflows."""
    magnitude = np.asarray(np.abs(values)).view(f"u{values.itemsize}").astype(np.uint64)
    middle = np.uint64(1 << 63)
    return np.where(np.signbit(values), middle - magnitude, middle + magnitude)
