"""Cutting a chain into stages, each of which is one loop over one shape.

A step is done in the loop that needs it, with three exceptions, which are the model of cost:

1. A reduction is, only if it has the loop's own rows, or so few terms that they can be written out.
2. A value that the loop would repeat has a stage of its own, unless it is cheap.
3. A very costly value that an earlier stage needs too is stored there.

The last two never store a value that is *spread*: far larger than the arrays that it comes from.
"""

import math
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from ukernel.core import dtypes
from ukernel.core.tensor_info import TensorInfo, broadcast_shape
from ukernel.fusion.graph.chain import Chain, Step
from ukernel.fusion.graph.steps import COSTLY, Fact, Rearrange, Reduce

FEW_TERMS = 4
_MOST_UNROLLED = 8  # terms, where the alternative is to store a spread value
_MOST_STREAMS = 40  # that unrolling may make of a chain's arrays
_WORTH_A_STAGE = 4096  # elements
_WORTH_STORING = 3 * COSTLY
_ONLY = ~0

Index = tuple[int, ...]


class Use(NamedTuple):
    """A value in a stage. For each axis, `index` has the frame's axis, or ~ a fixed place."""

    value: int
    index: Index  # type: ignore[assignment]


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
    """Some of a chain's steps as a `chain` of their own, and the values that go in and out.

    A reduction that has no `axes` there is written out, and its operands are its terms.
    """

    frame: Frame
    chain: Chain
    inputs: tuple[Use, ...]
    steps: tuple[Use, ...]
    outputs: tuple[Use, ...]


def by_single_axes(chain: Chain, shapes: Sequence[Any]) -> Chain:
    """The chain with each of NumPy's reductions over several axes done one axis at a time.

    Their order depends only on the shape, and suits any layout: the very short, then the longest.
    """
    steps, places = [], list(range(chain.leaves))

    def add(step: Step) -> int:
        steps.append(step)
        return chain.leaves + len(steps) - 1

    for step in chain.steps:
        action, operands = step.action, tuple(places[k] for k in step.operands)
        if not (isinstance(action, Reduce) and action.axes > 1):
            places.append(add(replace(step, operands=operands)))
            continue
        (value,), shape, info = (
            operands,
            list(shapes[step.operands[0]]),
            chain.infos[step.operands[0]],
        )
        for left in range(action.axes, 0, -1):
            axes = range(len(shape) - 1, len(shape) - left - 1, -1)
            short = next((k for k in axes if 0 < shape[k] <= FEW_TERMS), None)
            axis = max(axes, key=shape.__getitem__) if short is None else short
            order = (*(k for k in range(len(shape)) if k != axis), axis)
            value = add(Step(Rearrange(order=order), (value,), info, step.line))
            del shape[axis]
            dtype = dtypes.widened(action.dtype) if left > 1 else action.dtype
            info = TensorInfo([None] * len(shape), dtype)
            value = add(Step(replace(action, axes=1, dtype=dtype), (value,), info, step.line))
        places.append(value)
    return replace(chain, steps=tuple(steps), results=tuple(places[k] for k in chain.results))


def stages(chain: Chain, shapes: Sequence[Any], longest_row: int | None = None) -> list[Stage]:
    """The stages in order. `longest_row` is for NumPy, where a longer one has only one step."""
    cutter, waiting, found = _Cutter(chain, shapes, longest_row), set(chain.results), []
    while waiting:
        found.append(stage := cutter.last_stage(waiting))
        waiting -= {use.value for use in stage.outputs}
        waiting |= {k for use in stage.inputs for k in _stored_for(chain, use.value)}
    return found[::-1]


def _stored_for(chain: Chain, value: int) -> list[int]:
    """The steps whose results must be in memory before a loop reads this value."""
    if value < chain.leaves:
        return []
    step = chain.step(value)
    if not isinstance(step.action, Fact):
        return [value]
    return _stored_for(chain, step.operands[0]) if step.action.name == "where" else []


