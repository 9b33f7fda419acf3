import os
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from helpers import assert_same, kernels, needs_simd, python

import ukernel as uk
from ukernel.host.cores import cpu_quotas
from ukernel.ops.unary import Activation

LARGE = np.random.default_rng(8).normal(0, 3, (1_500_007, 3)).astype(np.float32)
pytestmark = pytest.mark.usefixtures("scratch_table")


def test_any_number_of_threads_gives_the_same_bits():
    with uk.use(threads=1):
        expected = [kernel.run(LARGE, LARGE[0]) for kernel in kernels(uk.divide, LARGE, LARGE[0])]
    with uk.use(threads=3):
        for kernel, wanted in zip(kernels(uk.divide, LARGE, LARGE[0]), expected, strict=True):
            x = LARGE.copy()
            assert_same(kernel.run(x, LARGE[0], out=x), wanted, kernel.name)


def test_only_large_work_is_shared():
    meeting, seen = threading.Barrier(2, timeout=30), set()

    def run(x, out):
        if x.size > 1000 and threading.get_ident() not in seen:
            meeting.wait()
        seen.add(threading.get_ident())

    uk.exp.register("watched")(lambda problem: run)
    with uk.use(threads=2):
        uk.exp(LARGE[:100])
        assert seen == {threading.get_ident()}
        seen.clear()
        uk.exp(LARGE)
    assert len(seen) == 2


def test_an_error_on_another_thread_reaches_the_caller():
    failed = threading.Event()

    def run(x, out, caller=threading.current_thread()):  # noqa: B008
        if threading.current_thread() is not caller:
            failed.set()
            raise KeyError("on a worker")
        failed.wait(30)

    uk.exp.register("failing")(lambda problem: run)
    with uk.use(threads=2), pytest.raises(KeyError, match="on a worker"):
        uk.exp(LARGE)


def test_sixteen_threads_build_once_and_keep_their_own_policy(monkeypatch):
    x = np.linspace(-5, 5, 3000).astype(np.float16)
    expected = uk.swish(x, alpha=0.77, kernel="reference")
    builds, evaluate, meeting = [], Activation._evaluate, threading.Barrier(16, timeout=60)
    monkeypatch.setattr(
        Activation, "_evaluate", lambda *a: builds.append(a[2].size) or evaluate(*a)
    )

    def work(number):
        backends = [["simd", "portable"], ["portable"], ["reference"]][number % 3]
        with uk.use(backends=backends):
            meeting.wait()
            kernel = uk.swish.configure(x, alpha=0.77)
            meeting.wait()
            assert kernel.backend in backends
            for length in range(number, 3000, 97):
                assert_same(uk.swish(x[:length], alpha=0.77), expected[:length])
        return kernel

    with ThreadPoolExecutor(16) as pool:
        shared = list(pool.map(work, range(16)))[0]  # noqa: RUF015
        views = [x[::-1], np.repeat(x, 2)[::2], *(np.repeat(x, n)[::n] for n in range(3, 30))] * 10
        for view, result in zip(views, pool.map(shared.run, views), strict=True):
            assert_same(result, expected if view[0] < 0 else expected[::-1])
    assert builds.count(65536) == 1


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs CPU affinity")
def test_the_default_count_respects_affinity_and_openmp():
    show = "from ukernel.registry.policy import current_policy; print(current_policy().threads)"
    clean = {name: value for name, value in os.environ.items() if "THREADS" not in name}
    pin = "import os; os.sched_setaffinity(0, [min(os.sched_getaffinity(0))]); "
    assert python(show, clean) == str(min([len(os.sched_getaffinity(0)), *cpu_quotas()]))
    assert python(pin + show, clean) == python(show, clean | {"OMP_NUM_THREADS": "1"}) == "1"
    assert python(show, clean | {"OMP_NUM_THREADS": "1", "UKERNEL_THREADS": "5"}) == "5"


@pytest.mark.skipif(os.name == "nt", reason="sends a signal to one thread")
def test_ctrl_c_leaves_no_worker_writing():
    program = """
        import signal, threading, time
        import numpy as np, ukernel as uk

        signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it

        def slow(x, out):
            if threading.current_thread() is not threading.main_thread():
                for _ in range(2):  # the second arrives while the caller waits for this thread
                    time.sleep(0.1)
                    signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            time.sleep(0.3)
            out[...] = 1

        uk.exp.register("slow", priority=-999)(lambda problem: slow)
        x, out = np.zeros((2, 1 << 23), np.float32)
        with uk.use(threads=2):
            try:
                uk.exp(x, out=out, kernel="slow")
            except KeyboardInterrupt:
                written = np.count_nonzero(out)
                time.sleep(0.8)
                again = uk.exp(x, kernel="reference")
                print(0 < written == np.count_nonzero(out) < out.size, again.min())
    """
    assert python(program) == "True 1.0"


@needs_simd
def test_many_callers_and_more_threads_than_cores_get_the_right_result():
    x = LARGE[:200_000]
    with uk.use(threads=1):
        expected = uk.tanh(x)
    with uk.use(threads=40):
        kernel = uk.tanh.configure(x)
    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(lambda _: (kernel.run(x) == expected).all(), range(200)))


@needs_simd
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_native_workers_share_the_work_and_then_sleep():
    if len(os.sched_getaffinity(0)) < 2:
        pytest.skip("needs two CPUs")
    program = """
        import os, pathlib, time
        import numpy as np, ukernel as uk

        x, before = np.ones(1 << 20, np.float32), set(os.listdir("/proc/self/task"))
        with uk.use(threads=2):
            uk.exp(x)
        (worker,) = set(os.listdir("/proc/self/task")) - before
        stat, deadline = pathlib.Path(f"/proc/self/task/{worker}/stat"), time.monotonic() + 60
        while stat.read_text().rpartition(") ")[2][0] != "S" and time.monotonic() < deadline:
            time.sleep(0.01)
        print(stat.read_text().rpartition(") ")[2][0])
    """
    assert python(program) == "S"
