"""The plan of a row-wise kernel: it gives each row one axis, copying operands where that pays."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from ukernel.core.dtypes import Array, resolve
from ukernel.core.strided import Axis, Strided, as_one_dimension
from ukernel.vector.planner import Planner
from ukernel.vector.rowwise import across
from ukernel.vector.rowwise.directions import Work, lead_among, line_of
from ukernel.vector.rowwise.order import BLOCK, LANES, blocks_in
from ukernel.vector.rowwise.parts import TURN, along_in_parts
from ukernel.vector.rowwise.passes import Passes


def plan_rows(passes: Passes, data: Array, planner: Planner, *arrays: Strided) -> None:
    """The arrays have their batch axes first, and `data` has the numbers of the body's formula."""
    count = len(passes.body.inputs)
    if passes.takes_any_order:
        arrays = tuple(_in_memory_order(x) if x.core > 1 else x for x in arrays)
    if passes.writes_rows:
        out = next(x for x in arrays[count:] if x.core)
        arrays = (*(_in_reach_of(planner, out, x) for x in arrays[:count]), *arrays[count:])
    elif (order := _other_batch_order(arrays)) is not None:
        rooms = [planner.workspace_like(out, order) for out in arrays[count:]]
        plan_rows(passes, data, planner, *arrays[:count], *rooms)
        for room, out in zip(rooms, arrays[count:], strict=True):
            planner.copy(room, out)
        return
    line = _line_to_reduce_first(passes, arrays[:count])
    if any(x.line for x in arrays) and planner.variant("by lines", bool(line), False):
        _by_lines(passes, data, planner, arrays[:count], arrays[count:], line)
        return
    if (long := _long_and_spread(passes, arrays)) is not None:
        x, batch = arrays[long], arrays[long].ndim - arrays[long].core
        shape, strides = (*x.shape[:batch], math.prod(x.shape[batch:])), x.strides[:batch]
        as_if_flat = replace(x, shape=shape, strides=(*strides, x.itemsize), core=1)
        work = Work(
            passes, planner.keep(data), planner, [*arrays[:long], as_if_flat, *arrays[long + 1 :]]
        )
        along_in_parts(work, Strided(0, x.shape[batch:], x.strides[batch:], x.dtype))
        return
    flat = [_in_one_axis(planner, x) if x.core > 1 else (x, x) for x in arrays]
    for x, (copy, _) in zip(arrays[:count], flat, strict=False):
        if copy is not x and x.size:
            planner.copy(x, copy)
    Work(passes, planner.keep(data), planner, [x for _, x in flat]).plan()
    for x, (copy, _) in zip(arrays[count:], flat[count:], strict=True):
        if copy is not x and x.size:
            planner.copy(copy, x)


def _in_memory_order(x: Strided) -> Strided:
    batch = x.ndim - x.core
    for axis in (k for k in range(batch, x.ndim) if x.strides[k] < 0):
        strides = (*x.strides[:axis], -x.strides[axis], *x.strides[axis + 1 :])
        x = replace(x.sliced(axis, x.shape[axis] - 1, x.shape[axis]), strides=strides)
    order = sorted(range(batch, x.ndim), key=lambda k: -x.strides[k])
    axes = as_one_dimension([Axis(x.shape[k], (x.strides[k],)) for k in order], x.itemsize)
    shape = (*x.shape[:batch], *(axis.length for axis in axes))
    strides = (*x.strides[:batch], *(axis.strides[0] for axis in axes))
    return replace(x, shape=shape, strides=strides, core=len(axes))


def _other_batch_order(arrays: Sequence[Strided]) -> list[int] | None:
    """That of the rows, if their results lie in another, which would keep its axes apart."""
    x, out = arrays[lead_among(arrays)], arrays[-1]
    if out.ndim < 2 or (x.strides[-1] == x.itemsize and math.prod(x.shape[out.ndim :]) > LANES):
        return None
    order = sorted(range(out.ndim), key=lambda k: -abs(x.strides[k]))
    steps = [abs(out.strides[k]) for k in order if out.shape[k] > 1]
    return None if all(a >= b for a, b in itertools.pairwise(steps)) or not out.size else order


def _line_to_reduce_first(passes: Passes, inputs: Sequence[Strided]) -> Any:
    """For rows that no one stride can walk: a length of their last axis that spares a copy."""
    x = inputs[0]
    are_alike = all(y.shape == x.shape for y in inputs)
    if not (x.core > 1 and passes.only_reduces and x.size and are_alike):
        return 0
    if passes.depends_on_order:
        return line_of(passes, inputs)
    return x.shape[-1] if x.shape[-1] >= LANES else 0


