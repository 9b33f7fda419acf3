"""Forks, spawned workers, exit, and missing packages. Each runs in an interpreter of its own."""

import os
import shlex
import subprocess
import sys
import textwrap

import pytest
from helpers import HAS_SIMD, needs_simd, python

needs_fork = pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")


@needs_fork
def test_a_fork_at_any_moment_leaves_a_working_child():
    program = """
        import os, signal, sys, threading, time
        import numpy as np, ukernel as uk

        x = np.zeros(1 << 22, np.float32)

        def compile_and_run():
            with uk.use(threads=2):
                for name in ("int8", "int16", "int32", "uint8", "uint16", "float16", "float64"):
                    uk.relu(uk.cast(x, dtype=name))

        def child_works():
            if pid := os.fork():
                return os.waitpid(pid, 0)[1] == 0
            signal.alarm(60)
            with uk.use(threads=2):
                works = uk.sigmoid(x).min() == 0.5 and uk.tanh(x[:9].astype("f2")).max() == 0
            has_a_pool = uk.sigmoid.configure(x).backend == "simd"
            if has_a_pool and sys.platform == "linux" and len(os.sched_getaffinity(0)) > 1:
                works &= len(os.listdir("/proc/self/task")) == 2  # it has a worker of its own
            os._exit(0 if works else 1)

        busy = threading.Thread(target=compile_and_run)
        busy.start()
        outcomes = []
        for pause in (0, 0.02, 0.05, 0.02, 0.02):
            time.sleep(pause)
            outcomes.append(child_works())
        busy.join()
        print(all(outcomes), child_works())
    """
    assert python(program) == "True True"


def test_operators_and_kernels_reach_spawned_workers(tmp_path):
    script = tmp_path / "main.py"
    script.write_text("""
import multiprocessing, pickle
import numpy as np, ukernel as uk

@uk.fuse
def affine(x):
    return x * 2 + 1

@uk.operator("tests.reverse")
def reverse(x):
    return x[::-1]

if __name__ == "__main__":
    x = np.arange(2, dtype="f4")
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        for call in (uk.square, affine, affine.configure(x).run, reverse.configure(x).run):
            print(pool.apply(call, [x]).tolist(), end=" ")
""")
    done = subprocess.run([sys.executable, script], capture_output=True, text=True, timeout=120)
    assert done.stdout == "[0.0, 1.0] [1.0, 3.0] [1.0, 3.0] [1.0, 0.0] ", done.stderr


def test_exit_is_clean_with_work_in_flight():
    program = """
        import atexit, threading
        import numpy as np, ukernel as uk

        x = np.zeros(1 << 22, np.float32)
        with uk.use(threads=2):
            large, small = uk.exp.configure(x), uk.exp.configure(x[:5000])
        large.run(x)

        def forever():
            while True:
                small.run(x[:5000])

        threading.Thread(target=forever, daemon=True).start()
        atexit.register(lambda: print(large.run(x).min()))
    """
    assert python(program, timeout=60) == "1.0"


def test_importing_loads_nothing_heavy():
    heavy = ["llvmlite", "cpuinfo", "rich", "ml_dtypes", "ukernel.backends", "ukernel.testing"]
    assert python(f"import sys, ukernel; print([m for m in {heavy} if m in sys.modules])") == "[]"


def test_without_llvmlite_or_ml_dtypes():
    program = """
        import sys
        sys.modules["llvmlite"] = sys.modules["ml_dtypes"] = None
        import numpy as np, ukernel as uk

        x = np.zeros(3, np.float16)
        print(uk.sigmoid.configure(x).backend, uk.sigmoid(x)[0], uk.fuse(lambda x: x + 1)(x)[0])
        print(uk.cast.validate(x, dtype="bfloat16").reason)
    """
    assert python(program).splitlines() == [
        "portable 0.5 1.0",
        "cast: bfloat16 needs the ml_dtypes package",
    ]


@pytest.mark.medium
def test_the_built_in_backends_and_the_version_need_no_metadata():
    program = """
        from importlib import metadata
        metadata.Distribution.discover = lambda **_: iter(())
        import ukernel as uk

        facts = uk.report().as_dict()
        print(*(f"{b['name']}:{b['version'] == uk.__version__}" for b in facts["backends"]))
        print(facts["operators"]["gelu"]["float16"]["backend"])
    """
    backends, chosen = python(program).splitlines()
    assert backends.startswith("portable:True simd:True")
    assert chosen == ("simd" if HAS_SIMD else "portable")


