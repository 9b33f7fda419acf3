"""From a product's sums to its outputs: zero points, scales, bias, activation and quantization."""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

import ukernel as uk
from ukernel import toolkit
from ukernel import vector as v
from ukernel.backends.simd.product.formats import Format, floats
from ukernel.backends.simd.product.left import Rows
from ukernel.backends.simd.product.weights import Weights
from ukernel.selectors import Selector
from ukernel.vector import Formula, Span, Vec, View


class Finish(NamedTuple):
    """What turns sums into outputs. Any part may be `None`.

    `bias` is (batch, columns); or for floats, (batch, rows, 1).
    """

    bias: Any
    activation: Any
    quantize: Any


def writers(
    out: View, batch: Vec, left_edge: Vec, finish: Finish, rows: Rows, own: Weights, form: Format
) -> Iterator[Callable[[Any, Vec], None]]:
    """`write(row, totals)` finishes a row of a panel. It is traced for a whole one, and a part."""

    def write(place: Span, biased: Callable[[Vec, Any], Vec], row: Any, totals: Vec) -> None:
        out[batch, row, place] = activated(biased(totals, (batch, row)), finish)

    is_by_row = finish.bias is not None and finish.bias.ndim == 3
    biased: Callable[[Vec, Any], Vec]
    for span in _whole_or_part(out.shape[2] - left_edge, form.width):
        bias = None if finish.bias is None or is_by_row else finish.bias[batch, span + left_edge]
        if is_by_row:
            biased = functools.partial(_by_row, finish.bias)
        elif form.arithmetic.is_integer:
            biased = _from_integers(bias, rows, own, Span(0, form.width))
        else:
            biased = functools.partial(_from_floats, bias)
        yield functools.partial(write, span + left_edge, biased)


def _whole_or_part(left: Vec, width: int) -> Iterator[Span]:
    """Branches, not `over`'s loop, in which LLVM would favour the finish with its registers."""
    with v.when(left >= width):
        yield Span(0, width)
    with v.when(left < width):
        yield Span(0, width, left)


def _from_floats(bias: Vec | None, total: Vec, at: Any) -> Vec:
    return total if bias is None else total + bias.to(total.dtype)


def _by_row(bias: View, total: Vec, at: Any) -> Vec:
    return _from_floats(bias[*at, 0], total, at)


def _from_integers(
    bias: Vec | None, rows: Rows, own: Weights, whole: Span
) -> Callable[[Vec, Any], Vec]:
    """From a sum and its row's index to the real value with its bias, or else to the exact sum."""
    offsets = None if own.offsets is None else own.offsets[whole]
    zeros, scales = (None if x is None else x[0, whole] for x in (own.zeros, own.scales))
    if bias is not None and scales is not None:
        bias = bias.to("float32") if bias.is_float else bias.to("float32") * scales

    def biased(total: Vec, at: Any) -> Vec:
        # Σ(a − α)(b − β) = Σab − αΣb − βΣ(a − α). A part may wrap, as the whole fits.
        if offsets is not None:
            total -= offsets
        if zeros is not None:
            total -= zeros.wrap("int32") * rows.sums[at]
        if scales is None:
            return total
        y, scale = total.to("float32"), scales if rows.scales is None else scales * rows.scales[at]
        return y * scale if bias is None else v.fma(y, scale, bias)

    return biased


def activated(y: Vec, finish: Finish) -> Vec:
    """An output, from its sum and bias."""
    for step in (finish.activation, finish.quantize):
        result = y if step is None else step(y)
        y = result[0] if isinstance(result, tuple) else result
    return y


def activation_formula(activation: Any, dtype: str = "float32") -> Formula | None:
    """The vector body of what `dense` takes as an activation; `None` if there is none."""
    if activation is None:
        return None
    if isinstance(activation, str):
        low, high = map(np.dtype(dtype).type, toolkit.ACTIVATION_BOUNDS[activation])
        return Formula(v.clamp, low=low, high=high)
    return v.formula_of(activation, activation.problem(uk.TensorInfo([None], dtype)))


def _has_a_body(problem: uk.Problem) -> bool:
    activation = problem.params["activation"]
    dtype = floats(problem.output.dtype_name).sums
    return activation is None or activation_formula(activation, dtype) is not None


#: The parameter `activation` can be part of a product.
HAS_A_BODY = Selector(
    "an activation with a vector body",
    _has_a_body,
    lambda problem: f"{problem.params['activation'].name} has none for these sums",
)
