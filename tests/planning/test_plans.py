"""Sizes, the tapes that they leave, and the pool that shares a plan's loops."""

import ctypes
import gc
import operator
import random
import threading

import numpy as np
import pytest
from helpers import needs_simd, python

import ukernel as uk
from ukernel.core.sizes import least, most
from ukernel.core.sizes.proxies import variable
from ukernel.core.sizes.tape import Tape
from ukernel.planning.launch import Launch, run_once
from ukernel.planning.recording import PlanRecording
from ukernel.replay.entry import Entry
from ukernel.runtime.compiler import poisoned_workspaces

pytestmark = needs_simd

_Words = ctypes.POINTER(ctypes.c_int64)
Loop = ctypes.CFUNCTYPE(None, _Words, _Words, _Words, ctypes.c_void_p)


def address_of(loop):
    return ctypes.cast(loop, ctypes.c_void_p).value


def random_function(seed):
    """Arithmetic and branches on two sizes, as an `infer` or a plan has."""

    def function(a, b):
        choose, values = random.Random(seed), [a, b, 3, -2]
        steps = [
            operator.add,
            operator.sub,
            operator.mul,
            least,
            most,
            operator.floordiv,
            operator.mod,
        ]
        tests = [operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge]
        for _ in range(6):
            x, y, step, test = *choose.sample(values, 2), choose.choice(steps), choose.choice(tests)
            branches = choose.random() < 0.3
            if step in steps[-2:] and y == 0:
                y = 7
            values.append(x + 1 if branches and test(x, y) else step(x, y))
        return values[-3:]

    return function


@pytest.mark.parametrize("seed", range(40))
def test_a_tape_gives_what_python_would_or_declines(seed):
    function, seen = random_function(seed), []
    loop = Loop(lambda addresses, dims, steps, data: seen.append(dims[:3]))
    recording, entry = PlanRecording(threads=1), Entry()
    x = recording.array((None, None), np.dtype(float), np.empty((5, 4)))
    recording.new_output((), np.dtype("f4"))
    recording.call(address_of(loop), [], function(*x.shape))
    entry.add(recording.finish(in_place=False, returns_scalars=False, label=None)[0])
    replayed = [s for s in np.ndindex(9, 9) if entry.attempt(np.empty(s)) is not None]
    assert (5, 4) in replayed
    assert seen == [function(*shape) for shape in replayed]


def test_a_size_is_an_int_to_code_that_does_not_know_better():
    size = variable(tape := Tape(), tape.prologue, 0, 12)
    assert isinstance(size, int) and not size.is_pinned
    assert (size / 8, size * 0.5, [0] * size, size.bit_length()) == (1.5, 6, [0] * 12, 4)
    assert size.is_pinned


@pytest.mark.parametrize("threads", [1, 2, 5])
@pytest.mark.parametrize("total", [0, 1, 7, 1000])
def test_shared_blocks_cover_the_work_once_with_memory_for_each_thread(total, threads):
    counts, places = np.zeros(total, np.int64), set()

    @Loop
    def count(addresses, dims, steps, data):
        counts[dims[0] : dims[0] + dims[1]] += 1
        places.add((threading.get_native_id(), addresses[0]))

    def plan(launch, out):
        for first, length in launch.blocks(total, 3, shared=True):
            launch.call(address_of(count), [launch.memory(100)], [first, length])

    run_once(plan, counts, threads=threads)
    assert (counts == 1).all()
    assert len(places) == len(dict(places)) == len({address for _, address in places})


def test_a_loop_index_cannot_be_branched_on():
    def plan(launch, out):
        for index in launch.repeat(5):
            assert index < 3

    with pytest.raises(TypeError, match="has no value while a plan is traced"):
        run_once(plan, np.empty(1))


def test_a_size_times_an_array_is_not_taken_for_a_product_of_integers():
    size = variable(tape := Tape(), tape.prologue, 0, 4)
    assert size * np.array(1.5) == 6
    assert (size * np.array([1, 2])).tolist() == [4, 8]


@pytest.mark.parametrize(("chunks", "expected"), [(1, 1), (3, 3), (1000, 16)])
def test_memory_is_reserved_for_no_more_threads_than_there_are_chunks(
    monkeypatch, chunks, expected
):
    monkeypatch.setattr("ukernel.planning.destination.cpus_in_affinity", lambda: 64)
    launch = Launch(threads=16)
    for _ in launch.repeat(chunks, shared=True):
        launch.memory(4096)
    assert launch.workspace_bytes == expected * 4096


