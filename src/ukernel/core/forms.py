"""The normal forms of the simplest parameters. Each check takes the name that its error gives."""

from collections.abc import Callable, Mapping
from numbers import Integral
from typing import Any, NamedTuple, TypeAlias, TypeGuard

import numpy as np

from ukernel.core.errors import ValidationError

#: A function that checks a parameter's value, and returns its normal form.
Form: TypeAlias = Callable[[Any], object]


def is_integer(value: object) -> TypeGuard[int]:
    """Whether this is an int of Python's or NumPy's. A bool is not."""
    return isinstance(value, Integral) and not isinstance(value, bool)


def as_count(name: str, value: object, least: int = 0) -> int:
    """A whole number from `least` up."""
    if not is_integer(value) or value < least:
        raise ValidationError(f"{name} must be an integer from {least} up; given {value!r}")
    return int(value)


def as_flag(name: str, value: object) -> bool:
    """True or False, which 1 and 0 may stand for."""
    if not isinstance(value, int | np.bool_ | np.integer):
        raise ValidationError(f"{name} must be True or False; given {value!r}")
    return bool(value)


class DefaultsTo(NamedTuple):
    """The `form` of a parameter whose `None` stands for the value of an `other`, earlier one."""

    other: str
    form: Form

    def __call__(self, value: object) -> object:
        return self.form(value)


def normal_form(form: Form, value: object, params: Mapping[str, object]) -> object:
    """A value in its normal form. A `DefaultsTo` takes the place of `None` from the `params`."""
    if isinstance(form, DefaultsTo) and value is None:
        value = params[form.other]
    return form(value)
