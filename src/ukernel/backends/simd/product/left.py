"""The left operand of a product, and how a block of its rows is brought into a format."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Generic, NamedTuple

import numpy as np

import ukernel as uk
from ukernel import toolkit
from ukernel import vector as v
from ukernel.backends.simd.counts import ceil_div
from ukernel.backends.simd.product.formats import Arithmetic
from ukernel.backends.simd.product.weights import AnyArray
from ukernel.toolkit import CACHE_LINE, INPUT_BLOCK
from ukernel.vector import Int, Planner, Strided, Target, Vec, View, surely

_MIN_SLACK = 64  # elements after a copied row, for its last vector
_PRODUCTS_THAT_REPAY_A_COPY = 8192  # for each row, against shifting its codes at every use
_MAX_TINY_DEPTH, _MAX_TINY_MATRIX = 8, 256  # elements
_MAX_CODE = 127
_INFINITY_BITS = 0x7F800000


class AxisChunk(NamedTuple):
    """`length` indices along an axis, from `first` on. No chunk has more than `max_length`."""

    first: Int
    length: Int
    max_length: Int

    def of(self, array: Strided, axis: int) -> Strided:
        """This part of an array."""
        return array.sliced(axis, self.first, self.length)


@dataclass(frozen=True)
class Gathered:
    """A left operand of (batch, rows, depth) that exists only a block at a time.

    `fill(block, first_batch, first_row)` calls the routines that write the block, whose depth is
    contiguous. They may write 64 elements or one register beyond the end of each row.
    """

    shape: tuple[Int, Int, Int]
    dtype: str
    fill: Callable[[Strided, Int, Int], None]


class LeftBlock(NamedTuple, Generic[AnyArray]):
    """Some left rows. `values` is (batch, rows, depth), and may be read up to a whole step.

    The rest is for integers. `zero` is the code that stands for zero. `scales` has each row's
    scale, and `sums` the sum of its codes less that zero.
    """

    values: AnyArray
    zero: np.int32 | Vec | None = None
    scales: AnyArray | None = None
    sums: AnyArray | None = None


@dataclass(frozen=True)
class LeftReader:
    """Gives blocks of a left operand to an arithmetic, and their rows' sums if it needs them."""

    arithmetic: Arithmetic
    zero_point: int
    with_sums: bool

    def can_read(self, left: Strided | Gathered, columns: Int) -> bool:
        """Whether the operand needs no copy, in a product of so many columns."""
        depth, wanted, group = left.shape[2], self.arithmetic.left, self.arithmetic.group
        if self.with_sums or self.arithmetic.block_sums:
            return False
        differs_in_sign = {_dtype_of(left), wanted} == {"int8", "uint8"}
        if _dtype_of(left) != wanted and not differs_in_sign:
            return False
        # The last step reads a whole group. Only a gathered row has room for that after its end.
        if isinstance(left, Strided):
            has_whole_steps = group == 1 or surely(depth % group == 0)
            if not (surely(left.strides[2] == left.itemsize) and has_whole_steps):
                return False
        return not differs_in_sign or surely(depth * columns < _PRODUCTS_THAT_REPAY_A_COPY)

    def in_place(
        self,
        planner: Planner,
        left: Strided | Gathered,
        batches: AxisChunk,
        rows: AxisChunk,
        terms: AxisChunk,
    ) -> LeftBlock[Strided]:
        """A block in the operand's own dtype: where it lies, or else where it was gathered."""
        if isinstance(left, Gathered):
            values = _padded_workspace(planner, left.dtype, batches, rows, terms)
            left.fill(values, batches.first, rows.first)
        else:
            values = terms.of(rows.of(batches.of(left, 0), 1), 2)
        zero = self.zero_point + shift_between(_dtype_of(left), self.arithmetic.left)
        return LeftBlock(values, np.int32(zero) if zero else None)

    def copy(
        self,
        planner: Planner,
        left: Strided | Gathered,
        batches: AxisChunk,
        rows: AxisChunk,
        terms: AxisChunk,
    ) -> LeftBlock[Strided]:
        """A block with contiguous rows in the arithmetic's dtype, in a workspace."""
        arithmetic, dtype = self.arithmetic, _dtype_of(left)
        source = self.in_place(planner, left, batches, rows, terms)
        if arithmetic.block_sums:
            length = (terms.length // INPUT_BLOCK + 1) * arithmetic.block_pitch
            elements = AxisChunk(0, length, length)
            blocks = _padded_workspace(planner, arithmetic.left, batches, rows, elements)
            quantize_blocks(planner, source.values, blocks, arithmetic=arithmetic)
            return LeftBlock(blocks)

        copy = source._replace(
            values=_padded_workspace(planner, arithmetic.left, batches, rows, terms)
        )
        is_plain_copy = dtype == arithmetic.left and not arithmetic.is_integer
        if is_plain_copy and not _is_tiny(rows, terms):
            _pack(planner, source.values, copy.values, rows, terms)
            return copy
        if arithmetic.is_integer and dtype in toolkit.FLOATS:
            copy = copy._replace(scales=_workspace(planner, "float32", batches, rows))
        if self.with_sums:
            copy = copy._replace(sums=_workspace(planner, "int32", batches, rows))
        stride, itemsize = source.values.strides[2], source.values.itemsize
        step = next((k for k in (-1, 2) if surely(stride == k * itemsize)), None)
        convert_rows(planner, source.values, copy, step=step)
        return copy


def _is_tiny(rows: AxisChunk, terms: AxisChunk) -> bool:
    """Whether one call of `convert_rows` for the whole batch beats the packer's for each matrix."""
    depth = terms.max_length
    return surely(depth <= _MAX_TINY_DEPTH) or surely(rows.max_length * depth <= _MAX_TINY_MATRIX)


def _pack(
    planner: Planner, source: Strided, sink: Strided, rows: AxisChunk, terms: AxisChunk
) -> None:
    largest = replace(source.at(0, 0), shape=(rows.max_length, terms.max_length))
    packer = planner.packer(largest, pitch=sink.strides[1], is_cut=True)
    for item in planner.repeat(source.shape[0]):
        addresses = source.at(0, item).address, sink.at(0, item).address
        packer.copy(*addresses, rows.length, terms.length)


def _dtype_of(left: Strided | Gathered) -> str:
    return left.dtype if isinstance(left, Gathered) else left.dtype.name


def _workspace(planner: Planner, dtype: str, *axes: AxisChunk) -> Strided:
    """An array with room for the longest chunks, and with the shape of these."""
    whole = planner.workspace(dtype, *(axis.max_length for axis in axes))
    return replace(whole, shape=tuple(axis.length for axis in axes))


def _padded_workspace(
    planner: Planner, dtype: str, batches: AxisChunk, rows: AxisChunk, terms: AxisChunk
) -> Strided:
    """The same, with room after each row. That room shows only in the strides, not in the shape."""
    slack = max(_MIN_SLACK, planner.target.lanes(dtype))
    pitch = odd_pitch(dtype, terms.max_length + slack)
    return _workspace(planner, dtype, batches, rows, terms._replace(max_length=pitch))


def odd_pitch(dtype: str, length: Int) -> Int:
    """Round a length up to an odd number of cache lines, at which rows do not evict each other."""
    per_line = 8 * CACHE_LINE // toolkit.bits(dtype)
    pairs_of_lines = ceil_div(length, 2 * per_line)
    return (2 * pairs_of_lines + 1) * per_line


def zero_point_of(quant: uk.Quantization | None) -> int:
    """The code for zero in a left operand, which is plain or is quantized per tensor."""
    return 0 if quant is None else int(quant.arrays(0)[1])


def shift_between(source: str, packed: str) -> int:
    """What is added to codes so that they fit the dtype that the arithmetic takes."""
    if packed == "uint8" and source != "uint8":
        return 128
    return -128 if (source, packed) == ("uint8", "int8") else 0


@v.routine
def convert_rows(x: View, block: LeftBlock[View], *, step: int | None, target: Target) -> None:
    """Fill a block from `x`. Floats that become integers are quantized, each row at its own scale.

    `step` is x's last stride in elements, if knowing it makes the loads quicker.
    """
    if step:
        x = replace(x, strides=(*x.strides[:2], step * toolkit.bits(x.dtype) // 8))
    out, depth = block.values, x.shape[2]
    lanes = target.lanes(out.dtype if block.scales is None else "float32")
    for batch in v.loop(x.shape[0]):
        for row in v.loop(x.shape[1]):
            source = x[batch, row]
            if block.scales is not None:
                block.scales[batch, row] = scale = _scale_of_row(source, lanes)
            total = v.Variable(v.constant(0, "int32", lanes))
            for span in v.over(depth, lanes):
                value = source[span]
                if block.scales is not None:
                    value = (value.to("float32") / scale).to("int8")
                if out.dtype in toolkit.INTEGERS:
                    shifted = value.wrap(out.dtype) + shift_between(x.dtype, out.dtype)
                    value = span.filled(shifted, 0)
                # The row has room for a whole last vector.
                out[batch, row, v.Span(span.start, lanes)] = value
                if block.sums is not None:
                    total.value += value.wrap("int32")
            if block.sums is not None:
                of_zeros: Vec | int = 0
                if isinstance(block.zero, Vec) and isinstance(depth, Vec):
                    of_zeros = block.zero * depth.wrap("int32")
                block.sums[batch, row] = v.fold(total.value, Vec.__add__) - of_zeros


@v.routine
def quantize_blocks(x: View, out: View, *, arithmetic: Arithmetic) -> None:
    """Quantize each block of each row at its own scale. A short last one is filled with zeros."""
    for batch in v.loop(x.shape[0]):
        for row in v.loop(x.shape[1]):
            for span in v.over(x.shape[2], INPUT_BLOCK):
                values = x[batch, row, span].to("float32")
                scale = _scale_for(abs(values).view("int32"))
                steps = v.clamp(values / scale, -_MAX_CODE, _MAX_CODE)
                codes = v.nearest(v.where(scale > 0, steps, 0))
                block = out[batch, row, span.start // INPUT_BLOCK * arithmetic.block_pitch :]
                block[v.Span(0, INPUT_BLOCK)] = codes.wrap(out.dtype)
                scale_and_excess = block[INPUT_BLOCK:].reshaped(2, dtype="int32")
                scale_and_excess[0] = scale.view("int32")
                if arithmetic.excess:
                    scale_and_excess[1] = v.fold(codes, Vec.__add__) * arithmetic.excess


def _scale_of_row(row: View, lanes: int) -> Vec:
    largest = v.Variable(v.constant(0, "int32", lanes))
    for span in v.over(row.shape[0], lanes):
        largest.value = v.at_least(largest.value, abs(row[span].to("float32")).view("int32"))
    return _scale_for(largest.value)


def _scale_for(magnitudes: Vec) -> Vec:
    """The largest of some magnitudes over 127, or NaN if one of them is not finite.

    They are given as their bits, which are in the same order, with NaN last.
    """
    bits = v.fold(magnitudes, v.at_least)
    return v.where(bits < _INFINITY_BITS, bits.view("float32") / _MAX_CODE, float("nan"))
