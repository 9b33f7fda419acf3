"""What is tried on an operator's row, in order from small to large. The sequence is seeded."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ukernel.core.errors import ValidationError
from ukernel.core.problem import Problem
from ukernel.core.tensor_info import TensorInfo
from ukernel.interop.numbers import NUMBER_TYPES, data_beside
from ukernel.registry.cases import Case, Resizable
from ukernel.registry.implementations import Implementation
from ukernel.runtime.operator import Operator
from ukernel.testing import lengths
from ukernel.testing.derived import kind_of
from ukernel.testing.harness import Trial
from ukernel.testing.lengths import THRESHOLDS, Effort
from ukernel.testing.memory import LAYOUTS
from ukernel.testing.samples import (
    axis_of,
    core_dimensions,
    described,
    is_valid,
    problem_of,
    replaced,
    reshaped,
)
from ukernel.testing.values import combined_extremes, ordinary

_ROUND_LENGTH = 192  # suits a row that wants a multiple of its vector
_CASES_IN_EVERY_LAYOUT = 8  # of each kind, besides the first
# The batch shape of the first input, and that of the others.
_BATCHES = (((), ()), ((2, 3), (2, 3)), ((4, 1), (3,)), ((), (3,)), ((3,), ()))

_MIXED_LAYOUTS = ("Fortran order", "every other element")  # of one operand alone

_Shapes = Sequence[tuple[int, ...]]


def trials(
    operator: Operator[..., Any],
    implementation: Implementation,
    cases: Sequence[Case],
    thinning: int,
) -> Iterator[Trial]:
    """Everything to try. Some may not match the row, and are passed over.

    The first case of each kind of dtypes takes every length, and later ones fewer.
    """
    random = np.random.default_rng(0)

    def trial_of(case: Case) -> Trial:
        problem = problem_of(operator, case)
        return _trial(problem, inputs_for(case, problem, random))

    swept: list[object] = []  # the kind of each case whose sizes the row has had varied
    reached: list[object] = []
    for case in cases:
        problem = problem_of(operator, case)
        kind = kind_of(problem, operator.elementwise)
        usual = lengths.usual_lengths(operator, implementation, case)
        as_usual = lengths.at_lengths(operator, case, usual)
        is_taken = as_usual is not None and implementation.when(problem_of(operator, as_usual))
        is_new = kind not in swept
        any_size = (
            implementation.any_size
            and _is_wholly_open(problem)
            and operator.offers(implementation, problem)
        )

        effort = Effort.A_FEW if operator.elementwise else Effort.EVERY_REMAINDER
        if is_new or (operator.elementwise and _has_new_axes(case, problem)):
            effort = Effort.EVERY_LENGTH if is_new else Effort.EVERY_REMAINDER
        for each, about in lengths.in_many_sizes(operator, implementation, case, effort, thinning):
            yield replace(trial_of(each), any_size=any_size, about=about)  # as users get it

        if as_usual is not None:
            yield (trial := trial_of(as_usual))
            is_by_columns = axis_of(operator, case) == 0  # for which a row has another loop
            if reached.count(kind) < _CASES_IN_EVERY_LAYOUT // thinning + 1 or is_by_columns:
                yield from _variations(trial)
                yield from _with_awkward_values(trial)
                yield from map(trial_of, _in_other_batches(operator, as_usual))
        if operator.elementwise and problem.inputs and problem.output.ndim:
            yield from _elementwise(random, case, problem, implementation, thorough=is_new)
        if implementation.any_size and is_new:
            yield from _in_turn(operator, case, usual, trial_of)
        reached += [kind] * is_taken
        swept += [kind] * (is_taken and bool(usual))


def _has_new_axes(case: Case, problem: Problem) -> bool:
    """Whether an elementwise case has more than one size to vary, which the first may not have."""
    return isinstance(case, Resizable) or problem.output.shape.count(None) > 1


def inputs_for(case: Case, problem: Problem, random: np.random.Generator) -> list[Any]:
    """The inputs of a case of known sizes, with descriptions filled. Python numbers stay."""

    def data(value: Any, info: Any) -> Any:
        if isinstance(value, TensorInfo):
            return ordinary(random, info.dtype, info.shape)
        if type(value) in NUMBER_TYPES:
            return value
        return data_beside(info, value).astype(info.dtype)

    return list(map(data, _input_values(case, problem), problem.inputs))


def _in_turn(
    operator: Operator[..., Any],
    case: Case,
    usual: dict[str, int],
    trial_of: Callable[[Case], Trial],
) -> Iterator[Trial]:
    """Sizes that what was prepared for another, or for none, has to serve."""
    for name in usual:
        small, large = (
            lengths.at_lengths(operator, case, usual | {name: usual[name] + k}) for k in (0, 3)
        )
        if small and large:
            smaller, larger = trial_of(small), trial_of(large)
            yield replace(larger, any_size=True)
            if not smaller.quants:  # which have no one-shot form
                yield replace(larger, after=smaller.inputs)
                yield replace(smaller, after=larger.inputs)


def _is_wholly_open(problem: Problem) -> bool:
    return all(size is None for info in problem.inputs for size in info.shape)


def _input_values(case: Case, problem: Problem) -> list[Any]:
    by_keyword = [value for name, value in case.params.items() if name not in problem.params]
    return [*case.inputs, *by_keyword][: len(problem.inputs)]


def _trial(problem: Problem, inputs: Sequence[Any]) -> Trial:
    """A trial with the problem's parameters and quantizations, on inputs of any shape."""
    keywords = dict(problem.params)
    if any(info.quant for info in problem.outputs):
        more_axes = max(map(np.ndim, inputs), default=0) - max(
            (info.ndim for info in problem.inputs), default=0
        )
        keywords["out"] = tuple(
            TensorInfo([None] * (info.ndim + more_axes), info.dtype, info.quant)
            for info in problem.outputs
        )
    quants = tuple(info.quant for info in problem.inputs)
    return Trial(inputs, keywords, quants if any(quants) else ())


