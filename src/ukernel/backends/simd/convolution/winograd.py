"""3×3 convolution by Winograd's algorithm: a batch of products between two transforms."""

from dataclasses import replace
from typing import Any

import numpy as np

import ukernel as uk
from ukernel import toolkit
from ukernel import vector as v
from ukernel.backends.simd.convolution import outliers, transforms
from ukernel.backends.simd.convolution.images import (
    densely,
    lanes_within,
    require_contiguous,
    taps_on,
)
from ukernel.backends.simd.convolution.tiling import PaddedImages, TileRange
from ukernel.backends.simd.product import Gathered, MatrixProduct, PackedWeights
from ukernel.backends.simd.product.epilogue import Epilogue, activation_formula
from ukernel.backends.simd.winograd import combine
from ukernel.toolkit import Array, aligned
from ukernel.vector import Planner, Strided, Target, least

_BLOCK_BYTES = 300_000  # of a block's planes, which stay in the second cache
_CACHED_WEIGHTS = 700_000  # bytes; more than that are read from further away by each block
_LINE = toolkit.CACHE_LINE // 4  # floats
_DIRECT_OUTPUTS = 240  # at a time

# No activation, in the form of ReLU's, so that the two share their code.
_UNBOUNDED = v.Formula(v.clamp, low=np.float32("-inf"), high=np.float32("inf"))

SUITS = toolkit.SUITS_WINOGRAD & toolkit.of_weights(
    "at least 8 channels and 8 filters", lambda shape, groups: min(shape[0], shape[3]) >= 8
)

#: By a tile's side. Larger tiles take fewer products but more weights, which each call reads.
PREFERRED = {4: toolkit.enough_tiles(4, 9), 2: toolkit.enough_tiles(2, 4)}


def _transformed(product: MatrixProduct, weights: Array, side: int) -> PackedWeights:
    """G·w·Gᵀ, packed. It is linear, so it is taken of the nine packed taps."""
    filters, _, _, channels = weights.shape
    taps = product.pack(weights.reshape(filters, 9, channels).swapaxes(0, 1))
    g, count = transforms.weights_matrix(side), (side + 2) ** 2
    planes = aligned((count, *taps.values.shape[1:]), taps.values.dtype)
    v.run_plan(combine, taps.values, np.kron(g, g).T.copy(), planes)
    return replace(taps, shape=(count, filters, channels), values=planes)


def _planes(planner: Planner, count: int, tiles: Any, width: int) -> Strided:
    """They are an odd number of cache lines apart, since a tile touches them all at once."""
    pitch = (tiles * width + (2 * _LINE - 1)) // (2 * _LINE) * (2 * _LINE) + _LINE
    return planner.workspace("float32", count, pitch).split(1, tiles, width)


