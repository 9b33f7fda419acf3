"""Sizes, the tapes that they leave, and the pool that shares a plan's loops."""

import ctypes
import operator
import random
import threading

import numpy as np
import pytest
from helpers import needs_simd

from ukernel.core.sizes import least, most
from ukernel.core.sizes.proxies import variable
from ukernel.core.sizes.tape import Tape
from ukernel.planning.launch import run_once
from ukernel.planning.recording import Recording
from ukernel.replay.entry import Entry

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
    recording, entry = Recording(threads=1), Entry()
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
