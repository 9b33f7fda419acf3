"""The folders in which ukernel keeps a user's files."""

import os
from pathlib import Path
from typing import Literal


def user_folder(kind: Literal["cache", "config"]) -> Path | None:
    """ukernel's folder of this kind, or `None` if the user has no home, as in many containers."""
    import platformdirs  # only a program that compiles code or reads a profile needs it

    find = {"cache": platformdirs.user_cache_path, "config": platformdirs.user_config_path}[kind]
    try:
        folder = find("ukernel", appauthor=False)
    except RuntimeError:
        return None
    # Older versions of platformdirs leave a "~" that they could not expand.
    return folder if folder.is_absolute() else None


def stated_path(text: str) -> Path | None:
    """A path from an environment variable, or `None` if it is under a home that does not exist."""
    path = os.path.expanduser(text)  # noqa: PTH111  # Path's own would raise
    return None if path.startswith("~") else Path(path)
