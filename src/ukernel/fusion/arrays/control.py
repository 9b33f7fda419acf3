"""The guards of loops and comprehensions: offering them to the loop compiler, and falling back.

A loop stays in the tracer only while that gains more than it costs. Then all that is pending is
computed, and the original loop goes on with the same iterator.
"""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from ukernel.fusion.arrays import costs, frames, harmless
from ukernel.fusion.arrays.materializing import Observer
from ukernel.fusion.arrays.programs import Programs
from ukernel.fusion.arrays.proxies import (
    ARRAY_CLASSES,
    PROXY_CLASSES,
    Pack,
    Proxy,
    unwrapped,
    values_in,
)
from ukernel.fusion.arrays.trace import Tracer
from ukernel.fusion.source.hooks import CONTINUE, CompilableLoop, Usage

#: A loop's graph is cut between iterations from this load, so that later ones find its kernel.
MAX_LOAD_OF_A_LOOP = 240
_LARGE_FOR_A_LOOP = 1 << 18  # elements, from which the loop compiler hands a statement back


class Meter:
    """The account of one run of a loop in the function `owner`."""

    __slots__ = ("_floor", "_owner", "_trace", "has_fallen_back")

    def __init__(self, trace: "ControlGuards", owner: int) -> None:
        self._trace, self._owner, self.has_fallen_back = trace, owner, False
        self._floor = trace.balance(owner) - costs.LOOP_ALLOWANCE

    def goes_on(self) -> bool:
        """Whether the next iteration is to run with guards. If not, no variable has a proxy."""
        trace = self._trace
        trace.guards += 2
        if trace.load > MAX_LOAD_OF_A_LOOP:
            trace.flush()
        if trace.balance(self._owner) >= self._floor or trace.pin or not trace.has_data:
            return True
        trace.reveal()
        if trace.observer:
            trace.observer.note_loop(
                "falls back to the original, as its guards cost more than it gains"
            )
        self.has_fallen_back = True
        return False


