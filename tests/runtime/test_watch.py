import gc
import json
import subprocess
import sys
import threading
import time
import tracemalloc

import numpy as np
import pytest
from helpers import needs_simd

import ukernel as uk
from ukernel.selectors import dtype

pytestmark = pytest.mark.usefixtures("scratch_table")
X = np.ones((8, 40), np.float32)
LARGE = np.ones(1 << 18, np.float32)  # a fused function leaves small arrays to NumPy


def counts(seen):
    return {(call.operator, call.backend): call.count for call in seen.calls if call.count}


@needs_simd
def test_every_way_to_call_is_counted_once_in_any_thread():
    @uk.dispatch("tests.total")
    def total(x):
        return x.sum()

    affine, earlier = uk.fuse(lambda x: np.tanh(x) * 2 + 1), uk.softmax.configure(X)
    slow, fixed = uk.tanh.configure(X, kernel="reference"), total.configure(X)

    def work():
        for n in range(1, 6):
            uk.exp(X[:n]), earlier.run(X), slow.run(X), total(X[:n]), fixed.run(X), affine(LARGE)
            earlier.run(X.astype(">f4"))  # which goes through Python

    work()
    with uk.watch() as seen:
        work()
        thread = threading.Thread(target=work)
        thread.start()
        thread.join()
    work()
    assert counts(seen) == {
        ("exp", "simd"): 10,
        ("softmax", "simd"): 20,
        ("tanh", "reference"): 10,
        ("tests.total", "reference"): 20,
        (affine.name, "simd"): 10,
    }
    assert json.loads(json.dumps(seen.as_dict()))["calls"][0]["row"] == seen.calls[0].row


def test_compiling_is_apart_and_the_longest_comes_first():
    @uk.exp.register("sleepy", when=dtype("float32"))
    def prepare(problem):
        time.sleep(0.3)
        return lambda x, out: time.sleep(0.02)

    with uk.watch() as seen:
        uk.sqrt(X), uk.exp(X), uk.exp(X)
    first = seen.calls[0]
    assert (first.row, first.count) == ("sleepy", 2)
    assert 0.04 <= first.seconds < 0.3 <= first.compiling


@needs_simd
def test_a_fallback_comes_with_its_reason():
    @uk.dispatch("tests.doubled")
    def doubled(x):
        return x * 2

    doubled.implementation("shifted", when=dtype("uint8"))(lambda x: x << 1)
    with uk.watch() as seen:
        uk.exp(X), doubled(X)
        with uk.use(exclude="simd"):
            uk.sqrt(X)
    reasons = {call.operator: call.reason.partition(": ")[2] for call in seen.calls}
    assert reasons == {
        "exp": "",
        "tests.doubled": "needs uint8; given float32",
        "sqrt": "the policy excludes simd",
    }
    assert "why: shifted: needs uint8" in str(seen)


def test_watches_nest_and_end_with_an_exception():
    with pytest.raises(KeyError), uk.watch() as outer:
        uk.exp(X)
        with uk.watch() as inner:
            uk.exp(X)
        raise KeyError
    uk.exp(X)
    assert [seen.calls[0].count for seen in (outer, inner)] == [2, 1]


@pytest.mark.medium
def test_a_long_watch_holds_bounded_memory():
    @uk.dispatch("tests.same")
    def same(x, number):
        return x

    with uk.watch() as seen:

        def held_after(numbers):
            for number in numbers:
                same.configure(X, number).run(X, number)
            gc.collect()  # a free-threaded Python lets megabytes of garbage gather
            return tracemalloc.get_traced_memory()[0]

        tracemalloc.start()
        before, after = held_after(range(1200)), held_after(range(1200, 2400))
        tracemalloc.stop()
    assert sum(call.count for call in seen.calls) == 2400
    assert len(seen.calls) <= 1001 and after - before < 200_000


@pytest.mark.parametrize(("ending", "status"), [("", 0), ("sys.exit(3)", 3), ("1 / 0", 1)])
@pytest.mark.medium
def test_the_command_runs_a_program_as_python_would(tmp_path, ending, status):
    (tmp_path / "beside.py").write_text("import ukernel as uk")
    (tmp_path / "main.py").write_text(
        "import sys, threading; from beside import uk\n"
        "print(__name__, sys.argv[1:]); uk.sqrt([4.0])\n"
        f"threading.Timer(0.1, uk.sqrt, [[9.0]]).start()\n{ending}"
    )
    table = tmp_path / "seen.json"
    options = ["--json", "--output", table, tmp_path / "main.py", "--json", "a b"]
    command = [sys.executable, "-m", "ukernel", "watch", *options]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (status, "__main__ ['--json', 'a b']\n"), done.stderr
    assert [(x["operator"], x["count"]) for x in json.loads(table.read_text())["calls"]] == [
        ("sqrt", 2)
    ]
