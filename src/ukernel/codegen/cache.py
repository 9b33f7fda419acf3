"""Machine code on disk, so that a later process need not compile it again.

It is only a cache: whatever goes wrong here, the code is compiled instead.
"""

import contextlib
import hashlib
import itertools
import os
import tempfile
from pathlib import Path

import platformdirs

MAX_BYTES = 128 << 20
_SUFFIX = ".code"
_WRITES_PER_TRIM = 64
_OTHERS_MAY_WRITE = 0o022

_writes = itertools.count()


def folder() -> Path | None:
    """`UKERNEL_CACHE`, or else one in the user's cache folder. `None` if that says `off`."""
    stated = os.environ.get("UKERNEL_CACHE", "").strip()
    if stated.lower() == "off":
        return None
    place = stated or platformdirs.user_cache_dir("ukernel", appauthor=False)
    return Path(os.path.expanduser(place))  # noqa: PTH111  # Path's raises if there is no home


def load(recipe: str) -> bytes | None:
    """The code that was made from exactly this text, if it is whole and can be trusted."""
    if (place := folder()) is None or objection(place):
        return None
    with contextlib.suppress(OSError), open(_path(place, recipe), "rb", opener=_at_once) as file:
        status = os.fstat(file.fileno())
        if _is_ours(status) and status.st_size < MAX_BYTES:
            seal, code = file.read(32), file.read(status.st_size)
            return code if code and seal == _seal(recipe, code) else None
    return None


def store(recipe: str, code: bytes) -> None:
    """Keep code for later. No reader ever sees a part of it."""
    if (place := folder()) is None:
        return
    with contextlib.suppress(OSError):
        place.mkdir(0o755, parents=True, exist_ok=True)
        if objection(place):
            return
        if next(_writes) % _WRITES_PER_TRIM == 0:
            trim(MAX_BYTES)
        handle, name = tempfile.mkstemp(_SUFFIX, "unfinished-", place)
        draft = Path(name)
        try:
            with os.fdopen(handle, "wb") as file:
                file.write(_seal(recipe, code) + code)
            draft.chmod(0o644)  # an image's builder fills it for other users
            draft.replace(_path(place, recipe))
        finally:
            draft.unlink(missing_ok=True)


def objection(place: Path) -> str:
    """Why nothing is loaded from a folder; empty if code may be."""
    with contextlib.suppress(OSError):
        if not _is_ours(place.stat()):
            return "another user could write to it"
    return ""


def contents() -> list[tuple[Path, os.stat_result]]:
    """The files of code, the most lately used first."""
    place, found = folder(), []
    with contextlib.suppress(OSError):
        for path in place.glob(f"*{_SUFFIX}") if place else ():
            is_named_by_us = len(path.stem) == 64 or path.stem.startswith("unfinished-")
            with contextlib.suppress(OSError):  # another process has just removed it
                found += [(path, path.lstat())] * is_named_by_us
    return sorted(found, key=lambda each: -max(each[1].st_atime, each[1].st_mtime))


def trim(most_bytes: int) -> None:
    """Remove the files that are beyond this total. Any others in the folder are left alone."""
    total = 0
    for path, status in contents():
        total += max(status.st_size, 1)
        if total > most_bytes:
            with contextlib.suppress(OSError):
                path.unlink()


def _path(place: Path, recipe: str) -> Path:
    return place / (hashlib.sha256(recipe.encode()).hexdigest() + _SUFFIX)


def _seal(recipe: str, code: bytes) -> bytes:
    """It covers the recipe too, so that one file cannot pass for another."""
    return hashlib.sha256(recipe.encode() + code).digest()


def _at_once(path: str, flags: int) -> int:
    """Opening a pipe would wait for a writer."""
    return os.open(path, flags | getattr(os, "O_NONBLOCK", 0))


def _is_ours(status: os.stat_result) -> bool:
    """Windows has no such bits. There, the default folder is closed to other users."""
    if not hasattr(os, "geteuid"):
        return True
    return status.st_uid in (0, os.geteuid()) and not status.st_mode & _OTHERS_MAY_WRITE
