"""A fused call does what the plain function does, also where a graph alone would not."""

import tracemalloc

import numpy as np
import pytest
from helpers import assert_same, needs_simd

import ukernel as uk

G = np.zeros(0)


@pytest.fixture(params=[3, 100_000], ids=["at_once", "deferred"])
def x(request):
    return np.arange(1.0, request.param + 1)


def swallows(x):
    try:
        return x / x[0] + 1
    except Exception:
        return x * 0


def asks_what_it_has(x):
    y = x * 2
    same = y
    return y + 1 if np.iterable(y) and type(y) is np.ndarray and same is y else -y


def writes_under_a_view(x):
    m = np.zeros((3, 3))
    d = np.diag(m)
    a = x[:, None] + d
    m += 1
    return a + d


def writes_a_global(x):
    y = x * 2
    G[:] = 0
    return y + 1


def loops_for_long(x):
    for _ in range(200):
        x = np.sqrt(x * 0.5 + 1)
    return x


@pytest.mark.parametrize(
    "function", [swallows, asks_what_it_has, writes_under_a_view, writes_a_global, loops_for_long]
)
def test_the_same_answer(function, x, monkeypatch):
    results = []
    for form in (function, uk.fuse(function)):
        monkeypatch.setitem(globals(), "G", x.copy())
        results.append(form(G))
    assert_same(*results)


def test_an_attribute_gets_a_real_array_and_a_method_binds(x):
    class Layer:
        @uk.fuse
        def forward(self, x):
            self.last = x * 2
            return self.last + 1

    layer = Layer()
    assert_same(layer.forward(x), x * 2 + 1)
    assert type(layer.last) is np.ndarray and np.array_equal(layer.last, x * 2)


def test_an_errstate_that_raises_does(x):
    with np.errstate(divide="raise"), pytest.raises(FloatingPointError):
        uk.fuse(lambda x: 1 / x + 1)(x - 1)


def test_a_root_by_a_numpy_scalar_is_numpys(x):
    x[:2] = -np.inf, -0.0
    with np.errstate(invalid="ignore"):
        expected, given = x ** np.float32(0.5), uk.fuse(lambda x: x ** np.float32(0.5))(x)
    assert_same(given[:2], expected[:2])


def test_special_arrays_get_their_own_answer():
    pd = pytest.importorskip("pandas")
    series, frame = pd.Series([1, np.nan, 3]), pd.DataFrame([[1.0, 2], [3, 6]])
    assert uk.fuse(lambda s: (s - s.mean()) / s.std())(series).equals((series - 2) / series.std())
    assert uk.fuse(lambda d: d / d.sum())(frame).equals(frame / [4, 8])


@needs_simd
def test_without_source_it_fuses_only_what_needs_no_guard(x, tracing_all):
    bare, calling = (uk.fuse(eval(f"lambda x: {text}")) for text in ("x * 2 + 1", "sorted(x * 2)"))
    assert_same(bare(x), x * 2 + 1)
    assert len(bare.explain(x).steps) == 2
    assert calling(x) == sorted(x * 2)
    assert "the plain function runs" in str(calling.explain(x))


@needs_simd
def test_all_pairs_are_never_stored():
    a, b = np.random.default_rng(0).random((2, 3000, 3))
    nearest = uk.fuse(lambda a, b: np.sqrt(((a[:, None] - b) ** 2).sum(-1)).min(1))
    nearest(a, b)
    tracemalloc.start()
    result = nearest(a, b)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1e6
    np.testing.assert_allclose(result[:50], nearest.__wrapped__(a[:50], b), rtol=1e-14)


@needs_simd
def test_the_same_bits_on_each_target_and_number_of_threads():
    @uk.fuse
    def program(u):
        flow = np.tanh(np.roll(u, 1, 0) - u)[:, 1:] + np.diff(u)
        return (flow - flow.mean(0)) / flow.std() + np.exp(u).sum(1)[:, None]

    u = np.random.default_rng(0).normal(size=(700, 500)).astype(np.float32)
    with uk.use(threads=1):
        expected = program(u)
    for policy in ({"threads": 2}, {"disable_features": ["avx512f"]}):
        with uk.use(**policy):
            assert "_fused" in program.explain(u).chosen
            assert_same(program(u), expected)


@needs_simd
def test_a_map_that_is_unpacked_stays_in_the_graph(x, tracing_all):
    @uk.fuse
    def gap(a, b):
        a, b = map(np.radians, (a, b))
        return a - b * 2

    assert [step.name for step in gap.explain(x, x + 1).steps].count("radians") == 2
    for run in (gap, gap.configure(x, x).run):
        assert_same(run(x, x + 1), gap.__wrapped__(x, x + 1))
