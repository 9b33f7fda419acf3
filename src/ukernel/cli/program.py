"""Running a user's program in this process, as `watch` and `tune --program` do."""

import runpy
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ukernel.core.errors import ValidationError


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
