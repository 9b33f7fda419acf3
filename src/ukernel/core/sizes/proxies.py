"""`Size` and `OpenBool`: the proxies for ints and bools, whose operators build a tape's nodes."""

import math
import operator
from collections.abc import Callable, Iterable
from numbers import Integral, Real
from typing import TYPE_CHECKING, Any, Self, TypeAlias, TypeVar, cast

from ukernel.core.sizes.nodes import Op, Section, SizeNode, key_of
from ukernel.core.sizes.tape import Tape

#: An int, or a `Size` that stands for one.
Int: TypeAlias = int
#: A bool, or an `OpenBool` that stands for one.
Bool: TypeAlias = bool

_Value = TypeVar("_Value")

_WORD_LIMIT = 1 << 61  # an operand is a tagged 64-bit word
_MAX_VALUES_TRIED = 64  # when code needs the exact value of an open size

_FUNCTIONS: dict[Op, Callable[..., int]] = {
    Op.ADD: operator.add,
    Op.SUBTRACT: operator.sub,
    Op.MULTIPLY: operator.mul,
    Op.MIN: min,
    Op.MAX: max,
    Op.LESS: operator.lt,
    Op.EQUAL: operator.eq,
    Op.DIVIDE: operator.floordiv,
    Op.SELECT: lambda condition, a, b: a if condition else b,
    Op.LAZY_SELECT: lambda condition, a, b: a if condition else b,
}
# The right operand that changes nothing.
_NEUTRAL = {Op.ADD: 0, Op.SUBTRACT: 0, Op.MULTIPLY: 1, Op.DIVIDE: 1}
_COMMUTATIVE = frozenset({Op.ADD, Op.MULTIPLY, Op.MIN, Op.MAX})


def negated(condition: Bool) -> Bool:
    """`not condition`, which stays open if the condition is."""
    given = as_condition(condition)
    if not isinstance(given, Size):
        return not given
    if given.op is Op.SUBTRACT:
        return cast("Bool", given.operands[1])
    return cast("Bool", node_for(OpenBool, Op.SUBTRACT, 1, given))


def known(size: Int) -> int | None:
    """The value of a size that can have only one here; else `None`. It pins a concrete size."""
    size = plain(size)
    if not isinstance(size, Size):
        return size
    if size.value is not None and size.tape.follows_values:
        return int(size)
    return _only_value(size)


def _only_value(size: "Size") -> int | None:
    if size.tape.ranges is None:
        return None
    low, high = size.tape.ranges.interval(size)
    return int(low) if low == high else None


def concrete(value: _Value) -> _Value:
    """The int or bool that a proxy stands for, which pins it. Any other value is returned as is."""
    if not isinstance(value, Size):
        return value
    return cast("_Value", bool(value) if type(value) is OpenBool else int(cast("Int", value)))


def proved(condition: Bool) -> bool | None:
    """The truth of a condition, or `None` if it is not known until the run."""
    given = as_condition(condition)
    if not isinstance(given, Size):
        return given
    if (value := _only_value(given)) is not None:
        return bool(value)
    if given.value is not None and given.tape.follows_values:
        given.tape.assume(given, bool(given.value))
        return bool(given.value)
    return None


def changes_in_a_run(value: Int) -> bool:
    """Whether a size depends on a loop's index, an address, or a word read from memory."""
    return isinstance(value, Size) and value.changes_in_a_run


def as_condition(value: Int) -> Bool:
    """A truth value as a bool or an `OpenBool`."""
    value = plain(value)
    if type(value) is OpenBool:
        return cast("Bool", value)
    return value != 0 if isinstance(value, Size) else bool(value)


def plain(value: Int) -> Int:
    """An int in place of a size that can be nothing else."""
    if not isinstance(value, Size) or value.value is None:
        return value
    return value.value if value.is_pinned or value.tape.is_closed else value


def variable(tape: Tape, section: Section, slot: int, value: int | None = None) -> Int:
    """The size that someone else stores in this slot before the section runs."""
    size = Size(tape, section, value)
    tape.define(size, slot, section)
    return size


