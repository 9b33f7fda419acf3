"""Chooses how a row-wise kernel runs its passes. Every strategy gives the same bits.

- *Short* rows are held whole, one to a lane, while all the passes run.
- *Along*: a vector has consecutive elements of one row.
- *Across*: a vector has one element of each of several neighbouring rows.

On known sizes a cost model chooses. On open ones the tape branches, but only where a general
strategy would be several times slower, since `configure` compiles the code of every side.

The layouts that usually get each:

- Contiguous rows go along.
- Rows of up to 16 elements, or 24 if they are strided, are short, with code for each length. To
  spare compiling that, a long body takes contiguous rows of over 8 elements along, unless there are
  8,192 or more. For an open length, one routine serves most lengths up to 16.
- A leading axis, such as that of (classes, H, W), goes across, in strips of up to 2,048 rows.
- Where rows that lie side by side are written, tiles are transposed into a buffer; or if those
  would pass 1 MB, the input is transposed into the output.
- A row of several axes that no one stride can walk is read in place if the body only reduces, or if
  rows lie side by side. Otherwise it is packed, up to 1 MB at a time.

Threads share the rows; or each pass over a row, if rows are few.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import TypeAlias

from ukernel.codegen.alignment import CACHE_LINE
from ukernel.codegen.spans import QUICK_STEPS
from ukernel.core.sizes import Bool, Int, is_open, maybe, surely
from ukernel.core.strided import Axis, Strided, merged_axes
from ukernel.planning.partition import ceil_div, coalesced, length_of, swapped_if
from ukernel.vector.planner import Planner
from ukernel.vector.rowwise.across_plan import can_read_as_one_run, is_plain_reduction, plan_across
from ukernel.vector.rowwise.along_plan import (
    has_mixed_layouts,
    needs_packing,
    plan_along,
    plan_along_any_stride,
)
from ukernel.vector.rowwise.order import BLOCK, LANES
from ukernel.vector.rowwise.passes import Passes
from ukernel.vector.rowwise.short import is_dense, plan_any_short_length, plan_short_length
from ukernel.vector.rowwise.work import (
    Work,
    has_contiguous_rows,
    lead_among,
    length_of_row,
    lies_side_by_side,
    row_stride,
    typical,
)

_Strategy: TypeAlias = Callable[[Work], None]

# So many places in memory can be read at once without evicting each other from the cache.
_MAX_STREAMS = 24
# Limits on the instructions of a short row, whose code is unrolled. So many compile in about 50 ms,
# and beyond the second limit the code outgrows the instruction cache.
_QUICKLY_COMPILED = 256
_MAX_UNROLLED = 4000
# Points and pixels have up to this many elements. Other strategies would be far slower on them.
_MAX_POINT_LENGTH = 4
# Up to these lengths, a light body is over three times as fast if it is unrolled: on dense rows,
# and on rows that lie side by side.
_MAX_LIGHT_DENSE_LENGTH = 11
_MAX_LIGHT_SIDE_BY_SIDE_LENGTH = 8
# With this many rows, even code that is slow to compile is worth having for their length.
_MANY_ROWS = 8192

# The cost model's cycles: to pack 16 elements, and to fold a pass's accumulators into its result.
_CYCLES_TO_PACK = 3
_CYCLES_TO_END_A_PASS = 24


def plan_passes(passes: Passes, data: Strided, planner: Planner, arrays: Sequence[Strided]) -> None:
    """Choose the batch axis that the routines loop over, and then the strategy."""
    lead = lead_among(arrays)
    merged = merged_axes([*arrays, arrays[lead]])  # in the order of the lead's memory
    axes = coalesced([Axis(length, strides[:-1]) for length, strides in merged])
    all_rows = length_of(merged)
    is_tiny: Bool = False
    if len(axes) > 1 and maybe(axes[-1].length < LANES):
        elements = axes[-1].length * length_of_row(arrays[lead])
        is_tiny = (axes[-1].length < LANES) & (elements < BLOCK)
    # The innermost axis is the best, unless it has too little work to repay a call.
    for takes_longest in planner.cases(is_tiny):
        batch = _with_longest_last(axes) if takes_longest else axes
        operands = [_with_batch(x, batch, k) for k, x in enumerate(arrays)]
        work = Work(planner, passes, data, operands, operands[lead], all_rows)
        for strategy in planner.first_of(_strategies(work)):
            strategy(work)


def _with_batch(x: Strided, batch: Sequence[Axis], operand: int) -> Strided:
    core = slice(x.ndim - x.core, None)
    shape = (*(axis.length for axis in batch), *x.shape[core])
    strides = (*(axis.strides[operand] for axis in batch), *x.strides[core])
    return replace(x, shape=shape, strides=strides)


def _with_longest_last(axes: Sequence[Axis]) -> list[Axis]:
    """Move the longest axis to the end. Between two open lengths, that is decided at run time."""
    result = [axes[0]]
    for inner in axes[1:]:
        outer = result.pop()
        if is_open(outer.length) and is_open(inner.length):
            swaps = outer.length >= inner.length
        else:
            swaps = typical(outer.length) >= typical(inner.length)
        result += swapped_if(swaps, outer, inner)
    return result


def _strategies(work: Work) -> Iterator[tuple[_Strategy, Bool]]:
    """List the strategies that may suit, each with its condition. The first that holds is used."""
    if is_open(work.length):
        yield from _for_open_short_lengths(work)
    elif _has_code_for_its_length(work):
        yield functools.partial(plan_short_length, length=int(work.length)), True

    if not any(map(is_open, work.lead.strides[-work.lead.core :])):
        yield (plan_across if _is_cheaper_across(work) else plan_along), True
    elif not lies_side_by_side(work.lead) or has_mixed_layouts(work):
        yield plan_along_any_stride, True
    else:
        if work.lead.core == 1:  # in this branch, a single column is known to be contiguous
            yield plan_along_any_stride, work.rows == 1
        if not (is_plain_reduction(work) and can_read_as_one_run(work, 0)):
            yield plan_along_any_stride, work.rows < LANES  # which would leave lanes idle
        yield plan_across, True


def _for_open_short_lengths(work: Work) -> Iterator[tuple[_Strategy, Bool]]:
    """Unroll as many lengths as compile quickly. One routine takes the rest, where it gains."""
    if surely(work.rows < LANES):
        return
    lead, passes = work.lead, work.passes
    needs_any_length = True
    if any(x.core > 1 for x in work.operands):
        max_length = 0
    elif not passes.is_light:
        max_length = min(_QUICKLY_COMPILED // passes.instructions, _MAX_POINT_LENGTH)
        max_length = max_length if is_dense(lead) else 0
    elif is_dense(lead):
        max_length, needs_any_length = _MAX_LIGHT_DENSE_LENGTH, False
    elif surely(row_stride(lead) == lead.itemsize):
        max_length, needs_any_length = _MAX_LIGHT_SIDE_BY_SIDE_LENGTH, False
    else:
        max_length = _MAX_POINT_LENGTH
    for length in range(1, max_length + 1):
        strategy = functools.partial(plan_short_length, length=length, pads_the_tail=True)
        yield strategy, work.length == length
    if needs_any_length:
        yield plan_any_short_length, (work.length > 0) & (work.length <= LANES)


def _has_code_for_its_length(work: Work) -> bool:
    """Whether rows of a known length are short enough, and many enough, to be unrolled."""
    instructions, is_contiguous = work.passes.instructions, has_contiguous_rows(work.lead)
    max_length = min(LANES if is_contiguous else _MAX_STREAMS, _MAX_UNROLLED // (instructions + 1))
    if not 0 < work.length <= max(max_length, _MAX_POINT_LENGTH) or surely(work.rows < LANES):
        return False
    if not is_contiguous:
        return True
    # Attention meets every length, and rows that fill half a vector have little to gain.
    max_length = max(_QUICKLY_COMPILED // max(instructions, 1), LANES // 2)
    return work.length <= max_length or maybe(work.all_rows >= _MANY_ROWS)


def _is_cheaper_across(work: Work) -> bool:
    if surely(work.rows <= 1) or surely(work.length <= 1):
        return False
    row_operands = [x for x in work.operands if x.core]

    def is_in_c_order(x: Strided) -> bool:
        is_broadcast = x.core == 1 and surely(x.strides[-1] == 0)
        return (has_contiguous_rows(x) or is_broadcast) and maybe(row_stride(x) != 0)

    if all(map(is_in_c_order, row_operands)):
        return False  # so that such rows have the same code at any size
    loads_across = sum(_cycles_to_load(row_stride(x), x.itemsize) for x in row_operands)
    loads_along = sum(
        _CYCLES_TO_PACK if needs_packing(work, x) else _cycles_to_load(x.strides[-1], x.itemsize)
        for x in row_operands
    )
    rows, length = typical(work.rows), typical(work.length)
    strips = ceil_div(rows, LANES)
    vectors_in_a_row = ceil_div(length, LANES)
    across = _cycles(work.passes, strips * length, loads_across, ends=strips)
    along = _cycles(work.passes, rows * vectors_in_a_row, loads_along, ends=rows)
    return across < along


def _cycles(passes: Passes, vectors: Int, loads: int, ends: Int) -> Int:
    """Estimate the time for so many vectors of 16 lanes, and so many `ends` of each pass."""
    for_a_vector = loads * passes.usual_count + passes.instructions // 2
    return vectors * for_a_vector + ends * passes.usual_count * _CYCLES_TO_END_A_PASS


def _cycles_to_load(stride: Int, itemsize: int) -> int:
    """Estimate a load of 16 lanes. It only has to tell one direction from the other."""
    if surely(stride == 0) or surely(stride == itemsize):
        return 1
    if any(surely(stride == step * itemsize) for step in QUICK_STEPS):
        return 4
    return LANES if surely(abs(stride) < CACHE_LINE) else 3 * LANES
