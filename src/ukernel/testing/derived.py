"""Cases for one row: its own, its operator's, and those that its selector suggests.

A row may ask for a dtype, a number of axes or a parameter that none of the operator's cases has.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ukernel.core import dtypes
from ukernel.core.errors import ValidationError
from ukernel.core.problem import Problem
from ukernel.core.tensor_info import TensorInfo
from ukernel.registry.cases import Case, Resizable
from ukernel.registry.implementations import Implementation
from ukernel.registry.selectable import is_our_own
from ukernel.selectors.base import DTYPE, RANK
from ukernel.testing.chains import sample_chains
from ukernel.testing.lengths import could_match
from ukernel.testing.samples import (
    AnyOperator,
    as_case,
    described,
    problem_of,
    replaced,
    reshaped,
    settings_of,
)

Change = Callable[[Case], Case]


def cases_for(
    operator: AnyOperator, implementation: Implementation, cases: Sequence[Case], derives: bool
) -> list[Case]:
    """The cases that the row might take; and if it `derives`, changed ones that reach more."""
    given = [*map(as_case, implementation.cases), *cases]
    found = [case for case in given if could_match(implementation, problem_of(operator, case))]
    if not derives:
        return found
    settings, named_ranks = settings_of([implementation]), implementation.when.named(RANK)
    covered: set[object] = set()

    def facts(case: Case, problem: Problem) -> set[object]:
        """What is worth one more case. One whose sizes can vary counts for more than any other."""
        found: set[object] = {kind_of(problem, operator.elementwise)}
        found |= {(k, x.ndim) for k, x in enumerate(problem.inputs) if x.ndim in named_ranks}
        found |= {leaf for leaf in implementation.when.asking() if leaf.values and leaf(problem)}
        can_vary = isinstance(case, Resizable) or problem.size is None or operator.elementwise
        return found | {("at any size", fact) for fact in found if can_vary}

    for case in found:
        covered |= facts(case, problem_of(operator, case))
    for params, case in itertools.product(settings, _one_of_each_form(operator, given)):
        for changes in itertools.product(*_changes(operator, implementation, case)):
            change = functools.partial(_in_turn, [*changes, functools.partial(_with, params)])
            try:
                problem = problem_of(operator, change(case))
            except (ValidationError, TypeError):
                continue
            if not facts(case, problem) <= covered and could_match(implementation, problem):
                covered |= facts(case, problem)
                found.append(_changed(case, change))
    return found


def kind_of(problem: Problem, with_outputs: bool = False) -> tuple[str, ...]:
    """The inputs' dtypes, such as `float32` or `qint8`; or the outputs', if there are none."""
    infos = problem.operands if with_outputs else problem.inputs or problem.outputs
    return tuple("q" * bool(info.quant) + info.dtype_name for info in infos)


def _one_of_each_form(operator: AnyOperator, cases: Sequence[Case]) -> list[Case]:
    """Cases that differ only in what is about to be changed would give the same ones again."""
    forms: dict[object, Case] = {}
    for case in cases:
        problem = problem_of(operator, case)
        inputs = [(info.shape, info.quant and info.dtype) for info in problem.inputs]
        arrays = [x.dtype for x in problem.params.values() if isinstance(x, np.ndarray)]
        form = inputs, arrays, problem.params.get("axis"), list(map(type, case.inputs))
        forms.setdefault(repr(form) if problem.inputs else id(case), case)
    return list(forms.values())


def _changes(
    operator: AnyOperator, implementation: Implementation, case: Case
) -> list[list[Change]]:
    """Other dtypes for the inputs, other numbers of axes, and other dtypes for the output."""
    infos, named = described(operator, case), implementation.when.named(DTYPE)
    is_negated = any(
        leaf.wanted for leaf in {*implementation.when.leaves()} - {*implementation.when.asking()}
    )
    # A library's own cases may leave out dtypes that its function was never meant for.
    takes_any = is_our_own(operator) and sample_chains().samples_for(operator) is None
    names = dtypes.ALL if takes_any and (is_negated or not named) else named
    pairs = itertools.product(dtypes.available(names), repeat=min(len(infos), 2))
    ranks = itertools.product([None, *implementation.when.named(RANK)], repeat=min(len(infos), 2))
    outputs = [leaf.wanted for leaf in implementation.when.asking() if leaf.operand == "out"]
    has_dtype = "dtype" in (operator.argument_names or ()) and len(outputs) == 1
    results = [{"dtype": name} for name in outputs[0]] if has_dtype else []
    return [
        [functools.partial(_each, operator, _retyped, each) for each in [(None,), *pairs]],
        [functools.partial(_each, operator, _reranked, each) for each in ranks],
        [functools.partial(_with, params) for params in [{}, *results]],
    ]


def _each(
    operator: AnyOperator, change: Callable[..., TensorInfo], values: Sequence[Any], case: Case
) -> Case:
    """Change the first described input by the first value, and the others by the last."""
    changed = {}
    for number, (place, info) in enumerate(described(operator, case).items()):
        value = values[-1 if number else 0]
        changed[place] = info if value is None else change(info, value)
    return replaced(case, changed)


def _retyped(info: TensorInfo, name: str) -> TensorInfo:
    return info if info.quant else TensorInfo(info.shape, name, contiguous=info.contiguous)


def _reranked(info: TensorInfo, ndim: int) -> TensorInfo:
    """With leading axes added or dropped."""
    shape = [None if None in info.shape else 2] * ndim + [*info.shape]
    return reshaped(info, shape[len(shape) - ndim :])


def _with(params: dict[str, Any], case: Case) -> Case:
    return Case(*case.inputs, **case.keywords | params)


def _in_turn(changes: Sequence[Change], case: Case) -> Case:
    for change in changes:
        case = change(case)
    return case


def _changed(case: Case, change: Change) -> Case:
    if not isinstance(case, Resizable):
        return change(case)
    return Resizable(lambda **sizes: change(case.make(**sizes)), **case.sizes)
