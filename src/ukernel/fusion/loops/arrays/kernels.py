"""The inner loops of array statements: filling an array from an expression, and reducing one.

They run in explicit lanes along the axis of least stride, and finish element by element, so they
never touch memory beyond an array.
"""

import functools
import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ukernel.codegen import spans
from ukernel.codegen.control import Variable, as_long_as, counting, when
from ukernel.codegen.lanes import fold, split
from ukernel.codegen.memory import Index
from ukernel.codegen.spans import Span, is_known
from ukernel.codegen.values import Vec, constant
from ukernel.core.dtypes import DType, limits
from ukernel.fusion.graph.bodies import body_of, converted
from ukernel.fusion.graph.steps import COSTLY
from ukernel.fusion.loops.emitter import Emitter
from ukernel.fusion.loops.values import (
    AnyArray,
    ArrayView,
    Elementwise,
    Items,
    Numeric,
    Scalar,
    arrays_within,
    long_axes,
    normal_order,
    part_dtype,
    with_rank,
)
from ukernel.process.lock import cached_property

# A statement saves a call of NumPy's, which is worth so many elements.
_WORK_PER_STATEMENT = 16
# So many registers of partial results hide the latency of an addition.
_ACCUMULATORS = 4
_MAX_UNROLLED = 4
_COMBINATIONS = {
    "sum": np.add,
    "prod": np.multiply,
    "max": np.maximum,
    "min": np.minimum,
    "any": np.logical_or,
}


def counted(emitter: Emitter, stop: Index, start: Index = 0, step: int = 1) -> Iterator[Vec]:
    """`counting`, for a body that may have guards."""
    for index in counting(emitter.word(stop), start, step):
        with emitter.scope(is_loop=True):
            yield index


def positions(
    emitter: Emitter, shape: Sequence[Index], axes: Sequence[int]
) -> Iterator[list[Index]]:
    """Nested loops along some axes, the first outermost. The index is 0 along the others."""
    if not axes:
        yield [0] * len(shape)
        return
    for along in [0] if is_known(shape[axes[0]], 1) else counted(emitter, shape[axes[0]]):
        for index in positions(emitter, shape, axes[1:]):
            yield _with(index, axes[0], along)


def _with(index: Sequence[Index], axis: int, position: Index) -> list[Index]:
    return [*index[:axis], position, *index[axis + 1 :]]


def _along_a_line(
    emitter: Emitter, length: Index, widths: Sequence[int], is_cheap: bool
) -> Iterator[tuple[Index, int | None]]:
    """Positions and numbers of lanes: vectors of each width in turn, and then single elements."""
    done: Index = 0
    for lanes in widths:
        stop = length & -lanes
        if not (isinstance(stop, int) and stop == done):
            for position in counted(emitter, stop, done, lanes):
                yield position, lanes
        done = stop
    if isinstance(length, int) and isinstance(done, int):
        rest = range(done, length)
        if len(rest) <= (_MAX_UNROLLED if is_cheap else 1):
            yield from ((position, None) for position in rest)
            return
    for position in counted(emitter, length, done):
        yield position, None


def part(x: Any, which: int) -> Any:
    """The real (0) or imaginary (1) part of a complex value."""
    dtype = np.dtype(part_dtype(x.dtype))
    if isinstance(x, Scalar):
        return Scalar(dtype.type, (x.parts[which],))
    if isinstance(x, Elementwise):
        return x.operands[which]
    data = x.data + which * dtype.itemsize
    return replace(x, dtype=dtype, data=data, is_view=1, is_dense=False)


def _parts(x: Numeric) -> list[Any]:
    return [part(x, 0), part(x, 1)] if x.dtype.kind == "c" else [x]


def element(
    x: Numeric, index: Sequence[Index], axis: int = 0, lanes: int | None = None
) -> tuple[Vec, ...]:
    """The parts of the element at an index; or those of so many elements along an axis."""
    done: dict[Hashable, Vec] = {}

    def visit(y: Numeric) -> Vec:
        if isinstance(y, Scalar):
            return y.vec
        if y not in done and isinstance(y, Elementwise):
            assert y.function is not None
            done[y] = y.function(*map(visit, y.operands))
        elif y not in done and isinstance(y, ArrayView):
            done[y] = _load(y, index, axis, lanes)
        return done[y]

    return tuple(visit(each).spread(lanes) for each in _parts(x))


def _load(x: ArrayView, index: Sequence[Index], axis: int, lanes: int | None) -> Vec:
    name, address = part_dtype(x.dtype).replace("bool", "uint8"), x.address(index)
    if lanes is None or is_known(x.shape[axis], 1):
        value = address.load(name)
    else:
        value = spans.load(address, x.strides[axis], name, Span(0, lanes))
    return value != 0 if x.dtype.kind == "b" else value


