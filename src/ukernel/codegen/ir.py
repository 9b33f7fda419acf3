"""A function under construction, as LLVM's text IR.

Text is quicker to write than llvmlite's object model, and needs no import until it is compiled.
"""

import contextlib
import itertools
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from typing import Protocol

from ukernel.codegen.targets import Target

_NAME = re.compile(r"%v\d+")
_LEFT_EARLY = "a generated loop cannot be left by break or return; use as_long_as(condition)"


class Value(Protocol):
    """Anything that an instruction can take."""

    @property
    def type(self) -> str: ...

    @property
    def ref(self) -> str: ...


def typed(value: Value) -> str:
    """Format a value as an operand, such as `i64 %v3`."""
    return f"{value.type} {value.ref}"


@dataclass(eq=False)
class _Scope:
    """The prologue, the body, or the inside of a loop or branch."""

    depth: int
    is_loop: bool = False
    is_open: bool = True
    lines: list[str] = field(default_factory=list)
    computed: dict[str, str] = field(default_factory=dict)


class Function:
    """Collects instructions. Its parameters are `%p0`, `%p1` and so on."""

    def __init__(self, target: Target, name: str, *parameters: str, returns: str = "void") -> None:
        self.target, self.name = target, name
        self.lanes = 1  # the width of an elementwise body's vectors
        self.declarations: dict[str, str] = {}
        listed = ", ".join(f"{kind} %p{index}" for index, kind in enumerate(parameters))
        self._head = f"define {returns} @{name}({listed}) #0 {{"
        self._end = "ret void" if returns == "void" else "unreachable"
        self._scopes = [_Scope(0), _Scope(1)]
        self._homes: dict[str, _Scope] = {}
        #: By value, its operands. An address also has the values that are stored there.
        self._operands: dict[str, list[str]] = {}
        self._numbers = itertools.count()

    def write(self, instruction: str) -> None:
        """Append an instruction that has no result."""
        self._depth_of(_NAME.findall(instruction))
        self._scopes[-1].lines.append(instruction)

    def store(self, value: Value, address: str, options: str = "") -> None:
        """Append a store. Whatever is loaded from that address then depends on the value."""
        self.write(f"store {typed(value)}, ptr {address}{options}")
        self._operands.setdefault(address, []).append(value.ref)

    def emit(self, instruction: str) -> str:
        """Append an instruction just here, and return the name of its result."""
        operands = _NAME.findall(instruction)
        self._depth_of(operands)
        return self._define(instruction, operands, self._scopes[-1])

    def compute(self, instruction: str) -> str:
        """Return the result of a pure instruction: one that depends on its operands alone.

        It is emitted only once, and hoisted out of any loop in which it does not change. It stays
        inside a branch, which may be there to avoid it, unless the prologue has all its operands.
        """
        for scope in self._scopes:
            if instruction in scope.computed:
                return scope.computed[instruction]
        operands = _NAME.findall(instruction)
        needed = self._depth_of(operands)
        home = self._scopes[-1 if needed else 0]
        while home.is_loop and home.depth > needed:
            home = self._scopes[home.depth - 1]
        home.computed[instruction] = self._define(instruction, operands, home)
        return home.computed[instruction]

    def label(self) -> str:
        """Return a new name for a basic block."""
        return f"b{next(self._numbers)}"

    def call(self, returns: str, callee: str, *arguments: Value | str, pure: bool = False) -> str:
        """Call a function by name, or through a pointer if `callee` starts with `%`."""
        operands = [a if isinstance(a, str) else typed(a) for a in arguments]
        if not callee.startswith("%"):
            types = ", ".join(map(_type_of, operands))
            self.declarations[callee] = f"declare {returns} @{callee}({types})"
            callee = f"@{callee}"
        instruction = f"call {returns} {callee}({', '.join(operands)})"
        if returns != "void":
            return self.compute(instruction) if pure else self.emit(instruction)
        self.write(instruction)
        return ""

    @contextlib.contextmanager
    def prologue(self) -> Iterator[None]:
        """Put what is emitted inside at the start of the function, to be done once."""
        resumed, self._scopes = self._scopes, self._scopes[:1]
        yield
        self._scopes = resumed

    @contextlib.contextmanager
    def scope(self, is_loop: bool) -> Iterator[None]:
        """Enclose a loop or a branch, whose values cannot be used after it."""
        scope = _Scope(len(self._scopes), is_loop)
        self._scopes.append(scope)
        yield
        if self._scopes.pop() is not scope:
            raise TypeError(_LEFT_EARLY)
        scope.is_open = False
        self._scopes[-1].lines += scope.lines

    def sources(self, value: Value, roots: Collection[str]) -> frozenset[str]:
        """Return those of the `roots` that a value is computed from, by way of no other root."""
        seen, pending = {value.ref}, [value.ref]
        while pending:
            name = pending.pop()
            if name not in roots:
                new = set(self._operands.get(name, ())) - seen
                pending += new
                seen |= new
        return frozenset(seen.intersection(roots))

    def lines(self) -> list[str]:
        """Return the finished instructions, in order."""
        if len(self._scopes) > 2:
            raise TypeError(_LEFT_EARLY)
        return [line for scope in self._scopes for line in scope.lines]

    def text(self) -> str:
        """Return the finished definition."""
        return "\n".join([self._head, *self.lines(), self._end, "}"])

    def _define(self, instruction: str, operands: list[str], home: _Scope) -> str:
        name = f"%v{next(self._numbers)}"
        self._homes[name], self._operands[name] = home, operands
        home.lines.append(f"{name} = {instruction}")
        return name

    def _depth_of(self, operands: list[str]) -> int:
        """Return the depth of the innermost operand's scope, and check that all are still open."""
        depth = 0
        for name in operands:
            home = self._homes[name]
            if not home.is_open:
                raise TypeError(
                    "a value from inside a loop or branch is used after it; keep it in a Variable"
                )
            depth = max(depth, home.depth)
        return depth


def _type_of(operand: str) -> str:
    return operand[: operand.index(">") + 1] if operand[0] == "<" else operand.split()[0]
