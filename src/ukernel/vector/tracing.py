"""Tracing a kernel: the function that its statements go to, and the line of any mistake in it."""

import contextlib
import inspect
import linecache
import traceback
from collections.abc import Iterator
from contextvars import ContextVar
from pathlib import Path
from typing import Any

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
def naming_the_line(body: Any) -> Iterator[None]:
    """Turn an error into a `BackendError` that names the author's last line, or else the body."""
    try:
        yield
    except BackendError:
        raise
    except Exception as error:
        authors_lines = [
            (frame.f_code, line)
            for frame, line in traceback.walk_tb(error.__traceback__)
            if not frame.f_globals.get("__name__", "").startswith(_LANGUAGE)
        ]
        code: Any = getattr(inspect.unwrap(body), "__code__", None)
        if not authors_lines and code is None:
            raise
        code, line = authors_lines[-1] if authors_lines else (code, code.co_firstlineno)
        where = f"{Path(code.co_filename).name}, line {line}, in {code.co_name}"
        text = linecache.getline(code.co_filename, line).strip()
        raise BackendError(f"{where}: {summary(error)}\n    {text}".rstrip()) from error
