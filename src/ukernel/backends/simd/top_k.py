"""`top_k`. Values are ranked by integer keys, which take care of NaN and of the direction."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import ukernel as uk
from ukernel import vector as v
from ukernel.backends.simd.registration import add_plans
from ukernel.selectors import always
from ukernel.vector import Planner, Span, Strided, Target, Variable, Vec, View

#: What is ranked: a key, and the complement of an index. Where the two fit, they share a word.
_Entry = Sequence[Vec]


def _key(x: Vec, largest: bool) -> Vec:
    """An int32 or int64 that is higher for a better value."""
    signed = "int64" if x.dtype.endswith("64") else "int32"
    highest = 2 ** (63 if signed == "int64" else 31) - 1
    if x.is_float:
        x = x if signed == "int64" else x.to("float32")
        magnitude = v.where(v.isnan(x), highest, abs(x).view(signed))
        key = v.where(x < 0, -magnitude, magnitude)
    else:
        key = x.wrap(signed) ^ (~highest if x.dtype == f"u{signed}" else 0)
    return key if largest else ~key


def _floor(key_at: Callable[[Any], Vec], length: Any, k: Any) -> Vec:
    """A key that k values reach: the least of the last k, which spares much if values rise."""
    least = Variable(key_at(length - 1))
    for i in v.loop(length - k, length):
        least.value = v.at_most(least.value, key_at(i))
    return least.value


@v.routine
def by_insertion(
    x: View, values: View, indices: View, keys: View, places: View, *, largest: bool, target: Target
) -> None:
    """Short rows, one to a lane, as (n, rows). Each element sinks through the best so far."""
    lanes, k = target.lanes("int32"), values.shape[0]
    keys, places = (held.reshaped(k + 1, lanes) for held in (keys, places))
    all_lanes = Span(0, lanes)
    for rows in v.over(x.shape[1], lanes):
        floor = _floor(lambda i: _key(x[i, rows], largest), x.shape[0], k)  # noqa: B023 (traced at once)
        for i in v.loop(x.shape[0]):
            new, filled = _key(x[i, rows], largest), v.at_most(i, k)
            may_stay = rows.filled((new > keys[k - 1, all_lanes]) & (new >= floor), False)
            with v.when((i < k) | v.any_lane(may_stay)):
                key, place = Variable(new), Variable(i.wrap("int32").spread(lanes))
                for j in v.loop(filled):
                    beats = new > keys[j, all_lanes]
                    for held, moving in ((keys, key), (places, place)):
                        old = held[j, all_lanes]
                        held[j, all_lanes] = v.where(beats, moving.value, old)
                        moving.value = v.where(beats, old, moving.value)
                keys[filled, all_lanes], places[filled, all_lanes] = key.value, place.value
        for j in v.loop(k):
            for lane in v.loop(lanes if rows.count is None else rows.count):
                row, index = rows.start + lane, places[j, lane]
                values[j, row], indices[j, row] = x[index, row], index


class _Heap:
    """The best entries so far, with the worst of them on top."""

    def __init__(self, words: View, is_packed: bool) -> None:
        self._words, self._is_packed = words, is_packed

    def entry(self, key: Vec, index: Vec) -> _Entry:
        key = key.wrap("int64")
        return [key << 32 | ~index & 0xFFFFFFFF] if self._is_packed else [key, ~index]

    def top(self) -> tuple[Vec, Vec]:
        """The worst entry's key and index."""
        words = self[0]
        return (
            (words[0] >> 32, ~words[0] & 0xFFFFFFFF) if self._is_packed else (words[0], ~words[1])
        )

    def __getitem__(self, place: Vec | int) -> _Entry:
        return [self._words[word, place] for word in range(1 if self._is_packed else 2)]

    def __setitem__(self, place: Vec, entry: _Entry) -> None:
        for word, value in enumerate(entry):
            self._words[word, place] = value

    def sink(self, entry: _Entry, start: Vec, size: Vec) -> None:
        """Put an entry in place of the one at `start`, and then as low as it belongs."""
        place, end = Variable(start), Variable(size)
        with v.as_long_as(lambda: 2 * place.value + 1 < end.value):
            left = 2 * place.value + 1
            right = v.at_most(left + 1, size - 1)
            child = v.where(_is_worse(self[right], self[left]), right, left)
            rises = _is_worse(self[child], entry)
            with v.when(rises):
                self[place.value], place.value = self[child], child
            with v.when(~rises):
                end.value = v.constant(0, "int64")
        self[place.value] = entry


def _is_worse(a: _Entry, b: _Entry) -> Vec:
    return a[0] < b[0] if len(a) == 1 else (a[0] < b[0]) | (a[0] == b[0]) & (a[1] < b[1])