def configured(plan, size):
    op = uk.operator(f"tests.planned{id(plan)}", infer=lambda x: x)(lambda x: x)
    op.register("planned")(lambda problem: uk.Planned(plan))
    with uk.use(threads=2):
        return op.configure(uk.TensorInfo((size,), "uint8"))


def test_loops_that_may_be_shared_nest_and_no_two_threads_have_the_same_memory(scratch_table):
    seen = []

    @Loop
    def note(addresses, dims, steps, data):
        seen.append((threading.get_native_id(), addresses[0], *dims[:2]))

    def plan(launch, x, out):
        for i in launch.repeat(6, shared=x.size > 1):
            for j in launch.repeat(7, shared=True):
                launch.call(note, [launch.memory(64)], [i, j])

    kernel = configured(plan, None)
    assert kernel.execution.coverage.tapes == 1
    for size in (1, 2):
        seen.clear()
        kernel.run(np.empty(size, np.uint8))
        assert sorted(each[2:] for each in seen) == list(np.ndindex(6, 7))
        places = {each[:2] for each in seen}
        assert len(places) == len(dict(places)) == len({address for _, address in places})


def test_a_run_has_memory_only_for_the_side_that_it_takes(scratch_table):
    def plan(launch, x, out):
        for is_long in launch.cases(x.size > 100):
            launch.memory(x.size * 2**50 if is_long else 64)

    kernel = configured(plan, None)
    kernel.run(np.empty(100, np.uint8))
    with pytest.raises(MemoryError):
        kernel.run(np.empty(101, np.uint8))


@pytest.mark.parametrize("is_on_the_fast_path", [True, False])
def test_a_poisoned_workspace_is_nan_before_every_run(scratch_table, is_on_the_fast_path):
    seen = []

    @Loop
    def read_and_clear(addresses, dims, steps, data):
        workspace = np.ctypeslib.as_array((ctypes.c_float * 1000).from_address(addresses[0]))
        seen.append(np.isnan(workspace).all())
        workspace[:] = 0

    def plan(launch, *arrays):
        launch.call(read_and_clear, [launch.memory(4000)])

    x, kernel = np.empty(1, np.uint8), configured(plan, 1)
    with poisoned_workspaces():
        for _ in range(3):
            kernel.run(x) if is_on_the_fast_path else run_once(plan, x)
    assert seen == [True] * 3


def test_a_call_takes_and_keeps_what_a_native_loop_does(scratch_table):
    seen = []

    def plan(launch, x, out):
        loop = Loop(lambda *given: seen.append(ctypes.string_at(given[3], 2)))
        launch.call(loop, [], data=ctypes.create_string_buffer(b"ok"))

    kernel = configured(plan, 1)
    gc.collect()
    kernel.run(np.empty(1, np.uint8))
    assert seen == [b"ok"]
    for function, error in ("loop", TypeError), (0, ValueError), (None, ValueError):
        with pytest.raises(error, match="address must be"):
            Launch().call(function, [])


def test_a_tape_may_have_more_slots_than_fit_the_stack(scratch_table):
    seen = []
    loop = Loop(lambda addresses, dims, steps, data: seen.append(dims[0]))

    def plan(launch, x, out):
        total = sum(x.size // k for k in range(1, 3000))
        for _ in launch.repeat(2, shared=True):
            launch.call(loop, [], [total])

    configured(plan, None).run(np.empty(5000, np.uint8))
    assert seen == [sum(5000 // k for k in range(1, 3000))] * 2


def test_a_worker_can_call_python_however_small_the_arrays():
    program = """
        import ctypes, time
        import numpy as np, ukernel as uk

        calls = []

        @ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 4)
        def note(*_):
            calls.append(time.sleep(1e-4))

        def plan(launch, x, out):
            for _ in launch.repeat(4, shared=True):
                launch.call(note, [x.address])

        op = uk.operator("tests.calls_back", infer=lambda x: x)(lambda x: x)
        op.register("planned")(lambda problem: uk.Planned(plan))
        with uk.use(threads=2):
            kernel = op.configure(np.empty(2, np.uint8))
        for _ in range(300):
            kernel.run(np.empty(2, np.uint8))
        print(len(calls))
    """
    assert python(program, timeout=30) == "1200"
