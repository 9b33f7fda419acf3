"""Functions on float64 that NumPy lacks, or that it does not always compute well enough."""

import functools
import math
from collections.abc import Callable
from fractions import Fraction

import numpy as np

from ukernel.core.dtypes import Array

_PI_BITS = 1200  # enough for the largest float64 to keep 170 bits after the point


def erf(x: Array) -> Array:
    """The error function."""
    return _each(math.erf, x)


def erfc(x: Array) -> Array:
    """1 − erf(x), accurate for large x."""
    return _each(math.erfc, x)


def sin(x: Array) -> Array:
    """The sine, accurate near all of its zeros."""
    return _corrected(np.sin(x), x, first_zero=Fraction(0))


def cos(x: Array) -> Array:
    """The cosine, accurate near all of its zeros."""
    return _corrected(np.cos(x), x, first_zero=Fraction(1, 2))


def _each(function: Callable[[float], float], x: Array) -> Array:
    return np.fromiter(map(function, np.ravel(x).data), np.float64, np.size(x)).reshape(np.shape(x))


def _corrected(result: Array, x: Array, first_zero: Fraction) -> Array:
    """Correct a sine or cosine near a distant zero, where glibc can be 100,000 ULP off.

    There the result's magnitude is the distance to that zero. The first lies at `first_zero`·π.
    """
    result = np.asarray(result)
    for index in np.flatnonzero((np.abs(result) < 2.0**-30) & (np.abs(x) > 1)):
        half_turns = Fraction(np.asarray(x).flat[index]) / _pi() - first_zero
        distance = (half_turns - round(half_turns)) * _pi()
        result.flat[index] = math.copysign(distance, result.flat[index])
    return result


@functools.cache
def _pi() -> Fraction:
    """π by Euler's series, 2·(1 + 1/3·(1 + 2/5·(1 + 3/7·(…)))), which gains a bit a term."""
    one = 1 << _PI_BITS
    half_pi = one
    for k in range(_PI_BITS, 0, -1):
        half_pi = one + half_pi * k // (2 * k + 1)
    return Fraction(2 * half_pi, one)
