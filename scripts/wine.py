"""Builds, in `.emulators/windows/`, a Windows Python that runs under Wine.

Wine comes from Debian's packages, Python from conda-forge and the rest from wheels, so this needs
apt-get, micromamba and pip, but not root.
"""

import os
import platform
import shutil
import subprocess
import sys
from pathlib import Path

import emulators

FOLDER = emulators.HOME / "windows"
PYTHON_VERSION = "3.12"

_ROOT, _PYTHON, _PREFIX = FOLDER / "root", FOLDER / "python", FOLDER / "prefix"
_WINE = _ROOT / "usr/lib/wine/wine64"
_LIBRARIES = _ROOT / "usr/lib/x86_64-linux-gnu"
_DISABLED = "mscoree,mshtml,winemenubuilder.exe,winedbg.exe,wmic.exe"  # they open windows, or hang

# pip reads markers for this system, so it leaves out what pytest needs on Windows alone.
_REQUIREMENTS = [*emulators.REQUIREMENTS, *emulators.dependency_group("test"), "colorama"]


def set_up() -> None:
    """Fetch whatever is missing."""
    if platform.machine() != "x86_64" or not all(map(shutil.which, ["apt-get", "micromamba"])):
        sys.exit("Windows under Wine needs Debian's apt-get and micromamba, on x86-64")
    emulators.build(FOLDER, _REQUIREMENTS, _fetch)


def run_python(checkout: Path, arguments: list[str]) -> int:
    """Run Python in a checkout and on its source. Returns the exit status."""
    environment = _environment() | {"PYTHONPATH": _as_windows_sees(checkout / "src")}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    command = [_WINE, _PYTHON / "python.exe", *arguments]
    # Under Wine, Python cannot start unless its standard streams are pipes.
    with subprocess.Popen(command, cwd=checkout, env=environment, bufsize=0, **pipes) as python:
        while output := python.stdout.read(4096):
            sys.stdout.buffer.write(output)
            sys.stdout.flush()
    return python.returncode


def _fetch() -> None:
    emulators.unpack_packages(FOLDER, "amd64", ["wine", "wine64"])
    emulators.run(
        *("micromamba", "create", "--yes", f"--prefix={_PYTHON}", "--platform=win-64"),
        *("--channel=conda-forge", f"python={PYTHON_VERSION}"),
    )
    shutil.rmtree(_PYTHON / "lib", ignore_errors=True)  # Windows could not tell it from Lib
    (_PYTHON / "DLLs/_wmi.pyd").unlink()  # Wine cannot answer its queries; Python does without
    site = _PYTHON / "Lib/site-packages"
    emulators.install_wheels(site, PYTHON_VERSION, ["win_amd64"], _REQUIREMENTS)

    server = _WINE.with_name("wineserver")  # a script that looks for the real one in /usr
    server.unlink()
    server.symlink_to("wineserver64")
    zlib = _ROOT / "usr/x86_64-w64-mingw32/lib/zlib1.dll"  # which is looked for in /usr too
    for folder in (_LIBRARIES / "wine/x86_64-windows", _PREFIX / "drive_c/windows/system32"):
        folder.mkdir(parents=True, exist_ok=True)
        shutil.copy(zlib, folder)
    emulators.run(str(_WINE), "wineboot", "--init", env=_environment())


def _environment() -> dict[str, str]:
    own_libraries = _LIBRARIES / "wine/x86_64-unix"
    return os.environ | {
        "WINEPREFIX": str(_PREFIX),
        "WINELOADER": str(_WINE),
        "WINESERVER": str(_WINE.with_name("wineserver")),
        "WINEPATH": _as_windows_sees(_PYTHON / "Library/bin"),
        "WINEDEBUG": "-all",
        # Python comes with Microsoft's own C library, which is to be used before Wine's.
        "WINEDLLOVERRIDES": f"{_DISABLED}=d;ucrtbase=n,b",
        "LD_LIBRARY_PATH": f"{own_libraries}:{_LIBRARIES}",
        "PYTHONUNBUFFERED": "1",
        "PYTHONDONTWRITEBYTECODE": "",  # the conformance kit starts a Python for every kernel
    }


def _as_windows_sees(path: Path) -> str:
    return "Z:" + str(path.resolve()).replace("/", "\\")
