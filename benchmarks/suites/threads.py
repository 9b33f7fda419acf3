"""Two threads against one."""

from collections.abc import Callable, Iterator

import numpy as np

import ukernel as uk
from benchmarks import timing
from benchmarks.arrays import random
from benchmarks.tables import Table
from benchmarks.task import Task

SIZES = [3 << power for power in range(11, 23, 2)]
WIDTH = 384


def _rows(size: int) -> np.ndarray:
    return random(size).reshape(-1, WIDTH)


CASES = {
    "add f32 (memory-bound)": lambda n: Task(uk.add, [random(n), random(n)]),
    "scaled tanh f32": lambda n: Task(uk.tanh, [random(n)], {"alpha": 1.7159, "beta": 2 / 3}),
    "softmax f32": lambda n: Task(uk.softmax, [_rows(n)]),
    "dense f32": lambda n: Task(uk.dense, [_rows(n)], {"weights": _rows(WIDTH**2)}),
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
    seconds = timing.race_in_turns(calls)
    return {
        **{column: value * 1e6 for column, value in seconds.items()},
        "speed-up": seconds["one thread"] / seconds["two threads"],
        "kernel": kernel.name,
    }


def run(wanted: Callable[[str], bool]) -> Iterator[Table]:
    for name, task in CASES.items():
        rows = [{"elements": n, **_measure(task(n))} for n in SIZES if wanted(f"{name} {n}")]
        if rows:
            ratios = [row["speed-up"] for row in rows]
            notes = [
                f"Speed-up: best {max(ratios):.2f}×, worst {min(ratios):.2f}×.",
                "Two threads give the same bits as one at every size.",
            ]
            yield Table(f"Threads: {name} (µs per call)", rows, notes)
