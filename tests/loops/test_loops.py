"""Compiled loops: what runs natively, and that it means what Python does."""

import cmath
import collections
import dataclasses
import gc
import inspect
import math
import signal
import subprocess
import sys
import threading
import traceback
import tracemalloc

import fuzz_loops
import numpy as np
import pytest
from helpers import needs_simd

import ukernel as uk

pytestmark = needs_simd
medium = pytest.mark.medium


def native_runs(watch):
    return sum(each.count for each in watch.calls if each.row.endswith("_loop"))


def compare(function, *args, runs=1):
    """The plain function's result and arguments, with native code entered at least so often."""
    given, own = ([x.copy() if isinstance(x, np.ndarray) else x for x in args] for _ in range(2))
    with uk.watch() as watch:
        result = uk.fuse(function)(*given)
    assert native_runs(watch) >= runs
    expected = function(*own)
    assert fuzz_loops.outline([given, result], []) == fuzz_loops.outline([own, expected], [])
    return result


def total(x):
    s = 0
    for i in range(len(x)):
        s += x[i]
    return s


@pytest.mark.parametrize(
    "seeds",
    [pytest.param(range(120), marks=medium), pytest.param(range(120, 600), marks=pytest.mark.slow)],
)
def test_random_loops(seeds):
    results = list(fuzz_loops.run(seeds))
    assert [str(x) for x in results if isinstance(x, AssertionError)] == []
    assert sum(results) > 0.7 * len(results)


def test_a_variable_has_the_type_that_python_gives_it():
    assert type(compare(total, np.ones(0))) is int
    assert type(compare(total, np.full(3, 0.1, np.float32))) is np.float32


def test_an_exception_has_its_line_and_leaves_the_stores_and_variables():
    def fill(x):
        try:
            for i in range(9):
                x[2 * i] = i
        except IndexError as error:
            return i, str(error), traceback.extract_tb(error.__traceback__)[-1].line

    assert compare(fill, np.zeros(8))[::2] == (4, "x[2 * i] = i")


def test_an_integer_may_outgrow_64_bits():
    def factorial(n):
        product = 1
        for i in range(2, n + 1):
            product *= i
        return product

    assert compare(factorial, 30) == math.factorial(30)


@medium
def test_a_masked_product_stays_native():
    def mix(n):
        h = 0xFFFFFFF1
        for i in range(n):
            h = (h * 0xCC9E2D51 + i) & 0xFFFFFFFF
        return h

    compare(mix, 100)
    with uk.watch() as watch:
        uk.fuse(mix)(100)
    assert native_runs(watch) == 1


@medium
def test_python_squares_a_float_with_pow():
    def squares(x):
        for i in range(len(x)):
            x[i] = float(x[i]) ** 2

    compare(squares, np.random.default_rng(0).normal(size=50_000))


@medium
def test_hypot_has_pythons_bits():
    def lengths(x, y):
        for i in range(len(x)):
            x[i] = math.hypot(x[i], y[i])

    random = np.random.default_rng(0)
    ordinary = random.normal(size=(2, 50_000)) * 10.0 ** random.integers(-3, 3, (2, 50_000))
    extreme = random.choice([0, 1e-200, 5e-324, 1e200, 3, np.inf, np.nan], (2, 200))
    # The third side of many of these triangles is an odd integer of 54 bits, and so a tie.
    m, n = random.integers(2**26, 1.3 * 2**26, (2, 500))
    ties = np.abs(m * m - n * n), 2 * m * n
    compare(lengths, *np.hstack([ordinary, extreme, np.array(ties, float)]))


@medium
def test_strings_are_read_natively():
    def edit_distance(first, second):
        row = np.arange(len(second) + 1)
        for i, letter in enumerate(first):
            corner, row[0] = row[0], i + 1
            for j in range(len(second)):
                best = min(corner + (letter != second[j]), row[j] + 1, row[j + 1] + 1)
                corner, row[j + 1] = row[j + 1], best
        return row[-1]

    assert compare(edit_distance, "kitten \u20ac", "sitting \U0001f34c") == 4
    assert "whole function" in uk.fuse(edit_distance).explain("ab", "c").note


