"""The architecture that this process runs on, in one spelling."""

import platform
import sys

# By prefix, so the longer names come first.
_ARCHITECTURES = {
    "x86_64": ("x86_64", "amd64", "x64"),
    "x86": ("x86", "i386", "i486", "i586", "i686"),
    "aarch64": ("aarch64", "arm64"),
    "arm": ("arm",),
}


def architecture(machine: str) -> str:
    """One spelling for what `platform.machine()` returns on different systems."""
    machine = machine.lower()
    return next(
        (arch for arch, spellings in _ARCHITECTURES.items() if machine.startswith(spellings)),
        machine,
    )


def interpreter_architecture() -> str:
    """The architecture of this Python, which may be narrower than the machine's, or emulated."""
    if sys.platform == "win32":
        import sysconfig

        return architecture(sysconfig.get_platform().replace("win32", "x86").removeprefix("win-"))
    arch = architecture(platform.machine())
    return arch if sys.maxsize > 2**32 else {"x86_64": "x86", "aarch64": "arm"}.get(arch, arch)