def _pinning(function: Callable[..., object], reflected: bool = False) -> Callable[..., Any]:
    if reflected:
        return lambda self, other: function(other, int(self))
    return lambda self, *others: function(int(self), *others)


if TYPE_CHECKING:

    class _Proxy(SizeNode, int):  # type: ignore[misc]
        """To a type checker, as to `isinstance`, a size is an int."""

        def __new__(cls, *arguments: object) -> Self: ...

else:
    _Proxy = SizeNode


class Size(_Proxy):
    """An integer that may be another at the next call.

    `+ - * // %`, `least`, `most` and `select` give sizes. Any other use but a comparison, such as
    `int`, `hash` or arithmetic with a float, pins the size to one value.
    """

    __slots__ = ("tape",)

    def __init__(
        self,
        tape: Tape,
        section: Section,
        value: int | None,
        op: Op | None = None,
        operands: tuple[Int, ...] = (),
    ) -> None:
        SizeNode.__init__(self, section, value, op, operands)
        self.tape = tape

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """Code that asks `isinstance(size, int)` must do what it does for an int."""
        return int

    def __index__(self) -> int:
        if not isinstance(value := plain(self), Size):
            return value
        tape = self.tape
        if tape.ranges is None:
            value = _value_of(self)
            tape.require(Op.REQUIRE_EQUAL, self, value)
            self.is_pinned = True
            return value
        value = _pinned(self)
        if not tape.is_in_a_branch:
            self.value, self.is_pinned = value, True
        return value

    def __add__(self, other: Int) -> Int:
        return computed(Op.ADD, self, other)

    def __radd__(self, other: Int) -> Int:
        return computed(Op.ADD, other, self)

    def __sub__(self, other: Int) -> Int:
        return computed(Op.SUBTRACT, self, other)

    def __rsub__(self, other: Int) -> Int:
        return computed(Op.SUBTRACT, other, self)

    def __mul__(self, other: Int) -> Int:
        return computed(Op.MULTIPLY, self, other)

    def __rmul__(self, other: Int) -> Int:
        return computed(Op.MULTIPLY, other, self)

    def __floordiv__(self, other: Int) -> Int:
        return computed(Op.DIVIDE, self, other)

    def __rfloordiv__(self, other: Int) -> Int:
        return computed(Op.DIVIDE, other, self)

    def __mod__(self, other: Int) -> Int:
        return self - self // other * other

    def __rmod__(self, other: Int) -> Int:
        return other - other // self * self

    def __divmod__(self, other: Int) -> tuple[Int, Int]:
        return self // other, self % other

    def __rdivmod__(self, other: Int) -> tuple[Int, Int]:
        return other // self, other % self

    def __neg__(self) -> Int:
        return 0 - self

    def __abs__(self) -> Int:
        return computed(Op.MAX, self, -self)

    def __eq__(self, other: object) -> Bool:
        return not isinstance(other, str | tuple | None) and _compared(Op.EQUAL, self, other)

    def __ne__(self, other: object) -> Bool:
        return _opposite(self == other)

    def __lt__(self, other: float) -> Bool:
        return _compared(Op.LESS, self, other)

    def __gt__(self, other: float) -> Bool:
        return _compared(Op.LESS, other, self)

    def __le__(self, other: float) -> Bool:
        return _opposite(_compared(Op.LESS, other, self))

    def __ge__(self, other: float) -> Bool:
        return _opposite(_compared(Op.LESS, self, other))

    def __bool__(self) -> bool:
        return bool(self != 0)

    def __getattr__(self, name: str) -> object:
        if name.startswith("_") or not hasattr(int, name):
            raise AttributeError(name)
        return getattr(int(self), name)

    def __format__(self, spec: str) -> str:
        if self.value is not None:
            return format(concrete(self), spec)
        if self.tape.path and not self.changes_in_a_run:
            self.tape.path.note_formatting()
        return "?"

    def __repr__(self) -> str:
        return format(self)

    __hash__, __pow__, __rpow__ = _pinning(hash), _pinning(pow), _pinning(pow, True)
    __truediv__, __rtruediv__ = _pinning(operator.truediv), _pinning(operator.truediv, True)
    __lshift__, __rlshift__ = _pinning(operator.lshift), _pinning(operator.lshift, True)
    __rshift__, __rrshift__ = _pinning(operator.rshift), _pinning(operator.rshift, True)
    __and__, __rand__ = _pinning(operator.and_), _pinning(operator.and_, True)
    __or__, __ror__ = _pinning(operator.or_), _pinning(operator.or_, True)
    __xor__, __rxor__ = _pinning(operator.xor), _pinning(operator.xor, True)


