"""The sine, cosine and tangent. Each finds an angle within about ±π/2 that has the same sine."""

import functools
import math
from collections.abc import Callable

from ukernel.codegen.control import Variable, counting, when
from ukernel.codegen.instructions import FLOAT_LAYOUTS
from ukernel.codegen.lanes import any_lane
from ukernel.codegen.memory import stack, word
from ukernel.codegen.operations import clamp, copysign, fma, rint
from ukernel.codegen.values import Vec, constant, in_float32, where
from ukernel.core.dtypes import bits
from ukernel.vector.functions.polynomials import odd_series

# fmt: off
_SINE = {  # (sin r − r) / r³ in r²
    "float32": (-0.16666651, 0.008332856, -0.00019795391, 2.5767556e-06),
    "float64": (
        -0.16666666666666666, 0.008333333333333191, -0.00019841269841203762, 2.755731920975564e-06,
        -2.5052106719531515e-08, 1.6058931090320163e-10, -7.642751031472169e-13,
        2.718526530163943e-15,
    ),
}
_TANGENT = {  # (tan r − r) / r³ in r², for |r| ≤ π/4
    "float32": (
        0.33333352, 0.13332583, 0.05406865, 0.02123861, 0.010945545, -4.6190224e-05, 0.004441832,
    ),
    "float64": (
        0.3333333333333338, 0.13333333333325265, 0.05396825397295827, 0.021869488397774972,
        0.008863237945461363, 0.0035921006718869094, 0.0014560467705985198, 0.0005888598188602696,
        0.00024376347797120342, 8.353845279572909e-05, 6.723933955690534e-05,
        -2.563160287228815e-05, 4.861462804197604e-05, -2.4254109638432937e-05,
        9.792657820690186e-06,
    ),
}
# fmt: on

# π as a sum of three floats, and the angle above which that is too few digits.
_PI = {
    "float32": (3.1415927, -8.742278e-08, -3.430249e-15),
    "float64": (3.141592653589793, 1.2246467991473532e-16, -2.9947698097183397e-33),
}
_HUGE = {"float32": 2.0**20, "float64": 2.0**40}

# The first 1,166 bits of 1 / 2π after the point, which are 22 pieces of 53.
_TURNS_PER_RADIAN = int(
    "a2f9836e4e441529fc2757d1f534ddc0db6295993c439041fe5163abdebbc561b7246e3a424dd2e006492eea09d1"
    "921cfe1deb1cb129a73ee88235f52ebb4484e99c7026b45f7e413991d639835339f49c845f8bbdf9283b1ff897ff"
    "de05980fef2f118b5a0a6d1f6d367ecf27cb09b74f463f669e5fea2d7527bac7ebe5f17b3d0739f78a5292ea6bfb"
    "5fb11f8d5d08560",
    16,
)
_LIFT = 2.0**128  # each piece is multiplied by this, or the last ones would underflow
_PIECES = [
    math.ldexp((_TURNS_PER_RADIAN >> (1166 - end)) % 2**53 * _LIFT, -end)
    for end in range(53, 1167, 53)
]
_PIECES_NEEDED = {"float32": 4, "float64": 22}


@in_float32
def sin(x: Vec) -> Vec:
    """The sine. Angles above 2²⁰ in float32, or 2⁴⁰ in float64, take a slower path."""
    _, _, unsigned = FLOAT_LAYOUTS[x.dtype]
    sign = x.view(unsigned) & (1 << (bits(x.dtype) - 1))
    return (_shifted_sine(abs(x), shift=0).view(unsigned) ^ sign).view(x.dtype)


@in_float32
def cos(x: Vec) -> Vec:
    """The cosine. Angles above 2²⁰ in float32, or 2⁴⁰ in float64, take a slower path."""
    return _shifted_sine(abs(x), shift=0.5)


@in_float32
def tan(x: Vec) -> Vec:
    """The tangent. Large angles take a slower path, as for `sin`."""
    _, _, unsigned = FLOAT_LAYOUTS[x.dtype]
    # These have the sine and the cosine of |x| as their sines, and one is within ±π/4.
    first, second = (_reduced_anywhere(abs(x), shift) for shift in (0, 0.5))
    is_steep = abs(first) > abs(second)
    small = odd_series(abs(where(is_steep, second, first)), *_TANGENT[x.dtype])
    sign = (x.view(unsigned) ^ first.view(unsigned) ^ second.view(unsigned)).view(x.dtype)
    return copysign(where(is_steep, 1 / small, small), sign)


