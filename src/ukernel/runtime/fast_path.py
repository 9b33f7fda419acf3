"""The fast path, as the runtime sees it: a call is recorded once, and replayed in machine code.

The compiler implements the two protocols. Without one there is `NoFastPath`, and Python runs
every call.
"""

from collections.abc import Callable, Sequence
from typing import Any, Protocol, TypeAlias

import numpy as np

from ukernel.core.dtypes import Array, DType
from ukernel.core.sizes import Int
from ukernel.core.strided import Strided
from ukernel.core.window import Bounds

#: A recorded call. Only the compiler looks inside it.
Record: TypeAlias = tuple[bytes, Callable[..., Any] | None, Any, object, object]

TEMPLATE = np.zeros(2, np.complex128)  # enough for one element of any dtype
TEMPLATE.flags.writeable = False


def placeholder(shape: Sequence[int], dtype: DType) -> Array:
    """An array that has a shape and a dtype, but takes no memory."""
    return np.ndarray(shape, dtype, TEMPLATE, strides=[0] * len(shape))


class Recording(Protocol):
    """A call that is being recorded: add the inputs, then the outputs, trace the run and finish."""

    threads: int
    window: Bounds
    numbers: Any

    def array(self, value: Array, may_vary: Sequence[bool], is_output: bool = False) -> Strided: ...
    def number(self, kind: type, dtype: DType, lowest: float, highest: float) -> Strided: ...
    def new_output(self, shape: Sequence[Int], dtype: DType) -> Strided: ...
    def call_python(self, function: Callable[..., Any], arrays: Sequence[Strided]) -> None: ...
    def finish(self, in_place: bool, returns_scalars: bool, label: object) -> Record: ...


class FastPath(Protocol):
    """The records of recent calls, and the functions that replay them."""

    @property
    def attempt(self) -> Callable[..., Any]:
        """`attempt(*inputs, out=None)` runs and returns the output, or else returns `None`."""

    def function(self, on_miss: Callable[..., Any]) -> Callable[..., Any]:
        """`run(*inputs, out=None)`, which calls `on_miss` where no record fits."""

    def has_room(self) -> bool:
        """Whether a call that missed should be recorded."""

    def add(self, record: Record) -> bool:
        """Try this record first from now on. Returns whether it is new."""


class NoFastPath:
    """A `FastPath` that keeps no record, and so declines every call."""

    def attempt(self, *inputs: object, out: object = None) -> None:
        return None

    def function(self, on_miss: Callable[..., Any]) -> Callable[..., Any]:
        return on_miss

    def has_room(self) -> bool:
        return False

    def add(self, record: Record) -> bool:
        return False
