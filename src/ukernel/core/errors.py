"""Errors, and the result of `validate`."""

import re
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


class ProfileWarning(UserWarning):
    """The profile, or a part of it, could not be read."""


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
    typed = _plain(str(name))
    for slips in range(3 if len(typed) > 3 else 2):  # two would turn a short word into another
        for choice in choices:
            spellings = _plain(choice), _plain(choice.rpartition(".")[2])
            if len(typed) > slips and any(_is_within(slips, typed, each) for each in spellings):
                return f"unknown {kind} {name!r}; did you mean {choice!r}?"
    return f"unknown {kind} {name!r}; the choices are: {', '.join(choices) or 'none'}"


def summary(error: BaseException) -> str:
    """An exception's type and message."""
    return f"{type(error).__name__}: {error}"


def _plain(name: str) -> str:
    return re.sub(r"[-_. ]", "", name.lower())


def _is_within(slips: int, a: str, b: str) -> bool:
    """Whether so many slips turn one into the other: a letter added, dropped, or moved by one."""
    if a == b or not slips:
        return a == b
    same = next(
        (k for k, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), min(len(a), len(b))
    )
    a, b = a[same:], b[same:]
    mended = [(a[1:], b), (a, b[1:]), (a[1:2] + a[:1] + a[2:], b)]
    return any(_is_within(slips - 1, *pair) for pair in mended)
