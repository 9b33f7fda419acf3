"""The batched matrix product in the middle of a Winograd convolution, in two ways.

BLAS packs its right-hand matrix at every call. With few tiles that costs more than the product,
so the generated kernel takes weights that were packed once.
"""

import math
from collections.abc import Callable

import numpy as np

from ukernel import vector as v
from ukernel.codegen.control import Variable, counting, in_runs
from ukernel.codegen.jit import Program
from ukernel.codegen.routines import caller, routine
from ukernel.codegen.targets import Target
from ukernel.codegen.values import constant
from ukernel.core.dtypes import Array
from ukernel.core.lock import built_once

#: `multiply(inputs, out)`, on (planes, tiles, channels) and (planes, tiles, columns).
Multiply = Callable[[Array, Array], object]

# The inputs and the output, each with its stride between planes; the packed weights; and the
# numbers of planes, tiles, channels and columns.
_KINDS = "Pq" "Pq" "P" "qqqq"  # fmt: skip
_PREFETCH_AHEAD = 4096  # bytes
_TERMS = 64  # summed at a time; in one long chain, rounding errors would pile up


def aligned(*shape: int) -> Array:
    """An empty float32 array that starts on a cache line."""
    spacious = np.empty(math.prod(shape) + 16, np.float32)
    return spacious[-spacious.ctypes.data % 64 // 4 :][: math.prod(shape)].reshape(shape)


def by_numpy(weights: Array) -> tuple[Multiply, int]:
    """For weights of (planes, channels, filters): the product, and the columns that it writes."""
    kept = aligned(*weights.shape)
    kept[...] = weights
    return lambda inputs, out: np.matmul(inputs, kept, out=out), weights.shape[2]


def by_panels(weights: Array, program: Program) -> tuple[Multiply, int]:
    """The same, with the filters padded to whole registers and stored as panels of two."""
    lanes, (planes, channels, filters) = program.target.width // 4, weights.shape
    padded = np.pad(weights, ((0, 0), (0, 0), (0, -filters % lanes)))
    columns, product = padded.shape[2], caller(program, _KINDS)
    packed = aligned(planes, channels * columns)
    for first in range(0, columns, 2 * lanes):
        panel = padded[:, :, first : first + 2 * lanes].reshape(planes, -1)
        packed[:, first * channels :][:, : panel.shape[1]] = panel

    def multiply(inputs: Array, out: Array) -> None:
        product(inputs, inputs.strides[0], out, out.strides[0], packed, *inputs.shape, columns)

    return multiply, columns


@built_once
def panel_product(target: Target) -> Program:
    """A block of sums takes half of the registers."""
    fn, arguments = routine(target, _KINDS)
    inputs, input_plane, out, out_plane, packed, planes, tiles, channels, columns = arguments
    for plane in counting(planes):
        for column, lanes in in_runs(columns, target.width // 2, finest=target.width // 4):
            panel = packed + (plane * columns + column) * channels * 4
            for tile, height in in_runs(tiles, target.registers // 4, 4):
                left = inputs + (plane * input_plane + tile * channels * 4)
                corner = out + (plane * out_plane + (tile * columns + column) * 4)
                places = [corner + row * columns * 4 for row in range(height)]
                zero = constant(fn, 0, "float32", lanes)
                for place in places:
                    place.store(zero)
                for first in counting(channels, step=_TERMS):
                    sums = [Variable(zero) for _ in places]
                    for k in counting(v.at_most(first + _TERMS, channels), start=first):
                        weights = (panel + k * lanes * 4).load("float32", lanes)
                        for line in range(0, lanes * 4, 64):
                            (panel + k * lanes * 4 + _PREFETCH_AHEAD + line).prefetch()
                        for row, total in enumerate(sums):
                            x = (left + channels * row * 4 + k * 4).load("float32")
                            total.value = v.fma(x, weights, total.value)
                    for place, total in zip(places, sums, strict=True):
                        place.store(place.load("float32", lanes) + total.value)
    return Program(fn)
