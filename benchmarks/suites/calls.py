"""What a call costs beside NumPy's cheapest, and uses in which a library could fall off a cliff."""

import ctypes
import itertools
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from timeit import Timer

import numpy as np
import torch

import ukernel as uk
from benchmarks import timing
from benchmarks.arrays import empty, random
from benchmarks.tables import Table
from ukernel.selectors import contiguous, dtype, param, predicate, size

BASELINE = "np.add(a, b, out=out)"
# More sizes and scales than any cache holds, in tensors so small that only the call counts.
SHAPES = list(itertools.product(range(1, 9), repeat=3))
SCALES = np.linspace(0.01, 0.02, 2000)

DOT_LOOP = """
#include <stdint.h>

void loop(char **args, const intptr_t *dims, const intptr_t *steps, void *data) {
    for (intptr_t row = 0; row < dims[0]; row++) {
        const float *a = (float *)(args[0] + row * steps[0]);
        const float *b = (float *)(args[1] + row * steps[1]);
        float total = 0;
        for (intptr_t k = 0; k < dims[1]; k++) total += a[k] * b[k];
        *(float *)(args[2] + row * steps[2]) = total;
    }
}
"""


@uk.dispatch
def idle(x, scale=1.0):
    raise AssertionError("the implementation was to be chosen")


@idle.implementation(when=dtype("float32") & contiguous() & ~param(scale=0.0), prefer=size(min=1))
def returns_at_once(x, scale=1.0):
    pass


@uk.dispatch
def plain_idle(x, axis=None):
    raise AssertionError("the implementation was to be chosen")


@plain_idle.implementation(when=dtype("float32") & param(axis=0))
def also_returns_at_once(x, axis=None):
    pass


@uk.operator("benchmarks.dot", signature="(n),(n)->()")
def dot(a, b):
    return np.sum(a * b, axis=-1)


@dot.register("native", when=dtype("float32") & contiguous())
def prepare_native(problem):
    with tempfile.TemporaryDirectory() as folder:
        library = Path(folder, "dot.so")
        command = ["cc", "-O2", "-shared", "-fPIC", "-x", "c", "-", "-o", library]
        subprocess.run(command, input=DOT_LOOP, text=True, check=True)
        return uk.NativeLoop(ctypes.CDLL(str(library)).loop)


@dot.register("python", priority=-1)
def prepare_python(problem):
    return lambda a, b, out: None  # the call is what is timed


@uk.fuse
def blend(x, y):
    return np.exp(x) * 0.25 + y


@uk.operator("benchmarks.doubted", elementwise=True)
def doubted(x):
    return np.exp(x)


uk.vector.body(doubted, "float32", name="exp")(lambda x: uk.vector.exp(x))
doubted.implementation("never", when=predicate(lambda problem: False), priority=1)(np.exp)


