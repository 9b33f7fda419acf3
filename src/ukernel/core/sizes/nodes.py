"""Integer expressions as a graph, which a tape writes out and `Ranges` reasons about."""

import abc
import enum
import itertools
from collections.abc import Callable, Iterator
from typing import TypeAlias

Operand: TypeAlias = "SizeNode | int"

_numbers = itertools.count()


class Op(enum.IntEnum):
    """The instructions of a tape. `replay/walker.py` has their formats."""

    ADD = enum.auto()
    SUBTRACT = enum.auto()
    MULTIPLY = enum.auto()
    MIN = enum.auto()
    MAX = enum.auto()
    LESS = enum.auto()
    EQUAL = enum.auto()
    DIVIDE = enum.auto()
    REQUIRE_EQUAL = enum.auto()
    REQUIRE_UNEQUAL = enum.auto()
    REQUIRE_LESS = enum.auto()
    REQUIRE_AT_MOST = enum.auto()
    CALL = enum.auto()
    REPEAT = enum.auto()
    BRANCH = enum.auto()
    SELECT = enum.auto()
    READ = enum.auto()
    STEP = enum.auto()
    #: Not an instruction: a `SELECT` that becomes a branch, so that only one side is computed.
    LAZY_SELECT = enum.auto()


class Symbol(abc.ABC):
    """An address that is looked up only when the tape is finished."""

    @abc.abstractmethod
    def address(self) -> int: ...


Word: TypeAlias = int | Symbol


class Section:
    """The instructions of a tape's prologue, of its body, or of a loop or a branch's side."""

    def __init__(self, depth: int) -> None:
        self.depth = depth
        self.words: list[Word] = []
        #: The numbers of the nodes whose slots are filled here.
        self.defined: list[int] = []


class SizeNode:
    """An operation on other nodes and ints, or a variable if it has no `op`.

    `section` is the outermost part of the tape in which it can be computed. `value` is what it
    is in the call that is being traced, if there is such a call and it does not change in a loop.
    Nodes are told apart by `number`, since their subclasses give `==` another meaning.
    """

    __slots__ = ("is_pinned", "number", "op", "operands", "section", "value")

    def __init__(
        self,
        section: Section,
        value: int | None = None,
        op: Op | None = None,
        operands: tuple[Operand, ...] = (),
    ) -> None:
        self.section, self.value, self.op, self.operands = section, value, op, operands
        self.number = next(_numbers)
        #: Whether guards leave it no other value than `value`.
        self.is_pinned = False

    @property
    def changes_in_a_run(self) -> bool:
        """Whether it depends on an address, a loop's index or a word that is read from memory."""
        return self.section.depth > 0


def key_of(operand: Operand) -> int:
    """An int that is equal only for the same constant or the same node."""
    return 2 * operand.number + 1 if isinstance(operand, SizeNode) else 2 * operand


def operands_first(root: SizeNode, is_done: Callable[[int], bool]) -> Iterator[SizeNode]:
    """The nodes that `root` needs, each after its operands, skipping the numbers that are done.

    The caller must finish each node before it asks for the next. Chains can be too long for
    recursion. Of a lazy select, only the condition is visited.
    """
    stack = [root]
    while stack:
        node = stack[-1]
        if is_done(node.number):
            stack.pop()
            continue
        needed = node.operands[:1] if node.op is Op.LAZY_SELECT else node.operands
        waiting = [x for x in needed if isinstance(x, SizeNode) and not is_done(x.number)]
        if waiting:
            stack += waiting
        else:
            yield stack.pop()
