"""What the convolutions and pooling share: the sliding window, and loops over lines and lanes.

Images are NHWC. A line is one row of pixels of one image.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, Generic, NamedTuple

import ukernel as uk
from ukernel import vector as v
from ukernel.backends.simd.product.weights import AnySize
from ukernel.toolkit import Slide
from ukernel.vector import Planner, Span, Strided, Target, Vec, View


class Taps(NamedTuple, Generic[AnySize]):
    """A window along one axis of an image: `size` taps, after `margin` pixels of padding."""

    size: AnySize
    stride: AnySize
    dilation: AnySize
    margin: AnySize

    def pixel(self, place: AnySize, tap: AnySize | int = 0) -> AnySize:
        """The index that a tap reads for the output at `place`. It may be outside the image."""
        return place * self.stride - self.margin + tap * self.dilation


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


def densely(planner: Planner, x: Strided, axes: int) -> Strided:
    """The same for an input, which is copied within the plan if need be."""
    try:
        return require_contiguous(x, axes)
    except uk.NeedsContiguous:
        return planner.packed(x)


class OutputLines(NamedTuple, Generic[AnySize]):
    """Some lines of the output, numbered through all its images."""

    first: AnySize
    stop: AnySize

    def each(self: "OutputLines[Vec]", out: View) -> Iterator[tuple[Vec, Vec]]:
        """In a routine, loop over the lines, giving each one's image and its index in that."""
        height = out.shape[1]
        image, line = v.Variable(self.first // height), v.Variable(self.first % height)
        for _ in v.loop(self.first, self.stop):
            yield image.value, line.value
            is_last = line.value + 1 == height
            image.value += is_last.wrap("int64")
            line.value = v.where(is_last, 0, line.value + 1)


def shared_lines(planner: Planner, out: Strided, nanoseconds: int) -> Iterator[OutputLines[int]]:
    """Loop over chunks of the output's lines, which threads share if the work is long enough."""
    for first, count in planner.shares(out.shape[0] * out.shape[1], nanoseconds):
        yield OutputLines(first, first + count)


def lanes_within(channels: int, target: Target, dtype: str = "float32", registers: int = 1) -> int:
    """The lanes of the widest vector, of up to so many registers, that the channels fill."""
    lanes = registers * target.lanes(dtype)
    while lanes > 1 and channels < lanes:
        lanes //= 2
    return lanes


def lanes_for(planner: Planner, length: Any, dtype: str = "float32", registers: int = 1) -> int:
    """`lanes_within`, for a length that may be open."""
    one = planner.target.lanes(dtype)
    best = lanes_within(length, planner.target, dtype, registers)
    return planner.variant("lanes", best, registers * one, one // 2, 1)


def overlapping(length: Vec | int, lanes: int) -> Iterator[Span]:
    """Cover `length` elements, at least `lanes`, with whole vectors. The last two may overlap."""
    for first in v.loop(0, length, lanes):
        yield Span(v.at_most(first, length - lanes), lanes)
