"""What broadcasting, per-channel scales and strides cost, beside the contiguous case."""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

import ukernel as uk
from benchmarks import timing
from benchmarks.arrays import SIZES, aligned, empty, random
from benchmarks.tables import Table
from benchmarks.task import Task

#: A case and its contiguous counterpart.
Pair = tuple[Task, Task]


def broadcast(width: int, n: int, per_row: bool = False) -> Pair:
    x = random((n // width, width))
    small = random((len(x), 1) if per_row else width)
    whole = aligned(np.broadcast_to(small, x.shape))
    return Task(uk.subtract, [x, small]), Task(uk.subtract, [x, whole])


def per_channel(channels: int, axis: int, n: int) -> Pair:
    x = random((channels, n // channels) if axis == 0 else (n // channels, channels))
    quant = uk.Quantization(np.linspace(0.03, 0.07, channels), np.arange(channels) % 7, axis)
    return (
        Task(uk.quantize, [x], {"quant": quant, "dtype": "int8"}),
        Task(uk.quantize, [x], {"quant": uk.Quantization(0.047, 3), "dtype": "int8"}),
    )


def strided(operator: uk.Operator, arity: int, width: int, pitch: int, n: int) -> Pair:
    """Every operand, the output too, is the first `width` columns of `pitch`."""
    shape, columns = (n // width, pitch), np.s_[:, :width] if width > 1 else np.s_[:, 0]
    case = Task(operator, [random(shape)[columns] for _ in range(arity)])
    case.out = empty(shape, "float32")[columns]
    return case, Task(operator, list(map(aligned, case.inputs)))


CASES = {
    "(N, 3) minus (3,)": partial(broadcast, 3),
    "(N, 3) minus (N, 1)": partial(broadcast, 3, per_row=True),
    "(N, 85) minus (85,)": partial(broadcast, 85),
    "quantize (64, N) per channel": partial(per_channel, 64, 0),
    "quantize (N, 64) per channel": partial(per_channel, 64, 1),
    "quantize (N, 3) per channel": partial(per_channel, 3, 1),
    **{
        f"{operator.name}, {layout}": partial(strided, operator, arity, width, pitch)
        for layout, width, pitch in [
            ("rows of 80 in 85", 80, 85),
            ("rows of 256 in 272", 256, 272),
            ("every other element", 1, 2),
        ]
        for operator, arity in [(uk.add, 2), (uk.sigmoid, 1)]
    },
}


def _measure(case: Task, contiguous: Task) -> dict[str, float | str]:
    kernel = case.configure()
    seconds = timing.race(
        {
            "this layout": case.checked_call(kernel),
            "contiguous": contiguous.checked_call(contiguous.configure()),
        }
    )
    return {
        **{key: value * 1e9 / case.out.size for key, value in seconds.items()},
        "slowdown": seconds["this layout"] / seconds["contiguous"],
        "kernel": kernel.name,
    }


def run(wanted: Callable[[str], bool]) -> Iterator[Table]:
    for size in SIZES:
        rows = [
            {"case": name, **_measure(*pair(size))}
            for name, pair in CASES.items()
            if wanted(f"{name} {size}")
        ]
        if rows:
            title = f"Layouts of float32 at {size:,} elements (ns per element, one thread)"
            note = "The contiguous case has operands of the full shape, or one scale for all."
            table = Table(title, rows, [note])
            table.summarise("slowdown", worst=max)
            yield table
