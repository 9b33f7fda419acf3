"""The generated interpreter of tapes. Its slots are a frame of int64 words.

arithmetic, guards:  op, slot, a, b
CALL:                op, bytes, function, data, addresses, dims, the operands of all three lists
REPEAT:              op, bytes, count, index slot, the instructions inside
SHARE:               the fields of `Share`, then the instructions inside
READ:                op, bytes, address, slot
"""

from typing import Any, NamedTuple

from ukernel.codegen.control import Variable, as_long_as, counting, give_back, when
from ukernel.codegen.ir import Function
from ukernel.codegen.memory import Pointer, pointer_parameters, stack, word
from ukernel.codegen.targets import Target
from ukernel.codegen.values import Vec, where
from ukernel.core.sizes import Op

MAX_SLOTS = 2048
MAX_OPERANDS = 512  # of one call


class Share(NamedTuple):
    """A loop for the pool. `slots` are those that a worker copies before it starts."""

    op: Any
    bytes: Any
    count: Any
    index_slot: Any
    thread_slot: Any
    slots: Any
    helpers: Any
    function: Any
    pool: Any


def fields(record: Any, words: Pointer) -> Any:
    """A named tuple of the words at an address."""
    return record._make(words.word(index) for index in range(len(record._fields)))


def operand(frame: Pointer, tagged: Vec) -> Vec:
    """The value of a constant or a slot."""
    is_slot = tagged & 1 != 0
    return where(is_slot, frame.word(where(is_slot, tagged >> 1, 0)), tagged >> 1)


def walk(target: Target) -> Function:
    """`walk(first instruction, end, frame)`, which returns 0 if a guard fails."""
    fn = Function(target, "walk", "ptr", "ptr", "ptr", returns="i64")
    first, end, frame = pointer_parameters(fn, 3)
    lists, cursor = stack(fn, 8 * MAX_OPERANDS), Variable(first)
    with as_long_as(fn, lambda: cursor.value.number() < end.number()):
        step = cursor.value
        op, a = step.word(0), operand(frame, step.word(2))
        with when(op < Op.CALL):
            _compute(op, a, operand(frame, step.word(3)), frame + step.word(1) * 8)
            cursor.value = step + 32
        with when(op >= Op.CALL):
            cursor.value = following = step + step.word(1)
            with when(op == Op.CALL):
                _call(step, frame, lists)
            with when(op == Op.REPEAT):
                for turn in counting(a):
                    (frame + step.word(3) * 8).store(turn)
                    fn.call("i64", "walk", step + 32, following, frame)
            with when(op == Op.SHARE):
                share = step.pointer(Share._fields.index("function"))
                fn.call("void", share.ref, step, a, frame, "ptr @walk")
            with when(op == Op.READ):
                lists.store(a)  # by way of memory, so that no integer is turned into a pointer
                (frame + step.word(3) * 8).store(lists.pointer().word())
    give_back(fn, word(fn, 1))
    return fn


def _compute(op: Vec, a: Vec, b: Vec, result: Pointer) -> None:
    fn = op.fn
    with when(op < Op.DIVIDE):
        extreme = where((a < b) == (op == Op.LEAST), a, b)
        linear = where(op == Op.ADD, a + b, where(op == Op.SUBTRACT, a - b, a * b))
        result.store(where(op < Op.LEAST, linear, extreme))
    with when(op == Op.DIVIDE):
        result.store(a // b)  # b may be 0, among the sizes of a loop that never runs
    with when(op > Op.DIVIDE):
        as_equal = (a == b) == (op == Op.REQUIRE_EQUAL)
        in_order = (a < b) | ((a == b) & (op == Op.REQUIRE_AT_MOST))
        with when(~where(op < Op.REQUIRE_LESS, as_equal, in_order)):
            give_back(fn, word(fn, 0))


def _call(step: Pointer, frame: Pointer, lists: Pointer) -> None:
    count = (step.word(1) >> 3) - 6
    for k in counting(count):
        (lists + k * 8).store(operand(frame, step.word(k + 6)))
    callee = lists + count * 8  # by way of memory, so that no integer is turned into a pointer
    callee.store(operand(frame, step.word(2)))
    (callee + 8).store(operand(frame, step.word(3)))
    dims = lists + step.word(4) * 8
    steps = dims + step.word(5) * 8
    step.fn.call("void", callee.pointer(0).ref, lists, dims, steps, callee.pointer(1))
