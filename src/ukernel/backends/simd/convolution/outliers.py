"""Finds the tiles that Winograd's algorithm would spoil, so that they can be summed directly.

The algorithm's error is relative to a tile's largest input, which may lie outside an output's own
window. Inputs are weighted by the largest |weight| of their channel. A tile is summed directly if:

- its largest weighted input is over 32 times the largest in the window of any of its outputs, or in
  all of its other pixels; or
- it has an infinity, a NaN, or a value large enough to overflow the transforms.

A window whose weighted inputs are all zero is left out of that test, and gives exactly the bias. A
tile's verdict is `DIRECT`, or else has a bit set for each output whose window is all zeros.
"""

import functools
from collections.abc import Sequence
from typing import Generic, NamedTuple

import numpy as np

from ukernel import toolkit
from ukernel import vector as v
from ukernel.backends.simd.convolution.images import overlapping
from ukernel.backends.simd.convolution.tiling import (
    OutputPatch,
    PaddedViews,
    TileRange,
    each_tile,
    pixel_of,
    with_epilogue,
)
from ukernel.backends.simd.product.epilogue import Epilogue
from ukernel.backends.simd.product.weights import AnyArray
from ukernel.toolkit import Array
from ukernel.vector import Span, Vec, View

DIRECT = -1

_MAX_TERM = 2.0**116  # a sum up to this stays finite through the transforms


class OutlierScreen(NamedTuple, Generic[AnyArray]):
    """`gains` has each channel's largest |weight|, and `limit` the bits of the largest safe input.

    Magnitudes are compared by their bits, which are in the same order, with NaN last.
    """

    gains: AnyArray
    limit: np.int32 | Vec


def raised_peak(screen: OutlierScreen[View], peak: Vec, magnitudes: Vec, span: Span) -> Vec:
    """In a routine, raise the largest weighted magnitude so far by some more channels."""
    return v.at_least(peak, (magnitudes * screen.gains[span]).view("int32"))


