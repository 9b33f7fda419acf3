"""A chain as generated code: the steps' vector bodies, joined into one loop for each stage."""

import functools
import math
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

from ukernel import vector as v
from ukernel.core.dtypes import Array
from ukernel.core.sizes import surely
from ukernel.core.strided import Axis, as_one_dimension
from ukernel.fusion.graph.chain import Chain
from ukernel.fusion.graph.nodes import Computed
from ukernel.fusion.graph.steps import Action, Rearrange, Reduce, unrolled
from ukernel.fusion.lowering.axes import FEW_TERMS, SizeModel, by_single_axes, orders_of_sums
from ukernel.fusion.lowering.problem import ChainProblem
from ukernel.fusion.lowering.stages import Frame, Index, LoopStage, Use, stages
from ukernel.runtime.prepared import NeedsContiguous
from ukernel.vector import Formula, Planner, RowPlan, Strided, Target, Vec, View

_LARGEST_STORED = 1 << 15  # elements of a broadcast value at a time, which stay in the cache
_WORTH_PACKING = 8  # times that each element of a strided array is read


def chain_formula(problem: ChainProblem) -> Formula:
    """The formula of an elementwise chain that has a body for every step."""
    return _joined(problem.chain, problem.formulas)


def chain_plan(problem: ChainProblem, target: Target) -> Callable[..., None]:
    """The plan of any chain that has a body for every step."""
    pairs = zip(problem.chain.steps, problem.formulas, strict=True)
    formulas = {step.action: formula for step, formula in pairs}
    return functools.partial(_plan, problem.chain, formulas)


def _plan(chain: Chain, formulas: dict[Action, Any], planner: Planner, *arrays: Strided) -> None:
    """With open sizes the stages are cut once, for large ones, but for two kinds of branch."""
    shapes = chain.shapes(x.shape for x in arrays[: len(chain.inputs)])
    for _ in _lengths_of_a_short_row(planner, chain, SizeModel(shapes)):
        model = SizeModel(shapes)
        for orders in orders_of_sums(planner, chain, model):
            single = by_single_axes(chain, model.shapes, orders)
            _Plan(single, formulas, planner, arrays, model).add_stages()


def _lengths_of_a_short_row(planner: Planner, chain: Chain, model: SizeModel) -> Iterable[object]:
    """Branch on the length of an open axis, if its reduction would be written out when short."""

    def has_unrolled(length: int, as_short: int) -> bool:
        inputs = model.shapes[: len(chain.inputs)]
        inputs = [tuple(as_short if n == length else n for n in shape) for shape in inputs]
        single = by_single_axes(chain, chain.shapes(inputs))
        steps = (x for stage in stages(single, single.shapes(inputs)) for x in stage.chain.steps)
        return any(isinstance(x.action, Reduce) and len(x.operands) == as_short for x in steps)

    for position, step in chain.numbered_steps():
        if isinstance(step.action, Reduce) and step.action.axes == 1:
            length = model.shapes[chain.operands[position][0]][-1]
            if model.is_open(length) and has_unrolled(length, as_short=3):
                short = [(n, model.size_for(length) == n) for n in range(2, FEW_TERMS + 1)]
                return planner.first_of([*short, (0, True)])
    return [None]


def _steps_in_order(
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
        _steps_in_order,
        constants=tuple(map(as_argument, chain.constants)),
        steps=tuple(zip(formulas, chain.operands[chain.leaves :], strict=True)),
        results=chain.results,
        kept=kept,
    )


def _worth_keeping(chain: Chain) -> int | None:
    """A costly value that is reduced and then used again, as the powers of a softmax are."""

    def viewed(value: int) -> int:
        is_a_view = value >= chain.leaves and isinstance(chain.step(value).action, Rearrange)
        return viewed(chain.operands[value][0]) if is_a_view else value

    steps = [(step.action, chain.operands[k]) for k, step in chain.numbered_steps()]
    reduced = {viewed(k) for action, operands in steps if action.axes for k in operands}
    reused = {k for action, operands in steps if action.is_elementwise for k in operands}
    candidates = (k for k in sorted(reduced & reused) if k >= chain.leaves)
    return next((k for k in candidates if not chain.step(k).action.is_exact), None)


@v.routine
def _tell(where: View, size: Vec, out: View, *, name: str) -> None:
    out[0] = size if name == "size" else where.start.number()


