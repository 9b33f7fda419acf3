"""A row of the table, and the object through which backends add theirs."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol, TypeAlias

from ukernel.core.errors import RegistrationError
from ukernel.core.problem import Problem
from ukernel.selectors import Selector, always
from ukernel.selectors.base import as_selector

Prepare: TypeAlias = Callable[[Any], Any]
Condition: TypeAlias = Selector | Callable[[Problem], object]

REFERENCE = "reference"
LOCAL = "local"


class Named(Protocol):
    """An operator, as far as the table cares."""

    @property
    def name(self) -> str: ...


@dataclass(frozen=True, slots=True, eq=False)
class Row:
    """One implementation of an operator, and the conditions under which it is used."""

    operator: str
    name: str
    backend: str
    when: Selector
    prepare: Prepare
    prefer: Selector | None = None
    priority: int = 0

    @property
    def conditions(self) -> tuple[Selector, ...]:
        """The parts of `when`, all of which must hold."""
        return self.when.parts if self.when.joiner == "and" else (self.when,)


class Registry:
    """What a backend's `ukernel_register` hook is given."""

    def __init__(self, backend: str, accept: Callable[[Row], None]) -> None:
        self.backend = backend
        self._accept = accept

    def add(
        self,
        operator: Named,
        name: str,
        *,
        prepare: Prepare,
        when: Condition | None = None,
        prefer: Condition | None = None,
        priority: int = 0,
    ) -> None:
        """Add a row to an operator.

        `when` says what the row can do, and `prefer` when it is worth using. `prepare(problem)`
        runs at configure, and returns `run(*inputs, *outputs)`, a `NativeLoop` or a `Windowed`.
        Rows of higher `priority` are tried first; the built-in ones have -100 or less.
        """
        checks = [
            (hasattr(operator, "configure"), "an operator, such as uk.exp", operator),
            (isinstance(name, str) and name, "a string as the row's name", name),
            (name != REFERENCE, "a name that is not a duplicate of the reference's", name),
            (callable(prepare), "a function of the problem as prepare", prepare),
            (isinstance(priority, int), "an integer as priority", priority),
        ]
        for holds, wanted, given in checks:
            if not holds:
                raise RegistrationError(f"wanted {wanted}; given {given!r}")
        can = always() if when is None else as_selector(when)
        worth = None if prefer is None else as_selector(prefer)
        self._accept(Row(operator.name, name, self.backend, can, prepare, worth, priority))
