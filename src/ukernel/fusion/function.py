"""`uk.fuse`: a function of arrays as one operator."""

import contextlib
import copy
import dataclasses
import functools
import inspect
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, cast

import numpy as np

from ukernel.core.arrays import is_array_class
from ukernel.core.cpu import Cpu
from ukernel.core.errors import RegistrationError, Status, ValidationError, summary, unknown
from ukernel.core.problem import Problem
from ukernel.core.tensor_info import TensorInfo
from ukernel.core.tensors import untraced
from ukernel.fusion.arrays.guards import Guards
from ukernel.fusion.arrays.materializing import WORTH_DEFERRING
from ukernel.fusion.arrays.programs import Programs
from ukernel.fusion.arrays.proxies import Pack, StandIn
from ukernel.fusion.arrays.sourceless import Unguarded, needs_no_guard
from ukernel.fusion.arrays.values import Value
from ukernel.fusion.explanation import Explaining, with_steps
from ukernel.fusion.lowering.operators import Chained, Fused, definition_of
from ukernel.fusion.lowering.problem import ChainProblem
from ukernel.fusion.recorder import Stage
from ukernel.fusion.snapshot import Snapshot, activation_key, fed_kernel, snapshot
from ukernel.fusion.source import copies as source
from ukernel.registry.policy import current_policy
from ukernel.registry.selection import Explanation, Selection
from ukernel.runtime import checks, oneshot, watching
from ukernel.runtime.definition import Definition
from ukernel.runtime.kernel import Kernel
from ukernel.runtime.operator import Operator, P
from ukernel.runtime.signature import Signature

_ANY_FLOAT32 = TensorInfo([None], "float32")
_USUAL = frozenset({np.ndarray, int, float, bool, str, tuple, type(None)})


def fuse(function: Callable[P, Any]) -> Operator[P, Any]:
    """Make any function of NumPy arrays faster, by running its steps in as few loops as can be.

    It gives the same answer, but for the last bits of sums and of functions such as `exp`.
    """
    return FusedFunction(function)


@dataclasses.dataclass(frozen=True)
class _FunctionProblem(ChainProblem):
    snapshot: Snapshot = dataclasses.field(kw_only=True, compare=False)