def part(
    chain: Chain, operands: dict[Use, list[Use]], results: Iterable[Use]
) -> tuple[Chain, list[Use]]:
    """Some steps as a chain, and the values that are its inputs. Numbers stay constants."""
    steps = sorted(operands)
    used = {operand for each in operands.values() for operand in each} - set(steps)
    numbers = sorted(use for use in used if chain.is_a_number(use.value))
    inputs = sorted(used - set(numbers))
    moved = {use: place for place, use in enumerate([*inputs, *numbers, *steps])}
    return Chain(
        tuple(chain.infos[use.value] for use in inputs),
        tuple(chain.constants[use.value - len(chain.inputs)] for use in numbers),
        tuple(
            replace(chain.step(use.value), operands=tuple(moved[x] for x in operands[use]))
            for use in steps
        ),
        tuple(moved[use] for use in results),
    ), inputs


class _Cutter:
    def __init__(self, chain: Chain, shapes: Sequence[Any], longest_row: int | None) -> None:
        self._chain, self._shapes, self._longest_row = chain, shapes, longest_row
        self._unrolled: set[int] = set()
        self._is_viewed = chain.propagated(
            [False] * chain.leaves,
            lambda step, earlier: any(earlier) or isinstance(step.action, Rearrange),
        )
        numbered = list(enumerate(chain.steps, chain.leaves))
        self._before = [1 << k for k in range(chain.leaves)]  # a bit for each value that one needs
        for position, step in numbered:
            self._before.append(1 << position)
            for k in () if isinstance(step.action, Fact) else step.operands:
                self._before[position] |= self._before[k]
        if longest_row is None:
            copies = [1] * chain.leaves  # of a value's leaves in the code that computes it
            for position, step in numbered:
                copies.append(max(copies[k] for k in step.operands))
                if self._is_better_unrolled(position, step):
                    count = copies[-1] * int(self._row_of(position)[0])
                    if count <= _MOST_UNROLLED:
                        self._unrolled.add(position)
                        copies[-1] = count
                if step.action.axes and position not in self._unrolled:
                    copies[-1] = 1
        steps = [
            replace(x, action=replace(x.action, axes=0)) if k in self._unrolled else x
            for k, x in numbered
        ]
        self._written_out = replace(chain, steps=tuple(steps))

        # For each value, the row-wise steps that only elementwise ones lead from, as it sees them.
        self._nearest: list[dict[Use, None]] = [{} for _ in range(chain.leaves)]
        self._costs = [0] * chain.leaves
        for position, step in numbered:
            own = Use(position, tuple(range(len(shapes[position]))))
            if self._has_rows(position):
                self._nearest.append({own: None})
                self._costs.append(0)
                continue
            operands = self._operands(own, None)
            self._nearest.append({x: None for use in operands for x in self._rows_under(use)})
            earlier = sum(self._costs[k] for k in {use.value for use in operands})
            self._costs.append(min(step.action.cost + earlier, _WORTH_STORING))

    def last_stage(self, wanted: Collection[int]) -> Stage:
        """The stage for the last of these values, and for all that can share its loop."""
        frame, last = self._placed(max(wanted))
        outputs = [last]
        operands, inputs = self._walk(frame, outputs)
        for value in () if self._is_too_long(frame) else sorted(wanted, reverse=True)[1:]:
            its_frame, use = self._placed(value)
            use = next((x for x in operands if x.value == value and self._fills(x, frame)), use)
            if use in operands and self._fills(use, frame):
                outputs.append(use)
            elif its_frame == frame:
                joined = self._walk(frame, [*outputs, use])
                if not self._is_worse(joined[1], inputs, value):
                    outputs, (operands, inputs) = [*outputs, use], joined
        read = {use.value for use in inputs}
        outputs = sorted(use for use in outputs if use.value not in read)
        frame, outputs = self._without_a_short_axis(frame, outputs, operands)
        operands, _ = self._walk(frame, outputs)
        chain, arrays = part(self._written_out, operands, outputs)
        return Stage(frame, chain, tuple(arrays), tuple(sorted(operands)), tuple(outputs))

    def _is_worse(self, inputs: Collection[Use], before: Collection[Use], value: int) -> bool:
        """Whether one more output makes a loop read that very value, or an array crosswise."""
        usual = {(use.value, *sorted(use.index)) for use in before}
        crosswise = any((x.value, *sorted(x.index)) in usual for x in inputs if x not in before)
        return crosswise or any(self._before[use.value] >> value & 1 for use in inputs)

    def _placed(self, value: int) -> tuple[Frame, Use]:
        """The frame in which a value is best computed."""
        shape = self._shapes[value]
        for rowwise in sorted(self._nearest[value]):
            row, action = self._row_of(rowwise.value), self._chain.step(rowwise.value).action
            batch = [k for k in rowwise.index[: self._batch_of(rowwise.value)] if k >= 0]
            others = [k for k in range(len(shape)) if k not in batch]
            frame = Frame((*(shape[k] for k in batch), *row), action.axes)
            lengths = [shape[k] for k in others]
            if len(others) < len(row) or lengths[len(others) - len(row) :] != list(row):
                along: list[int] = []
            else:
                along = others[len(others) - len(row) :]
            order = [*batch, *along]
            use = Use(
                value, tuple(order.index(k) if k in order else _ONLY for k in range(len(shape)))
            )
            is_whole = all(shape[k] == 1 for k in range(len(shape)) if k not in order)
            is_allowed = rowwise.value == value or not self._is_too_long(frame)
            if is_whole and is_allowed and self._fits(_seen(rowwise, use), frame):
                return frame, use
        # A short last axis, as of points or pixels, is best taken apart in registers, as a row is.
        is_short = self._longest_row is None and len(shape) > 1 and self._is_viewed[value]
        is_short = is_short and 1 < shape[-1] <= FEW_TERMS
        return Frame(tuple(shape), int(is_short)), Use(value, tuple(range(len(shape))))

    def _walk(self, frame: Frame, outputs: Sequence[Use]) -> tuple[dict[Use, list[Use]], set[Use]]:
        """The steps of this stage, with their operands; and the values that it reads."""
        stored: set[int] = set()
        while True:
            steps, inputs, waiting = {}, set(), list(outputs)
            while waiting:
                if (use := waiting.pop()) in steps:
                    continue
                if use in outputs or (use.value not in stored and self._belongs(use, frame)):
                    steps[use] = self._operands(use, frame)
                    waiting += steps[use]
                else:
                    inputs.add(use)
            earlier = [self._before[use.value] for use in inputs]
            shared = {
                value
                for value, index in steps
                if self._costs[value] >= _WORTH_STORING
                and any(needed >> value & 1 for needed in earlier)
                and Use(value, index) not in outputs
                and not self._is_spread(value)
            }
            if not shared:
                return steps, inputs
            stored |= shared

    def _belongs(self, use: Use, frame: Frame) -> bool:
        value = use.value
        if value < self._chain.leaves or isinstance(self._chain.step(value).action, Fact):
            return False
        if self._is_too_long(frame):
            return isinstance(self._chain.step(value).action, Rearrange)
        if self._has_rows(value):
            return self._fits(use, frame)
        missing = [k for k in range(len(frame.shape)) if k not in use.index]
        if not missing or self._costs[value] <= 1:
            return True
        if missing == [len(frame.batch)] and frame.axes == 1 and frame.row[0] <= FEW_TERMS:
            return True
        if any(self._fits(rowwise, frame) for rowwise in self._rows_under(use)):
            return True
        size, own = math.prod(frame.shape), math.prod(self._shapes[value])
        return bool(size < _WORTH_A_STAGE or size < 2 * own or self._is_spread(value))

    def _operands(self, use: Use, frame: Frame | None) -> list[Use]:
        step, shapes, index = self._chain.step(use.value), self._shapes, use.index
        action, shape = step.action, shapes[use.value]
        if isinstance(action, Fact):
            return []
        if isinstance(action, Rearrange):
            axes, order = range(len(shapes[step.operands[0]])), action.order
            return [
                Use(
                    step.operands[0],
                    tuple(index[order.index(k)] if k in order else _ONLY for k in axes),
                )
            ]
        if use.value in self._unrolled:
            terms = range(int(self._row_of(use.value)[0]))
            return [Use(step.operands[0], (*index, ~k)) for k in terms]
        if action.axes:
            assert frame is not None
            shape = broadcast_shape(shapes[k] for k in step.operands)
            index = (*index[: len(shape) - action.axes], *range(len(frame.batch), len(frame.shape)))

        def aligned(own: Sequence[Any]) -> Index:
            return tuple(index[k] if own[k] == shape[k] else _ONLY for k in range(-len(own), 0))

        return [Use(k, aligned(shapes[k])) for k in step.operands]

    def _rows_under(self, use: Use) -> list[Use]:
        return [_seen(rowwise, use) for rowwise in self._nearest[use.value]]

    def _fits(self, rowwise: Use, frame: Frame) -> bool:
        """Whether a step's rows are the frame's, each once, and its result meets the same rows."""
        count, batch = self._batch_of(rowwise.value), len(frame.batch)
        if self._row_of(rowwise.value) != frame.row:
            return False
        met = {k for k in rowwise.index[:count] if k >= 0}
        is_each_once = met <= set(range(batch)) and all(
            k in met or frame.shape[k] == 1 for k in range(batch)
        )
        along = zip(rowwise.index[count:], self._shapes[rowwise.value][count:], strict=True)
        return is_each_once and all(k == own or n == 1 for own, (k, n) in enumerate(along, batch))

    def _fills(self, use: Use, frame: Frame) -> bool:
        """Whether a stage meets each element of a value once, so that it can store them."""
        is_whole = all(
            k >= 0 or n == 1 for k, n in zip(use.index, self._shapes[use.value], strict=True)
        )
        return is_whole and sorted(k for k in use.index if k >= 0) == list(range(len(frame.shape)))

    def _without_a_short_axis(
        self, frame: Frame, outputs: list[Use], steps: Collection[Use]
    ) -> tuple[Frame, list[Use]]:
        """Write out an axis along which a costly, spread value would be repeated."""
        for axis, length in enumerate(frame.batch if self._longest_row is None else ()):
            repeated = (x for x, index in steps if axis not in index and self._costs[x] >= COSTLY)
            if any(map(self._is_spread, repeated)) and 1 < length <= FEW_TERMS:
                outputs = [
                    Use(value, tuple(~place if k == axis else k - (k > axis) for k in index))
                    for value, index in outputs
                    for place in range(int(length))
                ]
                shape = (*frame.shape[:axis], *frame.shape[axis + 1 :])
                return Frame(shape, frame.axes), list(dict.fromkeys(outputs))
        return frame, outputs

    def _is_better_unrolled(self, position: int, step: Step) -> bool:
        """A loop of its own would store its result, though that is spread or reduced again."""
        if not isinstance(step.action, Reduce):
            return False
        (length,), later = (
            self._row_of(position),
            self._chain.steps[position - self._chain.leaves + 1 :],
        )
        if type(length) is int and length == 1:
            return True
        is_reduced_again = any(
            x.action.axes
            and any(
                self._before[k] >> position & 1
                and len(self._shapes[k]) <= len(self._shapes[position])
                for k in x.operands
            )
            for x in later
        )
        arrays = [
            k
            for k in range(self._chain.leaves)
            if self._before[position] >> k & 1 and self._shapes[k]
        ]
        most = _MOST_UNROLLED if self._is_spread(step.operands[0]) else FEW_TERMS * is_reduced_again
        return bool(most and 0 < length <= min(most, _MOST_STREAMS // max(len(arrays), 1)))

    def _is_spread(self, value: int) -> bool:
        shape = self._shapes[value]
        leaves = [
            self._shapes[k] for k in range(self._chain.leaves) if self._before[value] >> k & 1
        ]
        return all(math.prod(shape) > 2 * math.prod(own) for own in leaves)

    def _has_rows(self, value: int) -> bool:
        return bool(self._chain.step(value).action.axes) and value not in self._unrolled

    def _row_of(self, rowwise: int) -> tuple[Any, ...]:
        step = self._chain.step(rowwise)
        return broadcast_shape(self._shapes[k] for k in step.operands)[-step.action.axes :]

    def _batch_of(self, rowwise: int) -> int:
        action = self._chain.step(rowwise).action
        return len(self._shapes[rowwise]) - (0 if action.drops_axes else action.axes)

    def _is_too_long(self, frame: Frame) -> bool:
        return self._longest_row is not None and math.prod(frame.row) > self._longest_row


def _seen(inner: Use, outer: Use) -> Use:
    """`inner` is given in the axes of `outer`'s value; this has it in those of `outer`'s frame."""
    return Use(inner.value, tuple(k if k < 0 else outer.index[k] for k in inner.index))
