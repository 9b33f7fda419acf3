"""Machine code on disk, so that a later process need not compile it again.

It is only a cache: whatever goes wrong here, the code is compiled instead.
"""

import hashlib
import os
import re
from pathlib import Path

from ukernel.core.errors import tolerating
from ukernel.process.folders import stated_path, user_folder

MAX_BYTES = 128 << 20
_WRITES_PER_TRIM = 64
_OTHERS_MAY_WRITE = 0o022
_SEAL_BYTES = 32

# A recipe's hash; a file that is still being written has a random part too.
_OUR_NAMES = re.compile(r"[0-9a-f]{64}(-[0-9a-f]{16})?\.code")


def folder() -> Path | None:
    """`UKERNEL_CACHE`, or else one in the user's cache folder. `None` if there is no cache."""
    stated = os.environ.get("UKERNEL_CACHE", "").strip()
    if stated.lower() == "off":
        return None
    return stated_path(stated) if stated else user_folder("cache")


def load(recipe: str) -> bytes | None:
    """The code that was made from exactly this text, if it is whole and can be trusted."""
    if (place := folder()) is None or objection(place):
        return None
    path = _path(place, recipe)
    with tolerating(OSError), open(path, "rb", opener=_without_waiting) as file:
        status = os.fstat(file.fileno())
        if _is_ours(status) and status.st_size < MAX_BYTES:
            seal, code = file.read(_SEAL_BYTES), file.read(status.st_size)
            return code if code and seal == _seal(recipe, code) else None
    return None


def store(recipe: str, code: bytes) -> None:
    """Keep code for later. No reader ever sees a part of it."""
    if (place := folder()) is None:
        return
    from boltons.fileutils import atomic_save  # a process that finds all its code never needs it

    with tolerating(OSError):
        place.mkdir(0o755, parents=True, exist_ok=True)
        if objection(place):
            return
        path, chance = _path(place, recipe), os.urandom(8)
        # By chance and not by a count, which each forked worker would begin from the same place.
        if chance[0] % _WRITES_PER_TRIM == 0:
            trim(MAX_BYTES)
        draft = f"{path.stem}-{chance.hex()}{path.suffix}"
        # Others may read it, because an image's builder fills the cache for other users.
        with atomic_save(str(path), part_file=draft, file_perms=0o644, buffering=0) as file:
            file.write(_seal(recipe, code) + code)


def objection(place: Path) -> str:
    """Why nothing is loaded from a folder; empty if code may be."""
    with tolerating(OSError):
        if not _is_ours(place.stat()):
            return "another user could write to it"
    return ""


def contents() -> list[tuple[Path, os.stat_result]]:
    """The files of code, the most recently used first."""
    place, found = folder(), []
    with tolerating(OSError):
        for path in place.iterdir() if place else ():
            if _OUR_NAMES.fullmatch(path.name):
                with tolerating(OSError):  # another process has just removed it
                    found.append((path, path.lstat()))
    return sorted(found, key=lambda each: -max(each[1].st_atime, each[1].st_mtime))


def trim(max_bytes: int) -> None:
    """Remove the files that are beyond this total. Any others in the folder are left alone."""
    total = 0
    for path, status in contents():
        total += max(status.st_size, 1)
        if total > max_bytes:
            with tolerating(OSError):
                path.unlink()


def _path(place: Path, recipe: str) -> Path:
    return place / f"{hashlib.sha256(recipe.encode()).hexdigest()}.code"


def _seal(recipe: str, code: bytes) -> bytes:
    """A hash of the code. It covers the recipe too, so that one file cannot pass for another."""
    return hashlib.sha256(recipe.encode() + code).digest()


def _without_waiting(path: str, flags: int) -> int:
    """Open a file. If it were a pipe, a plain `open` would wait for a writer."""
    return os.open(path, flags | getattr(os, "O_NONBLOCK", 0))


def _is_ours(status: os.stat_result) -> bool:
    """Whether only this user, or root, can write a file.

    Windows has no such bits, so nothing is checked there. Its default folder is closed to others.
    """
    if not hasattr(os, "geteuid"):
        return True
    return status.st_uid in (0, os.geteuid()) and not status.st_mode & _OTHERS_MAY_WRITE
