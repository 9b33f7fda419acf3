"""The kernels of `top_k`: insertion for short rows, and a heap for long ones.

Values are ranked by integer keys, which take care of NaN and of the direction.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import ukernel as uk
from ukernel import vector as v
from ukernel.backends.simd.registration import add_plans
from ukernel.selectors import always
from ukernel.vector import Bool, Int, Planner, Span, Strided, Target, Variable, Vec, View

#: What a heap ranks: a key, and the complement of an index, so that the lower index wins a tie.
#: Where the two fit, they share one word.
_Entry = Sequence[Vec]

# The cost model, in quarter cycles: to compare a vector of 32-bit keys with one of the best so far;
# to gather one element of a strided row; and for each entry of a heap, whose branches are often
# mispredicted. A heap that holds most of its row replaces few entries.
_COST_TO_INSERT = 6
_COST_TO_GATHER = 8
_COST_OF_AN_ENTRY = 700
_COST_OF_AN_ENTRY_THAT_STAYS = 300
# Threads share a single row only if each one's part is this many times as long as k.
_MIN_PART_OVER_K = 16
# Threads share insertion only if each gets this many vectors of rows.
_MIN_VECTORS_PER_THREAD = 4


def _key(x: Vec, largest: bool) -> Vec:
    """Return an int32 or int64 that is higher for a better value."""
    signed = "int64" if x.dtype.endswith("64") else "int32"
    highest = 2 ** (63 if signed == "int64" else 31) - 1
    if x.is_float:
        x = x if signed == "int64" else x.to("float32")
        magnitude = v.where(v.isnan(x), highest, abs(x).view(signed))
        key = v.where(x < 0, -magnitude, magnitude)
    else:
        key = x.wrap(signed) ^ (~highest if x.dtype == f"u{signed}" else 0)
    return key if largest else ~key


def _threshold(key_at: Callable[[Vec | int], Vec], length: Vec | int, k: Vec | int) -> Vec:
    """Return a key that k values reach: the lowest of the last k, which is high if values rise."""
    lowest = Variable(key_at(length - 1))
    for i in v.loop(length - k, length):
        lowest.value = v.at_most(lowest.value, key_at(i))
    return lowest.value


@v.routine
def by_insertion(
    x: View, values: View, indices: View, keys: View, places: View, *, largest: bool, target: Target
) -> None:
    """Rank short rows, given as (n, rows), with one row in each lane.

    Each element sinks through the best so far, whose `keys` and `places` are in order.
    """
    lanes, k = target.lanes("int32"), values.shape[0]
    keys, places = (best.reshaped(k + 1, lanes) for best in (keys, places))
    all_lanes = Span(0, lanes)
    for rows in v.over(x.shape[1], lanes):
        threshold = _threshold(lambda i: _key(x[i, rows], largest), x.shape[0], k)  # noqa: B023 (traced at once)
        for i in v.loop(x.shape[0]):
            new, filled = _key(x[i, rows], largest), v.at_most(i, k)
            may_stay = rows.filled((new > keys[k - 1, all_lanes]) & (new >= threshold), False)
            with v.when((i < k) | v.any_lane(may_stay)):
                key, place = Variable(new), Variable(i.wrap("int32").spread(lanes))
                for j in v.loop(filled):
                    beats = new > keys[j, all_lanes]
                    for best, moving in ((keys, key), (places, place)):
                        old = best[j, all_lanes]
                        best[j, all_lanes] = v.where(beats, moving.value, old)
                        moving.value = v.where(beats, old, moving.value)
                keys[filled, all_lanes], places[filled, all_lanes] = key.value, place.value
        for j in v.loop(k):
            for lane in range(lanes) if rows.count is None else v.loop(rows.count):
                row, index = rows.start + lane, places[j, lane]
                values[j, row], indices[j, row] = x[index, row], index


class _Heap:
    """The best entries so far, with the worst of them on top."""

    def __init__(self, words: View, is_packed: bool) -> None:
        self._words, self._is_packed = words, is_packed

    def entry(self, key: Vec, index: Vec) -> _Entry:
        key = key.wrap("int64")
        return [(key << 32) | (~index & 0xFFFFFFFF)] if self._is_packed else [key, ~index]

    def top(self) -> tuple[Vec, Vec]:
        """Return the worst entry's key and index."""
        words = self[0]
        if self._is_packed:
            return words[0] >> 32, ~words[0] & 0xFFFFFFFF
        return words[0], ~words[1]

    def __getitem__(self, place: Vec | int) -> _Entry:
        return [self._words[word, place] for word in range(1 if self._is_packed else 2)]

    def __setitem__(self, place: Vec, entry: _Entry) -> None:
        for word, value in enumerate(entry):
            self._words[word, place] = value

    def sink(self, entry: _Entry, start: Vec, size: Vec) -> None:
        """Replace the entry at `start`, and sift the new one down to where it belongs."""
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
    if len(a) == 1:
        return a[0] < b[0]
    return (a[0] < b[0]) | ((a[0] == b[0]) & (a[1] < b[1]))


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
    """Rank long rows, in which few vectors have anything better than the k-th so far.

    `origins` is the index of x's first element in the caller's row, or lists that of each element.
    """
    heap, top = _Heap(words, is_packed), v.constant(0, "int64")
    k = top + values.shape[1]
    for row in v.loop(x.shape[0]):
        keys = x[row].loading(lambda value: _key(value, largest))
        threshold = _threshold(keys.__getitem__, x.shape[1], k)
        for i in v.loop(k):
            heap.sink(heap.entry(keys[i], i), k - 1 - i, k)
        for span in v.over(x.shape[1] - k, 2 * target.lanes("int32")):
            these = keys[span + k]
            beats = (these > heap.top()[0].wrap(these.dtype)) & (these >= threshold)
            beats = span.filled(beats, False)
            with v.when(v.any_lane(beats), rarely=True):
                pending = Variable(v.mask_bits(beats))
                with v.as_long_as(lambda: pending.value != 0):  # noqa: B023 (traced at once)
                    i = k + span.start + v.lowest_bit(pending.value)
                    with v.when(keys[i].wrap("int64") > heap.top()[0]):
                        heap.sink(heap.entry(keys[i], i), top, k)
                    pending.value &= pending.value - 1
        for taken in v.loop(k):
            last, index = k - 1 - taken, heap.top()[1]
            values[row, last] = x[row, index]
            indices[row, last] = origins[index] if isinstance(origins, View) else origins + index
            heap.sink(heap[last], top, last)


