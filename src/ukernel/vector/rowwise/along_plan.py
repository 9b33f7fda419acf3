"""The plans whose vectors run along rows: whole rows at a time, or long ones in parts.

An operand that is split, or whose rows lie side by side, is first packed into a buffer.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from ukernel.codegen.spans import QUICK_STEPS
from ukernel.core.sizes import Bool, is_open, least, maybe, most, surely
from ukernel.core.strided import Strided
from ukernel.vector.rowwise import along
from ukernel.vector.rowwise.order import BLOCK, GROUP, LANES, Search
from ukernel.vector.rowwise.packing import RowPacker
from ukernel.vector.rowwise.parts import PART, LongRows, part_length
from ukernel.vector.rowwise.work import (
    MAX_BUFFER_BYTES,
    Work,
    has_contiguous_rows,
    lies_side_by_side,
    quick_steps,
    row_stride,
    with_columns,
)


def plan_along(work: Work) -> None:
    """Go along rows whose strides are known, with code for those strides."""
    packed = [k for k, x in enumerate(work.operands) if x.core and needs_packing(work, x)]
    _plan(work, packed, is_specialized=True)


def plan_along_any_stride(work: Work) -> None:
    """Go along rows whose strides are open. All are made contiguous, so that one code serves."""
    packed = [
        k
        for k, x in enumerate(work.operands)
        if x.core > 1 or (x.core and not has_contiguous_rows(x) and maybe(x.strides[-1] != 0))
    ]
    _plan(work, packed, is_specialized=False)


def needs_packing(work: Work, x: Strided) -> bool:
    """Whether an operand is split, or lies side by side where another one's rows are contiguous."""
    if x.core > 1:
        return True
    if has_contiguous_rows(x) or surely(x.strides[-1] == 0) or maybe(row_stride(x) != x.itemsize):
        return False
    return has_mixed_layouts(work) and maybe(work.rows > max(QUICK_STEPS))


def has_mixed_layouts(work: Work) -> bool:
    """Given an operand whose rows lie side by side, whether another's are best read along."""

    def lies_along(x: Strided) -> bool:
        return not lies_side_by_side(x) if x.core > 1 else has_contiguous_rows(x)

    return any(lies_along(x) and maybe(row_stride(x) != 0) for x in work.operands)


def _plan(work: Work, packed: Sequence[int], is_specialized: bool) -> None:
    """Take whole rows, unless threads would lack work or a buffer could not hold them.

    Unless it `is_specialized`, the plan names as few variants of the routines as it can.
    """
    planner, length = work.planner, work.length
    # Rows that lie side by side are packed together, so that whole cache lines are read.
    transposes = any(lies_side_by_side(work.operands[k]) for k in packed)
    min_height = least(work.rows, LANES) if transposes else 1
    in_parts: Bool = False
    if maybe(work.is_worth_sharing):
        min_tiles = planner.threads if packed else 2 * planner.threads  # parts pack for each pass
        has_few_tiles = work.all_rows <= (min_tiles - 1) * min_height
        in_parts = work.is_worth_sharing & has_few_tiles & (length > PART)
    if packed:
        itemsize = max(work.operands[k].itemsize for k in packed)
        max_length = most(MAX_BUFFER_BYTES // (min_height * itemsize), BLOCK)
        if _reads_rows_once(work):
            max_length = part_length(work, packed, min_height)
        in_parts = in_parts | (length > max_length)
    prefetches = is_specialized and not packed and work.prefetches
    for is_in_parts in planner.cases(in_parts):
        if not is_in_parts:
            _whole_rows(work, packed, prefetches, is_specialized)
        elif is_specialized and not packed:
            LongRows(work, packed, min_height, prefetches).plan()
        else:  # a kept value would be lost with the buffer that holds a part of the output
            without_kept = replace(work, passes=work.passes.without_kept)
            LongRows(without_kept, packed, min_height, prefetches).plan()


def _reads_rows_once(work: Work) -> bool:
    """Whether there is just one pass over all of a row, so that cutting it costs nothing."""
    passes = work.passes
    searches = sum(passes.follows(number) is not None for number in range(len(passes.reducing)))
    return passes.usual_count - searches == 1


def _whole_rows(work: Work, packed: Sequence[int], prefetches: bool, is_specialized: bool) -> None:
    planner, input_count = work.planner, len(work.passes.body.inputs)
    height, packers = None, {}
    if packed:
        height = most(PART // (work.length + 1), 1)
        if any(lies_side_by_side(work.operands[k]) for k in packed):
            height = most(height // LANES, 1) * LANES
        height = least(height, work.rows)
        for k in packed:
            unpacks = k >= input_count
            packers[k] = RowPacker(planner, work.operands[k], height, None, unpacks)
    for tile in work.tiles(height, work.is_worth_sharing):
        operands = list(tile)
        for k, packer in packers.items():
            operands[k] = packer.allocate(rows=tile[k].shape[0])
            if k < input_count:
                packer.copy(tile[k], operands[k])
        given = with_columns(operands)
        for max_length in planner.first_of(_max_lengths(work)) if is_specialized else [None]:
            along.whole_rows(
                planner,
                operands=given,
                steps=quick_steps(given),
                data=work.data,
                length=work.length,
                line=work.line,
                passes=work.passes,
                max_length=max_length,
                prefetches=prefetches,
            )
        for k, packer in packers.items():
            if k >= input_count:
                packer.copy(tile[k], operands[k])


def _max_lengths(work: Work) -> Iterator[tuple[int | None, Bool]]:
    """List the bounds on a row's length that have code of their own, each with its condition."""
    searches = any(isinstance(each, Search) for each in work.passes.reductions)
    if searches and is_open(work.length):  # a known length this short would have been unrolled
        yield LANES, work.length <= LANES
    yield GROUP * LANES - 1, work.length < GROUP * LANES
    yield (BLOCK if surely(work.blocks <= 1) else None), True
