"""`MatrixProduct`, with which the plan of an operator multiplies matrices."""

import numpy as np

import ukernel as uk
from ukernel import toolkit
from ukernel.backends.simd.conversion import quantizing
from ukernel.backends.simd.product.epilogue import Activation, Epilogue, activation_formula
from ukernel.backends.simd.product.formats import Format, blocks_on, floats, integers_on
from ukernel.backends.simd.product.left import Gathered, shift_between, zero_point_of
from ukernel.backends.simd.product.operands import ProductOperands, with_batch, with_unit_stride
from ukernel.backends.simd.product.strategies import plan_product
from ukernel.backends.simd.product.weights import (
    PackedWeights,
    as_nibbles,
    in_panels,
    scales_and_zeros,
)
from ukernel.toolkit import Array
from ukernel.vector import Int, Planner, Strided, Target


class MatrixProduct:
    """out = activation(left · rightᵀ + bias), for one target and one kind of data.

    Only the dtypes and quantizations of `x` and `out` are used. `activation` is as `dense` takes
    it. `weights_quant` is per tensor, per column of the whole batch, or per block of the depth.
    `cpu` is the problem's, which is not this machine's in an export. It changes only the speed.
    """

    def __init__(
        self,
        target: Target,
        cpu: uk.Cpu,
        x: uk.TensorInfo,
        out: uk.TensorInfo,
        *,
        weights_quant: uk.Quantization | None = None,
        activation: Activation = None,
        quantize_input: bool = False,
    ) -> None:
        self._target, self._cpu = target, cpu
        self._x, self._weights_quant = x, weights_quant
        if quantize_input and weights_quant and weights_quant.block:
            self._arithmetic = blocks_on(target, nibbles=False)
        elif quantize_input or x.dtype_name in toolkit.INTEGERS:
            self._arithmetic = integers_on(target)
        else:
            self._arithmetic = floats(x.dtype_name)
        self._activation = activation_formula(activation, floats(x.dtype_name).sums)
        self._has_short_epilogue = activation is None or isinstance(activation, str)
        self._quantize = quantizing(out) if out.quant else None

    def pack(self, weights: Array) -> PackedWeights:
        """Pack weights of shape (batch, columns, depth), for any number of products."""
        batch, columns, depth = weights.shape
        arithmetic = self._arithmetic
        nibbles = arithmetic.sums == "float32" and _fit_in_nibbles(weights)
        if arithmetic.block_sums:
            arithmetic = blocks_on(self._target, nibbles)
            weights = np.pad(weights, [(0, 0), (0, 0), (0, -depth % toolkit.INPUT_BLOCK)])
        candidates = Format.candidates(self._target, arithmetic, columns, nibbles)
        form = next(each for each, suits in candidates if suits)

        values = in_panels(weights, form.width, arithmetic.group)
        values = as_nibbles(values, form) if nibbles else values
        values = values.reshape(*values.shape[:2], values.shape[2] * form.line)
        scales, zeros = scales_and_zeros(self._weights_quant, self._x.quant, batch, form)

        shift = shift_between(self._x.dtype_name, self._arithmetic.left)
        offsets = None
        if zero := zero_point_of(self._x.quant) + shift:
            sums = weights.sum(axis=2, dtype=np.int32, keepdims=True) * np.int32(zero)
            offsets = in_panels(sums, form.width)[:, :, 0]
        return PackedWeights((batch, columns, depth), form, values, scales, zeros, offsets)

    def plan(
        self,
        planner: Planner,
        left: Strided | Gathered,
        right: Strided | PackedWeights,
        out: Strided,
        bias: Strided | None = None,
        *,
        max_shape: tuple[Int, Int] | None = None,
    ) -> None:
        """Add a product to a plan. Threads share it if that pays, unless it is in a shared loop.

        `left` is (batch, rows, depth), `right` (batch, columns, depth), `out` (batch, rows,
        columns) and `bias` (batch, columns), with any strides. `right` and `bias` may have a batch
        of 1. If the batch or the rows change from one iteration of a loop to the next, `max_shape`
        has their largest values.
        """
        batch = out.shape[0]
        if bias is not None:
            bias = with_batch(with_unit_stride(bias), batch)
        operands = ProductOperands(
            left=with_unit_stride(left) if isinstance(left, Strided) else left,
            right=with_batch(right, batch) if isinstance(right, Strided) else right,
            out=with_unit_stride(out),
            epilogue=Epilogue(bias, self._activation, self._quantize),
            has_short_epilogue=self._has_short_epilogue,
            arithmetic=self._arithmetic,
            left_quant=self._x.quant,
            right_quant=self._weights_quant,
            max_shape=max_shape,
            cpu=self._cpu,
        )
        plan_product(planner, operands)


def _fit_in_nibbles(weights: Array) -> bool:
    if weights.dtype != np.int8:
        return False
    return bool(weights.min(initial=0) >= -8 and weights.max(initial=0) <= 7)
