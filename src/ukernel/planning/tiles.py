"""Tiles: how an elementwise plan goes through operands whose axes are short or in another order.

A tile's columns are the output's last axes, as many as make a long row. Its rows run along the
axis on which an input's elements are closest, so that whole cache lines are read and written.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from ukernel.codegen.spans import QUICK_STEPS
from ukernel.codegen.targets import Target
from ukernel.core.sizes import least, most
from ukernel.core.strided import Axis, Strided
from ukernel.planning import moves
from ukernel.planning.batches import moved_by
from ukernel.planning.launch import Launch

_HEIGHT_BYTES, _WIDTH, _AREA = 256, 256, 2048
_CROWDING = 1024  # bytes; rows that are a multiple of this apart evict each other
_SQUARE, _FEWEST_TO_TURN = 16, 4


def _is_packed(k: int, itemsize: int, axes: Sequence[Axis]) -> bool:
    """Whether operand k is contiguous along these axes."""
    return all(
        axis.strides[k] == itemsize * length_of(axes[position + 1 :])
        for position, axis in enumerate(axes)
    )


def length_of(axes: Sequence[Axis]) -> Any:
    """The number of places along these axes."""
    return math.prod(axis.length for axis in axes)


def closest_axis(k: int, axes: Sequence[Axis]) -> Axis:
    """That along which operand k moves least, if it moves."""
    closest: Axis = min(reversed(axes), key=lambda axis: abs(axis.strides[k]) or math.inf)
    return closest


class Tiles:
    """The outputs, from `first_output` on, are contiguous along the last axis.

    `lead` is the input whose memory is followed, and `shortest` the row that the loop wants.
    """

    def __init__(
        self,
        launch: Launch,
        target: Target,
        operands: Sequence[Strided],
        axes: Sequence[Axis],
        first_output: int,
        lead: int,
        shortest: int,
    ) -> None:
        self._launch, self._target, self._lead = launch, target, lead
        self._addresses = [x.address for x in operands]
        self._sizes = sizes = [x.itemsize for x in operands]
        closest, (*outer, last) = closest_axis(lead, axes), axes
        columns = [last]

        def can_join() -> bool:
            outputs = range(first_output, len(sizes))
            return all(outer and _is_packed(k, sizes[k], [outer[-1], *columns]) for k in outputs)

        # Columns take in the axis that would have been the rows, if such a tile were too small.
        while can_join() and length_of(columns) < _WIDTH:
            is_enough = length_of(columns) >= _SQUARE and length_of([outer[-1], *columns]) >= _WIDTH
            if is_enough and (closest is outer[-1] or closest is last):
                break
            columns.insert(0, outer.pop())
        nearby = outer[-1] if outer else Axis(1, (0,) * len(sizes))
        rows = closest if any(axis is closest for axis in outer) else nearby
        #: Whether the loop takes a tile as one row.
        self._is_flat = rows is nearby and can_join() and length_of(columns) < max(shortest, 64)
        self._rows, self._columns, self._unit = rows, columns, length_of(columns[1:])

        most_rows = most(_HEIGHT_BYTES // sizes[lead], _AREA // length_of(columns))
        self._height = _evenly(rows.length, most_rows)
        widest = most(_AREA // self._height, _WIDTH // 2) // self._unit
        self._places = _evenly(columns[0].length, most(widest, 1))
        #: Each axis, and how far a tile reaches along it.
        self._loops = [(axis, 1) for axis in outer if axis is not rows]
        self._loops += [(columns[0], self._places), (rows, self._height)]

    @property
    def can_copy(self) -> bool:
        """Whether an input had better be packed straight into the output than into a buffer."""
        return bool(self._rows.strides[1] % _CROWDING != 0 or self._rows.length == 1)

    def copy(self, is_shared: bool) -> None:
        """Do so. There is one of each."""
        fill = self._filler(0)
        for addresses, shape in self._each(is_shared):
            fill(addresses, shape, self._rows.strides[1])

    def calls(
        self, takes_scalars: bool, is_shared: bool
    ) -> Iterator[tuple[list[Any], Axis, Axis | None]]:
        """For each tile, the loop's addresses, its row and its rows. Inputs are packed for it."""
        launch, largest = self._launch, [self._height, self._places * self._unit]
        axes = [self._rows, *self._columns] if self._is_flat else self._columns
        steps, pitches, fillers, fixed = list(self._sizes), list(self._rows.strides), {}, {}
        repeats = {}  # whether a tile's rows are all the same, so that one is packed
        for k, size in enumerate(self._sizes):
            if takes_scalars and all(axis.strides[k] == 0 for axis in axes):
                steps[k] = 0
            elif not _is_packed(k, size, axes):
                pitches[k] = (largest[1] + (0 if self._is_flat else _SQUARE)) * size
                repeats[k] = self._rows.strides[k] == 0 and not self._is_flat
                fillers[k] = self._filler(k)
                if all(axis.strides[k] == 0 or axis.length <= reach for axis, reach in self._loops):
                    fixed[k] = launch.memory(self._height * pitches[k])
                    fillers.pop(k)([self._addresses[k], fixed[k]], largest, pitches[k])

        between = tuple(0 if repeats.get(k) else pitch for k, pitch in enumerate(pitches))
        for addresses, (height, width) in self._each(is_shared):
            buffers = {k: launch.memory(self._height * pitches[k]) for k in fillers}
            for k, fill in fillers.items():
                fill([addresses[k], buffers[k]], [1 if repeats[k] else height, width], pitches[k])
            given = [(fixed | buffers).get(k, at) for k, at in enumerate(addresses)]
            if self._is_flat:
                yield given, Axis(height * width, (*steps,)), None
            else:
                yield given, Axis(width, (*steps,)), Axis(height, between)

    def _each(self, is_shared: bool) -> Iterator[tuple[list[Any], list[Any]]]:
        """Each tile's addresses and shape, in the order of the lead's memory."""
        loops = self._loops
        order = sorted(range(len(loops)), key=lambda k: -abs(loops[k][0].strides[self._lead]))
        if is_shared:
            longest = max(order, key=lambda k: loops[k][0].length // loops[k][1])
            order.sort(key=lambda k: k != longest)
        nested = _blocks(self._launch, self._addresses, [loops[k] for k in order], is_shared)
        for addresses, counts in nested:
            places, height = (counts[order.index(len(loops) - k)] for k in (2, 1))
            yield addresses, [height, places * self._unit]

    def _filler(self, k: int) -> Callable[..., None]:
        """What copies a tile of operand k to a buffer."""
        launch, target = self._launch, self._target
        size, rows, (cut, *whole) = self._sizes[k], self._rows, self._columns
        is_turned = rows.strides[k] == size and rows.length >= _FEWEST_TO_TURN
        is_turned = is_turned and self._columns[-1].strides[k] != 0
        step = next((n for n in QUICK_STEPS if _is_packed(k, n * size, self._columns)), None)
        offsets = 0
        needs_a_list = bool(whole) if is_turned else not step
        if needs_a_list:
            offsets, count = launch.memory(8 * self._places * self._unit), 1
            for length, strides in reversed([Axis(self._places, cut.strides), *whole]):
                listing = launch.function(moves.copies, target, name="list")
                launch.call(listing, [offsets], [count, length], [strides[k]])
                count *= length
        if is_turned:
            function = launch.function(moves.transposing, target, size, bool(whole))
        else:
            build = (moves.picking, target, size, step) if step else (moves.copies, target)
            function = launch.function(*build, name=f"pick{size}")
        first = (cut if is_turned else rows).strides[k]
        return lambda ends, dims, pitch: launch.call(function, ends, dims, [first, pitch], offsets)


def _evenly(total: Any, longest: Any) -> Any:
    """The length of as few parts as can be. Unless short, it is one of whole squares."""
    parts = (total + (longest - 1)) // longest
    each = (total + (parts - 1)) // parts
    return least(least((each + (_SQUARE - 1)) // _SQUARE * _SQUARE, longest), total)


def _blocks(
    launch: Launch, addresses: Sequence[Any], loops: Sequence[tuple[Axis, Any]], is_shared: bool
) -> Iterator[tuple[list[Any], list[Any]]]:
    """The addresses and the lengths of blocks, for a length along each axis."""
    if not loops:
        yield list(addresses), []
        return
    (axis, length), *inner = loops
    for first, count in launch.blocks(axis.length, length, is_shared):
        for here, counts in _blocks(launch, moved_by(addresses, axis, first), inner, False):
            yield here, [count, *counts]
