"""Tells PyInstaller of the modules that ukernel loads by name, which it cannot see for itself."""

from PyInstaller.utils.hooks import collect_entry_point

from ukernel.registry.plugins import BUILT_IN

datas, _installed_backends = collect_entry_point("ukernel")
hiddenimports = [*BUILT_IN.values(), *_installed_backends, "ukernel.reporting", "cpuinfo.cpuinfo"]
