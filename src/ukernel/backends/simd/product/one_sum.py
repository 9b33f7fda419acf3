"""The product of one row and one column. It has a single sum, so lanes hold its runs."""

from ukernel import vector as v
from ukernel.backends.simd.product.formats import floats
from ukernel.toolkit import FLOAT_RUN
from ukernel.vector import Span, Target, Vec, View

#: From this depth on, enough lanes are in use to pay for transposing both operands.
LEAST_DEPTH = 4 * FLOAT_RUN


@v.routine
def one_sum(left: View, right: View, out: View, *, target: Target) -> None:
    """The operands are (batch, depth), and `out` is (batch,). The bits are those of `tiles`."""
    dtype = floats(left.dtype).sums
    side = target.lanes(dtype)
    for batch in v.loop(out.shape[0]):
        total = v.Variable(v.constant(0, dtype))
        for group in v.over(left.shape[1], side * FLOAT_RUN):
            sums = v.Variable(v.constant(0, dtype, side))
            for step in v.loop(0, FLOAT_RUN, side):
                squares = (_square(x[batch], group, step, side) for x in (left, right))
                for a, b in zip(*squares, strict=True):
                    sums.value = v.fma(a, b, sums.value)
            for run in range(side):
                total.value += v.lane(sums.value, run)
        out[batch] = total.value


def _square(terms: View, group: Span, step: Vec, side: int) -> list[Vec]:
    """For `side` steps, each run's term. One beyond the end is 0, which changes nothing."""
    lines = []
    for run in range(side):
        terms.prefetch(group.start + group.lanes + (step + run) * side)
        place, count = step + run * FLOAT_RUN, None
        if group.count is not None:
            place = v.at_most(place, group.count)
            count = v.at_most(group.count - place, side)
        lines.append(terms[Span(group.start + place, side, count)].to(floats(terms.dtype).sums))
    return v.transpose(lines)
