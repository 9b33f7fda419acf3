"""First match: the one pure function behind `validate`, `configure` and `explain`."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from ukernel.core.errors import unknown
from ukernel.core.problem import Problem
from ukernel.registry.rows import REFERENCE, Row


@dataclass(frozen=True, slots=True)
class Verdict:
    """What became of one row, and why."""

    name: str
    backend: str
    status: Literal["chosen", "outranked", "not preferred", "excluded", "rejected"]
    reason: str


def in_order(rows: Iterable[Row], backends: tuple[str, ...] | None) -> list[Row]:
    """Rows as they are tried. The sort is stable, so registration order breaks ties."""
    listed = backends or ()

    def rank(row: Row) -> tuple[int, bool, int, str]:
        place = listed.index(row.backend) if row.backend in listed else len(listed)
        return place, row.backend == REFERENCE, -row.priority, row.backend

    return sorted(rows, key=rank)


class Selection:
    """The row chosen for a problem. Reasons are worked out only if they are asked for."""

    def __init__(
        self,
        problem: Problem,
        rows: Sequence[Row],
        backends: tuple[str, ...] | None,
        pinned: str | None,
    ) -> None:
        self.problem, self._rows, self._backends, self._pinned = problem, rows, backends, pinned
        self.row: Row | None = None
        for row in rows if pinned is None else [row for row in rows if row.name == pinned]:
            if row.when.test(problem) and not self._exclusion(row):
                if self._is_preferred(row):
                    self.row = row
                    break
                self.row = self.row or row

    def verdicts(self) -> list[Verdict]:
        """One for every row, in the order tried."""
        return [Verdict(row.name, row.backend, *self._judge(row)) for row in self._rows]

    def refusal(self) -> str:
        """Why nothing was chosen; empty if something was."""
        names = [row.name for row in self._rows]
        if self.row:
            return ""
        if self._pinned is not None and self._pinned not in names:
            return f"{self.problem.operator}: {unknown('kernel', self._pinned, names)}"
        lines = [
            f"  {row.name} ({row.backend}): {self._judge(row)[1]}"
            for row in self._rows
            if self._pinned in (None, row.name)
        ]
        return "\n".join([f"no row can run {self.problem}:", *lines])

    def _exclusion(self, row: Row) -> str:
        if self._backends is not None and row.backend not in self._backends:
            return f"the policy allows only {', '.join(self._backends) or 'no backend'}"
        return "" if self._pinned in (None, row.name) else f"{self._pinned} is pinned"

    def _is_preferred(self, row: Row) -> bool:
        answer = True if row.prefer is None else row.prefer.test(self.problem)
        return self.problem.size is None if answer is None else answer

    def _judge(self, row: Row) -> tuple[Any, str]:
        if row is self.row:
            note = "" if row.prefer is None else f"; preferred for {row.prefer}"
            if not self._is_preferred(row):
                note = "; not preferred, but there is no other"
            return "chosen", f"{'pinned' if self._pinned else 'first match'}: {row.when}{note}"
        if reason := self._exclusion(row):
            return "excluded", reason
        if reason := row.when.why_not(self.problem):
            return "rejected", reason
        if row.prefer is not None and not self._is_preferred(row):
            return "not preferred", "to be worth it, " + row.prefer.why_not(self.problem)
        return "outranked", "matches, but comes later"


@dataclass(frozen=True, slots=True)
class Explanation:
    """Every row's verdict on one problem. Print it.

    `chosen` is a row's name, or `None` with the cause in `reason`.
    """

    problem: str
    chosen: str | None
    verdicts: tuple[Verdict, ...] = ()
    reason: str = ""

    def __str__(self) -> str:
        if not self.verdicts:
            return self.reason
        width = max(len(f"{verdict.name} ({verdict.backend})") for verdict in self.verdicts)
        # Rows that could run are the news, so they go above the long list of those that cannot.
        ranked = sorted(self.verdicts, key=lambda v: v.status in ("excluded", "rejected"))
        lines = [
            f"  {v.status:13}  {f'{v.name} ({v.backend})':{width}}  {v.reason}" for v in ranked
        ]
        heading = self.problem if self.chosen else self.reason.splitlines()[0]
        return "\n".join([heading, *lines])
