"""Rows for every fused operator: the steps' own vector bodies, joined into one loop."""

from typing import Any

from ukernel.backends.simd.activations import look_up
from ukernel.backends.simd.rows import add_rows
from ukernel.codegen.targets import BYTE_TABLES, HALF_ARITHMETIC
from ukernel.core.dtypes import FLOATS, INTEGERS
from ukernel.ops.chain import ONE_BYTE_IN, ChainProblem, Step
from ukernel.ops.fusion import Fused
from ukernel.registry.rows import Registry
from ukernel.selectors import Selector, dtype
from ukernel.vector import Formula, Lookup, Vec, formula_of


def chain(*inputs: Vec, nodes: Any, results: tuple[int, ...]) -> tuple[Vec, ...]:
    values = list(inputs)
    for node, operands in nodes:
        value = node(*(values[k] for k in operands)) if operands else node
        values.append(value.spread(inputs[0].lanes))
    return tuple(values[position] for position in results)


def _steps_without_a_body(problem: Any) -> str:
    return "; ".join(
        f"step {number}, {step.operator.name} on {step.problem.inputs[0].dtype_name}, has none"
        for number, step in enumerate(problem.steps, 1)
        if formula_of(step.operator, step.problem) is None
    )


_HAS_BODIES = Selector(
    "a vector body for every step",
    lambda problem: not _steps_without_a_body(problem),
    _steps_without_a_body,
)


def _joined(problem: ChainProblem) -> Formula:
    def lowered(node: Any) -> Any:
        if not isinstance(node, Step):
            return node, ()
        return formula_of(node.operator, node.problem), node.operands

    return Formula(chain, nodes=tuple(map(lowered, problem.nodes)), results=problem.results)


def _tabulated(problem: ChainProblem) -> Formula:
    return Formula(look_up, table=Lookup(problem.table()))


def register(registry: Registry) -> None:
    real = FLOATS + INTEGERS
    is_a_table = ONE_BYTE_IN & dtype(*real, operand="out")
    add_rows(
        registry,
        Fused,
        "fused_lut",
        is_a_table,
        _tabulated,
        capabilities=[BYTE_TABLES],
        any_size=False,
    )
    capabilities = [BYTE_TABLES, HALF_ARITHMETIC]
    add_rows(
        registry,
        Fused,
        "fused",
        dtype(*real),
        _joined,
        capabilities=capabilities,
        then=_HAS_BODIES,
        any_size=False,
    )
