"""An entry of an operator's table, and the `Registry` through which backends add theirs."""

from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from typing import Any, Protocol, TypeAlias, TypedDict

from ukernel.core.errors import RegistrationError, unknown
from ukernel.core.problem import Problem
from ukernel.core.toolchain import toolchain
from ukernel.registry.cases import Accuracy, Case, StatedAccuracy
from ukernel.selectors import Selector, always
from ukernel.selectors.base import as_selector

#: Each kind of operator has its own subclass of `Problem`, and its own forms for what is returned.
Prepare: TypeAlias = Callable[[Any], Any]
Condition: TypeAlias = Selector | Callable[[Problem], object]

REFERENCE = "reference"
LOCAL = "local"
#: ukernel's own backends, from the slowest to the fastest.
BUILT_IN = (REFERENCE, "portable", "simd")
_NOT_INSTALLED = frozenset({LOCAL, *BUILT_IN})


class ImplementationOptions(TypedDict, total=False):
    """The options of `Registry.add` that the other ways to register pass on as they are."""

    prefer: Condition | None
    priority: int
    takes: Iterable[str]
    cases: Iterable[Case]
    accuracy: StatedAccuracy | None


@dataclass(frozen=True, slots=True, weakref_slot=True, eq=False)
class Implementation:
    """One implementation of an operator, and the conditions under which it is used."""

    operator: str
    name: str
    backend: str
    when: Selector
    prepare: Prepare
    prefer: Selector | None = None
    priority: int = 0
    takes: frozenset[str] = frozenset()
    any_size: bool = False
    #: An operator's implementations that have the same label here give the same bits.
    bits: str = ""
    #: More cases for the conformance kit, besides the operator's own.
    cases: tuple[Case, ...] = ()
    #: The accuracy that it states in place of the operator's.
    accuracy: StatedAccuracy | None = None
    #: Why it runs only when it is pinned or enabled; empty if it needs neither.
    opt_in: str = ""
    #: The module that registered it, if it is `local`.
    registered_in: str = ""
    #: If it is `local`, the installed backend whose own code registered it while that was loading.
    loaded_with: str = ""

    @property
    def conditions(self) -> tuple[Selector, ...]:
        """The parts of `when`, all of which must hold."""
        return self.when.conditions

    @property
    def owner(self) -> str:
        """The backend that answers for it, and by whose name it is enabled."""
        return self.loaded_with or self.backend

    @property
    def is_installed(self) -> bool:
        """Whether it is an installed backend's, and so neither ukernel's nor the program's own."""
        return self.owner not in _NOT_INSTALLED

    def label(self, problem: Problem) -> str:
        """How a message names this implementation when it serves this problem."""
        return f"implementation {self.name!r} of {problem.operator} (backend {self.backend!r})"

    def is_preferred(self, problem: Problem) -> bool:
        """Whether it is worth using. If that depends on an unknown size, it is taken to be."""
        answer = True if self.prefer is None else self.prefer.test(problem)
        return problem.size is None if answer is None else answer

    def accuracy_for(self, problem: Problem) -> Accuracy | None:
        """Its own accuracy on a problem; `None` if it is held to the operator's."""
        return self.accuracy(problem) if callable(self.accuracy) else self.accuracy


class _HasTable(Protocol):
    """What registration needs of a `Selectable`."""

    @property
    def name(self) -> str: ...
    @property
    def new(self) -> Mapping[str, Selector]: ...
    @property
    def argument_names(self) -> Collection[str] | None: ...
    @property
    def operand_names(self) -> Collection[str] | None: ...
    @property
    def own_implementations(self) -> dict[str, Implementation]: ...
    @property
    def home(self) -> str: ...
    @property
    def opt_in(self) -> bool: ...
    def selectors_for(self, when: Selector) -> Callable[[Selector], Selector] | None: ...


#: What holds implementations: an operator, or a class whose table serves all of its instances.
Named: TypeAlias = _HasTable | type[Any]


