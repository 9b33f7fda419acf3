"""`uk.fuse` where it has nothing to gain, and on more than arithmetic; and its peak memory."""

import functools
import importlib.util
import linecache
import tracemalloc
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

import ukernel as uk
from benchmarks import timing
from benchmarks.programs import PROGRAMS
from benchmarks.tables import Table

SIZE = 1_000_000
RANDOM = np.random.default_rng(0)


def count_words(words):
    counts = {}
    for word in words:
        counts[word] = counts.get(word, 0) + 1
    return counts


def fibonacci(n):
    return n if n < 2 else fibonacci(n - 1) + fibonacci(n - 2)


@uk.fuse
def fused_fibonacci(n):
    return n if n < 2 else fused_fibonacci(n - 1) + fused_fibonacci(n - 2)


def ranked(x, y):
    return np.sort(np.exp(x) * y)[::-1].tolist()


def label(name, *, width=8):
    return f"{name:>{width}}".upper()


def long_formula():
    """Five hundred steps, as a computer algebra system writes them."""
    lines = [f"    t = (t * {1 + k / 1000} + y) * 0.5 - x * {k / 999}\n" for k in range(100)]
    lines = ["def formula(x, y):\n", "    t = x\n", *lines, "    return t\n"]
    linecache.cache["<formula>"] = 0, None, lines, "<formula>"
    exec(compile("".join(lines), "<formula>", "exec"), scope := {})
    return scope["formula"]


def irradiance(zenith, azimuth, direct):
    from pvlib import atmosphere, irradiance

    beam = irradiance.aoi_projection(30, 180, zenith, azimuth) * direct
    return beam * 0.7 ** atmosphere.get_relative_airmass(zenith)


def from_a_frame(frame):
    a, b = frame["a"].to_numpy(), frame["b"].to_numpy()
    return np.sqrt(a * a + b * b) * np.exp(-a) + 3 * b


def masked_mean(x, mask):
    return x[mask].mean()


def masked_store(y, x, mask):
    y[mask] = np.sqrt(x[mask]) * 2 + 1
    return y


def mixed_down(phase, z, w):
    return np.angle(np.exp(1j * phase) * z * w.conj()) * np.abs(z)


def distances(a, b):
    gaps = a[:, None] - b
    return np.sqrt(np.einsum("ijk,ijk->ij", gaps, gaps))


def scaled_product(matrix, x):
    return 1.5 * matrix @ x


def running_sums(x):
    return sum(np.cumsum(x) for _ in range(60))


def _without_gain() -> dict[str, tuple[Any, ...]]:
    words = [str(k % 1000) for k in range(20_000)]
    return {
        "a loop over 20,000 words": (count_words, None, words),
        "a loop over 3 words": (count_words, None, words[:3]),
        "a recursion": (fibonacci, fused_fibonacci, 18),
        "small arrays": (ranked, None, *RANDOM.random((2, 10))),
        "no arrays": (label, None, "name"),
    }


def _with_gain() -> Iterator[tuple[str, float, Callable[..., Any], list[Any]]]:
    """Each case, after the gain that is its target."""
    x, y = RANDOM.random(SIZE), RANDOM.random(SIZE)
    yield "a formula of 500 steps", 10, long_formula(), [x, y]
    if importlib.util.find_spec("pvlib"):
        yield "calls into pvlib", 4.7, irradiance, [x * 80, y * 360, x * 900]
    if importlib.util.find_spec("pandas"):
        frame = importlib.import_module("pandas").DataFrame({"a": x, "b": y})
        yield "columns of a data frame", 4.6, from_a_frame, [frame]
    yield "x[m].mean()", 5.3, masked_mean, [x, y > 0.5]
    yield "y[m] = f(x[m])", 2.6, masked_store, [y.copy(), x, y > 0.5]
    yield "complex numbers", 3, mixed_down, [x, x + 1j * y, y - 1j * x]
    yield "distances by einsum", 18, distances, list(RANDOM.random((2, 1000, 3)))
    yield "alpha * A @ x", 3.3, scaled_product, [x.reshape(1000, -1), y[:1000]]


def _seconds(function: Callable, fused: Callable | None, arguments: list[Any]) -> list[float]:
    forms = function, fused or uk.fuse(function)
    calls = {form: functools.partial(form, *arguments) for form in forms}
    return list(timing.race(calls).values())


def _memory(name: str, function: Callable, arguments: list[Any]) -> dict[str, Any]:
    peaks = []
    for form in (function, uk.fuse(function)):
        form(*arguments)
        tracemalloc.start()
        form(*arguments)
        peaks.append(tracemalloc.get_traced_memory()[1] / 1e6)
        tracemalloc.stop()
    # The function's largest array is at least as large as its largest argument.
    allowed = peaks[0] + max(getattr(x, "nbytes", 0) for x in arguments) / 1e6 + 16
    return {"case": name, "plain": peaks[0], "fused": peaks[1], "share": peaks[1] / allowed}


def run(wanted: Callable[[str], bool]) -> Iterator[Table]:
    rows = []
    for name, (function, fused, *arguments) in _without_gain().items():
        if wanted(f"{name} without gain"):
            plain, ours = (time * 1e6 for time in _seconds(function, fused, arguments))
            share = ours / (plain / 0.9 + 1)
            rows.append({"case": name, "plain": plain, "fused": ours, "share": share})
    if rows:
        note = "The share is of the plain time / 0.9, plus 1 µs."
        yield Table("Calls with nothing to gain (µs)", rows, [note])

    gains, rows = list(_with_gain()), []
    for name, target, function, arguments in gains:
        if wanted(f"{name} with gain"):
            np.testing.assert_allclose(
                uk.fuse(function)(*arguments), function(*arguments), 1e-9, 1e-9
            )
            plain, ours = _seconds(function, None, arguments)
            rows.append({"case": name, "over NumPy": plain / ours, "target": float(target)})
    if rows:
        yield Table(f"Gains at {SIZE:,} elements (one thread)", rows)

    cases = [(name, function, arguments) for name, _, function, arguments in gains]
    cases += [(name, each.function, each.inputs(SIZE)) for name, each in PROGRAMS.items()]
    cases.append(("sixty running sums", running_sums, [RANDOM.random(SIZE)]))
    if rows := [_memory(*case) for case in cases if wanted(f"{case[0]} memory")]:
        table = Table("Peak memory (MB)", rows)
        table.summarise("share", worst=max)
        table.notes.append("The share is of the plain peak, plus the largest argument and 16 MB.")
        yield table
