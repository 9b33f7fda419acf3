"""Which tiles Winograd's algorithm would spoil, and how those are summed instead.

Its error is relative to a tile's largest input, which an output's own window may not hold. Inputs
are weighed by the largest |weight| of their channel. docs/operators.md has the rule.

A tile's verdict is `DIRECT`, or else has a bit set for each output whose window is all zeros.
"""

import functools
from typing import Any, NamedTuple

import numpy as np

from ukernel import toolkit
from ukernel import vector as v
from ukernel.backends.simd.convolution.images import overlapping
from ukernel.backends.simd.convolution.tiling import Padded, Patch, Tiles, finished
from ukernel.backends.simd.product.epilogue import Finish
from ukernel.toolkit import Array
from ukernel.vector import Span, Vec, View

DIRECT = -1

_LARGEST_TERM = 2.0**116  # which the transforms' gain leaves finite


class Screen(NamedTuple):
    """`gains` has each channel's largest |weight|, and `limit` the bits of the largest safe input.

    Magnitudes are compared by their bits, which are in the same order, with NaN last.
    """

    gains: Any
    limit: Any

    @classmethod
    def of(cls, weights: Array) -> "Screen":
        """For weights of (filters, 3, 3, channels). If they are not finite, no input is safe."""
        gains = np.abs(weights).max((0, 1, 2))
        total = float(gains.max()) * weights[0].size
        if not total < _LARGEST_TERM:
            return cls(gains, np.int32(-1))
        return cls(gains, np.float32(_LARGEST_TERM / max(total, 1)).view(np.int32))

    def raised(self, peak: Vec, magnitudes: Vec, span: Span) -> Vec:
        """In a routine, the weighted peak after some more channels."""
        return v.at_least(peak, (magnitudes * self.gains[span]).view("int32"))

    def verdict(self, x: Padded, tile: Patch, side: int, peak: Vec, weighted: Vec) -> Vec:
        """In a routine, from the lanes of a tile's largest magnitude, plain and weighted."""
        lanes, largest = peak.lanes or 1, _highest(weighted)
        verdict = v.Variable(v.constant(DIRECT, "int64"))
        with v.when(~v.any_lane(peak > self.limit)):
            # Each window holds one of the four middle pixels, so as a rule they settle it.
            middle = [(side // 2 + down, side // 2 + across) for down, across in np.ndindex(2, 2)]
            dimmest = functools.reduce(v.at_most, self._pixel_peaks(x, tile, middle, lanes))
            verdict.value = v.constant(0, "int64")
            with v.when(_dwarfs(largest, dimmest), rarely=True):
                verdict.value = self._by_every_window(x, tile, side, largest, lanes)
        return verdict.value

    def _by_every_window(self, x: Padded, tile: Patch, side: int, largest: Vec, lanes: int) -> Vec:
        pixels, peers = v.stack("float32", side + 2, side + 2), v.Variable(v.constant(0, "int64"))
        for i in v.loop(side + 2):
            for j in v.loop(side + 2):
                (pixels[i, j],) = (peak,) = self._pixel_peaks(x, tile, [(i, j)], lanes)
                peers.value += (~_dwarfs(largest, peak)).wrap("int64")
        is_spoilt, blanks = v.Variable(peers.value == 1), v.Variable(v.constant(0, "int64"))
        for i in v.loop(tile.rows):
            for j in v.loop(tile.columns):
                window = [pixels[i + down, j + across] for down, across in np.ndindex(3, 3)]
                own = functools.reduce(v.at_least, window)
                is_spoilt.value |= _dwarfs(largest, own) & (own > 0)
                blanks.value |= (own == 0).wrap("int64") << i * side + j
        return v.where(is_spoilt.value, DIRECT, blanks.value)

    def _pixel_peaks(self, x: Padded, tile: Patch, places: list[Any], lanes: int) -> list[Vec]:
        peaks = v.Tile(len(places), v.constant(0, "int32", lanes))
        for span in overlapping(x.channels, lanes):
            for k, place in enumerate(places):
                peaks[k] = self.raised(peaks[k], abs(x.pixel(tile, *place)[span]), span)
        return list(map(_highest, peaks))


def is_blank(verdict: Vec, output: Vec) -> Vec:
    """Whether the window of a tile's output, numbered row by row, is all zeros."""
    return verdict >> output & 1 != 0


def _highest(bits: Vec) -> Vec:
    return v.fold(bits, v.at_least).view("float32")


def _dwarfs(large: Vec, small: Vec) -> Vec:
    return large > small * toolkit.WINOGRAD_CONTRAST


@v.routine
def list_outputs(tiles: Tiles, verdicts: View, side: Vec, places: View, counts: View) -> None:
    """The (image, row, column) of each output of the direct tiles.

    `counts` gets the number of those outputs, and then the number of the other tiles.
    """
    outputs, spoilt = (v.Variable(v.constant(0, "int64")) for _ in range(2))
    for index in v.loop(tiles.count):
        with v.when(verdicts[index] == DIRECT):
            spoilt.value += 1
            for _, tile in tiles._replace(first=tiles.first + index, count=1).each(side):
                for row in v.loop(tile.top, tile.top + tile.rows):
                    for column in v.loop(tile.left, tile.left + tile.columns):
                        for k, number in enumerate((tile.image, row, column)):
                            places[outputs.value, k] = number
                        outputs.value += 1
    counts[0], counts[1] = outputs.value, tiles.count - spoilt.value


@v.routine
def copy_windows(x: Padded, places: View, block: View, *, lanes: int) -> None:
    """Fill (outputs, 9·channels) with the windows of the outputs at these places."""
    for index in v.loop(block.shape[0]):
        output = Patch(*(places[index, k] for k in range(3)))
        for down in v.loop(3):
            for across in range(3):
                pixel, sink = x.pixel(output, down, across), (down * 3 + across) * x.channels
                for span in overlapping(x.channels, lanes):
                    block[index, span + sink] = pixel[span]


@v.routine
def store_sums(sums: View, places: View, finish: Finish, out: View, *, lanes: int) -> None:
    """Finish (outputs, filters), and put each output in its place."""
    for index in v.loop(sums.shape[0]):
        pixel = out[places[index, 0], places[index, 1], places[index, 2]]
        for span in overlapping(out.shape[3], lanes):
            pixel[span] = finished(sums[index, span], finish, span)
