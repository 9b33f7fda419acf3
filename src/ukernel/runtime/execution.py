"""A prepared row, run on any arrays that fit its problem: checks, then copies, then the runner.

A call that needs no copy is recorded, and the cheap call takes any like it from then on.
"""

import dataclasses
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias, cast

import numpy as np

from ukernel.core import tensors
from ukernel.core.arrays import same_elements
from ukernel.core.dtypes import Array
from ukernel.core.errors import BackendError, ValidationError
from ukernel.core.parameters import outlined
from ukernel.core.problem import Problem
from ukernel.core.strided import Strided
from ukernel.core.tensor_info import TensorInfo
from ukernel.core.window import Window
from ukernel.interop.numbers import SCALAR_TYPES, plain_range
from ukernel.process import float_mode
from ukernel.registry.implementations import failure_in_prepare
from ukernel.registry.selection import Selection
from ukernel.runtime import checks, precompile, watching
from ukernel.runtime.adapters import Site, runner_for
from ukernel.runtime.compiler import compiler, new_fast_path
from ukernel.runtime.definition import Definition
from ukernel.runtime.fast_path import Record, Recording, placeholder
from ukernel.runtime.prepared import NativeLoop, NeedsContiguous
from ukernel.runtime.runners import NotRecordable

Infos: TypeAlias = Sequence[TensorInfo]


@dataclasses.dataclass(frozen=True)
class Scope:
    """Which calls, besides the one at hand, a record is to cover.

    `any_size` opens the sizes that the problem fixes. `outputs_for(inputs, out)` checks the
    operands' descriptions. `narrower` has, by input, the integer dtypes whose numbers belong to
    another kernel. `add_arguments` adds any that follow the inputs.
    """

    outputs_for: Callable[[Infos, Infos], Infos]
    any_size: bool = False
    narrower: Mapping[int, Sequence[str]] = dataclasses.field(default_factory=dict)
    add_arguments: Callable[[Recording], None] = lambda recording: None


