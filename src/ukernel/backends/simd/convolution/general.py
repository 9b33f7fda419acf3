"""Any convolution, as a product of patches and weights. Patches are copied a block at a time."""

import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

import ukernel as uk
from ukernel import toolkit
from ukernel import vector as v
from ukernel.backends.simd.convolution.images import Taps, densely, is_outside, taps_on, with_dense
from ukernel.backends.simd.product import Gathered, Product
from ukernel.backends.simd.product.formats import integers_on
from ukernel.backends.simd.product.left import shift_between
from ukernel.vector import Planner, Span, Strided, Target, Vec, View

_SHORT_PIECE = 16  # elements
_MOST_UNROLLED = 11  # pieces of a patch


class Pieces(NamedTuple):
    """A tap has a group's `channels`, and `taps` neighbours are copied as one piece."""

    channels: Any
    taps: Any

    @property
    def length(self) -> Any:
        return self.channels * self.taps


def _store_in_a_row(patch: View, pieces: list[Vec], length: int) -> None:
    """The first `length` lanes of each. Wide stores across cache lines are slow, so floats are put
    together in registers. LLVM can loop for ever on such a shuffle of widened codes.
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
    down: Taps,
    across: Taps,
    out_shape: tuple[Vec, Vec],
    pieces: Pieces,
    filler: Vec,
    *,
    lanes: int,
    unrolled: tuple[int, int] | None,
) -> None:
    """Fill (groups, pixels, depth). A piece is copied in whole vectors, and the next overwrites
    the excess. A small patch is `unrolled`, as so many pieces of that length.
    """
    (groups, pixels, _), (out_height, out_width) = block.shape, out_shape
    _, height, width, pitch = x.shape
    if (dtype := block.dtype) != x.dtype:
        shift = shift_between(x.dtype, dtype)
        x = x.loading(lambda codes: codes.wrap(dtype) + shift)

    def each_piece(patch: View, image: View, top: Vec, left: Vec) -> Iterator[tuple[Any, ...]]:
        """Where it goes, where it comes from, and that pixel's line and column."""
        for ky in v.loop(down.size):
            for kx in v.loop(0, across.size, pieces.taps):
                y, column = top + ky * down.dilation, left + kx * across.dilation
                yield (
                    patch[(ky * across.size + kx) * pieces.channels :],
                    image[y, column],
                    y,
                    column,
                )

    def copy_inner(patch: View, image: View, top: Vec, left: Vec) -> None:
        if unrolled:
            count, length = unrolled
            span = Span(0, -(-length // lanes) * lanes)
            loaded = [image[top + ky * down.dilation, left, span] for ky in range(count)]
            _store_in_a_row(patch, loaded, length)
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
        # An inner patch starts before this column, so that no vector of it leaves the line.
        read = offset + ((pieces.length + (lanes - 1)) & -lanes)
        limit = (width * pitch - read) // pitch + 1 - (across.size - pieces.taps) * across.dilation
        first_inner, after_inner = (-(-(n + across.margin) // across.stride) for n in (0, limit))
        for line in v.loop(first_pixel // out_width, (first_pixel + pixels - 1) // out_width + 1):
            image, top = x[line // out_height, :, :, offset:], down.pixel(line % out_height)
            has_inner = (top >= 0) & (top + (down.size - 1) * down.dilation < height)
            origin = line * out_width - first_pixel
            start, stop = v.at_least(-origin, 0), v.at_most(pixels - origin, out_width)
            low = v.clamp(first_inner, start, stop)
            high = v.where(has_inner, v.clamp(after_inner, low, stop), low)
            for place in v.loop(low, high):
                copy_inner(block[group, origin + place], image, top, across.pixel(place))
            for index in v.loop(start, stop - (high - low)):
                place = v.where(index < low, index, index + (high - low))
                copy_at_edge(block[group, origin + place], image, top, across.pixel(place))


def _is_ragged(images: Strided) -> bool:
    """Whether no one stride leads from each pixel to the next."""
    (count, height, width, _), strides = images.shape, images.strides
    if width == 1 or (height > 1 and strides[1] != width * strides[2]):
        return True
    return bool(count > 1 and strides[0] != height * width * strides[2])


def _by_group(images: Strided, groups: int) -> Strided:
    """As (groups, pixels, channels of a group)."""
    (count, height, width, channels), strides = images.shape, images.strides
    pitch = with_dense(images, 4).strides[2] if _is_ragged(images) else strides[2]
    flat = replace(images, shape=(count * height * width, channels), strides=(pitch, strides[3]))
    return flat.split(1, groups, channels // groups).with_axes([1, 0, 2])


def _as_multiplied(x: uk.TensorInfo, target: Target) -> uk.TensorInfo:
    """Codes are copied in the dtype that the product takes, which spares it a second copy."""
    if x.quant is None:
        return x
    dtype = integers_on(target).left
    zero = np.add(x.quant.zero_point, shift_between(x.dtype_name, dtype))
    return uk.TensorInfo(x.shape, dtype, uk.Quantization(x.quant.scale, zero))


def prepare(problem: uk.Problem, target: Target) -> Callable[..., None]:
    params, (info,) = problem.params, problem.inputs
    window, groups, bias = toolkit.slides(params), params["groups"], params["bias"]
    filters, height, width, channels = shape = params["weights"].shape
    depth = math.prod(shape[1:])
    is_pointwise = all(a.size == a.stride == 1 and not any(a.padding or ()) for a in window)
    info = info if is_pointwise else _as_multiplied(info, target)
    product = Product(
        target,
        info,
        problem.output,
        weights_quant=params["weights_quant"],
        activation=params["activation"],
    )
    packed = product.pack(params["weights"].reshape(groups, filters // groups, depth))
    problem.take_over("weights", lambda: packed.unpack().reshape(shape))
    biases = None if bias is None else np.ascontiguousarray(bias).reshape(groups, filters // groups)

    pieces = Pieces(channels, width if groups == window[1].dilation == 1 else 1)
    lanes = target.lanes(info.dtype_name)
    lanes = min(lanes, _SHORT_PIECE) if pieces.length <= _SHORT_PIECE else lanes
    is_small = pieces.taps == width and 0 < pieces.length <= 2 * _SHORT_PIECE
    unrolled = (height, pieces.length) if is_small and height <= _MOST_UNROLLED else None
    filler = info.dtype.type(info.quant.zero_point if info.quant else 0)

    def patches(planner: Planner, x: Strided, out: Strided) -> Strided | Gathered:
        if is_pointwise:
            return _by_group(densely(planner, x, 4) if _is_ragged(x) else x, groups)
        down, across = taps_on(x, window)
        fill = functools.partial(
            copy_patches,
            planner,
            x=densely(planner, x, 2),
            down=down,
            across=across,
            out_shape=out.shape[1:3],
            pieces=pieces,
            filler=filler,
            lanes=lanes,
            unrolled=unrolled,
        )
        return Gathered((groups, math.prod(out.shape[:3]), depth), fill)

    def plan(planner: Planner, x: Strided, out: Strided) -> None:
        kept = None if biases is None else planner.keep(biases)
        product.plan(planner, patches(planner, x, out), packed, _by_group(out, groups), kept)

    return plan
