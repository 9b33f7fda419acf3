"""Choosing a row: the one pure function behind `validate`, `configure` and `explain`."""

import dataclasses
import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from ukernel.core.errors import ValidationError, unknown
from ukernel.core.problem import Problem
from ukernel.core.quantization import Quantization
from ukernel.registry.implementations import LOCAL, REFERENCE, Row
from ukernel.registry.plugins import BUILT_IN
from ukernel.registry.policy import Policy
from ukernel.registry.profile.measurements import Evidence
from ukernel.selectors.base import HOST, SCALE, STATE, Reads, Selector

_log = logging.getLogger("ukernel")

_Question = Callable[[Problem], object]
_FALLBACKS = (REFERENCE, "portable")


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

    def rank(row: Row) -> tuple[int, bool, int, bool, str]:
        place = listed.index(row.backend) if row.backend in listed else len(listed)
        return place, row.backend == REFERENCE, -row.priority, row.backend == LOCAL, row.backend

    return sorted(rows, key=rank)


def is_built_in(row: Row) -> bool:
    """Whether this is a reference, or one of ukernel's own rows."""
    return row.backend == REFERENCE or row.backend in BUILT_IN


def problem_for(row: Row, problem: Problem, new: Mapping[str, Selector]) -> Problem:
    """The problem as the row's author knew it: without the new parameters that it does not take."""
    hidden = (new.keys() - row.takes) & problem.params.keys()
    if not hidden:
        return problem
    params = {name: value for name, value in problem.params.items() if name not in hidden}
    return dataclasses.replace(problem, params=params)


