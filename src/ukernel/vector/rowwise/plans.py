"""The entry to the plan of a row-wise kernel.

It first deals with what concerns the operands as a whole, such as inputs and outputs that lie in
different orders. `strategies` then plans the passes. No step takes a workspace that grows with the
operands, but for the totals of blocks, which are at most a thirty-second of them.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from ukernel.codegen.spans import QUICK_STEPS
from ukernel.core.dtypes import Array, resolve
from ukernel.core.sizes import Int, is_open, least, maybe, most, surely
from ukernel.core.strided import Axis, Strided, as_one_dimension, is_farther
from ukernel.planning.partition import ceil_div
from ukernel.planning.tiling import closest_axis, outermost_first
from ukernel.vector.planner import Planner
from ukernel.vector.rowwise import across
from ukernel.vector.rowwise.order import BLOCK, LANES, blocks_in
from ukernel.vector.rowwise.passes import Passes
from ukernel.vector.rowwise.strategies import plan_passes
from ukernel.vector.rowwise.work import (
    MAX_BUFFER_BYTES,
    have_one_shape,
    lead_among,
    length_of_row,
    line_of,
)

# The results that wait in a buffer to be transposed. Even as int64 they fit it.
_MAX_BUFFERED_RESULTS = MAX_BUFFER_BYTES // 8
# The totals of lines may fill more than a buffer only if each stands for this many times its bytes.
_MIN_BYTES_PER_BYTE_OF_TOTALS = 32


def plan_rows(passes: Passes, data: Array, planner: Planner, *arrays: Strided) -> None:
    """Plan a body on arrays that have their batch axes first. `data` has its formula's numbers."""
    if length_of_row(arrays[lead_among(arrays)]) == 0:
        arrays = tuple(_without_elements(x) if x.core else x for x in arrays)
    elif passes.takes_any_order:
        arrays = tuple(_in_memory_order(x) if x.core > 1 else x for x in arrays)
    count = len(passes.body.inputs)
    inputs, outputs = arrays[:count], arrays[count:]
    if passes.writes_rows:
        inputs = _in_the_order_of(next(x for x in outputs if x.core), inputs, planner)
    elif (order := _other_batch_order(arrays)) is not None:
        _with_results_transposed(passes, data, planner, inputs, outputs, order)
        return
    if (line := _line_to_reduce_first(passes, inputs)) is not None:
        _by_lines(passes, data, planner, inputs, outputs, line)
    else:
        plan_passes(passes, planner.keep(data), planner, [*inputs, *outputs])


def _with_core(x: Strided, shape: Sequence[Int], strides: Sequence[Int]) -> Strided:
    batch = x.ndim - x.core
    shape, strides = (*x.shape[:batch], *shape), (*x.strides[:batch], *strides)
    return replace(x, shape=shape, strides=strides, core=len(shape) - batch)


def _without_elements(x: Strided) -> Strided:
    return replace(_with_core(x, [0], [x.itemsize]), line=0)


def _in_memory_order(x: Strided) -> Strided:
    """Reverse and reorder a row's axes so that it is read forwards, in as few axes as can be."""
    lengths, strides, axes = x.shape[-x.core :], x.strides[-x.core :], []
    for axis in outermost_first(strides):
        length, stride = lengths[axis], strides[axis]
        if surely(stride < 0):
            x = replace(x, address=x.address + (length - 1) * stride)
            stride = -stride
        axes.append(Axis(length, (stride,)))
    axes = as_one_dimension(axes, x.itemsize)
    return _with_core(x, [axis.length for axis in axes], [axis.strides[0] for axis in axes])


def _in_the_order_of(
    out: Strided, inputs: Sequence[Strided], planner: Planner
) -> tuple[Strided, ...]:
    """Copy the inputs whose layouts conflict with the output's.

    One of them can go into the output itself, where the body then runs in place. That is not done
    if the output may be another input. Any further ones are copied only if they are small.
    """
    conflicts = [k for k, x in enumerate(inputs) if x.core and _conflicts(x, out)]
    if not conflicts:
        return tuple(inputs)
    copies = list(inputs)
    is_free = not any(_may_be(x, out) for x in inputs)
    for k in conflicts:
        x = inputs[k]
        if is_free and x.itemsize == out.itemsize:
            copies[k] = replace(out, dtype=x.dtype, line=x.line)
            planner.copy(x, _split_like(x, copies[k]))
            is_free = False
        elif x.core == out.core and surely(x.size * x.itemsize <= MAX_BUFFER_BYTES):
            copies[k] = planner.packed(x, outermost_first(out.strides))
    return tuple(copies)