@v.routine
def by_heap(
    x: View,
    values: View,
    indices: View,
    words: View,
    origins: View | Vec,
    *,
    largest: bool,
    is_packed: bool,
    target: Target,
) -> None:
    """Long rows, in which few vectors have anything better than the k-th so far.

    `origins` is the index of a row's first element, or has that of each.
    """
    heap, top = _Heap(words, is_packed), v.constant(0, "int64")
    k = top + values.shape[1]
    for row in v.loop(x.shape[0]):
        keys = x[row].loading(lambda value: _key(value, largest))
        floor = _floor(keys.__getitem__, x.shape[1], k)
        for i in v.loop(k):
            heap.sink(heap.entry(keys[i], i), k - 1 - i, k)
        for span in v.over(x.shape[1] - k, 2 * target.lanes("int32")):
            these = keys[span + k]
            beats = (these > heap.top()[0].wrap(these.dtype)) & (these >= floor)
            beats = span.filled(beats, False)
            with v.when(v.any_lane(beats), rarely=True):
                left = Variable(v.mask_bits(beats))
                with v.as_long_as(lambda: left.value != 0):  # noqa: B023 (traced at once)
                    i = k + span.start + v.lowest_bit(left.value)
                    with v.when(keys[i].wrap("int64") > heap.top()[0]):
                        heap.sink(heap.entry(keys[i], i), top, k)
                    left.value &= left.value - 1
        for taken in v.loop(k):
            last, index = k - 1 - taken, heap.top()[1]
            values[row, last] = x[row, index]
            indices[row, last] = origins[index] if isinstance(origins, View) else origins + index
            heap.sink(heap[last], top, last)


def _prepare(problem: uk.Problem, target: Target) -> Callable[..., None]:
    largest = problem.params["largest"]

    def with_a_heap(planner: Planner, *arrays: Strided, origins: Any, length: Any) -> None:
        is_packed = arrays[0].itemsize < 8 and length < 2**32
        words = planner.workspace("int64", 2, arrays[1].shape[-1])
        by_heap(planner, *arrays, words, origins, largest=largest, is_packed=is_packed)

    def in_parts(planner: Planner, x: Strided, values: Strided, indices: Strided) -> None:
        """One row: threads find the best of each part, and then the best of those is found."""
        n, k, parts = x.shape[1], values.shape[1], planner.threads
        best = planner.workspace(x.dtype.name, 1, parts * k)
        origins = planner.workspace("int64", 1, parts * k)
        for part in planner.repeat(parts, shared=True):
            first, stop = part * n // parts, (part + 1) * n // parts
            own = best.sliced(1, part * k, k), origins.sliced(1, part * k, k)
            with_a_heap(planner, x.sliced(1, first, stop - first), *own, origins=first, length=n)
        with_a_heap(planner, best, values, indices, origins=origins.at(0, 0), length=n)

    def plan(planner: Planner, *arrays: Strided) -> None:
        x, values, _ = arrays
        n, k, rows = x.shape[-1], values.shape[-1], math.prod(x.shape[:-1])
        time = rows * (n // 8 + 50 * k)
        if (
            rows < planner.threads
            and n >= 16 * k * planner.threads
            and planner.is_worth_sharing(time)
        ):
            for batch in planner.batches(*arrays):
                for row in planner.repeat(batch[0].shape[0]):
                    in_parts(planner, *(each.sliced(0, row, 1) for each in batch))
            return
        # In quarter cycles. A heap pays for branches that go astray, and for any stride.
        is_strided, lanes = x.strides[-1] != x.itemsize, target.lanes("int32")
        wide = 2 if x.itemsize == 8 else 1
        to_insert = n * (k + 2) * (6 * wide) * (rows // lanes + 1) // (rows + 1)
        to_heap = n * (8 if is_strided else 1) + k * (700 if n > 2 * k else 300)
        keys_dtype = f"int{32 * wide}"
        inserts = to_insert <= to_heap and n < 2**31
        fills_its_lanes = not inserts or rows >= 4 * lanes * planner.threads
        for batch in planner.batches(*arrays, nanoseconds=time if fills_its_lanes else 0):
            if inserts:
                room = [planner.workspace(name, (k + 1) * lanes) for name in (keys_dtype, "int32")]
                turned = (each.with_axes([1, 0]) for each in batch)
                by_insertion(planner, *turned, *room, largest=largest)
            else:
                with_a_heap(planner, *batch, origins=0, length=n)

    return plan


def register(registry: uk.Registry) -> None:
    add_plans(registry, uk.top_k, "top_k", always(), _prepare)
