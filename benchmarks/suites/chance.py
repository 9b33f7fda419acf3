"""One-shot calls on problems that are drawn by chance, beside NumPy, SciPy or PyTorch.

`CHANCE_SEED` chooses the draw. With `CHANCE_THREADS` set, the rival is ukernel on one thread.
"""

import os
import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import threadpoolctl
import torch

import ukernel as uk
from benchmarks import chance, timing
from benchmarks.tables import Table

COUNT, WORST_SHOWN = 500, 30
ALLOWANCE = 2e-6  # seconds, for our call, in the two floors
_SECONDS_EACH = 0.012


def _check(problem: chance.Problem) -> None:
    given, expected = np.asarray(problem.ours()), np.asarray(problem.theirs())
    assert given.shape == expected.shape and given.flags.c_contiguous, problem.words
    given, expected = (
        given.ravel()[:: given.size // 50_000 + 1],
        expected.ravel()[:: given.size // 50_000 + 1],
    )
    unit = {"e": 0.02, "f": 1e-4, "d": 1e-7}.get(given.dtype.char, 0)
    if problem.scale and given.dtype == np.float16:  # the peers add in 16 bits, and go far wrong
        return
    np.testing.assert_allclose(
        given, expected, unit, unit * (problem.scale + 1), err_msg=problem.words
    )


def best_times(*calls: Callable[[], Any]) -> list[float]:
    """Each one's best time, over two rounds."""
    best = [np.inf] * len(calls)
    for k, call in [*enumerate(calls)] * 2:
        end = time.perf_counter() + _SECONDS_EACH
        best[k] = min(best[k], timing.once(call))
        while time.perf_counter() < end:
            best[k] = min(best[k], timing.once(call))
    return best


def _on(threads: int, call: Callable[[], Any]) -> Callable[[], Any]:
    policy = uk.registry.policy.current_policy()._replace(threads=threads)

    def run() -> Any:
        with uk.registry.policy.under(policy):
            return call()

    return run


@np.errstate(all="ignore")
def _measure(number: int, problem: chance.Problem, threads: int) -> dict[str, Any]:
    _check(problem)
    calls = (
        (_on(threads, problem.ours), _on(1, problem.ours))
        if threads
        else (problem.ours, problem.theirs)
    )
    for _ in range(2):
        calls[0]()
    ours, theirs = best_times(*calls)
    return {
        "case": f"#{number} {problem.words}",
        "µs": ours * 1e6,
        "speed-up": theirs / ours,
        "_family": problem.family,
        "_allowing": theirs / max(ours - ALLOWANCE, 1e-9),
    }


def run(wanted: Callable[[str], bool]) -> Iterator[Table]:
    seed, threads = (int(os.environ.get(f"CHANCE_{name}", 0)) for name in ("SEED", "THREADS"))
    torch.set_num_threads(1)
    with threadpoolctl.threadpool_limits(1):
        rows = [_measure(*each, threads) for each in chance.problems(seed, COUNT, wanted)]
    if not rows:
        return
    rows.sort(key=lambda row: row["speed-up"])
    table = Table(
        f"The worst of {len(rows)} problems drawn by chance, from seed {seed}", rows[:WORST_SHOWN]
    )
    for family in dict.fromkeys(["", *sorted(row["_family"] for row in rows)]):
        own = [row for row in rows if family in ("", row["_family"])]
        mean = statistics.geometric_mean(row["speed-up"] for row in own)
        under = [sum(row["_allowing"] < floor for row in own) for floor in (0.9, 0.5)]
        table.notes.append(
            f"{family.replace('_', ' ').capitalize() or 'All'}: geometric mean {mean:.2f}×; "
            f"{under[0]} of {len(own)} under 0.9×, and {under[1]} under 0.5×."
        )
    yield table
