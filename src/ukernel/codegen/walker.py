"""Runs a plan's steps: nested repeats around calls to ufunc loops.

A step is int64 words, starting with a function's address and the step's own size in bytes.
Addresses of data are held in numbered registers.

    call:   function, size, data, dims[3], n, (register, offset)·n, steps[2n]
    repeat: 0, size, count, stride·registers, the steps inside
"""

from collections.abc import Sequence

from ukernel.codegen.control import Variable, as_long_as, counting, when
from ukernel.codegen.ir import Function
from ukernel.codegen.memory import pointer_parameters, stack
from ukernel.codegen.targets import Target
from ukernel.codegen.values import Vec

MOST_REGISTERS = 64

Steps = list[int]


def call(
    function: int,
    data: int,
    dims: tuple[int, int, int],
    places: Sequence[tuple[int, int]],
    steps: Sequence[int],
    pitches: Sequence[int] = (),
) -> Steps:
    """A step that calls a loop once, on (register, offset) `places`."""
    located = [number for place in places for number in place]
    rest = [data, *dims, len(places), *located, *steps, *(pitches or [0] * len(steps))]
    return [function, 8 * (2 + len(rest)), *rest]


def repeat(count: int, strides: Sequence[int], inside: Steps) -> Steps:
    """A step that runs others `count` times, moving every register on by its stride."""
    if count <= 1:
        return inside if count else []
    return [0, 8 * (3 + len(strides) + len(inside)), count, *strides, *inside]


def walk(target: Target) -> Function:
    """`walk(first step, end of the steps, registers, number of registers)`."""
    fn = Function(target, "walk", "ptr", "ptr", "ptr", "i64")
    first, end, registers = pointer_parameters(fn, 3)
    register_count = Vec(fn, "int64", None, "%p3")
    moved = stack(fn, 8 * MOST_REGISTERS)
    cursor = Variable(first)
    with as_long_as(fn, lambda: cursor.value.number() < end.number()):
        step = cursor.value
        function, following = step.pointer(0), step + step.word(1)
        with when(function.number() != 0):
            places, count = step + 56, step.word(6)
            for k in counting(count):
                (moved + k * 8).store(
                    registers.pointer(places.word(2 * k)) + places.word(2 * k + 1)
                )
            fn.call("void", function.ref, moved, step + 24, places + count * 16, step.pointer(2))
        with when(function.number() == 0):
            strides = step + 24
            for turn in counting(step.word(2)):
                for k in counting(register_count):
                    (moved + k * 8).store(registers.pointer(k) + strides.word(k) * turn)
                inside = strides + register_count * 8
                fn.call("void", "walk", inside, following, moved, register_count)
        cursor.value = following
    return fn
