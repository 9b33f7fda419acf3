"""The order of a product's sums: runs along the depth, each summed in registers."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from ukernel import vector as v
from ukernel.backends.simd.product.formats import Format, in_rows
from ukernel.backends.simd.product.weights import Weights
from ukernel.vector import Span, Target, Vec, View


class Run(NamedTuple):
    """A stretch of the depth, within one block of the weights' scales. A step is a line's worth."""

    block: Vec
    start: Vec
    length: Vec
    first_step: Vec
    steps: Vec
    is_first: Vec
    is_last: Vec


def runs(weights: Weights, form: Format) -> Iterator[Run]:
    """There is always a run, so that a product of no depth is finished too."""
    longest, shift = form.arithmetic.run, form.arithmetic.group.bit_length() - 1
    end, block = v.at_least(weights.depth, 1), v.Variable(v.constant(0, "int64"))
    for first in v.loop(0, end, weights.block):
        stop = v.at_most(first + weights.block, end)
        for start in v.loop(first, stop, longest):
            after = v.at_most(start + longest, stop)
            length = v.at_most(after, weights.depth) - start
            steps = length + (form.arithmetic.group - 1) >> shift
            yield Run(block.value, start, length, start >> shift, steps, start == 0, after == end)
        block.value += 1


def loader(
    lines: View, own: Weights, run: Run, form: Format, target: Target
) -> Callable[[Vec], Vec]:
    """From a step to a panel's weights. Integers leave their zero points until the end."""
    if own.zeros is None or form.arithmetic.is_integer:
        return lambda step: form.load(lines[step], target)
    zeros = own.zeros[run.block, Span(0, form.width)].to("float32")
    return lambda step: form.load(lines[step], target) - zeros


def sums_of_run(
    left: Sequence[View], load: Callable[[Vec], Vec], run: Run, form: Format, panels: int = 1
) -> list[Vec]:
    """The innermost loop: the sums of these rows, with the weights that `load(step)` gives."""
    tile = v.Tile(len(left), v.constant(0, form.arithmetic.sums, panels * form.width))
    for step in v.loop(run.steps):
        form.arithmetic.add(tile, left, step, load(step))
    return in_rows(tile, form.arithmetic)


def added(total: Vec | None, sums: Vec, own: Weights, run: Run) -> Vec:
    """A panel's total after one more run. `None` stands for zeros."""
    if not sums.is_float:
        return sums if total is None else total + sums
    # Adding to zero is not idle: it turns −0, which underflow can give, into 0.
    start = 0 if total is None else total
    if own.scales is None:
        return sums + start
    return v.fma(sums, own.scales[run.block, Span(0, sums.lanes or 1)].to("float32"), start)
