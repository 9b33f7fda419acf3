"""The order of a product's sums, and the innermost loop.

The depth is cut into runs. Each run is summed from zero in registers, and is then added to the
total. Every strategy keeps this order, so all of them give the same bits.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, TypeAlias

from ukernel import vector as v
from ukernel.backends.simd.counts import ceil_div
from ukernel.backends.simd.product.formats import Format, RowInRegister, Step, as_words, rows_of
from ukernel.backends.simd.product.weights import WeightViews
from ukernel.toolkit import INPUT_BLOCK, bits
from ukernel.vector import Span, Target, Tile, Vec, View

_SCALES_AHEAD = 8  # blocks by which the scales are prefetched

#: From a step of a run to the line of weights for that step.
LineLoader: TypeAlias = Callable[[Vec], Vec]


class DepthRun(NamedTuple):
    """`length` terms from `start` on, which lie within one `block` of the weights' scales.

    A step takes one line of a panel, and so a group of terms.
    """

    block: Vec
    start: Vec
    length: Vec
    first_step: Vec
    steps: Vec
    is_first: Vec
    is_last: Vec


def runs(weights: WeightViews, form: Format) -> Iterator[DepthRun]:
    """Loop over the runs. There is at least one, so that a product of no depth has an epilogue."""
    max_length, group = form.arithmetic.run, form.arithmetic.group
    shift = group.bit_length() - 1
    end, block = v.at_least(weights.depth, 1), v.Variable(v.constant(0, "int64"))
    for block_start in v.loop(0, end, weights.block):
        block_stop = v.at_most(block_start + weights.block, end)
        for start in v.loop(block_start, block_stop, max_length):
            stop = v.at_most(start + max_length, block_stop)
            length = v.at_most(stop, weights.depth) - start
            steps = (length + (group - 1)) >> shift
            is_first, is_last = start == 0, stop == end
            if weights.slab is not None:
                is_first &= weights.slab.terms_before == 0
                is_last &= weights.slab.terms_after == 0
            yield DepthRun(
                block=block.value,
                start=start,
                length=length,
                first_step=start >> shift,
                steps=steps,
                is_first=is_first,
                is_last=is_last,
            )
        block.value += 1


def line_loader(
    lines: View, panel: WeightViews, run: DepthRun, form: Format, target: Target
) -> LineLoader:
    """Floats have their zero points taken out here. Integers leave that to the epilogue."""
    if panel.zeros is None or form.arithmetic.is_integer:
        return lambda step: form.load(lines[step], target)
    zeros = panel.zeros[run.block, Span(0, form.width)].to(form.arithmetic.sums)
    return lambda step: form.load(lines[step], target) - zeros


def sums_of_run(
    rows: Sequence[View], load: LineLoader, run: DepthRun, form: Format, *panels: WeightViews
) -> list[Vec]:
    """Multiply left rows by one run of some panels. `load` gives their lines side by side."""
    tile = v.Tile(len(rows), v.constant(0, form.arithmetic.sums, len(panels) * form.width))
    if form.arithmetic.block_sums:
        for block in v.loop(ceil_div(run.length, INPUT_BLOCK)):
            _add_block(tile, rows, load, block, form, *panels)
    else:
        _add_steps(tile, rows, load, run.steps, form)
    return rows_of(tile, form.arithmetic)


def _add_steps(
    tile: Tile, rows: Sequence[View], load: LineLoader, steps: Step, form: Format
) -> None:
    together = form.steps_per_load
    done: Step = 0
    if together > 1:
        done = steps & -together
        for first in v.loop(0, done, together):
            span = Span(first, together)
            loaded = [RowInRegister(as_words(row)[span], row.dtype) for row in rows]
            for k in range(together):
                form.arithmetic.add(tile, loaded, k, load(first + k))
    for step in v.loop(done, steps):
        form.arithmetic.add(tile, rows, step, load(step))


def _add_block(
    totals: Tile,
    left: Sequence[View],
    load: LineLoader,
    block: Vec,
    form: Format,
    panel: WeightViews,
) -> None:
    """Sum one block in integers, and add it to the float totals at the product of its scales."""
    arithmetic, whole = form.arithmetic, Span(0, form.width)
    dtype, steps = arithmetic.block_sums, INPUT_BLOCK // arithmetic.group
    assert dtype is not None and panel.scales is not None
    rows = [row[block * arithmetic.block_pitch :] for row in left]
    tile = v.Tile(len(rows), v.constant(0, dtype, form.width * 32 // bits(dtype)))
    _add_steps(tile, rows, lambda step: load(block * steps + step), steps, form)
    panel.scales.prefetch(block + _SCALES_AHEAD)
    scales = panel.scales[block, whole].to("float32")
    for r, (row, sums) in enumerate(zip(rows, tile, strict=True)):
        if dtype == "int16":
            sums = v.instruction("dot pairs", "int32", sums, v.constant(1, dtype, sums.lanes))
        scale_and_excess = row[INPUT_BLOCK:].reshaped(2, dtype="int32")
        exact = sums - scale_and_excess[1] if arithmetic.excess else sums
        steps_of_scale = exact.to("float32")
        scale = scales * scale_and_excess[0].view("float32")
        totals[r] = v.fma(steps_of_scale, scale, totals[r])


def with_run_added(
    total: Vec | None, sums: Vec, panel: WeightViews, run: DepthRun, form: Format
) -> Vec:
    """A panel's total after one more run, whose `sums` these are. `None` is a total of zero."""
    if not sums.is_float:
        return sums if total is None else total + sums
    # Adding zero is needed: it turns −0, which underflow can give, into 0.
    before = 0 if total is None else total
    if panel.scales is None or form.arithmetic.block_sums:
        return sums + before
    scales = panel.scales[run.block, Span(0, sums.lanes or 1)]
    return v.fma(sums, scales.to(sums.dtype), before)
