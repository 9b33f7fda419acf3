"""The sizes at which a case is tried: each size alone, all of them together, and large ones.

A *size* is a named dimension that the case lets vary, and a *length* is a value for it.
"""

import enum
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple, TypeAlias

import numpy as np

from ukernel.core.errors import ValidationError
from ukernel.core.problem import Problem
from ukernel.process.lock import cached_property
from ukernel.registry.cases import Case, Resizable
from ukernel.registry.implementations import Implementation
from ukernel.registry.selectable import is_our_own
from ukernel.selectors.base import ARRAYS
from ukernel.testing import probing
from ukernel.testing.samples import AnyOperator, open_dimensions, problem_of, sized

Lengths: TypeAlias = Mapping[str, int]

SHORT_LENGTHS = range(132)  # two of the widest vectors, and every tail
LONG_RUN = 70_001  # more than a 16-bit counter holds
LONG_LENGTHS = (255, 256, 257, 1025, 4099, LONG_RUN)  # where kernels tend to change method
THRESHOLDS = [2**power + more for power in range(7, 23) for more in (0, 1)]

_WIDEST_TILE = 64
_USUAL_LENGTHS = (19, 5, 3, 7, 2)  # unlike, so that two axes cannot be mixed up unnoticed
_MAX_ELEMENTS = 1 << 19  # in the sweeps, which have hundreds of trials
_MAX_ELEMENTS_FOR_EVERY_TAIL = 1 << 15
_MAX_RESIZABLE_LENGTH = 4099  # a built-in operator's other sizes are large already
_MAX_HUNGRY_LENGTH = 999

_GRID = 17  # a prime, and no less than the tiles whose remainders are all to meet each other
_CORNER = 191  # one short of a multiple of 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64 and 96

_STREAMING_BYTES = 4 << 20  # from about here, kernels prefetch and bypass the caches
_ODD_TAIL = 61
_PROBE_FRACTION = 16


class Effort(enum.Enum):
    """The lengths that each size takes by itself."""

    EVERY_LENGTH = (*SHORT_LENGTHS, *LONG_LENGTHS)
    EVERY_REMAINDER = (*range(_WIDEST_TILE + 4), 131, 257)
    A_FEW = (0, 1, 67)


class SizedCase(NamedTuple):
    """A valid case of known sizes. `about` is the one size that is not as usual, and its length."""

    case: Case
    problem: Problem
    about: tuple[str, int] | None = None

    @property
    def elements(self) -> int:
        """The number of elements in the largest operand."""
        return self.problem.size or 0


def could_match(implementation: Implementation, problem: Problem) -> bool:
    """Whether the implementation might match this problem at another size or layout."""
    return all(part.reads & ARRAYS or part(problem) for part in implementation.conditions)


