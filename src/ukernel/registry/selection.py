"""Choosing an implementation: the one decision behind `validate`, `configure` and `explain`."""

import dataclasses
import logging
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, TypeAlias

from ukernel.core.errors import Status, ValidationError, unknown
from ukernel.core.problem import Problem
from ukernel.core.quantization import Quantization
from ukernel.registry.failures import BuildError, set_aside, why_set_aside
from ukernel.registry.implementations import BUILT_IN, LOCAL, REFERENCE, Implementation
from ukernel.registry.policy import Policy
from ukernel.registry.profile.measurements import Evidence
from ukernel.registry.table import TABLE
from ukernel.selectors.base import HOST, SCALE, STATE, Reads, Selector

_log = logging.getLogger("ukernel")

_Question: TypeAlias = Callable[[Problem], object]
_Outcome: TypeAlias = Literal[
    "chosen", "outranked", "not preferred", "set aside", "excluded", "rejected"
]
_FALLBACKS = (REFERENCE, "portable")


@dataclass(frozen=True, slots=True)
class Verdict:
    """What became of one implementation, and why."""

    name: str
    backend: str
    status: _Outcome
    reason: str


def in_order(
    implementations: Iterable[Implementation], backends: tuple[str, ...] | None
) -> list[Implementation]:
    """Implementations as they are tried. The sort is stable, so registration order breaks ties."""
    listed = backends or ()

    def rank(implementation: Implementation) -> tuple[int, bool, int, bool, str]:
        backend = implementation.backend
        place = listed.index(backend) if backend in listed else len(listed)
        return place, backend == REFERENCE, -implementation.priority, backend == LOCAL, backend

    return sorted(implementations, key=rank)


def is_built_in(implementation: Implementation) -> bool:
    """Whether this is a reference, or is from one of ukernel's own backends."""
    return implementation.backend in BUILT_IN


def problem_for(
    implementation: Implementation, problem: Problem, new: Mapping[str, Selector]
) -> Problem:
    """The problem as an implementation's author knew it, without later parameters."""
    hidden = (new.keys() - implementation.takes) & problem.params.keys()
    if not hidden:
        return problem
    params = {name: value for name, value in problem.params.items() if name not in hidden}
    return dataclasses.replace(problem, params=params)


