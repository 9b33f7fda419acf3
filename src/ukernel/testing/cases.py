"""An operator's cases, and arrays to run them on."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from ukernel.core import dtypes
from ukernel.core.arrays import as_array, is_untyped, with_dtype_of
from ukernel.core.dtypes import Array
from ukernel.core.errors import ValidationError
from ukernel.core.problem import Problem
from ukernel.core.tensor_info import TensorInfo
from ukernel.ops.common import available
from ukernel.runtime.cases import Case
from ukernel.runtime.operator import Operator
from ukernel.testing.values import ordinary


def cases_of(operator: Operator[...], given: Iterable[Any] | None = None) -> list[Case]:
    """The given cases, or the operator's own; an elementwise one can do without."""
    if given is None and operator.definition.cases:
        given = operator.definition.cases()
    if given is not None:
        return [_as_case(case) for case in given]
    names = dict.fromkeys(available(("float32", *dtypes.ALL)) if operator.elementwise else [])
    count = len(operator.signature.inputs)
    guesses = [Case(*[TensorInfo((None,), name)] * count) for name in names]
    return [case for case in guesses if _is_valid(operator, case)]


def problem_of(operator: Operator[...], case: Case) -> Problem:
    """What the case asks of the operator."""
    return operator.problem(*case.inputs, **case.keywords)


def arrays_for(
    operator: Operator[...], case: Case, random: np.random.Generator, length: int = 19
) -> list[Array]:
    """The case's inputs as arrays. Descriptions are filled, with `length` for unknown sizes."""

    def array(value: Any, info: TensorInfo) -> Array:
        if isinstance(value, TensorInfo):
            return ordinary(
                random, info.dtype, tuple(length if n is None else n for n in info.shape)
            )
        if is_untyped(value):
            return with_dtype_of(info, value)
        return as_array(value).astype(info.dtype)

    values, _ = operator.signature.bind(case.inputs, case.params)
    return list(map(array, values, problem_of(operator, case).inputs))


def _as_case(case: Any) -> Case:
    if isinstance(case, Case):
        return case
    return Case(*case) if isinstance(case, tuple) else Case(case)


def _is_valid(operator: Operator[...], case: Case) -> bool:
    try:
        problem_of(operator, case)
    except ValidationError:
        return False
    return True