def _block_size(total: Any, tile_bytes: int, weights: PackedWeights, threads: int) -> Any:
    """Tiles in a block. It reads all the weights, so if they are large, it must be large too."""
    size = weights.values.nbytes
    room = _BLOCK_BYTES if size <= _CACHED_WEIGHTS else max(size, 4 * _BLOCK_BYTES)
    longest = max(room // max(tile_bytes, 1), weights.form.height)
    blocks = (total + (longest - 1)) // longest
    if blocks > 1:
        blocks = (blocks + (threads - 1)) // threads * threads
    return least((total + (2 * blocks - 1)) // (2 * blocks) * 2, total)


class Winograd:
    """The plan of a row whose tiles have this `side`."""

    def __init__(self, side: int, problem: uk.Problem, target: Target) -> None:
        params = problem.params
        weights = np.require(params["weights"], requirements=["C", "A"])
        filters, _, _, channels = shape = weights.shape
        self._side, self._window, self._bias = side, toolkit.slides(params), params["bias"]
        self._activation = activation_formula(params["activation"]) or _UNBOUNDED
        self._gains, self._limit = outliers.gains_and_limit(weights)
        self._zeros = np.zeros(channels, np.float32)
        self._product = MatrixProduct(target, problem.inputs[0], problem.output)
        self._transformed = _transformed(self._product, weights, side)
        self._plain = plain = self._product.pack(weights.reshape(1, filters, 9 * channels))
        problem.take_over("weights", lambda: plain.unpack().reshape(shape))

    def __call__(self, planner: Planner, x: Strided, out: Strided) -> None:
        x, out, side = densely(planner, x, 1), require_contiguous(out, 1), self._side
        images, height, width, filters = out.shape
        total = images * ((height + (side - 1)) // side) * ((width + (side - 1)) // side)
        count, _, channels = self._transformed.shape
        size = _block_size(
            total, 4 * count * (channels + filters), self._transformed, planner.threads
        )
        down, across = taps_on(x, self._window)
        padded = PaddedImages(x, planner.keep(self._zeros), (down.margin, across.margin))
        bias = None if self._bias is None else planner.keep(self._bias)
        epilogue = Epilogue(bias, self._activation, None)

        # Threads take whole blocks if there are enough, and else share each step of a block.
        by_blocks = planner.threads > 1 and total > size * (planner.threads - 1)
        for start, length in planner.blocks(total, size, shared=by_blocks):
            self._block(
                planner, padded, TileRange(start, length, height, width), size, epilogue, out
            )

    def _block(
        self,
        planner: Planner,
        x: PaddedImages,
        tiles: TileRange,
        size: Any,
        epilogue: Epilogue,
        out: Strided,
    ) -> None:
        """Up to `size` tiles."""
        (count, filters, channels), side = self._transformed.shape, self._side
        inputs, sums = (
            _planes(planner, count, size, n).sliced(1, 0, tiles.length) for n in (channels, filters)
        )
        verdicts = planner.workspace("int64", size)
        for first, some in planner.shares(tiles.length, size * count * channels // 16):
            transforms.to_planes(
                planner,
                x=x,
                tiles=tiles._replace(first=tiles.first + first, length=some),
                planes=inputs.sliced(1, first, some),
                screen=outliers.OutlierScreen(planner.keep(self._gains), self._limit),
                verdicts=verdicts.sliced(0, first, some),
                side=side,
                lanes=lanes_within(channels, planner.target),
            )
        places = planner.workspace("int64", size * side**2, 3)
        counts = planner.workspace("int64", 2)
        outliers.list_outputs(planner, tiles, verdicts, side, places, counts)
        direct_outputs, sound_tiles = (planner.read(counts.at(0, k)) for k in range(2))

        for _ in planner.repeat(least(sound_tiles, 1)):
            self._product.plan(planner, inputs, self._transformed, sums, longest=(count, size))
            for first, some in planner.shares(tiles.length, size * count * filters // 16):
                transforms.from_planes(
                    planner,
                    planes=sums.sliced(1, first, some),
                    tiles=tiles._replace(first=tiles.first + first, length=some),
                    verdicts=verdicts.sliced(0, first, some),
                    epilogue=epilogue,
                    out=out,
                    side=side,
                    lanes=lanes_within(filters, planner.target),
                )
        longest = least(size * side**2, _DIRECT_OUTPUTS)
        for part in planner.blocks(direct_outputs, longest):
            self._directly(planner, x, places.sliced(0, *part), longest, epilogue, out)

    def _directly(
        self,
        planner: Planner,
        x: PaddedImages,
        places: Strided,
        longest: Any,
        epilogue: Epilogue,
        out: Strided,
    ) -> None:
        """The outputs at up to so many places, by the general row's product."""
        (_, filters, depth), count = self._plain.shape, places.shape[0]

        def fill(block: Strided, _: Any, first: Any) -> None:
            own = places.sliced(0, first, block.shape[1])
            lanes = lanes_within(len(self._zeros), planner.target)
            outliers.copy_windows(planner, x, own, block.at(0, 0), lanes=lanes)

        sums = planner.workspace("float32", 1, longest, filters).sliced(1, 0, count)
        windows = Gathered((1, count, depth), fill)
        self._product.plan(planner, windows, self._plain, sums, longest=(1, longest))
        lanes = lanes_within(filters, planner.target)
        outliers.store_sums(planner, sums.at(0, 0), places, epilogue, out, lanes=lanes)
