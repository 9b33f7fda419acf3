"""The packer and the partitioner, through the planner's methods."""

import itertools
import math

import numpy as np
import pytest
from helpers import assert_same, needs_simd, shuffled_in_memory

import ukernel as uk
from ukernel import vector
from ukernel.codegen.targets import AVX2, AVX512, NEON
from ukernel.planning import launch
from ukernel.testing.memory import Guarded

pytestmark = needs_simd


@pytest.fixture
def kernels_used(monkeypatch):
    """The names of the copy kernels that plans ask for."""
    names, function = set(), launch.Launch.function

    def noting(self, build, *key, **more):
        names.add(build.__name__)
        return function(self, build, *key, **more)

    monkeypatch.setattr(launch.Launch, "function", noting)
    return names


def guarded(shape, dtype, seed=0):
    array = Guarded(shape, np.dtype(dtype)).array
    array[...] = np.random.default_rng(seed).integers(1, 250, shape)
    return array


def copy(planner, source, sink):
    planner.copy(source, sink)


# The shape of an array that ends at a guard page, a view of it, and the kernels that copy that.
STRATEGIES = {
    "contiguous": ((5000,), lambda x: x, {"copy_runs"}),
    "every other": ((70, 61), lambda x: x[:, ::2], {"deinterleave"}),
    "reversed": ((4999,), lambda x: x[::-1], {"deinterleave"}),
    "far apart": ((9001,), lambda x: x[::19], {"copy_runs"}),
    "repeated pairs": (
        (999, 1),
        lambda x: np.broadcast_to(x, (999, 2)),
        {"shuffle_bytes", "copy_runs"},
    ),
    "padded rows": ((99, 23), lambda x: x[:, 2:], {"copy_runs"}),
    "repeated column": ((99, 1), lambda x: np.broadcast_to(x, (99, 21)), {"copy_runs"}),
    "transposed": ((301, 70), np.transpose, {"transpose_block"}),
    "four long rows": ((1001, 4), np.transpose, {"deinterleave"}),
    "few long rows": ((1001, 6), np.transpose, {"transpose_block"}),
    "narrow": ((6, 1001), np.transpose, {"transpose_block"}),
    "reversed axes": ((9, 11, 13), np.transpose, {"transpose_block", "list_offsets"}),
    "few columns": ((3, 1001), np.transpose, {"copy_runs", "list_offsets"}),
}


@pytest.mark.parametrize("dtype", ["uint8", "uint16", "float32"])
@pytest.mark.parametrize("name", STRATEGIES)
def test_each_strategy_is_reached_and_stays_within_its_arrays(name, dtype, kernels_used):
    shape, view, expected_kernels = STRATEGIES[name]
    source = view(guarded(shape, dtype))
    sink = Guarded(source.shape, source.dtype)
    vector.run_plan(copy, source, sink.array)
    # VBMI shuffles 64 bytes at once, which also suits rows that are longer or further apart.
    shuffles_more = uk.host_cpu().has("avx512vbmi") and "shuffle_bytes" in kernels_used
    assert kernels_used == expected_kernels or shuffles_more
    assert_same(sink.array, source)
    assert not sink.was_written_around()


def test_a_shuffle_stores_nothing_beyond_the_last_row(kernels_used):
    for length in range(2, 40):
        source, sink = guarded((5 * length - 4,), "uint8")[::5], Guarded((length,), np.dtype("u1"))
        vector.run_plan(copy, source, sink.array)
        assert_same(sink.array, source)
        assert not sink.was_written_around()
    assert "shuffle_bytes" in kernels_used


@pytest.mark.parametrize(("dtype", "threads"), [("uint8", 1), ("uint16", 1), ("float64", 3)])
def test_a_copy_between_any_layouts_writes_only_the_sink(dtype, threads):
    random = np.random.default_rng(threads)
    for trial in range(60):
        shape = random.choice([1, 2, 3, 5, 12, 17, 33, 70, 300], random.integers(1, 5))
        if shape.prod() > 200_000:
            continue
        values = random.integers(1, 250, shape).astype(dtype)
        source, sink = (shuffled_in_memory(random, values) for _ in range(2))
        sink.base[...] = 0
        vector.run_plan(copy, source, sink, threads=threads)
        assert_same(sink, values, trial)
        assert np.count_nonzero(sink.base) == values.size


