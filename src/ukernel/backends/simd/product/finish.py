"""From a product's sums to its outputs: zero points, scales, bias, activation and quantization."""

from typing import Any, NamedTuple

import numpy as np

import ukernel as uk
from ukernel import toolkit
from ukernel import vector as v
from ukernel.backends.simd.product.rows import Rows
from ukernel.backends.simd.product.weights import Weights
from ukernel.selectors import Selector
from ukernel.vector import Formula, Span, Vec


class Finish(NamedTuple):
    """What turns sums into outputs. `bias` is (batch, columns). Any part may be `None`."""

    bias: Any
    activation: Any
    quantize: Any


def biased(total: Vec, bias: Vec | None, rows: Rows, at: Any, own: Weights) -> Vec:
    """A real sum plus its bias; or, for plain integers, the exact sum. `at` is the row's index."""
    if total.is_float:
        return total if bias is None else total + bias.to("float32")
    whole = Span(0, total.lanes or 1)
    # Σ(a − α)(b − β) = Σab − αΣb − βΣ(a − α). A part may wrap, as the whole fits.
    if own.offsets is not None:
        total -= own.offsets[whole]
    if own.zeros is not None:
        total -= own.zeros[0, whole].wrap("int32") * rows.sums[at]
    if own.scales is None:
        return total
    y = total.to("float32")
    scale: Vec = own.scales[0, whole] * rows.scales[at]
    if bias is None:
        return y * scale
    return v.fma(y, scale, bias.to("float32")) if bias.is_float else (y + bias.to(y.dtype)) * scale


def activated(y: Vec, finish: Finish) -> Vec:
    """An output, from its sum and bias."""
    for step in (finish.activation, finish.quantize):
        result = y if step is None else step(y)
        y = result[0] if isinstance(result, tuple) else result
    return y


def activation_formula(activation: Any) -> Formula | None:
    """The vector body of what `dense` takes as an activation; `None` if there is none."""
    if activation is None:
        return None
    if isinstance(activation, str):
        low, high = map(np.float32, toolkit.ACTIVATION_BOUNDS[activation])
        return Formula(v.clamp, low=low, high=high)
    return v.formula_of(activation, activation.problem(uk.TensorInfo([None], "float32")))


def _has_a_body(problem: uk.Problem) -> bool:
    activation = problem.params["activation"]
    return activation is None or activation_formula(activation) is not None


#: The parameter `activation` can be part of a product.
HAS_A_BODY = Selector(
    "an activation with a vector body",
    _has_a_body,
    lambda problem: f"{problem.params['activation'].name} has none for float32",
)
