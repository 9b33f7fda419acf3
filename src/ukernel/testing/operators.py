"""The harness for operators, whose implementations write outputs of known shapes."""

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from ukernel.core.dtypes import Array, DType, is_inexact
from ukernel.core.errors import ValidationError, summary
from ukernel.core.parameters import outlined
from ukernel.core.problem import Problem
from ukernel.core.tensor_info import TensorInfo
from ukernel.registry.cases import Case
from ukernel.registry.implementations import REFERENCE, Implementation
from ukernel.registry.policy import use
from ukernel.runtime.compiler import poisoned_workspaces
from ukernel.runtime.kernel import Kernel
from ukernel.runtime.oneshot import clear_cache
from ukernel.selectors.values import same_value
from ukernel.testing.harness import Fault, NotApplicable, Trial, Workload
from ukernel.testing.interleaving import run_side_by_side
from ukernel.testing.memory import Guarded, spaced_out
from ukernel.testing.results import EXACTLY, array_difference, difference
from ukernel.testing.samples import ArrayOperator, known_shape, problem_of, reshaped
from ukernel.testing.trials import OperatorTrials, inputs_for
from ukernel.testing.values import not_finite, ordinary, repeated

_MAX_ELEMENTS_RUN_TWICE = 1 << 19


class OperatorHarness:
    """An implementation must write what the reference does, and nothing else."""

    def __init__(self, operator: ArrayOperator) -> None:
        self._operator = operator
        # Each implementation's latest kernel, which also keeps its tables alive for the next trial.
        self._latest: dict[str, tuple[object, Kernel]] = {}

    def trials(
        self, implementation: Implementation, cases: Sequence[Case], thinning: int = 1
    ) -> Iterator[Trial]:
        return OperatorTrials(self._operator, implementation, thinning).of(cases)

    def examine(self, implementation: Implementation, trial: Trial) -> bool:
        # NumPy warns of such things as the mean of nothing.
        with warnings.catch_warnings(action="ignore"), poisoned_workspaces():
            try:
                return self._examine(implementation, trial)
            except Fault as fault:
                raise self._simplified(implementation, fault) from None

    def parameters(self, trial: Trial) -> Mapping[str, object]:
        return {name: value for name, value in trial.keywords.items() if name != "out"}

    def workload(self, case: Case) -> Workload:
        operator, problem = self._operator, problem_of(self._operator, case)
        data = inputs_for(case, problem, np.random.default_rng(0))
        trial = Trial(list(map(_laid_out, data, problem.inputs)))

        def run_of(name: str) -> Callable[..., object]:
            kernel = operator.configure(*case.inputs, kernel=name, **case.keywords)
            return functools.partial(kernel.run, *trial.inputs)

        try:
            expected = _listed(run_of(REFERENCE)())
        except Exception as error:
            raise ValidationError(f"the reference raised {summary(error)}") from error
        outputs = tuple(
            np.empty_like(array) if info.contiguous else spaced_out(np.empty_like(array))
            for array, info in zip(expected, problem.outputs, strict=True)
        )

        def call_of(implementation: Implementation) -> Callable[[], object]:
            for array in outputs:
                _fill_with_numbers(array)
            with _blaming_the_implementation(trial):
                out = outputs if len(outputs) > 1 else outputs[0]
                call = functools.partial(run_of(implementation.name), out=out)
                call()
            if implementation.name != REFERENCE:
                with contextlib.suppress(NotApplicable):  # a result that is not finite is timed too
                    _Oracle(operator, implementation, problem, trial, expected).compare(outputs)
            return call

        return call_of

    def _simplified(self, implementation: Implementation, fault: Fault) -> Fault:
        """An elementwise fault as it shows on one element alone, if that is enough to show it."""
        found, trial = fault.difference, fault.trial
        if found and found.index and self._operator.elementwise and trial.beside is None:
            try:
                with contextlib.suppress(NotApplicable):
                    self._examine(implementation, _one_element(trial, found.index))
            except Fault as simpler:
                return Fault(str(simpler), simpler.trial, found)
        return fault

    def _examine(self, implementation: Implementation, trial: Trial) -> bool:
        operator = self._operator
        operands = _Operands(operator, trial)
        inputs, out = operands.descriptions()
        kernel = self._kernel(implementation.name, inputs, {**trial.keywords, "out": out}, trial)
        reference = self._kernel(REFERENCE, inputs, trial.keywords, trial)
        try:
            expected = _listed(reference.run(*trial.inputs))
        except Exception as error:
            try:
                kernel.run(*operands.inputs, out=operands.out)
            except Exception:
                return False
            what = f"takes a problem on which the reference raises {summary(error)}"
            raise Fault(f"{what}; have infer refuse it", trial) from None

        oracle = _Oracle(operator, implementation, operands.problem, trial, expected)
        for _ in operands.stale_outputs():
            with _blaming_the_implementation(trial):
                self._run(kernel, operands)
            oracle.compare(operands.out)
        if trial.beside is not None:
            other_trial = replace(trial, inputs=trial.beside, beside=trial.inputs)
            other = _Operands(operator, other_trial)
            other_expected = _listed(reference.run(*trial.beside))
            other_oracle = replace(oracle, trial=other_trial, expected=other_expected)
            run_side_by_side(
                functools.partial(_checked_run, kernel, operands, oracle),
                functools.partial(_checked_run, kernel, other, other_oracle),
            )
        operands.require_nothing_else_written()
        _require_parameters_given_back(kernel, operands.problem, trial)
        return True

    def _run(self, kernel: Kernel, operands: "_Operands") -> None:
        trial = operands.trial
        if trial.windows:
            _run_in_windows(kernel, operands)
        elif trial.after is not None:
            # One-shot calls go on to use what was prepared for the size of the earlier ones.
            params = self.parameters(trial)
            call = functools.partial(self._operator, kernel=kernel.name, **params)
            if self._operator.validate(*trial.after, kernel=kernel.name, **params):
                clear_cache()
                call(*trial.after, out=tuple(_listed(call(*trial.after))))
            call(*operands.inputs, out=operands.out)
        else:
            kernel.run(*operands.inputs, out=operands.out)

    def _kernel(
        self, name: str, inputs: Sequence[object], keywords: Mapping[str, object], trial: Trial
    ) -> Kernel:
        """An implementation's kernel. One for unknown sizes serves one trial after another."""
        operator = self._operator
        request = [inputs, list(keywords.items()), trial.threads]
        if trial.any_size and name in self._latest and _is_same(self._latest[name][0], request):
            return self._latest[name][1]
        try:
            with use(threads=trial.threads):
                kernel = operator.configure(*inputs, kernel=name, **keywords)
        except ValidationError as error:
            verdicts = operator.explain(*inputs, kernel=name, cpu=None, **keywords).verdicts
            reasons = (verdict.reason for verdict in verdicts if verdict.name == name)
            raise NotApplicable(next(reasons, str(error))) from None
        except Exception as error:
            raise Fault(f"raised {summary(error)}", trial) from None
        self._latest[name] = request, kernel
        return kernel


