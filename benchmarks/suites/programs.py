"""`uk.fuse` on whole functions, beside NumPy, and `jax.jit` and Numba on the same source."""

import functools
import itertools
import os
import tracemalloc
import types
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

import ukernel as uk
from benchmarks import programs, timing
from benchmarks.peers.numba_loops import numba
from benchmarks.programs import PROGRAMS
from benchmarks.tables import Table

SIZE = 1_000_000
DTYPES = ("float32", "float64")


@functools.cache
def _jax() -> Any:
    """It has no setting for one thread, so the process gets one CPU."""
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, [max(os.sched_getaffinity(0))])
    import jax

    jax.config.update("jax_enable_x64", True)
    return jax


def _in_jax(function: Callable, inputs: list[np.ndarray]) -> Callable[[], Any]:
    jax, scope = _jax(), dict(vars(programs))
    for name, value in scope.items():
        if isinstance(value, types.FunctionType):
            scope[name] = types.FunctionType(value.__code__, scope)
    scope["np"] = jax.numpy
    compiled, own = jax.jit(scope[function.__name__]), list(map(jax.numpy.array, inputs))
    return lambda: jax.block_until_ready(compiled(*own))


def _peak(call: Callable[[], Any]) -> int:
    tracemalloc.start()
    call()
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return peak


def _disagreement(given: Any, expected: Any) -> float:
    """The largest error, over the largest result. A position may differ at a near tie."""
    pairs = zip(*(x if isinstance(x, tuple) else [x] for x in (given, expected)), strict=True)
    return max(
        np.mean(a != b)
        if b.dtype.kind in "iub"
        else np.nanmax(np.abs(a - b)) / np.nanmax(np.abs(b))
        for a, b in pairs
    )


def _measure(name: str, dtype: str, size: int) -> dict[str, Any]:
    function, make, _ = PROGRAMS[name]
    inputs = [x.astype(dtype) if x.dtype.kind == "f" else x for x in make(size)]
    calls = {
        "ukernel": functools.partial(uk.fuse(function), *inputs),
        "NumPy": functools.partial(function, *inputs),
    }
    first, expected = {"ukernel": timing.once(calls["ukernel"])}, calls["NumPy"]()
    assert _disagreement(calls["ukernel"](), expected) < 2e-3, name
    peers, refusals = {"JAX": _in_jax(function, inputs)}, [TypeError, OverflowError]
    if numba:
        peers["Numba"] = functools.partial(numba.njit(function), *inputs)
        refusals += [numba.NumbaError, numba.core.errors.UnsupportedBytecodeError]
    for peer, call in peers.items() if size == SIZE else ():
        try:
            with warnings.catch_warnings(action="ignore"):
                first[peer], calls[peer] = timing.once(call), call
        except tuple(refusals):
            pass  # JAX has no stores, and Numba lacks much of NumPy
    seconds = timing.race(calls)
    ratios = {f"over {x}": seconds[x] / seconds["ukernel"] for x in seconds if x != "ukernel"}
    return {
        "case": f"{name} {dtype}",
        "ms": seconds["ukernel"] * 1e3,
        **ratios,
        "peak memory over NumPy's": _peak(calls["ukernel"]) / _peak(calls["NumPy"]),
        **{f"first call, {who} (s)": first[who] for who in ("ukernel", "JAX") if who in first},
    }


def run(wanted: Callable[[str], bool]) -> Iterator[Table]:
    _jax()
    for size, was_tuned_on in itertools.product((SIZE, SIZE // 10, SIZE * 10), (True, False)):
        names = [name for name, each in PROGRAMS.items() if each.was_tuned_on == was_tuned_on]
        cases = [x for x in itertools.product(names, DTYPES) if wanted(f"{x[0]} {x[1]} at {size}.")]
        if rows := [_measure(*case, size) for case in cases]:
            which = "Programs" if was_tuned_on else "Programs written after the tuning,"
            table = Table(f"{which} at about {size:,} elements (one thread)", rows)
            for column in ("over Numba", "over JAX", "over NumPy"):
                if among := [row for row in rows if column in row]:
                    Table("", among, table.notes).summarise(column)
            yield table
