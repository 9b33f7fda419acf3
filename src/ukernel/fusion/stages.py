"""Cutting a chain into stages, each of which is one loop over one shape.

Most chains are one stage. There are more where results differ in shape, where a reduction meets
values that are not its own rows, or where a costly step is far smaller than what uses it.
"""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from ukernel.core.tensor_info import broadcast_shape
from ukernel.fusion.chain import Chain

_WORTH_A_STAGE = 4096  # elements
_FAR_SMALLER = 8  # times


class Use(NamedTuple):
    """A value in a stage. One that has been reduced `lacks` that many of the stage's last axes."""

    value: int
    lacks: int = 0


class Frame(NamedTuple):
    """The shape that a stage goes over. Its last `axes` are a row."""

    shape: tuple[Any, ...]
    axes: int

    @property
    def batch(self) -> tuple[Any, ...]:
        return self.shape[: len(self.shape) - self.axes]

    @property
    def row(self) -> tuple[Any, ...]:
        return self.shape[len(self.shape) - self.axes :]


@dataclass(frozen=True)
class Stage:
    """Some of a chain's steps as a `chain` of their own, and the values that go in and out."""

    frame: Frame
    chain: Chain
    inputs: tuple[Use, ...]
    steps: tuple[Use, ...]
    outputs: tuple[Use, ...]


def stages(chain: Chain, shapes: Sequence[Any], longest_row: int | None = None) -> list[Stage]:
    """The stages in order. A row that is longer than `longest_row` is given to one step only."""
    cutter, waiting, found = _Cutter(chain, shapes, longest_row), set(chain.results), []
    while waiting:
        found.append(stage := cutter.last_stage(waiting))
        waiting -= {use.value for use in stage.outputs}
        waiting |= {use.value for use in stage.inputs if use.value >= chain.leaves}
    return found[::-1]


def part(chain: Chain, steps: Sequence[Use], results: Sequence[Use]) -> tuple[Chain, list[Use]]:
    """Some steps as a chain, and the values that are its inputs. Numbers stay constants."""
    used = {operand for use in steps for operand in _operands(chain, use)} - set(steps)
    numbers = sorted(use for use in used if chain.is_a_number(use.value))
    inputs = sorted(used - set(numbers))
    moved = {use: place for place, use in enumerate([*inputs, *numbers, *steps])}
    return Chain(
        tuple(chain.infos[use.value] for use in inputs),
        tuple(chain.constants[use.value - len(chain.inputs)] for use in numbers),
        tuple(
            replace(chain.step(use.value), operands=tuple(moved[x] for x in _operands(chain, use)))
            for use in steps
        ),
        tuple(moved[use] for use in results),
    ), inputs


def _operands(chain: Chain, use: Use) -> list[Use]:
    step = chain.step(use.value)
    lacks = 0 if step.action.axes else use.lacks
    return [Use(k, lacks if chain.infos[k].ndim else 0) for k in step.operands]


class _Cutter:
    def __init__(self, chain: Chain, shapes: Sequence[Any], longest_row: int | None) -> None:
        self._chain, self._shapes, self._longest_row = chain, shapes, longest_row
        # For each value, the row-wise steps from which only elementwise ones lead to it.
        self._nearest: list[set[int]] = [set() for _ in range(chain.leaves)]
        for position, step in enumerate(chain.steps, chain.leaves):
            earlier = (self._nearest[k] for k in step.operands)
            self._nearest.append({position} if step.action.axes else set().union(*earlier))
        self._is_costly = chain.propagated(
            [False] * chain.leaves, lambda step, earlier: any(earlier) or not step.action.is_exact
        )

    def last_stage(self, wanted: Collection[int]) -> Stage:
        """The stage for the last of these values, and for all that can share its loop."""
        frame = self._placed(max(wanted))[0]
        placed = map(self._placed, sorted(wanted))
        outputs = [use for its_frame, use in placed if its_frame == frame]
        if self._is_too_long(frame):
            outputs = outputs[-1:]
        steps, inputs = self._walk(frame, outputs)
        if read := {use.value for use in inputs} & {use.value for use in outputs}:
            outputs = [use for use in outputs if use.value not in read]
            steps, _ = self._walk(frame, outputs)
        chain, inputs = part(self._chain, steps, outputs)
        return Stage(frame, chain, tuple(inputs), tuple(steps), tuple(outputs))

    def _placed(self, value: int) -> tuple[Frame, Use]:
        """The frame in which a value is best computed."""
        shape = self._shapes[value]
        for rowwise in sorted(self._nearest[value]):
            frame = self._frame_of(rowwise)
            if self._is_too_long(frame) and rowwise != value:
                continue
            kept = frame.batch + (1,) * frame.axes
            for lacks, wanted in ((0, frame.shape), (0, kept), (frame.axes, frame.batch)):
                if shape == wanted and self._fits(Use(rowwise, lacks), frame):
                    return frame, Use(value, lacks if shape else 0)
        return Frame(shape, 0), Use(value)

    def _walk(self, frame: Frame, outputs: Sequence[Use]) -> tuple[list[Use], list[Use]]:
        """The steps that are taken in this stage, and the values that it reads."""
        steps, inputs, waiting = set(), set(), list(outputs)
        while waiting:
            if (use := waiting.pop()) in steps:
                continue
            if use in outputs or self._belongs(use, frame):
                steps.add(use)
                waiting += _operands(self._chain, use)
            else:
                inputs.add(use)
        return sorted(steps), sorted(inputs)

    def _belongs(self, use: Use, frame: Frame) -> bool:
        if use.value < self._chain.leaves or self._is_too_long(frame):
            return False
        if self._chain.step(use.value).action.axes:
            return self._fits(use, frame)
        shape = self._shapes[use.value]
        if self._nearest[use.value] or not self._is_costly[use.value] or shape == frame.shape:
            return True
        size = math.prod(frame.shape)
        return bool(size < _WORTH_A_STAGE or size < _FAR_SMALLER * math.prod(shape))

    def _fits(self, rowwise: Use, frame: Frame) -> bool:
        """Whether a step's rows are the frame's, and its result meets the same rows."""
        lacks = frame.axes if self._chain.step(rowwise.value).action.drops_axes else 0
        is_in_line = rowwise.lacks == lacks or not self._shapes[rowwise.value]
        return is_in_line and self._frame_of(rowwise.value) == frame

    def _frame_of(self, rowwise: int) -> Frame:
        step = self._chain.step(rowwise)
        return Frame(broadcast_shape(self._shapes[k] for k in step.operands), step.action.axes)

    def _is_too_long(self, frame: Frame) -> bool:
        return self._longest_row is not None and math.prod(frame.row) > self._longest_row
