"""What `explain` adds for a fused function: its loops, where it leaves them, and each step."""

import collections
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, cast

from ukernel.core.cpu import Cpu
from ukernel.fusion.arrays.materializing import Observer
from ukernel.fusion.arrays.programs import GraphProgram
from ukernel.fusion.errors import Line
from ukernel.fusion.graph.nodes import Computed
from ukernel.fusion.graph.steps import OperatorCall
from ukernel.fusion.lowering.axes import LARGE_SIZE, by_single_axes
from ukernel.fusion.lowering.operators import STEPWISE
from ukernel.fusion.lowering.problem import HAS_BODIES, ONE_BYTE_IN, ChainProblem
from ukernel.fusion.lowering.stages import stages
from ukernel.fusion.source.hooks import Sites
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


class FusedGraph(NamedTuple):
    """One graph: its implementation, its steps, the loops that they take, and how often it ran."""

    implementation: str
    steps: int
    stages: int
    lines: str
    runs: int = 1


class Exit(NamedTuple):
    """A place where the function left the graph, how often, and what to write in its place."""

    line: str
    reason: str
    count: int = 1  # type: ignore[assignment]
    advice: str = ""


@dataclass(frozen=True, slots=True)
class ChainExplanation(Explanation):
    """What a fused function does. The verdicts are those on its largest graph.

    `python_loops` says, for each `for` or `while` that did not stay in the tracer, what ran it.
    """

    steps: tuple[StepVerdict, ...] = ()
    loops: tuple[FusedGraph, ...] = ()
    exits: tuple[Exit, ...] = ()
    python_loops: tuple[str, ...] = ()
    note: str = ""

    def __str__(self) -> str:
        sections = {
            "fused loops:": list(map(_described, self.loops)),
            "its own loops:": list(self.python_loops),
            "it leaves the graph at:": [
                f"{x.line}{_times(x.count)}: {x.reason}"
                + (x.advice and f"\n    instead: {x.advice}")
                for x in self.exits
            ],
            "steps:": list(self._step_lines()),
        }
        lines = [self.note] if self.note else []
        for heading, entries in sections.items():
            lines += [heading, *(f"  {entry}" for entry in entries)] if entries else []
        return "\n".join(filter(None, [*lines, Explanation.__str__(self)])) or self.problem

    def _step_lines(self) -> Iterator[str]:
        names = [f"{step.name} -> {step.dtype}" for step in self.steps]
        width = max(map(len, names), default=0)
        numbered = enumerate(zip(names, self.steps, strict=True), 1)
        for graph in self.loops:
            if len(self.loops) > 1:
                yield f"of {graph.lines}:"
            for number, (name, step) in itertools.islice(numbered, graph.steps):
                how, remark = "alone" if step.reason else "fused", step.reason or step.passed_over
                yield f"{number:3}  {how}  {name:{width}}  {step.line}  {remark}".rstrip()


def _described(graph: FusedGraph) -> str:
    steps, loops = _counted(graph.steps, "step"), _counted(graph.stages, "loop")
    return f"{graph.lines}{_times(graph.runs)}: {steps} in {loops}, on {graph.implementation}"


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"


def _times(count: int) -> str:
    return "" if count == 1 else f", {count} times"


