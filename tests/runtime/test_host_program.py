"""ukernel leaves the program around it as it was. Each test has an interpreter of its own."""

import os
import sys

import pytest
from helpers import needs_simd, python

pytestmark = needs_simd
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc, or glibc's structures")


@on_linux
def test_compiling_keeps_a_c_handler_and_its_flags():
    program = """
        import ctypes, faulthandler, signal, tempfile
        import numpy as np, ukernel as uk

        def action(number):
            found = (ctypes.c_uint64 * 19)()
            ctypes.CDLL(None).sigaction(number, None, found)
            return found[0], found[17] & 0xFFFFFFFF  # the handler, and the flags

        log = tempfile.TemporaryFile()
        for number in (signal.SIGUSR1, signal.SIGUSR2):
            signal.signal(number, lambda *_: None)
        faulthandler.register(signal.SIGUSR1, log)
        signal.siginterrupt(signal.SIGUSR2, False)  # which sets SA_RESTART
        before = action(signal.SIGUSR1), action(signal.SIGUSR2)
        backend = uk.exp.configure(np.ones(9, "float32")).backend
        signal.raise_signal(signal.SIGUSR1)
        print(backend, before == (action(signal.SIGUSR1), action(signal.SIGUSR2)), log.tell() > 0)
    """
    assert python(program) == "simd True True"


def test_first_calls_in_a_thread_with_a_small_stack():
    program = """
        import threading
        import numpy as np, ukernel as uk

        def work():
            a, image = np.ones((300, 300), "float32"), np.ones((1, 40, 40, 32), "float32")
            with uk.use(threads=2):
                print(uk.matmul(a, a).min(), uk.matmul(a[0], a.T).min(), uk.sum(uk.exp(a - 1)))
                print(uk.matmul(np.ones((8, 1, 300), "f4"), np.stack([a.T] * 8).mT).min())
                print(uk.conv2d(image, weights=image[0, :32, :9].reshape(32, 3, 3, 32)).min())
                print(uk.fuse(lambda x: (x * 2 - x.mean(-1, keepdims=True)).sum())(a))

        threading.stack_size(SIZE)
        thread = threading.Thread(target=work)
        thread.start()
        thread.join()
        print(threading.stack_size())
    """
    size = 65536 if sys.version_info < (3, 14) else 131072  # with less, it can import nothing
    printed = [round(float(x)) for x in python(program.replace("SIZE", str(size))).split()]
    assert printed == [300, 300, 90000, 300, 288, 90000, size]


@on_linux
def test_no_thread_of_ours_is_alive_across_a_fork():
    program = """
        import os, warnings
        import numpy as np, ukernel as uk

        def threads():
            return len(os.listdir("/proc/self/task"))

        x, counts, peak = np.zeros(1 << 22, np.float32), set(), 0
        os.register_at_fork(after_in_parent=lambda: counts.add(threads()))
        with uk.use(threads=2), warnings.catch_warnings(record=True, action="always") as seen:
            for attempt in range(30):
                assert uk.exp(x, kernel="reference" if attempt % 10 == 5 else None).min() == 1
                peak = max(peak, threads())
                if not (pid := os.fork()):
                    os._exit(0)
                os.waitpid(pid, 0)
        print(counts, seen, peak >= min(len(os.sched_getaffinity(0)), 2))
    """
    assert python(program, os.environ | {"OPENBLAS_NUM_THREADS": "1"}) == "{1} [] True"


@pytest.mark.slow
def test_first_calls_under_torch_compile():
    pytest.importorskip("torch")
    program = """
        import numpy as np, torch, ukernel as uk

        affine = uk.fuse(lambda x: x * 2 + 1)
        saturating = uk.operator("tests.own", elementwise=True)(lambda x: np.fmin(x, 1))

        @uk.dispatch
        def doubled(x):
            return x * 2

        @torch.compile(backend="eager")
        def model(x):
            y = uk.matmul(uk.exp(doubled(x)), np.ones((5, 2), "float32"))
            y = saturating(y) + affine(y) + uk.softmax.configure(y).run(y)
            return torch.from_numpy(y) + 1

        print({value for n in (3, 3, 3, 4) for value in model(torch.zeros(n, 5)).ravel().tolist()})
    """
    assert python(program, timeout=300) == "{13.5}"