class ControlGuards(Tracer):
    """The part of the guards that deals in containers and iteration."""

    __slots__ = ("_remaining", "depth", "known_iterator")

    def __init__(self, programs: Programs, pin: str | None, observer: Observer | None) -> None:
        super().__init__(programs, pin, observer)
        #: The last `zip` or `enumerate` of plain containers, which runs no unknown code.
        self.known_iterator: object = None
        self._remaining: Iterator[Any] | None = None
        #: The number of guarded functions that are running.
        self.depth = 0

    def concrete(self, x: Any) -> Any:
        """x, for Python to do anything with but write to it: to test, format or keep it."""
        if type(x) in PROXY_CLASSES:
            x = self.materialize(x, "Python needs the values")
        if self.pending and not harmless.are_plain([x]):
            self.note_exit(
                f"this {type(x).__name__} may run any code", "read what you need of it first"
            )
            self.flush()
        return x

    def reveal(self) -> None:
        """Flush, and give the variables their arrays, since code with no guards may read them."""
        self.flush()
        if self.has_made_proxies:
            self.guards += 3 * self.depth
            frames.unwrap_variables(self.depth, self.materialize)

    def dropped(self, name: str) -> frames.Dropped:
        """What a variable holds in place of a pending array that it no longer needs."""
        return frames.Dropped(name)

    def note_exit(self, reason: str, advice: str) -> None:
        """Tell any observer that pending steps are about to be computed."""
        if self.observer and self.live_values():
            self.observer.note_exit(reason, advice)

    def unpackable(self, x: Any) -> Any:
        """x, to be unpacked."""
        x = unwrapped(x)
        if not self.is_safe_to_iterate(x):
            self.flush()
        return x

    def is_worth_dropping(self, x: Any) -> bool:
        """Whether x has a large pending array, which need not be stored if no variable holds it."""
        for value in values_in(x) if self.has_data else ():
            if value.nbytes >= self.threshold:
                return True
        return False

    def meter(self, owner: int) -> Meter:
        """The account of a `while` loop that is about to start."""
        return Meter(self, owner)

    def iterations(self, x: Any, guards: int, unpacks: bool, owner: int = 0) -> Iterator[Any]:
        """The items of x, for a loop that has so many `guards` and perhaps `unpacks` each item.

        Given the `owner` function, it ends early if the loop is to fall back.
        """
        x = self.unpackable(x)
        meter = Meter(self, owner) if owner else None
        return self._metered(iter(x), x, guards, unpacks, meter)

    @property
    def has_fallen_back(self) -> bool:
        """Whether the `iterations` that have just ended left some items."""
        return self._remaining is not None

    def remaining_iterator(self) -> Iterable[Any]:
        """Those items, for the original loop."""
        remaining, self._remaining = self._remaining, None
        return () if remaining is None else remaining

    def remaining_items(self) -> Iterator[Any]:
        """The same, for a comprehension that is made before the `iterations` have ended."""
        return itertools.chain.from_iterable(map(type(self).remaining_iterator, [self]))

    def collected(self, first: Any, rest: Any) -> Any:
        """A list or a dict from the two halves of its comprehension."""
        if not rest:
            return self.packed(first)
        first = self.materialize(self.packed(first))
        (first.update if type(first) is dict else first.extend)(rest)
        return first

    def total(
        self, function: Any, terms: Iterable[Any], rest: Iterable[Any], start: Any = 0
    ) -> Any:
        """`function`, which is usually `sum`, of the two halves of a generator expression."""
        terms = iter(terms)
        for term in terms if function is sum else ():
            if ARRAY_CLASSES.isdisjoint(map(type, (term, start))):
                terms = itertools.chain([term], terms)  # Python adds floats with more care than +
                break
            start = self.operate("add", (start, term))
            del term
        else:
            if function is sum and not self.has_fallen_back:
                return start
        return self._plain_total(function, itertools.chain(map(self.concrete, terms), rest), start)

    def _plain_total(self, function: Callable[..., Any], terms: Iterator[Any], start: Any) -> Any:
        start = self.concrete(start)
        if function is sum:
            return sum(terms, start)
        self.flush()
        generator = (term for term in terms)
        return (
            function(generator) if type(start) is int and not start else function(generator, start)
        )

    def offer(self, site: CompilableLoop, owner: int, uses: Sequence[int], *values: Any) -> Any:
        """Let the loop compiler run a loop on these variables. Returns its outcome, or `None`.

        A loop stays in the tracer if it takes a large array whole, or a pending one not by index.
        """
        if self.pin or not self.has_data:
            return None
        if any(map(self._is_for_the_tracer, map(unwrapped, values), uses)):
            self.has_numpys_bits = False  # the original would offer it, and might get other bits
            return None
        self.flush()
        outcome = site(*map(self.materialize, values))
        if self.observer:
            self.observer.note_loop(site.explain())
        if outcome is not None:
            if outcome[0] == CONTINUE:  # its iterators go over ranges and arrays
                self.known_iterator = outcome[1]
            gain = costs.PER_NATIVE_OPERATION * outcome[2]
            self.gain += gain
            self.native_gains[owner] = self.native_gains.get(owner, 0.0) + gain
            if not site.is_exact:
                self.inexact_owners.add(owner)
        return outcome

    def operate(self, name: str, operands: Sequence[Any]) -> Any:
        """One of Python's operators, by its name in `operator`."""
        raise NotImplementedError

    def _is_for_the_tracer(self, value: Any, use: int) -> bool:
        if type(value) is np.ndarray:
            return use == Usage.WHOLE and value.size >= _LARGE_FOR_A_LOOP
        return use != Usage.INDEXED and self.is_worth_dropping(value)

    def is_safe_to_iterate(self, x: Any) -> bool:
        """Whether taking its items runs no unknown code."""
        return type(x) in PROXY_CLASSES or type(x) in harmless.CLASSES or x is self.known_iterator

    def _metered(
        self, iterator: Iterator[Any], x: Any, guards: int, unpacks: bool, meter: Meter | None
    ) -> Iterator[Any]:
        is_safe, holds_proxies = self.is_safe_to_iterate(x), type(x) in (Proxy, Pack)
        del x
        try:
            for item in iterator:
                self.guards += guards
                yield self.unpackable(item) if unpacks else item
                if meter and not meter.goes_on():
                    self._remaining = map(self.materialize, iterator) if holds_proxies else iterator
                    return
                if not is_safe:
                    self.flush()
        finally:
            if not is_safe:  # a generator that is abandoned runs its own `finally`
                self.flush()