@medium
def test_a_loop_over_indices_resumes_where_it_stopped():
    def numbered(x):
        for count, (i, j, k) in enumerate(np.ndindex(x.shape)):
            x[i, j, k] = count if count % 7 else count**30 % 11

    compare(numbered, np.zeros((3, 4, 5), int))
    assert "whole function" in uk.fuse(numbered).explain(np.zeros((2, 2, 2), int)).note


def with_a_diagonal(x, bins):
    np.fill_diagonal(x, np.inf)


@medium
@pytest.mark.parametrize(
    "function",
    [
        lambda x, bins: np.bincount(bins, x[1], minlength=9),
        lambda x, bins: np.roll(x, (1, 3), (0, 1)),
        lambda x, bins: np.gradient(x, 0.3, 2),
        lambda x, bins: (np.pad(x, 1), np.pad(x, 2, "edge"), np.pad(x, 2, mode="wrap")),
        lambda x, bins: np.append(bins, x[0, 1]),
        lambda x, bins: np.average(x[0], weights=x[1]),
        lambda x, bins: (cmath.exp(x[0, 1] + 2j), round(x[2, 2] / 7, 2), pow(len(x), 99, 1001)),
        with_a_diagonal,
    ],
)
def test_a_library_function_is_native(function):
    args = np.arange(20.0).reshape(4, 5) ** 2, np.array([3, 0, 3, 1, 6])
    with uk.watch() as watch:
        compare(function, *args)
    assert "whole function" in uk.fuse(function).explain(*args).note
    assert all(each.row.endswith("_loop") for each in watch.calls)


@medium
def test_native_code_resumes_after_a_statement_that_python_does():
    def logged(x, log):
        for step in range(1000):
            x *= 0.5
            if step % 100 == 0:
                log.extend([step])
        return x

    log = []
    compare(logged, np.ones(3), log, runs=10)
    assert log == 2 * list(range(0, 1000, 100))


@medium
def test_a_list_may_grow_while_it_is_iterated_over():
    def worklist(x):
        waiting = [0]
        for node in waiting:
            x[node] = 1
            if node < 4:
                waiting.append(node + 1)

    compare(worklist, np.zeros(6))


@medium
def test_python_goes_on_from_within_a_helper_that_has_stored():
    def bump(x, i):
        x[0] += 1
        x[1] = (i + 1) ** 30 % 7
        return i

    def twice(x):
        for i in range(8):
            last = bump(x, i)
        return last

    compare(twice, np.zeros(2))


@medium
def test_an_array_that_escapes_is_an_ordinary_one():
    def leapfrog(u, v):
        for _ in range(5):
            u, v = v, 2 * v - u
        return u, v, v, v[1:]

    start = np.asfortranarray(np.arange(12.0).reshape(3, 4))
    with uk.watch() as watch:
        u, v, same, part = uk.fuse(leapfrog)(start, start + 1)
    assert native_runs(watch) == 1
    assert u.flags.owndata and u.flags.f_contiguous and v is same and part.base is v
    np.testing.assert_array_equal(v, start + 6)


@medium
def test_a_scalar_may_become_an_array():
    def momentum(rows):
        velocity = 0
        for row in rows:
            velocity = 0.5 * velocity + row
        return velocity

    compare(momentum, np.arange(12.0).reshape(4, 3))
    compare(momentum, np.ones((0, 3)))


@medium
def test_attributes_are_read_and_assigned():
    @dataclasses.dataclass
    class Simulation:
        u: np.ndarray
        time: float = 0

        @property
        def dt(self):
            return 0.25

        def step(self, other):
            self.u = self.u + self.dt * other.time
            self.time += self.dt

    def run(first, second):
        for _ in range(4):
            first.step(second)

    fused = uk.fuse(run)
    for are_one in (False, True):
        got, expected = Simulation(np.zeros(3)), Simulation(np.zeros(3))
        with uk.watch() as watch:
            fused(got, got if are_one else Simulation(np.zeros(3), 2))
        run(expected, expected if are_one else Simulation(np.zeros(3), 2))
        assert native_runs(watch) == 1
        assert fuzz_loops.outline(vars(got), []) == fuzz_loops.outline(vars(expected), [])


