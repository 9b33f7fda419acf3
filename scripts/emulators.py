"""Builds, in `.emulators/`, a Python for each emulated CPU. Needs Debian's apt, but not root.

Each architecture gets a folder of unpacked Debian packages and a folder of wheels. A launcher,
`.emulators/bin/<CPU>`, runs that Python under QEMU on this checkout's source.
"""

import os
import platform
import shlex
import shutil
import subprocess
import sys
import tomllib
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

REPO = Path(__file__).resolve().parents[1]
HOME = REPO / ".emulators"
SVE_BACKEND = HOME / "sve_backend"  # where that example is installed

# QEMU's name for each CPU, and its architecture.
CPUS = {
    "cortex-a53": "aarch64",
    "neoverse-n1": "aarch64",
    "max": "aarch64",
    "max,sve256=on": "aarch64",
    "Nehalem": "x86_64",
    "Haswell,-xsave": "x86_64",
}
_DEBIAN_NAMES = {"aarch64": "arm64", "x86_64": "amd64"}
# Left to choose, OpenBLAS faults on Haswell,-xsave while NumPy imports. On cortex-a53, its float32
# product reads past the right operand, and so into the kit's guard page.
_BLAS_CORES = {"aarch64": "ARMV8", "x86_64": "Nehalem"}

_SETTINGS = tomllib.loads((REPO / "pyproject.toml").read_text())
_PROJECT = _SETTINGS["project"]
REQUIREMENTS = [*_PROJECT["dependencies"], *_PROJECT["optional-dependencies"]["bfloat16"]]


def dependency_group(name: str) -> list[str]:
    """The requirements of one of the project's groups, and of those that it includes."""
    requirements = []
    for entry in _SETTINGS["dependency-groups"][name]:
        is_a_group = isinstance(entry, dict)
        requirements += dependency_group(entry["include-group"]) if is_a_group else [entry]
    return requirements


def launcher(cpu: str) -> Path:
    """The command that is `python` on this CPU."""
    return HOME / "bin" / cpu


def qemu(arch: str) -> list[str]:
    """QEMU's command, through its own loader so that it needs none of the host's libraries."""
    root = HOME / platform.machine() / "root"
    libraries = root / f"usr/lib/{platform.machine()}-linux-gnu"
    loader = next(libraries.glob("ld-linux*"))
    return [str(loader), "--library-path", str(libraries), str(root / f"usr/bin/qemu-{arch}")]


def set_up() -> None:
    """Fetch whatever is missing, and point the launchers at this checkout."""
    if not shutil.which("apt-get") or platform.machine() not in _DEBIAN_NAMES:
        sys.exit("the emulators need Debian's apt-get, on x86-64 or AArch64")
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda a: build(HOME / a, REQUIREMENTS, lambda: _fetch(a)), _DEBIAN_NAMES))
    for cpu, arch in CPUS.items():
        _write_launcher(cpu, arch)
    install = [sys.executable, "-m", "pip", "install", "--no-deps", "--upgrade"]
    run(*install, f"--target={SVE_BACKEND}", str(REPO / "examples/sve_target"))


def build(folder: Path, requirements: list[str], fetch: Callable[[], None]) -> None:
    """Fill a folder afresh by calling `fetch`, unless it has these requirements already."""
    wanted = "\n".join(requirements)
    receipt = folder / "requirements.txt"  # written last, so an interrupted set-up starts again
    if receipt.exists() and receipt.read_text() == wanted:
        return
    print(f"setting up {folder}\n", end="", flush=True)
    shutil.rmtree(folder, ignore_errors=True)
    fetch()
    receipt.write_text(wanted)


def install_wheels(site: Path, python: str, platforms: list[str], requirements: list[str]) -> None:
    """Install into a folder, for another version of Python and another platform."""
    run(
        *(sys.executable, "-m", "pip", "install", "--only-binary=:all:"),
        *(f"--target={site}", f"--python-version={python}"),
        *(f"--platform={tag}" for tag in platforms),
        *requirements,
    )


def _fetch(arch: str) -> None:
    folder = HOME / arch
    emulator = ["qemu-user"] if arch == platform.machine() else []
    unpack_packages(folder, _DEBIAN_NAMES[arch], ["python3", "libstdc++6", *emulator])
    version = (folder / "root/usr/bin/python3").resolve().name.removeprefix("python")
    platforms = [f"manylinux_2_28_{arch}", f"manylinux2014_{arch}"]
    install_wheels(folder / "site", version, platforms, REQUIREMENTS)


def unpack_packages(folder: Path, debian_arch: str, packages: list[str]) -> None:
    """Download with state of apt's own, in which nothing is installed, and unpack into `root`."""
    state, root = folder / "apt", folder / "root"
    for part in ("lists/partial", "archives/partial"):
        (state / part).mkdir(parents=True)
    (state / "status").touch()
    # The host's hooks would tidy the host's own cache. Only a file can clear a list.
    (state / "no-hooks").write_text("#clear APT::Update;\n#clear DPkg;\n")
    settings = {
        "Dir::State": state,
        "Dir::State::status": state / "status",
        "Dir::Cache": state,
        "APT::Architecture": debian_arch,
        "APT::Architectures": debian_arch,
    }
    apt = ["apt-get", f"-c{state / 'no-hooks'}", *(f"-o{k}={v}" for k, v in settings.items())]
    run(*apt, "update")
    run(*apt, "install", "--yes", "--download-only", "--no-install-recommends", *packages)

    for name in ("lib", "lib64"):  # packages use both /lib and /usr/lib
        (root / "usr" / name).mkdir(parents=True)
        (root / name).symlink_to(f"usr/{name}")
    for package in (state / "archives").glob("*.deb"):
        archive = run("dpkg-deb", "--fsys-tarfile", str(package))
        run("tar", "--extract", "--keep-directory-symlink", f"--directory={root}", given=archive)
    for link in [path for path in root.rglob("*") if path.is_symlink()]:
        if (destination := link.readlink()).is_absolute():  # would lead to the host's file
            link.unlink()
            link.symlink_to(
                os.path.relpath(root / destination.relative_to("/"), link.parent.resolve())
            )
    shutil.rmtree(state)


def _write_launcher(cpu: str, arch: str) -> None:
    root, path = HOME / arch / "root", launcher(cpu)
    environment = {
        "PYTHONHOME": root / "usr",
        "PYTHONPATH": f"{REPO / 'src'}:{HOME / arch / 'site'}",
        "PYTHONNOUSERSITE": 1,
        "OPENBLAS_NUM_THREADS": 1,
        "OPENBLAS_CORETYPE": _BLAS_CORES[arch],
    }
    command = [
        *("env", *(f"{name}={value}" for name, value in environment.items())),
        # -0 makes the launcher sys.executable, so that subprocesses are emulated too.
        *(*qemu(arch), "-L", root, "-cpu", cpu, "-0", path, root / "usr/bin/python3"),
    ]
    path.parent.mkdir(exist_ok=True)
    path.write_text(f'#!/bin/sh\nexec {shlex.join(map(str, command))} "$@"\n')
    path.chmod(0o755)


def run(*command: str, given: bytes | None = None, env: dict[str, str] | None = None) -> bytes:
    """A command's output. If it fails, the script ends with its complaint."""
    done = subprocess.run(command, input=given, env=env, capture_output=True, check=False)
    if done.returncode:
        sys.exit(f"failed: {shlex.join(command)}\n{done.stderr.decode(errors='replace')}")
    return done.stdout
