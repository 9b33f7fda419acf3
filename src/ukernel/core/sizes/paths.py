"""Tracing a function once for each path through its comparisons of open sizes."""

import inspect
import itertools
from collections.abc import Callable
from typing import TypeAlias, TypeVar

from ukernel.core.errors import ValidationError

_Result = TypeVar("_Result")

#: The outcome of each comparison in turn. `None` is a branch on the tape, which has both.
Decisions: TypeAlias = tuple[bool | None, ...]

MAX_PATHS = 64
_MAX_TRACES = 16 * MAX_PATHS  # with those that end in a refusal


class NotOpen(Exception):
    """No few tapes can serve every size. The message says why."""


class Path:
    """One trace's decisions. It repeats the `given` ones, and takes later comparisons as true."""

    def __init__(self, given: Decisions = ()) -> None:
        self.given = given
        self.taken: list[bool | None] = []
        #: For each decision, the line that asked for it.
        self.lines: list[str] = []
        #: The positions in `taken` of the branches that are being traced.
        self.open_branches: list[int] = []
        #: Why the trace cannot go on. It is kept here, since the traced code may catch exceptions.
        self.obstacle: NotOpen | None = None
        #: A line that put an open size into text. That is harmless only in a refusal's message.
        self.formatted_at = ""

    def decide(self) -> bool:
        """The truth of a comparison that can have either."""
        holds = self._next_given() is not False
        self.taken.append(holds)
        self.lines.append(_calling_line())
        return holds

    def enter_branch(self) -> bool:
        """Whether to trace both sides of the next branch. If not, `decide` picks one."""
        if self._next_given() is not None:
            return False
        self.open_branches.append(len(self.taken))
        self.taken.append(None)
        self.lines.append("")
        return True

    def pinned(self) -> NotOpen:
        """The exception for code that needs the value of a size that can have many."""
        self.obstacle = NotOpen(f"{_calling_line()} needs the exact value of an open size")
        return self.obstacle

    def note_formatting(self) -> None:
        """Note that some text has a question mark in place of a size."""
        self.formatted_at = _calling_line()

    def _next_given(self) -> bool | None:
        return self.given[len(self.taken)] if len(self.taken) < len(self.given) else None


def every_path(trace: Callable[[Path], _Result]) -> list[tuple[Path, _Result]]:
    """What `trace` returns on each path that does not end in a `ValidationError`.

    If that is raised inside a branch, the other side may still be valid. So the function is traced
    again with a guard in place of that branch.
    """
    found: list[tuple[Path, _Result]] = []
    pending: list[Decisions] = [()]
    for _ in range(_MAX_TRACES):
        path = Path(pending.pop())
        try:
            found.append((path, trace(path)))
            if path.formatted_at:
                raise NotOpen(f"{path.formatted_at} needs the exact value of an open size as text")
        except ValidationError:
            pass
        finally:
            if path.obstacle is not None:
                raise path.obstacle
        taken = tuple(path.taken)
        pending += [(*taken[:k], False) for k in range(len(path.given), len(taken)) if taken[k]]
        if path.open_branches:
            branch = taken[: path.open_branches[-1] + 1]
            found = [pair for pair in found if tuple(pair[0].taken[: len(branch)]) != branch]
            pending = [given for given in pending if given[: len(branch)] != branch]
            pending += [(*branch[:-1], False), (*branch[:-1], True)]
        if len(found) > MAX_PATHS:
            break
        if not pending:
            return found
    lines = ", ".join(splitting_lines([path for path, _ in found]))
    raise NotOpen(f"there are over {MAX_PATHS} paths through the comparisons at {lines}")


def splitting_lines(paths: list[Path]) -> list[str]:
    """The lines at which these paths part from each other."""
    lines: dict[str, None] = {}
    for earlier, later in itertools.pairwise(paths):
        decisions = zip(earlier.taken, later.taken, later.lines, strict=False)
        lines[next(line for one, other, line in decisions if one != other)] = None
    return list(lines)


def _calling_line() -> str:
    frame = inspect.currentframe()
    while frame is not None and frame.f_globals.get("__package__") == __package__:
        frame = frame.f_back
    return "an unknown line" if frame is None else f"{frame.f_code.co_filename}:{frame.f_lineno}"
