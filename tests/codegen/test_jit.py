"""Compiling and linking in the face of forks, signals, large frames and many programs."""

import _thread
import ctypes
import gc
import os
import signal
import threading
import time

import pytest
from helpers import needs_simd, python

import ukernel as uk
from ukernel.codegen import jit
from ukernel.codegen.ir import Function
from ukernel.codegen.targets import best_target
from ukernel.process.threads import apart

pytestmark = needs_simd


def echo(frame=256):
    """A program that returns its argument, by way of that offset in a frame of this size."""
    fn = Function(best_target(uk.host_cpu()), "echo", "i64", returns="i64")
    start = fn.emit(f"alloca [{frame} x i8], align 64")
    slot = fn.emit(f"getelementptr i8, ptr {start}, i64 %p0")  # so that LLVM cannot shrink it
    fn.write(f"store volatile i64 %p0, ptr {slot}")
    fn.write(f"ret i64 {fn.emit(f'load volatile i64, ptr {slot}')}")
    return jit.Program(fn)


def call(program, number):
    return ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64)(program.address())(number)


def test_a_large_frame_runs_on_a_stack_that_has_not_grown_yet():
    program, results = echo(frame=200_000), []
    program.address()
    thread = threading.Thread(target=lambda: results.append(call(program, 7)))
    thread.start()
    thread.join()
    assert results == [7]
    assert ("__chkstk" in program.assembly()) == (os.name == "nt")


def test_a_program_outlives_the_use_of_its_linker():
    first = echo()
    first.address()
    for number in range(jit._PROGRAMS_PER_LINKER + 1):
        assert call(echo(), number) == number
    gc.collect()
    assert call(first, 5) == 5


class Heap(ctypes.Structure):
    _fields_ = [
        ("before", ctypes.c_size_t * 7),
        ("used", ctypes.c_size_t),
        ("after", ctypes.c_size_t * 2),
    ]


def test_a_dropped_program_leaves_little_behind():
    mallinfo = os.name == "posix" and getattr(ctypes.CDLL(None), "mallinfo2", None)
    if not mallinfo:
        pytest.skip("needs glibc's account of its heap")
    mallinfo.restype = Heap

    def heap_after(count):
        for _ in range(count):
            echo().address()
        gc.collect()
        return mallinfo().used

    count = 2 * jit._PROGRAMS_PER_LINKER
    before = heap_after(count)
    assert (heap_after(count) - before) / count < 2500


@pytest.fixture
def ctrl_c():
    """Python's usual handler, which a job in the background starts without."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


def test_ctrl_c_waits_for_the_end_of_a_compilation(ctrl_c):
    from llvmlite.binding import ffi

    calls, program = [], echo()

    def interrupt():  # inside llvmlite, with its lock held
        calls.append(None)
        if len(calls) < 4:
            _thread.interrupt_main()

    assert not jit.obstacle()
    gc.collect()
    ffi.register_lock_callback(interrupt, int)
    try:
        with pytest.raises(KeyboardInterrupt):
            program.assembly()
    finally:
        ffi.unregister_lock_callback(interrupt, int)
    assert len(calls) > 10
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    assert call(program, 3) == 3


@pytest.mark.skipif(os.name == "nt", reason="sends a signal to one thread")
def test_work_apart_is_finished_though_a_handler_raises(ctrl_c):
    seen = []

    def work():
        for _ in range(2):
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            time.sleep(0.05)
        seen.append("finished")

    with pytest.raises(KeyboardInterrupt):
        apart(work)
    assert seen == ["finished"]


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_fork_waits_for_another_user_of_llvmlite():
    program = """
        import os, signal, threading, time
        import numpy as np, ukernel as uk
        from llvmlite import binding

        inside = threading.Event()

        def linger():  # as Numba does, in a long call to LLVM
            if threading.current_thread() is other and not inside.is_set():
                inside.set()
                time.sleep(0.3)

        binding.ffi.register_lock_callback(linger, int)
        other = threading.Thread(target=binding.get_process_triple)
        other.start()
        inside.wait()
        if not (pid := os.fork()):
            signal.alarm(30)
            os._exit(uk.exp.configure(np.ones(9, "float32")).backend != "simd")
        print(os.waitpid(pid, 0)[1], uk.exp(np.zeros(9, "float32")).sum())
    """
    assert python(program) == "0 9.0"
