"""What a reference costs, which nothing declares, and so is found by running it on a small case.

A function of all pairs of points must not be given a million of them.
"""

import copy
import math
import time
import tracemalloc
import warnings
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ukernel.registry.cases import Case
from ukernel.registry.implementations import REFERENCE
from ukernel.registry.policy import current_policy, under
from ukernel.runtime.dispatch.function import Dispatched
from ukernel.testing.memory import spaced_out
from ukernel.testing.samples import (
    AnyOperator,
    Place,
    described,
    known_shape,
    of_size,
    open_dimensions,
    problem_of,
    replaced,
)
from ukernel.testing.values import ordinary

_PROBE_ELEMENTS = 1024
_MAX_BYTES_PER_ELEMENT = 300  # more than a few dozen temporaries take
_MAX_SECONDS = 0.25  # of CPU time, for a case whose larger twin is to take a few seconds at most


class _Cost(NamedTuple):
    seconds: float
    bytes_per_element: float


def filled(operator: AnyOperator, case: Case, random: np.random.Generator) -> Case:
    """A case of known sizes, with ordinary data in place of its descriptions."""
    arrays: dict[Place, object] = {}
    for place, info in described(operator, case).items():
        data = ordinary(random, info.dtype, known_shape(info))
        arrays[place] = data if info.contiguous else spaced_out(data)
    return replaced(case, arrays)


def is_hungry(operator: AnyOperator, case: Case) -> bool:
    """Whether the reference's memory grows much faster than its operands do."""
    cost = _cost(operator, of_size(operator, case, _PROBE_ELEMENTS))
    return cost is not None and cost.bytes_per_element > _MAX_BYTES_PER_ELEMENT


def can_grow(operator: AnyOperator, case: Case) -> bool:
    """Whether a case of known sizes is so cheap that the reference can take a much larger one."""
    cost = _cost(operator, case)
    if cost is None:
        return False
    return cost.seconds <= _MAX_SECONDS and cost.bytes_per_element <= _MAX_BYTES_PER_ELEMENT


def for_timing(operator: AnyOperator, case: Case) -> Case:
    """The case at a typical size, or at one that the reference has the memory for."""
    if open_dimensions(operator, case) and is_hungry(operator, case):
        return of_size(operator, case, _PROBE_ELEMENTS)
    return of_size(operator, case)


def _cost(operator: AnyOperator, case: Case) -> _Cost | None:
    """`None` if the reference raises. Whoever runs the case will see that, and say so."""
    was_tracing = tracemalloc.is_tracing()
    try:
        with under(current_policy().with_reference()), warnings.catch_warnings(action="ignore"):
            call = _call_of_the_reference(operator, case)
            seconds = math.inf
            for _ in range(2):  # the first call pays for imports and caches
                start = time.process_time()
                call()
                seconds = min(seconds, time.process_time() - start)
            tracemalloc.start()
            tracemalloc.reset_peak()
            before, _ = tracemalloc.get_traced_memory()
            call()
        _, peak = tracemalloc.get_traced_memory()
    except Exception:
        return None
    finally:
        if not was_tracing:
            tracemalloc.stop()
    problem = problem_of(operator, case)
    weights = [value.size for value in problem.params.values() if isinstance(value, np.ndarray)]
    elements = max(problem.size or 0, _PROBE_ELEMENTS, *weights)
    return _Cost(seconds, (peak - before) / elements)


def _call_of_the_reference(operator: AnyOperator, case: Case) -> Callable[[], object]:
    data = filled(operator, case, np.random.default_rng(0))
    if isinstance(operator, Dispatched):
        own = copy.deepcopy(data)  # the function may change the case's arguments
        return lambda: operator.pinned(REFERENCE)(*own.inputs, **own.keywords)
    kernel = operator.configure(*case.inputs, kernel=REFERENCE, **case.keywords)
    return lambda: kernel.run(*data.inputs[: len(kernel.problem.inputs)])