class _Plan:
    """One side of a plan's branches. Decisions are made on the `model`, and run on the sizes."""

    def __init__(
        self,
        chain: Chain,
        formulas: dict[Action, Any],
        planner: Planner,
        arrays: Sequence[Strided],
        model: SizeModel,
    ) -> None:
        count = len(chain.inputs)
        self._chain, self._formulas, self._planner, self._model = chain, formulas, planner, model
        self._shapes: list[Any] = chain.shapes(model.shapes[:count])
        #: By position, the values that are in memory.
        self._values = dict(enumerate([*arrays[:count], *map(planner.keep, chain.constants)]))
        self._values |= dict(zip(chain.results, arrays[count:], strict=True))

    def add_stages(self) -> None:
        in_order = stages(self._chain, self._shapes)
        # By the number of a stage, the one that feeds it block by block, and along which axis.
        feeders: dict[int, tuple[LoopStage, int]] = {}
        for number, stage in enumerate(in_order):
            if number not in feeders and (
                found := self._reader_by_blocks(stage, in_order, feeders)
            ):
                reader, axis = found
                feeders[reader] = stage, axis
                continue
            for value in sorted({use.value for use in stage.outputs} - self._values.keys()):
                self._values[value] = self._room_for(value, self._sizes(self._shapes[value]))
            if number in feeders:
                self._add_by_blocks(*feeders[number], stage)
            elif any(self._values[use.value].size for use in stage.outputs):
                self._add(stage, self._operands(stage))

    def _sizes(self, shape: Sequence[Any]) -> tuple[Any, ...]:
        return tuple(map(self._model.size_for, shape))

    def _frame(self, stage: LoopStage) -> Frame:
        return Frame(self._sizes(stage.frame.shape), stage.frame.axes)

    def _reader_by_blocks(
        self, stage: LoopStage, in_order: Sequence[LoopStage], taken: Collection[int]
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

    def _add_by_blocks(self, feeder: LoopStage, axis: int, reader: LoopStage) -> None:
        """Two stages, taking turns on blocks of the value between them, which is never whole."""
        ((value, index),) = feeder.outputs
        read = next(use for use in reader.inputs if use.value == value)
        whole = self._sizes(self._shapes[value])
        total, others = whole[axis], math.prod((*whole[:axis], *whole[axis + 1 :]))
        height = v.least(v.most(_LARGEST_STORED // v.most(others, 1), 1), total)
        self._values[value] = Strided.packed(0, whole, self._chain.infos[value].dtype)
        both = [(x, self._operands(x), own) for x, own in ((feeder, index), (reader, read.index))]

        def add_a_block(first: Any) -> None:
            block = self._room_for(value, _with_length(whole, axis, height))
            for stage, arrays, own in both:
                shape = _with_length(self._frame(stage).shape, own[axis], height)
                cut = [
                    _arranged(block, own, Frame(shape, stage.frame.axes))
                    if use.value == value
                    else x.sliced(own[axis], first, height)
                    for use, x in zip((*stage.inputs, *stage.outputs), arrays, strict=True)
                ]
                self._add(stage, cut)

        # The last block overlaps the one before it, so that all have one shape. It runs after the
        # others, since a stage may use its output rows as scratch.
        for number in self._planner.repeat(total // height, shared=True):
            add_a_block(number * height)
        for _ in self._planner.repeat(v.least(total % height, 1)):
            add_a_block(total - height)

    def _add(self, stage: LoopStage, operands: Sequence[Strided]) -> None:
        chain, count = stage.chain, len(stage.inputs)
        formulas = [self._formula(step) for step in chain.steps]
        if stage.frame.axes:
            formula = _joined(chain, formulas, _worth_keeping(chain))
            RowPlan(formula, len(stage.outputs))(self._planner, *operands)
        else:
            self._planner.elementwise(_joined(chain, formulas), operands[:count], operands[count:])

    def _formula(self, step: Computed) -> Any:
        action = step.action
        if isinstance(action, Reduce) and not action.axes:
            return Formula(unrolled, name=action.name, dtype=action.dtype)
        return self._formulas.get(action) or action.formula((), step.info, None)

    def _operands(self, stage: LoopStage) -> list[Strided]:
        inputs = [self._packed(self._read(use.value), use, stage.frame) for use in stage.inputs]
        outputs = [(self._values[use.value], use.index) for use in stage.outputs]
        frame = self._frame(stage)
        return [_arranged(array, index, frame) for array, index in (*inputs, *outputs)]

    def _read(self, value: int) -> Strided:
        """A value in memory. A fact about an array is stored when it is first needed."""
        if value not in self._values:
            fact: Any = self._chain.step(value).action
            (subject,), told = self._chain.operands[value], self._planner.workspace("int64", 1)
            table = self._values[subject] if fact.name == "where" else told
            if not table.is_contiguous:
                raise NeedsContiguous
            flat = Strided.packed(table.address, [1], "uint8")
            size = fact.size(self._sizes(self._shapes[subject]))
            _tell(self._planner, flat, size, told, name=fact.name)
            self._values[value] = told.at(0, 0)
        return self._values[value]

    def _packed(self, array: Strided, use: Use, frame: Frame) -> tuple[Strided, Index]:
        """An input at its fixed places. It is copied if it is strided, and read many times."""
        for axis in reversed(range(array.ndim)):
            array = array.at(axis, ~use.index[axis]) if use.index[axis] < 0 else array
        index = tuple(k for k in use.index if k >= 0)
        is_strided = index and all(
            surely((stride != 0) & (stride != array.itemsize)) for stride in array.strides
        )
        size = math.prod(frame.shape[k] for k in index)
        if is_strided and math.prod(frame.shape) > _WORTH_PACKING * size:
            return self._planner.packed(array), index
        return array, index

    def _room_for(self, value: int, shape: Sequence[Any]) -> Strided:
        return self._planner.workspace(self._chain.infos[value].dtype_name, *shape)


def _with_length(shape: Sequence[Any], axis: int, length: Any) -> tuple[Any, ...]:
    return (*shape[:axis], length, *shape[axis + 1 :])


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
