"""Importing a user's modules, and running a program as `watch` and `tune --program` do."""

import runpy
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from ukernel.core.errors import ValidationError, summary

_Found = TypeVar("_Found")


def load(name: str, find: Callable[[str], _Found], doing: str) -> _Found:
    """Call `find(name)`, which imports a user's module. `doing` is the verb for an error."""
    if "" not in sys.path:
        sys.path.append("")  # the current folder, which a console script leaves out
    try:
        return find(name)
    except (Exception, SystemExit) as error:
        raise ValidationError(f"cannot {doing} {name}: {summary(error)}") from error


@dataclass(frozen=True)
class UserProgram:
    """A script's path or a module's name, and the arguments to give it."""

    name: str
    arguments: Sequence[str]
    is_a_module: bool

    def __post_init__(self) -> None:
        if not (self.is_a_module or Path(self.name).exists()):
            raise ValidationError(f"there is no file {self.name}; for a module, give -m")

    def run(self) -> None:
        """Run it as `python` would. Its exceptions pass through, `SystemExit` included."""
        sys.argv = [self.name, *self.arguments]
        if self.is_a_module:
            sys.path.insert(0, "")
            runpy.run_module(self.name, run_name="__main__", alter_sys=True)
        else:
            sys.path.insert(0, str(Path(self.name).resolve().parent))
            runpy.run_path(self.name, run_name="__main__")
