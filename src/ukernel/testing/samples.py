"""An operator's cases, stated or guessed, and sizes for what they leave open.

The report, the conformance kit and the command line all take their problems from here.
"""

import dataclasses
import inspect
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Protocol, TypeAlias, cast

from ukernel.core import dtypes
from ukernel.core.cpu import Cpu
from ukernel.core.errors import ValidationError
from ukernel.core.problem import Problem
from ukernel.core.tensor_info import TensorInfo
from ukernel.process.lock import imported
from ukernel.registry.cases import Case
from ukernel.registry.implementations import Implementation, Named
from ukernel.registry.policy import current_policy
from ukernel.runtime.cores import Cores, Dimensions
from ukernel.runtime.dispatch.function import Dispatched
from ukernel.runtime.operator import Operator

# The type of the result is invariant, so only `Any` admits every operator.
ArrayOperator: TypeAlias = Operator[..., Any]
AnyFunction: TypeAlias = Dispatched[..., Any]
AnyOperator: TypeAlias = ArrayOperator | AnyFunction
#: An argument's position, or its keyword.
Place: TypeAlias = int | str

TYPICAL_SIZE = 65_536

_Shapes: TypeAlias = list[list[int | None]]
_Params: TypeAlias = dict[str, object]

# Guesses for an operator that takes `axis`: the inputs' number of axes, and the parameters.
_BY_COLUMNS: tuple[int, _Params] = (2, {"axis": 0})
_AXES_TRIED: list[tuple[int, _Params]] = [
    (2, {"axis": -1}),
    _BY_COLUMNS,
    (2, {"axis": None}),
    (3, {"axis": 1, "keepdims": True}),
    (3, {"axis": (0, 2)}),
]


class SampleChains(Protocol):
    """The fused functions through which the kit tests an implementation that serves all of them.

    `fusion/` provides them, and is looked up by name, so that the kit stands without it.
    """

    #: What holds the implementations that every fused function shares.
    Fused: Named

    def sample_for(self, implementation: Implementation) -> tuple[AnyOperator, list[Case]]:
        """The first sample that the implementation takes on some machine, and its cases."""

    def samples_for(self, operator: AnyOperator) -> list[Case] | None:
        """The cases of a sample, or `None` for any other operator."""


def sample_chains() -> SampleChains:
    """The sample fused functions. This imports the fusion code."""
    return cast("SampleChains", imported("ukernel.fusion.samples"))


def cases_of(operator: AnyOperator, given: Iterable[object] | None = None) -> list[Case]:
    """The given cases, or the operator's own, or else those guesses that it accepts."""
    if given is not None:
        return list(map(as_case, given))
    own = operator.cases if isinstance(operator, Dispatched) else operator.definition.cases
    if own is not None:
        return list(map(as_case, own()))
    return [case for case in _guesses(operator) if is_valid(operator, case)]


def typical_cases(operator: AnyOperator) -> dict[str, Case]:
    """The operator's first case for each dtype, such as `float32` or `qint8`."""
    found: dict[str, Case] = {}
    for case in cases_of(operator):
        found.setdefault(first_dtype(problem_of(operator, case)), case)
    return found


def first_dtype(problem: Problem) -> str:
    """The `dtype_label` of a problem's first operand, or "others" if it has none."""
    return dtype_label(problem.operands[0]) if problem.operands else "others"


def dtype_label(info: TensorInfo) -> str:
    """The dtype's name, after a `q` if the data is quantized."""
    return f"q{info.dtype_name}" if info.quant else info.dtype_name


def problem_of(operator: AnyOperator, case: Case, board: Cpu | None = None) -> Problem:
    """What the case asks of the operator, on this machine or on `board`."""
    if not isinstance(operator, Dispatched):
        return operator.problem(*case.inputs, cpu=board, **case.keywords)
    problem = operator.problem(*case.inputs, **case.keywords)  # it may have a `cpu` of its own
    return dataclasses.replace(problem, cpu=current_policy().cpu(board))


def is_valid(operator: AnyOperator, case: Case) -> bool:
    """Whether the operator accepts the case, whichever implementation would run it."""
    try:
        problem_of(operator, case)
    except ValidationError:
        return False
    return True