class OpenBool(Size):
    """The truth of a comparison that is not known until the run. As a number it is 1 or 0.

    `&` and `|` join two. `bool` of one makes the tape serve only one side of it.
    """

    __slots__ = ()

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return bool

    def __bool__(self) -> bool:
        condition, tape = cast("Bool", self), self.tape
        holds = proved(condition)
        if holds is None and self.op is Op.SUBTRACT:
            holds = not negated(condition)
        elif holds is None:
            can_decide = tape.path and not (self.changes_in_a_run or tape.is_closed)
            holds = tape.path.decide() if tape.path and can_decide else bool(_value_of(self))
            tape.assume(self, holds)
        if not (tape.is_in_a_branch or self.changes_in_a_run):
            self.value, self.is_pinned = holds, True
        return holds

    def __index__(self) -> int:
        return int(bool(self))

    def __and__(self, other: Int) -> Int:
        return _joined(Op.MIN, self, other)

    def __or__(self, other: Int) -> Int:
        return _joined(Op.MAX, self, other)

    __rand__, __ror__ = __and__, __or__


def _value_of(size: Size) -> int:
    if size.value is None:
        raise TypeError(
            "an address, or a size that changes inside a loop, has no value while a plan is "
            "traced; use least(), most(), select() or planner.cases() in place of an if"
        )
    return size.value


def _pinned(size: Size) -> int:
    """The value of an open size. If it can have a few, each of them gets a path."""
    tape = size.tape
    assert tape.ranges is not None
    low, high = tape.ranges.interval(size)
    if low == high:
        return int(low)
    if tape.path is None or size.changes_in_a_run:
        value = _value_of(size)
        bool(size == value)  # for its guard
        return value
    if low > -_WORD_LIMIT and high < low + _MAX_VALUES_TRIED:
        return next((n for n in range(int(low), int(high)) if size <= n), int(high))
    raise tape.path.pinned()


def node_for(kind: type[Size], op: Op, *operands: Int) -> Int:
    """The one node for this operation. At least one operand is a node."""
    nodes = _nodes_among(operands)
    tape, section = nodes[0].tape, nodes[0].section
    for other in nodes[1:]:
        if other.section.depth > section.depth:
            section = other.section
    key = (kind is Size, op, *map(key_of, operands))
    if (node := tape.nodes.get(key)) is None:
        values = [x.value if isinstance(x, Size) else x for x in operands]
        has_no_value = None in values or (op is Op.DIVIDE and values[1] == 0)
        value = None if has_no_value else _FUNCTIONS[op](*values)
        node = tape.nodes[key] = kind(tape, section, value, op, operands)
    return cast("Int", node)


def _nodes_among(operands: Iterable[object]) -> list[Size]:
    return [x for x in operands if isinstance(x, Size)]


def _on_the_tape(a: Int, b: Int) -> tuple[Int, Int, bool]:
    """Two operands as nodes and ints, if a tape can hold them. If not, no node is left in them."""
    a, b = plain(a), plain(b)
    if isinstance(a, Size) == isinstance(b, Size):
        return a, b, isinstance(a, Size)
    other = b if isinstance(a, Size) else a
    if not (isinstance(other, (int, Integral)) and abs(int(other)) < _WORD_LIMIT):
        return concrete(a), concrete(b), False
    return (a, int(b), True) if other is b else (int(a), b, True)


