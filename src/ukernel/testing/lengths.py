"""The sizes at which a case is tried or timed, and data to fill it with."""

import copy
import enum
import tracemalloc
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from ukernel.core import dtypes
from ukernel.core.dtypes import Array
from ukernel.core.errors import ValidationError
from ukernel.core.problem import Problem
from ukernel.registry.cases import Case, Resizable
from ukernel.registry.implementations import REFERENCE, Implementation
from ukernel.registry.policy import current_policy, under
from ukernel.runtime.dispatch.function import Dispatched
from ukernel.selectors.base import ARRAYS
from ukernel.testing.memory import spaced_out
from ukernel.testing.samples import (
    AnyOperator,
    described,
    is_valid,
    of_size,
    open_dimensions,
    problem_of,
    replaced,
    sized,
)
from ukernel.testing.values import extremes, ordinary

SHORT_LENGTHS = range(132)  # two of the widest vectors, and every tail
LONG_LENGTHS = (255, 256, 257, 1025, 4099, 70_001)  # where rows tend to change method
THRESHOLDS = [2**power + more for power in range(7, 23) for more in (0, 1)]

_ROUND = 64  # the widest tile; it suits a row that wants a multiple of its own
_USUAL_LENGTHS = (19, 5, 3, 7, 2)  # unlike, so that two axes cannot be mixed up unnoticed
_MOST_ELEMENTS = 1 << 19
_PROBE_ELEMENTS = 1024
_MOST_BYTES_PER_ELEMENT = 300  # more than a few dozen temporaries take


def could_match(implementation: Implementation, problem: Problem) -> bool:
    """Whether the row might match this problem at another size or layout."""
    return all(part.reads & ARRAYS or part(problem) for part in implementation.conditions)


def at_lengths(operator: AnyOperator, case: Case, lengths: Mapping[str, int]) -> Case | None:
    """The case with these lengths for the sizes that it lets vary; `None` if that is not valid."""
    try:
        if isinstance(case, Resizable):
            case = case.make(**lengths)
        else:
            case = sized(operator, case, lengths.__getitem__)
    except ValidationError:
        return None
    return case if is_valid(operator, case) else None


def usual_lengths(
    operator: AnyOperator, implementation: Implementation, case: Case
) -> dict[str, int]:
    """A small length for each size that can vary; or a round or a large one, to suit the row."""
    names = enumerate(open_dimensions(operator, case))
    usual = {name: _USUAL_LENGTHS[k % len(_USUAL_LENGTHS)] for k, name in names}
    usual, bounded = (case.usual, case.largest) if isinstance(case, Resizable) else (usual, {})
    free = [name for name in usual if name not in bounded]
    rounded = [dict.fromkeys(some, _ROUND) for some in (*([name] for name in free), free)]
    larger = [{first: length} for first in free[:1] for length in THRESHOLDS]
    for change in ({}, *rounded, *larger):
        if candidate := at_lengths(operator, case, usual | change):
            problem = problem_of(operator, candidate)
            if (problem.size or 0) > 2 * THRESHOLDS[-1]:
                break
            if implementation.when(problem):
                return usual | change
    return usual


class Effort(enum.Enum):
    """The lengths that each size takes."""

    EVERY_LENGTH = (*SHORT_LENGTHS, *LONG_LENGTHS)
    EVERY_REMAINDER = (*range(_ROUND + 4), 131, 257)
    A_FEW = (0, 1, 67)


def in_many_sizes(
    operator: AnyOperator, implementation: Implementation, case: Case, effort: Effort, thinning: int
) -> Iterator[tuple[Case, tuple[str, int]]]:
    """The case with each of its sizes varied in turn, the others staying as is usual.

    Each comes with the name and the length of that size. One in every `thinning` is kept.
    """
    usual = usual_lengths(operator, implementation, case)
    if not (usual and (as_usual := at_lengths(operator, case, usual))):
        return
    problem = problem_of(operator, as_usual)
    least = problem.size or 0
    is_resizable = isinstance(case, Resizable)
    longest = 4099 if is_resizable else 999 if is_hungry(operator, case) else LONG_LENGTHS[-1]
    for name in usual:
        limit = getattr(case, "largest", {}).get(name, longest)
        lengths = [length for length in effort.value if length <= limit]
        if _is_too_short(
            operator, implementation, case, usual, name
        ):  # so its tails are tried further up
            extras = [n for n in lengths if n in SHORT_LENGTHS] if least < 1 << 15 else [1, 19]
            lengths += [usual[name] + extra for extra in extras]
        for length in lengths[len(name) % thinning :: thinning]:
            if not (candidate := at_lengths(operator, case, usual | {name: length})):
                continue
            other = problem_of(operator, candidate)
            if length != usual[name] and _shapes(other) == _shapes(problem):  # its axis is gone
                continue
            if (other.size or 0) <= max(_MOST_ELEMENTS, 4 * least):
                yield candidate, (name, length)


def _is_too_short(
    operator: AnyOperator,
    implementation: Implementation,
    case: Case,
    usual: dict[str, int],
    name: str,
) -> bool:
    """Whether the row needs this size to be longer than the short lengths."""
    if usual[name] < THRESHOLDS[0]:
        return False
    shorter = at_lengths(operator, case, usual | {name: _ROUND})
    return shorter is None or not implementation.when(problem_of(operator, shorter))


def _shapes(problem: Problem) -> list[Any]:
    settings = [np.shape(x) if isinstance(x, np.ndarray) else x for x in problem.params.values()]
    return [info.shape for info in problem.operands] + [x for x in settings if type(x) is tuple]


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
