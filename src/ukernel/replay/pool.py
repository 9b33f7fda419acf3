"""The pool of native threads that shares the iterations of a plan's loops.

A worker is a bare thread with no Python state. Between jobs it spins for some tens of
microseconds, so that the next layer of a model finds it awake, and then sleeps on a lock.

One job has the pool at a time; a caller that finds it taken works alone. Each thread starts on its
own range of iterations, which keeps its data in its own cache from call to call, and then takes
what is left of the others'. The caller withdraws an offer that no worker has taken up, so a worker
that is slow to wake, or has no core, costs next to nothing. One that loses its core in the middle
of an iteration does hold the caller up, and the pool is then left alone for a while.

The workers end before a fork, and start again with the next job.
"""

import ctypes
import enum
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ukernel.codegen.alignment import aligned
from ukernel.codegen.control import Variable, as_long_as, counting, give_back, when
from ukernel.codegen.ir import Function, typed
from ukernel.codegen.memory import Index, Pointer, pointer_parameters, stack, word
from ukernel.codegen.operations import at_most
from ukernel.codegen.targets import Target
from ukernel.codegen.values import Vec
from ukernel.process.lock import at_fork, built_once
from ukernel.process.threads import MAX_THREADS, STACK_BYTES, wait_until_gone
from ukernel.replay import python
from ukernel.replay.walker import (
    FAILED,
    MAX_SLOTS,
    NOT_SHARED,
    SHARED,
    Repeat,
    repeat_at,
    run_iteration,
)

_SPINS = 2048  # each takes 10 to 40 ns, by CPU
_SPINS_PER_YIELD = 64
_REST_PER_DELAY = 16  # so that on a busy machine, such delays take a small share of the time
_SEAT_BYTES = 256

# Offsets in a thread's seat. Its range of iterations has a cache line to themselves.
_STATE, _LOCK, _NUMBER, _POOL, _SYSTEMS_NUMBER = 0, 8, 16, 24, 32
_NEXT_INDEX, _END_INDEX = 128, 136
# Offsets in the pool, whose seats follow. Seat 0 is the caller's.
_TAKEN, _WORKERS, _RESTS_UNTIL = 0, 8, 16
_STEP, _FRAME, _WALK, _MODE, _THREADS, _OUTCOME = 64, 72, 80, 88, 96, 104


class _State(enum.IntEnum):
    IDLE, ASLEEP, OFFERED, WORKING, AWAITED, DISMISSED = range(6)


class _Machine(NamedTuple):
    """An architecture's instructions to wait, and to save and load the floating-point mode."""

    pause: Callable[[Function], object]
    save_mode: Callable[[Pointer], object]
    load_mode: Callable[[Pointer], object]


_MACHINES = {
    "x86_64": _Machine(
        lambda fn: fn.call("void", "llvm.x86.sse2.pause"),
        lambda at: at.fn.call("void", "llvm.x86.sse.stmxcsr", at),
        lambda at: at.fn.call("void", "llvm.x86.sse.ldmxcsr", at),
    ),
    "aarch64": _Machine(
        lambda fn: fn.call("void", "llvm.aarch64.isb", "i32 15"),
        lambda at: at.store(_word(at.fn, at.fn.call("i64", "llvm.aarch64.get.fpcr"))),
        lambda at: at.fn.call("void", "llvm.aarch64.set.fpcr", at.word()),
    ),
}


def functions(target: Target) -> list[Function]:
    """The pool's code."""
    return [part(target) for part in (_share, _worker, _run_iterations, _dismiss)]


