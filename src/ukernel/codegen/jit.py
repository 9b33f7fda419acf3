"""From IR to machine code. The only module that imports llvmlite.

LLVM needs a deep stack, and llvmlite frees memory twice if Ctrl-C comes at a bad moment. So their
work is done `apart`, on a thread that must not take the build lock, which its caller holds.
"""

import contextlib
import ctypes
import functools
import itertools
import sys
from collections.abc import Iterator, Mapping
from typing import Any

from ukernel.codegen import cache
from ukernel.codegen.ir import Function
from ukernel.codegen.targets import Target
from ukernel.core.errors import BackendError, summary
from ukernel.core.features import DEFINED, standard_name
from ukernel.core.version import __version__
from ukernel.host.detection import host_cpu
from ukernel.process.architecture import interpreter_architecture
from ukernel.process.lock import BUILD_LOCK, at_fork, built_once
from ukernel.process.packages import is_installed
from ukernel.process.threads import apart

# A CPU's own name would turn on features that the OS may have disabled.
_GENERIC_CPUS = {"x86_64": "x86-64", "aarch64": "generic"}
# LLVM's names for features, where they are not ours with hyphens for underscores.
_LLVM_NAMES = {
    **{"sse4_1": "sse4.1", "sse4_2": "sse4.2", "avx10_1": "avx10.1", "avx10_2": "avx10.2"},
    **{"bmi1": "bmi", "abm": "lzcnt", "apx": "egpr", "pclmulqdq": "pclmul", "sha_ni": "sha"},
    **{"fp16": "fullfp16", "asimdfhm": "fp16fml", "asimdrdm": "rdm", "atomics": "lse"},
}

# No call to memcpy, which nothing would supply; and full-width registers.
_ATTRIBUTES = ("nounwind", '"no-builtins"', '"prefer-vector-width"="512"')

# JITLink keeps a library's code and constants together, but does not serve Windows. The older
# linker may place them too far apart for the small code model, and then aborts.
_HAS_JIT_LINK = sys.platform != "win32"

# The IR is vectorised already. LLVM's -O1 takes four times as long as these, for the same loops.
_PASSES = ("sroa", "instruction_combine", "simplify_cfg", "loop_rotate", "simplify_cfg")

# A linker keeps 8 KB for every program that it has served, and is freed only with the last of them.
# One for each program would take 120 KB more for as long as the program lives.
_PROGRAMS_PER_LINKER = 32

_library_numbers = itertools.count()


@built_once
def obstacle() -> str:
    """Why this process cannot compile and run code; empty if it can."""
    return apart(_present_obstacle) if is_installed("llvmlite") else "llvmlite is not installed"


def _present_obstacle() -> str:
    try:
        llvm = _llvm()
    except (ImportError, OSError) as error:
        return f"llvmlite failed to load ({summary(error)})"
    try:
        llvm.check_jit_execution()  # linking would abort the process
    except OSError:
        return "the system denies this process executable memory"
    return ""


@built_once
def host_features() -> frozenset[str]:
    """The features that LLVM finds on this CPU, by their standard names. None without llvmlite."""

    def ask() -> frozenset[str]:
        try:
            answers = _llvm().get_host_cpu_features()
        except (ImportError, OSError, RuntimeError):
            return frozenset()
        names = (standard_name(name) for name, is_there in answers.items() if is_there)
        return frozenset(filter(None, names))

    return apart(ask)


def versions() -> dict[str, str]:
    """The versions of llvmlite and of LLVM, by name; empty if they cannot be used."""
    if obstacle():
        return {}
    llvm = ".".join(map(str, _llvm().llvm_version_info))
    return {"llvmlite": sys.modules["llvmlite"].__version__, "LLVM": llvm}


def objection_to(target: Target) -> str:
    """What LLVM finds wrong with a target's attributes; empty if it finds nothing."""

    def parse() -> str:
        llvm = _llvm()
        source = f"define void @empty() #0 {{\n  ret void\n}}\n{_attributes(target)}"
        try:
            with llvm.create_context() as context, llvm.parse_assembly(source, context) as module:
                module.verify()
        except RuntimeError as error:
            return f"LLVM refuses its attributes: {' '.join(str(error).split())}"
        return ""

    return "" if obstacle() else apart(parse)


