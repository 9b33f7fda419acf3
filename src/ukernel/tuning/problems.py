"""Which of an operator's problems are worth timing, and at what sizes.

For an elementwise operator, the tuner adds a scalar and a broadcast row as the second input. For
others it tries a first input of one to four axes. A case of fixed shapes is also grown and shrunk,
if the operator allows that. No default of a parameter is varied.

The sizes end at a million elements if only built-in implementations match, and at 4,096 if the
reference takes hundreds of bytes for each element.
"""

import itertools
import json
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from ukernel.core.dtypes import BYTES, FLOATS
from ukernel.core.errors import ValidationError
from ukernel.core.problem import Problem
from ukernel.core.tensor_info import TensorInfo
from ukernel.registry.cases import Case
from ukernel.registry.implementations import Implementation
from ukernel.registry.policy import current_policy
from ukernel.registry.profile.likeness import outline_of_problem
from ukernel.registry.profile.measurements import Evidence
from ukernel.registry.selection import Selection, is_built_in
from ukernel.runtime.dispatch.function import Dispatched
from ukernel.testing.lengths import could_match
from ukernel.testing.probing import is_hungry
from ukernel.testing.samples import (
    AnyOperator,
    Place,
    cases_of,
    described,
    dtype_label,
    is_valid,
    of_size,
    open_dimensions,
    problem_of,
    replaced,
    reshaped,
)

MIN_SIZE, MAX_SIZE = 16, 1 << 22
_MEDIUM_SIZE = 1 << 12  # as far as a reference that needs much memory is taken
_MAX_THRESHOLD = 1 << 24
_STEP = 4
_RANKS = 1, 2, 3, 4
_NOT_INDICES = (*FLOATS, *BYTES)  # so any values will do in place of a given array's


def selection_by(operator: AnyOperator, problem: Problem, evidence: Evidence | None) -> Selection:
    """The selection with this evidence in place of the profile's."""
    policy = current_policy()
    table = operator.implementations(policy)
    return Selection(problem, table, policy, None, operator.new, evidence)


def contenders(operator: AnyOperator, problem: Problem) -> list[Implementation]:
    """The implementations that a measurement may choose between. An opt-in one must be enabled."""
    return selection_by(operator, problem, None).contenders(operator.implementations())


def thresholds(operator: AnyOperator, case: Case) -> list[int]:
    """The sizes at which an implementation starts or stops matching, or being preferred."""
    problem = problem_of(operator, case)
    possible = [each for each in operator.implementations() if could_match(each, problem)]
    selectors = [x for each in possible for x in (each.when, each.prefer) if x is not None]
    return sorted({size for selector in selectors for size in selector.sizes if size})


def steps(smallest: int, largest: int) -> list[int]:
    """Sizes from one to the other, each a few times the last."""
    growing = (smallest * _STEP**power for power in itertools.count())
    return [*itertools.takewhile(lambda size: size < largest, growing), largest]


def usual_sizes(operator: AnyOperator, case: Case) -> list[int]:
    """From a few elements to more than the caches hold, and both sides of each threshold."""
    if open_dimensions(operator, case) and is_hungry(operator, case):
        largest = max_threshold = _MEDIUM_SIZE
    elif _has_outsiders(operator, problem_of(operator, case)):
        largest, max_threshold = MAX_SIZE, _MAX_THRESHOLD
    else:
        largest, max_threshold = MAX_SIZE // _STEP, _MAX_THRESHOLD
    return sorted({*steps(MIN_SIZE, largest), *_around_thresholds(operator, case, max_threshold)})


