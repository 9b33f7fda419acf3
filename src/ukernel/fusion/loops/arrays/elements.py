"""What makes a loop over single elements quick: checks made before it, and a store forwarded."""

import ast
import functools
import operator
from collections.abc import Callable, Collection

from ukernel.codegen.control import Variable, when
from ukernel.codegen.ir import Function
from ukernel.codegen.memory import Pointer
from ukernel.codegen.values import Vec, constant


class LoopFunction(Function):
    """A function that tells how deep among its loops and branches each value is computed."""

    @property
    def depth(self) -> int:
        """That of the code which is being written."""
        return self._scopes[-1].depth

    def depth_of(self, value: Vec) -> int:
        """That of a value. A constant's is 0."""
        return self._homes[value.ref].depth if value.ref in self._homes else 0


class HoistedChecks:
    """The checks that a `for` makes once, before it starts, and not in each iteration.

    Those are the ones that every iteration reaches, and that either never change, or are of an
    index which moves in step with the loop. Such an index is checked at both of its ends. So they
    fail only if the loop would have taken a side exit anyway.
    """

    def __init__(self, fn: LoopFunction, first: Vec, length: Vec) -> None:
        self._fn, self._depth = fn, fn.depth + 1
        self._ends_of_the_loop = first, length - 1
        self._is_empty = first >= length
        #: By a value that moves in step with the loop, how it follows from the loop's position.
        self._moving: dict[str, Callable[[Vec], Vec]] = {}
        self._conditions: dict[str, Vec] = {}

    @property
    def is_always_reached(self) -> bool:
        """Whether the code that is being written is in the loop's body, under no condition."""
        return self._fn.depth == self._depth

    def is_invariant(self, value: Vec) -> bool:
        """Whether a value is computed before the loop."""
        return self._fn.depth_of(value) < self._depth

    def note_position(self, position: Vec) -> None:
        """This value counts the iterations."""
        self._moving[position.ref] = lambda end: end

    def note_step(self, result: Vec, function: Callable[..., Vec], *operands: Vec) -> None:
        """A result is a linear function of each operand, and moves by less than 2**62 in all."""
        changing = [x for x in operands if not self.is_invariant(x)]
        if len(changing) == 1 and (earlier := self._moving.get(changing[0].ref)):
            self._moving[result.ref] = lambda end: function(
                *(earlier(end) if x is changing[0] else x for x in operands)
            )

    def take(self, condition: Vec) -> bool:
        """Take over a check if it never changes."""
        if self.is_invariant(condition):
            self._conditions[condition.ref] = condition
        return self.is_invariant(condition)

    def take_bounds(self, index: Vec, limit: Vec) -> bool:
        """Take over the check that an index is under an unsigned limit, if it moves in step."""
        if index.ref not in self._moving or not self.is_invariant(limit):
            return False
        ends = map(self._moving[index.ref], self._ends_of_the_loop)
        return all(self.take(end.view("uint64") < limit) for end in ends)

    def condition(self) -> Vec | bool:
        """That the loop passes all of its hoisted checks."""
        if not self._conditions:
            return True
        # In this order, an enclosing loop computes only once the part that it does not change.
        ordered = sorted(self._conditions.values(), key=self._fn.depth_of)
        return functools.reduce(operator.and_, ordered) | self._is_empty


class LastStore:
    """The element that a loop stored last, for the next iteration of a recurrence to take.

    Loading it again would take several cycles. `loads` are the subscripts that probably want it,
    and each compares addresses to be sure. Anything else that may write memory makes it `forget`.
    """

    def __init__(self, fn: Function, loads: Collection[ast.AST]) -> None:
        self.loads, self._null = loads, Pointer(fn, "null")
        self._address = Variable(self._null)
        self._value: Variable[Vec] | None = None
        self._dtype = ""

    def forget(self) -> None:
        """Match no address."""
        self._address.value = self._null

    def note(self, address: Pointer, value: Vec) -> None:
        """An element has been stored."""
        if self._value is not None and value.dtype == self._dtype:
            self._address.value, self._value.value = address, value

    def load(self, address: Pointer, dtype: str) -> Vec:
        """The element at an address."""
        if self._value is None:
            with address.fn.prologue():
                self._value, self._dtype = Variable(constant(address.fn, 0, dtype)), dtype
        if dtype != self._dtype:
            return address.load(dtype)
        result = Variable(self._value.value)
        with when(address.number() != self._address.value.number(), rarely=True):
            result.value = address.load(dtype)
        return result.value
