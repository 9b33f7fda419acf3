"""Errors, and the result of `validate`."""

import difflib
from collections.abc import Iterable
from dataclasses import dataclass


class ValidationError(ValueError):
    """The arguments do not describe something that can run. Nothing has been written."""


class RegistrationError(ValueError):
    """A row, selector or operator is declared wrongly."""


class BackendError(RuntimeError):
    """A row failed, or broke its contract. The message names the row."""


class BackendWarning(UserWarning):
    """A backend could not be loaded, so it has no rows."""


@dataclass(frozen=True, slots=True)
class Status:
    """What `validate` returns: true if `configure` would succeed, else false with a `reason`."""

    reason: str = ""

    def __bool__(self) -> bool:
        return not self.reason

    def __str__(self) -> str:
        return self.reason or "ok"


def unknown(kind: str, name: object, known: Iterable[str]) -> str:
    """The message for a misspelt name."""
    choices = sorted(known)
    nearest = difflib.get_close_matches(str(name), choices, n=1)
    if nearest:
        return f"unknown {kind} {name!r}; did you mean {nearest[0]!r}?"
    return f"unknown {kind} {name!r}; the choices are: {', '.join(choices) or 'none'}"


def summary(error: BaseException) -> str:
    """An exception's type and message."""
    return f"{type(error).__name__}: {error}"