class FusedFunction(Fused[P]):
    """A call runs a guarded copy of the function. A kernel is a snapshot of what it does."""

    def __init__(self, function: Callable[P, Any]) -> None:
        if not (callable(function) and hasattr(function, "__qualname__")):
            raise RegistrationError(f"uk.fuse takes a function; given {function!r}")
        definition = definition_of(functools.partial(_infer, function), True, scalars=False)
        name = f"{getattr(function, '__module__', None)}.{function.__qualname__}"
        super().__init__(name, function, definition)
        self._programs = Programs(name)
        self._home = getattr(inspect.unwrap(function), "__globals__", None)

    def _signature_of(self, name: str, function: Callable[..., Any]) -> Signature:
        """A kernel takes the arguments that are named, but for those that the lifecycle has."""
        try:
            own = inspect.signature(function).parameters
        except ValueError:
            own = inspect.signature(lambda x: x).parameters
        self.lifecycle_keywords = Fused.lifecycle_keywords - own.keys()
        if any(x.kind is x.VAR_KEYWORD for x in own.values()):
            self.lifecycle_keywords -= {"out"}

        def outline() -> None: ...

        named = (x for x in own.values() if x.kind not in (x.VAR_POSITIONAL, x.VAR_KEYWORD))
        kept = [x for x in named if x.name not in ("out", "kernel", "cpu", "window")]
        outline.__signature__ = inspect.Signature(kept)  # type: ignore[attr-defined]
        return Signature(name, outline)

    @untraced
    def __call__(self, *args: Any, **kw: Any) -> Any:
        """Run the function, with its steps fused wherever they can be."""
        out = pin = None
        if kw and not self.lifecycle_keywords.isdisjoint(kw):
            out, pin = self._lifecycle_options(kw)
        if self.own_implementations and (own := self._own_kernel(args, pin, kw)):
            return own.run(*self.signature.bind(args, kw)[0], out=out)
        policy, twin = current_policy(), source.guarded_copy(self._function)
        is_selective = pin or policy.backends is not None or policy.excluded or watching.is_on
        trace = Guards(self._programs, 0 if is_selective else WORTH_DEFERRING, pin, self._home)
        if type(twin) is str or kw or not _USUAL.issuperset(map(type, args)) or watching.is_on:
            return self._run_with_care(trace, twin, args, kw, out)
        returned = twin(*args, _uk_=trace)
        return trace.real(returned) if out is None else _written(trace, returned, out)

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        """In a class, it binds as a method."""
        return self if instance is None else _Bound(self, instance)

    @untraced
    def validate(self, *args: Any, **kw: Any) -> Status:
        """Whether a call would succeed; or for descriptions, whether `configure` would."""
        if _has_a_description(args, kw) or self.own_implementations:
            return super().validate(*args, **kw)
        return Status(self.explain(*args, **kw).reason)

    @untraced
    def explain(self, *args: Any, **kw: Any) -> Explanation:
        """Run on copies of the arguments, and list the loops and where the function left them.

        For descriptions, it says what `configure` would do.
        """
        if _has_a_description(args, kw) or self.own_implementations:
            return super().explain(*args, **kw)
        try:
            cpu = kw.pop("cpu") if isinstance(kw.get("cpu"), Cpu) else None
            out, pin = self._lifecycle_options(kw)
            args, kw, out = _copied((args, kw, out), {})
            trace, twin = (
                Explaining(self.name, pin, self._home, cpu),
                source.guarded_copy(self._function),
            )
            why_plain = self._why_plain(twin, args, kw)
            self._run_with_care(trace, twin, args, kw, out)
        except Exception as error:
            is_ours = isinstance(error, ValidationError)
            reason = str(error) if is_ours else f"{self.name}: the function raises {summary(error)}"
            return Explanation(self.name, None, reason=reason)
        return trace.explanation(why_plain)

    @untraced
    def configure(
        self, *args: Any, out: Any = None, kernel: str | None = None, **kw: Any
    ) -> Kernel:
        """Choose the first row that matches. The kernel keeps all that the function reads now."""
        selection = self._select(args, out, kernel, kw, keeps_params=True)
        problem: Any = selection.problem
        if selection.chosen().name in self.own_implementations:
            return super().configure(*args, out=out, kernel=kernel, **kw)
        taken: Snapshot = problem.snapshot
        for earlier, _ in taken.tape.calls:
            if isinstance(earlier, Stage):
                earlier.run = earlier.operator.configure(*earlier.fed).run
        operator = Chained(self.name, taken.chain, taken.scalars)
        made = operator.configure(*taken.fed, out=problem.outputs, kernel=kernel)
        return made if taken.is_direct else fed_kernel(made, taken.tape, taken.feeds)

    def explained(self, selection: Selection) -> Explanation:
        """Every row's verdict, and then every step's."""
        return with_steps(selection, self.implementations())

    def as_key(self) -> object:
        """As an activation, it is what it would now do to one float32 array."""
        try:
            return self, activation_key(self._function)
        except (TypeError, ValueError):
            raise oneshot.Uncacheable from None

    def as_it_is_now(self) -> Operator[..., Any]:
        """As an activation, it is given one axis of float32 or float64."""
        snapshots = {}
        for info in (_ANY_FLOAT32, TensorInfo([None], "float64")):
            with contextlib.suppress(Exception):  # it need not take both, nor be an activation
                snapshots[info] = cast(_FunctionProblem, self.problem(info)).snapshot
        return self if self.own_implementations else _Activation(self, snapshots)

    def _snapshot(self, values: Sequence[Any], params: dict[str, Any]) -> Snapshot:
        return snapshot(self._function, values, params, self.name)

    def _lifecycle_options(self, kw: dict[str, Any]) -> tuple[Any, Any]:
        out, pin = (
            kw.pop(x, None) if x in self.lifecycle_keywords else None for x in ("out", "kernel")
        )
        if pin is not None and pin not in (names := [row.name for row in self.implementations()]):
            raise ValidationError(f"{self.name}: {unknown('kernel', pin, names)}")
        return out, pin

    def _why_plain(self, twin: Any, args: Sequence[Any], kw: Mapping[str, Any]) -> str:
        given = [*args, *kw.values()]
        if special := next((kind for kind in map(type, given) if _is_special(kind)), None):
            return f"it is given a {special.__name__}, which has meanings of its own"
        is_bare = twin == source.NO_SOURCE and needs_no_guard(self._function, given)
        return twin if type(twin) is str and not is_bare else ""

    def _run_with_care(
        self, trace: Guards, twin: Any, args: Sequence[Any], kw: dict[str, Any], out: Any
    ) -> Any:
        """A call that may be plain, or without guards, or watched."""
        if why_plain := self._why_plain(twin, args, kw):
            with _watched(self.name, lambda: why_plain):
                returned = self._function(*args, **kw)
        elif type(twin) is str:
            trace = bare = (
                trace
                if isinstance(trace, Unguarded)
                else Unguarded(self._programs, 0, trace.pin, None)
            )
            stand_ins = {id(x): bare.shown(x) for x in (*args, *kw.values())}
            returned = bare.returned(
                self._function(
                    *[stand_ins[id(x)] for x in args],
                    **{k: stand_ins[id(x)] for k, x in kw.items()},
                )
            )
        else:
            if watching.is_on and trace.exits is None:
                trace.exits = {}
            with _watched(
                self.name, lambda: "; ".join(f"{line}: {why}" for line, why in trace.exits or ())
            ):
                returned = twin(*args, **kw, _uk_=trace)
        return trace.real(returned) if out is None else _written(trace, returned, out)

    def _own_kernel(self, args: Sequence[Any], pin: Any, kw: dict[str, Any]) -> Kernel | None:
        """The kernel, if a row that was added to this very function is the one to run."""
        call = None
        try:
            values, params = self.signature.bind(args, kw)
            with contextlib.suppress(oneshot.Uncacheable):
                call = self._call_of(
                    current_policy(), self.definition.read(values), None, params | {"": pin}
                )
            if call is None or (choice := self.calls.choice_for(call)) is None:
                selection = self._select(args, None, pin, kw)
                is_own = (
                    selection.implementation is not None
                    and selection.implementation.name in self.own_implementations
                )
                choice = (
                    self._choose(args, None, pin, kw)
                    if is_own
                    else oneshot.KeptKernel(cast(Kernel, None), selection)
                )
                self.calls.keep(choice, call, has_arrays=True)
        except ValidationError:  # a kernel would refuse it, so none of those rows can have it
            return None
        return choice.kernel

    def _rebuilding(self) -> Any:
        return FusedFunction, (self._function,)

    def definition_for(self, problem: Any) -> Definition:
        taken: Snapshot = problem.snapshot
        is_elementwise = taken.chain.is_elementwise and taken.is_one_chain
        return definition_of(taken.outputs, is_elementwise, taken.scalars)

    def _describe(
        self, values: Sequence[Any], out: Sequence[TensorInfo], params: dict[str, Any], cpu: Cpu
    ) -> Problem:
        taken = self._snapshot(values, params)
        outputs = checks.reconcile(taken.chain.outputs(*taken.fed), out)
        described = self.name, taken.arguments, outputs, params, cpu
        return _FunctionProblem(*described, taken.chain, taken.fed, snapshot=taken)


