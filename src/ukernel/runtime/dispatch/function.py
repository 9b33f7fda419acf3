"""`uk.dispatch`: rows for a function as it is, whatever it takes and returns."""

import functools
import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Concatenate, Generic, ParamSpec, Self, TypeVar, overload

import numpy as np

from ukernel.core.cpu import Cpu
from ukernel.core.errors import RegistrationError, Status, ValidationError
from ukernel.core.problem import Problem
from ukernel.core.tensor_info import TensorInfo
from ukernel.core.tensors import untraced
from ukernel.interop.calls import Argument, Call
from ukernel.registry.cases import Accuracy, Case
from ukernel.registry.implementations import Condition, Implementation, Prepare, failure_in_prepare
from ukernel.registry.policy import current_policy
from ukernel.registry.profile.measurements import Measurement
from ukernel.registry.selectable import Selectable, catalogued
from ukernel.registry.selection import Explanation, Selection
from ukernel.runtime import watching
from ukernel.runtime.dispatch.generated import (
    Arguments,
    Choice,
    Function,
    Keys,
    fitted,
    remembering,
    unseen,
)
from ukernel.selectors.base import LAYOUT, NOTHING, PARAMETERS, RANK, SHAPE, STATE, Selector
from ukernel.selectors.predicates import admitting

P = ParamSpec("P")
R = TypeVar("R")
_Rest = ParamSpec("_Rest")

_Cases = Iterable[Case] | Callable[[], Iterable[Case]]
_Accuracy = Accuracy | Callable[[Problem], Accuracy]

# From these, `inspect` tells a coroutine function or a generator function.
_OF_A_FUNCTION = ("__code__", "__defaults__", "__kwdefaults__")


@dataclass(frozen=True, eq=False, repr=False)
class DispatchedKernel(Generic[P, R]):
    """One row of a dispatched function. `run` refuses arguments that the row's `when` excludes.

    It pickles as its description, and selects again where it is loaded.
    """

    name: str
    backend: str
    problem: Call
    run: Callable[P, R]

    def __reduce__(self) -> Any:
        return Dispatched._configure, self.run.recipe  # type: ignore[attr-defined]

    def __repr__(self) -> str:
        return f"<Kernel {self.name} ({self.backend}) for {self.problem}>"


