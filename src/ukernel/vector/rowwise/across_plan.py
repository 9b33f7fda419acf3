"""The plan whose vectors run across rows. It takes a strip of rows at a time, block by block."""

from collections.abc import Sequence
from dataclasses import replace

from ukernel.core.sizes import Bool, Int, is_open, least, maybe, most, negated, select, surely
from ukernel.core.strided import Strided
from ukernel.planning.partition import ceil_div, round_up
from ukernel.vector.rowwise import across
from ukernel.vector.rowwise.along import CACHED_ELEMENTS
from ukernel.vector.rowwise.order import BLOCK, GROUP, LANES, block_at
from ukernel.vector.rowwise.work import Work, length_of_row, quick_steps, row_stride

# The accumulators of a strip of this many rows still stay in the cache.
_MAX_STRIP = 2048
# A strip is narrowed so that a later pass finds it cached, but its reads must stay this long.
_MIN_CACHED_STRIP = 256
# With fewer rows than this for each thread, threads share the blocks of a strip instead.
_MIN_ROWS_PER_THREAD = 128
# Strips start at multiples of this many rows, so that threads do not share an output's cache line.
_STRIP_ALIGNMENT = 64


def plan_across(work: Work) -> None:
    """Plan every pass over each strip. Threads share the strips, or if they are few, blocks."""
    planner, passes, all_rows = work.planner, work.passes, work.all_rows
    shares_blocks: Bool = False
    shares_strips: Bool = False
    if maybe(work.is_worth_sharing):
        has_few_rows = (all_rows < _MIN_ROWS_PER_THREAD * planner.threads) & (work.length > BLOCK)
        shares_blocks = work.is_worth_sharing & has_few_rows
        shares_strips = work.is_worth_sharing & negated(has_few_rows)
    width: Int = _MAX_STRIP
    if passes.usual_count > 1:
        width = least(width, most(CACHED_ELEMENTS // (work.length + 1), _MIN_CACHED_STRIP))
    width = select(shares_strips, least(width, all_rows // planner.threads + 1), width)
    even_width = ceil_div(work.rows, ceil_div(work.rows, width))
    lanes = _lanes(work)
    width = round_up(even_width, max(_STRIP_ALIGNMENT, lanes))
    # On rows with no whole group, a light body would spend most of its time on the general steps.
    for _ in planner.cases(passes.is_light and work.length < GROUP * LANES):
        for operands in work.tiles(width, shares_strips):
            _Strip(work, operands, width, lanes, shares_blocks).plan()


def can_read_as_one_run(work: Work, number: int) -> bool:
    """Whether a pass can read the elements of all rows as one run, as a sum down (N, 3) can."""
    passes = work.passes
    if not passes[number].reads_only_elements or passes.keeps_in(number):
        return False
    return all(
        x.core == 1
        and surely(row_stride(x) == x.itemsize)
        and surely(x.strides[-1] == work.rows * x.itemsize)
        for x in (work.operands[k] for k in passes[number].reads)
    )


def is_plain_reduction(work: Work) -> bool:
    """Whether the body is a sum, a maximum or the like, for which reading one run matters most."""
    return work.passes.is_light and work.passes.only_reduces


def with_rows_last(x: Strided) -> Strided:
    """Give (rows, core axes...) as (length, rows). The elements of a split row need `offsets`."""
    if x.core > 1:
        return replace(x, shape=(length_of_row(x), x.shape[0]), strides=(0, x.strides[0]), core=1)
    return x.with_axes([*range(1, x.ndim), 0])


def list_offsets(
    work: Work, operands: Sequence[Strided], first: Int, count: Int
) -> tuple[Strided | None, ...]:
    """List the offsets of up to a block of elements, for each operand that is split."""
    lists: list[Strided | None] = []
    for x in operands:
        offsets = None
        if x.core > 1:
            offsets = work.planner.workspace("int64", BLOCK)
            core = slice(-x.core, None)
            across.list_offsets(work.planner, offsets, x.shape[core], x.strides[core], first, count)
        lists.append(offsets)
    return tuple(lists)


def _lanes(work: Work) -> int:
    """Choose the lanes of a span. Four registers hide the latency of a long body."""
    register = work.planner.target.lanes("float32")
    if is_open(work.lead.strides[-1]):  # this must suit any number of rows, and compile quickly
        return 2 * register
    return 4 * register if maybe(work.rows >= 4 * register) else register


class _Strip:
    """Plans the passes over up to `width` rows. If it is `shared`, threads share their blocks."""

    def __init__(
        self, work: Work, operands: Sequence[Strided], width: Int, lanes: int, shared: Bool
    ) -> None:
        self._work, self._planner, self._passes = work, work.planner, work.passes
        self._operands, self._width, self._shared = operands, width, shared
        self._found: list[Strided | None] = [None] * len(work.passes.reductions)
        columns = tuple(map(with_rows_last, operands))
        self._arguments = {
            "operands": columns,
            "steps": quick_steps(columns),
            "data": work.data,
            "length": work.length,
            "passes": work.passes,
            "lanes": lanes,
        }

    def plan(self) -> None:
        planner, work = self._planner, self._work
        for number in range(len(self._passes.reducing)):
            self._reduce(number)
        found = tuple(self._found)
        if self._passes.writes_rows:
            for first, count in planner.blocks(work.length, BLOCK, self._shared):
                offsets = list_offsets(work, self._operands, first, count)
                part = {"first": first, "stop": first + count, "offsets": offsets}
                across.write_rows(planner, found=found, **part, **self._arguments)
        if not all(output.is_row for output in self._passes.body.outputs):
            across.write_per_row(planner, found=found, **self._arguments)

    def _reduce(self, number: int) -> None:
        planner, work = self._planner, self._work
        has_groups = maybe(work.length >= GROUP * LANES)
        is_one_block = not has_groups or surely(work.blocks <= 1)
        is_unrolled = True
        is_one_run: Bool = has_groups and can_read_as_one_run(work, number)
        if is_open(work.lead.strides[-1]):  # `configure` has much else to compile
            is_unrolled = work.passes.is_light
            is_one_run = is_one_run and is_plain_reduction(work)
        if is_one_run:
            is_one_run = work.rows <= self._width
        padded_rows = round_up(least(self._width, work.rows), LANES)
        results = work.workspaces(number, "result", 1, padded_rows)
        partials = results
        if not is_one_block:
            partials = work.workspaces(number, "working", work.blocks, padded_rows)
        for block in planner.repeat(1 if is_one_block else work.blocks, self._shared):
            first, count = (0, work.length) if is_one_block else block_at(block, work.line, least)
            offsets = list_offsets(work, self._operands, first, count)
            lines = across.ACCUMULATOR_LINES
            accumulators = work.workspaces(number, "working", lines, self._width + LANES)
            for reads_one_run in planner.cases(is_one_run):
                across.reduce_block(
                    planner,
                    first=first,
                    stop=first + count,
                    offsets=offsets,
                    found=tuple(self._found),
                    accumulators=accumulators,
                    results=tuple(x.at(0, block) for x in partials),
                    number=number,
                    shape=across.BlockShape(has_groups, reads_one_run, is_one_block, is_unrolled),
                    **self._arguments,
                )
        for k, blocks, result in zip(self._passes[number].finds, partials, results, strict=True):
            self._found[k] = result.at(0, 0)
            if not is_one_block:
                reduction = self._passes.reductions[k]
                across.combine_blocks(
                    planner, blocks, self._found[k], work.length, reduction=reduction, lanes=LANES
                )
