"""The variants of one piece of source: choosing a target, and finding or compiling what fits.

Native code is an implementation of the `simd` backend, named `avx2_loop` and so on, and the
original code is its reference.
"""

import contextvars
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from ukernel.codegen.jit import obstacle
from ukernel.codegen.targets import TARGETS, Target
from ukernel.core.errors import is_an_interruption, summary
from ukernel.fusion.loops import compiler
from ukernel.fusion.loops.boundary.resuming import Variables
from ukernel.fusion.loops.compiler import Variant
from ukernel.fusion.loops.emitter import (
    CALLBACK_ERROR,
    ENDING_SLOT,
    FIRST_SIDE_EXIT,
    VALUE_SLOT,
    WORK_SLOT,
    Emitter,
    ResumePoint,
)
from ukernel.fusion.loops.values import Unsupported
from ukernel.fusion.source.finding import FunctionSource
from ukernel.fusion.source.hooks import UNBOUND
from ukernel.host.detection import host_without
from ukernel.registry.implementations import REFERENCE, Implementation
from ukernel.registry.policy import Policy, current_policy
from ukernel.replay import entry
from ukernel.runtime import watching
from ukernel.selectors import predicate

Results = tuple[Any, ...]

_BACKEND = "simd"
_MAX_VARIANTS = 24
# Selection is for the steps of a graph, and never sees the function's own loops.
_IS_CALLED = predicate(lambda _: False, "a call of a function whose own source compiles")


def _error_state_getter() -> Callable[[], object]:
    """`np.geterr` takes a microsecond, so find the context variable that `np.seterr` sets."""
    context = contextvars.Context()
    context.run(np.seterr, all="raise")
    return next(iter(context)).get if len(context) == 1 else object


#: It gives the same object only for as long as `np.geterr` would give the same answer.
error_state = _error_state_getter()


@functools.cache
def _implementation_for(target: Target) -> Implementation:
    return Implementation("fuse", f"{target.name}_loop", _BACKEND, _IS_CALLED, prepare=id)


def _targets() -> list[Target]:
    return [target for target in TARGETS if not target.capabilities]


def loop_implementations() -> list[Implementation]:
    """The entries that the loop compiler has in the table of a fused function."""
    return list(map(_implementation_for, _targets()))


@functools.lru_cache(64)
def _target_under(policy: Policy, pin: str | None) -> Target | str:
    """The best target that a policy allows, or why there is none."""
    order = policy.backends or ()
    if REFERENCE in order and _BACKEND not in order[: order.index(REFERENCE)] and not pin:
        return "the policy prefers the reference"
    if not policy.admits(_BACKEND):
        return f"the policy does not allow {_BACKEND}"
    if not entry.is_available():
        return obstacle() or "native code cannot be entered from this Python"
    reason = f"this CPU cannot run {pin or 'any vector target'}"
    for target in _targets():
        implementation = _implementation_for(target)
        is_wanted = pin in (None, implementation.name)
        if is_wanted and target.runs_on(host_without(policy.disabled_features)):
            reason = policy.objection(implementation)
            if not reason:
                return target
    return reason


@functools.lru_cache(16)
def _only_warns(state: object) -> bool:
    """Whether native code may ignore floating-point errors, under NumPy's present error state."""
    return set(np.geterr().values()) <= {"warn", "ignore"}


class _Watched(NamedTuple):
    """What `uk.watch` is told: the operator, the problem, the implementation and its backend."""

    words: tuple[str, ...]


