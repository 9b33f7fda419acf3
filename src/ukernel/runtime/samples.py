"""An operator's cases, stated or guessed, and sizes for what they leave open.

The report, the conformance kit and the command line all take their problems from here.
"""

import dataclasses
import inspect
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, TypeAlias

from ukernel.core import dtypes
from ukernel.core.cpu import Cpu
from ukernel.core.errors import ValidationError
from ukernel.core.problem import Problem
from ukernel.core.tensor_info import TensorInfo
from ukernel.registry.policy import current_policy
from ukernel.runtime.cases import Case
from ukernel.runtime.dispatch import Dispatched
from ukernel.runtime.operator import Operator
from ukernel.selectors.predicates import is_installed

AnyOperator: TypeAlias = Operator[..., Any] | Dispatched[..., Any]
#: An argument's position, or its keyword.
Place: TypeAlias = int | str

TYPICAL_SIZE = 65_536

_AXES_TRIED: list[tuple[int, dict[str, Any]]] = [  # on how many axes, and with what
    (2, {"axis": -1}),
    (2, {"axis": 0}),
    (2, {"axis": None}),
    (3, {"axis": 1, "keepdims": True}),
    (3, {"axis": (0, 2)}),
]


def cases_of(operator: AnyOperator, given: Iterable[Any] | None = None) -> list[Case]:
    """The given cases, or the operator's own, or else those guesses that it accepts."""
    own = operator.cases if isinstance(operator, Dispatched) else operator.definition.cases
    if given is None and own is None:
        return [case for case in _guesses(operator) if is_valid(operator, case)]
    return [_as_case(case) for case in (own() if own and given is None else given or ())]


def typical_cases(operator: AnyOperator) -> dict[str, Case]:
    """The operator's first case for each dtype, such as `float32` or `qint8`."""
    found: dict[str, Case] = {}
    for case in cases_of(operator):
        operands = problem_of(operator, case).operands
        name = ("q" if operands[0].quant else "") + operands[0].dtype_name if operands else "others"
        found.setdefault(name, case)
    return found


def problem_of(operator: AnyOperator, case: Case, board: Cpu | None = None) -> Problem:
    """What the case asks of the operator, on this machine or on `board`."""
    if not isinstance(operator, Dispatched):
        return operator.problem(*case.inputs, cpu=board, **case.keywords)
    problem = operator.problem(*case.inputs, **case.keywords)  # it may have a `cpu` of its own
    return dataclasses.replace(problem, cpu=current_policy().cpu(board))


def is_valid(operator: AnyOperator, case: Case) -> bool:
    """Whether the operator accepts the case, on some row."""
    try:
        problem_of(operator, case)
    except ValidationError:
        return False
    return True


def core_dimensions(operator: AnyOperator) -> list[tuple[str, ...]] | None:
    """The names of each input's core dimensions, if the operator has a signature."""
    return None


def described(operator: AnyOperator, case: Case) -> dict[Place, TensorInfo]:
    """The case's `TensorInfo`s that stand for arrays to be passed in."""
    values: dict[Place, Any] = dict(enumerate(case.inputs))
    if isinstance(operator, Dispatched):
        values.update(case.keywords.items())
    return {place: value for place, value in values.items() if isinstance(value, TensorInfo)}


def replaced(case: Case, values: Mapping[Place, Any]) -> Case:
    """The case, with other values in these places."""
    inputs = [values.get(place, value) for place, value in enumerate(case.inputs)]
    return Case(*inputs, **{key: values.get(key, value) for key, value in case.keywords.items()})


def reshaped(info: TensorInfo, shape: Iterable[int | None]) -> TensorInfo:
    """The same kind of data, in another shape."""
    return TensorInfo(shape, info.dtype, info.quant)


def open_dimensions(operator: AnyOperator, case: Case) -> list[str]:
    """A name for each size that the case leaves open and that can vary by itself. Core first."""
    infos, names = described(operator, case), _dimension_names(operator, case)
    found = [
        name
        for place, info in infos.items()
        for name, size in reversed(list(zip(names[place], info.shape, strict=True)))
        if size is None and name not in _known_sizes(infos, names)
    ]
    return sorted(dict.fromkeys(found), key=lambda name: not name.isidentifier())


def sized(operator: AnyOperator, case: Case, length_of: Callable[[str], int]) -> Case:
    """The case with a length for each of its open dimensions."""
    infos, names = described(operator, case), _dimension_names(operator, case)
    known = _known_sizes(infos, names)

    def filled(size: int | None, name: str) -> int:
        return size if size is not None else known[name] if name in known else length_of(name)

    return replaced(
        case,
        {
            place: reshaped(info, map(filled, info.shape, names[place]))
            for place, info in infos.items()
            if None in info.shape
        },
    )


