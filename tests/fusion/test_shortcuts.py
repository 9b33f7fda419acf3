"""Programs that tell a tracer's shortcuts from Python's meaning. They run with the real costs."""

import contextlib
import dataclasses
import functools
import importlib.util
import subprocess
import sys
import textwrap
import threading
import tracemalloc
from collections.abc import Iterable

import numpy as np
import pytest
from helpers import assert_same

import ukernel as uk

pytestmark = pytest.mark.medium

X = np.linspace(0.1, 3, 120_000)
k = 10.0  # which a comprehension below has as its variable too


def both(function, *args):
    """What the plain function and the fused one give, each on copies of the arguments."""
    for form in (function, uk.fuse(function)):
        yield form(*(x.copy() if isinstance(x, np.ndarray) else x for x in args))


def imported(path, text):
    path.write_text(textwrap.dedent(text))
    spec = importlib.util.spec_from_file_location(path.stem, path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def test_a_stored_value_stays_an_array_of_its_own():
    def series(t, out):
        y = sum(np.sin(k * t) / k for k in range(1, 7))
        out[0] = y
        out *= 2
        return y

    np.testing.assert_allclose(*both(series, X, np.zeros((2, len(X)))), atol=1e-14)


def test_a_view_that_was_written_to_is_made_contiguous():
    def planes(image):
        y = (image * 255).transpose(2, 0, 1)
        y -= 128
        return np.ascontiguousarray(y)

    plain, fused = both(planes, X.reshape(200, 200, 3))
    assert fused.flags.c_contiguous
    assert_same(fused, plain)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: [1] * (x > 2.99).sum(),
        lambda x: isinstance(x.std(), Iterable),
        lambda x: (x.astype(np.complex64) * (1j * x.mean())).dtype,
    ],
)
def test_a_pending_scalar_is_numpys_scalar(function):
    plain, fused = both(function, X)
    assert type(fused) is type(plain) and fused == plain


QUERY = "a > @limit"


def query_in_a_literal(x, frame):
    limit = x.mean()
    z = x - limit
    return frame.query("a > @limit"), z


def query_in_a_global(x, frame):
    limit = x.mean()
    z = x - limit
    return frame.query(QUERY), z


def query_in_an_argument(x, frame, text):
    wide = x * 2
    z = wide + 1
    return frame.query(text), z


@pytest.mark.parametrize(
    ("function", "more"),
    [(query_in_a_literal, []), (query_in_a_global, []), (query_in_an_argument, ["a < @wide - 1"])],
)
def test_a_variable_that_a_string_names_stays_in_the_frame(function, more):
    frame = pytest.importorskip("pandas").DataFrame({"a": X})
    # A data frame among the arguments is not the point, so it is in a closure too.
    for given in ((function, X, frame, *more), (lambda x: function(x, frame, *more), X)):
        (plain, _), (fused, _) = both(*given)
        assert 0 < len(fused) < len(frame) and fused.equals(plain)


def in_the_frame(letter, level=1):
    """A variable of a caller's, or else a global, by a name that no string has whole."""
    frame = sys._getframe(level)
    value = {**frame.f_globals, **frame.f_locals}[letter.lower()]
    SEEN.extend(map(type, value if type(value) is list else [value]))
    return value


SEEN = []
READ = functools.partial(functools.reduce, in_the_frame)  # which the tracer cannot enter


def reads_its_frame(x):
    m, p = x.mean(), [x + 1]
    seen = READ(["M", 1]), READ(["P", 1])[0]
    return *seen, m, p


def reads_from_a_helper(x):
    m, p = x.mean(), x + 1
    seen = [(lambda: READ(["M", 2]))()] + [READ(["P", LEVEL]) for _ in "a"]
    return *seen, m, p


def reads_in_a_loop(x):
    m, p = x.mean(), x + 1
    for _ in WORDS:
        pass
    for _ in WORDS:
        seen = READ(["M", 1]), READ(["P", 1])
    return *seen, m, p


LEVEL, WORDS = 1 + (sys.version_info < (3, 12)), ["word"] * 500


@pytest.mark.parametrize("function", [reads_its_frame, reads_from_a_helper, reads_in_a_loop])
def test_a_callee_finds_real_arrays_in_the_frame(function):
    SEEN.clear()
    mean, array, m, p = uk.fuse(function)(X)
    assert mean is m and array is (p[0] if type(p) is list else p)
    assert set(SEEN) == {np.float64, np.ndarray}


def test_a_variable_that_was_not_stored_is_never_taken_for_a_global():
    def drops(x):
        k = x * 2
        z = k + 1
        return z + READ(["K", 1])

    def keeps(x):
        k = x * 2
        z = k + 1
        z = z + READ(["K", 1])
        del k
        return z

    with pytest.raises(NameError, match=r"did not store the array 'k'.*'del k'"):
        uk.fuse(drops)(X)
    assert_same(*both(keeps, X))


