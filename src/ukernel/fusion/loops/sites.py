"""What the tracer calls: a loop's site and a whole function, each with its compiled variants.

Native code is an implementation of the `simd` backend, named `avx2_loop` and so on, and the
original code is its reference.
"""

import ast
import contextlib
import functools
import itertools
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy._core.umath import _extobj_contextvar as _error_state

from ukernel.codegen.jit import obstacle
from ukernel.codegen.targets import TARGETS, Target
from ukernel.core.errors import is_an_interruption, summary
from ukernel.fusion.loops import calls, compiler, resuming, syntax
from ukernel.fusion.loops.compiler import Variant
from ukernel.fusion.loops.emitter import (
    ENDING_SLOT,
    FIRST_SIDE_EXIT,
    FIXED_SLOTS,
    VALUE_SLOT,
    WORK_SLOT,
    Emitter,
    ResumePoint,
)
from ukernel.fusion.loops.python_calls import remaining
from ukernel.fusion.loops.resuming import Variables
from ukernel.fusion.loops.syntax import LoopNode, Region
from ukernel.fusion.loops.values import Unsupported
from ukernel.fusion.source.finding import FunctionSource
from ukernel.fusion.source.hooks import CONTINUE, FINISHED, RAISE, RETURN, UNBOUND
from ukernel.host.detection import host_without
from ukernel.registry.implementations import REFERENCE, Implementation
from ukernel.registry.policy import Policy, current_policy
from ukernel.replay import entry
from ukernel.runtime import watching
from ukernel.selectors import predicate

Results = tuple[Any, ...]

_BACKEND = "simd"
_COMPILES = predicate(bool, "a loop that compiles")
_MAX_VARIANTS = 24
# A side exit takes about as long as Python does for so many units of work. A loop that has run up
# the largest debt finishes as the original, and earlier work can earn it only so much credit.
_WORK_PER_EXIT, _MAX_DEBT, _MAX_CREDIT = 100, 350, 5000
# About what Python takes for each construct, and what entering native code takes.
_NANOSECONDS: dict[type, int] = {
    **dict.fromkeys([ast.BinOp, ast.AugAssign, ast.Compare], 20),
    **dict.fromkeys([ast.Subscript, ast.Call], 70),
}
_NANOSECONDS_PER_ENTRY = 800
_MAX_SHORT_RUNS = 64


@functools.lru_cache(64)
def _target_under(policy: Policy) -> Target | str:
    """The best target that a policy allows, or why there is none."""
    order = policy.backends or ()
    if REFERENCE in order and _BACKEND not in order[: order.index(REFERENCE)]:
        return "the policy prefers the reference"
    if not policy.admits(_BACKEND):
        return f"the policy does not allow {_BACKEND}"
    if not entry.is_available():
        return obstacle() or "native code cannot be entered from this Python"
    reason = "this CPU has no vector target"
    for target in TARGETS:
        if not target.capabilities and target.runs_on(host_without(policy.disabled_features)):
            implementation = Implementation("fuse", f"{target.name}_loop", _BACKEND, _COMPILES, id)
            if not (reason := policy.objection(implementation)):
                return target
    return reason


@functools.lru_cache(16)
def _only_warns(error_state: object) -> bool:
    """Whether native code may ignore floating-point errors, under NumPy's present error state."""
    return set(np.geterr().values()) <= {"warn", "ignore"}


class _Watched(NamedTuple):
    """What `uk.watch` is told: the operator, the problem, the implementation and its backend."""

    words: tuple[str, ...]