@pytest.mark.parametrize("shape", [(2, 50), (5, 3), (37, 41)])
def test_unpacking_transposes(shape):
    def plan(planner, buffer, out):
        packer = planner.packer(out, buffer.strides[0], unpacks=True)
        packer.copy(buffer.address, out.address, out.shape[0])

    buffer, out = guarded(shape, "float32"), Guarded(shape[::-1], np.dtype("float32"))
    vector.run_plan(plan, buffer, out.array.T)
    assert_same(out.array.T, buffer)
    assert not out.was_written_around()


@pytest.mark.parametrize(
    ("shape", "order"),
    [
        ((3, 10**9), (1, 0)),
        ((10**9, 3), (1, 0)),
        ((2**15, 2**15), (1, 0)),
        ((999,) * 4, (3, 1, 0, 2)),
    ],
)
def test_a_threads_buffers_are_small_whatever_the_input(shape, order):
    traced = launch.Launch(threads=1)
    planner, x = vector.Planner(traced, AVX2), vector.Strided.packed(0, shape, "float32")
    x = x.with_axes(order)
    out = vector.Strided.packed(0, x.shape, "float32")
    planner.copy(x, out)
    planner.elementwise(vector.Formula(vector.maximum), [x, x], [out])
    assert 0 < traced.workspace_bytes < 200_000


def test_a_copy_does_not_convert():
    with pytest.raises(TypeError, match="one shape and dtype; given float64 with 1 axes and int8"):
        vector.run_plan(copy, np.ones(9), np.ones(9, np.int8))


def test_contiguous_copies_only_what_it_must():
    seen = []

    def plan(planner, x, out):
        dense = planner.contiguous(x, 2)
        seen.append((dense.address is x.address, dense.strides))
        planner.copy(dense, out)

    values = guarded((3, 5, 5), "float32")
    for x in values[::2], np.broadcast_to(values[0].T, (2, 5, 5)):
        out = np.zeros(x.shape, x.dtype)
        vector.run_plan(plan, x, out)
        assert_same(out, x)
    assert seen == [(True, (200, 20, 4)), (False, (0, 20, 4))]


@vector.routine
def count_visits(visits, tallest):
    for row in vector.loop(visits.shape[0]):
        for column in vector.loop(visits.shape[1]):
            visits[row, column] += 1
            tallest[row, column] = visits.shape[0]


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("block", [[None, None], [4, None], [3, 7]], ids=str)
def test_a_partition_visits_every_place_once(block, threads):
    def plan(planner, *arrays):
        for parts in planner.partition(arrays, block, shared=True):
            count_visits(planner, *parts)

    for shape in itertools.product([1, 2, 13], [0, 1, 5, 30], [1, 50]):
        visits, tallest = np.zeros(shape, np.int64), np.zeros(shape, np.int64)
        vector.run_plan(plan, visits, tallest, threads=threads)
        assert (visits == 1).all(), shape
        assert (tallest <= (block[0] or math.inf)).all(), shape


@pytest.mark.slow
@pytest.mark.parametrize("target", [AVX512, NEON], ids=lambda target: target.name)
def test_every_strategy_compiles_for_other_targets(target):
    traced = launch.Launch()
    for (shape, view, _), dtype in itertools.product(STRATEGIES.values(), ["u1", "u2", "f4", "f8"]):
        source = view(np.zeros(shape, dtype))
        sink = np.zeros(source.shape, dtype)
        copy(vector.Planner(traced, target), vector.Strided.of(source), vector.Strided.of(sink))
    assert len(traced.programs()) > len(STRATEGIES)
    assert all(program.assembly() for program in traced.programs())


@pytest.mark.slow
@pytest.mark.skipif(not AVX2.runs_on(uk.host_cpu()), reason="needs AVX2")
@pytest.mark.parametrize("width", [16, 64])
@pytest.mark.parametrize("dtype", ["uint8", "uint16", "float32", "float64"])
def test_every_strategy_at_the_widths_of_other_targets(dtype, width):
    target = vector.Target("other", AVX2.arch, AVX2.features, width, 32)
    transposed = [((301, rows), np.transpose, None) for rows in (5, 8, 12, 17)]
    for shape, view, _ in [*STRATEGIES.values(), *transposed]:
        source = view(guarded(shape, dtype))
        sink = Guarded(source.shape, source.dtype)
        vector.run_plan(copy, source, sink.array, target=target)
        assert_same(sink.array, source, shape)
        assert not sink.was_written_around()
