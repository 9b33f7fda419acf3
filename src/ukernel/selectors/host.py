"""This machine's CPU: listed by py-cpuinfo, checked by the operating system."""

import contextlib
import logging
import platform
import sys
from collections.abc import Mapping
from typing import Any

from ukernel.core.cpu import Cpu, interpreter_architecture, listed_features
from ukernel.core.lock import built_once
from ukernel.selectors.system import system_features

_log = logging.getLogger("ukernel")


@built_once
def host_cpu() -> Cpu:
    """The CPU that this process runs on, before any feature is disabled by policy."""
    return detect_cpu()


def detect_cpu() -> Cpu:
    """Ask the system, and py-cpuinfo or its cache."""
    arch = interpreter_architecture()
    system = system_features(sys.platform, arch)
    info = cached_cpuinfo(fingerprint=repr((platform.uname()[:5], arch, sorted(system.items()))))
    return Cpu.from_evidence(arch, info.get("brand_raw", ""), listed_features(info, arch), system)


def cached_cpuinfo(fingerprint: str) -> Mapping[str, Any]:
    """py-cpuinfo's answer, which takes over a second to get; empty if it fails.

    Unlike hosts share home folders, so there is one file per `fingerprint`.
    """
    import hashlib
    import json

    import platformdirs

    digest = hashlib.sha256(fingerprint.encode()).hexdigest()[:16]
    path = platformdirs.user_cache_path("ukernel") / f"cpu-{digest}.json"
    with contextlib.suppress(OSError, ValueError, RecursionError):  # missing, or half written
        return _essentials(json.loads(path.read_bytes()))
    info = _ask_cpuinfo()
    if info:  # a failure may pass, so it is not kept
        with contextlib.suppress(OSError):
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(json.dumps(info))
    return info


def _ask_cpuinfo() -> dict[str, Any]:
    if getattr(sys, "frozen", False):  # py-cpuinfo would start the whole application again
        return {}
    try:
        import cpuinfo

        info = cpuinfo.get_cpu_info()
        # Some CPUs have no name, and some no flags.
        return _essentials({"brand_raw": "", "flags": [], **info}) if info else {}
    except Exception:
        _log.debug("py-cpuinfo failed; going by the OS alone", exc_info=True)
        return {}


def _essentials(info: Any) -> dict[str, Any]:
    """The two entries that are used. Raises `ValueError` unless both are well formed."""
    match info:
        case {"brand_raw": str(brand), "flags": [*flags]} if all(type(f) is str for f in flags):
            return {"brand_raw": brand, "flags": flags}
    raise ValueError("not py-cpuinfo's answer")
