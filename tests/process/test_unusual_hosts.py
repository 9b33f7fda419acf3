"""Hosts on which a first call must still work. Each test has an interpreter of its own."""

import os

import pytest
from helpers import needs_simd, python

pytestmark = needs_simd
UNCACHED = os.environ | {"UKERNEL_CACHE": "off"}


@pytest.mark.skipif(os.name != "posix", reason="needs a passwd file")
@pytest.mark.parametrize("stated", [{}, {"UKERNEL_CACHE": "~/a", "UKERNEL_PROFILE": "~/b.json"}])
@pytest.mark.medium
def test_a_user_with_no_home_has_no_cache_and_no_profile(stated, tmp_path):
    program = f"""
        import os, pwd, warnings

        def unknown(uid):
            raise KeyError(uid)

        pwd.getpwuid = unknown
        os.chdir({str(tmp_path)!r})
        warnings.simplefilter("error")
        import numpy as np, ukernel as uk

        kernel = uk.exp.configure(np.zeros(9, "float32"))
        report = uk.report()
        paths = [report.as_dict()[name]["path"] for name in ("cache", "profile")]
        print(kernel.backend, kernel.run(np.zeros(9, "float32")).sum(), paths, bool(str(report)))
    """
    kept = {k: v for k, v in os.environ.items() if not k.startswith(("HOME", "XDG_", "UKERNEL_"))}
    assert python(program, kept | stated) == "simd 9.0 [None, None] True"
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("first", ["", "import ukernel.codegen.jit"], ids=["after", "before"])
@pytest.mark.medium
def test_gevent_changes_nothing(first):
    pytest.importorskip("gevent")
    program = f"""
        {first}
        from gevent import monkey

        monkey.patch_all()
        import gevent, gevent.threadpool, numpy as np, ukernel as uk
        from ukernel.process.threads import apart

        native_id = monkey.get_original("_thread", "get_native_id")
        print(apart(native_id) != native_id())
        x, pool = np.ones(1 << 20, "float32"), gevent.threadpool.ThreadPool(3)
        operators = [uk.abs, uk.sqrt, uk.relu, uk.sum]
        jobs = [pool.spawn(op, x) for op in operators] + [gevent.spawn(op, x) for op in operators]
        print({{float(job.get().sum()) for job in jobs}})
    """
    assert python(program, UNCACHED, timeout=60).split() == ["True", "{1048576.0}"]


def test_no_finalizer_runs_on_the_compilers_thread():
    program = """
        import gc, threading
        import numpy as np, ukernel as uk

        lock, threads = threading.RLock(), set()

        class Cycle:
            def __init__(self):
                self.itself = self

            def __del__(self):
                threads.add(threading.get_ident())
                if len(threads) == 1:  # or else this would wait for ever
                    with lock:
                        Cycle()

        Cycle()
        gc.set_threshold(5, 1 << 30)
        with lock:
            uk.exp(np.ones(9, "float32"))
        print(threads == {threading.get_ident()}, gc.get_threshold()[0], gc.isenabled())
        del Cycle.__del__
    """
    assert python(program, UNCACHED) == "True 5 True"


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_thread_can_import_and_log_while_a_fork_waits_for_it():
    program = """
        import os, sys, threading, time, warnings
        from ukernel.process.lock import BUILD_LOCK
        import logging

        def import_under_the_lock():
            with BUILD_LOCK:
                has_lock.set()
                time.sleep(0.2)
                import ukernel.codegen.jit
                logging.getLogger("new")

        warnings.simplefilter("ignore")
        has_lock, errors = threading.Event(), []
        sys.unraisablehook = errors.append
        threading.Thread(target=import_under_the_lock).start()
        has_lock.wait()
        if not (pid := os.fork()):
            os._exit(len(errors))
        print(os.waitpid(pid, 0)[1], errors)
    """
    assert python(program, timeout=30) == "0 []"
