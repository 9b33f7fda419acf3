"""What the `operators` and `families` suites share: their kind of case, and their table."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from threadpoolctl import threadpool_limits

import ukernel as uk
from benchmarks import arrays
from benchmarks.contest import contest
from benchmarks.peers import Peer
from benchmarks.tables import Table
from benchmarks.task import Task

PEERS = ("NumPy", "PyTorch", "ONNX Runtime", "LiteRT")


class Case(NamedTuple):
    """`task(n)` has about n elements. A peer that is listed twice counts with its faster form."""

    task: Callable[[int], Task]
    peers: Sequence[Peer]


def flat(
    operator: uk.Operator, *dtypes: str, quants: Any = (), slack: float = 0, **params: Any
) -> Callable[[int], Task]:
    """Tasks on one-dimensional inputs, one of each dtype."""
    return lambda n: Task(operator, [arrays.random(n, d) for d in dtypes], params, quants, slack)


def compare(
    title: str, cases: Mapping[str, Case], wanted: Callable[[str], bool]
) -> Iterator[Table]:
    """A table for each size."""
    for size in arrays.SIZES:
        table = Table(f"{title} at {size:,} elements (ns per element, one thread)")
        for name, case in cases.items():
            if wanted(f"{name} {size}"):
                task = case.task(size)
                unit, ceiling = task.out.size * 1e-9, {"copy": _copy(task)}
                with threadpool_limits(1), np.errstate(over="ignore"):  # as a float16 exp may
                    row = contest(name, task, case.peers, table.notes, unit, ceiling)
                table.rows.append(
                    dict.fromkeys(["case", "ukernel", *PEERS]) | row | {"_size": size}
                )
        if table.rows:
            table.summarise("speed-up")
            yield table


def _copy(task: Task) -> Callable[[], None]:
    """A copy whose reads and writes add up to as many bytes as the task's."""
    half = sum(array.nbytes for array in (*task.inputs, task.out)) // 2
    return functools.partial(np.copyto, arrays.empty(half, "uint8"), arrays.random(half, "uint8"))
