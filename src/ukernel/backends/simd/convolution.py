"""Rows for `conv2d`: generated transforms around NumPy's matrix product."""

import functools
import math
from collections.abc import Callable

import numpy as np

from ukernel.backends.buffers import dense, unit_stride
from ukernel.backends.im2col import convolve
from ukernel.backends.simd import tiles
from ukernel.backends.simd.packing import REGROUP, regroup
from ukernel.backends.simd.rows import add_routine_rows
from ukernel.codegen.jit import Program
from ukernel.codegen.routines import caller
from ukernel.codegen.targets import Target
from ukernel.core.dtypes import Array
from ukernel.core.problem import Problem
from ukernel.core.window import Window
from ukernel.ops.convolution import Layer, conv2d
from ukernel.registry.rows import Registry
from ukernel.selectors import Selector, dtype

_Run = Callable[[Array, Array, Window], None]

_BLOCK_BYTES = 1 << 20  # of transformed inputs and products, to stay in the L2 cache


def _im2col(problem: Problem, program: Program) -> _Run:
    layer, finish = Layer.of(problem.params), caller(program, REGROUP)

    def add_bias(block: Array) -> None:
        side = block, 0, block.strides[0]
        finish(*side, *side, *block.shape, 1, block.shape[1], layer.bias, *layer.bounds)

    run = convolve(layer, add_bias)
    return lambda x, out, window: run(x[window.slices[0]], out[window.slices[0]])


def _winograd(size: int, problem: Problem, scatter: Program, gather: Program) -> _Run:
    layer, planes = Layer.of(problem.params), (size + 2) ** 2
    filters, channels = len(layer.weights), layer.weights.shape[3]
    g = tiles.Matrices.for_tile(size).weights
    taps = layer.weights.transpose(1, 2, 3, 0).reshape(9, -1)
    weights = _aligned(planes, channels, filters)
    with np.errstate(all="ignore"):
        weights[...] = (np.kron(g, g) @ taps).reshape(weights.shape)
    to_planes, from_planes = caller(scatter, tiles.SCATTER), caller(gather, tiles.GATHER)
    # Each block reads all the weights, so it should not be much smaller than they are.
    most = max(_BLOCK_BYTES, weights.nbytes) // (4 * planes * (channels + filters) or 1) or 1

    def transform(x: Array, out: Array) -> bool:
        reads, writes = _origins(out.shape[:3], size, layer.padding)
        per_block = math.ceil(len(reads) / math.ceil(len(reads) / most))
        inputs, products = (
            _aligned(planes, per_block, channels),
            _aligned(planes, per_block, filters),
        )
        flags = np.zeros(16, np.float32)
        for first in range(0, len(reads), per_block):
            count = min(per_block, len(reads) - first)
            to_planes(
                x, *x.strides[:3], *x.shape[1:], reads[first:], count, inputs, inputs.strides[0]
            )
            np.matmul(inputs[:, :count], weights, out=products[:, :count])
            where = out, *out.strides[:3], *out.shape[1:], writes[first:], count
            from_planes(*where, products, products.strides[0], layer.bias, *layer.bounds, flags)
        return not flags.any()

    def run(x: Array, whole: Array, window: Window) -> None:
        x = unit_stride(x[window.slices[0]])
        with dense(whole[window.slices[0]], last_axis_only=True) as out:
            if not transform(x, out):  # which spreads an infinity or NaN over its whole tile
                convolve(layer)(x, out)

    return run


@functools.lru_cache(64)
def _origins(shape: tuple[int, ...], size: int, padding: tuple[int, int]) -> tuple[Array, Array]:
    """Each tile's (image, top, left) in the input, and in the output."""
    images, height, width = shape
    corners = np.mgrid[:images, :height:size, :width:size].reshape(3, -1).T
    writes = np.ascontiguousarray(corners, np.int64)
    return writes - np.array([0, *padding]), writes


def _aligned(*shape: int) -> Array:
    spacious = np.empty(math.prod(shape) + 16, np.float32)
    return spacious[-spacious.ctypes.data % 64 // 4 :][: math.prod(shape)].reshape(shape)


def _describe(problem: Problem) -> str:
    layer = Layer.of(problem.params)
    filters, height, width, channels = layer.weights.shape
    return f"given {height}×{width}, stride {layer.stride}, {channels} to {filters} channels"


def _is_3x3(problem: Problem) -> bool:
    layer = Layer.of(problem.params)
    return layer.weights.shape[1:3] == (3, 3) and layer.stride == (1, 1)


def _pays(size: int, channels: int, least: int) -> Selector:
    """Transforms cost the same for few channels as for many, and each weight is read per call."""

    def count(problem: Problem) -> int | None:
        images, height, width, _ = problem.output.shape
        if height is None or width is None:
            return None
        return (images or 1) * -(-height // size) * -(-width // size)

    def test(problem: Problem) -> bool | None:
        if np.shape(problem.params["weights"])[3] < channels:
            return False
        return None if (found := count(problem)) is None else found >= least

    return Selector(
        f"at least {channels} input channels and {least} tiles of {size}×{size}",
        test,
        lambda problem: f"{_describe(problem)}, {count(problem)} tiles",
    )


def _transforms(size: int, target: Target, problem: Problem) -> list[Program]:
    return [tiles.scatter(target, size), tiles.gather(target, size)]


def register(registry: Registry) -> None:
    is_3x3 = dtype("float32") & Selector("a 3×3 kernel with stride 1", _is_3x3, _describe)
    for size, prefer in ((4, _pays(4, channels=8, least=9)), (2, _pays(2, channels=8, least=4))):
        row = functools.partial(_transforms, size), functools.partial(_winograd, size), (0,)
        name = f"f32_conv2d_winograd{size}x{size}"
        add_routine_rows(registry, conv2d, name, is_3x3, *row, prefer=prefer)
    general = lambda target, _: [regroup(target, True)], _im2col, (0,)
    add_routine_rows(registry, conv2d, "f32_conv2d_im2col", dtype("float32"), *general)
