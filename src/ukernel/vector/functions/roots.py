"""The cube root, and the root of a sum of two squares."""

import math

from ukernel.codegen.control import usually
from ukernel.codegen.instructions import mantissa_and_exponent, scale_by_power_of_two
from ukernel.codegen.operations import copysign, fma, polynomial, rint, sqrt
from ukernel.codegen.values import Operand, Vec, alike, in_float32, where

_CUBE_ROOT = (0.5334256, 0.6374042, -0.21730627, 0.052085146, -0.006628582, 0.000337426)  # to 2⁻¹⁰
# For `hypot`: the lowest sum of squares that has lost no digits, and a factor that brings a side of
# any size into a safe range.
_SCALES = {"float32": (2.0**-100, 2.0**90), "float64": (2.0**-900, 2.0**700)}


@in_float32
def cbrt(x: Vec) -> Vec:
    """The cube root."""
    m, k = mantissa_and_exponent(abs(x))
    third = rint((k - 1) * (1 / 3))
    t = scale_by_power_of_two(m, k - 3 * third)  # from 3/4 to 6
    y = polynomial(t, *_CUBE_ROOT)
    y -= y * fma(y * y, y, -t) / fma(y * y, y + y, t)  # Halley's step, and then Newton's
    y -= fma(y * y, y, -t) / (3 * y * y)
    return where(abs(k) < math.inf, copysign(scale_by_power_of_two(y, third), x), x)


@in_float32
def hypot(a: Operand, b: Operand) -> Vec:
    """√(a² + b²), even where the squares overflow or underflow."""
    x, y = (side.spread(1) for side in alike(a, b))
    total = fma(x, x, y * y)
    min_total, factor = _SCALES[x.dtype]
    is_unsafe = ~((total >= min_total) & (total < math.inf))

    def with_scaling() -> Vec:
        scale = where(total > 1, alike(1 / factor, x)[0], factor)
        root = sqrt(fma(x * scale, x * scale, (y * scale) ** 2)) / scale
        is_infinite = (abs(x) == math.inf) | (abs(y) == math.inf)
        return where(is_unsafe, where(is_infinite, math.inf, root), sqrt(total))

    return usually(is_unsafe, sqrt(total), with_scaling)