def core_dimensions(operator: AnyOperator) -> tuple[Dimensions, ...] | None:
    """Each input's core dimensions, if the operator has a signature."""
    cores = None if isinstance(operator, Dispatched) else operator.cores
    return cores.inputs if cores and cores.signature else None


def axis_of(operator: ArrayOperator, case: Case) -> object:
    """The case's `axis`, which says where it has its core dimension."""
    if not (operator.cores and operator.cores.takes_axis):
        return -1
    _, params = operator.signature.bind(case.inputs, case.params)
    return params["axis"]


def by_place(inputs: Sequence[object], keywords: Mapping[str, object]) -> dict[Place, object]:
    """A call's arguments, each under its position or its keyword."""
    arguments: dict[Place, object] = dict(enumerate(inputs))
    arguments.update(keywords.items())
    return arguments


def described(operator: AnyOperator, case: Case) -> dict[Place, TensorInfo]:
    """The case's `TensorInfo`s that stand for arrays to be passed in."""
    arguments = by_place(case.inputs, case.keywords if isinstance(operator, Dispatched) else {})
    return {place: value for place, value in arguments.items() if isinstance(value, TensorInfo)}


def replaced(case: Case, values: Mapping[Place, object]) -> Case:
    """The case, with other values in these places."""
    inputs = [values.get(place, value) for place, value in enumerate(case.inputs)]
    return Case(*inputs, **{key: values.get(key, value) for key, value in case.keywords.items()})


def known_shape(info: TensorInfo) -> tuple[int, ...]:
    """The shape of a description that leaves no size open."""
    return cast("tuple[int, ...]", info.shape)


def reshaped(info: TensorInfo, shape: Iterable[int | None]) -> TensorInfo:
    """The same kind of data, in another shape."""
    return TensorInfo(shape, info.dtype, info.quant, contiguous=info.contiguous, weak=info.weak)


def open_dimensions(operator: AnyOperator, case: Case) -> list[str]:
    """A name for each size that the case leaves open and that can vary by itself.

    Core dimensions come first, and then the other axes from the last one back.
    """
    infos, names = described(operator, case), _dimension_names(operator, case)
    known = _known_sizes(infos, names)
    found = [
        name
        for place, info in infos.items()
        for name, size in zip(names[place][::-1], info.shape[::-1], strict=True)
        if size is None and name not in known
    ]
    return sorted(dict.fromkeys(found), key=lambda name: not _is_core(name))


def sized(operator: AnyOperator, case: Case, length_of: Callable[[str], int]) -> Case:
    """The case with a length for each of its open dimensions."""
    infos, names = described(operator, case), _dimension_names(operator, case)
    known = _known_sizes(infos, names)

    def length(size: int | None, name: str) -> int:
        if size is not None:
            return size
        return known[name] if name in known else length_of(name)

    are_open = {place: info for place, info in infos.items() if None in info.shape}
    return replaced(
        case, {k: reshaped(info, map(length, info.shape, names[k])) for k, info in are_open.items()}
    )


def of_size(operator: AnyOperator, case: Case, elements: int = TYPICAL_SIZE) -> Case:
    """The case, sized so that its largest input or output has about this many elements."""
    open_axes = [info.shape.count(None) for info in described(operator, case).values()]
    length = round(elements ** (1 / max([1, *open_axes])))
    while True:
        candidate = sized(operator, case, lambda _: length)  # noqa: B023
        try:
            if length <= 1 or (problem_of(operator, candidate).size or 0) <= 4 * elements:
                return candidate
        except ValidationError:  # whoever uses the case will say so
            return candidate
        length //= 2  # an output is much larger than the inputs, or other axes are fixed


def _dimension_names(operator: AnyOperator, case: Case) -> dict[Place, list[str]]:
    """A name for each axis of each description. Axes of one name must have one length."""
    infos, cores = described(operator, case), core_dimensions(operator)
    if cores is None or isinstance(operator, Dispatched):
        # Where nothing says which axes meet, only equal lengths are sure to be valid.
        is_the_only_open = sum(None in info.shape for info in infos.values()) == 1
        can_differ = operator.elementwise or (isinstance(operator, Dispatched) and is_the_only_open)
        return {
            place: [f"axis {axis}" if can_differ else "any axis" for axis in range(-info.ndim, 0)]
            for place, info in infos.items()
        }
    axis, names = axis_of(operator, case), {}
    for place, info in infos.items():
        core = [str(name) for name in cores[int(place)][: info.ndim]]
        batch = [f"batch axis {k}" for k in range(len(core) - info.ndim, 0)]
        at = axis % info.ndim if isinstance(axis, int) and len(core) == 1 else len(batch)
        names[place] = [*batch[:at], *core, *batch[at:]]
    return names


