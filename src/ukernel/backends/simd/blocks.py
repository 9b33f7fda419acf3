"""The vector implementations of `quantize` and `dequantize` with a scale for each block."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

import ukernel as uk
from ukernel import toolkit
from ukernel import vector as v
from ukernel.backends.simd.conversion import dequantize, quantize
from ukernel.backends.simd.registration import add_plans
from ukernel.selectors import dtype
from ukernel.vector import Formula, Planner, Strided, Target, Vec, View

_ELEMENTS_PER_NANOSECOND = 8


@v.routine
def _convert(
    x: View, scale: View, zero: View, out: View, body: Callable[..., Vec], *, target: Target
) -> None:
    for row in v.loop(x.shape[0]):
        for i in v.over(x.shape[1], target.lanes("float32")):
            wide_zero = zero[row, i].to("float64" if x.dtype == "int32" else "float32")
            out[row, i] = body(x[row, i], scale[row, i], wide_zero)


def _by_block(codes: uk.TensorInfo, scales: toolkit.Array, body: Formula) -> Callable[..., None]:
    """The plan that applies `body(x, scale, zero)` with each block's scale and zero point."""
    quant = codes.quant
    assert quant is not None and quant.axis is not None and quant.block is not None
    axis, block = quant.axis % codes.ndim, quant.block
    zeros = np.broadcast_to(np.asarray(quant.zero_point, codes.dtype), scales.shape)

    def convert(
        planner: Planner, x: Strided, out: Strided, first: v.Int, count: v.Int, size: v.Int
    ) -> None:
        """Convert `count` blocks of `size` elements, from block number `first` on."""

        def in_blocks(array: Strided) -> Strided:
            return array.sliced(axis, first * block, count * size).split(axis, count, size)

        def for_each_element(values: toolkit.Array) -> Strided:
            kept = planner.keep(np.expand_dims(values, axis + 1))
            return kept.sliced(axis, first, count).broadcast_to(in_blocks(out).shape)

        arrays = in_blocks(x), for_each_element(scales), for_each_element(zeros), in_blocks(out)
        nanoseconds = arrays[0].size // _ELEMENTS_PER_NANOSECOND
        as_rows = [replace(array, core=1) for array in arrays]
        for rows in planner.batches(*as_rows, nanoseconds=nanoseconds):
            _convert(planner, *rows, body)

    def plan(planner: Planner, x: Strided, out: Strided) -> None:
        whole, rest = divmod(x.shape[axis], block)
        if v.maybe(whole > 0):
            convert(planner, x, out, first=0, count=whole, size=block)
        if v.maybe(rest > 0):
            convert(planner, x, out, first=whole, count=1, size=rest)

    return plan


def _quantize(problem: uk.Problem, target: Target) -> Callable[..., None]:
    quant = problem.params["quant"]
    scales = quant.scale
    if not quant.is_positive:  # any quotient by infinity is 0 or NaN, and both give the zero point
        scales = np.where(scales == 0, np.float32(np.inf), scales)
    body = Formula(quantize, dtype=problem.output.dtype_name, rounding=problem.params["rounding"])
    return _by_block(problem.output, scales, body)


def _dequantize(problem: uk.Problem, target: Target) -> Callable[..., None]:
    codes = toolkit.quantized_input(problem)
    assert codes.quant is not None
    body = Formula(dequantize, dtype=problem.output.dtype_name)
    return _by_block(codes, np.asarray(codes.quant.scale), body)


def register(registry: uk.Registry) -> None:
    """Add the implementations. The scales fix the shape, so a kernel serves only that."""
    for operator, sources, prepare in [
        (uk.quantize, toolkit.FLOATS, _quantize),
        (uk.dequantize, toolkit.CODES, _dequantize),
    ]:
        when = dtype(*sources) & toolkit.BY_BLOCK
        add_plans(registry, operator, f"block_{operator.name}", when, prepare, any_size=False)
