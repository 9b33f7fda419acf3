"""The user's own line, and what a configured kernel refuses there."""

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


class TracingError(ValidationError, TypeError):
    """A fused function did something that a chain cannot hold."""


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
