"""The harness for operators, whose rows write outputs of known shapes."""

import contextlib
import functools
import itertools
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ukernel.core.dtypes import Array, DType
from ukernel.core.errors import ValidationError, summary
from ukernel.core.problem import Problem
from ukernel.core.tensor_info import TensorInfo
from ukernel.registry.cases import Case
from ukernel.registry.implementations import REFERENCE, Implementation
from ukernel.runtime.kernel import Kernel
from ukernel.runtime.oneshot import clear_cache
from ukernel.runtime.operator import Operator
from ukernel.selectors.values import same_value
from ukernel.testing.harness import Fault, NotApplicable, Trial
from ukernel.testing.memory import Guarded, spaced_out
from ukernel.testing.results import first_wrong_element
from ukernel.testing.samples import problem_of, reshaped
from ukernel.testing.trials import inputs_for, trials
from ukernel.testing.values import ordinary


class OperatorHarness:
    """A row must write what the reference does, and nothing else."""

    def __init__(self, operator: Operator[..., Any]) -> None:
        self._operator = operator
        # Each row's latest kernel, which also keeps its tables alive for the next trial.
        self._latest: dict[Implementation, tuple[list[Any], Kernel]] = {}

    def trials(
        self, implementation: Implementation, cases: Sequence[Case], thinning: int = 1
    ) -> Iterator[Trial]:
        return trials(self._operator, implementation, cases, thinning)

    def examine(self, implementation: Implementation, trial: Trial) -> bool:
        """A fault is shown on one element alone, if that is enough."""
        try:
            with warnings.catch_warnings(action="ignore"):  # such as for an empty mean
                return self._examine(implementation, trial)
        except Fault as fault:
            if fault.index and self._operator.elementwise:
                with contextlib.suppress(NotApplicable):
                    self._examine(implementation, _one_element(trial, fault.index))
            raise

    def workload(self, case: Case) -> Callable[[Implementation], Callable[[], object]]:
        operator, problem = self._operator, problem_of(self._operator, case)
        data = inputs_for(case, problem, np.random.default_rng(0))
        trial = Trial(list(map(_laid_out, data, problem.inputs)))

        def run_of(name: str) -> Callable[..., Any]:
            kernel = operator.configure(*case.inputs, kernel=name, **case.keywords)
            return functools.partial(kernel.run, *trial.inputs)

        try:
            expected = _listed(run_of(REFERENCE)())
        except Exception as error:
            raise ValidationError(f"the reference raised {summary(error)}") from error
        outputs = tuple(map(_laid_out, map(np.empty_like, expected), problem.outputs))

        def call_of(implementation: Implementation) -> Callable[[], object]:
            for array in outputs:
                _prefill(array)
            with _blaming_the_row(trial):
                out = outputs if len(outputs) > 1 else outputs[0]
                call = functools.partial(run_of(implementation.name), out=out)
                call()
            if implementation.name != REFERENCE:
                self._compare(outputs, expected, problem, trial)
            return call

        return call_of

    def _examine(self, implementation: Implementation, trial: Trial) -> bool:
        operator = self._operator
        inputs = {
            place: Guarded(x.shape, x.dtype, trial.layout_of(place))
            for place, x in enumerate(trial.inputs)
            if isinstance(x, np.ndarray)
        }
        values = list(trial.inputs)  # Python numbers stay as they are
        for place, guarded in inputs.items():
            guarded.array[...] = values[place]
            values[place] = guarded.array
        infos = [
            TensorInfo.of(x, quant) if isinstance(x, np.ndarray) else x
            for x, quant in itertools.zip_longest(values, trial.quants)
        ]
        try:
            problem = operator.problem(*infos, **trial.keywords)
        except ValidationError as error:
            raise NotApplicable(str(error)) from None
        outputs = _outputs(trial, inputs, problem.outputs)
        out = tuple(guarded.array for guarded in outputs)
        described = list(map(TensorInfo.of, out, (info.quant for info in problem.outputs)))
        if trial.any_size:
            infos, described = list(map(_of_any_size, infos)), list(map(_of_any_size, described))
        reference = self._kernel(operator.implementations()[-1], infos, None, trial)
        kernel = self._kernel(implementation, infos, tuple(described), trial)

        try:
            expected = _listed(reference.run(*trial.inputs))
        except Exception as error:
            try:
                kernel.run(*values, out=out)
            except Exception:
                return False
            what = f"takes a problem on which the reference raises {summary(error)}"
            raise Fault(f"{what}; have infer refuse it", trial) from None
        with _blaming_the_row(trial):
            if trial.windows:
                _run_in_windows(kernel, values, out, trial)
            elif trial.after is not None:
                self._call_after_others(implementation, values, out, trial)
            else:
                kernel.run(*values, out=out)

        self._compare(out, expected, problem, trial)
        for place in inputs.keys() - {trial.in_place}:
            if values[place].tobytes() != trial.inputs[place].tobytes():
                raise Fault(f"changed input {place}", trial)
        if any(guarded.was_written_around() for guarded in (*inputs.values(), *outputs)):
            raise Fault("wrote outside its arrays", trial)
        return True

    def _call_after_others(
        self, implementation: Implementation, values: list[Any], out: Any, trial: Trial
    ) -> None:
        """One-shot calls go on to use what an `any_size` row prepared for the first ones' size."""
        params = {name: value for name, value in trial.keywords.items() if name != "out"}
        call = functools.partial(self._operator, kernel=implementation.name, **params)
        earlier = trial.after or ()
        if self._operator.validate(*earlier, kernel=implementation.name, **params):
            clear_cache()
            call(*earlier, out=tuple(_listed(call(*earlier))))
        call(*values, out=out)

    def _kernel(
        self, implementation: Implementation, infos: list[Any], out: Any, trial: Trial
    ) -> Kernel:
        operator = self._operator
        keywords = {**trial.keywords, "out": out} if out else trial.keywords
        request = [infos, list(keywords.items())]
        if (
            trial.any_size
            and implementation in self._latest
            and _is_same(self._latest[implementation][0], request)
        ):
            return self._latest[implementation][1]
        try:
            kernel = operator.configure(*infos, kernel=implementation.name, **keywords)
        except ValidationError as error:
            verdicts = operator.explain(*infos, kernel=implementation.name, **keywords).verdicts
            reasons = (
                verdict.reason for verdict in verdicts if verdict.name == implementation.name
            )
            raise NotApplicable(next(reasons, str(error))) from None
        except Exception as error:
            raise Fault(f"raised {summary(error)}", trial) from None
        self._latest[implementation] = request, kernel
        return kernel

    def _compare(
        self, out: Sequence[Array], expected: Sequence[Array], problem: Problem, trial: Trial
    ) -> None:
        accuracy = self._operator.definition.accuracy(problem)
        inputs = list(map(np.asarray, trial.inputs))
        for position, (given, wanted) in enumerate(zip(out, expected, strict=True)):
            of = f" of output {position}" if len(out) > 1 else ""
            if wrong := first_wrong_element(given, wanted, accuracy, inputs, of):
                raise Fault(f"gave {wrong[0]}", trial, wrong[1])


