"""Branches and loops in generated code, written as Python's `with` and `for`."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from typing import Generic, TypeVar

from ukernel.codegen.ir import Function, Value, typed
from ukernel.codegen.memory import Index, Pointer, word
from ukernel.codegen.values import Vec

_Held = TypeVar("_Held", Vec, Pointer)


class Variable(Generic[_Held]):
    """A value that can be assigned. LLVM keeps it in a register."""

    def __init__(self, initial: _Held) -> None:
        self._model: _Held = initial
        with initial.fn.prologue():
            self._slot = initial.fn.emit(f"alloca {initial.type}")
        self.value = initial

    @property
    def value(self) -> _Held:
        ref = self._model.fn.emit(f"load {self._model.type}, ptr {self._slot}")
        return dataclasses.replace(self._model, ref=ref)

    @value.setter
    def value(self, new: _Held) -> None:
        self._model.fn.write(f"store {typed(new)}, ptr {self._slot}")


@contextlib.contextmanager
def when(condition: Vec) -> Iterator[None]:
    """The code inside runs if a scalar condition holds."""
    fn = condition.fn
    inside, after = fn.label(), fn.label()
    fn.write(f"br {typed(condition)}, label %{inside}, label %{after}\n{inside}:")
    yield
    fn.write(f"br label %{after}\n{after}:")


@contextlib.contextmanager
def as_long_as(fn: Function, condition: Callable[[], Vec]) -> Iterator[None]:
    """The code inside repeats while the condition holds."""
    test, inside, after = fn.label(), fn.label(), fn.label()
    fn.write(f"br label %{test}\n{test}:")
    fn.write(f"br {typed(condition())}, label %{inside}, label %{after}\n{inside}:")
    yield
    fn.write(f"br label %{test}\n{after}:")


def counting(stop: Vec, start: Index = 0, step: Index = 1) -> Iterator[Vec]:
    """`for i in counting(n)` traces its body once, as a loop that runs n times."""
    counter = Variable(word(stop.fn, start))
    with as_long_as(stop.fn, lambda: counter.value < stop):
        index = counter.value
        yield index
        counter.value = index + step


def in_runs(length: Vec, *widths: int) -> Iterator[tuple[Vec, int]]:
    """Cover `length` elements with (start, lanes): a loop per width, from widest to 1.

    Widths are powers of two.
    """
    start: Index = 0
    for lanes in sorted({*widths, 1}, reverse=True):
        stop = length & -lanes
        for index in counting(stop, start, lanes):
            yield index, lanes
        start = stop


def give_back(fn: Function, result: Value) -> None:
    """Return from the generated function."""
    fn.write(f"ret {typed(result)}\n{fn.label()}:")
