"""Bodies that compute float16 activations, for targets on which that beats reading a table.

A result must equal the reference's, and float32 alone cannot promise that near a tie. So each
set of coefficients is a minimax fit that was then nudged at random until all 65,536 inputs rounded
rightly. The tests try them all: any change to the arithmetic here needs a new search.

On AVX-512 these are faster than a table of 65,536 entries, and are preferred. The tests try them on
every input.
"""

import math

from ukernel import vector as v
from ukernel.vector import Vec, scale_by_any_power_of_two, whole_part

_EXP = (1, 0.9999987, 0.49999627, 0.16669855, 0.041904468, 0.008302013)
_EXP_OF_MINUS = (1, -1.0000002, 0.49999818, -0.16668338, 0.04187927, -0.008190507)
_TANH_NUMERATOR = (183364.72, 23086.08, 467.83615, 1)
_TANH_DENOMINATOR = (183364.72, 84207.61, 4088.4912, 31.956076)

# The bits of 0.0072975 and its exponential, which is under a tie by 0.09 of a float32's ULP.
_HARDEST_EXP = 0x1F79, 0x3C07


def exp(half: Vec) -> Vec:
    x = half.to("float32")
    n, _ = whole_part(x, math.log2(math.e))
    result = scale_by_any_power_of_two(v.polynomial(v.fma(n, -math.log(2), x), *_EXP), n)
    given, wanted = _HARDEST_EXP
    codes = v.where(half.view("uint16") == given, wanted, result.to("float16").view("uint16"))
    return codes.view("float16")


def sigmoid(half: Vec) -> Vec:
    x = v.clamp(half.to("float32"), -18, 18)
    n, power = whole_part(x, -math.log2(math.e))
    denominator = v.fma(v.polynomial(v.fma(n, math.log(2), x), *_EXP_OF_MINUS), power, 1)
    # Near x = 0, many results lie just on the inner side of a tie. So the numerator is the float
    # next to 1, on the side that moves the result toward 1/2.
    numerator = (0x3F7FFFFF + ((x.view("uint32") >> 31) << 1)).view("float32")
    return (numerator / denominator).to("float16")


def tanh(half: Vec) -> Vec:
    x = v.clamp(half.to("float32"), -4.75, 4.75)
    numerator = v.polynomial(x * x, *_TANH_NUMERATOR)
    denominator = v.polynomial(x * x, *_TANH_DENOMINATOR)
    return (x * numerator / denominator).to("float16")


def hard_swish(half: Vec) -> Vec:
    x = half.to("float32")
    result = (v.at_least(x, -3) * (v.clamp(x + 3, 0, 6) * (1 / 6))).to("float16")
    # The least subnormal's result is just over a tie, which float32 cannot tell.
    return v.where(half.view("uint16") == 1, 1, result.view("uint16")).view("float16")