def of_size(operator: AnyOperator, case: Case, elements: int = TYPICAL_SIZE) -> Case:
    """The case, sized so that its largest input or output has about this many elements."""
    unknowns = [info.shape.count(None) for info in described(operator, case).values()]
    length = round(elements ** (1 / max([1, *unknowns])))
    while True:
        candidate = sized(operator, case, lambda _: length)  # noqa: B023
        if length <= 1 or not is_valid(operator, candidate):
            return candidate
        if (problem_of(operator, candidate).size or 0) <= 4 * elements:
            return candidate
        length //= 2


def _dimension_names(operator: AnyOperator, case: Case) -> dict[Place, list[str]]:
    """For each axis of each description, a name. Axes of one name must have one length."""
    infos, cores = described(operator, case), core_dimensions(operator)
    if cores is None:
        are_open = [info for info in infos.values() if None in info.shape]
        is_free = isinstance(operator, Dispatched) and len(are_open) == 1
        return {
            place: [f"axis {axis}" if is_free else "any axis" for axis in range(info.ndim)]
            for place, info in infos.items()
        }
    axis, names = case.params.get("axis", -1), {}
    for place, info in infos.items():
        core = cores[int(place)][: info.ndim] if int(place) < len(cores) else ()
        batch = [f"batch axis {k}" for k in range(len(core) - info.ndim, 0)]
        at = axis % info.ndim if isinstance(axis, int) and len(core) == 1 else len(batch)
        names[place] = [*batch[:at], *core, *batch[at:]]
    return names


def _known_sizes(
    infos: Mapping[Place, TensorInfo], names: Mapping[Place, list[str]]
) -> dict[str, int]:
    """The core dimensions whose size one of the inputs states."""
    return {
        name: size
        for place, info in infos.items()
        for name, size in zip(names[place], info.shape, strict=True)
        if size is not None and name.isidentifier()
    }


def _as_case(case: Any) -> Case:
    if isinstance(case, Case):
        return case
    return Case(*case) if isinstance(case, tuple) else Case(case)


def _guesses(operator: AnyOperator) -> Iterator[Case]:
    """Inputs that are all of one dtype, for each dtype."""
    names = [name for name in dtypes.ALL if name != "bfloat16" or is_installed("ml_dtypes")]
    forms = list(_forms(operator))
    for name, (ranks, params) in itertools.product(dict.fromkeys(["float32", *names]), forms):
        yield Case(*[TensorInfo([None] * rank, name) for rank in ranks], **params)


def _forms(operator: AnyOperator) -> Iterator[tuple[list[int], dict[str, Any]]]:
    """Ranks of the inputs to try, each with parameters."""
    if isinstance(operator, Dispatched):
        count = _required_positions(operator.python_signature)
        for params, rank in itertools.product(_settings_of_rows(operator), (1, 2)):
            if "self" not in operator.python_signature.parameters:
                yield [rank] * count, params
    elif operator.elementwise:
        ranks = [1] * len(operator.signature.inputs)
        yield from ((ranks, params) for params in _settings_of_rows(operator))
    elif (cores := core_dimensions(operator)) is not None:
        ranks = [len(core) for core in cores[: len(operator.signature.inputs)]]
        first = [ranks[0] + 1, *ranks[1:]] if max(ranks, default=0) == 1 else ranks
        parameters = operator.signature.parameters
        if "axis" not in parameters:
            yield from ((first, params) for params in _settings_of_rows(operator))
            return
        for rank, params in _AXES_TRIED:
            yield [rank] * len(ranks), {key: params[key] for key in params if key in parameters}
        for params in _settings_of_rows(operator)[1:]:
            yield [2] * len(ranks), params


def _settings_of_rows(operator: AnyOperator) -> list[dict[str, Any]]:
    """The defaults, then the parameters that rows ask for: all of a row's, and each `param`'s."""
    settings: dict[str, dict[str, Any]] = {"": {}}
    for row in operator.rows():
        required = {
            name: value for part in row.conditions if not part.parts for name, value in part.values
        }
        for values in (required, *(required | dict(leaf.values) for leaf in row.when.leaves())):
            settings.setdefault(repr(sorted(values.items())) if values else "", values)
    return list(settings.values())


def _required_positions(signature: inspect.Signature) -> int:
    return sum(
        argument.default is argument.empty and argument.kind < argument.VAR_POSITIONAL
        for argument in signature.parameters.values()
    )
