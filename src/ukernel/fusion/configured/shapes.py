"""The shapes of a prologue's arrays, while the function is being traced and they may be open."""

import contextlib
from collections.abc import Sequence
from typing import Any, cast

import numpy as np

from ukernel.codegen.targets import best_target
from ukernel.core.errors import ValidationError
from ukernel.core.sizes import Int, known
from ukernel.core.sizes.nodes import SizeNode
from ukernel.core.sizes.paths import Path
from ukernel.core.sizes.proxies import variable
from ukernel.core.sizes.ranges import Ranges
from ukernel.core.sizes.tape import Tape
from ukernel.core.strided import Strided
from ukernel.core.tensor_info import TensorInfo
from ukernel.fusion.configured.arguments import NumberProxy, Prologue
from ukernel.fusion.configured.calls import ArrayCall
from ukernel.fusion.configured.schedule import Buffer, Placed, Schedule
from ukernel.registry.policy import current_policy
from ukernel.runtime.runners import NotRecordable


class ShapeInference:
    """Works out a call's result by the rules that will plan it, on a tape that is never run."""

    def __init__(self, prologue: Prologue) -> None:
        self._prologue, self._ranges = prologue, Ranges()
        self._tape = Tape(self._ranges, Path())
        self._values: dict[int, Any] = {}
        self._infos: dict[int, TensorInfo] = {}

    def describe(self, position: int, info: TensorInfo) -> None:
        """Note that a value in the prologue is such an array."""
        self._infos[position] = info

    def result_of(self, call: ArrayCall, operands: Sequence[NumberProxy]) -> Any:
        """The array that the prologue's next call gives, if any; or else `NotImplemented`."""
        with contextlib.suppress(NotRecordable, ValidationError):
            result = self._schedule().result_of(call, [self._value(x.position) for x in operands])
            if result is None:
                return None
            layout = result.layout
            self._values[self._prologue.next_position] = _in_c_order(layout.shape, layout.dtype)
            return TensorInfo(list(map(known, layout.shape)), layout.dtype)
        return NotImplemented

    def _schedule(self) -> Schedule:
        return Schedule(best_target(current_policy().cpu()))

    def _value(self, position: int) -> Any:
        if position not in self._values:
            self._values[position] = self._new_value(position)
        return self._values[position]

    def _new_value(self, position: int) -> Any:
        if (info := self._infos.get(position)) is not None:
            return _in_c_order([self._size() if n is None else n for n in info.shape], info.dtype)
        if position < self._prologue.count:
            raise NotRecordable("it is one of the kernel's numbers")
        function, operands = self._prologue.calls[position - self._prologue.count]
        values = [self._value(k) if type(k) is int else k[0] for k in operands]
        return self._schedule().result_of(function, values)

    def _size(self) -> Int:
        size = variable(self._tape, self._tape.prologue, self._tape.reserve())
        self._ranges.declare(cast("SizeNode", size), low=1)
        return size


def _in_c_order(shape: Sequence[Int], dtype: np.dtype[Any]) -> Placed:
    return Placed(Buffer(), Strided.packed(0, shape, dtype))
