"""What generated code holds by address: it must be in reach, and must outlive every run."""

import os
import re

import pytest
from helpers import needs_simd, python

from ukernel.codegen.jit import Program
from ukernel.codegen.targets import BASELINES
from ukernel.replay import entry, pool

pytestmark = needs_simd


@pytest.mark.parametrize("is_watched", [False, True])
def test_a_late_finalizer_runs_a_kernel(is_watched):
    """The debug allocator overwrites what is freed, so a stale address crashes."""
    program = f"""
        import os, sys
        import numpy as np, ukernel as uk

        class Late:
            def __del__(self, write=os.write):
                self.run(self.x, self.row, out=self.out)
                self.run(self.x, self.row, out=self.out, window=self.window)
                write(1, b"ran")

        late = sys.late = Late()  # the module sys is the last to be emptied
        late.x, late.out = np.ones((2, 5000, 3), "f4")
        late.row = np.ones(3, "f4")
        kernel = uk.add.configure(late.x, late.row)
        late.run, late.window = kernel.run, kernel.window()
        late.run(late.x, late.row, out=late.out)
        late.modules = list(sys.modules.values())  # so that Python empties each of them
        if {is_watched}:
            late.watch = uk.watch()
            late.watch.__enter__()
    """
    printed = python(program, os.environ | {"PYTHONMALLOC": "debug"})
    assert printed == "ran" or is_watched  # a watch's hooks are Python, and may raise by then


def test_code_for_windows_on_arm_reaches_other_modules_only_by_branches():
    """`adrp` spans 4 GiB, and the linker makes stubs only for branches."""
    llvm = pytest.importorskip("llvmlite.binding")
    target = BASELINES["aarch64"]
    functions = [*entry.functions(target), *pool.functions(target)]
    program = Program(*functions)
    program.assembly()  # which loads LLVM's targets
    machine = llvm.Target.from_triple("aarch64-pc-windows-msvc").create_target_machine(
        reloc="pic", codemodel="small", jit=True
    )
    with llvm.parse_assembly(program.ir) as module:
        assembly = machine.emit_assembly(module)
    paged = set(re.findall(r"adrp\s+\w+, (\S+)", assembly))
    own = {fn.name for fn in functions}
    assert "walk" in paged and "PyArray_New" in assembly
    assert {name for name in paged - own if not name.startswith((".L", "__real", "__xmm"))} == set()
