"""What runs a call, by the real cost model: the tracer, or the original function."""

import sys

import numpy as np
import pytest
from helpers import assert_same, needs_simd

import ukernel as uk
from ukernel.fusion import signatures
from ukernel.fusion.arrays.materializing import Materializer

pytestmark = pytest.mark.medium

X, Y = np.random.default_rng(0).random((2, 1_000_000))
WORDS = [str(k % 7) for k in range(2000)]


def is_guarded():
    """Whether the caller is a guarded copy."""
    code = sys._getframe(1).f_code
    return "_uk_" in code.co_varnames + code.co_freevars


def graphs_of(function, *args):
    """The result of a call, and how many graphs it ran as generated code."""
    with uk.watch() as seen:
        result = uk.fuse(function)(*args)
    return result, sum(each.count for each in seen.calls if each.backend == "simd")


def test_a_verdict_is_checked_ever_more_rarely():
    fused = uk.fuse(lambda x: is_guarded())
    assert [k for k in range(40) if fused(X[:3])] == [0, 1, 4, 9, 18, 35]


def test_a_verdict_is_for_one_signature():
    fused = uk.fuse(lambda x, n=0: is_guarded())
    different = [(X[:4],), (X[:8],), (X[:4].astype("f4"),), (X[:4, None],), (X[:4], 1), (X[:4], 2)]
    fused(0)
    assert all(fused(*args) for args in different) and fused(X[:4], n=1)
    assert not fused(Y[:7]) and not fused(X[:4], 3) and not fused(X[:4], n=1)
    with uk.use(exclude=["acme"]):
        assert fused(X[:4])


def test_signatures_without_generated_code():
    calls = [(X[:4],), (Y[:7],), (X[:8],), (X[:40_000],), (X[:40_001],), (2,), (3,), (4,), ("ab",)]
    found = [signatures._sign_in_python(is_guarded, None, args, {}) for args in calls]
    assert [found.index(each) for each in found] == [0, 0, 2, 3, 4, 5, 5, 7, 8]


@needs_simd
def test_an_array_that_has_grown_behind_a_global_is_found():
    held = [X[:3]]
    fused = uk.fuse(lambda: (np.exp(held[0]) * 2 + 1, is_guarded())[1])
    assert [fused() for _ in range(3)] == [True, True, False]
    held[0] = X
    assert [fused() for _ in range(4)] == [False, True, True, True]


def test_small_steps_have_numpys_bits_and_its_warnings():
    result, graphs = graphs_of(lambda x: np.sort(np.exp(x) + np.sin(x).sum()), X[:1000])
    assert_same(result, np.sort(np.exp(X[:1000]) + np.sin(X[:1000]).sum()))
    assert not graphs
    with pytest.warns(RuntimeWarning, match="divide"):
        uk.fuse(lambda x: str(1 / x))(np.zeros(3))


def test_a_graph_that_would_not_repay_its_launch_runs_in_numpy():
    why = uk.fuse(lambda x: (x * 2).sum()).explain(X[:40_000])
    assert not why.loops and "run the original" in why.note
    assert graphs_of(lambda x: (x * 2).sum(), X[:40_000]) == ((X[:40_000] * 2).sum(), 0)


def in_a_for(x, words):
    y, counts = np.exp(x) * 2, {}
    for word in words:
        counts[word] = counts.get(word, 0) + (type(y) is np.ndarray)
    else:
        counts["else"] = 1
    return counts, y[0]


def in_a_while(x, words):
    y, left, seen = np.exp(x) * 2, list(words), []
    while left:
        seen.append(left.pop().upper() + str(y.ndim))
        if len(seen) == 1500:
            break
    else:
        seen = None
    return seen, y[0]


def in_comprehensions(x, words):
    y = np.exp(x) * 2
    lengths, places = [len(w) + y.ndim for w in words], {w: k for k, w in enumerate(words)}
    return (lengths, places, sum(0.1 * len(w) for w in iter(words))), y[0]


@pytest.mark.parametrize("function", [in_a_for, in_a_while, in_comprehensions])
def test_a_loop_that_gains_nothing_falls_back_to_the_original(function):
    fused = uk.fuse(function)
    (given, first), (expected, wanted) = fused(X, WORDS), function(X, WORDS)
    assert given == expected and first == pytest.approx(wanted)
    assert any("falls back" in each for each in fused.explain(X, WORDS).python_loops)


def test_a_function_whose_loops_were_declined_then_runs_as_it_is():
    def count(words):
        counts = {}
        for word in words:
            counts[word] = counts.get(word, 0) + 1
        return counts, sys._getframe().f_code

    fused = uk.fuse(count)
    assert [fused(WORDS)[1] is count.__code__ for _ in range(3)] == [False, False, True]


