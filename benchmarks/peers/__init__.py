"""The other libraries. All but LiteRT, which owns its tensors, use the task's own arrays."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from benchmarks import arrays
from benchmarks.task import Task


class Unsupported(Exception):
    """A peer has no kernel for this operator and dtype."""


class Entry(NamedTuple):
    """One way for a peer to do a task. Only `run` is timed."""

    run: Callable[[], Any]
    result: Callable[[], np.ndarray]
    form: str = ""


class Peer(NamedTuple):
    name: str
    enter: Callable[[Task], Entry]


def in_place(
    name: str,
    convert: Callable[[np.ndarray], Any],
    function: Callable[..., Any],
    form: str = "",
    scratch: Sequence[str] = (),
) -> Peer:
    """Calls `function(*inputs, *temporaries, out=out)`, with a temporary per dtype in `scratch`."""

    def enter(task: Task) -> Entry:
        temporaries = [arrays.empty(task.out.shape, dtype) for dtype in scratch]
        operands = map(convert, [*task.inputs, *temporaries])
        run = functools.partial(function, *operands, out=convert(task.out))
        return Entry(run, lambda: task.out, form)

    return Peer(name, enter)


numpy = functools.partial(in_place, "NumPy", np.asarray)


def allocating(name: str, function: Callable[[Task], np.ndarray], form: str = "") -> Peer:
    """For what has no `out=`."""

    def enter(task: Task) -> Entry:
        run = functools.partial(function, task)
        return Entry(run, run, form)

    return Peer(name, enter)


def table_of(task: Task) -> np.ndarray:
    """The result for every value of an 8- or 16-bit input, in the order of its bits."""
    (x,) = task.inputs
    every = np.arange(256**x.itemsize, dtype=f"u{x.itemsize}").view(x.dtype)
    return Task(task.operator, [every], task.params, task.quants).configure("reference").run(every)


def _enter_table(task: Task) -> Entry:
    (x,) = task.inputs
    bits, indices = x.view(f"u{x.itemsize}"), arrays.empty(x.shape, np.intp)
    table = table_of(task)

    def run() -> None:
        indices[...] = bits  # or `take` would allocate them
        table.take(indices, out=task.out, mode="wrap")  # the default mode buffers `out`

    return Entry(run, lambda: task.out, "table")


#: ukernel's own method for narrow inputs, which a NumPy user can copy.
numpy_table = Peer("NumPy", _enter_table)
