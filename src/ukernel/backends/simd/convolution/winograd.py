"""3×3 convolution by Winograd's algorithm: a batch of matrix products between two transforms.

The output's tiles are done a block at a time, so that their transformed planes stay in cache.
"""

from dataclasses import replace

import numpy as np

import ukernel as uk
from ukernel import toolkit
from ukernel import vector as v
from ukernel.backends.simd.convolution import outliers, transforms
from ukernel.backends.simd.convolution.images import lanes_within, require_contiguous, taps_on
from ukernel.backends.simd.convolution.tiling import PaddedImages, TileRange
from ukernel.backends.simd.counts import ceil_div, round_up
from ukernel.backends.simd.product import Gathered, MatrixProduct, PackedWeights
from ukernel.backends.simd.product.epilogue import Epilogue, activation_formula
from ukernel.backends.simd.product.left import odd_pitch
from ukernel.backends.simd.winograd import combine
from ukernel.toolkit import Array, aligned
from ukernel.vector import Int, Planner, Strided, Target, least, select

_BLOCK_BYTES = 300_000  # of a block's planes, which stay in the second cache
_CACHED_WEIGHT_BYTES = 700_000  # each block reads larger weights from further away
_MAX_BYTES_PER_THREAD = 4 << 20  # threads share a larger block, and do not each have their own
_DIRECT_OUTPUTS = 240  # that are summed directly at a time
_ELEMENTS_PER_NANOSECOND = 16  # of a transform

# No activation is written as a clamp, so that it shares its code with ReLU.
_UNBOUNDED = v.Formula(v.clamp, low=np.float32("-inf"), high=np.float32("inf"))

SUITS = toolkit.SUITS_WINOGRAD & toolkit.of_weights(
    "at least 8 channels and 8 filters", lambda shape, groups: min(shape[0], shape[3]) >= 8
)

#: The keys are a tile's side. Larger tiles take fewer products, but have more weights to read.
PREFERRED = {4: toolkit.enough_tiles(4, 9), 2: toolkit.enough_tiles(2, 4)}


def _transformed(product: MatrixProduct, weights: Array, side: int) -> PackedWeights:
    """Compute G·w·Gᵀ, packed. That is linear in w, so it can be taken of the nine packed taps."""
    filters, _, _, channels = weights.shape
    taps = product.pack(weights.reshape(filters, 9, channels).swapaxes(0, 1))
    g, count = transforms.weights_matrix(side), (side + 2) ** 2
    planes = aligned((count, *taps.values.shape[1:]), taps.values.dtype)
    v.run_plan(combine, taps.values, np.kron(g, g).T.copy(), planes)
    return replace(taps, shape=(count, filters, channels), values=planes)


def _planes(planner: Planner, count: int, tiles: Int, width: int) -> Strided:
    """A workspace of (count, tiles, width). A tile touches all of its planes at once."""
    planes = planner.workspace("float32", count, odd_pitch("float32", tiles * width))
    return planes.split(1, tiles, width)


def _block_bytes(weights: PackedWeights) -> int:
    """Each block reads all the weights, so if those are large, it must be large too."""
    size = weights.values.nbytes
    return _BLOCK_BYTES if size <= _CACHED_WEIGHT_BYTES else max(size, 4 * _BLOCK_BYTES)


