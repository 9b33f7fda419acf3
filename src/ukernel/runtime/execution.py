"""A prepared implementation, run on any arrays that fit its problem.

`configure` gives the fast path tapes for the operands as they were described. Any other call comes
here, to be checked. If it needs no copy it is recorded, and the fast path takes any like it from
then on. Otherwise the runner runs it, on copies where need be.
"""

import logging
from collections.abc import Sequence
from typing import TypeAlias, cast

import numpy as np

from ukernel.core import tensors
from ukernel.core.arrays import same_elements
from ukernel.core.dtypes import Array
from ukernel.core.errors import BackendError, ValidationError, is_an_interruption, summary
from ukernel.core.strided import Strided
from ukernel.core.tensor_info import TensorInfo
from ukernel.core.window import Window
from ukernel.interop.numbers import SCALAR_TYPES, plain_range
from ukernel.registry.failures import building
from ukernel.registry.selection import Selection
from ukernel.runtime import checks, watching
from ukernel.runtime.adapters import Site, runner_for
from ukernel.runtime.compiler import compiler, new_fast_path
from ukernel.runtime.definition import Definition
from ukernel.runtime.fast_path import Record, Run, placeholder
from ukernel.runtime.prepared import NativeLoop
from ukernel.runtime.symbolic import Symbolic
from ukernel.runtime.tracing import (
    NO_VALID_SIZES,
    CallTracer,
    Example,
    Examples,
    Infos,
    Scope,
    SizeCoverage,
    described,
    sized,
)

#: What `__reduce__` returns: a function, and the arguments from which it makes the kernel again.
Reduced: TypeAlias = tuple[object, ...]

_log = logging.getLogger("ukernel")

_UNTRACED = SizeCoverage(obstacle="it has not been traced")
_ONE_TAPE = SizeCoverage(tapes=1)