class CaseSizes:
    """One case, at the sizes that are worth trying on one implementation.

    `usual` has a small length for each size, or a round or a large one if the selector needs that.
    """

    def __init__(self, operator: AnyOperator, implementation: Implementation, case: Case) -> None:
        self._operator, self._implementation, self.case = operator, implementation, case
        if isinstance(case, Resizable):
            small, self._max_lengths = case.usual, case.largest
        else:
            small = dict(zip(open_dimensions(operator, case), itertools.cycle(_USUAL_LENGTHS)))
            self._max_lengths = {}
        #: The sizes that may grow without limit, unlike a window's.
        self._free = [name for name in small if name not in self._max_lengths]
        self.usual = self._suited_to_the_selector(small)
        self.as_usual = self.at({})

    def at(self, changes: Lengths) -> SizedCase | None:
        """The case with these lengths and otherwise the usual ones, or `None` if it is invalid."""
        found = self._with_lengths({**self.usual, **changes})
        if found and len(changes) == 1:
            (about,) = changes.items()
            return found._replace(about=about)
        return found

    def is_taken(self, candidate: SizedCase | None) -> bool:
        """Whether the case is valid at some lengths, and the implementation's selector holds."""
        return candidate is not None and self._implementation.when(candidate.problem)

    def one_at_a_time(self, effort: Effort, thinning: int) -> Iterator[SizedCase]:
        """The case with each size varied in turn. One length in every `thinning` is kept."""
        if not (self.usual and self.as_usual):
            return
        usual_shapes = _shapes(self.as_usual.problem)
        for name, usual in self.usual.items():
            max_length = self._max_lengths.get(name, self._max_free_length)
            lengths = [length for length in effort.value if length <= max_length]
            if self._must_be_long(name):  # so its tails are tried further up
                tails = [length for length in lengths if length in SHORT_LENGTHS]
                lengths += [usual + tail for tail in (tails if self._is_small else (1, 19))]
            for length in lengths[len(name) % thinning :: thinning]:
                candidate = self.at({name: length})
                if candidate is None or not self._suits_a_sweep(candidate):
                    continue
                has_lost_the_axis = length != usual and _shapes(candidate.problem) == usual_shapes
                if not has_lost_the_axis:
                    yield candidate

    def corners(self) -> Iterator[SizedCase]:
        """The case with each pair of sizes at the largest remainder of almost any tile."""
        for pair in itertools.combinations(self._free, 2):
            candidate = self.at({name: self._whole_tiles(name) + _CORNER for name in pair})
            if candidate and candidate.elements <= 8 * _MAX_ELEMENTS:
                yield candidate

    def all_together(self, thinning: int) -> Iterator[SizedCase]:
        """Cases in which every two sizes take every pair of 17 successive lengths.

        So all their remainders meet, for any tiles of up to 17. The k-th size has a + k·b modulo
        17, and since 17 is prime, any two sizes determine a and b. That takes 289 cases, however
        many sizes there are.
        """
        if len(self.usual) < 2 or not self._is_small:
            return
        first_lengths = {name: self._whole_tiles(name) or _GRID for name in self._free}
        for a, b in list(itertools.product(range(_GRID), repeat=2))[::thinning]:
            lengths = {}
            for k, name in enumerate(self.usual):
                step = (a + k * b) % _GRID
                if name in self._max_lengths:
                    lengths[name] = 1 + step % self._max_lengths[name]
                else:
                    lengths[name] = first_lengths[name] + step
            candidate = self.at(lengths)
            if candidate and not self.is_taken(candidate):  # the selector may fix a window's size
                candidate = self.at({name: lengths[name] for name in self._free})
            if candidate and self._suits_a_sweep(candidate):
                yield candidate

    def long_runs(self) -> list[SizedCase]:
        """The case with each size in turn long enough to overflow a narrow accumulator."""
        if self._is_hungry:
            return []
        stretched = [self._stretched(name, LONG_RUN, max_others=64) for name in self._free]
        found = [each for each in stretched if each]
        return found or [each for each in [self.grown(LONG_RUN)] if each]

    def large(self, each_size: bool = True) -> Iterator[SizedCase]:
        """The case at odd lengths of over 4 MB: with `each_size` in turn, and then all together."""
        if self.as_usual is None or self._is_hungry:
            return
        itemsizes = [info.dtype.itemsize for info in self.as_usual.problem.operands if info.ndim]
        elements = _STREAMING_BYTES // (min(itemsizes, default=1) or 1) + _ODD_TAIL
        has_found_one = False
        for name in self._free if each_size else ():
            stretched = functools.partial(self._stretched, name, max_others=3)
            if candidate := self._if_affordable(stretched, elements):
                has_found_one = True
                yield candidate
        is_the_same_again = has_found_one and len(self._free) == 1
        if not is_the_same_again and (candidate := self._if_affordable(self.grown, elements)):
            yield candidate

    def grown(self, elements: int) -> SizedCase | None:
        """The case with odd lengths, about equal, that give its largest operand this many elements.

        That is `None` if the implementation does not take it, or the reference lacks the memory.
        """
        length = _GRID
        while self._free and not self._is_hungry and length < 2 * elements:
            candidate = self.at({name: length + 2 * k for k, name in enumerate(self._free)})
            if candidate and candidate.elements >= elements:
                return candidate if self.is_taken(candidate) else None
            length = (length + length // 8) | 1
        return None

    def _with_lengths(self, lengths: Lengths) -> SizedCase | None:
        try:
            if isinstance(self.case, Resizable):
                case = self.case.make(**lengths)
            else:
                case = sized(self._operator, self.case, lengths.__getitem__)
            return SizedCase(case, problem_of(self._operator, case))
        except ValidationError:
            return None

    def _suited_to_the_selector(self, small: Lengths) -> Lengths:
        one_round = [{name: _WIDEST_TILE} for name in self._free]
        all_round = dict.fromkeys(self._free, _WIDEST_TILE)
        longer = [{first: length} for first in self._free[:1] for length in THRESHOLDS]
        for changes in ({}, *one_round, all_round, *longer):
            candidate = self._with_lengths({**small, **changes})
            if candidate and candidate.elements > 2 * THRESHOLDS[-1]:
                break
            if self.is_taken(candidate):
                return {**small, **changes}
        return small

    def _stretched(self, name: str, length: int, max_others: int) -> SizedCase | None:
        """The case with one size at this length, or as near as the implementation takes.

        The other sizes shrink until their lengths multiply to at most `max_others`, if they can.
        """
        others = {other: self.usual[other] for other in self._free if other != name}
        can_shrink = set(others)
        while can_shrink and math.prod(others.values()) > max_others:
            longest = max(sorted(can_shrink), key=others.__getitem__)
            halved = {**others, longest: others[longest] // 2}
            if halved[longest] and self.is_taken(self.at(halved)):
                others = halved
            else:
                can_shrink.remove(longest)
        max_elements = 4 * max_others * length
        if math.prod(others.values()) * length > max_elements:
            return None
        while length not in SHORT_LENGTHS:
            for each in (length, length + -length % _WIDEST_TILE):
                candidate = self.at({**others, name: each})
                if candidate and candidate.elements > max_elements:
                    return None
                if candidate and self.is_taken(candidate):
                    return candidate._replace(about=(name, each))
            length = length // 2 | 1
        return None

    def _if_affordable(
        self, build: Callable[[int], SizedCase | None], elements: int
    ) -> SizedCase | None:
        """`build(elements)`, if the reference is quick on a fraction of it, as ukernel's are."""
        candidate = build(elements)
        if candidate is None or is_our_own(self._operator):
            return candidate
        probe = build(elements // _PROBE_FRACTION)  # there is none if the selector wants it large
        return candidate if probe is None or probing.can_grow(self._operator, probe.case) else None

    def _must_be_long(self, name: str) -> bool:
        """Whether the selector needs this size to be longer than the short lengths."""
        return self.usual[name] >= THRESHOLDS[0] and not self.is_taken(
            self.at({name: _WIDEST_TILE})
        )

    def _whole_tiles(self, name: str) -> int:
        """A multiple of every tile, from which on the selector takes this size."""
        if not self._must_be_long(name):
            return 0
        return self.usual[name] + -self.usual[name] % (_CORNER + 1)

    def _suits_a_sweep(self, candidate: SizedCase) -> bool:
        usual = self.as_usual.elements if self.as_usual else 0
        return candidate.elements <= max(_MAX_ELEMENTS, 4 * usual)

    @property
    def _is_small(self) -> bool:
        return self.as_usual is not None and self.as_usual.elements < _MAX_ELEMENTS_FOR_EVERY_TAIL

    @property
    def _max_free_length(self) -> int:
        if isinstance(self.case, Resizable):
            return _MAX_RESIZABLE_LENGTH
        return _MAX_HUNGRY_LENGTH if self._is_hungry else LONG_RUN

    @cached_property
    def _is_hungry(self) -> bool:
        if isinstance(self.case, Resizable) or not self._free:
            return False
        return probing.is_hungry(self._operator, self.case)


def _shapes(problem: Problem) -> list[object]:
    """The shapes of a problem's operands, and its parameters that are arrays' shapes or tuples."""
    settings = [x.shape if isinstance(x, np.ndarray) else x for x in problem.params.values()]
    return [*(info.shape for info in problem.operands), *(x for x in settings if type(x) is tuple)]
