"""How this backend adds its rows."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from ukernel import vector
from ukernel.codegen.jit import Program
from ukernel.codegen.targets import Target
from ukernel.core.problem import Problem
from ukernel.registry.rows import Named, Registry
from ukernel.runtime.loops import Windowed
from ukernel.selectors import Selector, dtype, quantized
from ukernel.vector.rows import targets

PRIORITY = -100


def add_rows(
    registry: Registry, operator: Any, *row: Any, any_size: bool = True, **more: Any
) -> None:
    """`vector.add_rows`. These rows keep up with their operators, so they take all that is new."""
    takes = getattr(operator, "new", ())
    vector.add_rows(
        registry, operator, *row, priority=PRIORITY, takes=takes, any_size=any_size, **more
    )


@functools.cache
def plain(name: str) -> Selector:
    """Inputs of this dtype that are not quantized."""
    return dtype(name) & ~quantized() if "int" in name else dtype(name)


@dataclass(frozen=True)
class RoutineRow:
    """The `prepare` of a generated row that is not elementwise.

    `build` makes its programs, and `bind` returns the row's `run` around them.
    """

    target: Target
    build: Callable[[Target, Problem], Sequence[Program]]
    bind: Callable[..., Callable[..., None]]
    axes: tuple[int, ...]
    cost: int = 1

    def __call__(self, problem: Problem) -> Windowed:
        programs = self.programs(problem)

        def assembly() -> str:
            return "\n".join(program.assembly() for program in programs)

        return Windowed(self.bind(problem, *programs), self.axes, assembly, cost=self.cost)

    def programs(self, problem: Problem) -> Sequence[Program]:
        """The code for a problem, whether or not this CPU can run it."""
        return self.build(self.target, problem)


def add_routine_rows(
    registry: Registry,
    operator: Named,
    name: str,
    when: Selector,
    *row: Any,
    prefer: Selector | None = None,
    **options: Any,
) -> None:
    """Add a `RoutineRow(target, *row, **options)` for each target."""
    for target, can_run in targets():
        registry.add(
            operator,
            f"{target.name}_{name}",
            when=when & can_run,
            prefer=prefer,
            takes=getattr(operator, "new", ()),
            prepare=RoutineRow(target, *row, **options),
            priority=PRIORITY,
        )
