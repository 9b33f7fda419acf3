"""3×3 convolution by Winograd's algorithm: a batch of products between two transforms."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

import ukernel as uk
from ukernel import toolkit
from ukernel import vector as v
from ukernel.backends.simd.convolution import transforms
from ukernel.backends.simd.convolution.images import lanes_within, taps_on, with_dense
from ukernel.backends.simd.convolution.transforms import Tiles
from ukernel.backends.simd.product import Packed, Product
from ukernel.backends.simd.product.finish import Finish, activation_formula
from ukernel.backends.simd.winograd import combine
from ukernel.toolkit import Array, aligned
from ukernel.vector import Planner, Strided, Target, least

_BLOCK_BYTES = 300_000  # of a block's planes, which stay in the second cache
_CACHED_WEIGHTS = 700_000  # bytes; more than that are read from further away by each block
_LINE = toolkit.CACHE_LINE // 4  # floats
_LARGEST_TERM = 2.0**116  # which the transforms' gain leaves finite

# No activation, in the form of ReLU's, so that the two share their code.
_UNBOUNDED = v.Formula(v.clamp, low=np.float32("-inf"), high=np.float32("inf"))

SUITS = toolkit.SUITS_WINOGRAD & toolkit.of_weights(
    "at least 8 channels and 8 filters", lambda shape, groups: min(shape[0], shape[3]) >= 8
)

#: By a tile's side. Larger tiles take fewer products but more weights, which each call reads.
PREFERRED = {4: toolkit.enough_tiles(4, 9), 2: toolkit.enough_tiles(2, 4)}


def _transformed(product: Product, weights: Array, side: int) -> Packed:
    """G·w·Gᵀ, packed. It is linear, so it is taken of the nine packed taps."""
    filters, _, _, channels = weights.shape
    taps = product.pack(weights.reshape(filters, 9, channels).swapaxes(0, 1))
    g, count = transforms.weights_matrix(side), (side + 2) ** 2
    planes = aligned((count, *taps.values.shape[1:]), taps.values.dtype)
    v.run_plan(combine, taps.values, np.kron(g, g).T.copy(), planes)
    return replace(taps, shape=(count, filters, channels), values=planes)


def _limit(weights: Array) -> np.int32:
    """The bits of the largest input that cannot overflow a transform; −1 if there is none."""
    largest = np.maximum(weights.max(initial=0), -weights.min(initial=0))
    gain = float(largest) * weights[:1].size
    if not gain < _LARGEST_TERM:
        return np.int32(-1)
    return np.float32(_LARGEST_TERM / max(gain, 1)).view(np.int32)


def _planes(planner: Planner, count: int, tiles: Any, width: int) -> Strided:
    """They are an odd number of cache lines apart, since a tile touches them all at once."""
    pitch = (tiles * width + (2 * _LINE - 1)) // (2 * _LINE) * (2 * _LINE) + _LINE
    return planner.workspace("float32", count, pitch).split(1, tiles, width)


def _block_size(total: Any, tile_bytes: int, weights: Packed, threads: int) -> Any:
    """Tiles in a block. It reads all the weights, so if they are large, it must be large too."""
    size = weights.values.nbytes
    room = _BLOCK_BYTES if size <= _CACHED_WEIGHTS else max(size, 4 * _BLOCK_BYTES)
    longest = max(room // max(tile_bytes, 1), weights.form.height)
    blocks = (total + (longest - 1)) // longest
    if blocks > 1:
        blocks = (blocks + (threads - 1)) // threads * threads
    return least((total + (2 * blocks - 1)) // (2 * blocks) * 2, total)


def prepare(side: int, problem: uk.Problem, target: Target) -> Callable[..., None]:
    params, window, count = problem.params, toolkit.slides(problem.params), (side + 2) ** 2
    weights = np.require(params["weights"], requirements=["C", "A"])
    filters, _, _, channels = weights.shape
    product = Product(target, problem.inputs[0], problem.output)
    packed, limit = _transformed(product, weights, side), _limit(weights)
    zeros = np.zeros(channels, np.float32)
    activation = activation_formula(params["activation"]) or _UNBOUNDED

    def plan(planner: Planner, x: Strided, out: Strided) -> None:
        x, out = with_dense(x, 1), with_dense(out, 1)
        grid = [(length + (side - 1)) // side for length in out.shape[1:3]]
        total = out.shape[0] * grid[0] * grid[1]
        size = _block_size(total, 4 * count * (channels + filters), packed, planner.threads)
        bias = None if params["bias"] is None else planner.keep(params["bias"])
        margins = tuple(taps.margin for taps in taps_on(x, window))
        source = {"x": x, "zeros": planner.keep(zeros), "margins": margins, "side": side}
        sink = {"finish": Finish(bias, activation, None), "out": out}

        # Threads take whole blocks if there are enough, and else share each step of a block.
        by_blocks = planner.threads > 1 and total > size * (planner.threads - 1)
        for start, length in planner.blocks(total, size, shared=by_blocks):
            inputs, sums = (
                _planes(planner, count, size, n).sliced(1, 0, length) for n in (channels, filters)
            )
            largest = planner.workspace("int32", size)
            for first, some in planner.shares(length, size * count * channels // 16):
                transforms.to_planes(
                    planner,
                    tiles=Tiles(start + first, some, *grid),
                    planes=inputs.sliced(1, first, some),
                    largest=largest.sliced(0, first, some),
                    lanes=lanes_within(channels, target),
                    **source,
                )
            product.plan(planner, inputs, packed, sums, longest=(count, size))
            for first, some in planner.shares(length, size * count * filters // 16):
                tiles = Tiles(start + first, some, *grid)
                transforms.from_planes(
                    planner,
                    planes=sums.sliced(1, first, some),
                    tiles=tiles,
                    side=side,
                    lanes=lanes_within(filters, target),
                    **sink,
                )
                transforms.directly(
                    planner,
                    tiles=tiles,
                    largest=largest.sliced(0, first, some),
                    limit=limit,
                    weights=planner.keep(weights),
                    **source,
                    **sink,
                )

    return plan
