"""What `prepare` may return, besides a plain function."""

import ctypes
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import Any

from ukernel.core.dtypes import Array


@dataclass(frozen=True, eq=False)
class NativeLoop:
    """An elementwise loop in C, Cython or Numba, with the signature of a ufunc's inner loop:

        void loop(char **args, const intptr_t *dims, const intptr_t *steps, void *data)

    `args` are the inputs, any `constants`, then the outputs, all aligned. An output's step is its
    item size; so is an input's, or 0 if it is broadcast and the row does not select `contiguous()`.
    The loop runs without the GIL, from many threads at once, and an output may be an input.

    `address` and `data` are ints or ctypes pointers. `keepalive` is held as long as the kernel.
    `constants` are arrays to broadcast like inputs, such as scales per channel. Rows shorter than
    `width` are joined into longer ones. A `two_dimensional` loop does `dims[1]` rows per call,
    with the rows' steps after the elements' steps; `dims[2]` is the bytes of the whole run, or 0
    if it is on buffers. `assembly` serves `kernel.assembly()`.
    """

    address: Any
    data: Any = None
    keepalive: object = None
    _: KW_ONLY
    constants: tuple[Array, ...] = ()
    width: int = 32
    two_dimensional: bool = False
    assembly: Callable[[], str] | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "keepalive", (self.keepalive, self.address, self.data))
        object.__setattr__(self, "address", _address_of("address", self.address))
        object.__setattr__(self, "data", _address_of("data", self.data))
        if self.address < 4096:
            raise ValueError(f"a NativeLoop's address must be a function's; given {self.address}")


@dataclass(frozen=True, eq=False)
class Windowed:
    """A row that divides its own work: `run(*inputs, *outputs, window)`.

    It is given whole arrays, and writes only the window, which is cut only along `axes`.
    For an operator without inputs, `whole` may fill a contiguous output in a single call,
    which spares the trip through Python. `cost` is the time per byte over that of a copy, and
    decides how soon threads are worth it.
    """

    run: Callable[..., object]
    axes: tuple[int, ...]
    assembly: Callable[[], str] | None = None
    whole: NativeLoop | None = None
    cost: int = 1


def _address_of(name: str, value: Any) -> int:
    if value is None or isinstance(value, int):
        return value or 0
    if isinstance(value, ctypes.c_void_p | ctypes.Array | ctypes._Pointer | ctypes._CFuncPtr):  # type: ignore[attr-defined]
        return ctypes.cast(value, ctypes.c_void_p).value or 0
    raise TypeError(f"a NativeLoop's {name} must be an int or a ctypes pointer; given {value!r}")
