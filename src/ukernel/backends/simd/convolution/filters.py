"""The numbers of a convolution whose groups are small, which is summed in float32.

Integers are too, and exactly: one run of products of 8-bit codes stays under 2²⁴.
"""

import math
from typing import Any, NamedTuple

import numpy as np

import ukernel as uk
from ukernel import toolkit
from ukernel import vector as v
from ukernel.backends.simd.conversion import quantizing
from ukernel.backends.simd.product.epilogue import Finish, activated, activation_formula
from ukernel.toolkit import Array, aligned
from ukernel.vector import Planner, Span, Vec

IS_ONE_RUN = toolkit.of_weights(
    f"at most {toolkit.FLOAT_RUN} taps", lambda shape, _: math.prod(shape[1:]) <= toolkit.FLOAT_RUN
)


class Filters(NamedTuple):
    """`weights` are (kh, kw·c, filters). The others have an entry for each filter, or are None.

    A sum of codes starts at `starts`, which takes out x's zero point, and ends times `scales`.
    """

    weights: Any
    starts: Any
    scales: Any
    finish: Finish

    @classmethod
    def of(cls, problem: uk.Problem) -> "Filters":
        """As NumPy arrays."""
        params, out = problem.params, problem.output
        x_quant: Any = problem.inputs[0].quant
        filters, height, width, channels = params["weights"].shape
        weights = params["weights"].reshape(filters, height, width * channels)
        weights = np.moveaxis(weights, 0, -1).astype(np.float32)
        bias, starts, scales = params["bias"], None, None
        with np.errstate(all="ignore"):
            if quant := params["weights_quant"]:
                scale, zero = (np.asarray(n, np.float32) for n in (quant.scale, quant.zero_point))
                weights = weights - zero if x_quant else (weights - zero) * scale
            if x_quant:
                starts = weights.sum((0, 1)) * -np.float32(x_quant.zero_point)
                scales = np.broadcast_to(scale * np.float32(x_quant.scale), starts.shape)
            if bias is not None:
                bias = bias.astype(np.float32) * (scales if bias.dtype == np.int32 else 1)
        quantize = quantizing(out) if out.quant else None
        finish = Finish(bias, activation_formula(params["activation"]), quantize)
        return cls(weights, starts, scales, finish).with_arrays(_on_a_cache_line)

    def with_arrays(self, change: Any) -> "Filters":
        """With each array changed."""
        arrays = self.weights, self.starts, self.scales, self.finish.bias
        weights, starts, scales, bias = (None if x is None else change(x) for x in arrays)
        return Filters(weights, starts, scales, self.finish._replace(bias=bias))

    def kept(self, planner: Planner) -> "Filters":
        """As a routine's argument."""
        return self.with_arrays(planner.keep)

    def start(self, span: Span) -> Vec:
        """In a routine, the sums before their first term."""
        return v.constant(0, "float32", span.lanes) if self.starts is None else self.starts[span]

    def outputs(self, sums: list[Vec], span: Span) -> list[Vec]:
        """In a routine, what becomes of these filters' sums."""
        scale: Vec | None = None if self.scales is None else self.scales[span]
        bias: Vec | None = None if self.finish.bias is None else self.finish.bias[span]

        def real(total: Vec) -> Vec:
            if scale is None:
                return total if bias is None else total + bias
            return total * scale if bias is None else v.fma(total, scale, bias)

        return [activated(real(total), self.finish) for total in sums]


def _on_a_cache_line(array: Array) -> Array:
    copy = aligned(array.shape, array.dtype)
    copy[...] = array
    return copy
