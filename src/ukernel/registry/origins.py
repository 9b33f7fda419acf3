"""Telling a registration that is run again, as in a notebook, from another of the same name."""

import inspect
import traceback
from types import CodeType
from typing import NamedTuple

from ukernel.registry.implementations import Implementation

_PACKAGE = __name__.rpartition(".registry.")[0] + "."


class Origin(NamedTuple):
    """Who registered a row: the module, scope and function by name, and the very statement."""

    names: tuple[str, str, str]
    code: CodeType
    instruction: int
    when: str

    @classmethod
    def of(cls, implementation: Implementation) -> "Origin":
        """The origin of a row that is being registered now."""
        frames = [frame for frame, _ in traceback.walk_stack(inspect.currentframe())]
        caller = next(
            (f for f in frames if not f.f_globals.get("__name__", "").startswith(_PACKAGE)),
            frames[-1],
        )
        function = getattr(
            implementation.prepare, "__qualname__", type(implementation.prepare).__qualname__
        )
        names = caller.f_globals.get("__name__", ""), caller.f_code.co_qualname, function
        return cls(names, caller.f_code, caller.f_lasti, str(implementation.when))

    def repeats(self, earlier: "Origin") -> bool:
        """Whether this is the earlier registration again, perhaps edited and compiled afresh.

        Within one piece of code, a second statement is a clash, and so is a loop over selectors.
        """
        if self.code is earlier.code:
            return self == earlier
        return self.names == earlier.names
