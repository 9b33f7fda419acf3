"""Registering a plan of routines, as one implementation for each target."""

from collections.abc import Callable, Collection, Hashable
from dataclasses import dataclass
from typing import Any

from ukernel.codegen.jit import Program
from ukernel.codegen.targets import Target
from ukernel.core.problem import Problem
from ukernel.core.strided import Strided
from ukernel.planning.launch import Launch, LazyProgram
from ukernel.registry.implementations import Registry
from ukernel.runtime.cores import Cores
from ukernel.runtime.prepared import Planned
from ukernel.selectors import Selector
from ukernel.vector.formula import Formula
from ukernel.vector.planner import Planner
from ukernel.vector.registration import for_each_target, reusable

Plan = Callable[..., None]

_SAMPLE_SIZE = 100  # for an open size, where only the code is wanted


@dataclass(frozen=True)
class PlannedKernel:
    """The `prepare` of an implementation whose own `prepare(problem, target)` returns a plan."""

    target: Target
    prepare: Callable[[Any, Target], Plan]
    cores: Cores | None
    axes: tuple[int, ...] | None
    in_place: bool

    def __call__(self, problem: Problem) -> Planned:
        plan = self.prepare(problem, self.target)
        used: dict[Hashable, LazyProgram] = {}

        def traced(launch: Launch, *arrays: Strided) -> None:
            plan(Planner(launch, self.target), *arrays)
            used.update(launch.recipes.items())

        def assembly() -> str:
            programs = [each.built() for each in used.values()] or self.programs(problem)
            return "\n".join(program.assembly() for program in programs)

        return Planned(traced, self.axes, self.in_place, assembly)

    def body_to_inline(self, problem: Problem) -> Formula | None:
        """The formula of a row-wise kernel, for a fused function to inline. Others have none."""
        if self.cores is None or not self.cores.is_rowwise:
            return None
        return getattr(self.prepare(problem, self.target), "formula", None)

    def programs(self, problem: Problem) -> list[Program]:
        """The code for a problem in C order, whether or not this CPU can run it."""
        arrays = [
            Strided.packed(0, [_SAMPLE_SIZE if n is None else n for n in info.shape], info.dtype)
            for info in problem.operands
        ]
        launch, count = Launch(), len(problem.inputs)
        launch.window = [(0, size) for size in arrays[count].shape]
        if self.cores is not None:
            arrays = self.cores.arrange(arrays[:count], arrays[count:], problem.params)
            problem = self.cores.as_prepared(problem)
        self.prepare(problem, self.target)(Planner(launch, self.target), *arrays)
        return launch.programs()


def add_plans(
    registry: Registry,
    operator: Any,
    name: str,
    when: Selector,
    prepare: Callable[[Any, Target], Plan],
    *,
    capabilities: Collection[str] = (),
    axes: tuple[int, ...] | None = None,
    in_place: bool = False,
    **options: Any,
) -> None:
    """Add the implementation `<target>_<name>` for each target.

    `prepare(problem, target)` returns its plan. A target that extends another is included if the
    plan uses all of its `capabilities`. An operator with no signature is cut into windows only
    along `axes`. With `in_place`, an output may be an input. `options` go to `registry.add`.
    """
    cores, options = getattr(operator, "cores", None), reusable(options)

    def add(registry: Registry, target: Target, can_run: Selector) -> None:
        kernel = PlannedKernel(target, prepare, cores, axes, in_place)
        full_name = f"{target.name}_{name}"
        registry.add(operator, full_name, when=when & can_run, prepare=kernel, **options)

    for_each_target(registry, capabilities, add)
