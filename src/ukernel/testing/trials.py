"""What is tried on an operator's implementation, from small to large. The sequence is seeded."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from ukernel.core.dtypes import Array
from ukernel.core.errors import ValidationError
from ukernel.core.problem import Problem
from ukernel.core.tensor_info import TensorInfo
from ukernel.interop.numbers import NUMBER_TYPES, data_beside
from ukernel.registry.cases import Case, Resizable
from ukernel.registry.implementations import Implementation
from ukernel.testing import values
from ukernel.testing.derived import Kind, kind_of
from ukernel.testing.harness import Trial
from ukernel.testing.lengths import LONG_RUN, THRESHOLDS, CaseSizes, Effort, SizedCase
from ukernel.testing.memory import LAYOUTS
from ukernel.testing.samples import (
    ArrayOperator,
    Place,
    axis_of,
    by_place,
    core_dimensions,
    described,
    is_valid,
    known_shape,
    problem_of,
    replaced,
    reshaped,
)

_ROUND_LENGTH = 192  # suits a selector that wants a multiple of its vector
_CASES_IN_EVERY_LAYOUT = 8  # of each kind, besides the first
# The batch shape of the first input, and that of the others.
_BATCHES = (((), ()), ((2, 3), (2, 3)), ((4, 1), (3,)), ((), (3,)), ((3,), ()))
_MIXED_LAYOUTS = ("Fortran order", "every other element")  # of one operand alone
_MAX_CODE_BYTES = 2  # a given array of wider integers may hold indices or offsets

_Shapes = Sequence[tuple[int, ...]]


class OperatorTrials:
    """Makes the trials for one implementation. Some may not match it, and are passed over.

    The first case of each kind of dtypes is tried most thoroughly. Kinds that differ only in the
    later inputs' dtypes have the same loops, so the costliest trials of sizes go to one of them.
    """

    def __init__(
        self, operator: ArrayOperator, implementation: Implementation, thinning: int
    ) -> None:
        self._operator, self._implementation, self._thinning = operator, implementation, thinning
        self._random = np.random.default_rng(0)

    def of(self, cases: Sequence[Case]) -> Iterator[Trial]:
        """Everything to try, starting from these cases."""
        operator = self._operator
        taken: Counter[Kind] = Counter()
        first_taken: dict[Kind, CaseSizes] = {}
        first_resized: dict[Kind, CaseSizes] = {}
        varied_together: dict[str, list[set[str]]] = defaultdict(list)  # by the first dtype
        for case in cases:
            problem = problem_of(operator, case)
            kind = kind_of(problem, with_outputs=operator.elementwise)
            sizes = CaseSizes(operator, self._implementation, case)
            is_first = kind not in first_resized
            has_new_loops = not any(names >= set(sizes.usual) for names in varied_together[kind[0]])

            yield from self._in_many_sizes(sizes, problem, is_first, has_new_loops)
            if sizes.as_usual:
                is_early = taken[kind] <= _CASES_IN_EVERY_LAYOUT // self._thinning
                is_by_columns = axis_of(operator, case) == 0  # for which kernels have another loop
                yield from self._at_the_usual_size(sizes.as_usual, is_early or is_by_columns)
            if operator.elementwise and problem.inputs and problem.output.ndim:
                yield from self._elementwise(case, problem, is_first)
            if self._implementation.any_size and is_first:
                yield from self._after_other_sizes(sizes)

            if sizes.is_taken(sizes.as_usual):
                taken[kind] += 1
                first_taken.setdefault(kind, sizes)
                if sizes.usual:
                    first_resized.setdefault(kind, sizes)
                    varied_together[kind[0]].append(set(sizes.usual))
        if self._thinning == 1:
            yield from self._costly(first_taken | first_resized)

    def _costly(self, by_kind: Mapping[Kind, CaseSizes]) -> Iterator[Trial]:
        for sizes in by_kind.values():
            if shared := sizes.grown(LONG_RUN) or sizes.as_usual:
                yield replace(self._filled(shared), beside=self._filled(shared).inputs, threads=1)
            yield from self._long_runs_at_the_limits(sizes)
        # These come last, since a slow reference is spared them, and that renumbers what follows.
        first_dtypes = set()
        for (first_dtype, *_), sizes in by_kind.items():
            has_new_loops = first_dtype not in first_dtypes
            first_dtypes.add(first_dtype)
            for large in sizes.large(each_size=has_new_loops or self._operator.elementwise):
                trial = replace(self._filled(large), threads=1)  # so that it is not cut into parts
                yield trial if self._operator.elementwise else _with_a_marked_tail(trial, large)

    def _filled(self, sized: SizedCase) -> Trial:
        inputs = inputs_for(sized.case, sized.problem, self._random)
        return replace(_trial(sized.problem, inputs), about=sized.about)

    def _in_many_sizes(
        self, sizes: CaseSizes, problem: Problem, is_first: bool, has_new_loops: bool
    ) -> Iterator[Trial]:
        operator, implementation = self._operator, self._implementation
        if is_first:
            effort = Effort.EVERY_LENGTH
        elif operator.elementwise and not _has_several_sizes(sizes.case, problem):
            effort = Effort.A_FEW
        else:
            effort = Effort.EVERY_REMAINDER
        # Where users can configure one kernel for all these sizes, the kit does so too.
        is_wholly_open = all(size is None for info in problem.inputs for size in info.shape)
        any_size = (
            implementation.any_size and is_wholly_open and operator.offers(implementation, problem)
        )
        for sized in itertools.chain(
            sizes.one_at_a_time(effort, self._thinning),
            sizes.all_together(self._thinning) if has_new_loops else (),
            sizes.corners() if is_first or self._thinning == 1 else (),
        ):
            yield replace(self._filled(sized), any_size=any_size)

    def _at_the_usual_size(self, usual: SizedCase, is_thorough: bool) -> Iterator[Trial]:
        trial = self._filled(usual)
        yield trial
        if not is_thorough:
            return
        yield from _in_every_layout(trial)
        if trial.inputs and isinstance(first := trial.inputs[0], np.ndarray):
            for awkward in values.with_awkward_values(first):
                yield trial.with_arguments({0: awkward})
        if not self._operator.elementwise:
            yield from _at_the_limits(trial, usual)
        for case in _in_other_batches(self._operator, usual.case):
            yield self._filled(SizedCase(case, problem_of(self._operator, case)))

    def _long_runs_at_the_limits(self, sizes: CaseSizes) -> Iterator[Trial]:
        """Integer sums are exact, so no accumulator may overflow, whichever axis it runs along."""
        operator, usual = self._operator, sizes.as_usual
        if operator.elementwise or usual is None:
            return
        if not any(values.integer_limits(info.dtype) for info in usual.problem.inputs):
            return
        along_each_axis = [sizes]
        if operator.cores and operator.cores.takes_axis and not isinstance(sizes.case, Resizable):
            for axis in (-1, 0):
                case = Case(*sizes.case.inputs, **sizes.case.keywords | {"axis": axis})
                if is_valid(operator, case) and axis != axis_of(operator, sizes.case):
                    along_each_axis.append(CaseSizes(operator, self._implementation, case))
        for each in along_each_axis:
            for long in each.long_runs():
                yield from _at_the_limits(self._filled(long), long)

    def _after_other_sizes(self, sizes: CaseSizes) -> Iterator[Trial]:
        """Sizes that must be served by what was prepared for another size, or for none."""
        for name, usual in sizes.usual.items():
            small, large = sizes.at({name: usual}), sizes.at({name: usual + 3})
            if small and large:
                smaller, larger = self._filled(small), self._filled(large)
                yield replace(larger, any_size=True)
                if not smaller.quants:  # quantized inputs have no one-shot form
                    yield replace(larger, after=smaller.inputs)
                    yield replace(smaller, after=larger.inputs)

    def _elementwise(self, case: Case, problem: Problem, is_first: bool) -> Iterator[Trial]:
        """Extremes in every pairing, and the layouts and broadcasts of more elements."""
        ndim, dtypes = problem.output.ndim, [info.dtype for info in problem.inputs]
        if -ndim in problem.fixed_axes():
            return

        def shapes(length: int) -> _Shapes:
            """The inputs' shapes, with this length along the output's first axis."""
            return [
                tuple(
                    length if axis == -ndim else size or 3
                    for axis, size in enumerate(info.shape, -info.ndim)
                )
                for info in problem.inputs
            ]

        def with_arrays(arrays: Iterable[Array]) -> Trial:
            """The case's Python numbers stay in place of their arrays."""
            pairs = zip(_input_values(case, problem), arrays, strict=True)
            return _trial(problem, [x if type(x) in NUMBER_TYPES else array for x, array in pairs])

        def filled(each: _Shapes) -> Trial:
            return with_arrays(map(values.ordinary, itertools.repeat(self._random), dtypes, each))

        lengths = (threshold + _ROUND_LENGTH for threshold in (0, *THRESHOLDS))
        length = next((n for n in lengths if self._takes(problem, shapes(n))), _ROUND_LENGTH)
        extremes = values.combined_extremes(self._random, dtypes)
        room = length + len(extremes[0]) // _ROUND_LENGTH * _ROUND_LENGTH
        yield with_arrays(map(values.repeated, extremes, shapes(room)))

        yield from _in_every_layout(filled(shapes(length)))
        if ndim > 1 or not is_first:
            return
        for columns in (3, 96):
            grid = [(length // columns + 7, columns) if shape else () for shape in shapes(length)]
            yield from _in_every_layout(filled(grid))
            if len(grid) > 1:
                for k, broadcast in itertools.product(range(len(grid)), [(), (columns,)]):
                    yield filled([*grid[:k], broadcast, *grid[k + 1 :]])

    def _takes(self, problem: Problem, shapes: _Shapes) -> bool:
        """Whether the selector holds for an elementwise problem on inputs of these shapes."""
        try:
            inputs = tuple(map(reshaped, problem.inputs, shapes))
            shape = np.broadcast_shapes(*shapes)
            outputs = tuple(reshaped(info, shape) for info in problem.outputs)
        except ValidationError:
            return False
        return self._implementation.when(replace(problem, inputs=inputs, outputs=outputs))


def inputs_for(case: Case, problem: Problem, random: np.random.Generator) -> list[object]:
    """The inputs of a case of known sizes, with descriptions filled. Python numbers stay."""

    def data(value: object, info: TensorInfo) -> object:
        if isinstance(value, TensorInfo):
            return values.ordinary(random, info.dtype, known_shape(info))
        if type(value) in NUMBER_TYPES:
            return value
        return data_beside(info, value).astype(info.dtype)

    return list(map(data, _input_values(case, problem), problem.inputs))


def _input_values(case: Case, problem: Problem) -> list[object]:
    by_keyword = [value for name, value in case.params.items() if name not in problem.params]
    return [*case.inputs, *by_keyword][: len(problem.inputs)]


def _has_several_sizes(case: Case, problem: Problem) -> bool:
    """Whether an elementwise case has more than one size to vary, which the first may not have."""
    return isinstance(case, Resizable) or problem.output.shape.count(None) > 1


def _trial(problem: Problem, inputs: Sequence[object]) -> Trial:
    """A trial with the problem's parameters and quantizations, on inputs of any shape."""
    keywords = dict(problem.params)
    if any(info.quant for info in problem.outputs):
        given_ndim = max((x.ndim for x in inputs if isinstance(x, np.ndarray)), default=0)
        more_axes = given_ndim - max((info.ndim for info in problem.inputs), default=0)
        keywords["out"] = tuple(
            TensorInfo([None] * (info.ndim + more_axes), info.dtype, info.quant)
            for info in problem.outputs
        )
    quants = tuple(info.quant for info in problem.inputs)
    return Trial(inputs, keywords, quants if any(quants) else ())


def _in_every_layout(trial: Trial) -> Iterator[Trial]:
    """The trial in each layout, with one operand alone in some, in place, and in windows."""
    yield from (replace(trial, layout=layout) for layout in LAYOUTS)
    arrays = [place for place, x in enumerate(trial.inputs) if isinstance(x, np.ndarray)]
    operands: list[Place] = [*arrays, "out"] if arrays else []
    for place, layout in itertools.product(operands, _MIXED_LAYOUTS):
        yield replace(trial, layout=layout, only=place)
    yield from (replace(trial, in_place=place) for place in arrays)
    yield replace(trial, windows=3)


def _at_the_limits(trial: Trial, sized: SizedCase) -> Iterator[Trial]:
    """The trial with its first two integer arrays wholly at a limit, in every pairing.

    An array that the case itself gives, such as weights, goes only as far as its own extremes.
    """
    stated = by_place(_input_values(sized.case, sized.problem), {})
    limits: dict[Place, tuple[int, ...]] = {}
    for place, array in trial.arguments.items():
        if isinstance(array, np.ndarray) and array.size and values.integer_limits(array.dtype):
            if isinstance(stated.get(place), TensorInfo):
                limits[place] = values.integer_limits(array.dtype)
            elif array.itemsize <= _MAX_CODE_BYTES:
                limits[place] = int(array.min()), int(array.max())
    return trial.with_constants(limits)


def _with_a_marked_tail(trial: Trial, sized: SizedCase) -> Trial:
    """The trial with data that suits a long reduction, in each input that the kit filled."""
    inputs = list(trial.inputs)
    for place, stated in enumerate(_input_values(sized.case, sized.problem)):
        if isinstance(stated, TensorInfo):
            inputs[place] = values.for_a_long_reduction(np.asarray(inputs[place]))
    return replace(trial, inputs=inputs)


def _in_other_batches(operator: ArrayOperator, case: Case) -> Iterator[Case]:
    """The same core dimensions with no batch, with a deeper one, and with broadcast ones."""
    cores, infos = core_dimensions(operator), described(operator, case)
    if cores is None or axis_of(operator, case) != -1:
        return
    for first, others in _BATCHES if len(infos) > 1 else _BATCHES[:2]:
        changed: dict[Place, object] = {}
        for place, info in infos.items():
            core = info.shape[info.ndim - len(cores[int(place)]) :]
            if info.quant is None or info.quant.axis is None:
                batch = first if place == 0 else others
                changed[place] = reshaped(info, (*batch, *core))
        if is_valid(operator, candidate := replaced(case, changed)):
            yield candidate
