"""What the tracer calls: the site of a loop, and a whole function."""

import ast
import contextlib
import functools
import itertools
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from ukernel.core.errors import ValidationError
from ukernel.fusion.loops import calls, syntax
from ukernel.fusion.loops.boundary import resuming
from ukernel.fusion.loops.boundary.resuming import Variables
from ukernel.fusion.loops.compiler import Variant
from ukernel.fusion.loops.emitter import (
    ENDING_SLOT,
    FIXED_SLOTS,
    VALUE_SLOT,
    WORK_SLOT,
)
from ukernel.fusion.loops.iterables import remaining
from ukernel.fusion.loops.syntax import LoopNode, Region
from ukernel.fusion.loops.values import MAX_INT, Unsupported
from ukernel.fusion.loops.variants import CompiledSource, Results, SideExit, error_state
from ukernel.fusion.source.finding import FunctionSource, source_of
from ukernel.fusion.source.hooks import CONTINUE, FINISHED, RAISE, RETURN, UNBOUND
from ukernel.process.lock import cached_property
from ukernel.registry.policy import current_policy
from ukernel.runtime import watching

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

# A whole function's usual call is this one Python function, since each further one costs 0.1 µs.
_ATTEMPT = """
def read(args):
    v0 = function
    try:
        ({others}) = args
        if watching.is_on or error_state() is not usual:
            return None
        if current_policy() is not policy and current_policy() != policy:
            return None
        {lines}
    except MISMATCHES:
        return None
    results = enter({inputs})
    if results is None or results[0] is RETURN:
        return results
    return RETURN, finish(args, {{}}, after_a_side_exit((), variant, results))
"""


def _compiled_loop(region: Region, site: "LoopSite", reads: Sequence[str]) -> tuple[Any, ...]:
    """The arguments of a `CompiledSource` for a site's loop."""
    write = functools.partial(calls.write_loop, region, reads, bool(site.loop.orelse))
    return write, site.writes, region.source, f"the loop at line {site.loop.lineno}"


class LoopSite(CompiledSource):
    """One loop of a function. See `hooks.CompilableLoop`.

    A loop that keeps being too short to repay its entry, or has too many side exits, *rests*: it is
    refused until `wake_loops`. That is only done if native code gives the same bits as Python.
    """

    def __init__(self, loop: LoopNode, source: FunctionSource) -> None:
        self.loop, self.can_compile, self._has_repaid = loop, True, False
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
        repeated = [*loop.body, loop.test] if isinstance(loop, ast.While) else loop.body
        nanoseconds = sum(_NANOSECONDS.get(type(x), 0) for part in repeated for x in ast.walk(part))
        self._min_work = _NANOSECONDS_PER_ENTRY // max(nanoseconds, _NANOSECONDS[ast.BinOp])

    @property
    def is_worth_offering(self) -> bool:
        """Whether a run has repaid its entry, or the original loop could give other bits."""
        return self._has_repaid or not self.is_exact

    def _note_a_short_run(self) -> None:
        self._short_runs += 1
        if self._short_runs >= _MAX_SHORT_RUNS:
            self._rest_until_woken()

    def _rest_until_woken(self) -> None:
        if self.is_exact:
            self.is_refused, self._short_runs = True, 0
            _resting.add(self)

    def after_a_side_exit(
        self, arguments: Sequence[Any], variant: Variant, results: Results
    ) -> Results | None:
        first = super().after_a_side_exit(arguments, variant, results)
        if not isinstance(first, SideExit):
            return None
        self._has_repaid = True
        given = zip(self.reads, arguments, strict=True)
        state = {name: x for name, x in given if x is not UNBOUND}
        try:
            ending, value, work = self._finish(state, first)
        except BaseException as error:
            ending, value, work = RAISE, resuming.without_our_frames(error), 0
        return ending, value, work, *(state.get(name, UNBOUND) for name in self.writes)

    def _finish(self, state: Variables, first: SideExit) -> Results:
        """Let Python finish the iteration and native code resume, until the loop ends."""
        total = debt = 0
        results: Results | None = first
        while isinstance(results, SideExit):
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

    @cached_property
    def _remainder(self) -> tuple[Sequence[str], CompiledSource]:
        """The code that starts at the loop's next iteration, and the variables that it reads."""
        region, reads = self._region, self.reads
        (loop,) = region.body
        if isinstance(loop, ast.For):
            carried = region.live_at_head[loop] & syntax.local_names(region.source)
            reads = (*sorted(carried), *syntax.iteration_names(loop))
            region = Region(region.source, [resuming.rest_of_loop(loop)], region.observed)
        rest = CompiledSource(*_compiled_loop(region, self, reads))
        if isinstance(loop, ast.While):
            rest._by_target = self._by_target
        return reads, rest


