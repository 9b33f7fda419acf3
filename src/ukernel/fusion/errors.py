"""The user's own line, what a configured kernel refuses there, and what to write in its place."""

import inspect
import linecache
import traceback
from collections.abc import Iterable
from pathlib import Path
from types import FrameType
from typing import NamedTuple

from ukernel.core.errors import ValidationError

OUTSIDE = "call the function in place of configuring it, or do that outside it"

_LIBRARIES = ("ukernel.fusion.", "ukernel.runtime.", "ukernel.core.", "numpy.")
# For calls that leave the graph, what to write that stays in it.
_ADVICE = {
    "tile repeat meshgrid broadcast_to broadcast_arrays": "broadcast, as with x[:, None]",
    "piecewise choose putmask place copyto": "write np.where or np.select",
    "vectorize apply_along_axis frompyfunc": "write it for whole arrays, with axis=",
    "append insert": "write np.concatenate",
    "polyval": "write Horner's rule, as a loop over the coefficients",
    "reshape ravel flatten view": "reshape the arrays before the first step",
    "float int bool item": "keep it as NumPy's scalar, and choose with np.where",
    "getitem nonzero flatnonzero argwhere": "keep every element, and choose with np.where",
    "matmul dot inner tensordot einsum": "nothing, unless it is thin enough to write as a sum",
    "isclose allclose array_equal": "write the comparison, and .all()",
    "print": "print after the last step",
}


def advice_on(name: str) -> str:
    """What to write in place of a call that leaves the graph."""
    found = (advice for names, advice in _ADVICE.items() if name in names.split())
    return next(found, "call it before the first step or after the last, if the order allows")


class TracingError(ValidationError, TypeError):
    """A fused function did something that a configured kernel cannot hold."""


class Line(NamedTuple):
    """A place in the user's code."""

    path: str
    number: int

    @classmethod
    def first_among(cls, frames: Iterable[tuple[FrameType, int]]) -> "Line":
        """The first frame that is not a library's."""
        for frame, number in frames:
            if not str(frame.f_globals.get("__name__")).startswith(_LIBRARIES):
                return cls(frame.f_code.co_filename, number)
        return cls("", 0)

    @classmethod
    def current(cls) -> "Line":
        """The line that is being traced."""
        return cls.first_among(traceback.walk_stack(inspect.currentframe()))

    def quoted(self) -> str:
        """With its text, for the end of a message."""
        text = linecache.getline(self.path, self.number).strip()
        return f"\n  {self}: {text}".rstrip(": ") if self.path else ""

    def __str__(self) -> str:
        return f"{Path(self.path).name}, line {self.number}"


def cannot_fuse(call: str, why: str) -> TracingError:
    """The error for a call on the line that is being traced."""
    return TracingError(f"cannot fuse {call}: {why}{Line.current().quoted()}")
