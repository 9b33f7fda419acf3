"""`uk.fuse` on everyday NumPy expressions, beside NumPy, numexpr and Numba."""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import numexpr
import numpy as np

import ukernel as uk
from benchmarks import arrays, timing
from benchmarks.expressions import EXPRESSIONS, ROW, Expression
from benchmarks.peers import numba_loops
from benchmarks.tables import Table

SIZE, FEW = 1_000_000, 16
PEERS = ("NumPy", "numexpr", "Numba")


def _inputs(expression: Expression, dtype: str, size: int) -> list[np.ndarray]:
    generator = np.random.default_rng(0)
    shape = (size // ROW, ROW) if expression.has_rows and size > ROW else (size,)
    return [arrays.aligned(generator.uniform(*r, shape).astype(dtype)) for r in expression.ranges]


def _in_numba(loop: Callable[..., None], model: Any, fastmath: bool) -> Any:
    compiled = numba_loops.loop(loop, fastmath=fastmath)

    def run(*inputs: np.ndarray) -> np.ndarray:
        out = np.empty_like(model)
        compiled(model.dtype.type, *inputs, out)
        return out

    return compiled and run


def _speed(name: str, dtype: str) -> dict[str, Any]:
    expression = EXPRESSIONS[name]
    inputs, fused = _inputs(expression, dtype, SIZE), uk.fuse(expression.plain)
    expected = expression.plain(*inputs)
    forms = {
        ("ukernel", ""): fused,
        ("NumPy", ""): expression.plain,
        ("numexpr", ""): expression.numexpr,
        ("Numba", "strict"): _in_numba(expression.loop, expected, fastmath=False),
        ("Numba", "fastmath"): _in_numba(expression.loop, expected, fastmath=True),
    }
    calls = {key: functools.partial(form, *inputs) for key, form in forms.items() if form}
    tolerance = 100 * np.finfo(dtype).eps * np.abs(expected).max()
    for key, call in calls.items():
        np.testing.assert_allclose(call(), expected, 0, 10 * tolerance, err_msg=f"{name}, {key}")
        assert call().dtype == dtype, f"{name}, {key}"

    seconds = timing.race(calls)
    best = {
        who: min(
            (time * 1e9 / SIZE for key, time in seconds.items() if key[0] == who), default=None
        )
        for who in ("ukernel", *PEERS)
    }
    ratios = {f"over {peer}": best[peer] and best[peer] / best["ukernel"] for peer in PEERS}
    return {"case": f"{name} {dtype}", **best, **ratios, "kernel": fused.explain(*inputs).chosen}


def _fixed_cost(name: str) -> dict[str, Any]:
    expression = EXPRESSIONS[name]
    inputs, fused = _inputs(expression, "float32", FEW), uk.fuse(expression.plain)
    kernel = fused.configure(*inputs)
    forms = {"call": fused, "run": kernel.run, "plain": expression.plain}
    calls = {key: functools.partial(form, *inputs) for key, form in forms.items()}
    calls["np.negative"] = functools.partial(np.negative, inputs[0])
    times = {key: time * 1e6 for key, time in timing.race(calls).items()}
    allowed = 3 * times["plain"] + 10 * times["np.negative"]
    return {"case": name, **times, "share": times["call"] / allowed, "kernel": kernel.name}


def run(wanted: Callable[[str], bool]) -> Iterator[Table]:
    numexpr.set_num_threads(1)
    cases = itertools.product(EXPRESSIONS, ("float32", "float64"))
    if rows := [_speed(name, dtype) for name, dtype in cases if wanted(f"{name} {dtype} {SIZE}")]:
        table = Table(f"Fused functions at {SIZE:,} elements (ns per element, one thread)", rows)
        for peer in reversed(PEERS):
            if among := [row for row in rows if row[peer]]:
                Table("", among, table.notes).summarise(f"over {peer}")
        table.notes.append("Every contender allocates its result. numexpr has no erf.")
        yield table

    if rows := [_fixed_cost(name) for name in EXPRESSIONS if wanted(f"{name} call {FEW}")]:
        table = Table(f"Fused functions at {FEW} elements (µs per call)", rows)
        table.summarise("share", worst=max)
        table.notes.append("The share is a call's, of three plain calls and ten of np.negative.")
        yield table
