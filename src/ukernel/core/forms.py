"""The normal forms of the simplest parameters. Each check takes the name that its error gives."""

from collections.abc import Callable, Mapping
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np

from ukernel.core.errors import ValidationError


def is_integer(value: Any) -> bool:
    """Whether this is an int of Python's or NumPy's. A bool is not."""
    return isinstance(value, Integral) and not isinstance(value, bool)


def as_count(name: str, value: Any, least: int = 0) -> int:
    """A whole number from `least` up."""
    if not is_integer(value) or value < least:
        raise ValidationError(f"{name} must be an integer from {least} up; given {value!r}")
    return int(value)


def as_flag(name: str, value: Any) -> bool:
    """True or False, which 1 and 0 may stand for."""
    if not isinstance(value, int | np.bool_ | np.integer):
        raise ValidationError(f"{name} must be True or False; given {value!r}")
    return bool(value)


class DefaultsTo(NamedTuple):
    """The `form` of a parameter whose `None` stands for the value of an `other`, earlier one."""

    other: str
    form: Callable[[Any], Any]

    def __call__(self, value: Any) -> Any:
        return self.form(value)


def normal_form(form: Callable[[Any], Any], value: Any, params: Mapping[str, Any]) -> Any:
    """A value in its normal form, among these parameters."""
    return form(params[form.other] if isinstance(form, DefaultsTo) and value is None else value)
