"""Sorting a call's arguments into inputs and parameters."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ukernel.core.errors import RegistrationError, ValidationError, unknown

_RESERVED = ("out", "kernel", "cpu", "window")


class Signature:
    """An operator's arguments, read from the function that defines it.

    Positional arguments without a default are inputs. One that defaults to `None` is an input if
    it is given by position, and a parameter if by keyword. All others are parameters.
    """

    def __init__(self, name: str, function: Callable[..., Any], inputs: int | None = None) -> None:
        """`inputs` is the number of inputs, where required parameters may be positional too."""
        self.python = inspect.signature(function)
        arguments = list(self.python.parameters.values())
        for argument in arguments:
            if argument.kind in (argument.VAR_POSITIONAL, argument.VAR_KEYWORD):
                raise RegistrationError(f"{name} must name each of its arguments; given {argument}")
            if argument.name in _RESERVED:
                raise RegistrationError(f"{name} cannot have an argument {argument.name!r}")
        positional = [a for a in arguments if a.kind != a.KEYWORD_ONLY]
        self._positional = [a.name for a in positional]
        self._defaults = {a.name: a.default for a in arguments if a.default is not a.empty}
        self.inputs = [name for name in self._positional if name not in self._defaults][:inputs]
        self.parameters = [a.name for a in arguments if a.name not in self.inputs]

    def bind(
        self, arguments: Sequence[Any], keywords: Mapping[str, Any]
    ) -> tuple[list[Any], dict[str, Any]]:
        """The inputs, and every parameter's value."""
        if len(arguments) > len(self._positional):
            raise ValidationError(
                f"wanted at most {len(self._positional)} positional arguments "
                f"({', '.join(self._positional)}); given {len(arguments)}"
            )
        given = dict(zip(self._positional, arguments, strict=False))
        names = list(self.inputs)
        for name in self._positional[len(names) : len(arguments)]:
            if self._defaults.get(name, ...) is not None or given[name] is None:
                break
            names.append(name)
        for name, value in keywords.items():
            if name not in self.python.parameters:
                raise ValidationError(
                    unknown("parameter", name, [*self.parameters, "out", "kernel"])
                )
            if name in given:
                raise ValidationError(f"{name} is given twice")
            given[name] = value
        values = self._defaults | given
        if len(values) < len(self.python.parameters):
            missing = [name for name in self.python.parameters if name not in values]
            raise ValidationError(f"wanted a value for {' and '.join(missing)}; given none")
        inputs = [values.pop(name) for name in names]
        return inputs, {name: values[name] for name in self.parameters if name in values}

    def public(self) -> inspect.Signature:
        """The signature that users call, with `out` and `kernel`."""
        bare = [a.replace(annotation=a.empty) for a in self.python.parameters.values()]
        keyword = inspect.Parameter.KEYWORD_ONLY
        extra = [inspect.Parameter(name, keyword, default=None) for name in ("out", "kernel")]
        return inspect.Signature([*bare, *extra])
