"""Rows for `conv2d`: generated transforms around a matrix product."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ukernel import vector as v
from ukernel.backends.buffers import dense, unit_stride
from ukernel.backends.im2col import convolve, repair, rounding_error
from ukernel.backends.simd import tiles
from ukernel.backends.simd.products import aligned, by_numpy, by_panels, panel_product
from ukernel.backends.simd.rows import PRIORITY
from ukernel.codegen.control import counting, in_runs
from ukernel.codegen.jit import Program
from ukernel.codegen.routines import caller, routine
from ukernel.codegen.targets import Target
from ukernel.core.dtypes import Array
from ukernel.core.lock import built_once
from ukernel.core.problem import Problem
from ukernel.core.window import Window
from ukernel.ops.convolution import Layer, conv2d
from ukernel.registry.rows import Named, Registry
from ukernel.runtime.loops import Windowed
from ukernel.selectors import Selector, cpu, dtype
from ukernel.selectors.base import SETTINGS, SHAPE

_Run = Callable[[Array, Array, Window], None]

# Of transformed inputs and products: cached, yet worth a trip through Python.
_BLOCK_BYTES = 2 << 20
_ERROR_PER_PRODUCT = 1.6e-6  # of the largest; on random data, at most 1e-6 was measured
_FINISHING = "PqqPdd"
_TIMED_THERE = cpu(arch="x86_64")  # elsewhere, BLAS has been tuned and our product has not


@dataclass(frozen=True)
class RoutineRow:
    """The `prepare` of a generated row that is not elementwise.

    `build` makes its programs, and `bind` returns the row's `run` around them.
    """

    target: Target
    build: Callable[[Target, Problem], Sequence[Program]]
    bind: Callable[..., Callable[..., None]]
    axes: tuple[int, ...]
    cost: int = 1

    def __call__(self, problem: Problem) -> Windowed:
        programs = self.programs(problem)

        def assembly() -> str:
            return "\n".join(program.assembly() for program in programs)

        return Windowed(self.bind(problem, *programs), self.axes, assembly, cost=self.cost)

    def programs(self, problem: Problem) -> Sequence[Program]:
        """The code for a problem, whether or not this CPU can run it."""
        return self.build(self.target, problem)


def add_routine_rows(
    registry: Registry,
    operator: Named,
    name: str,
    when: Selector,
    *row: Any,
    prefer: Selector | None = None,
    **options: Any,
) -> None:
    """Add a `RoutineRow(target, *row, **options)` for each target."""
    for target, can_run in v.targets():
        registry.add(
            operator,
            f"{target.name}_{name}",
            when=when & can_run,
            prefer=prefer,
            takes=getattr(operator, "new", ()),
            prepare=RoutineRow(target, *row, **options),
            priority=PRIORITY,
        )


@built_once
def _finishing(target: Target) -> Program:
    """Adds the bias to a block of (pixels, channels), and holds it within two bounds."""
    fn, (block, pixels, channels, biases, low, high) = routine(target, _FINISHING)
    for pixel in counting(pixels):
        for channel, lanes in in_runs(channels, 16, 4):
            place = block + (pixel * channels + channel) * 4
            total = place.load("float32", lanes) + (biases + channel * 4).load("float32", lanes)
            place.store(v.clamp(total, low.to("float32"), high.to("float32")))
    return Program(fn)


def _im2col(problem: Problem, program: Program) -> _Run:
    layer, finish = Layer.of(problem.params), caller(program, _FINISHING)

    def add_bias(block: Array) -> None:
        finish(block, *block.shape, layer.bias, *layer.bounds)

    run = convolve(layer, add_bias)
    return lambda x, out, window: run(x[window.slices[0]], out[window.slices[0]])


def _winograd(size: int, problem: Problem, *programs: Program) -> _Run:
    """The programs are the two transforms, and the product if NumPy is not to do that."""
    layer, planes = Layer.of(problem.params), (size + 2) ** 2
    filters, channels = len(layer.weights), layer.weights.shape[3]
    to_planes, from_planes = map(caller, programs, (tiles.SCATTER, tiles.GATHER))
    error_of = rounding_error(layer)
    g = tiles.Matrices.for_tile(size).weights
    with np.errstate(all="ignore"):
        taps = layer.weights.transpose(1, 2, 3, 0).reshape(9, channels * filters)
        weights = (np.kron(g, g) @ taps).astype(np.float32).reshape(planes, channels, filters)
    multiply, columns = by_panels(weights, programs[2]) if programs[2:] else by_numpy(weights)
    # Each block reads all the weights, so it should not be much smaller than they are.
    most = max(_BLOCK_BYTES, weights.nbytes) // (4 * planes * (channels + columns) or 1) or 1

    def transform(x: Array, out: Array) -> Array:
        """Returns each image's largest product, and its largest output."""
        reads, writes = _origins(out.shape[:3], size, layer.padding)
        blocks = math.ceil(len(reads) / most)
        per_block = min(math.ceil(len(reads) / blocks / 8) * 8, len(reads))
        inputs, products = (_planes(planes, per_block, width) for width in (channels, columns))
        peaks = np.zeros((len(x), 2, 16), np.float32)
        for first in range(0, len(reads), per_block):
            count = min(per_block, len(reads) - first)
            image = x, *x.strides[:3], *x.shape[1:], reads[first:], count
            to_planes(*image, inputs, *inputs.strides[:2])
            multiply(inputs[:, :count], products[:, :count])
            image = out, *out.strides[:3], *out.shape[1:], writes[first:], count
            from_planes(*image, products, *products.strides[:2], layer.bias, *layer.bounds, peaks)
        return np.asarray(peaks.max(axis=2))

    def run(x: Array, whole: Array, window: Window) -> None:
        x = unit_stride(x[window.slices[0]])
        with dense(whole[window.slices[0]], last_axis_only=True) as out:
            product, largest = transform(x, out).T
            # An infinity or NaN, which the transforms spread over a whole tile, is repaired too.
            repair(layer, x, out, np.maximum(product * _ERROR_PER_PRODUCT, error_of(x)), largest)

    return run