class _Operands:
    """A trial's arrays, each in its layout and between guard pages."""

    def __init__(self, operator: ArrayOperator, trial: Trial) -> None:
        self.trial, self.inputs = trial, list(trial.inputs)  # Python numbers stay as they are
        self._infos = list(trial.inputs)
        self._guarded_inputs: dict[int, Guarded] = {}
        quants = dict(enumerate(trial.quants))
        for place, value in enumerate(trial.inputs):
            if isinstance(value, np.ndarray):
                guarded = Guarded(value.shape, value.dtype, trial.layout_of(place))
                guarded.array[...] = value
                self._guarded_inputs[place], self.inputs[place] = guarded, guarded.array
                self._infos[place] = TensorInfo.of(guarded.array, quants.get(place))
        try:
            self.problem = operator.problem(*self._infos, cpu=None, **trial.keywords)
        except ValidationError as error:
            raise NotApplicable(str(error)) from None

        self._guarded_outputs = [
            Guarded(known_shape(info), info.dtype, trial.layout_of("out"))
            for info in self.problem.outputs
        ]
        if trial.in_place is not None:
            shared, first = self._guarded_inputs[trial.in_place], self._guarded_outputs[0]
            if (shared.array.shape, shared.array.dtype) != (first.array.shape, first.array.dtype):
                raise NotApplicable("the output cannot be that input")
            self._guarded_outputs[0] = shared
        self.out = tuple(guarded.array for guarded in self._guarded_outputs)

    def descriptions(self) -> tuple[list[object], tuple[object, ...]]:
        """The inputs and the outputs, as the kernel is configured with them."""
        quants = [info.quant for info in self.problem.outputs]
        out = tuple(map(TensorInfo.of, self.out, quants))
        if self.trial.any_size:
            return list(map(_of_any_size, self._infos)), tuple(map(_of_any_size, out))
        return self._infos, out

    def stale_outputs(self) -> Iterator[None]:
        """Fill the outputs as a reused buffer might be, and yield for a run after each filling.

        NaN shows any arithmetic on the old contents, even `0 * out`. Numbers show a comparison
        with them, and a NaN that was never written.
        """
        is_in_place = self.trial.in_place is not None
        arrays = self.out[1:] if is_in_place else self.out
        for array in arrays:
            if is_inexact(array):
                array[...] = complex(np.nan, np.nan) if array.dtype.kind == "c" else np.nan
            else:
                _fill_with_numbers(array)
        yield
        is_large = any(array.size > _MAX_ELEMENTS_RUN_TWICE for array in arrays)
        if any(map(is_inexact, arrays)) and not (is_in_place or is_large):
            for array in arrays:
                _fill_with_numbers(array)
            yield

    def require_nothing_else_written(self) -> None:
        """Raise a `Fault` if an input or the memory around an array has changed.

        This overwrites the arrays.
        """
        trial = self.trial
        for place, guarded in self._guarded_inputs.items():
            was = np.asarray(trial.inputs[place])
            if place != trial.in_place and guarded.array.tobytes() != was.tobytes():
                raise Fault(f"changed input {place}", trial)
        every_array = [*self._guarded_inputs.values(), *self._guarded_outputs]
        if any(guarded.was_written_around() for guarded in every_array):
            raise Fault("wrote outside its arrays", trial)


