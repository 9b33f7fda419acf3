"""What the operating system calls the CPU, where py-cpuinfo gives no name, or only a family's."""

import importlib
import re

from ukernel.core.errors import tolerating
from ukernel.host import system

_WINDOWS_KEY = r"HARDWARE\DESCRIPTION\System\CentralProcessor\0"

# By Linux's number. Profiles hold these names, so none may be added or changed.
_ARM_MAKERS = {
    0x41: "Arm",
    0x42: "Broadcom",
    0x43: "Cavium",
    0x46: "Fujitsu",
    0x48: "HiSilicon",
    0x4E: "NVIDIA",
    0x50: "Applied Micro",
    0x51: "Qualcomm",
    0x53: "Samsung",
    0x61: "Apple",
    0x6D: "Microsoft",
    0xC0: "Ampere",
}


def cpu_name(platform: str, listed: str) -> str:
    """The CPU's name on this system. `listed` is py-cpuinfo's, if it has one."""
    if platform == "darwin":
        return system.sysctl_bytes("machdep.cpu.brand_string").decode().strip("\0 ")
    if platform == "win32":
        return registry_name().strip()
    return "; ".join(filter(None, [_arm_cores(system.proc_cpuinfo()), listed]))


def registry_name() -> str:
    """Windows's name for the first CPU; empty if it has none."""
    winreg = importlib.import_module("winreg")
    with tolerating(OSError), winreg.OpenKey(winreg.HKEY_LOCAL_MACHINE, _WINDOWS_KEY) as key:
        return str(winreg.QueryValueEx(key, "ProcessorNameString")[0])
    return ""


def _arm_cores(text: str) -> str:
    """Each kind of core, by its maker and its part number."""
    makers, parts = (
        [int(number, 16) for number in re.findall(rf"(?m)^CPU {field}\s*: (0x[0-9a-f]+)\n", text)]
        for field in ("implementer", "part")
    )
    return " + ".join(
        f"{_ARM_MAKERS.get(maker, f'implementer {maker:#x}')} part {part:#05x}"
        for maker, part in sorted(set(zip(makers, parts, strict=False)))
    )
