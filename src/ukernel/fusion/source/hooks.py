"""What passes between a rewritten function and the loop compiler, at the head of a loop."""

import enum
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


class CompilableLoop(Protocol):
    """One loop of a function's source, as the loop compiler offers it."""

    #: Whether it will never run natively, so that it need not be asked.
    is_refused: bool
    #: Whether all that it has run had the bits of Python and NumPy.
    is_exact: bool
    #: The function's variables that it takes, and those that it gives back.
    reads: tuple[str, ...]
    writes: tuple[str, ...]

    def __call__(self, *values: Any) -> tuple[Any, ...] | None:
        """Run from the loop's head, or do nothing and return `None`.

        The result is an `Ending`, its value, a count of the work done, and then the `writes`.
        """

    def explain(self) -> str:
        """That it was compiled, or else what stopped it."""
