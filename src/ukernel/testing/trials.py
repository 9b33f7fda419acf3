"""What is tried on a row, in order from small to large. The sequence is seeded."""

import dataclasses
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ukernel.core import dtypes
from ukernel.core.arrays import as_array, is_untyped, with_dtype_of
from ukernel.core.dtypes import Array
from ukernel.core.errors import ValidationError
from ukernel.core.problem import Problem
from ukernel.core.tensor_info import TensorInfo
from ukernel.ops.common import available
from ukernel.registry.rows import Row
from ukernel.runtime.cases import Case
from ukernel.runtime.operator import Operator
from ukernel.testing.memory import CONTIGUOUS, LAYOUTS
from ukernel.testing.values import combined_extremes, extremes, ordinary

# Two of the widest vectors and every tail; then sizes at which rows tend to change method.
_EVERY_SHORT_LENGTH = (*range(132), 255, 256, 257, 1025, 4099, 70_001)
_A_FEW_LENGTHS = (1, 19, 200)
_FOR_CHOOSY_ROWS = [2**power + more for power in range(7, 23) for more in (0, 1)]
_CASES_IN_EVERY_LAYOUT = 3


@dataclass(frozen=True)
class Trial:
    """One run of a row. `problem` is the case that it comes from, which may have other shapes."""

    problem: Problem
    inputs: Sequence[Array]
    layout: str = CONTIGUOUS
    in_place: int | None = None
    windows: int = 0

    def arguments(self, inputs: Sequence[Array]) -> tuple[list[TensorInfo], dict[str, Any]]:
        """What to configure with, for these arrays."""
        described = zip(inputs, self.problem.inputs, strict=True)
        params: Mapping[str, Any] = self.problem.params
        outputs = tuple(
            TensorInfo([None] * info.ndim, info.dtype, info.quant) for info in self.problem.outputs
        )
        out = {"out": outputs} if any(info.quant for info in outputs) else {}
        return [TensorInfo.of(array, info.quant) for array, info in described], {**params, **out}

    def describe(self, row: str) -> str:
        """The trial, as code that repeats it."""
        lines = [f"x{k} = {_literal(array)}" for k, array in enumerate(self.inputs)]
        infos, keywords = self.arguments(self.inputs)
        names = [f"x{k}" for k in range(len(infos))]
        given = [
            f"uk.TensorInfo.of({x}, uk.{i.quant!r})" if i.quant else x
            for x, i in zip(names, infos, strict=True)
        ]
        given += [f"{name}={_literal(value)}" for name, value in keywords.items()]
        lines.append(f"op = uk.operators()[{self.problem.operator!r}]")
        lines.append(f"kernel = op.configure({', '.join([*given, f'kernel={row!r}'])})")
        out = [] if self.in_place is None else [f"out=x{self.in_place}"]
        split = f", in {self.windows} windows" if self.windows else ""
        lines.append(f"kernel.run({', '.join(names + out)})  # arrays: {self.layout}{split}")
        return "\n".join(f"    {line}" for line in lines)


def cases_of(operator: Operator[...], given: Iterable[Any] | None = None) -> list[Case]:
    """The given cases, or the operator's own; an elementwise one can do without."""
    if given is None and operator.definition.cases:
        given = operator.definition.cases()
    if given is not None:
        return [
            case
            if isinstance(case, Case)
            else Case(*case)
            if isinstance(case, tuple)
            else Case(case)
            for case in given
        ]
    names = available(("float32", *dtypes.ALL)) if operator.elementwise else []
    count = len(operator.signature.inputs)
    guesses = [Case(*[TensorInfo((None,), name)] * count) for name in dict.fromkeys(names)]
    return [c for c in guesses if operator.validate(*c.inputs, kernel="reference")]


def trials(operator: Operator[...], row: Row, cases: Sequence[Case]) -> Iterator[Trial]:
    """Everything to try. Some may not match the row, and are passed over."""
    random, reached = np.random.default_rng(0), 0
    for case in cases:
        problem = operator.problem(*case.inputs, **case.keywords)
        if not could_match(row, problem):
            continue
        values, _ = operator.signature.bind(case.inputs, case.params)
        pairs = list(zip(values, problem.inputs, strict=True))
        if any(None in info.shape for info in problem.inputs) and operator.elementwise:
            yield from _any_length(random, problem, row, thorough=reached == 0)
        else:
            as_given = Trial(problem, [_data(random, value, info) for value, info in pairs])
            yield as_given
            if reached < _CASES_IN_EVERY_LAYOUT:
                yield from _variations(as_given)
                yield from _with_non_finite(as_given)
            if operator.elementwise and problem.output.ndim:
                yield from _any_length(random, problem, row, thorough=reached == 0)
        reached += 1


