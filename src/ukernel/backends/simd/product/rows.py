"""The left operand of a product, and how a block of it is brought into a format."""

from typing import Any, NamedTuple

from ukernel import vector as v
from ukernel.vector import Target, Vec, View

_LARGEST_CODE = 127
_INFINITY_BITS = 0x7F800000


class Rows(NamedTuple):
    """`values` is (batch, rows, depth), with zeros up to a whole step.

    The rest is for integers, and may be `None`: the code that stands for zero, and for each row
    its scale and the sum of its codes less that zero.
    """

    values: Any
    zero: Any = None
    scales: Any = None
    sums: Any = None


def shift_between(source: str, packed: str) -> int:
    """What is added to codes so that they fit the dtype that the arithmetic takes."""
    if packed == "uint8" and source != "uint8":
        return 128
    return -128 if (source, packed) == ("uint8", "int8") else 0


@v.routine
def copy_rows(x: View, rows: Rows, *, target: Target) -> None:
    """Convert `x`. Floats that are to be integers are quantized, each row at a scale of its own."""
    packed, depth = rows.values, x.shape[2]
    is_quantized_here = "float" in x.dtype and "int" in packed.dtype
    lanes = target.lanes("float32" if "float" in x.dtype else packed.dtype)
    for batch in v.loop(x.shape[0]):
        for row in v.loop(x.shape[1]):
            source = x[batch, row]
            if is_quantized_here:
                rows.scales[batch, row] = scale = _scale_of(source, lanes)
            total = v.Variable(v.constant(0, "int32", lanes))
            for span in v.over(depth, lanes):
                value = source[span]
                if is_quantized_here:
                    value = (value.to("float32") / scale).to("int8")
                if "int" in packed.dtype:
                    shifted = value.wrap(packed.dtype) + shift_between(x.dtype, packed.dtype)
                    value = span.filled(shifted, 0)
                # The row has room for a whole last vector.
                packed[batch, row, v.Span(span.start, lanes)] = value
                if rows.sums is not None:
                    total.value += value.wrap("int32")
            if rows.sums is not None:
                excess = 0 if rows.zero is None else rows.zero * depth.wrap("int32")  # type: ignore[union-attr]
                rows.sums[batch, row] = v.fold(total.value, Vec.__add__) - excess


def _scale_of(row: View, lanes: int) -> Vec:
    """max|row| / 127, or NaN if the row is not finite."""
    largest = v.Variable(v.constant(0, "int32", lanes))
    for span in v.over(row.shape[0], lanes):  # magnitudes are in the order of their bits, NaN last
        largest.value = v.at_least(largest.value, abs(row[span].to("float32")).view("int32"))
    bits = v.fold(largest.value, v.at_least)
    return v.where(bits < _INFINITY_BITS, bits.view("float32") / _LARGEST_CODE, float("nan"))