class Selection:
    """The row chosen for a problem. Reasons are worked out only if they are asked for.

    `new` is the operator's: what only those rows are offered that say they take it. The
    `first_match` is chosen, unless the profile's `evidence` is that another row is faster.
    """

    def __init__(
        self,
        problem: Problem,
        rows: Sequence[Row],
        policy: Policy,
        pinned: str | None,
        new: Mapping[str, Selector],
        evidence: Evidence | None = None,
    ) -> None:
        self.problem, self._rows, self._policy, self._pinned = problem, rows, policy, pinned
        self._new, self._evidence = new, evidence
        self._answers: list[tuple[_Question, object]] = []  # those that may change
        self._novelties = {
            name for name, is_new in new.items() if self._ask(is_new.test, is_new) is not False
        }
        self._tried: list[Row] = []
        offered = rows if pinned is None else [row for row in rows if row.name == pinned]
        self.row = self.first_match = first = self._first_match(offered)
        if evidence and first and pinned is None:
            faster = [row for row in rows if evidence.ever_beats(row, first)]
            if policy.backends is not None:  # the policy's order stands
                faster = [row for row in faster if row.backend == first.backend]
            self.row = evidence.winner(first, self.contenders(faster))

    def chosen(self) -> Row:
        """The row. If there is none, this raises the reason."""
        if self.row is None:
            raise ValidationError(self.refusal())
        return self.row

    def contenders(self, rows: Iterable[Row]) -> list[Row]:
        """Those of these rows that a measurement may choose.

        They match, and the policy allows them. A built-in one gives the bits of the first built-in
        match, so that a profile cannot change what ukernel itself computes.
        """
        matching = list(filter(self._can_run, rows))
        if not any(map(is_built_in, matching)):
            return matching
        usual = self._first_match(filter(is_built_in, self._rows))
        assert usual is not None
        return [
            row
            for row in matching
            if row is usual or not is_built_in(row) or (row.bits and row.bits == usual.bits)
        ]

    @property
    def figures(self) -> str:
        """The times that decided the choice; empty if it is the first match."""
        if self._evidence and self.row and self.first_match and self.row is not self.first_match:
            return self._evidence.figures(self.row, self.first_match)
        return ""

    @property
    def problem_for_row(self) -> Problem:
        """What the chosen row's `prepare` is given."""
        return problem_for(self.row, self.problem, self._new) if self.row else self.problem

    @property
    def recheck(self) -> Callable[..., bool] | None:
        """`None` if no `predicate` had a say. Else a function that says if the choice still stands.

        It asks those predicates again, about this problem or about one that it is given.
        """
        answers = self._answers

        def stands(problem: Problem = self.problem) -> bool:
            return all(question(problem) is answer for question, answer in answers)

        return stands if answers else None

    def reads(self, facts: Reads) -> bool:
        """Whether a change in these facts alone, such as `SCALE`, could have changed the choice."""
        return self.turns_on(lambda selector: bool(selector.reads & facts))

    def reads_parameter(self, name: str) -> bool:
        """Whether another value could have changed the choice, the dtypes and shapes being equal.

        For a `Quantization`, that is another scale, which the operands would carry too.
        """
        is_a_scale = isinstance(self.problem.params.get(name), Quantization)
        return self.turns_on(
            lambda selector: (
                selector.reads_parameter(name) or (is_a_scale and selector.reads >= SCALE)
            )
        )

    def turns_on(self, is_affected: Callable[[Selector], bool]) -> bool:
        """Whether the selectors for which this is true could have changed the choice."""

        def could_change(row: Row) -> bool:
            untaken = (is_new for name, is_new in self._new.items() if name not in row.takes)
            deciding = row.when, row.prefer, *untaken
            if not any(each is not None and is_affected(each) for each in deciding):
                return False
            steady = [c for c in row.conditions if not (is_affected(c) or c.reads >= STATE)]
            return not self._policy.objection(row) and all(c(self.problem) for c in steady)

        return any(map(could_change, self._tried))

    def verdict(self, row: Row) -> Verdict:
        """What became of one row."""
        return Verdict(row.name, row.backend, *self._judge(row))

    def explanation(self, left_out: Iterable[str] = ()) -> "Explanation":
        """What `explain` returns. The backends that are `left_out` have no rows to judge."""
        chosen = self.row.name if self.row else None
        verdicts = tuple(map(self.verdict, self._rows))
        reason = "the policy leaves this backend out, so it is not loaded"
        verdicts += tuple(Verdict("*", backend, "excluded", reason) for backend in left_out)
        return Explanation(str(self.problem), chosen, verdicts, self.refusal(), self.figures)

    def why_it_fell_back(self) -> str:
        """For the reference or a `portable` row, why the nearest of the others did not run."""
        if self.row is None or self.row.backend not in _FALLBACKS:
            return ""
        if self._pinned or self.figures:
            return "it is pinned" if self._pinned else f"by measurement, {self.figures}"

        def distance(row: Row) -> tuple[bool, int]:
            failed = [part for part in row.conditions if not part(self.problem)]
            return any(part.reads == HOST for part in failed), len(failed)

        others = [row for row in self._rows if row.backend not in _FALLBACKS]
        if not others:
            return "there is no faster row"
        nearest = min(others, key=distance)
        return f"{nearest.name}: {self._judge(nearest)[1]}"

    def log(self) -> None:
        """Tell the `ukernel` logger what was chosen."""
        if self.row is not None:
            _log.debug("%s: chose %s (%s)", self.problem, self.row.name, self.row.backend)

    def refusal(self) -> str:
        """Why nothing was chosen; empty if something was."""
        if self.row:
            return ""
        if not self._tried:
            names = [row.name for row in self._rows]
            return f"{self.problem.operator}: {unknown('kernel', self._pinned, names)}"
        lines = [f"  {row.name} ({row.backend}): {self._judge(row)[1]}" for row in self._tried]
        return "\n".join([f"no row can run {self.problem}:", *lines])

    def _ask(self, question: _Question, about: Selector) -> object:
        answer = question(self.problem)
        if about.reads >= STATE:
            self._answers.append((question, answer))
        return answer

    def _first_match(self, rows: Iterable[Row]) -> Row | None:
        fallback = None
        for row in filter(self._can_run, rows):
            if row.prefer is None or self._ask(row.is_preferred, row.prefer):
                return row
            fallback = fallback or row
        return fallback

    def _can_run(self, row: Row) -> bool:
        self._tried.append(row)
        if not self._novelties <= row.takes:
            return False
        if not row.when.reads >= STATE:
            return bool(row.when.test(self.problem)) and not self._policy.objection(row)
        # A predicate is asked last, so that it has a say only where the rest of `when` holds.
        conditions = sorted(row.conditions, key=lambda condition: condition.reads >= STATE)
        return not self._policy.objection(row) and all(self._ask(c, c) for c in conditions)

    def _judge(self, row: Row) -> tuple[Any, str]:
        if row is self.row and self.figures:
            return "chosen", f"by measurement, {self.figures}"
        if row is self.first_match and self.figures:
            return "outranked", "the first match, but it lost when measured"
        if row is self.row:
            note = "" if row.prefer is None else f"; preferred for {row.prefer}"
            if not row.is_preferred(self.problem):
                note = "; not preferred, but there is no other"
            return "chosen", f"{'pinned' if self._pinned else 'first match'}: {row.when}{note}"
        if reason := self._policy.objection(row):
            return "excluded", reason
        if self._pinned not in (None, row.name):
            return "excluded", f"{self._pinned} is pinned"
        if reason := row.when.why_not(self.problem):
            return "rejected", reason
        if untaken := sorted(self._novelties - row.takes):
            found = self._new[untaken[0]].found(self.problem)
            return "rejected", f"does not say takes={untaken}, which is new; {found}"
        if row.prefer is not None and not row.is_preferred(self.problem):
            return "not preferred", "to be worth it, " + row.prefer.why_not(self.problem)
        return "outranked", "matches, but comes later"


@dataclass(frozen=True, slots=True)
class Explanation:
    """Every row's verdict on one problem. Print it.

    `chosen` is a row's name, or `None` with the cause in `reason`. If the profile decided,
    `measured` has the figures.
    """

    problem: str
    chosen: str | None
    verdicts: tuple[Verdict, ...] = ()
    reason: str = ""
    measured: str = ""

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