class _Compiled:
    """The native code for one piece of source, in a variant for each set of types that it meets."""

    #: A run of less work than this has not repaid its entry.
    _min_work = 0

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
        self.is_exact, self.is_refused = True, False
        self._verdict, self._short_runs = "not compiled: it has not run", 0

    def explain(self) -> str:
        """That it was compiled, or else what stopped it."""
        return self._verdict

    def __call__(self, *arguments: Any) -> Results | None:
        """Run the variant that fits. If there can be none, do nothing and return `None`."""
        policy, error_state, variant = self._last
        results = None
        if policy is current_policy() and error_state is _error_state.get() and not watching.is_on:
            inputs = variant.read(*arguments)
            results = None if inputs is None else variant.enter(inputs)
        if results is None:
            variant, results = self._search(arguments)
            if results is None:
                return None
        if type(results[0]) is int:
            return self._after_a_side_exit(arguments, variant, results)
        if results[WORK_SLOT] >= self._min_work:
            self._short_runs = 0
        else:
            self._note_a_short_run()
        return results  # type: ignore[no-any-return]

    def _after_a_side_exit(
        self, arguments: Sequence[Any], variant: Variant, results: Results
    ) -> Results | None:
        """The results of the whole run. Here, the caller is left to go on from a `_SideExit`."""
        points = variant.exits[results[ENDING_SLOT] - FIRST_SIDE_EXIT]
        if points[0].statement is None:
            if isinstance(results[VALUE_SLOT], BaseException):
                raise results[VALUE_SLOT]
            return None
        by_path: dict[object, Variables] = {point.path: {} for point in points}
        for (path, name), slot in variant.slots.items():
            if results[slot] is not UNBOUND:
                by_path[path][name] = results[slot]
        return _SideExit(points, list(by_path.values()), results[VALUE_SLOT], results[WORK_SLOT])

    def _note_a_short_run(self) -> None:
        pass

    def _search(self, arguments: Sequence[Any], runs: bool = True) -> tuple[Any, Any]:
        """The variant that fits, made now if need be, and its results if it `runs`."""
        policy, error_state = current_policy(), _error_state.get()
        target = _target_under(policy)
        if isinstance(target, Target) and not _only_warns(error_state):
            target = "np.errstate asks for more than a warning"
        if isinstance(target, str):
            self._verdict = f"not compiled: {target}"
            return None, None
        for variant in self._candidates(target, arguments):
            if (inputs := variant.read(*arguments)) is None:
                continue
            if variant.enter is None:
                self._verdict = f"not compiled: {variant.refusal}"
                break
            started = watching.time_apart() if watching.is_on else None
            results = variant.enter(inputs) if runs else ()
            if results is not None:
                if started is not None and runs:
                    watching.note_apart(self._label(target).words, started)
                self._last = policy, error_state, variant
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
        variants.append(Variant(variant.read, refusal=Unsupported("an array overlaps itself")))
        yield variants[-1]


class _SideExit(NamedTuple):
    """Where Python goes on, in each function from the outermost, and the variables of each.

    The `cause` is an exception from a signal's handler, `True` for a large statement, or neither.
    """

    points: Sequence[ResumePoint]
    variables: list[Variables]
    cause: object
    work: int


def _compiled_loop(region: Region, site: "LoopSite", reads: Sequence[str]) -> tuple[Any, ...]:
    """The arguments of a `_Compiled` for a site's loop."""
    write = functools.partial(calls.write_loop, region, reads, bool(site.loop.orelse))
    return write, site.writes, region.source, f"the loop at line {site.loop.lineno}"


