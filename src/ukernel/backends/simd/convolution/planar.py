"""Convolution with few filters, which would leave a product's lanes idle. Lanes run along lines.

A band of the image is copied to a padded plane for each channel, so that each tap of each pixel
is a fixed distance away. The sums are those of `general`, bit for bit.
"""

import itertools
import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

import ukernel as uk
from ukernel import toolkit
from ukernel import vector as v
from ukernel.backends.simd.convolution.images import Taps, taps_on
from ukernel.backends.simd.product.finish import Finish, activated, activation_formula
from ukernel.backends.simd.product.weights import in_panels
from ukernel.selectors import Selector, param
from ukernel.vector import Formula, Planner, Span, Strided, Target, Vec, View, least, most

# By how many taps use each pixel.
_MOST_FILTERS = {4: 8, 9: 24, 12: 56}
_BAND_BYTES = 300_000  # of planes, which stay in the second cache
_LINE = toolkit.CACHE_LINE // 4  # floats


def _repays_its_copies(problem: uk.Problem) -> bool:
    filters, height, width, channels = problem.params["weights"].shape
    uses = height * width / math.prod(problem.params["stride"])
    is_few = any(uses >= low and filters <= high for low, high in _MOST_FILTERS.items())
    return (is_few and filters != 32) or max(filters, channels) <= 4  # 32 fill a product's tile


SUITS = (
    toolkit.of_weights("one group", lambda shape, groups: groups == 1 and all(shape))
    & param(dilation=1, weights_quant=None)
    & Selector(
        "strides of 1 or 2",
        lambda problem: max(problem.params["stride"]) <= 2,
        lambda problem: f"given stride={problem.params['stride']}",
    )
)
PREFERRED = toolkit.enough_tiles(4, 9) & Selector(
    "few filters for the size of its window",
    _repays_its_copies,
    lambda problem: f"given weights of {problem.params['weights'].shape}",
)


