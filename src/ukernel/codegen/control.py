"""Branches and loops in generated code, written as Python's `with` and `for`."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from typing import Generic, TypeVar

from ukernel.codegen.ir import Function, Value, typed
from ukernel.codegen.lanes import any_lane, split
from ukernel.codegen.memory import Index, Pointer, word
from ukernel.codegen.values import Vec, alike
from ukernel.core.dtypes import bits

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
        """What was last assigned. A scalar that is assigned to a vector fills every lane."""
        ref = self._model.fn.emit(f"load {self._model.type}, ptr {self._slot}")
        return dataclasses.replace(self._model, ref=ref)

    @value.setter
    def value(self, new: _Held) -> None:
        if isinstance(self._model, Vec):
            new = alike(new, self._model)[0]
        if new.type != self._model.type:
            raise TypeError(f"a variable of {self._model.type} cannot hold {new.type}")
        self._model.fn.write(f"store {typed(new)}, ptr {self._slot}")


@contextlib.contextmanager
def when(condition: Vec, rarely: bool = False) -> Iterator[None]:
    """The code inside runs if a scalar condition holds."""
    fn = condition.fn
    inside, after = fn.label(), fn.label()
    odds = ', !prof !{!"branch_weights", i32 1, i32 1000}' if rarely else ""
    with fn.scope(is_loop=False):
        fn.write(f"br {_scalar_mask(condition)}, label %{inside}, label %{after}{odds}\n{inside}:")
        yield
    fn.write(f"br label %{after}\n{after}:")


@contextlib.contextmanager
def as_long_as(fn: Function, condition: Callable[[], Vec]) -> Iterator[None]:
    """The code inside repeats while the condition holds."""
    test, inside, after = fn.label(), fn.label(), fn.label()
    with fn.scope(is_loop=True):
        fn.write(f"br label %{test}\n{test}:")
        fn.write(f"br {_scalar_mask(condition())}, label %{inside}, label %{after}\n{inside}:")
        yield
    fn.write(f"br label %{test}\n{after}:")


def _scalar_mask(condition: Vec) -> str:
    if condition.dtype != "bool" or condition.lanes is not None:
        raise TypeError("a condition is one comparison of scalars; for a vector's, use any_lane()")
    return typed(condition)


def counting(stop: Vec, start: Index = 0, step: Index = 1) -> Iterator[Vec]:
    """`for i in counting(n)` traces its body once, as a loop that runs n times."""
    counter = Variable(word(stop.fn, start))
    with as_long_as(stop.fn, lambda: counter.value < stop):
        index = counter.value
        yield index
        counter.value = index + step


def usually(doubt: Vec, guess: Vec, exact: Callable[[], Vec]) -> Vec:
    """`guess` if no bit of `doubt` is set in any lane; else `exact()`, which only then is run."""
    result = Variable(guess.spread(guess.lanes or doubt.lanes or guess.fn.lanes))
    with when(any_lane(doubt if doubt.dtype == "bool" else _set_bits(doubt) != 0), rarely=True):
        result.value = alike(exact(), result.value)[0]
    return result.value


def _set_bits(x: Vec) -> Vec:
    """The bits that are set in any lane, in one register, since joining masks is slower."""
    x = x.view(f"uint{bits(x.dtype)}")
    while x.lanes and x.lanes % 2 == 0 and x.lanes > x.fn.target.lanes(x.dtype):
        low, high = split(x, x.lanes // 2)
        x = low | high
    return x


def give_back(fn: Function, result: Value) -> None:
    """Return from the generated function."""
    fn.write(f"ret {typed(result)}\n{fn.label()}:")
