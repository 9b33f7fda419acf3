"""The harness for dispatched functions, which may return anything and change their arguments."""

import contextlib
import copy
import functools
import inspect
import io
import itertools
import math
import tempfile
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Self

import numpy as np

from ukernel.core.dtypes import Array
from ukernel.core.errors import Declined, ValidationError, summary
from ukernel.core.problem import Problem
from ukernel.registry.cases import Accuracy, Case, slack_for_sums
from ukernel.registry.implementations import REFERENCE, Implementation
from ukernel.registry.policy import current_policy
from ukernel.testing import values
from ukernel.testing.harness import (
    Fault,
    NotApplicable,
    Trial,
    TrialDeclined,
    Workload,
)
from ukernel.testing.lengths import CaseSizes, Effort, SizedCase
from ukernel.testing.memory import LAYOUTS, Guarded, spaced_out
from ukernel.testing.probing import filled
from ukernel.testing.results import EXACTLY, difference, is_finite
from ukernel.testing.samples import AnyFunction, Place, by_place, described, problem_of

_USUAL_ACCURACY = Accuracy(ulps=4, slack=slack_for_sums)


class FunctionHarness:
    """An implementation must return, raise and change what the function's own body does.

    If it `varies_defaults`, and the function has no cases, parameters also take made-up values.
    """

    def __init__(self, function: AnyFunction, varies_defaults: bool) -> None:
        self._function, self._reference = function, function.pinned(REFERENCE)
        self._varies_defaults = varies_defaults and function.cases is None

    def trials(
        self, implementation: Implementation, cases: Sequence[Case], thinning: int = 1
    ) -> Iterator[Trial]:
        random = np.random.default_rng(0)
        each_case = [CaseSizes(self._function, implementation, case) for case in cases]
        for sizes in each_case:
            for sized in itertools.chain(
                sizes.one_at_a_time(Effort.EVERY_LENGTH, thinning),
                sizes.all_together(thinning),
                sizes.corners(),
            ):
                yield self._filled(sized, random)
            if sizes.as_usual:
                yield from self._at_the_usual_size(sizes.as_usual, random)
        if thinning == 1:
            yield from self._costly(each_case, random)
        if self._varies_defaults:
            for usual in filter(None, (sizes.as_usual for sizes in each_case)):
                yield from self._with_other_defaults(self._filled(usual, random))

    def examine(self, implementation: Implementation, trial: Trial) -> bool:
        call = _Call(trial)
        problem = self._function.problem(*call.args, **call.kwargs)
        selection = self._function.select(problem, current_policy(), implementation.name)
        if selection.implementation is None:
            raise NotApplicable(selection.verdict(implementation).reason)
        expected = _Call(trial).of(self._reference)
        if trial.varied and not self._is_sound(trial, expected):
            raise NotApplicable(f"the body raises or is not repeatable with this {trial.varied}")
        accuracy = self._accuracy(implementation, problem)
        if accuracy.finite_only and not expected.is_finite():
            raise NotApplicable("it is for finite values only, and this trial has others")
        _compare(self._made(call, implementation), expected, accuracy)
        return expected.error is None

    def parameters(self, trial: Trial) -> Mapping[str, object]:
        signature = self._function.python_signature
        bound = signature.bind(*trial.inputs, **trial.keywords)
        bound.apply_defaults()
        named = {
            name: bound.arguments[name]
            for name, parameter in signature.parameters.items()
            if parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
        }
        return {**trial.keywords, **named}

    def workload(self, case: Case) -> Workload:
        data = filled(self._function, case, np.random.default_rng(0))
        trial, problem = Trial(data.inputs, data.keywords), problem_of(self._function, case)
        expected = _Call(trial, is_guarded=False).of(self._reference)
        if expected.error:
            raise ValidationError(f"the reference raised {summary(expected.error)}")
        changed = expected.changed_places()

        def call_of(implementation: Implementation) -> Callable[[], object]:
            call = self._made(_Call(trial, is_guarded=False), implementation)
            accuracy = self._accuracy(implementation, problem)
            if expected.is_finite() or not accuracy.finite_only:
                _compare(call, expected, accuracy)
            function = self._function.pinned(implementation.name)
            if not changed:
                return functools.partial(function, *call.args, **call.kwargs)

            def on_fresh_copies() -> object:  # a sort in place must not be timed on sorted data
                fresh = trial.with_arguments({k: _fresh(call.original[k]) for k in changed})
                return function(*fresh.inputs, **fresh.keywords)

            return on_fresh_copies

        return call_of

    def _filled(self, sized: SizedCase, random: np.random.Generator) -> Trial:
        data = filled(self._function, sized.case, random)
        return Trial(data.inputs, data.keywords, about=sized.about)

    def _own_arrays(self, trial: Trial, sized: SizedCase) -> dict[Place, Array]:
        """The arrays that the kit filled, and so may change. One that is given may hold indices."""
        return {k: np.asarray(trial.arguments[k]) for k in described(self._function, sized.case)}

    def _at_the_usual_size(self, usual: SizedCase, random: np.random.Generator) -> Iterator[Trial]:
        trial = self._filled(usual, random)
        yield from (replace(trial, layout=layout) for layout in LAYOUTS)
        yield replace(trial, read_only=True)
        for place, array in self._own_arrays(trial, usual).items():
            for awkward in values.with_awkward_values(array):
                yield trial.with_arguments({place: awkward})
        yield from self._at_the_limits(trial, usual)

    def _costly(
        self, each_case: Sequence[CaseSizes], random: np.random.Generator
    ) -> Iterator[Trial]:
        taken = [sizes for sizes in each_case if sizes.is_taken(sizes.as_usual)]
        for sizes in taken:
            infos = described(self._function, sizes.case).values()
            if any(values.integer_limits(info.dtype) for info in infos):
                for long in sizes.long_runs():
                    yield from self._at_the_limits(self._filled(long, random), long)
        for sizes in taken:
            for large in sizes.large():
                trial = self._filled(large, random)
                arrays = self._own_arrays(trial, large).items()
                yield trial.with_arguments({k: values.for_a_long_reduction(x) for k, x in arrays})

    def _at_the_limits(self, trial: Trial, sized: SizedCase) -> Iterator[Trial]:
        """The trial with its first two integer arrays wholly at a limit, in every pairing."""
        arrays = self._own_arrays(trial, sized)
        limits = {place: values.integer_limits(array.dtype) for place, array in arrays.items()}
        return trial.with_constants(limits)

    def _with_other_defaults(self, trial: Trial) -> Iterator[Trial]:
        """The trial with another value for each default that it relies on, one at a time."""
        signature = self._function.python_signature
        given = signature.bind(*trial.inputs, **trial.keywords).arguments
        for name, parameter in signature.parameters.items():
            for value in () if name in given else _values_near(parameter.default):
                if parameter.kind is not inspect.Parameter.POSITIONAL_ONLY:
                    yield replace(trial, keywords={**trial.keywords, name: value}, varied=name)
                    continue
                bound = signature.bind(*trial.inputs, **trial.keywords)
                bound.apply_defaults()
                bound.arguments[name] = value
                yield replace(trial, inputs=bound.args, keywords=bound.kwargs, varied=name)

    def _is_sound(self, trial: Trial, expected: "_Call") -> bool:
        """Whether the body takes a made-up value, and gives the same result with it twice."""
        if expected.error:
            return False
        again = _Call(trial).of(self._reference)
        first, second = ([each.result, each.arguments] for each in (expected, again))
        return again.error is None and difference(second, first, EXACTLY) is None

    def _accuracy(self, implementation: Implementation, problem: Problem) -> Accuracy:
        stated = implementation.accuracy_for(problem) or self._function.accuracy or _USUAL_ACCURACY
        return stated(problem) if callable(stated) else stated

    def _made(self, call: "_Call", implementation: Implementation) -> "_Call":
        """The call, once the implementation has served it. A decline raises `TrialDeclined`."""
        call.of(self._function.pinned(implementation.name))
        if isinstance(call.error, Declined):
            if changed := call.changed_places():
                raise Fault(f"changed argument {changed[0]!r}, and then declined", call.trial)
            call.require_nothing_written_around()
            raise TrialDeclined("it returns NotImplemented")
        return call


