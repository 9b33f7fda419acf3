"""The weights and the epilogue of the convolutions that have small groups and sum in float32.

Those sum integers in float32 too, and exactly: a run of products of 8-bit codes stays under 2²⁴.
"""

import math
from collections.abc import Callable
from typing import Generic, NamedTuple, TypeVar

import numpy as np

import ukernel as uk
from ukernel import toolkit
from ukernel import vector as v
from ukernel.backends.simd.conversion import quantizing
from ukernel.backends.simd.product.epilogue import Epilogue, activated, activation_formula
from ukernel.toolkit import Array, aligned
from ukernel.vector import Formula, Span, Vec, View

_Array = TypeVar("_Array")
_Other = TypeVar("_Other")

IS_ONE_RUN = toolkit.of_weights(
    f"at most {toolkit.FLOAT_RUN} taps", lambda shape, _: math.prod(shape[1:]) <= toolkit.FLOAT_RUN
)


class Filters(NamedTuple, Generic[_Array]):
    """`weights` are (kh, kw·c, filters), and the other arrays have an entry for each filter.

    A sum of codes begins at `starts`, which takes out x's zero point, and is scaled by `scales`.
    """

    weights: _Array
    starts: _Array | None
    scales: _Array | None
    bias: _Array | None
    activation: Formula | None
    quantize: Formula | None

    def with_arrays(self, change: Callable[[_Array], _Other]) -> "Filters[_Other]":
        """Apply a function, such as `planner.keep`, to each array."""
        weights, optional = change(self.weights), (self.starts, self.scales, self.bias)
        starts, scales, bias = (None if x is None else change(x) for x in optional)
        return Filters(weights, starts, scales, bias, self.activation, self.quantize)


def initial_sums(filters: Filters[View], span: Span) -> Vec:
    """In a routine, some filters' sums before their first term."""
    return v.constant(0, "float32", span.lanes) if filters.starts is None else filters.starts[span]


def outputs_of(filters: Filters[View], sums: list[Vec], span: Span) -> list[Vec]:
    """In a routine, apply the epilogue to some filters' sums, for each of several pixels."""
    scale: Vec | None = None if filters.scales is None else filters.scales[span]
    bias: Vec | None = None if filters.bias is None else filters.bias[span]
    epilogue = Epilogue[View](None, filters.activation, filters.quantize)

    def with_bias(total: Vec) -> Vec:
        if scale is None:
            return total if bias is None else total + bias
        return total * scale if bias is None else v.fma(total, scale, bias)

    return [activated(with_bias(total), epilogue) for total in sums]


@np.errstate(all="ignore")
def filters_of(problem: uk.Problem) -> Filters[Array]:
    """Convert a problem's parameters to float32 arrays."""
    params, x_quant = problem.params, problem.inputs[0].quant
    filters, height, width, channels = params["weights"].shape
    weights = params["weights"].reshape(filters, height, width * channels)
    weights = np.moveaxis(weights, 0, -1).astype(np.float32)
    bias, starts, scales = params["bias"], None, None
    if quant := params["weights_quant"]:
        scale, zero = (np.asarray(n, np.float32) for n in (quant.scale, quant.zero_point))
        weights = weights - zero if x_quant else (weights - zero) * scale
    if x_quant:
        x_scale, x_zero = x_quant.arrays(0)
        starts = weights.sum((0, 1)) * -x_zero
        scales = np.broadcast_to(scale * x_scale, starts.shape)
    if bias is not None:
        bias = bias.astype(np.float32) * (scales if bias.dtype == np.int32 else 1)
    activation = activation_formula(params["activation"])
    quantize = quantizing(problem.output) if problem.output.quant else None
    return Filters(weights, starts, scales, bias, activation, quantize).with_arrays(_aligned_copy)


def _aligned_copy(array: Array) -> Array:
    copy = aligned(array.shape, array.dtype)
    copy[...] = array
    return copy
