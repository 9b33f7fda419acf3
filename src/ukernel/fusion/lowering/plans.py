"""A chain as generated code: the steps' vector bodies, joined into one loop for each stage."""

import math
from collections.abc import Callable, Collection, Sequence
from typing import Any

from ukernel import vector as v
from ukernel.core.dtypes import Array
from ukernel.core.strided import Axis, as_one_dimension
from ukernel.fusion.graph.chain import Chain, Step
from ukernel.fusion.graph.steps import Action, Rearrange, Reduce, unrolled
from ukernel.fusion.lowering.problem import ChainProblem
from ukernel.fusion.lowering.stages import Frame, Index, Stage, Use, by_single_axes, stages
from ukernel.runtime.prepared import NeedsContiguous
from ukernel.vector import Formula, Planner, RowPlan, Strided, Target, Vec, View

_LARGEST_STORED = 1 << 15  # elements of a spread value at a time, which stay in the cache
_WORTH_PACKING = 8  # times that each element of a strided array is read


def chain_formula(problem: ChainProblem) -> Formula:
    """The formula of an elementwise chain that has a body for every step."""
    return _joined(problem.chain, problem.formulas)


def chain_plan(problem: ChainProblem, target: Target) -> Callable[..., None]:
    """The plan of any chain that has a body for every step."""
    pairs = zip(problem.chain.steps, problem.formulas, strict=True)
    formulas = {step.action: formula for step, formula in pairs}
    return lambda planner, *arrays: _Plan(problem.chain, formulas, planner, arrays).add_stages()


def _steps_in_turn(
    *inputs: Vec, constants: Any, steps: Any, results: tuple[int, ...], kept: int | None
) -> tuple[Vec, ...]:
    values = [*inputs, *(x != 0 if is_a_mask else x for x, is_a_mask in constants)]
    for body, positions in steps:
        lanes = max(values[k].lanes or 0 for k in positions) or None
        value = body(*(values[k].spread(lanes) for k in positions))
        values.append(v.kept(value) if len(values) == kept else value)
    return tuple(values[position] for position in results)


def _joined(chain: Chain, formulas: Sequence[Formula | str], kept: int | None = None) -> Formula:
    def as_argument(array: Array) -> tuple[Array, bool]:
        return (array.view("uint8"), True) if array.dtype == bool else (array, False)

    return Formula(
        _steps_in_turn,
        constants=tuple(map(as_argument, chain.constants)),
        steps=tuple(zip(formulas, (step.operands for step in chain.steps), strict=True)),
        results=chain.results,
        kept=kept,
    )


def _worth_keeping(chain: Chain) -> int | None:
    """A costly value that is reduced and then used again, as the powers of a softmax are."""

    def viewed(value: int) -> int:
        is_a_view = value >= chain.leaves and isinstance(chain.step(value).action, Rearrange)
        return viewed(chain.step(value).operands[0]) if is_a_view else value

    reduced = {viewed(k) for step in chain.steps if step.action.axes for k in step.operands}
    reused = {k for step in chain.steps if step.action.is_elementwise for k in step.operands}
    candidates = (k for k in sorted(reduced & reused) if k >= chain.leaves)
    return next((k for k in candidates if not chain.step(k).action.is_exact), None)


@v.routine
def _tell(where: View, size: Vec, out: View, *, name: str) -> None:
    out[0] = size if name == "size" else where.start.number()


