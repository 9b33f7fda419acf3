"""After `configure`, `run` compiles nothing, at any size."""

import itertools
import random

import numpy as np
import pytest

import ukernel as uk
from ukernel.codegen import jit
from ukernel.testing.samples import cases_of

pytest.importorskip("llvmlite")

SIZES = [*range(6), 7, 8, 15, 16, 17, 24, 33, 63, 64, 65, 130, 600, 1025, 5000, 70_000, 2**20]
MOST_ELEMENTS = 2**21
QUICK = ("add", "dense", "softmax", "sum", "conv2d")


@pytest.fixture
def built(monkeypatch):
    """Every program that is traced or linked, with nothing left over from other tests."""
    from ukernel.planning import moves
    from ukernel.vector import routines

    for build in (routines._program, moves.copies, moves.picking, moves.transposing):
        build.cache_clear()
    programs = []

    def noting(method):
        return lambda self, *given, **more: programs.append(self) or method(self, *given, **more)

    for name in ("__init__", "_link"):
        monkeypatch.setattr(jit.Program, name, noting(getattr(jit.Program, name)))
    return programs


def opened(case, axes):
    def info(x):
        x = uk.TensorInfo.of(x) if isinstance(x, np.ndarray) else x
        if not isinstance(x, uk.TensorInfo) or (x.quant and x.quant.axis is not None):
            return x
        shape = [None if k - x.ndim in axes else n for k, n in enumerate(x.shape)]
        return uk.TensorInfo(shape, x.dtype, x.quant)

    return [info(x) for x in case.inputs]


def open_problems(operator, most):
    """The cases of each rank and dtype: with every axis open, all but the last, and the last."""
    seen = {}
    for case, axes in itertools.product(cases_of(operator), (range(-6, 0), range(-6, -1), [-1])):
        inputs = opened(case, axes)
        are_arrays = inputs and all(isinstance(x, uk.TensorInfo) for x in inputs)
        is_fixed = getattr(case.keywords.get("quant"), "axis", None) is not None
        if (
            are_arrays
            and not is_fixed
            and (row := operator.explain(*inputs, **case.keywords).chosen)
        ):
            ranks = tuple(tuple(n is None for n in getattr(x, "shape", ())) for x in inputs)
            seen.setdefault((row, ranks, str(case.keywords.get("axis"))), (inputs, case.keywords))
    problems = list(seen.values())
    return random.Random(0).sample(problems, min(most, len(problems)))


def drawn_shapes(inputs, stated, draws):
    """Equal sizes are likely, since operands must agree."""
    some = [*draws.choices(SIZES, k=3), *draws.choices(stated or SIZES)]
    by_axis = [draws.choice(some) for _ in range(8)]
    for x in inputs:
        own = by_axis if draws.random() < 0.6 else [draws.choice(some) for _ in range(8)]
        yield [own[k - x.ndim] if n is None else n for k, n in enumerate(x.shape)]


def sweep(operator, inputs, keywords, built, tries):
    kernel, draws, runs = operator.configure(*inputs, **keywords), random.Random(1), 0
    stated = [n for x in keywords.values() for n in getattr(x, "shape", ()) if n]
    stated += [n for x in inputs for n in x.shape if n] if stated else [4, 6, 8]
    built.clear()
    for _ in range(tries):
        shapes = list(drawn_shapes(inputs, stated, draws))
        if np.prod([max(map(np.prod, shapes)), 1], dtype=float) > MOST_ELEMENTS:
            continue
        described = [
            uk.TensorInfo(n, x.dtype, x.quant) for n, x in zip(shapes, inputs, strict=True)
        ]
        if not operator.validate(*described, **keywords):
            continue
        if operator.problem(*described, **keywords).size > MOST_ELEMENTS:
            continue
        kernel.run(*(np.ones(x.shape, x.dtype) for x in described))
        assert not built, f"{kernel} compiled for {shapes}"
        runs += 1
    return runs


@pytest.mark.parametrize(
    ("name", "most"),
    [
        *((name, 3) for name in QUICK),
        *(
            pytest.param(name, 12, marks=pytest.mark.slow)
            for name in uk.ops.__all__
            if name != "arange"
        ),
    ],
)
@pytest.mark.parametrize("threads", [1, 2])
def test_a_kernel_for_open_sizes_compiles_nothing_as_it_runs(name, most, threads, built):
    operator = getattr(uk, name)
    with uk.use(threads=threads):
        runs = [sweep(operator, *each, built, 30 * most) for each in open_problems(operator, most)]
    assert sum(runs) > 5


def test_the_count_sees_a_layout_that_was_not_described(built):
    kernel = uk.softmax.configure(uk.TensorInfo((None, None), "float32"))
    built.clear()
    kernel.run(np.ones((40, 900), "float32")[:, ::7])
    assert built


@pytest.mark.parametrize("operator", [uk.exp, uk.softmax, uk.argmax])
def test_an_array_describes_its_own_layout(operator, built):
    x = np.ones((300, 200), "float32").T
    kernel = operator.configure(x)
    built.clear()
    kernel.run(x)
    assert not built


@pytest.mark.parametrize("dtype", ["float32", "float64", "float16", "int16", "uint8"])
def test_new_bounds_find_the_same_kernel_and_keep_their_checks(dtype, monkeypatch):
    x, draws = np.arange(40).astype(dtype), random.Random(2)
    bounds = [sorted(draws.sample(range(1, 50), 2)) for _ in range(50)]
    for low, high in bounds[:4]:
        uk.clamp(x, low, high)
    with monkeypatch.context() as patch:
        patch.setattr(uk.Operator, "_choose", None)
        for low, high in bounds:
            assert np.array_equal(uk.clamp(x, low, high), np.clip(x, low, high))
    for low, high in [(None, 7), (3, None), (0, 9), (None, 8), (4, None), (-300, 70000)] * 3:
        assert np.array_equal(uk.clamp(x, low, high), np.clip(x.astype(float), low, high))
    for low, high in [(9, 3), (float("nan"), 3)]:
        with pytest.raises(uk.ValidationError):
            uk.clamp(x, low, high)


def test_arrays_among_the_parameters_are_compared_and_a_zero_keeps_its_sign():
    x, weight = np.ones((2, 5), "float32"), np.ones(5, "float32")
    for gain in (1, 2, 1, 3, 2):
        weight[-1] = gain
        assert (
            uk.conv2d(x.reshape(1, 1, 2, 5), weights=weight.reshape(1, 1, 1, 5)).max() == 4 + gain
        )
    for zero in (0.0, -0.0) * 4:
        assert np.signbit(uk.linear(-x * 0, alpha=1.0, beta=zero)).all() == np.signbit(zero)