@built_once
def addresses() -> tuple[int, int]:
    """Those of the function `share(step, count, helpers, frame, walk)`, and of the pool."""
    memory = aligned((MAX_THREADS + 1, _SEAT_BYTES), np.dtype(np.uint8), _SEAT_BYTES)
    memory.fill(0)
    program = python.program(*functions(python.baseline()))
    python.keep_for_ever(memory)
    dismiss = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p)(program.address("dismiss"))

    def end_the_workers() -> None:
        seats = memory[2 : 2 + dismiss(memory.ctypes.data)]
        wait_until_gone(seats.view(np.uint32)[:, _SYSTEMS_NUMBER // 4].tolist())

    at_fork(before=end_the_workers, after_in_child=lambda: memory.fill(0))
    return program.address("share"), memory.ctypes.data


def _share(target: Target) -> Function:
    """It returns `NOT_SHARED`, and runs nothing, if the pool is taken or resting."""
    fn = Function(target, "share", "ptr", "i64", "i64", "ptr", "ptr", returns="i64")
    step, _, _, frame, walk = pointer_parameters(fn, 5)
    count, helpers = _word(fn, "%p1"), _word(fn, "%p2")
    pool = step.pointer(Repeat._fields.index("pool"))
    with when(_now(fn) < (pool + _RESTS_UNTIL).word()):
        give_back(fn, word(fn, NOT_SHARED))
    with when(~_replace(pool + _TAKEN, 0, 1)):
        give_back(fn, word(fn, NOT_SHARED))

    _start_workers(pool, helpers)
    threads = at_most(at_most(helpers, (pool + _WORKERS).word()) + 1, count)
    for offset, value in ((_STEP, step), (_FRAME, frame), (_WALK, walk), (_THREADS, threads)):
        (pool + offset).store(value)
    (pool + _OUTCOME).store(word(fn, SHARED))
    _MACHINES[target.arch].save_mode(pool + _MODE)
    for number in counting(threads):
        for offset, k in ((_NEXT_INDEX, number), (_END_INDEX, number + 1)):
            (_seat(pool, number) + offset).store(_quotient(count * k, threads))
    for number in counting(threads, start=1):
        _wake(_seat(pool, number), _State.OFFERED)
    started = _now(fn)
    fn.call("void", "run_iterations", _seat(pool, 0), pool, frame)
    finished = _now(fn)
    for number in counting(threads, start=1):
        _wait_for(_seat(pool, number), (_seat(pool, 0) + _LOCK).pointer())
    delay = _now(fn) - finished
    with when(delay > (finished - started) * threads):  # longer than working alone
        (pool + _RESTS_UNTIL).store(finished + delay * _REST_PER_DELAY)
    outcome = _read(pool + _OUTCOME)
    _atomic("xchg", pool + _TAKEN, 0)
    give_back(fn, outcome)
    return fn


def _start_workers(pool: Pointer, wanted: Vec) -> None:
    """Start as many more as are wanted. Where the system refuses, the pool stays smaller."""
    fn, started = pool.fn, pool + _WORKERS
    with when(started.word() < wanted, rarely=True):
        gil = fn.call("i32", "PyGILState_Ensure")
        programs_own = _word(fn, fn.call("i64", "PyThread_get_stacksize"))
        fn.call("i32", "PyThread_set_stacksize", word(fn, STACK_BYTES))
        for number in counting(wanted + 1):
            seat = _seat(pool, number)
            with when((seat + _LOCK).word() == 0):
                lock = Pointer(fn, fn.call("ptr", "PyThread_allocate_lock"))
                with when(lock.number() != 0):
                    fn.call("i32", "PyThread_acquire_lock", lock, "i32 1")
                (seat + _LOCK).store(lock)
                (seat + _NUMBER).store(number)
                (seat + _POOL).store(pool)
            have_locks = ((seat + _LOCK).word() != 0) & ((_seat(pool, 0) + _LOCK).word() != 0)
            with when(have_locks & (number == started.word() + 1)):
                ident = fn.call("i32", "PyThread_start_new_thread", "ptr @worker", seat)
                with when(Vec(fn, "int32", None, ident) != -1):
                    started.store(number)
        fn.call("i32", "PyThread_set_stacksize", programs_own)
        fn.call("void", "PyGILState_Release", f"i32 {gil}")


def _wait_for(seat: Pointer, lock: Pointer) -> None:
    """Return once this worker has nothing more to do with the job."""
    with when(~_replace(seat + _STATE, _State.OFFERED, _State.IDLE)):
        _spin_while(seat + _STATE, _State.WORKING, yields=False)
        with when(_replace(seat + _STATE, _State.WORKING, _State.AWAITED)):
            seat.fn.call("i32", "PyThread_acquire_lock", lock, "i32 1")  # it may need this core


def _worker(target: Target) -> Function:
    fn = Function(target, "worker", "ptr")
    (seat,) = pointer_parameters(fn, 1)
    pool, state = (seat + _POOL).pointer(), seat + _STATE
    frame = stack(fn, 8 * MAX_SLOTS)
    number = Vec(fn, "uint32", None, fn.call("i32", "PyThread_get_thread_native_id"))
    (seat + _SYSTEMS_NUMBER).store(number)
    with as_long_as(fn, lambda: _read(state) != _State.DISMISSED):
        _spin_while(state, _State.IDLE, yields=True)
        with when(_replace(state, _State.IDLE, _State.ASLEEP)):
            fn.call("i32", "PyThread_acquire_lock", (seat + _LOCK).pointer(), "i32 1")
        with when(_replace(state, _State.OFFERED, _State.WORKING)):
            _MACHINES[target.arch].load_mode(pool + _MODE)
            # The caller goes on using its own frame, but only slots that each iteration sets.
            for slot in counting(repeat_at((pool + _STEP).pointer()).slots):
                (frame + slot * 8).store((pool + _FRAME).pointer().word(slot))
            fn.call("void", "run_iterations", seat, pool, frame)
            with when(_atomic("xchg", state, _State.IDLE) == _State.AWAITED):
                fn.call("void", "PyThread_release_lock", (_seat(pool, 0) + _LOCK).pointer())
    _atomic("xchg", state, _State.IDLE)
    return fn


def _dismiss(target: Target) -> Function:
    """`dismiss(pool)` waits for any job, ends the workers, and returns how many there were."""
    fn = Function(target, "dismiss", "ptr", returns="i64")
    (pool,) = pointer_parameters(fn, 1)
    with as_long_as(fn, lambda: ~_replace(pool + _TAKEN, 0, 1)):
        fn.call("i32", python.YIELD)
    workers = (pool + _WORKERS).word()
    for number in counting(workers + 1, start=1):
        _wake(_seat(pool, number), _State.DISMISSED)
    for number in counting(workers + 1, start=1):
        state = _seat(pool, number) + _STATE
        with as_long_as(fn, lambda: _read(state) == _State.DISMISSED):  # noqa: B023
            fn.call("i32", python.YIELD)
    (pool + _WORKERS).store(word(fn, 0))
    _atomic("xchg", pool + _TAKEN, 0)
    give_back(fn, workers)
    return fn


def _wake(seat: Pointer, state: _State) -> None:
    with when(_atomic("xchg", seat + _STATE, state) == _State.ASLEEP):
        seat.fn.call("void", "PyThread_release_lock", (seat + _LOCK).pointer())


def _run_iterations(target: Target) -> Function:
    fn = Function(target, "run_iterations", "ptr", "ptr", "ptr")
    seat, pool, frame = pointer_parameters(fn, 3)
    step, walk = (pool + _STEP).pointer(), (pool + _WALK).pointer()
    loop, number, threads = repeat_at(step), (seat + _NUMBER).word(), (pool + _THREADS).word()
    (frame + loop.thread_slot * 8).store(number)
    for k in counting(number + threads, start=number):
        owner = _seat(pool, k - _quotient(k, threads) * threads)
        index = Variable(_atomic("add", owner + _NEXT_INDEX, 1))
        with as_long_as(fn, lambda: index.value < (owner + _END_INDEX).word()):  # noqa: B023
            with when(~run_iteration(walk.ref, step, frame, index.value), rarely=True):
                _atomic("xchg", pool + _OUTCOME, FAILED)
            index.value = _atomic("add", owner + _NEXT_INDEX, 1)
    return fn


def _spin_while(state: Pointer, value: int, yields: bool) -> None:
    """A thread with nothing to do `yields` its core to any that has, such as the next caller."""
    fn, spins = state.fn, Variable(word(state.fn, 0))
    with as_long_as(fn, lambda: (_read(state) == value) & (spins.value < _SPINS)):
        _MACHINES[fn.target.arch].pause(fn)
        spins.value += 1
        if yields:
            with when((spins.value & (_SPINS_PER_YIELD - 1)) == 0):
                fn.call("i32", python.YIELD)


def _now(fn: Function) -> Vec:
    """Ticks at a steady rate that differs between machines, so only ratios mean anything."""
    return _word(fn, fn.call("i64", "llvm.readcyclecounter"))


def _seat(pool: Pointer, number: Index) -> Pointer:
    return pool + (number + 1) * _SEAT_BYTES


def _word(fn: Function, ref: str) -> Vec:
    return Vec(fn, "int64", None, ref)


def _quotient(a: Vec, b: Vec) -> Vec:
    return a.emit(f"udiv {typed(a)}, {b.ref}")


def _read(at: Pointer) -> Vec:
    """A word that another thread may change."""
    return _word(at.fn, at.fn.emit(f"load atomic i64, {typed(at)} acquire, align 8"))


def _atomic(operation: str, at: Pointer, value: int) -> Vec:
    """Change a word, and return what it was."""
    return _word(at.fn, at.fn.emit(f"atomicrmw {operation} {typed(at)}, i64 {value:d} seq_cst"))


def _replace(at: Pointer, old: int, new: int) -> Vec:
    """Change a word if it is `old`, and say whether it was."""
    pair = at.fn.emit(f"cmpxchg {typed(at)}, i64 {old:d}, i64 {new:d} seq_cst seq_cst")
    return Vec(at.fn, "bool", None, at.fn.emit(f"extractvalue {{i64, i1}} {pair}, 1"))
