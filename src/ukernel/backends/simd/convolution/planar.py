"""Convolution with few filters, which would leave a product's lanes idle. Lanes run along lines.

A band of the image is copied to a padded plane for each channel, so that each tap of each pixel
is a fixed distance away. The sums are those of `general`, bit for bit.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

import ukernel as uk
from ukernel import toolkit
from ukernel import vector as v
from ukernel.backends.simd.convolution.images import Taps, taps_on
from ukernel.backends.simd.product.epilogue import Epilogue, activated, activation_formula
from ukernel.backends.simd.product.weights import in_panels
from ukernel.selectors import Selector, param
from ukernel.vector import Formula, Planner, Span, Strided, Target, Vec, View, least, most

# By how many taps use each pixel.
_MAX_FILTERS = {4: 8, 9: 24, 12: 56}
_BAND_BYTES = 300_000  # of planes, which stay in the second cache
_LINE = toolkit.CACHE_LINE // 4  # floats


def _repays_its_copies(problem: uk.Problem) -> bool:
    filters, height, width, channels = problem.params["weights"].shape
    uses = height * width / math.prod(problem.params["stride"])
    is_few = any(uses >= low and filters <= high for low, high in _MAX_FILTERS.items())
    is_sparse_and_tiny = uses < 1 and filters * channels <= 4  # whose patches are slow to copy
    return bool((is_few and filters != 32) or is_sparse_and_tiny)  # 32 fill a product's tile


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


def _with_epilogue(total: Vec, *bias: Vec, activation: Any, dtype: str) -> Vec:
    biased = total + bias[0] if bias else total
    return activated(biased, Epilogue(None, activation, None)).to(dtype)


def _tile(target: Target, filters: int) -> tuple[int, int]:
    """Filters and pixels. A low tile is wider, to have enough sums under way."""
    highest, registers = target.tiles["float32"]
    height = -(-filters // -(-filters // highest))
    return height, max(registers, {1: 8, 2: 4, 3: 4}.get(height, 1)) * target.lanes("float32")


def _odd_lines(floats: Any) -> Any:
    """Planes so far apart do not meet in a cache's sets."""
    return (floats + (2 * _LINE - 1)) // (2 * _LINE) * (2 * _LINE) + _LINE


class _Bands:
    """How the images are cut into `count` bands each, of `lines` outputs. The last two overlap.

    `layout` is that of a band's planes: (vertical phase, horizontal phase, channel, line, pixel).
    """

    def __init__(
        self, x: Strided, out: Strided, window: Sequence[toolkit.Slide], lanes: int, fewest: Any
    ) -> None:
        (down, across), (_, lines, width, filters) = taps_on(x, window), out.shape
        below, beyond = ((axis.size - 1) // axis.stride for axis in window)
        self.strides = down.stride, across.stride
        self._rows = _Phase.each(down, x.shape[1], lines + below)
        self._columns = _Phase.each(across, x.shape[2], width + beyond)
        self.pitch = width  # a line's padding on the left serves the one before it on the right
        for _, count, margin in self._columns:
            self.pitch = most(self.pitch, most(margin + count, width + beyond - margin))

        planes = len(self._rows), len(self._columns), x.shape[3]
        fitting = _BAND_BYTES // (4 * (math.prod(planes) + filters) * self.pitch)
        self.count = most((lines - 1) // most(fitting, 2 * below + 2) + 1, least(fewest, lines))
        self.lines = (lines - 1) // self.count + 1
        self._slack = 0  # all bands copy as many lines, so those at the edges need room for more
        for _, count, margin in self._rows:
            self._slack = most(self._slack, most(margin, lines + below - margin - count))
        size = _odd_lines((self.lines + below + 2 * self._slack + 1) * self.pitch + lanes)
        self._room = Strided.packed(0, (*planes, size), "float32")
        self.layout = self._room.split(3, self.lines + below, self.pitch)

    def planes(self, planner: Planner, image: Strided, top: Any) -> Strided:
        """Those for the outputs from line `top` on, as one run of floats."""
        room = planner.workspace("float32", self._room.size)
        _clear(planner, room)
        room = replace(room, address=room.address + 4 * self._slack * self.pitch)
        planes, (down, across) = replace(self.layout, address=room.address), self.strides
        for (j, row), (k, column) in itertools.product(
            *map(enumerate, (self._rows, self._columns))
        ):
            held = least(planes.shape[3], row.count)
            skipped = least(most(top - row.margin, 0), row.count - held)
            source = _every(image, 0, row.first + skipped * down, held, down)
            source = _every(source, 1, column.first, column.count, across)
            sink = planes.at(0, j).at(0, k).with_axes([1, 2, 0])
            sink = sink.sliced(0, row.margin + skipped - top, held)
            sink = sink.sliced(1, column.margin, column.count)
            if source.size and source.dtype == np.float32:
                planner.copy(source, sink)
            elif source.size:
                planner.elementwise(Formula(_widened), [source], [sink])
        return room


def prepare(problem: uk.Problem, target: Target) -> Callable[..., None]:
    params, window = problem.params, toolkit.slides(problem.params)
    filters, *taps = params["weights"].shape
    height, lanes = tile = _tile(target, filters)
    weights = in_panels(params["weights"].astype(np.float32).reshape(1, filters, -1), height)[0]
    biases = [] if params["bias"] is None else [params["bias"].astype(np.float32)]
    activation = activation_formula(params["activation"])
    epilogue = Formula(_with_epilogue, activation=activation, dtype=problem.output.dtype_name)

    def plan(planner: Planner, x: Strided, out: Strided) -> None:
        if not out.size:
            return
        images, lines, width, _ = out.shape
        is_shared = planner.is_worth_sharing(out.size * math.prod(taps) // 100)
        fewest = (2 * planner.threads - 1) // images + 1 if is_shared else 1
        bands, offsets = _Bands(x, out, window, lanes, fewest), planner.workspace("int64", *taps)
        _list_taps(planner, offsets, bands.layout, strides=bands.strides)
        offsets = Strided.packed(offsets.address, [offsets.size], "int64")
        pixels = (bands.lines * bands.pitch + (lanes - 1)) // lanes * lanes

        for turn in planner.repeat(images * bands.count, is_shared):
            image, band = divmod(turn, bands.count)
            top = least(band * bands.lines, lines - bands.lines)
            planes = bands.planes(planner, x.at(0, image), top)
            sums = planner.workspace("float32", len(weights) * height, _odd_lines(pixels))
            planar(
                planner,
                planes,
                offsets,
                planner.keep(weights),
                sums.sliced(1, 0, pixels),
                tile=tile,
            )
            sums = sums.sliced(0, 0, filters).split(1, bands.lines, bands.pitch).sliced(2, 0, width)
            sink = out.at(0, image).sliced(0, top, bands.lines)
            kept = [planner.keep(bias).broadcast_to(sink.shape) for bias in biases]
            planner.elementwise(epilogue, [sums.with_axes([1, 2, 0]), *kept], [sink])

    return plan


def _every(x: Strided, axis: int, first: Any, count: Any, step: int) -> Strided:
    """`count` places along an axis, a step apart."""
    return x.sliced(axis, first, count * step).split(axis, count, step).at(axis + 1, 0)
