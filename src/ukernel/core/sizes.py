"""Integers that record what is done with them, so that it can be done again for other sizes.

Python that checks shapes and plans a run is slow. Run once on `Size`s, it leaves a `Tape` of its
arithmetic, and a guard for each comparison. Any sizes that pass the guards would have taken the
same path through that Python, so generated code can replay the tape in its place.
"""

import enum
import operator
from collections.abc import Callable
from numbers import Integral
from typing import Any, TypeAlias

Int: TypeAlias = "int | Size"

_LARGEST = 1 << 61  # an operand is a tagged 64-bit word


class Op(enum.IntEnum):
    """The instructions of a tape. All but the last four are (op, result slot, a, b)."""

    ADD = enum.auto()
    SUBTRACT = enum.auto()
    MULTIPLY = enum.auto()
    LEAST = enum.auto()
    MOST = enum.auto()
    DIVIDE = enum.auto()
    REQUIRE_EQUAL = enum.auto()
    REQUIRE_UNEQUAL = enum.auto()
    REQUIRE_LESS = enum.auto()
    REQUIRE_AT_MOST = enum.auto()
    CALL = enum.auto()
    REPEAT = enum.auto()
    SHARE = enum.auto()
    READ = enum.auto()


_ARITHMETIC: dict[Op, Callable[[Any, Any], Any]] = {
    Op.ADD: operator.add,
    Op.SUBTRACT: operator.sub,
    Op.MULTIPLY: operator.mul,
    Op.LEAST: min,
    Op.MOST: max,
    Op.DIVIDE: operator.floordiv,
}
# The right operand that changes nothing.
_NEUTRAL = {Op.ADD: 0, Op.SUBTRACT: 0, Op.MULTIPLY: 1, Op.DIVIDE: 1}
_COMMUTATIVE = (Op.ADD, Op.MULTIPLY, Op.LEAST, Op.MOST)


class Section:
    """The instructions that run at one level: before the run, in it, or in one of its loops."""

    def __init__(self, tape: "Tape", depth: int) -> None:
        self.tape, self.depth = tape, depth
        self.words: list[int] = []
        self.is_open = True

    def variable(self, value: int | None = None) -> "Size":
        """A new slot, to be filled by someone else. Only one with a `value` can be compared."""
        self.tape.slots += 1
        return Size(self, self.tape.slots - 1, value)


class Tape:
    """What has been recorded. `guards` run first, and decide whether `body` may."""

    def __init__(self) -> None:
        self.slots = 0
        self.guards, self.body = Section(self, 0), Section(self, 1)
        self.done: dict[tuple[Op, int, int], Any] = {}

    def require(self, op: Op, a: Int, b: Int) -> None:
        """Add a guard."""
        key = op, word(a), word(b)
        if key not in self.done and self.guards.is_open:
            self.done[key] = None
            self.guards.words += op, 0, *key[1:]


def word(value: Int) -> int:
    """An operand: twice a constant, or one more than twice a slot's number."""
    return _word(_settled(value))


def _word(settled: Any) -> int:
    return 2 * settled.slot + 1 if type(settled) is Size else 2 * int(settled)


def least(a: Int, b: Int) -> Any:
    """`min`, with no guard."""
    return _computed(Op.LEAST, a, b)


def most(a: Int, b: Int) -> Any:
    """`max`, with no guard."""
    return _computed(Op.MOST, a, b)


def _pinning(function: Callable[..., Any], reflected: bool = False) -> Callable[..., Any]:
    if reflected:
        return lambda self, other: function(other, int(self))
    return lambda self, *others: function(int(self), *others)