def verdict_on(
    screen: OutlierScreen[View],
    x: PaddedViews,
    tile: OutputPatch,
    side: int,
    peak: Vec,
    weighted: Vec,
) -> Vec:
    """In a routine, judge a tile. Each lane has some channels' `peak`, plain and `weighted`."""
    assert isinstance(screen.limit, Vec)
    lanes, largest = peak.lanes or 1, _highest(weighted)
    verdict = v.Variable(v.constant(DIRECT, "int64"))
    with v.when(~v.any_lane(peak > screen.limit)):
        # Each window holds one of the four middle pixels, so those usually decide.
        middle = [(side // 2 + down, side // 2 + across) for down, across in np.ndindex(2, 2)]
        dimmest = functools.reduce(v.at_most, _pixel_peaks(screen, x, tile, middle, lanes))
        verdict.value = v.constant(0, "int64")
        with v.when(_dwarfs(largest, dimmest), rarely=True):
            verdict.value = _by_every_window(screen, x, tile, side, largest, lanes)
    return verdict.value


def _by_every_window(
    screen: OutlierScreen[View],
    x: PaddedViews,
    tile: OutputPatch,
    side: int,
    largest: Vec,
    lanes: int,
) -> Vec:
    """The verdict by the whole rule. `peers` counts the pixels that are near the largest."""
    pixels, peers = v.stack("float32", side + 2, side + 2), v.Variable(v.constant(0, "int64"))
    for i in v.loop(side + 2):
        for j in v.loop(side + 2):
            (peak,) = _pixel_peaks(screen, x, tile, [(i, j)], lanes)
            pixels[i, j] = peak
            peers.value += (~_dwarfs(largest, peak)).wrap("int64")
    is_spoilt, blanks = v.Variable(peers.value == 1), v.Variable(v.constant(0, "int64"))
    for i in v.loop(tile.rows):
        for j in v.loop(tile.columns):
            window = [pixels[i + down, j + across] for down, across in np.ndindex(3, 3)]
            own = functools.reduce(v.at_least, window)
            is_spoilt.value |= _dwarfs(largest, own) & (own > 0)
            blanks.value |= (own == 0).wrap("int64") << (i * side + j)
    return v.where(is_spoilt.value, DIRECT, blanks.value)


def _pixel_peaks(
    screen: OutlierScreen[View],
    x: PaddedViews,
    tile: OutputPatch,
    places: Sequence[tuple[Vec | int, Vec | int]],
    lanes: int,
) -> list[Vec]:
    """The largest weighted magnitude in each of these pixels of a tile."""
    peaks = v.Tile(len(places), v.constant(0, "int32", lanes))
    for span in overlapping(x.channels, lanes):
        for k, place in enumerate(places):
            peaks[k] = raised_peak(screen, peaks[k], abs(pixel_of(x, tile, *place)[span]), span)
    return list(map(_highest, peaks))


def gains_and_limit(weights: Array) -> tuple[Array, np.int32]:
    """The screen for weights of (filters, 3, 3, channels). If one is not finite, nothing passes."""
    gains = np.abs(weights).max((0, 1, 2))
    total = float(gains.max()) * weights[0].size
    if not total < _MAX_TERM:
        return gains, np.int32(-1)
    return gains, np.float32(_MAX_TERM / max(total, 1)).view(np.int32)


def is_blank(verdict: Vec, output: Vec) -> Vec:
    """Whether the window of a tile's output, numbered row by row, is all zeros."""
    return ((verdict >> output) & 1) != 0


def _highest(bits: Vec) -> Vec:
    return v.fold(bits, v.at_least).view("float32")


def _dwarfs(large: Vec, small: Vec) -> Vec:
    return large > small * toolkit.WINOGRAD_CONTRAST


@v.routine
def list_outputs(
    tiles: TileRange[Vec], verdicts: View, side: Vec, places: View, counts: View
) -> None:
    """List in `places` the (image, row, column) of each output of the tiles that are `DIRECT`.

    `counts` gets the number of those outputs, and then the number of the other tiles.
    """
    outputs, spoilt = (v.Variable(v.constant(0, "int64")) for _ in range(2))
    for index in v.loop(tiles.length):
        with v.when(verdicts[index] == DIRECT):
            spoilt.value += 1
            only = tiles._replace(first=tiles.first + index, length=v.constant(1, "int64"))
            for _, tile in each_tile(only, side):
                for row in v.loop(tile.top, tile.top + tile.rows):
                    for column in v.loop(tile.left, tile.left + tile.columns):
                        for k, number in enumerate((tile.image, row, column)):
                            places[outputs.value, k] = number
                        outputs.value += 1
    counts[0], counts[1] = outputs.value, tiles.length - spoilt.value


@v.routine
def copy_windows(x: PaddedViews, places: View, block: View, *, lanes: int) -> None:
    """Fill (outputs, 9·channels) with the windows of the outputs at these places."""
    one = v.constant(1, "int64")
    for index in v.loop(block.shape[0]):
        image, top, left = (places[index, k] for k in range(3))
        output = OutputPatch(image, top, left, rows=one, columns=one)
        for down in v.loop(3):
            for across in range(3):
                pixel, sink = pixel_of(x, output, down, across), (down * 3 + across) * x.channels
                for span in overlapping(x.channels, lanes):
                    block[index, span + sink] = pixel[span]


@v.routine
def store_sums(
    sums: View, places: View, epilogue: Epilogue[View], out: View, *, lanes: int
) -> None:
    """Apply the epilogue to sums of (outputs, filters), and store each output in its place."""
    for index in v.loop(sums.shape[0]):
        pixel = out[places[index, 0], places[index, 1], places[index, 2]]
        for span in overlapping(out.shape[3], lanes):
            pixel[span] = with_epilogue(sums[index, span], epilogue, span)
