"""The one interface through which the rows of any kind of operator are checked and timed."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from ukernel.core.quantization import Quantization
from ukernel.registry.cases import Case
from ukernel.registry.implementations import Implementation
from ukernel.testing.memory import CONTIGUOUS


@dataclass(frozen=True)
class Trial:
    """One run of a row: its inputs, what it is configured with, and how the arrays are laid out.

    With `only`, the layout is that of one input, or of `"out"`, and the others are contiguous.
    `in_place` is the position of the input that is also the output. `windows` is how many parts
    the work is done in, or 0 to do it at once. With `any_size`, the kernel is configured for
    unknown sizes. With `after`, the run is a one-shot call that follows some on those inputs. For a
    dispatched function, `inputs` and `keywords` are simply the arguments, and its arrays may be
    `read_only`.
    """

    inputs: Sequence[Any]
    keywords: Mapping[str, Any] = field(default_factory=dict)
    quants: tuple[Quantization | None, ...] = ()
    layout: str = CONTIGUOUS
    in_place: int | None = None
    windows: int = 0
    any_size: bool = False
    read_only: bool = False
    after: Sequence[Any] | None = None
    only: int | str | None = None
    #: The size that is being varied, and its length.
    about: tuple[str, int] | None = field(default=None, repr=False, compare=False)

    def layout_of(self, place: int | str) -> str:
        """That of an input, or of `"out"`."""
        return self.layout if self.only in (None, place) else CONTIGUOUS


class NotApplicable(Exception):
    """The row does not claim this trial."""


class Fault(Exception):
    """What a row did wrong, and where in the output if that is known."""

    def __init__(self, what: str, trial: Trial, index: tuple[int, ...] | None = None) -> None:
        super().__init__(what)
        self.trial, self.index = trial, index


class Harness(Protocol):
    """Runs one operator's rows beside its reference, in this process."""

    def trials(
        self, implementation: Implementation, cases: Sequence[Case], thinning: int = 1
    ) -> Iterator[Trial]:
        """Everything to try on a row; or with one in so many lengths. The sequence is seeded."""

    def examine(self, implementation: Implementation, trial: Trial) -> bool:
        """Raises a `Fault`, or `NotApplicable`. Returns whether there was a result to compare."""

    def workload(self, case: Case) -> Callable[[Implementation], Callable[[], object]]:
        """For timing a case of known sizes: a function that gives each row's call on one input.

        That function raises a `Fault` for a row whose result is wrong.
        """