class Dispatched(Selectable, Generic[P, R]):
    """A function whose calls go to the first row that matches. Its own body is the last row.

    `validate`, `configure` and `explain` take the function's arguments, with a `TensorInfo` for
    any array. They and calls also take `kernel="name"` to pin a row, and `explain` takes `cpu=`,
    unless the function has such an argument itself.
    """

    if TYPE_CHECKING:

        def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> R: ...

    else:
        __slots__ = ("__call__",)  # each has its own, which Python reaches with no frame between

    def __init__(
        self,
        name: str,
        function: Callable[P, R],
        accuracy: _Accuracy | None = None,
        cases: _Cases | None = None,
        new: Mapping[str, Condition] | None = None,
    ) -> None:
        self.operand_names = None
        super().__init__(name, function, new=new)
        self.operand_names = self.argument_names
        self.python_signature = inspect.signature(function)
        self.accuracy = accuracy
        self.cases = cases if cases is None or callable(cases) else list(cases).copy
        self._arguments = list(self.python_signature.parameters.values())
        defaults = {a.name: a.default for a in self._arguments if a.default is not a.empty}
        self._settings = {name for name, default in defaults.items() if default is not None}
        for each in filter(functools.partial(hasattr, function), _OF_A_FUNCTION):
            setattr(self, each, getattr(function, each))
        self._prepared: dict[tuple[Any, ...], Function] = {}
        self._pins: dict[str, Function] = {}
        self._use(self._first_call)

    @untraced
    def validate(self, /, *args: Any, **kwargs: Any) -> Status:
        """Whether `configure` would succeed, and if not, why. Nothing is called."""
        try:
            return Status(self._selection(args, kwargs).refusal())
        except ValidationError as error:
            return Status(str(error))

    @untraced
    def explain(self, /, *args: Any, **kwargs: Any) -> Explanation:
        """Every row's verdict and reason, for this machine or for `cpu`."""
        try:
            return self.explained(self._selection(args, kwargs, self._ours("cpu", kwargs)))
        except ValidationError as error:
            return Explanation(self.name, None, reason=str(error))

    def configure(self, /, *args: Any, **kwargs: Any) -> DispatchedKernel[P, R]:
        """Choose a row now, for `run` to call whatever the policy is by then."""
        return self._configure_bound((), *args, **kwargs)

    def problem(self, /, *args: Any, **kwargs: Any) -> Call:
        """What selectors see of these arguments."""
        cpu = current_policy().cpu(self._ours("cpu", kwargs))
        return self._problem(self._described(args, kwargs), cpu)

    def pinned(self, kernel: str) -> Callable[P, R]:
        """The function with one row only. It refuses arguments that the row does not take."""
        return functools.partial(self._call_pinned, kernel)

    @overload
    def __get__(self, instance: None, owner: type | None = None) -> Self: ...
    @overload
    def __get__(
        self: "Dispatched[Concatenate[Any, _Rest], R]", instance: object, owner: type | None = None
    ) -> "Dispatched[_Rest, R]": ...
    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else _Method(self, instance)

    def __repr__(self) -> str:
        return f"<dispatched function {self.name}{self.python_signature}>"

    def selectors_for(self, when: Selector) -> Callable[[Selector], Selector]:
        """Its selectors pass over what is not an array, unless the row asks for it."""
        return admitting(when)

    def _rebuilding(self) -> Any:
        return Dispatched, (self.name, self._function, self.accuracy, self.cases, self.new)

    def _prepare_from(self, function: Function) -> Prepare:
        try:
            fitted(function, self.python_signature, hidden=self.new)
        except TypeError:
            try:
                fitted(function, self.python_signature, hidden=())  # it may take what is new
            except TypeError as error:
                raise RegistrationError(
                    f"a row of {self.name} must take {self.python_signature}; "
                    f"{getattr(function, '__name__', function)} does not: {error}"
                ) from None
        return lambda problem: function

    def _is_free(self, keyword: str) -> bool:
        return self.argument_names is not None and keyword not in self.argument_names

    def _ours(self, keyword: str, kwargs: dict[str, Any]) -> Any:
        """Take one of ukernel's keywords out of `kwargs`, unless it is the function's own."""
        return kwargs.pop(keyword, None) if self._is_free(keyword) else None

    def _described(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        """The arguments by name, with descriptions in place of arrays and `TensorInfo`s."""
        try:
            bound = self.python_signature.bind(*args, **kwargs)
        except TypeError as error:
            raise ValidationError(f"{self.name}: {error}") from None
        bound.apply_defaults()
        return {
            name: Argument(name, np.ndarray, value.shape, value.dtype, value.contiguous)
            if isinstance(value, TensorInfo)
            else Argument.reading(name, value) or value
            for name, value in self._spread(bound.arguments).items()
        }

    def _spread(self, arguments: Mapping[str, Any]) -> dict[str, Any]:
        """With each of `*args` and `**kwargs` under a name of its own."""
        spread: dict[str, Any] = {}
        for argument in self._arguments:
            name, value = argument.name, arguments[argument.name]
            if argument.kind is argument.VAR_POSITIONAL:
                spread |= {f"{name}[{place}]": item for place, item in enumerate(value)}
            elif argument.kind is argument.VAR_KEYWORD:
                spread |= {f"**{key}" if key in spread else key: value[key] for key in value}
            else:
                spread[name] = value
        return spread

    def _problem(self, arguments: Mapping[str, Any], cpu: Cpu) -> Call:
        return Call.of(self.name, arguments, self._settings, cpu)

    def _selection(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], board: Cpu | None = None
    ) -> Selection:
        policy, pin = current_policy(), self._ours("kernel", kwargs)
        problem = self._problem(self._described(args, kwargs), policy.cpu(board))
        return self.select(problem, policy, pin)

    @untraced
    def _configure_bound(
        self, bound: tuple[Any, ...], /, *args: Any, **kwargs: Any
    ) -> DispatchedKernel[P, R]:
        """`bound` are the first arguments of every run: a method's instance."""
        pin = self._ours("kernel", kwargs)
        return self._configure(self._described((*bound, *args), kwargs), pin, bound)

    def _configure(
        self, described: dict[str, Any], pin: str | None, bound: tuple[Any, ...]
    ) -> DispatchedKernel[P, R]:
        policy = current_policy()
        problem = self._problem(described, policy.cpu())
        selection = self.select(problem, policy, pin)
        implementation = selection.chosen()
        self._function_of(implementation, problem)
        selection.log()

        def choose(arguments: Arguments) -> Choice:
            call = self._problem(self._spread(arguments), problem.cpu)
            return self._choice(
                Selection(call, [implementation], policy, None, self.new), call, selection
            )

        call = remembering(
            self.__name__,
            self.python_signature,
            self._keys([implementation]),
            choose,
            follows_policy=False,
        )
        run = _Run(call, *bound)
        run.recipe = self, described, pin, bound
        return DispatchedKernel(implementation.name, implementation.backend, problem, run)

    def _use(self, call: Function) -> None:
        setattr(self, "__call__", call)  # noqa: B010  # type checkers take it for a method

    @unseen
    def _first_call(self, /, *args: Any, **kwargs: Any) -> Any:
        """Code is written on first use, when the rows are known."""
        self._use(self._caller(None))
        return self(*args, **kwargs)

    @unseen
    def _call_pinned(self, pin: str, /, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(pin, str):
            raise ValidationError(f"{self.name}: kernel must be a row's name; given {pin!r}")
        call = self._pins.get(pin) or self._pins.setdefault(pin, self._caller(pin))
        return call(*args, **kwargs)

    @untraced
    def _caller(self, pin: str | None) -> Function:
        """A function that chooses among the present rows. It retires itself when they change.

        So it does when the profile changes, since that too decides what its keys must hold.
        """
        implementations, measured = set(self.implementations()), self.measurements()

        def choose(arguments: Arguments) -> Choice:
            policy = current_policy()
            problem = self._problem(self._spread(arguments), policy.cpu())
            selection = self.select(problem, policy, pin)
            selection.log()
            if (
                implementations == set(self.implementations(policy))
                and measured == self.measurements()
            ):
                return self._choice(selection, problem, selection)
            self._prepared, self._pins = {}, {}
            self._use(self._first_call)
            return self._choice(selection, problem, selection)._replace(stands=_never)

        return remembering(
            self.__name__,
            self.python_signature,
            self._keys(implementations, measured if pin is None else ()),
            choose,
            follows_policy=True,
            pinned=self.pinned if pin is None and self._is_free("kernel") else None,
        )

    def _choice(self, selection: Selection, problem: Call, among_all: Selection) -> Choice:
        """`among_all` is the selection in which the row had rivals, and so knows why it won."""
        label = watching.Label(among_all, of_any_size=True)
        with watching.compiling(label):
            function, recheck = self._function_of(selection.chosen(), problem), selection.recheck
        if watching.is_on:
            function = functools.partial(_timed, label, function)
        if selection.turns_on(_is_beyond_keys):
            return Choice(function, _never)
        if recheck is None:
            return Choice(function, None)
        cpu = problem.cpu
        return Choice(function, lambda given: recheck(self._problem(self._spread(given), cpu)))

    def _keys(
        self, implementations: Iterable[Implementation], measured: Sequence[Measurement] = ()
    ) -> Keys:
        selectors, also = list(self.new.values()), NOTHING
        for implementation in implementations:
            selectors += (
                [implementation.when]
                if implementation.prefer is None
                else [implementation.when, implementation.prefer]
            )
            also |= NOTHING if implementation.any_size else RANK  # which its `prepare` is told
        return Keys(selectors, also, measured)

    def _function_of(self, implementation: Implementation, problem: Call) -> Function:
        """What the row's `prepare` returns. That serves many calls, so it sees what they share."""
        key = (
            implementation,
            problem.cpu,
            *[(x.name, x.kind, x.dtype_name, x.ndim) for x in problem.inputs],
        )
        if (function := self._prepared.get(key)) is not None:
            return function
        simple = [condition for condition in implementation.conditions if not condition.parts]
        fixed = _Fixed(pair for condition in simple for pair in condition.values)
        contiguous = any(part.reads == LAYOUT and part.operand is None for part in simple)
        try:
            function = implementation.prepare(problem.of_any_size(fixed, contiguous))
            if not callable(function):
                raise TypeError(f"it returned {function!r}, not a function")
            function = fitted(
                function, self.python_signature, hidden=self.new.keys() - implementation.takes
            )
        except Exception as error:
            raise failure_in_prepare(implementation, problem, error) from error
        self._prepared[key] = function
        return function


class _Run(functools.partial[Any]):
    """A kernel's `run`. Unlike the generated function inside, it can be pickled."""

    recipe: tuple[Any, ...]

    def __reduce__(self) -> Any:
        return _run_of, self.recipe


def _run_of(function: Dispatched[..., Any], *recipe: Any) -> Function:
    return function._configure(*recipe).run


class _Fixed(dict[str, Any]):
    """The parameters that a row's `when` fixes."""

    def __missing__(self, name: str) -> Any:
        raise LookupError(
            f"{name} may differ from call to call, so read it in the function that prepare returns"
        )

    def get(self, name: str, default: Any = None) -> Any:
        return self[name]  # a default would be taken for the value


class _Method(functools.partial[Any]):
    """A dispatched function, bound to an instance."""

    __doc__ = property(lambda self: self.func.__doc__)

    def __getattr__(self, name: str) -> Any:
        if name == "configure":
            return functools.partial(self.func._configure_bound, self.args)  # type: ignore[attr-defined]
        if name in ("validate", "explain", "problem"):
            return functools.partial(getattr(self.func, name), *self.args)
        if name == "pinned":
            return lambda kernel: functools.partial(self.func.pinned(kernel), *self.args)  # type: ignore[attr-defined]
        if name in ("__wrapped__", *_OF_A_FUNCTION):  # `inspect.signature` would show `self`
            raise AttributeError(name)
        return getattr(self.func, name)


@unseen
def _timed(label: watching.Label, function: Function, /, *args: Any, **kwargs: Any) -> Any:
    started = watching.clock()
    try:
        return function(*args, **kwargs)
    finally:
        watching.note(label, started)


def _is_beyond_keys(selector: Selector) -> bool:
    """Whether a selector reads what no key holds, and is not a predicate, which is asked anyway."""
    return any(
        part.reads & (SHAPE | PARAMETERS) and not part.reads >= STATE
        for part in selector.conditions
    )


def _never(arguments: Arguments) -> bool:
    return False


@overload
def dispatch(name: Callable[P, R], /) -> Dispatched[P, R]: ...
@overload
def dispatch(
    name: str | None = None,
    *,
    accuracy: _Accuracy | None = None,
    cases: _Cases | None = None,
    new: Mapping[str, Condition] | None = None,
) -> Callable[[Callable[P, R]], Dispatched[P, R]]: ...
def dispatch(
    name: Any = None,
    *,
    accuracy: _Accuracy | None = None,
    cases: _Cases | None = None,
    new: Mapping[str, Condition] | None = None,
) -> Any:
    """Let the decorated function have other implementations, chosen by its arguments.

    Add them with its `implementation` method. Arguments, results and exceptions pass through
    untouched. Its name is `module.qualname`, unless one is given. `accuracy` and `cases` are for
    the conformance kit. `new` marks what is offered only to the rows that say they take it.
    """

    def decorate(function: Any, name: str | None = name) -> Any:
        if not inspect.isroutine(function) and not hasattr(function, "__wrapped__"):
            raise RegistrationError(f"uk.dispatch takes a function; given {function!r}")
        if isinstance(function, staticmethod | classmethod):
            raise RegistrationError(f"put @{type(function).__name__} above @uk.dispatch")
        try:
            inspect.signature(function)
        except ValueError:
            raise RegistrationError(f"{function!r} has no signature; wrap it in a def") from None
        path = f"{function.__module__}.{function.__qualname__}"
        return catalogued(Dispatched(name or path, function, accuracy, cases, new))

    if name is None or (isinstance(name, str) and name):
        return decorate
    return decorate(name, None)
