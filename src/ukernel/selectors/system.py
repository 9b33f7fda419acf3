"""Which features the operating system lets this process use."""

import ctypes
import importlib
from collections.abc import Callable
from pathlib import Path

_FIRST_CORES = 1 << 14  # characters of /proc/cpuinfo; a large server is slow to give them all

# NumPy reads CPUID and the register state that the OS saves. It leaves F16C and FMA on when AVX
# is off, which their prerequisites put right.
_NUMPY_NAMES = {
    "sse2": "SSE2",
    "ssse3": "SSSE3",
    "sse4_1": "SSE41",
    "sse4_2": "SSE42",
    "avx": "AVX",
    "f16c": "F16C",
    "fma": "FMA3",
    "avx2": "AVX2",
    "avx512f": "AVX512F",
    "avx512bw": "AVX512BW",
    "avx512dq": "AVX512DQ",
    "avx512vl": "AVX512VL",
    "avx512vnni": "AVX512VNNI",
    "avx512vbmi": "AVX512VBMI",
    "avx512fp16": "AVX512FP16",
}

# (key for getauxval, bit)
_LINUX_BITS = {
    "neon": (16, 1),
    "fp16": (16, 10),
    "dotprod": (16, 20),
    "sve": (16, 22),
    "sve2": (26, 1),
    "i8mm": (26, 13),
    "bf16": (26, 14),
}

_MACOS_NAMES = {
    "fp16": "hw.optional.arm.FEAT_FP16",
    "dotprod": "hw.optional.arm.FEAT_DotProd",
    "i8mm": "hw.optional.arm.FEAT_I8MM",
    "bf16": "hw.optional.arm.FEAT_BF16",
}

# Codes for IsProcessorFeaturePresent. A Windows too old to know a code answers no.
_WINDOWS_CODES = {"dotprod": 43, "sve": 46, "sve2": 47, "i8mm": 66, "fp16": 67, "bf16": 68}


def system_features(system: str, arch: str) -> dict[str, bool]:
    """Yes or no for each feature that the system can be asked about."""
    if arch in ("x86_64", "x86"):
        return _x86()
    return _ARM64[system]() if arch == "aarch64" and system in _ARM64 else {}


def numpy_features() -> dict[str, bool]:
    """NumPy's own table."""
    return dict(importlib.import_module("numpy._core._multiarray_umath").__cpu_features__)


def getauxval(key: int) -> int:
    """A word of Linux's auxiliary vector."""
    function = ctypes.CFUNCTYPE(ctypes.c_ulong, ctypes.c_ulong)(("getauxval", ctypes.CDLL(None)))
    return int(function(key))


def proc_cpuinfo() -> str:
    """What Linux says of the first cores; empty if it says nothing."""
    try:
        with Path("/proc/cpuinfo").open(encoding="utf-8", errors="replace") as file:
            return file.read(_FIRST_CORES)
    except OSError:
        return ""


def sysctl(name: str) -> int:
    """A macOS integer setting; 0 if there is none of that name."""
    return int.from_bytes(sysctl_bytes(name), "little")


def sysctl_bytes(name: str) -> bytes:
    """Any short macOS setting; empty if there is none of that name."""
    value, size = ctypes.create_string_buffer(1024), ctypes.c_size_t(1024)
    failed = ctypes.CDLL(None).sysctlbyname(
        name.encode(), value, ctypes.byref(size), None, ctypes.c_size_t(0)
    )
    return b"" if failed else value.raw[: size.value]


def processor_feature(code: int) -> int:
    """Windows's answer for one feature code."""
    return int(ctypes.CDLL("kernel32").IsProcessorFeaturePresent(code))


def _x86() -> dict[str, bool]:
    table = numpy_features()
    return {feature: table[name] for feature, name in _NUMPY_NAMES.items() if name in table}


def _linux() -> dict[str, bool]:
    return {feature: bool(getauxval(key) >> bit & 1) for feature, (key, bit) in _LINUX_BITS.items()}


def _macos() -> dict[str, bool]:
    return {"neon": True} | {feature: bool(sysctl(name)) for feature, name in _MACOS_NAMES.items()}


def _windows() -> dict[str, bool]:
    return {"neon": True} | {f: bool(processor_feature(code)) for f, code in _WINDOWS_CODES.items()}


_ARM64: dict[str, Callable[[], dict[str, bool]]] = {
    "linux": _linux,
    "android": _linux,
    "darwin": _macos,
    "win32": _windows,
}
