"""Plans for `quantize` and `dequantize` with a scale for each block along an axis."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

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
    quant: Any = codes.quant
    axis, block = quant.axis % codes.ndim, quant.block
    zeros = np.broadcast_to(np.asarray(quant.zero_point, codes.dtype), quant.scale.shape)

    def plan(planner: Planner, x: Strided, out: Strided) -> None:
        whole, rest = divmod(x.shape[axis], block)
        for first, count, size in [(0, whole, block), (whole, 1, rest)]:
            if v.surely(count * size == 0):
                continue
            # The axis becomes two: the blocks, and the places in a block.
            source, result = (
                array.sliced(axis, first * block, count * size).split(axis, count, size)
                for array in (x, out)
            )
            scale, zero = (
                planner.keep(np.expand_dims(array, axis + 1))
                .sliced(axis, first, count)
                .broadcast_to(result.shape)
                for array in (scales, zeros)
            )
            arrays = [replace(array, core=1) for array in (source, scale, zero, result)]
            nanoseconds = result.size // _ELEMENTS_PER_NANOSECOND
            for rows in planner.batches(*arrays, nanoseconds=nanoseconds):
                _convert(planner, *rows, body)

    return plan


def _quantize(problem: uk.Problem, target: Target) -> Callable[..., None]:
    options = {"dtype": problem.output.dtype_name, "rounding": problem.params["rounding"]}
    quant = problem.params["quant"]
    scales = quant.scale
    if not quant.is_positive:  # any quotient by infinity is 0 or NaN, and both give the zero point
        scales = np.where(scales == 0, np.float32(np.inf), scales)
    return _by_block(problem.output, scales, Formula(quantize, **options))


def _dequantize(problem: uk.Problem, target: Target) -> Callable[..., None]:
    body = Formula(dequantize, dtype=problem.output.dtype_name)
    codes: Any = toolkit.quantized_input(problem)
    return _by_block(codes, codes.quant.scale, body)


def register(registry: uk.Registry) -> None:
    for operator, sources, prepare in [
        (uk.quantize, toolkit.FLOATS, _quantize),
        (uk.dequantize, toolkit.CODES, _dequantize),
    ]:
        when = dtype(*sources) & toolkit.BY_BLOCK
        add_plans(registry, operator, f"block_{operator.name}", when, prepare, any_size=False)
