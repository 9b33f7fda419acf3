"""Times rivals in interleaved rounds, so that a slow spell of the machine falls on them all."""

import math
import multiprocessing
import random
import statistics
import time
from collections.abc import Callable, Mapping
from timeit import Timer
from typing import Any, TypeVar

Key = TypeVar("Key")

ROUNDS = 15
BATCH_SECONDS = 0.004
# Megabytes take about five passes to win the last cache back from the previous rival.
WARM_UP_CALLS = 6
# A call this long is not bound by a cache, or does not fit one.
COLD_SECONDS = 0.01
# A long call that is this many times the fastest needs no precise figure.
FAR_BEHIND, FEW_ROUNDS = 4, 3
TURNS = 7
TURN_SECONDS = 0.06
# Longer than any peer's threads spin for more work.
PAUSE_SECONDS = 0.1


def race(calls: Mapping[Key, Callable[[], Any] | Timer]) -> dict[Key, float]:
    """Each rival's seconds per call: the median over rounds, which run in shuffled order."""
    timers = {key: c if isinstance(c, Timer) else Timer(c) for key, c in calls.items()}
    estimates = {key: _estimate(timer) for key, timer in timers.items()}
    samples = {key: [] for key in timers}
    shuffler = random.Random(0)
    hopeless = max(COLD_SECONDS, FAR_BEHIND * min(estimates.values()))
    for round_ in range(ROUNDS):
        for key in shuffler.sample(list(timers), len(timers)):
            if round_ >= FEW_ROUNDS and estimates[key] > hopeless:
                continue
            count = math.ceil(BATCH_SECONDS / estimates[key])
            if estimates[key] < COLD_SECONDS:
                timers[key].timeit(max(WARM_UP_CALLS, count // 4))
            samples[key].append(timers[key].timeit(count) / count)
    return {key: statistics.median(times) for key, times in samples.items()}


def race_in_turns(calls: Mapping[Key, Callable[[], Any]]) -> dict[Key, float]:
    """The same for rivals with threads of their own, which get a pause to go to sleep in."""
    samples = {key: [] for key in calls}
    for _ in range(TURNS):
        for key, call in calls.items():
            time.sleep(PAUSE_SECONDS)
            times, end = [], time.perf_counter() + TURN_SECONDS
            while time.perf_counter() < end:
                times.append(once(call))
            samples[key].append(statistics.median(times))
    return {key: statistics.median(times) for key, times in samples.items()}


def once(call: Callable[[], Any]) -> float:
    """The seconds of one call, for work that happens only the first time."""
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def in_fresh_process(function: Callable[..., Any], *args: Any) -> Any:
    """Call a function where nothing has been compiled or cached."""
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply(function, args)


def _estimate(timer: Timer) -> float:
    timer.timeit(1)
    count = 1
    while (seconds := timer.timeit(count)) < BATCH_SECONDS / 4:
        count *= 4
    return seconds / count
