"""`uk.fuse` on loops, beside plain NumPy and `numba.njit` on the same source."""

import functools
import importlib
import os
import statistics
import tempfile
import types
import warnings
from collections.abc import Callable, Iterator

import numpy as np

import ukernel as uk
from benchmarks import timing
from benchmarks.loops import ELEMENTS, PARTLY, SLICES, SMALL, Program
from benchmarks.tables import Table

SCALES = (1, 10, 100)
MODULES = {"tuned": "used in tuning", "held_out": "written after tuning"}


def in_numba(function: Callable) -> Callable:
    """The function and its module's helpers, each under `njit`."""
    from benchmarks.peers.numba_loops import numba

    scope = dict(function.__globals__)
    for name, value in scope.items():
        if isinstance(value, types.FunctionType) and value.__globals__ is function.__globals__:
            scope[name] = numba.njit(types.FunctionType(value.__code__, scope, name))
    return scope[function.__name__]


def _first_call(module: str, position: int) -> float:
    """Its seconds in a new process with an empty cache, with the import of LLVM."""
    program = importlib.import_module(f"benchmarks.loops.{module}").PROGRAMS[position]
    with tempfile.TemporaryDirectory() as os.environ["UKERNEL_CACHE"], uk.use(threads=1):
        return timing.once(functools.partial(uk.fuse(program.function), *program.arguments(1)))


def _rows(program: Program) -> Iterator[dict]:
    forms = {"NumPy": program.function, "fused": uk.fuse(program.function)}
    if program.kind != PARTLY:
        forms["Numba"] = in_numba(program.function)
    for scale in SCALES:
        args = program.arguments(scale)
        expected = program.function(*args)
        for form in forms.values():
            np.testing.assert_allclose(form(*args), expected, rtol=1e-6, atol=1e-9)
        seconds = timing.race({name: functools.partial(f, *args) for name, f in forms.items()})
        yield {
            "case": f"{program.function.__name__} ×{scale}",
            "fused, µs": seconds["fused"] * 1e6,
            **{f"vs {name}": seconds[name] / seconds["fused"] for name in forms if name != "fused"},
        }


def run(wanted: Callable[[str], bool]) -> Iterator[Table]:
    warnings.filterwarnings(
        "ignore", module=r"benchmarks\.loops|numba"
    )  # Numba's advice on layouts
    first_calls = Table("The first call, with an empty cache")
    for module, origin in MODULES.items():
        programs = importlib.import_module(f"benchmarks.loops.{module}").PROGRAMS
        chosen = [x for x in programs if wanted(f"{module} {x.function.__name__}")]
        for kind in (SLICES, ELEMENTS, SMALL, PARTLY):
            rows = [row for program in chosen if program.kind == kind for row in _rows(program)]
            table = Table(f"Loops, {origin}: {kind}", rows)
            for column in [x for x in rows[0] if x.startswith("vs")] if rows else ():
                table.summarise(column)
            yield from [table] if rows else ()
        for program in chosen:
            seconds = timing.in_fresh_process(_first_call, module, programs.index(program))
            first_calls.rows.append({"case": program.function.__name__, "ms": seconds * 1e3})
    if times := [row["ms"] for row in first_calls.rows]:
        median = statistics.median(times)
        first_calls.notes.append(
            f"The median is {median:.0f} ms, and the longest {max(times):.0f} ms."
        )
        yield first_calls
