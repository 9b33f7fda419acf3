"""The general product: a block of rows times panels of weights, one register tile at a time."""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from ukernel import toolkit
from ukernel import vector as v
from ukernel.backends.simd.counts import ceil_div
from ukernel.backends.simd.product.chunks import Chunks
from ukernel.backends.simd.product.epilogue import Epilogue, RowWriter, row_writers
from ukernel.backends.simd.product.formats import Format
from ukernel.backends.simd.product.left import LeftBlock
from ukernel.backends.simd.product.operands import ProductOperands
from ukernel.backends.simd.product.panel_packing import pack_run
from ukernel.backends.simd.product.runs import (
    DepthRun,
    LineLoader,
    line_loader,
    runs,
    sums_of_run,
    with_run_added,
)
from ukernel.backends.simd.product.weights import (
    PACKED,
    PackedWeights,
    WeightViews,
    lines_of,
    panel_of,
)
from ukernel.toolkit import CACHE_LINE
from ukernel.vector import Int, Planner, Span, Strided, Target, Vec, View, least, maybe, select

# Only AMD's cores from Zen 3 on have both features. They convert and multiply in separate units.
_CONVERTS_FOR_FREE = frozenset({"sse4a", "vaes"})
_MIN_LOOKAHEAD = 2048  # bytes by which the weights are prefetched
_PREFETCHED_OF_A_ROW = 512  # bytes; the CPU's own prefetcher follows on from there


def plan(planner: Planner, product: ProductOperands) -> None:
    """Plan any product by tiles."""
    if isinstance(product.right, PackedWeights):
        _plan_in_format(planner, product, product.right.form)
        return
    candidates = Format.candidates(planner.target, product.arithmetic, product.columns)
    for form in planner.first_of(candidates):
        _plan_in_format(planner, product, form)


def _plan_in_format(planner: Planner, product: ProductOperands, form: Format) -> None:
    chunks = Chunks(planner, product, form, product.layout)
    unrolls_epilogue = product.has_short_epilogue and maybe(product.depth <= form.arithmetic.run)
    for chunk in chunks:
        # Between slabs, each panel keeps its own totals. Otherwise the next panel reuses them.
        length = (chunk.rows.max_length + form.height) * form.width
        panels = select(chunks.has_slabs, chunk.panels.max_length, 1)
        totals = planner.workspace(form.arithmetic.sums, panels, length)
        pitch = select(chunks.has_slabs, totals.strides[0], 0)
        totals = replace(totals, strides=(pitch, totals.itemsize))
        for left, weights in chunks.slabs(chunk):
            for buffer in _buffers(planner, product, form, chunk.rows.max_length):
                many_rows(
                    planner,
                    left,
                    weights,
                    chunk.out,
                    chunk.epilogue,
                    totals,
                    buffer,
                    form=form,
                    unrolls_epilogue=unrolls_epilogue,
                )


def _buffers(
    planner: Planner, product: ProductOperands, form: Format, rows: Int
) -> Iterator[Strided | None]:
    """Branch on whether a run of a panel is copied before it is used, and give the room for it."""
    arithmetic = form.arithmetic
    if not isinstance(product.right, PackedWeights):
        # The last square that is transposed is stored whole.
        steps = least(product.depth, arithmetic.run) // arithmetic.group + form.lanes + 1
        yield planner.workspace(arithmetic.right, steps * form.line)
        return
    is_float = not (arithmetic.is_integer or arithmetic.block_sums)
    needs_converting = is_float and product.right.values.dtype != arithmetic.sums
    is_costly = form.nibbles or not product.cpu.features >= _CONVERTS_FOR_FREE
    for converts in planner.cases(needs_converting and is_costly and rows > form.height):
        yield planner.workspace(arithmetic.sums, arithmetic.run * form.width) if converts else None