DENY_EXECUTABLE_MEMORY = """
    import ctypes, sys
    def deny():  # as systemd's MemoryDenyWriteExecute does, from Linux 6.3
        refuse_exec_gain = map(ctypes.c_ulong, (65, 1, 0, 0, 0))
        if sys.platform != "linux" or ctypes.CDLL(None).prctl(*refuse_exec_gain):
            print("cannot")
            sys.exit()
"""


def python_denied(program):
    printed = python(textwrap.dedent(DENY_EXECUTABLE_MEMORY) + textwrap.dedent(program))
    if printed == "cannot":
        pytest.skip("this system cannot deny executable memory")
    return printed.splitlines()


@needs_simd
@pytest.mark.medium
def test_where_executable_memory_is_denied_portable_serves():
    result, explained, reported = python_denied("""
        deny()
        import numpy as np, ukernel as uk

        x = np.zeros(3, np.float16)
        print(uk.sigmoid.configure(x).backend, uk.sigmoid(x)[0], uk.fuse(lambda x: x + 1)(x)[0])
        print(*str(uk.sigmoid.explain(x)).split())
        print(uk.report().as_dict()["vector"]["reason"])
    """)
    assert result == "portable 0.5 1.0"
    assert reported == "the system denies this process executable memory"
    assert reported in explained


@needs_simd
def test_where_executable_memory_is_denied_later_compiling_raises():
    kept, refusal = python_denied("""
        import numpy as np, ukernel as uk

        x = np.zeros(3, np.float32)
        kernel = uk.exp.configure(x)
        kernel.run(x)
        deny()
        print(kernel.run(x).sum())
        try:
            uk.tanh(x)
        except uk.BackendError as error:
            print(error)
    """)
    assert kept == "3.0" and "denies this process executable memory" in refusal


needs_shell = pytest.mark.skipif(sys.platform != "linux", reason="needs sh and /dev/full")


@needs_shell
@pytest.mark.parametrize(
    ("line", "status", "complaint"),
    [
        ("list >/dev/full", 74, "No space left on device"),
        ("--help >/dev/full", 74, "No space left on device"),
        ("list >&-", 74, "standard output is closed"),
        ("report --cpu - <&-", 2, "standard input is closed"),
        ("explain nothing 2>&-", 2, ""),
        ("explain nothing 2>/dev/full", 2, ""),
        ("check --kernel numpy_sqrt <&- 2>&- >/dev/null", 0, ""),
        ("bench exp --shape " + "1," * 40 + " >/dev/null", 0, ""),
        ("bench exp --shape " + "1," * 70, 2, "at most 64 axes; given 70"),
    ],
    ids=lambda value: str(value)[:30],
)
@pytest.mark.medium
def test_the_command_prints_no_traceback(line, status, complaint):
    command = f"{shlex.quote(sys.executable)} -m ukernel {line}"
    buffered = {**os.environ, "PYTHONUNBUFFERED": ""}
    done = subprocess.run(command, shell=True, capture_output=True, text=True, env=buffered)
    assert (done.returncode, done.stdout) == (status, "")
    assert complaint in done.stderr and done.stderr.count("\n") == bool(complaint)


@needs_fork
@pytest.mark.medium
def test_a_child_can_configure_though_another_thread_was_doing_so_at_the_fork():
    program = """
        import os, signal, threading
        import numpy as np, ukernel as uk

        x = np.ones((2, 3), np.float32)
        is_inside, has_forked = threading.Event(), threading.Event()

        def takes(problem):
            if problem.size is None:  # the runtime is asking whether it may cut the work
                is_inside.set()
                has_forked.wait()
            return True

        @uk.sigmoid.register("slow_to_answer", when=takes, priority=1)
        def prepare(problem):
            return lambda x, out: out.fill(7)

        threading.Thread(target=uk.sigmoid.configure, args=[x]).start()
        is_inside.wait()
        pid = os.fork()
        has_forked.set()
        if not pid:
            signal.alarm(60)
            os._exit(int(uk.sigmoid.configure(x).run(x).max()))
        print(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
    """
    assert python(program) == "7"
