"""Any convolution, as a product of patches and weights. Patches are copied a block at a time."""

import functools
import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np

import ukernel as uk
from ukernel import toolkit
from ukernel import vector as v
from ukernel.backends.simd.convolution.images import Taps, is_outside, taps_on, with_dense
from ukernel.backends.simd.product import Gathered, Product
from ukernel.vector import Planner, Span, Strided, Target, Vec, View

_SHORT_PIECE = 16  # elements


@v.routine
def copy_patches(
    block: View,
    first_group: Vec,
    first_pixel: Vec,
    x: View,
    down: Taps,
    across: Taps,
    out_shape: tuple[Vec, Vec],
    channels: Vec,
    together: Vec,
    filler: Vec,
    *,
    lanes: int,
) -> None:
    """Fill (groups, pixels, depth). A group has `channels`, and `together` taps are one piece.

    A piece is copied in whole vectors, and the next one overwrites the excess.
    """
    (groups, pixels, _), (out_height, out_width) = block.shape, out_shape
    _, height, width, pitch = x.shape
    piece = together * channels
    with_excess = (piece + (lanes - 1)) & -lanes
    for group in v.loop(groups):
        offset = (first_group + group) * channels
        for line in v.loop(first_pixel // out_width, (first_pixel + pixels - 1) // out_width + 1):
            origin = line * out_width - first_pixel
            start, stop = v.at_least(-origin, 0), v.at_most(pixels - origin, out_width)
            for ky in v.loop(down.size):
                y = down.pixel(line % out_height, ky)
                source = x[line // out_height, y].reshaped(width * pitch)[offset:]
                is_padding = is_outside(y, height)
                # Of the columns at which a piece can start, and be read without leaving the line.
                safe = (width * pitch - offset - with_excess) // pitch + 1
                safe = v.where(is_padding, 0, v.at_least(safe, 0))
                for kx in v.loop(0, across.size, together):
                    patches = block[group, origin:, (ky * across.size + kx) * channels :]
                    for place in v.loop(start, stop):
                        column, patch = across.pixel(place, kx), patches[place]
                        at_edge = is_outside(column, safe)
                        with v.when(~at_edge):
                            for first in v.loop(0, piece, lanes):
                                span = Span(first, lanes)
                                patch[span] = source[column * pitch :][span]
                        with v.when(at_edge):
                            low = v.at_least(-column, 0) * channels
                            high = v.at_most(width - column, together) * channels
                            high = v.where(is_padding, 0, high)
                            for first in v.loop(0, piece, lanes):
                                patch[Span(first, lanes)] = filler
                            for span in v.over(v.at_least(high - low, 0), lanes):
                                patch[span + low] = source[column * pitch :][span + low]


def _by_group(images: Strided, groups: int) -> Strided:
    """As (groups, pixels, channels of a group)."""
    (count, height, width, channels), strides = images.shape, images.strides
    if width == 1 or (height > 1 and strides[1] != width * strides[2]):
        pitch = with_dense(images, 4).strides[2]
    elif count > 1 and strides[0] != height * width * strides[2]:
        raise uk.NeedsContiguous
    else:
        pitch = strides[2]
    flat = replace(images, shape=(count * height * width, channels), strides=(pitch, strides[3]))
    return flat.split(1, groups, channels // groups).with_axes([1, 0, 2])


def prepare(problem: uk.Problem, target: Target) -> Callable[..., None]:
    params, (info,) = problem.params, problem.inputs
    window, groups, bias = toolkit.slides(params), params["groups"], params["bias"]
    filters, _, width, channels = shape = params["weights"].shape
    depth = math.prod(shape[1:])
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

    is_pointwise = all(a.size == a.stride == 1 and not any(a.padding or ()) for a in window)
    together = width if groups == window[1].dilation == 1 else 1
    lanes = target.lanes(info.dtype_name)
    lanes = min(lanes, _SHORT_PIECE) if together * channels <= _SHORT_PIECE else lanes
    filler = info.dtype.type(info.quant.zero_point if info.quant else 0)

    def patches(planner: Planner, x: Strided, out: Strided) -> Strided | Gathered:
        if is_pointwise:
            return _by_group(x, groups)
        down, across = taps_on(x, window)
        fill = functools.partial(
            copy_patches,
            planner,
            x=with_dense(x, 2),
            down=down,
            across=across,
            out_shape=out.shape[1:3],
            channels=channels,
            together=together,
            filler=filler,
            lanes=lanes,
        )
        return Gathered((groups, math.prod(out.shape[:3]), depth), fill)

    def plan(planner: Planner, x: Strided, out: Strided) -> None:
        kept = None if biases is None else planner.keep(biases)
        product.plan(planner, patches(planner, x, out), packed, _by_group(out, groups), kept)

    return plan
