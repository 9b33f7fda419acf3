"""The Python path of `kernel.run`: every check, then copies where they are needed, then the row."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from ukernel.core.arrays import same_elements
from ukernel.core.dtypes import Array
from ukernel.core.errors import BackendError, ValidationError, summary
from ukernel.core.problem import Problem
from ukernel.core.tensor_info import TensorInfo
from ukernel.core.window import Window
from ukernel.registry.rows import REFERENCE, Row
from ukernel.runtime import checks, scheduler
from ukernel.runtime.loops import NativeLoop, Windowed
from ukernel.runtime.native import NativeRunner
from ukernel.selectors.base import ARRAYS

if TYPE_CHECKING:
    from ukernel.runtime.operator import Operator


# A reference makes wide temporaries. Cut into blocks of this many elements, they stay small.
_REFERENCE_BLOCK = 1 << 16
_REFERENCE_COST = 8  # at the least, over that of a copy


def _declined(*inputs: Any, out: Any = None) -> None:
    """What `attempt` gives for arrays that the cheap call does not know."""


class Execution:
    """A prepared row, and what is needed to run it on any arrays that fit its problem."""

    def __init__(
        self, operator: "Operator[...]", problem: Problem, row: Row, threads: int, pin: str | None
    ) -> None:
        self._operator, self._problem, self._row, self._pin = operator, problem, row, pin
        self._threads = threads
        self._is_open = any(None in info.shape for info in problem.inputs)
        self._takes_strides = self._accepts(lambda info: {"contiguous": False})

        prepared = self._prepare()
        self.assembly: Callable[[], str] | None = getattr(prepared, "assembly", None)
        self._is_windowed = isinstance(prepared, Windowed)
        self._axes = self._own_axes(prepared) if self._is_windowed else self._divisible_axes()
        usual_cost = _REFERENCE_COST if row.name == REFERENCE else 1
        self._cost = prepared.cost if self._is_windowed else usual_cost
        self._native = None
        if isinstance(prepared, NativeLoop):
            prepared = self._native = NativeRunner(prepared, problem, self._takes_strides)
        self._cheap = self._native
        if self._is_windowed and prepared.whole:
            self._cheap = NativeRunner(prepared.whole, problem, repeats_inputs=False)
        self._call = prepared.run if self._is_windowed else prepared
        #: Runs through the cheap call and returns the output, or does nothing and returns None.
        self.attempt = self._cheap.entry(_declined) if self._cheap else _declined

    def __reduce__(self) -> Any:
        problem = self._problem
        return _configure, (
            self._operator,
            problem.inputs,
            problem.outputs,
            problem.params,
            self._pin,
        )

    def entry(self) -> Callable[..., Any]:
        """The quickest way in to `run`."""
        return self._cheap.entry(self.run) if self._cheap else self.run

    def window(self, *values: Any) -> Window:
        """The whole of the work for these inputs."""
        if not values and not self._is_open:
            return self._whole(self._problem.outputs)
        return self._whole(self._outputs_for(checks.fit_inputs(self._problem, values)))

    def run(self, *values: Any, out: Any = None, window: Window | None = None) -> Any:
        """Check the arrays and run. See `Kernel`."""
        inputs = checks.fit_inputs(self._problem, values)
        if window is None and (result := self.attempt(*inputs, out=out)) is not None:
            return result
        infos = self._outputs_for(inputs)
        if out is not None:
            outputs = checks.fit_outputs(infos, out)
        elif window is None:
            outputs = [np.empty(_sized(info), info.dtype) for info in infos]
        else:
            raise ValidationError("window= needs out=, for the other windows to write to as well")
        whole = self._whole(infos)
        work = whole if window is None else checks.fit_window(window, whole, inputs, outputs)
        if work.size or (window is None and any(array.size for array in outputs)):
            self._execute(inputs, outputs, work, threads=self._threads if window is None else 1)
        if out is None or (isinstance(out, tuple) and len(out) == 1):
            return (out or outputs)[0] if len(outputs) == 1 else tuple(outputs)
        return out

    def _prepare(self) -> Any:
        row = self._row
        try:
            prepared = row.prepare(self._problem)
        except Exception as error:
            raise BackendError(f"{self._label()} failed in prepare: {summary(error)}") from error
        if isinstance(prepared, NativeLoop) and not self._operator.elementwise:
            raise BackendError(
                f"{self._label()} is a NativeLoop, but the operator is not elementwise"
            )
        if isinstance(prepared, Windowed) and prepared.whole and self._problem.inputs:
            raise BackendError(f"{self._label()} has whole=, but the operator has inputs")
        if not (callable(prepared) or isinstance(prepared, NativeLoop | Windowed)):
            raise BackendError(f"{self._label()} must prepare a function; it gave {prepared!r}")
        return prepared

    def _label(self) -> str:
        return f"row {self._row.name!r} of {self._row.operator} (backend {self._row.backend!r})"

    def _accepts(self, change: Callable[[TensorInfo], dict[str, Any]]) -> bool:
        """Whether the row would also match if any one operand, or all, were changed so."""
        if not self._row.when.reads & ARRAYS:
            return True
        problem, count = self._problem, len(self._problem.inputs)
        for changed in (None, *range(len(problem.operands))):
            infos = tuple(
                dataclasses.replace(info, **change(info)) if changed in (None, k) else info
                for k, info in enumerate(problem.operands)
            )
            variant = dataclasses.replace(problem, inputs=infos[:count], outputs=infos[count:])
            if not self._row.when(variant):
                return False
        return True

    def _own_axes(self, prepared: Windowed) -> tuple[int, ...]:
        ndim = self._problem.output.ndim
        if not all(-ndim <= axis < ndim for axis in prepared.axes):
            raise BackendError(f"{self._label()} cuts axes {prepared.axes}; the output has {ndim}")
        return tuple(axis % ndim for axis in prepared.axes)

    def _divisible_axes(self) -> tuple[int, ...]:
        """A row whose selector depends on sizes might not take a part, so it gets the whole."""
        operator, ndim = self._operator, self._problem.output.ndim
        if operator.elementwise:
            axes = range(ndim)
        elif operator.split_axis is not None and -ndim <= operator.split_axis < ndim:
            axes = range(ndim)[operator.split_axis :][:1]
        else:
            return ()
        fixed = self._problem.fixed_axes()

        def any_size(axis: int) -> Callable[[TensorInfo], dict[str, Any]]:
            return lambda info: {
                "shape": [None if k == axis else n for k, n in enumerate(info.shape, -info.ndim)]
            }

        return tuple(a for a in axes if a - ndim not in fixed and self._accepts(any_size(a - ndim)))

    def _whole(self, infos: Sequence[TensorInfo]) -> Window:
        return Window.whole(_sized(infos[0]), self._axes)

    def _outputs_for(self, inputs: Sequence[Array]) -> Sequence[TensorInfo]:
        problem = self._problem
        if not self._is_open:
            return problem.outputs
        sized = [
            TensorInfo(array.shape, info.dtype, info.quant)
            for array, info in zip(inputs, problem.inputs, strict=True)
        ]
        return self._operator.infer_outputs(sized, problem.outputs, problem.params)

    def _execute(
        self, inputs: list[Array], outputs: list[Array], work: Window, threads: int
    ) -> None:
        in_place = self._operator.elementwise
        safe = [
            array.copy()
            if any(
                np.may_share_memory(array, out) and not (in_place and same_elements(array, out))
                for out in outputs
            )
            else array
            for array in inputs
        ]
        touched = _bytes_in([*safe, *outputs])
        parts = scheduler.part_count(touched * self._cost, threads)

        def run(piece: Window) -> None:
            blocks = piece.size // _REFERENCE_BLOCK if self._row.name == REFERENCE else 0
            for part in piece.split(blocks) if blocks > 1 else [piece]:
                self._run_part(safe, outputs, part, touched)

        pieces = work.split(parts) if parts > 1 else [work]
        if len(pieces) > 1:
            scheduler.share(run, pieces, threads)
            return
        run(work)
        is_whole = work.shape == outputs[0].shape and threads == self._threads
        suits = is_whole and (self._native or outputs[0].flags.c_contiguous)  # as `whole` needs
        if self._cheap and suits and all(map(self._is_usable, (*inputs, *outputs))):
            self._cheap.admit([*inputs, *outputs], touched)

    def _run_part(
        self, inputs: list[Array], outputs: list[Array], part: Window, touched: int
    ) -> None:
        shape = outputs[0].shape
        if part.shape != shape and not self._is_windowed:
            inputs, outputs = ([crop(a, part, shape) for a in side] for side in (inputs, outputs))
        if self._operator.elementwise and not (self._native or self._is_windowed):
            outputs = [np.atleast_1d(out) for out in outputs]
            shape = outputs[0].shape
            inputs = [a if a.shape == shape else np.broadcast_to(a, shape) for a in inputs]
        inputs = [a if self._is_usable(a) else a.astype(_native(a), order="C") for a in inputs]
        targets = [a if self._is_usable(a) else np.empty(a.shape, _native(a)) for a in outputs]
        if self._native:
            self._native(*inputs, *targets, touched=touched)
        else:
            with np.errstate(all="ignore"):
                self._call(*inputs, *targets, *([part] if self._is_windowed else []))
        written: Any = (*part.slices, ...) if self._is_windowed else ...
        for out, target in zip(outputs, targets, strict=True):
            if target is not out:
                out[written] = target[written]

    def _is_usable(self, array: Array) -> bool:
        """Whether the row may be given this array itself. Plans hide strides from native loops."""
        flags = array.flags
        has_layout = flags.c_contiguous or self._takes_strides or self._native is not None
        return flags.aligned and array.dtype.isnative and has_layout


def crop(array: Array, part: Window, shape: tuple[int, ...]) -> Array:
    """What a part of an output of `shape` needs of an array that broadcasts against it."""
    cuts = [
        cut if size == full else slice(None)
        for cut, size, full in zip(part.slices[::-1], array.shape[::-1], shape[::-1], strict=False)
    ]
    index: Any = ..., *cuts[::-1]
    return array[index]  # type: ignore[no-any-return]


def _bytes_in(arrays: Sequence[Array]) -> int:
    return sum(array.nbytes for array in arrays)


def _sized(info: TensorInfo) -> tuple[int, ...]:
    """A shape that was inferred from arrays, and so has no unknown size."""
    return cast("tuple[int, ...]", info.shape)


def _native(array: Array) -> np.dtype[Any]:
    return array.dtype if array.dtype.isnative else array.dtype.newbyteorder("=")


def _configure(operator: "Operator[...]", inputs: Any, out: Any, params: Any, pin: Any) -> Any:
    return operator.configure(*inputs, out=out, kernel=pin, **params)
