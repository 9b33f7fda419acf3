"""Loops that copy between strided memory and a contiguous buffer.

They have a ufunc loop's signature, with a source and a destination.
"""

from collections.abc import Callable

from ukernel.codegen.control import counting, when
from ukernel.codegen.instructions import shuffle
from ukernel.codegen.ir import Function
from ukernel.codegen.jit import Program
from ukernel.codegen.lanes import transpose
from ukernel.codegen.memory import Pointer, pointer_parameters
from ukernel.codegen.operations import at_most
from ukernel.codegen.spans import Span, load, store
from ukernel.codegen.targets import Target
from ukernel.codegen.values import Vec
from ukernel.core.lock import built_once

SIZES = (1, 2, 4, 8, 16, 32)
_LOOKAHEAD = 128  # bytes along a column


@built_once
def copies(target: Target) -> Program:
    """`copy<size>` copies that many bytes at each step.

    `shuffle` copies a register, with its bytes in the order that the data pointer gives.
    """
    functions = [_move(target, f"copy{size}", size, lambda _: lambda x: x) for size in SIZES]
    if instruction := target.intrinsics.get("shuffle"):

        def bind(data: Pointer) -> Callable[[Vec], Vec]:
            pattern = data.load("uint8", instruction.width)
            return lambda piece: shuffle(piece, pattern)

        functions.append(_move(target, "shuffle", instruction.width, bind))
    return Program(*functions)


def _move(
    target: Target, name: str, size: int, bind: Callable[[Pointer], Callable[[Vec], Vec]]
) -> Function:
    fn = Function(target, name, "ptr", "ptr", "ptr", "ptr")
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
    return fn


@built_once
def picking(target: Target, size: int, step: int) -> Program:
    """Packs `dims[0]` elements that lie so many apart, for one of the `QUICK_STEPS`."""
    fn = Function(target, "pick", "ptr", "ptr", "ptr", "ptr")
    arrays, dims, _, _ = pointer_parameters(fn, 4)
    source, destination, count = arrays.pointer(0), arrays.pointer(1), dims.word(0)
    lanes = target.width // size
    for together, first in ((lanes, 0), (1, count & -lanes)):
        for i in counting(count & -together, first, together):
            piece = load(
                source + i * (step * size), step * size, f"uint{8 * size}", Span(0, together)
            )
            (destination + i * size).store(piece)
    return Program(fn)


@built_once
def transposing(target: Target, size: int) -> Program:
    """Writes `dims[0]` contiguous rows of `dims[1]` elements, from as many contiguous columns.

    The steps are those between the columns, and between the rows.
    """
    fn = Function(target, "transpose", "ptr", "ptr", "ptr", "ptr")
    arrays, dims, steps, _ = pointer_parameters(fn, 4)
    source, destination = arrays.pointer(0), arrays.pointer(1)
    rows, columns, column_step, row_step = dims.word(0), dims.word(1), steps.word(0), steps.word(1)
    side, dtype = min(16, target.width // size), f"uint{8 * size}"

    def turn(top: Vec, left: Vec, height: Vec | None, width: Vec | None) -> None:
        """A square, or a part of one. Lines that are missing stand on the last, and go first."""
        start = source + (left * column_step + top * size)
        end = destination + (top * row_step + left * size)
        tile = []
        for k in range(side):
            line = start + column_step * (k if width is None else at_most(width - 1, k))
            (line + _LOOKAHEAD).prefetch()
            tile.append(load(line, size, dtype, Span(0, side, height)))
        for k, row in reversed(list(enumerate(transpose(tile)))):
            line = end + row_step * (k if height is None else at_most(height - 1, k))
            store(line, size, row, Span(0, side, width))

    is_small = (rows < side) | (columns < side)
    for left in counting(columns, step=side):
        for top in counting(rows, step=side):
            with when(~is_small):  # the last square overlaps the one before it
                turn(at_most(top, rows - side), at_most(left, columns - side), None, None)
            with when(is_small):
                turn(top, left, at_most(rows - top, side), at_most(columns - left, side))
    return Program(fn)
