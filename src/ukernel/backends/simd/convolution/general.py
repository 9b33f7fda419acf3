"""Any convolution, as a matrix product of patches and weights (im2col).

The patches are never all in memory: each thread copies a block of them at a time.
"""

import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Generic, NamedTuple

import numpy as np

import ukernel as uk
from ukernel import toolkit
from ukernel import vector as v
from ukernel.backends.simd.convolution.images import (
    Taps,
    input_of,
    is_outside,
    require_contiguous,
    taps_on,
)
from ukernel.backends.simd.counts import AnySize, round_up
from ukernel.backends.simd.product import Gathered, MatrixProduct
from ukernel.backends.simd.product.formats import integers_on
from ukernel.backends.simd.product.left import shift_between
from ukernel.vector import Planner, Span, Strided, Target, Vec, View, surely

_SHORT_PIECE = 16  # elements
_MAX_UNROLLED = 11  # pieces of a patch


class PatchPieces(NamedTuple, Generic[AnySize]):
    """A patch is copied in contiguous pieces, each of `taps` taps with a group's `channels`."""

    channels: AnySize
    taps: AnySize

    @property
    def length(self) -> AnySize:
        """The elements of a piece."""
        return self.channels * self.taps


def _store_end_to_end(patch: View, pieces: list[Vec], length: int) -> None:
    """Store the first `length` lanes of each piece, one after the other.

    Wide stores across cache lines are slow, so floats are first put together in registers. Codes
    are not, because LLVM can loop for ever on such a shuffle of widened ones.
    """
    lanes = pieces[0].lanes or 1
    if patch.dtype != "float32":
        for index, piece in enumerate(pieces):
            patch[Span(index * length, lanes)] = piece
        return
    wanted = [index * lanes + at for index in range(len(pieces)) for at in range(length)]
    wanted += wanted[-1:] * (-len(wanted) % min(lanes, _SHORT_PIECE))
    patch[Span(0, len(wanted))] = v.join(*pieces).pick(wanted)