class _Phase(NamedTuple):
    """Along one axis, the pixels that every other tap meets, if the stride is 2; or else all.

    There are `count` from `first` on, and they follow `margin` places of padding in a plane.
    """

    first: Any
    count: Any
    margin: Any

    @classmethod
    def each(cls, taps: Taps, length: Any, places: Any) -> list["_Phase"]:
        """For so many pixels, and planes of so many places."""
        found = []
        for phase in range(min(taps.stride, taps.size)):
            margin = least(most(-((phase - taps.margin) // taps.stride), 0), places)
            first = taps.pixel(margin, phase)
            count = least(most(-((first - length) // taps.stride), 0), places - margin)
            found.append(cls(first, count, margin))
        return found


@v.routine
def _list_taps(offsets: View, planes: View, *, strides: tuple[int, int]) -> None:
    """Where each of (ky, kx, channel) lies in the planes, for their first pixel."""
    for ky in v.loop(offsets.shape[0]):
        for kx in v.loop(offsets.shape[1]):
            (down, row), (across, column) = (
                (k // n, k % n) for k, n in zip((ky, kx), strides, strict=True)
            )
            for channel in v.loop(offsets.shape[2]):
                places = zip((row, column, channel, down, across), planes.strides, strict=True)
                offsets[ky, kx, channel] = sum(place * stride for place, stride in places) // 4


@v.routine
def _clear(room: View, *, target: Target) -> None:
    for span in v.over(room.shape[0], target.lanes("float32")):
        room[span] = 0


@v.routine
def planar(
    planes: View, offsets: View, weights: View, sums: View, *, tile: tuple[int, int]
) -> None:
    """`weights` are (panels, depth, height), and `sums` (panels·height, pixels) in whole tiles."""
    height, lanes = tile
    depth, zeros = offsets.shape[0], v.constant(0, "float32", lanes)
    for first in v.loop(0, sums.shape[1], lanes):
        pixels, span = planes[first:], Span(first, lanes)
        for start in v.loop(0, depth, toolkit.FLOAT_RUN):
            for panel in v.loop(weights.shape[0]):
                run, own = v.Tile(height, zeros), weights[panel].reshaped(depth, height)
                for step in v.loop(start, v.at_most(start + toolkit.FLOAT_RUN, depth)):
                    values = pixels[Span(offsets[step], lanes)]
                    for row in range(height):
                        run[row] = v.fma(values, own[step, row], run[row])
                for is_first in (True, False):
                    with v.when((start == 0) == is_first):
                        for row, part in enumerate(run):
                            totals = sums[panel * height + row]
                            totals[span] = part + (0 if is_first else totals[span])


def _widened(x: Vec) -> Vec:
    return x.to("float32")


def _finished(total: Vec, *bias: Vec, activation: Any, dtype: str) -> Vec:
    biased = total + bias[0] if bias else total
    return activated(biased, Finish(None, activation, None)).to(dtype)


def _tile(target: Target, filters: int) -> tuple[int, int]:
    """Filters and pixels. A low tile is wider, to have enough sums under way."""
    highest, registers = target.tiles["float32"]
    height = -(-filters // -(-filters // highest))
    return height, max(registers, {1: 8, 2: 4, 3: 4}.get(height, 1)) * target.lanes("float32")


def _odd_lines(floats: Any) -> Any:
    """Planes so far apart do not meet in a cache's sets."""
    return (floats + (2 * _LINE - 1)) // (2 * _LINE) * (2 * _LINE) + _LINE


def prepare(problem: uk.Problem, target: Target) -> Callable[..., None]:
    params, window = problem.params, toolkit.slides(problem.params)
    filters, *taps_shape, channels = params["weights"].shape
    height, lanes = tile = _tile(target, filters)
    weights = in_panels(params["weights"].astype(np.float32).reshape(1, filters, -1), height)[0]
    biases = [] if params["bias"] is None else [params["bias"].astype(np.float32)]
    activation = activation_formula(params["activation"])
    finish = Formula(_finished, activation=activation, dtype=problem.output.dtype_name)
    strides = window[0].stride, window[1].stride
    below, beyond = ((axis.size - 1) // axis.stride for axis in window)

    def plan(planner: Planner, x: Strided, out: Strided) -> None:
        (down, across), (images, lines, width, _) = taps_on(x, window), out.shape
        if not out.size:
            return
        rows = _Phase.each(down, x.shape[1], lines + below)
        columns = _Phase.each(across, x.shape[2], width + beyond)
        pitch = width  # one line's padding on the left serves the last as that on its right
        for _, count, margin in columns:
            pitch = most(pitch, most(margin + count, width + beyond - margin))

        is_shared = planner.is_worth_sharing(out.size * weights.shape[1] // 100)
        count = len(rows) * len(columns) * channels
        band = most(_BAND_BYTES // (4 * (count + filters) * pitch), 2 * below + 2)
        bands = (lines + band - 1) // band
        if is_shared:
            bands = most(bands, least((2 * planner.threads - 1) // images + 1, lines))
        band = (lines + bands - 1) // bands
        # All bands copy as many lines, so those at the image's edges need room for more.
        slack = 0
        for _, held, margin in rows:
            slack = most(slack, most(margin, lines + below - margin - held))
        plane = _odd_lines((band + below + 2 * slack + 1) * pitch + lanes)
        pixels = (band * pitch + (lanes - 1)) // lanes * lanes
        shape = len(rows), len(columns), channels, band + below, pitch
        layout = Strided.packed(0, (*shape[:3], plane), "float32")
        layout = replace(layout, shape=shape, strides=(*layout.strides[:3], 4 * pitch, 4))
        offsets = planner.workspace("int64", *taps_shape, channels)
        _list_taps(planner, offsets, layout, strides=strides)

        for turn in planner.repeat(images * bands, is_shared):
            image, top = x.at(0, turn // bands), least(turn % bands * band, lines - band)
            room = planner.workspace("float32", count * plane)
            _clear(planner, room)
            planes = replace(layout, address=room.address + 4 * slack * pitch)
            for (j, row), (k, column) in itertools.product(enumerate(rows), enumerate(columns)):
                held = least(band + below, row.count)
                skipped = least(most(top - row.margin, 0), row.count - held)
                source = _every(image, 0, row.first + skipped * strides[0], held, strides[0])
                source = _every(source, 1, column.first, column.count, strides[1])
                sink = planes.at(0, j).at(0, k).with_axes([1, 2, 0])
                sink = sink.sliced(0, row.margin + skipped - top, held)
                sink = sink.sliced(1, column.margin, column.count)
                if source.size and source.dtype == np.float32:
                    planner.copy(source, sink)
                elif source.size:
                    planner.elementwise(Formula(_widened), [source], [sink])

            sums = planner.workspace("float32", len(weights) * height, _odd_lines(pixels))
            planar(
                planner,
                planes=Strided.packed(planes.address, [count * plane], "float32"),
                offsets=Strided.packed(offsets.address, [offsets.size], "int64"),
                weights=planner.keep(weights),
                sums=sums.sliced(1, 0, pixels),
                tile=tile,
            )
            sums = sums.sliced(0, 0, filters).split(1, band, pitch).sliced(2, 0, width)
            sink = out.at(0, turn // bands).sliced(0, top, band)
            kept = [planner.keep(bias).broadcast_to(sink.shape) for bias in biases]
            planner.elementwise(finish, [sums.with_axes([1, 2, 0]), *kept], [sink])

    return plan


def _every(x: Strided, axis: int, first: Any, count: Any, step: int) -> Strided:
    """`count` places along an axis, a step apart."""
    return x.sliced(axis, first, count * step).split(axis, count, step).at(axis + 1, 0)
