"""The generated interpreter of tapes. A tape's slots are a frame of int64 words.

Each instruction is a row of words:

arithmetic, guards:  op, slot, a, b
CALL:                op, bytes, function, data, addresses, dims, the operands of all three lists
REPEAT:              the fields of `Repeat`, then the instructions inside
BRANCH:              op, bytes, condition; if that is 0, so many bytes are skipped
SELECT:              op, bytes, condition, a, b, slot
READ:                op, bytes, address, slot
STEP:                op, bytes, first slot, slot, then instructions whose frame starts at that first
                     slot; `slot` gets 1 if their guards held, and else 0

A guard that fails ends the walk, from inside any loop and on any thread.
"""

import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Generic, NamedTuple, TypeVar

from ukernel.codegen.control import Variable, as_long_as, counting, give_back, when
from ukernel.codegen.ir import Function, typed
from ukernel.codegen.memory import Pointer, choose, pointer_parameters, stack, word
from ukernel.codegen.targets import Target
from ukernel.codegen.values import Vec, where
from ukernel.core.sizes.nodes import Op

#: A field of an instruction or a record: an int where it is written, a `Vec` where it is read.
Field = TypeVar("Field")

MAX_SLOTS = 1 << 15  # a worker has such a frame on its stack
MAX_OPERANDS = 512  # of one call
#: What the pool returns for a loop: that it ran nothing, that it ran all, or that a guard failed.
NOT_SHARED, SHARED, FAILED = range(3)
_CALL_HEAD = 6  # words before a call's operands


def _quotient(a: Vec, b: Vec) -> Vec:
    """Python's `//`. The divisor may be 0, among the sizes of a loop that never runs."""
    result = Variable(a)
    with when(b != 1):  # which it often is, for work that is too short to share
        result.value = a // b
    return result.value


_ARITHMETIC: dict[Op, Callable[[Vec, Vec], Vec]] = {
    Op.ADD: operator.add,
    Op.SUBTRACT: operator.sub,
    Op.MULTIPLY: operator.mul,
    Op.DIVIDE: _quotient,
    Op.MIN: lambda a, b: where(a < b, a, b),
    Op.MAX: lambda a, b: where(a < b, b, a),
    Op.LESS: lambda a, b: where(a < b, word(a.fn, 1), 0),
    Op.EQUAL: lambda a, b: where(a == b, word(a.fn, 1), 0),
}
_MAY_OVERFLOW = {Op.ADD: "sadd", Op.SUBTRACT: "ssub", Op.MULTIPLY: "smul"}
_GUARDS: dict[Op, Callable[[Vec, Vec], Vec]] = {
    Op.REQUIRE_EQUAL: operator.eq,
    Op.REQUIRE_UNEQUAL: operator.ne,
    Op.REQUIRE_LESS: operator.lt,
    Op.REQUIRE_AT_MOST: operator.le,
}
#: Their second word is their length in bytes.
_LONG_INSTRUCTIONS = (Op.CALL, Op.REPEAT, Op.BRANCH, Op.SELECT, Op.READ, Op.STEP)


class Repeat(NamedTuple, Generic[Field]):
    """A loop. Up to `helpers` workers may share it, each with a copy of the first `slots`.

    `count` and `helpers` are operands. `share` and `pool` are the addresses from `pool.addresses`.
    """

    op: Field
    bytes: Field
    count: Field  # type: ignore[assignment]
    index_slot: Field
    thread_slot: Field
    slots: Field
    helpers: Field
    share: Field
    pool: Field


def words_at(address: Pointer, names: tuple[str, ...]) -> list[Vec]:
    """A word for each of a named tuple's fields."""
    return [address.word(index) for index in range(len(names))]


def repeat_at(step: Pointer) -> Repeat[Vec]:
    """The fields of the loop at this address."""
    return Repeat(*words_at(step, Repeat._fields))


def operand(frame: Pointer, tagged: Vec) -> Vec:
    """The value of a constant or a slot."""
    value = Variable(tagged >> 1)
    with when((tagged & 1) != 0):
        value.value = frame.word(tagged >> 1)
    return value.value


def functions(target: Target, checks_overflow: bool = False) -> list[Function]:
    """`walk(first instruction, end, frame)`, which returns 0 if a guard fails, and its helper."""
    return [_walk(target, checks_overflow), _call(target)]


