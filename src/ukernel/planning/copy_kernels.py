"""The micro-kernels that the packer copies with.

Each has a ufunc loop's signature, `(addresses, dims, steps, data)`. The addresses are the source's
and the destination's, and the steps are in bytes.
"""

from collections.abc import Iterator
from typing import Literal, NamedTuple

from ukernel.codegen.control import counting, give_back, when
from ukernel.codegen.instructions import shuffle
from ukernel.codegen.ir import Function
from ukernel.codegen.jit import Program
from ukernel.codegen.lanes import join, split, transpose
from ukernel.codegen.memory import Pointer, pointer_parameters, word
from ukernel.codegen.operations import at_most
from ukernel.codegen.spans import Span, load, store
from ukernel.codegen.targets import Target
from ukernel.codegen.values import Vec
from ukernel.process.lock import built_once

#: The bytes that one load and store may move.
PIECES = (1, 2, 4, 8, 16, 32)
#: With no more runs than this in a row, the loop over the rows is the inner one.
FEW_RUNS = 8
_UNROLLED = 4
_LOOKAHEAD = 128  # bytes along a column that a transposition prefetches


class Runs(NamedTuple):
    """What `copy_runs` is specialised for. A run is some bytes that are contiguous when packed."""

    #: For each length that a run may have, the largest of the `PIECES` that fits in it.
    pieces: tuple[int, ...]
    #: Whether a run is exactly one piece.
    is_one_piece: bool
    #: The side on which a row's runs lie at listed offsets; or `None` if a row is a single run.
    listed: Literal["source", "destination"] | None
    #: If each run repeats one element of the source, that element's size; or else 0.
    repeated: int


@built_once
def copy_runs(target: Target, runs: Runs) -> Program:
    """Copy `dims[0]` rows, each of `dims[1]` runs of `dims[2]` bytes.

    The steps lead from row to row. On one side, `data` lists the offsets of a row's runs, and on
    the other they lie end to end.
    """
    fn, (arrays, dims, steps, offsets) = _kernel(target, "copy_runs")
    source, destination = arrays.pointer(0), arrays.pointer(1)
    rows, count, read_step, write_step = dims.word(0), dims.word(1), steps.word(0), steps.word(1)
    length = word(fn, runs.pieces[0]) if runs.is_one_piece else dims.word(2)

    def starts(index: Vec) -> tuple[Pointer, Pointer]:
        """Where one of the first row's runs is read and written."""
        if runs.listed == "source":
            return source + offsets.word(index), destination + index * length
        return source + index * length, destination + offsets.word(index)

    def copy_all(piece: int) -> None:
        def copy(row: Vec, read: Pointer, write: Pointer) -> None:
            _copy_run(read + row * read_step, write + row * write_step, length, piece, runs)

        # Unrolling pays for short runs, and takes too long to compile for every length at once.
        is_short = runs.is_one_piece or piece < PIECES[-1]
        unrolled = _UNROLLED if is_short and len(runs.pieces) == 1 else 1
        if runs.listed is None:
            for row in _unrolled(rows, unrolled):
                copy(row, source, destination)
            return
        with when(count <= FEW_RUNS):
            for index in counting(count):
                ends = starts(index)
                for row in _unrolled(rows, unrolled):
                    copy(row, *ends)
        with when(count > FEW_RUNS):
            for row in counting(rows):
                for index in _unrolled(count, unrolled):
                    copy(row, *starts(index))

    for piece in runs.pieces:
        fits = length >= piece
        with when(fits if piece == PIECES[-1] else fits & (length < 2 * piece)):
            copy_all(piece)
    return Program(fn)


