"""What is tried on a row, in order from small to large. The sequence is seeded."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from ukernel.core import dtypes
from ukernel.core.dtypes import Array
from ukernel.core.errors import ValidationError
from ukernel.core.problem import Problem
from ukernel.core.quantization import Quantization
from ukernel.core.tensor_info import TensorInfo
from ukernel.registry.rows import Row
from ukernel.runtime.cases import Case
from ukernel.runtime.operator import Operator
from ukernel.selectors.base import ARRAYS
from ukernel.testing.cases import arrays_for, problem_of
from ukernel.testing.memory import CONTIGUOUS, LAYOUTS
from ukernel.testing.values import combined_extremes, extremes, ordinary

_SHORT_LENGTHS = range(132)  # two of the widest vectors, and every tail
_LONG_LENGTHS = (255, 256, 257, 1025, 4099, 70_001)  # where rows tend to change method
_A_FEW_LENGTHS = (1, 19, 200)
_THRESHOLDS = [2**power + more for power in range(7, 23) for more in (0, 1)]
_ROUND_LENGTH = 192  # suits a row that wants a multiple of its vector
_CASES_IN_EVERY_LAYOUT = 3

_Shapes = Sequence[tuple[int, ...]]


@dataclass(frozen=True)
class Trial:
    """One run of a row: its inputs, what it is configured with, and how the arrays are laid out.

    `in_place` is the position of the input that is also the output. `windows` is how many parts
    the work is done in, or 0 to do it at once.
    """

    inputs: Sequence[Array]
    keywords: Mapping[str, Any] = field(default_factory=dict)
    quants: tuple[Quantization | None, ...] = ()
    layout: str = CONTIGUOUS
    in_place: int | None = None
    windows: int = 0

    def infos(self, arrays: Sequence[Array]) -> list[TensorInfo]:
        """The descriptions of these copies of the inputs."""
        return list(itertools.starmap(TensorInfo.of, itertools.zip_longest(arrays, self.quants)))


def trials(operator: Operator[...], row: Row, cases: Sequence[Case]) -> Iterator[Trial]:
    """Everything to try. Some may not match the row, and are passed over."""
    random = np.random.default_rng(0)
    reached: list[object] = []  # the input dtypes of each case that the row has taken
    for case in cases:
        problem = problem_of(operator, case)
        if not could_match(row, problem):
            continue
        kind = [(info.dtype, bool(info.quant)) for info in problem.inputs]
        is_open = any(None in info.shape for info in problem.inputs)
        if not (is_open and operator.elementwise):
            for length in _SHORT_LENGTHS if is_open and kind not in reached else ():
                yield _trial(problem, arrays_for(operator, case, random, length))
            as_given = _trial(problem, arrays_for(operator, case, random))
            yield as_given
            if reached.count(kind) < _CASES_IN_EVERY_LAYOUT:
                yield from _variations(as_given)
                yield from _with_one_extreme(as_given)
        if operator.elementwise and problem.inputs and problem.output.ndim:
            yield from _any_length(random, problem, row, thorough=kind not in reached)
        if operator.elementwise or is_open or row.when(problem):
            reached.append(kind)


def could_match(row: Row, problem: Problem) -> bool:
    """Whether the row might match this problem at another size or layout."""
    return all(part.reads & ARRAYS or part(problem) for part in row.conditions)


def _trial(problem: Problem, inputs: Sequence[Array]) -> Trial:
    """A trial with the problem's parameters and quantizations, on inputs of any shape."""
    keywords = dict(problem.params)
    if any(info.quant for info in problem.outputs):
        more_axes = max((x.ndim for x in inputs), default=0) - max(
            (info.ndim for info in problem.inputs), default=0
        )
        keywords["out"] = tuple(
            TensorInfo([None] * (info.ndim + more_axes), info.dtype, info.quant)
            for info in problem.outputs
        )
    quants = tuple(info.quant for info in problem.inputs)
    return Trial(inputs, keywords, quants if any(quants) else ())


def _any_length(
    random: np.random.Generator, problem: Problem, row: Row, thorough: bool
) -> Iterator[Trial]:
    """Trials of an elementwise case, whose first axis is given many lengths."""
    ndim, types = problem.output.ndim, [info.dtype for info in problem.inputs]
    if -ndim in problem.fixed_axes():
        return

    def shapes(length: int) -> _Shapes:
        return [
            tuple(length if k == -ndim else n or 3 for k, n in enumerate(info.shape, -info.ndim))
            for info in problem.inputs
        ]

    def filled(sizes: _Shapes) -> Trial:
        return _trial(problem, list(map(ordinary, itertools.repeat(random), types, sizes)))

    enough = (n + _ROUND_LENGTH for n in (0, *_THRESHOLDS))
    base = next((n for n in enough if _takes(row, problem, shapes(n))), _ROUND_LENGTH)
    is_affordable = thorough and base < 1 << 17
    for length in (*_SHORT_LENGTHS, *_LONG_LENGTHS) if is_affordable else _A_FEW_LENGTHS:
        yield filled(shapes(length))
        if base > _ROUND_LENGTH:  # the row takes nothing short, so its tails are tried here
            yield filled(shapes(base + length % len(_SHORT_LENGTHS)))

    pools = combined_extremes(random, types)
    room = base + len(pools[0]) // _ROUND_LENGTH * _ROUND_LENGTH
    yield _trial(problem, list(map(np.resize, pools, shapes(room))))

    yield from _variations(filled(shapes(base)))
    for columns in (3, 96) if ndim == 1 and thorough else ():
        grid = [(base // columns + 7, columns) if shape else () for shape in shapes(base)]
        yield from _variations(filled(grid))
        for k in range(len(grid)) if len(grid) > 1 else ():
            for broadcast in ((), (columns,)):
                yield filled([*grid[:k], broadcast, *grid[k + 1 :]])


def _takes(row: Row, problem: Problem, shapes: _Shapes) -> bool:
    def resized(info: TensorInfo, shape: tuple[int, ...]) -> TensorInfo:
        return TensorInfo(shape, info.dtype, info.quant)

    try:
        inputs = tuple(map(resized, problem.inputs, shapes))
        outputs = tuple(resized(info, np.broadcast_shapes(*shapes)) for info in problem.outputs)
    except ValidationError:
        return False
    return row.when(replace(problem, inputs=inputs, outputs=outputs))


def _variations(trial: Trial) -> Iterator[Trial]:
    yield from (replace(trial, layout=layout) for layout in LAYOUTS)
    yield from (replace(trial, in_place=k) for k in range(len(trial.inputs)))
    yield replace(trial, windows=3)


def _with_one_extreme(trial: Trial) -> Iterator[Trial]:
    """The trial with one element of its first input made NaN, infinite, subnormal or a limit."""
    if not (trial.inputs and trial.inputs[0].size):
        return
    first, *rest = trial.inputs
    name = dtypes.name_of(first.dtype)
    values: Sequence[Any] = dtypes.limits(name) if name in dtypes.INTEGERS else ()
    if name in dtypes.FLOATS:
        values = np.nan, np.inf, -np.inf, extremes(first.dtype)[0]
    for value in values:
        changed = first.copy()
        changed.flat[first.size // 2] = value
        yield replace(trial, inputs=[changed, *rest])
