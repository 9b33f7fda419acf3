"""The cost model: what tracing a call gains and what it costs, in nanoseconds.

It counts, and reads no clock, so that a call which is repeated takes the same decisions. A step's
gain is worked out in `graph/savings.py`.
"""

import collections
import sys
from collections.abc import Collection, Iterable

import numpy as np

from ukernel.core.dtypes import Array
from ukernel.fusion.arrays.values import Lazy, pending_under

#: From this many bytes, a step on an array is deferred. NumPy does a smaller one sooner.
LARGE = 1 << 18

PER_CALL = 20_000
PER_GUARD = 1_000
PER_HELPER = 8_000
PER_STEP = 6_000  # that is deferred
PER_GRAPH = 35_000  # that is launched
#: What the loop compiler saves on each unit of the work that it reports.
PER_NATIVE_OPERATION = 20
#: How far a loop may run into debt before it falls back to the original.
LOOP_ALLOWANCE = 60_000
#: The debt beyond which a call enters only the helpers that are given large arrays.
CALL_ALLOWANCE = 1_000_000

#: The bytes that a graph may keep alive, beyond one array, when the function has let go of them.
MAX_KEPT_BYTES = 8 << 20


class Ledger:
    """One call's account. Guarded code adds to `guards` itself."""

    __slots__ = ("cost", "gain", "guards", "has_numpys_bits", "inexact_owners", "native_gains")

    def __init__(self) -> None:
        self.gain, self.cost = 0.0, float(PER_CALL)
        self.guards = 0
        #: Whether the original function would have given the same bits, so far.
        self.has_numpys_bits = True
        #: By function, the part of the gain that its own compiled loops have made.
        self.native_gains: dict[int, float] = {}
        #: The functions whose compiled loops may have given other bits than NumPy's.
        self.inexact_owners: set[int] = set()

    def balance(self, owner: int | None = None) -> float:
        """The gain less the cost. The `owner` function would run its compiled loops anyway."""
        own = self.native_gains.get(owner, 0.0) if owner else 0.0
        return self.gain - own - self.cost - PER_GUARD * self.guards

    def price_of_other_bits(self) -> float:
        """What the first graph that departs from NumPy's bits must save.

        Such a call can never be left to the original function. So it must repay all that the call
        has cost, and half as much again for the guards that are still to come.
        """
        return 1.5 * (self.cost + PER_GUARD * self.guards) - self.gain

    def could_be_left_to(self, owner: int) -> bool:
        """Whether the original of this function would have been quicker, with the same bits."""
        is_exact = self.has_numpys_bits and self.inexact_owners <= {owner}
        return is_exact and self.balance(owner) <= 0


def could_be_too_much(arrays: Iterable[Array | None]) -> bool:
    """A quick bound for `keeps_too_much`, from those of the arrays read that are still alive."""
    owners = [x.base if type(x.base) is np.ndarray else x for x in arrays if x is not None]
    return _is_too_much({id(x): x.nbytes for x in owners}.values())


def keeps_too_much(pending: Iterable[Lazy]) -> bool:
    """Whether these values alone keep much memory alive, which the plain function has freed."""
    arrays, references = _arrays_held_by(pending)
    sizes = []
    # A view refers to the array that owns its memory, so the views come first.
    for key in sorted(arrays, key=lambda key: arrays[key].base is None):
        if sys.getrefcount(arrays[key]) - 2 > references[key]:  # the dict's, and the argument
            continue
        if arrays[key].base is None:
            sizes.append(arrays[key].nbytes)
        else:
            references[id(arrays[key].base)] += 1
    return _is_too_much(sizes)


def _is_too_much(sizes: Collection[int]) -> bool:
    return sum(sizes) - max(sizes, default=0) > MAX_KEPT_BYTES


def _arrays_held_by(pending: Iterable[Lazy]) -> tuple[dict[int, Array], collections.Counter[int]]:
    """By their identities, the arrays and their bases, and the references that the values have."""
    values = pending_under(pending, only_steps=False)
    sources = [x for value in values for x in value.sources]
    computed = {x for x in sources if type(x) is Lazy and x.array is not None and not x.is_owned}
    held = [x for x in sources if type(x) is np.ndarray] + [x.array for x in computed]
    bases = [x.base for x in held if type(x.base) is np.ndarray]
    return {id(x): x for x in (*held, *bases)}, collections.Counter(map(id, held))
