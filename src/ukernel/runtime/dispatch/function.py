"""`uk.dispatch`: implementations for a function as it is, whatever it takes and returns."""

import functools
import inspect
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import (
    TYPE_CHECKING,
    Any,
    Concatenate,
    Generic,
    ParamSpec,
    Self,
    TypeAlias,
    TypeVar,
    cast,
    overload,
)

from ukernel.core.cpu import Cpu
from ukernel.core.errors import RegistrationError, Status, ValidationError
from ukernel.core.tensors import untraced
from ukernel.interop.calls import Call
from ukernel.registry.cases import Case, StatedAccuracy
from ukernel.registry.implementations import Condition, Prepare
from ukernel.registry.policy import current_policy
from ukernel.registry.selectable import Recipe, Selectable, catalogued
from ukernel.registry.selection import Explanation, Selection
from ukernel.runtime.dispatch.generated import Arguments, Function, fitted
from ukernel.runtime.dispatch.routing import Route, Router
from ukernel.selectors.base import Selector
from ukernel.selectors.predicates import admitting

P = ParamSpec("P")
R = TypeVar("R")
_Rest = ParamSpec("_Rest")

_Cases: TypeAlias = Iterable[Case] | Callable[[], Iterable[Case]]
#: The function, and the arguments of its `_configure`.
_Configuration: TypeAlias = "tuple[Dispatched[..., Any], Arguments, str | None, tuple[object, ...]]"

# From these, `inspect` tells a coroutine function or a generator function.
_FUNCTION_ATTRIBUTES = ("__code__", "__defaults__", "__kwdefaults__")


@dataclass(frozen=True, eq=False, repr=False)
class DispatchedKernel(Generic[P, R]):
    """One implementation of a dispatched function. `run` refuses what its `when` excludes.

    It pickles as its description, and selects again where it is loaded.
    """

    name: str
    backend: str
    problem: Call
    run: Callable[P, R]

    def __reduce__(self) -> tuple[object, ...]:
        return Dispatched._configure, cast(_Run, self.run).configuration

    def __repr__(self) -> str:
        return f"<Kernel {self.name} ({self.backend}) for {self.problem}>"


class Dispatched(Selectable, Generic[P, R]):
    """A function whose calls go to the first implementation that matches. Its body is the last.

    `validate`, `configure` and `explain` take the function's arguments, with a `TensorInfo` for
    any array. They and calls also take `kernel="name"` to pin an implementation, and `explain`
    takes `cpu=`, unless the function has such an argument itself.
    """

    if TYPE_CHECKING:

        def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> R: ...

    else:
        __slots__ = ("__call__",)  # each has its own, which Python reaches with no frame between

    def __init__(
        self,
        name: str,
        function: Callable[P, R],
        accuracy: StatedAccuracy | None = None,
        cases: _Cases | None = None,
        new: Mapping[str, Condition] | None = None,
        opt_in: bool = False,
    ) -> None:
        self.operand_names = None  # while `new` is checked
        super().__init__(name, function, new=new)
        self.operand_names = self.argument_names
        self.python_signature = inspect.signature(function)
        self.accuracy, self.opt_in = accuracy, opt_in
        self.cases = cases if cases is None or callable(cases) else list(cases).copy
        for attribute in _FUNCTION_ATTRIBUTES:
            if hasattr(function, attribute):
                setattr(self, attribute, getattr(function, attribute))
        self.router = Router(self, self.python_signature, self._is_our_keyword("kernel"))

    @staticmethod
    def of(function: Callable[..., object]) -> "Dispatched[..., Any]":
        """A dispatched function that has `@overload`s, typed so that its methods can be used.

        Type checkers see only the overloads of such a function, and none of its attributes. So
        write `@uk.Dispatched.of(function).implementation(...)`.
        """
        if not isinstance(function, Dispatched):
            raise RegistrationError(f"wanted a function under @uk.dispatch; given {function!r}")
        return function

    @untraced
    def validate(self, /, *args: object, **kwargs: object) -> Status:
        """Whether `configure` would succeed, and if not, why. Nothing is called."""
        try:
            return self._selection(args, kwargs).status()
        except ValidationError as error:
            return Status(str(error))

    @untraced
    def explain(self, /, *args: object, **kwargs: object) -> Explanation:
        """Every implementation's verdict and reason, for this machine or for `cpu`."""
        try:
            return self.explained(self._selection(args, kwargs, self._pop_ours("cpu", kwargs)))
        except ValidationError as error:
            return Explanation(self.name, None, reason=str(error))

    def configure(self, /, *args: object, **kwargs: object) -> DispatchedKernel[P, R]:
        """Choose an implementation now, for `run` to call whatever the policy is by then."""
        return self._configure_bound((), *args, **kwargs)

    def problem(self, /, *args: object, **kwargs: object) -> Call:
        """What selectors see of these arguments."""
        cpu = current_policy().cpu(self._pop_ours("cpu", kwargs))
        return self.router.problem(self.router.described(args, kwargs), cpu)

    def pinned(self, kernel: str) -> Callable[P, R]:
        """The function with one implementation only. It refuses what that does not take."""
        return self.router.pinned(kernel)

    @overload
    def __get__(self, instance: None, owner: type | None = None) -> Self: ...
    @overload
    def __get__(
        self: "Dispatched[Concatenate[Any, _Rest], R]", instance: object, owner: type | None = None
    ) -> "Dispatched[_Rest, R]": ...
    def __get__(self, instance: object, owner: type | None = None) -> object:
        return self if instance is None else _Method(self, instance)

    def __repr__(self) -> str:
        return f"<dispatched function {self.name}{self.python_signature}>"

    def selectors_for(self, when: Selector) -> Callable[[Selector], Selector]:
        """Selectors fail for an input that is not a plain array, unless `when` asks for it."""
        return admitting(when)

    def _rebuilding(self) -> Recipe:
        options = self.accuracy, self.cases, self.new, self.opt_in
        return Dispatched, (self.name, self._function, *options)

    def _prepare_from(self, function: Function) -> Prepare:
        try:
            fitted(function, self.python_signature, hidden=self.new)
        except TypeError:
            try:
                fitted(function, self.python_signature, hidden=())  # it may take what is new
            except TypeError as error:
                raise RegistrationError(f"to implement {self.name}, {error}") from None
        return lambda problem: function

    def _is_our_keyword(self, keyword: str) -> bool:
        return self.argument_names is not None and keyword not in self.argument_names

    def _pop_ours(self, keyword: str, kwargs: Arguments) -> Any:
        """Take one of ukernel's keywords out of `kwargs`, unless it is the function's own."""
        return kwargs.pop(keyword, None) if self._is_our_keyword(keyword) else None

    def _selection(
        self, args: tuple[object, ...], kwargs: Arguments, board: Cpu | None = None
    ) -> Selection:
        policy, pin = current_policy(), self._pop_ours("kernel", kwargs)
        problem = self.router.problem(self.router.described(args, kwargs), policy.cpu(board))
        return self.select(problem, policy, pin)

    @untraced
    def _configure_bound(
        self, bound: tuple[object, ...], /, *args: object, **kwargs: object
    ) -> DispatchedKernel[P, R]:
        """`bound` has the first arguments of every run, which is to say a method's instance."""
        pin = self._pop_ours("kernel", kwargs)
        return self._configure(self.router.described((*bound, *args), kwargs), pin, bound)

    def _configure(
        self, described: Arguments, pin: str | None, bound: tuple[object, ...]
    ) -> DispatchedKernel[P, R]:
        policy, router = current_policy(), self.router
        problem = router.problem(described, policy.cpu())
        selection = router.select_and_prepare(problem, policy, Route(pin))
        run = _Run(router.kernel_caller(selection, policy, pin), *bound)
        run.configuration = self, described, pin, bound
        chosen = selection.chosen()
        return DispatchedKernel(chosen.name, chosen.backend, problem, run)


