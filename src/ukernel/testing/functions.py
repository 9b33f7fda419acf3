"""The harness for dispatched functions, which may return anything and change their arguments."""

import copy
import functools
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ukernel.core.errors import ValidationError, summary
from ukernel.core.problem import Problem
from ukernel.registry.cases import Accuracy, Case, slack_for_sums
from ukernel.registry.implementations import REFERENCE, Implementation
from ukernel.registry.policy import current_policy
from ukernel.runtime.dispatch.function import Dispatched
from ukernel.testing import lengths
from ukernel.testing.harness import Fault, NotApplicable, Trial
from ukernel.testing.lengths import Effort
from ukernel.testing.memory import LAYOUTS, Guarded, spaced_out
from ukernel.testing.results import difference
from ukernel.testing.samples import described, problem_of, replaced, sized


class _Run:
    """One call, on its own copies of a trial's arguments."""

    def __init__(self, trial: Trial, is_guarded: bool = True) -> None:
        self.guards: list[Guarded] = []
        self._layout = trial.layout if is_guarded else None
        self._is_writable = not trial.read_only
        self._copies: dict[int, Any] = {}  # so that an array which is passed twice stays one
        self.args = list(map(self._copy, trial.inputs))
        self.kwargs = {key: self._copy(value) for key, value in trial.keywords.items()}
        self.result: Any = None
        self.error: Exception | None = None

    def of(self, function: Callable[..., Any]) -> "_Run":
        """Make the call, and note its result or its exception."""
        try:
            with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
                self.result = function(*self.args, **self.kwargs)
        except Exception as error:
            self.error = error
        return self

    def arguments(self) -> dict[int | str, Any]:
        """By position or keyword."""
        return {**dict(enumerate(self.args)), **self.kwargs}  # type: ignore[dict-item]

    def ties(self) -> str:
        """How the result is bound up with the arguments, which a caller can tell."""
        for place, value in self.arguments().items():
            if isinstance(value, np.ndarray) and isinstance(self.result, np.ndarray):
                if self.result is value:
                    return f"argument {place!r} itself"
                if np.may_share_memory(self.result, value):
                    return f"a view of argument {place!r}"
        return "a result of its own"

    def _copy(self, value: Any) -> Any:
        is_plain = type(value) is np.ndarray and not value.dtype.hasobject and value.itemsize
        if self._layout and is_plain and id(value) not in self._copies:
            self.guards.append(guarded := Guarded(value.shape, value.dtype, self._layout))
            guarded.array[...] = value
            self._copies[id(value)] = view = guarded.array.view()
            view.flags.writeable = self._is_writable
        elif is_plain and not value.flags.c_contiguous and id(value) not in self._copies:
            self._copies[id(value)] = spaced_out(value.copy("K"))
        try:
            return copy.deepcopy(value, self._copies)
        except TypeError:  # such as a lock or an open file, which the calls then share
            return value


class FunctionHarness:
    """A row must return, raise and change what the function's own body does."""

    def __init__(self, function: Dispatched[..., Any]) -> None:
        self._function, self._reference = function, function.pinned(REFERENCE)

    def trials(
        self, implementation: Implementation, cases: Sequence[Case], thinning: int = 1
    ) -> Iterator[Trial]:
        function, random = self._function, np.random.default_rng(0)
        for case in cases:
            usual = lengths.usual_lengths(function, implementation, case)
            for each, about in lengths.in_many_sizes(
                function, implementation, case, Effort.EVERY_LENGTH, thinning
            ):
                yield replace(_trial(lengths.filled(function, each, random)), about=about)
            data = lengths.filled(function, sized(function, case, usual.__getitem__), random)
            yield from (replace(_trial(data), layout=layout) for layout in LAYOUTS)
            yield replace(_trial(data), read_only=True)
            values = _Run(_trial(data), is_guarded=False).arguments()
            for place in described(function, case):  # arrays that are given may be indices
                for awkward in lengths.with_awkward_values(values[place]):
                    yield _trial(replaced(data, {place: awkward}))

    def examine(self, implementation: Implementation, trial: Trial) -> bool:
        run, expected = _Run(trial), _Run(trial)
        problem = self._function.problem(*run.args, **run.kwargs)
        selection = self._function.select(problem, current_policy(), implementation.name)
        if selection.implementation is None:
            raise NotApplicable(selection.verdict(implementation).reason)
        run.of(self._function.pinned(implementation.name))
        self._compare(run, expected.of(self._reference), problem, trial)
        if any(guarded.was_written_around() for guarded in run.guards):
            raise Fault("wrote outside its arrays", trial)
        return expected.error is None

    def workload(self, case: Case) -> Callable[[Implementation], Callable[[], object]]:
        trial = _trial(lengths.filled(self._function, case, np.random.default_rng(0)))
        problem = problem_of(self._function, case)
        expected = _Run(trial, is_guarded=False).of(self._reference)
        if expected.error:
            raise ValidationError(f"the reference raised {summary(expected.error)}")
        before, after = _Run(trial, is_guarded=False).arguments(), expected.arguments()
        changed = [place for place in before if difference(after[place], before[place], Accuracy())]

        def call_of(implementation: Implementation) -> Callable[[], object]:
            function, run = (
                self._function.pinned(implementation.name),
                _Run(trial, is_guarded=False),
            )
            self._compare(run.of(function), expected, problem, trial)
            if not changed:
                return functools.partial(function, *run.args, **run.kwargs)

            def on_fresh_copies() -> object:  # a sort in place must not be timed on sorted data
                fresh = replaced(
                    Case(*run.args, **run.kwargs), {k: _fresh(before[k]) for k in changed}
                )
                return function(*fresh.inputs, **fresh.keywords)

            return on_fresh_copies

        return call_of

    def _compare(self, run: _Run, expected: _Run, problem: Problem, trial: Trial) -> None:
        if expected.error:
            # A TypeError says that the case is nonsense, as a guessed one may be.
            is_nonsense = TypeError in (type(run.error), type(expected.error))
            if not (isinstance(run.error, type(expected.error)) or (run.error and is_nonsense)):
                did = f"raised {summary(run.error)}" if run.error else "returned"
                raise Fault(f"{did}, where the reference raises {summary(expected.error)}", trial)
            return
        if run.error:
            raise Fault(f"raised {summary(run.error)}", trial)
        before = _Run(trial, is_guarded=False).arguments()
        inputs = [value for value in before.values() if isinstance(value, np.ndarray)]
        accuracy = self._function.accuracy or Accuracy(ulps=4, slack=slack_for_sums)
        accuracy = accuracy(problem) if callable(accuracy) else accuracy
        if wrong := difference(run.result, expected.result, accuracy, inputs):
            raise Fault(f"gave {wrong}", trial)
        if run.ties() != expected.ties():
            raise Fault(f"gave {run.ties()}, where the reference gives {expected.ties()}", trial)
        exactly = Accuracy(signed_zeros=True)
        for (place, given), wanted in zip(
            run.arguments().items(), expected.arguments().values(), strict=True
        ):
            if not difference(wanted, before[place], exactly):
                if difference(given, wanted, exactly):
                    raise Fault(f"changed argument {place!r}", trial)
            elif wrong := difference(given, wanted, accuracy, inputs):
                raise Fault(f"left argument {place!r} with {wrong}", trial)


def _fresh(value: Any) -> Any:
    is_strided = type(value) is np.ndarray and not value.flags.c_contiguous
    return spaced_out(copy.deepcopy(value)) if is_strided else copy.deepcopy(value)


def _trial(data: Case) -> Trial:
    return Trial(data.inputs, data.keywords)
