"""What operators and dispatched functions share: rows, selection, pickling and the catalogue."""

import contextlib
import functools
import importlib
import inspect
import os
import sys
import weakref
from collections.abc import Callable, Collection, Iterable, Mapping
from types import MappingProxyType
from typing import Any, Self, TypeVar, overload

from ukernel.core.errors import RegistrationError, ValidationError
from ukernel.core.problem import Problem
from ukernel.process.lock import BUILD_LOCK
from ukernel.registry.implementations import REFERENCE, Condition, Implementation, Prepare, checked
from ukernel.registry.policy import Policy, current_policy
from ukernel.registry.profile.current import current_profile
from ukernel.registry.profile.measurements import Evidence, Measurement
from ukernel.registry.selection import Explanation, Selection, in_order
from ukernel.registry.table import TABLE
from ukernel.selectors import Selector, always

_Function = TypeVar("_Function", bound=Callable[..., Any])
_Selectable = TypeVar("_Selectable", bound="Selectable")

_catalogue: dict[str, Any] = {}
_alive: "weakref.WeakValueDictionary[bytes, Selectable]" = weakref.WeakValueDictionary()


class Selectable:
    """A function that has several implementations, its rows, and picks among them.

    It holds its own rows. Those added to a subclass that has a `name` serve all its instances.
    """

    name: str
    #: What is offered only to the rows that name it in `takes`.
    new: Mapping[str, Selector] = MappingProxyType({})
    #: The names that `param` and `operand=` may use; `None` admits any.
    argument_names: Collection[str] | None = None
    operand_names: Collection[str] | None = ("out",)
    elementwise = False
    #: Whether it gets the rows that backends add to its name.
    answers_to_its_name = False
    own_implementations: dict[str, Implementation]
    __name__: str
    __qualname__: str

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        cls.own_implementations = {}

    def __init__(
        self,
        name: str,
        function: Callable[..., Any],
        reference: Prepare | None = None,
        new: Mapping[str, Condition] | None = None,
    ) -> None:
        """`reference` is the last row's `prepare`, if that is not simply made from `function`."""
        functools.update_wrapper(self, function, updated=())  # type: ignore[arg-type]
        self.name, self.own_implementations, self._function = name, {}, function
        with contextlib.suppress(ValueError):  # a built-in function may have no signature
            arguments = inspect.signature(function).parameters
            if not any(argument.kind is argument.VAR_KEYWORD for argument in arguments.values()):
                self.argument_names = tuple(arguments)
        self.new = {key: checked(condition, self) for key, condition in (new or {}).items()}
        self._reference = Implementation(
            name,
            REFERENCE,
            REFERENCE,
            when=always(),
            prepare=reference or (lambda problem: self._prepare_from(function)(problem)),
            takes=frozenset(self.new),
            any_size=True,
        )
        self._ordered: tuple[object, list[Implementation]] = None, []
        self._measured: tuple[object, tuple[Measurement, ...]] = None, ()
        self._token = os.urandom(16)  # by which a forked process knows its own copy
        _alive[self._token] = self

    @property
    def home(self) -> str:
        """The module by which `Registry.on_first_use` knows this."""
        return self.__module__

    def implementations(self, policy: Policy | None = None) -> list[Implementation]:
        """The rows of the backends that have been let in, as they are tried under the policy."""
        policy = policy or current_policy()
        TABLE.load(policy.admits)
        key, implementations = self._ordered
        if key != (TABLE.version, policy.backends):
            TABLE.complete(self, self.name if self.answers_to_its_name else None)
            with BUILD_LOCK:
                holders = [
                    vars(holder).get("own_implementations", {})
                    for holder in (self, *type(self).mro())
                ]
                added = [implementation for holder in holders for implementation in holder.values()]
                implementations = in_order([*added, self._reference], policy.backends)
                self._ordered = (TABLE.version, policy.backends), implementations
        return implementations

    def selectors_for(self, when: Selector) -> Callable[[Selector], Selector] | None:
        """What makes a row's selectors suit this kind of operator, if they need anything."""
        return None

    def measurements(self) -> tuple[Measurement, ...]:
        """What the profile has on the present rows."""
        version, measured = self._measured
        if version != (current := TABLE.version):
            profile = current_profile()
            measured = (
                profile.about(self.name, self.__module__, self.implementations())
                if profile.measurements
                else ()
            )
            self._measured = current, measured
        return measured

    def select(self, problem: Problem, policy: Policy, pin: str | None = None) -> Selection:
        """Choose a row for a problem, or try only the one named by `pin`."""
        if not (pin is None or isinstance(pin, str)):
            raise ValidationError(f"{self.name}: kernel must be a row's name; given {pin!r}")
        implementations = self.implementations(policy)
        evidence = Evidence.among(self.measurements(), problem, self.elementwise, policy.threads)
        return Selection(problem, implementations, policy, pin, self.new, evidence)

    def explained(self, selection: Selection) -> Explanation:
        """What `explain` says of a selection."""
        return selection.explanation(TABLE.left_out())

    def offers(self, implementation: Implementation, problem: Problem) -> bool:
        """Whether the row may be given this problem, whatever the policy."""
        untaken = [is_new for name, is_new in self.new.items() if name not in implementation.takes]
        return implementation.when(problem) and all(
            is_new.test(problem) is False for is_new in untaken
        )

    def register(
        self,
        name: str,
        *,
        when: Condition | None = None,
        prefer: Condition | None = None,
        priority: int = 0,
        takes: Iterable[str] = (),
        any_size: bool = False,
        cases: Iterable[Any] = (),
    ) -> Callable[[_Function], _Function]:
        """Add the decorated `prepare` as a row, for this program only. Its backend is `local`."""

        def decorate(prepare: _Function) -> _Function:
            TABLE.local.add(
                self,
                name,
                prepare=prepare,
                when=when,
                prefer=prefer,
                priority=priority,
                takes=takes,
                any_size=any_size,
                cases=cases,
            )
            return prepare

        return decorate

    @overload
    def implementation(self, name: _Function, /) -> _Function: ...
    @overload
    def implementation(
        self,
        name: str | None = None,
        *,
        when: Condition | None = None,
        prefer: Condition | None = None,
        priority: int = 0,
        takes: Iterable[str] = (),
        cases: Iterable[Any] = (),
    ) -> Callable[[_Function], _Function]: ...
    def implementation(
        self,
        name: Any = None,
        *,
        when: Condition | None = None,
        prefer: Condition | None = None,
        priority: int = 0,
        takes: Iterable[str] = (),
        cases: Iterable[Any] = (),
    ) -> Any:
        """Add the decorated function as a row, named after it unless there is a `name`.

        The function is like the reference: it takes the same arguments, and returns its result.
        """
        if isinstance(name, Selector):
            raise RegistrationError(f"write implementation(when=...); given {name!r} as the name")

        def decorate(function: _Function, name: str | None = name) -> _Function:
            if not callable(function):
                raise RegistrationError(f"wanted a function to implement it; given {function!r}")
            if name is None and not getattr(function, "__name__", "").isidentifier():
                raise RegistrationError(f'{function!r} needs a name: write implementation("name")')
            made = self._prepare_from(function)
            prepare = functools.wraps(function, updated=())(lambda problem: made(problem))
            add_row = self.register(
                function.__name__ if name is None else name,
                when=when,
                prefer=prefer,
                priority=priority,
                takes=takes,
                any_size=True,
                cases=cases,
            )
            add_row(prepare)
            return function

        return decorate(name, None) if callable(name) else decorate

    def as_key(self) -> object:
        """What stands for this in a cache's key, where it is another operator's parameter."""
        return self

    def __get__(self, instance: object, owner: type | None = None) -> Self:
        """Nothing is bound. Having this makes `inspect`, Sphinx and doctest see a function."""
        return self

    def __reduce__(self) -> Any:
        """By name if a worker can import it. Otherwise as its function, without its rows."""
        module, path = self.__module__, getattr(self, "__qualname__", "")
        if _at(module, path) is not self:
            return _rebuilt, (*self._rebuilding(), self._token)
        if module != "__main__":
            return path
        # pickle looks a script's function up by name. cloudpickle sends its code and attributes.
        self._function.__qualname__ = f"{path}.__wrapped__"
        vars(self._function)["_ukernel_recipe"] = self._rebuilding()
        return _from_a_script, (self._function, path, self._token)

    def _prepare_from(self, function: Callable[..., Any]) -> Prepare:
        """The `prepare` of a row that calls a function like the reference."""
        raise NotImplementedError

    def _rebuilding(self) -> tuple[Callable[..., "Selectable"], tuple[Any, ...]]:
        """A function that makes this again, without rows and unlisted; and its arguments."""
        raise NotImplementedError


