"""How a routine sees a sliding window, and how a plan divides the lines of images."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import ukernel as uk
from ukernel import vector as v
from ukernel.toolkit import Slide
from ukernel.vector import Planner, Span, Strided, Target, Vec, View


class Taps(NamedTuple):
    """A window along one axis of an image: `size` taps, after `margin` pixels of padding."""

    size: Any
    stride: Any
    dilation: Any
    margin: Any

    def pixel(self, place: Any, tap: Any = 0) -> Any:
        """What a tap reads for the output at `place`. It may be outside the image."""
        return place * self.stride - self.margin + tap * self.dilation


def taps_on(x: Strided, window: Sequence[Slide]) -> tuple[Taps, Taps]:
    """Down and across these images."""
    down, across = (
        Taps(axis.size, axis.stride, axis.dilation, axis.margins(length)[0])
        for axis, length in zip(window, x.shape[1:3], strict=True)
    )
    return down, across


def is_outside(index: Vec, length: Any) -> Vec:
    """Whether an index is negative, or `length` or more."""
    result: Vec = index.view("uint64") >= length.view("uint64")
    return result


def with_dense(x: Strided, axes: int) -> Strided:
    """x, whose last axes must be in C order. They are, once the plan is traced again on a copy."""
    packed = Strided.packed(x.address, x.shape, x.dtype)
    for axis in range(-axes, 0):
        if x.strides[axis] != packed.strides[axis] and x.shape[axis] > 1 and x.size > 0:
            raise uk.NeedsContiguous
    return replace(x, strides=(*x.strides[:-axes], *packed.strides[-axes:]))


def densely(planner: Planner, x: Strided, axes: int) -> Strided:
    """The same for an input, which is copied within the plan if need be."""
    try:
        return with_dense(x, axes)
    except uk.NeedsContiguous:
        return planner.packed(x)


class Lines(NamedTuple):
    """Some lines of the output, counted through all its images."""

    first: Any
    stop: Any

    def each(self, out: View) -> Iterator[tuple[Vec, Vec]]:
        """In a routine, the loop over them: (image, line)."""
        height = out.shape[1]
        image, line = v.Variable(self.first // height), v.Variable(self.first % height)
        for _ in v.loop(self.first, self.stop):
            yield image.value, line.value
            is_last = line.value + 1 == height
            image.value += is_last.wrap("int64")
            line.value = v.where(is_last, 0, line.value + 1)


def shared_lines(planner: Planner, out: Strided, nanoseconds: Any) -> Iterator[Lines]:
    """All the output's lines, in parts."""
    for first, count in planner.shares(out.shape[0] * out.shape[1], nanoseconds):
        yield Lines(first, first + count)


def lanes_within(channels: Any, target: Target, dtype: str = "float32", registers: int = 1) -> int:
    """The widest vector that is no wider than the channels."""
    lanes = registers * target.lanes(dtype)
    while lanes > 1 and channels < lanes:
        lanes //= 2
    return lanes


def lanes_for(planner: Planner, length: Any, dtype: str = "float32", registers: int = 1) -> int:
    """`lanes_within`, for a length that may be open."""
    one = planner.target.lanes(dtype)
    best = lanes_within(length, planner.target, dtype, registers)
    return planner.variant("lanes", best, registers * one, one // 2, 1)


def overlapping(length: Any, lanes: int) -> Iterator[Span]:
    """Whole vectors that cover at least `lanes` elements. The last overlaps the one before it."""
    for first in v.loop(0, length, lanes):
        yield Span(v.at_most(first, length - lanes), lanes)
