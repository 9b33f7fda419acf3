"""Convolution whose filters each see one channel, or a few, with the lanes along the channels."""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass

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
    lanes_within,
    overlapping,
    require_contiguous,
    shared_lines,
    taps_on,
    widest_within,
)
from ukernel.selectors import quantized
from ukernel.vector import Planner, Span, Strided, Target, Vec, View

_MAX_SIDE = 63  # of the window, since the taps of a line are unrolled
_MULTIPLIERS = (1, 2, 4, 8)  # filters in a group; they divide a vector's lanes
_MAX_CHANNELS = 8  # in a group
_UNCACHED_ELEMENTS = 1 << 20  # a larger image is prefetched
_MAX_PREFETCHED = 32  # pixels for each strip, since the code for them is unrolled
_VECTORS_PER_NANOSECOND = 4  # of products
_PIXELS = (7, 4, 1)  # at once; most networks' widths are multiples of 7


def _is_depthwise(shape: tuple[int, ...], groups: int) -> bool:
    filters, height, width, channels = shape
    if filters // groups not in _MULTIPLIERS or max(height, width) > _MAX_SIDE:
        return False
    if channels == 1:
        return True
    has_small_groups = groups > 1 and 1 < channels <= _MAX_CHANNELS
    is_one_run = height * width * channels <= toolkit.FLOAT_RUN
    return has_small_groups and width * channels <= _MAX_SIDE and is_one_run


SUITS = toolkit.of_weights(
    f"small groups of 1, 2, 4 or 8 filters, at most {_MAX_SIDE}×{_MAX_SIDE}", _is_depthwise
) & (~quantized() | IS_ONE_RUN)


@dataclass(frozen=True)
class Strip:
    """`pixels` neighbouring outputs of a line, which are summed together to share their loads."""

    pixels: int
    lanes: int
    across: toolkit.Slide

    def uses(self) -> dict[int, list[tuple[int, int]]]:
        """For each input column, counted from the strip's first, the (pixel, tap)s that read it."""
        found: dict[int, list[tuple[int, int]]] = {}
        for pixel in range(self.pixels):
            for tap in range(self.across.size):
                column = pixel * self.across.stride + tap * self.across.dilation
                found.setdefault(column, []).append((pixel, tap))
        return dict(sorted(found.items()))

    def may_be_padding(self, column: int) -> bool:
        """Whether an input column can be outside the image. Only a strip's outer ones can."""
        before, after = self.across.padding or (self.across.reach // 2,) * 2
        return not before <= column <= max(self.uses()) - after


@v.routine
def depthwise(
    x: View,
    padding: View,
    filters: Filters[View],
    out: View,
    lines: OutputLines[Vec],
    down: Taps[Vec],
    margin: Vec,
    *,
    strip: Strip,
    multiplier: int,
    depth: int,
    is_one_run: bool,
) -> None:
    """Convolve some lines, a strip at a time. The last strip of a line overlaps the one before it.

    `padding` is a pixel of zeros, and `margin` the pixels of padding on the left. A group has
    `depth` channels and `multiplier` filters. If the taps are too many for one run, each line of
    them is summed by itself.
    """
    _, height, width, channels = x.shape
    is_large = v.constant(1, "int64") * math.prod(x.shape) >= _UNCACHED_ELEMENTS
    zero = v.constant(0, "float32", strip.lanes)
    first_channels = [lane // multiplier * depth for lane in range(strip.lanes)]
    for image, line in each_line(lines, out):
        for place in (span.start for span in overlapping(out.shape[2], strip.pixels)):
            left = place * strip.across.stride - margin
            for span in overlapping(out.shape[3], strip.lanes):
                inputs = Span(span.start // multiplier * depth, strip.lanes // multiplier * depth)
                with v.when(is_large):  # the next strip's newest inputs, and its outputs
                    newest = x[
                        image, input_of(down, line, down.size - 1), left + strip.across.reach :
                    ]
                    advance = strip.pixels * strip.across.stride
                    for at in range(min(advance, _MAX_PREFETCHED)):
                        newest.prefetch(advance + at - 1, inputs.start)
                    for at in range(strip.pixels):
                        out.prefetch(image, line, place + strip.pixels + at, span.start)
                sums = v.Tile(strip.pixels, initial_sums(filters, span))
                for ky in v.loop(down.size):
                    y = input_of(down, line, ky)
                    is_padding = is_outside(y, height)
                    source = x[image, y, left].unless(is_padding, padding)
                    pitch = v.where(is_padding, 0, channels)
                    part = sums if is_one_run else v.Tile(strip.pixels, zero)
                    weights: dict[int, Vec] = {}
                    for column, uses in strip.uses().items():
                        pixel = source[column * pitch :]
                        if strip.may_be_padding(column):
                            pixel = pixel.unless(is_outside(left + column, width), padding)
                        loaded = pixel[inputs].to("float32")
                        for channel, (at, tap) in itertools.product(range(depth), uses):
                            term = tap * depth + channel
                            if term not in weights:  # loaded late, to spare registers
                                weights[term] = filters.weights[ky, term, span]
                            value = loaded.pick([lane + channel for lane in first_channels])
                            part[at] = v.fma(value, weights[term], part[at])
                    if not is_one_run:
                        for at in range(strip.pixels):
                            sums[at] += part[at]
                for at, result in enumerate(outputs_of(filters, list(sums), span)):
                    out[image, line, place + at, span] = result


def prepare(problem: uk.Problem, target: Target) -> Callable[..., None]:
    """Give the plan for a problem that `SUITS` selects."""
    filters, window, (info,) = filters_of(problem), toolkit.slides(problem.params), problem.inputs
    groups = problem.params["groups"]
    outputs, _, _, depth = problem.params["weights"].shape
    padding = np.full(groups * depth, info.quant.zero_point if info.quant else 0, info.dtype)
    lanes = max(lanes_within(outputs, target), outputs // groups)

    def plan(planner: Planner, x: Strided, out: Strided) -> None:
        x, out = planner.contiguous(x, 2), require_contiguous(out, 1)
        down, across = taps_on(x, window)
        vectors = out.size * down.size * across.size * depth // lanes
        for lines in shared_lines(planner, out, vectors // _VECTORS_PER_NANOSECOND):
            for pixels in widest_within(planner, out.shape[2], _PIXELS):
                depthwise(
                    planner,
                    x=x,
                    padding=planner.keep(padding),
                    filters=filters.with_arrays(planner.keep),
                    out=out,
                    lines=lines,
                    down=down,
                    margin=across.margin,
                    strip=Strip(pixels, lanes, window[1]),
                    multiplier=outputs // groups,
                    depth=depth,
                    is_one_run=IS_ONE_RUN(problem),
                )

    return plan
