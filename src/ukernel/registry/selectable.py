"""What operators and dispatched functions share: a table, selection, pickling and the catalogue."""

import contextlib
import functools
import inspect
import os
import sys
import weakref
from collections.abc import Callable, Collection, Iterator, Mapping
from types import FunctionType, MappingProxyType
from typing import Any, Self, TypeAlias, TypeVar, Unpack, overload

from ukernel.core.cpu import Cpu
from ukernel.core.errors import RegistrationError, ValidationError
from ukernel.core.problem import Problem
from ukernel.host.detection import host_cpu
from ukernel.process.lock import BUILD_LOCK, imported
from ukernel.registry.failures import why_set_aside
from ukernel.registry.implementations import (
    REFERENCE,
    Condition,
    Implementation,
    ImplementationOptions,
    Prepare,
    checked,
)
from ukernel.registry.policy import Policy, current_policy
from ukernel.registry.profile.current import Findings, current_profile
from ukernel.registry.profile.measurements import Evidence, Measurement
from ukernel.registry.selection import Explanation, Selection, in_order
from ukernel.registry.table import TABLE
from ukernel.selectors import Selector, always

_Function = TypeVar("_Function", bound=Callable[..., object])
_Selectable = TypeVar("_Selectable", bound="Selectable")
#: A function that makes a `Selectable` again in another process, and its arguments.
Recipe: TypeAlias = tuple[Callable[..., "Selectable"], tuple[object, ...]]

# The values are `Operator`s and `Dispatched`s, which are defined in the layer below.
_catalogue: dict[str, Any] = {}
_alive: "weakref.WeakValueDictionary[bytes, Selectable]" = weakref.WeakValueDictionary()
_observer: "Callable[[Selectable, Problem], None] | None" = None


