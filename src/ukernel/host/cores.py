"""How many threads this process can keep busy."""

import ctypes
import math
import os
import sys
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

from ukernel.core.errors import tolerating
from ukernel.host import system


def default_threads() -> int:
    """The CPUs that Python was told it has, or else may use; at most `OMP_NUM_THREADS`."""
    stated = sys._xoptions.get("cpu_count") or os.environ.get("PYTHON_CPU_COUNT")
    cpus = _count(stated) or min([cpus_in_affinity(), *cpu_quotas(), *_performance_cores()])
    outermost = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0]
    return min(cpus, _count(outermost) or cpus)


def cpu_quotas(root: Path = Path("/")) -> Iterator[int]:
    """The quota of each Linux control group that this process is under, rounded up to CPUs."""
    for folder in _control_groups(root):
        with tolerating(OSError, ValueError):  # no such group here, or a quota of "max"
            is_v2 = (folder / "cpu.max").exists()
            names = ["cpu.max"] if is_v2 else ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
            quota, period = map(int, " ".join((folder / n).read_text() for n in names).split())
            if quota > 0 and period > 0:
                yield math.ceil(quota / period)


def _control_groups(root: Path) -> Iterator[Path]:
    """A group's ancestors limit it too, and a container may see its own group as the topmost."""
    memberships = []
    with tolerating(OSError):
        memberships = os.fsdecode((root / "proc/self/cgroup").read_bytes()).splitlines()
    for membership in memberships:
        controllers, _, path = membership.partition(":")[2].partition(":")
        if not controllers or "cpu" in controllers.split(","):
            mount = root / "sys/fs/cgroup" / ("cpu" if controllers else "")
            group = PurePosixPath(path.lstrip("/"))
            yield from (mount / each for each in (group, *group.parents))


def cpus_in_affinity() -> int:
    """The CPUs that this process may run on."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    own, whole = affinity_masks() if sys.platform == "win32" else (0, 0)
    # A mask covers one group of up to 64 CPUs, so only a narrowed one gives the count.
    return (own != whole and own.bit_count()) or os.cpu_count() or 1


def affinity_masks() -> tuple[int, int]:
    """On Windows, the CPUs of this process and those of the machine; zeros if it cannot say."""
    own, whole, this_process = ctypes.c_size_t(), ctypes.c_size_t(), ctypes.c_void_p(-1)
    ask = ctypes.CDLL("kernel32").GetProcessAffinityMask
    ask(this_process, ctypes.byref(own), ctypes.byref(whole))
    return own.value, whole.value


def _performance_cores() -> list[int]:
    """Their number on macOS, whose efficiency cores would hold the others up."""
    cores = system.sysctl("hw.perflevel0.physicalcpu") if sys.platform == "darwin" else 0
    return [cores] if cores else []


def _count(setting: object) -> int:
    """A setting as a number; 0 if it is none. These are other programs', so never an error."""
    text = str(setting).strip()
    return int(text) if text.isdecimal() else 0