def _by_lines(
    passes: Passes,
    data: Array,
    planner: Planner,
    inputs: Sequence[Strided],
    outputs: Sequence[Strided],
    line: Any,
) -> None:
    """Each block is reduced as a row of its own, in any direction, and then they are combined."""
    lines = [replace(x.split(-1, x.shape[-1] // line, line), core=1, line=0) for x in inputs]
    batch, (whole, rest) = outputs[0].ndim, divmod(line, BLOCK)
    shape = (*lines[0].shape[:-1], blocks_in(line))
    order = [*range(batch, len(shape)), *range(batch)]
    partials = [
        planner.workspace_like(Strided.packed(0, shape, resolve(each.dtype)), order)
        for each in passes.for_blocks.body.outputs
    ]
    if whole:
        blocks = [x.split(-1, whole, BLOCK) for x in lines]
        totals = [x.sliced(-1, 0, whole) for x in partials]
        plan_rows(passes.for_blocks, data, planner, *blocks, *totals)
    if rest:
        blocks = [x.sliced(-1, line - rest, rest) for x in lines]
        plan_rows(passes.for_blocks, data, planner, *blocks, *(x.at(-1, whole) for x in partials))
    length = math.prod(inputs[0].shape[batch:])
    _finish(passes, planner.keep(data), planner, partials, outputs, length)


def _finish(
    passes: Passes,
    data: Strided,
    planner: Planner,
    partials: Sequence[Strided],
    outputs: Sequence[Strided],
    length: Any,
) -> None:
    """The outputs, from the totals of blocks. In memory, those are (blocks, rows)."""
    rows, batch = outputs[0].size, outputs[0].ndim
    found = tuple(planner.workspace(each.result, rows) for each in passes.reductions)
    flat = [Strided.packed(x.address, [x.size // rows, rows], x.dtype) for x in partials]
    for reduction, *ends in zip(passes.reductions, flat, found, strict=True):
        lanes = LANES if batch else 1
        across.combine_blocks(planner, *ends, length, reduction=reduction, lanes=lanes)
    rooms = [x if x.is_contiguous else planner.workspace_like(x) for x in outputs]
    operands = (
        *[flat[0]] * len(passes.body.inputs),
        *(Strided.packed(x.address, [rows], x.dtype) for x in rooms),
    )
    last = {"lanes": LANES, "writes_rows": False, "steps": (None,) * len(operands)}
    across.write_strip(planner, operands, data, length, 0, 0, found, passes=passes, **last)
    for room, out in zip(rooms, outputs, strict=True):
        if room is not out:
            planner.copy(room, out)


def _long_and_spread(passes: Passes, arrays: Sequence[Strided]) -> int | None:
    """The only row, if it has several axes, is read once, and is too long to copy whole."""
    rows = [k for k, x in enumerate(arrays) if x.core]
    x = arrays[rows[0]]
    walks = sum(passes.follows(number) is None for number in range(len(passes.reducing)))
    if x.core == 1 or len(rows) > 1 or walks != 1 or passes.writes_rows or line_of(passes, arrays):
        return None
    is_long = math.prod(x.shape[-x.core :]) > 4 * TURN and x.shape[-x.core] > 8
    return rows[0] if is_long and _closest(x) >= x.ndim - x.core else None


def _closest(x: Strided) -> int:
    """The axis along which elements are nearest to each other."""
    axes = [k for k in range(x.ndim) if x.shape[k] > 1]
    return min(axes, key=lambda k: abs(x.strides[k]), default=0)


def _in_reach_of(planner: Planner, out: Strided, x: Strided) -> Strided:
    """x, or a copy in the output's order if no direction of lanes would suit both."""
    if x.ndim < 3 or x.strides[-1] == out.strides[-1] or x.shape != out.shape or 0 in x.strides:
        return x
    closest = _closest(out)
    if not x.size or _closest(x) == closest:
        return x
    if closest == x.ndim - 1 and x.shape[-1] >= LANES and x.shape[_closest(x)] >= LANES:
        return x
    return planner.packed(x, sorted(range(x.ndim), key=lambda k: -abs(out.strides[k])))


def _in_one_axis(planner: Planner, x: Strided) -> tuple[Strided, Strided]:
    """Room for rows that no one stride can walk: in their shape, and flat.

    Rows that lie side by side stay so, which spares transposing them.
    """
    batch, order = x.ndim - x.core, list(range(x.ndim))
    if (closest := _closest(x)) < batch:
        order.append(order.pop(closest))
    room = planner.workspace_like(x, order)
    shape = (*x.shape[:batch], math.prod(x.shape[batch:]))
    return room, replace(
        room, shape=shape, strides=(*room.strides[:batch], room.strides[-1]), core=1
    )
