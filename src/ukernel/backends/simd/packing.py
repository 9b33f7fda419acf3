"""The vector implementations of `pack_channels` and `unpack_channels`."""

import operator
from collections.abc import Callable, Iterator

import numpy as np

import ukernel as uk
from ukernel import vector as v
from ukernel.backends.simd.registration import add_plans
from ukernel.selectors import Selector, dtype
from ukernel.toolkit import ACTIVATION_BOUNDS
from ukernel.vector import Planner, Span, Strided, Target, Vec, View

_PIXELS_AT_ONCE = 32  # few enough that their rows stay in cache from one plane to the next
_ELEMENTS_PER_NANOSECOND = 8
_KNOWN_BLOCK = Selector(  # each block length has code of its own, which configure must build
    "a known block",
    lambda problem: problem.inputs[0].shape[2] is not None,
    lambda problem: f"given {problem.inputs[0].shape}",
)


def _places(flat: View, block: int) -> Iterator[tuple[Vec, Span, Vec]]:
    """Loop over the blocks of a (P, C) array, giving each one's pixel, channels and plane."""
    pixels, channels = flat.shape
    for first in v.loop(0, pixels, _PIXELS_AT_ONCE):
        for span in v.over(channels, block):
            for pixel in v.loop(first, v.at_most(first + _PIXELS_AT_ONCE, pixels)):
                yield pixel, span, span.start // block  # type: ignore[misc]


@v.routine
def pack(x: View, out: View, *, block: int) -> None:
    """Copy (P, C) to (planes, P, block)."""
    for pixel, channels, plane in _places(x, block):
        out[plane, pixel, Span(0, block)] = x[pixel, channels]  # missing channels load as 0


@v.routine
def unpack(packed: View, bias: View | None, out: View, low: Vec, high: Vec, *, block: int) -> None:
    """Copy (planes, P, block) to (P, C), adding the bias and then clamping."""
    out = out.storing(lambda x: v.clamp(x, low, high))
    out = out if bias is None else out.storing(operator.add, bias)
    for pixel, channels, plane in _places(out, block):
        out[pixel, channels] = packed[plane, pixel, Span(0, block)]


def _plan_pack(planner: Planner, x: Strided, out: Strided) -> None:
    for pixels in planner.parts(1, nanoseconds=out.size // _ELEMENTS_PER_NANOSECOND):
        pack(planner, x.sliced(0, *pixels), out.sliced(1, *pixels), block=out.shape[2])


def _prepare_unpack(problem: uk.Problem, target: Target) -> Callable[..., None]:
    low, high = np.array(ACTIVATION_BOUNDS[problem.params["activation"]], np.float32)
    stored = problem.params.get("bias")
    stored = None if stored is None else np.array(stored, np.float32)

    def plan(planner: Planner, packed: Strided, *rest: Strided) -> None:
        *given, out = rest
        bias = next(iter(given), None) if stored is None else planner.keep(stored)
        for pixels in planner.parts(0, nanoseconds=out.size // _ELEMENTS_PER_NANOSECOND):
            source, sink = packed.sliced(1, *pixels), out.sliced(0, *pixels)
            unpack(planner, source, bias, sink, low, high, block=packed.shape[2])

    return plan


def register(registry: uk.Registry) -> None:
    """Add the implementations, whose windows are cut along the pixels."""
    when = dtype("float32")
    add_plans(
        registry, uk.pack_channels, "f32_pack_channels", when, lambda *_: _plan_pack, axes=(1,)
    )
    add_plans(
        registry,
        uk.unpack_channels,
        "f32_unpack_channels",
        when & _KNOWN_BLOCK,
        _prepare_unpack,
        axes=(0,),
    )
