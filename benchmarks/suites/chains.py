"""Fused chains beside NumPy and Numba: their speed, and their time to a first result."""

from collections.abc import Callable, Iterator
from statistics import median

import numpy as np

import ukernel as uk
from benchmarks import timing
from benchmarks.arrays import SIZES
from benchmarks.chains import CHAINS, Chain
from benchmarks.contest import contest
from benchmarks.first_use import start_up
from benchmarks.peers import allocating, in_place
from benchmarks.peers.numba_loops import loop, numba
from benchmarks.tables import Table

PROCESSES = 3


def _speed(name: str, size: int, notes: list[str]) -> dict[str, object]:
    chain = CHAINS[name]
    task = chain.task(size)
    peers = [
        allocating("NumPy", lambda task: chain.plain(*task.inputs)),
        chain.in_place._replace(name="tuned NumPy"),
    ]
    if numba:
        peers.append(in_place("Numba", np.asarray, chain.loop))
    row = contest(name, task, peers, notes, unit=task.out.size * 1e-9)
    ratios = {
        f"speed-up over {peer.name}": row[peer.name] and row[peer.name] / row["ukernel"]
        for peer in peers
    }
    kept = ("case", "ukernel", *(peer.name for peer in peers))
    return {**{key: row[key] for key in kept}, **ratios, "kernel": row["kernel"]}


@loop
def _unrelated_loop(x: np.ndarray) -> None:
    for i in range(len(x)):
        x[i] += 1


def _first_results(names: list[str]) -> list[tuple[float, float]]:
    """For a fresh process. Each library first pays its one-time start-up, on other work."""
    start_up()
    _unrelated_loop(np.zeros(4))
    with uk.use(threads=1):
        return [_first_result(CHAINS[name]) for name in names]


def _first_result(chain: Chain) -> tuple[float, float]:
    task = chain.task(4096)
    ours = timing.once(lambda: task.call(task.configure())())
    return ours, timing.once(lambda: chain.loop(*task.inputs, task.out))


def run(wanted: Callable[[str], bool]) -> Iterator[Table]:
    for size in SIZES:
        notes = ["Tuned NumPy allocates nothing, and uses a table where ukernel does."]
        if rows := [_speed(name, size, notes) for name in CHAINS if wanted(f"{name} {size}")]:
            yield Table(f"Chains at {size:,} elements (ns per element, one thread)", rows, notes)

    if names := [name for name in CHAINS if numba and wanted(f"{name} first result")]:
        table = Table(f"Chains: time to a first result (ms, median of {PROCESSES} fresh processes)")
        runs = [timing.in_fresh_process(_first_results, names) for _ in range(PROCESSES)]
        for name, *samples in zip(names, *runs, strict=True):
            ours, theirs = (median(times) * 1e3 for times in zip(*samples, strict=True))
            row = {"case": name, "ukernel": ours, "Numba": theirs, "speed-up": theirs / ours}
            table.rows.append(row)
        table.summarise("speed-up")
        table.notes.append("Each library has already compiled one unrelated kernel.")
        yield table
