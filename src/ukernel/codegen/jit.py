"""From IR to machine code. The only module that imports llvmlite."""

import itertools
import sys
from collections.abc import Mapping
from typing import Any

from ukernel.codegen.ir import Function
from ukernel.codegen.targets import Target
from ukernel.core.errors import BackendError, summary
from ukernel.core.lock import BUILD_LOCK, built_once
from ukernel.selectors.host import host_cpu
from ukernel.selectors.predicates import is_installed

# A CPU's own name would turn on features that the OS may have disabled.
_GENERIC_CPUS = {"x86_64": "x86-64", "aarch64": "generic"}
_LLVM_FEATURES = {"fp16": "fullfp16"}

# No call to memcpy or a stack probe, which nothing would supply; and full-width registers.
_ATTRIBUTES = (
    'attributes #0 = { nounwind "no-builtins" "no-stack-arg-probe" "prefer-vector-width"="512" }'
)

# The IR is vectorised already. LLVM's -O1 takes four times as long as these, for the same loops.
_PASSES = ("sroa", "instruction_combine", "simplify_cfg", "loop_rotate", "simplify_cfg")

_library_numbers = itertools.count()


@built_once
def obstacle() -> str:
    """Why this process cannot compile and run code; empty if it can."""
    if not is_installed("llvmlite"):
        return "llvmlite is not installed"
    try:
        llvm = _llvm()
    except (ImportError, OSError) as error:
        return f"llvmlite failed to load ({summary(error)})"
    try:
        llvm.check_jit_execution()
    except OSError:
        return "the system denies this process executable memory"
    return ""


class Program:
    """Functions for one target. Their code is made on first use, and lives as long as this does."""

    def __init__(self, *functions: Function, imports: Mapping[str, int] | None = None) -> None:
        self.target = functions[0].target
        self._names = [function.name for function in functions]
        self._imports = imports or {}
        self._library: Any = None
        declarations = {
            name: line
            for function in functions
            for name, line in function.declarations.items()
            if name not in self._names
        }
        definitions = [function.text() for function in functions]
        self.ir = "\n".join([*definitions, *declarations.values(), _ATTRIBUTES])

    def address(self, name: str | None = None) -> int:
        """Where a function starts; by default, the first."""
        if self._library is None:
            with BUILD_LOCK:
                self._library = self._library or self._link()
        return int(self._library[name or self._names[0]])

    def assembly(self) -> str:
        """The code as text. This works for any target, on any machine."""
        with BUILD_LOCK:
            return str(_machine(self.target).emit_assembly(self._optimised()))

    def _optimised(self) -> Any:
        llvm, machine = _llvm(), _machine(self.target)
        module = llvm.parse_assembly(self.ir)
        module.triple, module.data_layout = machine.triple, str(machine.target_data)
        module.verify()
        passes = llvm.create_new_module_pass_manager()
        for name in _PASSES:
            getattr(passes, f"add_{name}_pass")()
        passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options()))
        return module

    def _link(self) -> Any:
        if not self.target.runs_on(host_cpu()):
            raise BackendError(f"this CPU cannot run {self.target.name} code")
        library = _llvm().JITLibraryBuilder()
        library.add_object_img(_machine(self.target).emit_object(self._optimised()))
        for name, address in self._imports.items():
            library.import_symbol(name, address)
        for name in self._names:
            library.export_symbol(name)
        return library.link(_linker(), f"ukernel{next(_library_numbers)}")


@built_once
def _llvm() -> Any:
    import llvmlite.binding as llvm

    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    return llvm


@built_once
def _linker() -> Any:
    # ORC raises for a missing symbol where MCJIT aborts. JITLink keeps a library's code and
    # constants together, but does not serve Windows.
    return _llvm().create_lljit_compiler(use_jit_link=sys.platform != "win32")


@built_once
def _machine(target: Target) -> Any:
    llvm = _llvm()
    is_host = target.arch == host_cpu().arch
    triple = llvm.get_process_triple() if is_host else f"{target.arch}-unknown-linux-gnu"
    return llvm.Target.from_triple(triple).create_target_machine(
        cpu=_GENERIC_CPUS[target.arch],
        features=",".join(f"+{_LLVM_FEATURES.get(name, name)}" for name in target.features),
        reloc="pic",
        codemodel="small",
        jit=True,
    )