class _Call:
    """One call, on its own copies of a trial's arguments."""

    def __init__(self, trial: Trial, is_guarded: bool = True) -> None:
        self.trial, self._is_guarded = trial, is_guarded
        self._guards: list[Guarded] = []
        self._copies: dict[int, object] = {}  # so that an array which is passed twice stays one
        self.args = list(map(self._copy, trial.inputs))
        self.kwargs = {key: self._copy(value) for key, value in trial.keywords.items()}
        #: The trial's own arguments, and the copies, by position or keyword.
        self.original = trial.arguments
        self.arguments = by_place(self.args, self.kwargs)
        self.result: object = None
        self.error: BaseException | None = None

    def of(self, function: Callable[..., object]) -> Self:
        """Make the call, and note its result or its exception."""
        try:
            with (
                _sandboxed() if self.trial.varied else contextlib.nullcontext(),
                warnings.catch_warnings(action="ignore"),
                np.errstate(all="ignore"),
            ):
                self.result = function(*self.args, **self.kwargs)
        except (Exception, SystemExit) as error:
            self.error = error
        return self

    def input_arrays(self) -> list[Array]:
        """The arrays among the arguments, as they were before the call."""
        return [value for value in self.original.values() if isinstance(value, np.ndarray)]

    def changed_places(self) -> list[Place]:
        """The positions and keywords of the arguments that the call has changed."""
        return [k for k, x in self.arguments.items() if difference(x, self.original[k], EXACTLY)]

    def is_finite(self) -> bool:
        """Whether the result is finite, and the arrays were so both before and after the call."""
        arrays = [value for value in self.arguments.values() if isinstance(value, np.ndarray)]
        return is_finite([self.result, arrays, self.input_arrays()])

    def aliasing(self) -> str:
        """How the result is bound up with the arguments, which a caller can tell."""
        for place, value in self.arguments.items():
            if isinstance(value, np.ndarray) and isinstance(self.result, np.ndarray):
                if self.result is value:
                    return f"argument {place!r} itself"
                if np.may_share_memory(self.result, value):
                    return f"a view of argument {place!r}"
        return "a result of its own"

    def require_nothing_written_around(self) -> None:
        """Raise a `Fault` if memory around an array has changed. This overwrites the arrays."""
        if any(guarded.was_written_around() for guarded in self._guards):
            raise Fault("wrote outside its arrays", self.trial)

    def _copy(self, value: object) -> object:
        if type(value) is np.ndarray and id(value) not in self._copies:
            is_plain = value.itemsize and not value.dtype.hasobject
            if is_plain and self._is_guarded:
                guarded = Guarded(value.shape, value.dtype, self.trial.layout)
                guarded.array[...] = value
                self._guards.append(guarded)
                self._copies[id(value)] = view = guarded.array.view()
                view.flags.writeable = not self.trial.read_only
            elif is_plain:
                self._copies[id(value)] = _fresh(value)
        try:
            return copy.deepcopy(value, self._copies)
        except TypeError:  # such as a lock or an open file, which the calls then share
            return value