def at_sizes(operator: AnyOperator, case: Case, sizes: Iterable[int]) -> dict[int, Case]:
    """The case at about each size, by its true size. One that leaves nothing open has just one."""
    found = {}
    for size in sizes:
        sized = of_size(operator, case, size)
        if not is_valid(operator, sized):
            continue
        true_size = problem_of(operator, sized).size or 0
        if true_size > 2 * size:  # it has fixed axes too, so the open ones must be shorter
            smaller = of_size(operator, case, max(size * size // true_size, 1))
            sized = smaller if is_valid(operator, smaller) else sized
        found[problem_of(operator, sized).size or 0] = sized
    return dict(sorted(found.items()))


def given_cases(operator: AnyOperator, given: Iterable[object]) -> list[Case]:
    """The user's cases. Each must be one that a profile can describe."""
    if not isinstance(given, Iterable) or hasattr(given, "shape"):
        raise ValidationError("cases takes a list, such as [uk.Case(x)]")
    cases = cases_of(operator, given)
    for case in cases:
        if reason := problem_of(operator, case).not_plain:
            raise ValidationError(f"{operator.name}: only plain arrays can be tuned for; {reason}")
    return cases


def has_a_choice(operator: AnyOperator, case: Case) -> bool:
    """Whether two implementations contend for the case at some size."""
    sizes = [MIN_SIZE, MAX_SIZE, *_around_thresholds(operator, case, _MAX_THRESHOLD)]
    problems = (problem_of(operator, each) for each in at_sizes(operator, case, sizes).values())
    return any(len(contenders(operator, problem)) > 1 for problem in problems)


def own_cases(operator: AnyOperator, every_dtype: bool) -> list[Case]:
    """One case of each kind for which a backend's or a program's implementation contends.

    Built-in implementations seldom upset their own order, and have thousands of cases. So where
    they are alone, one case stands for each dtype, or only for float32.
    """
    cases = _open_ones_first(operator, cases_of(operator))
    if not isinstance(operator, Dispatched):
        vary = _broadcasting if operator.elementwise else _in_other_ranks
        contested = [case for case in cases if _has_outsiders(operator, problem_of(operator, case))]
        cases += [each for case in contested for each in vary(operator, case)]
    chosen: dict[object, Case] = {}
    for case in cases:
        problem = problem_of(operator, case)
        if problem.not_plain:
            continue
        kind: object = dtype_label(problem.operands[0])
        if _has_outsiders(operator, problem):
            kind = json.dumps(outline_of_problem(problem, operator.elementwise), sort_keys=True)
            if problem.size is not None and kind not in chosen:  # no open case stands for it
                kind = kind, problem.size
        elif not every_dtype and kind != "float32":
            continue
        if kind not in chosen and has_a_choice(operator, case):
            chosen[kind] = case
    return list(chosen.values())


def _has_outsiders(operator: AnyOperator, problem: Problem) -> bool:
    """Whether an implementation that is not ukernel's own might take a problem like this."""
    table = operator.implementations()
    return any(not is_built_in(each) and could_match(each, problem) for each in table)


def _around_thresholds(operator: AnyOperator, case: Case, largest: int) -> list[int]:
    within = [size for size in thresholds(operator, case) if 1 < size <= largest]
    return [each for size in within for each in (size - 1, size)]


def _broadcasting(operator: AnyOperator, case: Case) -> Iterator[Case]:
    """An elementwise case of two inputs, with a scalar and with one row as the second."""
    infos = described(operator, case)
    if infos.keys() == {0, 1} and case.out is None:
        for first, second in ([None], []), ([None, None], [None]):
            candidate = replaced(
                case, {0: reshaped(infos[0], first), 1: reshaped(infos[1], second)}
            )
            if is_valid(operator, candidate):
                yield candidate


def _in_other_ranks(operator: AnyOperator, case: Case) -> Iterator[Case]:
    """The case with more or fewer axes in its first input, if all their sizes are open."""
    first = described(operator, case).get(0)
    if first and set(first.shape) == {None} and not (first.quant or case.out):
        others = (replaced(case, {0: reshaped(first, [None] * rank)}) for rank in _RANKS)
        yield from (each for each in others if at_sizes(operator, each, [_MEDIUM_SIZE]))


def _open_ones_first(operator: AnyOperator, cases: Sequence[Case]) -> list[Case]:
    """A case's sizes were picked for testing, so they are opened where the operator allows."""
    opened = [_opened(operator, case) for case in cases]
    return sorted(opened, key=lambda case: not open_dimensions(operator, case))


def _opened(operator: AnyOperator, case: Case) -> Case:
    """The case with all its sizes open; or else with its first axis open; or else as it is."""
    infos = described(operator, case)
    for place, value in enumerate(case.inputs):
        if isinstance(value, np.ndarray) and value.dtype.name in _NOT_INDICES:
            infos[place] = TensorInfo.of(value)
    if isinstance(operator, Dispatched) or open_dimensions(operator, case) or 0 not in infos:
        return case
    first = infos[0]
    openings: list[dict[Place, TensorInfo]] = [
        {place: reshaped(info, [None] * info.ndim) for place, info in infos.items()},
        {0: reshaped(first, [None, *first.shape[1:]] if first.ndim else [])},
    ]
    for opening in openings:
        candidate = replaced(case, opening)
        if not is_valid(operator, candidate):
            continue
        if len(at_sizes(operator, candidate, [_MEDIUM_SIZE, MAX_SIZE])) > 1:
            return candidate
    return case