class LoopSite(_Compiled):
    """One loop of a function. See `hooks.CompilableLoop`.

    A loop that keeps being too short to repay its entry, or has too many side exits, *rests*: it is
    refused until `wake_loops`. That is only done if native code gives the same bits as Python.
    """

    def __init__(self, loop: LoopNode, source: FunctionSource) -> None:
        self.loop, self.can_compile = loop, True
        self.reads: tuple[str, ...] = ()
        self.writes: tuple[str, ...] = ()
        try:
            if getattr(getattr(loop, "target", None), "id", "") == resuming.ONCE:
                raise Unsupported("it runs once").at(loop)
            self._region = region = syntax.loop_region(loop, source)
        except Unsupported as error:
            self.can_compile, self.is_refused, self.is_exact = False, True, True
            self._verdict = f"not compiled: {error}"
            return
        self.reads = tuple(sorted(region.live_at_start & syntax.local_names(source)))
        carried = region.live_at_start & syntax.names_assigned(loop)
        self.writes = tuple(sorted(region.observed | carried))
        super().__init__(*_compiled_loop(region, self, self.reads))
        nanoseconds = sum(_NANOSECONDS.get(type(node), 0) for node in ast.walk(loop))
        self._min_work = _NANOSECONDS_PER_ENTRY // max(nanoseconds, 1)

    def _note_a_short_run(self) -> None:
        self._short_runs += 1
        if self._short_runs >= _MAX_SHORT_RUNS:
            self._rest_until_woken()

    def _rest_until_woken(self) -> None:
        if self.is_exact:
            self.is_refused, self._short_runs = True, 0
            _resting.add(self)

    def _after_a_side_exit(
        self, arguments: Sequence[Any], variant: Variant, results: Results
    ) -> Results | None:
        first = super()._after_a_side_exit(arguments, variant, results)
        if not isinstance(first, _SideExit):
            return None
        given = zip(self.reads, arguments, strict=True)
        state = {name: x for name, x in given if x is not UNBOUND}
        try:
            ending, value, work = self._finish(state, first)
        except BaseException as error:
            ending, value, work = RAISE, resuming.without_our_frames(error), 0
        return ending, value, work, *(state.get(name, UNBOUND) for name in self.writes)

    def _finish(self, state: Variables, first: _SideExit) -> Results:
        """Let Python finish the iteration and native code resume, until the loop ends."""
        total = debt = 0
        results: Results | None = first
        while isinstance(results, _SideExit):
            points, (own, *of_helpers), cause, work = results
            state |= own
            if isinstance(cause, BaseException):
                raise cause
            is_large = cause is True
            total, debt = total + work, max(debt + _WORK_PER_EXIT - work, -_MAX_CREDIT)
            is_at_head = points[0].is_at_head and points[0].statement is points[0].region.body[0]
            if is_at_head and (is_large or not self._take_next_item(state)):
                return CONTINUE, self._remaining(state), total
            value = resuming.resume(points, [state, *of_helpers], is_large)
            how = state.pop(resuming.ENDED, None)
            if how is None or how == resuming.BY_BREAK:
                return RETURN if how is None else FINISHED, value, total
            if debt > _MAX_DEBT:
                self._rest_until_woken()
            if how == resuming.BY_ITS_TEST or is_large or debt > _MAX_DEBT:
                return CONTINUE, self._remaining(state), total
            reads, rest = self._remainder
            results = rest(*(state.get(name, UNBOUND) for name in reads))
            self.is_exact &= rest.is_exact
        if results is None:
            return CONTINUE, self._remaining(state), total
        written = zip(self.writes, results[len(FIXED_SLOTS) :], strict=True)
        state |= {name: x for name, x in written if x is not UNBOUND}
        return results[ENDING_SLOT], results[VALUE_SLOT], total + results[WORK_SLOT]

    def _remaining(self, state: Variables) -> Iterator[object]:
        if isinstance(self.loop, ast.While):
            return iter(())
        return iter(remaining(*(state[name] for name in syntax.iteration_names(self.loop))))

    def _take_next_item(self, state: Variables) -> bool:
        """Prepare for Python to do a whole iteration. Returns whether there may be one."""
        if isinstance(self.loop, ast.While):
            return True
        items = state[resuming.NEXT_ITEMS] = list(itertools.islice(self._remaining(state), 1))
        state[syntax.iteration_names(self.loop)[1]] += 1
        return bool(items)

    @functools.cached_property
    def _remainder(self) -> tuple[Sequence[str], _Compiled]:
        """The code that starts at the loop's next iteration, and the variables that it reads."""
        region, reads = self._region, self.reads
        (loop,) = region.body
        if isinstance(loop, ast.For):
            carried = region.live_at_head[loop] & syntax.local_names(region.source)
            reads = (*sorted(carried), *syntax.iteration_names(loop))
            region = Region(region.source, [resuming.rest_of_loop(loop)], region.observed)
        rest = _Compiled(*_compiled_loop(region, self, reads))
        if isinstance(loop, ast.While):
            rest._by_target = self._by_target
        return reads, rest


_resting: set[LoopSite] = set()


def wake_loops() -> None:
    """Give the loops that are resting another chance, since a call has new sizes."""
    with contextlib.suppress(KeyError):  # another thread may be doing the same
        while _resting:
            _resting.pop().is_refused = False


@functools.lru_cache(1024)
def _whole_function(source: FunctionSource, count: int, keywords: Sequence[str]) -> _Compiled:
    """The code for calls with so many positional arguments, and these keywords."""
    write = functools.partial(calls.write_function, keywords)
    return _Compiled(write, (), source, "the whole function")


def compiled_function(
    function: types.FunctionType,
    source: FunctionSource,
    args: Sequence[Any],
    keywords: Mapping[str, Any],
    fallback: Callable[..., Any],
) -> Callable[..., Any] | str:
    """A whole function as native code, or why it cannot be for these arguments.

    It takes any arguments, and gives a call that its code does not fit to the `fallback`.
    """
    count, names = len(args), tuple(keywords)
    compiled = _whole_function(source, count, names)
    arguments = function, *args, *keywords.values()
    if compiled.is_refused or compiled._search(arguments, runs=False)[0] is None:
        return compiled.explain()
    run = compiled.__call__

    def call(*args: Any, **kw: Any) -> Any:
        if kw or names:
            results = run(function, *args, *kw.values()) if (len(args), *kw) == shape else None
        else:
            results = run(function, *args) if len(args) == count else None
        if results is None:
            return fallback(*args, **kw)
        if not isinstance(results, _SideExit):
            return results[VALUE_SLOT]
        if isinstance(results.cause, BaseException):
            raise results.cause
        return resuming.resume(results.points, results.variables, is_large=results.cause is True)

    shape = count, *names
    call.explain = compiled.explain  # type: ignore[attr-defined]
    return call
