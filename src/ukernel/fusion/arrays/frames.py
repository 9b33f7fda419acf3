"""The variables of guarded functions, as code with no guards must find them.

That is a loop that has fallen back to the original, and a callee that reads its caller's frame, as
`df.query("a > @limit")` does.
"""

import ctypes
import sys
import types
from collections.abc import Callable
from typing import NoReturn

from ukernel.fusion.arrays.proxies import PROXY_CLASSES
from ukernel.fusion.graph.table import BINARY, COMPARISONS, UNARY
from ukernel.fusion.source.templates import GUARDS


def unwrap_variables(depth: int, unwrap: Callable[[object], object]) -> None:
    """Replace the proxies and packs in the frames of the innermost `depth` guarded functions."""
    frame: types.FrameType | None = sys._getframe(1)
    while frame is not None:
        code = frame.f_code
        if code.co_kwonlyargcount and GUARDS in code.co_varnames:
            _unwrap_in(frame, unwrap)
            if (depth := depth - 1) <= 0:
                return
        elif GUARDS in code.co_freevars:  # one of their comprehensions
            _unwrap_in(frame, unwrap)
        frame = frame.f_back


def _unwrap_in(frame: types.FrameType, unwrap: Callable[[object], object]) -> None:
    variables = frame.f_locals
    changes = {name: unwrap(x) for name, x in variables.items() if type(x) in PROXY_CLASSES}
    if sys.version_info >= (3, 13):
        variables.update(changes)
        return
    # It is a snapshot, which must neither put back the other variables nor keep them alive.
    variables.clear()
    if changes:
        variables.update(changes)
        ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(frame), 0)
        variables.clear()


class Dropped:
    """In place of an array that was never stored, since its function has no further use for it.

    Only a callee that reads the frame can find it. Were the variable unbound, that would silently
    take a global of the same name.
    """

    __slots__ = ("_name",)

    def __init__(self, name: str) -> None:
        self._name = name

    def __repr__(self) -> str:
        return f"<{self._name}, which uk.fuse did not store>"

    def __getattr__(self, *_: object, **keywords: object) -> NoReturn:
        raise NameError(
            f"uk.fuse did not store the array {self._name!r}, since its function does not use it "
            f"again; to read it by name from the frame, write 'del {self._name}' after doing so"
        )


_USES = ["array", "bool", "call", "float", "format", "getitem", "iter", "len", "str"]
for _name in (*_USES, *BINARY, *(f"r{name}" for name in BINARY), *COMPARISONS, *UNARY):
    setattr(Dropped, f"__{_name}__", Dropped.__getattr__)
