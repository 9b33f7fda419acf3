"""A thread's floating-point mode: flush-to-zero, denormals-are-zero and the rounding direction.

Any library can change it, as `torch.set_flush_denormal` does, and a thread keeps its own. So what
is kept is made under `standard()`, and work for another thread is done under `applied(mode)`.
"""

import contextlib
import ctypes
import sys
from collections.abc import Iterator
from typing import NewType

from ukernel.process.architecture import interpreter_architecture

# The system's own control bits. On every system, none is set in IEEE 754's default mode.
Mode = NewType("Mode", int)
_STANDARD = Mode(0)

if sys.platform == "win32":
    _BITS = 0x0300_0300  # _MCW_DN and _MCW_RC
    _control = ctypes.PyDLL("ucrtbase")._controlfp

    def current() -> Mode:
        """The calling thread's mode."""
        return Mode(_control(0, 0) & _BITS)

    def _switch(mode: Mode) -> Mode:
        before = current()
        if before != mode:
            _control(mode, _BITS)
        return before

else:
    _X87 = 0x0C00  # rounding, of long doubles
    _MXCSR = 0xE040  # FTZ, rounding and DAZ
    _FPCR = 0x01C8_0003  # FZ, rounding, FZ16, AH and FIZ

    # Where those bits are in C's fenv_t. On any other system, the mode is left alone.
    _BITS = {
        ("linux", "x86_64"): _X87 | _MXCSR << 28 * 8,
        ("darwin", "x86_64"): _X87 | _MXCSR << 4 * 8,
        ("linux", "aarch64"): _FPCR,
        ("darwin", "aarch64"): _FPCR << 8 * 8,
    }.get((sys.platform, interpreter_architecture()), 0)
    _Environment = ctypes.c_uint64 * 4
    _libm = ctypes.PyDLL(None)  # its calls keep the GIL, and so never wait to get it back

    def current() -> Mode:
        """The calling thread's mode."""
        return Mode(_environment() & _BITS)

    def _switch(mode: Mode) -> Mode:
        environment = _environment()
        before = Mode(environment & _BITS)
        if before != mode:
            changed = (environment & ~_BITS | mode).to_bytes(ctypes.sizeof(_Environment), "little")
            _libm.fesetenv(_Environment.from_buffer_copy(changed))
        return before

    def _environment() -> int:
        environment = _Environment()
        if _BITS:
            _libm.fegetenv(environment)
        return int.from_bytes(environment, "little")


@contextlib.contextmanager
def applied(mode: Mode) -> Iterator[None]:
    """Compute in `mode` inside the `with`, and in the thread's own mode again after it."""
    before = _switch(mode)
    try:
        yield
    finally:
        _switch(before)


def standard() -> contextlib.AbstractContextManager[None]:
    """Compute with subnormals, and round to nearest, inside the `with`."""
    return applied(_STANDARD)
