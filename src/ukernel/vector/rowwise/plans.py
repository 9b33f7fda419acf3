"""The plan of a row-wise kernel: it gives each row one axis, copying operands where that pays."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import replace

from ukernel.core.dtypes import Array
from ukernel.native.strided import Axis, Strided, as_one_dimension
from ukernel.vector.planner import Planner
from ukernel.vector.rowwise.directions import TURN, Work, lead_among
from ukernel.vector.rowwise.order import LANES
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
    if (long := _long_and_spread(passes, arrays)) is not None:
        x, batch = arrays[long], arrays[long].ndim - arrays[long].core
        shape, strides = (*x.shape[:batch], math.prod(x.shape[batch:])), x.strides[:batch]
        as_if_flat = replace(x, shape=shape, strides=(*strides, x.itemsize), core=1)
        work = Work(
            passes, planner.keep(data), planner, [*arrays[:long], as_if_flat, *arrays[long + 1 :]]
        )
        work.along_in_parts(Strided(0, x.shape[batch:], x.strides[batch:], x.dtype))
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


def _long_and_spread(passes: Passes, arrays: Sequence[Strided]) -> int | None:
    """The only row, if it has several axes, is read once, and is too long to copy whole."""
    rows = [k for k, x in enumerate(arrays) if x.core]
    x = arrays[rows[0]]
    if x.core == 1 or len(rows) > 1 or len(passes.reducing) != 1 or passes.writes_rows:
        return None
    is_long = math.prod(x.shape[-x.core :]) > 4 * TURN
    return rows[0] if is_long and _closest(x) >= x.ndim - x.core else None


def _closest(x: Strided) -> int:
    """The axis along which elements are nearest to each other."""
    return min(range(x.ndim), key=lambda k: abs(x.strides[k]) if x.shape[k] > 1 else math.inf)


def _in_reach_of(planner: Planner, out: Strided, x: Strided) -> Strided:
    """x, or a copy in the output's order if no direction of lanes would suit both."""
    if x.ndim < 3 or x.strides[-1] == out.strides[-1] or x.shape != out.shape or 0 in x.strides:
        return x
    closest = _closest(out)
    if not x.size or _closest(x) == closest or (closest == x.ndim - 1 and x.shape[-1] >= LANES):
        return x
    return planner.packed(x, sorted(range(x.ndim), key=lambda k: -abs(out.strides[k])))


def _in_one_axis(planner: Planner, x: Strided) -> tuple[Strided, Strided]:
    """Room for rows that no one stride can walk: in their shape, and flat.

    Rows that lie side by side stay so, which spares transposing them.
    """
    batch, order = x.ndim - x.core, list(range(x.ndim))
    if (closest := _closest(x)) < batch:
        order.append(order.pop(closest))
    room = replace(planner.workspace_like(x, order), core=0)
    shape = (*x.shape[:batch], math.prod(x.shape[batch:]))
    return room, replace(
        room, shape=shape, strides=(*room.strides[:batch], room.strides[-1]), core=1
    )