class Explainer(Observer):
    """Keeps an explanation of each graph that a call runs, as it would be selected on `cpu`."""

    budget = math.inf  # so that it shows what calls do once all has been compiled

    def __init__(self, name: str, cpu: Cpu | None) -> None:
        self._name, self._cpu = name, cpu
        self._graphs: dict[GraphProgram, ChainExplanation] = {}
        self._runs: collections.Counter[GraphProgram] = collections.Counter()
        self._exits: collections.Counter[tuple[Line, str, str]] = collections.Counter()
        self._python_loops: dict[tuple[Line, str], None] = {}

    def note_exit(self, reason: str, advice: str) -> None:
        self._exits[Line.current(), reason, advice] += 1

    def note_loop(self, outcome: str) -> None:
        self._python_loops[Line.current(), outcome] = None

    def note_function(self, path: str, sites: Sites) -> None:
        for (number, _), site in sites.items():
            if site.is_refused and not site.explain().startswith("compiled"):  # it gets no offer
                self._python_loops[Line(path, number), site.explain()] = None

    def run(self, program: GraphProgram, inputs: Sequence[Any], out: Any, pin: str | None) -> Any:
        operator = program.operator
        self._runs[program] += 1
        if program not in self._graphs:
            selection = operator._select(inputs, out, pin, {}, self._cpu)
            self._graphs[program] = with_steps(selection, operator.implementations())
        with under(current_policy().with_reference()):  # the explanation says if none can run
            return operator(*inputs, out=out)

    def explanation(self, note: str) -> ChainExplanation:
        """Of the call so far."""
        runs: collections.Counter[object] = collections.Counter()
        distinct = {}
        for program, each in self._graphs.items():  # a program is made anew if a number changes
            distinct[each.steps, each.loops] = each
            runs[each.steps, each.loops] += self._runs[program]
        main = max(distinct.values(), key=lambda x: (x.chosen is None, len(x.steps)), default=None)
        return replace(
            main or ChainExplanation(self._name, REFERENCE),
            steps=tuple(step for steps, _ in distinct for step in steps),
            loops=tuple(x._replace(runs=runs[key]) for key in distinct for x in key[1]),
            exits=tuple(
                Exit(str(line), reason, count, advice)
                for (line, reason, advice), count in self._exits.items()
            ),
            python_loops=tuple(
                f"{line}: {outcome}" for line, outcome in sorted(self._python_loops)
            ),
            note=note,
        )


def with_steps(selection: Selection, candidates: Sequence[Implementation]) -> ChainExplanation:
    """The explanation of a selection among these implementations, with a verdict on each step."""
    problem = cast(ChainProblem, selection.problem)
    general = selection.explanation(TABLE.left_out())
    otherwise = _why_nothing_is_fused(selection, candidates)
    is_a_table = _is_a_table(selection.implementation)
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
    inputs = problem.fed or problem.inputs
    shapes = [tuple(LARGE_SIZE if n is None else n for n in x.shape) for x in inputs]
    chain = by_single_axes(problem.chain, problem.chain.shapes(shapes))
    count = len(stages(chain, chain.shapes(shapes)))
    graph = FusedGraph(str(general.chosen), len(steps), count, _span_of(problem.chain.steps))
    fields = general.problem, general.chosen, general.verdicts, general.reason, general.measured
    return ChainExplanation(*fields, steps=steps, loops=(graph,))


def _span_of(steps: Sequence[Computed]) -> str:
    """The lines that some steps are on, within the file of the last."""
    lines = [step.line for step in steps if step.line.path]
    if not lines:
        return "a graph"
    first, last = (end(x for x in lines if x.path == lines[-1].path) for end in (min, max))
    return str(first) if first == last else f"{first} to {last.number}"


def _passed_over(problem: ChainProblem, step: Computed) -> str:
    action = step.action
    if not isinstance(action, OperatorCall):
        return ""
    body = action.inlined_body(action.inputs, action.output, problem.cpu)
    names = [each.name for each in body.passed_over if body.formula]
    return f"passed over {', '.join(names)}, which has no vector body" if names else ""


def _is_a_table(implementation: Implementation | None) -> bool:
    return implementation is not None and ONE_BYTE_IN in implementation.conditions


def _why_nothing_is_fused(selection: Selection, candidates: Sequence[Implementation]) -> str:
    """Empty if the steps that have a vector body are fused."""
    chosen = selection.implementation
    if chosen is None:
        return "no implementation can run"
    if HAS_BODIES in chosen.conditions or _is_a_table(chosen):
        return ""
    if chosen.name != STEPWISE:
        return f"the implementation is {chosen.name}"
    for each in (x for x in candidates if HAS_BODIES in x.conditions):
        of_the_host = (condition for condition in each.conditions if condition.reads & HOST)
        is_allowed = not current_policy().objection(each)
        if is_allowed and all(condition(selection.problem) for condition in of_the_host):
            return ""
    return "no vector implementation can run here, under this policy"
