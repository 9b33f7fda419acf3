"""The left operand of a product, and how a block of it is brought into a format."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Generic, NamedTuple

import numpy as np

from ukernel import toolkit
from ukernel import vector as v
from ukernel.backends.simd.product.chunks import Part
from ukernel.backends.simd.product.formats import Arithmetic
from ukernel.backends.simd.product.weights import AnyArray
from ukernel.toolkit import CACHE_LINE, INPUT_BLOCK
from ukernel.vector import Planner, Strided, Target, Vec, View

_SLACK = 64  # elements after a copied row, for its last vector
_PRODUCTS_THAT_REPAY_A_COPY = 8192  # for each row, against shifting its codes at every use
_LARGEST_CODE = 127
_INFINITY_BITS = 0x7F800000


@dataclass(frozen=True)
class Gathered:
    """A left operand, (batch, rows, depth), that exists only a block at a time.

    `fill(block, first_batch, first_row)` calls routines that write the `Strided` block, whose depth
    is contiguous. It may write up to 64 elements beyond the end of each row.
    """

    shape: tuple[Any, Any, Any]
    fill: Callable[[Strided, Any, Any], None]


class LeftBlock(NamedTuple, Generic[AnyArray]):
    """`values` is (batch, rows, depth), and can be read up to a whole step.

    The rest is for integers, and may be `None`: the code that stands for zero, and for each row
    its scale and the sum of its codes less that zero.
    """

    values: Any
    zero: Any = None
    scales: Any = None
    sums: Any = None


@dataclass(frozen=True)
class LeftReader:
    """Gives blocks of a left operand of this dtype, whose zero is the code `zero` once shifted."""

    arithmetic: Arithmetic
    dtype: str
    zero: int
    with_sums: bool

    def block(
        self, planner: Planner, left: Strided | Gathered, batches: Part, tops: Part, columns: Any
    ) -> LeftBlock:
        """Where it lies if the arithmetic can read it there, or else in a workspace."""
        depth, zero = left.shape[2], np.int32(self.zero) if self.zero else None

        def room(dtype: str, *length: Any) -> Strided:
            whole = planner.workspace(dtype, batches.longest, tops.longest, *length)
            return replace(whole, shape=(batches.length, tops.length, *length))

        if isinstance(left, Gathered):
            block = room(self.dtype, _pitch(self.dtype, depth)).sliced(2, 0, depth)
            left.fill(block, batches.first, tops.first)
        else:
            block = tops.of(batches.of(left, 0), 1)
        if self.arithmetic.block_sums:
            length = (depth // INPUT_BLOCK + 1) * self.arithmetic.block_pitch
            blocks = room(self.arithmetic.left, _pitch(self.arithmetic.left, length))
            quantize_blocks(planner, block, blocks, arithmetic=self.arithmetic)
            return LeftBlock(blocks)
        can_read = self._can_read(block, isinstance(left, Gathered), columns)
        if planner.variant("rows in place", can_read, False):
            return LeftBlock(block, zero)
        is_quantized_here = self.arithmetic.is_integer and self.dtype in toolkit.FLOATS
        rows = LeftBlock(
            room(self.arithmetic.left, _pitch(self.arithmetic.left, depth)).sliced(2, 0, depth),
            zero,
            scales=room("float32") if is_quantized_here else None,
            sums=room("int32") if self.with_sums else None,
        )
        is_turned = block.strides[1] == block.itemsize != block.strides[2] and depth >= 4
        is_turned = is_turned and self.dtype == self.arithmetic.left and "float" in self.dtype
        if planner.variant("turned rows", is_turned and left.shape[1] >= 8, False):
            for k in planner.repeat(batches.length):
                planner.turn_over(block.at(0, k), rows.values.at(0, k))
            return rows
        step = next((k for k in (-1, 2) if block.strides[2] == k * block.itemsize), 0)
        copy_rows(planner, block, rows, step=planner.variant("step", step, 0))
        return rows

    def _can_read(self, block: Strided, has_slack: bool, columns: Any) -> bool:
        depth, wanted, group = block.shape[2], self.arithmetic.left, self.arithmetic.group
        if self.with_sums or block.strides[2] != block.itemsize:
            return False
        # The last step reads a whole group, of which the weights ignore what is too much.
        if not (has_slack or group == 1 or depth % group == 0):
            return False
        if {self.dtype, wanted} == {"int8", "uint8"}:
            return bool(depth * columns < _PRODUCTS_THAT_REPAY_A_COPY)
        return self.dtype == wanted


def _pitch(dtype: str, depth: Any) -> Any:
    """An odd number of cache lines, so that rows do not meet in a cache's sets."""
    per_line = 8 * CACHE_LINE // toolkit.bits(dtype)
    return ((depth + _SLACK) // (2 * per_line) * 2 + 3) * per_line


def shift_between(source: str, packed: str) -> int:
    """What is added to codes so that they fit the dtype that the arithmetic takes."""
    if packed == "uint8" and source != "uint8":
        return 128
    return -128 if (source, packed) == ("uint8", "int8") else 0


@v.routine
def copy_rows(x: View, rows: LeftBlock, *, step: int, target: Target) -> None:
    """Convert `x`. Floats that are to be integers are quantized, each row at a scale of its own.

    `step` is the last stride in elements, or 0 if that is not worth knowing.
    """
    if step:
        x = replace(x, strides=(*x.strides[:2], step * toolkit.bits(x.dtype) // 8))
    packed, depth = rows.values, x.shape[2]
    is_quantized_here = "float" in x.dtype and "int" in packed.dtype
    lanes = target.lanes("float32" if is_quantized_here else packed.dtype)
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


@v.routine
def quantize_blocks(x: View, out: View, *, arithmetic: Arithmetic) -> None:
    """Each block of a row gets a scale of its own. A short last one is filled with zeros."""
    for batch in v.loop(x.shape[0]):
        for row in v.loop(x.shape[1]):
            for span in v.over(x.shape[2], INPUT_BLOCK):
                values = x[batch, row, span].to("float32")
                scale = _scale_for(abs(values).view("int32"))
                steps = v.clamp(values / scale, -_LARGEST_CODE, _LARGEST_CODE)
                codes = v.nearest(v.where(scale > 0, steps, 0))
                block = out[batch, row, span.start // INPUT_BLOCK * arithmetic.block_pitch :]
                block[v.Span(0, INPUT_BLOCK)] = codes.wrap(out.dtype)
                words = block[INPUT_BLOCK:].reshaped(2, dtype="int32")
                words[0] = scale.view("int32")
                if arithmetic.excess:
                    words[1] = v.fold(codes, Vec.__add__) * arithmetic.excess


def _scale_of(row: View, lanes: int) -> Vec:
    largest = v.Variable(v.constant(0, "int32", lanes))
    for span in v.over(row.shape[0], lanes):
        largest.value = v.at_least(largest.value, abs(row[span].to("float32")).view("int32"))
    return _scale_for(largest.value)


def _scale_for(magnitudes: Vec) -> Vec:
    """The largest over 127, or NaN if one is not finite. They are given as their bits."""
    bits = v.fold(magnitudes, v.at_least)  # which are in the same order, with NaN last
    return v.where(bits < _INFINITY_BITS, bits.view("float32") / _LARGEST_CODE, float("nan"))
