"""The sizes of this machine's data caches, for the report. No kernel depends on them."""

import sys
from pathlib import Path

from ukernel.core.errors import tolerating
from ukernel.host import system

_MACOS_KEYS = {"L1d": "hw.l1dcachesize", "L2": "hw.l2cachesize", "L3": "hw.l3cachesize"}
_LINUX_FOLDER = Path("/sys/devices/system/cpu/cpu0/cache")


def cache_sizes() -> dict[str, int]:
    """The bytes of each cache that the first core uses, as far as Linux or macOS says."""
    if sys.platform == "darwin":
        return {name: size for name, key in _MACOS_KEYS.items() if (size := system.sysctl(key))}
    sizes = {}
    for cache in sorted(_LINUX_FOLDER.glob("index*")):
        with tolerating(OSError, ValueError):  # some boards give no size
            kind, level, size = [
                (cache / name).read_text().strip() for name in ("type", "level", "size")
            ]
            if kind != "Instruction":
                name = f"L{level}d" if kind == "Data" else f"L{level}"
                sizes[name] = int(size.removesuffix("K")) << 10
    return sizes
