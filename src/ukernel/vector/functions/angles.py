"""The inverses of the sine, cosine and tangent."""

import math

from ukernel.codegen.operations import copysign, fma, isnan, sqrt
from ukernel.codegen.values import Operand, Vec, alike, constant, in_float32, where
from ukernel.core.dtypes import bits
from ukernel.vector.functions.polynomials import odd_series

# fmt: off
_ARCTAN = {  # for |t| ≤ tan(π/8)
    "float32": (-0.33333316, 0.19998531, -0.1424447, 0.1059982, -0.060917586),
    "float64": (
        -0.333333333333332, 0.19999999999953846, -0.14285714280225045, 0.11111110784961678,
        -0.09090897802311661, 0.07692061022364025, -0.06663113301166373, 0.05847956666559187,
        -0.05039606856735409, 0.03807217655083614, -0.01791546373558818,
    ),
}
_ARCSIN = {  # for |t| ≤ 1/2
    "float32": (0.16666754, 0.07495252, 0.04547604, 0.024152093, 0.042211797),
    "float64": (
        0.16666666666665383, 0.07500000000343053, 0.04464285682345012, 0.030381959332588117,
        0.022371753497307138, 0.0173597713981946, 0.0138845964636896, 0.012173287857622228,
        0.006510832387223343, 0.019573927983189996, -0.016294061684268456, 0.031958930544893314,
    ),
}
# fmt: on
_QUARTER_PI_LOW = {"float32": -2.1855694e-08, "float64": 3.061616997868383e-17}


@in_float32
def arctan(x: Vec) -> Vec:
    """The angle whose tangent is x."""
    eighths, rest = _from_the_axis(abs(x), constant(x.fn, 1, x.dtype, x.lanes))
    return copysign(_angle(eighths, rest), x)


@in_float32
def arctan2(y: Operand, x: Operand) -> Vec:
    """The angle of the point (x, y), from −π to π."""
    y, x = alike(y, x)
    height, width = abs(y), abs(x)
    # Two infinities count as equal, and large sides are scaled so that their sum is finite.
    are_infinite = (height == math.inf) & (width == math.inf)
    scale = where(height + width < math.inf, constant(x.fn, 1, x.dtype, x.lanes), 0.25)
    height, width = (where(are_infinite, 1, side * scale) for side in (height, width))
    eighths, rest = _from_the_axis(height, where(height == 0, 1, width))
    is_left = x.view(f"int{bits(x.dtype)}") < 0
    angle = _angle(where(is_left, 4 - eighths, eighths), where(is_left, -rest, rest))
    return where(isnan(x), x, copysign(angle, y))


@in_float32
def arcsin(x: Vec) -> Vec:
    """The angle from −π/2 to π/2 whose sine is x."""
    is_large, small = _small_arcsine(abs(x))
    return copysign(where(is_large, _angle(alike(2, x)[0], -2 * small), small), x)


@in_float32
def arccos(x: Vec) -> Vec:
    """The angle from 0 to π whose cosine is x."""
    is_large, small = _small_arcsine(abs(x))
    small, two = copysign(small, x), alike(2, x)[0]
    return _angle(where(is_large, two - copysign(2, x), two), where(is_large, 2 * small, -small))


def _from_the_axis(height: Vec, width: Vec) -> tuple[Vec, Vec]:
    """A point's angle, as a multiple of π/4 from 0 to 2 and a remainder. It takes one division."""
    is_steep = height > width
    low, high = where(is_steep, width, height), where(is_steep, height, width)
    is_diagonal = low > high * (math.sqrt(2) - 1)
    t = where(is_diagonal, low - high, low) / where(is_diagonal, low + high, high)
    rest, eighths = odd_series(t, *_ARCTAN[t.dtype]), where(is_diagonal, alike(1, t)[0], 0)
    return where(is_steep, 2 - eighths, eighths), where(is_steep, -rest, rest)


def _small_arcsine(x: Vec) -> tuple[Vec, Vec]:
    """Whether x is over 1/2; and half of its arccosine if it is, or else its arcsine."""
    is_large = x > 0.5
    t = where(is_large, sqrt(fma(x, -0.5, 0.5)), x)
    return is_large, odd_series(t, *_ARCSIN[x.dtype])


def _angle(eighths: Vec, rest: Vec) -> Vec:
    """eighths·π/4 + rest, with π/4 in two parts so that its own rounding adds no error."""
    return fma(eighths, math.pi / 4, fma(eighths, _QUARTER_PI_LOW[rest.dtype], rest))
