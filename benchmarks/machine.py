"""The hardware and the versions that a run's figures belong to."""

import os
import platform
from importlib.metadata import distributions

import cpuinfo

import ukernel as uk

PACKAGES = ("ukernel", "llvmlite", "numpy", "torch", "onnxruntime", "ai-edge-litert", "numba")


def describe() -> dict[str, str]:
    cpu, info = uk.host_cpu(), cpuinfo.get_cpu_info()
    # A virtual machine's brand name often leaves out the generation.
    model = ", ".join(f"{key} {info[key]}" for key in ("family", "model") if key in info)
    return {
        "CPU": f"{cpu.name} ({model or cpu.arch}), {os.cpu_count()} logical cores",
        "Features": " ".join(sorted(cpu.features)),
        "System": f"{platform.system()} {cpu.arch}, Python {platform.python_version()}",
        "Versions": ", ".join(
            f"{name} {x.version}" for name in PACKAGES for x in distributions(name=name)
        ),
    }
