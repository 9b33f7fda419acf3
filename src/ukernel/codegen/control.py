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

_Value = TypeVar("_Value", Vec, Pointer)


class Variable(Generic[_Value]):
    """A mutable value, which outlives loops and branches. LLVM promotes it to a register."""

    def __init__(self, initial: _Value) -> None:
        self._initial: _Value = initial
        with initial.fn.prologue():
            self._slot = initial.fn.emit(f"alloca {initial.type}")
        self.value = initial

    @property
    def value(self) -> _Value:
        """The value that was last assigned. A scalar assigned to a vector is broadcast."""
        ref = self._initial.fn.emit(f"load {self._initial.type}, ptr {self._slot}")
        return dataclasses.replace(self._initial, ref=ref)

    @value.setter
    def value(self, new: _Value) -> None:
        if isinstance(self._initial, Vec):
            new = alike(new, self._initial)[0]
        if new.type != self._initial.type:
            raise TypeError(f"a variable of {self._initial.type} cannot hold {new.type}")
        self._initial.fn.store(new, self._slot)


@contextlib.contextmanager
def when(condition: Vec, rarely: bool = False) -> Iterator[None]:
    """Run the enclosed code if a scalar condition holds. `rarely` marks the branch as cold."""
    fn = condition.fn
    inside, after = fn.label(), fn.label()
    weights = ', !prof !{!"branch_weights", i32 1, i32 1000}' if rarely else ""
    with fn.scope(is_loop=False):
        branch = f"br {_scalar_mask(condition)}, label %{inside}, label %{after}{weights}"
        fn.write(f"{branch}\n{inside}:")
        yield
    fn.write(f"br label %{after}\n{after}:")


@contextlib.contextmanager
def as_long_as(fn: Function, condition: Callable[[], Vec]) -> Iterator[None]:
    """Repeat the enclosed code while `condition()` holds: a `while` loop."""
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
    """Return the fast `guess`, unless a bit of `doubt` is set in any lane.

    In that case a cold branch computes `exact()` for the whole vector.

    `doubt` must be +0 or false where the guess is right, and the two must agree in those lanes.
    """
    result = Variable(guess.spread(guess.lanes or doubt.lanes or guess.fn.lanes))
    doubtful_lanes = doubt if doubt.dtype == "bool" else _or_of_registers(doubt) != 0
    with when(any_lane(doubtful_lanes), rarely=True):
        result.value = alike(exact(), result.value)[0]
    return result.value


def _or_of_registers(x: Vec) -> Vec:
    """Fold x into one register by bitwise or, which is faster than joining a mask from each."""
    x = x.view(f"uint{bits(x.dtype)}")
    while x.lanes and x.lanes % 2 == 0 and x.lanes > x.fn.target.lanes(x.dtype):
        low, high = split(x, x.lanes // 2)
        x = low | high
    return x


def give_back(fn: Function, result: Value | None = None) -> None:
    """Return from the generated function."""
    returned = "void" if result is None else typed(result)
    fn.write(f"ret {returned}\n{fn.label()}:")
