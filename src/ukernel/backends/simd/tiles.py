"""Winograd's transforms for a 3×3 kernel, between NHWC images and planes of tiles.

A tile of m×m outputs takes (m + 2)² products instead of 9·m²: out = Aᵀ·[(G·w·Gᵀ) ⊙ (Bᵀ·x·B)]·A.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.polynomial.polynomial import polyfromroots

from ukernel import vector as v
from ukernel.codegen.control import Variable, counting, when
from ukernel.codegen.jit import Program
from ukernel.codegen.memory import Pointer, choose, stack, word
from ukernel.codegen.routines import routine
from ukernel.codegen.targets import Target
from ukernel.codegen.values import constant
from ukernel.core.dtypes import Array
from ukernel.core.lock import built_once
from ukernel.vector import Vec

# Where the polynomials are evaluated, besides infinity. For 4×4, the textbook ±1 and ±2 have
# several times the rounding error of these.
_POINTS = {2: (0, 1, -1), 4: (0, 0.625, -0.625, 1.5, -1.5)}

# The images with their three strides, height, width and channels; the tiles' (image, top, left)
# and their count; the planes, and their strides between planes and between tiles.
SCATTER = "Pqqqqqq" "Pq" "Pqq"  # fmt: skip
# Then the bias and the bounds; and for each image, 16 lanes for the largest product and 16 for the
# largest output. These are magnitudes, compared as integers so that a NaN is the largest of all.
GATHER = SCATTER + "PddP"


class Matrices(NamedTuple):
    """Bᵀ, G and Aᵀ."""

    inputs: Array
    weights: Array
    outputs: Array

    @classmethod
    def for_tile(cls, size: int) -> "Matrices":
        """By Lagrange interpolation, in which each point has one row or column."""
        points = np.array(_POINTS[size], np.float64)
        others = [np.delete(points, i) for i in range(len(points))]
        divisors = np.array([np.prod(p - rest) for p, rest in zip(points, others, strict=True)])
        inputs = [*(np.append(polyfromroots(rest), 0) for rest in others), polyfromroots(points)]
        weights = [*np.vander(points, 3, increasing=True) / divisors[:, None], np.eye(3)[-1]]
        outputs = [*np.vander(points, size, increasing=True), np.eye(size)[-1]]
        return cls(np.array(inputs), np.array(weights), np.array(outputs).T)


class _Tile(NamedTuple):
    """Some channels of one tile, in the image and in the planes."""

    image: Vec
    corner: Pointer
    strides: tuple[Vec, Vec]
    top: Vec
    left: Vec
    limits: tuple[Vec, Vec]
    planes: Pointer
    plane_stride: Vec
    channel: Vec
    lanes: int

    def pixel(self, y: Vec | int, x: Vec | int) -> tuple[Vec, Pointer]:
        """Whether the pixel is within the image, and its address."""
        row, column = (self.top + y).view("uint64"), (self.left + x).view("uint64")
        inside = (row < self.limits[0]) & (column < self.limits[1])
        return inside, self.corner + (self.strides[0] * y + self.strides[1] * x)

    def plane(self, index: Vec) -> Pointer:
        return self.planes + index * self.plane_stride


def _tiles(arguments: Sequence) -> Iterator[_Tile]:  # type: ignore[type-arg]
    images, per_image, per_row, per_pixel, height, width, channels = arguments[:7]
    origins, count, planes, plane_stride, tile_stride = arguments[7:12]
    limits = height.view("uint64"), width.view("uint64")
    for number in counting(count):
        image, top, left = (origins.word(3 * number + k) for k in range(3))
        corner = images + (image * per_image + top * per_row + left * per_pixel)
        for channel, lanes in _groups(channels):
            in_planes = planes + (number * tile_stride + channel * 4)
            here = corner + channel * 4, (per_row, per_pixel), top, left, limits
            yield _Tile(image, *here, in_planes, plane_stride, channel, lanes)


def _groups(channels: Vec) -> Iterator[tuple[Vec, int]]:
    """(first channel, lanes). The last vector overlaps the one before, which does no harm here."""
    lanes = channels.fn.target.width // 4
    for first in counting(v.where(channels < lanes, 0, channels), step=lanes):
        yield v.at_most(first, channels - lanes), lanes
    for first in counting(v.where(channels < lanes, channels, 0)):
        yield first, 1


def _times(matrix: Array, column: Sequence[Vec]) -> Iterator[Vec]:
    for row in matrix:
        (first, x), *rest = [(float(c), x) for c, x in zip(row, column, strict=True) if c][::-1]
        total = x * first
        for coefficient, x in rest:
            total = v.fma(x, coefficient, total)
        yield total


@built_once
def scatter(target: Target, size: int) -> Program:
    """Bᵀ·x·B for each tile of the input. Pixels outside the image are zero."""
    fn, arguments = routine(target, SCATTER)
    matrix, n, slot = Matrices.for_tile(size).inputs, size + 2, target.width
    halfway, zeros = stack(fn, n * n * slot), stack(fn, slot)
    zeros.store(constant(fn, 0, "uint8", slot))
    for tile in _tiles(arguments):
        for x in counting(word(fn, n)):
            column = [
                choose(*tile.pixel(y, x), zeros).load("float32", tile.lanes) for y in range(n)
            ]
            for y, value in enumerate(_times(matrix, column)):
                (halfway + (x + y * n) * slot).store(value)
        for i in counting(word(fn, n)):
            row = [(halfway + (i * n + j) * slot).load("float32", tile.lanes) for j in range(n)]
            for j, value in enumerate(_times(matrix, row)):
                tile.plane(i * n + j).store(value)
    return Program(fn)


@built_once
def gather(target: Target, size: int) -> Program:
    """Aᵀ·products·A for each tile of the output, then the bias and the activation."""
    fn, arguments = routine(target, GATHER)
    biases, low, high, peaks = arguments[12:]
    matrix, n, slot = Matrices.for_tile(size).outputs, size + 2, target.width
    halfway = stack(fn, size * n * slot)
    for tile in _tiles(arguments):
        places = peaks + tile.image * 128, peaks + tile.image * 128 + 64
        product_peak, output_peak = (Variable(at.load("int32", tile.lanes)) for at in places)
        for x in counting(word(fn, n)):
            column = [tile.plane(x + y * n).load("float32", tile.lanes) for y in range(n)]
            for value in column:
                product_peak.value = v.maximum(product_peak.value, abs(value).view("int32"))
            for y, value in enumerate(_times(matrix, column)):
                (halfway + (x + y * n) * slot).store(value)
        bias = (biases + tile.channel * 4).load("float32", tile.lanes)
        for i in counting(word(fn, size)):
            row = [(halfway + (i * n + j) * slot).load("float32", tile.lanes) for j in range(n)]
            for j, value in enumerate(_times(matrix, row)):
                inside, address = tile.pixel(i, j)
                with when(inside):
                    value = v.clamp(value + bias, low.to("float32"), high.to("float32"))
                    output_peak.value = v.maximum(output_peak.value, abs(value).view("int32"))
                    address.store(value)
        for at, peak in zip(places, (product_peak, output_peak), strict=True):
            at.store(peak.value)
    return Program(fn)
