"""Loops that copy between strided memory and a contiguous buffer.

They have a ufunc loop's signature, with a source and a destination.
"""

from collections.abc import Callable

from ukernel.codegen.control import counting
from ukernel.codegen.instructions import shuffle
from ukernel.codegen.ir import Function
from ukernel.codegen.jit import Program
from ukernel.codegen.lanes import transpose
from ukernel.codegen.memory import Pointer, pointer_parameters
from ukernel.codegen.operations import at_most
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
    count = dims.word(0)

    def move(i: Vec) -> None:
        piece = change((source + i * read_step).load("uint8", size))
        (destination + i * write_step).store(piece)

    for start in counting(count & -4, step=4):
        for k in range(4):
            move(start + k)
    for i in counting(count, start=count & -4):
        move(i)
    return Program(fn)


@built_once
def transposing(target: Target, size: int) -> Program:
    """Writes `dims[0]` contiguous rows of `dims[1]` elements, from as many contiguous columns.

    The steps are those between the columns, and between the rows. Both dims are a tile or more.
    """
    fn = Function(target, "transpose", "ptr", "ptr", "ptr", "ptr")
    arrays, dims, steps, _ = pointer_parameters(fn, 4)
    source, destination = arrays.pointer(0), arrays.pointer(1)
    rows, columns, column_step, row_step = dims.word(0), dims.word(1), steps.word(0), steps.word(1)
    side = min(16, target.width // size)
    for next_column in counting(columns, step=side):
        left = at_most(next_column, columns - side)  # the last tile overlaps the one before it
        for next_row in counting(rows, step=side):
            top = at_most(next_row, rows - side)
            corner = source + (left * column_step + top * size)
            tile = [(corner + column_step * k).load(f"uint{8 * size}", side) for k in range(side)]
            for k, row in enumerate(transpose(tile)):
                (destination + ((top + k) * row_step + left * size)).store(row)
    return Program(fn)