def computed(op: Op, a: Int, b: Int) -> Int:
    """The result of an arithmetic operation: a size, unless it can be worked out now."""
    if type(a) is int and type(b) is int:
        return _FUNCTIONS[op](a, b)
    if op is Op.DIVIDE and type(b) is Size and b.value is not None:
        is_concrete = b.tape.ranges is None
        if is_concrete and b == 0:  # the comparison leaves a guard, so no replay divides by zero
            raise ZeroDivisionError("integer division by zero")
    a, b, is_recorded = _on_the_tape(a, b)
    if not is_recorded:
        return _FUNCTIONS[op](a, b)
    if op in (Op.MIN, Op.MAX) and key_of(a) == key_of(b):
        return a
    if op in _COMMUTATIVE and (type(a) is int or (type(b) is not int and key_of(a) < key_of(b))):
        a, b = b, a
    if type(b) is int:
        if b == _NEUTRAL.get(op):
            return a
        if b == 0 and op is Op.MULTIPLY:
            return 0
        if b == 0 and op is Op.DIVIDE:
            raise ZeroDivisionError("integer division by zero")
    return node_for(Size, op, a, b)


def _joined(op: Op, condition: OpenBool, other: Int) -> Int:
    """`&` is the minimum of two conditions, and `|` their maximum."""
    a, b = as_condition(condition), as_condition(other)
    if isinstance(a, Size) and isinstance(b, Size):
        return node_for(OpenBool, op, a, b)
    fixed, rest = (b, a) if isinstance(a, Size) else (a, b)
    return rest if fixed == (op is Op.MIN) else fixed


def _opposite(result: Bool) -> Bool:
    """The negation of a comparison's result, which is an array if an operand was."""
    return negated(result) if isinstance(result, bool) else result ^ True


def _compared(op: Op, a: object, b: object) -> Bool:
    """a < b or a == b. A float, or a huge int, is compared without pinning the size."""
    if not (type(a) in (int, Size) and type(b) in (int, Size)) or _is_huge(a) or _is_huge(b):
        number = b if isinstance(a, Size) else a
        if isinstance(number, Real) and not isinstance(number, Size):
            is_in_range = -_WORD_LIMIT < cast("float", number) < _WORD_LIMIT
            if not is_in_range:  # so every size compares with it as 0 does
                return _FUNCTIONS[op](*(x if x is number else 0 for x in (a, b))) == 1
            if op is Op.EQUAL and number != math.floor(number):
                return False
            a, b = (a, math.ceil(number)) if number is b else (math.floor(number), b)
    left, right, is_recorded = _on_the_tape(cast("Int", a), cast("Int", b))
    if not is_recorded:
        return cast("Bool", _FUNCTIONS[op](left, right))
    if key_of(left) == key_of(right):
        return op is Op.EQUAL
    tape = cast("Size", left if isinstance(left, Size) else right).tape
    if tape.ranges is None and not (changes_in_a_run(left) or changes_in_a_run(right)):
        return _guarded(op, left, right)
    condition = cast("Bool", node_for(OpenBool, op, left, right))
    # What is proved inside a branch must not outlive it as a plain bool.
    holds = None if tape.is_in_a_branch else proved(condition)
    return condition if holds is None else holds


def _is_huge(value: object) -> bool:
    return type(value) is int and abs(value) >= _WORD_LIMIT


def _guarded(op: Op, a: Int, b: Int) -> bool:
    """Compare concrete sizes, and leave a guard that the outcome is the same."""
    sizes = _nodes_among((a, b))
    tape = sizes[0].tape
    holds = bool(_FUNCTIONS[op](*[x.value if isinstance(x, Size) else x for x in (a, b)]))
    if op is Op.LESS:
        tape.require(*((Op.REQUIRE_LESS, a, b) if holds else (Op.REQUIRE_AT_MOST, b, a)))
        return holds
    tape.require(Op.REQUIRE_EQUAL if holds else Op.REQUIRE_UNEQUAL, a, b)
    if holds and len(sizes) == 1:
        sizes[0].is_pinned = True
    elif holds and not tape.is_in_a_branch:  # either now stands for both, which saves guards
        older, newer = sorted(sizes, key=key_of)
        newer.number, newer.op, newer.operands = older.number, older.op, older.operands
    return holds
