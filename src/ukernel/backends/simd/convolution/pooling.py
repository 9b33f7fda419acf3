"""`max_pool2d` and `avg_pool2d`, with the lanes along the channels."""

import functools
from collections.abc import Callable

import ukernel as uk
from ukernel import toolkit
from ukernel import vector as v
from ukernel.backends.simd.convolution.images import (
    OutputLines,
    Taps,
    each_line,
    input_of,
    lanes_for,
    overlapping,
    require_contiguous,
    shared_lines,
    taps_on,
)
from ukernel.vector import Planner, Span, Strided, Target, Vec, View

_REGISTERS = 4  # of channels at once, which share the loops over the window


def _maximum(window: View, span: Span) -> Vec:
    best = v.Variable(_widened(window[0, 0, span]))
    for y in v.loop(window.shape[0]):
        for x in v.loop(window.shape[1]):
            best.value = v.maximum(best.value, _widened(window[y, x, span]))
    return best.value


def _mean(window: View, span: Span) -> Vec:
    """Each line is summed by itself, so that the error grows with the side and not the area."""
    height, width, _ = window.shape
    zero = v.constant(0, toolkit.widened(window.dtype), span.lanes)
    total = v.Variable(zero)
    for y in v.loop(height):
        line = v.Variable(zero)
        for x in v.loop(width):
            line.value += _widened(window[y, x, span])
        total.value += line.value
    area = height * width
    assert isinstance(area, Vec)
    return total.value / area.to(zero.dtype)


def _widened(x: Vec) -> Vec:
    return x.to(toolkit.widened(x.dtype))


def _within(taps: Taps[Vec], place: Vec, length: Vec | int) -> slice:
    """The part of an output's window that is inside the image."""
    first = input_of(taps, place)
    return slice(v.at_least(first, 0), v.at_most(first + taps.size, length))


@v.routine
def pool(
    x: View,
    out: View,
    lines: OutputLines[Vec],
    down: Taps[Vec],
    across: Taps[Vec],
    *,
    reduce: Callable[[View, Span], Vec],
    lanes: int,
) -> None:
    """Reduce the window of each output in some lines."""
    _, height, width, channels = x.shape
    for image, line in each_line(lines, out):
        for place in v.loop(out.shape[2]):
            window = x[image, _within(down, line, height), _within(across, place, width)]
            for span in overlapping(channels, lanes):
                out[image, line, place, span] = reduce(window, span)


def _prepare(
    reduce: Callable[[View, Span], Vec], problem: uk.Problem, target: Target
) -> Callable[..., None]:
    window, dtype = toolkit.slides(problem.params), toolkit.widened(problem.output.dtype_name)

    def plan(planner: Planner, x: Strided, out: Strided) -> None:
        x, out = planner.contiguous(x, 1), require_contiguous(out, 1)
        down, across = taps_on(x, window)
        for lanes in lanes_for(planner, x.shape[3], dtype, _REGISTERS):
            nanoseconds = out.size * down.size * across.size // lanes
            for lines in shared_lines(planner, out, nanoseconds):
                pool(planner, x, out, lines, down, across, reduce=reduce, lanes=lanes)

    return plan


prepare_max = functools.partial(_prepare, _maximum)
prepare_average = functools.partial(_prepare, _mean)
