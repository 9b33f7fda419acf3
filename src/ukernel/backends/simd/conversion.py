"""Vector bodies for `cast`, `quantize` and `dequantize`."""

from collections.abc import Callable
from typing import Any

import numpy as np

from ukernel import vector as v
from ukernel.backends.simd.rows import add_rows
from ukernel.codegen.instructions import ROUNDER
from ukernel.core.dtypes import FLOATS, NARROW_INTEGERS, QUANTIZED, short_name
from ukernel.core.problem import Problem
from ukernel.core.tensor_info import TensorInfo
from ukernel.ops import conversion as ops
from ukernel.registry.rows import Named, Registry
from ukernel.selectors import dtype
from ukernel.vector import Formula, Vec

_CASTABLE = FLOATS + NARROW_INTEGERS
_JUST_UNDER_HALF = float(np.nextafter(np.float32(0.5), np.float32(0)))
_ROUNDER_BITS = int(np.float32(ROUNDER).view(np.int32))
# Twice a quotient's own rounding error, and then one more step outward.
_MARGINS = (-(2.0**-23), np.float32(0)), (2.0**-23, np.float32(np.inf))


def cast(x: Vec, dtype: str) -> Vec:
    return x.to(dtype)


def dequantize(q: Vec, scale: Vec, zero: Vec, dtype: str) -> Vec:
    return ((q.to("float32") - zero) * scale).to(dtype)


def quantize(x: Vec, scale: Vec, zero: Vec, dtype: str, rounding: str) -> Vec:
    steps = x.to("float32") / scale
    if rounding == "away":  # adding a whole half would carry 0.49999997 up to 1
        steps = v.trunc(steps + v.copysign(_JUST_UNDER_HALF, steps))
    if dtype != "int16":
        return v.saturating_add(steps.to("int16"), zero).to(dtype)
    steps = v.clamp(v.where(v.isnan(steps), 0, steps), -65535, 65535)
    return (v.nearest(steps) + zero).to(dtype)


def quantize_by_product(x: Vec, under: Vec, over: Vec, offset: Vec, exact: Any, dtype: str) -> Vec:
    """Division is slow. Where products just under and over the quotient round alike, so does it."""
    low, high = (v.fma(x.to("float32"), factor, offset) for factor in (under, over))
    codes = (low.view("int32") - _ROUNDER_BITS).to(dtype)
    return v.usually(high - low, codes, lambda: exact(x))


def dequantizing(info: TensorInfo, dtype: str = "float32") -> Formula:
    """From this tensor's codes to real values."""
    scale, zero = ops.scale_and_zero(info)
    return Formula(dequantize, scale=scale, zero=zero, dtype=dtype)


def quantizing(info: TensorInfo, rounding: str = "even") -> Formula:
    """From real values to this tensor's codes."""
    scale, zero = ops.scale_and_zero(info)
    name, wide_zero = info.dtype_name, zero.astype(f"i{2 * info.dtype.itemsize}")
    exact = Formula(quantize, scale=scale, zero=wide_zero, dtype=name, rounding=rounding)
    # int16's larger quotients are too often near a tie, and channels would need three more loads.
    if name == "int16" or scale.size > 1:
        return exact
    with np.errstate(all="ignore"):
        under, over = (
            np.nextafter(((1 + margin) / scale.astype(np.float64)).astype(np.float32), outward)
            for margin, outward in _MARGINS
        )
    offset = zero + np.float32(ROUNDER)
    return Formula(
        quantize_by_product, under=under, over=over, offset=offset, exact=exact, dtype=name
    )


def _cast(problem: Problem) -> Formula:
    return Formula(cast, dtype=problem.output.dtype_name)


def _quantize(problem: Problem) -> Formula:
    return quantizing(problem.output, problem.params["rounding"])


def _dequantize(problem: Problem) -> Formula:
    return dequantizing(ops.quantized_input(problem), problem.output.dtype_name)


# Each operator, its input and output dtypes, and its formula.
_CONVERSIONS: list[tuple[Named, tuple[str, ...], tuple[str, ...], Callable[[Problem], Formula]]] = [
    (ops.cast, _CASTABLE, _CASTABLE, _cast),
    (ops.quantize, FLOATS, QUANTIZED, _quantize),
    (ops.dequantize, QUANTIZED, FLOATS, _dequantize),
]


def register(registry: Registry) -> None:
    for operator, sources, outputs, formula in _CONVERSIONS:
        for name in sources:
            when = dtype(name) & dtype(*outputs, operand="out")
            add_rows(registry, operator, f"{short_name(name)}_{operator.name}", when, formula)
