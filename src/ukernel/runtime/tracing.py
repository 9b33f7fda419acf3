"""Traces a kernel's calls for the fast path: one call, or every size at `configure`."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, TypeAlias, cast

import numpy as np

from ukernel.core.dtypes import Array
from ukernel.core.errors import ValidationError, is_an_interruption, summary
from ukernel.core.parameters import outlined
from ukernel.core.sizes import usually
from ukernel.core.sizes.paths import NotOpen, Path, every_path, splitting_lines
from ukernel.core.sizes.ranges import Ranges
from ukernel.core.sizes.tape import Tape
from ukernel.core.strided import Strided
from ukernel.core.tensor_info import Shape, TensorInfo
from ukernel.core.window import Window
from ukernel.interop.numbers import plain_range
from ukernel.runtime.adapters import Site
from ukernel.runtime.compiler import compiler
from ukernel.runtime.cores import Cores
from ukernel.runtime.definition import Definition
from ukernel.runtime.fast_path import Record, Recording
from ukernel.runtime.prepared import NeedsContiguous
from ukernel.runtime.runners import NotRecordable, Runner

Infos: TypeAlias = Sequence[TensorInfo]
#: An operand of the call that is traced: an array, a number, or `None` for one as it was described.
Example: TypeAlias = Array | float | None

NO_VALID_SIZES = "no sizes are valid"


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


class Examples(NamedTuple):
    """The operands of a call that is traced. With `has_window` and no `window`, any is covered."""

    inputs: Sequence[Example]
    outputs: Sequence[Array | None] = ()
    has_window: bool = False
    window: Window | None = None


class SizeCoverage(NamedTuple):
    """What tracing for every size gave: so many tapes, which part at these lines."""

    records: Sequence[Record] = ()
    tapes: int = 0
    splits: Sequence[str] = ()
    obstacle: str = ""


@dataclasses.dataclass(frozen=True)
class CallTracer:
    """One kernel's shape rules and its runner. With no `cores`, operands are passed as they are."""

    definition: Definition
    site: Site
    runner: Runner
    cores: Cores | None
    threads: int

    @property
    def is_open(self) -> bool:
        """Whether the kernel was configured for more than one shape."""
        return any(None in info.shape for info in self.site.problem.inputs)

    def record(self, call: Examples, scope: Scope | None = None) -> list[Record]:
        """Records of a valid call that needs no copy. There are none if it needs Python's help.

        Where rows are contiguous, an open kernel's plan is traced on open sizes. It then asks for
        the code that `configure` built, and its tape serves the other sizes of this layout. For
        other layouts, general code can be many times slower than that for the actual sizes.
        """
        with self.site.tracing():
            is_general = scope is None and self.is_open and self.runner.is_a_plan
            if is_general and all(map(self._has_contiguous_rows, (*call.inputs, *call.outputs))):
                try:
                    return self._finish(self._trace(Tape(Ranges()), call, scope))
                except Exception as error:  # a real fault is raised again below
                    if is_an_interruption(error):
                        raise
            try:
                return self._finish(self._trace(Tape(), call, scope))
            except (NotRecordable, NeedsContiguous):
                return []

    def record_every_size(self, call: Examples) -> SizeCoverage:
        """Records that serve all valid calls like this one, and the code that they name.

        An error in a plan is raised only if no path avoids it, since no sizes may take its path.
        """
        failures: list[Exception] = []

        def trace(path: Path) -> Recording | None:
            try:
                return self._trace(Tape(Ranges(), path), call, None)
            except ValidationError:
                raise
            except Exception as error:
                if is_an_interruption(error):
                    raise
                failures.append(error)
                path.open_branches.clear()
                return None

        try:
            found = [(path, recording) for path, recording in every_path(trace) if recording]
        except NotOpen as obstacle:
            return SizeCoverage(obstacle=str(obstacle))
        faults = [x for x in failures if not isinstance(x, NotRecordable | NeedsContiguous)]
        if faults and not found:
            raise faults[0]
        records = [record for _, recording in found for record in self._finish(recording)]
        splits = splitting_lines([path for path, _ in found])
        if failures:
            return SizeCoverage(records, len(found), splits, obstacle=summary(failures[0]))
        return SizeCoverage(records, len(found), splits, obstacle="" if found else NO_VALID_SIZES)

    def outputs_for(self, inputs: Infos, out: Infos) -> Infos:
        """The outputs for these inputs, checked against `out` if that is given."""
        problem = self.site.problem
        if not self.is_open:
            return problem.outputs
        return self.definition.outputs(inputs, out or problem.outputs, outlined(problem.params))

    def arranged(self, inputs: list[Strided], outputs: list[Strided]) -> list[Strided]:
        """The operands as the runner takes them."""
        if self.cores is None:
            return [*inputs, *outputs]
        return self.cores.arrange(inputs, outputs, self.site.problem.params)

    def arranged_for_making(self, inputs: list[Strided], infos: Infos) -> list[Strided]:
        """The operands, if the implementation's own results can serve as the outputs."""
        if not self.runner.can_make_outputs:
            return []
        outputs = [Strided.packed(0, sized(info), info.dtype) for info in infos]
        if not all(x.ndim and x.size for x in outputs):
            return []
        arrays = self.arranged(inputs, outputs)
        are_as_wanted = all(map(Strided.is_like, arrays[len(inputs) :], outputs))
        return arrays if are_as_wanted and self.runner.makes_outputs(arrays, self.threads) else []

    def _trace(self, tape: Tape, call: Examples, scope: Scope | None) -> Recording:
        native, problem, scope = compiler(), self.site.problem, scope or Scope(self.outputs_for)
        assert native is not None
        recording = native.recording(1 if call.has_window else self.threads, tape)
        inputs = [self._argument(recording, k, x, scope) for k, x in enumerate(call.inputs)]
        scope.add_arguments(recording)
        outputs = [
            recording.array(*_operand(info, array, scope), is_output=True)
            for info, array in zip(problem.outputs, call.outputs, strict=False)
        ]
        try:
            infos = scope.outputs_for(
                list(map(described, problem.inputs, inputs, call.inputs)),
                list(map(described, problem.outputs, outputs, call.outputs)),
            )
        except Exception as error:
            is_a_refusal = isinstance(error, ValidationError) and not error.__cause__
            is_a_signal = isinstance(error, NotRecordable) or (tape.path and is_a_refusal)
            if is_a_signal or is_an_interruption(error):
                raise
            raise NotRecordable("its shape rule needs real ints") from error

        if not outputs:
            if arrays := self.arranged_for_making(inputs, infos):
                self.runner.record(recording, arrays)
                return recording
            outputs = [recording.new_output(sized(info), info.dtype) for info in infos]
        if call.has_window:
            recording.take_window(outputs[0].shape, self.runner.terms.axes, call.window)
        else:
            recording.window = [(0, size) for size in outputs[0].shape]
        if any(usually(array.size != 0) for array in outputs):
            whole = self.arranged(inputs, outputs)
            parts = self.runner.cut(whole, recording.window) if call.has_window else whole
            self.runner.record(recording, parts)
            tape.require_innermost(tape.body)
        return recording

    def _has_contiguous_rows(self, example: Example) -> bool:
        """Where the operands may be matrices, contiguous columns are as good."""
        if not isinstance(example, np.ndarray) or example.flags.c_contiguous:
            return True
        has_matrices = self.cores is None or any(len(x) == 2 for x in self.cores.inputs)
        last_strides = example.strides[-2:] if has_matrices else example.strides[-1:]
        return example.itemsize in last_strides

    def _finish(self, recording: Recording) -> list[Record]:
        return recording.finish(
            self.runner.terms.in_place, self.definition.scalars, self.site.watched_as
        )

    def _argument(
        self, recording: Recording, position: int, value: Example, scope: Scope
    ) -> Strided:
        info = self.site.problem.inputs[position]
        if value is None or isinstance(value, np.ndarray):
            return recording.array(*_operand(info, value, scope))
        bounds = plain_range(value, info, scope.narrower.get(position, ()))
        if bounds is None:
            raise NotRecordable("a number is outside the range that the fast path converts")
        return recording.number(type(value), info.dtype, *bounds)


def _operand(
    info: TensorInfo, example: Array | None, scope: Scope
) -> tuple[Shape, np.dtype[np.generic], Array | None]:
    """The arguments of `Recording.array`."""
    shape = (None,) * info.ndim if scope.any_size else info.shape
    return shape, info.dtype if example is None else example.dtype, example


def described(info: TensorInfo, array: Strided | Array, example: object) -> TensorInfo:
    """An operand's description, with the shape of `array` and the layout of the `example`."""
    contiguous = not isinstance(example, np.ndarray) or example.flags.c_contiguous
    return TensorInfo(array.shape, info.dtype, info.quant, contiguous=contiguous, weak=info.weak)


def sized(info: TensorInfo) -> tuple[int, ...]:
    """A shape that was inferred from arrays, and so has no unknown size."""
    return cast("tuple[int, ...]", info.shape)
