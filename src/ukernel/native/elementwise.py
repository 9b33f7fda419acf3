"""The plan that gives an elementwise loop long contiguous runs, whatever the layout.

Where rows are long and contiguous, the loop runs on the arrays themselves. Otherwise the work is
cut into blocks, and each awkward operand passes through a buffer.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from ukernel.codegen.targets import Target, best_target
from ukernel.core.errors import ValidationError
from ukernel.core.problem import Problem
from ukernel.core.sizes import least
from ukernel.core.tensor_info import broadcasts_to
from ukernel.native import moves, pool
from ukernel.native.batches import along, each_place, moved_by
from ukernel.native.buffers import Buffer, turn_over
from ukernel.native.launch import WORTH_SHARING, Launch
from ukernel.native.loops import NativeLoop
from ukernel.native.strided import Axis, Strided, merged_axes

_BLOCK = 2048  # elements
_FEW_ROWS = 4
_LONGEST_JOINED_ROW = 256
_TILE_HEIGHT_BYTES, _TILE_WIDTH = 256, 256
_BUFFERING_COST = 3  # over the loop's own


def plan_elementwise(
    loop: NativeLoop,
    target: Target,
    outputs: int,
    repeats_inputs: bool,
    launch: Launch,
    *arrays: Strided,
) -> None:
    """The arrays have one shape. `repeats_inputs` says whether the loop takes a step of 0."""
    shape = arrays[-1].shape
    for array in loop.constants:
        if not broadcasts_to(array.shape, shape):
            raise ValidationError(
                f"wanted a constant that broadcasts to the output's {shape}; given {array.shape}"
            )
    constants = [launch.keep(array).broadcast_to(shape) for array in loop.constants]
    operands = [*arrays[:-outputs], *constants, *arrays[-outputs:]]
    data = loop.data if launch.numbers is None else launch.numbers
    _Planner(loop, data, target, launch, operands, outputs, repeats_inputs).plan()


def prepare_for_loop(loop: NativeLoop, problem: Problem, threads: int) -> None:
    """Build what a loop's plan may need on arrays in C order. Tracing it would take longer."""
    shapes = {*(x.shape for x in problem.operands), *(x.shape for x in loop.constants)} - {()}
    shape: Any = problem.output.shape
    if len(shape) > 1 and (len(shapes) > 1 or None in shape):
        moves.copies(best_target(problem.cpu)).address()
    widths = 16 * (len(problem.operands) + len(loop.constants)) * _BUFFERING_COST
    if threads > 1 and (
        None in shape or loop.nanoseconds(math.prod(shape) * widths) >= WORTH_SHARING
    ):
        pool.addresses()


def bytes_touched(arrays: Sequence[Strided], axes: Sequence[Axis]) -> Any:
    """The memory that a run reads and writes."""
    return sum(
        array.itemsize * math.prod(axis.length for axis in axes if axis.strides[k] != 0)
        for k, array in enumerate(arrays)
    )