class Execution:
    """`reduced` is how it is pickled: as the arguments from which to select again."""

    def __init__(
        self,
        definition: Definition,
        selection: Selection,
        threads: int,
        reduced: Any,
        label: watching.Label,
    ) -> None:
        self._definition, self._problem = definition, selection.problem
        self._threads, self._reduced, self._label = threads, reduced, label
        self._is_open = any(None in info.shape for info in self._problem.inputs)
        site = Site(selection.chosen(), selection.problem, definition.cores, label)
        self.prepared = _prepare(site, definition.as_prepared(selection.problem_for_chosen))
        self._runner = runner_for(self.prepared, site)
        self.assembly = self._runner.terms.assembly
        # An elementwise row that divides its own work also broadcasts for itself.
        is_as_given = site.is_elementwise and self._runner.terms.own_axes is not None
        self._cores = None if is_as_given else definition.cores
        self._entry = new_fast_path()

    def __reduce__(self) -> Any:
        return self._reduced

    def entry(self) -> Callable[..., Any]:
        """The quickest way in to `run`."""
        return self._entry.function(self.run)

    def precompile(self, values: Sequence[Any], out: Any) -> None:
        """Build the code for every size. Arrays among these show the layout that is to come."""
        problem, native = self._problem, compiler()
        if native is None or not self._runner.is_native:
            return
        is_a_loop = type(self.prepared) is NativeLoop and self._cores and not self._cores.signature
        if is_a_loop and all(x.contiguous for x in problem.operands):
            native.precompile_loop(self.prepared, problem, self._threads)
            return
        count, samples = len(problem.inputs), []
        arrays = [*[*values, *[None] * count][:count], *checks.listed_outputs(out)]
        stated = [
            n for x in outlined(problem.params).values() if type(x) is np.ndarray for n in x.shape
        ]
        for infos in precompile.spanning(problem.inputs, stated, lambda x: self._inferred(x, ())):
            laid_out = list(itertools.starmap(_laid_out, itertools.zip_longest(infos, arrays)))
            inputs, outputs = laid_out[:count], laid_out[count:]
            if any(x.size for x in outputs):
                whole = [(0, size) for size in outputs[0].shape]
                samples.append((self._arranged(inputs, outputs), whole))
        self._runner.precompile(samples, self._threads)

    def window(self, *values: Any) -> Window:
        """The whole of the work for these inputs."""
        if not values and not self._is_open:
            return self._whole(_sized(self._problem.output))
        return self._whole(_sized(self._outputs_for(checks.fit_inputs(self._problem, values))[0]))

    @tensors.untraced
    def run(self, *values: Any, out: Any = None, window: Window | None = None) -> Any:
        """Check the arrays and run. See `Kernel`."""
        inputs = checks.fit_inputs(self._problem, values)
        given = [] if out is None else checks.fit_outputs(self._problem.outputs, out)
        self._definition.require_aligned(values, out, self._problem.params)
        if window is not None and out is None:
            raise ValidationError("window= needs out=, for the other windows to write to as well")
        try:
            result = None if window is not None else self._run_cheaply(values, inputs, given)
            if result is None:
                started = watching.clock() if watching.is_on else None
                result = self._run_in_python(inputs, given, window)
                if started is not None:
                    watching.note(self._label, started)
        except (KeyboardInterrupt, BackendError):  # some of the output may have been written
            tensors.note_writes(checks.listed_outputs(out))
            raise
        return result if out is None else checks.as_returned(out)

    def record(self, values: Sequence[Any], given: Sequence[Array], scope: Scope) -> Record | None:
        """A record of a call that `can_record`, unless it needs Python's help."""
        native = compiler()
        assert native is not None
        recording, problem = native.recording(self._threads), self._problem
        try:
            inputs = [self._argument(recording, k, x, scope) for k, x in enumerate(values)]
            scope.add_arguments(recording)
            outputs = [
                recording.array(array, _may_vary(info, scope), is_output=True)
                for array, info in zip(given, problem.outputs, strict=False)
            ]
            described = list(map(_as_traced, problem.inputs, inputs, values))
            out = list(map(_as_traced, problem.outputs, outputs, given))
            try:
                infos = scope.outputs_for(described, out)
            except Exception:  # it passed on real sizes, so it does what only an int allows
                return None
            with float_mode.standard(), watching.compiling(self._label):
                self._trace(recording, inputs, outputs, infos)
            return recording.finish(
                self._runner.terms.in_place, self._definition.scalars, self._label
            )
        except (NotRecordable, NeedsContiguous):
            return None

    def _run_cheaply(self, values: Sequence[Any], inputs: list[Array], given: list[Array]) -> Any:
        out, result = tuple(given) or None, None
        has_numbers = any(type(value) in SCALAR_TYPES for value in values)
        pairs = zip(values, inputs, strict=True)
        with_numbers = [value if type(value) in SCALAR_TYPES else array for value, array in pairs]
        forms = [with_numbers, inputs] if has_numbers else [inputs]
        for arguments in forms:
            if (result := self._entry.attempt(*arguments, out=out)) is not None:
                return result
        self._outputs_for(inputs, given)  # the errors come from real sizes
        for arguments in forms if self.can_record(inputs, given) and self._entry.has_room() else ():
            if record := self.record(arguments, given, Scope(self._inferred)):
                self._entry.add(record)
                return self._entry.attempt(*arguments, out=out)
        return None

    def _run_in_python(self, inputs: list[Array], given: list[Array], window: Window | None) -> Any:
        infos = self._outputs_for(inputs, given)
        shapes = list(map(_sized, infos))
        whole = self._whole(shapes[0])
        work = whole if window is None else checks.fit_window(window, whole, inputs, given)
        sources = [Strided.of(x.copy() if self._overlaps(x, given) else x) for x in inputs]
        if not given and all(x.dtype.isnative and x.flags.aligned for x in inputs):
            stand_ins = [
                Strided.packed(0, *pair) for pair in zip(shapes, _dtypes(infos), strict=True)
            ]
            if arrays := self._for_making(sources, stand_ins):
                blanks = map(placeholder, shapes, _dtypes(infos))
                return self._runner.make(*[x.array() for x in arrays[: len(inputs)]], *blanks)

        outputs = given or list(map(np.empty, shapes, _dtypes(infos)))
        if work.size or (window is None and any(array.size for array in outputs)):
            arrays = self._arranged(sources, list(map(Strided.of, outputs)))
            self._runner.run(arrays, work, self._threads if window is None else 1)
        results = [x[()] if self._definition.scalars and not x.ndim else x for x in outputs]
        return results[0] if len(results) == 1 else tuple(results)

    def _trace(
        self, recording: Recording, inputs: list[Strided], outputs: list[Strided], infos: Infos
    ) -> None:
        if not outputs:
            stand_ins = [Strided.packed(0, _sized(info), info.dtype) for info in infos]
            if arrays := self._for_making(inputs, stand_ins):
                return self._runner.record(recording, arrays)
            outputs = [recording.new_output(x.shape, x.dtype) for x in stand_ins]
        if any(array.size for array in outputs):
            recording.window = [(0, size) for size in outputs[0].shape]
            self._runner.record(recording, self._arranged(inputs, outputs))
        return None

    def _for_making(self, inputs: list[Strided], stand_ins: list[Strided]) -> list[Strided]:
        """The arranged arrays, if the row's own results can serve as these outputs; else none."""
        if not self._runner.can_make_outputs or not all(x.ndim and x.size for x in stand_ins):
            return []
        arrays = self._arranged(inputs, stand_ins)
        are_as_wanted = all(map(Strided.is_like, arrays[len(inputs) :], stand_ins))
        return arrays if are_as_wanted and self._runner.makes_outputs(arrays, self._threads) else []

    def can_record(self, values: Sequence[Any], given: Sequence[Array]) -> bool:
        """Whether these inputs and outputs can be used as they are, with no copy."""
        arrays = [value for value in values if type(value) not in SCALAR_TYPES]
        operands = [*arrays, *given]
        return (
            (native := compiler()) is not None
            and native.can_record(len(self._problem.operands))
            and all(
                type(x) is np.ndarray and x.flags.aligned and x.dtype.isnative for x in operands
            )
            and sum(x.ndim for x in operands) <= 128
            and not any(self._overlaps(array, given) for array in arrays)
            and not any(np.may_share_memory(x, y) for k, x in enumerate(given) for y in given[:k])
        )

    def _argument(self, recording: Recording, position: int, value: Any, scope: Scope) -> Strided:
        info = self._problem.inputs[position]
        if type(value) is np.ndarray:
            return recording.array(value, _may_vary(info, scope))
        bounds = plain_range(value, info, scope.narrower.get(position, ()))
        if bounds is None:
            raise NotRecordable
        return recording.number(type(value), info.dtype, *bounds)

    def _overlaps(self, array: Array, outputs: Sequence[Array]) -> bool:
        """Whether this input must be copied before these outputs are written."""
        in_place = self._runner.terms.in_place
        return any(
            np.may_share_memory(array, out) and not (in_place and same_elements(array, out))
            for out in outputs
        )

    def _arranged(self, inputs: list[Strided], outputs: list[Strided]) -> list[Strided]:
        if self._cores is None:
            return [*inputs, *outputs]
        return self._cores.arrange(inputs, outputs, self._problem.params)

    def _whole(self, shape: tuple[int, ...]) -> Window:
        return Window.whole(shape, self._runner.terms.axes)

    def _outputs_for(self, inputs: Sequence[Array], given: Sequence[Array] = ()) -> Infos:
        problem = self._problem
        if not self._is_open:
            return problem.outputs
        return self._inferred(
            list(map(_as_traced, problem.inputs, inputs, inputs)),
            list(map(_as_traced, problem.outputs, given, given)),
        )

    def _inferred(self, inputs: Infos, out: Infos) -> Infos:
        problem = self._problem
        if not self._is_open:
            return problem.outputs
        return self._definition.outputs(inputs, out or problem.outputs, outlined(problem.params))


def _prepare(site: Site, problem: Problem) -> Any:
    try:
        return site.implementation.prepare(problem)
    except Exception as error:
        raise failure_in_prepare(site.implementation, problem, error) from error


def _laid_out(info: TensorInfo, given: Any) -> Strided:
    array = Strided.packed(0, info.shape, info.dtype)
    is_a_model = type(given) is np.ndarray and not given.flags.c_contiguous
    return dataclasses.replace(array, strides=given.strides) if is_a_model else array


def _may_vary(info: TensorInfo, scope: Scope) -> list[bool]:
    return [scope.any_size or size is None for size in info.shape]


def _as_traced(info: TensorInfo, array: Strided | Array, value: Any) -> TensorInfo:
    """An operand's description, with the shape of `array` and the layout of `value`."""
    contiguous = type(value) is not np.ndarray or value.flags.c_contiguous
    return TensorInfo(array.shape, info.dtype, info.quant, contiguous=contiguous, weak=info.weak)


def _dtypes(infos: Infos) -> list[np.dtype[Any]]:
    return [info.dtype for info in infos]


def _sized(info: TensorInfo) -> tuple[int, ...]:
    """A shape that was inferred from arrays, and so has no unknown size."""
    return cast("tuple[int, ...]", info.shape)
