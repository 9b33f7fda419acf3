"""The kernel of a configured function that is more than one chain on its own arguments.

It is one native plan if it can be. Otherwise, and for operands that the plan does not take,
Python makes the same calls one by one, with the same bits.
"""

import dataclasses
import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ukernel.codegen.targets import best_target
from ukernel.core.errors import BackendError, ValidationError
from ukernel.core.problem import Problem
from ukernel.core.strided import Strided
from ukernel.core.tensor_info import TensorInfo
from ukernel.core.tensors import untraced
from ukernel.core.window import Window
from ukernel.fusion.configured.arguments import Prologue
from ukernel.fusion.configured.calls import ArrayCall, KernelCall, PendingKernel, read
from ukernel.fusion.configured.memory import plan_steps
from ukernel.fusion.configured.schedule import Placed, Schedule
from ukernel.fusion.graph.steps import with_shape
from ukernel.interop.numbers import Numbers, data_beside
from ukernel.planning.launch import Launch
from ukernel.registry.cases import Accuracy
from ukernel.registry.implementations import Implementation
from ukernel.registry.policy import current_policy
from ukernel.registry.selection import Selection
from ukernel.runtime import checks, watching
from ukernel.runtime.compiler import compiler
from ukernel.runtime.definition import Definition
from ukernel.runtime.execution import Execution, Reduced, as_a_step
from ukernel.runtime.fast_path import Run
from ukernel.runtime.kernel import Kernel
from ukernel.runtime.prepared import Planned
from ukernel.runtime.runners import NotRecordable
from ukernel.runtime.tracing import Examples, SizeCoverage, sized
from ukernel.selectors import always

_log = logging.getLogger("ukernel")

_NOT_RECORDABLE = f"{NotRecordable.__name__}: "


@dataclass(frozen=True)
class Script:
    """All that a function does: its `prologue`, then a `last` call on the values that `feed` it.

    `arrays` has the positions of the arguments that are arrays which more than a kernel reads, and
    `numbers` the numbers that it was configured with. It is not native if it has an `obstacle`.
    """

    name: str
    arguments: tuple[TensorInfo, ...]
    arrays: tuple[int, ...]
    numbers: Mapping[int, Any]
    prologue: Prologue
    last: ArrayCall
    feed: tuple[int, ...]
    obstacle: str

    def selected(self) -> "Script":
        """The same, with every kernel configured; again, if that is to be for another CPU."""
        board, kernels = current_policy().board, dict[int, Any]()

        def selected(call: Any) -> Any:
            function = call.function if type(call) is ArrayCall else None
            if type(function) is PendingKernel:
                return dataclasses.replace(call, function=function.configured())
            if not board or type(function) is not KernelCall:
                return call
            if function.execution.problem.cpu == board:
                return call
            if (key := id(function.execution)) not in kernels:
                recipe: Any = function.execution.__reduce__()
                make, arguments = recipe
                kernels[key] = make(*arguments)
            again = KernelCall(kernels[key], function.conversions)
            return dataclasses.replace(call, function=again)

        calls = [(selected(call), operands) for call, operands in self.prologue.calls]
        prologue = dataclasses.replace(self.prologue, calls=calls)
        return dataclasses.replace(self, prologue=prologue, last=selected(self.last))

    def scheduled(self, schedule: Schedule, arrays: Sequence[Strided]) -> Sequence[Placed]:
        """Add its steps on these inputs, and on the outputs if they follow. Returns the outputs."""
        if self.obstacle:
            raise NotRecordable(self.obstacle)
        placed, count = list(map(Placed.at, arrays)), len(self.arguments)
        values: list[Any] = placed[:count]
        for function, operands in self.prologue.calls:
            given = [values[k] if type(k) is int else k[0] for k in operands]
            values.append(schedule.result_of(function, given))
        last = dataclasses.replace(self.last, keywords={"out": tuple(placed[count:]) or None})
        return checks.listed_outputs(schedule.result_of(last, [values[k] for k in self.feed]))


def kernel_for(script: Script) -> Kernel:
    """The kernel, which has the name of its last chain's implementation."""
    script, policy, native = script.selected(), current_policy(), compiler()
    last = script.last.function.execution
    chosen = last.tracer.site.implementation
    problem = Problem(script.name, script.arguments, last.problem.outputs, {}, policy.cpu())
    in_python = InPython(script, problem)
    if native is not None and (policy.board or native.can_record(len(problem.operands))):
        planned = PlannedExecution(in_python, chosen)
        if not policy.board:
            planned.precompile([script.numbers.get(k) for k in range(len(problem.inputs))], None)
        if policy.board or planned.is_native:
            return Kernel(chosen.name, chosen.backend, problem, planned)
        in_python.coverage = planned.coverage
        _log.debug("%s runs in Python: %s", problem, planned.coverage.obstacle)
    return Kernel(chosen.name, chosen.backend, problem, in_python)  # type: ignore[arg-type]