@v.routine
def many_rows(
    left: LeftBlock[View],
    weights: WeightViews,
    out: View,
    epilogue: Epilogue[View],
    totals: View,
    buffer: View | None,
    *,
    form: Format,
    unrolls_epilogue: bool,
    target: Target,
) -> None:
    """Compute `out`, which is (batch, rows, columns).

    One run of one panel serves all the rows while it is in cache. Between runs, their sums wait in
    the panel's line of `totals`. Weights that are not packed may be packed into `buffer`, a run at
    a time. If it is given for packed ones, they are converted to floats there once for all tiles.

    With `unrolls_epilogue`, each row of a whole tile gets a copy of the epilogue, so that a product
    of one run goes straight from the registers to `out`.
    """
    batches, rows, columns = out.shape
    assert isinstance(rows, Vec) and isinstance(columns, Vec)
    whole, is_packed = Span(0, form.width), weights.layout == PACKED
    is_streamed = buffer is None or (is_packed and not form.nibbles)  # a tile reads it from memory
    zeros, offsets = (v.stack(form.arithmetic.sums, form.width) for _ in range(2))
    zeros[whole] = 0

    for batch in v.loop(batches):
        for index in v.loop(ceil_div(columns, form.width)):
            first_column, panel = index * form.width, panel_of(weights, batch, index)
            for run in runs(weights, form):
                if buffer is None or is_packed:
                    lines = lines_of(weights, batch, index, form)[run.first_step :]
                else:
                    lines = pack_run(weights, batch, first_column, out, run, buffer, form)
                load = line_loader(lines, panel, run, form, target)
                if buffer is not None and isinstance(left.zero, Vec):
                    # Only packing ahead gives the offsets, so here they are summed run by run.
                    panel = panel._replace(offsets=offsets)
                    before = offsets.unless(run.is_first, zeros)[whole]
                    offsets[whole] = before + _sums_of_constant(left.zero, load, run, form, panel)

                tiles = _TileColumn(
                    left=left.values[batch, :, run.start :],
                    rows=rows,
                    is_first_panel=index == 0,
                    prefetcher=_Prefetcher(lines if is_streamed else None, run, rows, form),
                    writers=functools.partial(
                        row_writers, out, batch, first_column, epilogue, left, panel, form
                    ),
                    totals=totals[index].reshaped(rows, form.width),
                    zeros=zeros,
                    panel=panel,
                    run=run,
                    form=form,
                    rows_done=v.Variable(v.constant(0, "int64")),
                )
                if buffer is not None and is_packed:
                    load = _converted_once(load, lines, buffer, tiles)
                if unrolls_epilogue:
                    with v.when(run.is_first & run.is_last):
                        tiles.write_whole_tiles(load)
                with v.as_long_as(tiles.has_more):
                    tiles.accumulate(load, form.heights)


def _converted_once(
    load: LineLoader, lines: View, buffer: View, tiles: "_TileColumn"
) -> LineLoader:
    """Leave a run's weights in the buffer as floats, and give the loader of those."""
    form, steps = tiles.form, tiles.run.steps
    floats, whole = buffer.reshaped(steps, form.width), Span(0, form.width)

    def load_and_keep(step: Vec) -> Vec:
        floats[step, whole] = line = load(step)
        return line

    if form.nibbles:  # unpacking those takes more registers than a tile has to spare
        for step in v.loop(steps):
            lines.prefetch(step, ahead=_MIN_LOOKAHEAD)
            load_and_keep(step)
    else:
        tiles.accumulate(load_and_keep, [form.height])
    return lambda step: floats[step, whole]


