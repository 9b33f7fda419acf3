"""What can be shown of Arm's systems under QEMU."""

import os
import subprocess
import textwrap

import pytest
from helpers import LAUNCHERS, needs_emulators

pytestmark = [pytest.mark.slow, needs_emulators]


def on_arm(source):
    command = [LAUNCHERS / "neoverse-n1", "-c", textwrap.dedent(source)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout.strip().splitlines()


def test_the_pools_clock_advances_and_its_workers_share_and_sleep():
    if len(os.sched_getaffinity(0)) < 2:
        pytest.skip("needs two CPUs")
    advances, has_shared, state = on_arm("""
        import ctypes, os, pathlib, time
        import numpy as np, ukernel as uk
        from ukernel.codegen.control import give_back
        from ukernel.codegen.ir import Function
        from ukernel.replay import pool
        from ukernel.replay import python

        fn = Function(python.baseline(), "now", returns="i64")
        give_back(fn, pool._now(fn))
        now = ctypes.CFUNCTYPE(ctypes.c_int64)(python.program(fn).address())
        before = now()
        time.sleep(0.01)
        print(now() > before)

        x, others = np.ones(1 << 20, np.float32), set(os.listdir("/proc/self/task"))
        with uk.use(threads=2):
            kernel = uk.exp.configure(x)
        kernel.run(x)
        (worker,) = set(os.listdir("/proc/self/task")) - others

        def status():
            return pathlib.Path(f"/proc/self/task/{worker}/stat").read_text().split(") ")[1].split()

        start, ticks = time.thread_time(), int(status()[11])
        for _ in range(20):
            kernel.run(x)
        seconds = (int(status()[11]) - ticks) / os.sysconf("SC_CLK_TCK")
        print(seconds > (time.thread_time() - start) / 20)
        deadline = time.monotonic() + 60
        while status()[0] != "S" and time.monotonic() < deadline:
            time.sleep(0.01)
        print(status()[0])
    """)
    assert (advances, has_shared, state) == ("True", "True", "S")


def test_mach_o_for_apple_silicon_links_and_runs():
    """The kernels, fast path and pool are Darwin's objects. The system under them is Linux."""
    *lines, magics = on_arm("""
        import llvmlite.binding as llvm
        import numpy as np, ukernel as uk

        llvm.get_process_triple = lambda: "arm64-apple-darwin"
        magics, builder = set(), llvm.JITLibraryBuilder
        add, define, export = builder.add_object_img, builder.import_symbol, builder.export_symbol
        link, kept = builder.link, []

        def linked(*given):  # Mach-O puts an underscore before every name
            kept.append(link(*given))
            found = kept[-1]._ResourceTracker__addresses
            return {name.removeprefix("_"): address for name, address in found.items()}

        builder.add_object_img = lambda self, code: magics.add(code[:4]) or add(self, code)
        builder.import_symbol = lambda self, name, address: define(self, f"_{name}", address)
        builder.export_symbol = lambda self, name: export(self, f"_{name}")
        builder.link = linked

        x = np.random.default_rng(0).normal(size=(70, 90)).astype(np.float32)
        codes = (x * 30).astype(np.int8)
        for operator, *inputs in [
            (uk.exp, x),
            (uk.add, x.astype("float16"), x[0].astype("float16")),
            (uk.softmax, x),
            (uk.matmul, x, x.T),
            (uk.matmul, codes, codes.T),
        ]:
            with uk.use(threads=2):
                kernel = operator.configure(*inputs)
            expected = operator(*inputs, kernel="reference")
            print(kernel.name, np.allclose(kernel.run(*inputs), expected, 1e-5, 1e-4))
        print(*(magic.hex() for magic in magics))
    """)
    names = "neon_f32_exp neonfp16_f16_add neon_softmax neon_float_matmul neondot_int8_matmul"
    assert lines == [f"{name} True" for name in names.split()]
    assert magics == "cffaedfe"
