"""`Work`: one run of a row-wise kernel, in the form that all of its strategies plan from."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from ukernel.codegen.spans import QUICK_STEPS
from ukernel.core.sizes import Bool, Int, estimate, maybe, most, select, surely
from ukernel.core.strided import Strided
from ukernel.planning.tiling import closest_axis
from ukernel.process.lock import cached_property
from ukernel.vector.planner import Planner
from ukernel.vector.rowwise.order import LANES, MIN_LINE, blocks_in
from ukernel.vector.rowwise.passes import Passes

#: The most that one buffer may hold, so that a thread's workspace is of the order of its caches.
MAX_BUFFER_BYTES = 1 << 20
#: What a cost model takes an open size to be.
TYPICAL_OPEN_SIZE = 1 << 16
# From this many bytes on, an operand is unlikely to be in a near cache, so its loads prefetch.
_MIN_BYTES_TO_PREFETCH = 4 << 20
# A pass reads about 200 bytes in a nanosecond, and an instruction on one element takes 1 ps. Both
# are optimistic, so that threads are woken only for work that is sure to repay it.
_PICOSECONDS_PER_BYTE = 5


@dataclass(frozen=True)
class Work:
    """The operands of a row-wise body, inputs first, and the numbers of its formula as `data`.

    Every operand has the same outer batch axes, which the plan loops over, and then one axis of
    `rows`, which a routine loops over. One that is a row then has its core axes: several of them
    if it is *split*, so that no one stride walks it. The layout of the `lead` operand is followed.
    """

    planner: Planner
    passes: Passes
    data: Strided
    operands: Sequence[Strided]
    lead: Strided
    #: The rows at all places together.
    all_rows: Int

    @property
    def rows(self) -> Int:
        """The number of rows at each place on the outer axes."""
        return self.lead.shape[-self.lead.core - 1]

    @cached_property
    def length(self) -> Int:
        """The number of elements in a row."""
        return length_of_row(self.lead)

    @cached_property
    def line(self) -> Int:
        """The number of terms that are cut into blocks by themselves: a line, or the whole row."""
        return line_of(self.passes, self.operands, otherwise=most(self.length, 1))

    @cached_property
    def blocks(self) -> Int:
        """The number of blocks in a row."""
        return self.length // self.line * blocks_in(self.line)

    @property
    def prefetches(self) -> bool:
        """Whether the operands may be so large that the routines should prefetch."""
        return maybe(self.all_rows * self.length * self.lead.itemsize >= _MIN_BYTES_TO_PREFETCH)

    @property
    def is_worth_sharing(self) -> Bool:
        """Whether the whole work gains from threads. Ending a row costs about a vector's time."""
        loads = _PICOSECONDS_PER_BYTE * self.lead.itemsize * self.passes.usual_count
        elements = self.all_rows * (self.length + LANES)
        return self.planner.is_worth_sharing(elements * (loads + self.passes.instructions) // 1000)

    def tiles(self, max_rows: Int | None, shared: Bool) -> Iterator[list[Strided]]:
        """Loop over the batch, giving each operand as (rows, core axes...)."""
        return self.planner.partition(self.operands, [max_rows], shared)

    def workspaces(self, number: int, role: str, *shape: Int) -> tuple[Strided, ...]:
        """Allocate an array for each reduction of a pass, in its "working" or "result" dtype."""
        reductions = [self.passes.reductions[k] for k in self.passes[number].finds]
        return tuple(self.planner.workspace(getattr(each, role), *shape) for each in reductions)


def typical(size: Int) -> Int:
    """Return a size for a cost model, which must not branch on an open one."""
    return estimate(size, TYPICAL_OPEN_SIZE)


def length_of_row(x: Strided) -> Int:
    """Return the number of elements that an operand's core axes span."""
    return math.prod(x.shape[x.ndim - x.core :])


def row_stride(x: Strided) -> Int:
    """Return the bytes from one row of an operand of a `Work` to the next."""
    return x.strides[-x.core - 1]


def has_contiguous_rows(x: Strided) -> bool:
    """Whether each row is known to be one run of memory."""
    return x.core == 1 and surely(x.strides[-1] == x.itemsize)


def lies_side_by_side(x: Strided) -> bool:
    """Whether neighbouring rows are closer in memory than any neighbours within a row."""
    axes = slice(-x.core - 1, None)
    return closest_axis(x.shape[axes], x.strides[axes]) == 0


def lead_among(arrays: Sequence[Strided]) -> int:
    """Find the operand whose layout is followed: the first row that is not broadcast, if any."""
    rows = [k for k, x in enumerate(arrays) if x.core]
    if len(rows) == 1:
        return rows[0]

    def is_broadcast(x: Strided) -> bool:
        axes = zip(x.shape, x.strides, strict=True)
        return any(surely(stride == 0) and maybe(size != 1) for size, stride in axes)

    return next((k for k in rows if not is_broadcast(arrays[k])), rows[0])


def line_of(passes: Passes, arrays: Sequence[Strided], otherwise: Int) -> Int:
    """Return the length of a line, if the order of a sum cuts each line into blocks by itself."""
    line = otherwise
    if passes.depends_on_order:
        for x in reversed([x for x in arrays if x.core]):
            line = select(x.line >= MIN_LINE, x.line, line)
    return line


def quick_steps(operands: Sequence[Strided]) -> tuple[int | None, ...]:
    """Return each operand's last stride if that is worth code of its own, and otherwise `None`."""

    def quick_step(x: Strided) -> int | None:
        strides = (step * x.itemsize for step in QUICK_STEPS)
        return next((stride for stride in strides if surely(x.strides[-1] == stride)), None)

    return tuple(map(quick_step, operands))


def with_columns(operands: Sequence[Strided]) -> tuple[Strided, ...]:
    """Make each per-row operand a column, so that no code is specialized on its stride."""
    return tuple(x if x.core else x.with_axes([0, None]) for x in operands)


def have_one_shape(arrays: Sequence[Strided]) -> bool:
    """Whether the arrays are known to have the same shape."""
    first, *others = arrays
    if any(x.ndim != first.ndim for x in others):
        return False
    return all(surely(a == b) for x in others for a, b in zip(x.shape, first.shape, strict=True))