def _conflicts(x: Strided, out: Strided) -> bool:
    """Whether no strategy could both read x and write the output efficiently."""
    if any(surely(stride == 0) for stride in x.strides) or surely(x.size == 0):
        return False
    if x.core > 1 and out.core == 1:  # in parts, x would be packed again for each pass
        return surely(LANES * length_of_row(x) * x.itemsize > MAX_BUFFER_BYTES)
    if surely(x.strides[-1] == out.strides[-1]) or not have_one_shape([x, out]):
        return False
    closest_in_x, closest_in_out = (closest_axis(y.shape, y.strides) for y in (x, out))
    if closest_in_x == closest_in_out:
        return False
    # The strategy that goes along rows transposes tiles of whole rows, if those fit a buffer.
    rows = x.shape[min(closest_in_x, closest_in_out)]
    tile_bytes = least(rows, LANES) * length_of_row(x) * x.itemsize
    if x.ndim == 2:
        return surely(rows > max(QUICK_STEPS)) and surely(tile_bytes > MAX_BUFFER_BYTES)
    if closest_in_out != x.ndim - 1 or surely(tile_bytes > MAX_BUFFER_BYTES):
        return True
    return surely(x.shape[-1] < LANES) or surely(rows < LANES)


def _may_be(x: Strided, out: Strided) -> bool:
    """Whether an input is laid out like the output, which the caller may then have given for it."""
    if x.ndim != out.ndim or x.itemsize != out.itemsize:
        return False
    axes = zip(out.shape, x.strides, out.strides, strict=True)
    return all(maybe(a == b) or maybe(length == 1) for length, a, b in axes)


def _split_like(x: Strided, out: Strided) -> Strided:
    """Give the output the core axes of x, if it has just one."""
    if out.core == x.core:
        return out
    shape = x.shape[-x.core :]
    strides = [out.strides[-1] * math.prod(shape[k + 1 :]) for k in range(x.core)]
    return _with_core(out, shape, strides)


def _other_batch_order(arrays: Sequence[Strided]) -> list[int] | None:
    """Return the order of the rows in memory, if their results lie in another.

    The batch axes could then not be merged, which matters unless the rows are long and contiguous.
    """
    x, out = arrays[lead_among(arrays)], arrays[-1]
    if out.ndim < 2 or (surely(x.strides[-1] == x.itemsize) and maybe(length_of_row(x) > LANES)):
        return None
    order = outermost_first(x.strides[: out.ndim])
    strides = [out.strides[k] for k in order if maybe(out.shape[k] > 1)]
    is_reversed = any(is_farther(inner, outer) for outer, inner in itertools.pairwise(strides))
    return order if is_reversed and maybe(out.size > 0) else None


def _with_results_transposed(
    passes: Passes,
    data: Array,
    planner: Planner,
    inputs: Sequence[Strided],
    outputs: Sequence[Strided],
    order: Sequence[int],
) -> None:
    """Reduce into buffers that have this order of the batch axes, and copy them to the outputs."""
    for box in _boxes(planner, [*inputs, *outputs], order):
        buffers = [planner.workspace_like(out, order) for out in box[len(inputs) :]]
        plan_rows(passes, data, planner, *box[: len(inputs)], *buffers)
        for buffer, out in zip(buffers, box[len(inputs) :], strict=True):
            planner.copy(buffer, out)


