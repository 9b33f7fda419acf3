"""`uk.fuse`: a function of arrays as one operator."""

import contextlib
import dataclasses
import functools
import inspect
import sys
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, cast

from ukernel.core.cpu import Cpu
from ukernel.core.errors import (
    RegistrationError,
    Status,
    ValidationError,
    is_an_interruption,
    summary,
    tolerating,
    unknown,
)
from ukernel.core.problem import Problem
from ukernel.core.tensor_info import TensorInfo
from ukernel.core.tensors import untraced
from ukernel.fusion.calling import UNPROFITABLE, Caller, Shortcut
from ukernel.fusion.configured.snapshot import Snapshot, activation_key, snapshot
from ukernel.fusion.explanation import Explainer, with_steps
from ukernel.fusion.loops import loop_implementations
from ukernel.fusion.lowering.operators import Fused, definition_of
from ukernel.fusion.lowering.problem import ChainProblem
from ukernel.fusion.trial import TrialCopies
from ukernel.registry.implementations import Implementation
from ukernel.registry.policy import Policy, current_policy
from ukernel.registry.selection import Explanation, Selection
from ukernel.runtime import checks, oneshot, watching
from ukernel.runtime.definition import Definition
from ukernel.runtime.kernel import Kernel
from ukernel.runtime.operator import Operator, P
from ukernel.runtime.signature import Signature

_ANY_FLOAT32 = TensorInfo([None], "float32")


def fuse(function: Callable[P, Any]) -> Operator[P, Any]:
    """Make any function of NumPy arrays faster, by running its steps in as few loops as can be.

    It gives the same answer, but for the last bits of sums and of functions such as `exp`.
    """
    return FusedFunction(function)


@dataclasses.dataclass(frozen=True)
class _FunctionProblem(ChainProblem):
    snapshot: Snapshot = dataclasses.field(kw_only=True, compare=False)


def _forwarded(name: str) -> Any:
    """An attribute of the function itself, by which a reloader changes its code in place."""
    return property(
        lambda self: getattr(self._function, name),
        lambda self, value: setattr(self._function, name, value),
    )


