"""A chain as generated code: the steps' vector bodies, joined into one loop for each stage."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from ukernel import vector as v
from ukernel.core.dtypes import Array
from ukernel.fusion.chain import Chain
from ukernel.fusion.problem import ChainProblem
from ukernel.fusion.stages import Frame, Stage, Use, stages
from ukernel.native.strided import Axis, as_one_dimension
from ukernel.vector import Formula, Planner, RowPlan, Strided, Target, Vec


def chain_formula(problem: ChainProblem) -> Formula:
    """The formula of an elementwise chain that has a body for every step."""
    return _joined(problem.chain, problem.formulas)


def chain_plan(problem: ChainProblem, target: Target) -> Callable[..., None]:
    """The plan of any chain that has a body for every step."""
    return functools.partial(_plan, problem.chain, problem.formulas)


def _steps_in_turn(
    *inputs: Vec, constants: Any, steps: Any, results: tuple[int, ...], kept: int | None
) -> tuple[Vec, ...]:
    values = [*inputs, *(x != 0 if is_a_mask else x for x, is_a_mask in constants)]
    for body, positions in steps:
        lanes = max(values[k].lanes or 0 for k in positions) or None
        value = body(*(values[k].spread(lanes) for k in positions))
        values.append(v.kept(value) if len(values) == kept else value)
    return tuple(values[position] for position in results)


def _joined(chain: Chain, formulas: Sequence[Formula | str]) -> Formula:
    def as_argument(array: Array) -> tuple[Array, bool]:
        return (array.view("uint8"), True) if array.dtype == bool else (array, False)

    return Formula(
        _steps_in_turn,
        constants=tuple(map(as_argument, chain.constants)),
        steps=tuple(zip(formulas, (step.operands for step in chain.steps), strict=True)),
        results=chain.results,
        kept=_worth_keeping(chain),
    )


def _worth_keeping(chain: Chain) -> int | None:
    """A costly value that is reduced and then used again, as the powers of a softmax are."""
    reduced = {k for step in chain.steps if step.action.axes for k in step.operands}
    reused = {k for step in chain.steps if not step.action.axes for k in step.operands}
    candidates = (k for k in sorted(reduced & reused) if k >= chain.leaves)
    return next((k for k in candidates if not chain.step(k).action.is_exact), None)


def _plan(
    chain: Chain, formulas: Sequence[Formula | str], planner: Planner, *arrays: Strided
) -> None:
    inputs, outputs = arrays[: len(chain.inputs)], arrays[len(chain.inputs) :]
    shapes: list[Any] = chain.shapes(array.shape for array in inputs)
    values = dict(enumerate([*inputs, *map(planner.keep, chain.constants)]))
    values |= dict(zip(chain.results, outputs, strict=True))
    for stage in stages(chain, shapes):
        for value, _ in stage.outputs:
            if value not in values:
                values[value] = planner.workspace(chain.infos[value].dtype_name, *shapes[value])
        if any(values[use.value].size for use in stage.outputs):
            own = [formulas[use.value - chain.leaves] for use in stage.steps]
            _plan_stage(stage, _joined(stage.chain, own), planner, values)


def _plan_stage(
    stage: Stage, formula: Formula, planner: Planner, values: dict[int, Strided]
) -> None:
    uses = (*stage.inputs, *stage.outputs)
    operands = [_arranged(values[use.value], use, stage.frame) for use in uses]
    if stage.frame.axes:
        RowPlan(formula, len(stage.outputs))(planner, *operands)
    else:
        planner.elementwise(formula, operands[: len(stage.inputs)], operands[len(stage.inputs) :])


def _arranged(array: Strided, use: Use, frame: Frame) -> Strided:
    """An operand with the frame's batch, and then its row unless it has one value for each."""
    if not frame.axes:
        return array.broadcast_to(frame.shape or (1,))
    own_row = () if use.lacks else array.shape[-frame.axes :]
    if not own_row or (any(n != 1 for n in frame.row) and all(n == 1 for n in own_row)):
        return array.with_axes(range(array.ndim - len(own_row))).broadcast_to(frame.batch)
    whole, batch = array.broadcast_to(frame.shape), len(frame.batch)
    row = [Axis(n, (step,)) for n, step in zip(frame.row, whole.strides[batch:], strict=True)]
    if len(row) > 1:
        row = as_one_dimension(row, array.itemsize)
    return replace(
        whole,
        shape=(*frame.batch, *(axis.length for axis in row)),
        strides=(*whole.strides[:batch], *(axis.strides[0] for axis in row)),
        core=len(row),
        is_spread=len(row) > 1,
    )
