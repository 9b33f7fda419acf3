"""Vector kernels for `pack_channels` and `unpack_channels`."""

from collections.abc import Callable
from typing import Any

import numpy as np

from ukernel import vector as v
from ukernel.backends.buffers import dense, unit_stride
from ukernel.backends.simd.rows import add_routine_rows
from ukernel.codegen.control import counting, in_runs
from ukernel.codegen.jit import Program
from ukernel.codegen.routines import caller, routine
from ukernel.codegen.targets import Target
from ukernel.core.dtypes import Array
from ukernel.core.lock import built_once
from ukernel.core.problem import Problem
from ukernel.core.window import Window
from ukernel.ops.common import ACTIVATION_BOUNDS
from ukernel.ops.packing import bias_values, pack_channels, unpack_channels
from ukernel.registry.rows import Registry
from ukernel.selectors import dtype

# Each side's address, step between groups and step between pixels; pixels, channels, groups and
# block; the bias and the bounds.
REGROUP = "Pqq" "Pqq" "qqqq" "Pdd"  # fmt: skip
_PIXELS_AT_ONCE = 32  # few enough that their rows stay in cache from one group to the next


@built_once
def regroup(target: Target, finishes: bool) -> Program:
    """Copies groups of channels to another layout, with a bias and bounds if it `finishes`."""
    fn, arguments = routine(target, REGROUP)
    source, source_group, source_pixel, out, out_group, out_pixel = arguments[:6]
    pixels, channels, groups, block, biases, low, high = arguments[6:]
    for first in counting(pixels, step=_PIXELS_AT_ONCE):
        last = v.at_most(first + _PIXELS_AT_ONCE, pixels)
        for group in counting(groups):
            start = group * block
            for offset, lanes in in_runs(v.at_most(channels - start, block), 16, 8, 4):
                read = source + group * source_group + offset * 4
                write = out + group * out_group + offset * 4
                bias = (biases + (start + offset) * 4).load("float32", lanes) if finishes else None
                for pixel in counting(last, start=first):
                    x = (read + pixel * source_pixel).load("float32", lanes)
                    if bias is not None:
                        x = v.clamp(x + bias, low.to("float32"), high.to("float32"))
                    (write + pixel * out_pixel).store(x)
    return Program(fn)


def _pack(problem: Problem, program: Program) -> Callable[..., None]:
    copy = caller(program, REGROUP)

    def run(x: Array, whole: Array, window: Window) -> None:
        x, block = unit_stride(x[window.slices[1]]), whole.shape[2]
        with dense(whole[window.slices], last_axis_only=True) as out:
            copy(
                x,
                4 * block,
                x.strides[0],
                out,
                *out.strides[:2],
                *x.shape,
                len(out),
                block,
                0,
                0,
                0,
            )
            out[-1, :, (x.shape[1] - 1) % block + 1 :] = 0

    return run


def _unpack(problem: Problem, program: Program) -> Callable[..., None]:
    copy, bounds = caller(program, REGROUP), ACTIVATION_BOUNDS[problem.params["activation"]]
    stored = bias_values(problem.params.get("bias"), problem.params["channels"])

    def run(packed: Array, *rest: Any) -> None:
        *given, whole, window = rest
        bias = np.ascontiguousarray(given[0]) if given else stored
        packed, block = unit_stride(packed[:, window.slices[0]]), packed.shape[2]
        with dense(whole[window.slices], last_axis_only=True) as out:
            sides = packed, *packed.strides[:2], out, 4 * block, out.strides[0]
            copy(*sides, *out.shape, len(packed), block, bias, *bounds)

    return run


def _build(target: Target, problem: Problem) -> list[Program]:
    return [regroup(target, problem.operator == unpack_channels.name)]


def register(registry: Registry) -> None:
    for operator, bind, axis in ((pack_channels, _pack, 1), (unpack_channels, _unpack, 0)):
        add_routine_rows(
            registry, operator, f"f32_{operator.name}", dtype("float32"), _build, bind, (axis,)
        )
