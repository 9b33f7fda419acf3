"""Subscripts: elements, views and gathers, and stores to each of them.

Every index and shape is checked before the first element is stored.
"""

import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np

from ukernel.codegen.control import Variable, when
from ukernel.codegen.memory import Index, choose
from ukernel.codegen.operations import at_least, at_most
from ukernel.codegen.spans import is_known
from ukernel.codegen.values import Vec, where
from ukernel.fusion.loops import scalars
from ukernel.fusion.loops.arrays import kernels, masks, steps
from ukernel.fusion.loops.emitter import Emitter
from ukernel.fusion.loops.values import (
    ANY_BUFFER,
    MAX_RANK,
    NONE,
    AnyArray,
    ArrayView,
    LoopValue,
    Numeric,
    Opaque,
    Scalar,
    SliceOf,
    Unsupported,
    arrays_within,
    is_none,
    is_same,
    long_axes,
    normal_order,
    part_dtype,
    with_rank,
)

#: What is between the brackets, entry by entry.
Key: TypeAlias = Sequence[LoopValue | SliceOf]

EVERYTHING = SliceOf(NONE, NONE, NONE)


def checked_index(emitter: Emitter, index: Scalar, length: Index) -> Index:
    """An index that is in range, counted from the start."""
    if isinstance(index.known, int) and isinstance(length, int):
        emitter.guard(-length <= index.known < length, "an index that is out of range")
        return index.known % length
    limit = emitter.word(length).view("uint64")
    hoisted = emitter.hoisted
    if index.low >= 0 and hoisted and hoisted.take_bounds(index.vec, limit):
        return index.vec
    if index.low >= 0 or index.high < 0 or (hoisted and hoisted.is_invariant(index.vec)):
        position = index.vec
        if index.low < 0:
            position = where(position < 0, position + length, position)
        emitter.guard(position.view("uint64") < limit)
        return position
    key = index.vec.ref, limit.ref
    if (known := emitter.recall(key)) is None:
        # Negative indices are rare, and a branch costs the others less than a choice would.
        result = Variable(index.vec)
        with when(index.vec.view("uint64") >= limit, rarely=True), emitter.scope():
            result.value = wrapped = index.vec + length
            emitter.guard(wrapped.view("uint64") < limit)
        known = emitter.memo[key] = result.value
    return known  # type: ignore[no-any-return]


def _smaller(a: Index, b: Index) -> Index:
    if isinstance(a, Vec):
        return at_most(a, b)
    return at_most(b, a) if isinstance(b, Vec) else min(a, b)


def _larger(a: Index, b: int) -> Index:
    return at_least(a, b) if isinstance(a, Vec) else max(a, b)


def _clipped(bound: Scalar, length: Index, lowest: int) -> Index:
    """A slice's bound, from `lowest`, which is 0 or −1, to that beyond the length."""
    value: Index = bound.known if isinstance(bound.known, int) else bound.vec
    highest = length + lowest if lowest else length
    if is_known(value, 0) and not lowest:
        return 0
    if bound.low >= 0:
        return _smaller(value, highest)
    from_the_end = _larger(value + length, lowest)
    if bound.high < 0:
        return from_the_end
    return where(bound.vec < 0, from_the_end, _smaller(value, highest))


def _sliced(emitter: Emitter, entry: SliceOf, length: Index) -> tuple[Index, Index, Index]:
    """The first position, the number of elements and the step."""
    start, stop, by = (None if is_none(x) else scalars.as_index(emitter, x) for x in entry)
    step: Index = 1 if by is None else by.known if isinstance(by.known, int) else by.vec
    is_backwards = isinstance(step, int) and step < 0
    emitter.guard(is_backwards or step > 0, "a slice's step of 0")
    lowest = -1 if is_backwards else 0
    ends = (length - 1, -1) if is_backwards else (0, length)
    first, last = (
        end if bound is None else _clipped(bound, length, lowest)
        for bound, end in zip((start, stop), ends, strict=True)
    )
    span = last if is_known(first, 0) and not is_backwards else None
    if span is None:
        span = _larger(first - last if is_backwards else last - first, 0)
    distance = -step if is_backwards else step
    count = span if is_known(distance, 1) else (emitter.word(span) - 1) // distance + 1
    if is_known(step, 1) and _is_one_long(start, stop) and isinstance(count, Vec):
        emitter.guard(count == 1)  # so that it can be broadcast
        count = 1
    return first, count, step


def _is_one_long(start: Scalar | None, stop: Scalar | None) -> bool:
    """Whether a slice is written as `:1`, `-1:` or `k : k + 1`."""
    if start is None or stop is None:
        return (start is not None and start.known == -1) or (stop is not None and stop.known == 1)
    if isinstance(start.known, int):
        return stop.known == start.known + 1 != 0
    return is_same(start.vec + 1, stop.vec)


