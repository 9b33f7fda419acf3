"""Loops that copy between strided memory and a contiguous buffer.

They have a ufunc loop's signature, with a source and a destination.
"""

from collections.abc import Callable

from ukernel.codegen.control import in_runs
from ukernel.codegen.instructions import shuffle
from ukernel.codegen.ir import Function
from ukernel.codegen.jit import Program
from ukernel.codegen.memory import Pointer, pointer_parameters
from ukernel.codegen.targets import Target
from ukernel.codegen.values import Vec
from ukernel.core.lock import built_once


@built_once
def copying(target: Target, size: int) -> Program:
    """Copies `size` bytes at each step."""
    return _move(target, size, lambda _: lambda piece: piece)


@built_once
def shuffling(target: Target) -> Program:
    """Copies a register at each step, with its bytes in the order that the data pointer gives."""
    width = target.intrinsics["shuffle"].width

    def bind(data: Pointer) -> Callable[[Vec], Vec]:
        pattern = data.load("uint8", width)
        return lambda piece: shuffle(piece, pattern)

    return _move(target, width, bind)


def _move(target: Target, size: int, bind: Callable[[Pointer], Callable[[Vec], Vec]]) -> Program:
    fn = Function(target, "move", "ptr", "ptr", "ptr", "ptr")
    arrays, dims, steps, data = pointer_parameters(fn, 4)
    source, destination = arrays.pointer(0), arrays.pointer(1)
    read_step, write_step, change = steps.word(0), steps.word(1), bind(data)
    for start, unrolled in in_runs(dims.word(0), 4):
        for i in (start + k for k in range(unrolled)):
            piece = change((source + i * read_step).load("uint8", size))
            (destination + i * write_step).store(piece)
    return Program(fn)
