"""`Product`: what a plan multiplies matrices with."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

import ukernel as uk
from ukernel import toolkit
from ukernel.backends.simd.conversion import quantizing
from ukernel.backends.simd.product import tiles
from ukernel.backends.simd.product.finish import Finish, activation_formula
from ukernel.backends.simd.product.formats import FLOATS, Format, integers_on
from ukernel.backends.simd.product.parts import Part, parts
from ukernel.backends.simd.product.rows import Rows, copy_rows, shift_between
from ukernel.backends.simd.product.weights import Packed, Weights, as_nibbles, in_panels
from ukernel.toolkit import Array
from ukernel.vector import Planner, Strided, Target, least, most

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
        if isinstance(right, Packed):
            form = right.form
            arrays = right.values, right.scales, right.zeros, right.offsets
            values, scales, zeros, offsets = (_kept(planner, array) for array in arrays)
            weights = Weights(values, depth, self._block(depth), scales, zeros, offsets)
        else:
            form = Format.choose(self._target, self._arithmetic, columns)
            weights = self._in_place(planner, right, form)
        out, bias = _plain_if_single(out), bias and _plain_if_single(bias)

        for batches, tops, panels in parts(planner, form, out.shape, depth, longest):
            first = panels.first * form.width
            count = least(panels.length * form.width, columns - first)
            own: dict[str, Any] = {
                name: _cut(_cut_batch(array, batches), 1, panels)
                for name in ("values", "scales", "zeros", "offsets")
                if (array := getattr(weights, name)) is not None
            }
            spare = None
            if not isinstance(right, Packed):
                axis = 1 if weights.along_depth else 2
                own["values"] = _cut_batch(weights.values, batches).sliced(axis, first, count)
                steps = least(depth, form.arithmetic.run) // form.arithmetic.group + form.lanes
                spare = planner.workspace(form.arithmetic.right, steps * form.line)
            own_bias = bias and _cut_batch(bias, batches).sliced(1, first, count)
            tiles.product(
                planner,
                rows=self._rows(planner, left, batches, tops, with_sums=weights.zeros is not None),
                weights=weights._replace(**own),
                out=_cut(_cut(out, 0, batches), 1, tops).sliced(2, first, count),
                finish=Finish(own_bias, self._activation, self._quantize),
                sums=planner.workspace(form.arithmetic.sums, tops.longest * form.width),
                spare=spare,
                form=form,
            )

    def _block(self, depth: Any) -> Any:
        return most(depth, 1) if self._quant is None else self._quant.block or most(depth, 1)

    def _scales_and_zeros(self, batch: int, form: Format) -> tuple[Array | None, Array | None]:
        """In panels. Per tensor, one panel stands for all."""
        if self._quant is None:
            return None, None
        scales: Array = np.asarray(self._quant.scale, np.float32)
        zeros = np.asarray(self._quant.zero_point, np.int8)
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
        scales_and_zeros = _kept(planner, scales), _kept(planner, zeros)
        return Weights(values, depth, self._block(depth), *scales_and_zeros, None, along_depth)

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

        depth = left.shape[2]
        pitch = (depth + (2 * _SLACK - 1)) // _SLACK * _SLACK
        if isinstance(left, Gathered):
            block = room(self._x.dtype_name, pitch).sliced(2, 0, depth)
            left.fill(block, batches.first, tops.first)
        else:
            block = _cut(_cut(_plain_if_single(left), 0, batches), 1, tops)
        if not self._arithmetic.is_integer:
            if block.dtype == np.float32 and block.strides[2] == block.itemsize:
                return Rows(block)
            rows = Rows(room("float32", pitch))
        else:
            rows = Rows(
                room(self._arithmetic.left, pitch),
                zero=np.int32(self._zero) if self._zero else None,
                scales=room("float32") if self._quantizes_input else None,
                sums=room("int32") if with_sums else None,
            )
        copy_rows(planner, block, rows)
        if self._x.quant:
            scale = planner.keep(np.array(self._x.quant.scale, np.float32))
            rows = rows._replace(scales=scale.broadcast_to((batches.length, tops.length)))
        return rows


def _cut(array: Strided, axis: int, part: Part) -> Strided:
    return array.sliced(axis, part.first, part.length)


def _cut_batch(array: Strided, batches: Part) -> Strided:
    if array.shape[0] == 1:
        array = replace(array, strides=(0, *array.strides[1:]))
    return _cut(array, 0, batches)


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
