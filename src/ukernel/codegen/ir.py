"""A function under construction, as LLVM's text IR.

Text is quicker to write than llvmlite's object model, and needs no import until it is compiled.
"""

import contextlib
import itertools
import re
from collections.abc import Iterator
from typing import Protocol

from ukernel.codegen.targets import Target

_NAME = re.compile(r"%v\d+")
_TOUCHES_MEMORY = re.compile(r"alloca|load|call (?!.* @llvm\.)")


class Value(Protocol):
    """Anything that an instruction can take."""

    @property
    def type(self) -> str: ...

    @property
    def ref(self) -> str: ...


def typed(value: Value) -> str:
    """A value as an operand: `i64 %v3`."""
    return f"{value.type} {value.ref}"


class Function:
    """Collects instructions. Its parameters are `%p0`, `%p1` and so on."""

    def __init__(self, target: Target, name: str, *parameters: str, returns: str = "void") -> None:
        self.target, self.name = target, name
        self.lanes = 1  # of an elementwise body's vectors
        self.declarations: dict[str, str] = {}
        listed = ", ".join(f"{kind} %p{index}" for index, kind in enumerate(parameters))
        self._head = f"define {returns} @{name}({listed}) #0 {{"
        self._end = "ret void" if returns == "void" else "unreachable"
        self._prologue: list[str] = []
        self._in_prologue: set[str] = set()
        self._moved: dict[str, str] = {}
        self._body: list[str] = []
        self._lines = self._body
        self._numbers = itertools.count()

    def write(self, instruction: str) -> None:
        """Append an instruction that has no result."""
        self._lines.append(instruction)

    def emit(self, instruction: str) -> str:
        """Append an instruction, and return the name of its result.

        Arithmetic on nothing but the prologue's values moves there, and is done only once.
        """
        name, operands = f"%v{next(self._numbers)}", _NAME.findall(instruction)
        moves = not _TOUCHES_MEMORY.match(instruction) and self._in_prologue.issuperset(operands)
        if moves and self._moved.setdefault(instruction, name) != name:
            return self._moved[instruction]
        lines = self._prologue if moves else self._lines
        if lines is self._prologue:
            self._in_prologue.add(name)
        lines.append(f"{name} = {instruction}")
        return name

    def label(self) -> str:
        """A new name for a block."""
        return f"b{next(self._numbers)}"

    def call(self, returns: str, callee: str, *arguments: Value | str) -> str:
        """Call a function by name, or through a pointer if `callee` starts with `%`."""
        operands = [a if isinstance(a, str) else typed(a) for a in arguments]
        if not callee.startswith("%"):
            types = ", ".join(map(_type_of, operands))
            self.declarations[callee] = f"declare {returns} @{callee}({types})"
            callee = f"@{callee}"
        instruction = f"call {returns} {callee}({', '.join(operands)})"
        if returns != "void":
            return self.emit(instruction)
        self.write(instruction)
        return ""

    @contextlib.contextmanager
    def prologue(self) -> Iterator[None]:
        """Put what is emitted inside at the start of the function, to be done once."""
        resumed, self._lines = self._lines, self._prologue
        yield
        self._lines = resumed

    def text(self) -> str:
        """The finished definition."""
        return "\n".join([self._head, *self._prologue, *self._body, self._end, "}"])


def _type_of(operand: str) -> str:
    return operand[: operand.index(">") + 1] if operand[0] == "<" else operand.split()[0]