class Execution:
    """What a kernel runs through. It is pickled as `reduced`, so that it selects again."""

    def __init__(
        self,
        definition: Definition,
        selection: Selection,
        threads: int,
        reduced: Reduced,
        label: watching.Label,
    ) -> None:
        self._definition, self.problem = definition, selection.problem
        self._threads, self._reduced, self._label = threads, reduced, label
        site = Site(selection.chosen(), selection.problem, definition.cores, label)
        with building(site.implementation, site.problem, "prepare"):
            problem = definition.as_prepared(selection.problem_for_chosen)
            self.prepared: object = site.implementation.prepare(problem)
        self._runner = runner_for(self.prepared, site)
        self.assembly = self._runner.terms.assembly
        self._is_elementwise = site.is_elementwise
        # An elementwise implementation that divides its own work also broadcasts for itself.
        is_as_given = site.is_elementwise and self._runner.terms.own_axes is not None
        cores = None if is_as_given else definition.cores
        self.tracer = CallTracer(definition, site, self._runner, cores, threads)
        self._is_open = self.tracer.is_open
        self._entry = new_fast_path()
        self._untraced_windows: Examples | None = None
        #: What has been traced ahead of the runs without a window, and of those with one.
        self.coverage = self.window_coverage = _UNTRACED

    def __reduce__(self) -> Reduced:
        return self._reduced

    def entry(self) -> Run:
        """The quickest way in to `run`."""
        return self._entry.function(self.run)

    def precompile(self, values: Sequence[object], out: object) -> None:
        """Trace the plan for every size. Arrays and numbers among these show what is to come."""
        problem, native = self.problem, compiler()
        if not (self._runner.is_a_plan and native and native.can_record(len(problem.operands))):
            return
        inputs = list(map(_example, problem.inputs, [*values, *[None] * len(problem.inputs)]))
        if type(self.prepared) is NativeLoop and self._is_one_call_of(self.prepared):
            native.precompile_loop(self.prepared, problem, self._threads)
            self.coverage, self._untraced_windows = _ONE_TAPE, Examples(inputs, has_window=True)
            return
        call = Examples(inputs)
        self.coverage = self.tracer.record_every_size(call)
        if self.coverage.obstacle == NO_VALID_SIZES:  # it may be `out` that gives the sizes
            call = Examples(inputs, [None] * len(problem.outputs))
            self.coverage = self.tracer.record_every_size(call)
        self._entry.add_permanent(*self.coverage.records)
        if self.coverage.obstacle:
            _log.debug("%s is traced at its runs: %s", problem, self.coverage.obstacle)

        outputs = [x if _is_strided(x) else None for x in checks.listed_outputs(out)]
        if any(x is not None for x in outputs):
            call = Examples(inputs, outputs)
            self._entry.add_permanent(*self.tracer.record_every_size(call).records)
        if self.coverage.tapes:
            self._untraced_windows = call._replace(has_window=True)
        if self._is_open:
            self._precompile_windows()

    @property
    def is_native(self) -> bool:
        """See `Kernel.is_native`."""
        return not self.coverage.obstacle

    def _precompile_windows(self) -> None:
        """Trace the runs on a window, unless that has been done. Two threads may both do it."""
        if (call := self._untraced_windows) is None:
            return
        try:
            with self.tracer.site.tracing():
                self.window_coverage = self.tracer.record_every_size(call)
        except Exception as error:  # unless it comes only of open sizes, a run will raise it
            if is_an_interruption(error):
                raise
            self.window_coverage = SizeCoverage(obstacle=summary(error))
        self._entry.add_permanent(*self.window_coverage.records)
        self._untraced_windows = None

    def window(self, *values: object) -> Window:
        """The whole of the work for these inputs.

        A kernel for one shape traces its windows here, since most such kernels never have any.
        """
        if not values and not self._is_open:
            output = self.problem.output
        else:
            output = self._outputs_for(checks.fit_inputs(self.problem, values))[0]
        self._precompile_windows()
        return self._whole(sized(output))

    @tensors.untraced
    def run(self, *values: object, out: object = None, window: Window | None = None) -> object:
        """Check the arrays and run. See `Kernel`."""
        if (step := as_a_step(self.run, values, out, window)) is not None:
            return step
        inputs = checks.fit_inputs(self.problem, values)
        given = [] if out is None else checks.fit_outputs(self.problem.outputs, out)
        self._definition.require_aligned(values, out, self.problem.params)
        if window is not None:
            window = self._checked_window(window, inputs, given)
        try:
            result = self._run_on_the_fast_path(values, inputs, given, window)
            if result is None:
                started = watching.clock() if watching.is_on else None
                result = self._run_in_python(inputs, given, window)
                if started is not None:
                    watching.note(self._label, started)
        except (KeyboardInterrupt, BackendError):  # some of the output may have been written
            tensors.note_writes(checks.listed_outputs(out))
            raise
        return result if out is None else checks.as_returned(out)

    def record(
        self, values: Sequence[object], given: Sequence[Array], scope: Scope
    ) -> Record | None:
        """A record of a call that `can_record`, unless it needs Python's help."""
        call = Examples(cast("Sequence[Example]", values), given)
        return next(iter(self.tracer.record(call, scope)), None)

    def can_record(self, values: Sequence[object], given: Sequence[Array]) -> bool:
        """Whether these inputs and outputs can be used as they are, with no copy."""
        arrays = [x for x in values if type(x) is np.ndarray]
        return (
            (native := compiler()) is not None
            and native.can_record(len(self.problem.operands))
            and all(type(x) is np.ndarray or type(x) in SCALAR_TYPES for x in values)
            and all(type(x) is np.ndarray and _is_plain(x) for x in (*arrays, *given))
            and not any(self._overlaps(array, given) for array in arrays)
            and not any(np.may_share_memory(x, y) for k, x in enumerate(given) for y in given[:k])
        )

    def _is_one_call_of(self, loop: NativeLoop) -> bool:
        """Such a kernel needs no code but the loop's, and tracing would slow `configure`."""
        if self._is_open or not self._is_elementwise or loop.constants:
            return False
        shape = self.problem.output.shape
        return all(x.contiguous and x.shape in (shape, ()) for x in self.problem.operands)

    def _checked_window(self, window: object, inputs: list[Array], given: list[Array]) -> Window:
        if not given:
            raise ValidationError("window= needs out=, for the other windows to write to as well")
        whole = self._whole(sized(self._outputs_for(inputs, given)[0]))
        return checks.fit_window(window, whole, inputs, given)

    def _run_on_the_fast_path(
        self,
        values: Sequence[object],
        inputs: list[Array],
        given: list[Array],
        window: Window | None,
    ) -> object:
        """The result, if a record fits the call or can be made for it; else `None`."""
        if window is not None:
            if not (window.size and self._runner.is_a_plan):
                return None
            self._precompile_windows()
        if self.coverage.tapes and self._is_open:
            inputs = [self._as_described(array, given) for array in inputs]
        forms: list[Sequence[Example]] = [inputs]
        if any(type(value) in SCALAR_TYPES for value in values):
            pairs = zip(values, inputs, strict=True)
            forms.insert(0, [x if type(x) in SCALAR_TYPES else array for x, array in pairs])  # type: ignore[misc]
        out = tuple(given) or None
        for arguments in forms:
            if (result := self._entry.attempt(*arguments, out=out, window=window)) is not None:
                return result
        self._outputs_for(inputs, given)  # the errors come from real sizes
        if not (self.can_record(inputs, given) and self._entry.has_room()):
            return None
        for arguments in forms:
            call = Examples(arguments, given, window is not None, window)
            if records := self.tracer.record(call):
                self._entry.add(records[0])
                return self._entry.attempt(*arguments, out=out, window=window)
        return None

    def _as_described(self, array: Array, outputs: Sequence[Array]) -> Array:
        """A contiguous input that must be copied anyway, as one that `configure`'s tapes take."""
        if array.flags.c_contiguous and (not _is_plain(array) or self._overlaps(array, outputs)):
            return array.astype(array.dtype.newbyteorder("="))
        return array

    def _run_in_python(
        self, inputs: list[Array], given: list[Array], window: Window | None
    ) -> object:
        infos = self._outputs_for(inputs, given)
        shapes, dtypes = list(map(sized, infos)), [info.dtype for info in infos]
        work = self._whole(shapes[0]) if window is None else window
        sources = [Strided.of(x.copy() if self._overlaps(x, given) else x) for x in inputs]
        may_make = not given and all(map(_is_plain, inputs))
        if may_make and (arrays := self.tracer.arranged_for_making(sources, infos)):
            blanks = map(placeholder, shapes, dtypes)
            return self._runner.make(*[x.array() for x in arrays[: len(inputs)]], *blanks)

        outputs = given or list(map(np.empty, shapes, dtypes))
        if work.size or (window is None and any(array.size for array in outputs)):
            arrays = self.tracer.arranged(sources, list(map(Strided.of, outputs)))
            self._runner.run(arrays, work, self._threads if window is None else 1)
        results = [x[()] if self._definition.scalars and not x.ndim else x for x in outputs]
        return results[0] if len(results) == 1 else tuple(results)

    def _overlaps(self, array: Array, outputs: Sequence[Array]) -> bool:
        """Whether this input must be copied before these outputs are written."""
        in_place = self._runner.terms.in_place
        return any(
            np.may_share_memory(array, out) and not (in_place and same_elements(array, out))
            for out in outputs
        )

    def _whole(self, shape: tuple[int, ...]) -> Window:
        return Window.whole(shape, self._runner.terms.axes)

    def _outputs_for(self, inputs: Sequence[Array], given: Sequence[Array] = ()) -> Infos:
        problem = self.problem
        if not self._is_open:
            return problem.outputs
        return self.tracer.outputs_for(
            list(map(described, problem.inputs, inputs, inputs)),
            list(map(described, problem.outputs, given, given)),
        )


def as_a_step(run: Run, values: Sequence[object], out: object, window: object) -> object:
    """What a tracer makes of a kernel's run, if it is given that tracer's proxies; else `None`."""
    for value in (*values, out):
        if isinstance(value, Symbolic):
            return value.apply(run, values, out, {} if window is None else {"window": window})
    return None


def _is_plain(array: Array) -> bool:
    return bool(array.flags.aligned and array.dtype.isnative)


def _is_strided(value: object) -> bool:
    return type(value) is np.ndarray and not value.flags.c_contiguous and _is_plain(value)


def _example(info: TensorInfo, value: object) -> Example:
    """What was given to `configure`, where it says more than its description does."""
    if value is info:
        return None
    if type(value) in SCALAR_TYPES:
        number = cast("float", value)
        return None if plain_range(number, info) is None else number
    return cast("Array", value) if _is_strided(value) else None