@contextlib.contextmanager
def _sandboxed() -> Iterator[None]:
    """A made-up value may turn on `save` or `verbose`. What that writes or prints is dropped."""
    with (
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder,
        contextlib.chdir(folder),
        contextlib.redirect_stdout(io.StringIO()),
        contextlib.redirect_stderr(io.StringIO()),
    ):
        yield


def _compare(call: _Call, expected: _Call, accuracy: Accuracy) -> None:
    """Raise a `Fault` unless an implementation's call did what the reference's did."""
    if expected.error:
        _compare_errors(call, expected.error)
    else:
        _compare_results(call, expected, accuracy)
    call.require_nothing_written_around()


def _compare_errors(call: _Call, wanted: BaseException) -> None:
    # A TypeError says that the case is nonsense, as a guessed one may be.
    is_nonsense = call.error is not None and TypeError in (type(call.error), type(wanted))
    if not (is_nonsense or isinstance(call.error, type(wanted))):
        did = f"raised {summary(call.error)}" if call.error else "returned"
        raise Fault(f"{did}, where the reference raises {summary(wanted)}", call.trial)


def _compare_results(call: _Call, expected: _Call, accuracy: Accuracy) -> None:
    trial, inputs = call.trial, call.input_arrays()
    if call.error:
        raise Fault(f"raised {summary(call.error)}", trial)
    if found := difference(call.result, expected.result, accuracy, inputs):
        raise Fault(f"gave {found}", trial, found)
    if (given := call.aliasing()) != (wanted := expected.aliasing()):
        raise Fault(f"gave {given}, where the reference gives {wanted}", trial)
    outputs = expected.changed_places()
    for place, argument in call.arguments.items():
        if place not in outputs:
            if difference(argument, expected.arguments[place], EXACTLY):
                raise Fault(f"changed argument {place!r}", trial)
        elif found := difference(argument, expected.arguments[place], accuracy, inputs):
            raise Fault(f"left argument {place!r} with {found}", trial, found)


def _values_near(default: object) -> Sequence[object]:
    """The other bool, or numbers within a factor of two. Nothing else is safe to make up."""
    if type(default) is bool:
        return [not default]
    if type(default) is float and math.isfinite(default):
        return [default / 2, default * 1.5, default * 2] if default else [1.0]
    if type(default) is not int:
        return []
    if default == 0:
        return [1]
    # Both parities are tried on each side, since a window's size may have to be odd.
    size, sign = abs(default), 1 if default > 0 else -1
    sizes = {(size + 1) // 2, (size + 1) // 2 + 1, 2 * size - 1, 2 * size} - {size}
    return [sign * each for each in sorted(sizes)]


def _fresh(value: object) -> object:
    """A copy, which is strided if the value is."""
    if type(value) is np.ndarray and not value.flags.c_contiguous:
        return spaced_out(copy.deepcopy(value))
    return copy.deepcopy(value)
