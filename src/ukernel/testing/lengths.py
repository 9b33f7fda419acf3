"""The sizes at which a case is tried or timed, and data to fill it with."""

import copy
import enum
import tracemalloc
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np

from ukernel.core import dtypes
from ukernel.core.dtypes import Array
from ukernel.core.errors import ValidationError
from ukernel.core.problem import Problem
from ukernel.registry.policy import current_policy, under
from ukernel.registry.rows import REFERENCE, Row
from ukernel.runtime.cases import Case
from ukernel.runtime.dispatch import Dispatched
from ukernel.runtime.samples import (
    AnyOperator,
    described,
    is_valid,
    of_size,
    open_dimensions,
    problem_of,
    replaced,
    sized,
)
from ukernel.selectors.base import ARRAYS
from ukernel.testing.memory import spaced_out
from ukernel.testing.values import extremes, ordinary

SHORT_LENGTHS = range(132)  # two of the widest vectors, and every tail
LONG_LENGTHS = (255, 256, 257, 1025, 4099, 70_001)  # where rows tend to change method
THRESHOLDS = [2**power + more for power in range(7, 23) for more in (0, 1)]

_SOME_LENGTHS = (0, 1, 2, 7, 8, 16, 17, 33, 63, 64, 131, 257)
_A_FEW_LENGTHS = (0, 1, 67)
_USUAL_LENGTHS = (19, 5, 3, 7, 2)  # unlike, so that two axes cannot be mixed up unnoticed
_MOST_ELEMENTS = 1 << 19
_PROBE_ELEMENTS = 1024
_MOST_BYTES_PER_ELEMENT = 300  # more than a few dozen temporaries take


def could_match(row: Row, problem: Problem) -> bool:
    """Whether the row might match this problem at another size or layout."""
    return all(part.reads & ARRAYS or part(problem) for part in row.conditions)


def usual_lengths(operator: AnyOperator, row: Row, case: Case) -> dict[str, int]:
    """A small length for each open dimension, but for the first if the row takes nothing small."""
    names = open_dimensions(operator, case)
    usual = {name: _USUAL_LENGTHS[k % len(_USUAL_LENGTHS)] for k, name in enumerate(names)}
    for larger in ({}, *({first: length} for first in names[:1] for length in THRESHOLDS)):
        candidate = sized(operator, case, (usual | larger).__getitem__)
        if is_valid(operator, candidate):
            problem = problem_of(operator, candidate)
            if (problem.size or 0) > 2 * THRESHOLDS[-1]:
                break
            if row.when(problem):
                return usual | larger
    return usual


class Effort(enum.Enum):
    """How many lengths each open dimension takes."""

    EVERY_LENGTH = enum.auto()  # for core dimensions, or else the first; the others take some
    SOME = enum.auto()
    A_FEW = enum.auto()


def in_many_sizes(
    operator: AnyOperator, case: Case, usual: dict[str, int], effort: Effort
) -> Iterator[tuple[Case, Problem]]:
    """The case with each of its open dimensions varied in turn, the others staying as is usual."""
    least = problem_of(operator, sized(operator, case, usual.__getitem__)).size or 0
    for place, name in enumerate(usual):
        lengths: list[int] = list(_A_FEW_LENGTHS if effort is Effort.A_FEW else _SOME_LENGTHS)
        if effort is Effort.EVERY_LENGTH and (place == 0 or name.isidentifier()):
            is_short = is_hungry(operator, case)
            lengths = [*SHORT_LENGTHS, *(n for n in LONG_LENGTHS if n < 1000 or not is_short)]
        if usual[name] > max(_USUAL_LENGTHS):  # the row takes nothing short, so try its tails here
            extras = [n for n in lengths if n in SHORT_LENGTHS] if least < 1 << 15 else [1, 19]
            lengths = [usual[name] + extra for extra in extras]
        for length in lengths:
            candidate = sized(operator, case, (usual | {name: length}).__getitem__)
            try:
                problem = problem_of(operator, candidate)
            except ValidationError:
                continue
            if length in SHORT_LENGTHS or (problem.size or 0) <= max(_MOST_ELEMENTS, 2 * least):
                yield candidate, problem


def for_timing(operator: AnyOperator, case: Case) -> Case:
    """The case at a typical size, or at one that the reference has the memory for."""
    if open_dimensions(operator, case) and is_hungry(operator, case):
        return of_size(operator, case, _PROBE_ELEMENTS)
    return of_size(operator, case)


def is_hungry(operator: AnyOperator, case: Case) -> bool:
    """Whether the reference's memory grows faster than its inputs, as for all pairs of points.

    No declaration says so for temporaries, or for a dispatched function's result. So it is run.
    """
    small = of_size(operator, case, _PROBE_ELEMENTS)
    data = filled(operator, small, np.random.default_rng(0))
    was_tracing = tracemalloc.is_tracing()
    try:
        with under(current_policy().with_reference()), warnings.catch_warnings(action="ignore"):
            call = _call_of_the_reference(operator, small, data)
            call()  # imports and caches are not to count
            tracemalloc.start()
            tracemalloc.reset_peak()
            before, _ = tracemalloc.get_traced_memory()
            call()
        _, peak = tracemalloc.get_traced_memory()
    except Exception:  # whoever runs the case will see that, and say so
        return False
    finally:
        if not was_tracing:
            tracemalloc.stop()
    elements = problem_of(operator, small).size or 0
    return peak - before > _MOST_BYTES_PER_ELEMENT * max(elements, _PROBE_ELEMENTS)


def filled(operator: AnyOperator, case: Case, random: np.random.Generator) -> Case:
    """A case of known sizes, with ordinary data in place of its descriptions."""
    infos: dict[Any, Any] = described(operator, case)
    data = {place: ordinary(random, info.dtype, info.shape) for place, info in infos.items()}
    return replaced(case, {k: x if infos[k].contiguous else spaced_out(x) for k, x in data.items()})


def with_awkward_values(array: Array) -> Iterator[Array]:
    """Copies with one element NaN, infinite, subnormal or at a limit; and one that is all ties."""
    name = dtypes.name_of(array.dtype)
    if not array.size or name not in (*dtypes.INTEGERS, *dtypes.FLOATS):
        return
    values: list[Any]
    if name in dtypes.INTEGERS:
        values, ties = list(dtypes.limits(name)), array % 3
    else:
        values, ties = [np.nan, np.inf, -np.inf, extremes(array.dtype)[0]], np.sign(array)
    for place, value in [*((array.size // 2, value) for value in values), (-1, values[0])]:
        changed = array.copy()
        changed.flat[place] = value
        yield changed
    yield np.asarray(ties, array.dtype)


def _call_of_the_reference(operator: AnyOperator, case: Case, data: Case) -> Any:
    if isinstance(operator, Dispatched):
        data = copy.deepcopy(data)
        return lambda: operator.pinned(REFERENCE)(*data.inputs, **data.keywords)
    kernel = operator.configure(*case.inputs, kernel=REFERENCE, **case.keywords)
    return lambda: kernel.run(*data.inputs[: len(kernel.problem.inputs)])
