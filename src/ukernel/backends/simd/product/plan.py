"""`MatrixProduct`: what a plan multiplies matrices with."""

from dataclasses import replace
from typing import Any

import numpy as np

import ukernel as uk
from ukernel import toolkit
from ukernel.backends.simd.conversion import quantizing
from ukernel.backends.simd.product.chunks import Part, parts
from ukernel.backends.simd.product.epilogue import Epilogue, activation_formula
from ukernel.backends.simd.product.few_rows import FEW_ROWS, plan_few_rows
from ukernel.backends.simd.product.formats import Format, blocks_on, floats, integers_on
from ukernel.backends.simd.product.left import Gathered, LeftBlock, LeftReader, shift_between
from ukernel.backends.simd.product.tiles import many_rows
from ukernel.backends.simd.product.weights import (
    PackedWeights,
    Weights,
    as_nibbles,
    in_panels,
    per_column,
)
from ukernel.toolkit import Array
from ukernel.vector import Planner, Strided, Target, least, most

_CACHED = 1 << 18  # weights


class MatrixProduct:
    """out = activation(left · rightᵀ + bias), for one target and one kind of data.

    `x` and `out` give only dtypes and quantizations. `activation` is as `dense` takes it.
    `weights_quant` is per tensor, per column (of all the batch, in order), or per block of depth.
    """

    def __init__(
        self,
        target: Target,
        x: uk.TensorInfo,
        out: uk.TensorInfo,
        *,
        weights_quant: uk.Quantization | None = None,
        activation: Any = None,
        quantize_input: bool = False,
    ) -> None:
        self._target, self._x, self._quant = target, x, weights_quant
        is_integer = quantize_input or x.dtype_name in toolkit.INTEGERS
        self._arithmetic = integers_on(target) if is_integer else floats(x.dtype_name)
        if quantize_input and weights_quant and weights_quant.block:
            self._arithmetic = blocks_on(target, nibbles=False)
        zero: Any = x.quant.zero_point if x.quant else 0
        self._zero = zero + shift_between(x.dtype_name, self._arithmetic.left)
        self._activation = activation_formula(activation, floats(x.dtype_name).sums)
        self._has_brief_finish = activation is None or isinstance(activation, str)
        self._quantize = quantizing(out) if out.quant else None

    def pack(self, weights: Array) -> PackedWeights:
        """Weights of shape (batch, columns, depth), ready for any number of products."""
        batch, columns, depth = weights.shape
        arithmetic = self._arithmetic
        nibbles = weights.dtype == np.int8 and arithmetic.sums == "float32"
        nibbles = bool(nibbles and weights.min(initial=0) >= -8 and weights.max(initial=0) <= 7)
        if arithmetic.block_sums:
            arithmetic = blocks_on(self._target, nibbles)
            weights = np.pad(weights, [(0, 0), (0, 0), (0, -depth % toolkit.INPUT_BLOCK)])
        form = Format.choose(self._target, arithmetic, columns, nibbles)
        values = in_panels(weights, form.width, form.arithmetic.group)
        values = as_nibbles(values, form) if nibbles else values
        offsets = None
        if self._zero:
            sums = weights.sum(axis=2, dtype=np.int32, keepdims=True) * np.int32(self._zero)
            offsets = in_panels(sums, form.width)[:, :, 0]
        lines = values.reshape(*values.shape[:2], values.shape[2] * form.line)
        scales, zeros = self._scales_and_zeros(batch, form)
        return PackedWeights((batch, columns, depth), form, lines, scales, zeros, offsets)

    def plan(
        self,
        planner: Planner,
        left: Strided | Gathered,
        right: Strided | PackedWeights,
        out: Strided,
        bias: Strided | None = None,
        *,
        longest: tuple[Any, Any] | None = None,
    ) -> None:
        """Add a product to a plan. Threads share it if that pays, unless it is in a shared loop.

        `left` is (batch, rows, depth), `right` (batch, columns, depth), `out` (batch, rows,
        columns) and `bias` (batch, columns), with any strides. `right` and `bias` may have a batch
        of 1. Where the batch or the rows change from turn to turn of a loop, `longest` has the
        most that they can be.
        """
        columns, depth, is_packed = out.shape[2], left.shape[2], isinstance(right, PackedWeights)
        weights, form = self._weights(planner, right, depth)
        out, bias = _plain_if_single(out), bias and _plain_if_single(bias)
        left = _plain_if_single(left) if isinstance(left, Strided) else left
        reader = LeftReader(
            form.arithmetic,
            self._x.dtype_name,
            self._zero,
            with_sums=self._arithmetic.is_integer and weights.zeros is not None,
        )
        method = "tiles" if longest else self._method(planner, weights, out, form)
        is_one_column = method == "few rows" and weights.layout == "row-major" and columns == 1
        if planner.variant("one column", is_one_column and _is_long_and_contiguous(weights), False):
            weights = weights._replace(
                values=weights.values.with_axes([0, 2, 1]), layout="column-major"
            )
        lies_well = (
            isinstance(left, Strided) and method == "turned" and left.itemsize in left.strides[1:]
        )

        for batches, tops, panels in parts(planner, form, out.shape, depth, longest, is_packed):
            first = panels.first * form.width
            count = least(panels.length * form.width, columns - first)
            own_bias = bias and _cut_batch(bias, batches).sliced(1, first, count)
            operands = (
                LeftBlock(tops.of(batches.of(left, 0), 1))
                if lies_well and isinstance(left, Strided)
                else reader.block(planner, left, batches, tops, columns),
                _cut_weights(weights, batches, panels, Part(first, count, count)),
                tops.of(batches.of(out, 0), 1).sliced(2, first, count),
                Epilogue(own_bias, self._activation, self._quantize),
            )
            if method == "turned":
                shape = out.shape[0], columns, out.shape[1]
                plan_few_rows(planner, _transposed(*operands, form), shape, form)
                continue
            if method == "few rows":
                plan_few_rows(planner, operands, out.shape, form)
                continue
            sums, spare = planner.workspace(form.arithmetic.sums, tops.longest * form.width), None
            if not is_packed:  # with room for a whole last square, or block
                steps = least(depth, form.arithmetic.run) // form.arithmetic.group + 32
                spare = planner.workspace(form.arithmetic.right, steps * form.line)
            elif (
                form.nibbles
                and not form.arithmetic.block_sums
                and planner.variant("unpacks", tops.longest > 2 * form.height, True)
            ):
                spare = planner.workspace("float32", form.arithmetic.run * form.width)
            is_brief = self._has_brief_finish and depth <= form.arithmetic.run
            is_brief = planner.variant("brief", is_brief, False)
            many_rows(planner, *operands, sums, spare, form=form, unrolls_epilogue=is_brief)

    def _method(self, planner: Planner, weights: Weights, out: Strided, form: Format) -> str:
        """Its name. A product of few columns may be "turned" into one of few rows."""
        (_, rows, columns), depth, is_packed = out.shape, weights.depth, weights.layout == "packed"
        is_plain = self._quant is None and not self._arithmetic.is_integer
        if 0 < rows <= (1 if is_packed else FEW_ROWS * is_plain):
            is_shallow = depth <= (8 if depth * columns > _CACHED else 64)  # sums stay in registers
            is_shallow = weights.layout == "row-major" and is_shallow
            return "tiles" if planner.variant("shallow", is_shallow, False) else "few rows"
        has_few_columns = is_plain and 0 < columns <= min(FEW_ROWS, form.lanes // 2)
        has_few_columns = has_few_columns and rows > FEW_ROWS and depth > 12 * (columns - 1)
        return "turned" if planner.variant("few columns", has_few_columns, False) else "tiles"

    def _weights(
        self, planner: Planner, right: Strided | PackedWeights, depth: Any
    ) -> tuple[Weights, Format]:
        block = most(depth, 1)
        if self._quant and self._quant.block and not self._arithmetic.block_sums:
            block = self._quant.block
        if isinstance(right, PackedWeights):
            arrays = right.values, right.scales, right.zeros, right.offsets
            values, scales, zeros, offsets = (_kept(planner, array) for array in arrays)
            return Weights(values, depth, block, scales, zeros, offsets), right.form

        best = Format.choose(self._target, self._arithmetic, right.shape[1])
        form = planner.variant(
            "format", best, Format.choose(self._target, self._arithmetic, 1 << 20)
        )
        scales, zeros = self._scales_and_zeros(1, form)
        if right.dtype == np.uint8:
            zeros = per_column(np.array(-128, np.int8), 1, form)
        values, layout = _plain_if_single(right.with_axes([0, 2, 1])), "row-major"
        if right.strides[2] == right.itemsize and right.shape[1] != 1:
            values, layout = right, "column-major"
        scales, zeros = _kept(planner, scales), _kept(planner, zeros)
        return Weights(values, depth, block, scales, zeros, layout=layout), form

    @np.errstate(all="ignore")
    def _scales_and_zeros(self, batch: int, form: Format) -> tuple[Any, Any]:
        """In panels, or `None`. The scales include that of a quantized x."""
        if self._quant is None:
            return None, None
        scales: Array = np.asarray(self._quant.scale, np.float32)
        if self._x.quant:
            scales = np.asarray(scales * self._x.quant.arrays(0)[0])
        if self._quant.block and np.array_equal(halves := scales.astype(np.float16), scales):
            scales = halves
        zeros = None
        if np.any(self._quant.zero_point):
            given = np.asarray(self._quant.zero_point, np.int8)
            zeros = per_column(np.broadcast_to(given, scales.shape), batch, form)
        return per_column(scales, batch, form), zeros


def _transposed(
    rows: LeftBlock, weights: Weights, out: Strided, epilogue: Epilogue, form: Format
) -> tuple[LeftBlock, Weights, Strided, Epilogue]:
    """The same sums, with the lanes along the rows. The weights are one panel of plain floats."""
    left, (batch, _, columns) = weights.values, out.shape
    if weights.layout == "packed":
        strides = left.strides[0], left.itemsize, form.width * left.itemsize
        left = replace(left, shape=(batch, columns, weights.depth), strides=strides)
    left = left.with_axes([0, 2, 1]) if weights.layout == "row-major" else left
    bias = epilogue.bias and epilogue.bias.with_axes([0, 1, None])
    right = weights._replace(values=rows.values, layout="column-major")
    if rows.values.strides[2] != rows.values.itemsize:
        right = right._replace(values=rows.values.with_axes([0, 2, 1]), layout="row-major")
    return LeftBlock(left), right, out.with_axes([0, 2, 1]), epilogue._replace(bias=bias)


def _is_long_and_contiguous(column: Weights) -> bool:
    is_contiguous = column.values.strides[1] == column.values.itemsize
    return bool(is_contiguous and column.depth >= 8 * toolkit.FLOAT_RUN)


def _cut_batch(array: Strided, batches: Part) -> Strided:
    if array.shape[0] == 1:
        array = replace(array, strides=(0, *array.strides[1:]))
    return batches.of(array, 0)


def _cut_weights(weights: Weights, batches: Part, panels: Part, columns: Part) -> Weights:
    arrays: dict[str, Any] = {
        name: panels.of(_cut_batch(array, batches), 1)
        for name in ("values", "scales", "zeros", "offsets")
        if (array := getattr(weights, name)) is not None
    }
    if weights.layout != "packed":
        axis = 1 if weights.layout == "column-major" else 2
        arrays["values"] = columns.of(_cut_batch(weights.values, batches), axis)
    return weights._replace(**arrays)


def _kept(planner: Planner, array: Array | None) -> Any:
    """An array of panels, in which a single panel serves for all."""
    if array is None:
        return None
    kept = planner.keep(array)
    batch, panel, *inner, _ = kept.strides
    return replace(kept, strides=(batch, panel * (array.shape[1] > 1), *inner, array.itemsize))


def _plain_if_single(array: Strided) -> Strided:
    """A last axis of one element counts as contiguous, so that it needs no code of its own."""
    if array.strides[-1] != array.itemsize and array.shape[-1] <= 1:
        return replace(array, strides=(*array.strides[:-1], array.itemsize))
    return array
