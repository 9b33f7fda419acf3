"""What the convolutions and pooling share: the sliding window, and loops over lines and lanes.

Images are NHWC. A line is one row of pixels of one image.
"""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Generic, NamedTuple

import ukernel as uk
from ukernel import vector as v
from ukernel.backends.simd.counts import AnySize
from ukernel.toolkit import Slide
from ukernel.vector import Int, Planner, Span, Strided, Target, Vec, View


class Taps(NamedTuple, Generic[AnySize]):
    """A window along one axis of an image: `size` taps, after `margin` pixels of padding."""

    size: AnySize
    stride: AnySize
    dilation: AnySize
    margin: AnySize


def input_of(taps: Taps[AnySize], place: AnySize, tap: AnySize | int = 0) -> AnySize:
    """The index that a tap reads for the output at `place`. It may be outside the image."""
    return place * taps.stride - taps.margin + tap * taps.dilation


def taps_on(x: Strided, window: Sequence[Slide]) -> tuple[Taps[int], Taps[int]]:
    """The vertical and the horizontal taps of a window on these images."""
    down, across = (
        Taps(axis.size, axis.stride, axis.dilation, axis.margins(length)[0])
        for axis, length in zip(window, x.shape[1:3], strict=True)
    )
    return down, across


def is_outside(index: Vec, length: Vec | int) -> Vec:
    """Whether an index is negative, or `length` or more."""
    assert isinstance(length, Vec)
    return index.view("uint64") >= length.view("uint64")


def require_contiguous(x: Strided, axes: int) -> Strided:
    """Give back an output whose last `axes` are in C order, or have the plan run on a copy."""
    packed = Strided.packed(x.address, x.shape, x.dtype)
    for axis in range(-axes, 0):
        if x.strides[axis] != packed.strides[axis] and x.shape[axis] > 1 and x.size > 0:
            raise uk.NeedsContiguous
    return replace(x, strides=(*x.strides[:-axes], *packed.strides[-axes:]))


class OutputLines(NamedTuple, Generic[AnySize]):
    """Some lines of the output, numbered through all its images."""

    first: AnySize
    stop: AnySize


def each_line(lines: OutputLines[Vec], out: View) -> Iterator[tuple[Vec, Vec]]:
    """In a routine, loop over the lines, giving each one's image and its index in that."""
    height = out.shape[1]
    image, line = v.Variable(lines.first // height), v.Variable(lines.first % height)
    for _ in v.loop(lines.first, lines.stop):
        yield image.value, line.value
        is_last = line.value + 1 == height
        image.value += is_last.wrap("int64")
        line.value = v.where(is_last, 0, line.value + 1)


def shared_lines(planner: Planner, out: Strided, nanoseconds: Int) -> Iterator[OutputLines[int]]:
    """Loop over chunks of the output's lines, which threads share if the work is long enough."""
    for first, count in planner.shares(out.shape[0] * out.shape[1], nanoseconds):
        yield OutputLines(first, first + count)


def _widths(target: Target, dtype: str, registers: int) -> list[int]:
    """The lanes of so many registers, and then half as many each time, down to 1."""
    widest = registers * target.lanes(dtype)
    return [widest >> halvings for halvings in range(widest.bit_length())]


def lanes_within(channels: int, target: Target) -> int:
    """The most float32 lanes, up to one register, that so many channels fill."""
    return next(lanes for lanes in _widths(target, "float32", 1) if lanes <= max(channels, 1))


def widest_within(planner: Planner, length: Int, widths: Sequence[int]) -> Iterator[int]:
    """Branch to the first of the `widths` that is no more than the length, or else to the last."""
    fitting = ((width, length >= width) for width in widths[:-1])
    return planner.first_of(itertools.chain(fitting, [(widths[-1], True)]))


def lanes_for(planner: Planner, length: Int, dtype: str, registers: int) -> Iterator[int]:
    """Branch to the most lanes, up to so many registers, that a length fills."""
    return widest_within(planner, length, _widths(planner.target, dtype, registers))


def overlapping(length: Vec | int, lanes: int) -> Iterator[Span]:
    """Cover `length` elements, at least `lanes`, with whole vectors. The last two may overlap."""
    for first in v.loop(0, length, lanes):
        yield Span(v.at_most(first, length - lanes), lanes)