class FusedFunction(Fused[P]):
    """A call runs the function, in the tracer if that gains. A kernel is a snapshot of it."""

    __code__ = _forwarded("__code__")
    __defaults__ = _forwarded("__defaults__")
    __kwdefaults__ = _forwarded("__kwdefaults__")

    def __init__(self, function: Callable[P, Any]) -> None:
        if not callable(function):
            raise RegistrationError(f"uk.fuse takes a function; given {function!r}")
        named = _named_part_of(function)
        name = f"{getattr(named, '__module__', None)}.{named.__qualname__}"
        definition = definition_of(functools.partial(_infer, function), True, scalars=False)
        super().__init__(name, function, definition)
        if named is not function:
            self.__name__, self.__qualname__ = named.__name__, named.__qualname__
        self._caller = Caller(self, function, name)
        # Every call reads these.
        self._plain, self._verdicts = self._caller.callee.function, self._caller.verdicts
        self._sign = self._caller.sign
        _follow_autoreload()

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

    def __call__(self, /, *args: Any, **kw: Any) -> Any:
        """Run the function, with its steps fused wherever that gains."""
        attempt = self._caller.attempt
        if attempt and not (kw or self.own_implementations) and (results := attempt(args)):
            return results[1]
        verdict = self._verdicts.get(self._sign(self._plain, current_policy(), args, kw))
        is_usual = not (watching.is_on or self.own_implementations)
        if verdict is not None and is_usual and next(verdict.countdown, False):
            return verdict.run(*args, **kw)
        return self._call_in_full(args, kw)

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        """In a class, it binds as a method."""
        return self if instance is None else _Bound(self, instance)

    def implementations(self, policy: Policy | None = None) -> list[Implementation]:
        """The loop compiler's, which a call tries first, and then those for its steps."""
        return [*loop_implementations(), *super().implementations(policy)]

    def original(self) -> Callable[..., Any]:
        """What runs the function with no guards, and calls itself directly."""
        return self._caller.original()

    @untraced
    def validate(self, *args: Any, **kw: Any) -> Status:
        """Whether a call would take these arguments, or `configure` these descriptions.

        It changes nothing, so it does not run the function on data.
        """
        try:
            if _has_a_description(args, kw) or self.own_implementations:
                with self._trial((), kw) as (twin, _, copies):
                    return Fused.validate(twin, *args, **copies)
            self._lifecycle_options(kw)
            with contextlib.suppress(ValueError):  # a built-in function may have no signature
                inspect.signature(self._function).bind(*args, **kw)
        except ValidationError as error:
            return Status(str(error))
        except TypeError as error:
            return Status(f"{self.name}: {error}")
        return Status("")

    @untraced
    def explain(self, *args: Any, **kw: Any) -> Explanation:
        """Run a copy of the function on copies of the arguments, and list its loops and exits.

        For descriptions, it says what `configure` would do.
        """
        try:
            if _has_a_description(args, kw) or self.own_implementations:
                with self._trial((), kw) as (twin, _, copies):
                    return Fused.explain(twin, *args, **copies)
            explainer = Explainer(self.name, kw.pop("cpu") if type(kw.get("cpu")) is Cpu else None)
            with self._trial(args, kw) as (twin, args, kw):
                out, pin = self._lifecycle_options(kw)
                _, shortcut = twin._caller.run(args, kw, out, pin, explainer)
        except Exception as error:
            if is_an_interruption(error):
                raise
            is_ours = isinstance(error, ValidationError)
            reason = str(error) if is_ours else f"{self.name}: the function raises {summary(error)}"
            return Explanation(self.name, None, reason=reason)
        return explainer.explanation(_note_on(shortcut))

    @untraced
    def configure(
        self, *args: Any, out: Any = None, kernel: str | None = None, **kw: Any
    ) -> Kernel:
        """Choose an implementation. The kernel keeps all that the function reads now."""
        selection = self._select(args, out, kernel, kw, keeps_params=True)
        problem: Any = selection.problem
        if selection.chosen().name in self.own_implementations:
            return super().configure(*args, out=out, kernel=kernel, **kw)
        taken: Snapshot = problem.snapshot
        return taken.configured(problem.outputs, kernel)

    def explained(self, selection: Selection) -> Explanation:
        """Every implementation's verdict, and then every step's."""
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
            with tolerating(Exception):  # it need not take both, nor be an activation
                snapshots[info] = cast(_FunctionProblem, self.problem(info)).snapshot
        return self if self.own_implementations else _Activation(self, snapshots)

    def _snapshot(self, values: Sequence[Any], params: dict[str, Any]) -> Snapshot:
        return snapshot(self._function, values, params, self.name)

    @untraced
    def _call_in_full(self, args: tuple[Any, ...], kw: dict[str, Any]) -> Any:
        out, pin = self._lifecycle_options(kw) if kw else (None, None)
        if self.own_implementations and (own := self._own_kernel(args, pin, kw)):
            return own.run(*self.signature.bind(args, kw)[0], out=out)
        try:
            return self._caller.call(args, kw, out, pin)
        finally:
            self._sign = self._caller.sign

    def _lifecycle_options(self, kw: dict[str, Any]) -> tuple[Any, Any]:
        """Take `out` and `kernel` from a call's keywords, unless they are the function's own."""
        out = kw.pop("out", None) if "out" in self.lifecycle_keywords else None
        pin = kw.pop("kernel", None) if "kernel" in self.lifecycle_keywords else None
        if pin is not None and pin not in (names := [x.name for x in self.implementations()]):
            raise ValidationError(f"{self.name}: {unknown('kernel', pin, names)}")
        return out, pin

    @contextlib.contextmanager
    def _trial(
        self, args: tuple[Any, ...], kw: dict[str, Any]
    ) -> Iterator[tuple["FusedFunction[P]", tuple[Any, ...], dict[str, Any]]]:
        """Copies of itself and a call's arguments, for a run that must change nothing."""
        with contextlib.closing(TrialCopies(self.name, self._caller.home, FusedFunction)) as trial:
            copies = tuple(map(trial.argument, args)), {k: trial.argument(x) for k, x in kw.items()}
            yield trial.argument(self), *copies

    def _own_kernel(self, args: Sequence[Any], pin: Any, kw: dict[str, Any]) -> Kernel | None:
        """The kernel, if an implementation of this very function is the one to run."""
        call = None
        try:
            values, params = self.signature.bind(args, kw)
            with contextlib.suppress(oneshot.Uncacheable):
                call = self._call_of(
                    current_policy(), self.definition.read(values), None, params | {"": pin}
                )
            if call is None or (choice := self.calls.choice_for(call)) is None:
                selection = self._select(args, None, pin, kw)
                chosen = selection.implementation
                if chosen is not None and chosen.name in self.own_implementations:
                    choice = self._choose(args, None, pin, kw)
                else:
                    choice = oneshot.KeptKernel(cast(Kernel, None), selection)
                self.calls.keep(choice, call)
        except ValidationError:  # a kernel would refuse it, so none of those can have it
            return None
        return choice.kernel

    def _rebuilding(self) -> Any:
        return FusedFunction, (self._function,)

    def definition_for(self, problem: Any) -> Definition:
        taken: Snapshot = problem.snapshot
        is_elementwise = taken.chain.is_elementwise and taken.is_one_chain
        return definition_of(taken.outputs, is_elementwise, taken.last.operator.definition.scalars)

    def _describe(
        self, values: Sequence[Any], out: Sequence[TensorInfo], params: dict[str, Any], cpu: Cpu
    ) -> Problem:
        taken = self._snapshot(values, params)
        outputs = checks.reconcile(taken.chain.outputs(*taken.last.fed), out)
        described = self.name, taken.script.arguments, outputs, params, cpu
        return _FunctionProblem(*described, taken.chain, taken.last.fed, snapshot=taken)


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


