"""Loops, constants and storage, for the body of a routine.

Python's own `for` and `if` run while the routine is traced, so they unroll and specialise it. The
statements here become part of the generated code.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager

from ukernel.codegen import control, memory, values
from ukernel.codegen.control import Variable, when
from ukernel.codegen.memory import Index, word
from ukernel.codegen.spans import Span
from ukernel.codegen.values import Vec
from ukernel.codegen.views import View, dense_view
from ukernel.core.dtypes import bits
from ukernel.vector.tracing import current

_MAX_STACK_BYTES = 32 << 10  # a thread's whole stack may be only 128 KB


def loop(first: Index, stop: Index | None = None, step: Index = 1) -> Iterator[Vec]:
    """Like `range` with a positive step, as a loop in the generated code. It is traced once.

    It cannot be left by `break`.
    """
    if isinstance(step, int) and step < 1:
        raise TypeError(f"a loop's step is positive; given {step}; to go down, use n - 1 - i")
    first, stop = (0, first) if stop is None else (first, stop)
    return control.counting(word(current(), stop), first, step)


def as_long_as(condition: Callable[[], Vec]) -> AbstractContextManager[None]:
    """`with as_long_as(lambda: i.value < n):` repeats the code inside while that holds."""
    return control.as_long_as(current(), condition)


def over(length: Index, *widths: int) -> Iterator[Span]:
    """Spans that cover `length` elements, each once: `for i in over(n, 16): out[i] = x[i]`.

    There is a loop for each width, from the widest down, and then one span for any rest, which
    has a `count`. The body is traced for each of these.
    """
    if not widths:
        raise TypeError("over needs the lanes of a span, such as target.lanes('float32')")
    for first, lanes in runs(length, *widths):
        yield Span(first, lanes)
    rest = length % min(widths)
    if not isinstance(rest, int):
        with when(rest > 0):
            yield Span(length - rest, min(widths), rest)
    elif rest:
        yield Span(length - rest, min(widths), rest)


def runs(length: Index, *sizes: int) -> Iterator[tuple[Vec, int]]:
    """Give (first, size) for as many runs of each size as fit, from the largest down.

    `for top, height in runs(rows, 6, 2, 1)` cuts rows into tiles, whose heights are Python ints.
    """
    first: Index = 0
    for size in sorted(set(sizes), reverse=True):
        stop = length - (length - first) % size
        if not (isinstance(stop, int) and stop == first):
            for index in loop(first, stop, size):
                yield index, size
        first = stop


def constant(value: float, dtype: str, lanes: int | None = None) -> Vec:
    """A number in each of `lanes`, or as a scalar."""
    return values.constant(current(), value, dtype, lanes)


def lane_numbers(dtype: str, lanes: int) -> Vec:
    """The vector 0, 1, 2 and so on."""
    return values.lane_numbers(current(), dtype, lanes)


def stack(dtype: str, *shape: int) -> View:
    """An array of up to 32 KB, with stale contents, that lasts until the routine returns."""
    if not all(isinstance(size, int) for size in shape):
        raise TypeError("the sizes of a stack array are Python ints; use planner.workspace")
    size = math.prod(shape) * bits(dtype) // 8
    if size > _MAX_STACK_BYTES:
        raise TypeError(f"{size} bytes are too many for the stack; use planner.workspace")
    return dense_view(memory.stack(current(), size), dtype, shape)


class Tile:
    """`rows` vectors that stay in registers: `tile[row] = fma(a, b, tile[row])`.

    Each starts as `initial`, and may be several registers wide. A row's index is a Python int.
    """

    def __init__(self, rows: int, initial: Vec) -> None:
        self._rows = [Variable(initial) for _ in range(rows)]

    def __len__(self) -> int:
        return len(self._rows)

    def __iter__(self) -> Iterator[Vec]:
        return (row.value for row in self._rows)

    def __getitem__(self, row: int) -> Vec:
        return self._rows[row].value

    def __setitem__(self, row: int, value: Vec) -> None:
        self._rows[row].value = value
