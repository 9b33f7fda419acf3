"""Turns a layout of arrays into steps that give a native loop long contiguous runs.

Where rows are long and contiguous, the loop runs on the arrays themselves. Otherwise the work is
cut into blocks, and each awkward operand passes through a buffer small enough to stay in cache.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ukernel.codegen import moves, walker
from ukernel.codegen.targets import Target
from ukernel.codegen.walker import Steps
from ukernel.core.dtypes import Array
from ukernel.runtime.loops import NativeLoop

_BLOCK = 2048  # elements
_LONGEST_JOINED_ROW = 256
_WIDEST_COPY = 32  # bytes
_SLACK = 64  # a shuffle stores a whole register, however little of it is wanted


class Axis(NamedTuple):
    """A length, and each operand's stride along it."""

    length: int
    strides: tuple[int, ...]


class Planner:
    """Plans one layout. Operand k's address is in register k; the last register is scratch."""

    def __init__(
        self, loop: NativeLoop, target: Target, operands: Sequence[Array], inputs: int, outputs: int
    ) -> None:
        """`operands` are the inputs, the outputs, then the loop's constants."""
        self._loop, self._target, self._operands = loop, target, operands
        self._outputs = range(inputs, inputs + outputs)
        self._order = [*range(inputs), *range(inputs + outputs, len(operands)), *self._outputs]
        self._scratch = len(operands)
        self.scratch_bytes = 0
        self.patterns: list[Array] = []

    def steps(self, repeats_inputs: bool, touched: int) -> Steps:
        """The plan. `repeats_inputs` says whether the loop may be given a step of 0.

        `touched` is the bytes of the whole run, of which this may be a part.
        """
        *outer, last = _merged_axes(self._operands, self._outputs[0])
        inner = [last]
        if outer and self._joins_rows(outer[-1], last):
            while len(outer) > 1 and _length([outer[-1], *inner]) < self._loop.width:
                inner.insert(0, outer.pop())
            steps = self._in_blocks(outer.pop(), inner, repeats_inputs, touched)
        elif all(
            stride == operand.itemsize or (stride == 0 and repeats_inputs)
            for stride, operand in zip(last.strides, self._operands, strict=True)
        ):
            rows = outer.pop() if outer and self._loop.two_dimensional else None
            places = [(k, 0) for k in range(len(self._operands))]
            steps = self._call(last.length, places, last.strides, rows, touched)
        else:
            steps = self._in_blocks(last, [], repeats_inputs, touched)
        for axis in reversed(outer):
            steps = walker.repeat(axis.length, (*axis.strides, 0), steps)
        return steps

    def _joins_rows(self, rows: Axis, row: Axis) -> bool:
        """Short rows are joined; so are middling ones, if that takes only a repeated operand."""
        is_free = all(
            pitch == 0 or pitch == stride * row.length
            for pitch, stride in zip(rows.strides, row.strides, strict=True)
        )
        is_worth_it = row.length <= _LONGEST_JOINED_ROW and _length([rows, row]) >= 4 * _BLOCK
        return row.length < self._loop.width or (is_free and is_worth_it)

    def _call(
        self,
        length: int,
        places: Sequence[tuple[int, int]],
        strides: Sequence[int],
        rows: Axis | None = None,
        touched: int = 0,
    ) -> Steps:
        return walker.call(
            self._loop.address,
            self._loop.data,
            (length, rows.length if rows else 1, touched),
            [places[k] for k in self._order],
            [strides[k] for k in self._order],
            [rows.strides[k] for k in self._order] if rows else (),
        )

    def _in_blocks(
        self, rows: Axis, inner: Sequence[Axis], repeats_inputs: bool, touched: int
    ) -> Steps:
        """Run on blocks of `rows`, where a row is all the elements along the `inner` axes."""
        row_length = _length(inner)
        whole_vectors = 64 // math.gcd(64, row_length)
        fitting = max(_BLOCK // row_length, 1)
        per_block = min(rows.length, fitting // whole_vectors * whole_vectors or fitting)

        places, strides, buffered = [], [], {}
        for k, operand in enumerate(self._operands):
            row = _Row(_offsets(inner, k), rows.strides[k], operand.itemsize)
            is_scalar = repeats_inputs and not row.pitch and not any(row.offsets)
            strides.append(0 if is_scalar else row.itemsize)
            if is_scalar or (row.is_contiguous and row.pitch == row.packed):
                places.append((k, 0))
            else:
                places.append((self._scratch, self.scratch_bytes))
                self.scratch_bytes += (per_block * row.packed + 2 * _SLACK) // 64 * 64
                buffered[k] = row

        def copies(operands: Sequence[int], first: int, count: int) -> Steps:
            return [
                word
                for k in operands
                for word in self._copy(buffered[k], (k, first * rows.strides[k]), places[k], count)
            ]

        def block(first: int, count: int) -> Steps:
            here = [(r, at if r == self._scratch else first * rows.strides[r]) for r, at in places]
            return [
                *copies([k for k in moving if k not in self._outputs], first, count),
                *self._call(count * row_length, here, strides),
                *copies([k for k in buffered if k in self._outputs], first, count),
            ]

        moving = [k for k, row in buffered.items() if row.pitch]
        periodic = [k for k in buffered if k not in moving and k not in self._outputs]
        blocks, rest = divmod(rows.length, per_block)
        advance = [*(per_block * pitch for pitch in rows.strides), 0]
        if self._loop.two_dimensional and len(periodic) == len(buffered):
            as_rows = Axis(blocks, tuple(advance))
            whole_blocks = self._call(per_block * row_length, places, strides, as_rows, touched)
        else:
            whole_blocks = walker.repeat(blocks, advance, block(0, per_block))
        return [
            *copies(periodic, 0, per_block),
            *whole_blocks,
            *(block(blocks * per_block, rest) if rest else []),
        ]

    def _copy(
        self, row: "_Row", array: tuple[int, int], buffer: tuple[int, int], count: int
    ) -> Steps:
        """Copy `count` rows from an input to its buffer, or from its buffer to an output."""
        is_output = array[0] in self._outputs
        steps, done = ([], 0) if is_output else self._shuffle(row, array, buffer, count)
        size, pieces = row.pieces()
        function = moves.copying(self._target, size).address()
        for in_array, in_buffer in pieces if done < count else ():
            ends = [
                ((array[0], array[1] + done * row.pitch + in_array), row.pitch),
                ((buffer[0], buffer[1] + done * row.packed + in_buffer), row.packed),
            ]
            places, strides = zip(*(reversed(ends) if is_output else ends), strict=True)
            steps += walker.call(function, 0, (count - done, 1, 0), places, strides)
        return steps

    def _shuffle(
        self, row: "_Row", array: tuple[int, int], buffer: tuple[int, int], count: int
    ) -> tuple[Steps, int]:
        """Gather several rows with each load, as far as no load passes the last row's end."""
        if "shuffle" not in self._target.intrinsics or row.pitch <= 0 or min(row.offsets) < 0:
            return [], 0
        width, span = self._target.intrinsics["shuffle"].width, max(row.offsets) + row.itemsize
        together = min(width // row.packed, (width - span) // row.pitch + 1)
        if together * len(row.pieces()[1]) < 2 or row.pitch > width:
            return [], 0
        loads = ((count - 1) * row.pitch + span - width) // (together * row.pitch) + 1
        loads = max(min(loads, count // together), 0)
        starts = np.add.outer(np.arange(together) * row.pitch, row.offsets)
        pattern = np.resize(np.add.outer(starts, np.arange(row.itemsize)), width).astype(np.uint8)
        self.patterns.append(pattern)
        function = moves.shuffling(self._target).address()
        strides = together * row.pitch, together * row.packed
        step = walker.call(function, pattern.ctypes.data, (loads, 1, 0), [array, buffer], strides)
        return step, loads * together


class _Row(NamedTuple):
    """Where one operand's elements lie within a row, and how far apart its rows are."""

    offsets: list[int]
    pitch: int
    itemsize: int

    @property
    def packed(self) -> int:
        return len(self.offsets) * self.itemsize

    @property
    def is_contiguous(self) -> bool:
        return self.offsets == list(range(0, self.packed, self.itemsize))

    def pieces(self) -> tuple[int, list[tuple[int, int]]]:
        """A size, and the (array, buffer) offsets of pieces of that size that cover the row."""
        if not self.is_contiguous:
            return self.itemsize, [(at, i * self.itemsize) for i, at in enumerate(self.offsets)]
        size = min(1 << self.packed.bit_length() - 1, _WIDEST_COPY)
        return size, [(at, at) for at in (*range(0, self.packed - size, size), self.packed - size)]


def _length(axes: Sequence[Axis]) -> int:
    return math.prod(axis.length for axis in axes)


def _offsets(axes: Sequence[Axis], operand: int) -> list[int]:
    offsets = [0]
    for length, strides in axes:
        offsets = [start + i * strides[operand] for start in offsets for i in range(length)]
    return offsets


def _merged_axes(operands: Sequence[Array], output: int) -> list[Axis]:
    """The axes in the output's memory order, with neighbours merged where every operand allows."""
    shape = operands[output].shape

    def stride(array: Array, axis: int) -> int:
        return array.strides[axis] if array.ndim >= -axis and array.shape[axis] != 1 else 0

    axes = [
        Axis(shape[axis], tuple(stride(array, axis) for array in operands))
        for axis in range(-len(shape), 0)
        if shape[axis] != 1
    ]
    merged: list[Axis] = []
    for axis in sorted(axes, key=lambda axis: -abs(axis.strides[output])):
        if merged and merged[-1].strides == tuple(axis.length * step for step in axis.strides):
            axis = Axis(merged.pop().length * axis.length, axis.strides)
        merged.append(axis)
    return merged or [Axis(1, tuple(array.itemsize for array in operands))]