def _copy_run(read: Pointer, write: Pointer, length: Vec, piece: int, runs: Runs) -> None:
    """Copy a run in pieces. The last piece ends with the run, so it overlaps the one before."""
    element = None
    if runs.repeated:
        element = read.load(f"uint{8 * runs.repeated}").spread(piece // runs.repeated)

    def copy_piece(offset: Vec | int) -> None:
        (write + offset).store((read + offset).load("uint8", piece) if element is None else element)

    copy_piece(0)
    if runs.is_one_piece:
        return
    if piece == PIECES[-1]:
        for offset in counting(length - piece, start=piece, step=piece):
            copy_piece(offset)
    copy_piece(length - piece)


@built_once
def list_offsets(target: Target) -> Program:
    """Extend a list of `dims[0]` offsets by an outer axis, of `dims[1]` places a step apart."""
    fn, (arrays, dims, steps, _) = _kernel(target, "list_offsets")
    offsets, count, step = arrays.pointer(0), dims.word(0), steps.word(0)
    offsets.store(word(fn, 0))
    for place in counting(dims.word(1), start=1):
        for i in counting(count):
            (offsets + (place * count + i) * 8).store(offsets.word(i) + place * step)
    return Program(fn)


@built_once
def shuffle_bytes(target: Target) -> Program:
    """Copy `dims[0]` registers, a step apart, with their bytes in the order that `data` gives."""
    fn, (arrays, dims, steps, data) = _kernel(target, "shuffle_bytes")
    source, destination = arrays.pointer(0), arrays.pointer(1)
    read_step, write_step, width = steps.word(0), steps.word(1), target.intrinsics["shuffle"].width
    pattern = data.load("uint8", width)
    for i in _unrolled(dims.word(0), _UNROLLED):
        register = (source + i * read_step).load("uint8", width)
        (destination + i * write_step).store(shuffle(register, pattern))
    return Program(fn)


@built_once
def deinterleave(target: Target, itemsize: int, step: int) -> Program:
    """Pack `dims[0]` rows of `dims[1]` elements that are `step` apart: one of the `QUICK_STEPS`."""
    fn, (arrays, dims, steps, _) = _kernel(target, "deinterleave")
    count, dtype, stride = dims.word(1), f"uint{8 * itemsize}", step * itemsize
    lanes = target.width // itemsize
    in_vectors = count & -lanes
    for row in counting(dims.word(0)):
        source, destination = (arrays.pointer(k) + row * steps.word(k) for k in range(2))
        for i in counting(in_vectors, step=lanes):
            vector = load(source + i * stride, stride, dtype, Span(0, lanes))
            (destination + i * itemsize).store(vector)
        for i in counting(count, start=in_vectors):
            (destination + i * itemsize).store((source + i * stride).load(dtype))
    return Program(fn)


def square_side(target: Target, itemsize: int) -> int:
    """The side of the squares that a transposition holds in registers."""
    return min(16, max(target.width // itemsize, min(target.width // 4, 8)))


class Transposition(NamedTuple):
    """What `transpose_block` is specialised for."""

    itemsize: int
    #: Whether `data` lists the columns' offsets.
    is_listed: bool
    #: The rows that it takes at a time: a `square_side`, or a smaller power of two.
    height: int
    #: Whether it has quick code for fewer rows than that, and for fewer columns than a side.
    may_be_low: bool
    may_be_narrow: bool


@built_once
def transpose_block(target: Target, kind: Transposition) -> Program:
    """Write `dims[0]` contiguous rows of `dims[1]` elements, from as many contiguous columns.

    The steps are those between the columns, unless their offsets are listed, and between the rows.
    """
    fn, (arrays, dims, steps, offsets) = _kernel(target, "transpose_block")
    rows, columns = dims.word(0), dims.word(1)
    side = square_side(target, kind.itemsize)
    pieces = _TransposedPieces(kind, side, arrays, steps, offsets)

    def cover(height: int, width: int) -> None:
        """Transpose by such pieces, and return. The last on an axis overlaps the one before."""
        if width < side:  # so that each row is finished while it is in the cache
            for top in counting(rows, step=height):
                for left in counting(columns, step=width):
                    corner = at_most(top, rows - height), at_most(left, columns - width)
                    pieces.narrow(*corner, width)
        else:
            for left in counting(columns, step=width):
                for top in counting(rows, step=height):
                    corner = at_most(top, rows - height), at_most(left, columns - width)
                    if height < side:
                        pieces.low(*corner, height)
                    else:
                        pieces.square(*corner)
        give_back(fn)

    with when((rows >= kind.height) & (columns >= side)):
        cover(kind.height, side)
    # Partial loads and stores are slow, so a thin matrix is covered by two thinner pieces.
    for length in (1 << k for k in reversed(range(side.bit_length() - 1))):
        if kind.may_be_low and length < kind.height:
            with when((rows >= length) & (columns >= side)):
                cover(length, side)
        if kind.may_be_narrow:
            with when((columns >= length) & (rows >= side)):
                cover(side, length)
    if kind.itemsize not in target.masked:  # a partial square would be slower, and slow to compile
        for left in counting(columns):
            for top in counting(rows):
                pieces.element(top, left)
        return Program(fn)
    for left in counting(columns, step=side):
        for top in counting(rows, step=side):
            pieces.square(top, left, at_most(rows - top, side), at_most(columns - left, side))
    return Program(fn)


class _TransposedPieces:
    """The code that transposes one piece of a matrix, whose corner is at (top, left)."""

    def __init__(
        self, kind: Transposition, side: int, arrays: Pointer, steps: Pointer, offsets: Pointer
    ) -> None:
        self._itemsize, self._dtype, self._side = kind.itemsize, f"uint{8 * kind.itemsize}", side
        self._source, self._destination = arrays.pointer(0), arrays.pointer(1)
        self._column_step, self._row_step = steps.word(0), steps.word(1)
        self._offsets = offsets if kind.is_listed else None

    def square(
        self, top: Vec, left: Vec, rows: Vec | None = None, columns: Vec | None = None
    ) -> None:
        """In part of a square, the last line is repeated for those missing, and is stored last."""
        side, lines = self._side, []
        for k in range(side):
            line = self._read_at(top, left + (k if columns is None else at_most(columns - 1, k)))
            (line + _LOOKAHEAD).prefetch()
            lines.append(load(line, self._itemsize, self._dtype, Span(0, side, rows)))
        for k, row in reversed(list(enumerate(transpose(lines)))):
            line = self._write_at(top + (k if rows is None else at_most(rows - 1, k)), left)
            store(line, self._itemsize, row, Span(0, side, columns))

    def low(self, top: Vec, left: Vec, height: int) -> None:
        """A piece of fewer rows is small squares side by side."""
        loaded = [self._read_at(top, left + k).load(self._dtype, height) for k in range(self._side)]
        lines = [join(*loaded[k::height]) for k in range(height)]
        for k, row in enumerate(transpose(lines)):
            self._write_at(top + k, left).store(row)

    def narrow(self, top: Vec, left: Vec, width: int) -> None:
        """A piece of fewer columns is small squares below each other."""
        loaded = [self._read_at(top, left + k).load(self._dtype, self._side) for k in range(width)]
        lines = [split(line, width) for line in transpose(loaded)]
        for k in range(self._side):
            self._write_at(top + k, left).store(lines[k % width][k // width])

    def element(self, row: Vec, column: Vec) -> None:
        """The smallest piece is one element."""
        self._write_at(row, column).store(self._read_at(row, column).load(self._dtype))

    def _read_at(self, row: Vec, column: Vec) -> Pointer:
        offset = column * self._column_step if self._offsets is None else self._offsets.word(column)
        return self._source + row * self._itemsize + offset

    def _write_at(self, row: Vec, column: Vec) -> Pointer:
        return self._destination + (row * self._row_step + column * self._itemsize)


def _kernel(target: Target, name: str) -> tuple[Function, list[Pointer]]:
    fn = Function(target, name, "ptr", "ptr", "ptr", "ptr")
    return fn, pointer_parameters(fn, 4)


def _unrolled(count: Vec, times: int) -> Iterator[Vec]:
    """The indices up to `count`, in a loop that is unrolled so many `times`: a power of two."""
    if times > 1:
        for first in counting(count & -times, step=times):
            yield from (first + k for k in range(times))
    yield from counting(count, start=count & -times if times > 1 else 0)