class _Planner:
    def __init__(
        self,
        loop: NativeLoop,
        data: Any,
        target: Target,
        launch: Launch,
        operands: Sequence[Strided],
        outputs: int,
        repeats_inputs: bool,
    ) -> None:
        self._loop, self._data, self._target, self._launch = loop, data, target, launch
        self._operands, self._repeats_inputs = operands, repeats_inputs
        self._first_output = len(operands) - outputs
        self._axes = merged_axes(operands)
        self._touched = bytes_touched(operands, self._axes)

    def plan(self) -> None:
        *outer, last = self._axes
        awkward = [k for k, stride in enumerate(last.strides) if not self._takes(k, stride)]
        # Short rows are better joined, unless that would read from very many places at once.
        is_wide = awkward and last.length * min(len(outer), 2) >= self._loop.width
        if is_wide and (across := self._axis_to_transpose(awkward)) is not None:
            self._transposed([*outer[:across], *outer[across + 1 :], outer[across], last], awkward)
        elif outer and self._joins_rows(outer, last):
            inner = [last]
            while len(outer) > 1 and _length([outer[-1], *inner]) < self._loop.width:
                inner.insert(0, outer.pop())
            self._in_blocks(outer, [Axis(int(length), strides) for length, strides in inner])
        elif not awkward:
            self._directly()
        else:
            self._in_blocks(self._axes, [])

    def _takes(self, k: int, stride: Any) -> bool:
        return bool(stride == self._operands[k].itemsize or (self._repeats_inputs and stride == 0))

    def _joins_rows(self, outer: Sequence[Axis], row: Axis) -> bool:
        """Short rows are joined; so are middling ones, if that takes only a repeated operand."""
        if _length(outer) <= _FEW_ROWS or row.length > _LONGEST_JOINED_ROW:
            return False
        if row.length < self._loop.width:
            return True
        return _length([outer[-1], row]) >= 4 * _BLOCK and all(
            pitch == 0 or pitch == stride * row.length
            for pitch, stride in zip(outer[-1].strides, row.strides, strict=True)
        )

    def _axis_to_transpose(self, awkward: Sequence[int]) -> int | None:
        """An axis along which the awkward inputs are contiguous, if it is long enough for tiles."""
        sizes = {k: self._operands[k].itemsize for k in awkward}
        if awkward[-1] >= self._first_output or max(sizes.values()) > 8:
            return None
        for position, axis in enumerate(self._axes[:-1]):
            if all(axis.strides[k] == size for k, size in sizes.items()):
                return position if least(axis.length, self._axes[-1].length) >= 16 else None
        return None

    def _places(
        self, axes: Sequence[Axis], inner: int, cost: int = 1, row_length: int = 1
    ) -> Iterator[tuple[list[Any], list[Axis]]]:
        widths = sum(operand.itemsize for operand in self._operands) * row_length
        time = self._loop.nanoseconds(_length(axes) * widths * cost)
        return each_place(self._launch, self._operands, axes, inner, time)

    def _call(self, addresses: Sequence[Any], row: Axis, rows: Axis | None, touched: Any) -> None:
        loop, launch = self._loop, self._launch
        if rows is not None and not loop.two_dimensional:
            for moved in along(launch, addresses, [rows]):
                self._call(moved, row, None, touched)
            return
        count, pitches = rows or (1, [0] * len(addresses))
        dims, steps = [row.length, count, touched], [*row.strides, *pitches]
        launch.call(loop.address, addresses, dims, steps, self._data)

    def _directly(self) -> None:
        for addresses, (*rows, row) in self._places(self._axes, min(len(self._axes), 2)):
            self._call(addresses, row, rows[0] if rows else None, self._touched)

    def _in_blocks(self, axes: Sequence[Axis], inner: Sequence[Axis]) -> None:
        """Run on blocks of the last of `axes`, each place on which is a row of the `inner` axes."""
        launch, row_length, pitches = self._launch, _length(inner), axes[-1].strides
        whole_vectors = 64 // math.gcd(64, row_length)
        fitting = max(_BLOCK // row_length, 1)
        per_block = least(axes[-1].length, fitting // whole_vectors * whole_vectors or fitting)

        strides, buffered = [], {}
        for k, (operand, pitch) in enumerate(zip(self._operands, pitches, strict=True)):
            shape, steps = [a.length for a in inner], [a.strides[k] for a in inner]
            row = Strided(0, tuple(shape), tuple(steps), operand.dtype)
            is_scalar = self._repeats_inputs and pitch == 0 and not any(row.strides)
            strides.append(0 if is_scalar else operand.itemsize)
            if not (is_scalar or (row.is_contiguous and pitch == row_length * operand.itemsize)):
                buffered[k] = row
        periodic = [k for k in buffered if k < self._first_output and pitches[k] == 0]
        moving = [k for k in buffered if k not in periodic]

        cost = _BUFFERING_COST if moving else 1
        for addresses, (rows,) in self._places(axes, 1, cost, row_length):
            buffers = {
                k: Buffer(launch, self._target, row, pitches[k], per_block)
                for k, row in buffered.items()
            }
            for k in periodic:
                buffers[k].fill(addresses[k], per_block)
            done = 0
            if not moving:  # the whole blocks are the rows of one call
                blocks = Axis(rows.length // per_block, tuple(per_block * p for p in pitches))
                block = Axis(per_block * row_length, tuple(strides))
                self._call(_replaced(addresses, buffers), block, blocks, self._touched)
                done = blocks.length * per_block
            for first, count in launch.blocks(rows.length - done, per_block):
                here = moved_by(addresses, rows, done + first)
                for k in (k for k in moving if k < self._first_output):
                    buffers[k].fill(here[k], count)
                self._call(_replaced(here, buffers), Axis(count * row_length, (*strides,)), None, 0)
                for k in (k for k in moving if k >= self._first_output):
                    buffers[k].drain(here[k], count)

    def _transposed(self, axes: Sequence[Axis], awkward: Sequence[int]) -> None:
        """Run on tiles of the last two axes, turning the awkward inputs over into buffers."""
        launch, (*outer, rows, row) = self._launch, axes
        sizes = {k: self._operands[k].itemsize for k in awkward}
        height = least(rows.length, _TILE_HEIGHT_BYTES // max(sizes.values()))
        width = least(row.length, _TILE_WIDTH)
        pitches = {k: (width + 16) * size for k, size in sizes.items()}
        time = self._loop.nanoseconds(self._touched * _BUFFERING_COST)
        for top, count in launch.blocks(rows.length, height, launch.is_worth_sharing(time)):
            buffers = {k: launch.memory(height * pitch) for k, pitch in pitches.items()}
            for start in along(launch, [x.address for x in self._operands], outer):
                for left, length in launch.blocks(row.length, width):
                    here = moved_by(moved_by(start, rows, top), row, left)
                    steps, row_steps = list(row.strides), list(rows.strides)
                    for k, size in sizes.items():
                        tile = Strided(
                            here[k], (count, length), (size, steps[k]), self._operands[k].dtype
                        )
                        turned = replace(tile, address=buffers[k], strides=(pitches[k], size))
                        turn_over(launch, self._target, tile, turned)
                        here[k], steps[k], row_steps[k] = buffers[k], size, pitches[k]
                    self._call(here, Axis(length, (*steps,)), Axis(count, (*row_steps,)), 0)


def _length(axes: Sequence[Axis]) -> Any:
    return math.prod(axis.length for axis in axes)


def _replaced(addresses: Sequence[Any], buffers: dict[int, Buffer]) -> list[Any]:
    return [buffers[k].address if k in buffers else at for k, at in enumerate(addresses)]
