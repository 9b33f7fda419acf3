"""The order of a product's sums: runs along the depth, each summed in registers."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from ukernel import vector as v
from ukernel.backends.simd.product.formats import Format, Held, as_words, in_rows
from ukernel.backends.simd.product.weights import Weights
from ukernel.toolkit import INPUT_BLOCK, bits
from ukernel.vector import Span, Target, Tile, Vec, View

_BLOCKS_AHEAD = 8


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
    zeros = own.zeros[run.block, Span(0, form.width)].to(form.arithmetic.sums)
    return lambda step: form.load(lines[step], target) - zeros


def sums_of_run(
    left: Sequence[View], load: Callable[[Vec], Vec], run: Run, form: Format, *panels: Weights
) -> list[Vec]:
    """The innermost loop: the sums of these rows, with the weights that `load(step)` gives."""
    tile = v.Tile(len(left), v.constant(0, form.arithmetic.sums, len(panels) * form.width))
    if form.arithmetic.of_blocks:
        for block in v.loop((run.length + (INPUT_BLOCK - 1)) // INPUT_BLOCK):
            _add_block(tile, left, load, block, form, *panels)
    else:
        _add_steps(tile, left, load, run.steps, form)
    return in_rows(tile, form.arithmetic)


def _add_steps(
    tile: Tile, rows: Sequence[View], load: Callable[[Vec], Vec], steps: Any, form: Format
) -> None:
    count = form.steps_held
    done = 0 if count == 1 else steps & -count
    for first in v.loop(0, done, count) if count > 1 else ():
        held = [Held(as_words(row)[Span(first, count)], row.dtype) for row in rows]
        for k in range(count):
            form.arithmetic.add(tile, held, k, load(first + k))
    for step in v.loop(done, steps):
        form.arithmetic.add(tile, rows, step, load(step))


def _add_block(
    totals: Tile,
    left: Sequence[View],
    load: Callable[[Vec], Vec],
    block: Vec,
    form: Format,
    own: Weights,
) -> None:
    arithmetic, whole = form.arithmetic, Span(0, form.width)
    dtype, steps = str(arithmetic.of_blocks), INPUT_BLOCK // arithmetic.group
    rows = [row[block * arithmetic.block_pitch :] for row in left]
    tile = v.Tile(len(rows), v.constant(0, dtype, form.width * 32 // bits(dtype)))
    _add_steps(tile, rows, lambda step: load(block * steps + step), steps, form)
    own.scales.prefetch(block + _BLOCKS_AHEAD)
    scales = own.scales[block, whole].to("float32")
    for r, (row, sums) in enumerate(zip(rows, tile, strict=True)):
        if dtype == "int16":
            sums = v.instruction("dot pairs", "int32", sums, v.constant(1, dtype, sums.lanes))
        words = row[INPUT_BLOCK:].reshaped(2, dtype="int32")
        exact = sums - words[1] if arithmetic.excess else sums
        totals[r] = v.fma(exact.to("float32"), scales * words[0].view("float32"), totals[r])


def added(total: Vec | None, sums: Vec, own: Weights, run: Run, form: Format) -> Vec:
    """A panel's total after one more run. `None` stands for zeros."""
    if not sums.is_float:
        return sums if total is None else total + sums
    # Adding to zero is not idle: it turns −0, which underflow can give, into 0.
    start = 0 if total is None else total
    if own.scales is None or form.arithmetic.of_blocks:
        return sums + start
    return v.fma(sums, own.scales[run.block, Span(0, sums.lanes or 1)].to(sums.dtype), start)
