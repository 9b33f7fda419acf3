"""Packs some rows, or the same range of elements of each, so that vectors can run along them.

A split row has several axes, and a range of its elements is then a few boxes: the end of a line,
whole lines, the start of a line, and likewise for further axes. `planning.packer` copies each box.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from ukernel.codegen.control import Variable, when
from ukernel.codegen.operations import at_most
from ukernel.codegen.values import Vec
from ukernel.codegen.views import View
from ukernel.core.dtypes import name_of
from ukernel.core.sizes import Bool, Int, least, maybe, most, select, surely
from ukernel.core.strided import Strided
from ukernel.planning.tiling import LONG_ROW, closest_axis
from ukernel.vector.planner import Planner
from ukernel.vector.routines import routine
from ukernel.vector.rowwise.order import LANES
from ukernel.vector.rowwise.work import length_of_row, lies_side_by_side
from ukernel.vector.statements import as_long_as, constant

# A call of the packer costs about as much as copying this many elements.
_MIN_ELEMENTS_PER_CALL = 256


class RowPacker:
    """Copies between one operand of a `Work` and a buffer of `height` contiguous rows.

    The buffer holds whole rows, or with `width`, that many elements of each. An output `unpacks`.
    Like a packer, this is made outside the loops that use it.
    """

    def __init__(
        self, planner: Planner, x: Strided, height: Int, width: Int | None, unpacks: bool
    ) -> None:
        self._planner, self._height, self._is_whole = planner, height, width is None
        x = x.with_axes(range(x.ndim - x.core - 1, x.ndim)).sliced(0, 0, height)
        self._dtype, self._length = x.dtype, length_of_row(x)
        width = self._length if width is None else width
        # Padding keeps the lines that a transposition writes in different sets of the cache.
        self._pitch = width + LANES if lies_side_by_side(x) else width
        #: By the axis of x along which a box is cut.
        self._copiers: dict[int, _BoxCopier] = {}
        if self._is_whole:
            self._copiers[1] = _BoxCopier(planner, x, self._pitch, is_cut=False, unpacks=unpacks)
            return
        for axis in range(1, x.ndim):
            if maybe(math.prod(x.shape[axis + 1 :]) <= width):
                box = _largest_box(x, axis, width)
                copier = _BoxCopier(planner, box, self._pitch, is_cut=True, unpacks=unpacks)
                self._copiers[axis] = copier

    def allocate(self, rows: Int, first: Int = 0) -> Strided:
        """Return a new buffer as whole rows, of which only the elements from `first` on exist."""
        buffer = self._planner.workspace(name_of(self._dtype), self._height, self._pitch)
        address = buffer.address - first * buffer.itemsize
        return replace(buffer, address=address, shape=(rows, self._length), core=1)

    def copy(self, x: Strided, buffer: Strided, first: Int = 0, stop: Int = 0) -> None:
        """Copy the rows of x; or with a `width`, their elements from `first` up to `stop`."""
        planner = self._planner
        rows = 1 if surely(self._height == 1) else x.shape[0]
        if self._is_whole:
            self._copiers[1].copy(x.address, buffer.address, rows, x.shape[1])
            return
        for axis, offset, start, places in self._boxes(x, first, stop):
            for copier in planner.first_of(self._copiers_for(axis)):
                copier.copy(x.address + offset, buffer.at(1, start).address, rows, places)

    def _boxes(self, x: Strided, first: Int, stop: Int) -> Iterator[Sequence[Int]]:
        """Loop over the boxes of a range, giving what `_list_boxes` says of each."""
        if x.core == 1:
            yield 1, first * x.strides[1], first, stop - first
            return
        planner = self._planner
        boxes, count = planner.workspace("int64", 2 * x.core, 4), planner.workspace("int64", 1)
        _list_boxes(planner, boxes, count, x.shape[1:], x.strides[1:], first, stop)
        for number in planner.repeat(planner.read(count)):
            yield [planner.read(boxes.at(0, number).at(0, field)) for field in range(4)]

    def _copiers_for(self, axis: Int) -> Iterator[tuple["_BoxCopier", Bool]]:
        *others, last = self._copiers
        yield from ((self._copiers[other], axis == other) for other in others)
        yield self._copiers[last], True


@routine
def _list_boxes(
    boxes: View, count: View, shape: Sequence[Vec], strides: Sequence[Vec], first: Vec, stop: Vec
) -> None:
    """Cut a range of a split row into boxes, each as large as it can be, and store their count.

    A box is some places on one axis, with all of the axes after it. Its entry has that axis,
    counted from 1; its offset in bytes; its first element; and its number of places.
    """
    number, start = Variable(constant(0, "int64")), Variable(first)
    with as_long_as(lambda: start.value < stop):
        box, element = boxes[number.value], start.value
        offset, slab = constant(0, "int64"), constant(1, "int64")
        for axis in reversed(range(len(shape))):  # the outermost axis that suits is stored last
            index = element // slab % shape[axis]
            offset += index * strides[axis]
            places = at_most((stop - element) // slab, shape[axis] - index)
            with when((element % slab == 0) & (places > 0)):
                box[0], box[3] = axis + 1, places
                start.value = element + places * slab
            slab *= shape[axis]
        box[1], box[2] = offset, element
        number.value += 1
    count[0] = number.value


def _largest_box(x: Strided, axis: int, width: Int) -> Strided:
    """Return (rows, places on this axis, the axes after it), with up to `width` in each row."""
    box = x.with_axes([0, *range(axis, x.ndim)])
    slab = math.prod(box.shape[2:])
    places = most(least(box.shape[1], width // slab), 1)
    # If not even one place fits, no box is copied, and its offsets must take no memory.
    inner = [select(slab <= width, length, 1) for length in box.shape[2:]]
    return replace(box, shape=(box.shape[0], places, *inner))


class _BoxCopier:
    """Copies boxes of (rows, places, further axes), up to the `largest`, to or from a buffer."""

    def __init__(
        self, planner: Planner, largest: Strided, pitch: Int, *, is_cut: bool, unpacks: bool
    ) -> None:
        self._planner, self._largest, self._unpacks = planner, largest, unpacks
        packed = Strided.packed(0, largest.shape, largest.dtype)
        self._packed = replace(packed, strides=(pitch * packed.itemsize, *packed.strides[1:]))
        self._axis = _axis_of_tile_rows(largest)
        tile = largest.with_axes(range(self._axis, largest.ndim))
        # The packer would list every column's offset. A general copy reuses a list for many tiles.
        is_large = self._axis > 0 and tile.ndim > 2 and surely(tile.at(0, 0).size > LONG_ROW)
        self._packer = None
        if not is_large:
            tile_pitch = self._packed.strides[self._axis]
            is_cut = is_cut and self._axis == 0
            self._packer = planner.packer(tile, tile_pitch, is_cut=is_cut, unpacks=unpacks)

    def copy(self, address: Int, in_buffer: Int, rows: Int, places: Int) -> None:
        shape = (rows, places, *self._largest.shape[2:])
        columns = len(shape) - self._axis - 1
        box = replace(self._largest, address=address, shape=shape, core=columns)
        packed = replace(self._packed, address=in_buffer, shape=shape, core=columns)
        ends = [packed, box] if self._unpacks else [box, packed]
        if self._packer is None:
            self._planner.copy(*ends)
            return
        for source, sink in self._planner.partition(ends, [None]):
            self._packer.copy(source.address, sink.address, source.shape[0], length_of_row(source))


def _axis_of_tile_rows(box: Strided) -> int:
    """Choose the axis of a box that the packer takes as rows. Those before it are looped over.

    The closest in memory lets it transpose, or copy line by line without a list of offsets.
    """
    axis = min(closest_axis(box.shape, box.strides), box.ndim - 2)
    return axis if axis and surely(math.prod(box.shape[axis:]) >= _MIN_ELEMENTS_PER_CALL) else 0