SCALE = 2.0


def scaled(x, by=1.0):
    return x * SCALE * by


@medium
def test_globals_helpers_defaults_and_cells_are_looked_up_at_each_call(monkeypatch):
    offset = 0.0

    @uk.fuse
    def f(x):
        return scaled(x) + offset

    def result():
        with uk.watch() as watch:
            value = f(np.ones(3))[0]
        assert native_runs(watch) == 1
        return value

    assert result() == result() == 2
    monkeypatch.setitem(globals(), "SCALE", 3)
    assert result() == 3
    monkeypatch.setattr(scaled, "__defaults__", (2.0,))
    offset = 1.0
    assert result() == 7
    monkeypatch.setitem(globals(), "scaled", lambda x: -x)
    assert result() == 0


@medium
def test_a_large_statement_goes_to_the_tracer_and_later_loops_still_compile():
    def table(n):
        cells = np.zeros((n, n))
        for step in range(2):
            cells[0, 0] += 1
            cells = (cells + step) * 2 - cells * 0.5 + 1
            for i in range(n):
                cells[i, i] += i
        return cells.sum()

    with uk.watch() as watch:
        assert uk.fuse(table)(1024) == table(1024)
    assert native_runs(watch) >= 3
    assert any("fused" in each.row for each in watch.calls)


@medium
def test_statistics_and_products_agree_with_numpy():
    def each(x, out):
        for i in range(2):
            out[i, 0], out[i, 1] = x.var() + x.std(axis=0)[i], (x @ x.T)[i, 1] + (x[i] @ x.T)[2]
            out[i, 2] = (x / x.sum(axis=1, keepdims=True))[1, i] + np.exp(1j * x).real.mean()

    for x in np.random.default_rng(0).random((37, 41)), np.arange(15).reshape(3, 5).T:
        got, expected = np.zeros((2, 3)), np.zeros((2, 3))
        with uk.watch() as watch:
            uk.fuse(each)(x, got)
        each(x, expected)
        assert native_runs(watch) == 1
        np.testing.assert_allclose(got, expected, rtol=1e-12)


@medium
def test_a_list_is_appended_to_natively():
    def history(x):
        norms, copies = [], []
        for _ in range(50):
            x *= 0.5
            norms.append((x.max(), len(x)))
            copies.append(x.copy())
        return norms, copies

    compare(history, np.ones(3))
    assert "compiled, on" in str(uk.fuse(history).explain(np.ones(3)))
    assert "Python does" not in str(uk.fuse(history).explain(np.ones(3)))


@medium
def test_an_array_that_overlaps_itself_is_left_to_numpy():
    def increment(x):
        for _ in range(3):
            x += 1

    fused, got, expected = uk.fuse(increment), np.zeros(5), np.zeros(5)
    fused(np.lib.stride_tricks.as_strided(got, (3, 3), (8, 8)))
    increment(np.lib.stride_tricks.as_strided(expected, (3, 3), (8, 8)))
    np.testing.assert_array_equal(got, expected)
    compare(increment, np.zeros((3, 3)))


@medium
def test_without_llvmlite_the_original_runs(tmp_path):
    script = tmp_path / "script.py"
    script.write_text(
        "import sys; sys.modules['llvmlite'] = None\n"
        f"import numpy as np, ukernel as uk\n{inspect.getsource(total)}\n"
        "fused = uk.fuse(total)\n"
        "print([int(fused(np.ones(99))) for _ in range(3)], fused.explain(np.ones(99)))"
    )
    output = subprocess.check_output([sys.executable, script], text=True)
    assert output.startswith("[99, 99, 99]") and "not compiled: llvmlite" in output


