"""`max_pool2d` and `avg_pool2d`. Lanes run along the channels."""

import functools
from collections.abc import Callable
from typing import Any

import ukernel as uk
from ukernel import toolkit
from ukernel import vector as v
from ukernel.backends.simd.convolution.images import (
    Lines,
    Taps,
    densely,
    lanes_for,
    overlapping,
    shared_lines,
    taps_on,
    with_dense,
)
from ukernel.vector import Planner, Span, Strided, Target, Vec, View

_REGISTERS = 4


def _largest(window: View, span: Span) -> Vec:
    best = v.Variable(_loaded(window[0, 0, span]))
    for y in v.loop(window.shape[0]):
        for x in v.loop(window.shape[1]):
            best.value = v.maximum(best.value, _loaded(window[y, x, span]))
    return best.value


def _mean(window: View, span: Span) -> Vec:
    """Each line is summed by itself, so that the error grows with the side and not the area."""
    height, width, _ = shape = window.shape
    zero = v.constant(0, toolkit.widened(window.dtype), span.lanes)
    total = v.Variable(zero)
    for y in v.loop(height):
        line = v.Variable(zero)
        for x in v.loop(width):
            line.value += _loaded(window[y, x, span])
        total.value += line.value
    area: Any = shape[0] * shape[1]
    mean: Vec = total.value / area.to(zero.dtype)
    return mean


def _loaded(x: Vec) -> Vec:
    return x.to(toolkit.widened(x.dtype))


def _within(taps: Taps, place: Any, length: Any) -> slice:
    first = taps.pixel(place)
    return slice(v.at_least(first, 0), v.at_most(first + taps.size, length))


@v.routine
def pool(
    x: View,
    out: View,
    lines: Lines,
    down: Taps,
    across: Taps,
    *,
    reduce: Callable[[View, Span], Vec],
    lanes: int,
) -> None:
    _, height, width, channels = x.shape
    for image, line in lines.each(out):
        for place in v.loop(out.shape[2]):
            window = x[image, _within(down, line, height), _within(across, place, width)]
            for span in overlapping(channels, lanes):
                out[image, line, place, span] = reduce(window, span)


def _prepare(reduce: Any, problem: uk.Problem, target: Target) -> Callable[..., None]:
    window, dtype = toolkit.slides(problem.params), toolkit.widened(problem.output.dtype_name)

    def plan(planner: Planner, x: Strided, out: Strided) -> None:
        x, out, (down, across) = densely(planner, x, 1), with_dense(out, 1), taps_on(x, window)
        lanes = lanes_for(planner, x.shape[3], dtype, _REGISTERS)
        for lines in shared_lines(planner, out, out.size * down.size * across.size // lanes):
            pool(planner, x, out, lines, down, across, reduce=reduce, lanes=lanes)

    return plan


maxima, averages = functools.partial(_prepare, _largest), functools.partial(_prepare, _mean)