class InPython:
    """Takes the place of a kernel's `Execution`, and makes a script's calls one by one."""

    is_native = False

    def __init__(self, script: Script, problem: Problem) -> None:
        self.script, self.problem, self._last = script, problem, script.last.function
        self._last_uses = script.prologue.last_uses(script.feed)
        self.assembly = self._last.execution.assembly
        self.coverage = SizeCoverage(obstacle="the fast path cannot take it in this process")

    def __reduce__(self) -> Reduced:
        return kernel_for, (self.script,)

    def entry(self) -> Run:
        """See `Execution`."""
        return self.run

    @untraced
    def run(self, *values: object, out: object = None, window: Window | None = None) -> object:
        """See `Kernel`."""
        if (step := as_a_step(self.run, values, out, window)) is not None:
            return step
        return self._last(*self._fed(values), out=out, window=window)

    def window(self, *values: object) -> Window:
        """That of the last chain. The calls before it are made again for each part."""
        inputs = self._last.converted(self._fed(values)) if values else ()
        window: Window = self._last.execution.window(*inputs)
        return window

    def _fed(self, arguments: Sequence[object]) -> list[Any]:
        script, given = self.script, list(arguments)
        if len(given) != len(script.arguments):
            raise ValidationError(f"wanted {len(script.arguments)} inputs; given {len(given)}")
        for k in script.arrays:
            info, is_a_list = script.arguments[k], Numbers.of(given[k]) is not None
            given[k] = array = data_beside(info, given[k]) if is_a_list else read(given[k])
            checks.require(f"input {k}", info, array.dtype, array.shape)
        values = script.prologue.replayed(given, self._last_uses)
        return [values[k] for k in script.feed]


class PlannedExecution(Execution):
    """A script as one plan. It is traced only for every size, so Python takes any other call."""

    def __init__(self, in_python: InPython, last: Implementation) -> None:
        self._in_python, problem, policy = in_python, in_python.problem, current_policy()
        self._target = best_target(problem.cpu)
        planned = Planned(self._plan, assembly=in_python.assembly)
        name = last.operator, last.name, last.backend
        whole = Implementation(*name, always(), lambda problem: planned, any_size=True)
        selection = Selection(problem, [whole], policy, whole.name, {})
        scalars = in_python.script.last.function.execution.tracer.definition.scalars
        definition = Definition(self._infer, lambda problem: Accuracy(), scalars=scalars)
        label = watching.Label(selection, False)
        super().__init__(definition, selection, policy.threads, in_python.__reduce__(), label)

    def precompile(self, values: Sequence[object], out: object) -> None:
        """Trace the plan for every size. `values` has an example of each number."""
        examples: Any = values
        try:
            with self.tracer.site.tracing():
                coverage = self.tracer.record_every_size(Examples(examples))
        except BackendError as error:  # each step still has a kernel of its own
            coverage = SizeCoverage(obstacle=str(error))
        self.coverage = coverage._replace(obstacle=coverage.obstacle.removeprefix(_NOT_RECORDABLE))
        self._entry.add_permanent(*coverage.records)

    def run(self, *values: object, out: object = None, window: Window | None = None) -> object:
        """Run operands that the tapes do not take. See `Kernel`."""
        if (step := as_a_step(self.run, values, out, window)) is not None:
            return step
        return self._in_python.run(*values, out=out, window=window)

    def window(self, *values: object) -> Window:
        """See `InPython`."""
        return self._in_python.window(*values)

    def _infer(self, *inputs: TensorInfo) -> tuple[TensorInfo, ...]:
        if any(size is None for info in inputs for size in info.shape):
            return self.problem.outputs
        arrays = [Strided.packed(0, sized(info), info.dtype) for info in inputs]
        outputs = self._in_python.script.scheduled(Schedule(self._target), arrays)
        return tuple(map(with_shape, self.problem.outputs, (x.layout.shape for x in outputs)))

    def _plan(self, launch: Launch, *arrays: Strided) -> None:
        schedule = Schedule(self._target)
        self._in_python.script.scheduled(schedule, arrays)
        plan_steps(launch, schedule.steps)
