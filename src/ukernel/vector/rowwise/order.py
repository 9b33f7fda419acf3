"""The reductions, and the one order in which every layout and target combines a row's terms.

1. The row is cut into blocks of `BLOCK` terms. If it has several axes, and the last has at least
   `MIN_LINE` places, each line along that is cut by itself.
2. A block is distributed over `LANES` accumulators, its lanes. Each group of `GROUP`·`LANES` terms
   gives every lane four, which it takes as ((a + b) + c) + d. A short last group gives fewer.
3. The high half of the lanes is combined with the low half, until one is left.
4. The blocks' results are combined from first to last, floats being added with more digits.

So a term passes through at most 22 roundings, and zeros at the end of a row change nothing.
Integers are exact in any order.
"""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

from ukernel.codegen.control import Variable
from ukernel.codegen.lanes import any_lane, fold, split
from ukernel.codegen.operations import at_least, at_most, isnan
from ukernel.codegen.values import Vec, intrinsic, where
from ukernel.core.dtypes import FLOATS, bits, limits, widened
from ukernel.vector.statements import constant
from ukernel.vector.tracing import current

# These four define the order, so a change to any of them changes the bits of results.
BLOCK = 1024
LANES = 16
GROUP = 4
MIN_LINE = 64

#: What a `Search` gives for a block in which its mask never holds.
NOT_FOUND = limits("int64")[1]

_Count = TypeVar("_Count", int, Vec)  # a size in a plan, or a value in a routine


@dataclass(frozen=True)
class Reduction:
    """A kind of reduction, which makes one value from a row of the dtype `given`."""

    given: str

    @property
    def working(self) -> str:
        """The dtype of terms, and of a block's result."""
        return {"bool": "uint8"}.get(self.given, widened(self.given))

    @property
    def running(self) -> str:
        """The dtype in which blocks are combined."""
        return self.working

    @property
    def result(self) -> str:
        """The dtype of the finished result."""
        return self.given

    @property
    def identity(self) -> float:
        """The term that changes nothing."""
        raise NotImplementedError

    def term(self, x: Vec, position: Vec) -> Vec:
        """Return what the element x, at this position in its row, contributes."""
        return x.to(self.working)

    def combine(self, a: Vec, b: Vec) -> Vec:
        """Combine two terms or partial results, of which `a` is the earlier."""
        raise NotImplementedError

    def finished(self, total: Vec, length: Vec) -> Vec:
        """Return the result, from a total in the working or the running dtype."""
        return total != 0 if self.result == "bool" else total.to(self.result)

    @property
    def depends_on_order(self) -> bool:
        """Whether the order of the terms changes the result."""
        return self.working in FLOATS

    def is_final(self, total: Vec) -> Vec | None:
        """Whether no later term can change a total, so that a pass may exit early.

        It is `None` for a kind of reduction that always needs every term.
        """
        return None

    def identity_value(self, lanes: int | None) -> Vec:
        """Return the identity as a constant: the result of a block with no terms."""
        return constant(self.identity, self.working, lanes)

    def split_terms(self, terms: Vec, lanes: int) -> list[Vec]:
        """Split consecutive terms into vectors that have one term for each accumulator."""
        return split(terms, lanes)

    def in_order(self, terms: Sequence[Vec]) -> Vec:
        """Combine terms from left to right, as step 2 does."""
        return functools.reduce(self.combine, terms)

    def by_halves(self, lanes: Sequence[Vec]) -> Vec:
        """Do step 3 on lanes that are separate values. Those that have no term may be left out."""
        left = list(lanes)
        while len(left) > 1:
            half = 1 << ((len(left) - 1).bit_length() - 1)  # the largest power of two below it
            low, high = left[:half], left[half:]
            left = [*map(self.combine, low, high), *low[len(high) :]]
        return left[0]

    def of_few(self, terms: Sequence[Vec], lanes: int | None) -> Vec:
        """Do steps 2 and 3 on less than a group of terms. Each term has a lane for each row."""
        by_lane = [terms[j::LANES] for j in range(min(len(terms), LANES))]
        total = self.by_halves([self.in_order(each) for each in by_lane])
        return self.combine(self.identity_value(lanes), total)  # so that a sum is never −0


@dataclass(frozen=True)
class Sum(Reduction):
    """A sum. Narrow integers are added in int32 within a block, which cannot overflow it."""

    @property
    def working(self) -> str:
        if self.given in FLOATS:
            return widened(self.given)
        return "int32" if bits(self.given) <= 16 else self.running

    @property
    def running(self) -> str:
        if self.given in FLOATS:
            return "float64"
        return "uint64" if self.given.startswith("uint") else "int64"

    @property
    def result(self) -> str:
        return self.working if self.given in FLOATS else self.running

    @property
    def identity(self) -> float:
        return 0

    def combine(self, a: Vec, b: Vec) -> Vec:
        return a + b


@dataclass(frozen=True)
class WrappingSum(Sum):
    """A sum of integers in their own dtype, which wraps."""

    @property
    def working(self) -> str:
        return self.given

    @property
    def running(self) -> str:
        return self.given

    def split_terms(self, terms: Vec, lanes: int) -> list[Vec]:
        # Adding neighbours first lets LLVM find a widening dot product, where there is one.
        count = terms.lanes or 1
        if count > lanes:
            terms = terms.pick(range(0, count, 2)) + terms.pick(range(1, count, 2))
        return split(terms, lanes)


@dataclass(frozen=True)
class Product(Reduction):
    """A product of floats, or of integers in their own dtype."""

    @property
    def identity(self) -> float:
        return 1

    def combine(self, a: Vec, b: Vec) -> Vec:
        return a * b


