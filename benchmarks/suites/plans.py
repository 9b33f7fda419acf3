"""Kernels for open sizes: their speed beside fixed ones, their windows, and their first use.

`CHANCE_SEED` chooses the draw of problems, as for the suite `chance`.
"""

import functools
import os
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from unittest import mock

import numpy as np

import ukernel as uk
from benchmarks import chance, timing
from benchmarks.arrays import random
from benchmarks.suites.chance import COUNT, WORST_SHOWN, best_times
from benchmarks.tables import Table


def opened(ndim: int) -> uk.TensorInfo:
    return uk.TensorInfo((None,) * ndim, "float32")


def rows_of(length: int) -> uk.TensorInfo:
    return uk.TensorInfo((None, length), "float32")


def matrix(*shape: int) -> np.ndarray:
    return random(int(np.prod(shape))).reshape(shape)


def _call_of(problem: chance.Problem) -> tuple[uk.Operator, list[Any], dict[str, Any]]:
    """The operator of a drawn problem, its arrays, and its parameters by name."""
    with mock.patch.object(uk.Operator, "__call__", autospec=True) as call:
        problem.ours()
    operator, *arguments = call.call_args.args
    inputs, params = operator.signature.split(arguments, call.call_args.kwargs)
    return operator, list(inputs), params


def _with_open_axes(inputs: Sequence[np.ndarray], is_elementwise: bool) -> list[uk.TensorInfo]:
    """Every axis is open, but one of length 1 that is broadcast."""
    stays = is_elementwise and len(inputs) > 1
    return [
        uk.TensorInfo([1 if stays and n == 1 else None for n in x.shape], x.dtype) for x in inputs
    ]


def beside_fixed(wanted: Callable[[str], bool], is_contiguous: bool) -> Table:
    seed, rows = int(os.environ.get("CHANCE_SEED", 0)), []
    kind = "contiguous" if is_contiguous else "strided"
    for number, problem in chance.problems(seed, COUNT, lambda name: wanted(f"{kind} {name}")):
        operator, inputs, params = _call_of(problem)
        if all(x.flags.c_contiguous for x in inputs) != is_contiguous:
            continue
        fixed = operator.configure(*inputs, **params)
        general = operator.configure(*_with_open_axes(inputs, operator.elementwise), **params)
        out, again = fixed.run(*inputs), general.run(*inputs)
        np.testing.assert_array_equal(out, again, problem.words)
        out = None if isinstance(out, np.generic) else out
        runs = [functools.partial(kernel.run, *inputs, out=out) for kernel in (general, fixed)]
        open_time, fixed_time = best_times(*runs)
        case = f"#{number} {problem.words}"
        rows.append({"case": case, "µs": open_time * 1e6, "speed": fixed_time / open_time})
    table = Table(f"Open kernels over fixed ones, on the {kind} problems of seed {seed}", rows)
    if rows:
        table.summarise("speed")
    table.rows = sorted(rows, key=lambda row: row["speed"])[:WORST_SHOWN]
    return table


def windows() -> Table:
    """A quarter of the rows by a window, and the same rows as an array of their own."""
    x, table = matrix(256, 64), Table("A run on a window, beside the same work without one")
    operators = {
        "exp": (uk.exp, {}),
        "softmax": (uk.softmax, {}),
        "sum": (uk.sum, {"axis": -1}),
        "dense": (uk.dense, {"weights": matrix(64, 64)}),
    }
    for name, (operator, params) in operators.items():
        for sizes, described in ("fixed", x), ("open", rows_of(64)):
            kernel = operator.configure(described, **params)
            out, window = kernel.run(x), kernel.window(x).split(4)[1]
            part, part_out = x[window.slices[0]], out[window.slices]
            alone = operator.configure(part if sizes == "fixed" else described, **params)
            with_one, without = best_times(
                functools.partial(kernel.run, x, out=out, window=window),
                functools.partial(alone.run, part, out=part_out),
            )
            micros = {"window, µs": with_one * 1e6, "slice, µs": without * 1e6}
            table.rows.append({"case": f"{name}, {sizes}", **micros})
    return table


CONFIGURED: dict[str, Callable[[int], uk.Kernel]] = {
    "add": lambda ndim: uk.add.configure(opened(ndim), opened(ndim)),
    "add of a row": lambda ndim: uk.add.configure(opened(ndim), opened(1)),
    "sum of all": lambda ndim: uk.sum.configure(opened(ndim)),
    "softmax": lambda ndim: uk.softmax.configure(opened(ndim)),
    "softmax on axis 0": lambda ndim: uk.softmax.configure(opened(ndim), axis=0),
    "matmul": lambda ndim: uk.matmul.configure(opened(ndim), opened(ndim)),
    "dense": lambda ndim: uk.dense.configure(opened(ndim), weights=matrix(64, 64)),
}
RANKS = 2, 4, 13, 32


def _seconds_to_configure(name: str, ndim: int) -> float:
    uk.exp(random(16))  # a process's first call loads the backends and LLVM
    with uk.use(threads=2):
        return timing.once(lambda: CONFIGURED[name](ndim))


def configuring() -> Table:
    table = Table("Seconds to configure with every axis open, in a fresh process with no cache")
    with mock.patch.dict(os.environ, UKERNEL_CACHE="off"):
        for name in CONFIGURED:
            times = {
                f"{ndim} axes": timing.in_fresh_process(_seconds_to_configure, name, ndim)
                for ndim in RANKS
            }
            table.rows.append({"case": name, **times})
    return table


def first_runs() -> Table:
    """The layers of the example models, each at every length for the first time."""
    gain, image = random(384), uk.TensorInfo((None, 14, 14, 64), "float32")
    layers = {
        "dense with gelu": uk.dense.configure(
            rows_of(384), weights=matrix(1536, 384), bias=random(1536), activation=uk.gelu
        ),
        "dense, float16 weights": uk.dense.configure(
            rows_of(384), weights=matrix(384, 384).astype("float16")
        ),
        "layer_norm": uk.layer_norm.configure(rows_of(384), weight=gain, bias=gain),
        "rms_norm": uk.rms_norm.configure(rows_of(384), weight=gain),
        "softmax": uk.softmax.configure(rows_of(384)),
        "conv2d": uk.conv2d.configure(image, weights=matrix(64, 3, 3, 64), padding=1),
        "max_pool2d": uk.max_pool2d.configure(image, size=3, stride=2, padding=1),
    }
    table = Table("The most that a first run at a new length took beyond the second")
    for name, kernel in layers.items():
        (described,), delays = kernel.problem.inputs, []
        for length in range(1, 130 if described.ndim == 2 else 20):
            x = matrix(length, *described.shape[1:])
            out = np.ones((length, *kernel.output.shape[1:]), "float32")
            first, second = (_cpu_seconds(kernel, x, out) for _ in range(2))
            delays.append(first - second)
        table.rows.append({"case": name, "µs": max(delays) * 1e6})
    return table


def _cpu_seconds(kernel: uk.Kernel, x: np.ndarray, out: np.ndarray) -> float:
    started = time.process_time()
    kernel.run(x, out=out)
    return time.process_time() - started


def run(wanted: Callable[[str], bool]) -> Iterator[Table]:
    with uk.use(threads=1), np.errstate(all="ignore"):
        tables = [beside_fixed(wanted, is_contiguous) for is_contiguous in (True, False)]
        tables += [part() for part in (windows, configuring, first_runs) if wanted(part.__name__)]
    yield from (table for table in tables if table.rows)
