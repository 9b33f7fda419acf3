"""What `explain` adds for a fused function: which steps share a loop, and why others do not."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, cast

from ukernel.fusion.actions import OperatorCall
from ukernel.fusion.chain import Step
from ukernel.fusion.operators import STEPWISE
from ukernel.fusion.problem import HAS_BODIES, ONE_BYTE_IN, ChainProblem
from ukernel.registry.policy import current_policy
from ukernel.registry.rows import Row
from ukernel.registry.selection import Explanation, Selection
from ukernel.registry.table import TABLE
from ukernel.selectors.base import HOST


class StepVerdict(NamedTuple):
    """`reason` is why the step runs by itself, and is empty if it is fused."""

    name: str
    dtype: str
    line: str
    reason: str
    passed_over: str = ""


@dataclass(frozen=True, slots=True)
class ChainExplanation(Explanation):
    """Every row's verdict, and then every step's."""

    steps: tuple[StepVerdict, ...] = ()

    def __str__(self) -> str:
        width = max(len(f"{step.name} -> {step.dtype}") for step in self.steps)
        lines = [
            f"  {number:3}  {'alone' if step.reason else 'fused'}  "
            f"{f'{step.name} -> {step.dtype}':{width}}  {step.line}  "
            f"{step.reason or step.passed_over}".rstrip()
            for number, step in enumerate(self.steps, 1)
        ]
        return "\n".join([Explanation.__str__(self), "steps:", *lines])


def with_steps(selection: Selection, rows: Sequence[Row]) -> ChainExplanation:
    """A selection's explanation. `rows` are all that it had to choose from."""
    problem, of_rows = (
        cast(ChainProblem, selection.problem),
        selection.explanation(TABLE.left_out()),
    )
    otherwise, is_a_table = _why_nothing_is_fused(selection, rows), _is_a_table(selection.row)
    steps = tuple(
        StepVerdict(
            step.action.name,
            step.info.dtype_name,
            str(step.line),
            formula if isinstance(formula, str) and not is_a_table else otherwise,
            _passed_over(problem, step),
        )
        for step, formula in zip(problem.chain.steps, problem.formulas, strict=True)
    )
    return ChainExplanation(
        of_rows.problem, of_rows.chosen, of_rows.verdicts, of_rows.reason, of_rows.measured, steps
    )


def _passed_over(problem: ChainProblem, step: Step) -> str:
    if not isinstance(step.action, OperatorCall):
        return ""
    loan = step.action.loan(step.action.inputs, step.action.output, problem.cpu)
    names = [row.name for row in loan.passed_over if loan.formula]
    return f"passed over {', '.join(names)}, which has no vector body" if names else ""


def _is_a_table(row: Row | None) -> bool:
    return row is not None and ONE_BYTE_IN in row.conditions


def _why_nothing_is_fused(selection: Selection, rows: Sequence[Row]) -> str:
    """Empty if the steps that have a vector body are."""
    chosen = selection.row
    if chosen is None:
        return "no row can run"
    if HAS_BODIES in chosen.conditions or _is_a_table(chosen):
        return ""
    if chosen.name != STEPWISE:
        return f"the row is {chosen.name}"
    for row in (row for row in rows if HAS_BODIES in row.conditions):
        of_the_host = (condition for condition in row.conditions if condition.reads & HOST)
        if not current_policy().objection(row) and all(c(selection.problem) for c in of_the_host):
            return ""
    return "no vector row can run here, under this policy"
