"""Convolution with few filters, which would leave a product's lanes idle.

Here the lanes run along the lines. A band of the image is copied to a padded plane for each
channel, so that each tap of each pixel is a fixed distance away. The bits are those of `general`.
"""

import math
from collections.abc import Callable

import numpy as np

import ukernel as uk
from ukernel import toolkit
from ukernel import vector as v
from ukernel.backends.simd.convolution.bands import Bands
from ukernel.backends.simd.counts import round_up
from ukernel.backends.simd.product.epilogue import Epilogue, activated, activation_formula
from ukernel.backends.simd.product.left import odd_pitch
from ukernel.backends.simd.product.weights import in_panels
from ukernel.selectors import Selector, param
from ukernel.vector import Formula, Planner, Span, Strided, Target, Vec, View, select

# The keys are how many taps use each pixel. The more do, the better the copy is repaid.
_MAX_FILTERS = {4: 8, 9: 24, 12: 56}
_WHOLE_TILE = 32  # filters, which leave none of a product's lanes idle
_MAX_TINY_LAYER = 4  # filters times channels; the patches of such a layer are slow to copy
_MIN_REGISTERS = {1: 8, 2: 4, 3: 4}  # by a tile's height, so that it has enough independent sums
_PRODUCTS_PER_NANOSECOND = 100


def _repays_its_copies(problem: uk.Problem) -> bool:
    filters, height, width, channels = problem.params["weights"].shape
    uses = height * width / math.prod(problem.params["stride"])
    if uses < 1:
        return bool(filters * channels <= _MAX_TINY_LAYER)
    has_few = any(uses >= low and filters <= high for low, high in _MAX_FILTERS.items())
    return has_few and filters != _WHOLE_TILE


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


@v.routine
def _list_taps(offsets: View, planes: View, *, strides: tuple[int, int]) -> None:
    """Write the index in the planes of each (ky, kx, channel), for a band's first output."""
    down, across = strides
    for ky in v.loop(offsets.shape[0]):
        for kx in v.loop(offsets.shape[1]):
            for channel in v.loop(offsets.shape[2]):
                index = ky % down, kx % across, channel, ky // down, kx // across
                places = zip(index, planes.strides, strict=True)
                offsets[ky, kx, channel] = sum(place * stride for place, stride in places) // 4


@v.routine
def planar(
    planes: View, offsets: View, weights: View, sums: View, *, tile: tuple[int, int]
) -> None:
    """Compute `sums` of (panels·height, pixels), a tile of (height, lanes) at a time.

    `weights` are (panels, depth, height). The pixels are a whole number of tiles.
    """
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


def _epilogue(total: Vec, *bias: Vec, activation: Formula | None, dtype: str) -> Vec:
    biased = total + bias[0] if bias else total
    return activated(biased, Epilogue[View](None, activation, None)).to(dtype)


def _tile(target: Target, filters: int) -> tuple[int, int]:
    """The filters and the pixels of a register tile. The filters are spread evenly over panels."""
    max_height, registers = target.tiles["float32"]
    height = math.ceil(filters / math.ceil(filters / max_height))
    return height, max(registers, _MIN_REGISTERS.get(height, 1)) * target.lanes("float32")


def prepare(problem: uk.Problem, target: Target) -> Callable[..., None]:
    """Pack the weights, and give the plan."""
    params, window = problem.params, toolkit.slides(problem.params)
    filters, *taps = params["weights"].shape
    height, lanes = tile = _tile(target, filters)
    weights = in_panels(params["weights"].astype(np.float32).reshape(1, filters, -1), height)[0]
    biases = [] if params["bias"] is None else [params["bias"].astype(np.float32)]
    activation = activation_formula(params["activation"])
    epilogue = Formula(_epilogue, activation=activation, dtype=problem.output.dtype_name)

    def plan(planner: Planner, x: Strided, out: Strided) -> None:
        if out.size == 0:
            return
        images = out.shape[0]
        is_shared = planner.is_worth_sharing(out.size * math.prod(taps) // _PRODUCTS_PER_NANOSECOND)
        two_for_each_thread = (2 * planner.threads - 1) // images + 1
        bands = Bands(x, out, window, lanes, min_count=select(is_shared, two_for_each_thread, 1))
        offsets = planner.workspace("int64", *taps)
        _list_taps(planner, offsets, bands.layout, strides=params["stride"])
        offsets = Strided.packed(offsets.address, [offsets.size], "int64")
        pixels = round_up(bands.lines.length * bands.pitch, lanes)

        for index in planner.repeat(images * bands.count, is_shared):
            image, band = divmod(index, bands.count)
            planes = bands.copy(planner, x.at(0, image), band)
            sums = planner.workspace("float32", len(weights) * height, odd_pitch("float32", pixels))
            sums = sums.sliced(1, 0, pixels)
            planar(planner, planes, offsets, planner.keep(weights), sums, tile=tile)

            sums = sums.sliced(0, 0, filters).split(1, bands.lines.length, bands.pitch)
            sums = sums.sliced(2, 0, bands.columns.length).with_axes([1, 2, 0])
            sink = bands.of(out.at(0, image), band)
            kept = [planner.keep(bias).broadcast_to(sink.shape) for bias in biases]
            planner.elementwise(epilogue, [sums, *kept], [sink])

    return plan