@dataclass(frozen=True)
class Mean(Sum):
    """A sum that is divided by the length of the row."""

    @property
    def result(self) -> str:
        return self.working if self.given in FLOATS else "float64"

    def finished(self, total: Vec, length: Vec) -> Vec:
        # One block's float32 quotient is what the float64 quotient would round to.
        total = total if total.is_float else total.to("float64")
        return (total / length.to(total.dtype)).to(self.result)


@dataclass(frozen=True)
class Extreme(Reduction):
    """A maximum or a minimum. Unless it `keeps_nan`, a NaN in the row gives any result."""

    is_highest: bool
    keeps_nan: bool

    @property
    def identity(self) -> float:
        low, high = (-math.inf, math.inf) if self.given in FLOATS else limits(self.working)
        return low if self.is_highest else high

    @property
    def depends_on_order(self) -> bool:
        return False

    def is_final(self, total: Vec) -> Vec | None:
        if self.given in FLOATS:
            return isnan(total) if self.keeps_nan else None
        low, high = (0, 1) if self.given == "bool" else limits(self.given)
        return total == (high if self.is_highest else low)

    def combine(self, a: Vec, b: Vec) -> Vec:
        better = (at_least if self.is_highest else at_most)(a, b)
        if not (a.is_float and self.keeps_nan):
            return better
        # Without the fence, LLVM merges the two choices and gives up the max instruction.
        return where(isnan(b), b, intrinsic("arithmetic.fence", better))


@dataclass(frozen=True)
class Search(Reduction):
    """The first position at which a mask holds.

    For an argmax or argmin, `follows` is the number of the `Extreme` whose value is looked for.
    The search can then start at the first block that had that value.
    """

    follows: int | None = None

    @property
    def working(self) -> str:
        return "int64"

    @property
    def result(self) -> str:
        return "int64"

    @property
    def identity(self) -> float:
        return NOT_FOUND

    def term(self, x: Vec, position: Vec) -> Vec:
        return where(x, position, NOT_FOUND)

    def combine(self, a: Vec, b: Vec) -> Vec:
        return at_most(a, b)

    def finished(self, total: Vec, length: Vec) -> Vec:
        return at_most(total, length)

    def is_final(self, total: Vec) -> Vec | None:
        return total != NOT_FOUND


class Running:
    """The accumulators of one block, as the lanes of a vector: steps 2 and 3."""

    def __init__(self, reduction: Reduction, lanes: int) -> None:
        self._lanes = Variable(reduction.identity_value(lanes))
        self._last_group = Variable(reduction.identity_value(lanes))
        self._has_nan = None
        if isinstance(reduction, Extreme) and reduction.keeps_nan and reduction.given in FLOATS:
            # A separate test for NaN is several times as fast as propagating it.
            reduction = replace(reduction, keeps_nan=False)
            register = min(lanes, current().target.lanes(reduction.working))
            self._has_nan = Variable(constant(0, "bool", register))
        self._reduction = reduction

    def add(self, terms: Sequence[Vec], is_a_group: bool) -> None:
        """Take a whole group's terms for each lane, or one of those that follow the last group."""
        accumulator = self._lanes if is_a_group else self._last_group
        accumulator.value = self._reduction.combine(
            accumulator.value, self._reduction.in_order(terms)
        )
        if self._has_nan is not None:
            seen = self._has_nan.value  # one register, since masks are slow to pack into fewer
            parts = (part for term in terms for part in split(term, seen.lanes or 1))
            self._has_nan.value = seen | functools.reduce(operator.or_, map(isnan, parts))

    @property
    def value(self) -> Vec:
        """The block's result, as a scalar."""
        combine = self._reduction.combine
        result = fold(combine(self._lanes.value, self._last_group.value), combine)
        if self._has_nan is None:
            return result
        return where(any_lane(self._has_nan.value), math.nan, result)


class Total:
    """The running total of a row's blocks: step 4.

    float64 has no wider type, so its sum is compensated. If each block is added with its `place`,
    the attribute of that name is the place of the last block that changed the total.
    """

    def __init__(self, reduction: Reduction, lanes: int | None) -> None:
        self._reduction = reduction
        start = constant(reduction.identity, reduction.running, lanes)
        self._total = Variable(start)
        self.place = Variable(constant(0, "int64"))
        is_compensated = isinstance(reduction, Sum) and reduction.working == "float64"
        self._lost = Variable(start) if is_compensated else None

    def add(self, block: Vec, place: Vec | None = None) -> None:
        """Add the result of the next block."""
        before, block = self._total.value, block.to(self._reduction.running)
        self._total.value = after = self._reduction.combine(before, block)
        if place is not None:
            self.place.value = where((after == before) | isnan(before), self.place.value, place)
        if self._lost is not None:  # Knuth's two-sum
            taken = after - before
            self._lost.value += (before - (after - taken)) + (block - taken)

    @property
    def value(self) -> Vec:
        """The total so far, in the reduction's running dtype."""
        total = self._total.value
        if self._lost is None:
            return total
        return where(isnan(self._lost.value), total, total + self._lost.value)


def blocks_in(line: _Count) -> _Count:
    """Return the number of blocks that step 1 cuts a line into."""
    return (line + (BLOCK - 1)) // BLOCK


def block_at(
    number: _Count, line: _Count, minimum: Callable[[_Count, int], _Count]
) -> tuple[_Count, _Count]:
    """Return a block's first term and its count of terms, in a plan or in a routine."""
    lines_before = number // blocks_in(line)
    first_in_line = (number - lines_before * blocks_in(line)) * BLOCK
    return lines_before * line + first_in_line, minimum(line - first_in_line, BLOCK)
