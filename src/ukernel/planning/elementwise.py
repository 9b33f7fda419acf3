"""The plan that gives an elementwise loop long contiguous runs, whatever the layout.

Where rows are long and contiguous, the loop runs on the arrays themselves. Otherwise the work is
cut into blocks or tiles, and each awkward operand passes through a buffer.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any

from ukernel.codegen.targets import Target, best_target
from ukernel.core.errors import ValidationError
from ukernel.core.problem import Problem
from ukernel.core.sizes import least
from ukernel.core.strided import Axis, Strided, merged_axes
from ukernel.core.tensor_info import broadcasts_to
from ukernel.planning import moves
from ukernel.planning.batches import along, each_place, moved_by
from ukernel.planning.buffers import Buffer
from ukernel.planning.launch import WORTH_SHARING, Launch
from ukernel.planning.tiles import Tiles, closest_axis, length_of
from ukernel.replay import pool
from ukernel.runtime.prepared import NativeLoop

_BLOCK = 2048  # elements
_FEW_ROWS = 4
_LONGEST_JOINED_ROW = 256
_FEW_COPIES = 8
_BUFFERING_COST = 3  # over the loop's own


def plan_elementwise(
    loop: NativeLoop,
    target: Target,
    outputs: int,
    repeats_inputs: bool,
    launch: Launch,
    *arrays: Strided,
    is_a_copy: bool = False,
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
    _Planner(loop, data, target, launch, operands, outputs, repeats_inputs).plan(is_a_copy)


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

    def plan(self, is_a_copy: bool) -> None:
        *outer, last = self._axes
        awkward = [k for k, stride in enumerate(last.strides) if not self._takes(k, stride)]
        joins_rows = bool(outer) and self._joins_rows(outer, last)
        inner = [last]
        while joins_rows and len(outer) > 1 and length_of([outer[-1], *inner]) < self._loop.width:
            inner.insert(0, outer.pop())
        lead = self._lead_of_tiles(awkward, inner, is_a_copy) if awkward or joins_rows else None
        if lead is not None:
            self._in_tiles(lead, is_a_copy)
        elif joins_rows:
            self._in_blocks(outer, [Axis(int(length), strides) for length, strides in inner])
        elif awkward:
            self._in_blocks(self._axes, [])
        else:
            self._directly()

    def _takes(self, k: int, stride: Any) -> bool:
        return bool(stride == self._operands[k].itemsize or (self._repeats_inputs and stride == 0))

    def _joins_rows(self, outer: Sequence[Axis], row: Axis) -> bool:
        """Short rows are joined; so are middling ones, if that takes only a repeated operand."""
        if length_of(outer) <= _FEW_ROWS or row.length > _LONGEST_JOINED_ROW:
            return False
        if row.length < self._loop.width:
            return True
        return length_of([outer[-1], row]) >= 4 * _BLOCK and all(
            pitch == 0 or pitch == stride * row.length
            for pitch, stride in zip(outer[-1].strides, row.strides, strict=True)
        )

    def _lead_of_tiles(
        self, awkward: Sequence[int], inner: Sequence[Axis], is_a_copy: bool
    ) -> int | None:
        """The input that tiles would follow, if they beat blocks of rows of the `inner` axes."""
        axes, outputs = self._axes, self._first_output
        if len(axes) == 1 or any(k >= outputs for k in awkward) or not outputs:
            return None
        if length_of(axes) == 0 or any(x.itemsize > 8 for x in self._operands):
            return None
        crossing = [k for k in awkward if closest_axis(k, axes) is not axes[-1]]
        block, row = axes[-len(inner) - 1 :], length_of(inner)
        is_near = all(any(closest_axis(k, axes) is axis for axis in block) for k in crossing)
        is_tiny = row <= _FEW_COPIES and not (is_a_copy and crossing)
        is_one_piece = not awkward and len(inner) == 1
        if is_near and (is_tiny or is_one_piece) and length_of(block) >= _LONGEST_JOINED_ROW:
            return None
        return None if row >= _BLOCK and not crossing else [*crossing, *awkward, 0][0]

    def _places(
        self, axes: Sequence[Axis], inner: int, cost: int = 1, row_length: int = 1
    ) -> Iterator[tuple[list[Any], list[Axis]]]:
        widths = sum(operand.itemsize for operand in self._operands) * row_length
        time = self._loop.nanoseconds(length_of(axes) * widths * cost)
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
        launch, row_length, pitches = self._launch, length_of(inner), axes[-1].strides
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

    def _in_tiles(self, lead: int, is_a_copy: bool) -> None:
        launch, loop = self._launch, self._loop
        is_shared = launch.is_worth_sharing(loop.nanoseconds(self._touched * _BUFFERING_COST))
        tiles = Tiles(
            launch, self._target, self._operands, self._axes, self._first_output, lead, loop.width
        )
        if is_a_copy and tiles.can_copy:
            tiles.copy(is_shared)
            return
        for addresses, row, rows in tiles.calls(self._repeats_inputs, is_shared):
            self._call(addresses, row, rows, 0)


def _replaced(addresses: Sequence[Any], buffers: dict[int, Buffer]) -> list[Any]:
    return [buffers[k].address if k in buffers else at for k, at in enumerate(addresses)]
