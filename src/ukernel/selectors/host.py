"""This machine's CPU: listed by py-cpuinfo, checked by the operating system."""

import sys

from ukernel.core.cpu import Cpu, interpreter_architecture, listed_features
from ukernel.core.lock import built_once
from ukernel.selectors.listing import ask_py_cpuinfo
from ukernel.selectors.names import cpu_name
from ukernel.selectors.system import system_features


@built_once
def host_cpu() -> Cpu:
    """The CPU that this process runs on, before any feature is disabled by policy."""
    return detect_cpu()


def detect_cpu() -> Cpu:
    """Ask py-cpuinfo and the system."""
    arch = interpreter_architecture()
    info, system = ask_py_cpuinfo(arch), system_features(sys.platform, arch)
    name = cpu_name(sys.platform, info.get("brand_raw", ""))
    return Cpu.from_evidence(arch, name, listed_features(info, arch), system)
