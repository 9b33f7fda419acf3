"""xʸ, as e^(y·ln |x|).

The exponential magnifies the logarithm's error by up to 745, so that is computed as a pair of a
high and a low part. The error before the last rounding is then so small that 10⁵ is exact.
"""

import math
from collections.abc import Callable

from ukernel.codegen.control import Variable, when
from ukernel.codegen.instructions import FLOAT_LAYOUTS, mantissa_and_exponent, scale_by_power_of_two
from ukernel.codegen.lanes import any_lane, lane
from ukernel.codegen.operations import at_most, clamp, copysign, fma, polynomial, sqrt, trunc
from ukernel.codegen.values import Operand, Vec, alike, constant, in_float32, where
from ukernel.vector.functions.exponential import EXP_RANGE, LN2, exp_of_a_pair
from ukernel.vector.functions.polynomials import estrin

# fmt: off
_ATANH = {  # (2·atanh(u/2) − u − u³/12) / u⁵ in u², for |u| ≤ 2/5
    "float32": (0.012500122, 0.002228567, 0.00046624616),
    "float64": (
        0.012499999999999914, 0.0022321428571544745, 0.00043402777717307294, 8.877842541273203e-05,
        1.877979337302356e-05, 4.071393481754923e-06, 8.84429311229421e-07, 2.39777328579021e-07,
    ),
}
# fmt: on
_TWELFTH_LOW = 4.625929269271485e-18

# Unlike a square root, C99's power is positive at −0 and −∞.
_SHORT_CUTS: dict[float, Callable[[Vec], Vec]] = {
    2: lambda x: x * x,
    0.5: lambda x: sqrt(where(x == -math.inf, math.inf, x + 0)),
    -1: lambda x: 1 / x,
    3: lambda x: x * x * x,
}


@in_float32
def power(base: Operand, exponent: Operand) -> Vec:
    """As in C99. Exponents of 2, 3, 0.5 and −1 are done as x·x, x·x·x, √x and 1 / x.

    Either operand may be a Python number.
    """
    x, y = alike(base, exponent)
    if not isinstance(exponent, Vec):
        return _SHORT_CUTS[exponent](x) if exponent in _SHORT_CUTS else _any_power(x, y)

    first = lane(exponent, 0)
    result, is_done = Variable(x), Variable(constant(x.fn, 0, "bool"))
    for value, short_cut in _SHORT_CUTS.items():
        with when(first == value), when(~any_lane(exponent != value)):
            result.value, is_done.value = short_cut(x), constant(x.fn, 1, "bool")
    with when(~is_done.value):
        result.value = _any_power(x, y)
    return result.value


def _any_power(x: Vec, y: Vec) -> Vec:
    magnitude = _positive_power(abs(x), y)
    is_positive = at_most(magnitude, x) > 0  # both are positive, and so neither is NaN
    # One test finds every exponent with a short cut, since they have only two binary digits.
    fraction_bits, _, unsigned = FLOAT_LAYOUTS[y.dtype]
    later_digits = (1 << (fraction_bits - 1)) - 1
    is_round = (y.view(unsigned) & later_digits) == 0
    result = Variable(magnitude)
    with when(any_lane(~is_positive | is_round), rarely=True):
        result.value = _with_special_cases(x, y, magnitude)
    return result.value


def _with_special_cases(x: Vec, y: Vec, magnitude: Vec) -> Vec:
    is_whole = trunc(y) == y
    is_odd = is_whole & (trunc(y * 0.5) != y * 0.5)
    is_complex = (x < 0) & (x > -math.inf) & ~is_whole
    is_one = (y == 0) | (x == 1) | ((x == -1) & (abs(y) == math.inf))
    result = where(is_odd, copysign(magnitude, x), magnitude)
    result = where(is_one, 1, where(is_complex, math.nan, result))
    for value, short_cut in _SHORT_CUTS.items():  # so that a lane's neighbours change nothing
        result = where(y == value, short_cut(x), result)
    return result


def _positive_power(x: Vec, y: Vec) -> Vec:
    log, log_low = _log_as_a_pair(x)
    product = y * log
    within = clamp(product, *EXP_RANGE[x.dtype])
    low = where(within == product, fma(y, log_low, fma(y, log, -product)), 0)
    return scale_by_power_of_two(*exp_of_a_pair(within, low))


def _log_as_a_pair(x: Vec) -> tuple[Vec, Vec]:
    """ln x to about 30 bits in float32, and 63 in float64."""
    # A name that ends in `_low` holds the rounding error of the value of that name.
    # ln m = 2·atanh(u/2) = u + u³·series, where u = f / (1 + f/2).
    m, k = mantissa_and_exponent(x)
    f = m - 1
    inverse = 2 / (m + 1)
    u = f * inverse
    u_low = fma(-u, f * 0.5, f - u) * inverse

    z = u * u
    cube = u * z
    cube_low = fma(u, fma(u, u, -z), fma(u, z, -cube))

    first, *others = _ATANH[x.dtype]
    higher = polynomial(z, first, estrin(z, *others))
    series = fma(z, higher, 1 / 12)

    of_m = fma(cube, series, u)
    if x.dtype == "float32":  # whose logarithm is magnified less, by up to 104
        inherited = u_low * polynomial(z, 1, 1 / 4)  # times d(ln m) / du
    else:
        series_low = fma(z, higher, 1 / 12 - series) + _TWELFTH_LOW
        inherited = fma(cube, series_low, u_low * polynomial(z, 1, 1 / 4, 1 / 16))
    of_m_low = fma(cube, series, u - of_m) + fma(cube_low, series, inherited)

    ln2, ln2_low = LN2[x.dtype]
    log = fma(k, ln2, of_m)
    return log, fma(k, ln2, -log) + of_m + fma(k, ln2_low, of_m_low)
