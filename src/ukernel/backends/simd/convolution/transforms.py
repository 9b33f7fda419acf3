"""Winograd's transforms for a 3×3 kernel, between NHWC images and planes of tiles.

A tile of m×m outputs takes (m + 2)² products instead of 9·m²: out = Aᵀ·[(G·w·Gᵀ) ⊙ (Bᵀ·x·B)]·A.
"""

from collections.abc import Sequence

import numpy as np

from ukernel import vector as v
from ukernel.backends.simd.convolution.images import overlapping
from ukernel.backends.simd.convolution.outliers import (
    DIRECT,
    OutlierScreen,
    is_blank,
    raised_peak,
    verdict_on,
)
from ukernel.backends.simd.convolution.tiling import (
    PaddedViews,
    TileRange,
    each_tile,
    pixel_of,
    with_epilogue,
)
from ukernel.backends.simd.product.epilogue import Epilogue
from ukernel.toolkit import Array
from ukernel.vector import Span, Vec, View

# Polynomials are evaluated at 0, at each of these and its negative, and at infinity. For 4×4, the
# textbook 1 and 2 have several times the rounding error.
_POINTS = {2: (1.0,), 4: (0.625, 1.5)}


def weights_matrix(side: int) -> Array:
    """The matrix G for tiles of this side, by Lagrange interpolation."""
    points = np.array([0, *(sign * point for point in _POINTS[side] for sign in (1, -1))])
    divisors = [np.prod(point - points[points != point]) for point in points]
    return np.array([*np.vander(points, 3, increasing=True) / np.c_[divisors], [0, 0, 1]])


def input_transform(d: Sequence[Vec]) -> list[Vec]:
    """Compute Bᵀ·d. The rows of a point and its negative share their even and odd parts."""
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
    """Compute Aᵀ·m."""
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
    x: PaddedViews,
    tiles: TileRange[Vec],
    planes: View,
    screen: OutlierScreen[View],
    verdicts: View,
    *,
    side: int,
    lanes: int,
) -> None:
    """Transform the tiles' inputs to (planes, tiles, channels), and write each tile's verdict."""
    n = side + 2
    halfway, whole = v.stack("float32", n, n, lanes), Span(0, lanes)
    for index, tile in each_tile(tiles, side):
        peak, weighted = (v.Variable(v.constant(0, "int32", lanes)) for _ in range(2))
        for span in overlapping(x.channels, lanes):
            by_channel = v.Variable(v.constant(0, "int32", lanes))
            for j in v.loop(n):
                column = [pixel_of(x, tile, i, j)[span] for i in range(n)]
                for value in column:  # magnitudes are in the order of their bits, NaN last
                    by_channel.value = v.at_least(by_channel.value, abs(value).view("int32"))
                for i, value in enumerate(input_transform(column)):
                    halfway[i, j, whole] = value
            for row in v.loop(n):
                values = input_transform([halfway[row, k, whole] for k in range(n)])
                for k, value in enumerate(values):
                    planes[row * n + k, index, span] = value
            peak.value = v.at_least(peak.value, by_channel.value)
            weighted.value = raised_peak(
                screen, weighted.value, by_channel.value.view("float32"), span
            )
        verdicts[index] = verdict_on(screen, x, tile, side, peak.value, weighted.value)


@v.routine
def from_planes(
    planes: View,
    tiles: TileRange[Vec],
    verdicts: View,
    epilogue: Epilogue[View],
    out: View,
    *,
    side: int,
    lanes: int,
) -> None:
    """Transform (planes, tiles, filters) to the outputs of the tiles that are not `DIRECT`."""
    n, filters = side + 2, out.shape[3]
    halfway, whole = v.stack("float32", side, n, lanes), Span(0, lanes)
    for index, tile in each_tile(tiles, side):
        verdict = verdicts[index]
        for span in overlapping(v.where(verdict == DIRECT, 0, filters), lanes):
            for j in v.loop(n):
                column = [planes[i * n + j, index, span] for i in range(n)]
                for i, value in enumerate(output_transform(column)):
                    halfway[i, j, whole] = value
            for row in v.loop(tile.rows):
                values = output_transform([halfway[row, k, whole] for k in range(n)])
                for k, value in enumerate(values):
                    with v.when(k < tile.columns):
                        total = v.where(is_blank(verdict, row * side + k), 0, value)
                        place = tile.image, tile.top + row, tile.left + k, span
                        out[place] = with_epilogue(total, epilogue, span)
