"""What passes between a rewritten function and the loop compiler, at the head of a loop."""

import enum
from collections.abc import Mapping
from typing import Any, Protocol


class _Unbound:
    def __repr__(self) -> str:
        return "UNBOUND"


#: In place of a variable that has no value. Among a loop's writes, it leaves the variable alone.
UNBOUND: Any = _Unbound()


class Ending(enum.IntEnum):
    """How native code has left a loop."""

    #: The loop is over, and its `else` does not run.
    FINISHED = 0
    #: Python goes on at the next iteration. For a `for`, the value has the remaining items.
    CONTINUE = 1
    #: The function returns the value.
    RETURN = 2
    #: The value is an exception, which is raised once the variables have been written back.
    RAISE = 3


FINISHED, CONTINUE, RETURN, RAISE = Ending


class Usage(enum.IntEnum):
    """What a loop's syntax shows of how it uses a variable."""

    OTHER = 0
    #: It takes or stores items of it, and so needs its data.
    INDEXED = 1
    #: It only does arithmetic on all of it.
    WHOLE = 2


class CompilableLoop(Protocol):
    """One loop of a function's source, as the loop compiler offers it."""

    #: Whether its syntax allows it to run natively. If not, no offer is written.
    can_compile: bool
    #: Whether it is not to be asked for now.
    is_refused: bool
    #: Whether all that it has run had the bits of Python and NumPy.
    is_exact: bool
    #: The function's variables that it takes, and those that it gives back.
    reads: tuple[str, ...]
    writes: tuple[str, ...]

    @property
    def is_worth_offering(self) -> bool:
        """Whether a function with no guards should still offer it."""

    def __call__(self, *values: Any) -> tuple[Any, ...] | None:
        """Run from the loop's head, or do nothing and return `None`.

        The result is an `Ending`, its value, a count of the work done, and then the `writes`.
        """

    def explain(self) -> str:
        """That it was compiled, or else what stopped it."""


#: A function's loops, by their lines and columns.
Sites = Mapping[tuple[int, int], CompilableLoop]