class Size:
    """An integer that may be another at the next call.

    `+ - * // %`, `least` and `most` give sizes. A comparison gives a bool, and a guard. Any other
    use, such as `int`, `hash` or arithmetic with a float, pins the size to its present value.
    """

    __slots__ = ("is_pinned", "section", "slot", "value")

    def __init__(self, section: Section, slot: int, value: int | None) -> None:
        self.section, self.slot, self.value, self.is_pinned = section, slot, value, False

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """Code that asks `isinstance(size, int)` must go the way that it goes for an int."""
        return int

    def __index__(self) -> int:
        value: int = _known(self)
        if not self.is_pinned:
            self.section.tape.require(Op.REQUIRE_EQUAL, self, value)
            self.is_pinned = True
        return value

    def __add__(self, other: Any) -> Any:
        return _computed(Op.ADD, self, other)

    def __sub__(self, other: Any) -> Any:
        return _computed(Op.SUBTRACT, self, other)

    def __rsub__(self, other: Any) -> Any:
        return _computed(Op.SUBTRACT, other, self)

    def __mul__(self, other: Any) -> Any:
        return _computed(Op.MULTIPLY, self, other)

    def __floordiv__(self, other: Any) -> Any:
        return _computed(Op.DIVIDE, self, other)

    def __rfloordiv__(self, other: Any) -> Any:
        return _computed(Op.DIVIDE, other, self)

    def __mod__(self, other: Any) -> Any:
        return self - self // other * other

    def __rmod__(self, other: Any) -> Any:
        return other - other // self * self

    def __divmod__(self, other: Any) -> Any:
        return self // other, self % other

    def __neg__(self) -> Any:
        return 0 - self

    def __abs__(self) -> Any:
        return most(self, -self)

    def __radd__(self, other: Any) -> Any:
        return _computed(Op.ADD, other, self)

    def __rmul__(self, other: Any) -> Any:
        return _computed(Op.MULTIPLY, other, self)

    def __eq__(self, other: object) -> bool:
        return other is not None and _equal(self, other)

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __lt__(self, other: Any) -> bool:
        return _less(self, other)

    def __gt__(self, other: Any) -> bool:
        return _less(other, self)

    def __le__(self, other: Any) -> bool:
        return not _less(other, self)

    def __ge__(self, other: Any) -> bool:
        return not _less(self, other)

    def __bool__(self) -> bool:
        return self != 0

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(int, name):
            raise AttributeError(name)
        return getattr(int(self), name)

    def __repr__(self) -> str:
        return "<a size not yet known>" if self.value is None else repr(int(self))

    __hash__, __format__ = _pinning(hash), _pinning(format)
    __truediv__, __rtruediv__ = _pinning(operator.truediv), _pinning(operator.truediv, True)
    __pow__, __rpow__ = _pinning(pow), _pinning(pow, True)
    __lshift__, __rlshift__ = _pinning(operator.lshift), _pinning(operator.lshift, True)
    __and__, __rand__ = _pinning(operator.and_), _pinning(operator.and_, True)
    __or__, __rshift__ = _pinning(operator.or_), _pinning(operator.rshift)


def _known(size: Any) -> Any:
    value = size.value if type(size) is Size else size
    if value is None and type(size) is Size:
        raise TypeError(
            "an address, or a size that changes inside a loop, has no value while a plan is "
            "traced; use least() and most() in place of a comparison"
        )
    return value


def _settled(value: Any) -> Any:
    """An int in place of a size that can be nothing else."""
    if type(value) is not Size:
        return value
    is_over = not value.section.tape.guards.is_open and value.value is not None
    return value.value if value.is_pinned or is_over else value


def _recordable(a: Any, b: Any) -> tuple[Any, Any, Section | None]:
    """The operands, and where their instruction belongs; nowhere if both are now plain."""
    a, b = _settled(a), _settled(b)
    if type(a) is Size and type(b) is Size:
        section: Section | None = a.section if a.section.depth >= b.section.depth else b.section
        is_open = a.section.is_open and b.section.is_open
    elif type(a) is Size or type(b) is Size:
        size, other = (a, b) if type(a) is Size else (b, a)
        if isinstance(other, (int, Integral)) and abs(int(other)) < _LARGEST:
            section, other = size.section, int(other)
        else:
            section, size = None, int(size)
        a, b = (size, other) if type(a) is Size else (other, size)
        is_open = section is None or section.is_open
    else:
        return a, b, None
    if not is_open:
        raise TypeError("a size that changes inside a loop is used after that loop")
    return a, b, section


def _computed(op: Op, a: Any, b: Any) -> Any:
    if op is Op.DIVIDE and type(b) is Size and b.value is not None and b == 0:
        raise ZeroDivisionError("integer division by zero")
    a, b, section = _recordable(a, b)
    if section is None:
        return _ARITHMETIC[op](a, b)
    left, right = _word(a), _word(b)
    if op in _COMMUTATIVE and (left & 1, left) < (right & 1, right):
        a, b, left, right = b, a, right, left
    if type(b) is int and b == _NEUTRAL.get(op):
        return a
    if type(b) is int and b == 0 and op is Op.MULTIPLY:
        return 0
    key, done = (op, left, right), section.tape.done
    if key not in done:
        values = [x.value if type(x) is Size else x for x in (a, b)]
        done[key] = section.variable(None if None in values else _ARITHMETIC[op](*values))
        section.words += op, done[key].slot, *key[1:]
    return done[key]


def _equal(a: Any, b: Any) -> bool:
    a, b, section = _recordable(a, b)
    if section is None:
        return bool(a == b)
    if word(a) == word(b):
        return True
    holds = bool(_known(a) == _known(b))
    section.tape.require(Op.REQUIRE_EQUAL if holds else Op.REQUIRE_UNEQUAL, a, b)
    if holds and type(a) is type(b):  # from here on either stands for both, which saves guards
        a.slot = b.slot = min(a.slot, b.slot)
    elif holds:
        (a if type(a) is Size else b).is_pinned = True
    return holds


def _less(a: Any, b: Any) -> bool:
    a, b, section = _recordable(a, b)
    holds = bool(_known(a) < _known(b))
    if section is not None and word(a) != word(b):
        guard = (Op.REQUIRE_LESS, a, b) if holds else (Op.REQUIRE_AT_MOST, b, a)
        section.tape.require(*guard)
    return holds