class _Run(functools.partial[Any]):
    """A kernel's `run`. Unlike the generated function inside, it can be pickled."""

    configuration: _Configuration

    def __reduce__(self) -> tuple[object, ...]:
        return _run_of, (self.configuration,)


def _run_of(configuration: _Configuration) -> Function:
    function, described, pin, bound = configuration
    return function._configure(described, pin, bound).run


class _Method(functools.partial[Any]):
    """A dispatched function, bound to an instance."""

    __doc__ = property(lambda self: self.func.__doc__)

    def __getattr__(self, name: str) -> object:
        function = Dispatched.of(self.func)
        if name == "configure":
            return functools.partial(function._configure_bound, self.args)
        if name in ("validate", "explain", "problem"):
            return functools.partial(getattr(function, name), *self.args)
        if name == "pinned":
            return lambda kernel: functools.partial(function.pinned(kernel), *self.args)
        if name in ("__wrapped__", *_FUNCTION_ATTRIBUTES):  # `inspect.signature` would show `self`
            raise AttributeError(name)
        return getattr(function, name)


@overload
def dispatch(name: Callable[P, R], /) -> Dispatched[P, R]: ...
@overload
def dispatch(
    name: str | None = None,
    *,
    accuracy: StatedAccuracy | None = None,
    cases: _Cases | None = None,
    new: Mapping[str, Condition] | None = None,
    opt_in: bool = False,
) -> Callable[[Callable[P, R]], Dispatched[P, R]]: ...
def dispatch(
    name: Function | str | None = None,
    *,
    accuracy: StatedAccuracy | None = None,
    cases: _Cases | None = None,
    new: Mapping[str, Condition] | None = None,
    opt_in: bool = False,
) -> object:
    """Let the decorated function have other implementations, chosen by its arguments.

    Add them with its `implementation` method. Arguments, results and exceptions pass through
    untouched, but an implementation that returns `NotImplemented` passes the call to the next.

    Args:
        name: For backends, the report and the command line. The default is `module.qualname`.
        accuracy: How close the conformance kit requires an implementation to come to the body.
        cases: Calls for the conformance kit and the tuner.
        new: By name, a selector for what is offered only to implementations that `takes` it.
        opt_in: Installed backends serve this function only when the program enables them.
    """

    def decorate(function: Function) -> Dispatched[..., Any]:
        if not inspect.isroutine(function) and not hasattr(function, "__wrapped__"):
            raise RegistrationError(f"uk.dispatch takes a function; given {function!r}")
        if isinstance(function, staticmethod | classmethod):
            raise RegistrationError(f"put @{type(function).__name__} above @uk.dispatch")
        try:
            inspect.signature(function)
        except ValueError:
            raise RegistrationError(f"{function!r} has no signature; wrap it in a def") from None
        path = name if isinstance(name, str) else f"{function.__module__}.{function.__qualname__}"
        return catalogued(Dispatched(path, function, accuracy, cases, new, bool(opt_in)))

    if name is None or (isinstance(name, str) and name):
        return decorate
    return decorate(cast(Function, name))