def small_calls() -> dict[str, tuple[Timer, int]]:
    """Each case's timer, and the number of calls that it makes."""
    a, b, out, total = random(16), random(16), empty(16, "float32"), np.empty((), "float32")
    vectors = [(random(n), random(n), empty(n, "float32"), 1 + n / 7) for n in range(1, 301)]
    any_length = uk.TensorInfo((None,), "float32")
    names = {
        **globals(),
        **{"a": a, "b": b, "out": out, "total": total, "vectors": vectors},
        "native": dot.configure(a, b, kernel="native"),
        "python": dot.configure(a, b, kernel="python"),
        "open_add": uk.add.configure(any_length, any_length),
        "tensors": [np.ones(shape, "float32") for shape in SHAPES],
        "quantizations": [uk.Quantization(scale) for scale in SCALES],
        "bounds": SCALES.tolist(),
        "same": [a] * len(vectors),
        "infos": [uk.TensorInfo(shape, "float32") for shape in SHAPES],
        "ta": torch.from_numpy(a),
        "tb": torch.from_numpy(b),
    }
    np.testing.assert_allclose(names["native"].run(a, b), np.dot(a, b), 1e-4)
    np.testing.assert_array_equal(uk.add(names["ta"], names["tb"]), a + b)

    def each(statement: str, item: str = "", items: str = "") -> tuple[Timer, int]:
        if not items:
            return Timer(statement, globals=names), 1
        return Timer(f"for {item} in {items}: {statement}", globals=names), len(names[items])

    return {
        f"`{BASELINE}`": each(BASELINE),
        "A dispatched function that does nothing": each("plain_idle(a, 0)"),
        "The same, with a new size and float each time": each(
            "idle(x, scale)", "x, _, _, scale", "vectors"
        ),
        "`kernel.run`, a native loop with core dimensions": each("native.run(a, b, out=total)"),
        "`kernel.run`, a Python function with a signature": each("python.run(a, b, out=total)"),
        "A kernel for open sizes, with a new size each time": each(
            "open_add.run(x, y, out=z)", "x, y, z, _", "vectors"
        ),
        "`uk.add`, with a new shape each time": each("uk.add(x, x)", "x", "tensors"),
        "`uk.quantize`, with a new scale each time": each(
            "uk.quantize(a, quant=quant, dtype='int8')", "quant", "quantizations"
        ),
        "`uk.clamp`, with a new bound each time": each("uk.clamp(a, 0.0, high)", "high", "bounds"),
        "`exp`, where an implementation has a predicate that says no": each("doubted(a)"),
        "`configure`, with a new shape each time": each("uk.add.configure(x, x)", "x", "infos"),
        "A fused function": each("blend(x, x)", "x", "same"),
        "The same fused function, with a new size each time": each(
            "blend(x, x)", "x, _, _, _", "vectors"
        ),
        "`uk.multiply(x, 2.0)`": each("uk.multiply(a, 2.0)"),
        "`uk.add` on PyTorch tensors": each("uk.add(ta, tb)"),
    }


def costs() -> Table:
    cases = small_calls()
    rounds = timing.race({label: timer for label, (timer, _) in cases.items()})
    seconds = {label: rounds[label] / count for label, (_, count) in cases.items()}
    rows = [
        {"call": label, "ns": time * 1e9, "over NumPy's": time / seconds[f"`{BASELINE}`"]}
        for label, time in seconds.items()
    ]
    note = "On 16 floats. New sizes are from 1 to 300, and new shapes from 1×1×1 to 8×8×8."
    return Table("The cost of a call", rows, [note])


def cliffs() -> Table:
    f, g = (np.asfortranarray(random(2048 * 2048).reshape(2048, 2048)) for _ in range(2))
    few, many, large = random(16), random(100_000), random(1 << 22)
    few_listed, many_listed = few.tolist(), many.tolist()
    assorted = [np.ones(shape, "float32") for shape in itertools.product((1, 2), repeat=6)]
    double = uk.operator("benchmarks.double")(lambda x: x + x)
    pairs = {
        "Adding Fortran-ordered 2048² arrays, to C order": (
            lambda: uk.add(f, g),
            lambda: np.add(f, g, order="C"),
        ),
        "Adding a list of 16 floats": (
            lambda: uk.add(few, few_listed),
            lambda: np.add(few, few_listed, dtype="float32"),
        ),
        "Adding a list of 100,000 floats": (
            lambda: uk.add(many, many_listed),
            lambda: np.add(many, many_listed, dtype="float32"),
        ),
        "Adding 64 small arrays that differ in which axes have length 1": (
            lambda: sum(uk.add(x, x).sum() for x in assorted),
            lambda: sum(np.add(x, x).sum() for x in assorted),
        ),
        "An operator's reference on 4M floats, with no `out`": (
            lambda: double(large),
            lambda: large + large,
        ),
    }
    rows = []
    for label, (ours, numpys) in pairs.items():
        np.testing.assert_array_equal(ours(), numpys())
        seconds = timing.race({"ukernel": ours, "NumPy": numpys})
        micros = {f"{name}, µs": time * 1e6 for name, time in seconds.items()}
        rows.append({"case": label, **micros, "speed": seconds["NumPy"] / seconds["ukernel"]})
    return Table("Cliffs", rows)


def run(wanted: Callable[[str], bool]) -> Iterator[Table]:
    yield from (part() for part in (costs, cliffs) if wanted(part.__name__))
