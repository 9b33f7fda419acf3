"""Timing several implementations fairly on one problem."""

import statistics
import timeit
import warnings
from collections.abc import Callable, Iterable, Mapping
from time import perf_counter
from typing import NamedTuple

import numpy as np

from ukernel.core.errors import ValidationError, summary
from ukernel.registry.cases import Case
from ukernel.registry.implementations import REFERENCE, Implementation
from ukernel.registry.policy import current_policy, under
from ukernel.registry.profile.measurements import Timing
from ukernel.testing.harness import Fault, TrialDeclined
from ukernel.testing.lookup import harness_for
from ukernel.testing.samples import AnyOperator

_ROUNDS, _MIN_ROUNDS = 15, 3
_SECONDS_PER_ROUND = 0.0005  # for each function; so short that most rounds escape the scheduler
_SECONDS_PER_FUNCTION = 0.1  # after which a slow one sits out the further rounds
_MIN_SECONDS_PER_CALL = 1e-8


class Race(NamedTuple):
    """By name: the times of those that were right, the faults of the wrong, and who declined."""

    timings: dict[str, Timing]
    faults: dict[str, str]
    declined: set[str]


def race(operator: AnyOperator, case: Case, implementations: Iterable[Implementation]) -> Race:
    """On a case of known sizes, time the implementations that agree with the reference."""
    calls, faults, declined = {}, {}, set()
    with (
        under(current_policy().with_reference()),
        warnings.catch_warnings(action="ignore"),
        np.errstate(all="ignore"),
    ):
        call_of = harness_for(operator).workload(case)
        for implementation in implementations:
            try:
                calls[implementation.name] = call_of(implementation)
            except Fault as fault:
                faults[implementation.name] = str(fault)
            except TrialDeclined:
                declined.add(implementation.name)
        if REFERENCE in faults:  # such as a function that draws random numbers
            what = f"a second call {faults[REFERENCE]}"
            raise ValidationError(f"the reference is not repeatable, so none is timed: {what}")
        return Race(timed(calls), faults, declined)


def timed(calls: Mapping[str, Callable[[], object]]) -> dict[str, Timing]:
    """Seconds per call. The functions alternate, so that a busy machine slows them alike."""
    timers = {name: timeit.Timer(call, timer=perf_counter) for name, call in calls.items()}

    def seconds_per_call(name: str, calls: int) -> float:
        try:
            return max(timers[name].timeit(calls) / calls, _MIN_SECONDS_PER_CALL)
        except Exception as error:
            raise ValidationError(f"{name} raised {summary(error)} when called again") from error

    warm_up = {name: min(seconds_per_call(name, 1), seconds_per_call(name, 1)) for name in timers}
    rounds: dict[str, list[float]] = {name: [] for name in timers}
    for done in range(_ROUNDS):
        for name, times in rounds.items():
            best = min([warm_up[name], *times])
            if done < _MIN_ROUNDS or done * best < _SECONDS_PER_FUNCTION:
                times.append(seconds_per_call(name, int(_SECONDS_PER_ROUND / best) + 1))
    return {
        name: Timing(_rounded(min(times)), _rounded(statistics.median(times)))
        for name, times in rounds.items()
    }


def _rounded(seconds: float) -> float:
    return float(f"{seconds:.4g}")
