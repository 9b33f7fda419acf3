"""The tape: the instructions that a trace leaves, for generated code to replay.

A node is written to the tape only when a call, a loop, a branch or a guard needs its value. It
goes outside every loop that it does not depend on, but never outside a branch, so the side that a
run does not take costs it nothing.
"""

from collections.abc import Iterator

from ukernel.core.errors import BackendError
from ukernel.core.sizes.nodes import Op, Operand, Section, SizeNode, Word, key_of, operands_first
from ukernel.core.sizes.paths import Path
from ukernel.core.sizes.ranges import Ranges

WORD_BYTES = 8
_FALSE = 0  # as an operand


def slot_word(slot: int) -> int:
    """The operand that stands for a slot's value."""
    return 2 * slot + 1


class Tape:
    """What has been recorded. The `prologue` has the guards, which decide whether `body` may run.

    With `ranges`, sizes are open: the tape is to serve all that it can, and a comparison becomes a
    guard only if Python asks for its truth. A `path` then gives the answer; without one, the
    sizes' values do.
    """

    def __init__(self, ranges: Ranges | None = None, path: Path | None = None) -> None:
        self.ranges, self.path = ranges, path
        self.prologue, self.body = Section(0), Section(1)
        self.is_closed = False
        #: Whether every question about a size is answered by its value, with a guard.
        self.follows_values = ranges is None
        #: Every node by its operation and operands, so that each is computed once.
        self.nodes: dict[tuple[int, ...], SizeNode] = {}
        #: The size of the frame, and the first slot that holds nothing at this point.
        self.slot_count = self.next_slot = 0
        self._slots: dict[int, int] = {}
        self._open = [self.body]
        self._sides: list[Section] = []
        self._guards: set[tuple[Op, int, int]] = set()
        self._waiting_guards: list[tuple[Op, Operand, Operand]] = []
        self._assumed: list[tuple[SizeNode, bool]] = []

    @property
    def current(self) -> Section:
        """The innermost section that is open."""
        return self._open[-1]

    @property
    def is_in_a_branch(self) -> bool:
        """Whether what is known here may not hold everywhere on the tape."""
        return bool(self._sides)

    def reserve(self, count: int = 1) -> int:
        """The first of so many new slots."""
        self.next_slot += count
        self.slot_count = max(self.slot_count, self.next_slot)
        return self.next_slot - count

    def define(self, node: SizeNode, slot: int, section: Section) -> None:
        """Note that this slot holds the node until the section ends."""
        self._slots[node.number] = slot
        section.defined.append(node.number)

    def word(self, value: Operand) -> int:
        """An instruction's operand: twice a constant, or one more than twice a slot's number."""
        if not isinstance(value, SizeNode):
            return 2 * int(value)
        if value.number not in self._slots:
            for node in operands_first(value, self._slots.__contains__):
                self._write(node)
        return slot_word(self._slots[value.number])

    def append(self, op: Op, *words: Word) -> None:
        """Add an instruction of the kind that states its length."""
        self.current.words += op, WORD_BYTES * (2 + len(words)), *words

    def require(self, op: Op, a: Operand, b: Operand) -> None:
        """Add a guard. It applies to the whole tape, so in a branch it waits until that ends."""
        if self._sides:
            self._waiting_guards.append((op, a, b))
        elif (key := (op, key_of(a), key_of(b))) not in self._guards:
            self._guards.add(key)
            operands = self.word(a), self.word(b)
            self.prologue.words += op, 0, *operands

    def assume(self, condition: SizeNode, holds: bool) -> None:
        """Guard that a condition on open sizes has this truth, and rely on it from here on."""
        assert self.ranges is not None
        self.ranges.assume(condition, holds)
        self._assumed.append((condition, holds))
        if condition.op is Op.EQUAL:
            self.require(Op.REQUIRE_EQUAL if holds else Op.REQUIRE_UNEQUAL, *condition.operands)
        elif condition.op is Op.LESS and holds:
            self.require(Op.REQUIRE_LESS, *condition.operands)
        elif condition.op is Op.LESS:
            self.require(Op.REQUIRE_AT_MOST, *reversed(condition.operands))
        else:
            self.require(Op.REQUIRE_EQUAL, condition, int(holds))

    def open_section(self) -> Section:
        """Begin the inside of a loop or a branch."""
        self._open.append(Section(self.current.depth + 1))
        return self.current

    def close_section(self, section: Section) -> None:
        """End it. The caller adds its words to the section around it."""
        self.require_innermost(section)
        self._open.pop()
        for number in section.defined:
            del self._slots[number]

    def branch(self, condition: SizeNode) -> Iterator[bool]:
        """Trace both sides of a branch. Each knows the truth of the condition."""
        outer_ranges = self.ranges
        for holds in self._both_sides(condition, self.current):
            if outer_ranges is None:
                yield holds
                continue
            self.ranges, known_before = outer_ranges.copy(), len(self._assumed)
            self.ranges.assume(condition, holds)
            yield holds
            self.ranges = outer_ranges
            for guarded in self._assumed[known_before:]:
                outer_ranges.assume(*guarded)
        waiting, self._waiting_guards = self._waiting_guards, []
        for guard in waiting:
            self.require(*guard)

    def close(self) -> None:
        """End the tracing."""
        self.require_innermost(self.body)
        self.is_closed = True

    def require_innermost(self, section: Section) -> None:
        """Refuse a plan that has left a loop or a branch open inside this section."""
        if self.current is not section:
            raise BackendError(
                "a plan left one of its loops or branches by break or return; their bodies are "
                "traced, and must run to their end"
            )

    def _both_sides(self, condition: Operand, parent: Section) -> Iterator[bool]:
        test, first_slot, end_slot = self.word(condition), self.next_slot, self.next_slot
        sides = []
        for holds in (True, False):
            self.next_slot = first_slot  # only one side runs, so they can use the same slots
            side = self.open_section()
            self._sides.append(side)
            yield holds
            self.close_section(side)
            self._sides.pop()
            sides.append(side.words)
            end_slot = max(end_slot, self.next_slot)
        self.next_slot = end_slot
        if_true, if_false = sides
        if if_false:
            if_true += Op.BRANCH, WORD_BYTES * (3 + len(if_false)), _FALSE
        parent.words += Op.BRANCH, WORD_BYTES * (3 + len(if_true)), test, *if_true, *if_false

    def _write(self, node: SizeNode) -> None:
        """Add the instruction for a node whose operands have been written."""
        if node.op is None:
            raise TypeError("a size that changes inside a loop is used after that loop")
        section = node.section
        if self._sides and self._sides[-1].depth > section.depth:
            section = self._sides[-1]
        slot = self.reserve()
        if node.op is Op.LAZY_SELECT:
            condition, if_true, if_false = node.operands
            for holds in self._both_sides(condition, section):
                result = self.word(if_true if holds else if_false)
                self.current.words += Op.ADD, slot, result, 0
        elif node.op is Op.SELECT:
            section.words += Op.SELECT, 6 * WORD_BYTES, *map(self.word, node.operands), slot
        else:
            section.words += node.op, slot, *map(self.word, node.operands)
        self.define(node, slot, section)
