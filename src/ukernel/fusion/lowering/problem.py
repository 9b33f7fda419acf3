"""The problem that carries a chain to an implementation, and the selectors that read it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from ukernel.core import dtypes
from ukernel.core.problem import Problem
from ukernel.core.tensor_info import TensorInfo
from ukernel.fusion.graph.chain import Chain
from ukernel.fusion.graph.nodes import Computed
from ukernel.fusion.graph.steps import with_shape
from ukernel.process.lock import cached_property
from ukernel.replay.records import MAX_ARRAYS
from ukernel.selectors import Selector
from ukernel.selectors.base import DTYPE, RANK, SETTINGS
from ukernel.vector import Formula

_MAX_OPERANDS = MAX_ARRAYS - 2


@dataclass(frozen=True)
class ChainProblem(Problem):
    """A fused function's problem. `fed` has the chain's inputs, if they are not the problem's."""

    chain: Chain
    fed: tuple[TensorInfo, ...] | None = None

    @cached_property
    def formulas(self) -> list[Formula | str]:
        """For each step, its vector body under the policy, or why it has none."""
        chain = self.chain
        shapes = chain.shapes(info.shape for info in self.fed or self.inputs)

        def formula(position: int, step: Computed) -> Formula | str:
            if not chain.keeps_places and step.action.fixed_axes:
                return "its scales per channel cannot share a loop with a reduction or a view"
            *operands, result = (
                with_shape(chain.infos[k], shapes[k]) for k in (*chain.operands[position], position)
            )
            if any(info.dtype_name in dtypes.COMPLEX for info in (*operands, result)):
                return "vectors do not hold complex numbers"
            return step.action.formula(operands, result, self.cpu)

        return [formula(*numbered) for numbered in chain.numbered_steps()]

    def fixed_axes(self) -> set[int]:
        """Also the axes along which a constant, or a step's quantization, varies."""
        shapes = [array.shape for array in self.chain.constants]
        varying = {axis for shape in shapes for axis in range(-len(shape), 0) if shape[axis] != 1}
        return Problem.fixed_axes(self) | self.chain.fixed_axes | varying


def _unless(description: str, objection: Callable[[Any], str], reads: Any = SETTINGS) -> Selector:
    def found(problem: Problem) -> str:
        return objection(problem) or "that holds here"

    return Selector(description, lambda problem: not objection(problem), found, reads)


def _steps_without_a_body(problem: ChainProblem) -> str:
    chain = problem.chain
    arrays = [*chain.inputs, *(x for x in chain.constants if x.ndim), *chain.results]
    if len(arrays) > _MAX_OPERANDS:
        return f"one loop takes at most {_MAX_OPERANDS} arrays"
    missing = [
        f"step {number}, {step.action.name}, has none"
        for number, (step, formula) in enumerate(zip(chain.steps, problem.formulas, strict=True), 1)
        if isinstance(formula, str)
    ]
    return "; ".join(missing[:3]) + (f"; nor have {len(missing) - 3} more" if missing[3:] else "")


def _not_elementwise(problem: ChainProblem) -> str:
    if problem.chain.is_elementwise:
        return ""
    if problem.chain.keeps_places:
        return "its results may differ in shape"
    return "it reduces" if problem.chain.has_rows else "it moves axes or gathers"


def _not_a_table(problem: ChainProblem) -> str:
    chain, first = problem.chain, problem.chain.infos[0]
    is_one_byte = len(chain.inputs) == 1 and first.dtype_name in dtypes.BYTES and first.ndim
    if not (is_one_byte and len(chain.results) == 1 and problem.output.dtype.kind != "c"):
        return f"given {', '.join(x.dtype_name for x in problem.inputs)}"  # a size would be pinned
    if problem.fixed_axes():
        return "given values per channel"
    for step in chain.steps:
        if getattr(step.action, "function", None) is np.power and step.info.dtype.kind == "i":
            return "NumPy refuses a negative exponent, which a table might try"
    return _not_elementwise(problem)


def _quicker_computed(problem: ChainProblem) -> str:
    steps = problem.chain.steps
    by_way_of_floats = any(dtypes.kind_of(step.info.dtype) == "f" for step in steps)
    if by_way_of_floats and problem.output.dtype.itemsize == 1:
        return ""
    return "its steps are cheap" if all(step.action.is_exact for step in steps) else ""


HAS_BODIES = _unless("a vector body for every step", _steps_without_a_body)
ELEMENTWISE = _unless("elementwise throughout", _not_elementwise, RANK)
ONE_BYTE_IN = _unless("one 8-bit input and nothing per channel", _not_a_table, DTYPE | RANK)
WORTH_A_TABLE = _unless("a costly step, or bytes made from floats", _quicker_computed, DTYPE)
