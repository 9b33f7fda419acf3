"""What a row was really tried on, for its result to say."""

from collections import defaultdict

import numpy as np

from ukernel.core.dtypes import name_of
from ukernel.testing.harness import Trial
from ukernel.testing.lengths import SHORT_LENGTHS


class Coverage:
    """Counts only the trials that the row took, and whose results were compared."""

    def __init__(self) -> None:
        self.trials = 0
        self._dtypes: dict[str, None] = {}
        self._lengths: dict[str, set[int]] = defaultdict(set)
        self._layouts: set[str] = set()

    def add(self, trial: Trial) -> None:
        """Note one more."""
        self.trials += 1
        self._layouts.add(trial.layout)
        for place, value in enumerate(trial.inputs):
            if isinstance(value, np.ndarray):
                is_quantized = trial.quants[place:] and trial.quants[place]
                self._dtypes["q" * bool(is_quantized) + name_of(value.dtype)] = None
        if trial.about:
            self._lengths[trial.about[0]].add(trial.about[1])

    def __str__(self) -> str:
        by_lengths = defaultdict(list)
        for name, lengths in self._lengths.items():
            by_lengths[_in_words(lengths)].append(name.replace("_", " "))
        sizes = [f"{', '.join(names)}: {words}" for words, names in by_lengths.items()]
        layouts = f"{len(self._layouts)} layout{'s' * (len(self._layouts) > 1)}"
        parts = [", ".join(self._dtypes), *(sizes or ["only the cases' own sizes"]), layouts]
        return "; ".join(filter(None, parts))


def _in_words(lengths: set[int]) -> str:
    least = last = min(lengths)
    while last + 1 in lengths and last + 1 in SHORT_LENGTHS:
        last += 1
    if len(lengths) == 1:
        return f"{least:,}"
    if last - least < 2:
        return f"{len(lengths)} lengths from {least:,} to {max(lengths):,}"
    return f"{least} to {last}" + f", and some up to {max(lengths):,}" * (max(lengths) > last)