class Selection:
    """The implementation chosen for a problem. Reasons are worked out only if they are asked for.

    The `first_match` is chosen, unless the profile's `evidence` is that another is faster. `new`
    is the operator's: the features that an implementation is offered only if it `takes` them.

    One that is pinned is chosen even if it is opt-in, is set aside, or failed its tuning.
    """

    def __init__(
        self,
        problem: Problem,
        implementations: Sequence[Implementation],
        policy: Policy,
        pinned: str | None,
        new: Mapping[str, Selector],
        evidence: Evidence | None = None,
        *,
        failed_tuning: Collection[Implementation] = (),
        declined: Collection[Implementation] = (),
        observer: Callable[[Problem], None] | None = None,
    ) -> None:
        """Choose among `implementations`, which are in the order in which they are tried.

        Those that `failed_tuning` gave a wrong result when they were tuned. Those that have
        `declined` returned `NotImplemented` for the call at hand. The `observer` is shown the
        problem of every call that this selection serves.
        """
        self.problem = problem
        self._implementations, self._new = implementations, new
        self._policy, self._pinned = policy, pinned
        self._evidence, self._declined, self._observer = evidence, declined, observer
        self._failed_tuning = failed_tuning if pinned is None else ()
        self._tried: list[Implementation] = []
        # The answers that may change from call to call. An observer is asked as a predicate is.
        self._answers: list[tuple[_Question, object]] = [(observer, None)] if observer else []
        self._new_in_use = {
            name for name, is_new in new.items() if self._ask(is_new.test, is_new) is not False
        }
        if pinned is not None:
            implementations = [each for each in implementations if each.name == pinned]
        self.implementation = self.first_match = self._first_match(implementations)
        if evidence and self.first_match and pinned is None:
            self.implementation = self._fastest(self.first_match, evidence)
        self._version = TABLE.version

    def chosen(self) -> Implementation:
        """The implementation. If there is none, this raises the reason."""
        if self.implementation is None:
            raise ValidationError(self.refusal())
        return self.implementation

    def status(self) -> Status:
        """What `validate` returns. It knows if the only choice has failed to build before."""
        if self.implementation and (reason := why_set_aside(self.implementation, self.problem)):
            return Status(f"{self.implementation.label(self.problem)} {reason}")
        return Status(self.refusal())

    def fall_back(self, failure: BuildError) -> None:
        """Set a failed implementation aside, so that selecting again gives something else.

        This raises the failure instead if the implementation was pinned, if nothing else can run,
        or if it is not an installed backend's.
        """
        failed = failure.implementation
        if not (failure.is_inlined or (failed is self.implementation and self._has_a_substitute())):
            raise failure
        set_aside(failure)
        if TABLE.version == self._version:  # selecting again would change nothing
            raise failure

    def contenders(self, implementations: Iterable[Implementation]) -> list[Implementation]:
        """Those of these implementations that a measurement may choose.

        They match, and the policy allows them. A built-in one gives the bits of the first built-in
        match, so that a profile cannot change what ukernel itself computes.
        """
        matching = list(filter(self._is_usable, implementations))
        usual = self._first_built_in_match() if any(map(is_built_in, matching)) else None
        if usual is None:
            return matching
        return [
            each
            for each in matching
            if each is usual or not is_built_in(each) or (each.bits and each.bits == usual.bits)
        ]

    @property
    def figures(self) -> str:
        """What the profile has that decided the choice; empty if it had no say."""
        chosen, first = self.implementation, self.first_match
        if chosen is None or first is None:
            return ""
        if self._evidence and chosen is not first:
            return self._evidence.figures(chosen, first)
        for earlier in self._implementations[: self._implementations.index(chosen)]:
            if earlier in self._failed_tuning and not self._why_unsuited(earlier):
                return f"since {earlier.name} failed the conformance kit"
        return ""

    @property
    def problem_for_chosen(self) -> Problem:
        """What the chosen implementation's `prepare` is given."""
        return problem_for(self.chosen(), self.problem, self._new)

    @property
    def recheck(self) -> Callable[..., bool] | None:
        """A function that says if the choice still stands; `None` if no `predicate` had a say.

        It asks those predicates again, about this problem or about one that it is given.
        """
        answers = self._answers

        def stands(problem: Problem = self.problem) -> bool:
            return all(question(problem) is answer for question, answer in answers)

        return stands if answers else None

    def reads(self, facts: Reads) -> bool:
        """Whether a change in these facts alone, such as `SCALE`, could have changed the choice."""
        return self.depends_on(lambda selector: bool(selector.reads & facts))

    def reads_parameter(self, name: str) -> bool:
        """Whether another value could have changed the choice, the dtypes and shapes being equal.

        For a `Quantization`, that is another scale, which the operands would carry too.
        """
        is_a_scale = isinstance(self.problem.params.get(name), Quantization)
        return self.depends_on(
            lambda selector: (
                selector.reads_parameter(name) or (is_a_scale and selector.reads >= SCALE)
            )
        )

    def depends_on(self, is_affected: Callable[[Selector], bool]) -> bool:
        """Whether the selectors for which this is true could have changed the choice."""

        def could_change(tried: Implementation) -> bool:
            untaken = (is_new for name, is_new in self._new.items() if name not in tried.takes)
            deciding = tried.when, tried.prefer, *untaken
            if not any(each is not None and is_affected(each) for each in deciding):
                return False
            return not self._objection(tried) and all(
                condition(self.problem)
                for condition in tried.conditions
                if not (is_affected(condition) or condition.reads >= STATE)
            )

        return any(map(could_change, self._tried))

    def verdict(self, implementation: Implementation) -> Verdict:
        """What became of one implementation."""
        return Verdict(implementation.name, implementation.backend, *self._judge(implementation))

    def explanation(self, left_out: Iterable[str] = ()) -> "Explanation":
        """What `explain` returns. The backends that are `left_out` have nothing to judge."""
        chosen = self.implementation.name if self.implementation else None
        verdicts = tuple(map(self.verdict, self._implementations))
        reason = "the policy leaves this backend out, so it is not loaded"
        verdicts += tuple(Verdict("*", backend, "excluded", reason) for backend in left_out)
        return Explanation(str(self.problem), chosen, verdicts, self.refusal(), self.figures)

    def why_it_fell_back(self) -> str:
        """If the reference or `portable` was chosen, why the nearest of the others was not."""
        if self.implementation is None or self.implementation.backend not in _FALLBACKS:
            return ""
        if self._pinned or self.figures:
            return "it is pinned" if self._pinned else f"by measurement, {self.figures}"

        def distance(other: Implementation) -> tuple[bool, int]:
            failed = [part for part in other.conditions if not part(self.problem)]
            return any(part.reads == HOST for part in failed), len(failed)

        others = [each for each in self._implementations if each.backend not in _FALLBACKS]
        if not others:
            return "there is no faster implementation"
        nearest = min(others, key=distance)
        return f"{nearest.name}: {self.verdict(nearest).reason}"

    def log(self) -> None:
        """Tell the `ukernel` logger, and any observer, of a choice that is to be used."""
        if (chosen := self.implementation) is not None:
            _log.debug("%s: chose %s (%s)", self.problem, chosen.name, chosen.backend)
            if self._observer:
                self._observer(self.problem)

    def refusal(self) -> str:
        """Why nothing was chosen; empty if something was."""
        if self.implementation:
            return ""
        if not self._tried:
            names = [each.name for each in self._implementations]
            return f"{self.problem.operator}: {unknown('kernel', self._pinned, names)}"
        verdicts = map(self.verdict, dict.fromkeys(self._tried))
        lines = [f"  {verdict.name} ({verdict.backend}): {verdict.reason}" for verdict in verdicts]
        return "\n".join([f"no implementation can run {self.problem}:", *lines])

    def _ask(self, question: _Question, about: Selector) -> object:
        answer = question(self.problem)
        if about.reads >= STATE:
            self._answers.append((question, answer))
        return answer

    def _first_match(self, implementations: Iterable[Implementation]) -> Implementation | None:
        """The first that is preferred; or else one that is not; or else one that is set aside."""
        not_preferred = last_resort = None
        for match in filter(self._can_run, implementations):
            if why_set_aside(match, self.problem):
                last_resort = last_resort or match
            elif match.prefer is None or self._ask(match.is_preferred, match.prefer):
                return match
            else:
                not_preferred = not_preferred or match
        return not_preferred or last_resort

    def _first_built_in_match(self) -> Implementation | None:
        return self._first_match(filter(is_built_in, self._implementations))

    def _fastest(self, first: Implementation, evidence: Evidence) -> Implementation:
        if not is_built_in(first) and (usual := self._first_built_in_match()):
            self._evidence = evidence = evidence.inherited_by(usual, self._implementations)
        faster = [each for each in self._implementations if evidence.ever_beats(each, first)]
        if self._policy.backends is not None:  # the policy's order of backends stands
            faster = [each for each in faster if each.backend == first.backend]
        return evidence.winner(first, self.contenders(faster))

    def _has_a_substitute(self) -> bool:
        others = (each for each in self._implementations if each is not self.implementation)
        return self._pinned is None and any(map(self._is_usable, others))

    def _is_usable(self, implementation: Implementation) -> bool:
        return self._can_run(implementation) and not why_set_aside(implementation, self.problem)

    def _objection(self, implementation: Implementation) -> str:
        return self._policy.objection(implementation, implementation.name == self._pinned)

    def _is_allowed(self, candidate: Implementation) -> bool:
        is_barred = candidate in self._failed_tuning or candidate in self._declined
        return not (is_barred or self._objection(candidate))

    def _can_run(self, candidate: Implementation) -> bool:
        self._tried.append(candidate)
        if not self._new_in_use <= candidate.takes:
            return False
        if not candidate.when.reads >= STATE:
            return bool(candidate.when.test(self.problem)) and self._is_allowed(candidate)
        if not self._is_allowed(candidate):
            return False
        # A predicate is asked last, so that it has a say only where the rest of `when` holds.
        conditions = sorted(candidate.conditions, key=lambda condition: condition.reads >= STATE)
        return all(self._ask(condition, about=condition) for condition in conditions)

    def _judge(self, candidate: Implementation) -> tuple[_Outcome, str]:
        if candidate is self.implementation:
            return "chosen", self._why_chosen(candidate)
        if candidate is self.first_match:
            return "outranked", "the first match, but it lost when measured"
        if unsuited := self._why_unsuited(candidate):
            return unsuited
        if candidate in self._declined:
            return "rejected", "it returned NotImplemented"
        if candidate in self._failed_tuning:
            return "rejected", "it failed the conformance kit when it was tuned; mend it and retune"
        if reason := why_set_aside(candidate, self.problem):
            return "set aside", f"it {reason}"
        if candidate.prefer is not None and not candidate.is_preferred(self.problem):
            return "not preferred", f"to be worth it, {candidate.prefer.why_not(self.problem)}"
        return "outranked", "matches, but comes later"

    def _why_chosen(self, chosen: Implementation) -> str:
        if figures := self.figures:
            return f"by measurement, {figures}"
        reason = f"{'pinned' if self._pinned else 'first match'}: {chosen.when}"
        if failure := why_set_aside(chosen, self.problem):
            return f"{reason}; there is no other, but last time it {failure}"
        if not chosen.is_preferred(self.problem):
            return f"{reason}; not preferred, but there is no other"
        return reason if chosen.prefer is None else f"{reason}; preferred for {chosen.prefer}"

    def _why_unsuited(self, candidate: Implementation) -> tuple[_Outcome, str] | None:
        """Why the policy, the pin or its own selector rules an implementation out, if any does."""
        if reason := self._objection(candidate):
            return "excluded", reason
        if self._pinned not in (None, candidate.name):
            return "excluded", f"{self._pinned} is pinned"
        if reason := candidate.when.why_not(self.problem):
            return "rejected", reason
        if untaken := sorted(self._new_in_use - candidate.takes):
            found = self._new[untaken[0]].found(self.problem)
            return "rejected", f"does not say takes={untaken}, which is new; {found}"
        return None


@dataclass(frozen=True, slots=True)
class Explanation:
    """Every implementation's verdict on one problem. Print it.

    Attributes:
        chosen: The name of the implementation that would run, or `None`.
        reason: The cause, if none would.
        verdicts: For each implementation, its `name`, `backend`, `status` and `reason`.
        measured: The times that decided, if the profile did.
    """

    problem: str
    chosen: str | None
    verdicts: tuple[Verdict, ...] = ()
    reason: str = ""
    measured: str = ""

    def __str__(self) -> str:
        if not self.verdicts:
            return self.reason
        # Those that could run are the news, so they go above the long list of those that cannot.
        ranked = sorted(self.verdicts, key=lambda each: each.status in ("excluded", "rejected"))
        names = [f"{verdict.name} ({verdict.backend})" for verdict in ranked]
        width = max(map(len, names))
        lines = [
            f"  {verdict.status:13}  {name:{width}}  {verdict.reason}"
            for verdict, name in zip(ranked, names, strict=True)
        ]
        heading = self.problem if self.chosen else self.reason.splitlines()[0]
        return "\n".join([heading, *lines])
