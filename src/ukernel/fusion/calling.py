"""A one-shot call of a fused function: as native code, in the tracer, or as the original.

A call that the tracer does not repay leaves a *verdict*: later calls with its signature run the
original, or the loop compiler's code, with no guards. A signature cannot see arrays behind
attributes or globals, so the verdict is checked again after 2, 4, 8 and so on calls.
"""

import ast
import functools
import inspect
import itertools
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ukernel.core.tensor_info import TensorInfo
from ukernel.fusion import sourceless
from ukernel.fusion.arrays import costs
from ukernel.fusion.arrays.callees import BareCallable, callee_of, has_a_large_array
from ukernel.fusion.arrays.guards import Guards
from ukernel.fusion.arrays.materializing import Observer
from ukernel.fusion.arrays.programs import Programs
from ukernel.fusion.arrays.proxies import Pack, Proxy
from ukernel.fusion.arrays.values import Lazy, reads
from ukernel.fusion.errors import Line
from ukernel.fusion.loops import (
    compiled_function,
    loop_implementations,
    pinned_function,
    wake_loops,
)
from ukernel.fusion.signatures import Sign, signer
from ukernel.fusion.source.copies import Copies, copies_of
from ukernel.fusion.source.finding import NO_SOURCE, FunctionSource
from ukernel.registry.policy import current_policy
from ukernel.runtime import checks, watching

UNPROFITABLE = "tracing it costs more than it gains"

_MAX_VERDICTS = 256
_LOOP_FACTOR = 8  # a function with loops is compiled whole for arrays so many times larger


class Shortcut(NamedTuple):
    """What runs a function with no guards. `reason` says why; it is empty for native code."""

    run: Callable[..., Any]
    reason: str


class CallVerdict(NamedTuple):
    """Each call takes an item of `countdown`, of which there are `period`, and then `run`s."""

    run: Callable[..., Any]
    countdown: Iterator[bool]
    period: int
    reason: str
    #: What the signature knows by identity, so that no other object can take its address.
    kept: object


class Caller:
    """The state that a fused function's one-shot calls share."""

    def __init__(self, fused: object, function: Callable[..., Any], name: str) -> None:
        self.callee = callee_of(function)
        if self.callee.fused and self.callee.fused.own_implementations:
            self.callee = BareCallable(function)
        self.programs = Programs(name)
        #: By the calls' signatures.
        self.verdicts: dict[object, CallVerdict] = {}
        self.sign: Sign = _unsigned
        #: The last native code for the whole function, which a call tries before any signature.
        self.attempt: Callable[[Sequence[object]], Sequence[Any] | None] | None = None
        self._fused, self._was_called = fused, False
        #: The globals of the function, within any decorators.
        self.home = getattr(inspect.unwrap(self.callee.function), "__globals__", None)

    def call(self, args: tuple[Any, ...], kw: dict[str, Any], out: Any, pin: str | None) -> Any:
        """Follow the verdict on such a call, or else trace it and perhaps give one."""
        signature = self._signature(args, kw)
        self._was_called = True
        key = signature if out is None and not pin else (signature, pin)
        verdict = self.verdicts.get(key)
        watcher = _Watcher() if watching.is_on else None
        started = watching.time_apart() if watcher else 0.0
        if verdict is not None and next(verdict.countdown, False):
            result, why_plain = _written(None, verdict.run(*args, **kw), out), verdict.reason
        else:
            result, shortcut = self.run(args, kw, out, pin, watcher)
            why_plain = shortcut.reason if shortcut else ""
            self._keep(key, shortcut and self._with_bound_arguments(shortcut), verdict)
        if watcher and (why := "; ".join(filter(None, [why_plain, *watcher.exits]))):
            watching.note_apart((self.programs.name, "", "plain", "numpy", why), started)
        return result

    def run(
        self,
        args: Sequence[Any],
        kw: Mapping[str, Any],
        out: Any,
        pin: str | None,
        observer: Observer | None,
    ) -> tuple[Any, Shortcut | None]:
        """A call with no verdict. Returns its result, and any shortcut for later ones."""
        wake_loops()
        callee = self.callee
        function, copies = callee.function, copies_of(callee.function)
        if callee.args or callee.keywords:
            args, kw = (*callee.args, *args), {**callee.keywords, **kw}
        self.attempt = None
        if pin and any(pin == each.name for each in loop_implementations()):
            pinned = pinned_function(pin, function, args, kw, self._fallback)
            return _written(None, pinned(*args, **kw), out), Shortcut(pinned, "")
        if isinstance(copies, Copies) and not pin:
            limit = costs.LARGE * (_LOOP_FACTOR if copies.sites else 1)
            if not has_a_large_array((*args, *kw.values()), limit):
                native = compiled_function(function, copies.source, args, kw, self._fallback, limit)
                if not isinstance(native, str):
                    # Native code checks the sizes of its arguments, but not of arrays within them.
                    has_a_sequence = any(isinstance(x, list | tuple) for x in args)
                    if not (kw or callee.args or has_a_sequence):
                        self.attempt = native.attempt
                    return _written(None, native(*args, **kw), out), Shortcut(native, "")
        return self._traced(copies, args, kw, out, pin, observer)

    def _signature(self, args: tuple[Any, ...], kw: dict[str, Any]) -> object:
        # Signatures need generated code, which a function that is called once can do without.
        if self.sign is _unsigned and self._was_called:
            self.sign = signer()
        return self.sign(self.callee.function, current_policy(), args, kw)

    def _fallback(self, /, *args: Any, **kw: Any) -> Any:
        """The call, where the native code for the whole function does not fit its arguments."""
        key = self._signature(args, kw), self._fallback
        verdict = self.verdicts.get(key)
        if verdict is not None and next(verdict.countdown, False):
            return verdict.run(*args, **kw)
        result, shortcut = self._traced(copies_of(self.callee.function), args, kw, None, None, None)
        self._keep(key, shortcut, verdict)
        return result

    def _traced(
        self,
        copies: Copies | str,
        args: Sequence[Any],
        kw: Mapping[str, Any],
        out: Any,
        pin: str | None,
        observer: Observer | None,
    ) -> tuple[Any, Shortcut | None]:
        function, given = self.callee.function, (*args, *kw.values())
        guarded = copies.guarded(function, given) if isinstance(copies, Copies) else copies
        trace: Guards
        if observer and isinstance(copies, Copies):
            observer.note_function(function.__code__.co_filename, copies.sites)
        if not isinstance(guarded, str):
            trace = Guards(self.programs, self._fused, self.home, pin, observer)
            returned = guarded(*args, **kw, _uk_=trace)
        elif guarded == NO_SOURCE and sourceless.can_run(function, given):
            trace = sourceless.Unguarded(self.programs, pin=pin, observer=observer)
            returned = trace.run(function, args, kw)
        else:
            return _written(None, function(*args, **kw), out), Shortcut(function, guarded)
        result = trace.materialize(returned) if out is None else _written(trace, returned, out)
        trace.known_iterator = None
        if pin or not trace.could_be_left_to(id(copies)):
            return result, None
        # An offer that the loop compiler declines takes microseconds, so make none in vain.
        needs_a_copy = isinstance(copies, Copies) and (
            copies.is_recursive or any(site.is_worth_offering for site in copies.sites.values())
        )
        return result, Shortcut(self.original() if needs_a_copy else function, UNPROFITABLE)

    def original(self) -> Callable[..., Any]:
        """The callee's function as it runs with no guards, but with its loops compiled."""
        function = self.callee.function
        copies = copies_of(function)
        if isinstance(copies, str):
            return function  # type: ignore[no-any-return]
        is_bare = not (self.callee.args or self.callee.keywords)
        return copies.original(function, self._fused if is_bare else object())

    def _with_bound_arguments(self, shortcut: Shortcut) -> Shortcut:
        args, keywords = self.callee.args, self.callee.keywords
        if not (args or keywords):
            return shortcut
        return shortcut._replace(run=functools.partial(shortcut.run, *args, **keywords))

    def _keep(self, key: object, shortcut: Shortcut | None, last: CallVerdict | None) -> None:
        """Give a verdict for twice as many calls as the `last`; or with no shortcut, none."""
        if shortcut is None or self.sign is _unsigned:
            self.verdicts.pop(key, None)
            return
        if len(self.verdicts) >= _MAX_VERDICTS:
            self.verdicts.clear()
        names = "__code__", "__defaults__", "__kwdefaults__"
        kept = [getattr(self.callee.function, name, None) for name in names]
        period = 2 * last.period if last else 2
        countdown = itertools.repeat(True, period)
        self.verdicts[key] = CallVerdict(shortcut.run, countdown, period, shortcut.reason, kept)


