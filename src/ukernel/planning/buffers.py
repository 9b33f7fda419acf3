"""Copies between an operand that a loop cannot take as it is, and a buffer that stays in cache."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ukernel.codegen.spans import QUICK_STEPS
from ukernel.codegen.targets import Target
from ukernel.core.sizes import least, most
from ukernel.core.strided import Axis, Strided
from ukernel.planning import moves
from ukernel.planning.batches import along
from ukernel.planning.launch import Launch

_SLACK = 64  # a shuffle stores a whole register, however little of it is wanted


class Buffer:
    """Room for some rows of one operand, end to end.

    A row has the `shape` and `strides` of `row`, and the next is `pitch` bytes on.
    """

    def __init__(self, launch: Launch, target: Target, row: Strided, pitch: Any, rows: Any) -> None:
        self._launch, self._target, self._row, self._pitch = launch, target, row, pitch
        self._packed = row.size * row.itemsize
        self.address = launch.memory(rows * self._packed + _SLACK)

    def fill(self, source: Any, count: Any) -> None:
        """Copy `count` rows in."""
        launch, size = self._launch, self._row.itemsize
        step = next((k for k in QUICK_STEPS if not self._row.ndim and self._pitch == k * size), 0)
        if step and size <= 8:
            function = launch.function(moves.picking, self._target, size, step, name=f"pick{size}")
            launch.call(function, [source, self.address], [1, count], [0, 0])
            return
        if self._packed > 16 and size <= 8 and self._row.size > 1 and not any(self._row.strides):
            function = launch.function(moves.copies, self._target, name=f"spread{size}")
            dims, steps = [count, self._row.size], [self._pitch, self._packed]
            launch.call(function, [source, self.address], dims, steps)
            return
        done = self._shuffle(source, count)
        ends = [source + done * self._pitch, self.address + done * self._packed]
        self._copy(ends, count - done, direction=1)

    def drain(self, destination: Any, count: Any) -> None:
        """Copy `count` rows out."""
        self._copy([destination, self.address], count, direction=-1)

    def _copy(self, ends: Sequence[Any], count: Any, direction: int) -> None:
        """A piece of every row at a time. `ends` are in the array and in the buffer."""
        row, packed, launch = self._row, self._packed, self._launch
        if row.is_contiguous:
            size = min(1 << packed.bit_length() - 1, moves.SIZES[-1])
            axes = [Axis(packed // size, (size, size))]
            last = [[at + packed - size for at in ends]] if packed % size else []
        else:
            size, in_buffer = row.itemsize, Strided.packed(0, row.shape, row.dtype).strides
            strides = zip(row.strides, in_buffer, strict=True)
            axes, last = list(map(Axis, row.shape, strides)), []

        def copy(places: Sequence[Any]) -> None:
            function = launch.function(moves.copies, self._target, name=f"copy{size}")
            steps = [self._pitch, packed]
            launch.call(function, places[::direction], [count], steps[::direction])

        for places in along(launch, ends, axes):
            copy(places)
        for places in last:
            copy(places)

    def _shuffle(self, source: Any, count: Any) -> Any:
        """Gather several rows with each load, as far as no load passes the last row's end."""
        row, shuffle = self._row, self._target.intrinsics.get("shuffle")
        if shuffle is None or not 0 < self._pitch <= shuffle.width or self._packed > shuffle.width:
            return 0
        width, pitch, strides = shuffle.width, int(self._pitch), list(map(int, row.strides))
        offsets = [int(np.dot(index, strides)) for index in np.ndindex(row.shape)]
        span = max(offsets) + row.itemsize
        together = min(width // self._packed, (width - span) // pitch + 1)
        if min(offsets) < 0 or together < (2 if row.is_contiguous else 1):
            return 0
        loads = ((count - 1) * pitch + span - width) // (together * pitch) + 1
        loads = most(least(loads, count // together), 0)
        starts = np.add.outer(np.arange(together) * pitch, offsets)
        pattern = np.resize(np.add.outer(starts, np.arange(row.itemsize)), width).astype(np.uint8)
        self._launch.call(
            self._launch.function(moves.copies, self._target, name="shuffle"),
            [source, self.address],
            dims=[loads],
            steps=[together * pitch, together * self._packed],
            data=self._launch.keep(pattern).address,
        )
        return loads * together


def turn_over(launch: Launch, target: Target, source: Strided, sink: Strided) -> None:
    """Copy a matrix whose columns are contiguous to one whose rows are."""
    function = launch.function(moves.transposing, target, source.itemsize, False)
    steps = source.strides[1], sink.strides[0]
    launch.call(function, [source.address, sink.address], source.shape, steps)
