"""Going along a long row a part at a time: for threads to share it, or to copy only a little."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from ukernel.core.sizes import least, most
from ukernel.core.strided import Strided
from ukernel.vector.rowwise import across, along
from ukernel.vector.rowwise.order import BLOCK, Extreme, Search

TURN = 16 * BLOCK  # elements that a thread takes at a time
_ROOMY = 1 << 16  # elements of a copy, which stay in the second cache


def along_in_parts(work: Any, spread: Strided | None = None) -> None:
    """Plan a `Work` so. A row whose axes are those of `spread` is copied, a part at a time."""
    for operands in work.turns(1, shared=False):
        row = _Row(work, operands, spread)
        for number in range(len(work.passes.reducing)):
            row.reduce(number)
        row.write()


class _Row:
    """One row of every operand. Its parts are counted in blocks."""

    def __init__(self, work: Any, operands: Sequence[Strided], spread: Strided | None) -> None:
        self._work, self._operands, self._spread = work, operands, spread
        self._passes, self._planner = work.passes, work.planner
        self._found: list[Any] = [None] * len(work.passes.reductions)
        self._best_blocks: dict[int, Any] = {}
        self._turn = TURN // least(work.line, BLOCK)
        if spread is not None:  # with enough lines to transpose
            line = math.prod(spread.shape[1:])
            lines = 62 if abs(spread.strides[0]) < abs(spread.strides[-1]) else 6
            self._turn = most(least(line * 254, most(line * lines, _ROOMY)), TURN) // BLOCK + 1

    def reduce(self, number: int) -> None:
        passes, partials = self._passes, self._work.partials(number, width=1)
        first, count = 0, self._work.blocks
        if (followed := passes.follows(number)) is not None:
            first, count = self._best_blocks[followed], 1
            self._walk(number, partials, first, count, turn=1)
        elif isinstance(passes.sole_reduction(number), Extreme | Search):  # its start may settle it
            head = least(self._turn, count)
            self._walk(number, partials, 0, head, self._turn)
            is_final = self._survey(passes[number].finds[0], partials[0].sliced(0, 0, head))[1]
            count -= is_final * (count - head)
            self._walk(number, partials, head, count - head, self._turn)
        else:
            self._walk(number, partials, first, count, self._turn)
        done = [blocks.sliced(0, first, count) for blocks in partials]
        for k, blocks in zip(passes[number].finds, done, strict=True):
            if passes.is_followed(k):
                self._best_blocks[k] = self._survey(k, blocks)[0]
        self._work.combine(number, done, self._found, width=1, lanes=1)

    def write(self) -> None:
        count = self._work.blocks if self._passes.writes_rows else 1
        self._walk(len(self._passes.reducing), (), 0, count, self._turn)

    def _walk(
        self, number: int, partials: tuple[Strided, ...], first: Any, count: Any, turn: Any
    ) -> None:
        work, given = self._work, list(self._operands)
        for start, taken in self._planner.blocks(count, turn, shared=True):
            if self._spread is not None and partials:
                given[work.lead] = self._copied(self._spread, (first + start) * BLOCK, turn * BLOCK)
            along.part_of_a_row(
                self._planner,
                operands=tuple(given),
                steps=work.steps(given),
                data=work.data,
                length=work.length,
                line=work.line,
                start=first + start,
                stop=first + start + taken,
                found=tuple(self._found),
                partials=partials,
                passes=self._passes,
                number=number,
                prefetches=work.is_large and self._spread is None,
            )

    def _survey(self, k: int, blocks: Strided) -> list[Any]:
        notes = self._planner.workspace("int64", 2)
        across.survey_blocks(self._planner, blocks, notes, reduction=self._passes.reductions[k])
        return [self._planner.read(notes.at(0, place)) for place in range(2)]

    def _copied(self, spread: Strided, first: Any, count: Any) -> Strided:
        """The lead operand as a flat row, of which only these elements are there."""
        row: Strided = self._operands[self._work.lead]
        lines, line = spread.shape[0], spread.at(0, 0).size
        height = least(count // line + 2, lines)
        top = least(first // line, lines - height)
        room = self._planner.packed(replace(spread, address=row.address).sliced(0, top, height))
        return replace(row, address=room.address - top * line * row.itemsize)
