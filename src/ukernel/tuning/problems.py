"""Which problems are worth timing, and at what sizes."""

import itertools
import json
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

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
    is_valid,
    of_size,
    open_dimensions,
    problem_of,
    replaced,
    reshaped,
)

SMALLEST, LARGEST = 16, 1 << 22
_LARGEST_IF_HUNGRY = 1 << 12
_FURTHEST_THRESHOLD = 1 << 24
_STEP = 4
_RANKS = 1, 2, 3, 4
_NOT_INDICES = (*FLOATS, *BYTES)  # so any values will do in their place


def selection_by(operator: AnyOperator, problem: Problem, evidence: Evidence | None) -> Selection:
    """The selection with this evidence in place of the profile's."""
    policy = current_policy()
    return Selection(
        problem, operator.implementations(policy), policy, None, operator.new, evidence
    )


def contenders(operator: AnyOperator, problem: Problem) -> list[Implementation]:
    """The rows between which a measurement may choose."""
    return selection_by(operator, problem, None).contenders(operator.implementations())


def thresholds(operator: AnyOperator, case: Case) -> list[int]:
    """The sizes at which a row starts or stops matching, or being preferred."""
    problem = problem_of(operator, case)
    implementations = [
        implementation
        for implementation in operator.implementations()
        if could_match(implementation, problem)
    ]
    selectors = [
        each
        for implementation in implementations
        for each in (implementation.when, implementation.prefer)
        if each is not None
    ]
    return sorted({size for selector in selectors for size in selector.sizes if size})


def steps(smallest: int, largest: int) -> list[int]:
    """Sizes from one to the other, each a few times the last."""
    growing = (smallest * _STEP**power for power in itertools.count())
    return [*itertools.takewhile(lambda size: size < largest, growing), largest]


def usual_sizes(operator: AnyOperator, case: Case) -> list[int]:
    """From a few elements to more than the caches hold, and both sides of each threshold."""
    is_limited = bool(open_dimensions(operator, case)) and is_hungry(operator, case)
    largest = LARGEST if _has_outsiders(operator, problem_of(operator, case)) else LARGEST // _STEP
    largest = _LARGEST_IF_HUNGRY if is_limited else largest
    edges = _edges(operator, case, largest if is_limited else _FURTHEST_THRESHOLD)
    return sorted({*steps(SMALLEST, largest), *edges})