@v.routine
def copy_patches(
    block: View,
    first_group: Vec,
    first_pixel: Vec,
    x: View,
    down: Taps[Vec],
    across: Taps[Vec],
    out_shape: tuple[Vec, Vec],
    pieces: PatchPieces[Vec],
    filler: Vec,
    *,
    lanes: int,
    unrolled: tuple[int, int] | None,
) -> None:
    """Fill a block of (groups, pixels, depth) with patches. Padding gets the value `filler`.

    A piece is copied in whole vectors, and the next piece overwrites the excess. For a small patch,
    `unrolled` has the number of pieces and their length.
    """
    (groups, pixels, _), (out_height, out_width) = block.shape, out_shape
    _, height, width, pitch = x.shape
    if block.dtype != x.dtype:
        shift = shift_between(x.dtype, block.dtype)
        x = x.loading(lambda codes: codes.wrap(block.dtype) + shift)

    def each_piece(
        patch: View, image: View, top: Vec, left: Vec
    ) -> Iterator[tuple[View, View, Vec, Vec]]:
        """Give each piece's destination, its source, and the line and column of that source."""
        for ky in v.loop(down.size):
            for kx in v.loop(0, across.size, pieces.taps):
                y, column = top + ky * down.dilation, left + kx * across.dilation
                sink = patch[(ky * across.size + kx) * pieces.channels :]
                yield sink, image[y, column], y, column

    def copy_inner(patch: View, image: View, top: Vec, left: Vec) -> None:
        if unrolled:
            count, length = unrolled
            span = Span(0, round_up(length, lanes))
            loaded = [image[top + ky * down.dilation, left, span] for ky in range(count)]
            _store_end_to_end(patch, loaded, length)
            return
        for sink, source, _, _ in each_piece(patch, image, top, left):
            for first in v.loop(0, pieces.length, lanes):
                sink[Span(first, lanes)] = source[Span(first, lanes)]

    def copy_at_edge(patch: View, image: View, top: Vec, left: Vec) -> None:
        for sink, source, y, column in each_piece(patch, image, top, left):
            low = v.at_least(-column, 0) * pieces.channels
            high = v.at_most(width - column, pieces.taps) * pieces.channels
            length = v.where(is_outside(y, height), 0, v.at_least(high - low, 0))
            with v.when(length < pieces.length):
                for first in v.loop(0, pieces.length, lanes):
                    sink[Span(first, lanes)] = filler
            for span in v.over(length, lanes):
                sink[span + low] = source[span + low]

    for group in v.loop(groups):
        offset = (first_group + group) * pieces.channels
        # An inner patch starts before the column `limit`, so that none of its loads leave the line.
        read = offset + ((pieces.length + (lanes - 1)) & -lanes)
        limit = (width * pitch - read) // pitch + 1 - (across.size - pieces.taps) * across.dilation
        first_inner, after_inner = (-(-(n + across.margin) // across.stride) for n in (0, limit))
        for line in v.loop(first_pixel // out_width, (first_pixel + pixels - 1) // out_width + 1):
            image, top = x[line // out_height, :, :, offset:], input_of(down, line % out_height)
            has_inner = (top >= 0) & (top + (down.size - 1) * down.dilation < height)
            # The block has this line's outputs from `start` to `stop`. `low` to `high` are inner.
            origin = line * out_width - first_pixel
            start, stop = v.at_least(-origin, 0), v.at_most(pixels - origin, out_width)
            low = v.clamp(first_inner, start, stop)
            high = v.where(has_inner, v.clamp(after_inner, low, stop), low)
            for place in v.loop(low, high):
                copy_inner(block[group, origin + place], image, top, input_of(across, place))
            for index in v.loop(start, stop - (high - low)):
                place = v.where(index < low, index, index + (high - low))
                copy_at_edge(block[group, origin + place], image, top, input_of(across, place))


def _is_ragged(images: Strided) -> bool:
    """Whether no single stride leads from each pixel to the next, through all the images."""
    (count, height, width, _), strides = images.shape, images.strides
    if surely(width == 1):  # so the stride from pixel to pixel says nothing
        return True
    lines_follow = surely(strides[1] == width * strides[2]) or surely(height <= 1)
    images_follow = surely(strides[0] == height * width * strides[2]) or surely(count <= 1)
    return not (lines_follow and images_follow)


def _by_group(images: Strided, groups: int) -> Strided:
    """View images as (groups, pixels, channels of a group)."""
    (count, height, width, channels), strides = images.shape, images.strides
    pitch = require_contiguous(images, 4).strides[2] if _is_ragged(images) else strides[2]
    flat = replace(images, shape=(count * height * width, channels), strides=(pitch, strides[3]))
    return flat.split(1, groups, channels // groups).with_axes([1, 0, 2])


def _as_multiplied(x: uk.TensorInfo, target: Target) -> uk.TensorInfo:
    """Describe the patches. Codes are copied to the product's dtype, which spares it a copy."""
    if x.quant is None:
        return x
    dtype = integers_on(target).left
    zero = np.add(x.quant.zero_point, shift_between(x.dtype_name, dtype))
    return uk.TensorInfo(x.shape, dtype, uk.Quantization(x.quant.scale, zero))


def prepare(problem: uk.Problem, target: Target) -> Callable[..., None]:
    """Pack the weights, and give the plan."""
    params, (info,) = problem.params, problem.inputs
    window, groups, bias = toolkit.slides(params), params["groups"], params["bias"]
    filters, height, width, channels = shape = params["weights"].shape
    depth = math.prod(shape[1:])
    is_padded = any(any(axis.padding or ()) for axis in window)
    is_pointwise = not is_padded and all(axis.size == axis.stride == 1 for axis in window)
    info = info if is_pointwise else _as_multiplied(info, target)
    product = MatrixProduct(
        target,
        problem.cpu,
        info,
        problem.output,
        weights_quant=params["weights_quant"],
        activation=params["activation"],
    )
    packed = product.pack(params["weights"].reshape(groups, filters // groups, depth))
    problem.take_over("weights", lambda: packed.unpack().reshape(shape))
    biases = None if bias is None else np.ascontiguousarray(bias).reshape(groups, filters // groups)

    are_taps_adjacent = groups == 1 and window[1].dilation == 1
    pieces = PatchPieces(channels, width if are_taps_adjacent else 1)
    lanes = target.lanes(info.dtype_name)
    lanes = min(lanes, _SHORT_PIECE) if pieces.length <= _SHORT_PIECE else lanes
    is_small = pieces.taps == width and 0 < pieces.length <= 2 * _SHORT_PIECE
    unrolled = (height, pieces.length) if is_small and height <= _MAX_UNROLLED else None
    filler = info.dtype.type(info.quant.zero_point if info.quant else 0)

    def patches(planner: Planner, x: Strided, out: Strided) -> Strided | Gathered:
        if is_pointwise:
            return _by_group(planner.contiguous(x, 4) if _is_ragged(x) else x, groups)
        down, across = taps_on(x, window)
        fill = functools.partial(
            copy_patches,
            planner,
            x=planner.contiguous(x, 2),
            down=down,
            across=across,
            out_shape=out.shape[1:3],
            pieces=pieces,
            filler=filler,
            lanes=lanes,
            unrolled=unrolled,
        )
        return Gathered((groups, math.prod(out.shape[:3]), depth), info.dtype_name, fill)

    def plan(planner: Planner, x: Strided, out: Strided) -> None:
        kept = None if biases is None else planner.keep(biases)
        product.plan(planner, patches(planner, x, out), packed, _by_group(out, groups), kept)

    return plan