def _walk(target: Target, checks_overflow: bool) -> Function:
    fn = Function(target, "walk", "ptr", "ptr", "ptr", returns="i64")
    first, end, frame = pointer_parameters(fn, 3)
    cursor = Variable(first)
    with as_long_as(fn, lambda: cursor.value.number() < end.number()):
        step = cursor.value
        for op in _switch(step.word(0), [*_ARITHMETIC, *_GUARDS, *_LONG_INSTRUCTIONS]):
            if op in _LONG_INSTRUCTIONS:
                cursor.value = _run_long_instruction(op, step, frame)
                continue
            a, b = (operand(frame, step.word(k)) for k in (2, 3))
            if checks_overflow and op in _MAY_OVERFLOW:
                with when(_overflows(op, a, b), rarely=True):
                    give_back(fn, word(fn, 0))
            if op in _ARITHMETIC:
                (frame + step.word(1) * 8).store(_ARITHMETIC[op](a, b))
            else:
                with when(~_GUARDS[op](a, b), rarely=True):
                    give_back(fn, word(fn, 0))
            cursor.value = step + 32
    give_back(fn, word(fn, 1))
    return fn


def _overflows(op: Op, a: Vec, b: Vec) -> Vec:
    pair = a.fn.call("{i64, i1}", f"llvm.{_MAY_OVERFLOW[op]}.with.overflow.i64", a, b)
    return Vec(a.fn, "bool", None, a.fn.emit(f"extractvalue {{i64, i1}} {pair}, 1"))


def _switch(code: Vec, ops: Sequence[Op]) -> Iterator[Op]:
    """Trace the loop's body once for each op, as the cases of a switch."""
    fn = code.fn
    labels, after = {op: fn.label() for op in ops}, fn.label()
    cases = " ".join(f"i64 {op:d}, label %{label}" for op, label in labels.items())
    fn.write(f"switch {typed(code)}, label %{after} [{cases}]")
    for op, label in labels.items():
        with fn.scope(is_loop=False):
            fn.write(f"{label}:")
            yield op
        fn.write(f"br label %{after}")
    fn.write(f"{after}:")


def _run_long_instruction(op: Op, step: Pointer, frame: Pointer) -> Pointer:
    """Returns the instruction to run next."""
    following = step + step.word(1)
    if op is Op.CALL:
        step.fn.call("void", "call_step", step, frame)
        return following
    if op is Op.STEP:
        passed = _walked("walk", step + 32, following, frame + step.word(2) * 8)
        (frame + step.word(3) * 8).store(passed)
        return following
    first = operand(frame, step.word(2))
    if op is Op.BRANCH:
        return choose(first != 0, step + 24, following)
    if op is Op.REPEAT:
        _repeat(step, first, frame)
    elif op is Op.SELECT:
        chosen = operand(frame, where(first != 0, step.word(3), step.word(4)))
        (frame + step.word(5) * 8).store(chosen)
    else:
        result = frame + step.word(3) * 8
        result.store(first)  # by way of memory, so that no integer is turned into a pointer
        result.store(result.pointer().word())
    return following


def _repeat(step: Pointer, count: Vec, frame: Pointer) -> None:
    fn, loop = step.fn, repeat_at(step)
    helpers, left = operand(frame, loop.helpers), Variable(count)
    with when((count > 1) & (helpers > 0)):
        share = step.pointer(Repeat._fields.index("share"))
        called = fn.call("i64", share.ref, step, count, helpers, frame, "ptr @walk")
        outcome = Vec(fn, "int64", None, called)
        with when(outcome == FAILED, rarely=True):
            give_back(fn, word(fn, 0))
        left.value = where(outcome == SHARED, 0, count)
    (frame + loop.thread_slot * 8).store(word(fn, 0))
    for index in counting(left.value):
        with when(~run_iteration("walk", step, frame, index), rarely=True):
            give_back(fn, word(fn, 0))


def run_iteration(walk: str, step: Pointer, frame: Pointer, index: Vec) -> Vec:
    """Run the inside of the loop at `step` once, and say whether its guards held.

    `walk` names the interpreter, or points to it.
    """
    loop = repeat_at(step)
    (frame + loop.index_slot * 8).store(index)
    return _walked(walk, step + 8 * len(Repeat._fields), step + loop.bytes, frame) != 0


def _walked(walk: str, first: Pointer, end: Pointer, frame: Pointer) -> Vec:
    return Vec(frame.fn, "int64", None, frame.fn.call("i64", walk, first, end, frame))


def _call(target: Target) -> Function:
    """It is apart from `walk`, so that nested loops do not each have its lists on the stack."""
    fn = Function(target, "call_step", "ptr", "ptr")
    step, frame = pointer_parameters(fn, 2)
    lists, count = stack(fn, 8 * MAX_OPERANDS), (step.word(1) >> 3) - _CALL_HEAD
    for k in counting(count):
        (lists + k * 8).store(operand(frame, step.word(k + _CALL_HEAD)))
    callee = lists + count * 8  # by way of memory, so that no integer is turned into a pointer
    callee.store(operand(frame, step.word(2)))
    (callee + 8).store(operand(frame, step.word(3)))
    dims = lists + step.word(4) * 8
    steps = dims + step.word(5) * 8
    fn.call("void", callee.pointer(0).ref, lists, dims, steps, callee.pointer(1))
    return fn