@dataclass
class _Oracle:
    """The reference's outputs for a trial, and how close an implementation must come to them."""

    operator: ArrayOperator
    implementation: Implementation
    problem: Problem
    trial: Trial
    expected: Sequence[Array]

    def __post_init__(self) -> None:
        own = self.implementation.accuracy_for(self.problem)
        self._accuracy = own or self.operator.definition.accuracy(self.problem)
        self._inputs = list(map(np.asarray, self.trial.inputs))
        self._ignored = self._not_finite() if self._accuracy.finite_only else {}
        self._accepted: dict[int, bytes] = {}  # the same bits need not be judged again

    def compare(self, out: Sequence[Array], when: str = "") -> None:
        """Raise a `Fault` unless these outputs are close enough."""
        for place, (given, wanted) in enumerate(zip(out, self.expected, strict=True)):
            bits = given.tobytes()
            if bits == self._accepted.get(place):
                continue
            found = array_difference(
                given,
                wanted,
                self._accuracy,
                self._inputs,
                whose=f" of output {place}" if len(out) > 1 else "",
                ignored=self._ignored.get(place),
            )
            if found:
                raise Fault(f"{when}gave {found}", self.trial, found)
            self._accepted[place] = bits

    def _not_finite(self) -> dict[int, Array]:
        """For each output, a mask of the items of the batch in which something is not finite.

        If the operator is elementwise, an item is one element. If it has no batch, the whole trial
        is passed over.
        """
        cores, count = self.operator.definition_for(self.problem).cores, len(self._inputs)
        masks = list(map(not_finite, [*self._inputs, *self.expected]))
        if cores is None:
            if any(mask.any() for mask in masks):
                raise NotApplicable("it is for finite values only, and this trial has others")
            return {}
        batch_axes = []
        items = np.zeros((), bool)
        for place, names in enumerate(cores.dimensions(count, len(self.expected))):
            mask = masks[place]
            batch, _ = cores.split_axes(names, mask.ndim, self.problem.params, place >= count)
            batch_axes.append(batch)
            items = items | mask.any(axis=_other_axes(mask, batch))
        return {
            place: np.expand_dims(items, _other_axes(output, batch_axes[count + place]))
            for place, output in enumerate(self.expected)
        }


