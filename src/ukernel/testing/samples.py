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
from ukernel.registry.cases import Case
from ukernel.registry.implementations import Implementation
from ukernel.registry.policy import current_policy
from ukernel.runtime.cores import Cores, Dimensions
from ukernel.runtime.dispatch.function import Dispatched
from ukernel.runtime.operator import Operator

AnyOperator: TypeAlias = Operator[..., Any] | Dispatched[..., Any]
#: An argument's position, or its keyword.
Place: TypeAlias = int | str

TYPICAL_SIZE = 65_536

# Each is tried on inputs of this many axes.
_AXES_TRIED: list[tuple[int, dict[str, Any]]] = [
    (2, {"axis": -1}),
    (2, {"axis": 0}),
    (2, {"axis": None}),
    (3, {"axis": 1, "keepdims": True}),
    (3, {"axis": (0, 2)}),
]

_Shapes: TypeAlias = list[list[int | None]]


def cases_of(operator: AnyOperator, given: Iterable[Any] | None = None) -> list[Case]:
    """The given cases, or the operator's own, or else those guesses that it accepts."""
    own = operator.cases if isinstance(operator, Dispatched) else operator.definition.cases
    if given is None and own is None:
        return [case for case in _guesses(operator) if is_valid(operator, case)]
    return [as_case(case) for case in (own() if own and given is None else given or ())]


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


def core_dimensions(operator: AnyOperator) -> tuple[Dimensions, ...] | None:
    """Each input's core dimensions, if the operator has a signature."""
    cores = None if isinstance(operator, Dispatched) else operator.cores
    return cores.inputs if cores and cores.signature else None


def axis_of(operator: Operator[..., Any], case: Case) -> Any:
    """Where the case has its core dimension."""
    if not (operator.cores and operator.cores.takes_axis):
        return -1
    return operator.signature.bind(case.inputs, case.params)[1]["axis"]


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
    return TensorInfo(shape, info.dtype, info.quant, contiguous=info.contiguous, weak=info.weak)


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
    if cores is None or isinstance(operator, Dispatched):
        are_open = [info for info in infos.values() if None in info.shape]
        is_free = operator.elementwise or (isinstance(operator, Dispatched) and len(are_open) == 1)
        return {
            place: [f"axis {axis}" if is_free else "any axis" for axis in range(-info.ndim, 0)]
            for place, info in infos.items()
        }
    axis, names = axis_of(operator, case), {}
    for place, info in infos.items():
        core = [str(name) for name in cores[int(place)][: info.ndim]]
        batch = [f"batch axis {k}" for k in range(len(core) - info.ndim, 0)]
        at = axis % info.ndim if isinstance(axis, int) and len(core) == 1 else len(batch)
        names[place] = [*batch[:at], *core, *batch[at:]]
    return names


def _known_sizes(
    infos: Mapping[Place, TensorInfo], names: Mapping[Place, list[str]]
) -> dict[str, int]:
    """The core dimensions whose size the signature or one of the inputs states."""
    fixed = {name: int(name) for each in names.values() for name in each if name.isdecimal()}
    return fixed | {
        name: size
        for place, info in infos.items()
        for name, size in zip(names[place], info.shape, strict=True)
        if size is not None and name.isidentifier()
    }


def as_case(case: Any) -> Case:
    """A case, from a tuple of inputs or from one input if need be."""
    if isinstance(case, Case):
        return case
    return Case(*case) if isinstance(case, tuple) else Case(case)


def _guesses(operator: AnyOperator) -> Iterator[Case]:
    """Inputs that are all of one dtype, for each dtype."""
    names = dtypes.available(dtypes.ALL)
    forms = list(_forms(operator))
    for name, (shapes, params) in itertools.product(dict.fromkeys(["float32", *names]), forms):
        yield Case(*[TensorInfo(shape, name) for shape in shapes], **params)


def _forms(operator: AnyOperator) -> Iterator[tuple[_Shapes, dict[str, Any]]]:
    """Shapes of the inputs to try, each with parameters."""
    settings = settings_of(operator.implementations())
    if isinstance(operator, Dispatched):
        if "self" not in operator.python_signature.parameters:
            count = _required_positions(operator.python_signature)
            for params, rank in itertools.product(settings, (1, 2)):
                yield _open_shapes(count, rank), params
    elif operator.elementwise:
        yield from ((_open_shapes(len(operator.signature.inputs), 1), p) for p in settings)
    elif operator.cores is not None:
        yield from _forms_with_cores(operator, operator.cores, settings)


def _forms_with_cores(
    operator: Operator[..., Any], cores: Cores, settings: list[dict[str, Any]]
) -> Iterator[tuple[_Shapes, dict[str, Any]]]:
    required, parameters = len(operator.signature.inputs), operator.signature.parameters
    shapes: _Shapes = [[n if isinstance(n, int) else None for n in names] for names in cores.inputs]
    if all(len(shape) <= 1 for shape in shapes):  # a matrix is work enough with no batch
        shapes[0].insert(0, None)
    axes = _AXES_TRIED if "axis" in operator.signature.python.parameters else _AXES_TRIED[1:2]
    forms: list[tuple[_Shapes, dict[str, Any]]] = [(shapes, {}), (shapes[:required], {})]
    is_fixed = any(size is not None for shape in shapes for size in shape)
    for rank, params in axes if cores.takes_axis and not is_fixed else ():
        own = {name: value for name, value in params.items() if name in parameters}
        forms.append(([[None] * (rank - (not names)) for names in cores.inputs[:required]], own))
    forms += [(shapes, params) for params in settings[1:]]
    defaults = operator.signature.defaults
    yield from {repr((each, defaults | params)): (each, params) for each, params in forms}.values()


def _open_shapes(count: int, rank: int) -> _Shapes:
    return [[None] * rank for _ in range(count)]


def settings_of(implementations: Iterable[Implementation]) -> list[dict[str, Any]]:
    """The defaults, then the parameters that rows ask for: all of a row's, and each `param`'s."""
    settings: dict[str, dict[str, Any]] = {"": {}}
    for implementation in implementations:
        required = {
            name: value
            for part in implementation.conditions
            if not part.parts
            for name, value in part.values
        }
        choices = [
            [leaf.values for leaf in part.asking()]
            for part in implementation.conditions
            if part.parts
        ]
        firsts = {name: value for each in choices for name, value in next(filter(None, each), ())}
        alone = (required | dict(leaf.values) for leaf in implementation.when.leaves())
        together = (required | firsts | dict(values) for each in choices for values in each)
        for values in (required, *alone, *together):
            settings.setdefault(repr(sorted(values.items())) if values else "", values)
    return list(settings.values())


def _required_positions(signature: inspect.Signature) -> int:
    return sum(
        argument.default is argument.empty and argument.kind < argument.VAR_POSITIONAL
        for argument in signature.parameters.values()
    )
