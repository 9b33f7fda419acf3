"""Integers that record what is done with them, so that it can be done again for other sizes.

Python that checks shapes and plans a run is slow. Run once on `Size`s, it leaves a `Tape` that
generated code replays in its place. There are two kinds of trace:

- On *concrete* sizes, which have the values of one call. A comparison gives a bool and leaves a
  guard, so any sizes that pass the guards would have taken the same path through that Python.
- On *open* sizes, of which only ranges are known. A comparison gives an `OpenBool`. It is proved
  from the ranges, or becomes a branch on the tape, or else is traced again for its other side.

The functions here take plain ints and bools too, so one plan serves for both.
"""

import math
import operator

from ukernel.core.sizes.nodes import Op, key_of
from ukernel.core.sizes.proxies import (
    Bool,
    Int,
    OpenBool,
    Size,
    as_condition,
    changes_in_a_run,
    computed,
    concrete,
    known,
    negated,
    node_for,
    plain,
    proved,
)

__all__ = [
    "Bool",
    "Int",
    "OpenBool",
    "Size",
    "changes_in_a_run",
    "concrete",
    "estimate",
    "is_open",
    "known",
    "lazy_select",
    "least",
    "maybe",
    "most",
    "negated",
    "select",
    "surely",
    "usually",
]

_LONGEST_REAL_BOUND = 1 << 32  # a greater one says only that the array fits in memory


def least(a: Int, b: Int) -> Int:
    """`min`, as arithmetic on the tape."""
    return computed(Op.MIN, a, b)


def most(a: Int, b: Int) -> Int:
    """`max`, as arithmetic on the tape."""
    return computed(Op.MAX, a, b)


def select(condition: Bool, a: Int, b: Int) -> Int:
    """`a if condition else b`, as arithmetic on the tape."""
    return _selected(Op.SELECT, condition, a, b)


def lazy_select(condition: Bool, a: Int, b: Int) -> Int:
    """Like `select`, but only the side that is taken is computed. Neither may change in a run."""
    return _selected(Op.LAZY_SELECT, condition, a, b)


def surely(condition: Bool) -> bool:
    """Whether a condition is known to hold at every size that reaches this point."""
    return condition if type(condition) is bool else proved(condition) is True


def maybe(condition: Bool) -> bool:
    """Whether a condition may hold at some size that reaches this point."""
    return condition if type(condition) is bool else proved(condition) is not False


def usually(condition: Bool) -> bool:
    """The truth of a condition that `configure` takes for granted, with a guard.

    Sizes for which it is false are planned when they come.
    """
    given = as_condition(condition)
    if isinstance(given, Size) and given.tape.path and proved(given) is None:
        given.tape.assume(given, True)
        return True
    return bool(given)


def is_open(size: Int) -> bool:
    """Whether a size may have several values here. It adds no guard."""
    size = plain(size)
    if isinstance(size, Size) and size.tape.follows_values:
        return size.value is None
    return known(size) is None


def estimate(size: Int, large: int) -> Int:
    """A size for a cost model: an open one's upper bound, or `large` if it has none.

    Any other size is returned as it is, with no guard.
    """
    if not isinstance(size, Size) or not is_open(size):
        return size
    ranges = size.tape.ranges
    high = ranges.interval(size).high if ranges else math.inf
    return large if high > _LONGEST_REAL_BOUND else int(high)


def _selected(op: Op, condition: Bool, a: Int, b: Int) -> Int:
    if type(condition) is bool:
        return a if condition else b
    condition = as_condition(condition)
    # What is proved inside a branch holds only there, and the result may be used elsewhere.
    is_in_a_branch = isinstance(condition, Size) and condition.tape.is_in_a_branch
    if not is_in_a_branch and (holds := proved(condition)) is not None:
        return a if holds else b
    a, b = (x if isinstance(x, Size) else operator.index(x) for x in (plain(a), plain(b)))
    return a if key_of(a) == key_of(b) else node_for(Size, op, condition, a, b)
