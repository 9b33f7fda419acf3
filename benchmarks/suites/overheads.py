"""Fixed costs: calls, compiling, importing and allocating; and whether time scales with size."""

import compileall
import tracemalloc
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from statistics import median
from timeit import Timer

import numpy as np

import ukernel as uk
from benchmarks import timing
from benchmarks.arrays import SIZES, empty, random
from benchmarks.first_use import first_use, import_seconds
from benchmarks.suites.operators import CASES
from benchmarks.tables import Table
from benchmarks.task import Task

SMALL, LARGE = SIZES
IMPORTS = 7
NEW_SIZES = range(3000, 3300, 3)
SAMPLE = ("add f32", "(N, 3) minus (3,) f32", "exp f32", "sigmoid f16", "quantized add int8")


def small_call() -> Table:
    a, b, out = random(16), random(16), empty(16, "float32")
    names = {"np": np, "uk": uk, "kernel": uk.add.configure(a, b), "a": a, "b": b, "out": out}
    # As statements: a wrapping function would cost about as much as the call itself.
    statements = [f"{name}(a, b, out=out)" for name in ("np.add", "kernel.run", "uk.add")]
    timers = {statement: Timer(statement, globals=names) for statement in statements}
    for timer in timers.values():
        out.fill(0)
        timer.timeit(1)
        np.testing.assert_array_equal(out, a + b)
    seconds = timing.race(timers)
    rows = [
        {"call": f"`{statement}`", "ns": time * 1e9, "over NumPy's": time / seconds[statements[0]]}
        for statement, time in seconds.items()
    ]
    return Table("Adding 16 floats", rows)


def importing() -> Table:
    compileall.compile_dir(Path(uk.__file__).parent, quiet=1)  # as installing does
    numpy, ours = map(median, zip(*(import_seconds() for _ in range(IMPORTS)), strict=True))
    rows = [
        {"statement": "`import numpy`", "ms": numpy * 1e3},
        {"statement": "`import ukernel` and a first dispatched call", "ms": ours * 1e3},
    ]
    return Table(
        f"Importing (median of {IMPORTS} fresh processes)",
        rows,
        [f"Over NumPy's: {ours / numpy:.2f}."],
    )


def configuring(*names: str) -> Table:
    table, start_ups = Table("Configuring (each first use in a fresh process, with no cache)"), []
    for name in names:
        task = CASES[name].task(SMALL)
        description = task.operator, task.inputs, task.params, task.quants
        start_up, configure, first_run = timing.in_fresh_process(first_use, *description)
        start_ups.append(start_up)
        kernel = task.configure()  # while this lives, so does its lookup table
        new_shapes = [timing.once(other.configure) for other in [*map(CASES[name].task, NEW_SIZES)]]
        table.rows.append(
            {
                "case": name,
                "first configure (ms)": configure * 1e3,
                "first run (ms)": first_run * 1e3,
                "new shape (µs)": median(new_shapes) * 1e6,
                "kernel": kernel.name,
            }
        )
    for column in ("first configure (ms)", "new shape (µs)"):
        values = {row["case"]: row[column] for row in table.rows}
        worst = max(values, key=values.__getitem__)
        table.notes.append(
            f"{column.capitalize()}: median {median(values.values()):.1f}, "
            f"worst {values[worst]:.1f} ({worst})."
        )
    table.notes.append(
        f"Not counted above: a process's very first call takes {median(start_ups) * 1e3:.0f} ms, "
        "to load the backends and LLVM, and to compile the call entry and one small kernel."
    )
    return table


def allocating(*names: str) -> Table:
    rows = [
        {"case": name, **{f"{n:,} elements": _peak_bytes(CASES[name].task(n)) for n in SIZES}}
        for name in names
    ]
    return Table("Peak bytes allocated by a repeated `run(out=)`, by tracemalloc", rows)


def _peak_bytes(task: Task) -> int:
    call = task.call(task.configure())
    call()
    tracemalloc.start()
    call()
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return peak


def scaling(*names: str) -> Table:
    note = "The smaller size may fit in the last cache: read the growth beside a copy's."
    table = Table("Ten times the larger size (ns per element)", notes=[note])
    for name in names:
        tasks = {n: CASES[name].task(n) for n in (LARGE, 10 * LARGE)}
        calls = {n: task.call(task.configure()) for n, task in tasks.items()}
        table.rows.append({"case": name, **_growth(calls)})
    copies = {n: partial(np.copyto, empty(n, "float32"), random(n)) for n in (LARGE, 10 * LARGE)}
    table.rows.append({"case": "plain copy of f32", **_growth(copies)})
    return table


def _growth(calls: dict[int, Callable[[], object]]) -> dict[str, float]:
    times = {f"{n:,} elements": seconds * 1e9 / n for n, seconds in timing.race(calls).items()}
    before, after = times.values()
    return {**times, "growth": after / before}


def run(wanted: Callable[[str], bool]) -> Iterator[Table]:
    for measure in (small_call, importing):
        if wanted(measure.__name__):
            yield measure()
    for measure, cases in ((configuring, CASES), (allocating, SAMPLE), (scaling, SAMPLE)):
        if names := [name for name in cases if wanted(f"{measure.__name__} {name}")]:
            yield measure(*names)
