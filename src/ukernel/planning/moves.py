"""Loops that copy between strided memory and a contiguous buffer.

They have a ufunc loop's signature, with a source and a destination.
"""

from collections.abc import Callable

from ukernel.codegen.control import counting, when
from ukernel.codegen.instructions import shuffle
from ukernel.codegen.ir import Function
from ukernel.codegen.jit import Program
from ukernel.codegen.lanes import transpose
from ukernel.codegen.memory import Pointer, pointer_parameters, word
from ukernel.codegen.operations import at_most
from ukernel.codegen.spans import Span, load, store
from ukernel.codegen.targets import Target
from ukernel.codegen.values import Vec
from ukernel.process.lock import built_once

SIZES = (1, 2, 4, 8, 16, 32)
_LOOKAHEAD = 128  # bytes along a column


@built_once
def copies(target: Target) -> Program:
    """`copy<size>` copies that many bytes at each step.

    `shuffle` copies a register, with its bytes in the order that the data pointer gives.
    `pick<size>` packs `dims[0]` rows, a step apart, of the `dims[1]` elements whose offsets the
    data pointer lists. `list` adds an outer axis of `dims[1]` places to `dims[0]` such offsets.
    `spread<size>` makes such rows of one element each, and may write a register too much.
    """
    functions = [_move(target, f"copy{size}", size, lambda _: lambda x: x) for size in SIZES]
    functions.append(_listing(target))
    for size in (1, 2, 4, 8):
        functions += [_picking(target, size, None), _spreading(target, size)]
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


def _listing(target: Target) -> Function:
    fn = Function(target, "list", "ptr", "ptr", "ptr", "ptr")
    arrays, dims, steps, _ = pointer_parameters(fn, 4)
    offsets, count, step = arrays.pointer(0), dims.word(0), steps.word(0)
    offsets.store(word(fn, 0))
    for place in counting(dims.word(1), start=1):
        for i in counting(count):
            (offsets + (place * count + i) * 8).store(offsets.word(i) + place * step)
    return fn


def _spreading(target: Target, size: int) -> Function:
    fn = Function(target, f"spread{size}", "ptr", "ptr", "ptr", "ptr")
    arrays, dims, steps, _ = pointer_parameters(fn, 4)
    rows, count, lanes = dims.word(0), dims.word(1), target.width // size
    (source, read_step), (destination, write_step) = (
        (arrays.pointer(k), steps.word(k)) for k in range(2)
    )
    for row in counting(rows):
        element = (source + row * read_step).load(f"uint{8 * size}").spread(lanes)
        for i in counting(count, step=lanes):
            (destination + (row * write_step + i * size)).store(element)
    return fn


def _picking(target: Target, size: int, step: int | None) -> Function:
    fn = Function(target, f"pick{size}", "ptr", "ptr", "ptr", "ptr")
    arrays, dims, steps, offsets = pointer_parameters(fn, 4)
    count, dtype = dims.word(1), f"uint{8 * size}"
    lanes = target.width // size if step else 4
    for row in counting(dims.word(0)):
        source, destination = (arrays.pointer(k) + row * steps.word(k) for k in range(2))
        for together, first in ((lanes, 0), (1, count & -lanes)):
            for i in counting(count & -together, first, together):
                if step:
                    piece = load(source + i * (step * size), step * size, dtype, Span(0, together))
                    (destination + i * size).store(piece)
                    continue
                for k in range(together):
                    element = (source + offsets.word(i + k)).load(dtype)
                    (destination + (i + k) * size).store(element)
    return fn


@built_once
def picking(target: Target, size: int, step: int) -> Program:
    """Like `pick<size>`, for elements that lie so many apart: one of the `QUICK_STEPS`."""
    return Program(_picking(target, size, step))


@built_once
def transposing(target: Target, size: int, is_listed: bool) -> Program:
    """Writes `dims[0]` contiguous rows of `dims[1]` elements, from as many contiguous columns.

    The steps are those between the columns, unless their offsets are listed, and between the rows.
    """
    fn = Function(target, "transpose", "ptr", "ptr", "ptr", "ptr")
    arrays, dims, steps, offsets = pointer_parameters(fn, 4)
    source, destination = arrays.pointer(0), arrays.pointer(1)
    rows, columns, column_step, row_step = dims.word(0), dims.word(1), steps.word(0), steps.word(1)
    side, dtype = min(16, max(target.width // size, min(target.width // 4, 8))), f"uint{8 * size}"

    def turn(top: Vec, left: Vec, height: Vec | None, width: Vec | None) -> None:
        """A square, or a part of one. Lines that are missing stand on the last, and go first."""
        end = destination + (top * row_step + left * size)
        tile = []
        for k in range(side):
            column = left + (k if width is None else at_most(width - 1, k))
            line = (
                source + top * size + (offsets.word(column) if is_listed else column * column_step)
            )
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
