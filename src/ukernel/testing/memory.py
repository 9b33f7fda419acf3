"""Arrays in a chosen layout, between pages that fault when they are touched."""

import ctypes
import math
import mmap
import sys
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ukernel.core.dtypes import Array, DType

_CANARY = 0xA5  # the byte that surrounds an array
_PAGE_NOACCESS, _PROT_NONE = 1, 0


class Layout(NamedTuple):
    """The shape of a contiguous array to make, and the view of it that a kernel is given."""

    backing: Callable[[tuple[int, ...]], tuple[int, ...]]
    view: Callable[[Array], Array]
    ends_at_guard: bool = True


CONTIGUOUS = "contiguous, ending at a guard page"
LAYOUTS = {
    CONTIGUOUS: Layout(lambda shape: shape, lambda a: a),
    "contiguous, starting at a guard page": Layout(lambda shape: shape, lambda a: a, False),
    "every other element": Layout(lambda s: (*s[:-1], 2 * s[-1]), lambda a: a[..., 1::2]),
    "reversed": Layout(lambda shape: shape, lambda a: a[..., ::-1]),
    "Fortran order": Layout(lambda shape: shape[::-1], lambda a: a.T),
    "padded rows": Layout(lambda s: (*s[:-1], s[-1] + 5), lambda a: a[..., 5:]),
}


class Guarded:
    """`array`, and the memory around it, in which any write can be noticed."""

    def __init__(self, shape: tuple[int, ...], dtype: DType, layout: str = CONTIGUOUS) -> None:
        backing_of, view, ends_at_guard = LAYOUTS[layout if shape else CONTIGUOUS]
        backing, page = backing_of(shape), mmap.PAGESIZE
        size = math.prod(backing) * dtype.itemsize
        usable = (size // page + 1) * page
        pages = np.frombuffer(mmap.mmap(-1, usable + 2 * page), np.uint8)
        address = pages.ctypes.data
        for guard in (address, address + page + usable):
            _forbid(guard, page)
        self._bytes = pages[page:-page]
        self._bytes[:] = _CANARY
        start = usable - size if ends_at_guard else 0
        self.array = view(self._bytes[start : start + size].view(dtype).reshape(backing))

    def was_written_around(self) -> bool:
        """Whether any byte outside `array` has changed. This overwrites `array`."""
        size = self.array.itemsize
        self.array.view(f"V{size}")[...] = np.void(bytes([_CANARY]) * size)
        return bool((self._bytes != _CANARY).any())


def _forbid(address: int, size: int) -> None:
    """Make any read or write of these pages a crash."""
    where = ctypes.c_void_p(address), ctypes.c_size_t(size)
    if sys.platform == "win32":
        ctypes.windll.kernel32.VirtualProtect(
            *where, _PAGE_NOACCESS, ctypes.byref(ctypes.c_ulong())
        )
    elif _libc.mprotect(*where, _PROT_NONE):
        raise OSError("could not make a guard page")


_libc = ctypes.CDLL("msvcrt" if sys.platform == "win32" else None)


def spaced_out(array: Array) -> Array:
    """The array if it is not in C order; otherwise a copy with a gap after each element."""
    if not (array.ndim and array.flags.c_contiguous):
        return array
    return np.repeat(array, 2, axis=-1)[..., ::2]
