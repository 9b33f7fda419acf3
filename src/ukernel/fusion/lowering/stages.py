"""Cutting a chain into stages, each of which is one loop over one shape.

A step is done in the loop that needs it, with three exceptions:

1. A reduction has a loop of its own, unless its rows are those of the loop that needs it, or it has
   so few terms that they can be written out.
2. A value that the loop would compute many times over has a stage of its own, unless it is cheap.
3. A very costly value that an earlier stage needs too is stored by that stage.

The last two never store a *broadcast* value: one far larger than the arrays that it comes from.
"""

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from ukernel.core.tensor_info import broadcast_shape
from ukernel.fusion.graph.chain import Chain
from ukernel.fusion.graph.nodes import ArrayLeaf, Computed, Node
from ukernel.fusion.graph.steps import COSTLY, Fact, Rearrange, Reduce
from ukernel.fusion.lowering.axes import FEW_TERMS

_MAX_UNROLLED = 8  # terms, where the alternative is to store a broadcast value
_MAX_STREAMS = 40  # that unrolling may make of a chain's arrays
_WORTH_A_STAGE = 4096  # elements
_WORTH_STORING = 3 * COSTLY
_ONLY = ~0  # in an index, the one place along an axis of length 1

Index = tuple[int, ...]


class Use(NamedTuple):
    """A value as a stage sees it.

    For each of its axes, `index` has the frame's axis that it lies along, or else the complement
    of the one place on it that is used.
    """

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
class LoopStage:
    """Some of a chain's steps as a `chain` of their own, and the values that go in and out.

    A reduction that has no `axes` there is written out, and its operands are its terms.
    """

    frame: Frame
    chain: Chain
    inputs: tuple[Use, ...]
    steps: tuple[Use, ...]
    outputs: tuple[Use, ...]


def stages(chain: Chain, shapes: Sequence[Any], longest_row: int | None = None) -> list[LoopStage]:
    """The stages in order. In NumPy, a row beyond `longest_row` gets a stage for each step."""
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
    return _stored_for(chain, chain.operands[value][0]) if step.action.name == "where" else []


def part(
    chain: Chain,
    operands: Mapping[Use, Sequence[Use]],
    results: Iterable[Use],
    unrolled: Collection[int] = (),
) -> tuple[Chain, list[Use]]:
    """Some steps as a chain, and the values that are its inputs. Numbers stay constants.

    The reductions that are `unrolled` have their terms as operands.
    """
    used = {operand for each in operands.values() for operand in each} - operands.keys()
    inputs = sorted(use for use in used if not chain.is_a_number(use.value))
    new: dict[Use, Node] = {x: ArrayLeaf(chain.infos[x.value], k) for k, x in enumerate(inputs)}
    new |= {use: chain.nodes[use.value] for use in sorted(used - new.keys())}
    for use in sorted(operands):
        new[use] = step = chain.step(use.value).on([new[x] for x in operands[use]])
        if use.value in unrolled:
            step.action = replace(step.action, axes=0)
    return Chain.in_order(new.values(), [new[use] for use in results]), inputs


