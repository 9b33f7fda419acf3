"""Finding an operator's vector body, to inline it in a fused function or a product's epilogue."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from ukernel.core.problem import Problem
from ukernel.registry.failures import BuildError, building, set_aside
from ukernel.registry.implementations import Implementation
from ukernel.registry.policy import current_policy
from ukernel.registry.selection import problem_for
from ukernel.vector.formula import Formula
from ukernel.vector.tracing import naming_the_line

_BodyOf = Callable[[Problem], Formula | None]


def formula_of(operator: Any, problem: Problem) -> Formula | None:
    """An elementwise operator's vector body for a problem, to be made part of another kernel.

    It is that of the first implementation that could be chosen and has one; or else `None`.
    """
    return body_to_inline(operator, problem).formula


class InlinedBody(NamedTuple):
    """A body, and the implementations that came before its own but have none."""

    formula: Formula | None
    passed_over: list[Implementation]


def body_to_inline(operator: Any, problem: Problem) -> InlinedBody:
    """The body of an elementwise or a row-wise operator. An installed one that fails is skipped."""
    passed_over: list[Implementation] = []
    for implementation in operator.inlinable(problem):
        try:
            formula = _body_of(operator, implementation, problem)
        except BuildError as failure:
            set_aside(failure)
            continue
        if formula is not None:
            return InlinedBody(formula, passed_over)
        passed_over.append(implementation)
    return InlinedBody(None, passed_over)


def _body_of(operator: Any, implementation: Implementation, problem: Problem) -> Formula | None:
    body_of: _BodyOf | None = getattr(implementation.prepare, "body_to_inline", None)
    if body_of is None:
        return None
    seen = operator.definition.as_prepared(problem_for(implementation, problem, operator.new))
    if not implementation.is_installed:
        return body_of(seen)
    with building(implementation, problem, "its vector body", is_inlined=True):
        if (formula := body_of(seen)) is None:
            return None
        # Once it is part of a larger kernel, a fault that LLVM finds cannot be traced back to it.
        if problem.cpu == current_policy().cpu():
            implementation.prepare(seen)
    blamed = _InstalledBody(formula.body, implementation, replace(problem, params={}))
    return type(formula)(blamed, **formula.arguments)


@dataclass(frozen=True)
class _InstalledBody:
    """A body that takes the blame if it fails inside another kernel, as on other lanes."""

    __wrapped__: Callable[..., object]
    implementation: Implementation
    problem: Problem = field(compare=False)

    def __call__(self, /, *vectors: object, **arguments: object) -> Any:
        with (
            building(self.implementation, self.problem, "its vector body", is_inlined=True),
            naming_the_line(self.__wrapped__),
        ):
            return self.__wrapped__(*vectors, **arguments)
