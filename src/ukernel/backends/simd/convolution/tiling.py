"""How Winograd's routines see tiles of the output, and the input under them."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from ukernel import vector as v
from ukernel.backends.simd.convolution.images import is_outside
from ukernel.backends.simd.product.epilogue import Finish, activated
from ukernel.vector import Span, Vec, View


class Patch(NamedTuple):
    """So many `rows` and `columns` of outputs in an image, from (`top`, `left`) on."""

    image: Vec
    top: Vec
    left: Vec
    rows: Any = 1
    columns: Any = 1


class Tiles(NamedTuple):
    """`count` tiles from the `first` on, numbered through outputs of this `height` and `width`."""

    first: Any
    count: Any
    height: Any
    width: Any

    def each(self, side: Any) -> Iterator[tuple[Vec, Patch]]:
        """In a routine, the loop over them. A tile at an edge has only the outputs that exist."""
        down, across = (((n + (side - 1)) // side).view("uint64") for n in self[2:])
        for index in v.loop(self.count):
            number = (self.first + index).view("uint64")
            places = number // across // down, number // across % down, number % across
            image, top, left = (place.view("int64") for place in places)
            top, left = top * side, left * side
            rows, columns = v.at_most(self.height - top, side), v.at_most(self.width - left, side)
            yield index, Patch(image, top, left, rows, columns)


class Padded(NamedTuple):
    """NHWC images, with `margins` above and on the left. A pixel outside them is `zeros`."""

    images: Any
    zeros: Any
    margins: tuple[Any, Any]

    @property
    def channels(self) -> Any:
        return self.images.shape[3]

    def pixel(self, patch: Patch, down: Any, across: Any) -> View:
        """In a routine, the channels of a pixel, counted from the first that a patch reads."""
        _, height, width, _ = self.images.shape
        row, column = patch.top - self.margins[0] + down, patch.left - self.margins[1] + across
        is_padding = is_outside(row, height) | is_outside(column, width)
        pixel: View = self.images[patch.image, row, column]
        return pixel.unless(is_padding, self.zeros)


def finished(total: Vec, finish: Finish, span: Span) -> Vec:
    """Some filters' outputs, from their sums."""
    biased = total if finish.bias is None else total + finish.bias[span].to("float32")
    return activated(biased, finish)