def _unsigned(*call: object) -> int:
    return 0


def run_traced(function: types.FunctionType, definition: ast.FunctionDef, args: Any) -> Any:
    """Run a function that has no file of its own in the tracer, from its syntax tree.

    The loop compiler hands over the rest of a loop in this way, when it meets a large statement.
    """
    copies, programs = _resumption(_ByCode(function, definition))
    guarded = copies.guarded(function, args)
    if isinstance(guarded, str):
        return function(*args)
    trace = Guards(programs, home=function.__globals__)
    return trace.materialize(guarded(*args, _uk_=trace))


class _ByCode:
    """A function and its syntax tree, as a key that compares only its code and its globals."""

    def __init__(self, function: types.FunctionType, definition: ast.FunctionDef) -> None:
        self.source = FunctionSource(definition, function.__code__, function.__globals__)
        self._key = id(function.__code__), id(function.__globals__)

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _ByCode) and self._key == other._key


@functools.lru_cache(256)
def _resumption(key: _ByCode) -> tuple[Copies, Programs]:
    source = key.source
    name = f"{source.globals.get('__name__')}.{source.code.co_qualname}"
    return Copies(source), Programs(name)


class _Watcher(Observer):
    """Collects the places where a call leaves the graph, for `uk.watch`."""

    def __init__(self) -> None:
        self.exits: dict[str, None] = {}

    def note_exit(self, reason: str, advice: str) -> None:
        self.exits[f"{Line.current()}: {reason}"] = None


def _written(trace: Guards | None, returned: Any, out: Any) -> Any:
    """`out`, with the function's results in it; or with no `out`, the results themselves."""
    if out is None:
        return returned
    items = [x.source() if type(x) is Proxy else x for x in _results_in(returned)]
    items = [x if type(x) is Lazy else np.asarray(x) for x in items]
    arrays = checks.fit_outputs([TensorInfo(x.shape, x.dtype) for x in items], out)
    are_steps = all(type(x) is Lazy and x.array is None and x.call for x in items)
    if trace and are_steps and not any(reads(x, array) for x in items for array in arrays):
        trace.compute([x.twin() for x in items], arrays)
    else:
        results = _results_in(trace.materialize(returned) if trace else returned)
        if len(arrays) > 1:  # one output may be another's result
            results = list(map(np.array, results))
        for array, result in zip(arrays, results, strict=True):
            array[...] = result
    return checks.as_returned(out)


def _results_in(returned: Any) -> list[Any]:
    items = returned.items if type(returned) is Pack else returned
    if type(items) is Proxy or not isinstance(items, tuple | list | dict):
        return [items]
    values = items.values() if isinstance(items, dict) else items
    return [x for item in values for x in _results_in(item)]
