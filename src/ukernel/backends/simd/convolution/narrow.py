"""Filters on images of few channels, such as Sobel's or a blur. Lanes run along a line."""

from collections.abc import Callable, Sequence

import numpy as np

import ukernel as uk
from ukernel import toolkit
from ukernel import vector as v
from ukernel.backends.simd.convolution.filters import Filters
from ukernel.backends.simd.convolution.images import (
    Lines,
    Taps,
    is_outside,
    shared_lines,
    taps_on,
    with_dense,
)
from ukernel.selectors import Selector
from ukernel.vector import Planner, Span, Strided, Target, Vec, View

_MOST_FILTERS = 4
_REGISTERS = 4  # of sums, for each filter of a channel

SUITS = toolkit.of_weights(
    f"at most {_MOST_FILTERS} filters, each of one channel and at most {toolkit.FLOAT_RUN} taps",
    lambda shape, groups: (
        shape[3] == 1 and 0 < shape[0] <= _MOST_FILTERS and shape[1] * shape[2] <= toolkit.FLOAT_RUN
    ),
) & Selector(
    "a horizontal stride of 1",
    lambda problem: problem.params["stride"][1] == 1,
    lambda problem: f"given stride={problem.params['stride']}",
)


@v.routine
def narrow(
    x: View,
    filler: Vec,
    filters: Sequence[Filters],
    out: View,
    lines: Lines,
    down: Taps,
    across: Taps,
    *,
    channels: int,
    target: Target,
) -> None:
    """A line is taken as one run of elements. `filters` has the first filter of each channel, then
    the second, and so on; their arrays repeat the channels, so that a vector can start at any.
    """
    lanes, count = _REGISTERS * target.lanes("float32"), len(filters)
    height, length, outputs = x.shape[1], x.shape[2] * channels, out.shape[2] * channels
    step, margin = across.dilation * channels, across.margin * channels
    padding, edge = (v.stack(x.dtype, lanes) for _ in range(2))
    padding[Span(0, lanes)] = filler
    interleaved = [each * lanes + lane for lane in range(lanes) for each in range(count)]

    def results(image: Vec, line: Vec, first: Vec, is_inside: bool) -> Vec:
        own = Span(first % channels, lanes)
        sums = [v.Variable(each.start(own)) for each in filters]
        for ky in v.loop(down.size):
            y = down.pixel(line, ky)
            source, is_padding = x[image, y].reshaped(length), is_outside(y, height)
            for kx in v.loop(across.size):
                start = first - margin + kx * step
                values = source[start:]
                if not is_inside:
                    low, high = (v.clamp(n - start, 0, lanes) for n in (0, length))
                    edge[Span(0, lanes)] = filler
                    for span in v.over(v.where(is_padding, 0, high - low), lanes // _REGISTERS):
                        edge[span + low] = values[span + low]
                    values = edge
                value = values.unless(is_padding, padding)[Span(0, lanes)].to("float32")
                for each, total in zip(filters, sums, strict=True):
                    weight = each.weights[ky, kx, 0 if channels == 1 else own]
                    total.value = v.fma(value, weight, total.value)
        parts = [each.outputs([s.value], own)[0] for each, s in zip(filters, sums, strict=True)]
        return v.join(*parts).pick(interleaved)

    for image, line in lines.each(out):
        sink = out[image, line].reshaped(outputs * count)
        for first in v.loop(0, outputs, lanes):
            reaches = first - margin + (across.size - 1) * step + lanes
            is_inside = (first >= margin) & (reaches <= length)
            with v.when(is_inside):
                sink[Span(first * count, lanes * count)] = results(image, line, first, True)
            with v.when(~is_inside):
                left = v.at_most(outputs - first, lanes)
                span = Span(first * count, lanes * count, left * count)
                sink[span] = results(image, line, first, False)


def prepare(problem: uk.Problem, target: Target) -> Callable[..., None]:
    window, (info,) = toolkit.slides(problem.params), problem.inputs
    channels, whole = problem.params["groups"], Filters.of(problem)
    count = whole.weights.shape[2] // channels
    repeats = np.arange(channels + _REGISTERS * target.lanes("float32")) % channels * count

    def of_each_channel(which: int) -> Filters:
        return whole.with_arrays(lambda array: np.take(array, repeats + which, axis=-1))

    filters = [of_each_channel(which) for which in range(count)]
    filler = info.dtype.type(info.quant.zero_point if info.quant else 0)

    def plan(planner: Planner, x: Strided, out: Strided) -> None:
        down, across = taps_on(x, window)
        for lines in shared_lines(planner, out, out.size * down.size * across.size // 32):
            narrow(
                planner,
                x=with_dense(x, 2),
                filler=filler,
                filters=tuple(each.kept(planner) for each in filters),
                out=with_dense(out, 2),
                lines=lines,
                down=down,
                across=across,
                channels=channels,
            )

    return plan
