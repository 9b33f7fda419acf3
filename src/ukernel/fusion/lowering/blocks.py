"""Running a chain from Python, with its pieces one after another on blocks that fit the cache."""

import itertools
import math
import operator
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from ukernel.core.dtypes import Array
from ukernel.fusion.graph.chain import Chain
from ukernel.fusion.lowering.stages import Frame, LoopStage, Use, stages
from ukernel.runtime.fast_path import placeholder

BLOCK = 1 << 14  # elements; a few temporaries of this size stay in the second-level cache

_MAX_LAYOUTS_KEPT = 16
_SIZE = operator.attrgetter("size")


class Piece(NamedTuple):
    """One step, or a fused run of them. `run` gives a tuple if it has several `results`."""

    run: Callable[..., Any]
    operands: Sequence[int]
    results: Sequence[int]
    takes_out: bool = False


Divide: TypeAlias = Callable[[Chain], list[Piece]]


class PieceRunner:
    """Runs a chain's pieces on whole arrays, dropping each value after its last use."""

    def __init__(self, chain: Chain, pieces: Sequence[Piece]) -> None:
        self._start = [*chain.constants, *[None] * len(chain.steps)]
        self._results = operator.itemgetter(*chain.results)
        spent = _last_used([piece.operands for piece in pieces], chain.results)
        self._pieces = list(zip(pieces, spent, strict=True))
        last = pieces[-1]
        self._writer = last if last.takes_out and tuple(last.results) == chain.results else None

    def run(self, inputs: Sequence[Array], outputs: Sequence[Array]) -> None:
        """Write the results to the outputs: by the last piece itself, if it can."""
        if self._writer:
            values = self._values(inputs, self._pieces[:-1])
            self._writer.run(*[values[k] for k in self._writer.operands], out=tuple(outputs))
            return
        results = self._results(self._values(inputs, self._pieces))
        for out, result in zip(outputs, results if len(outputs) > 1 else [results], strict=True):
            out[...] = result

    def _values(self, inputs: Sequence[Array], pieces: Sequence[Any]) -> list[Any]:
        values: list[Any] = [*inputs, *self._start]
        get = values.__getitem__
        for (run, operands, results, _), dead in pieces:
            if len(results) == 1:
                values[results[0]] = run(*map(get, operands))
            else:
                for k, value in zip(results, run(*map(get, operands)), strict=True):
                    values[k] = value
            for k in dead:
                values[k] = None
        return values


class Blockwise:
    """Runs a chain on arrays of any size. `divide` makes the pieces of the chain, or of a stage."""

    def __init__(self, chain: Chain, divide: Divide) -> None:
        self._chain, self._divide = chain, divide
        self._whole = PieceRunner(chain, divide(chain))
        self._runners: dict[object, PieceRunner] = {}
        self._layouts: dict[object, tuple[list[Any], list[LoopStage]]] = {}

    def run(self, *arguments: Any) -> None:
        """The inputs, the outputs, and a window, which only an elementwise chain is cut by."""
        chain, count = self._chain, len(self._chain.inputs)
        *arrays, window = arguments
        whole = arrays[count].shape
        if window.shape != whole:
            arrays = [_cropped(array, window.slices, whole) for array in arrays]
        if max(map(_SIZE, arrays)) <= BLOCK and chain.keeps_places:
            return self._whole.run(arrays[:count], arrays[count:])

        shapes, in_order = self._staged(tuple([array.shape for array in arrays[:count]]))
        values = dict(enumerate([*arrays[:count], *chain.constants]))
        values |= dict(zip(chain.results, arrays[count:], strict=True))
        reads = [[use.value for use in stage.inputs] for stage in in_order]
        for stage, dead in zip(in_order, _last_used(reads, chain.results), strict=True):
            for value, _ in stage.outputs:
                if value not in values:
                    values[value] = np.empty(shapes[value], chain.infos[value].dtype)
            for value in {use.value for use in stage.inputs} - values.keys():  # a fact
                (subject,) = chain.operands[value]
                array = values.get(subject, placeholder(shapes[subject], np.dtype(bool)))
                values[value] = chain.step(value).action.alone(None)(array)
            self._run_stage(stage, values)
            for value in dead:
                if value >= chain.leaves:
                    del values[value]
        return None

    def _staged(self, layout: tuple[Any, ...]) -> tuple[list[Any], list[LoopStage]]:
        found = self._layouts.get(layout)
        if found is None:
            if len(self._layouts) >= _MAX_LAYOUTS_KEPT:
                self._layouts.clear()
            shapes = self._chain.shapes(layout)
            found = self._layouts[layout] = shapes, stages(self._chain, shapes, 4 * BLOCK)
        return found

    def _run_stage(self, stage: LoopStage, values: dict[int, Array]) -> None:
        key = stage.steps, stage.outputs
        if key not in self._runners:
            self._runners[key] = PieceRunner(stage.chain, self._divide(stage.chain))
        runner, frame = self._runners[key], stage.frame

        def cropped(use: Use, block: Sequence[slice]) -> Array:
            if len(use.index) < values[use.value].ndim:  # a table
                return values[use.value]
            box: Any = (*(block[k] if k >= 0 else slice(None) for k in use.index), ...)
            return values[use.value][box]  # type: ignore[no-any-return]

        whole: Collection[int] = stage.chain.fixed_axes
        if whole and not self._chain.keeps_places:  # its axes may have moved, so none is cut
            whole = range(-len(frame.shape), 0)
        for block in _blocks(frame, whole):
            inputs = [cropped(use, block) for use in stage.inputs]
            runner.run(inputs, [cropped(use, block) for use in stage.outputs])


def _blocks(frame: Frame, fixed_axes: Collection[int]) -> Iterator[tuple[slice, ...]]:
    """Boxes of about `BLOCK` elements, which leave rows and the fixed axes whole."""
    shape = frame.shape
    free = [k for k in range(len(frame.batch)) if k - len(shape) not in fixed_axes]
    size = math.prod(n for k, n in enumerate(shape) if k not in free)
    cuts = [[slice(None)] for _ in shape]
    for axis in reversed(free):
        if shape[axis] * size > BLOCK:
            parts = -(-shape[axis] // max(BLOCK // size, 1))
            length = -(-shape[axis] // parts)
            cuts[axis] = [slice(k, k + length) for k in range(0, shape[axis], length)]
        size *= shape[axis]
    return itertools.product(*cuts)


def _cropped(array: Array, box: Sequence[slice], shape: tuple[int, ...]) -> Array:
    """What a box within `shape` needs of an array that broadcasts against it."""
    if array.shape != shape:
        own = zip(box[len(box) - array.ndim :], array.shape, strict=True)
        box = [slice(None) if size == 1 else cut for cut, size in own]
    index: Any = *box, ...
    return array[index]  # type: ignore[no-any-return]


def _last_used(reads: Sequence[Sequence[int]], kept: Collection[int]) -> list[list[int]]:
    """For each reader, the values that no later one reads."""
    last = {value: number for number, values in enumerate(reads) for value in values}
    dead: list[list[int]] = [[] for _ in reads]
    for value in last.keys() - set(kept):
        dead[last[value]].append(value)
    return dead