def test_the_policy_and_errstate_leave_the_loop_to_python():
    fused, x = uk.fuse(total), np.ones(100)
    settings = uk.use(["reference"]), uk.use(exclude=["*_loop"]), np.errstate(over="raise")
    for setting in (*settings, uk.use(disable_features=["avx2", "avx512f", "neon"])):
        fused(x)
        with setting, uk.watch() as watch:
            assert fused(x) == 100
        assert native_runs(watch) == 0


def test_a_subclass_keeps_its_own_meaning():
    masked = np.ma.array([1.0, 2.0], mask=[False, True])
    assert uk.fuse(total)(masked) is np.ma.masked


def test_explain_names_each_loop_and_what_stopped_it():
    def counted(rows):
        seen = collections.Counter()
        for row in rows:
            s = 0.0
            for x in row:
                s += x
            seen.update([s])
        return seen

    first = counted.__code__.co_firstlineno
    outer, inner = sorted(uk.fuse(counted).explain(np.ones((2, 50))).python_loops)[:2]
    assert f"line {first + 2}" in outer and f"line {first + 6}: " in outer and "update" in outer
    assert f"line {first + 4}: compiled, on " in inner


def spin(x):
    while x[0] >= 0:
        x[1] += 1


def spin_in_a_helper(x):
    return until_negative(x) + 1


def until_negative(x):
    while x[0] >= 0:
        pass
    return x[0]


@medium
@pytest.mark.skipif(sys.platform == "win32", reason="it needs a timer's signal")
@pytest.mark.parametrize("function", [spin, spin_in_a_helper])
def test_ctrl_c_stops_an_endless_loop(function):
    fused = uk.fuse(function)
    fused(np.array([-1.0, 0]))
    before = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        with uk.watch() as watch, pytest.raises(KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_REAL, 0.2)
            fused(np.zeros(2))
    finally:
        signal.signal(signal.SIGALRM, before)
    assert native_runs(watch) == 1


@medium
def test_another_thread_runs_and_its_flag_is_seen():
    class Worker:
        is_running = True

        @uk.fuse
        def work(self, x):
            while self.is_running:
                x[0] += 1

    worker, x = Worker(), np.zeros(1)
    with uk.watch() as watch:
        thread = threading.Thread(target=worker.work, args=[x], daemon=True)
        thread.start()
        while x[0] < 1e6:
            thread.join(0.01)
        worker.is_running = False
        thread.join(30)
    assert not thread.is_alive() and native_runs(watch) >= 1


@pytest.mark.parametrize("running", [True, 1, 1.0])
def test_a_number_that_another_thread_sets_in_a_closure_is_seen(running):
    @uk.fuse
    def work(x):
        repr(x)  # so that the loop is offered by itself, and not the whole function
        while running:
            x[0] += 1

    x = np.zeros(1)
    thread = threading.Thread(target=work, args=[x], daemon=True)
    thread.start()
    while x[0] < 1000:
        thread.join(0.01)
    running = type(running)(0)
    thread.join(10)
    assert not thread.is_alive()


@medium
def test_nothing_leaks():
    def steps(x, n):
        for _ in range(n):
            x = x * 0.5 + 1
        return x, x[1:], [x.sum(), n]

    fused, x = uk.fuse(steps), np.ones(100)
    for n in [0, 3] * 300:
        fused(x, n)
    gc.collect()
    references = sys.getrefcount(x)
    tracemalloc.start()
    for n in [0, 3] * 2000:
        fused(x, n)
    gc.collect()
    grown, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert grown < 20_000 and sys.getrefcount(x) == references


def test_a_pinned_loop_compiles_the_whole_function_or_says_why_not():
    def printed(x):
        for each in x:
            print(each)

    name, x = "avx2_loop" if uk.host_cpu().has("avx2") else "neon_loop", np.arange(5.0)
    with uk.watch() as watch:
        assert uk.fuse(total)(x, kernel=name) == 10
    assert [each.row for each in watch.calls] == [name]
    with pytest.raises(uk.ValidationError, match="needs the whole function"):
        uk.fuse(printed)(x, kernel=name)