@contextlib.contextmanager
def _blaming_the_row(trial: Trial) -> Iterator[None]:
    try:
        yield
    except Fault:
        raise
    except Exception as error:
        raise Fault(f"raised {summary(error)}", trial) from None


def _laid_out(array: Any, info: TensorInfo) -> Any:
    return array if info.contiguous else spaced_out(array)


def _of_any_size(info: Any) -> Any:
    return reshaped(info, [None] * info.ndim) if isinstance(info, TensorInfo) else info


def _is_same(a: Any, b: Any) -> bool:
    if isinstance(a, list | tuple) and isinstance(b, list | tuple):
        return len(a) == len(b) and all(map(_is_same, a, b))
    return type(a) is type(b) and (a == b if isinstance(a, TensorInfo) else same_value(a, b))


def _listed(result: Any) -> list[Array]:
    return list(map(np.asarray, result if isinstance(result, tuple) else [result]))


def _one_element(trial: Trial, index: tuple[int, ...]) -> Trial:
    element = tuple(slice(k, k + 1) for k in index)
    spread = zip(trial.inputs, np.broadcast_arrays(*trial.inputs), strict=True)
    return replace(
        trial, inputs=[y[element] if isinstance(x, np.ndarray) else x for x, y in spread]
    )


def _run_in_windows(
    kernel: Kernel, values: list[Any], out: tuple[Array, ...], trial: Trial
) -> None:
    """Run the parts, last first, and see that none writes to another's elements."""
    for window in reversed(kernel.window(*values).split(trial.windows)):
        allowed = out[0].copy()
        kernel.run(*values, out=out, window=window)
        allowed[window.slices] = out[0][window.slices]
        if allowed.tobytes() != out[0].tobytes():
            raise Fault(f"wrote outside the window {window.bounds}", trial)


def _outputs(
    trial: Trial, inputs: dict[int, Guarded], infos: Sequence[TensorInfo]
) -> list[Guarded]:
    outputs = [Guarded(info.shape, info.dtype, trial.layout_of("out")) for info in infos]  # type: ignore[arg-type]
    for guarded in outputs:
        _prefill(guarded.array)
    if trial.in_place is not None:
        shared, first = inputs[trial.in_place].array, outputs[0].array
        if (shared.shape, shared.dtype) != (first.shape, first.dtype):
            raise NotApplicable("the output cannot be that input")
        outputs[0] = inputs[trial.in_place]
    return outputs


def _prefill(out: Array) -> None:
    """Fill an output with other values, as a reused buffer would be."""
    if out.size:  # `flat` takes at most 32 axes
        out.squeeze().flat[:] = _stale(out.dtype)  # repeated as often as it takes


@functools.cache
def _stale(dtype: DType) -> Array:
    return ordinary(np.random.default_rng(1), dtype, (61,))
