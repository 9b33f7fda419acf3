"""How the planar convolution cuts images into bands, and copies a band to a plane for each channel.

A band has some lines of the output, and all its columns unless the image is very wide. With a
stride of 2, the odd and the even pixels along that axis, its two phases, have separate planes.
"""

import itertools
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from ukernel import toolkit
from ukernel import vector as v
from ukernel.backends.simd.convolution.images import Taps, input_of, taps_on
from ukernel.backends.simd.product.left import odd_pitch
from ukernel.vector import Formula, Int, Planner, Strided, Target, Vec, View, least, most, select

_BAND_BYTES = 300_000  # of a band's planes and sums, which stay in the second cache
_MAX_BAND_BYTES = 1 << 20  # the columns are cut too, if even the lowest band would take more


class _Phase(NamedTuple):
    """`length` pixels along an axis, a stride apart from `first` on, after `margin` of padding."""

    first: Int
    length: Int
    margin: Int


class _Cut:
    """One axis of the images, cut into `count` bands of equal length. The last two may overlap."""

    def __init__(self, taps: Taps[Int], inputs: Int, outputs: Int, count: Int) -> None:
        self.taps, self.outputs, self.count = taps, outputs, count
        #: The outputs of a band, and the places of a plane that they read.
        self.length = (outputs - 1) // count + 1
        self.extent = self.length + _halo(taps)
        #: The pixels of each phase, as they would lie in one plane for the whole image.
        self.phases: list[_Phase] = []
        places, slack = outputs + _halo(taps), 0
        for phase in range(_phase_count(taps)):
            margin = least(most(-((phase - taps.margin) // taps.stride), 0), places)
            first = input_of(taps, margin, phase)
            length = least(most(-((first - inputs) // taps.stride), 0), places - margin)
            self.phases.append(_Phase(first, length, margin))
            slack = most(slack, most(margin, places - margin - length))
        #: How far a band at an edge may write outside its extent, as all copy as many pixels.
        self.slack = least(slack, self.extent)

    def start(self, band: Int) -> Int:
        """A band's first output."""
        return least(band * self.length, self.outputs - self.length)

    def part(self, phase: _Phase, band: Int) -> _Phase:
        """The pixels that a band copies. Their margin is their place in its plane."""
        start, length = self.start(band), least(self.extent, phase.length)
        skipped = least(most(start - phase.margin, 0), phase.length - length)
        place = least(most(phase.margin + skipped - start, -self.extent), self.extent)
        return _Phase(phase.first + skipped * self.taps.stride, length, place)


def _phase_count(taps: Taps[Int]) -> int:
    return min(taps.stride, taps.size)


def _halo(taps: Taps[Int]) -> Int:
    """How many more places of a plane some outputs read than there are of them."""
    return (taps.size - 1) // taps.stride


class Bands:
    """The bands of each image, of which there are at least `min_count` if it has so many lines.

    `layout` is that of a band's planes: (vertical phase, horizontal phase, channel, line, pixel).
    Their lines are `pitch` floats apart, and `lanes` floats may be read after the last.
    """

    def __init__(
        self, x: Strided, out: Strided, window: Sequence[toolkit.Slide], lanes: int, min_count: Int
    ) -> None:
        (down, across), (_, height, width, filters) = taps_on(x, window), out.shape
        planes = _phase_count(down), _phase_count(across), x.shape[3]
        pixel_bytes = 4 * (math.prod(planes) + filters)
        min_lines = 2 * _halo(down) + 2  # with fewer, most of what is copied would be halo

        max_width = _MAX_BAND_BYTES // (pixel_bytes * (min_lines + _halo(down)))
        max_width = most(max_width, 4 * _halo(across) + lanes)
        self.columns = _Cut(across, x.shape[2], width, count=(width - 1) // max_width + 1)
        self.pitch = self._pitch(self.columns)

        max_lines = most(_BAND_BYTES // (pixel_bytes * self.pitch), min_lines)
        count = most((height - 1) // max_lines + 1, least(min_count, height))
        self.lines = _Cut(down, x.shape[1], height, count)
        self.count = self.lines.count * self.columns.count

        self._lead = self.lines.slack * self.pitch + self.columns.slack
        size = self._lead + (self.lines.extent + self.lines.slack + 1) * self.pitch + lanes
        self._whole = Strided.packed(0, (*planes, odd_pitch("float32", size)), "float32")
        self.layout = self._whole.split(3, self.lines.extent, self.pitch)

    @staticmethod
    def _pitch(columns: _Cut) -> Int:
        """In a whole line, the padding on the left also serves the line before it on the right."""
        whole = columns.outputs
        for phase in columns.phases:
            whole = most(whole, most(phase.margin + phase.length, columns.extent - phase.margin))
        return select(columns.count == 1, whole, columns.extent + columns.slack)

    def of(self, image: Strided, band: Int) -> Strided:
        """A band's part of one output image."""
        row, column = divmod(band, self.columns.count)
        image = image.sliced(0, self.lines.start(row), self.lines.length)
        return image.sliced(1, self.columns.start(column), self.columns.length)

    def copy(self, planner: Planner, image: Strided, band: Int) -> Strided:
        """Copy a band of one input image to its planes, and give those as one array of floats."""
        floats = planner.workspace("float32", self._whole.size)
        _clear(planner, floats)
        floats = floats.sliced(0, self._lead, floats.size - self._lead)
        planes = replace(self.layout, address=floats.address)
        row, column = divmod(band, self.columns.count)
        vertical = [self.lines.part(phase, row) for phase in self.lines.phases]
        horizontal = [self.columns.part(phase, column) for phase in self.columns.phases]
        for (j, lines), (k, pixels) in itertools.product(
            enumerate(vertical), enumerate(horizontal)
        ):
            source = _every(image, 0, lines, self.lines.taps.stride)
            source = _every(source, 1, pixels, self.columns.taps.stride)
            sink = planes.at(0, j).at(0, k).with_axes([1, 2, 0])
            sink = sink.sliced(0, lines.margin, lines.length)
            sink = sink.sliced(1, pixels.margin, pixels.length)
            for has_pixels in planner.cases((lines.length > 0) & (pixels.length > 0)):
                if has_pixels and source.dtype == sink.dtype:
                    planner.copy(source, sink)
                elif has_pixels:
                    planner.elementwise(Formula(_widened), [source], [sink])
        return floats


def _every(x: Strided, axis: int, phase: _Phase, stride: int) -> Strided:
    """A phase's pixels along an axis."""
    covered = x.sliced(axis, phase.first, phase.length * stride)
    return covered.split(axis, phase.length, stride).at(axis + 1, 0)


def _widened(x: Vec) -> Vec:
    return x.to("float32")


@v.routine
def _clear(floats: View, *, target: Target) -> None:
    for span in v.over(floats.shape[0], target.lanes("float32")):
        floats[span] = 0
