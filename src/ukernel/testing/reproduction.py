"""A failed trial as code that repeats it, and the function which that code calls."""

import dataclasses
import re
from collections.abc import Iterable, Mapping
from itertools import islice

import numpy as np

from ukernel.core.dtypes import ALL
from ukernel.core.errors import ValidationError, unknown
from ukernel.core.problem import shown
from ukernel.core.quantization import Quantization
from ukernel.core.tensor_info import TensorInfo
from ukernel.registry.policy import current_policy, under
from ukernel.testing.derived import cases_for
from ukernel.testing.harness import Fault, NotApplicable, Trial
from ukernel.testing.lookup import every_implementation, find_operator, harness_for
from ukernel.testing.samples import AnyOperator, cases_of, sample_chains

_MAX_ELEMENTS_PRINTED = 40


class ConformanceError(AssertionError):
    """An implementation differs from its reference. The message has a case that shows it."""


class _TooLongToPrint(Exception):
    pass


def replay(
    operator: AnyOperator | str,
    kernel: str,
    trial: Trial | int,
    cases: Iterable[object] | None = None,
    thinning: int = 1,
) -> None:
    """Run one trial on one implementation, in this process, where a debugger can follow it.

    A number picks from the trials that `check` makes. Raises `ConformanceError` for a fault.
    """
    operator = find_operator(operator) if isinstance(operator, str) else operator
    table = every_implementation(operator)
    if kernel not in table:
        raise ValidationError(unknown("kernel", kernel, table))
    implementation, which = table[kernel], f"implementation {kernel}"
    harness = harness_for(operator, varies_defaults=cases is None)
    with under(current_policy().allowing_all()):
        if isinstance(trial, int):
            stated = sample_chains().samples_for(operator) if cases is None else cases
            chosen = cases_for(operator, implementation, cases_of(operator, stated), cases is None)
            trials = harness.trials(implementation, chosen, thinning)
            numbered = next(islice(trials, trial, None), None)
            if numbered is None:
                raise ValidationError(f"these cases give {which} no trial {trial}")
            trial = numbered
        try:
            harness.examine(implementation, trial)
        except NotApplicable as reason:
            raise ValidationError(f"{which} does not take this trial: {reason}") from None
        except Fault as fault:
            raise ConformanceError(f"{operator.name}: {which} {fault}") from None


def as_code(operator: str, implementation: str, trial: Trial, by_number: str) -> str:
    """Indented lines that repeat a trial.

    They hold its data if that is short. Otherwise they pass `replay` the arguments `by_number`.
    """
    default = Trial(())
    options = {
        field.name: getattr(trial, field.name)
        for field in dataclasses.fields(trial)[1:]
        if field.repr and getattr(trial, field.name) != getattr(default, field.name)
    }
    try:
        arguments = [_code(list(trial.inputs)), *(f"{k}={_code(v)}" for k, v in options.items())]
        first_line, which = f"trial = uk.testing.Trial({', '.join(arguments)})", "trial"
    except _TooLongToPrint:
        first_line, which = f"# {_in_words(trial, options)}", by_number
    return f"    {first_line}\n    uk.testing.replay({operator!r}, {implementation!r}, {which})"


def _in_words(trial: Trial, options: Mapping[str, object]) -> str:
    """The inputs' dtypes and shapes, and whatever is unusual about a trial."""
    parts = list(map(_in_brief, trial.inputs))
    parts += [f"{name}={x!r}" for name, x in options.items() if isinstance(x, str | int)]
    if trial.varied in trial.keywords:
        parts.append(f"{trial.varied}={trial.keywords[trial.varied]!r}")
    if trial.after:
        parts.append(f"after a call on {', '.join(map(_in_brief, trial.after))}")
    return ", ".join(parts)


def _in_brief(value: object) -> str:
    if isinstance(value, np.ndarray):
        return f"{value.dtype}{list(value.shape)}"
    return " ".join(shown(value).split())


def _code(value: object) -> str:
    """An expression for a value, given `np` and `uk`."""
    match value:
        case np.ndarray() if type(value) is not np.ndarray or value.dtype.name not in ALL:
            raise _TooLongToPrint
        case np.ndarray() if value.size > _MAX_ELEMENTS_PRINTED:
            raise _TooLongToPrint
        case np.ndarray() if not value.size:
            return f"np.empty({value.shape}, {value.dtype.name!r})"
        case np.ndarray():
            return f"np.array({_code(value.tolist())}, {value.dtype.name!r})"
        case list():
            return f"[{', '.join(map(_code, value))}]"
        case tuple():
            return f"({', '.join(map(_code, value))}{',' * (len(value) == 1)})"
        case Mapping():
            return "{" + ", ".join(f"{key!r}: {_code(item)}" for key, item in value.items()) + "}"
        case TensorInfo():
            return f"uk.TensorInfo({value.shape}, {value.dtype_name!r}, {_code(value.quant)})"
        case Quantization():
            return f"uk.{value!r}"
        case np.generic():
            return f"{_code(np.array(value))}[()]"
        case complex():
            return f"complex({_code(value.real)}, {_code(value.imag)})"
        case float():
            return re.sub("(nan|inf)", r"np.\1", repr(value))
        case str() | int() | None:
            return repr(value)
    raise _TooLongToPrint
