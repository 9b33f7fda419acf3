"""`Product`: what a plan multiplies matrices with."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

import ukernel as uk
from ukernel import toolkit
from ukernel.backends.simd.conversion import quantizing
from ukernel.backends.simd.product.finish import Finish, activation_formula
from ukernel.backends.simd.product.formats import CACHE_LINE, FLOATS, Format, integers_on
from ukernel.backends.simd.product.one_row import one_row
from ukernel.backends.simd.product.parts import Part, parts
from ukernel.backends.simd.product.rows import Rows, copy_rows, shift_between
from ukernel.backends.simd.product.tiles import many_rows
from ukernel.backends.simd.product.weights import Packed, Weights, as_nibbles, in_panels
from ukernel.toolkit import Array
from ukernel.vector import Planner, Strided, Target, least, most

_SHALLOW = 256  # up to this depth, the finish is a large part of the work
_SLACK = 64  # elements after a copied row, for its last vector


@dataclass(frozen=True)
class Gathered:
    """A left operand, (batch, rows, depth), that exists only a block at a time.

    `fill(block, first_batch, first_row)` calls routines that write the `Strided` block, whose depth
    is contiguous. It may write up to 64 elements beyond the end of each row.
    """

    shape: tuple[Any, Any, Any]
    fill: Callable[[Strided, Any, Any], None]


class Product:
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
        self._quantizes_input = quantize_input
        is_integer = quantize_input or x.dtype_name in toolkit.INTEGERS
        self._arithmetic = integers_on(target) if is_integer else FLOATS
        zero: Any = x.quant.zero_point if x.quant else 0
        self._zero = zero + shift_between(x.dtype_name, self._arithmetic.left)
        self._activation = activation_formula(activation)
        self._has_brief_finish = activation is None or isinstance(activation, str)
        self._quantize = quantizing(out) if out.quant else None

    def pack(self, weights: Array) -> Packed:
        """Weights of shape (batch, columns, depth), ready for any number of products."""
        batch, columns, depth = weights.shape
        are_codes = weights.dtype == np.int8 and not self._arithmetic.is_integer
        nibbles = are_codes and weights.min(initial=0) >= -8 and weights.max(initial=0) <= 7
        form = Format.choose(self._target, self._arithmetic, columns, bool(nibbles))
        values = in_panels(weights, form.width, form.arithmetic.group)
        values = as_nibbles(values, form) if nibbles else values
        offsets = None
        if self._zero:
            sums = weights.sum(axis=2, dtype=np.int32, keepdims=True) * np.int32(self._zero)
            offsets = in_panels(sums, form.width)[:, :, 0]
        lines = values.reshape(*values.shape[:2], values.shape[2] * form.line)
        scales, zeros = self._scales_and_zeros(batch, form)
        return Packed((batch, columns, depth), form, lines, scales, zeros, offsets)

    def plan(
        self,
        planner: Planner,
        left: Strided | Gathered,
        right: Strided | Packed,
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
        columns, depth = out.shape[2], left.shape[2]
        is_packed = isinstance(right, Packed)
        if isinstance(right, Packed):
            form = right.form
            arrays = right.values, right.scales, right.zeros, right.offsets
            values, scales, zeros, offsets = (_kept(planner, array) for array in arrays)
            weights = Weights(values, depth, self._block(depth), scales, zeros, offsets)
        else:
            form = Format.choose(self._target, self._arithmetic, columns)
            weights = self._in_place(planner, right, form)
        out, bias = _plain_if_single(out), bias and _plain_if_single(bias)

        is_one_row = (
            not longest
            and out.shape[1] == 1
            and (is_packed or not (self._quant or self._arithmetic.is_integer))
        )
        with_sums = self._arithmetic.is_integer and weights.zeros is not None
        is_brief = self._has_brief_finish and depth <= _SHALLOW

        for batches, tops, panels in parts(planner, form, out.shape, depth, longest, is_packed):
            first = panels.first * form.width
            count = least(panels.length * form.width, columns - first)
            own_bias = bias and _cut_batch(bias, batches).sliced(1, first, count)
            operands = (
                self._rows(planner, left, batches, tops, with_sums),
                _cut_weights(weights, batches, panels, form),
                _cut(_cut(out, 0, batches), 1, tops).sliced(2, first, count),
                Finish(own_bias, self._activation, self._quantize),
            )
            if is_one_row:
                one_row(planner, *operands, form=form)
                continue
            sums, spare = planner.workspace(form.arithmetic.sums, tops.longest * form.width), None
            if not is_packed:  # a transposed copy ends with a whole square
                steps = least(depth, form.arithmetic.run) // form.arithmetic.group + form.lanes
                spare = planner.workspace(form.arithmetic.right, steps * form.line)
            many_rows(planner, *operands, sums, spare, form=form, is_brief=is_brief)

    def _block(self, depth: Any) -> Any:
        return most(depth, 1) if self._quant is None else self._quant.block or most(depth, 1)

    def _scales_and_zeros(self, batch: int, form: Format) -> tuple[Array | None, Array | None]:
        """In panels. Per tensor, one panel stands for all."""
        if self._quant is None:
            return None, None
        scales: Array = np.asarray(self._quant.scale, np.float32)
        zeros = np.asarray(self._quant.zero_point, np.int8)
        if self._x.quant:
            with np.errstate(all="ignore"):
                scales = scales * self._x.quant.arrays(0)[0]
        if self._quant.block:
            with np.errstate(all="ignore"):
                halves = scales.astype(np.float16)
            scales = halves if np.array_equal(halves, scales) else scales

        def arranged(values: Array) -> Array:
            if not (values.ndim and values.size):
                return np.full((1, 1, 1, form.width), values if values.size else 1, values.dtype)
            return in_panels(values.reshape(batch, len(values) // batch, -1), form.width)

        has_zeros = zeros.any()
        return arranged(scales), arranged(
            np.broadcast_to(zeros, scales.shape)
        ) if has_zeros else None

    def _in_place(self, planner: Planner, right: Strided, form: Format) -> Weights:
        scales, zeros = self._scales_and_zeros(1, form)
        if right.dtype == np.uint8:
            zeros = np.full((1, 1, 1, form.width), -128, np.int8)
        depth, is_one_column = right.shape[2], right.shape[1] == 1
        along_depth = right.strides[2] == right.itemsize and not is_one_column
        values = right if along_depth else _plain_if_single(right.with_axes([0, 2, 1]))
        layout = "columns" if along_depth else "lines"
        scales_and_zeros = _kept(planner, scales), _kept(planner, zeros)
        return Weights(values, depth, self._block(depth), *scales_and_zeros, None, layout)

    def _rows(
        self,
        planner: Planner,
        left: Strided | Gathered,
        batches: Part,
        tops: Part,
        with_sums: bool,
    ) -> Rows:
        """A block of the left operand, where it lies if the arithmetic can read it there."""

        def room(dtype: str, *depth: Any) -> Strided:
            whole = planner.workspace(dtype, batches.longest, tops.longest, *depth)
            return replace(whole, shape=(batches.length, tops.length, *whole.shape[2:]))

        def lines(dtype: str) -> Strided:
            """An odd number of cache lines apart, so that they do not meet in a cache's sets."""
            per_line = 8 * CACHE_LINE // toolkit.bits(dtype)
            return room(dtype, ((depth + _SLACK) // (2 * per_line) * 2 + 3) * per_line)

        arithmetic, depth = self._arithmetic, left.shape[2]
        zero = np.int32(self._zero) if self._zero else None
        if isinstance(left, Gathered):
            block = lines(self._x.dtype_name).sliced(2, 0, depth)
            left.fill(block, batches.first, tops.first)
        else:
            block = _cut(_cut(_plain_if_single(left), 0, batches), 1, tops)
        if (
            arithmetic.reads(self._x.dtype_name)
            and not with_sums
            and block.strides[2] == block.itemsize
            # The last step reads a whole group, of which the weights ignore what is too much.
            and (
                isinstance(left, Gathered) or arithmetic.group == 1 or depth % arithmetic.group == 0
            )
        ):
            return Rows(block, zero)
        scales = room("float32") if self._quantizes_input else None
        rows = Rows(lines(arithmetic.left), zero, scales, room("int32") if with_sums else None)
        copy_rows(planner, block, rows)
        return rows


def _cut(array: Strided, axis: int, part: Part) -> Strided:
    return array.sliced(axis, part.first, part.length)


def _cut_batch(array: Strided, batches: Part) -> Strided:
    if array.shape[0] == 1:
        array = replace(array, strides=(0, *array.strides[1:]))
    return _cut(array, 0, batches)


def _cut_weights(weights: Weights, batches: Part, panels: Part, form: Format) -> Weights:
    arrays: dict[str, Any] = {
        name: _cut(_cut_batch(array, batches), 1, panels)
        for name in ("values", "scales", "zeros", "offsets")
        if (array := getattr(weights, name)) is not None
    }
    if weights.layout != "panels":
        columns = Part(*(size * form.width for size in panels))
        axis = 1 if weights.layout == "columns" else 2
        arrays["values"] = _cut(_cut_batch(weights.values, batches), axis, columns)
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