def test_text_from_anywhere_may_be_evaluated(tmp_path):
    pandas = pytest.importorskip("pandas")
    (path := tmp_path / "formula").write_text("k + 1")

    def evaluates(x):
        k = x * 2 + 1
        z = k * 3
        return pandas.eval(path.read_text()) + z

    assert_same(*both(evaluates, X))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_an_array_that_is_given_a_shape_has_it():
    def triples(x):
        y = x * 2
        rest = y[3:]
        y.shape = (-1, 3)
        return len(y), np.shape(y), rest.shape

    plain, fused = both(triples, X)
    assert fused == plain


def test_a_positional_argument_may_let_numpy_overwrite():
    def spoiling(x):
        y = x * 2
        np.median(x, None, None, True)
        return y

    assert_same(*both(spoiling, X[::-1]))


def test_a_store_under_a_mask_writes_no_other_element():
    @uk.fuse
    def mark(out, labels, label):
        out[labels == label] = label

    def work(label):
        for _ in range(5):
            barrier.wait()
            mark(out, labels, label)
            barrier.wait()
            lost.append((out != labels).sum())
            if barrier.wait() == 0:
                out[:] = -1

    labels, out, lost = np.arange(2_000_000) % 2, np.full(2_000_000, -1), []
    barrier = threading.Barrier(2)
    threads = [threading.Thread(target=work, args=[label]) for label in (0, 1)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert lost == [0] * 10


EDITED = """
    def f(x, flag):
        y = x * 2
        if flag:
            y = y + 1
        {}y = y * 3
        return y
"""


def test_source_that_was_edited_after_the_import_is_not_used(tmp_path):
    function = imported(tmp_path / "edited.py", EDITED.format("    ")).f
    (tmp_path / "edited.py").write_text(textwrap.dedent(EDITED.format("")))
    assert_same(*both(function, X, False))


def test_a_handler_that_was_edited_after_the_import_is_not_used(tmp_path):
    text = "def f(x):\n{}\n    except ZeroDivisionError:\n        return x\n"
    inside, before = (
        "    try:\n        1 // 0\n        x = x * 2",
        "    1 // 0\n    try:\n        x = x * 2",
    )
    function = imported(tmp_path / "handler.py", text.format(inside)).f
    (tmp_path / "handler.py").write_text(text.format(before))
    assert_same(*both(function, X))


def test_code_that_is_replaced_in_place_is_run():
    fused = uk.fuse(lambda x, gain=2: x * gain)
    for _ in range(3):  # so that there is a verdict
        assert fused(1) == 2
    fused.__code__, fused.__defaults__ = (lambda x, gain: x + gain).__code__, (5,)
    assert fused(1) == 6
    assert_same(fused(X), X + 5)


@pytest.mark.slow
@pytest.mark.parametrize("more", ["", "NEW = print\\n"], ids=["patched", "reloaded"])
def test_ipythons_autoreload_updates_a_fused_function(more, tmp_path):
    pytest.importorskip("IPython")
    script = f"""
        import os, pathlib, sys
        from IPython import InteractiveShell
        path = pathlib.Path("model.py")
        text = "import ukernel as uk\\n@uk.fuse\\ndef f(x):\\n    return x * 2\\n"
        path.write_text(text)
        sys.path.insert(0, ".")
        shell = InteractiveShell.instance()
        for cell in ("%load_ext autoreload", "%autoreload 2", "from model import f", "f(1)"):
            shell.run_cell(cell)
        path.write_text(text.replace("2", "30") + "{more}")
        os.utime(path, (2e9, 2e9))
        shell.run_cell("import model; found = f(1), model.f(1)")
        assert shell.user_ns["found"] == (30, 30), shell.user_ns["found"]
    """
    command = [sys.executable, "-c", textwrap.dedent(script)]
    subprocess.run(command, cwd=tmp_path, check=True, timeout=120)


def named_like_a_global(x):
    y = x * sum([k for k in range(3)])  # noqa: C416
    return y * k


def resized(x):
    y = x * 2
    y.resize(10)
    return y


@pytest.mark.parametrize(
    "function",
    [
        lambda x: np.var(x * (1 + 2j)),
        lambda x: np.var((x * (1 + 2j)).reshape(-1, 4), axis=0),
        named_like_a_global,
        resized,
        functools.partial(lambda a, x, b: a * x + b, 2, b=3),
    ],
)
def test_what_python_runs_is_run(function):
    np.testing.assert_allclose(*both(function, X), rtol=1e-12)


@pytest.mark.skipif(np.lib.NumpyVersion(np.__version__) < "2.4.0", reason="it came with NumPy 2.4")
def test_a_cast_that_must_keep_its_values_raises():
    with pytest.raises(ValueError, match="same_value"):
        uk.fuse(lambda x: (x * 2).astype(int, casting="same_value"))(X)


@pytest.mark.skipif(sys.version_info < (3, 14), reason="they came with Python 3.14")
def test_a_template_string_is_pythons(tmp_path):
    function = imported(tmp_path / "template.py", 'def f(x):\n    return t"{x * 2} {x.ndim}"').f
    plain, fused = ([type(x) for x in each.values] for each in both(function, X))
    assert fused == plain == [np.ndarray, int]


def deferred_into_an_errstate(x):
    x[0] = 0
    with np.errstate(all="ignore"):
        y = 1 / x
    with np.errstate(all="raise"):
        return float(y[0])


def printed_with_options(x):
    y = x * 2
    with np.printoptions(precision=2):
        return "%s" % (y[:3] + 1), "%s" % (x[:2] / 7)


@pytest.mark.parametrize("function", [deferred_into_an_errstate, printed_with_options])
def test_a_step_keeps_the_context_in_which_it_was_written(function):
    plain, fused = both(function, X)
    assert fused == plain


@pytest.mark.parametrize(
    "term", [np.cumsum, lambda x: np.cumsum(x)[::-1] * 2, lambda x: np.roll(np.cumsum(x), 3)]
)
def test_a_graph_keeps_little_alive_that_the_function_has_dropped(term):
    x, fused = np.ones(1_000_000), uk.fuse(lambda x: sum(term(x) for _ in range(60)))
    assert_same(fused(x), 60 * term(x))
    tracemalloc.start()
    fused(x)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 4 * x.nbytes + 16e6


@uk.fuse
def countdown(x, depth):
    return countdown(x + 1, depth - 1) if depth else x


class Chain:
    @uk.fuse
    def length(self, depth):
        return self.length(depth - 1) + 1 if depth else 0


def test_recursion_goes_as_deep_as_it_does_plain():
    for _ in range(2):
        assert countdown(np.zeros(3), 800).tolist() == [800] * 3
        assert Chain().length(800) == 800
    assert countdown(X, 600)[0] == pytest.approx(600.1)
    with pytest.raises(RecursionError):
        countdown(0, 10**6)


def test_recursion_under_a_high_limit_does_not_overflow_the_stack():
    with contextlib.ExitStack() as stack:
        stack.callback(sys.setrecursionlimit, sys.getrecursionlimit())
        sys.setrecursionlimit(200_000)
        assert countdown(np.zeros(1), 100_000)[0] == 100_000


class Simulation:
    def __init__(self):
        self.u, self.steps = np.zeros(len(X)), 0

    @uk.fuse
    def advance(self, by=1):
        self.u += by
        self.steps += 1


def test_explain_and_validate_change_nothing():
    simulation, fused = Simulation(), Simulation.advance
    for method in ("explain", "validate"):
        getattr(fused, method)(simulation)
        getattr(simulation.advance, method)(by=2)
        getattr(uk.fuse(lambda x, *, of: of.advance() or x), method)(
            uk.TensorInfo.of(X), of=simulation
        )
    assert simulation.steps == 0 and not simulation.u.any()
    assert fused.validate(simulation) and "by" in fused.validate(simulation, 1, by=2).reason
    assert "cannot be copied" in uk.fuse(lambda lock: 1).explain(threading.Lock()).reason


STATE, STEPS, RANDOM, LOCK = np.zeros(len(X)), 0, np.random.default_rng(0), threading.Lock()


def count_a_step(log=[]):  # noqa: B006
    global STEPS
    STEPS += 1
    log.append(RANDOM.random())


@pytest.mark.parametrize("argument", [X, uk.TensorInfo.of(X)], ids=["data", "description"])
def test_explain_and_validate_leave_globals_and_closures_alone(argument):
    history, calls = [], 0

    @uk.fuse
    @np.errstate(all="ignore")
    def advance(x, depth=1):
        nonlocal calls
        with LOCK:
            calls += 1
        history.append(calls)
        STATE[:5] += 1
        count_a_step()
        if not history[-1] == STEPS == STATE[0]:
            raise RuntimeError("the copies are not shared as the originals are")
        return advance(x, depth - 1) if depth else np.exp(x) * 2 + x

    random_state = RANDOM.bit_generator.state
    assert advance.validate(argument)
    why = advance.explain(argument)
    assert why.steps and not why.reason
    assert (calls, history, STEPS, count_a_step.__defaults__) == (0, [], 0, ([],))
    assert not STATE.any() and RANDOM.bit_generator.state == random_state


def test_explain_keeps_a_librarys_markers():
    @uk.fuse
    def halved(x, missing=dataclasses.MISSING):
        return np.exp(x) / 2 if dataclasses.field().default is missing else None

    assert len(halved.explain(X).steps) == 2
