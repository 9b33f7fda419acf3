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
    """Give the plan that applies `body(x, scale, zero point)`, with the blocks of `codes`."""
    quant = codes.quant
    assert quant is not None and quant.axis is not None and quant.block is not None
    axis, block = quant.axis % codes.ndim, quant.block
    zeros = np.broadcast_to(np.asarray(quant.zero_point, codes.dtype), scales.shape)

    def plan_blocks(planner: Planner, x: Strided, out: Strided, first: int, count: int) -> None:
        """Convert `count` blocks of equal length, which are all that x and `out` have."""
        # The axis becomes two: the blocks, and the elements of a block.
        source, result = (each.split(axis, count, x.shape[axis] // count) for each in (x, out))
        scale, zero = (
            planner.keep(np.expand_dims(array, axis + 1))
            .sliced(axis, first, count)
            .broadcast_to(result.shape)
            for array in (scales, zeros)
        )
        arrays = [replace(array, core=1) for array in (source, scale, zero, result)]
        for rows in planner.batches(*arrays, nanoseconds=result.size // _ELEMENTS_PER_NANOSECOND):
            _convert(planner, *rows, body)

    def plan(planner: Planner, x: Strided, out: Strided) -> None:
        whole = scales.shape[axis]
        if not v.surely(x.shape[axis] == whole * block):  # the last block may be shorter
            whole -= 1
            rest = whole * block, x.shape[axis] - whole * block
            plan_blocks(planner, x.sliced(axis, *rest), out.sliced(axis, *rest), whole, count=1)
        if whole:
            front = 0, whole * block
            plan_blocks(planner, x.sliced(axis, *front), out.sliced(axis, *front), 0, count=whole)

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
