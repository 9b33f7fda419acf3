"""xʸ, as e^(y·ln |x|).

The exponential magnifies the logarithm's error by up to 745. So float32 is computed in float64,
and float64 in pairs of a high and a low part. The error before the last rounding is then so small
that a result such as 10² is exact.
"""

import math
from collections.abc import Callable

from ukernel.codegen.control import Variable, usually, when
from ukernel.codegen.instructions import FLOAT_LAYOUTS, mantissa_and_exponent, scale_by_power_of_two
from ukernel.codegen.operations import clamp, copysign, fma, isnan, polynomial, sqrt, trunc
from ukernel.codegen.values import Operand, Vec, alike, constant, in_float32, where
from ukernel.vector.functions.exponential import EXP_RANGE, LN2, exp_in_parts, whole_part
from ukernel.vector.functions.polynomials import estrin

# fmt: off
_LOG2 = (  # 2·atanh(s) / (s·ln 2) in s², for |s| ≤ 1/5, to 35 bits
    2.8853900818360896, 0.961796621719188, 0.5770923468852113, 0.4112062779086015,
    0.3483929524373526,
)
_EXP2 = (  # for |r| ≤ 1/2, to 28 bits
    1, 0.6931472028521691, 0.24022647913824274, 0.05550332477312015, 0.009618437324008796,
    0.0013398872251861294, 0.00015353372422880217,
)
_ATANH = (  # (2·atanh(u/2) − u − u³/12) / u⁵ in u², for |u| ≤ 2/5
    0.012499999999999914, 0.0022321428571544745, 0.00043402777717307294, 8.877842541273203e-05,
    1.877979337302356e-05, 4.071393481754923e-06, 8.84429311229421e-07, 2.39777328579021e-07,
)
# fmt: on
_TWELFTH = 1 / 12, 4.625929269271485e-18

# Unlike a square root, C99's power is positive at −0 and −∞.
_SHORT_CUTS: dict[float, Callable[[Vec], Vec]] = {
    2: lambda x: x * x,
    0.5: lambda x: sqrt(where(x == -math.inf, math.inf, x + 0)),
    -1: lambda x: 1 / x,
    3: lambda x: x * x * x,
}


@in_float32
def power(base: Operand, exponent: Operand) -> Vec:
    """As in C99. Exponents of 2, 3, 0.5 and −1 are done as x·x, x·x·x, √x and 1 / x."""
    x, y = alike(base, exponent)
    if not isinstance(exponent, Vec):
        return _SHORT_CUTS[exponent](x) if exponent in _SHORT_CUTS else _any_power(x, y)

    first = _first_lane(exponent)
    result, is_done = Variable(x), Variable(constant(x.fn, 0, "bool"))
    for value, short_cut in _SHORT_CUTS.items():
        with when(first == value), when(~_in_any_lane(exponent != value)):
            result.value, is_done.value = short_cut(x), constant(x.fn, 1, "bool")
    with when(~is_done.value):
        result.value = _any_power(x, y)
    return result.value


def _first_lane(x: Vec) -> Vec:
    if x.lanes is None:
        return x
    return Vec(x.fn, x.dtype, None, x.fn.emit(f"extractelement {x.type} {x.ref}, i32 0"))


def _in_any_lane(mask: Vec) -> Vec:
    if mask.lanes is None:
        return mask
    ref = mask.fn.call("i1", f"llvm.vector.reduce.or.v{mask.lanes}i1", mask)
    return Vec(mask.fn, "bool", None, ref)


def _any_power(x: Vec, y: Vec) -> Vec:
    magnitude = (_in_float64 if x.dtype == "float32" else _in_pairs)(abs(x), y)

    def with_special_cases() -> Vec:
        is_whole = trunc(y) == y
        is_odd = is_whole & (trunc(y * 0.5) != y * 0.5)
        is_complex = (x < 0) & (x > -math.inf) & ~is_whole
        is_one = (y == 0) | (x == 1) | (x == -1) & (abs(y) == math.inf)
        result = where(is_odd, copysign(magnitude, x), magnitude)
        result = where(is_one, 1, where(is_complex, math.nan, result))
        for value, short_cut in _SHORT_CUTS.items():  # so that a lane's neighbours change nothing
            result = where(y == value, short_cut(x), result)
        return result

    # One test finds every exponent with a short cut, since they have only two digits.
    fraction_bits, _, unsigned = FLOAT_LAYOUTS[y.dtype]
    is_round = y.view(unsigned) & (1 << fraction_bits - 1) - 1 == 0
    return usually((x <= 0) | isnan(magnitude) | is_round, magnitude, with_special_cases)


def _in_float64(x: Vec, y: Vec) -> Vec:
    m, k = (part.to("float64") for part in mantissa_and_exponent(x))
    s = (m - 1) / (m + 1)
    exponent = clamp(y.to("float64") * fma(s, estrin(s * s, *_LOG2), k), -200, 200)
    n, scale = whole_part(exponent, 1)
    return (estrin(exponent - n, *_EXP2) * scale).to("float32")


def _in_pairs(x: Vec, y: Vec) -> Vec:
    log, log_low = _log_as_a_pair(x)
    product = y * log
    within = clamp(product, *EXP_RANGE["float64"])
    low = where(within == product, fma(y, log_low, fma(y, log, -product)), 0)
    return scale_by_power_of_two(*exp_in_parts(within, low))


def _log_as_a_pair(x: Vec) -> tuple[Vec, Vec]:
    """ln x to about 63 bits. Each `_low` is what rounding took from its namesake."""
    # ln m = 2·atanh(u/2) = u + u³·series, where u = f / (1 + f/2).
    m, k = mantissa_and_exponent(x)
    f = m - 1
    inverse = 2 / (m + 1)
    u = f * inverse
    u_low = fma(-u, f * 0.5, f - u) * inverse

    z = u * u
    cube = u * z
    cube_low = fma(u, fma(u, u, -z), fma(u, z, -cube))

    twelfth, twelfth_low = _TWELFTH
    higher = polynomial(z, _ATANH[0], estrin(z, *_ATANH[1:]))
    series = fma(z, higher, twelfth)
    series_low = fma(z, higher, twelfth - series) + twelfth_low

    of_m = fma(cube, series, u)
    inherited = fma(cube_low, series, u_low * polynomial(z, 1, 1 / 4, 1 / 16))  # d(ln m) / du
    of_m_low = fma(cube, series, u - of_m) + fma(cube, series_low, inherited)

    ln2, ln2_low = LN2["float64"]
    log = fma(k, ln2, of_m)
    return log, fma(k, ln2, -log) + of_m + fma(k, ln2_low, of_m_low)
