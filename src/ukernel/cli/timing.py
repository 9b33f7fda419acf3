"""Timing several functions fairly, and showing the figures."""

import timeit
from collections.abc import Callable, Mapping

from ukernel.cli.console import with_progress

_ROUNDS = 7
_SECONDS_PER_TURN = 0.01


def best_times(calls: Mapping[str, Callable[[], object]]) -> dict[str, float]:
    """Seconds per call. The functions take turns, so that a busy machine slows them alike."""
    timers = {name: timeit.Timer(call) for name, call in calls.items()}
    best = {name: min(timer.repeat(2, 1)) for name, timer in timers.items()}
    for _ in with_progress(range(_ROUNDS), _ROUNDS, "timing"):
        for name, timer in timers.items():
            count = int(_SECONDS_PER_TURN / max(best[name], 1e-7)) + 1
            best[name] = min(best[name], timer.timeit(count) / count)
    return best


def figures(seconds: float, elements: int, baseline: float) -> tuple[str, str, str]:
    """Microseconds per call, nanoseconds per element, and speed beside the baseline."""
    per_element = f"{seconds * 1e9 / elements:11.3f}" if elements else f"{'-':>11}"
    return f"{seconds * 1e6:10.2f}", per_element, f"{baseline / seconds:7.1f}x"


HEADINGS = f"{'us/call':>10}", f"{'ns/element':>11}", f"{'speed':>8}"
