"""What `explain` adds for a fused function: which steps share a loop, and why others do not."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, cast

from ukernel.core.cpu import Cpu
from ukernel.fusion.arrays.programs import Program, Programs
from ukernel.fusion.arrays.sourceless import Unguarded
from ukernel.fusion.graph.chain import Step
from ukernel.fusion.graph.steps import OperatorCall
from ukernel.fusion.lowering.operators import STEPWISE
from ukernel.fusion.lowering.problem import HAS_BODIES, ONE_BYTE_IN, ChainProblem
from ukernel.fusion.lowering.stages import by_single_axes, stages
from ukernel.registry.implementations import REFERENCE, Implementation
from ukernel.registry.policy import current_policy, under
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


class Loop(NamedTuple):
    """One graph that settled: its row, its number of steps, and the loops that they took."""

    row: str
    steps: int
    stages: int


class Exit(NamedTuple):
    """A place where the function left the graph."""

    line: str
    reason: str


@dataclass(frozen=True, slots=True)
class ChainExplanation(Explanation):
    """Every row's verdict on the function's largest graph; then every step's, loop by loop."""

    steps: tuple[StepVerdict, ...] = ()
    loops: tuple[Loop, ...] = ()
    exits: tuple[Exit, ...] = ()
    note: str = ""

    def __str__(self) -> str:
        width = max((len(f"{step.name} -> {step.dtype}") for step in self.steps), default=0)
        lines, numbered = [Explanation.__str__(self) or self.problem], enumerate(self.steps, 1)
        for loop in self.loops:
            lines.append(f"steps, on {loop.row}, in {loop.stages} loop{'s' * (loop.stages != 1)}:")
            lines += [
                f"  {number:3}  {'alone' if step.reason else 'fused'}  "
                f"{f'{step.name} -> {step.dtype}':{width}}  {step.line}  "
                f"{step.reason or step.passed_over}".rstrip()
                for number, step in itertools.islice(numbered, loop.steps)
            ]
        lines += ["it leaves the graph at:"] * bool(self.exits)
        lines += [f"  {each.line}  {each.reason}" for each in self.exits]
        return "\n".join([*lines, *[self.note] * bool(self.note)])


class Explaining(Unguarded):
    """A call, guarded or not, that keeps an explanation of each graph that it runs."""

    def __init__(self, name: str, pin: str | None, home: Any, cpu: Cpu | None) -> None:
        super().__init__(Programs(name), 0, pin, home)
        self.exits, self._cpu = {}, cpu
        self._graphs: dict[object, ChainExplanation] = {}

    def run(self, program: Program, inputs: Sequence[Any], out: Any) -> Any:
        if program not in self._graphs and any(x.ndim for x in inputs):
            selection = program.operator._select(inputs, out, self.pin, {}, self._cpu)
            self._graphs[program] = with_steps(selection, program.operator.implementations())
        with under(current_policy().with_reference()):
            return program.operator(*inputs, out=out)

    def explanation(self, why_plain: str) -> ChainExplanation:
        """Of the call so far."""
        graphs = list({(x.steps, x.loops): x for x in self._graphs.values()}.values())
        main = max(graphs, key=lambda x: (x.chosen is None, len(x.steps)), default=None)
        gains = any(
            step.name not in ("astype", "fill") and not step.reason
            for x in graphs
            for step in x.steps
        )
        note = "" if gains else "fusing it gains nothing: no step on whole arrays is in a loop"
        return replace(
            main or ChainExplanation(self.programs.name, REFERENCE),
            steps=tuple(step for x in graphs for step in x.steps),
            loops=tuple(loop for x in graphs for loop in x.loops),
            exits=tuple(Exit(str(line), reason) for line, reason in self.exits or ()),
            note=f"the plain function runs, and gains nothing, because {why_plain}"
            if why_plain
            else note,
        )


def with_steps(selection: Selection, rows: Sequence[Implementation]) -> ChainExplanation:
    """A selection's explanation. `rows` are all that it had to choose from."""
    problem, of_rows = (
        cast(ChainProblem, selection.problem),
        selection.explanation(TABLE.left_out()),
    )
    otherwise, is_a_table = (
        _why_nothing_is_fused(selection, rows),
        _is_a_table(selection.implementation),
    )
    steps = tuple(
        StepVerdict(
            step.action.name,
            step.info.dtype_name,
            str(step.line),
            formula if isinstance(formula, str) and not is_a_table else otherwise,
            _passed_over(problem, step),
        )
        for step, formula in zip(problem.chain.steps, problem.formulas, strict=True)
        if step.action.cost
    )
    shapes = [[100 if n is None else n for n in x.shape] for x in problem.fed or problem.inputs]
    chain = by_single_axes(problem.chain, problem.chain.shapes(map(tuple, shapes)))
    loop = Loop(
        str(of_rows.chosen), len(steps), len(stages(chain, chain.shapes(map(tuple, shapes))))
    )
    return ChainExplanation(
        of_rows.problem,
        of_rows.chosen,
        of_rows.verdicts,
        of_rows.reason,
        of_rows.measured,
        steps,
        (loop,),
    )


def _passed_over(problem: ChainProblem, step: Step) -> str:
    if not isinstance(step.action, OperatorCall):
        return ""
    loan = step.action.loan(step.action.inputs, step.action.output, problem.cpu)
    names = [row.name for row in loan.passed_over if loan.formula]
    return f"passed over {', '.join(names)}, which has no vector body" if names else ""


def _is_a_table(row: Implementation | None) -> bool:
    return row is not None and ONE_BYTE_IN in row.conditions


def _why_nothing_is_fused(selection: Selection, rows: Sequence[Implementation]) -> str:
    """Empty if the steps that have a vector body are."""
    chosen = selection.implementation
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
