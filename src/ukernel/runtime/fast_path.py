"""The fast path, as the runtime sees it: a call is recorded once, and replayed in machine code.

The compiler implements the two protocols. Without one there is `NoFastPath`, and Python runs
every call.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol, TypeAlias

import numpy as np

from ukernel.core.dtypes import Array, DType
from ukernel.core.sizes import Int
from ukernel.core.strided import Strided
from ukernel.core.tensor_info import Shape
from ukernel.core.window import Bounds, Window

#: `run(*inputs, out=None, window=None)`. What it returns depends on the operator.
Run: TypeAlias = Callable[..., Any]


class Record(NamedTuple):
    """A recorded call. Only the compiler looks inside it."""

    words: bytes
    #: What the call runs, if that is Python and not the tape's body.
    function: Callable[..., object] | None
    template: Array
    label: object
    #: All that the words hold by address.
    keepalive: object


TEMPLATE = np.zeros(2, np.complex128)  # enough for one element of any dtype
TEMPLATE.flags.writeable = False


def placeholder(shape: Sequence[int], dtype: DType) -> Array:
    """An array that has a shape and a dtype, but takes no memory."""
    return np.ndarray(shape, dtype, TEMPLATE, strides=[0] * len(shape))


class Recording(Protocol):
    """A call that is being recorded: add the inputs, then the outputs, trace the run and finish."""

    threads: int
    window: Bounds
    numbers: Int | None

    def array(
        self, shape: Shape, dtype: DType, example: Array | None, is_output: bool = False
    ) -> Strided: ...
    def number(self, kind: type, dtype: DType, lowest: float, highest: float) -> Strided: ...
    def new_output(self, shape: Sequence[Int], dtype: DType) -> Strided: ...
    def take_window(
        self, shape: Sequence[Int], axes: Sequence[int], example: Window | None
    ) -> None: ...
    def call_python(self, function: Callable[..., object], arrays: Sequence[Strided]) -> None: ...
    def finish(self, in_place: bool, returns_scalars: bool, label: object) -> list[Record]: ...


class FastPath(Protocol):
    """The records of recent calls, and the functions that replay them."""

    @property
    def attempt(self) -> Run:
        """`attempt(*inputs, out=None, window=None)` returns the output, or else `None`."""

    def function(self, on_miss: Run) -> Run:
        """`run(*inputs, out=None, window=None)`, which calls `on_miss` where no record fits."""

    def has_room(self) -> bool:
        """Whether a call that missed should be recorded."""

    def add(self, record: Record) -> bool:
        """Try this record before the other recent ones. Returns whether it is new."""

    def add_permanent(self, *records: Record) -> None:
        """Keep these records for good, and try them first."""


class NoFastPath:
    """A `FastPath` that keeps no record, and so declines every call."""

    def attempt(self, *inputs: object, out: object = None, window: object = None) -> None:
        return None

    def function(self, on_miss: Run) -> Run:
        return on_miss

    def has_room(self) -> bool:
        return False

    def add(self, record: Record) -> bool:
        return False

    def add_permanent(self, *records: Record) -> None:
        pass
