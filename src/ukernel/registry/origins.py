"""Telling a registration that is run again, as in a notebook, from another of the same name."""

import inspect
import traceback
from types import CodeType
from typing import NamedTuple

from ukernel.registry.implementations import Implementation

_PACKAGE = __name__.rpartition(".registry.")[0] + "."


class Origin(NamedTuple):
    """Who registered an implementation: by name, and by the very statement in compiled code."""

    module: str
    scope: str
    function: str
    code: CodeType
    instruction: int
    when: str

    @classmethod
    def of(cls, implementation: Implementation) -> "Origin":
        """The origin of an implementation that is being registered now."""
        for caller, _ in traceback.walk_stack(inspect.currentframe()):
            module = caller.f_globals.get("__name__", "")
            if not module.startswith(_PACKAGE):
                break
        prepare = implementation.prepare
        return cls(
            module=module,
            scope=caller.f_code.co_qualname,
            function=getattr(prepare, "__qualname__", type(prepare).__qualname__),
            code=caller.f_code,
            instruction=caller.f_lasti,
            when=str(implementation.when),
        )

    def repeats(self, earlier: "Origin") -> bool:
        """Whether this is the earlier registration again, perhaps edited and compiled afresh.

        Within one piece of code, a second statement is a clash, and so is a loop over selectors.
        """
        if self.code is earlier.code:
            return self == earlier
        return self._names == earlier._names

    @property
    def _names(self) -> tuple[str, str, str]:
        return self.module, self.scope, self.function