def _elementwise(
    random: np.random.Generator,
    case: Case,
    problem: Problem,
    implementation: Implementation,
    thorough: bool,
) -> Iterator[Trial]:
    """Extremes in every pairing, and layouts and broadcasts of more elements."""
    ndim, types = problem.output.ndim, [info.dtype for info in problem.inputs]
    if -ndim in problem.fixed_axes():
        return

    def shapes(length: int) -> _Shapes:
        return [
            tuple(length if k == -ndim else n or 3 for k, n in enumerate(info.shape, -info.ndim))
            for info in problem.inputs
        ]

    def beside_numbers(arrays: Iterable[Any]) -> Trial:
        pairs = zip(_input_values(case, problem), arrays, strict=True)
        return _trial(problem, [v if type(v) in NUMBER_TYPES else array for v, array in pairs])

    def filled(sizes: _Shapes) -> Trial:
        return beside_numbers(map(ordinary, itertools.repeat(random), types, sizes))

    enough = (n + _ROUND_LENGTH for n in (0, *THRESHOLDS))
    base = next((n for n in enough if _takes(implementation, problem, shapes(n))), _ROUND_LENGTH)
    pools = combined_extremes(random, types)
    room = base + len(pools[0]) // _ROUND_LENGTH * _ROUND_LENGTH
    yield beside_numbers(map(np.resize, pools, shapes(room)))

    yield from _variations(filled(shapes(base)))
    for columns in (3, 96) if ndim == 1 and thorough else ():
        grid = [(base // columns + 7, columns) if shape else () for shape in shapes(base)]
        yield from _variations(filled(grid))
        for k in range(len(grid)) if len(grid) > 1 else ():
            for broadcast in ((), (columns,)):
                yield filled([*grid[:k], broadcast, *grid[k + 1 :]])


def _takes(implementation: Implementation, problem: Problem, shapes: _Shapes) -> bool:
    try:
        inputs = tuple(map(reshaped, problem.inputs, shapes))
        outputs = tuple(reshaped(info, np.broadcast_shapes(*shapes)) for info in problem.outputs)
    except ValidationError:
        return False
    return implementation.when(replace(problem, inputs=inputs, outputs=outputs))


def _variations(trial: Trial) -> Iterator[Trial]:
    yield from (replace(trial, layout=layout) for layout in LAYOUTS)
    arrays = [place for place, x in enumerate(trial.inputs) if isinstance(x, np.ndarray)]
    places: list[int | str] = [*arrays, "out"] if arrays else []
    for place, layout in itertools.product(places, _MIXED_LAYOUTS):
        yield replace(trial, layout=layout, only=place)
    yield from (replace(trial, in_place=place) for place in arrays)
    yield replace(trial, windows=3)


def _with_awkward_values(trial: Trial) -> Iterator[Trial]:
    if trial.inputs and isinstance(trial.inputs[0], np.ndarray):
        first, *rest = trial.inputs
        yield from (replace(trial, inputs=[x, *rest]) for x in lengths.with_awkward_values(first))


def _in_other_batches(operator: Operator[..., Any], case: Case) -> Iterator[Case]:
    """The same core dimensions with no batch, with a deeper one, and with broadcast ones."""
    cores, infos = core_dimensions(operator), described(operator, case)
    if cores is None or axis_of(operator, case) != -1:
        return
    for first, others in _BATCHES[: None if len(infos) > 1 else 2]:
        changed = {}
        for place, info in infos.items():
            core = info.shape[info.ndim - len(cores[int(place)]) :]
            if info.quant is None or info.quant.axis is None:
                changed[place] = reshaped(info, (*(others if place else first), *core))
        if is_valid(operator, candidate := replaced(case, changed)):
            yield candidate