class Selectable:
    """A function that has a table of implementations, and picks among them.

    Each instance has its own table. What is added to a subclass with a `name` serves all of them.
    """

    name: str
    #: The features that an implementation is offered only if it names them in `takes`.
    new: Mapping[str, Selector] = MappingProxyType({})
    #: The names that `param` and `operand=` may use; `None` admits any.
    argument_names: Collection[str] | None = None
    operand_names: Collection[str] | None = ("out",)
    elementwise = False
    #: Whether installed backends serve it only when they are enabled.
    opt_in = False
    #: Whether it gets the implementations that backends add to its name.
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
        """`reference` is the reference's `prepare`, if that is not simply made from `function`."""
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
        self._profiled: tuple[object, Findings] = None, Findings()
        self._token = os.urandom(16)  # by which a forked process knows its own copy
        _alive[self._token] = self

    @property
    def home(self) -> str:
        """The module by which `Registry.on_first_use` knows this."""
        return self.__module__

    def implementations(self, policy: Policy | None = None) -> list[Implementation]:
        """The table, in the order in which it is tried. It lacks backends that are left out."""
        policy = policy or current_policy()
        TABLE.load(policy.admits)
        ordered_for, ordered = self._ordered
        while ordered_for != (key := (TABLE.version, policy.backends)):  # completing may change it
            TABLE.complete(self, self.name if self.answers_to_its_name else None)
            with BUILD_LOCK:
                holders = (self, *type(self).mro())
                tables = [vars(holder).get("own_implementations", {}) for holder in holders]
                added = [each for table in tables for each in table.values()]
            ordered = in_order([*added, self._reference], policy.backends)
            self._ordered = ordered_for, ordered = key, ordered
        return ordered

    def selectors_for(self, when: Selector) -> Callable[[Selector], Selector] | None:
        """A function that adapts an implementation's selectors to this kind of operator, if any."""
        return None

    def core_sizes(self, problem: Problem) -> tuple[int | None, ...]:
        """The sizes of the inputs' dimensions that are not a batch, as far as that is known."""
        return ()

    def measurements(self) -> tuple[Measurement, ...]:
        """The profile's times for the present implementations."""
        return self._findings().measurements

    def select(
        self,
        problem: Problem,
        policy: Policy,
        pin: str | None = None,
        declined: Collection[Implementation] = (),
    ) -> Selection:
        """Choose an implementation that has not `declined`, or try only the one named by `pin`."""
        if pin is not None:
            self.require_a_name(pin)
        implementations, findings = self.implementations(policy), self._findings()
        return Selection(
            problem,
            implementations,
            policy,
            pin,
            self.new,
            Evidence.among(findings.measurements, problem, self, policy.threads),
            failed_tuning=_failed_tuning(findings, problem.cpu, policy),
            declined=declined,
            observer=functools.partial(_observer, self) if _observer and pin is None else None,
        )

    def inlinable(self, problem: Problem) -> list[Implementation]:
        """The implementations whose bodies may be built into another kernel, the best first.

        They are those that could be chosen for the problem under the current policy.
        """
        policy = current_policy()
        implementations = self.implementations(policy)
        failed = _failed_tuning(self._findings(), problem.cpu, policy)
        usable = [
            each
            for each in implementations
            if not (policy.objection(each) or each in failed or why_set_aside(each, problem))
            and self.offers(each, problem)
        ]
        return sorted(usable, key=lambda each: not each.is_preferred(problem))

    def explained(self, selection: Selection) -> Explanation:
        """What `explain` says of a selection."""
        return selection.explanation(TABLE.left_out())

    def offers(self, implementation: Implementation, problem: Problem) -> bool:
        """Whether an implementation may be given this problem, whatever the policy."""
        untaken = [is_new for name, is_new in self.new.items() if name not in implementation.takes]
        return implementation.when(problem) and all(
            is_new.test(problem) is False for is_new in untaken
        )

    def register(
        self,
        name: str,
        *,
        when: Condition | None = None,
        any_size: bool = False,
        **options: Unpack[ImplementationOptions],
    ) -> Callable[[_Function], _Function]:
        """Add the decorated `prepare` as an implementation, with the backend `local`.

        The options are those of `Registry.add`.
        """

        def decorate(prepare: _Function) -> _Function:
            TABLE.local.add(self, name, prepare=prepare, when=when, any_size=any_size, **options)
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
        **options: Unpack[ImplementationOptions],
    ) -> Callable[[_Function], _Function]: ...
    def implementation(
        self,
        name: Any = None,
        *,
        when: Condition | None = None,
        **options: Unpack[ImplementationOptions],
    ) -> object:
        """Add the decorated function as an implementation, under its own name or `name`.

        The function is like the reference: it takes the same arguments, and returns its result.
        The options are those of `Registry.add`, but for `any_size`, which always holds.
        """
        if isinstance(name, Selector):
            raise RegistrationError(f"write implementation(when=...); given {name!r} as the name")

        def decorate(function: _Function, name: str | None = name) -> _Function:
            if not callable(function):
                raise RegistrationError(f"wanted a function to implement it; given {function!r}")
            if name is None and not getattr(function, "__name__", "").isidentifier():
                raise RegistrationError(f'{function!r} needs a name: write implementation("name")')
            name = function.__name__ if name is None else name
            made = self._prepare_from(function)
            prepare = functools.wraps(function, updated=())(lambda problem: made(problem))
            self.register(name, when=when, any_size=True, **options)(prepare)
            return function

        return decorate(name, None) if callable(name) else decorate

    def require_a_name(self, pin: object) -> None:
        """Refuse a `kernel=` that is not a string."""
        if not isinstance(pin, str):
            raise ValidationError(
                f"{self.name}: kernel must be an implementation's name; given {pin!r}"
            )

    def as_key(self) -> object:
        """Its part of a cache's key, where it is another operator's parameter."""
        return self

    def __get__(self, instance: object, owner: type | None = None) -> Self:
        """Nothing is bound. Having this makes `inspect`, Sphinx and doctest see a function."""
        return self

    def __reduce__(self) -> str | tuple[object, ...]:
        """It is pickled by name if a worker can import it, and otherwise as its bare function."""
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
        """The `prepare` of an implementation that calls a function like the reference."""
        raise NotImplementedError

    def _rebuilding(self) -> Recipe:
        """How to make this again, with only its reference, and outside the catalogue."""
        raise NotImplementedError

    def _findings(self) -> Findings:
        version, findings = self._profiled
        if version != (current := TABLE.version):
            profile, findings = current_profile(), Findings()
            if profile.measurements:
                findings = profile.about(self.name, self.__module__, self.implementations())
            self._profiled = current, findings
        return findings