class Program:
    """Functions for one target. Their code is made on first use, and lives as long as this does."""

    def __init__(self, *functions: Function, imports: Mapping[str, int] | None = None) -> None:
        self.target = functions[0].target
        self.names = [function.name for function in functions]
        self._imports = imports or {}
        self._library: Any = None
        declarations = {
            name: line
            for function in functions
            for name, line in function.declarations.items()
            if name not in self.names
        }
        definitions = [function.text() for function in functions]
        self.ir = "\n".join([*definitions, *declarations.values(), _attributes(self.target)])
        self.multiply_adds = self.ir.count("@llvm.fma")

    def address(self, name: str | None = None) -> int:
        """Where a function starts; by default, the first."""
        if self._library is None:
            if not self.target.runs_on(host_cpu()):
                raise BackendError(f"this CPU cannot run {self.target.name} code")
            with BUILD_LOCK:
                self._library = self._library or apart(self._link)
        return int(self._library[name or self.names[0]])

    def assembly(self) -> str:
        """The code as text. This works for any target, on any machine."""

        def emit() -> str:
            with self._optimised() as module:
                return str(_machine(self.target).emit_assembly(module))

        return apart(emit)

    def object_for_linux(self, prefix: str) -> bytes:
        """The code as an object file for a shared library. The `prefix` goes before each name."""
        return apart(lambda: self._code(prefix, is_exported=True))

    @contextlib.contextmanager
    def _optimised(self, is_exported: bool = False) -> Iterator[Any]:
        llvm, machine = _llvm(), _machine(self.target, is_exported)
        # The global context would keep every program's types and constants for ever.
        with llvm.create_context() as context, llvm.parse_assembly(self.ir, context) as module:
            module.triple, module.data_layout = machine.triple, str(machine.target_data)
            module.verify()
            _run_passes(llvm, module, machine)
            yield module

    def _link(self) -> Any:
        if reason := _present_obstacle():  # a sandbox may have closed since `obstacle` looked
            raise BackendError(f"cannot compile, because {reason}")
        library = _llvm().JITLibraryBuilder()
        library.add_object_img(self._code())
        for name, address in {**_stack_probe(), **self._imports}.items():
            library.import_symbol(name, address)
        for name in self.names:
            library.export_symbol(name)
        number = next(_library_numbers)
        return library.link(_linker(number // _PROGRAMS_PER_LINKER), f"ukernel{number}")

    def _code(self, prefix: str = "", is_exported: bool = False) -> bytes:
        settings = _machine_settings(self.target, is_exported)
        tools = __version__, _llvm().llvm_version_info, _PASSES, settings
        recipe = f"{tools}{prefix}\n{self.ir}"
        if (code := cache.load(recipe)) is None:
            with self._optimised(is_exported) as module:
                for name in self.names if prefix else ():
                    module.get_function(name).name = prefix + name
                code = bytes(_machine(self.target, is_exported).emit_object(module))
            cache.store(recipe, code)
        return code


def _attributes(target: Target) -> str:
    """The attributes of every function that is generated for a target."""
    # A jump table has 32-bit offsets, and the older linker may place it too far from its code.
    for_the_linker = [] if _HAS_JIT_LINK else ['"no-jump-tables"="true"']
    return f"attributes #0 = {{ {' '.join([*_ATTRIBUTES, *for_the_linker, *target.attributes])} }}"


def _llvm_features(target: Target) -> list[str]:
    built_in = [name for name in target.features if name not in DEFINED]
    own = [_LLVM_NAMES.get(name, name.replace("_", "-")) for name in built_in]
    return [*own, *(name.removeprefix("+") for name in target.llvm_features)]


def _run_passes(llvm: Any, module: Any, machine: Any) -> None:
    passes = llvm.create_new_module_pass_manager()
    for name in _PASSES:
        getattr(passes, f"add_{name}_pass")()
    passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options()))
    # `close` would free nothing: the order of the class's bases hides this method.
    llvm.newpassmanagers.NewPassManager._dispose(passes)
    passes.detach()


def _stack_probe() -> dict[str, int]:
    """Windows grows a stack a page at a time, so a larger frame calls this to touch each page."""
    if sys.platform != "win32":
        return {}
    return {"__chkstk": ctypes.c_void_p.from_buffer(ctypes.CDLL("ntdll")["__chkstk"]).value}


@functools.cache
def _llvm() -> Any:
    import llvmlite.binding as llvm

    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    return llvm


@functools.lru_cache(1)
def _linker(generation: int) -> Any:
    # ORC raises for a missing symbol where MCJIT aborts.
    return _llvm().create_lljit_compiler(use_jit_link=_HAS_JIT_LINK)


@functools.cache
def _machine(target: Target, is_exported: bool = False) -> Any:
    triple, options = _machine_settings(target, is_exported)
    return _llvm().Target.from_triple(triple).create_target_machine(**options, jit=not is_exported)


def _machine_settings(target: Target, is_exported: bool = False) -> tuple[str, dict[str, str]]:
    is_host = target.arch == interpreter_architecture() and not is_exported
    # On Arm, Windows's large model reaches no further, and cannot reach the stack probe.
    is_scattered = is_host and not _HAS_JIT_LINK and target.arch == "x86_64"
    triple = _llvm().get_process_triple() if is_host else f"{target.arch}-unknown-linux-gnu"
    options = {
        "cpu": _GENERIC_CPUS[target.arch],
        "features": ",".join(f"+{name}" for name in _llvm_features(target)),
        "reloc": "pic",
        "codemodel": "large" if is_scattered else "small",
    }
    return triple, options


def _before_fork() -> None:
    """Wait for llvmlite's own lock. If Numba held it in another thread, the child would hang."""
    if sys.modules.get("llvmlite.binding"):
        from llvmlite.binding import ffi  # waits if another thread is still importing it

        _held_across_fork.enter_context(ffi.lib._lock)


_held_across_fork = contextlib.ExitStack()
at_fork(_before_fork, _held_across_fork.close, _held_across_fork.close)