@dataclass(frozen=True)
class _Plan:
    """The plan of `top_k`, on (batch..., n) and two outputs of (batch..., k)."""

    largest: bool

    def __call__(self, planner: Planner, x: Strided, values: Strided, indices: Strided) -> None:
        arrays = x, values, indices
        n, k, rows = x.shape[-1], values.shape[-1], math.prod(x.shape[:-1])
        nanoseconds = rows * (n // 8 + 50 * k)  # to scan a row, and to fill and sort a heap
        has_few_rows = planner.threads > 1 and rows < planner.threads
        shares_a_row: Bool = False
        if v.maybe(has_few_rows):
            is_long = n >= _MIN_PART_OVER_K * k * planner.threads
            shares_a_row = has_few_rows & is_long & planner.is_worth_sharing(nanoseconds)
        strategies = [
            (self._by_shared_heaps, shares_a_row),
            (self._by_insertion, _is_cheaper_to_insert(planner.target, x, k, rows)),
            (self._by_heaps, True),
        ]
        for strategy in planner.first_of(strategies):
            strategy(planner, arrays, nanoseconds)

    def _by_insertion(self, planner: Planner, arrays: Sequence[Strided], nanoseconds: Int) -> None:
        x, values, _ = arrays
        lanes, k = planner.target.lanes("int32"), values.shape[-1]
        min_rows = _MIN_VECTORS_PER_THREAD * lanes * planner.threads
        nanoseconds = v.select(math.prod(x.shape[:-1]) >= min_rows, nanoseconds, 0)
        for batch in planner.batches(*arrays, nanoseconds=nanoseconds):
            keys = planner.workspace("int64" if x.itemsize == 8 else "int32", (k + 1) * lanes)
            places = planner.workspace("int32", (k + 1) * lanes)
            transposed = (each.with_axes([1, 0]) for each in batch)
            by_insertion(planner, *transposed, keys, places, largest=self.largest)

    def _by_heaps(self, planner: Planner, arrays: Sequence[Strided], nanoseconds: Int) -> None:
        for batch in planner.batches(*arrays, nanoseconds=nanoseconds):
            self._call_heap(planner, *batch, origins=0, length=arrays[0].shape[-1])

    def _by_shared_heaps(
        self, planner: Planner, arrays: Sequence[Strided], nanoseconds: Int
    ) -> None:
        """For each row, threads find the best of its parts, and then the best of those is found."""
        n, k, parts = arrays[0].shape[-1], arrays[1].shape[-1], planner.threads
        best = planner.workspace(arrays[0].dtype.name, 1, parts * k)
        origins = planner.workspace("int64", 1, parts * k)
        for batch in planner.batches(*arrays):
            for row in planner.repeat(batch[0].shape[0]):
                x, values, indices = (each.sliced(0, row, 1) for each in batch)
                for part in planner.repeat(parts, shared=True):
                    first, stop = part * n // parts, (part + 1) * n // parts
                    own = x.sliced(1, first, stop - first)
                    results = best.sliced(1, part * k, k), origins.sliced(1, part * k, k)
                    self._call_heap(planner, own, *results, origins=first, length=n)
                self._call_heap(planner, best, values, indices, origins=origins.at(0, 0), length=n)

    def _call_heap(
        self,
        planner: Planner,
        x: Strided,
        values: Strided,
        indices: Strided,
        *,
        origins: Strided | Int,
        length: Int,
    ) -> None:
        """Rank the rows of x, which come from rows of this `length`."""
        words = planner.workspace("int64", 2, values.shape[-1])
        # An open stride is that of a contiguous row if the later axes have one place.
        is_contiguous = x.strides[-1] == x.itemsize if v.is_open(x.strides[-1]) else False
        for is_packed in planner.cases(x.itemsize < 8 and length < 2**32):
            for has_unit_stride in planner.cases(is_contiguous):
                given = replace(x, strides=(x.strides[0], x.itemsize)) if has_unit_stride else x
                arguments = given, values, indices, words, origins
                by_heap(planner, *arguments, largest=self.largest, is_packed=is_packed)


def _is_cheaper_to_insert(target: Target, x: Strided, k: Int, rows: Int) -> Bool:
    """Compare the costs for one row. Insertion has int32 places, so its rows must be shorter."""
    n, key_words = x.shape[-1], 2 if x.itemsize == 8 else 1
    vectors = rows // target.lanes("int32") + 1
    to_insert = n * (k + 2) * (_COST_TO_INSERT * key_words) * vectors // (rows + 1)
    to_scan = n * v.select(x.strides[-1] == x.itemsize, 1, _COST_TO_GATHER)
    to_sort = k * v.select(n > 2 * k, _COST_OF_AN_ENTRY, _COST_OF_AN_ENTRY_THAT_STAYS)
    return (to_insert <= to_scan + to_sort) & (n < 2**31)


def _prepare(problem: uk.Problem, target: Target) -> _Plan:
    return _Plan(problem.params["largest"])


def register(registry: uk.Registry) -> None:
    add_plans(registry, uk.top_k, "top_k", always(), _prepare)
