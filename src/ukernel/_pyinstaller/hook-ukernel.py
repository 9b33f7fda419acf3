"""Tells PyInstaller of the modules that ukernel loads by name, which it cannot see for itself."""

from PyInstaller.utils.hooks import collect_entry_point, collect_submodules

datas, _installed_backends = collect_entry_point("ukernel")
_FOR_DEVELOPERS = ("ukernel._pyinstaller", "ukernel.cli", "ukernel.testing", "ukernel.tuning")
_own = collect_submodules("ukernel", lambda name: not name.startswith(_FOR_DEVELOPERS))
hiddenimports = [*_own, *_installed_backends, "cpuinfo.cpuinfo"]
