"""The vector implementations of `winograd_left` and `winograd_right`."""

import ukernel as uk
from ukernel import vector as v
from ukernel.backends.simd.registration import add_plans
from ukernel.selectors import dtype
from ukernel.vector import Planner, Strided, Target, View

_ROWS_AT_ONCE = 4  # of the output, which share the widening of each term
_TERMS_PER_NANOSECOND = 16


@v.routine
def combine(s: View, b: View, out: View, *, target: Target) -> None:
    """out[y, x, :] = Σᵢ b[i, y]·s[i, x, :], summed in float64 so that terms can cancel."""
    height, width, length = out.shape
    for x in v.loop(width):
        for span in v.over(length, target.lanes("float32")):
            for top, count in v.runs(height, _ROWS_AT_ONCE, 1):
                totals = v.Tile(count, v.constant(0, "float64", span.lanes))
                for i in v.loop(b.shape[0]):
                    term = s[i, x, span].to("float64")
                    for y in range(count):
                        coefficient = b[i, top + y]
                        with v.when(coefficient != 0):
                            totals[y] = v.fma(coefficient.to("float64"), term, totals[y])
                for y, total in enumerate(totals):
                    out[top + y, x, span] = total


def _plan_left(planner: Planner, s: Strided, b: Strided, out: Strided, axis: int = 1) -> None:
    """`axis` is the one that the caller's output has in place of axis 1."""
    for part in planner.parts(axis, nanoseconds=out.size * b.shape[0] // _TERMS_PER_NANOSECOND):
        combine(planner, s=s.sliced(1, *part), b=b, out=out.sliced(1, *part))


def _plan_right(planner: Planner, s: Strided, b: Strided, out: Strided) -> None:
    _plan_left(planner, s.with_axes([1, 0, 2]), b, out.with_axes([1, 0, 2]), axis=0)


def register(registry: uk.Registry) -> None:
    """Add the implementations, whose windows are cut along the axis that is not summed."""
    when = dtype("float32")
    add_plans(
        registry, uk.winograd_left, "f32_winograd_left", when, lambda *_: _plan_left, axes=(1,)
    )
    add_plans(
        registry, uk.winograd_right, "f32_winograd_right", when, lambda *_: _plan_right, axes=(0,)
    )
