"""The one interface through which any kind of operator's implementations are checked and timed.

`operators.py` has the harness for operators, and `functions.py` that for dispatched functions.
"""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Protocol, Self, TypeAlias

import numpy as np

from ukernel.core.quantization import Quantization
from ukernel.registry.cases import Case
from ukernel.registry.implementations import Implementation
from ukernel.testing.memory import CONTIGUOUS
from ukernel.testing.results import Difference
from ukernel.testing.samples import Place, by_place

#: Gives the call that times an implementation.
Workload: TypeAlias = Callable[[Implementation], Callable[[], object]]


@dataclass(frozen=True)
class Trial:
    """One run of an implementation: its inputs, its parameters, and how its arrays are laid out.

    For a dispatched function, `inputs` and `keywords` are simply the arguments.
    """

    inputs: Sequence[object]
    keywords: Mapping[str, object] = field(default_factory=dict)
    #: Each input's quantization, if any input has one.
    quants: tuple[Quantization | None, ...] = ()
    #: A key of `memory.LAYOUTS`.
    layout: str = CONTIGUOUS
    #: The position of the input that is also the output.
    in_place: int | None = None
    #: The number of parts that the work is done in, or 0 to do it all at once.
    windows: int = 0
    #: Whether the kernel is configured for unknown sizes.
    any_size: bool = False
    #: Whether a dispatched function's arrays are read-only.
    read_only: bool = False
    #: Makes the run a one-shot call, which follows some calls on these inputs.
    after: Sequence[object] | None = None
    #: The one input, or `"out"`, that has the `layout`. The others are then contiguous.
    only: int | str | None = None
    #: The number of threads that the kernel may use, if that is not the policy's.
    threads: int | None = None
    #: Inputs on which a second thread runs the same kernel at the same time.
    beside: Sequence[object] | None = None
    #: The parameter of a dispatched function for which the kit has made up a value.
    varied: str = ""
    #: The size that is being varied, and its length.
    about: tuple[str, int] | None = field(default=None, repr=False, compare=False)

    @property
    def arguments(self) -> dict[Place, object]:
        """The inputs and the keywords, by position or name."""
        return by_place(self.inputs, self.keywords)

    def with_arguments(self, changes: Mapping[Place, object]) -> Self:
        """The trial with other values in these places."""
        inputs = [changes.get(place, value) for place, value in enumerate(self.inputs)]
        keywords = {key: changes.get(key, value) for key, value in self.keywords.items()}
        return replace(self, inputs=inputs, keywords=keywords)

    def with_constants(self, choices: Mapping[Place, Sequence[int]]) -> Iterator[Self]:
        """The trial with each of two arrays wholly of one value, in every pairing of their choices.

        They are the first two that have any choices.
        """
        places = [place for place in choices if choices[place]][:2]
        if not places:
            return
        arrays = [np.asarray(self.arguments[place]) for place in places]
        for constants in itertools.product(*(choices[place] for place in places)):
            filled = map(np.full_like, arrays, constants)
            yield self.with_arguments(dict(zip(places, filled, strict=True)))

    def layout_of(self, place: int | str) -> str:
        """The layout of an input, or of `"out"`."""
        return self.layout if self.only in (None, place) else CONTIGUOUS


class NotApplicable(Exception):
    """The trial says nothing about the implementation. The message gives the reason."""


class TrialDeclined(NotApplicable):
    """The implementation matched, but returned `NotImplemented`."""


class Fault(Exception):
    """What an implementation did wrong in a trial. A wrong value comes with its `difference`."""

    def __init__(self, what: str, trial: Trial, difference: Difference | None = None) -> None:
        super().__init__(what)
        self.trial, self.difference = trial, difference


class Harness(Protocol):
    """Runs one operator's implementations beside its reference, in this process."""

    def trials(
        self, implementation: Implementation, cases: Sequence[Case], thinning: int = 1
    ) -> Iterator[Trial]:
        """Everything to try on an implementation, as a seeded sequence.

        A `thinning` above 1 keeps one length in so many, and leaves out the costly trials.
        """

    def examine(self, implementation: Implementation, trial: Trial) -> bool:
        """Run a trial, and return whether there was a result to compare.

        Raises a `Fault`, or `NotApplicable`.
        """

    def parameters(self, trial: Trial) -> Mapping[str, object]:
        """The value of each parameter in a trial, defaults included."""

    def workload(self, case: Case) -> Workload:
        """Prepare to time a case of known sizes, with the same data for every implementation.

        The workload raises a `Fault` for a wrong result, and `TrialDeclined` for none.
        """