class _Bound(functools.partial[Any]):
    """A fused method of one object."""

    def __getattr__(self, name: str) -> Any:
        method = types.MethodType(cast(Any, self.func).__wrapped__, self.args[0])
        return getattr(FusedFunction(method), name)


class _Activation(FusedFunction[...]):
    """What a copy or a pickle of a layer is configured with: the steps that the original took."""

    def __init__(self, live: FusedFunction[...], snapshots: Mapping[TensorInfo, Snapshot]) -> None:
        super().__init__(live._function)
        self._live, self._snapshots = live, snapshots

    def __reduce__(self) -> Any:
        return _Activation, (self._live, self._snapshots)

    def as_key(self) -> object:
        return self

    def as_it_is_now(self) -> Operator[..., Any]:
        return self

    def _snapshot(self, values: Sequence[Any], params: dict[str, Any]) -> Snapshot:
        if len(values) == 1 and type(values[0]) is TensorInfo and values[0] in self._snapshots:
            return self._snapshots[values[0]]
        return super()._snapshot(values, params)


def _written(trace: Guards, returned: Any, out: Any) -> Any:
    """`out`, with the function's results in it."""
    items = [x.source() if type(x) is StandIn else x for x in _results_in(returned)]
    items = [x if type(x) is Value else np.asarray(x) for x in items]
    arrays = checks.fit_outputs([TensorInfo(x.shape, x.dtype) for x in items], out)
    if all(type(x) is Value and x.array is None and x.call for x in items):
        trace.least = 0
        trace.compute([x.twin() for x in items], arrays)
    else:
        results = [np.array(x) if len(arrays) > 1 else x for x in _results_in(trace.real(returned))]
        for array, result in zip(arrays, results, strict=True):
            array[...] = result
    return checks.as_returned(out)


def _results_in(returned: Any) -> list[Any]:
    items = returned.items if type(returned) is Pack else returned
    if type(items) is StandIn or not isinstance(items, tuple | list | dict):
        return [items]
    return [
        x
        for item in (items.values() if isinstance(items, dict) else items)
        for x in _results_in(item)
    ]


@functools.lru_cache(256)
def _is_special(kind: Any) -> bool:
    return (
        kind not in (np.ndarray, StandIn)
        and not issubclass(kind, np.generic)
        and is_array_class(kind)
    )


def _has_a_description(args: Sequence[Any], kw: Mapping[str, Any]) -> bool:
    return any(type(x) is TensorInfo for x in (*args, *kw.values()))


def _copied(value: Any, copies: dict[int, Any]) -> Any:
    """Arrays and their containers, so that a trial run changes none. An array keeps its layout."""
    if type(value) in (tuple, list):
        return type(value)(_copied(item, copies) for item in value)
    if type(value) is dict:
        return {key: _copied(item, copies) for key, item in value.items()}
    if is_array_class(cast(Any, type(value))) and id(value) not in copies:
        copies[id(value)] = copy.deepcopy(value)
    return copies.get(id(value), value)


@contextlib.contextmanager
def _watched(name: str, reason: Callable[[], str]) -> Iterator[None]:
    """Show a watch the time that a call spends in NumPy and Python, if it leaves the graph."""
    started = watching.time_apart() if watching.is_on else None
    yield
    if started is not None and (why := reason()):
        watching.note_apart((name, "", "plain", "numpy", why), started)


def _infer(function: Callable[..., Any], *inputs: TensorInfo, **params: Any) -> Any:
    return snapshot(function, inputs, params).outputs(*inputs)
