"""What `prepare` may return, besides a plain function that writes its outputs."""

import ctypes
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import Any, TypeAlias

from ukernel.core.dtypes import Array
from ukernel.core.sizes import Int
from ukernel.core.sizes.nodes import Symbol

#: An int, or a ctypes function, pointer or array.
Address: TypeAlias = "int | ctypes._CData"

_FIRST_PAGE_BYTES = 4096  # no system maps it


@dataclass(frozen=True, eq=False)
class NativeLoop:
    """A loop in C, Cython or Numba, with the signature of a ufunc's or a gufunc's inner loop.

    ```c
    void loop(char **args, const intptr_t *dims, const intptr_t *steps, void *data);
    ```

    It runs without the GIL, from many threads at once, on aligned arrays.

    With core dimensions, `dims` has the batch's length and then each dimension's, and `steps` has
    each operand's step along the batch and then along each of its core dimensions.

    In an elementwise loop, `args` are the inputs, any `constants`, then the outputs. An output's
    step is its item size; so is an input's, or 0 if it is broadcast and the selector does not ask
    for `contiguous()`. An output may be an input. The arguments from `constants` on are only for
    such loops.

    Args:
        address: The function, as an int or a ctypes pointer.
        data: Its last argument, likewise.
        keepalive: Whatever owns the code and the data. It is held as long as the kernel.
        cost: The time per byte over that of a copy. A higher one brings in threads sooner.
        assembly: A function that returns the text for `kernel.assembly()`.
        constants: Arrays to broadcast like inputs, such as scales per channel.
        width: Rows that are shorter than this are joined into longer ones.
        two_dimensional: The loop does `dims[1]` rows per call, and `steps` has the rows' steps
            after the elements'. `dims[2]` is the bytes that the whole run reads and writes, or 0 if
            this call is on buffers.
        data_is_quantization: `data` holds only the scale and zero point of the parameter `quant`,
            as float32s 8 bytes apart, so one-shot calls can pass their own. A new scale then
            prepares nothing if the implementation says `any_size`, or once a call has been
            repeated.
        data_is_parameters: Likewise, `data` holds only a built-in activation's numbers, in their
            order and 8 bytes apart. The value is the name of their dtype.
    """

    address: Any
    data: Any = None
    keepalive: object = None
    _: KW_ONLY
    cost: int = 1
    assembly: Callable[[], str] | None = None
    constants: tuple[Array, ...] = ()
    width: int = 32
    two_dimensional: bool = False
    data_is_quantization: bool = False
    data_is_parameters: str = ""

    def __post_init__(self) -> None:
        object.__setattr__(self, "keepalive", (self.keepalive, self.address, self.data))
        object.__setattr__(self, "address", function_address(self.address))
        object.__setattr__(self, "data", address_of("data", self.data))

    def nanoseconds(self, bytes_touched: Int) -> Int:
        """About how long the loop takes over this much memory, if that is in cache."""
        return bytes_touched * self.cost // 100


@dataclass(frozen=True, eq=False)
class Planned:
    """An implementation that lays out its own run: `plan(launch, *inputs, *outputs)`. See `Launch`.

    The arrays are `Strided`. For an operator with a signature, their batch axes come first,
    broadcast to one shape, and windows are cut from that batch. Otherwise they are whole, and a
    plan with `axes` writes only `launch.window`, which is cut only along those. With `in_place`,
    an output may be an input.
    """

    plan: Callable[..., None]
    axes: tuple[int, ...] | None = None
    in_place: bool = False
    assembly: Callable[[], str] | None = None


@dataclass(frozen=True, eq=False)
class Windowed:
    """An implementation that divides its own work: `run(*inputs, *outputs, window)`.

    It is given whole arrays, and writes only the window, which is cut only along `axes`. `cost` is
    the time per byte over that of a copy, and decides how soon threads are worth it.
    """

    run: Callable[..., object]
    axes: tuple[int, ...]
    assembly: Callable[[], str] | None = None
    _: KW_ONLY
    cost: int = 1


@dataclass(frozen=True, eq=False)
class Returning:
    """A function like the reference: `compute(*inputs)` returns the result, or a tuple of them."""

    compute: Callable[..., object]


class NeedsContiguous(Exception):
    """Raised by a plan, to be traced again on contiguous copies of its arrays."""


def address_of(name: str, value: "Address | None") -> int:
    """A pointer as an int. `name` says what it is, for the error."""
    if value is None or isinstance(value, int):
        return 0 if value is None else value
    if isinstance(value, ctypes.c_void_p | ctypes.Array | ctypes._Pointer | ctypes._CFuncPtr):  # type: ignore[attr-defined]
        return ctypes.cast(value, ctypes.c_void_p).value or 0
    raise TypeError(f"a native loop's {name} must be an int or a ctypes pointer; given {value!r}")


def function_address(value: "Address | Symbol") -> int | Symbol:
    """A function's address as an int, unless it is generated code that is not yet linked."""
    if isinstance(value, Symbol):
        return value
    address = address_of("address", value)
    if type(address) is int and address < _FIRST_PAGE_BYTES:
        raise ValueError(f"a native loop's address must be a function's; given {address}")
    return address
