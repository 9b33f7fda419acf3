"""Which implementation an operator gets for each dtype of input."""

import dataclasses
from collections import defaultdict
from collections.abc import Iterator
from typing import NotRequired, TypedDict

from ukernel.core import dtypes
from ukernel.core.cpu import Cpu
from ukernel.core.errors import ValidationError
from ukernel.core.problem import Problem
from ukernel.registry.cases import Case
from ukernel.registry.policy import Policy
from ukernel.registry.selectable import is_our_own
from ukernel.registry.selection import Selection
from ukernel.testing.samples import (
    AnyOperator,
    cases_of,
    described,
    first_dtype,
    of_size,
    problem_of,
    replaced,
)


class ChoiceFacts(TypedDict):
    """What most problems of one dtype get. Both names are `None` if the policy leaves nothing."""

    kernel: str | None
    backend: str | None
    #: The times that decided the choice, if the profile did.
    measured: NotRequired[str]
    #: The other implementations that serve this dtype, each with a problem that gets it.
    others: NotRequired[dict[str, str]]


def choices_of(operator: AnyOperator, policy: Policy, cpu: Cpu | None) -> dict[str, ChoiceFacts]:
    """The choice for each dtype that the operator takes, such as `float32` or `qint8`."""
    selections = defaultdict(list)
    for problem in _problems(operator, cpu):
        selections[first_dtype(problem)].append(operator.select(problem, policy))
    return {dtype: _usual_choice(selections[dtype]) for dtype in sorted(selections, key=_rank)}


def _problems(operator: AnyOperator, cpu: Cpu | None) -> Iterator[Problem]:
    """The operator's cases at a typical size; then, for a built-in one, the dtypes that they omit.

    A library's own cases may leave out dtypes that its function was never meant for.
    """
    cases = [of_size(operator, case) for case in cases_of(operator)]
    problems = [problem_of(operator, case, cpu) for case in cases]
    yield from problems
    if not cases or not is_our_own(operator):
        return
    covered = set(map(first_dtype, problems))
    for name in dtypes.available(dtypes.ALL):
        if name in covered:
            continue
        try:
            problem = problem_of(operator, _retyped(operator, cases[0], name), cpu)
        except ValidationError:
            continue
        if first_dtype(problem) == name:
            yield problem


def _retyped(operator: AnyOperator, case: Case, dtype: str) -> Case:
    """The case with every input in this dtype, and no quantization."""
    inputs = {
        place: dataclasses.replace(info, dtype=dtypes.resolve(dtype), quant=None)
        for place, info in described(operator, case).items()
    }
    return replaced(case, inputs)


def _rank(dtype: str) -> int:
    """A dtype's place in the report: the plain ones in their usual order, and then the rest."""
    return dtypes.ALL.index(dtype) if dtype in dtypes.ALL else len(dtypes.ALL)


def _is_of_one_dtype(selection: Selection) -> bool:
    return len({info.dtype_name for info in selection.problem.inputs}) <= 1


def _usual_choice(selections: list[Selection]) -> ChoiceFacts:
    """The choice for the most problems. Those that mix dtypes count only to break a tie."""
    by_name = defaultdict(list)
    for selection in selections:
        chosen = selection.implementation
        by_name[chosen.name if chosen else None].append(selection)
    usual = max(
        by_name, key=lambda name: (sum(map(_is_of_one_dtype, by_name[name])), len(by_name[name]))
    )
    example = by_name.pop(usual)[0]
    backend = example.implementation.backend if example.implementation else None
    choice: ChoiceFacts = {"kernel": usual, "backend": backend}
    if example.figures:
        choice["measured"] = example.figures
    if by_name:
        choice["others"] = {
            name or "none": str(found[0].problem) for name, found in by_name.items()
        }
    return choice
