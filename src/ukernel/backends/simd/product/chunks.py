"""How a product is cut into parts, for the cache and for threads."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from ukernel import toolkit
from ukernel.backends.simd.product.formats import Format
from ukernel.vector import Planner, Strided, least, most

_MOST_ROWS = 240  # of a block, which reads all its weights once
_BLOCK_BYTES = 400_000  # of a block's rows, which each panel reads again from the second cache
_FEWEST_ROWS = 48  # however deep they are
_SHALLOW = 32  # a depth up to which writing the output takes most of the time
_MOST_PARTS_PER_THREAD = 4
# Nanoseconds. A thread gets two parts, and more only if they are long.
_SHORTEST_PART, _ENOUGH_FOR_A_PART = 3000, 20_000
_WEIGHTS_PER_NANOSECOND = 16  # as they come from memory, which a model's do


class Part(NamedTuple):
    """Some places along an axis, and the most that any part has."""

    first: Any
    length: Any
    longest: Any

    def of(self, array: Strided, axis: int) -> Strided:
        """These places of an array."""
        return array.sliced(axis, self.first, self.length)


class _Split(NamedTuple):
    """How many parts each axis is cut into, and whether threads share them."""

    batch: Any
    rows: Any
    panels: Any
    is_shared: bool


def parts(
    planner: Planner,
    form: Format,
    shape: tuple[Any, ...],
    depth: Any,
    longest: Any,
    is_packed: bool,
) -> Iterator[tuple[Part, Part, Part]]:
    """A loop over parts of the batch, the rows and the panels. A part has whole tiles."""
    (batch, rows, columns), (most_batch, most_rows) = shape, longest or shape[:2]
    split = _split(planner, form, most_batch, most_rows, columns, depth, is_packed)
    panels = _ceiling(columns, form.width)
    for index in planner.repeat(split.batch * split.panels * split.rows, split.is_shared):
        tile_count, most_tiles = _ceiling(rows, form.height), _ceiling(most_rows, form.height)
        own = _part(index % split.rows, split.rows, tile_count, most_tiles)
        top, height, highest = (tiles * form.height for tiles in own)
        yield (
            _part(index // (split.rows * split.panels), split.batch, batch, most_batch),
            Part(top, least(height, rows - top), highest),
            _part(index // split.rows % split.panels, split.panels, panels, panels),
        )


def _split(
    planner: Planner, form: Format, batch: Any, rows: Any, columns: Any, depth: Any, is_packed: bool
) -> _Split:
    """Parts that fit the cache, and enough of them for the threads."""
    tile_count, panels = _ceiling(rows, form.height), _ceiling(columns, form.width)
    row_bytes = (depth + 64) * toolkit.bits(form.arithmetic.left) // 8
    rows_that_fit = most(_BLOCK_BYTES // row_bytes, _FEWEST_ROWS)
    # Blocks are larger if each copies the weights, or has few panels to do.
    block_rows = least(rows_that_fit, _MOST_ROWS) * (1 if is_packed else 3)
    block_rows = most(block_rows, least(rows_that_fit, 4 * _MOST_ROWS // panels))
    # Narrow panels write down the output, whose rows at such a pitch evict each other.
    pitch = columns * toolkit.bits(form.arithmetic.sums) // 8
    if depth <= _SHALLOW and form.width <= 16 < columns and pitch % 2048 == 0:
        block_rows = (4 if pitch < 16384 else 2) * form.height
    row_parts = _ceiling(tile_count, block_rows // form.height)
    batch_parts = _ceiling(batch, most(rows_that_fit // most(rows, 1), 1))

    # A core does about 8 vectors of products in a nanosecond, unless it waits for weights.
    weights = batch * panels * form.width * (depth + 8)
    per_nanosecond = 8 * form.lanes * form.arithmetic.group
    nanoseconds = most(weights * rows // per_nanosecond, weights // _WEIGHTS_PER_NANOSECOND)
    if not planner.is_worth_sharing(nanoseconds):
        return _Split(batch_parts, row_parts, 1, is_shared=False)

    # By columns before rows, so that each thread reads only its own weights.
    each = least(
        most(nanoseconds // (planner.threads * _ENOUGH_FOR_A_PART), 2), _MOST_PARTS_PER_THREAD
    )
    wanted = least(each * planner.threads, nanoseconds // _SHORTEST_PART)
    batch_parts = most(batch_parts, least(batch, wanted))
    panel_parts = least(panels, _ceiling(wanted, batch_parts * row_parts))
    wanted = wanted if is_packed else least(wanted, 2 * planner.threads)
    row_parts = most(row_parts, least(tile_count, _ceiling(wanted, batch_parts * panel_parts)))
    return _Split(batch_parts, row_parts, panel_parts, is_shared=True)


def _ceiling(total: Any, size: Any) -> Any:
    return (total + (size - 1)) // size


def _part(index: Any, count: Any, total: Any, largest_total: Any) -> Part:
    first = index * total // count
    return Part(first, (index + 1) * total // count - first, _ceiling(largest_total, count))