@functools.lru_cache(64)
def _origins(shape: tuple[int, ...], size: int, padding: tuple[int, int]) -> tuple[Array, Array]:
    """Each tile's (image, top, left) in the input, and in the output."""
    images, height, width = shape
    corners = np.mgrid[:images, :height:size, :width:size].reshape(3, -1).T
    writes = np.ascontiguousarray(corners, np.int64)
    return writes - np.array([0, *padding]), writes


def _planes(count: int, rows: int, width: int) -> Array:
    """An odd number of cache lines apart, since a tile touches them all at once."""
    pitch = (-(-rows * width // 16) | 1) * 16
    return aligned(count, pitch)[:, : rows * width].reshape(count, rows, width)


def _describe(problem: Problem) -> str:
    layer = Layer.of(problem.params)
    filters, height, width, channels = layer.weights.shape
    return f"given {height}×{width}, stride {layer.stride}, {channels} to {filters} channels"


def _is_3x3(problem: Problem) -> bool:
    layer = Layer.of(problem.params)
    return layer.weights.shape[1:3] == (3, 3) and layer.stride == (1, 1)


def _tiles_of(size: int, least: int) -> Selector:
    """Larger tiles take fewer products but more weights, each of which is read at every call."""

    def count(problem: Problem) -> int | None:
        images, height, width, _ = problem.output.shape
        if height is None or width is None:
            return None
        return (images or 1) * -(-height // size) * -(-width // size)

    return Selector(
        f"at least {least} tiles of {size}×{size}",
        lambda problem: None if (found := count(problem)) is None else found >= least,
        lambda problem: f"given {count(problem)}",
        SHAPE | SETTINGS,
    )


_DEEP_ENOUGH = Selector(  # for BLAS to get up to speed
    "at least 8 input channels", lambda p: np.shape(p.params["weights"])[3] >= 8, _describe
)


def _programs(size: int, packs: bool, target: Target, problem: Problem) -> list[Program]:
    transforms = [tiles.scatter(target, size), tiles.gather(target, size)]
    return [*transforms, panel_product(target)] if packs else transforms


def register(registry: Registry) -> None:
    is_3x3 = dtype("float32") & Selector("a 3×3 kernel with stride 1", _is_3x3, _describe)
    for packs, size, prefer in [
        (True, 4, _TIMED_THERE & _tiles_of(4, least=9)),
        (True, 2, _TIMED_THERE),
        (False, 4, _DEEP_ENOUGH & _tiles_of(4, least=9)),
        (False, 2, _DEEP_ENOUGH & _tiles_of(2, least=4)),
    ]:
        row = functools.partial(_programs, size, packs), functools.partial(_winograd, size), (0,)
        name = f"f32_conv2d_winograd{size}x{size}{'_packed' * packs}"
        add_routine_rows(registry, conv2d, name, is_3x3, *row, prefer=prefer, cost=16)
    general = lambda target, _: [_finishing(target)], _im2col, (0,)
    add_routine_rows(registry, conv2d, "f32_conv2d_im2col", dtype("float32"), *general)
