"""ukernel's errors and warnings, the result of `validate`, and helpers that word messages."""

import contextlib
import re
import signal
import traceback
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

# On Windows, `signal.Signals` also has events that can have no handler.
_SIGNALS = signal.valid_signals()


class ValidationError(ValueError):
    """The arguments do not describe something that can run. Nothing has been written."""


class Declined(ValidationError):
    """The pinned implementation of a dispatched function returned `NotImplemented`."""


class RegistrationError(ValueError):
    """An implementation, a selector or an operator is declared wrongly."""


class BackendError(RuntimeError):
    """An implementation failed, or broke its contract. The message names it."""


class BackendWarning(UserWarning):
    """A backend failed to load, or one of its implementations failed and was set aside."""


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


def is_an_interruption(error: BaseException) -> bool:
    """Whether an exception says nothing about the code that it stopped, and so is the caller's.

    That is so for Ctrl-C, a timeout, a lack of memory, a warning of ours that the program has made
    an error, and whatever a signal's handler raises.
    """
    if isinstance(error, TimeoutError | MemoryError | BackendWarning | ProfileWarning):
        return True
    if not isinstance(error, Exception | SystemExit):
        return True
    handlers = {getattr(signal.getsignal(each), "__code__", None) for each in _SIGNALS}
    return any(frame.f_code in handlers for frame, _ in traceback.walk_tb(error.__traceback__))


@contextlib.contextmanager
def tolerating(*kinds: type[Exception]) -> Iterator[None]:
    """Like `contextlib.suppress`, but an interruption still reaches the caller."""
    try:
        yield
    except kinds as error:
        if is_an_interruption(error):
            raise


def unknown(kind: str, name: object, known: Iterable[str], way_out: str = "") -> str:
    """The message for a misspelt name, which suggests the nearest known one.

    If none is near, it gives the `way_out`, or else lists them all.
    """
    choices = sorted(known)
    typed = _letters(str(name))
    max_typos = 2 if len(typed) > 3 else 1  # two would turn a short word into another
    for typos in range(min(max_typos + 1, len(typed))):
        for choice in choices:
            spellings = _letters(choice), _letters(choice.rpartition(".")[2])
            if any(_is_within(typos, typed, spelling) for spelling in spellings):
                return f"unknown {kind} {name!r}; did you mean {choice!r}?"
    way_out = way_out or f"the choices are: {', '.join(choices) or 'none'}"
    return f"unknown {kind} {name!r}; {way_out}"


def summary(error: BaseException) -> str:
    """An exception's type and message."""
    return f"{type(error).__name__}: {error}"


def _letters(name: str) -> str:
    return re.sub(r"[-_. ]", "", name.lower())


def _is_within(typos: int, a: str, b: str) -> bool:
    """Whether so many typos turn `a` into `b`. A typo adds or drops a letter, or swaps two."""
    if a == b or not typos:
        return a == b
    while a and b and a[0] == b[0]:
        a, b = a[1:], b[1:]
    swapped = a[1:2] + a[:1] + a[2:]
    corrections = [(a[1:], b), (a, b[1:]), (swapped, b)]
    return any(_is_within(typos - 1, *pair) for pair in corrections)
