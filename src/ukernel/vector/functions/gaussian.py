"""The error function, the normal distribution's tail, and GELU."""

import math

from ukernel.codegen.instructions import ROUNDER, scale_by_power_of_two
from ukernel.codegen.operations import at_least, at_most, copysign, fma, polynomial
from ukernel.codegen.values import Vec, in_float32
from ukernel.vector.functions.exponential import exp_of_a_pair, expm1_in_parts, sigmoid
from ukernel.vector.functions.polynomials import estrin

# fmt: off
_LOG_ERFC = {  # −ln(erfc a) / a − 1, as a numerator and a denominator
    "float32": [
        (
            0.12837921, 0.63661623, 0.10281741, -0.019333694,
            0.00022738463, 0.0012325168, -0.00037287755, 3.9409093e-05,
        ),
        (),
    ],
    "float64": [
        (
            0.12837916709551256, 0.8777823020930422, 1.5030318063781212, 1.2891492806611682,
            0.6638645939432467, 0.21423601200747577, 0.04195172736406798, 0.004324403615530033,
            0.00014411675918114545,
        ),
        (
            1, 1.8785176378814925, 1.5918293963367065, 0.7931778498841319, 0.24503789155542496,
            0.045716813828191975, 0.0044660862509926635, 0.00014413217921996577,
        ),
    ],
}
_LOG2_TAIL = (  # log₂ Φ(−a) for float32, fitted on [0, 6.5] and falling steeply beyond
    -1, -1.1511067, -0.45918968, -0.052569095, 0.0071932254,
    -0.00025513745, -0.0001294481, 2.5811318e-05, -1.5692509e-06,
)
_EXP2 = (1, 0.693147, 0.24022247, 0.05550711, 0.009671291, 0.0013269521)  # |r| ≤ 1/2
_MILLS_NUMERATOR = (  # Φ(−a)·e^(a²/2) for float64, as a fraction
    0.5, 0.7651892679155274, 0.5801465042144023, 0.2794855805163862, 0.09331548686543305,
    0.022294395783196176, 0.003809803406344999, 0.00045040212569026167, 3.366154316885014e-05,
    1.2279529489336568e-06,
)
_MILLS_DENOMINATOR = (
    1, 2.3282630966339166, 2.517978186720215, 1.669857052604003, 0.7542234341681631,
    0.24328822224249003, 0.057006598458515446, 0.009634137883896464, 0.0011320687255214918,
    8.437697586307303e-05, 3.0780215818265054e-06, -4.9520014147262635e-19,
)
# fmt: on

_ERF_IS_ONE = {"float32": 4, "float64": 6}
_TAIL_IS_ZERO = {"float32": 12, "float64": 39}


@in_float32
def erf(x: Vec) -> Vec:
    """The error function."""
    # It is computed as 1 − e^(ln erfc a), which is accurate from 0 up, so one fit serves.
    a = at_most(abs(x), _ERF_IS_ONE[x.dtype])
    numerator, denominator = _LOG_ERFC[x.dtype]
    excess = estrin(a, *numerator)
    if denominator:
        excess /= estrin(a, *denominator)
    rest, _, power = expm1_in_parts(fma(-a, excess, -a))
    return copysign(fma(rest, power, power - 1), x)


@in_float32
def normal_tail(a: Vec) -> Vec:
    """Φ(−a), for a from 0 to where that reaches 0: 12 in float32, and 39 in float64.

    In float32 the error is absolute, about 2⁻²³.
    """
    if a.dtype == "float32":
        power = polynomial(a, *_LOG2_TAIL)
        n = power + ROUNDER - ROUNDER  # the nearest whole number
        return scale_by_power_of_two(polynomial(power - n, *_EXP2), n)
    half = a * -0.5
    exponent = a * half
    bell, n = exp_of_a_pair(exponent, fma(a, half, -exponent))
    mills = polynomial(a, *_MILLS_NUMERATOR) / polynomial(a, *_MILLS_DENOMINATOR)
    return scale_by_power_of_two(bell * mills, n)


@in_float32
def gelu(x: Vec) -> Vec:
    """x·Φ(x), within the bound of `uk.gelu`."""
    a = at_most(abs(x), _TAIL_IS_ZERO[x.dtype])
    return fma(-a, normal_tail(a), at_least(x, 0))


@in_float32
def gelu_tanh(x: Vec) -> Vec:
    """x·(1 + tanh(u)) / 2, where u is √(2/π)·(x + 0.044715·x³). That is x·sigmoid(2u).

    It is within the bound of `uk.gelu`.
    """
    x, gain = at_least(x, -_TAIL_IS_ZERO[x.dtype]), math.sqrt(8 / math.pi)
    return x * sigmoid(x * polynomial(x * x, gain, gain * 0.044715))
