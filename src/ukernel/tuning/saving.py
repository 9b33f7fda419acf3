"""Adding measurements to the profile's file, so that nothing in it is lost."""

import contextlib
import errno
import itertools
import json
import os
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path

from boltons.fileutils import atomic_save
from filelock import FileLock

from ukernel.core.errors import ProfileWarning, ValidationError
from ukernel.registry.profile.file_format import (
    FORMAT,
    Damaged,
    JsonObject,
    TooNew,
    document_from,
    entry_for,
    measurement_from,
)
from ukernel.registry.profile.measurements import Measurement

_PATIENCE = 60  # seconds; another process holds the lock only while it writes
_WAY_OUT = "set UKERNEL_PROFILE to another file"


def require_writable(path: Path) -> None:
    """Raise now what `save` would raise after minutes of timing."""
    with _locked(path) as target, contextlib.suppress(Damaged):
        _document_at(target)


def save(path: Path, measurements: Sequence[Measurement]) -> None:
    """Put measurements at the head of the file as it is now, and drop those that they repeat."""
    with _locked(path) as target:
        try:
            document = _document_at(target)
        except Damaged as error:
            message = f"{path} was damaged ({error}), and is kept as {_kept_aside(target)}"
            warnings.warn(message, ProfileWarning, stacklevel=2)
            document = _empty()
        for measurement in measurements:
            others = [old for old in document["entries"] if not _repeats(measurement, old)]
            document["entries"] = [entry_for(measurement), *others]
        with atomic_save(str(target), overwrite_part=True) as file:
            file.write(json.dumps(document, indent=1).encode() + b"\n")


@contextlib.contextmanager
def _locked(path: Path) -> Iterator[Path]:
    """Lock the profile, and give the path behind any links, so that those stay as they are."""
    target = Path(os.path.realpath(path))
    try:
        if target.exists() and not target.is_file():
            raise ValidationError(f"the profile {path} is not a regular file; {_WAY_OUT}")
        target.parent.mkdir(parents=True, exist_ok=True)
        if not all(os.access(each, os.W_OK) for each in (target, target.parent) if each.exists()):
            raise PermissionError(errno.EACCES, "it is read-only")
        with FileLock(f"{target}.lock", timeout=_PATIENCE):
            yield target
    except OSError as error:
        cause = error.strerror or error
        raise OSError(f"cannot write the profile {path}: {cause}; {_WAY_OUT}") from error


def _empty() -> JsonObject:
    return {"format": FORMAT, "entries": []}


def _document_at(path: Path) -> JsonObject:
    try:
        return document_from(path.read_bytes()) if path.exists() else _empty()
    except TooNew as error:
        way_out = f"upgrade ukernel, or {_WAY_OUT}"
        raise ValidationError(f"cannot add to the profile {path}: {error}; {way_out}") from None


def _kept_aside(path: Path) -> Path:
    """Copy a damaged file to a name that is free, and return that."""
    names = (path.with_name(f"{path.name}.damaged-{number}") for number in itertools.count(1))
    copy = next(name for name in names if not name.exists())
    with atomic_save(str(copy), overwrite_part=True) as file:
        file.write(path.read_bytes())
    return copy


def _repeats(new: Measurement, entry: JsonObject) -> bool:
    """Whether `new` says all that an entry does. It cannot, if that has keys unknown here."""
    try:
        old = measurement_from(entry)
    except Damaged:
        return False
    stop = old.spans[-1].stop
    reaches_the_end = new.spans[-1].stop is None if stop is None else new.covers(stop - 1)
    return (
        _identity(new) == _identity(old)
        and new.covers(old.spans[0].start)
        and reaches_the_end
        and entry == entry_for(old)
    )


def _identity(each: Measurement) -> tuple[object, ...]:
    """What was measured, and on what. Problems with other core sizes have entries of their own."""
    problem = each.operator, each.problem, each.spans[0].core
    return *problem, each.cpu, each.threads, each.implementations