def _one_for_each_axis(key: Key, rank: int) -> list[LoopValue | SliceOf]:
    """The entries, with whole slices for an ellipsis and for the axes that are not named."""
    dots = [k for k, x in enumerate(key) if isinstance(x, Opaque) and x.sample is Ellipsis]
    missing = rank - sum(not is_none(x) for x in key) + len(dots)
    if missing < 0 or len(dots) > 1:
        raise Unsupported("too many indices")
    place = dots[0] if dots else len(key)
    return [*key[:place], *[EVERYTHING] * missing, *key[place + 1 :]]


def view(emitter: Emitter, x: ArrayView, key: Key) -> ArrayView:
    """Basic indexing. With an integer for every axis, the view has none."""
    data, axes = x.data, iter(range(len(x.shape)))
    sizes: list[tuple[Index, Index]] = []
    new_axes: dict[int, int] = {}
    cuts: dict[int, str] = {}
    for entry in _one_for_each_axis(key, len(x.shape)):
        if is_none(entry):
            sizes.append((1, 0))
            continue
        axis = next(axes)
        length, stride = x.shape[axis], x.strides[axis]
        if isinstance(entry, SliceOf):
            first, count, step = _sliced(emitter, entry, length)
            new_axes[axis] = len(sizes)
            sizes.append((count, stride if is_known(step, 1) else stride * step))
            is_whole = all(map(is_none, entry))
            cuts[axis] = "whole" if is_whole else "range" if is_known(step, 1) else "stepped"
        else:
            first = checked_index(emitter, scalars.as_index(emitter, entry), length)
        if not (is_known(first, 0) or is_known(stride, 0)):
            data += first * stride
    if len(sizes) > MAX_RANK:
        raise Unsupported(f"an array of {len(sizes)} axes")
    shape, strides = tuple(n for n, _ in sizes), tuple(stride for _, stride in sizes)
    order = normal_order([new_axes[axis] for axis in x.order if axis in new_axes], shape)
    is_dense = x.is_dense and _leaves_no_gaps([cuts.get(axis, "index") for axis in long_axes(x)])
    return replace(
        x, data=data, shape=shape, strides=strides, order=order, is_dense=is_dense, is_view=1
    )


def _leaves_no_gaps(cuts: Sequence[str]) -> bool:
    """From the slowest axis: any indices, at most one range, and then whole axes."""
    first = next((k for k, cut in enumerate(cuts) if cut != "index"), len(cuts))
    return "stepped" not in cuts and all(cut == "whole" for cut in cuts[first + 1 :])


def _is_advanced(key: Key) -> bool:
    return any(isinstance(entry, AnyArray) for entry in key)


def _has_an_ellipsis(key: Key) -> bool:
    return any(isinstance(entry, Opaque) and entry.sample is Ellipsis for entry in key)


def get_item(
    emitter: Emitter, x: ArrayView, key: Key, was_just_stored: bool = False
) -> Scalar | ArrayView:
    """`x[key]`. That an element `was_just_stored` is only a guess."""
    if mask := masks.whole_mask(emitter, x, key):
        return masks.selected(emitter, x, mask)
    if _is_advanced(key):
        selection = _Selection(emitter, x, key)
        out = emitter.allocate(x.dtype, selection.shape, selection.order)
        for chosen, index in selection.items():
            _copy(emitter, selection.part_of(out, index), chosen)
        # NumPy puts the axes of the indices first, and gives a transposed view if they are not.
        return replace(out, is_view=1) if selection.order[0] else out
    result = view(emitter, x, key)
    if not result.shape and _has_an_ellipsis(key):
        raise Unsupported("an array of no axes")
    if was_just_stored and emitter.last_store and not result.shape and x.dtype.kind in "iuf":
        return Scalar(x.dtype.type, (emitter.last_store.load(result.data, part_dtype(x.dtype)),))
    return result if result.shape else Scalar(x.dtype.type, kernels.element(result, []))


def _copy(emitter: Emitter, out: ArrayView, x: Numeric) -> None:
    if out.shape:
        kernels.fill(emitter, out, x)
    else:
        kernels.set_element(out, [], kernels.element(x, []))


def _fitted(emitter: Emitter, value: LoopValue, target: ArrayView, shape: Sequence[Index]) -> Any:
    """A value in the dtype of the array that it is stored to, checked against a shape."""
    if not isinstance(value, AnyArray):
        return scalars.converted_scalar(emitter, value, target.dtype)
    if len(value.shape) > len(shape):
        raise Unsupported("a store of an array with too many axes")
    for size, wanted in zip(reversed(value.shape), reversed(shape), strict=False):
        if not is_known(size, 1):
            emitter.equal_sizes(size, wanted)
    return with_rank(steps.as_dtype(emitter, value, target.dtype), len(shape))


