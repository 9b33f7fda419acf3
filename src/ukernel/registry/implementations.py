"""A row of the table, and the object through which backends add theirs."""

from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Protocol, TypeAlias

from ukernel.core.errors import BackendError, RegistrationError, summary, unknown
from ukernel.core.problem import Problem
from ukernel.selectors import Selector, always
from ukernel.selectors.base import as_selector

Prepare: TypeAlias = Callable[[Any], Any]
Condition: TypeAlias = Selector | Callable[[Problem], object]

REFERENCE = "reference"
LOCAL = "local"


@dataclass(frozen=True, slots=True, eq=False)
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
    #: An operator's rows that have the same label give the same bits.
    bits: str = ""
    #: For the conformance kit, besides the operator's own.
    cases: tuple[Any, ...] = ()

    @property
    def conditions(self) -> tuple[Selector, ...]:
        """The parts of `when`, all of which must hold."""
        return self.when.conditions

    def label(self, problem: Problem) -> str:
        """The row as it serves this problem, for a message."""
        return f"row {self.name!r} of {problem.operator} (backend {self.backend!r})"

    def is_preferred(self, problem: Problem) -> bool:
        """Whether the row is worth using. It is taken to be where that turns on an unknown size."""
        answer = True if self.prefer is None else self.prefer.test(problem)
        return problem.size is None if answer is None else answer


def failure_in_prepare(
    implementation: Implementation, problem: Problem, error: Exception
) -> BackendError:
    """The error for an exception from the row's `prepare`."""
    return BackendError(f"{implementation.label(problem)} failed in prepare: {summary(error)}")


class _HasTable(Protocol):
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
    def selectors_for(self, when: Selector) -> Callable[[Selector], Selector] | None: ...


#: What rows are added to: an operator, or a class whose rows serve all of its operators.
Named: TypeAlias = _HasTable | type[Any]


class Registry:
    """What a backend's `ukernel_register` hook is given."""

    def __init__(
        self,
        backend: str,
        accept: Callable[[Any, Implementation], None],
        defer: Callable[[Collection[str], Callable[[], None]], None] | None = None,
    ) -> None:
        self.backend = backend
        self._accept, self._defer = accept, defer or (lambda modules, register: register())

    def on_first_use(self, modules: Collection[str], register: Callable[[], None]) -> None:
        """Call `register()` only when an operator that one of these modules defines is used."""
        self._defer(modules, register)

    def with_same_bits(self) -> "Registry":
        """A registry for rows that give the same bits as each other wherever several match."""
        return Registry(
            self.backend,
            lambda operator, implementation: self._accept(
                operator, replace(implementation, bits=implementation.backend)
            ),
            self._defer,
        )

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
        cases: Iterable[Any] = (),
    ) -> None:
        """Add a row to an operator, or to the one that has or will have this name.

        `when` says what the row can do, and `prefer` when it is worth using. `prepare(problem)`
        runs at configure, and returns what does the work. Rows of higher `priority` are tried
        first; the built-in ones have -100 or less. `takes` names what the row handles of the
        operator's `new`. `any_size` says that what `prepare` returns serves all sizes alike.
        The conformance kit tries the `cases` too.
        """
        is_an_operator = hasattr(operator, "own_implementations") and hasattr(operator, "name")
        checks = [
            (is_an_operator or isinstance(operator, str), "an operator or its name", operator),
            (isinstance(name, str) and name, "a string as the row's name", name),
            (name != REFERENCE, "a name that is not a duplicate of the reference's", name),
            (callable(prepare), "a function of the problem as prepare", prepare),
            (isinstance(priority, int), "an integer as priority", priority),
            (isinstance(takes, Iterable), "a list of names as takes", takes),
            (isinstance(cases, Iterable), "a list of uk.Case as cases", cases),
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
        )
        self._accept(
            operator,
            implementation if isinstance(operator, str) else fitted_to(operator, implementation),
        )


def fitted_to(operator: Named, implementation: Implementation) -> Implementation:
    """The row as one of this operator's, if all that it names is."""
    _require_known(operator, "name in takes", implementation.takes, operator.new)
    checked(implementation.when, operator)
    prefer = None if implementation.prefer is None else checked(implementation.prefer, operator)
    if isinstance(operator, type) or (adapt := operator.selectors_for(implementation.when)) is None:
        return implementation
    return replace(
        implementation,
        when=adapt(implementation.when),
        prefer=None if prefer is None else adapt(prefer),
    )


def checked(condition: Condition, operator: Named) -> Selector:
    """The condition as a selector, if every argument that it names is one of the operator's."""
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