class _Prefetcher:
    """Shares the prefetching of the next run among this run's tiles, so memory is never idle."""

    def __init__(self, lines: View | None, run: DepthRun, rows: Vec, form: Format) -> None:
        self._lines = lines
        if lines is not None:
            tiles = ceil_div(rows, form.height)
            self._line_bytes = form.line * toolkit.bits(lines.dtype) // 8
            self._bytes_per_step = v.constant(self._line_bytes, "int64") // tiles
            self._bytes_per_tile = run.steps * self._bytes_per_step
            run_bytes = run.steps * self._line_bytes
            distance = v.where(tiles == 1, 0, run_bytes)
            self._start = v.Variable(v.at_least(distance, _MIN_LOOKAHEAD))

    def for_next_tile(self, load: LineLoader) -> LineLoader:
        """Make a loader prefetch the next tile's share too."""
        if self._lines is None:
            return load
        ahead = self._lines.reshaped(0, dtype="uint8")[self._start.value :]
        self._start.value += self._bytes_per_tile

        def prefetching(step: Vec) -> Vec:
            for offset in range(0, self._line_bytes // 2, CACHE_LINE):
                ahead.prefetch(step * self._bytes_per_step + offset)
            return load(step)

        return prefetching


@dataclass(frozen=True, eq=False)
class _TileColumn:
    """The tiles that multiply all the rows by one run of one panel, from the top down."""

    left: View
    rows: Vec
    is_first_panel: Vec
    prefetcher: _Prefetcher
    writers: Callable[[], Iterator[RowWriter]]
    totals: View
    zeros: View
    panel: WeightViews
    run: DepthRun
    form: Format
    rows_done: v.Variable[Vec]

    def has_more(self) -> Vec:
        return self.rows_done.value < self.rows

    def write_whole_tiles(self, load: LineLoader) -> None:
        """Do the whole tiles that remain of a product of one run, with no totals in memory."""
        height, first = self.form.height, self.rows_done.value
        self.rows_done.value = self.rows - (self.rows - first) % height
        for write in self.writers():
            for top in v.loop(first, self.rows_done.value, height):
                for row, sums in enumerate(self._sums(top, height, self._start_tile(top, load))):
                    write(top + row, with_run_added(None, sums, self.panel, self.run, self.form))

    def accumulate(self, load: LineLoader, heights: Sequence[int]) -> None:
        """Add the next tile's sums to their totals. After the last run, write its outputs."""
        run, form, whole = self.run, self.form, Span(0, self.form.width)
        top = self.rows_done.value
        # If there is only one run, every tile uses the same totals, which stay in cache.
        totals = self.totals[v.where(run.is_first & run.is_last, 0, top) :]
        load = self._start_tile(top, load)
        for height in _lowest_height(self.rows - top, heights):
            for row, sums in enumerate(self._sums(top, height, load, last_row=self.rows - 1)):
                before = totals[row].unless(run.is_first, self.zeros)[whole]
                totals[row, whole] = with_run_added(before, sums, self.panel, run, form)
            self.rows_done.value = v.at_most(top + height, self.rows)
        with v.when(run.is_last):
            for write in self.writers():
                for index in v.loop(top, self.rows_done.value):
                    write(index, totals[index - top, whole])

    def _start_tile(self, top: Vec, load: LineLoader) -> LineLoader:
        """Prefetch the start of the following tile's rows, and give this tile's loader."""
        run_bytes = self.run.length * (toolkit.bits(self.left.dtype) // 8)
        wanted = v.where(self.is_first_panel, v.at_most(run_bytes, _PREFETCHED_OF_A_ROW), 0)
        for offset in v.loop(0, wanted, CACHE_LINE):
            for row in range(self.form.height, 2 * self.form.height):
                self.left.prefetch(top + row, ahead=offset)
        return self.prefetcher.for_next_tile(load)

    def _sums(
        self, top: Vec, height: int, load: LineLoader, last_row: Vec | None = None
    ) -> list[Vec]:
        """One tile's sums. `last_row` is read again in place of any rows beyond it."""
        indices = [top + row % height for row in range(max(height, self.form.arithmetic.rows))]
        rows = [self.left[k if last_row is None else v.at_most(k, last_row)] for k in indices]
        return sums_of_run(rows, load, self.run, self.form, self.panel)[:height]


def _lowest_height(rows: Vec, heights: Sequence[int]) -> Iterator[int]:
    """Trace each height. The lowest that covers the rows will run, or else the highest."""
    for lower, height in itertools.pairwise([0, *heights]):
        with v.when((rows > lower) & ((rows <= height) | (height == heights[-1]))):
            yield height


def _sums_of_constant(
    value: Vec, load: LineLoader, run: DepthRun, form: Format, panel: WeightViews
) -> Vec:
    """One run's sums for a left row that has this value throughout."""
    row = v.stack(form.arithmetic.left, form.arithmetic.run)
    for span in v.over(form.arithmetic.run, form.lanes):
        row[span] = value
    return sums_of_run([row] * form.arithmetic.rows, load, run, form, panel)[0]
