"""`uk.fuse` on installed libraries' own functions, where it must lose little if it cannot gain."""

import functools
import importlib
import importlib.util
import math
import time
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import ukernel as uk
from benchmarks import timing
from benchmarks.libraries import CALLS, LibraryCall
from benchmarks.tables import Table

SIZES = (40_000, 100_000)
ROUNDS = 9
# The first calls compile, and each check of a verdict makes the next one rarer.
WARM_UP_CALLS = 16


def _measure(call: LibraryCall, size: int) -> dict[str, Any]:
    function = getattr(importlib.import_module(call.module), call.name)
    arguments = call.arguments(math.isqrt(size))
    plain, fused = (functools.partial(form, *arguments) for form in (function, uk.fuse(function)))
    first = timing.once(fused)
    for _ in range(WARM_UP_CALLS if timing.once(plain) < timing.COLD_SECONDS else 2):
        fused()
    best = {plain: math.inf, fused: math.inf}
    for form in (plain, plain, fused, fused) * ROUNDS:
        started = time.thread_time()
        form()
        best[form] = min(best[form], time.thread_time() - started)
    return {
        "case": f"{call.module}.{call.name}",
        "plain (µs)": best[plain] * 1e6,
        "over plain": best[plain] / best[fused],
        "within": "yes" if best[fused] <= best[plain] / 0.8 + 20e-6 else "NO",
        "first call (s)": first,
    }


def run(wanted: Callable[[str], bool]) -> Iterator[Table]:
    installed = [x for x in CALLS if importlib.util.find_spec(x.module.partition(".")[0])]
    for size in SIZES:
        with warnings.catch_warnings(action="ignore"):
            calls = [x for x in installed if wanted(f"{x.module}.{x.name} at {size}.")]
            rows = [_measure(call, size) for call in calls]
        if rows:
            table = Table(f"Libraries' functions at {size:,} elements (one thread)", rows)
            table.summarise("over plain")
            share = sum(row["within"] == "yes" for row in rows) / len(rows)
            table.notes.append(f"{share:.1%} take at most the plain time / 0.8, plus 20 µs.")
            yield table
