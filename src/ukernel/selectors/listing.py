"""py-cpuinfo's list of features, asked for in this process.

Its `get_cpu_info()` starts Pythons with no timeout, and sleeps for a second to time the clock. Even
importing it runs `file` and `uname`. So its two quick sources are called directly, in a private
copy of its module, which starts nothing and leaves the program's own `cpuinfo` as it is.
"""

import builtins
import importlib.machinery
import importlib.util
import logging
import sys
from pathlib import Path
from types import SimpleNamespace
from typing import Any

_log = logging.getLogger("ukernel")

_FIRST_CORE = 1 << 14  # characters of /proc/cpuinfo; a large server is slow to give them all


def ask_py_cpuinfo(arch: str) -> dict[str, Any]:
    """The CPU's `brand_raw` and `flags`, as far as py-cpuinfo can tell them."""
    try:
        if sys.platform == "linux":
            return _from_proc(_private_copy(arch))
        if arch in ("x86_64", "x86"):
            return _from_cpuid(_private_copy(arch))
    except Exception:  # such as no /proc, no executable memory, or an architecture new to it
        _log.debug("py-cpuinfo failed; going by the OS alone", exc_info=True)
    return {}


def _from_proc(cpuinfo: Any) -> dict[str, Any]:
    with Path("/proc/cpuinfo").open(encoding="utf-8", errors="replace") as file:
        text = file.read(_FIRST_CORE)
    cpuinfo.DataSource.cat_proc_cpuinfo = lambda: (0, text)
    return dict(cpuinfo._get_cpu_info_from_proc_cpuinfo())


def _from_cpuid(cpuinfo: Any) -> dict[str, Any]:
    cpuinfo.DataSource.has_sestatus = lambda: False
    cpuid = cpuinfo.CPUID()
    last_leaf = cpuid.get_max_extension_support()
    return {"brand_raw": cpuid.get_processor_brand(last_leaf), "flags": cpuid.get_flags(last_leaf)}


def _private_copy(arch: str) -> Any:
    stand_ins = {
        "platform": SimpleNamespace(
            architecture=lambda: ("64bit" if sys.maxsize > 2**32 else "32bit", ""),
            system=lambda: "Windows" if sys.platform == "win32" else sys.platform,
            machine=lambda: arch,
            uname=lambda: [""] * 6,
        ),
        "multiprocessing": SimpleNamespace(cpu_count=lambda: 1),
    }

    def import_module(name: str, *rest: Any) -> Any:
        return stand_ins.get(name) or builtins.__import__(name, *rest)

    package: Any = importlib.util.find_spec("cpuinfo")
    folders = package.submodule_search_locations
    spec: Any = importlib.machinery.PathFinder.find_spec("cpuinfo.cpuinfo", folders)
    module = importlib.util.module_from_spec(spec)
    vars(module)["__builtins__"] = {**vars(builtins), "__import__": import_module}
    spec.loader.exec_module(module)
    return module