def _shifted_sine(angle: Vec, shift: float) -> Vec:
    """sin(angle + shift·π), for an angle that is not negative."""
    # Callers go on to take √(1 − s²) or the arcsine, so rounding must not carry it past 1.
    return clamp(odd_series(_reduced_anywhere(angle, shift), *_SINE[angle.dtype]), -1, 1)


def _reduced_anywhere(angle: Vec, shift: float) -> Vec:
    """`_reduced`, with a slow exact path for the lanes whose angle is too large for it."""
    is_huge = angle > _HUGE[angle.dtype]
    reduced = Variable(_reduced(angle, shift))
    with when(any_lane(is_huge), rarely=True):
        exactly = functools.partial(_reduced_exactly, shift=shift)
        reduced.value = where(is_huge, _one_register_at_a_time(exactly, angle), reduced.value)
    return reduced.value


def _reduced(angle: Vec, shift: float) -> Vec:
    """±(angle + shift·π − n·π) for the nearest whole n, with the sign that keeps its sine."""
    fraction_bits, _, unsigned = FLOAT_LAYOUTS[angle.dtype]
    rounder = 1.5 * (1 << fraction_bits)  # adding it leaves n in the low bits
    if shift:
        biased = fma(angle, 1 / math.pi, shift) + rounder
        half_turns = biased - rounder - shift
    else:
        biased = fma(angle, 1 / math.pi, rounder)
        half_turns = biased - rounder
    for part in _PI[angle.dtype]:
        angle = fma(half_turns, -part, angle)
    sign_if_odd = biased.view(unsigned) << (bits(angle.dtype) - 1)
    return (angle.view(unsigned) ^ sign_if_odd).view(angle.dtype)


def _reduced_exactly(angle: Vec, shift: float) -> Vec:
    """`_reduced` for an angle of any size, by the method of Payne and Hanek."""
    coarse, middle, fine = (2 * part for part in _fraction_of_a_turn(angle))
    n = rint(coarse + shift)
    coarse -= n - shift
    high = coarse + middle
    low = coarse - high + middle + fine
    pi_high, pi_low, _ = _PI["float64"]
    r = fma(high, pi_high, fma(high, pi_low, low * pi_high))
    return where(rint(n * 0.5) == n * 0.5, r, -r).to(angle.dtype)


def _fraction_of_a_turn(angle: Vec) -> list[Vec]:
    """angle / 2π less a whole number, as multiples of 2⁻⁴⁴ and of 2⁻⁸⁸, and a remainder.

    Those add up with no rounding. So many digits are needed, because a float64 can be within 2⁻⁶¹
    of a multiple of π/2.
    """
    fn, pieces = angle.fn, _PIECES[: _PIECES_NEEDED[angle.dtype]]
    table = stack(fn, 8 * len(pieces))
    for index, value in enumerate(pieces):
        (table + 8 * index).store(constant(fn, value, "float64"))

    lowered = angle.to("float64") * (1 / _LIFT)
    coarse, middle, fine = (Variable(constant(fn, 0, "float64", angle.lanes)) for _ in range(3))
    for offset in counting(word(fn, 8 * len(pieces)), step=8):
        piece = (table + offset).load("float64")
        product = lowered * piece
        for turns in product, fma(lowered, piece, -product):
            rest = turns - rint(turns)
            for total, unit in (coarse, 2.0**-44), (middle, 2.0**-88):
                rounder = 1.5 * 2**52 * unit
                taken = rest + rounder - rounder
                total.value, rest = total.value + taken, rest - taken
            fine.value += rest
    return [coarse.value, middle.value, fine.value]


def _one_register_at_a_time(function: Callable[[Vec], Vec], x: Vec) -> Vec:
    """`function(x)` as a loop over x's lanes, which keeps a rare path's code short."""
    fn, itemsize = x.fn, bits(x.dtype) // 8
    total = x.lanes or 1
    lanes = min(total, fn.target.width // 8)
    buffer = stack(fn, total * itemsize)
    buffer.store(x)
    for offset in counting(word(fn, total * itemsize), step=lanes * itemsize):
        (buffer + offset).store(function((buffer + offset).load(x.dtype, lanes)))
    return buffer.load(x.dtype, x.lanes)
