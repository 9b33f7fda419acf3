"""How a product is divided, so that threads can share it and its copies stay in cache.

A chunk has some of the batch, some of the rows and some of the panels, and is one thread's work.
If it copies a float operand that is very deep, it does so in slabs along the depth, one after the
other. So a thread's workspace does not grow with the operands.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from ukernel import toolkit
from ukernel.backends.simd.counts import ceil_div, round_up
from ukernel.backends.simd.product.epilogue import Epilogue
from ukernel.backends.simd.product.formats import Format
from ukernel.backends.simd.product.left import (
    AxisChunk,
    Gathered,
    LeftBlock,
    LeftReader,
    zero_point_of,
)
from ukernel.backends.simd.product.operands import ProductOperands
from ukernel.backends.simd.product.weights import (
    COLUMN_MAJOR,
    PACKED,
    ROW_MAJOR,
    Slab,
    WeightArrays,
    Weights,
)
from ukernel.vector import Bool, Int, Planner, Strided, least, maybe, most, select

#: The most columns whose totals wait in memory at once. One row's stay in the first cache.
MAX_COLUMNS = 3072

_BLOCK_BYTES = 400_000  # of a chunk's left rows, which each panel reads again from the second cache
_MAX_COPY_BYTES = 2_500_000  # of the rows that one thread copies, even if fewer rows are slower
_SLAB_BYTES = 16 << 10  # of one row; it is a whole number of runs
_MIN_ROWS, _MAX_ROWS = 48, 240  # of a chunk, which reads all its weights once
_ROWS_IF_UNPACKED = 3  # times as many, since each chunk then packs the weights again
_SHALLOW = 32  # a depth up to which writing the output takes most of the time
_CONFLICTING_PITCH = 2048  # bytes; rows that are a multiple of this apart evict each other

_MIN_CHUNKS_PER_THREAD, _MAX_CHUNKS_PER_THREAD = 2, 4
_MIN_CHUNK_NANOSECONDS = 3000
_LONG_CHUNK_NANOSECONDS = 20_000  # a thread gets more than the fewest chunks only if they are long
_VECTORS_PER_NANOSECOND = 8  # of products, on one core
_WEIGHTS_PER_NANOSECOND = 16  # as they come from memory, which a model's do


class _Counts(NamedTuple):
    """The number of chunks along each axis."""

    batch: Int
    rows: Int
    panels: Int


@dataclass(frozen=True)
class ProductChunk:
    """One thread's part of a product. It has whole tiles, but for the last along each axis."""

    batches: AxisChunk
    rows: AxisChunk
    panels: AxisChunk
    columns: AxisChunk
    out: Strided
    epilogue: Epilogue[Strided]


