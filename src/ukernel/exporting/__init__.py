"""Builds a configured kernel ahead of time, to run with no Python, no LLVM and no ukernel.

The kernel selects again for each target, and is traced to tapes in which every address is a symbol.
Those are linked with the code that they call, the interpreter and the pool of threads.
"""

import importlib.resources
import keyword
import os
import tempfile
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import cast

from boltons.fileutils import atomic_save

from ukernel.codegen.targets import Target
from ukernel.core.errors import BackendError, ValidationError
from ukernel.exporting.boards import selecting_for, targets_named
from ukernel.exporting.interface import Interface
from ukernel.exporting.library import SharedLibrary
from ukernel.exporting.tapes import CHANGE_THE_STEP, ExportedTape, NotExportable, tapes_of
from ukernel.process.packages import is_installed
from ukernel.runtime.execution import Execution
from ukernel.runtime.kernel import Kernel

_LOADER = "_loader.py"
_STACK_BESIDE_THE_FRAME = 128 << 10  # the interpreter's own, and one routine's


def export(
    kernel: Kernel, folder: str | os.PathLike[str], targets: str | Iterable[str] | None = None
) -> Path:
    """Write a kernel as a Python package that needs only NumPy, around a library for C.

    Args:
        kernel: What `configure` returned. It must be native.
        folder: The package, whose name is also the C functions' prefix. An earlier export there
            is replaced.
        targets: Names such as `"avx2"` and `"neon"`, or `"x86_64"` or `"aarch64"` for all of
            theirs. The default is this machine's architecture.

    Returns the folder. If the kernel cannot be exported, `ValidationError` says why, and nothing
    is written.
    """
    path, chosen = Path(folder).resolve(), targets_named(targets)
    _check(kernel, path)
    execution = kernel.execution
    interface = Interface(
        path.name,
        kernel.problem.inputs,
        kernel.outputs,
        execution.tracer.definition.scalars,
        tuple(target.name for target in chosen),
    )
    with tempfile.TemporaryDirectory(prefix="ukernel-export-") as scratch:
        architectures = dict.fromkeys(target.arch for target in chosen)
        libraries = {arch: SharedLibrary(arch, Path(scratch, arch)) for arch in architectures}
        tapes = [tape for x in chosen for tape in _add(kernel, x, libraries[x.arch])]
        stack_bytes = 8 * max(tape.slots for tape in tapes) + _STACK_BESIDE_THE_FRAME
        files = {
            _LOADER: (importlib.resources.files(__name__) / "loader.py").read_bytes(),
            "__init__.py": interface.package().encode(),
            f"{path.name}.h": interface.header(stack_bytes).encode(),
        }
        for arch, library in libraries.items():
            linked = library.link(interface)
            files[f"{arch}/{linked.name}"] = linked.read_bytes()
    _write(path, files)
    return path


def _check(kernel: object, path: Path) -> None:
    if not isinstance(kernel, Kernel):
        raise ValidationError(f"wanted a kernel to export, as configure returns; given {kernel!r}")
    if not isinstance(kernel.execution, Execution):
        raise ValidationError(
            f"cannot export {kernel.problem.operator}, which is not native: "
            f"{kernel.execution.coverage.obstacle}\n{CHANGE_THE_STEP}"
        )
    if not (path.name.isidentifier() and path.name.isascii()) or keyword.iskeyword(path.name):
        raise ValidationError(
            f"a folder's name must suit Python and C, as embed does; given {path.name!r}"
        )
    if path.exists() and not (path / _LOADER).exists() and (path.is_file() or any(path.iterdir())):
        raise ValidationError(f"{path} exists, and is not an earlier export; choose another folder")
    if not is_installed("ziglang"):
        raise BackendError("exporting needs a linker: pip install 'ukernel[export]'")


def _add(kernel: Kernel, target: Target, library: SharedLibrary) -> Sequence[ExportedTape]:
    """Select again for a target, as when the kernel is unpickled, and add its tapes."""
    configure, arguments = cast(
        "tuple[Callable[..., Kernel], Sequence[object]]", kernel.__reduce__()
    )
    refusal = f"cannot export {kernel.problem.operator} for {target.name}"
    with selecting_for(target):
        try:
            there = configure(*arguments)
            refusal += f", where its implementation is {there.name}"
            tapes = tapes_of(there.execution.tracer, library.constants)
        except (NotExportable, ValidationError) as error:
            raise ValidationError(f"{refusal}: {error}") from error
        library.add(target, tapes)
    return tapes


def _write(path: Path, files: dict[str, bytes]) -> None:
    """Each file is replaced whole, so a process that has the old library loaded goes on working."""
    for name, contents in files.items():
        (path / name).parent.mkdir(parents=True, exist_ok=True)
        with atomic_save(str(path / name), overwrite_part=True) as file:
            file.write(contents)
    # An earlier export may have had another architecture, and its bytecode another interface.
    for stale in (*path.glob(f"*/lib{path.name}.so"), *path.glob("__pycache__/__init__.*.pyc")):
        if stale.relative_to(path).as_posix() not in files:
            stale.unlink()
