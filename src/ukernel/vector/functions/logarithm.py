"""Logarithms. Each takes x apart as m·2ᵏ, and fits ln m. C99's special values all come from k."""

import math

from ukernel.codegen.instructions import mantissa_and_exponent
from ukernel.codegen.operations import fma
from ukernel.codegen.values import Operand, Vec, alike, in_float32, where
from ukernel.vector.functions.exponential import exp
from ukernel.vector.functions.polynomials import estrin

# fmt: off
_ATANH = {  # (2·atanh(s) − 2s) / s³ in s², for |s| ≤ 1/5
    "float32": (0.6666695, 0.39957702, 0.30362928),
    "float64": (
        0.6666666666667271, 0.39999999996160573, 0.28571429395426157, 0.22222138493929713,
        0.1818635628212706, 0.15250185729424914, 0.15368205332889684,
    ),
}
# fmt: on

# log₁₀ 2 in two parts, which make powers of ten exact. Both are positive, as k may be infinite.
_LOG10_2 = 1233 / 4096, 4.605038981195214e-06


@in_float32
def log(x: Vec) -> Vec:
    """The natural logarithm."""
    m, k = mantissa_and_exponent(x)
    return fma(k, math.log(2), _log1p_of_small(m - 1))


@in_float32
def log2(x: Vec) -> Vec:
    """The logarithm to base 2, which is exact for powers of two."""
    m, k = mantissa_and_exponent(x)
    return fma(_log1p_of_small(m - 1), math.log2(math.e), k)


@in_float32
def log10(x: Vec) -> Vec:
    """The logarithm to base 10, which is exact for powers of ten."""
    m, k = mantissa_and_exponent(x)
    high, low = _LOG10_2
    return fma(k, high, fma(_log1p_of_small(m - 1), math.log10(math.e), k * low))


@in_float32
def log1p(x: Vec) -> Vec:
    """ln(1 + x), accurate near zero."""
    # Where k is not 0, the result is so large that rounding 1 + x costs at most 4/3 of an ULP.
    m, k = mantissa_and_exponent(1 + x)
    of_m = _log1p_of_small(where(k == 0, x, m - 1))
    return where(k == 0, of_m, fma(k, math.log(2), of_m))


@in_float32
def logaddexp(a: Operand, b: Operand) -> Vec:
    """ln(eᵃ + eᵇ). Where its two terms cancel, its error is in ULPs of the larger."""
    a, b = alike(a, b)
    return where(a == b, a + math.log(2), where(a > b, a, b) + log1p(exp(-abs(a - b))))


def _log1p_of_small(f: Vec) -> Vec:
    """ln(1 + f) for f from −1/4 to 1/2, which is 2·atanh(s)."""
    s = f / (f + 2)
    z = s * s
    # 2s is written as f − s·f, so that the largest term has no rounding error.
    return fma(s, fma(z, estrin(z, *_ATANH[f.dtype]), -f), f)