def _is_core(name: str) -> bool:
    """Whether a name comes from the signature. Those that the kit makes up have a space."""
    return name.isidentifier()


def _known_sizes(
    infos: Mapping[Place, TensorInfo], names: Mapping[Place, list[str]]
) -> dict[str, int]:
    """The core dimensions whose size the signature or one of the inputs states."""
    fixed = {name: int(name) for each in names.values() for name in each if name.isdecimal()}
    return fixed | {
        name: size
        for place, info in infos.items()
        for name, size in zip(names[place], info.shape, strict=True)
        if size is not None and _is_core(name)
    }


def as_case(case: object) -> Case:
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


def _forms(operator: AnyOperator) -> Iterator[tuple[_Shapes, _Params]]:
    """Shapes of the inputs to try, each with parameters."""
    settings = settings_of(operator.implementations())
    if isinstance(operator, Dispatched):
        if "self" not in operator.python_signature.parameters:
            count = _required_positions(operator.python_signature)
            for params, rank in itertools.product(settings, (1, 2)):
                yield _open_shapes(count, rank), params
    elif operator.elementwise:
        for params in settings:
            yield _open_shapes(len(operator.signature.inputs), 1), params
    elif operator.cores is not None:
        forms = _forms_with_cores(operator, operator.cores, settings)
        defaults = operator.signature.defaults
        distinct = {repr((shapes, defaults | params)): (shapes, params) for shapes, params in forms}
        yield from distinct.values()


def _forms_with_cores(
    operator: ArrayOperator, cores: Cores, settings: Sequence[_Params]
) -> Iterator[tuple[_Shapes, _Params]]:
    """With and without the optional inputs, along several axes, and with each of the settings."""
    signature = operator.signature
    required = len(signature.inputs)
    shapes: _Shapes = [[n if isinstance(n, int) else None for n in names] for names in cores.inputs]
    if all(len(shape) <= 1 for shape in shapes):  # a matrix is work enough with no batch
        shapes[0].insert(0, None)
    yield shapes, {}
    yield shapes[:required], {}
    has_fixed_sizes = any(size is not None for shape in shapes for size in shape)
    if cores.takes_axis and not has_fixed_sizes:
        for rank, params in _AXES_TRIED if "axis" in signature.python.parameters else [_BY_COLUMNS]:
            ranks = [rank if names else rank - 1 for names in cores.inputs[:required]]
            taken = {name: value for name, value in params.items() if name in signature.parameters}
            yield [[None] * each for each in ranks], taken
    for params in settings[1:]:
        yield shapes, params


def _open_shapes(count: int, rank: int) -> _Shapes:
    return [[None] * rank for _ in range(count)]


def settings_of(implementations: Iterable[Implementation]) -> list[_Params]:
    """Sets of parameters to try: first none, and then those that the selectors ask for."""
    settings: dict[str, _Params] = {"": {}}
    for implementation in implementations:
        for params in _asked_for(implementation):
            settings.setdefault(repr(sorted(params.items())) if params else "", params)
    return list(settings.values())


def _asked_for(implementation: Implementation) -> Iterator[_Params]:
    """Sets of parameters that, between them, reach every `param` in a selector."""
    required: _Params = {}
    # For each condition such as `param(a=1) | param(a=2)`, the values of each alternative.
    choices: list[list[_Params]] = []
    for condition in implementation.conditions:
        if condition.parts:
            choices.append([dict(leaf.values) for leaf in condition.asking()])
        else:
            required.update(condition.values)
    yield required
    for leaf in implementation.when.leaves():
        yield required | dict(leaf.values)
    first_choices: _Params = {}
    for alternatives in choices:
        first_choices.update(next(filter(None, alternatives), {}))
    for alternative in itertools.chain(*choices):
        yield required | first_choices | alternative


def _required_positions(signature: inspect.Signature) -> int:
    return sum(
        argument.default is argument.empty and argument.kind < argument.VAR_POSITIONAL
        for argument in signature.parameters.values()
    )
