"""Choosing a row: the one pure function behind `validate`, `configure` and `explain`."""

import dataclasses
import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from ukernel.core.errors import ValidationError, unknown
from ukernel.core.problem import Problem
from ukernel.core.quantization import Quantization
from ukernel.registry.implementations import LOCAL, REFERENCE, Implementation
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


def in_order(
    implementations: Iterable[Implementation], backends: tuple[str, ...] | None
) -> list[Implementation]:
    """Rows as they are tried. The sort is stable, so registration order breaks ties."""
    listed = backends or ()

    def rank(implementation: Implementation) -> tuple[int, bool, int, bool, str]:
        place = (
            listed.index(implementation.backend)
            if implementation.backend in listed
            else len(listed)
        )
        return (
            place,
            implementation.backend == REFERENCE,
            -implementation.priority,
            implementation.backend == LOCAL,
            implementation.backend,
        )

    return sorted(implementations, key=rank)


def is_built_in(implementation: Implementation) -> bool:
    """Whether this is a reference, or one of ukernel's own rows."""
    return implementation.backend == REFERENCE or implementation.backend in BUILT_IN


def problem_for(
    implementation: Implementation, problem: Problem, new: Mapping[str, Selector]
) -> Problem:
    """The problem as the row's author knew it: without the new parameters that it does not take."""
    hidden = (new.keys() - implementation.takes) & problem.params.keys()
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
        implementations: Sequence[Implementation],
        policy: Policy,
        pinned: str | None,
        new: Mapping[str, Selector],
        evidence: Evidence | None = None,
    ) -> None:
        self.problem, self._implementations, self._policy, self._pinned = (
            problem,
            implementations,
            policy,
            pinned,
        )
        self._new, self._evidence = new, evidence
        self._answers: list[tuple[_Question, object]] = []  # those that may change
        self._novelties = {
            name for name, is_new in new.items() if self._ask(is_new.test, is_new) is not False
        }
        self._tried: list[Implementation] = []
        offered = (
            implementations
            if pinned is None
            else [
                implementation
                for implementation in implementations
                if implementation.name == pinned
            ]
        )
        self.implementation = self.first_match = first = self._first_match(offered)
        if evidence and first and pinned is None:
            faster = [
                implementation
                for implementation in implementations
                if evidence.ever_beats(implementation, first)
            ]
            if policy.backends is not None:  # the policy's order stands
                faster = [
                    implementation
                    for implementation in faster
                    if implementation.backend == first.backend
                ]
            self.implementation = evidence.winner(first, self.contenders(faster))

    def chosen(self) -> Implementation:
        """The row. If there is none, this raises the reason."""
        if self.implementation is None:
            raise ValidationError(self.refusal())
        return self.implementation

    def contenders(self, implementations: Iterable[Implementation]) -> list[Implementation]:
        """Those of these rows that a measurement may choose.

        They match, and the policy allows them. A built-in one gives the bits of the first built-in
        match, so that a profile cannot change what ukernel itself computes.
        """
        matching = list(filter(self._can_run, implementations))
        if not any(map(is_built_in, matching)):
            return matching
        usual = self._first_match(filter(is_built_in, self._implementations))
        assert usual is not None
        return [
            implementation
            for implementation in matching
            if implementation is usual
            or not is_built_in(implementation)
            or (implementation.bits and implementation.bits == usual.bits)
        ]

    @property
    def figures(self) -> str:
        """The times that decided the choice; empty if it is the first match."""
        if (
            self._evidence
            and self.implementation
            and self.first_match
            and self.implementation is not self.first_match
        ):
            return self._evidence.figures(self.implementation, self.first_match)
        return ""

    @property
    def problem_for_chosen(self) -> Problem:
        """What the chosen row's `prepare` is given."""
        return (
            problem_for(self.implementation, self.problem, self._new)
            if self.implementation
            else self.problem
        )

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

        def could_change(implementation: Implementation) -> bool:
            untaken = (
                is_new for name, is_new in self._new.items() if name not in implementation.takes
            )
            deciding = implementation.when, implementation.prefer, *untaken
            if not any(each is not None and is_affected(each) for each in deciding):
                return False
            steady = [
                c for c in implementation.conditions if not (is_affected(c) or c.reads >= STATE)
            ]
            return not self._policy.objection(implementation) and all(
                c(self.problem) for c in steady
            )

        return any(map(could_change, self._tried))

    def verdict(self, implementation: Implementation) -> Verdict:
        """What became of one row."""
        return Verdict(implementation.name, implementation.backend, *self._judge(implementation))

    def explanation(self, left_out: Iterable[str] = ()) -> "Explanation":
        """What `explain` returns. The backends that are `left_out` have no rows to judge."""
        chosen = self.implementation.name if self.implementation else None
        verdicts = tuple(map(self.verdict, self._implementations))
        reason = "the policy leaves this backend out, so it is not loaded"
        verdicts += tuple(Verdict("*", backend, "excluded", reason) for backend in left_out)
        return Explanation(str(self.problem), chosen, verdicts, self.refusal(), self.figures)

    def why_it_fell_back(self) -> str:
        """For the reference or a `portable` row, why the nearest of the others did not run."""
        if self.implementation is None or self.implementation.backend not in _FALLBACKS:
            return ""
        if self._pinned or self.figures:
            return "it is pinned" if self._pinned else f"by measurement, {self.figures}"

        def distance(implementation: Implementation) -> tuple[bool, int]:
            failed = [part for part in implementation.conditions if not part(self.problem)]
            return any(part.reads == HOST for part in failed), len(failed)

        others = [
            implementation
            for implementation in self._implementations
            if implementation.backend not in _FALLBACKS
        ]
        if not others:
            return "there is no faster row"
        nearest = min(others, key=distance)
        return f"{nearest.name}: {self._judge(nearest)[1]}"

    def log(self) -> None:
        """Tell the `ukernel` logger what was chosen."""
        if self.implementation is not None:
            _log.debug(
                "%s: chose %s (%s)",
                self.problem,
                self.implementation.name,
                self.implementation.backend,
            )

    def refusal(self) -> str:
        """Why nothing was chosen; empty if something was."""
        if self.implementation:
            return ""
        if not self._tried:
            names = [implementation.name for implementation in self._implementations]
            return f"{self.problem.operator}: {unknown('kernel', self._pinned, names)}"
        lines = [
            f"  {implementation.name} ({implementation.backend}): {self._judge(implementation)[1]}"
            for implementation in self._tried
        ]
        return "\n".join([f"no row can run {self.problem}:", *lines])

    def _ask(self, question: _Question, about: Selector) -> object:
        answer = question(self.problem)
        if about.reads >= STATE:
            self._answers.append((question, answer))
        return answer

    def _first_match(self, implementations: Iterable[Implementation]) -> Implementation | None:
        fallback = None
        for implementation in filter(self._can_run, implementations):
            if implementation.prefer is None or self._ask(
                implementation.is_preferred, implementation.prefer
            ):
                return implementation
            fallback = fallback or implementation
        return fallback

    def _can_run(self, implementation: Implementation) -> bool:
        self._tried.append(implementation)
        if not self._novelties <= implementation.takes:
            return False
        if not implementation.when.reads >= STATE:
            return bool(implementation.when.test(self.problem)) and not self._policy.objection(
                implementation
            )
        # A predicate is asked last, so that it has a say only where the rest of `when` holds.
        conditions = sorted(
            implementation.conditions, key=lambda condition: condition.reads >= STATE
        )
        return not self._policy.objection(implementation) and all(
            self._ask(c, c) for c in conditions
        )

    def _judge(self, implementation: Implementation) -> tuple[Any, str]:
        if implementation is self.implementation and self.figures:
            return "chosen", f"by measurement, {self.figures}"
        if implementation is self.first_match and self.figures:
            return "outranked", "the first match, but it lost when measured"
        if implementation is self.implementation:
            note = (
                "" if implementation.prefer is None else f"; preferred for {implementation.prefer}"
            )
            if not implementation.is_preferred(self.problem):
                note = "; not preferred, but there is no other"
            return (
                "chosen",
                f"{'pinned' if self._pinned else 'first match'}: {implementation.when}{note}",
            )
        if reason := self._policy.objection(implementation):
            return "excluded", reason
        if self._pinned not in (None, implementation.name):
            return "excluded", f"{self._pinned} is pinned"
        if reason := implementation.when.why_not(self.problem):
            return "rejected", reason
        if untaken := sorted(self._novelties - implementation.takes):
            found = self._new[untaken[0]].found(self.problem)
            return "rejected", f"does not say takes={untaken}, which is new; {found}"
        if implementation.prefer is not None and not implementation.is_preferred(self.problem):
            return "not preferred", "to be worth it, " + implementation.prefer.why_not(self.problem)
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
