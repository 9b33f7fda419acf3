"""The product of one row and one column. It has a single sum, so lanes hold its runs."""

from ukernel import vector as v
from ukernel.backends.simd.product.formats import FLOATS
from ukernel.vector import Span, Target, Vec, View

#: From this depth on, enough lanes are in use to pay for transposing both operands.
LEAST_DEPTH = 4 * FLOATS.run


@v.routine
def one_sum(left: View, right: View, out: View, *, target: Target) -> None:
    """The operands are (batch, depth), and `out` is (batch,). The bits are those of `tiles`."""
    side = target.lanes("float32")
    for batch in v.loop(out.shape[0]):
        total = v.Variable(v.constant(0, "float32"))
        for group in v.over(left.shape[1], side * FLOATS.run):
            sums = v.Variable(v.constant(0, "float32", side))
            for step in v.loop(0, FLOATS.run, side):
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
        place, count = step + run * FLOATS.run, None
        if group.count is not None:
            place = v.at_most(place, group.count)
            count = v.at_most(group.count - place, side)
        lines.append(terms[Span(group.start + place, side, count)].to("float32"))
    return v.transpose(lines)
