"""Sorting a call's arguments into inputs and parameters."""

import inspect
from collections.abc import Callable, Mapping, Sequence

from ukernel.core.errors import RegistrationError, ValidationError, unknown

_RESERVED = ("out", "kernel", "cpu", "window")
_KEYWORD = inspect.Parameter.KEYWORD_ONLY


class Signature:
    """An operator's arguments, read from the function that defines it.

    Positional arguments without a default are inputs. One that defaults to `None` is an input if
    it is given by position, and a parameter if by keyword. All others are parameters.
    """

    def __init__(
        self,
        name: str,
        function: Callable[..., object],
        inputs: int | None = None,
        adds_axis: bool = False,
    ) -> None:
        """Only the first `inputs` arguments can be inputs. `adds_axis` admits `axis=` too."""
        self.python = inspect.signature(function)
        arguments = list(self.python.parameters.values())
        for argument in arguments:
            if argument.kind in (argument.VAR_POSITIONAL, argument.VAR_KEYWORD):
                raise RegistrationError(f"{name} must name each of its arguments; given {argument}")
            if argument.name in _RESERVED:
                raise RegistrationError(
                    f"{name} cannot have an argument {argument.name!r}; uk.dispatch allows any"
                )
        self._positional = [a.name for a in arguments if a.kind != _KEYWORD]
        self.defaults = {a.name: a.default for a in arguments if a.default is not a.empty}
        self.inputs = [name for name in self._positional[:inputs] if name not in self.defaults]
        self.optional: list[str] = []
        for later in self._positional[len(self.inputs) : inputs]:
            if self.defaults[later] is not None:
                break
            self.optional.append(later)
        if inputs is not None and len(self.inputs) + len(self.optional) != inputs:
            raise RegistrationError(
                f"{name} needs {inputs} positional arguments for its inputs, each with no "
                f"default or None; it has {self.python}"
            )
        # Where the number of inputs is stated, an optional one is an input even by keyword.
        self._inputs_by_keyword = self.optional if inputs is not None else []
        #: With this many positional arguments, a one-shot call needs no `split`.
        self.plain_count = None if self._inputs_by_keyword else len(self.inputs)
        self._added = ["axis"] if adds_axis else []
        self.defaults |= dict.fromkeys(self._added, -1)
        self.parameters = [a.name for a in arguments if a.name not in self.inputs] + self._added

    def bind(
        self, arguments: Sequence[object], keywords: Mapping[str, object]
    ) -> tuple[list[object], dict[str, object]]:
        """The inputs, and every parameter's value."""
        values = self.defaults | self._by_name(arguments, keywords)
        if missing := [name for name in self.python.parameters if name not in values]:
            example = ", ".join(f"{name}=..." for name in missing)
            raise ValidationError(f"wanted a value for {' and '.join(missing)}; give {example}")
        inputs = [values.pop(name) for name in self.inputs]
        for name in self._optional_by_position(arguments):
            if values[name] is None:
                break
            inputs.append(values.pop(name))
        return inputs, {name: values[name] for name in self.parameters if name in values}

    def split(
        self, arguments: Sequence[object], keywords: dict[str, object]
    ) -> tuple[Sequence[object], dict[str, object]]:
        """The inputs of a one-shot call, and the other arguments by name, with no defaults."""
        count = len(self.inputs)
        if not (keywords or self.optional) and count <= len(arguments) <= len(self._positional):
            return arguments[:count], dict(zip(self._positional[count:], arguments[count:]))  # noqa: B905
        given = self._by_name(arguments, keywords)
        if not all(map(given.__contains__, self.inputs)):
            self.bind(arguments, keywords)  # which says what is missing
        inputs = [given.pop(name) for name in self.inputs]
        for name in self._inputs_by_keyword or self._optional_by_position(arguments):
            if given.get(name) is None:
                break
            inputs.append(given.pop(name))
        return inputs, given

    def public(self) -> inspect.Signature:
        """The signature that users call, with `out` and `kernel`."""
        extra = [inspect.Parameter(name, _KEYWORD, default=-1) for name in self._added]
        extra += [inspect.Parameter(name, _KEYWORD, default=None) for name in ("out", "kernel")]
        return self.python.replace(parameters=[*self.python.parameters.values(), *extra])

    def _optional_by_position(self, arguments: Sequence[object]) -> list[str]:
        return self.optional[: max(len(arguments) - len(self.inputs), 0)]

    def _by_name(
        self, arguments: Sequence[object], keywords: Mapping[str, object]
    ) -> dict[str, object]:
        if len(arguments) > len(self._positional):
            raise ValidationError(self._too_many(arguments, keywords))
        given = dict(zip(self._positional, arguments, strict=False))
        for name, value in keywords.items():
            if name in given:
                raise ValidationError(f"{name} is given twice")
            if name not in self.python.parameters and name not in (*self._added, "kernel"):
                known = [*self.parameters, "out", "kernel"]
                raise ValidationError(unknown("parameter", name, known))
            given[name] = value
        return given

    def _too_many(self, arguments: Sequence[object], keywords: Mapping[str, object]) -> str:
        """The message for surplus arguments. It names the keywords that they probably need."""
        allowed = len(self._positional)
        free = [name for name in self.parameters if name not in (*self._positional, *keywords)]
        required = [name for name in free if name not in self.defaults]
        surplus = list(arguments[allowed:])
        meant = free[: len(surplus)]
        # NumPy takes `out` by position, so a last array is probably that. It is not if it falls on
        # a parameter whose default is None, which may well be an array itself.
        ends_in_an_array = getattr(surplus[-1], "ndim", 0) > 0 and len(surplus) > len(required)
        falls_on_a_none = len(meant) == len(surplus) and self.defaults.get(meant[-1]) is None
        if ends_in_an_array and not falls_on_a_none:
            meant = [*free[: len(surplus) - 1], "out"]
        wanted = f"wanted at most {allowed} positional argument{'s' * (allowed != 1)}"
        message = f"{wanted} ({', '.join(self._positional)}); given {len(arguments)}"
        if not (names := list(dict.fromkeys(meant + required))):
            return message
        example = ", ".join(f"{name}=..." for name in names)
        return f"{message}; give {' and '.join(names)} by keyword, as {example}"
