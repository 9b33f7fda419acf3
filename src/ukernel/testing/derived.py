"""The cases for one implementation: its own, its operator's, and those that its selector suggests.

A selector may ask for a dtype, a number of axes or a parameter that none of the operator's cases
has. The kit then changes the cases that there are, and keeps those that reach something new.
"""

import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import TypeAlias, TypeVar

import numpy as np

from ukernel.core import dtypes
from ukernel.core.errors import ValidationError
from ukernel.core.problem import Problem
from ukernel.core.tensor_info import TensorInfo
from ukernel.registry.cases import Case, Resizable
from ukernel.registry.implementations import Implementation
from ukernel.registry.selectable import is_our_own
from ukernel.selectors.base import DTYPE, RANK
from ukernel.testing.lengths import could_match
from ukernel.testing.samples import (
    AnyOperator,
    Place,
    as_case,
    described,
    dtype_label,
    problem_of,
    replaced,
    reshaped,
    sample_chains,
    settings_of,
)

#: The dtypes of a problem's operands, such as `("float32", "qint8")`.
Kind: TypeAlias = tuple[str, ...]

_Change: TypeAlias = Callable[[Case], Case]
_Value = TypeVar("_Value")


def cases_for(
    operator: AnyOperator, implementation: Implementation, cases: Sequence[Case], derives: bool
) -> list[Case]:
    """The cases that the implementation might take; and if it `derives`, changed ones too."""
    given = [*map(as_case, implementation.cases), *cases]
    found = [case for case in given if could_match(implementation, problem_of(operator, case))]
    if not derives:
        return found
    named_ranks = implementation.when.named(RANK)
    parameter_tests = [leaf for leaf in implementation.when.asking() if leaf.values]

    def reached_by(case: Case, problem: Problem) -> set[object]:
        """What a case reaches: its dtypes, and the ranks and values that the selector names.

        Each counts a second time if the case's sizes can vary, since that is worth more.
        """
        reached: set[object] = {kind_of(problem, with_outputs=operator.elementwise)}
        reached |= {(k, x.ndim) for k, x in enumerate(problem.inputs) if x.ndim in named_ranks}
        reached |= {test for test in parameter_tests if test(problem)}
        if isinstance(case, Resizable) or problem.size is None or operator.elementwise:
            reached |= {("at any size", each) for each in reached}
        return reached

    covered = {each for case in found for each in reached_by(case, problem_of(operator, case))}
    forms = _one_of_each_form(operator, given)
    for params, case in itertools.product(settings_of([implementation]), forms):
        for changes in itertools.product(*_possible_changes(operator, implementation, case)):
            change = functools.partial(_apply_all, [*changes, functools.partial(_with, params)])
            try:
                problem = problem_of(operator, change(case))
            except (ValidationError, TypeError):
                continue
            reached = reached_by(case, problem)
            if not reached <= covered and could_match(implementation, problem):
                covered |= reached
                found.append(_changed(case, change))
    return found


def kind_of(problem: Problem, with_outputs: bool = False) -> Kind:
    """The dtypes of the inputs; and of the outputs too, if asked or if there are no inputs."""
    infos = problem.operands if with_outputs else problem.inputs or problem.outputs
    return tuple(map(dtype_label, infos))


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


def _possible_changes(
    operator: AnyOperator, implementation: Implementation, case: Case
) -> list[list[_Change]]:
    """Three lists to pick from: the inputs' dtypes, their numbers of axes, and the output's dtype.

    The first change in each list leaves the case as it is.
    """
    selector = implementation.when
    count = min(len(described(operator, case)), 2)  # the first input, and the others
    input_dtypes = itertools.product(_dtypes_to_try(operator, implementation), repeat=count)
    ranks = itertools.product([None, *selector.named(RANK)], repeat=count)
    wanted_outputs = [leaf.wanted for leaf in selector.asking() if leaf.operand == "out"]
    can_set_the_output = "dtype" in (operator.argument_names or ()) and len(wanted_outputs) == 1
    output_dtypes = [{"dtype": name} for name in wanted_outputs[0]] if can_set_the_output else []
    return [
        [functools.partial(_each, operator, _retyped, pair) for pair in [(None,), *input_dtypes]],
        [functools.partial(_each, operator, _with_rank, pair) for pair in ranks],
        [functools.partial(_with, params) for params in [{}, *output_dtypes]],
    ]


def _dtypes_to_try(operator: AnyOperator, implementation: Implementation) -> Sequence[str]:
    """Those that the selector names; or for one of ukernel's operators, all that it may admit.

    A library's own cases may leave out dtypes that its function was never meant for.
    """
    selector = implementation.when
    named = selector.named(DTYPE)
    negated = {*selector.leaves()} - {*selector.asking()}
    admits_others = not named or any(leaf.wanted for leaf in negated)
    if admits_others and is_our_own(operator) and sample_chains().samples_for(operator) is None:
        return dtypes.available(dtypes.ALL)
    return dtypes.available(named)


def _each(
    operator: AnyOperator,
    change: Callable[[TensorInfo, _Value], TensorInfo],
    values: Sequence[_Value | None],
    case: Case,
) -> Case:
    """Change the first described input by the first value, and the others by the last."""
    changed: dict[Place, object] = {}
    for number, (place, info) in enumerate(described(operator, case).items()):
        value = values[0] if number == 0 else values[-1]
        changed[place] = info if value is None else change(info, value)
    return replaced(case, changed)


def _retyped(info: TensorInfo, name: str) -> TensorInfo:
    return info if info.quant else TensorInfo(info.shape, name, contiguous=info.contiguous)


def _with_rank(info: TensorInfo, ndim: int) -> TensorInfo:
    """The description with leading axes added or dropped."""
    new_length = None if None in info.shape else 2
    shape = [new_length] * ndim + [*info.shape]
    return reshaped(info, shape[len(shape) - ndim :])


def _with(params: Mapping[str, object], case: Case) -> Case:
    return Case(*case.inputs, **{**case.keywords, **params})


def _apply_all(changes: Sequence[_Change], case: Case) -> Case:
    for change in changes:
        case = change(case)
    return case


def _changed(case: Case, change: _Change) -> Case:
    """The changed case, which is still resizable if it was."""
    if not isinstance(case, Resizable):
        return change(case)
    return Resizable(lambda **sizes: change(case.make(**sizes)), **case.sizes)
