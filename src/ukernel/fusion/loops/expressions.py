"""Expressions: the half of the abstract interpreter that gives each one its value."""

import abc
import ast
import functools
import sys
from collections.abc import Callable, Hashable, Mapping, Sequence
from operator import or_
from typing import Any

import numpy as np

from ukernel.codegen.values import Vec
from ukernel.fusion.loops import python_calls, scalars, text
from ukernel.fusion.loops.arrays import creation, functions, indexing, kernels, steps
from ukernel.fusion.loops.emitter import Emitter, HeldValues
from ukernel.fusion.loops.joins import AssignedAttribute, JoinPoint, for_each_type
from ukernel.fusion.loops.simplifying import HIDDEN
from ukernel.fusion.loops.syntax import Region, local_names, sums_of_terms
from ukernel.fusion.loops.values import (
    NONE,
    PYTHON_NUMBERS,
    AnyArray,
    Character,
    Items,
    LoopValue,
    Mixed,
    Opaque,
    PerhapsUnbound,
    Scalar,
    SliceOf,
    Unsupported,
    described,
    is_none,
    literal,
)

#: The names in `operator` of Python's operators.
OPERATORS: dict[type[ast.AST], str] = {
    **{ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul", ast.Div: "truediv", ast.Mod: "mod"},
    **{ast.FloorDiv: "floordiv", ast.Pow: "pow", ast.BitXor: "xor", ast.BitAnd: "and"},
    **{ast.BitOr: "or", ast.LShift: "lshift", ast.RShift: "rshift"},
    **{ast.Lt: "lt", ast.LtE: "le", ast.Gt: "gt", ast.GtE: "ge", ast.Eq: "eq", ast.NotEq: "ne"},
    **{ast.USub: "neg", ast.UAdd: "pos", ast.Invert: "invert"},
}
_KEEPING_LOW_BITS = ast.Add | ast.Sub | ast.Mult | ast.BitXor | ast.LShift

Keywords = Mapping[str, LoopValue]


class ExpressionCompiler(abc.ABC):
    """Compiles within one call of one function. `function` is that, unless this is a loop's own.

    `context` tells apart the copies of a piece of source: a helper's, at each of its calls.
    """

    def __init__(
        self,
        emitter: Emitter,
        region: Region,
        variables: dict[str, LoopValue],
        function: Opaque | None,
        context: tuple[Hashable, ...],
    ) -> None:
        self.emitter, self.region, self.function, self.context = emitter, region, function, context
        self.activation = HeldValues(variables)
        for call in sums_of_terms(region.source)[:1]:
            if (
                "sum" in local_names(region.source)
                or emitter.inputs.pinned(self.variable("sum")) is not sum
            ):
                raise Unsupported("a sum of a generator, where sum is not Python's").at(call)
            emitter.is_exact &= sys.version_info < (3, 12)  # which compensates a sum of floats

    @abc.abstractmethod
    def call_helper(
        self, node: ast.AST, helper: Opaque, args: Sequence[LoopValue], keywords: Keywords
    ) -> LoopValue:
        """Inline a function that is written in Python."""

    @abc.abstractmethod
    def call(self, node: ast.Call, may_store: bool = False) -> LoopValue:
        """A call. Only one that is a whole statement `may_store` to an array."""

    def value(self, node: ast.expr) -> LoopValue:
        """The value of an expression. An array may be left to be computed by what uses it."""
        try:
            return self._value(node)
        except Unsupported as error:
            raise error.at(node) from None

    def _value(self, node: ast.expr) -> LoopValue:
        emitter = self.emitter
        match node:
            case ast.Constant(value=constant):
                is_a_number = type(constant) in PYTHON_NUMBERS
                return literal(emitter.fn, constant) if is_a_number else Opaque(constant)  # type: ignore[arg-type]
            case ast.Name():
                return self.variable(node.id)
            case ast.Tuple() | ast.List():
                return Items(tuple(map(self.value, node.elts)), isinstance(node, ast.List))
            case ast.BinOp(op=ast.BitAnd() | ast.Mod(), left=ast.BinOp()):
                return self._masked(node)
            case ast.BinOp():
                return self.binary(node.op, self.value(node.left), self.value(node.right))
            case ast.UnaryOp(op=ast.Not()):
                return scalars.as_bool(emitter, self.condition(node))
            case ast.UnaryOp():
                return steps.operate(emitter, OPERATORS[type(node.op)], self.value(node.operand))
            case ast.Compare():
                return self._comparisons(node, self.value(node.left), 0)
            case ast.BoolOp():
                return self._short_circuit(node, self.value, 0)
            case ast.IfExp():
                arms = (functools.partial(self.value, arm) for arm in (node.body, node.orelse))
                return self._choice(node, self.condition(node.test), *arms)
            case ast.Subscript():
                is_recurrent = emitter.last_store is not None and node in emitter.last_store.loads
                return self.item(self.value(node.value), self.key(node.slice), is_recurrent)
            case ast.Attribute():
                return self.attribute(node, self.value(node.value))
            case ast.Call():
                return self.call(node)
        raise Unsupported(f"the expression {ast.unparse(node)[:40]}", is_final=True)

    def condition(self, node: ast.expr) -> Vec | bool:
        """The truth of an expression, whose parts need not then have one type."""
        if isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.Not):
            inner = self.condition(node.operand)
            return not inner if isinstance(inner, bool) else ~inner
        if not isinstance(node, ast.BoolOp):
            return scalars.truth(self.emitter, self.value(node))

        def as_a_bool(operand: ast.expr) -> Scalar:
            return scalars.as_bool(self.emitter, self.condition(operand))

        return scalars.truth(self.emitter, self._short_circuit(node, as_a_bool, 0))

    def variable(self, name: str) -> LoopValue:
        """A local, free, global or built-in variable."""
        source, inputs = self.region.source, self.emitter.inputs
        if (value := self.activation.variables.get(name)) is not None:
            if isinstance(value, PerhapsUnbound):
                self.emitter.guard(value.is_bound)
                return value.value
            return value
        if self.function and name in source.code.co_freevars:
            cell = source.code.co_freevars.index(name)
            return inputs.read(self.function, f".__closure__[{cell}].cell_contents")
        if name in local_names(source) or name.startswith(HIDDEN):
            raise NotYetBound(f"{name}, which is not bound")
        return inputs.global_variable(source.globals, name)

    def binary(self, operator: ast.operator, left: LoopValue, right: LoopValue) -> LoopValue:
        """An arithmetic operator."""
        if isinstance(operator, ast.MatMult):
            return functions.ARRAY_FUNCTIONS[np.matmul](self.emitter, left, right)
        return steps.operate(self.emitter, OPERATORS[type(operator)], left, right)

    def _masked(self, node: ast.BinOp) -> LoopValue:
        """`x & mask` or `x % 2**k`. Hashes let x outgrow 64 bits, but only its low bits matter."""
        (left, losses), right = self._low_bits(node.left), self.value(node.right)
        if isinstance(node.op, ast.Mod):
            modulus = getattr(right, "known", None)
            is_a_mask = type(modulus) is int and modulus > 0 and modulus.bit_count() == 1
        else:
            is_a_mask = isinstance(right, Scalar) and right.type is int
        if losses and is_a_mask and isinstance(right, Scalar):
            self.emitter.guard(right.low >= 0 or (right.vec >= 0) | ~functools.reduce(or_, losses))
        else:
            self._check_none_lost(losses)
        return self.binary(node.op, left, right)

    def _low_bits(self, node: ast.expr) -> tuple[LoopValue, list[Vec]]:
        """A value, and the conditions under which it is only the low 64 bits of an int."""
        if not isinstance(node, ast.BinOp) or not isinstance(node.op, _KEEPING_LOW_BITS):
            return self.value(node), []
        left, losses = self._low_bits(node.left)
        is_a_shift = isinstance(node.op, ast.LShift)
        right, more = (self.value(node.right), []) if is_a_shift else self._low_bits(node.right)
        if (
            isinstance(left, Scalar)
            and isinstance(right, Scalar)
            and left.type is right.type is int
        ):
            are_small = max(-left.low, left.high, -right.low, right.high) < 2**31 and not is_a_shift
            if not are_small and None in (left.known, right.known):
                value, is_lost = scalars.wrapping(
                    self.emitter, OPERATORS[type(node.op)], left, right
                )
                return value, [*losses, *more, is_lost]
        self._check_none_lost([*losses, *more])
        return self.binary(node.op, left, right), []

    def _check_none_lost(self, losses: Sequence[Vec]) -> None:
        for is_lost in losses:
            self.emitter.guard(~is_lost)

    def _comparisons(self, node: ast.Compare, left: LoopValue, first: int) -> LoopValue:
        right = self.value(node.comparators[first])
        result = self._comparison(node.ops[first], left, right)
        if first + 1 == len(node.ops):
            return result
        rest = functools.partial(self._comparisons, node, right, first + 1)
        return self._choice(
            (node, first), scalars.truth(self.emitter, result), rest, lambda: result
        )

    def _comparison(self, operator: ast.cmpop, left: LoopValue, right: LoopValue) -> LoopValue:
        emitter, is_negated = self.emitter, isinstance(operator, ast.IsNot | ast.NotEq)
        if isinstance(operator, ast.Is | ast.IsNot) and is_none(right):
            return for_each_type(
                emitter, lambda x: literal(emitter.fn, is_none(x) != is_negated), left
            )
        are_strings = all(type(getattr(x, "sample", None)) is str for x in (left, right))
        if isinstance(operator, ast.Eq | ast.NotEq) and are_strings:
            is_equal = emitter.inputs.pinned(left) == emitter.inputs.pinned(right)
            return literal(emitter.fn, is_equal != is_negated)
        if isinstance(operator, ast.In | ast.NotIn):
            is_among = python_calls.is_among(emitter, left, right)
            return Scalar(bool, (is_among ^ isinstance(operator, ast.NotIn),))
        if (
            isinstance(operator, ast.Eq | ast.NotEq)
            and isinstance(left, Items)
            and isinstance(right, Items)
        ):
            return Scalar(bool, (python_calls.are_equal(emitter, left, right) ^ is_negated,))
        if type(operator) not in OPERATORS:
            raise Unsupported("the operator is, with anything but None", is_final=True)
        if Character in (type(left), type(right)):
            left, right = text.code_of(emitter, left), text.code_of(emitter, right)
        return steps.operate(emitter, OPERATORS[type(operator)], left, right)

    def _short_circuit(
        self, node: ast.BoolOp, evaluate: Callable[[ast.expr], LoopValue], first: int
    ) -> LoopValue:
        result = evaluate(node.values[first])
        if first + 1 == len(node.values):
            return result
        rest = functools.partial(self._short_circuit, node, evaluate, first + 1)
        arms: list[Callable[[], LoopValue]] = [rest, lambda: result]
        if isinstance(node.op, ast.Or):
            arms.reverse()
        return self._choice((node, first), scalars.truth(self.emitter, result), *arms)

    def _choice(self, key: Hashable, test: Vec | bool, *arms: Callable[[], LoopValue]) -> LoopValue:
        """The value of the first arm if the test holds, and else of the second."""
        if isinstance(test, bool):
            return arms[not test]()
        emitter, temporaries = self.emitter, self.activation.temporaries
        join, held = JoinPoint(emitter, (self.context, key)), len(temporaries)
        for label, arm in zip(emitter.branch(test), arms, strict=True):
            with emitter.scope():
                emitter.start(label)
                try:
                    join.arrive({"the result": kernels.materialized(emitter, arm())})
                except NotYetBound:
                    emitter.leave()
            del temporaries[held:]
        if (results := join.land()) is None:
            raise Unsupported("a variable that is not bound")
        temporaries += results.values()
        return temporaries[-1]

    def key(self, node: ast.expr) -> indexing.Key:
        """The entries of a subscript."""
        if isinstance(node, ast.Tuple):
            return list(map(self._entry, node.elts))
        entry = self._entry(node)
        return entry.items if isinstance(entry, Items) and not entry.is_list else [entry]

    def _entry(self, node: ast.expr) -> LoopValue | SliceOf:
        if isinstance(node, ast.List):
            return creation.array_of_items(
                self.emitter, Items(tuple(map(self.value, node.elts))), None
            )
        if not isinstance(node, ast.Slice):
            return self.value(node)
        return SliceOf(*(self.value(x) if x else NONE for x in (node.lower, node.upper, node.step)))

    def item(
        self, container: LoopValue, key: indexing.Key, is_recurrent: bool = False
    ) -> LoopValue:
        """`container[key]`."""
        emitter = self.emitter
        if isinstance(container, AnyArray):
            return indexing.get_item(
                emitter, kernels.materialized(emitter, container), key, is_recurrent
            )
        if len(key) != 1:
            raise Unsupported(f"several indices into {described(container)}")
        (entry,) = key
        if text.is_text(container) and isinstance(entry, Scalar | Mixed):
            index, length = scalars.as_index(emitter, entry), text.length_of(emitter, container)
            return text.item_at(emitter, container, indexing.checked_index(emitter, index, length))
        if isinstance(container, Opaque) and type(container.sample) is dict:
            if type(getattr(entry, "sample", None)) is not str:
                raise Unsupported("a key of a dict that is no string")
            return emitter.inputs.read(container, f"[{emitter.inputs.pinned(entry)!r}]")  # type: ignore[arg-type]
        items = python_calls.items_of(emitter, container)
        if isinstance(entry, SliceOf):
            if not isinstance(container, Items):
                raise Unsupported(f"a slice of {described(container)}")
            bounds = (None if is_none(x) else scalars.as_index(emitter, x) for x in entry)
            numbers: list[Any] = [x and emitter.inputs.pinned(x) for x in bounds]
            chosen = items[slice(*numbers)]
            return Items(tuple(chosen), container.is_list)
        emitter.guard(bool(items), "an index into an empty tuple")
        position = indexing.checked_index(emitter, scalars.as_index(emitter, entry), len(items))
        return python_calls.item_at(emitter, items, position)

    def attribute(self, node: ast.Attribute, owner: LoopValue) -> LoopValue:
        """An attribute that is read. A property is inlined."""
        emitter, name = self.emitter, node.attr
        if isinstance(owner, AnyArray):
            return functions.attribute(emitter, owner, name)
        if isinstance(owner, Scalar | Mixed) and name in ("real", "imag"):
            part = functools.partial(functions.complex_part(name == "imag"), emitter)
            return for_each_type(emitter, part, owner)
        if not isinstance(owner, Opaque):
            raise Unsupported(f".{name} of {described(owner)}")
        if getter := emitter.inputs.getter_of(owner, name):
            return self.call_helper(node, getter, [owner], {})
        assigned = AssignedAttribute.find(emitter, owner, name)
        return assigned.get() if assigned else emitter.inputs.attribute(owner, name)


class NotYetBound(Unsupported):
    """A variable is read that no path has bound so far. That path takes a side exit."""
