"""Two threads against one."""

from collections.abc import Callable, Iterator

import numpy as np

import ukernel as uk
from benchmarks import timing
from benchmarks.arrays import random
from benchmarks.tables import Table
from benchmarks.task import Task

# Close together around three million, where sharing the work begins to pay.
SIZES = [int(n) for n in (1e3, 1e5, 1e6, 2e6, 3e6, 4.2e6, 6e6, 1e7, 3e7)]
CASES = {
    "add f32 (memory-bound)": (uk.add, 2, {}),
    "scaled tanh f32 (compute-bound)": (uk.tanh, 1, {"alpha": 1.7159, "beta": 2 / 3}),
}


def _measure(task: Task) -> dict[str, float | str]:
    calls, bits = {}, []
    for column, threads in {"one thread": 1, "two threads": 2}.items():
        with uk.use(threads=threads):
            kernel = task.configure()
        calls[column] = task.call(kernel)
        task.spoil()
        bits.append(calls[column]().view(np.uint8).copy())
    if not np.array_equal(*bits):
        raise AssertionError(f"{kernel} gives other bits on two threads than on one")
    seconds = timing.race(calls)
    return {
        **{column: value * 1e6 for column, value in seconds.items()},
        "speed-up": seconds["one thread"] / seconds["two threads"],
        "row": kernel.name,
    }


def run(wanted: Callable[[str], bool]) -> Iterator[Table]:
    for name, (operator, arity, params) in CASES.items():
        rows = [
            {"elements": n, **_measure(Task(operator, [random(n) for _ in range(arity)], params))}
            for n in SIZES
            if wanted(f"{name} {n}")
        ]
        if rows:
            ratios = [row["speed-up"] for row in rows]
            notes = [
                f"Speed-up: best {max(ratios):.2f}×, worst {min(ratios):.2f}×.",
                "Two threads give the same bits as one at every size.",
            ]
            yield Table(f"Threads: {name} (µs per call)", rows, notes)
