"""Vector bodies for `cast`, `quantize` and `dequantize`."""

from collections.abc import Callable
from typing import Any

import numpy as np

import ukernel as uk
from ukernel import vector as v
from ukernel.backends.simd.registration import add_rows
from ukernel.selectors import dtype
from ukernel.toolkit import (
    BY_BLOCK,
    CODES,
    FLOATS,
    HALF_FLOATS,
    NARROW_INTEGERS,
    QUANTIZED,
    REAL,
    bits,
    quantized_input,
    scale_and_zero,
    short_name,
)
from ukernel.vector import Formula, OfQuantization, Vec

_Operator = uk.Operator[..., Any]
_Names = tuple[str, ...]

_NARROW = (*FLOATS, *NARROW_INTEGERS, "bool")
_JUST_UNDER_HALF = float(np.nextafter(np.float32(0.5), np.float32(0)))
_STEP = 1 << 16  # one code's step, in the fixed point of `quantize_by_product`
# Within 256 steps, the quotient's rounding, the gain's and the product's come to under 3 units.
_MARGIN = 4


def cast(x: Vec, dtype: str) -> Vec:
    return x != 0 if dtype == "bool" else x.to(dtype)


def dequantize(q: Vec, scale: Vec, zero: Vec, dtype: str) -> Vec:
    return ((q.to(zero.dtype) - zero).to("float32") * scale).to(dtype)


def quantize(x: Vec, scale: Vec, zero: Vec, dtype: str, rounding: str) -> Vec:
    steps = x.to("float32") / scale
    if rounding == "away":  # adding a whole half would carry 0.49999997 up to 1
        steps = v.trunc(steps + v.copysign(_JUST_UNDER_HALF, steps))
    if bits(dtype) == 8:
        return v.saturating_add(steps.to("int16"), zero.to("int16")).to(dtype)
    steps = v.clamp(v.where(v.isnan(steps), 0, steps), -65535, 65535)
    return (v.nearest(steps) + zero.to("int32")).to(dtype)


def quantize_by_product(x: Vec, scale: Vec, zero: Vec, dtype: str, rounding: str) -> Vec:
    """Quantize to bytes by multiplying, since division is slow.

    The product rounds as the quotient does unless it is near a tie, and only then is it redone.
    """
    if x.lanes is None:
        return quantize(x, scale, zero, dtype, rounding)
    gain = _STEP / scale
    gain = gain + (gain - gain)  # NaN if it overflowed, which makes every lane doubtful
    middle = 128 if dtype == "uint8" else 0
    real = x.to("float32")
    offset = (zero + (0.5 - middle)) * _STEP + _MARGIN
    fixed = v.nearest(v.fma(real, gain, offset))
    # Each 16-bit half is saturated to a byte. The high half, the whole part, becomes the code. The
    # low half, the fraction, stays tiny just if the quotient is near a tie. NaN converts to 0 or to
    # the lowest int32, so its fraction is tiny too.
    halves, places = v.in_any_order(v.reinterpret(fixed, "int16"), "int8")
    limit = v.reinterpret(v.constant(2 * _MARGIN, "uint16", x.lanes), "uint8")
    doubt = v.reinterpret(v.saturating_subtract(limit, halves.view("uint8")), "uint16")
    wholes = (v.reinterpret(halves, "int16") >> 8).to("int8")
    codes = wholes.pick([place // 2 for place in places[::2]]).view(dtype) ^ middle
    return v.usually(doubt, codes, lambda: quantize(x, scale, zero, dtype, rounding))


def dequantizing(info: uk.TensorInfo, dtype: str = "float32") -> Formula:
    """The formula that turns this tensor's codes into real values."""
    scale, zero = scale_and_zero(info)
    kind = OfQuantization if scale.size == 1 and zero.dtype == np.float32 else Formula
    return kind(dequantize, scale=scale, zero=zero, dtype=dtype)


def quantizing(info: uk.TensorInfo, rounding: str = "even") -> Formula:
    """The formula that turns real values into this tensor's codes."""
    scale, zero = scale_and_zero(info)
    options = {"dtype": info.dtype_name, "rounding": rounding}
    if scale.size != 1:  # with scales per channel, a product would need three more loads
        wide_zero = zero.astype(f"i{2 * info.dtype.itemsize}")
        return Formula(quantize, scale=scale, zero=wide_zero, **options)
    # The larger quotients of 16-bit codes are too often near a tie.
    body = quantize_by_product if info.dtype.itemsize == 1 else quantize
    return OfQuantization(body, scale=scale, zero=zero, **options)


def _cast(problem: uk.Problem) -> Formula:
    return Formula(cast, dtype=problem.output.dtype_name)


def _quantize(problem: uk.Problem) -> Formula:
    return quantizing(problem.output, problem.params["rounding"])


def _dequantize(problem: uk.Problem) -> Formula:
    return dequantizing(quantized_input(problem), problem.output.dtype_name)


# Each operator, its input and output dtypes, and its formula.
_CONVERSIONS: list[tuple[_Operator, _Names, _Names, Callable[[uk.Problem], Formula]]] = [
    (uk.cast, _NARROW, REAL, _cast),
    # 64-bit integers would be rounded twice on their way to a 16-bit float.
    (uk.cast, ("int64", "uint64"), tuple(x for x in REAL if x not in HALF_FLOATS), _cast),
    (uk.quantize, FLOATS, (*QUANTIZED, "uint16"), _quantize),
    (uk.dequantize, CODES, FLOATS, _dequantize),
]


def register(registry: uk.Registry) -> None:
    for operator, sources, outputs, formula in _CONVERSIONS:
        for name in sources:
            when = dtype(name) & dtype(*outputs, operand="out")
            if operator is not uk.cast:
                when &= ~BY_BLOCK  # those have a plan, in blocks.py
            add_rows(registry, operator, f"{short_name(name)}_{operator.name}", when, formula)
