"""Winograd's transforms for a 3×3 kernel, between NHWC images and planes of tiles.

A tile of m×m outputs takes (m + 2)² products instead of 9·m²: out = Aᵀ·[(G·w·Gᵀ) ⊙ (Bᵀ·x·B)]·A.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from ukernel import vector as v
from ukernel.backends.simd.convolution.images import is_outside, overlapping
from ukernel.backends.simd.product.finish import Finish, activated
from ukernel.toolkit import Array
from ukernel.vector import Span, Vec, View

# Polynomials are evaluated at 0, at each of these and its negative, and at infinity. For 4×4, the
# textbook 1 and 2 have several times the rounding error.
_POINTS = {2: (1.0,), 4: (0.625, 1.5)}

_SUMS = 16  # of a direct output; the same on every target


class Tiles(NamedTuple):
    """`count` tiles from the `first` on, numbered through images of `down` × `across` tiles."""

    first: Any
    count: Any
    down: Any
    across: Any

    def each(self, side: Vec | int) -> Iterator[tuple[Vec, Vec, Vec, Vec]]:
        """In a routine, the loop over them: an index, and the image, top and left of the output."""
        for index in v.loop(self.count):
            number = (self.first + index).view("uint64")
            down, across = self.down.view("uint64"), self.across.view("uint64")
            places = number // across // down, number // across % down, number % across
            image, top, left = (place.view("int64") for place in places)
            yield index, image, top * side, left * side


def weights_matrix(side: int) -> Array:
    """G, by Lagrange interpolation."""
    points = np.array([0, *(sign * point for point in _POINTS[side] for sign in (1, -1))])
    divisors = [np.prod(point - points[points != point]) for point in points]
    return np.array([*np.vander(points, 3, increasing=True) / np.c_[divisors], [0, 0, 1]])


def input_transform(d: Sequence[Vec]) -> list[Vec]:
    """Bᵀ·d. The rows of a point and its negative share their even and odd parts."""
    if len(d) == 4:
        return [d[2] - d[0], d[2] + d[1], d[2] - d[1], d[3] - d[1]]
    p, q = _POINTS[4]
    ends = [v.fma(d[i], (p * q) ** 2, v.fma(d[i + 2], -(p * p + q * q), d[i + 4])) for i in (0, 1)]
    middle = []
    for point, other in ((p, q), (q, p)):
        odd, even = (v.fma(d[i], -other * other, d[i + 2]) for i in (1, 2))
        middle += [v.fma(odd, point, even), v.fma(odd, -point, even)]
    return [ends[0], *middle, ends[1]]


def output_transform(m: Sequence[Vec]) -> list[Vec]:
    """Aᵀ·m."""
    even, odd = m[1] + m[2], m[1] - m[2]
    if len(m) == 4:
        return [m[0] + even, odd + m[3]]
    (p, q), far_even, far_odd = _POINTS[4], m[3] + m[4], m[3] - m[4]
    return [
        m[0] + even + far_even,
        v.fma(odd, p, far_odd * q),
        v.fma(even, p * p, far_even * (q * q)),
        v.fma(odd, p**3, v.fma(far_odd, q**3, m[5])),
    ]


@v.routine
def to_planes(
    x: View,
    zeros: View,
    margins: tuple[Vec, Vec],
    tiles: Tiles,
    planes: View,
    largest: View,
    *,
    side: int,
    lanes: int,
) -> None:
    """Write (planes, tiles, channels), and for each tile the bits of its `largest` magnitude."""
    n, (_, height, width, channels) = side + 2, x.shape
    halfway, whole = v.stack("float32", n, n, lanes), Span(0, lanes)
    for index, image, top, left in tiles.each(side):
        top, left = top - margins[0], left - margins[1]
        peak = v.Variable(v.constant(0, "int32", lanes))
        for span in overlapping(channels, lanes):
            for j in v.loop(n):
                is_beside = is_outside(left + j, width)
                column = [
                    x[image, top + i, left + j].unless(
                        is_beside | is_outside(top + i, height), zeros
                    )[span]
                    for i in range(n)
                ]
                for value in column:  # magnitudes are in the order of their bits, NaN last
                    peak.value = v.at_least(peak.value, abs(value).view("int32"))
                for i, value in enumerate(input_transform(column)):
                    halfway[i, j, whole] = value
            for row in v.loop(n):
                values = input_transform([halfway[row, k, whole] for k in range(n)])
                for k, value in enumerate(values):
                    planes[row * n + k, index, span] = value
        largest[index] = v.fold(peak.value, v.at_least)


@v.routine
def from_planes(
    planes: View, tiles: Tiles, finish: Finish, out: View, *, side: int, lanes: int
) -> None:
    """Transform (planes, tiles, filters), add the bias and activate."""
    n, (_, height, width, filters) = side + 2, out.shape
    halfway, whole = v.stack("float32", side, n, lanes), Span(0, lanes)
    for index, image, top, left in tiles.each(side):
        for span in overlapping(filters, lanes):
            for j in v.loop(n):
                column = [planes[i * n + j, index, span] for i in range(n)]
                for i, value in enumerate(output_transform(column)):
                    halfway[i, j, whole] = value
            for row in v.loop(v.at_most(height - top, side)):
                values = output_transform([halfway[row, k, whole] for k in range(n)])
                for k, value in enumerate(values):
                    with v.when(left + k < width):
                        out[image, top + row, left + k, span] = _finished(value, finish, span)


@v.routine
def directly(
    x: View,
    zeros: View,
    margins: tuple[Vec, Vec],
    tiles: Tiles,
    largest: View,
    limit: Vec,
    weights: View,
    finish: Finish,
    out: View,
    side: Vec,
) -> None:
    """Write again, by the definition, each tile whose input's largest magnitude is over `limit`."""
    (_, height, width, channels), (_, out_height, out_width, filters) = x.shape, out.shape
    for index, image, top, left in tiles.each(side):
        rows = v.where(largest[index] > limit, v.at_most(out_height - top, side), 0)
        for y in v.loop(top, top + rows):
            for place in v.loop(left, v.at_most(left + side, out_width)):
                for own in v.loop(filters):
                    total = v.Variable(v.constant(0, "float32", _SUMS))
                    for ky in v.loop(3):
                        for kx in v.loop(3):
                            row, column = y + ky - margins[0], place + kx - margins[1]
                            is_padding = is_outside(row, height) | is_outside(column, width)
                            pixel = x[image, row, column].unless(is_padding, zeros)
                            part = v.Variable(v.constant(0, "float32", _SUMS))
                            for span in v.over(channels, _SUMS):
                                weight = weights[own, ky, kx, span]
                                part.value = v.fma(pixel[span], weight, part.value)
                            total.value += part.value
                    value, single = v.fold(total.value, Vec.__add__).spread(1), Span(own, 1)
                    out[image, y, place, single] = _finished(value, finish, single)


def _finished(value: Vec, finish: Finish, span: Span) -> Vec:
    biased = value if finish.bias is None else value + finish.bias[span].to("float32")
    return activated(biased, finish)
