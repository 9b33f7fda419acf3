"""Which features the operating system lets this process use."""

import ctypes
import importlib
import re
from collections.abc import Callable
from pathlib import Path

from ukernel.core.errors import tolerating
from ukernel.core.features import FEATURES, standard_name

_FIRST_CORES = 1 << 14  # characters of /proc/cpuinfo; a large server is slow to give them all

# Words of Linux's auxiliary vector, by key, with the feature of each bit from the lowest up.
_AARCH64_WORDS = {
    16: """
        fp neon - aes pmull sha1 sha2 crc32 atomics fphp fp16 - asimdrdm jscvt fcma lrcpc dcpop sha3
        sm3 sm4 dotprod sha512 sve asimdfhm dit uscat ilrcpc flagm ssbs sb paca pacg
    """,
    26: """
        dcpodp sve2 sveaes svepmull svebitperm svesha3 svesm4 flagm2 frint svei8mm svef32mm svef64mm
        svebf16 i8mm bf16 dgh rng bti mte ecv afp rpres mte3 sme smei16i64 smef64f64 smei8i32
        smef16f32 smeb16f32 smef32f32 smefa64 wfxt ebf16 sveebf16 cssc rprfm sve2p1 sme2 sme2p1
    """,
}

# (key of a word, mask)
_POWER_BITS = {
    "altivec": (16, 0x1000_0000),
    "arch_2_05": (16, 0x1000),
    "dfp": (16, 0x400),
    "arch_2_06": (16, 0x100),
    "vsx": (16, 0x80),
    "arch_2_07": (26, 0x8000_0000),
    "htm": (26, 0x4000_0000),
    "isel": (26, 0x0800_0000),
    "vcrypto": (26, 0x0200_0000),
    "arch_3_00": (26, 0x0080_0000),
    "ieee128": (26, 0x0040_0000),
    "darn": (26, 0x0020_0000),
    "arch_3_1": (26, 0x0004_0000),
    "mma": (26, 0x0002_0000),
}

# What follows "hw.optional.arm.FEAT_".
_MACOS_NAMES = {
    "fp16": "FP16",
    "dotprod": "DotProd",
    "i8mm": "I8MM",
    "bf16": "BF16",
    "asimdfhm": "FHM",
    "asimdrdm": "RDM",
    "fcma": "FCMA",
    "atomics": "LSE",
    "aes": "AES",
    "pmull": "PMULL",
    "sha1": "SHA1",
    "sha2": "SHA256",
    "sha3": "SHA3",
    "sha512": "SHA512",
    "sme": "SME",
    "sme2": "SME2",
}

# Codes for IsProcessorFeaturePresent. A Windows too old to know a code answers no.
_WINDOWS_CODES = {"dotprod": 43, "sve": 46, "sve2": 47, "i8mm": 66, "fp16": 67, "bf16": 68}
_WINDOWS_CODES |= {"crc32": 31, "atomics": 34} | dict.fromkeys(["aes", "pmull", "sha1", "sha2"], 30)


def system_features(system: str, arch: str) -> dict[str, bool]:
    """Yes or no for each feature that the system can be asked about."""
    if arch in ("x86_64", "x86"):
        return _x86()
    if system == "linux" and arch.startswith("ppc"):
        return {name: bool(getauxval(key) & mask) for name, (key, mask) in _POWER_BITS.items()}
    if system == "linux" and arch.startswith("riscv"):
        return _riscv()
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
    path = Path("/proc/cpuinfo")
    with tolerating(OSError), path.open(encoding="utf-8", errors="replace") as file:
        return file.read(_FIRST_CORES)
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
    """NumPy reads CPUID, and the register state that the OS saves.

    It leaves F16C and FMA on when AVX is off, which their prerequisites put right.
    """
    answers = ((standard_name(name), is_there) for name, is_there in numpy_features().items())
    return {name: is_there for name, is_there in answers if name in FEATURES["x86_64"]}


def _riscv() -> dict[str, bool]:
    """From a line such as `isa : rv64imafdcv_zba_zbb`, which py-cpuinfo does not read."""
    found = re.search(r"(?m)^isa\s*: rv\d+(\w+)", proc_cpuinfo())
    letters, *words = found[1].split("_") if found else [""]
    return {name: True for name in map(standard_name, [*letters, *words]) if name}


def _linux() -> dict[str, bool]:
    words = [(getauxval(key), names.split()) for key, names in _AARCH64_WORDS.items()]
    return {name: bool(word >> bit & 1) for word, names in words for bit, name in enumerate(names)}


def _macos() -> dict[str, bool]:
    keys = {name: f"hw.optional.arm.FEAT_{key}" for name, key in _MACOS_NAMES.items()}
    return {"neon": True} | {name: bool(sysctl(key)) for name, key in keys.items()}


def _windows() -> dict[str, bool]:
    return {"neon": True} | {f: bool(processor_feature(code)) for f, code in _WINDOWS_CODES.items()}


_ARM64: dict[str, Callable[[], dict[str, bool]]] = {
    "linux": _linux,
    "android": _linux,
    "darwin": _macos,
    "win32": _windows,
}