def _other_axes(array: Array, axes: Sequence[int]) -> tuple[int, ...]:
    return tuple(axis for axis in range(array.ndim) if axis not in axes)


@contextlib.contextmanager
def _blaming_the_implementation(trial: Trial) -> Iterator[None]:
    try:
        yield
    except Fault:
        raise
    except Exception as error:
        raise Fault(f"raised {summary(error)}", trial) from None


def _run_in_windows(kernel: Kernel, operands: _Operands) -> None:
    """Run the parts, last first, and see that none writes to another's elements."""
    first_output = operands.out[0]
    for window in reversed(kernel.window(*operands.inputs).split(operands.trial.windows)):
        allowed = first_output.copy()
        kernel.run(*operands.inputs, out=operands.out, window=window)
        allowed[window.slices] = first_output[window.slices]
        if allowed.tobytes() != first_output.tobytes():
            raise Fault(f"wrote outside the window {window.bounds}", operands.trial)


def _checked_run(kernel: Kernel, operands: _Operands, oracle: _Oracle) -> None:
    """One of the many runs that a thread makes while another does the same."""
    with _blaming_the_implementation(operands.trial):
        kernel.run(*operands.inputs, out=operands.out)
    oracle.compare(operands.out, when="while another thread ran it too, ")


def _require_parameters_given_back(kernel: Kernel, problem: Problem, trial: Trial) -> None:
    """A kernel is pickled with what `give_back` returns for the arrays that it has taken over."""
    for name, wanted in outlined(problem.params).items():
        if isinstance(wanted, np.ndarray):
            try:
                found = difference(kernel.problem.params[name], wanted, EXACTLY)
            except Exception as error:
                raise Fault(f"raised {summary(error)} in give_back of {name}", trial) from None
            if found:
                what = f"would be pickled with other {name} than it was given: give_back has"
                raise Fault(f"{what} {found}", trial)


def _laid_out(value: object, info: TensorInfo) -> object:
    return spaced_out(value) if isinstance(value, np.ndarray) and not info.contiguous else value


def _of_any_size(value: object) -> object:
    return reshaped(value, [None] * value.ndim) if isinstance(value, TensorInfo) else value


def _is_same(a: object, b: object) -> bool:
    if isinstance(a, list | tuple) and isinstance(b, list | tuple):
        return len(a) == len(b) and all(map(_is_same, a, b))
    return type(a) is type(b) and (a == b if isinstance(a, TensorInfo) else same_value(a, b))


def _listed(result: object) -> list[Array]:
    return list(map(np.asarray, result if isinstance(result, tuple) else [result]))


def _one_element(trial: Trial, index: tuple[int, ...]) -> Trial:
    """An elementwise trial, cut down to the inputs of one element of the output."""
    element = tuple(slice(k, k + 1) for k in index)
    broadcast = np.broadcast_arrays(*map(np.asarray, trial.inputs))
    pairs = zip(trial.inputs, broadcast, strict=True)
    inputs = [whole[element] if isinstance(x, np.ndarray) else x for x, whole in pairs]
    return replace(trial, inputs=inputs)


def _fill_with_numbers(out: Array) -> None:
    out[...] = repeated(_stale_numbers(out.dtype), out.shape)


@functools.cache
def _stale_numbers(dtype: DType) -> Array:
    return ordinary(np.random.default_rng(1), dtype, (61,))