def could_match(row: Row, problem: Problem) -> bool:
    """Whether the row might match this problem at another size or layout."""
    parts = row.when.parts if row.when.joiner == "and" else [row.when]
    return all(part(problem) or "arrays" in part.reads for part in parts)


def _any_length(
    random: np.random.Generator, problem: Problem, row: Row, thorough: bool
) -> Iterator[Trial]:
    """Trials of an elementwise case, whose first axis is given many lengths."""
    ndim, can_resize = problem.output.ndim, -problem.output.ndim not in problem.fixed_axes()
    if not can_resize:
        return

    def shapes(length: int) -> list[tuple[int, ...]]:
        return [
            tuple(length if k == -ndim else n or 3 for k, n in enumerate(info.shape, -info.ndim))
            for info in problem.inputs
        ]

    def filled(sizes: Sequence[tuple[int, ...]]) -> Trial:
        pairs = zip(problem.inputs, sizes, strict=True)
        return Trial(problem, [ordinary(random, info.dtype, shape) for info, shape in pairs])

    lengths = _EVERY_SHORT_LENGTH if thorough else _A_FEW_LENGTHS
    least = next((n for n in (0, *_FOR_CHOOSY_ROWS) if _takes(row, problem, shapes(n + 192))), 0)
    for length in lengths if least < 1 << 16 else _A_FEW_LENGTHS:
        yield filled(shapes(length))
        if least:
            yield filled(shapes(least + 192 + length % 132))

    awkward = combined_extremes(random, [info.dtype for info in problem.inputs])
    sizes = shapes(least + 192 * (len(awkward[0]) // 192 + 1))
    yield Trial(
        problem, [np.resize(pool, shape) for pool, shape in zip(awkward, sizes, strict=True)]
    )

    base = shapes(least + 192)
    yield from _variations(filled(base))
    if ndim == 1 and thorough:
        for columns in (3, 96):
            grid = [((least + 192) // columns + 7, columns) if shape else () for shape in base]
            yield from _variations(filled(grid))
            for k, shape in itertools.product(range(len(base) * (len(base) > 1)), ((), (columns,))):
                yield filled([*grid[:k], shape, *grid[k + 1 :]])


def _takes(row: Row, problem: Problem, shapes: Sequence[tuple[int, ...]]) -> bool:
    pairs = zip(
        problem.operands,
        [*shapes, *[np.broadcast_shapes(*shapes)] * len(problem.outputs)],
        strict=True,
    )
    try:
        infos = tuple(TensorInfo(shape, info.dtype, info.quant) for info, shape in pairs)
    except ValidationError:
        return False
    return row.when(
        dataclasses.replace(problem, inputs=infos[: len(shapes)], outputs=infos[len(shapes) :])
    )


def _variations(trial: Trial) -> Iterator[Trial]:
    yield from (dataclasses.replace(trial, layout=layout) for layout in LAYOUTS)
    yield from (dataclasses.replace(trial, in_place=k) for k in range(len(trial.inputs)))
    yield dataclasses.replace(trial, windows=3)


def _with_non_finite(trial: Trial) -> Iterator[Trial]:
    """The trial with one element of its first input made NaN, infinite or subnormal."""
    if trial.inputs and trial.inputs[0].size and trial.inputs[0].dtype.name in dtypes.FLOATS:
        first, *rest = trial.inputs
        for value in (np.nan, np.inf, -np.inf, extremes(first.dtype)[0]):
            changed = first.copy()
            changed.flat[first.size // 2] = value
            yield dataclasses.replace(trial, inputs=[changed, *rest])


def _data(random: np.random.Generator, value: Any, info: TensorInfo) -> Array:
    if isinstance(value, TensorInfo):
        return ordinary(random, info.dtype, tuple(19 if n is None else n for n in info.shape))
    return with_dtype_of(info, value) if is_untyped(value) else as_array(value).astype(info.dtype)


def _literal(value: Any) -> str:
    if isinstance(value, tuple) and value and isinstance(value[0], TensorInfo):
        shown = (f"uk.TensorInfo({i.shape}, {i.dtype_name!r}, uk.{i.quant!r})" for i in value)
        return f"({', '.join(shown)},)"
    if not isinstance(value, np.ndarray):
        return f"uk.{value!r}" if type(value).__name__ == "Quantization" else repr(value)
    name = value.dtype.name
    if value.size > 300 or not value.size:
        return f"np.random.default_rng(0).normal(0, 3, {value.shape}).astype({name!r})"
    numbers = str(value.tolist()).replace("nan", "np.nan").replace("inf", "np.inf")
    return f"np.array({numbers}, {name!r})"
