"""The product of a block of rows with panels of weights, a tile of sums at a time."""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from ukernel import toolkit
from ukernel import vector as v
from ukernel.backends.simd.product.finish import Finish, writers
from ukernel.backends.simd.product.formats import CACHE_LINE, Format
from ukernel.backends.simd.product.rows import Rows
from ukernel.backends.simd.product.runs import Run, added, loader, runs, sums_of_run
from ukernel.backends.simd.product.weights import Weights, copy_run
from ukernel.vector import Span, Target, Vec, View

# Bytes to fetch ahead: of weights, at least; and of each row.
_LOOKAHEAD = 2048
_START_OF_A_ROW = 512


@v.routine
def many_rows(
    rows: Rows,
    weights: Weights,
    out: View,
    finish: Finish,
    sums: View,
    spare: View | None,
    *,
    form: Format,
    is_brief: bool,
    target: Target,
) -> None:
    """`out` is (batch, rows, columns).

    A run of one panel serves all the rows while it is in cache. Between runs, their totals wait
    in `sums`. Weights that are not packed are copied to `spare`, a run at a time.

    If the finish `is_brief`, each row of a whole tile gets a copy of it, so that a product of one
    run goes straight from registers to `out`.
    """
    batches, count, columns = out.shape
    whole, tiles = Span(0, form.width), (count + (form.height - 1)) // form.height
    sums = sums.reshaped(count, form.width)
    zeros, offsets = (v.stack(form.arithmetic.sums, form.width) for _ in range(2))
    zeros[whole] = 0

    for batch in v.loop(batches):
        for panel in v.loop((columns + (form.width - 1)) // form.width):
            left_edge, own = panel * form.width, weights.of_panel(batch, panel)
            for run in runs(weights, form):
                is_first, left = run.start == 0, rows.values[batch, :, run.start :]
                if spare is None:
                    lines = weights.lines(batch, panel, form)[run.first_step :]
                else:
                    lines = spare.reshaped(run.steps, form.line)
                    width = v.at_most(columns - left_edge, form.width)
                    copy_run(weights, batch, left_edge, width, run.start, run.length, lines, form)
                load = loader(lines, own, run, form, target)
                if spare is not None and rows.zero is not None:
                    own, so_far = own._replace(offsets=offsets), offsets.unless(is_first, zeros)
                    offsets[whole] = so_far[whole] + _sums_of_constant(rows.zero, load, run, form)
                finishing = functools.partial(
                    writers, out, batch, left_edge, finish, rows, own, form
                )
                fetcher = _Fetcher(load, lines if spare is None else None, run, tiles, form)

                done = v.Variable(v.constant(0, "int64"))
                if is_brief:
                    with v.when(is_first & run.is_last):
                        done.value += count - count % form.height
                        for write in finishing():
                            for top in v.loop(0, done.value, form.height):
                                _prefetch_rows(left[top:], run, panel, form)
                                tile = _tile(left, top, form.height, form)
                                for r, part in enumerate(
                                    sums_of_run(tile, fetcher.next(), run, form)
                                ):
                                    write(top + r, added(None, part, own, run))

                with v.as_long_as(lambda: done.value < count):  # noqa: B023
                    top = done.value
                    _prefetch_rows(left[top:], run, panel, form)
                    totals, fetch = sums[v.where(is_first & run.is_last, 0, top) :], fetcher.next()
                    for height in _highest_within(count - top, form.heights):
                        tile = _tile(left, top, height, form)
                        for r, part in enumerate(sums_of_run(tile, fetch, run, form)[:height]):
                            so_far = totals[r].unless(is_first, zeros)
                            totals[r, whole] = added(so_far[whole], part, own, run)
                        done.value = top + height
                    with v.when(run.is_last):
                        for write in finishing():
                            for row in v.loop(top, done.value):
                                write(row, totals[row - top, whole])


def _highest_within(rows: Vec, heights: Sequence[int]) -> Iterator[int]:
    """Trace each of the heights, of which one will run."""
    for height, higher in itertools.zip_longest(heights, heights[1:]):
        with v.when(rows >= height if higher is None else (rows >= height) & (rows < higher)):
            yield height


def _prefetch_rows(rows: View, run: Run, panel: Vec, form: Format) -> None:
    """The start of the next tile's rows, if they are new. The CPU itself follows long ones."""
    length = v.at_most(run.length * (toolkit.bits(rows.dtype) // 8), _START_OF_A_ROW)
    for offset in v.loop(0, v.where(panel == 0, length, 0), CACHE_LINE):
        for row in range(form.height, 2 * form.height):
            rows[row].reshaped(0, dtype="uint8").prefetch(offset)


def _tile(left: View, top: Vec, height: int, form: Format) -> list[View]:
    """Its rows. A lone one is repeated for an instruction that takes several."""
    return [left[top + row % height] for row in range(max(height, form.arithmetic.rows))]


class _Fetcher:
    """Has the tiles of one run share the fetching of the next, so that memory is never idle."""

    def __init__(
        self, load: Callable[[Vec], Vec], lines: View | None, run: Run, tiles: Any, form: Format
    ) -> None:
        self._load, self._lines = load, lines
        if lines is not None:
            self._line_bytes = form.line * toolkit.bits(lines.dtype) // 8
            self._pace = v.constant(self._line_bytes, "int64") // tiles
            self._share, run_bytes = run.steps * self._pace, run.steps * self._line_bytes
            self._start = v.Variable(v.at_least(v.where(tiles == 1, 0, run_bytes), _LOOKAHEAD))

    def next(self) -> Callable[[Vec], Vec]:
        """The next tile's `load`."""
        if self._lines is None:
            return self._load
        ahead = self._lines.reshaped(0, dtype="uint8")[self._start.value :]
        self._start.value += self._share

        def load(step: Vec) -> Vec:
            for offset in range(0, self._line_bytes // 2, CACHE_LINE):
                ahead.prefetch(step * self._pace + offset)
            return self._load(step)

        return load


def _sums_of_constant(value: Vec, load: Callable[[Vec], Vec], run: Run, form: Format) -> Vec:
    """Those of a row that has this value throughout."""
    row = v.stack(form.arithmetic.left, form.arithmetic.run)
    for span in v.over(form.arithmetic.run, form.lanes):
        row[span] = value
    return sums_of_run([row] * form.arithmetic.rows, load, run, form)[0]
