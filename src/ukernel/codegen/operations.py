"""Operations on `Vec` that have no Python operator."""

from ukernel.codegen.values import Operand, Vec, alike, in_float32, intrinsic, is_native_half, where
from ukernel.core.dtypes import INTEGERS, bits


@in_float32
def fma(a: Operand, b: Operand, c: Operand) -> Vec:
    """Return a·b + c, rounded once. No other multiply and add are ever fused.

    16-bit floats go through float32.
    """
    return intrinsic("fma", a, b, c)


def sqrt(x: Vec) -> Vec:
    """Return the square root, correctly rounded."""

    def sqrt(x: Vec) -> Vec:  # named for in_float32's error message
        return intrinsic("sqrt", x)

    return sqrt(x) if is_native_half(x) else in_float32(sqrt)(x)


@in_float32
def floor(x: Vec) -> Vec:
    """Round down to a whole number."""
    return intrinsic("floor", x)


@in_float32
def trunc(x: Vec) -> Vec:
    """Round toward zero."""
    return intrinsic("trunc", x)


@in_float32
def rint(x: Vec) -> Vec:
    """Round to a whole number, ties to even."""
    return intrinsic("roundeven", x)


@in_float32
def copysign(magnitude: Operand, sign: Operand) -> Vec:
    """Return the first operand with the sign of the second."""
    return intrinsic("copysign", magnitude, sign)


def isnan(x: Vec) -> Vec:
    """Return a mask of the lanes that are NaN."""
    return x != x


def at_most(x: Vec, bound: Operand) -> Vec:
    """Return x, or `bound` if that is lower. A NaN in x stays; `bound` must not be NaN."""
    return where(x > bound, bound, x)


def at_least(x: Vec, bound: Operand) -> Vec:
    """Return x, or `bound` if that is higher. A NaN in x stays; `bound` must not be NaN."""
    return where(x < bound, bound, x)


def clamp(x: Vec, low: Operand, high: Operand) -> Vec:
    """Limit x to two bounds that are not NaN."""
    return at_most(at_least(x, low), high)


def minimum(a: Operand, b: Operand) -> Vec:
    """Return the lower of two values, or NaN if either is."""
    a, b = alike(a, b)
    return where(isnan(b), b, at_most(a, b))


def maximum(a: Operand, b: Operand) -> Vec:
    """Return the higher of two values, or NaN if either is."""
    a, b = alike(a, b)
    return where(isnan(b), b, at_least(a, b))


def saturating_add(a: Vec, b: Operand) -> Vec:
    """Add integers, saturating at the limits of their dtype."""
    return _saturating("add", a, b)


def saturating_subtract(a: Vec, b: Operand) -> Vec:
    """Subtract integers, saturating at the limits of their dtype."""
    return _saturating("sub", a, b)


def _saturating(operation: str, a: Vec, b: Operand) -> Vec:
    if a.dtype not in INTEGERS:
        raise TypeError(f"only integers saturate; given {a.dtype}")
    return intrinsic(f"{'s' if a.is_signed else 'u'}{operation}.sat", a, b)


def widen(x: Vec) -> Vec:
    """Convert integers to the dtype of twice their size, which holds any product of two."""
    return x.wrap(f"{'int' if x.is_signed else 'uint'}{2 * bits(x.dtype)}")


def bitwise_count(x: Vec) -> Vec:
    """Count the set bits in the magnitude of an integer, as a uint8."""
    if x.dtype not in INTEGERS:
        raise TypeError(f"bitwise_count takes integers; given {x.dtype}")
    return intrinsic("ctpop", abs(x) if x.is_signed else x).wrap("uint8")


def polynomial(x: Vec, *coefficients: Operand) -> Vec:
    """Evaluate c₀ + c₁·x + c₂·x² + … by Horner's rule with fused multiply-adds."""
    _, result = alike(x, coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        result = fma(result, x, coefficient)
    return result