def at_sizes(operator: AnyOperator, case: Case, sizes: Iterable[int]) -> dict[int, Case]:
    """The case at about each size, by its true size. One that leaves nothing open has just one."""
    found = {}
    for size in sizes:
        if not is_valid(operator, sized := of_size(operator, case, size)):
            continue
        if (given := problem_of(operator, sized).size or 0) > 2 * size:  # it has fixed axes too
            smaller = of_size(operator, case, max(size * size // given, 1))
            sized = smaller if is_valid(operator, smaller) else sized
        found[problem_of(operator, sized).size or 0] = sized
    return dict(sorted(found.items()))


def given_cases(operator: AnyOperator, given: Iterable[Any]) -> list[Case]:
    """The user's cases. Each must be one that a profile can describe."""
    if not isinstance(given, Iterable) or hasattr(given, "shape"):
        raise ValidationError("cases takes a list, such as [uk.Case(x)]")
    cases = cases_of(operator, given)
    for case in cases:
        if reason := problem_of(operator, case).not_plain:
            raise ValidationError(f"{operator.name}: only plain arrays can be tuned for; {reason}")
    return cases


def has_a_choice(operator: AnyOperator, case: Case) -> bool:
    """Whether two rows contend for the case at some size."""
    return any(len(implementations) > 1 for implementations in _fields(operator, case))


def own_cases(operator: AnyOperator, every_dtype: bool) -> list[Case]:
    """One case of each kind for which a backend's or a program's row contends.

    Built-in rows seldom upset their own order, and have thousands of cases. So where they are
    alone, one case stands for each dtype, or only for float32.
    """
    chosen: dict[object, Case] = {}
    cases = _open_ones_first(operator, cases_of(operator))
    if not isinstance(operator, Dispatched):
        vary = _broadcasting if operator.elementwise else _in_other_ranks
        contested = [case for case in cases if _has_outsiders(operator, problem_of(operator, case))]
        cases += [each for case in contested for each in vary(operator, case)]
    for case in cases:
        problem = problem_of(operator, case)
        if problem.not_plain:
            continue
        outline = outline_of_problem(problem, operator.elementwise)
        dtype = problem.operands[0].dtype_name, bool(problem.operands[0].quant)
        kind: object = dtype
        if _has_outsiders(operator, problem):
            whole = json.dumps(outline, sort_keys=True)
            kind = whole if problem.size is None or whole in chosen else (whole, problem.size)
        elif not every_dtype and dtype != ("float32", False):
            continue
        if kind not in chosen and has_a_choice(operator, case):
            chosen[kind] = case
    return list(chosen.values())


def _has_outsiders(operator: AnyOperator, problem: Problem) -> bool:
    return any(
        not is_built_in(implementation) and could_match(implementation, problem)
        for implementation in operator.implementations()
    )


def _fields(operator: AnyOperator, case: Case) -> Iterator[list[Implementation]]:
    sizes = [SMALLEST, LARGEST, *_edges(operator, case, _FURTHEST_THRESHOLD)]
    for sized in at_sizes(operator, case, sizes).values():
        yield contenders(operator, problem_of(operator, sized))


def _edges(operator: AnyOperator, case: Case, largest: int) -> list[int]:
    within = [size for size in thresholds(operator, case) if 1 < size <= largest]
    return [size - below for size in within for below in (1, 0)]


def _broadcasting(operator: AnyOperator, case: Case) -> Iterator[Case]:
    """An elementwise case of two inputs, with a scalar and with one row as the second."""
    infos = described(operator, case)
    if infos.keys() == {0, 1} and case.out is None:
        for first, second in ([None], []), ([None, None], [None]):
            shapes: dict[Place, Any] = {0: reshaped(infos[0], first), 1: reshaped(infos[1], second)}
            if is_valid(operator, candidate := replaced(case, shapes)):
                yield candidate


def _in_other_ranks(operator: AnyOperator, case: Case) -> Iterator[Case]:
    """The case with more or fewer axes in its first input, if all their sizes are open."""
    first = described(operator, case).get(0)
    if first and set(first.shape) == {None} and not (first.quant or case.out):
        others = (replaced(case, {0: reshaped(first, [None] * rank)}) for rank in _RANKS)
        yield from (each for each in others if at_sizes(operator, each, [4096]))


def _open_ones_first(operator: AnyOperator, cases: Sequence[Case]) -> list[Case]:
    """A case's sizes were picked for testing, so they are opened where the operator allows."""

    def opened(case: Case) -> Case:
        infos = described(operator, case) | {
            place: TensorInfo.of(x)
            for place, x in enumerate(case.inputs)
            if isinstance(x, np.ndarray) and x.dtype.name in _NOT_INDICES
        }
        if isinstance(operator, Dispatched) or open_dimensions(operator, case) or 0 not in infos:
            return case
        wholly = {place: reshaped(info, [None] * info.ndim) for place, info in infos.items()}
        by_batch: dict[Place, Any] = {
            0: reshaped(infos[0], [None, *infos[0].shape[1:]][: infos[0].ndim])
        }
        candidates = (replaced(case, shapes) for shapes in (wholly, by_batch))
        return next(filter(can_vary, candidates), case)

    def can_vary(case: Case) -> bool:
        return is_valid(operator, case) and len(at_sizes(operator, case, [4096, LARGEST])) > 1

    return sorted(map(opened, cases), key=lambda case: not open_dimensions(operator, case))
