"""Running an author's Python to write code: where that code goes, and where a mistake was made."""

import contextlib
import traceback
from collections.abc import Iterator
from contextvars import ContextVar
from pathlib import Path

from ukernel.codegen.ir import Function
from ukernel.core.errors import BackendError, summary

_FUNCTION: ContextVar[Function] = ContextVar("function")
_LANGUAGE = ("ukernel.codegen.", "ukernel.vector.", "contextlib")


@contextlib.contextmanager
def writing(fn: Function) -> Iterator[None]:
    """Make `fn` the function that statements are added to."""
    token = _FUNCTION.set(fn)
    try:
        yield
    finally:
        _FUNCTION.reset(token)


def current() -> Function:
    """The function that is being written."""
    if (fn := _FUNCTION.get(None)) is None:
        raise TypeError("this makes generated code, so it can be used only inside a kernel")
    return fn


@contextlib.contextmanager
def naming_the_line() -> Iterator[None]:
    """Report an error at the last line of the author's own that it passed through."""
    try:
        yield
    except BackendError:
        raise
    except Exception as error:
        own = [
            (frame, line)
            for frame, line in traceback.walk_tb(error.__traceback__)
            if not frame.f_globals.get("__name__", "").startswith(_LANGUAGE)
        ]
        if not own:
            raise
        (place,) = traceback.StackSummary.extract(iter(own[-1:]))
        where = f"{Path(place.filename).name}, line {place.lineno}, in {place.name}"
        raise BackendError(f"{where}: {summary(error)}\n    {place.line}".rstrip()) from error