def catalogued(new: _Selectable) -> _Selectable:
    """List an operator by name. The same definition, run again, takes the name from the earlier.

    So does any from a built-in operator, or else each new one of those would break some program.
    """
    old = _catalogue.get(new.name)
    # A name with no dot is ukernel's to give, so a row that is added to one means the built-in.
    new.answers_to_its_name = is_our_own(new) or "." in new.name
    if (
        old is not None
        and not (is_our_own(old) or is_our_own(new))
        and _origin(old) != _origin(new)
    ):
        raise RegistrationError(f"duplicate name: {_origin(old)} is already {new.name!r}")
    if old is None or not is_our_own(new):
        _catalogue[new.name] = new
    return new


def operators() -> dict[str, Any]:
    """Every operator and dispatched function by name, those of the policy's backends included."""
    importlib.import_module("ukernel.ops")
    TABLE.load(current_policy().admits)
    return dict(_catalogue)


def waiting_implementations() -> list[Implementation]:
    """Those that were added to a name which nothing has yet."""
    known = operators()
    return [
        implementation for implementation in TABLE.by_name() if implementation.operator not in known
    ]


def is_our_own(operator: Selectable) -> bool:
    """Whether ukernel itself defines this."""
    return operator.__module__.startswith("ukernel.")


def _origin(operator: Selectable) -> str:
    return f"{operator.__module__}.{getattr(operator, '__qualname__', operator.name)}"


def _at(module: str, path: str) -> Any:
    found = sys.modules.get(module)
    for name in path.split("."):
        found = getattr(found, name, None)
    return found


def _from_a_script(function: Any, path: str, token: bytes) -> Selectable:
    here = _at("__main__", path)
    if isinstance(here, Selectable):
        if here._function is function:
            return here
        if getattr(here._function, "__code__", None) == function.__code__:
            token = here._token  # this worker has run the same script
    rebuild, arguments = function._ukernel_recipe
    return _rebuilt(rebuild, arguments, token)


def _rebuilt(
    rebuild: Callable[..., Selectable], arguments: tuple[Any, ...], token: bytes
) -> Selectable:
    """The operator, with the rows of its twin if this process has inherited or imported one."""
    copy = rebuild(*arguments)
    twin, namesake = _alive.get(token), _catalogue.get(copy.name)
    if twin is not None and twin._function is copy._function:
        return twin
    if twin is None and namesake is not None and namesake._function is copy._function:
        twin = namesake
    if twin is not None:
        copy.own_implementations = twin.own_implementations
    return copy