class Chunks:
    """The chunks of a product whose right operand is read in this `layout`.

    With `reads_any_left`, the routine reads the left operand in place, whatever its strides.
    """

    def __init__(
        self,
        planner: Planner,
        product: ProductOperands,
        form: Format,
        layout: str,
        reads_any_left: bool = False,
    ) -> None:
        self._planner, self._product, self._form, self._layout = planner, product, form, layout
        self._weights = None if product.copies_right else product.weights(planner, form, layout)
        has_zeros = self._weights is not None and self._weights.zeros is not None
        self._reader = LeftReader(
            form.arithmetic,
            zero_point=zero_point_of(product.left_quant),
            with_sums=has_zeros and form.arithmetic.is_integer,
        )
        self._copies_left = not (
            reads_any_left or self._reader.can_read(product.left, product.columns)
        )
        self._max_shape = product.max_shape or (product.batch, product.rows)
        self._panels = ceil_div(product.columns, form.width)
        self._slab = self._slab_length()
        #: Whether the depth has several slabs, between which the routine must keep its totals.
        self.has_slabs: Bool = self._slab is not None and product.depth > self._slab

    def __iter__(self) -> Iterator[ProductChunk]:
        """The loop over the chunks, which threads share if the product takes long enough."""
        product, form, (max_batch, max_rows) = self._product, self._form, self._max_shape
        counts, nanoseconds = self._counts_for_the_cache(), self._nanoseconds()
        is_shared = self._planner.is_worth_sharing(nanoseconds)
        if maybe(is_shared):
            counts = self._counts_for_threads(counts, nanoseconds, is_shared)

        tiles, max_tiles = ceil_div(product.rows, form.height), ceil_div(max_rows, form.height)
        for index in self._planner.repeat(counts.batch * counts.panels * counts.rows, is_shared):
            outer, row_index = divmod(index, counts.rows)
            batch_index, panel_index = divmod(outer, counts.panels)
            batches = _part(batch_index, counts.batch, product.batch, max_batch)
            own_tiles = _part(row_index, counts.rows, tiles, max_tiles)
            panels = _part(panel_index, counts.panels, self._panels, self._panels)
            rows = _scaled(own_tiles, form.height, product.rows, max_rows)
            columns = _scaled(panels, form.width, product.columns, product.columns)

            out = columns.of(rows.of(batches.of(product.out, 0), 1), 2)
            bias = product.epilogue.bias
            if bias is not None:
                bias = (rows if product.is_transposed else columns).of(batches.of(bias, 0), 1)
            epilogue = product.epilogue._replace(bias=bias)
            yield ProductChunk(batches, rows, panels, columns, out, epilogue)

    def slabs(self, chunk: ProductChunk) -> Iterator[tuple[LeftBlock[Strided], WeightArrays]]:
        """The loop over a chunk's slabs, which gives both operands in a form that routines read."""
        depth = self._product.depth
        if self._slab is None:
            terms = AxisChunk(0, depth, depth)
            yield self._left(chunk, terms), self._right(chunk, terms)
            return
        for index in self._planner.repeat(most(ceil_div(depth, self._slab), 1)):
            first = index * self._slab
            terms = AxisChunk(first, least(depth - first, self._slab), least(depth, self._slab))
            slab = Slab(terms_before=first, terms_after=depth - first - terms.length)
            yield self._left(chunk, terms), self._right(chunk, terms)._replace(slab=slab)

    def _slab_length(self) -> int | None:
        """The terms of a slab, or `None` if the depth is never cut.

        Integer rows are scaled and summed as a whole, and gathered ones are made as a whole. Their
        depth is bounded by the range of int32 or by the size of the weights.
        """
        product, arithmetic = self._product, self._form.arithmetic
        if product.copies_right:
            is_cut = isinstance(product.right, Strided)
        else:
            is_cut = self._copies_left and isinstance(product.left, Strided)
        if not is_cut or arithmetic.is_integer or arithmetic.block_sums:
            return None
        length, block = 8 * _SLAB_BYTES // toolkit.bits(arithmetic.left), product.scales_block or 1
        length = round_up(length, block)
        return length if maybe(product.depth > length) else None

    def _left(self, chunk: ProductChunk, terms: AxisChunk) -> LeftBlock[Strided]:
        read = self._reader.copy if self._copies_left else self._reader.in_place
        return read(self._planner, self._product.left, chunk.batches, chunk.rows, terms)

    def _right(self, chunk: ProductChunk, terms: AxisChunk) -> WeightArrays:
        product, weights, form = self._product, self._weights, self._form
        if weights is None:
            right = product.right
            assert product.is_plain and isinstance(right, Strided | Gathered)
            read = self._reader.in_place if isinstance(right, Gathered) else self._reader.copy
            copy = read(self._planner, right, chunk.batches, chunk.columns, terms)
            return Weights(copy.values, terms.length, most(terms.length, 1), layout=COLUMN_MAJOR)

        values = chunk.batches.of(weights.values, 0)
        if self._layout == ROW_MAJOR:
            values = chunk.columns.of(terms.of(values, 1), 2)
        elif self._layout == COLUMN_MAJOR:
            values = terms.of(chunk.columns.of(values, 1), 2)
        else:
            skipped = terms.first * form.line  # only floats have slabs, and a line for each term
            values = chunk.panels.of(values, 1).sliced(2, skipped, values.shape[2] - skipped)
        scales, zeros, offsets = (
            array and chunk.panels.of(chunk.batches.of(array, 0), 1)
            for array in (weights.scales, weights.zeros, weights.offsets)
        )
        block = product.scales_block
        if block and self._slab:
            blocks = terms.first // block, ceil_div(terms.length, block)
            scales, zeros = (array and array.sliced(2, *blocks) for array in (scales, zeros))
        return weights._replace(
            values=values, depth=terms.length, scales=scales, zeros=zeros, offsets=offsets
        )

    def _counts_for_the_cache(self) -> _Counts:
        """The fewest chunks whose left rows, copies and totals stay in cache."""
        product, form, (batch, rows) = self._product, self._form, self._max_shape
        depth = product.depth if self._slab is None else least(product.depth, self._slab)
        row_bytes = (depth + 64) * toolkit.bits(form.arithmetic.left) // 8  # with its padding
        fitting = most(_BLOCK_BYTES // row_bytes, _MIN_ROWS)
        chunk_rows = least(fitting, _MAX_ROWS)
        if self._layout != PACKED:
            chunk_rows *= _ROWS_IF_UNPACKED
        # A chunk with few panels takes more rows, so that it is not all overhead.
        chunk_rows = most(chunk_rows, least(fitting, 4 * _MAX_ROWS // self._panels))
        if self._copies_left or product.copies_right or isinstance(product.left, Gathered):
            max_copied = most(_MAX_COPY_BYTES // row_bytes, 1)
            fitting, chunk_rows = least(fitting, max_copied), least(chunk_rows, max_copied)
        chunk_tiles = self._without_conflicts(most(chunk_rows // form.height, 1))

        chunk_batch, chunk_panels = fitting // most(rows, 1), self._panels
        if product.copies_right:
            chunk_batch, chunk_panels = fitting // product.columns, fitting // form.width
        if maybe(self.has_slabs):
            chunk_batch = select(self.has_slabs, 1, chunk_batch)
            max_panels = select(self.has_slabs, MAX_COLUMNS // form.width, chunk_panels)
            chunk_panels = least(chunk_panels, max_panels)
        is_whole = not (product.copies_right or maybe(self.has_slabs))
        return _Counts(
            batch=ceil_div(batch, most(chunk_batch, 1)),
            rows=ceil_div(ceil_div(rows, form.height), chunk_tiles),
            panels=1 if is_whole else ceil_div(self._panels, most(chunk_panels, 1)),
        )

    def _without_conflicts(self, chunk_tiles: Int) -> Int:
        """A narrow panel writes down the output, whose rows at some pitches evict each other."""
        product, form = self._product, self._form
        if form.width > 16 or not maybe(product.depth <= _SHALLOW):
            return chunk_tiles
        pitch = product.columns * toolkit.bits(form.arithmetic.sums) // 8
        conflicts = (product.depth <= _SHALLOW) & (pitch % _CONFLICTING_PITCH == 0)
        if not maybe(conflicts):
            return chunk_tiles
        return select(conflicts, select(pitch < 8 * _CONFLICTING_PITCH, 4, 2), chunk_tiles)

    def _nanoseconds(self) -> Int:
        """About how long the product takes: to multiply, or else to read its weights."""
        form, (batch, rows) = self._form, self._max_shape
        weights = batch * self._panels * form.width * (self._product.depth + 8)
        products_per_nanosecond = _VECTORS_PER_NANOSECOND * form.lanes * form.arithmetic.group
        to_read = weights // _WEIGHTS_PER_NANOSECOND
        if self._layout == COLUMN_MAJOR:  # transposing them takes as long again
            to_read = 2 * to_read
        return most(weights * rows // products_per_nanosecond, to_read)

    def _counts_for_threads(self, counts: _Counts, nanoseconds: Int, is_shared: Bool) -> _Counts:
        """Cut the batch first and the rows last, so that each thread reads only its own weights."""
        threads, (max_batch, max_rows) = self._planner.threads, self._max_shape
        per_thread = nanoseconds // (threads * _LONG_CHUNK_NANOSECONDS)
        per_thread = least(most(per_thread, _MIN_CHUNKS_PER_THREAD), _MAX_CHUNKS_PER_THREAD)
        wanted = least(per_thread * threads, nanoseconds // _MIN_CHUNK_NANOSECONDS)
        wanted = select(is_shared, wanted, 1)

        batch = most(counts.batch, least(max_batch, wanted))
        panels = most(counts.panels, least(self._panels, ceil_div(wanted, batch * counts.rows)))
        if self._layout != PACKED:  # each chunk of rows packs the weights again
            wanted = least(wanted, _MIN_CHUNKS_PER_THREAD * threads)
        tiles = ceil_div(max_rows, self._form.height)
        rows = most(counts.rows, least(tiles, ceil_div(wanted, batch * panels)))
        return _Counts(batch, rows, panels)


def _part(index: Int, count: Int, total: Int, max_total: Int) -> AxisChunk:
    """One of `count` nearly equal parts of `total` items."""
    first = index * total // count
    return AxisChunk(first, (index + 1) * total // count - first, ceil_div(max_total, count))


def _scaled(units: AxisChunk, size: int, total: Int, max_total: Int) -> AxisChunk:
    """From units of `size` items to the items, of which there are only `total`."""
    first = units.first * size
    length = least(units.length * size, total - first)
    return AxisChunk(first, length, least(units.max_length * size, max_total))
