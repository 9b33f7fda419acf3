"""py-cpuinfo's list of features, asked for in this process.

Its `get_cpu_info()` starts Pythons with no timeout, and sleeps for a second to time the clock. Even
importing it runs `file` and `uname`. So its parser is given Linux's text directly, in a
private copy of its module, which starts nothing and leaves the program's own `cpuinfo` as it is.

Its CPUID stubs are meant for a child process: they overwrite a register that they should keep.
"""

import builtins
import importlib.machinery
import importlib.util
import logging
import sys
from types import ModuleType, SimpleNamespace
from typing import Any

from ukernel.core.errors import is_an_interruption
from ukernel.host import system

_log = logging.getLogger("ukernel")


def ask_py_cpuinfo(arch: str) -> dict[str, object]:
    """The CPU's `brand_raw` and `flags`, as far as py-cpuinfo can tell them."""
    try:
        if sys.platform == "linux":
            cpuinfo = _private_copy(arch)
            cpuinfo.DataSource.cat_proc_cpuinfo = lambda: (0, system.proc_cpuinfo())
            return dict(cpuinfo._get_cpu_info_from_proc_cpuinfo())
    except Exception as error:  # such as no /proc, or an architecture new to it
        if is_an_interruption(error):
            raise
        _log.debug("py-cpuinfo failed; going by the OS alone", exc_info=True)
    return {}


def _private_copy(arch: str) -> ModuleType:
    """py-cpuinfo's module, in which the imports that would start a process are replaced."""
    replacements = {
        "platform": SimpleNamespace(
            architecture=lambda: ("64bit" if sys.maxsize > 2**32 else "32bit", ""),
            system=lambda: "Linux",
            machine=lambda: arch,
            uname=lambda: [""] * 6,
        ),
        "multiprocessing": SimpleNamespace(cpu_count=lambda: 1),
    }

    def import_module(name: str, *rest: Any) -> object:
        return replacements.get(name) or builtins.__import__(name, *rest)

    package = importlib.util.find_spec("cpuinfo")
    folders = package.submodule_search_locations if package else []
    spec = importlib.machinery.PathFinder.find_spec("cpuinfo.cpuinfo", folders)
    if spec is None or spec.loader is None:
        raise ModuleNotFoundError("py-cpuinfo is not installed")
    module = importlib.util.module_from_spec(spec)
    vars(module)["__builtins__"] = {**vars(builtins), "__import__": import_module}
    spec.loader.exec_module(module)
    return module