class _Cutter:
    """Finds stages from the last to the first. A *value* is a position in the chain."""

    def __init__(self, chain: Chain, shapes: Sequence[Any], longest_row: int | None) -> None:
        self._chain, self._shapes, self._longest_row = chain, shapes, longest_row
        self._is_viewed = chain.propagated(
            [False] * chain.leaves,
            lambda step, earlier: any(earlier) or isinstance(step.action, Rearrange),
        )
        # For each value, a bit for itself and for each value that it needs.
        self._needs = [1 << k for k in range(len(chain.nodes))]
        for position, step in chain.numbered_steps():
            for k in () if isinstance(step.action, Fact) else chain.operands[position]:
                self._needs[position] |= self._needs[k]
        self._unrolled = self._reductions_to_unroll() if longest_row is None else set()

        # For each value, the row-wise steps that only elementwise ones lead from, as it sees them;
        # and the cost of those elementwise ones.
        self._nearest: list[dict[Use, None]] = [{} for _ in range(chain.leaves)]
        self._costs = [0] * chain.leaves
        for position, step in chain.numbered_steps():
            own = Use(position, tuple(range(len(shapes[position]))))
            if self._has_rows(position):
                self._nearest.append({own: None})
                self._costs.append(0)
                continue
            operands = self._operands(own, None)
            self._nearest.append({x: None for use in operands for x in self._rows_under(use)})
            earlier = sum(self._costs[k] for k in {use.value for use in operands})
            self._costs.append(min(step.action.cost + earlier, _WORTH_STORING))

    def _reductions_to_unroll(self) -> set[int]:
        chain, unrolled = self._chain, set()
        copies = [1] * chain.leaves  # of a value's leaves, in the code that computes it
        for position, step in chain.numbered_steps():
            count = max(copies[k] for k in chain.operands[position])
            terms = (
                int(self._row_of(position)[0]) if self._is_better_unrolled(position, step) else 0
            )
            if 0 < count * terms <= _MAX_UNROLLED:
                unrolled.add(position)
                count *= terms
            copies.append(1 if step.action.axes and position not in unrolled else count)
        return unrolled

    def _depends(self, value: int, on: int) -> bool:
        return bool(self._needs[value] >> on & 1)

    def last_stage(self, wanted: Collection[int]) -> LoopStage:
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
        chain, arrays = part(self._chain, operands, outputs, self._unrolled)
        return LoopStage(frame, chain, tuple(arrays), tuple(sorted(operands)), tuple(outputs))

    def _is_worse(self, inputs: Collection[Use], before: Collection[Use], value: int) -> bool:
        """Whether one more output makes a loop read that very value, or an array crosswise."""
        usual = {(use.value, *sorted(use.index)) for use in before}
        crosswise = any((x.value, *sorted(x.index)) in usual for x in inputs if x not in before)
        return crosswise or any(self._depends(use.value, value) for use in inputs)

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
            shared = {
                value
                for value, index in steps
                if self._costs[value] >= _WORTH_STORING
                and any(self._depends(use.value, value) for use in inputs)
                and Use(value, index) not in outputs
                and not self._is_broadcast(value)
            }
            if not shared:
                return steps, inputs
            stored |= shared

    def _belongs(self, use: Use, frame: Frame) -> bool:
        """Whether a value is computed in a stage's loop, and not read from memory."""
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
            return True  # a short row is written out, so the value is computed once for it
        if any(self._fits(rowwise, frame) for rowwise in self._rows_under(use)):
            return True
        size, own = math.prod(frame.shape), math.prod(self._shapes[value])
        return bool(size < _WORTH_A_STAGE or size < 2 * own or self._is_broadcast(value))

    def _operands(self, use: Use, frame: Frame | None) -> list[Use]:
        """The operands of a step in a stage, each with the frame's axes that it lies along."""
        action, operands = self._chain.step(use.value).action, self._chain.operands[use.value]
        shapes, shape, index = self._shapes, self._shapes[use.value], use.index
        if isinstance(action, Fact):
            return []
        if isinstance(action, Rearrange):
            moved = dict(zip(action.order, index, strict=True))
            axes = range(len(shapes[operands[0]]))
            return [Use(operands[0], tuple(moved.get(k, _ONLY) for k in axes))]
        if use.value in self._unrolled:
            terms = range(int(self._row_of(use.value)[0]))
            return [Use(operands[0], (*index, ~k)) for k in terms]
        if action.axes:
            assert frame is not None
            shape = broadcast_shape(shapes[k] for k in operands)
            index = (*index[: len(shape) - action.axes], *range(len(frame.batch), len(frame.shape)))

        def aligned(own: Sequence[Any]) -> Index:
            return tuple(index[k] if own[k] == shape[k] else _ONLY for k in range(-len(own), 0))

        return [Use(k, aligned(shapes[k])) for k in operands]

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
        """Write out an axis along which a costly, broadcast value would be repeated."""
        for axis, length in enumerate(frame.batch if self._longest_row is None else ()):
            repeated = (x for x, index in steps if axis not in index and self._costs[x] >= COSTLY)
            if any(map(self._is_broadcast, repeated)) and 1 < length <= FEW_TERMS:
                outputs = [
                    Use(value, tuple(~place if k == axis else k - (k > axis) for k in index))
                    for value, index in outputs
                    for place in range(int(length))
                ]
                shape = (*frame.shape[:axis], *frame.shape[axis + 1 :])
                return Frame(shape, frame.axes), list(dict.fromkeys(outputs))
        return frame, outputs

    def _is_better_unrolled(self, position: int, step: Computed) -> bool:
        """Whether a reduction's own loop would store what is broadcast, or reduced again."""
        if not isinstance(step.action, Reduce):
            return False
        chain, (length,) = self._chain, self._row_of(position)
        if type(length) is int and length == 1:
            return True
        rank = len(self._shapes[position])
        later_terms = (
            k for later, x in chain.numbered_steps() if x.action.axes for k in chain.operands[later]
        )
        if self._is_broadcast(chain.operands[position][0]):
            max_terms = _MAX_UNROLLED
        elif any(self._depends(k, position) and len(self._shapes[k]) <= rank for k in later_terms):
            max_terms = FEW_TERMS
        else:
            return False
        arrays = [k for k in self._leaves_of(position) if self._shapes[k]]
        return bool(0 < length <= min(max_terms, _MAX_STREAMS // max(len(arrays), 1)))

    def _leaves_of(self, value: int) -> list[int]:
        return [k for k in range(self._chain.leaves) if self._depends(value, k)]

    def _is_broadcast(self, value: int) -> bool:
        size = math.prod(self._shapes[value])
        return all(size > 2 * math.prod(self._shapes[k]) for k in self._leaves_of(value))

    def _has_rows(self, value: int) -> bool:
        return bool(self._chain.step(value).action.axes) and value not in self._unrolled

    def _row_of(self, rowwise: int) -> tuple[Any, ...]:
        shape = broadcast_shape(self._shapes[k] for k in self._chain.operands[rowwise])
        return shape[-self._chain.step(rowwise).action.axes :]

    def _batch_of(self, rowwise: int) -> int:
        action = self._chain.step(rowwise).action
        return len(self._shapes[rowwise]) - (0 if action.drops_axes else action.axes)

    def _is_too_long(self, frame: Frame) -> bool:
        return self._longest_row is not None and math.prod(frame.row) > self._longest_row


def _seen(inner: Use, outer: Use) -> Use:
    """`inner` is given in the axes of `outer`'s value; this has it in those of `outer`'s frame."""
    return Use(inner.value, tuple(k if k < 0 else outer.index[k] for k in inner.index))
