"""The product of a block of rows with panels of weights, a tile of sums at a time."""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from ukernel import toolkit
from ukernel import vector as v
from ukernel.backends.simd.product.epilogue import Finish, writers
from ukernel.backends.simd.product.formats import Format
from ukernel.backends.simd.product.left import Rows
from ukernel.backends.simd.product.runs import Run, added, loader, runs, sums_of_run
from ukernel.backends.simd.product.weights import Weights, lines_of_run
from ukernel.toolkit import CACHE_LINE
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
    in `sums`. Weights that are not packed may be copied to `spare`, a run at a time. So are packed
    ones, as floats, if it is given.

    If the finish `is_brief`, each row of a whole tile gets a copy of it, so that a product of one
    run goes straight from registers to `out`.
    """
    batches, count, columns = out.shape
    whole, sums = Span(0, form.width), sums.reshaped(count, form.width)
    zeros, offsets = (v.stack(form.arithmetic.sums, form.width) for _ in range(2))
    zeros[whole] = 0

    for batch in v.loop(batches):
        for panel in v.loop((columns + (form.width - 1)) // form.width):
            left_edge, own = panel * form.width, weights.of_panel(batch, panel)
            for run in runs(weights, form):
                if spare is None or weights.layout == "panels":
                    lines = weights.lines(batch, panel, form)[run.first_step :]
                else:
                    lines = lines_of_run(weights, batch, left_edge, out, run, spare, form)
                load = loader(lines, own, run, form, target)
                if spare is not None and weights.layout == "panels":
                    load = _unpacked(load, lines, spare.reshaped(run.steps, form.width), form)
                if spare is not None and rows.zero is not None:
                    own, so_far = own._replace(offsets=offsets), offsets.unless(run.is_first, zeros)
                    offsets[whole] = so_far[whole] + _sums_of_constant(
                        rows.zero, load, run, form, own
                    )

                tiles = _Tiles(
                    left=rows.values[batch, :, run.start :],
                    rows_are_new=panel == 0,
                    fetcher=_Fetcher(load, lines if spare is None else None, run, count, form),
                    writers=functools.partial(
                        writers, out, batch, left_edge, finish, rows, own, form
                    ),
                    own=own,
                    run=run,
                    form=form,
                    done=v.Variable(v.constant(0, "int64")),
                )
                if is_brief:
                    with v.when(run.is_first & run.is_last):
                        tiles.straight_to_the_output(count)
                tiles.by_way_of(sums, zeros, count)


def _unpacked(
    load: Callable[[Vec], Vec], lines: View, floats: View, form: Format
) -> Callable[[Vec], Vec]:
    """A run's `load`, once it has been done for all the rows."""
    whole = Span(0, form.width)
    for step in v.loop(floats.shape[0]):
        lines.prefetch(step, ahead=_LOOKAHEAD)
        floats[step, whole] = load(step)
    return lambda step: floats[step, whole]


class _Fetcher:
    """Has the tiles of one run share the fetching of the next, so that memory is never idle."""

    def __init__(
        self, load: Callable[[Vec], Vec], lines: View | None, run: Run, rows: Any, form: Format
    ) -> None:
        self._load, self._lines = load, lines
        if lines is not None:
            tiles = (rows + (form.height - 1)) // form.height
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


@dataclass(frozen=True, eq=False)
class _Tiles:
    """Those of one run of one panel. `done` counts the rows that have had their turn."""

    left: View
    rows_are_new: Vec
    fetcher: _Fetcher
    writers: Callable[[], Iterator[Callable[[Any, Vec], None]]]
    own: Weights
    run: Run
    form: Format
    done: v.Variable[Vec]

    def straight_to_the_output(self, count: Any) -> None:
        """Do the whole tiles of a product that has only this run."""
        height = self.form.height
        self.done.value = count - count % height
        for write in self.writers():
            for top in v.loop(0, self.done.value, height):
                for row, sums in enumerate(self._sums(top, height, self._start(top))):
                    write(top + row, added(None, sums, self.own, self.run, self.form))

    def by_way_of(self, memory: View, zeros: View, count: Any) -> None:
        """Add the remaining rows to their totals in memory, and finish them after the last run."""
        run, whole = self.run, Span(0, self.form.width)
        with v.as_long_as(lambda: self.done.value < count):
            top = self.done.value
            totals, load = memory[v.where(run.is_first & run.is_last, 0, top) :], self._start(top)
            for height in _lowest_for(count - top, self.form.heights):
                for row, sums in enumerate(self._sums(top, height, load, last=count - 1)):
                    so_far = totals[row].unless(run.is_first, zeros)
                    totals[row, whole] = added(so_far[whole], sums, self.own, run, self.form)
                self.done.value = v.at_most(top + height, count)
            with v.when(run.is_last):
                for write in self.writers():
                    for index in v.loop(top, self.done.value):
                        write(index, totals[index - top, whole])

    def _start(self, top: Vec) -> Callable[[Vec], Vec]:
        """A tile's `load`. It asks for the start of the next one's rows; the CPU follows on."""
        length = self.run.length * (toolkit.bits(self.left.dtype) // 8)
        wanted = v.where(self.rows_are_new, v.at_most(length, _START_OF_A_ROW), 0)
        for offset in v.loop(0, wanted, CACHE_LINE):
            for row in range(self.form.height, 2 * self.form.height):
                self.left.prefetch(top + row, ahead=offset)
        return self.fetcher.next()

    def _sums(
        self, top: Vec, height: int, load: Callable[[Vec], Vec], last: Any = None
    ) -> list[Vec]:
        """The `last` row stands in for those beyond it."""
        places = [top + row % height for row in range(max(height, self.form.arithmetic.rows))]
        rows = [self.left[k if last is None else v.at_most(k, last)] for k in places]
        return sums_of_run(rows, load, self.run, self.form, self.own)[:height]


def _lowest_for(rows: Vec, heights: Sequence[int]) -> Iterator[int]:
    """Trace each of the heights, of which one will run. One tile waits less for sums than two."""
    for lower, height in itertools.pairwise([0, *heights]):
        with v.when((rows > lower) & ((rows <= height) | (height == heights[-1]))):
            yield height


def _sums_of_constant(
    value: Vec, load: Callable[[Vec], Vec], run: Run, form: Format, own: Weights
) -> Vec:
    """Those of a row that has this value throughout."""
    row = v.stack(form.arithmetic.left, form.arithmetic.run)
    for span in v.over(form.arithmetic.run, form.lanes):
        row[span] = value
    return sums_of_run([row] * form.arithmetic.rows, load, run, form, own)[0]