def test_a_graph_whose_code_fails_runs_in_numpy(monkeypatch):
    def fail(*given):
        attempts.append(1)
        raise uk.BackendError("no code")

    attempts, fused = [], uk.fuse(lambda x: np.exp(x) * 2 + 1)
    monkeypatch.setattr(Materializer, "_launch", fail)
    assert_same(fused(X), np.exp(X) * 2 + 1)
    tried = len(attempts)
    assert_same(fused(X), np.exp(X) * 2 + 1)
    assert len(attempts) == tried > 0


def masked_store(x, y):
    out, mask = np.zeros_like(x), y > 0.5
    out[mask] = x[mask] * y[mask] + 1
    return out


def long_formula(x, y):
    t = x
    for k in range(6):
        t = np.tanh(t * k + y) * np.exp(-x) - np.log1p(y)
    return t


@needs_simd
@pytest.mark.parametrize(
    ("function", "graphs"),
    [
        (lambda x, y: (x * 2)[y > 0.5].mean(), 1),
        (masked_store, 1),
        (lambda x, y: np.exp(1j * x) * (x - 1j * y).conj() / (y + 2j), 1),
        (lambda x, y: 1.5 * x.reshape(1000, -1) @ y[:1000], 1),
        (lambda x, y: np.einsum("ij,ij->i", d := x.reshape(-1, 4) - y[:4], d), 1),
        (lambda x, y: np.roll(x, np.int64(3)) * y + x, 2),  # one for each of its two parts
        (long_formula, 1),
        (lambda x, y: np.polynomial.polynomial.polyval(x * y, [1, 2, 3]), 1),
    ],
)
def test_these_are_fused(function, graphs):
    result, count = graphs_of(function, X, Y)
    np.testing.assert_allclose(result, function(X, Y), 1e-12, 1e-12)
    assert count == graphs


def test_a_store_under_a_mask_into_an_argument():
    def store(out, x, mask):
        out[mask] = x[mask] * 2 + out[mask]

    for mask in (Y > 0.5, np.arange(len(Y)) > 1000, Y > 0.9):
        given, expected = Y.copy(), Y.copy()
        uk.fuse(store)(given, X, mask)
        store(expected, X, mask)
        assert_same(given, expected)


@needs_simd
def test_arrays_from_a_data_frame_are_fused():
    frame = pytest.importorskip("pandas").DataFrame({"a": X})
    result, count = graphs_of(lambda frame: frame["a"].to_numpy() * 2 + 1, frame)
    assert_same(result, X * 2 + 1)
    assert count == 1


@needs_simd
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_ndtr_is_accurate_in_its_tail(dtype, tracing_all):
    mpmath, special = pytest.importorskip("mpmath"), pytest.importorskip("scipy.special")
    x = np.linspace(-12 if dtype == "float32" else -37, 9, 200, dtype=dtype)
    result, count = graphs_of(
        lambda x: special.ndtr(x), np.append(x, x[:3] * [np.inf, -np.inf, np.nan]).astype(dtype)
    )
    with mpmath.workprec(100):
        expected = np.array([float(mpmath.ncdf(float(each))) for each in x], dtype)
    np.testing.assert_array_max_ulp(result[:-3], expected, 6)
    assert_same(result[-3:], np.array([0, 1, np.nan], dtype))
    assert count == 1


@needs_simd
@pytest.mark.parametrize("dtype", ["complex64", pytest.param("complex128", marks=pytest.mark.slow)])
@np.errstate(all="ignore")
def test_complex_steps_at_special_values(dtype, tracing_all):
    top = np.log(np.finfo(dtype).max) + 0.2
    parts = np.array([0, -0.0, 1, -2.5, top, np.inf, -np.inf, np.nan], np.finfo(dtype).dtype)
    z = np.stack(np.meshgrid(parts, parts), -1).reshape(-1).view(dtype)

    def steps(z, w):
        order = (z < w) + 2 * (z <= w) + 4 * (z > w) + 8 * (z >= w) + 16 * (z == w)
        return z * w, z / w, np.exp(z) + 0 * np.isnan(w), abs(z), np.angle(z), order

    given, count = graphs_of(steps, z[:, None], z)
    for ours, numpys in zip(given, steps(z[:, None], z), strict=True):
        for part in (np.real, np.imag):
            tolerance = 8 * np.finfo(dtype).eps  # of the magnitude, since a product's parts cancel
            np.testing.assert_allclose(part(ours), part(numpys), tolerance, tolerance * top**2)
    assert count == 1


@needs_simd
def test_explain_opens_with_the_loops_and_the_exits():
    def function(x):
        for _ in range(3):
            x = np.tile(np.exp(-x) * 2, 1)
        return x

    line = function.__code__.co_firstlineno + 2
    fused = uk.fuse(function)
    fused(X)  # whose programs have no lines
    first, second, third, fourth, fifth, *_ = str(fused.explain(X)).splitlines()
    assert (first, third) == ("fused loops:", "it leaves the graph at:")
    assert second.startswith(f"  test_modes.py, line {line}, 3 times: 3 steps in 1 loop, on ")
    assert fourth == f"  test_modes.py, line {line}, 3 times: tile is not a step here"
    assert fifth.startswith("    instead: broadcast")