def set_element(
    out: ArrayView, index: Sequence[Index], parts: Sequence[Vec], axis: int = 0
) -> None:
    """Store one element; or a vector of them, along an axis."""
    for sink, value in zip(_parts(out), parts, strict=True):
        value = value.wrap("uint8") if value.dtype == "bool" else value
        if value.lanes is None:
            sink.address(index).store(value)
        else:
            spans.store(sink.address(index), sink.strides[axis], value, Span(0, value.lanes))


def cost_of(x: Numeric) -> int:
    """About how many additions an element takes."""
    return x.cost if isinstance(x, Elementwise) else 0


def _is_consecutive(axis: int, *values: Numeric) -> bool:
    """Whether whole registers can be loaded from all of these along an axis."""
    return all(
        is_known(x.shape[axis], 1)
        or any(is_known(x.strides[axis], k * x.dtype.itemsize) for k in (1, 0, -1, 2))
        for x in arrays_within(*values)
    )


def _lanes(emitter: Emitter, axis: int, *values: Numeric) -> int | None:
    """The lanes of a register of the widest dtype; or `None` if single elements are as quick."""
    if not _is_consecutive(axis, *values) and max(map(cost_of, values)) < COSTLY:
        return None
    waiting, seen = list(values), set(values)
    while waiting:
        operands = set(getattr(waiting.pop(), "operands", ())) - seen
        waiting += operands
        seen |= operands
    widest = max(x.dtype.itemsize // len(_parts(x)) for x in seen if not isinstance(x, Scalar))
    return emitter.fn.target.width // widest


def _is_one_line(model: AnyArray, *values: Numeric) -> bool:
    """Whether all of these lie in memory as `model` would, so that one index serves every axis."""
    axes = long_axes(model)
    return all(
        x.is_dense and long_axes(x) == axes and isinstance(x.strides[axes[-1]], int)
        for x in arrays_within(*values)
    )


def _nest(emitter: Emitter, model: AnyArray, *values: Numeric) -> tuple[list[int], int, Index]:
    """The outer axes of a walk over an array, its inner axis, and the length of that."""
    *outer, inner = long_axes(model) or [0]
    if outer and _is_one_line(model, *values):
        return [], inner, emitter.count_of(model.shape)
    return outer, inner, model.shape[inner]


def fill(emitter: Emitter, out: ArrayView, x: Numeric) -> None:
    """Store a value of the same dtype in every element. Sizes and overlap have been checked."""
    emitter.charge(emitter.count_of(out.shape) + _WORK_PER_STATEMENT)
    if emitter.is_stale:
        return
    x = with_rank(x, len(out.shape))
    outer, inner, length = _nest(emitter, out, out, x)
    lanes = _lanes(emitter, inner, out, x)
    widths, is_cheap = [lanes] if lanes else [], cost_of(x) < COSTLY
    for line in positions(emitter, out.shape, outer):
        for position, width in _along_a_line(emitter, length, widths, is_cheap):
            index = _with(line, inner, position)
            set_element(out, index, element(x, index, inner, width), inner)


def materialized(emitter: Emitter, value: Any) -> Any:
    """A value, with every array in it computed."""
    if isinstance(value, Items):
        return replace(value, items=tuple(materialized(emitter, x) for x in value.items))
    return copy_of(emitter, value, value.order) if isinstance(value, Elementwise) else value


def copy_of(emitter: Emitter, x: AnyArray, order: Sequence[int]) -> ArrayView:
    """A new array with the same elements."""
    out = emitter.allocate(x.dtype, x.shape, order)
    fill(emitter, out, x)
    return out


def reduction(
    emitter: Emitter, name: str, x: AnyArray, axes: int, dtype: DType
) -> Scalar | ArrayView:
    """One of the graph's reductions of real numbers, along the last `axes` axes."""
    rank = len(x.shape) - axes
    emitter.charge(emitter.count_of(x.shape) + _WORK_PER_STATEMENT)
    if name in ("max", "min", "first"):
        emitter.guard(emitter.count_of(x.shape[rank:]) > 0, f"the {name} of no elements")
    reducer = _Reducer(emitter, name, x, rank, part_dtype(dtype))
    if not rank:
        return Scalar(dtype.type, (reducer.across_lanes([0] * axes),))

    kept = [axis for axis in x.order if axis < rank]
    out = emitter.allocate(dtype, x.shape[:rank], normal_order(kept, x.shape[:rank]))
    quickest = [axis for axis in long_axes(x) if _is_consecutive(axis, x)]
    if name == "first" or not quickest or quickest[-1] >= rank:
        for index in positions(emitter, x.shape, kept):
            set_element(out, index, [reducer.across_lanes(index)])
        return out
    inner = quickest[-1]
    lanes = _lanes(emitter, inner, x) or 1
    for line in positions(emitter, x.shape, [axis for axis in kept if axis != inner]):
        widths = _ACCUMULATORS * lanes, lanes
        for position, width in _along_a_line(emitter, x.shape[inner], widths, is_cheap=False):
            index = _with(line, inner, position)
            set_element(out, index, [reducer.lane_by_lane(index, inner, width)], inner)
    return out


class _Reducer:
    """Writes the loops along the reduced axes, which are those from `rank` on."""

    def __init__(self, emitter: Emitter, name: str, x: AnyArray, rank: int, dtype: str) -> None:
        self._emitter, self._name, self._x, self._rank, self._dtype = emitter, name, x, rank, dtype
        self._axes = [axis for axis in long_axes(x) if axis >= rank] or [rank]

    @cached_property
    def _combine(self) -> Callable[[Vec, Vec], Vec]:
        body = body_of(_COMBINATIONS[self._name])
        assert body is not None
        return body.function

    def _start(self, lanes: int | None) -> Variable[Vec]:
        extremes: tuple[float, float] = (0, 1)
        if self._dtype != "bool":
            extremes = (-math.inf, math.inf) if "float" in self._dtype else limits(self._dtype)
        identity = {"prod": 1, "max": extremes[0], "min": extremes[1]}.get(self._name, 0)
        return Variable(constant(self._emitter.fn, identity, self._dtype, lanes))

    def _add(self, total: Variable[Vec], index: Sequence[Index], axis: int) -> None:
        before = total.value
        (term,) = element(self._x, index, axis, before.lanes)
        total.value = self._combine(before, converted(term, self._dtype))

    def _lines(self, kept: Sequence[Index], axes: Sequence[int]) -> Iterator[list[Index]]:
        for index in positions(self._emitter, self._x.shape, axes):
            yield [*kept[: self._rank], *index[self._rank :]]

    def lane_by_lane(self, kept: Sequence[Index], axis: int, lanes: int | None) -> Vec:
        """The results for so many neighbours along a kept axis."""
        total = self._start(lanes)
        for index in self._lines(kept, self._axes):
            self._add(total, index, axis)
        return total.value

    def across_lanes(self, kept: Sequence[Index]) -> Vec:
        """One result."""
        emitter, x = self._emitter, self._x
        if emitter.is_stale:
            return self._start(None).value
        if self._name == "first":
            return self._first(kept)
        *outer, inner = self._axes
        length = x.shape[inner]
        if not self._rank:
            outer, inner, length = _nest(emitter, x, x)
        lanes, total = _lanes(emitter, inner, x), self._start(None)
        for line in self._lines(kept, outer):
            done: Index = 0
            if lanes and not (isinstance(length, int) and length <= lanes):
                with when(emitter.word(length) >= lanes):
                    in_lanes = self._in_lanes(line, inner, length, lanes)
                    total.value = self._combine(total.value, fold(in_lanes, self._combine))
                done = length & -lanes
            for position in counted(emitter, length, done):
                self._add(total, _with(line, inner, position), inner)
        return total.value

    def _in_lanes(self, line: Sequence[Index], axis: int, length: Index, lanes: int) -> Vec:
        """A register of partial results, from all the whole registers of a line."""
        emitter, total = self._emitter, self._start(lanes)
        done: Index = 0
        if cost_of(self._x) < COSTLY:
            width = _ACCUMULATORS * lanes
            done = length & -width
            with when(emitter.word(done) > 0):
                wide = self._start(width)
                for position in counted(emitter, done, 0, width):
                    self._add(wide, _with(line, axis, position), axis)
                total.value = functools.reduce(self._combine, split(wide.value, lanes))
        for position in counted(emitter, length & -lanes, done, lanes):
            self._add(total, _with(line, axis, position), axis)
        return total.value

    def _first(self, kept: Sequence[Index]) -> Vec:
        """The position of the first true element along the one axis. The last is never passed."""
        emitter, axis = self._emitter, self._rank
        position = Variable(emitter.word(0))

        def is_still_to_come() -> Vec:
            (is_found,) = element(self._x, [*kept[:axis], position.value])
            return ~is_found & (position.value < self._x.shape[axis] - 1)

        with as_long_as(emitter.fn, is_still_to_come):
            position.value += 1
        return position.value