_resting: set[LoopSite] = set()


def wake_loops() -> None:
    """Give the loops that are resting another chance, since a call has new sizes."""
    while _resting:
        with contextlib.suppress(KeyError):  # another thread may be doing the same
            _resting.pop().is_refused = False


@functools.lru_cache(1024)
def _whole_function(
    source: FunctionSource, count: int, keywords: Sequence[str], max_bytes: int, pin: str | None
) -> CompiledSource:
    """The code for calls with so many positional arguments, and these keywords."""
    write = functools.partial(calls.write_function, keywords, max_bytes)
    compiled = CompiledSource(write, (), source, "the whole function")
    compiled.pin = pin
    return compiled


class NativeFunction:
    """A whole function as native code, for calls with the same number of arguments and keywords.

    If its code does not fit a call, it gives that to the `fallback`.
    """

    def __init__(
        self,
        function: types.FunctionType,
        compiled: CompiledSource,
        variant: Variant,
        form: tuple[int, tuple[str, ...]],
        fallback: Callable[..., Any],
    ) -> None:
        self._function, self._compiled, self._form = function, compiled, form
        self._fallback, self.explain = fallback, compiled.explain
        assert variant.reader is not None
        #: `attempt(args)[1]` is the result of a call like the first. For any other call it does
        #: nothing, and gives `None`. It checks all that it assumes.
        self.attempt: Callable[[Sequence[object]], Results | None] = variant.reader.function(
            _ATTEMPT,
            function=function,
            variant=variant,
            enter=variant.enter,
            after_a_side_exit=compiled.after_a_side_exit,
            finish=self._finish,
            policy=current_policy(),
            current_policy=current_policy,
            usual=error_state(),
            error_state=error_state,
            watching=watching,
            RETURN=RETURN,
        )

    def __call__(self, /, *args: Any, **kw: Any) -> Any:
        if (len(args), tuple(kw)) != self._form:
            return self._fallback(*args, **kw)
        if not kw and (results := self.attempt(args)):
            return results[VALUE_SLOT]
        return self._finish(args, kw, self._compiled(self._function, *args, *kw.values()))

    def _finish(self, args: Sequence[Any], kw: Mapping[str, Any], results: Results | None) -> Any:
        if results is None:
            return self._fallback(*args, **kw)
        if not isinstance(results, SideExit):
            return results[VALUE_SLOT]
        if isinstance(results.cause, BaseException):
            raise results.cause
        return resuming.resume(results.points, results.variables, is_large=results.cause is True)


def compiled_function(
    function: types.FunctionType,
    source: FunctionSource,
    args: Sequence[Any],
    keywords: Mapping[str, Any],
    fallback: Callable[..., Any],
    max_bytes: int = MAX_INT,
    pin: str | None = None,
) -> NativeFunction | str:
    """A whole function as native code, or why it cannot be for these arguments.

    A later call that has an array of `max_bytes` among its arguments goes to the `fallback`.
    """
    form = len(args), tuple(keywords)
    compiled = _whole_function(source, *form, max_bytes, pin)
    arguments = function, *args, *keywords.values()
    variant = None if compiled.is_refused else compiled.search(arguments, runs=False)[0]
    if variant is None:
        return compiled.explain()
    return NativeFunction(function, compiled, variant, form, fallback)


def pinned_function(
    pin: str,
    function: types.FunctionType,
    args: Sequence[Any],
    keywords: Mapping[str, Any],
    fallback: Callable[..., Any],
) -> NativeFunction:
    """A whole function on the implementation that a caller has named. Nothing has run yet."""
    source = source_of(function)
    if isinstance(source, str):
        raise ValidationError(f"{pin} cannot run this function, since {source}")
    native = compiled_function(function, source, args, keywords, fallback, pin=pin)
    if isinstance(native, str):
        advice = "without kernel=, each loop that compiles still runs natively"
        raise ValidationError(f"{pin} needs the whole function, which is {native}; {advice}")
    return native