def _tiles_per_block(total: Int, weights: PackedWeights, threads: int) -> Int:
    """An even number, such that several blocks are of equal size and divide among the threads."""
    planes, filters, channels = weights.shape
    tile_bytes = 4 * planes * (channels + filters)
    max_tiles = max(_block_bytes(weights) // tile_bytes, weights.form.height)
    blocks = ceil_div(total, max_tiles)
    if threads > 1:
        blocks = select(blocks > 1, round_up(blocks, threads), 1)
    return least(ceil_div(total, 2 * blocks) * 2, total)


class Winograd:
    """The plan of the implementation whose tiles have this `side`."""

    def __init__(self, side: int, problem: uk.Problem, target: Target) -> None:
        params = problem.params
        weights = np.require(params["weights"], requirements=["C", "A"])
        filters, _, _, channels = shape = weights.shape
        self._side, self._window, self._bias = side, toolkit.slides(params), params["bias"]
        self._activation = activation_formula(params["activation"]) or _UNBOUNDED
        self._gains, self._limit = outliers.gains_and_limit(weights)
        self._zeros = np.zeros(channels, np.float32)
        self._product = MatrixProduct(target, problem.cpu, problem.inputs[0], problem.output)
        self._transformed = _transformed(self._product, weights, side)
        self._plain = plain = self._product.pack(weights.reshape(1, filters, 9 * channels))
        problem.take_over("weights", lambda: plain.unpack().reshape(shape))

    def __call__(self, planner: Planner, x: Strided, out: Strided) -> None:
        x, out, side = planner.contiguous(x, 1), require_contiguous(out, 1), self._side
        images, height, width, _ = out.shape
        total = images * ceil_div(height, side) * ceil_div(width, side)
        max_tiles = _tiles_per_block(total, self._transformed, planner.threads)
        down, across = taps_on(x, self._window)
        padded = PaddedImages(x, planner.keep(self._zeros), (down.margin, across.margin))
        bias = None if self._bias is None else planner.keep(self._bias)
        epilogue = Epilogue(bias, self._activation, None)

        # Threads take whole blocks if there are enough, and otherwise share each step of a block.
        is_shared = False
        if planner.threads > 1 and _block_bytes(self._transformed) <= _MAX_BYTES_PER_THREAD:
            is_shared = total > max_tiles * (planner.threads - 1)
        for first, length in planner.blocks(total, max_tiles, shared=is_shared):
            tiles = TileRange(first, length, height, width)
            self._plan_block(planner, padded, tiles, max_tiles, epilogue, out)

    def _plan_block(
        self,
        planner: Planner,
        x: PaddedImages[Strided, Int],
        tiles: TileRange[Int],
        max_tiles: Int,
        epilogue: Epilogue[Strided],
        out: Strided,
    ) -> None:
        (planes, filters, channels), side = self._transformed.shape, self._side
        inputs = _planes(planner, planes, max_tiles, channels).sliced(1, 0, tiles.length)
        sums = _planes(planner, planes, max_tiles, filters).sliced(1, 0, tiles.length)
        verdicts = planner.workspace("int64", max_tiles)
        nanoseconds = max_tiles * planes * channels // _ELEMENTS_PER_NANOSECOND
        for first, length in planner.shares(tiles.length, nanoseconds):
            transforms.to_planes(
                planner,
                x=x,
                tiles=tiles._replace(first=tiles.first + first, length=length),
                planes=inputs.sliced(1, first, length),
                screen=outliers.OutlierScreen(planner.keep(self._gains), self._limit),
                verdicts=verdicts.sliced(0, first, length),
                side=side,
                lanes=lanes_within(channels, planner.target),
            )
        places = planner.workspace("int64", max_tiles * side**2, 3)
        counts = planner.workspace("int64", 2)
        outliers.list_outputs(planner, tiles, verdicts, side, places, counts)
        direct_outputs, sound_tiles = (planner.read(counts.at(0, k)) for k in range(2))

        for _ in planner.repeat(least(sound_tiles, 1)):  # not at all, if every tile is direct
            max_shape = planes, max_tiles
            self._product.plan(planner, inputs, self._transformed, sums, max_shape=max_shape)
            nanoseconds = max_tiles * planes * filters // _ELEMENTS_PER_NANOSECOND
            for first, length in planner.shares(tiles.length, nanoseconds):
                transforms.from_planes(
                    planner,
                    planes=sums.sliced(1, first, length),
                    tiles=tiles._replace(first=tiles.first + first, length=length),
                    verdicts=verdicts.sliced(0, first, length),
                    epilogue=epilogue,
                    out=out,
                    side=side,
                    lanes=lanes_within(filters, planner.target),
                )
        max_outputs = least(max_tiles * side**2, _DIRECT_OUTPUTS)
        for first, length in planner.blocks(direct_outputs, max_outputs):
            some = places.sliced(0, first, length)
            self._plan_direct(planner, x, some, max_outputs, epilogue, out)

    def _plan_direct(
        self,
        planner: Planner,
        x: PaddedImages[Strided, Int],
        places: Strided,
        max_outputs: Int,
        epilogue: Epilogue[Strided],
        out: Strided,
    ) -> None:
        """Sum the outputs at these places as the general convolution does."""
        (_, filters, depth), count = self._plain.shape, places.shape[0]

        def fill(block: Strided, first_batch: Int, first_row: Int) -> None:
            own = places.sliced(0, first_row, block.shape[1])
            lanes = lanes_within(len(self._zeros), planner.target)
            outliers.copy_windows(planner, x, own, block.at(0, 0), lanes=lanes)

        sums = planner.workspace("float32", 1, max_outputs, filters).sliced(1, 0, count)
        windows = Gathered((1, count, depth), "float32", fill)
        self._product.plan(planner, windows, self._plain, sums, max_shape=(1, max_outputs))
        lanes = lanes_within(filters, planner.target)
        outliers.store_sums(planner, sums.at(0, 0), places, epilogue, out, lanes=lanes)
