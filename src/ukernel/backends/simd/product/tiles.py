"""The product's loops: a block of rows against panels of weights, a tile of sums at a time."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from ukernel import toolkit
from ukernel import vector as v
from ukernel.backends.simd.product.finish import Finish, activated, biased
from ukernel.backends.simd.product.formats import Format, in_rows
from ukernel.backends.simd.product.rows import Rows
from ukernel.backends.simd.product.weights import Weights, copy_run
from ukernel.vector import Span, Target, Vec, View

_CACHE_LINE = 64
_LEAST_LOOKAHEAD = 4096  # bytes


class _Run(NamedTuple):
    """A stretch of the depth, within one block of the weights' scales."""

    block: Vec
    start: Vec
    length: Vec
    is_last: Vec


@v.routine
def product(
    rows: Rows,
    weights: Weights,
    out: View,
    finish: Finish,
    sums: View,
    spare: View | None,
    *,
    form: Format,
    target: Target,
) -> None:
    """`out` is (batch, rows, columns).

    A run of one panel serves all the rows while it is in cache. Between runs, their totals wait
    in `sums`. Weights that are not packed are copied to `spare`, a run at a time.
    """
    arithmetic, (batches, count, columns) = form.arithmetic, out.shape
    whole = Span(0, form.width)
    sums = sums.reshaped(count, form.width)
    zeros, offsets = (v.stack(arithmetic.sums, form.width) for _ in range(2))
    zeros[whole] = 0
    tile_count = (count + (form.height - 1)) // form.height

    for batch in v.loop(batches):
        for panel in v.loop((columns + (form.width - 1)) // form.width):
            left_edge = panel * form.width
            width = v.at_most(columns - left_edge, form.width)
            own = weights.of_panel(batch, panel)
            for run in _runs(weights.depth, weights.block, arithmetic.run):
                is_first, first_step = run.start == 0, run.start // arithmetic.group
                steps = (run.length + (arithmetic.group - 1)) // arithmetic.group
                if spare is None:
                    lines = weights.values[batch, panel].reshaped(steps, form.line)[first_step:]
                else:
                    lines = spare.reshaped(steps, form.line)
                    copy_run(weights, batch, left_edge, width, run.start, run.length, lines, form)
                load = _loader(lines, own, run, form, target)

                if spare is not None and rows.zero is not None:
                    own = own._replace(offsets=offsets)
                    so_far = offsets.unless(is_first, zeros)[whole]
                    offsets[whole] = so_far + _times_constant(rows.zero, load, steps, form)

                for tile in v.loop(tile_count):
                    top = tile * form.height
                    height = v.at_most(count - top, form.height)
                    totals = sums[v.where(is_first & run.is_last, 0, top) :]
                    for traced in _height_for(height, form.heights):
                        left = [
                            rows.values[batch, v.at_most(top + r, count - 1), run.start :]
                            for r in range(traced)
                        ]
                        ahead = None
                        if spare is None:
                            ahead = _prefetcher(lines, steps, tile, tile_count, traced, form)
                        for r, part in enumerate(_sums(left, load, steps, form, ahead)):
                            so_far = totals[r].unless(is_first, zeros)[whole]
                            if own.scales is None or arithmetic.is_integer:
                                totals[r, whole] = so_far + part
                            else:
                                scale = own.scales[run.block, whole].to("float32")
                                totals[r, whole] = v.fma(part, scale, so_far)

                    with v.when(run.is_last):
                        for span in v.over(width, form.width):
                            place = span + left_edge
                            bias = None if finish.bias is None else finish.bias[batch, place]
                            for row in v.loop(height):
                                total, at = totals[row, whole], (batch, top + row)
                                y = biased(total, bias, rows, at, own)
                                out[batch, top + row, place] = activated(y, finish)


def _runs(depth: Vec, block_size: Vec, longest: int) -> Iterator[_Run]:
    """There is always a run, so that a product of no depth is finished too."""
    end, block = v.at_least(depth, 1), v.Variable(v.constant(0, "int64"))
    for first in v.loop(0, end, block_size):
        stop = v.at_most(first + block_size, end)
        for start in v.loop(first, stop, longest):
            after = v.at_most(start + longest, stop)
            yield _Run(block.value, start, v.at_most(after, depth) - start, after == end)
        block.value += 1


def _height_for(height: Vec, heights: Sequence[int]) -> Iterator[int]:
    """Trace each of the heights, of which the lowest that is enough will run."""
    for lower, traced in zip([0, *heights], heights, strict=False):
        with v.when((height > lower) & (height <= traced)):
            yield traced


def _loader(
    lines: View, own: Weights, run: _Run, form: Format, target: Target
) -> Callable[[Vec], Vec]:
    """From a step to its weights. Integers leave their zero points until the end."""
    if own.zeros is None or form.arithmetic.is_integer:
        return lambda step: form.load(lines[step], target)
    zeros = own.zeros[run.block, Span(0, form.width)].to("float32")
    return lambda step: form.load(lines[step], target) - zeros


def _prefetcher(
    lines: View, steps: Vec, tile: Vec, tiles: Any, height: int, form: Format
) -> Callable[[Vec], None]:
    """The tiles share the fetching of the next run, so that memory is never idle."""
    line_bytes = form.line * toolkit.bits(lines.dtype) // 8
    requests = max(line_bytes // _CACHE_LINE // (1 if height <= 2 else 2), 1)
    pace = v.constant(line_bytes, "int64") // tiles
    start = v.at_least(steps * line_bytes, _LEAST_LOOKAHEAD) + tile * steps * pace
    memory = lines.reshaped(0, dtype="uint8")[start:]

    def prefetch(step: Vec) -> None:
        for request in range(requests):
            memory.prefetch(step * pace + request * _CACHE_LINE)

    return prefetch


def _sums(
    left: Sequence[View],
    load: Callable[[Vec], Vec],
    steps: Vec,
    form: Format,
    prefetch: Callable[[Vec], None] | None = None,
) -> list[Vec]:
    """The innermost loop: the sums of one run, for these rows."""
    tile = v.Tile(len(left), v.constant(0, form.arithmetic.sums, form.width))
    for step in v.loop(steps):
        form.arithmetic.add(tile, left, step, load(step))
        if prefetch:
            prefetch(step)
    return in_rows(tile, form.arithmetic)


def _times_constant(value: Vec, load: Callable[[Vec], Vec], steps: Vec, form: Format) -> Vec:
    """The sums of a row that has this value throughout."""
    row = v.stack(form.arithmetic.left, form.arithmetic.run)
    for span in v.over(form.arithmetic.run, form.lanes):
        row[span] = value
    return _sums([row] * form.arithmetic.rows, load, steps, form)[0]
