"""How a tracer sees the calls of operators and kernels."""

from collections.abc import Callable, Sequence
from typing import Any


class Symbolic:
    """A proxy for an array. An operator or a kernel that is given one calls its `apply`."""

    __slots__ = ()

    def apply(
        self, function: Callable[..., Any], args: Sequence[object], out: object, kw: dict[str, Any]
    ) -> object:
        """The result of calling the operator, or the kernel's `run`, with these arguments."""
        raise NotImplementedError