class CompiledSource:
    """The native code for one piece of source, in a variant for each set of types that it meets."""

    #: A run of less work than this has not repaid its entry.
    _min_work = 0
    #: The one implementation that may run it, if the caller has named one.
    pin: str | None = None

    def __init__(
        self,
        write: Callable[[Emitter], None],
        results: Sequence[str],
        source: FunctionSource,
        what: str,
    ) -> None:
        self._write, self._results, self._source, self._what = write, results, source, what
        self._by_target: dict[Target, list[Variant]] = {}
        #: The last variant that ran, after the policy and NumPy's error state under which it did.
        self._last: tuple[object, object, Any] = (None, None, None)
        self.is_exact, self.is_refused, self._has_repaid = True, False, False
        self._verdict, self._short_runs = "not compiled: it has not run", 0

    def explain(self) -> str:
        """That it was compiled, or else what stopped it."""
        return self._verdict

    def __call__(self, *arguments: Any) -> Results | None:
        """Run the variant that fits. If there can be none, do nothing and return `None`."""
        policy, state, variant = self._last
        results = None
        if policy is current_policy() and state is error_state() and not watching.is_on:
            inputs = variant.read(*arguments)
            results = None if inputs is None else variant.enter(inputs)
        if results is None:
            variant, results = self.search(arguments)
            if results is None:
                return None
        if type(results[0]) is int:
            return self.after_a_side_exit(arguments, variant, results)
        if results[WORK_SLOT] >= self._min_work:
            self._short_runs, self._has_repaid = 0, True
        else:
            self._note_a_short_run()
        return results  # type: ignore[no-any-return]

    def after_a_side_exit(
        self, arguments: Sequence[Any], variant: Variant, results: Results
    ) -> Results | None:
        """The results of the whole run. Here, the caller is left to go on from a `SideExit`."""
        points = variant.exits[results[ENDING_SLOT] - FIRST_SIDE_EXIT]
        cause = results[VALUE_SLOT]
        error = results[variant.slots.get(CALLBACK_ERROR, VALUE_SLOT)]
        if isinstance(error, BaseException) and is_an_interruption(error):
            cause = error
        if points[0].statement is None:
            if isinstance(cause, BaseException):
                raise cause
            return None
        by_path: dict[object, Variables] = {point.path: {} for point in points}
        for (path, name), slot in variant.slots.items():
            if results[slot] is not UNBOUND:
                by_path[path][name] = results[slot]
        return SideExit(points, list(by_path.values()), cause, results[WORK_SLOT])

    def _note_a_short_run(self) -> None:
        pass

    def search(self, arguments: Sequence[Any], runs: bool = True) -> tuple[Any, Any]:
        """The variant that fits, made now if need be, and its results if it `runs`."""
        policy, state = current_policy(), error_state()
        target = _target_under(policy, self.pin)
        if isinstance(target, Target) and not _only_warns(state):
            target = "np.errstate asks for more than a warning"
        if isinstance(target, str):
            self._verdict = f"not compiled: {target}"
            return None, None
        for variant in self._candidates(target, arguments):
            if (inputs := variant.read(*arguments)) is None:
                continue
            if variant.enter is None:
                if not variant.was_made_for(inputs):
                    continue
                self._verdict = f"not compiled: {variant.refusal}"
                break
            started = watching.time_apart() if watching.is_on else None
            results = variant.enter(inputs) if runs else variant.was_made_for(inputs) or None
            if results is not None:
                if started is not None and runs:
                    watching.note_apart(self._label(target).words, started)
                self._last = policy, state, variant
                left = "".join(f"; Python does {error}" for error in variant.left_to_python)
                self._verdict = f"compiled, on {target.name}_loop{left}"
                return variant, results
        return None, None

    def _label(self, target: Target) -> Any:
        operator = f"{self._source.globals.get('__name__')}.{self._source.code.co_qualname}"
        return _Watched((operator, self._what, f"{target.name}_loop", _BACKEND, ""))

    def _candidates(self, target: Target, arguments: Sequence[Any]) -> Iterator[Variant]:
        """The known variants, and then a new one for these arguments."""
        variants = self._by_target.setdefault(target, [])
        yield from variants.copy()
        if len(variants) >= _MAX_VARIANTS:
            self._verdict = "not compiled: it has met too many different types"
            return
        try:
            with watching.compiling(self._label(target)):
                variant = compiler.compile_variant(self._write, target, arguments, self._results)
        except RecursionError:
            self._verdict = "not compiled: the stack is too deep"
            return
        except Exception as error:
            if is_an_interruption(error):
                raise
            failure = Unsupported(f"the compiler failed, with {summary(error)}")
            variant = Variant(lambda *_: (), refusal=failure)
        # A refusal is the last to be tried, since its reader checks less than native code does.
        variants.insert(0 if variant.enter else len(variants), variant)
        self.is_exact &= variant.is_exact
        has_no_code = not any(each.enter for each in variants)
        self.is_refused = has_no_code and variant.refusal is not None and variant.refusal.is_final
        yield variant
        # The new code has turned down the very arguments that it was made for.
        refusal = Unsupported("an array overlaps itself")
        variants.append(Variant(variant.read, refusal=refusal, layouts=variant.layouts))
        yield variants[-1]


class SideExit(NamedTuple):
    """Where Python goes on, in each function from the outermost, and the variables of each.

    The `cause` is an exception from a signal's handler, `True` for a large statement, or neither.
    """

    points: Sequence[ResumePoint]
    variables: list[Variables]
    cause: object
    work: int