class _Plan:
    """`values` has the arrays that are in memory."""

    def __init__(
        self, chain: Chain, formulas: dict[Action, Any], planner: Planner, arrays: Sequence[Strided]
    ) -> None:
        inputs, outputs = arrays[: len(chain.inputs)], arrays[len(chain.inputs) :]
        self._chain = chain = by_single_axes(chain, chain.shapes(x.shape for x in inputs))
        self._shapes: list[Any] = chain.shapes(x.shape for x in inputs)
        self._formulas, self._planner = formulas, planner
        self._values = dict(enumerate([*inputs, *map(planner.keep, chain.constants)]))
        self._values |= dict(zip(chain.results, outputs, strict=True))

    def add_stages(self) -> None:
        in_order = stages(self._chain, self._shapes)
        feeders: dict[int, tuple[Stage, int]] = {}
        for number, stage in enumerate(in_order):
            if reader := self._reader_by_blocks(stage, in_order, feeders):
                feeders[reader[0]] = stage, reader[1]
                if number not in feeders:
                    continue
                del feeders[reader[0]]
            for value in {use.value for use in stage.outputs} - self._values.keys():
                self._values[value] = self._room_for(value, self._shapes[value])
            if number in feeders:
                self._add_by_blocks(*feeders[number], stage)
            elif any(self._values[use.value].size for use in stage.outputs):
                self._add(stage, self._operands(stage))

    def _reader_by_blocks(
        self, stage: Stage, in_order: Sequence[Stage], taken: Collection[int]
    ) -> tuple[int, int] | None:
        """For a stage with one large output: the stage that reads it, and a batch axis of both."""
        (value, index), *others = stage.outputs
        readers = [
            (k, x) for k, each in enumerate(in_order) for x in each.inputs if x.value == value
        ]
        if others or len(readers) != 1 or value in self._chain.results or readers[0][0] in taken:
            return None
        (number, read), size = readers[0], math.prod(self._shapes[value])
        arrays = [self._shapes[k] for k in range(self._chain.leaves)]
        if size <= 4 * _LARGEST_STORED or any(2 * math.prod(shape) >= size for shape in arrays):
            return None
        batches = range(len(stage.frame.batch)), range(len(in_order[number].frame.batch))
        axes = [
            k for k in range(len(index)) if index[k] in batches[0] and read.index[k] in batches[1]
        ]
        return (number, max(axes, key=self._shapes[value].__getitem__)) if axes else None

    def _add_by_blocks(self, feeder: Stage, axis: int, reader: Stage) -> None:
        """The last block overlaps the one before it, so that all have one shape."""
        ((value, index),), planner = feeder.outputs, self._planner
        shape = list(self._shapes[value])
        total, read = shape[axis], next(use for use in reader.inputs if use.value == value)
        shape[axis] = height = v.least(
            v.most(_LARGEST_STORED * total // math.prod(shape), 1), total
        )
        self._values[value] = Strided.packed(0, self._shapes[value], self._chain.infos[value].dtype)
        operands = [self._operands(stage) for stage in (feeder, reader)]
        for turn in planner.repeat((total + height - 1) // height, shared=True):
            first, block = v.least(turn * height, total - height), self._room_for(value, shape)
            for stage, arrays, own in zip(
                (feeder, reader), operands, (index, read.index), strict=True
            ):
                frame = (
                    *stage.frame.shape[: own[axis]],
                    height,
                    *stage.frame.shape[own[axis] + 1 :],
                )
                cut = [
                    _arranged(block, own, Frame(frame, stage.frame.axes))
                    if use.value == value
                    else x.sliced(own[axis], first, height)
                    for use, x in zip((*stage.inputs, *stage.outputs), arrays, strict=True)
                ]
                self._add(stage, cut)

    def _add(self, stage: Stage, operands: Sequence[Strided]) -> None:
        chain, count = stage.chain, len(stage.inputs)
        formulas = [self._formula(step) for step in chain.steps]
        if stage.frame.axes:
            formula = _joined(chain, formulas, _worth_keeping(chain))
            RowPlan(formula, len(stage.outputs))(self._planner, *operands)
        else:
            self._planner.elementwise(_joined(chain, formulas), operands[:count], operands[count:])

    def _formula(self, step: Step) -> Any:
        action = step.action
        if isinstance(action, Reduce) and not action.axes:
            return Formula(unrolled, name=action.name, dtype=action.dtype)
        return self._formulas.get(action) or action.formula((), step.info, None)

    def _operands(self, stage: Stage) -> list[Strided]:
        inputs = [self._packed(self._read(use.value), use, stage.frame) for use in stage.inputs]
        outputs = [(self._values[use.value], use.index) for use in stage.outputs]
        return [_arranged(array, index, stage.frame) for array, index in (*inputs, *outputs)]

    def _read(self, value: int) -> Strided:
        if value not in self._values:
            fact: Any = self._chain.step(value).action
            (about,), told = self._chain.step(value).operands, self._planner.workspace("int64", 1)
            table = self._values[about] if fact.name == "where" else told
            if not table.is_contiguous:
                raise NeedsContiguous
            flat = Strided.packed(table.address, [1], "uint8")
            _tell(self._planner, flat, fact.size(self._shapes[about]), told, name=fact.name)
            self._values[value] = told.at(0, 0)
        return self._values[value]

    def _packed(self, array: Strided, use: Use, frame: Frame) -> tuple[Strided, Index]:
        """An input at its fixed places. It is copied if it is strided, and read many times."""
        for axis in reversed(range(array.ndim)):
            array = array.at(axis, ~use.index[axis]) if use.index[axis] < 0 else array
        index = tuple(k for k in use.index if k >= 0)
        is_strided = index and all(stride not in (0, array.itemsize) for stride in array.strides)
        if is_strided and math.prod(frame.shape) > _WORTH_PACKING * array.size:
            return self._planner.packed(array), index
        return array, index

    def _room_for(self, value: int, shape: Sequence[Any]) -> Strided:
        return self._planner.workspace(self._chain.infos[value].dtype_name, *shape)


def _arranged(array: Strided, index: Index, frame: Frame) -> Strided:
    """An operand with the frame's batch, and then its row unless it has one value for each."""
    batch, pairs = len(frame.batch), list(zip(index, array.strides, strict=True))
    address = array.address + sum(~k * stride for k, stride in pairs if k < 0)
    strides = [sum(step for k, step in pairs if k == axis) for axis in range(len(frame.shape))]
    if not frame.axes:
        return Strided(address, frame.shape or (1,), (*strides,) or (0,), array.dtype)
    if max(index, default=-1) < batch:
        return Strided(address, frame.batch, (*strides[:batch],), array.dtype)
    row = [Axis(n, (step,)) for n, step in zip(frame.row, strides[batch:], strict=True)]
    row = as_one_dimension(row, array.itemsize)
    shape = (*frame.batch, *(axis.length for axis in row))
    steps = (*strides[:batch], *(axis.strides[0] for axis in row))
    line = frame.row[-1] if frame.axes > 1 else 0
    return Strided(address, shape, steps, array.dtype, len(row), len(row) > 1, line=line)