def set_item(emitter: Emitter, x: ArrayView, key: Key, value: LoopValue) -> None:
    """`x[key] = value`."""
    if not _is_advanced(key):
        assign(emitter, view(emitter, x, key), value)
    elif mask := masks.whole_mask(emitter, x, key):
        _set_where(emitter, x, mask, value)
    else:
        scatter(emitter, x, key, value, None)


def assign(emitter: Emitter, out: ArrayView, value: LoopValue) -> None:
    """`out[...] = value`, as if the value were computed first."""
    x = _fitted(emitter, value, out, out.shape)
    emitter.count_of(out.shape)
    hazards = [y for y in arrays_within(x) if _may_overlap(emitter, out, y)]
    clashes = [_extents_meet(out, y) for y in hazards if not _is_in_step(out, y)]
    if not clashes:
        emitter.before_store(out)
        _copy(emitter, out, x)
        if emitter.last_store and not out.shape and out.dtype.kind in "iuf":
            emitter.last_store.note(out.data, x.vec)
        return
    clash = functools.reduce(operator.or_, clashes)
    if isinstance(value, ArrayView) and len(out.shape) == 1:
        # NumPy makes no copy of an overlapping vector, which shows if the strides differ.
        mine, its = emitter.word(out.strides[0]), emitter.word(value.strides[0])
        is_alike = (mine == its) & (value.dtype == out.dtype)
        emitter.guard(~clash | is_alike | (mine ^ its < 0))
    spare = emitter.allocate(out.dtype, out.shape, out.order)
    pairs = zip(spare.strides, out.strides, strict=True)
    strides = tuple(b if is_same(a, b) else where(clash, emitter.word(a), b) for a, b in pairs)
    emitter.before_store(out)
    kernels.fill(
        emitter, replace(out, data=choose(clash, spare.data, out.data), strides=strides), x
    )
    with when(clash), emitter.scope():
        kernels.fill(emitter, out, spare)


def _may_overlap(emitter: Emitter, a: ArrayView, b: ArrayView) -> bool:
    def may_be_one(first: str, second: str) -> bool:
        in_pool = [name.startswith(ANY_BUFFER) for name in (first, second)]
        if any(in_pool):
            return all(in_pool) and (first == second or ANY_BUFFER in (first, second))
        return emitter.inputs.may_overlap(first, second)

    return any(
        may_be_one(first, second) for first in sorted(a.memory) for second in sorted(b.memory)
    )


def _is_in_step(out: ArrayView, x: ArrayView) -> bool:
    """Whether each element of `x` is read only for the store to that very element."""
    pairs = zip((out.data, *out.strides), (x.data, *x.strides), strict=True)
    is_alike = out.dtype == x.dtype and long_axes(out) == long_axes(x)
    return is_alike and all(is_same(a, b) for a, b in pairs)


def extent(x: ArrayView) -> tuple[Vec, Vec]:
    """The addresses at which an array's bytes start and end, if it has any."""
    low, high = x.data.number(), x.data.number() + x.dtype.itemsize
    for size, stride in zip(x.shape, x.strides, strict=True):
        reach = (size - 1) * stride
        low, high = low + _smaller(reach, 0), high + _larger(reach, 0)
    return low, high


def _extents_meet(a: ArrayView, b: ArrayView) -> Vec:
    (a_low, a_high), (b_low, b_high) = extent(a), extent(b)
    return (a_low < b_high) & (b_low < a_high)


def _set_where(emitter: Emitter, x: ArrayView, given: AnyArray, value: LoopValue) -> None:
    """A store under a mask that has all the axes. The other elements are not written."""
    mask = kernels.copy_of(emitter, given, x.order)
    if isinstance(value, AnyArray):
        total = masks.count(emitter, mask)
        values = _apart_from(emitter, x, _fitted(emitter, value, x, [total]))
        masks.expand(emitter, x, mask, kernels.materialized(emitter, values), total)
    else:
        masks.fill(emitter, x, mask, scalars.converted_scalar(emitter, value, x.dtype))


def _apart_from(emitter: Emitter, x: ArrayView, y: Any) -> Any:
    """A value that no store to `x` can change."""
    is_at_risk = any(_may_overlap(emitter, x, each) for each in arrays_within(y))
    return kernels.copy_of(emitter, y, y.order) if is_at_risk else y


