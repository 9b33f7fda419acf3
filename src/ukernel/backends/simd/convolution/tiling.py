"""How the routines of Winograd's algorithm address tiles of the output, and their inputs."""

from collections.abc import Iterator
from typing import Generic, NamedTuple, TypeAlias

from ukernel import vector as v
from ukernel.backends.simd.convolution.images import is_outside
from ukernel.backends.simd.counts import AnySize, ceil_div
from ukernel.backends.simd.product.epilogue import Epilogue, activated
from ukernel.backends.simd.product.weights import AnyArray
from ukernel.vector import Span, Vec, View


class OutputPatch(NamedTuple):
    """A rectangle of outputs in one image, whose first is at (`top`, `left`)."""

    image: Vec
    top: Vec
    left: Vec
    rows: Vec
    columns: Vec


class TileRange(NamedTuple, Generic[AnySize]):
    """`length` tiles from the `first` on, numbered through outputs of this `height` and `width`."""

    first: AnySize
    length: AnySize
    height: AnySize
    width: AnySize


def each_tile(tiles: TileRange[Vec], side: Vec | int) -> Iterator[tuple[Vec, OutputPatch]]:
    """In a routine, loop over the tiles. One at an edge has only the outputs that exist."""
    # Unsigned division is quicker than Python's signed kind.
    down = ceil_div(tiles.height, side).view("uint64")
    across = ceil_div(tiles.width, side).view("uint64")
    for index in v.loop(tiles.length):
        number = (tiles.first + index).view("uint64")
        places = number // across // down, number // across % down, number % across
        image, top, left = (place.view("int64") for place in places)
        top, left = top * side, left * side
        rows, columns = v.at_most(tiles.height - top, side), v.at_most(tiles.width - left, side)
        yield index, OutputPatch(image, top, left, rows, columns)


class PaddedImages(NamedTuple, Generic[AnyArray, AnySize]):
    """NHWC images, with `margins` above and on the left. A pixel outside them is `zeros`."""

    images: AnyArray
    zeros: AnyArray
    margins: tuple[AnySize, AnySize]

    @property
    def channels(self) -> Vec | int:
        """The length of the images' last axis."""
        return self.images.shape[3]


PaddedViews: TypeAlias = PaddedImages[View, Vec]


def pixel_of(x: PaddedViews, patch: OutputPatch, down: Vec | int, across: Vec | int) -> View:
    """In a routine, the channels of a pixel, counted from the first that a patch reads."""
    _, height, width, _ = x.images.shape
    row, column = patch.top - x.margins[0] + down, patch.left - x.margins[1] + across
    is_padding = is_outside(row, height) | is_outside(column, width)
    pixel: View = x.images[patch.image, row, column]
    return pixel.unless(is_padding, x.zeros)


def with_epilogue(total: Vec, epilogue: Epilogue[View], span: Span) -> Vec:
    """Add the bias to some filters' sums, and activate them."""
    biased = total if epilogue.bias is None else total + epilogue.bias[span].to("float32")
    return activated(biased, epilogue)
