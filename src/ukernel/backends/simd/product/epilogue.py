"""The epilogue, which turns a product's sums into its outputs.

In order, it takes out the zero points, scales, adds the bias, activates and quantizes.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Generic, NamedTuple, TypeAlias

import numpy as np

import ukernel as uk
from ukernel import toolkit
from ukernel import vector as v
from ukernel.backends.simd.product.formats import Format, floats
from ukernel.backends.simd.product.left import LeftBlock
from ukernel.backends.simd.product.weights import AnyArray, WeightViews
from ukernel.selectors import Selector
from ukernel.vector import Formula, Span, Vec, View

#: The parameter of `dense`: an elementwise operator, or the name of a clamp.
Activation: TypeAlias = "uk.Operator[..., object] | str | None"
#: `write(row, totals)` applies the epilogue to one row of a panel, and stores the outputs.
RowWriter: TypeAlias = Callable[[Vec, Vec], None]
#: From a row's totals and its (batch, row) index to the values that the activation takes.
_AddBias: TypeAlias = Callable[[Vec, tuple[Vec, Vec]], Vec]


class Epilogue(NamedTuple, Generic[AnyArray]):
    """What is done to the sums. A routine receives each formula as a function of vectors.

    `bias` is (batch, columns). In a transposed product of floats, it is (batch, rows, 1).
    """

    bias: AnyArray | None
    activation: Formula | None
    quantize: Formula | None


def row_writers(
    out: View,
    batch: Vec,
    first_column: Vec,
    epilogue: Epilogue[View],
    left: LeftBlock[View],
    panel: WeightViews,
    form: Format,
) -> Iterator[RowWriter]:
    """Trace the caller's loop body twice: for a whole panel, and for the last, partial one."""

    def write(columns: Span, add_bias: _AddBias, row: Vec, totals: Vec) -> None:
        out[batch, row, columns] = activated(add_bias(totals, (batch, row)), epilogue)

    add_bias: _AddBias
    for span in whole_or_partial(out.shape[2] - first_column, form.width):
        if epilogue.bias is not None and epilogue.bias.ndim == 3:
            add_bias = functools.partial(_with_bias_of_row, epilogue.bias)
        else:
            bias = None if epilogue.bias is None else epilogue.bias[batch, span + first_column]
            if form.arithmetic.is_integer:
                add_bias = _dequantizing(bias, left, panel, Span(0, form.width))
            else:
                add_bias = functools.partial(_with_bias, bias)
        yield functools.partial(write, span + first_column, add_bias)


def whole_or_partial(remaining: Vec, width: int) -> Iterator[Span]:
    """These are branches, since in `over`'s loop LLVM would give the epilogue the registers."""
    with v.when(remaining >= width):
        yield Span(0, width)
    with v.when(remaining < width):
        yield Span(0, width, remaining)


def _with_bias(bias: Vec | None, total: Vec, index: tuple[Vec, Vec]) -> Vec:
    return total if bias is None else total + bias.to(total.dtype)


def _with_bias_of_row(bias: View, total: Vec, index: tuple[Vec, Vec]) -> Vec:
    return _with_bias(bias[*index, 0], total, index)


def _dequantizing(
    bias: Vec | None, left: LeftBlock[View], panel: WeightViews, whole: Span
) -> _AddBias:
    """An integer sum becomes its real value plus the bias. With no scales, it stays exact."""
    offsets = None if panel.offsets is None else panel.offsets[whole]
    zeros = None if panel.zeros is None else panel.zeros[0, whole]
    scales = None if panel.scales is None else panel.scales[0, whole]
    if bias is not None and scales is not None:
        bias = bias.to("float32") if bias.is_float else bias.to("float32") * scales

    def add_bias(total: Vec, index: tuple[Vec, Vec]) -> Vec:
        # Σ(a − α)(b − β) = Σab − αΣb − βΣ(a − α). A term may wrap around, since the whole fits.
        if offsets is not None:
            total -= offsets
        if zeros is not None and left.sums is not None:
            total -= zeros.wrap("int32") * left.sums[index]
        if scales is None:
            return total
        steps = total.to("float32")
        scale = scales if left.scales is None else scales * left.scales[index]
        return steps * scale if bias is None else v.fma(steps, scale, bias)

    return add_bias


def activated(y: Vec, epilogue: Epilogue[View]) -> Vec:
    """Apply the activation and the quantization to sums that have their bias already."""
    for step in (epilogue.activation, epilogue.quantize):
        if callable(step):
            result = step(y)
            y = result[0] if isinstance(result, tuple) else result
    return y


def activation_formula(activation: Activation, dtype: str = "float32") -> Formula | None:
    """The vector body of what `dense` takes as an activation, or `None` if it has none."""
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


#: Selects the problems whose `activation` can be inlined into the epilogue.
HAS_A_BODY = Selector(
    "an activation with a vector body",
    _has_a_body,
    lambda problem: f"{problem.params['activation'].name} has none for these sums",
)