def _boxes(
    planner: Planner, arrays: Sequence[Strided], order: Sequence[int]
) -> Iterator[Sequence[Strided]]:
    """Cover the batch with boxes whose results fit a buffer.

    They all have one shape, so that one strategy can be chosen for it. The last along an axis
    therefore overlaps the one before it, and a few rows are reduced twice.
    """
    out = arrays[-1]
    if surely(out.size <= _MAX_BUFFERED_RESULTS):
        yield arrays
        return
    # A box has a cache line of the output, and then grows in the order of the input's memory.
    extents: list[Int] = [1] * out.ndim
    closest = closest_axis(out.shape, out.strides)
    extents[closest] = least(out.shape[closest], LANES)
    counts: list[Int] = [1] * out.ndim
    for axis in reversed(order):
        others = math.prod(extents[k] for k in order if k != axis)
        counts[axis] = ceil_div(out.shape[axis], most(_MAX_BUFFERED_RESULTS // others, 1))
        extents[axis] = ceil_div(out.shape[axis], counts[axis])
    for number in planner.repeat(math.prod(counts)):
        box = arrays
        for axis in reversed(order):
            number, index = divmod(number, counts[axis])
            first = least(index * extents[axis], out.shape[axis] - extents[axis])
            box = [x.sliced(axis, first, extents[axis]) for x in box]
        yield box


def _line_to_reduce_first(passes: Passes, inputs: Sequence[Strided]) -> Int | None:
    """For split rows: a length of lines that can be reduced where they lie, which spares a copy."""
    x = inputs[0]
    if x.core < 2 or not passes.only_reduces or not have_one_shape(inputs):
        return None
    # The order of a sum says what its lines are. For other reductions, any line will do.
    line = line_of(passes, inputs, otherwise=0) if passes.depends_on_order else x.shape[-1]
    if is_open(line) or line < LANES:
        return None
    total_bytes = sum(resolve(each.dtype).itemsize for each in passes.for_blocks.body.outputs)
    if line * x.itemsize * len(inputs) >= _MIN_BYTES_PER_BYTE_OF_TOTALS * total_bytes:
        return line
    return line if surely(x.size // line * total_bytes <= MAX_BUFFER_BYTES) else None


def _by_lines(
    passes: Passes,
    data: Array,
    planner: Planner,
    inputs: Sequence[Strided],
    outputs: Sequence[Strided],
    line: Int,
) -> None:
    """Reduce each block of each line as a row of its own, by any strategy, and combine them."""
    lines = [replace(x.split(-1, x.shape[-1] // line, line), core=1, line=0) for x in inputs]
    batch = outputs[0].ndim
    shape = (*lines[0].shape[:-1], blocks_in(line))
    order = [*range(batch, len(shape)), *range(batch)]
    totals = [
        planner.workspace_like(Strided.packed(0, shape, resolve(each.dtype)), order)
        for each in passes.for_blocks.body.outputs
    ]
    whole_blocks, rest = divmod(line, BLOCK)
    if whole_blocks > 0:
        blocks = [x.split(-1, whole_blocks, BLOCK) for x in lines]
        results = [x.sliced(-1, 0, whole_blocks) for x in totals]
        plan_rows(passes.for_blocks, data, planner, *blocks, *results)
    if rest > 0:
        blocks = [x.sliced(-1, line - rest, rest) for x in lines]
        results = [x.at(-1, whole_blocks) for x in totals]
        plan_rows(passes.for_blocks, data, planner, *blocks, *results)
    _finish(passes, planner.keep(data), planner, totals, outputs, length_of_row(inputs[0]))


def _finish(
    passes: Passes,
    data: Strided,
    planner: Planner,
    totals: Sequence[Strided],
    outputs: Sequence[Strided],
    length: Int,
) -> None:
    """Compute the outputs from the totals of blocks, which lie in memory as (blocks, rows)."""
    rows, batch = outputs[0].size, outputs[0].ndim
    blocks = math.prod(totals[0].shape[batch:])
    partials = [Strided.packed(x.address, [blocks, rows], x.dtype) for x in totals]
    found = tuple(planner.workspace(each.result, rows) for each in passes.reductions)
    lanes = LANES if batch else 1
    for reduction, partial, result in zip(passes.reductions, partials, found, strict=True):
        across.combine_blocks(planner, partial, result, length, reduction=reduction, lanes=lanes)
    buffers = [x if x.is_contiguous else planner.workspace_like(x) for x in outputs]
    unread_inputs = [partials[0]] * len(passes.body.inputs)
    operands = (*unread_inputs, *(Strided.packed(x.address, [rows], x.dtype) for x in buffers))
    steps = (None,) * len(operands)
    across.write_per_row(
        planner, operands, data, length, found, passes=passes, lanes=LANES, steps=steps
    )
    for buffer, out in zip(buffers, outputs, strict=True):
        if buffer is not out:
            planner.copy(buffer, out)
