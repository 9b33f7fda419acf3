"""The product of a few rows and a few columns, whose long sums would each wait for their last term.

Their runs do not wait for each other, nor do those of a batch, so several are under way at once.
The bits are those of `tiles`.
"""

import itertools
from collections.abc import Sequence
from typing import Any

from ukernel import vector as v
from ukernel.backends.simd.product.formats import Format, floats
from ukernel.toolkit import FLOAT_RUN, bits
from ukernel.vector import Span, Target, Vec, View

_SUMS_AT_ONCE = 8


def by_runs(rows: Sequence[View], lines: View, columns: Span, totals: View, form: Format) -> None:
    """Lanes hold the `columns` of weights that are (depth, columns)."""
    zeros = v.constant(0, form.arithmetic.sums, columns.lanes)
    so_far = v.Tile(len(rows), zeros)

    def add(starts: Sequence[Vec], length: Any) -> None:
        tiles = [v.Tile(len(rows), zeros) for _ in starts]
        for step in v.loop(length):
            for start, sums in zip(starts, tiles, strict=True):
                line = lines[start + step, columns].to(zeros.dtype)
                for r, row in enumerate(rows):
                    sums[r] = v.fma(row[start + step], line, sums[r])
        for sums, r in itertools.product(tiles, range(len(rows))):
            so_far[r] += sums[r]

    depth: Any = lines.shape[0]
    for first, together in v.runs(depth // FLOAT_RUN, _SUMS_AT_ONCE // len(rows), 2, 1):
        add([(first + k) * FLOAT_RUN for k in range(together)], FLOAT_RUN)
    add([depth // FLOAT_RUN * FLOAT_RUN], depth % FLOAT_RUN)
    for r, total in enumerate(so_far):
        totals[r, Span(0, columns.lanes)] = total


def by_squares(
    rows: Sequence[View], columns: View, totals: View, spare: View | None, form: Format
) -> None:
    """Lanes hold runs, of weights that are (columns, depth).

    The rows are transposed once into `spare`, if that is given, or else for each column.
    """
    side, dtype = form.lanes, form.arithmetic.sums
    kept, whole = spare and spare.reshaped(len(rows), FLOAT_RUN, side), Span(0, side)

    def terms_of(r: int, group: Span, step: Vec) -> list[Vec]:
        if kept is None:
            return _square(rows[r], group, step, form)
        return [kept[r, step + k, whole] for k in range(side)]

    for column in v.loop(columns.shape[0]):
        for r in range(len(rows)):
            totals[r, column] = 0
    for group in v.over(columns.shape[1], side * FLOAT_RUN):
        for r, row in enumerate(rows if kept else ()):
            for step in v.loop(0, FLOAT_RUN, side):
                for k, terms in enumerate(_square(row, group, step, form)):
                    kept[r, step + k, whole] = terms  # type: ignore[index]
        for column in v.loop(columns.shape[0]):
            sums = v.Tile(len(rows), v.constant(0, dtype, side))
            for step in v.loop(0, FLOAT_RUN, side):
                weights = _square(columns[column], group, step, form)
                for r in range(len(rows)):
                    for a, b in zip(terms_of(r, group, step), weights, strict=True):
                        sums[r] = v.fma(a, b, sums[r])
            for r, runs in enumerate(sums):
                totals[r, column] = sum((v.lane(runs, k) for k in range(side)), totals[r, column])


def _square(terms: View, group: Span, step: Vec, form: Format) -> list[Vec]:
    """For as many steps as lanes, each run's term. One beyond the end is 0, which adds nothing."""
    side, lines = form.lanes, []
    for run in range(side):
        terms.prefetch(group.start + group.lanes + (step + run) * side)
        place, count = step + run * FLOAT_RUN, None
        if group.count is not None:
            place = v.at_most(place, group.count)
            count = v.at_most(group.count - place, side)
        lines.append(terms[Span(group.start + place, side, count)].to(form.arithmetic.sums))
    return v.transpose(lines)


@v.routine
def dots(left: View, right: View, out: View, *, target: Target) -> None:
    """A batch of products of one row and one column, as (batch, depth). Each has a lane."""
    dtype, (count, depth) = floats(left.dtype).sums, left.shape
    lanes = target.lanes(dtype)
    zeros = v.constant(0, dtype, lanes)
    for some in v.over(count, lanes):
        places = [v.at_most(some.start + k, count - 1) for k in range(lanes)]  # type: ignore[arg-type]
        total = v.Variable(zeros)
        for start in v.loop(0, depth, FLOAT_RUN):
            sums = v.Variable(zeros)
            for first, steps in v.runs(
                v.at_most(depth - start, FLOAT_RUN), piece_of(lanes, dtype), 1
            ):
                span = Span(start + first, steps)
                squares = (side_by_side([x[k] for k in places], span, dtype) for x in (left, right))
                for a, b in zip(*squares, strict=True):
                    sums.value = v.fma(a, b, sums.value)
            total.value += sums.value
        out[some] = total.value


def piece_of(lanes: int, dtype: str) -> int:
    """The steps to load at once. Loads of half a register do a part of the transposing."""
    return max(lanes // 2, 128 // bits(dtype))


def side_by_side(streams: Sequence[View], span: Span, dtype: str) -> list[Vec]:
    """For each step of a span, a vector of every stream's term."""
    pieces = [stream[span] for stream in streams]
    return v.transpose([v.join(*pieces[k :: span.lanes]).to(dtype) for k in range(span.lanes)])
