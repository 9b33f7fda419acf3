"""The selector type, and its three-valued logic."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias

from ukernel.core.errors import RegistrationError, summary
from ukernel.core.problem import Problem

Test: TypeAlias = Callable[[Problem], bool | None]

ARRAYS, HOST = frozenset({"arrays"}), frozenset({"host"})


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class Selector:
    """A condition on a problem.

    `test` gives `None` where the answer depends on an unknown size. `found` describes the part
    of the problem that was tested. `reads` has `ARRAYS` if size or layout may matter, and `HOST`
    if the machine or its packages may.
    """

    description: str
    test: Test
    found: Callable[[Problem], str]
    reads: frozenset[str] = frozenset()
    joiner: str = ""
    parts: tuple["Selector", ...] = ()

    def __call__(self, problem: Problem) -> bool:
        """Whether the problem is known to meet this condition."""
        return self.test(problem) is True

    def why_not(self, problem: Problem) -> str:
        """Why the problem does not meet this condition; empty if it does."""
        if self(problem):
            return ""
        if self.joiner == "and":
            failed = [part for part in self.parts if not part(problem)]
            return min(failed, key=lambda part: part.test(problem) is None).why_not(problem)
        return f"needs {self}; {self.found(problem)}"

    def __and__(self, other: "Selector") -> "Selector":
        return _join("and", self, other)

    def __or__(self, other: "Selector") -> "Selector":
        return _join("or", self, other)

    def __invert__(self) -> "Selector":
        def test(problem: Problem) -> bool | None:
            answer = self.test(problem)
            return None if answer is None else not answer

        return Selector(f"not {_grouped(self)}", test, self.found, self.reads)

    def __bool__(self) -> bool:
        raise TypeError("combine selectors with &, | and ~, not with and, or and not")

    def __str__(self) -> str:
        return self.description

    def __repr__(self) -> str:
        return f"<selector: {self}>"


def predicate(function: Callable[[Problem], object], description: str | None = None) -> Selector:
    """Wrap any callable as a selector. If it raises, the row is turned down with that reason."""
    if not callable(function):
        raise RegistrationError(f"wanted a selector or a function of a problem; given {function!r}")

    def test(problem: Problem) -> bool | None:
        try:
            return bool(function(problem))
        except Exception:  # arithmetic on an unknown size, or a fault that `found` will show
            return None

    def found(problem: Problem) -> str:
        try:
            return "that holds here" if function(problem) else "that does not hold here"
        except Exception as error:
            if problem.size is None and isinstance(error, TypeError):
                return "that depends on an unknown size"
            return f"the test raised {summary(error)}"

    name = description or getattr(function, "__name__", repr(function))
    return Selector(name, test, found, ARRAYS | HOST)


def as_selector(value: Selector | Callable[[Problem], object]) -> Selector:
    """`value`, wrapped if it is a bare callable."""
    if getattr(value, "__module__", "") == "ukernel.selectors.predicates":
        name = getattr(value, "__name__", "")
        raise RegistrationError(f"{name} makes a selector when called; write {name}(...)")
    return value if isinstance(value, Selector) else predicate(value)


def _grouped(selector: Selector) -> str:
    return f"({selector})" if selector.joiner else str(selector)


def _leaves(parts: tuple[Selector, ...]) -> list[Selector]:
    return [leaf for part in parts for leaf in _leaves(part.parts) or [part]]


def _join(joiner: str, *sides: Selector) -> Selector:
    parts = tuple(
        part
        for side in map(as_selector, sides)
        for part in (side.parts if side.joiner == joiner else [side])
    )
    tests, decisive = [part.test for part in parts], joiner == "or"

    def test(problem: Problem) -> bool | None:
        result: bool | None = not decisive
        for part_test in tests:
            answer = part_test(problem)
            if answer is decisive:
                return decisive
            if answer is None:
                result = None
        return result

    def found(problem: Problem) -> str:
        return ", ".join(dict.fromkeys(leaf.found(problem) for leaf in _leaves(parts)))

    description = f" {joiner} ".join(map(_grouped, parts))
    reads = frozenset().union(*(part.reads for part in parts))
    return Selector(description, test, found, reads, joiner, parts)
