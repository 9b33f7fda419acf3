"""What an implementation was really tried on, and how far off it was, for its result to say."""

from collections import defaultdict
from collections.abc import Mapping

import numpy as np

from ukernel.core.dtypes import name_of
from ukernel.testing.harness import Trial
from ukernel.testing.lengths import SHORT_LENGTHS
from ukernel.testing.results import EXACTLY, Difference, difference


class Coverage:
    """Sums up the trials that an implementation passed, and counts those that it declined."""

    def __init__(self) -> None:
        self.trials = self.declined = 0
        self._dtypes: dict[str, None] = {}
        self._lengths: dict[str, set[int]] = defaultdict(set)
        self._layouts: set[str] = set()
        self._had_two_threads = False
        self._first_values: dict[str, object] = {}
        self._varied: set[str] = set()

    def add(self, trial: Trial, parameters: Mapping[str, object]) -> None:
        """Note one more trial that was passed."""
        self.trials += 1
        self._layouts.add(trial.layout)
        self._had_two_threads |= trial.beside is not None
        quants = dict(enumerate(trial.quants))
        for place, value in enumerate(trial.inputs):
            if isinstance(value, np.ndarray):
                prefix = "q" if quants.get(place) else ""
                self._dtypes[prefix + name_of(value.dtype)] = None
        if trial.about:
            name, length = trial.about
            self._lengths[name].add(length)
        for name in parameters.keys() - self._varied:
            value = parameters[name]
            first = self._first_values.setdefault(name, value)
            is_data = isinstance(value, np.ndarray)
            if is_data or difference(value, first, EXACTLY):
                self._varied.add(name)

    def __str__(self) -> str:
        names_by_lengths = defaultdict(list)
        for name, lengths in self._lengths.items():
            names_by_lengths[_in_words(lengths)].append(name.replace("_", " "))
        sizes = [f"{', '.join(names)}: {words}" for words, names in names_by_lengths.items()]
        never_varied = sorted(self._first_values.keys() - self._varied)
        parts = [
            ", ".join(self._dtypes),
            *(sizes or ["only the cases' own sizes"]),
            _counted(len(self._layouts), "layout"),
            "two threads" if self._had_two_threads else "",
            f"{self.declined:,} more declined" if self.declined else "",
            f"never varied: {', '.join(never_varied)}" if never_varied else "",
        ]
        return "; ".join(filter(None, parts))


class Misses:
    """Sums up the trials with elements beyond the bound, to tell a near miss from a broken tail."""

    def __init__(self) -> None:
        self.trials = self._elements = self._not_finite = 0
        self._max_errors: dict[str, int] = {}  # by unit

    def add(self, found: Difference) -> None:
        """Note the wrong elements of one more trial."""
        self.trials += 1
        self._elements += found.elements
        self._not_finite += found.not_finite
        if found.max_error:
            self._max_errors[found.unit] = max(found.max_error, self._max_errors.get(found.unit, 0))

    def sentences(self, passed: int) -> list[str]:
        """The totals, where this many other trials were passed."""
        elements, total = _counted(self._elements, "element"), self.trials + passed
        lines = [f"Beyond the bound: {elements} in {self.trials:,} of {_counted(total, 'trial')}."]
        if self._max_errors:
            errors = " and ".join(f"{error:,}{unit}" for unit, error in self._max_errors.items())
            lines[0] += f" The worst is off by {errors}."
        if self._not_finite:
            lines.append(f"For {self._not_finite:,} of them, a result is NaN or infinite.")
        return lines


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"


def _in_words(lengths: set[int]) -> str:
    """A set of lengths, such as "0 to 131, and some up to 70,001"."""
    shortest, longest = min(lengths), max(lengths)
    if len(lengths) == 1:
        return f"{shortest:,}"
    run_end = shortest
    while run_end + 1 in lengths and run_end + 1 in SHORT_LENGTHS:
        run_end += 1
    if run_end - shortest < 2:
        return f"{len(lengths)} lengths from {shortest:,} to {longest:,}"
    beyond = f", and some up to {longest:,}" if longest > run_end else ""
    return f"{shortest} to {run_end}{beyond}"
