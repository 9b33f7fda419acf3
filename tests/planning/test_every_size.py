"""After `configure`, a built-in kernel's runs enter no Python and compile nothing, at any size."""

import runpy
from pathlib import Path

import numpy as np
import pytest
from helpers import assert_same, needs_simd

import ukernel as uk
from ukernel.planning.launch import LazyProgram
from ukernel.runtime import checks

pytestmark = needs_simd
TAPES = runpy.run_path(str(Path(__file__).parents[2] / "scripts" / "tapes.py"))
open_problems, sweep = TAPES["open_problems"], TAPES["sweep"]


def opened(ndim, dtype="float32"):
    return uk.TensorInfo((None,) * ndim, dtype)


@pytest.fixture
def asked(monkeypatch):
    """The programs that tapes ask for, whether or not another test has already built them."""
    programs, build = set(), LazyProgram.built

    def built(self):
        programs.add(build(self))
        return build(self)

    monkeypatch.setattr(LazyProgram, "built", built)
    return programs


@pytest.fixture
def entered(monkeypatch):
    """The runs that have left the fast path, and the calls of `kernel.window`."""
    calls, fit = [], checks.fit_inputs
    monkeypatch.setattr(checks, "fit_inputs", lambda *given: calls.append(given) or fit(*given))
    return calls


@pytest.mark.slow
@pytest.mark.parametrize("name", uk.ops.__all__)
def test_every_implementation_keeps_the_promise(name):
    results = []
    for number, problem in enumerate(open_problems(getattr(uk, name), 2)):
        with uk.use(threads=2 - number % 2):
            results.append(sweep(problem, runs=6, exact_runs=1))
    best = uk.exp.configure(opened(1)).name.split("_")[0]
    names = {x.name for x in getattr(uk, name).implementations() if x.name.startswith(f"{best}_")}
    assert names <= {result.kernel.name for result in results if result.runs}
    assert {str(x.kernel): x.faults() for x in results if x.faults()} == {}


@pytest.mark.parametrize(
    ("operator", "inputs", "keywords"),
    [
        (uk.add, [opened(2), opened(1)], {}),
        (uk.softmax, [opened(1)], {}),
        (uk.dense, [uk.TensorInfo((None, 24), "f4")], {"weights": np.ones((40, 24), "f4")}),
    ],
    ids=["add", "softmax", "dense"],
)
def test_some_common_kernels_keep_the_promise(operator, inputs, keywords):
    with uk.use(threads=2):
        result = sweep(TAPES["OpenProblem"](operator, inputs, keywords), runs=6)
    assert result.kernel.backend == "simd" and result.kernel.is_native
    assert result.runs > 12 and result.faults() == []


def test_the_sweep_sees_a_run_that_enters_python(scratch_table):
    uk.exp.register("pinned")(lambda problem: uk.Planned(lambda launch, x, out: int(x.size)))
    result = sweep(TAPES["OpenProblem"](uk.exp, [opened(1)], {"kernel": "pinned"}), runs=3)
    assert result.in_python and not result.kernel.is_native


def test_only_generated_code_is_native():
    assert uk.exp.configure(np.ones(5, "f4")).is_native
    assert not uk.exp.configure(opened(1), kernel="reference").is_native


@pytest.mark.parametrize("ndim", [13, pytest.param(32, marks=pytest.mark.slow)])
def test_any_rank_has_one_tape(ndim, entered):
    kernel = uk.add.configure(opened(ndim), opened(ndim))
    x = np.arange(24, dtype="f4").reshape(2, *[1] * (ndim - 3), 3, 4)
    out, windows = np.zeros_like(x), kernel.window(x, x).split(3)
    entered.clear()
    for window in windows:
        kernel.run(x, x, out=out, window=window)
    assert_same(out, kernel.run(x, x))
    assert_same(out, x + x)
    assert kernel.execution.coverage.tapes == 1 and not entered


def test_the_windows_of_a_fixed_kernel_enter_no_python(entered):
    x, weights = np.ones((37, 64), "f4"), np.ones((48, 64), "f4")
    kernel, out = uk.dense.configure(x, weights=weights), np.zeros((37, 48), "f4")
    whole = kernel.window()
    for parts in (37, 5, 2, 1):
        out.fill(0)
        for window in whole.split(parts):
            kernel.run(x, out=out, window=window)
        assert (out == 64).all()
    assert not entered


def test_a_number_that_was_described_as_one_enters_no_python(entered):
    kernel, x = uk.multiply.configure(opened(1), 2.0), np.ones(9, "f4")
    assert_same(kernel.run(x, 3.5), x * 3.5)
    assert not entered


@pytest.mark.parametrize("operator", [uk.exp, uk.softmax, uk.argmax])
def test_an_array_describes_its_own_layout(operator, entered):
    x = np.ones((300, 200), "float32").T
    operator.configure(x).run(x)
    assert not entered


@pytest.mark.parametrize("operator", [uk.exp, uk.softmax])
def test_operands_outside_the_promise_run_on_the_code_that_exists(operator, asked):
    kernel, built = operator.configure(opened(2)), set(asked)
    x = np.linspace(0, 1, 600, dtype="f4").reshape(20, 30)
    unaligned = np.frombuffer(b"\0" + x.tobytes(), "f4", offset=1).reshape(x.shape)
    for given in (x[:0], x[:, :0], x.astype(">f4"), unaligned, x[:, :17], x[:7, :3]):
        expected = operator(given, kernel="reference")
        np.testing.assert_allclose(kernel.run(given), expected, 1e-5)
        assert asked == built, given.shape


def test_one_trace_serves_a_view_at_every_length(entered):
    kernel, x = uk.softmax.configure(opened(2)), np.random.default_rng(0).random((9, 700), "f4")
    kernel.run(x[:, :50])
    entered.clear()
    found = [kernel.run(x[:rows, :length]) for rows in (2, 9) for length in (2, 17, 699)]
    assert not entered
    for result in found:
        assert_same(result, kernel.run(x[tuple(map(slice, result.shape))].copy()))


@pytest.mark.parametrize("threads", [1, 2])
def test_an_open_kernel_is_right_for_every_layout_and_window(threads):
    random = np.random.default_rng(threads)
    with uk.use(threads=threads):
        kernel = uk.subtract.configure(opened(3, "int16"), opened(3, "int16"))

    def view(shape):
        steps = random.choice([1, 1, 1, 1, 1, 1, 2, -1], 3)
        order = random.permutation(3) if random.random() < 0.2 else np.arange(3)
        padded = [(shape[k] + random.choice([0, 0, 0, 3])) * abs(steps[k]) for k in order]
        whole = random.integers(0, 60, padded, "int16").transpose(np.argsort(order))
        return whole[tuple(slice(None, None, step) for step in steps)][tuple(map(slice, shape))]

    for _ in range(15):
        shape = random.choice([0, 1, 1, 2, 3, 3, 5, 17, 40, 40], 3)
        a, b = view(shape), view([n if random.random() < 0.8 else 1 for n in shape])
        assert_same(kernel.run(a, b), a - b)
        out = view(shape)
        window = uk.Window(tuple(tuple(sorted(random.integers(0, n + 1, 2))) for n in shape))
        expected = out.copy()
        expected[window.slices] = (a - b)[window.slices]
        assert_same(kernel.run(a, b, out=out, window=window), expected)