def _named_part_of(function: Any) -> Any:
    """What gives a callable its name: itself, the function of a `partial`, or its class."""
    while not hasattr(function, "__qualname__"):
        function = function.func if isinstance(function, functools.partial) else type(function)
    return function


def _follow_autoreload() -> None:
    """Have IPython's autoreload, if it is in use, update fused functions as it does others."""
    autoreload = sys.modules.get("IPython.extensions.autoreload")
    rules = getattr(autoreload, "UPDATE_RULES", None)
    if rules is not None and not any(matches is _are_both_fused for matches, _ in rules):
        update = autoreload.update_generic  # type: ignore[union-attr]
        rules.append((_are_both_fused, lambda old, new: update(old.__wrapped__, new.__wrapped__)))


def _are_both_fused(old: object, new: object) -> bool:
    return isinstance(old, FusedFunction) and isinstance(new, FusedFunction)


def _note_on(shortcut: Shortcut | None) -> str:
    """What `explain` says first of a call that later ones will not trace."""
    if shortcut is None:
        return ""
    if shortcut.reason == UNPROFITABLE:
        return f"later calls like this one run the original function, because {UNPROFITABLE}"
    if shortcut.reason:
        return f"the plain function runs, and gains nothing, because {shortcut.reason}"
    detail = getattr(shortcut.run, "explain", None)
    return f"the whole function runs as native code{f': {detail()}' if detail else ''}"


def _has_a_description(args: Sequence[Any], kw: Mapping[str, Any]) -> bool:
    return any(type(x) is TensorInfo for x in (*args, *kw.values()))


def _infer(function: Callable[..., Any], *inputs: TensorInfo, **params: Any) -> Any:
    return snapshot(function, inputs, params).outputs(*inputs)
