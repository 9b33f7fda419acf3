"""The operands of one product in a plan, from which its strategy is chosen."""

from dataclasses import dataclass, replace

import numpy as np

import ukernel as uk
from ukernel.backends.simd.product.epilogue import Epilogue
from ukernel.backends.simd.product.formats import Arithmetic, Format
from ukernel.backends.simd.product.left import Gathered
from ukernel.backends.simd.product.weights import (
    COLUMN_MAJOR,
    PACKED,
    ROW_MAJOR,
    PackedWeights,
    WeightArrays,
    Weights,
    per_column,
    scales_and_zeros,
)
from ukernel.toolkit import Array
from ukernel.vector import Int, Planner, Strided, most, surely


@dataclass(frozen=True)
class ProductOperands:
    """out = epilogue(left · rightᵀ), with the shapes that `MatrixProduct.plan` describes.

    An epilogue is short if a copy of it for each row of a tile is still little code.
    """

    left: Strided | Gathered
    right: Strided | Gathered | PackedWeights
    out: Strided
    epilogue: Epilogue[Strided]
    has_short_epilogue: bool
    arithmetic: Arithmetic
    left_quant: uk.Quantization | None
    right_quant: uk.Quantization | None
    max_shape: tuple[Int, Int] | None
    cpu: uk.Cpu
    is_transposed: bool = False

    @property
    def batch(self) -> Int:
        return self.out.shape[0]

    @property
    def rows(self) -> Int:
        return self.out.shape[1]

    @property
    def columns(self) -> Int:
        return self.out.shape[2]

    @property
    def depth(self) -> Int:
        return self.left.shape[2]

    @property
    def is_plain(self) -> bool:
        """Whether both operands are floats with no scales."""
        return self.right_quant is None and not self.arithmetic.is_integer

    @property
    def scales_block(self) -> int | None:
        """The length of the blocks of the depth that are summed in floats, if they have scales."""
        if self.right_quant is None or self.arithmetic.block_sums:
            return None
        return self.right_quant.block

    @property
    def copies_right(self) -> bool:
        """Whether the right operand must be copied, a block at a time, to a column-major one.

        Only a left operand of plain floats that has become the right one can need that.
        """
        if not isinstance(self.right, Strided):
            return isinstance(self.right, Gathered)
        return self.is_transposed and not has_contiguous_axis(self.right)

    @property
    def layout(self) -> str:
        """The layout in which the right operand is read. A single column counts as row-major."""
        if isinstance(self.right, PackedWeights):
            return PACKED
        if isinstance(self.right, Gathered) or self.copies_right:
            return COLUMN_MAJOR
        has_contiguous_columns = surely(self.right.strides[2] == self.right.itemsize)
        if has_contiguous_columns and not surely(self.columns == 1):
            return COLUMN_MAJOR
        return ROW_MAJOR

    def transposed(self, planner: Planner) -> "ProductOperands":
        """outᵀ = right · leftᵀ, which has the same sums. Packed weights must be one panel."""
        left = self.right
        if isinstance(left, PackedWeights):
            panels = with_batch(planner.keep(left.values), self.batch)
            lines = panels.at(1, 0).split(1, self.depth, left.form.width)
            left = lines.sliced(2, 0, self.columns).with_axes([0, 2, 1])
        bias = self.epilogue.bias
        return replace(
            self,
            left=with_unit_stride(left) if isinstance(left, Strided) else left,
            right=self.left,
            out=with_unit_stride(self.out.with_axes([0, 2, 1])),
            epilogue=self.epilogue._replace(bias=bias and bias.with_axes([0, 1, None])),
            is_transposed=True,
        )

    def weights(self, planner: Planner, form: Format, layout: str) -> WeightArrays:
        """The whole right operand, as a routine's argument. It must not need a copy."""
        right, block = self.right, self.scales_block or most(self.depth, 1)
        if isinstance(right, PackedWeights):
            values = self._kept(planner, right.values)
            arrays = [right.scales, right.zeros, right.offsets]
        else:
            assert isinstance(right, Strided)
            values = right
            if layout == ROW_MAJOR:
                values = with_unit_stride(right.with_axes([0, 2, 1]))
            arrays = [*scales_and_zeros(self.right_quant, self.left_quant, 1, form), None]
            if right.dtype == np.uint8:  # whose codes are packed less 128, and have no scales
                arrays = [None, per_column(np.array(-128, np.int8), 1, form), None]
        scales, zeros, offsets = (None if x is None else self._kept(planner, x) for x in arrays)
        return Weights(values, self.depth, block, scales, zeros, offsets, layout)

    def _kept(self, planner: Planner, panels: Array) -> Strided:
        """A constant array of (batch, panels, ...). A single panel serves for all of them."""
        kept = with_batch(planner.keep(panels), self.batch)
        batch_stride, panel_stride, *inner, _ = kept.strides
        panel_stride = panel_stride if panels.shape[1] > 1 else 0
        return replace(kept, strides=(batch_stride, panel_stride, *inner, panels.itemsize))


def has_contiguous_axis(matrices: Strided) -> bool:
    """Whether either the rows or the columns of each matrix are contiguous."""
    return any(surely(stride == matrices.itemsize) for stride in matrices.strides[-2:])


def with_batch(array: Strided, batch: Int) -> Strided:
    """Give the first axis this length. It has that already, or is repeated."""
    stride = 0 if surely(array.shape[0] == 1) else array.strides[0]
    return replace(array, shape=(batch, *array.shape[1:]), strides=(stride, *array.strides[1:]))


def with_unit_stride(array: Strided) -> Strided:
    """Count a last axis of one element as contiguous, so that it needs no code of its own."""
    if surely(array.strides[-1] == array.itemsize) or not surely(array.shape[-1] <= 1):
        return array
    return replace(array, strides=(*array.strides[:-1], array.itemsize))
