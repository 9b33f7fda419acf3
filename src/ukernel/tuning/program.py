"""Collecting the problems that a running program selects implementations for, to time them later.

Only a problem's description is kept: dtypes, shapes, layouts and parameters, weights included.
"""

import contextlib
import json
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from ukernel.core.errors import ValidationError
from ukernel.core.problem import Problem
from ukernel.core.tensor_info import TensorInfo
from ukernel.interop.calls import Call
from ukernel.registry.cases import Case
from ukernel.registry.policy import Policy, current_policy
from ukernel.registry.profile.likeness import outline_of_problem
from ukernel.registry.selectable import Selectable
from ukernel.runtime.dispatch.function import Dispatched
from ukernel.runtime.operator import Operator
from ukernel.testing.samples import AnyFunction, AnyOperator

# A parameter that changes with every call, such as a time, makes a new kind of problem each time.
_MAX_KINDS_KEPT = 1000


@dataclass
class _Seen:
    """The first problem of one kind, and the number of calls with problems of that kind."""

    problem: Problem
    calls: int = 0

    def weight(self) -> tuple[bool, int]:
        """For sorting by importance. A kernel for open sizes is there to be run again and again."""
        size = self.problem.size
        return size is None, self.calls * (size or 1)


class ProblemLog:
    """One case for each kind of problem that `note` is shown, by operator and policy.

    Problems are of one kind if a measurement of either would speak for the other.
    """

    def __init__(self) -> None:
        self._seen: dict[tuple[AnyOperator, Policy], dict[object, _Seen]] = defaultdict(dict)

    def note(self, operator: Selectable, problem: Problem) -> None:
        """Count one call, or one `configure`."""
        if problem.not_plain or not isinstance(operator, Operator | Dispatched):
            return
        # Sizes with the same number of bits are within a factor of two.
        sizes = problem.size, *operator.core_sizes(problem)
        magnitudes = tuple(None if size is None else size.bit_length() for size in sizes)
        outline = json.dumps(outline_of_problem(problem, operator.elementwise), sort_keys=True)
        kinds, kind = self._seen[operator, current_policy()], (outline, magnitudes)
        if kind not in kinds:
            if len(kinds) >= _MAX_KINDS_KEPT:
                return
            kinds[kind] = _Seen(problem)
        kinds[kind].calls += 1

    def cases(self) -> Iterator[tuple[AnyOperator, Policy, list[Case]]]:
        """Each operator's cases under each policy, with those that did the most work first."""
        for (operator, policy), kinds in list(self._seen.items()):
            cases = []
            for seen in sorted(kinds.values(), key=_Seen.weight, reverse=True):
                with contextlib.suppress(ValidationError):  # no data can be made up of its dtype
                    cases.append(_case_for(operator, seen.problem))
            yield operator, policy, cases


def _case_for(operator: AnyOperator, problem: Problem) -> Case:
    """The arguments that give this problem again."""
    if isinstance(operator, Dispatched) and isinstance(problem, Call):
        return _arguments_of(operator, problem)
    return Case(*problem.inputs, out=problem.outputs, **problem.params)


def _arguments_of(function: AnyFunction, call: Call) -> Case:
    """A call holds its arguments by name, with `*args` as `args[0]`, `args[1]` and so on."""
    values = dict(call.params)
    for each in call.inputs:
        values[each.name] = TensorInfo(each.shape, each.dtype, contiguous=each.contiguous)
    positional = []
    for name, parameter in function.python_signature.parameters.items():
        if parameter.kind is parameter.VAR_POSITIONAL:
            count = sum(key.startswith(f"{name}[") for key in values)
            positional += [values.pop(f"{name}[{place}]") for place in range(count)]
        elif parameter.kind in (parameter.POSITIONAL_ONLY, parameter.POSITIONAL_OR_KEYWORD):
            positional.append(values.pop(name))
    return Case(*positional, **{key.removeprefix("**"): value for key, value in values.items()})
