"""Timing several rows fairly on one problem."""

import statistics
import timeit
import warnings
from collections.abc import Callable, Iterable, Mapping
from time import perf_counter
from typing import NamedTuple

import numpy as np

from ukernel.core.errors import ValidationError, summary
from ukernel.registry.cases import Case
from ukernel.registry.implementations import Implementation
from ukernel.registry.policy import current_policy, under
from ukernel.registry.profile.measurements import Timing
from ukernel.testing.harness import Fault
from ukernel.testing.lookup import harness_for
from ukernel.testing.samples import AnyOperator

_ROUNDS, _FEWEST_ROUNDS = 15, 3
_SECONDS_PER_TURN = 0.0005  # short enough that most turns escape the scheduler
_SECONDS_PER_FUNCTION = 0.1  # after which a slow one sits out the further rounds
_SHORTEST_CALL = 1e-8


class Race(NamedTuple):
    """By name, the times of the rows that gave the right result, and the faults of the others."""

    timings: dict[str, Timing]
    faults: dict[str, str]


def race(operator: AnyOperator, case: Case, implementations: Iterable[Implementation]) -> Race:
    """Compare each row with the reference on a case of known sizes, and time those that agree."""
    calls, faults = {}, {}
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
        return Race(timed(calls), faults)


def timed(calls: Mapping[str, Callable[[], object]]) -> dict[str, Timing]:
    """Seconds per call. The functions take turns, so that a busy machine slows them alike."""
    timers = {name: timeit.Timer(call, timer=perf_counter) for name, call in calls.items()}

    def turn(name: str, count: int) -> float:
        try:
            return max(timers[name].timeit(count) / count, _SHORTEST_CALL)
        except Exception as error:
            raise ValidationError(f"{name} raised {summary(error)} when called again") from error

    warm_up = {name: min(turn(name, 1), turn(name, 1)) for name in timers}
    times: dict[str, list[float]] = {name: [] for name in timers}
    for done in range(_ROUNDS):
        for name, own in times.items():
            best = min([warm_up[name], *own])
            if done < _FEWEST_ROUNDS or done * best < _SECONDS_PER_FUNCTION:
                own.append(turn(name, int(_SECONDS_PER_TURN / best) + 1))
    return {
        name: Timing(_rounded(min(own)), _rounded(statistics.median(own)))
        for name, own in times.items()
    }


def _rounded(seconds: float) -> float:
    return float(f"{seconds:.4g}")