class Registry:
    """What a backend's `ukernel_register` hook is given, to add its implementations with."""

    def __init__(
        self,
        backend: str,
        accept: Callable[[Named | str, Implementation], None],
        defer: Callable[[Collection[str], Callable[[], None]], None] | None = None,
        changing_targets: Callable[[], AbstractContextManager[None]] = nullcontext,
    ) -> None:
        """`accept` is given each implementation, and `defer` each request of `on_first_use`.

        A target is added inside `with changing_targets()`.
        """
        self.backend = backend
        self._accept = accept
        self._defer = defer or (lambda modules, register: register())
        self._changing_targets = changing_targets

    def on_first_use(self, modules: Collection[str], register: Callable[[], None]) -> None:
        """Call `register()` only when an operator that one of these modules defines is used."""
        self._defer(modules, register)

    def with_same_bits(self) -> "Registry":
        """A registry for implementations that give the same bits wherever several match."""

        def accept(operator: Named | str, implementation: Implementation) -> None:
            self._accept(operator, replace(implementation, bits=implementation.backend))

        return Registry(self.backend, accept, self._defer, self._changing_targets)

    def add_target(self, target: object, *, before: str | None = None) -> None:
        """Compile every built-in vector kernel for one more `vector.Target`.

        It goes ahead of the target named `before`, or of all of its architecture, but stays behind
        any that has a capability that it lacks. Its implementations rank as `simd`'s.
        """
        with self._changing_targets():
            toolchain().add_target(target, before, self.backend)

    def add(
        self,
        operator: Named | str,
        name: str,
        *,
        prepare: Prepare,
        when: Condition | None = None,
        prefer: Condition | None = None,
        priority: int = 0,
        takes: Iterable[str] = (),
        any_size: bool = False,
        cases: Iterable[Case] = (),
        accuracy: StatedAccuracy | None = None,
    ) -> None:
        """Add an implementation to an operator, or to the one that has or will have this name.

        Args:
            prepare: `prepare(problem)` runs at configure, and returns what does the work.
            when: What the implementation can do.
            prefer: When it is worth using.
            priority: Higher ones are tried first. The built-in ones have -100 or less.
            takes: The names that it handles, of those in the operator's `new`.
            any_size: Whether what `prepare` returns serves all sizes alike.
            cases: More problems for the conformance kit.
            accuracy: Its own accuracy, or a function of the problem that gives one. It then runs
                only when it is pinned or enabled.
        """
        is_an_operator = hasattr(operator, "own_implementations") and hasattr(operator, "name")
        is_an_accuracy = isinstance(accuracy, Accuracy | None) or callable(accuracy)
        checks = [
            (is_an_operator or isinstance(operator, str), "an operator or its name", operator),
            (isinstance(name, str) and name, "a string as the implementation's name", name),
            (name != REFERENCE, "a name that is not a duplicate of the reference's", name),
            (callable(prepare), "a function of the problem as prepare", prepare),
            (isinstance(priority, int), "an integer as priority", priority),
            (isinstance(takes, Iterable), "a list of names as takes", takes),
            (isinstance(cases, Iterable), "a list of uk.Case as cases", cases),
            (is_an_accuracy, "a uk.Accuracy, or a function that gives one, as accuracy", accuracy),
        ]
        for holds, wanted, given in checks:
            if not holds:
                raise RegistrationError(f"wanted {wanted}; given {given!r}")
        implementation = Implementation(
            operator if isinstance(operator, str) else operator.name,
            name,
            self.backend,
            when=as_selector(always() if when is None else when),
            prepare=prepare,
            prefer=None if prefer is None else as_selector(prefer),
            priority=priority,
            takes=frozenset([takes] if isinstance(takes, str) else takes),
            any_size=bool(any_size),
            cases=tuple(cases),
            accuracy=accuracy,
            opt_in="" if accuracy is None else "it states its own accuracy",
        )
        if not isinstance(operator, str):
            implementation = fitted_to(operator, implementation)
        self._accept(operator, implementation)


def fitted_to(operator: Named, implementation: Implementation) -> Implementation:
    """Check the names that an implementation uses against its operator's, and adapt it to that."""
    _require_known(operator, "name in takes", implementation.takes, operator.new)
    when = checked(implementation.when, operator)
    prefer = None if implementation.prefer is None else checked(implementation.prefer, operator)
    implementation = with_opt_in_of(operator, implementation)
    if isinstance(operator, type) or (adapt := operator.selectors_for(when)) is None:
        return implementation
    return replace(
        implementation, when=adapt(when), prefer=None if prefer is None else adapt(prefer)
    )


def with_opt_in_of(operator: Named, implementation: Implementation) -> Implementation:
    """The implementation, made opt-in if the operator asks that of installed backends."""
    if operator.opt_in and implementation.is_installed:
        return replace(implementation, opt_in=f"{operator.name} asks for that")
    return implementation


def checked(condition: Condition, operator: Named) -> Selector:
    """The condition as a selector. Every argument that it names must be one of the operator's."""
    selector = as_selector(condition)
    parameters = [name for name, _ in selector.values]
    operands = [leaf.operand for leaf in selector.leaves() if isinstance(leaf.operand, str)]
    _require_known(operator, "parameter", parameters, operator.argument_names)
    _require_known(operator, "operand", operands, operator.operand_names)
    return selector


def _require_known(
    operator: Named, kind: str, names: Iterable[str], known: Collection[str] | None
) -> None:
    for name in names:
        if known is not None and name not in known:
            raise RegistrationError(f"{operator.name}: {unknown(kind, name, known)}")
