"""The selector type, what it may read, and its three-valued logic."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

from ukernel.core.errors import RegistrationError, is_an_interruption, summary
from ukernel.core.problem import Problem

Test: TypeAlias = Callable[[Problem], bool | None]
Reads: TypeAlias = frozenset[str]

# What a selector's answer may depend on. They combine with `|`.
NOTHING: Reads = frozenset()
DTYPE = frozenset({"dtype"})  # also whether and along what an array is quantized
CLASS = frozenset({"class"})
RANK = frozenset({"rank"})
SIZE = frozenset({"size"})  # which side of the selector's `sizes` the largest operand is on
SHAPE = frozenset({"shape"})  # any size of any operand
LAYOUT = frozenset({"layout"})
SCALE = frozenset({"scale"})  # a quantization's scales and zero points
PARAMETERS = frozenset({"parameters"})  # any of them; `param` names its own in `values`
HOST = frozenset({"host"})  # the CPU, and the installed packages
STATE = frozenset({"state"})  # something outside the problem, so the answer may change

ARRAYS = SIZE | SHAPE | LAYOUT
SETTINGS = DTYPE | CLASS | RANK | SCALE | PARAMETERS  # what stays the same for the life of a kernel
ANYTHING = ARRAYS | SETTINGS | HOST | STATE


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class Selector:
    """A condition on a problem.

    `test` gives `None` where there is no telling, as for an unknown size. `found` describes the
    part of the problem that was tested. `reads` is what the answer may depend on, besides the
    parameters that are compared with `values`. `sizes` are the element counts at which the answer
    may change, and `operand` is the one input that is tested, if it is not all of them.
    `wanted` has the dtypes, numbers of axes, classes or CPU features that a simple selector names.
    """

    description: str
    test: Test
    found: Callable[[Problem], str]
    reads: Reads = SETTINGS
    joiner: str = ""
    parts: tuple["Selector", ...] = ()
    values: tuple[tuple[str, object], ...] = ()
    sizes: tuple[int, ...] = ()
    operand: int | str | None = None
    wanted: tuple[Any, ...] = ()

    def __call__(self, problem: Problem) -> bool:
        """Whether the problem is known to meet this condition."""
        return self.test(problem) is True

    def why_not(self, problem: Problem) -> str:
        """Why the problem does not meet this condition; empty if it does."""
        if self(problem):
            return ""
        if self.joiner == "and" and (failed := [p for p in self.parts if not p(problem)]):
            return min(failed, key=lambda part: part.test(problem) is None).why_not(problem)
        return f"needs {self}; {self.found(problem)}"

    @property
    def conditions(self) -> tuple["Selector", ...]:
        """The parts that must all hold."""
        return self.parts if self.joiner == "and" else (self,)

    def leaves(self) -> list["Selector"]:
        """The simple selectors that this one is made of."""
        return [leaf for part in self.parts for leaf in part.leaves()] or [self]

    def asking(self) -> list["Selector"]:
        """The simple selectors that ask for something, which are those that are not negated."""
        if self.joiner == "not":
            return []
        return [leaf for part in self.parts for leaf in part.asking()] if self.parts else [self]

    def named(self, facts: Reads) -> list[Any]:
        """The values of one kind that this selector asks for, such as the dtypes for `DTYPE`."""
        leaves = [leaf for leaf in self.asking() if leaf.reads >= facts]
        return list(dict.fromkeys(value for leaf in leaves for value in leaf.wanted))

    def seeing(self, change: Callable[[Any], Problem]) -> "Selector":
        """The same condition, on what a function makes of each problem."""
        return replace(
            self,
            test=lambda problem: self.test(change(problem)),
            found=lambda problem: self.found(change(problem)),
            parts=tuple(part.seeing(change) for part in self.parts),
        )

    def reads_parameter(self, name: str) -> bool:
        """Whether the answer may depend on this parameter's value."""
        return self.reads >= PARAMETERS or any(name == compared for compared, _ in self.values)

    def __and__(self, other: "Selector") -> "Selector":
        return _join("and", self, other)

    def __or__(self, other: "Selector") -> "Selector":
        return _join("or", self, other)

    def __invert__(self) -> "Selector":
        def test(problem: Problem) -> bool | None:
            answer = self.test(problem)
            return None if answer is None else not answer

        return _compound(f"not {_grouped(self)}", test, self.found, "not", (self,))

    def __bool__(self) -> bool:
        raise TypeError("combine selectors with &, | and ~, not with and, or and not")

    def __str__(self) -> str:
        return self.description

    def __repr__(self) -> str:
        return f"<selector: {self}>"


def predicate(function: Callable[[Problem], object], description: str | None = None) -> Selector:
    """Wrap any callable as a selector. If it raises, that is the reason for rejection."""
    if not callable(function):
        raise RegistrationError(f"wanted a selector or a function of a problem; given {function!r}")

    def test(problem: Problem) -> bool | None:
        try:
            return bool(function(problem))
        except Exception as error:  # from an unknown size, or a fault that `found` will show
            if is_an_interruption(error):
                raise
            return None

    def found(problem: Problem) -> str:
        try:
            return "that holds here" if function(problem) else "that does not hold here"
        except Exception as error:
            if is_an_interruption(error):
                raise
            if problem.size is None and isinstance(error, TypeError):
                return "that depends on an unknown size"
            return f"the test raised {summary(error)}"

    name = description or getattr(function, "__name__", repr(function))
    return Selector(name, test, found, ANYTHING)


def as_selector(value: Selector | Callable[[Problem], object]) -> Selector:
    """`value`, wrapped if it is a bare callable."""
    if isinstance(value, Selector):
        return value
    if getattr(value, "__module__", "") == "ukernel.selectors.predicates":
        name = getattr(value, "__name__", "")
        raise RegistrationError(f"{name} makes a selector when called; write {name}(...)")
    return predicate(value)


def reads_of(selectors: Iterable[Selector]) -> Reads:
    """All that these selectors read between them."""
    return NOTHING.union(*[selector.reads for selector in selectors])


def _grouped(selector: Selector) -> str:
    return f"({selector})" if selector.joiner in ("and", "or") else selector.description


def _compound(
    text: str, test: Test, found: Callable[[Problem], str], joiner: str, parts: tuple[Selector, ...]
) -> Selector:
    values = tuple([pair for part in parts for pair in part.values])
    sizes = tuple([count for part in parts for count in part.sizes])
    return Selector(text, test, found, reads_of(parts), joiner, parts, values, sizes)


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
        findings = (leaf.found(problem) for part in parts for leaf in part.leaves())
        return ", ".join(dict.fromkeys(findings))

    return _compound(f" {joiner} ".join(map(_grouped, parts)), test, found, joiner, parts)
