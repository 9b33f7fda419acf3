"""Convolution of images with few channels, such as a blur, with the lanes along a line."""

from collections.abc import Callable, Sequence

import numpy as np

import ukernel as uk
from ukernel import toolkit
from ukernel import vector as v
from ukernel.backends.simd.convolution.filters import (
    IS_ONE_RUN,
    Filters,
    filters_of,
    initial_sums,
    outputs_of,
)
from ukernel.backends.simd.convolution.images import (
    OutputLines,
    Taps,
    each_line,
    input_of,
    is_outside,
    lanes_for,
    overlapping,
    require_contiguous,
    shared_lines,
    taps_on,
)
from ukernel.selectors import Selector, param
from ukernel.vector import Planner, Span, Strided, Target, Vec, View

_MAX_FILTERS = 4
_LOOKAHEAD = 4096  # bytes; a large image is otherwise waited for
_PRODUCTS_PER_NANOSECOND = 32
_REGISTERS = 4  # of sums, for each filter of a channel

_FEW_FILTERS = toolkit.of_weights(
    f"at most {_MAX_FILTERS} filters, of one channel each",
    lambda shape, groups: 0 < shape[0] <= _MAX_FILTERS and shape[3] == 1,
)
_TAKES_EVERY_COLUMN = Selector(
    "a horizontal stride of 1",
    lambda problem: problem.params["stride"][1] == 1,
    lambda problem: f"given stride={problem.params['stride']}",
)
SUITS = _FEW_FILTERS & IS_ONE_RUN & _TAKES_EVERY_COLUMN & param(dilation=1)


def _inner_taps(source: View, offsets: Sequence[int], lanes: int) -> list[Vec]:
    """Load the vector at each offset. Shifting lanes is quicker than loading across cache lines."""
    reach = offsets[-1]
    if reach > lanes // _REGISTERS:
        return [source[Span(at, lanes)].to("float32") for at in offsets]
    first, last = (source[Span(at, lanes)].to("float32") for at in (0, reach))
    places = [*range(lanes), *range(2 * lanes - reach, 2 * lanes)]
    return [first.pick(places[at : at + lanes], last) for at in offsets]


@v.routine
def narrow(
    x: View,
    padding: View,
    filters: Sequence[Filters[View]],
    out: View,
    lines: OutputLines[Vec],
    down: Taps[Vec],
    margin: Vec,
    inner: tuple[Vec, Vec],
    *,
    channels: int,
    offsets: Sequence[int],
    lanes: int,
) -> None:
    """Convolve some lines, each taken as a flat array of its pixels' channels.

    The elements in the `inner` range meet no padding at the sides, and are done a vector at a time.
    The taps of a line are `offsets` elements apart, and start `margin` elements to the left.

    `filters` has the first filter of each channel, then the second, and so on. Their arrays repeat
    the channels, so that a vector can start at any of them.
    """
    height, length, outputs = x.shape[1], x.shape[2] * channels, out.shape[2] * channels
    count = len(filters)

    def write(image: Vec, line: Vec, first: Vec, lanes: int, is_inner: bool) -> None:
        own = Span(0 if channels == 1 else first % channels, lanes)
        sums = [v.Variable(initial_sums(each, own)) for each in filters]
        for ky in v.loop(down.size):
            y = input_of(down, line, ky)
            source = x[image, y].reshaped(length)[first - margin :]
            is_padding = is_outside(y, height)
            if is_inner:
                values = _inner_taps(source.unless(is_padding, padding), offsets, lanes)
            else:
                gaps = [is_padding | is_outside(first - margin + at, length) for at in offsets]
                values = [
                    source[at:].unless(gap, padding)[Span(0, 1)].to("float32")
                    for at, gap in zip(offsets, gaps, strict=True)
                ]
            for kx, value in enumerate(values):
                for each, total in zip(filters, sums, strict=True):
                    weight = each.weights[ky, kx, 0 if channels == 1 else own]
                    total.value = v.fma(value, weight, total.value)
        pairs = zip(filters, sums, strict=True)
        parts = [outputs_of(each, [total.value], own)[0] for each, total in pairs]
        interleaved = [each * lanes + lane for lane in range(lanes) for each in range(count)]
        sink = out[image, line].reshaped(outputs * count)
        sink[Span(first * count, lanes * count)] = v.join(*parts).pick(interleaved)

    start, stop = inner
    for image, line in each_line(lines, out):
        newest = x[image, input_of(down, line, down.size - 1)].reshaped(length)
        sink = out[image, line].reshaped(outputs * count)
        for span in overlapping(stop - start, lanes):
            newest.prefetch(span, ahead=_LOOKAHEAD)
            sink.prefetch(Span(span.start * count, lanes * count), ahead=_LOOKAHEAD)
            write(image, line, start + span.start, lanes, is_inner=True)
        for index in v.loop(outputs - (stop - start)):
            first = v.where(index < start, index, index + (stop - start))
            write(image, line, first, 1, is_inner=False)


def prepare(problem: uk.Problem, target: Target) -> Callable[..., None]:
    """Give the plan for a problem that `SUITS` selects."""
    window, (info,) = toolkit.slides(problem.params), problem.inputs
    channels, all_filters = problem.params["groups"], filters_of(problem)
    count = all_filters.weights.shape[2] // channels
    channel_of_lane = np.arange(channels + _REGISTERS * target.lanes("float32")) % channels

    def of_each_channel(which: int) -> Filters[toolkit.Array]:
        indices = channel_of_lane * count + which
        return all_filters.with_arrays(lambda array: np.take(array, indices, axis=-1))

    filters = [of_each_channel(which) for which in range(count)]
    offsets = tuple(tap * channels for tap in range(window[1].size))
    zero_point = info.quant.zero_point if info.quant else 0
    padding = np.full(offsets[-1] + len(channel_of_lane), zero_point, info.dtype)

    def plan(planner: Planner, x: Strided, out: Strided) -> None:
        x, out = planner.contiguous(x, 2), require_contiguous(out, 2)
        down, across = taps_on(x, window)
        inner_start = v.least(across.margin, out.shape[2]) * channels
        inner_length = v.most(x.shape[2] - window[1].reach + 1, 0) * channels
        nanoseconds = out.size * down.size * across.size // _PRODUCTS_PER_NANOSECOND
        for lines in shared_lines(planner, out, nanoseconds):
            for lanes in lanes_for(planner, inner_length, "float32", _REGISTERS):
                narrow(
                    planner,
                    x=x,
                    padding=planner.keep(padding),
                    filters=tuple(each.with_arrays(planner.keep) for each in filters),
                    out=out,
                    lines=lines,
                    down=down,
                    margin=across.margin * channels,
                    inner=(inner_start, inner_start + inner_length),
                    channels=channels,
                    offsets=offsets,
                    lanes=lanes,
                )

    return plan