def _failed_tuning(findings: Findings, cpu: Cpu, policy: Policy) -> list[Implementation]:
    """The implementations that the profile bars. Disabling a feature does not make another CPU."""
    if not findings.suspects:
        return []
    return findings.failed_on([cpu, host_cpu()] if cpu == policy.cpu() else [cpu])


@contextlib.contextmanager
def observing(observer: Callable[[Selectable, Problem], None]) -> Iterator[None]:
    """Show `observer` the problem of every unpinned call and `configure`, in all threads.

    No cache hides a call from it, so calls are slower meanwhile.
    """
    global _observer
    earlier, _observer = _observer, observer
    try:
        TABLE.note_a_change()
        yield
    finally:
        _observer = earlier
        TABLE.note_a_change()


def catalogued(new: _Selectable) -> _Selectable:
    """List an operator under its name.

    A definition that is run again replaces the earlier one. Any operator may also take the name of
    a built-in one, or else each new built-in operator would break some program.
    """
    # A name with no dot is ukernel's to give, so a backend that adds to one means the built-in.
    new.answers_to_its_name = is_our_own(new) or "." in new.name
    old = _catalogue.get(new.name)
    if old is not None and is_our_own(new):
        return new
    if old is not None and not is_our_own(old) and _origin(old) != _origin(new):
        raise RegistrationError(f"duplicate name: {_origin(old)} is already {new.name!r}")
    _catalogue[new.name] = new
    return new


def operators() -> dict[str, Any]:
    """Every operator and dispatched function by name, those of the policy's backends included."""
    imported("ukernel.ops")
    TABLE.load(current_policy().admits)
    return dict(_catalogue)


def waiting_implementations() -> list[Implementation]:
    """The implementations that were added to a name which no operator has yet."""
    known = operators()
    return [each for each in TABLE.by_name() if each.operator not in known]


def is_our_own(operator: Selectable) -> bool:
    """Whether ukernel itself defines this."""
    return operator.__module__.startswith("ukernel.")


def _origin(operator: Selectable) -> str:
    return f"{operator.__module__}.{getattr(operator, '__qualname__', operator.name)}"


def _at(module: str, path: str) -> object:
    found: object = sys.modules.get(module)
    for name in path.split("."):
        found = getattr(found, name, None)
    return found


def _from_a_script(function: FunctionType, path: str, token: bytes) -> Selectable:
    """Unpickle an operator that a script defined, which this process may or may not have run."""
    here = _at("__main__", path)
    if isinstance(here, Selectable):
        if here._function is function:
            return here
        if getattr(here._function, "__code__", None) == function.__code__:
            token = here._token  # this worker has run the same script
    rebuild, arguments = vars(function)["_ukernel_recipe"]
    return _rebuilt(rebuild, arguments, token)


def _rebuilt(
    rebuild: Callable[..., Selectable], arguments: tuple[object, ...], token: bytes
) -> Selectable:
    """Unpickle an operator. It shares the table of any twin that was inherited or imported."""
    copy = rebuild(*arguments)
    twin, namesake = _alive.get(token), _catalogue.get(copy.name)
    if twin is not None and twin._function is copy._function:
        return twin
    if twin is None and namesake is not None and namesake._function is copy._function:
        twin = namesake
    if twin is not None:
        copy.own_implementations = twin.own_implementations
    return copy