def scatter(
    emitter: Emitter, x: ArrayView, key: Key, value: LoopValue, ufunc: np.ufunc | None
) -> None:
    """A store through arrays of indices; or with a ufunc, `ufunc.at(x, key, value)`."""
    apart = functools.partial(_apart_from, emitter, x)
    selection = _Selection(emitter, x, key, apart)
    fitted = apart(_fitted(emitter, value, x, selection.shape))
    fitted = kernels.materialized(emitter, fitted)
    for _ in selection.items():
        pass  # which checks every index
    emitter.before_store(x)
    for chosen, index in selection.items(are_checked=True):
        new = fitted if isinstance(fitted, Scalar) else selection.part_of(fitted, index)
        if ufunc is not None:
            old, new = (
                y
                if isinstance(y, Scalar) or y.shape
                else Scalar(x.dtype.type, kernels.element(y, []))
                for y in (chosen, new)
            )
            new = steps.step(emitter, ufunc, old, new)
        _copy(emitter, chosen, new)


class _Selection:
    """Advanced indexing, where the arrays of indices, and any integers, are next to each other.

    `shape` and `order` are those of `x[key]`. `protect` is applied to each array of indices.
    """

    def __init__(
        self, emitter: Emitter, x: ArrayView, key: Key, protect: Callable[[Any], Any] = lambda y: y
    ) -> None:
        self._emitter = emitter
        entries = _one_for_each_axis(self._without_masks(x, key), len(x.shape))
        advanced = [k for k, entry in enumerate(entries) if not isinstance(entry, SliceOf)]
        if (
            any(map(is_none, key))
            or _has_an_ellipsis(key)
            or advanced[-1] - advanced[0] >= len(advanced)
        ):
            raise Unsupported("arrays of indices with a slice, None or ... among them")
        arrays = [entry for entry in entries if isinstance(entry, AnyArray)]
        for each in arrays:
            if each.dtype.kind not in "iu" or each.dtype == np.uint64:
                raise Unsupported(f"an array of {each.dtype} as an index")
            if list(each.order) != sorted(each.order):
                raise Unsupported("an array of indices that is not in C order")
        self._index_shape = steps.broadcast_shape(emitter, [each.shape for each in arrays])
        self._indices = [with_rank(protect(each), len(self._index_shape)) for each in arrays]
        self._source = view(
            emitter, x, [EVERYTHING if isinstance(y, AnyArray) else y for y in entries]
        )
        self._first = first = advanced[0]
        self._axes = range(first, first + len(arrays))

        rest = _without_axes(self._source, self._axes, [0] * len(arrays))
        self.shape = (*rest.shape[:first], *self._index_shape, *rest.shape[first:])
        self._new_axes = range(first, first + len(self._index_shape))
        moved = (axis if axis < first else axis + len(self._new_axes) for axis in rest.order)
        self.order = (*self._new_axes, *moved)
        emitter.count_of(rest.shape)
        emitter.charge(emitter.count_of(self.shape) + emitter.count_of(self._index_shape))

    def _without_masks(self, x: ArrayView, key: Key) -> Key:
        entries: list[LoopValue | SliceOf] = []
        for entry in key:
            if not (isinstance(entry, AnyArray) and entry.dtype.kind == "b"):
                entries.append(entry)
                continue
            for sizes in zip(entry.shape, x.shape[len(entries) :], strict=False):
                self._emitter.equal_sizes(*sizes)
            entries += masks.nonzero(self._emitter, entry)
        return entries

    def items(self, are_checked: bool = False) -> Iterator[tuple[ArrayView, list[Index]]]:
        """A loop over the indices: the part of the array that each picks, and where that is."""
        emitter, shape = self._emitter, self._index_shape
        for index in kernels.positions(emitter, shape, range(len(shape))):
            picked: list[Index] = []
            for axis, indices in zip(self._axes, self._indices, strict=True):
                position = kernels.element(indices, index)[0].wrap("int64")
                length = self._source.shape[axis]
                if are_checked:
                    # Whatever another thread has done to the indices since, they stay in range.
                    position = where(position < 0, position + length, position).view("uint64")
                    picked.append(
                        at_most(position, emitter.word(length - 1).view("uint64")).view("int64")
                    )
                else:
                    picked.append(checked_index(emitter, Scalar(int, (position,)), length))
            yield _without_axes(self._source, self._axes, picked), index

    def part_of(self, whole: ArrayView, index: Sequence[Index]) -> ArrayView:
        """The part of an array of the selection's shape that goes with one position."""
        return _without_axes(whole, self._new_axes, index)


def _without_axes(x: ArrayView, axes: range, positions: Sequence[Index]) -> ArrayView:
    """The view at some positions along neighbouring axes, which are known to be in range."""
    index = [*[0] * axes.start, *positions, *[0] * (len(x.shape) - axes.stop)]
    kept = [axis for axis in range(len(x.shape)) if axis not in axes]
    return replace(
        x,
        data=x.address(index),
        shape=tuple(x.shape[axis] for axis in kept),
        strides=tuple(x.strides[axis] for axis in kept),
        order=tuple(kept.index(axis) for axis in x.order if axis in kept),
        is_dense=False,
    )
