"""A vector body with its arguments, and how that becomes a `NativeLoop`."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ukernel.codegen.elementwise import Body, elementwise_loop, lanes_for
from ukernel.codegen.instructions import lookup
from ukernel.codegen.jit import Program
from ukernel.codegen.memory import Pointer
from ukernel.codegen.targets import Target
from ukernel.codegen.values import Vec
from ukernel.core.dtypes import Array, bits, name_of
from ukernel.core.sizes import concrete
from ukernel.core.sizes.nodes import Symbol
from ukernel.planning.destination import AddressOf, DataBlock
from ukernel.planning.launch import Callee, LazyProgram
from ukernel.process.lock import built_once
from ukernel.registry.policy import current_policy
from ukernel.runtime.prepared import NativeLoop
from ukernel.vector.tracing import naming_the_line, writing

_PROGRAMS_KEPT = 1024
_FEW_LANES = 8  # NEON's; with so few, the loop around a short body would be mostly overhead
# About a dozen multiply-adds take as long as moving their data, and a loop has its body twice.
_MULTIPLY_ADDS_PER_COPY = 24


class Formula:
    """`body(*vectors, **arguments)`. The kind of each argument decides what the body is given.

    - A NumPy scalar becomes a `Vec`, read when the kernel runs: a new value compiles nothing.
    - A NumPy array is broadcast against the output, and becomes a `Vec` as an input does.
    - A `Lookup` or another `Formula` becomes a function of vectors.
    - A tuple or a named tuple is taken item by item.
    - Anything else is passed as it is, and each value is compiled separately.
    """

    def __init__(self, body: Body, /, **arguments: object) -> None:
        self.body, self.arguments = body, arguments


class Unrolled(Formula):
    """A formula to run on twice the lanes, which hides the latency of a long chain of steps."""


class OfQuantization(Formula):
    """A formula whose only numbers are the float32 scale and zero point of `quant`, in that order.

    A one-shot call with another scale then needs no new kernel.
    """


class OfParameters(Formula):
    """A formula whose only numbers are an activation's parameters, in order and of one dtype.

    A one-shot call with other values then needs no new kernel.
    """


@dataclass(frozen=True, eq=False)
class Lookup:
    """A table of 2ᵏ entries, to be indexed by the low k bits of an 8- or 16-bit vector."""

    table: Array


class Arguments:
    """Separates arguments into their structure, which the code depends on, and run-time data.

    The structure, or shape, is a hashable tree of tuples. The data are the numbers, the `tables` of
    any `Lookup`s, and the `streams`: arrays that the loop reads as it does its inputs.
    """

    def __init__(self) -> None:
        self.tables: list[Array] = []
        self.streams: list[Array] = []
        self._words: list[bytes] = []
        self._table_offsets: list[int] = []

    def data(self) -> Array:
        """What the code reads through its data pointer: the numbers and the tables' addresses."""
        data = np.frombuffer(b"".join(self._words), np.uint8)
        if not self.tables:
            return data
        block = data.view(DataBlock)
        block.tables = dict(zip(self._table_offsets, self.tables, strict=True))
        return block

    def shape_of(self, value: object) -> tuple[Any, ...]:
        """Take in a value's data, and return its structure, (kind, details...), for `rebuilt`."""
        value = concrete(value)
        if isinstance(value, Formula):
            shapes = [(name, self.shape_of(item)) for name, item in value.arguments.items()]
            return "formula", value.body, *shapes
        if isinstance(value, tuple):
            return "tuple", maker_of(value), *map(self.shape_of, value)
        if isinstance(value, Lookup):
            table = np.require(in_native_order(value.table), requirements=["C", "A"])
            self.tables.append(table)
            word = self._add_word(np.uint64(table.ctypes.data))
            self._table_offsets.append(8 * word)
            return "table", name_of(table.dtype), table.size, word
        if not isinstance(value, np.ndarray | np.generic):
            # Equal values may need different code, as -0.0 and 0.0 do, but then they print apart.
            equals_only_itself = type(value).__eq__ is object.__eq__
            return "fixed", type(value), "" if equals_only_itself else repr(value), value
        if value.size == 1:
            return "uniform", name_of(value.dtype), self._add_word(value)
        self.streams.append(np.array(in_native_order(value), order="C"))
        return "stream", len(self.streams) - 1

    def _add_word(self, value: Array | np.generic) -> int:
        self._words.append(in_native_order(value).tobytes().ljust(8, b"\0"))
        return len(self._words) - 1


class Compiled:
    """A formula's code for inputs and outputs of some dtypes, and the data that it is run with."""

    def __init__(
        self, target: Target, formula: Formula, inputs: Sequence[str], outputs: Sequence[str]
    ) -> None:
        self._arguments, self._formula = Arguments(), formula
        shape = self._arguments.shape_of(formula)
        loaded = (*inputs, *(name_of(array.dtype) for array in self._arguments.streams))
        self._width = lanes_for(target, [*loaded, *outputs])
        if type(formula) is Unrolled:
            self._width *= 2
        recipe = shape, len(inputs), loaded, tuple(outputs)
        self.program: Program = _program(target, self._width, *recipe)
        if self._width == _FEW_LANES and not self.program.multiply_adds:
            self._width *= 2
            self.program = _program(target, self._width, *recipe)

    def loop(self, function: Symbol | None = None) -> NativeLoop:
        """The machine code, bound to its data. A plan gives the `function`, to link it later."""
        data = self._arguments.data()
        if function is None and current_policy().board is not None:
            function = Callee(LazyProgram(lambda: self.program, ()), None)
        return NativeLoop(
            function or self.program.address(),
            AddressOf(data) if data.size else 0,
            keepalive=(self.program, data, self._arguments.tables),
            constants=tuple(self._arguments.streams),
            width=self._width,
            two_dimensional=True,
            data_is_quantization=type(self._formula) is OfQuantization,
            data_is_parameters=self._dtype_of_parameters(),
            cost=1 + self.program.multiply_adds // _MULTIPLY_ADDS_PER_COPY,
            assembly=self.program.assembly,
        )

    def _dtype_of_parameters(self) -> str:
        numbers = [x for x in self._formula.arguments.values() if isinstance(x, np.generic)]
        return name_of(numbers[0].dtype) if type(self._formula) is OfParameters and numbers else ""


def _build(
    target: Target,
    lanes: int,
    shape: tuple[Any, ...],
    count: int,
    inputs: Sequence[str],
    outputs: Sequence[str],
) -> Program:
    """The loop of a formula. The first `count` inputs are the operator's, and the rest streams."""

    def bind(data: Pointer) -> Body:
        def body(*loaded: Vec) -> tuple[Vec, ...]:
            vectors = [
                x != 0 if name == "bool" else x for x, name in zip(loaded, inputs, strict=True)
            ]
            with writing(data.fn):
                returned = rebuilt(shape, data, vectors[count:])(*vectors[:count])
            results = returned if isinstance(returned, tuple) else (returned,)
            given = [getattr(result, "dtype", result) for result in results]
            if given != list(outputs):
                raise TypeError(
                    f"the body must return vectors of {list(outputs)}; it returned {given}"
                )
            return tuple(x.wrap("uint8") if x.dtype == "bool" else x for x in results)

        return body

    # A mask has a bit for each lane, and a bool in memory a byte.
    read = ["uint8" if name == "bool" else name for name in inputs]
    written = ["uint8" if name == "bool" else name for name in outputs]
    _, function, *_ = shape
    with naming_the_line(function):
        return Program(elementwise_loop(target, lanes, read, written, bind))


_program = built_once(_build, _PROGRAMS_KEPT)


def in_native_order(value: Array | np.generic) -> Array:
    """The values in the byte order that generated code reads. They are copied only if need be."""
    return np.asanyarray(value, value.dtype.newbyteorder("="))


def maker_of(items: tuple[Any, ...]) -> Any:
    """The constructor of tuples like this one, so that a named tuple keeps its names."""
    return getattr(type(items), "_make", tuple)


def rebuilt(shape: Any, data: Pointer, streams: Sequence[Vec] = ()) -> Any:
    """The value that a body is given for an argument of this structure, which `Arguments` made."""
    match shape:
        case "formula", body, *arguments:
            return functools.partial(body, **{k: rebuilt(v, data, streams) for k, v in arguments})
        case "tuple", make, *items:
            return make(rebuilt(item, data, streams) for item in items)
        case "table", dtype, size, word:
            with data.fn.prologue():
                return _looking_up(data.pointer(word), dtype, size)
        case "uniform", dtype, word:
            return (data + 8 * word).unchanging(dtype)
        case "stream", index:
            return streams[index]
    return shape[-1]


def _looking_up(table: Pointer, dtype: str, size: int) -> Callable[[Vec], Vec]:
    def look_up(x: Vec) -> Vec:
        if bits(x.dtype) > 16 or size.bit_count() != 1 or size > 1 << bits(x.dtype):
            raise TypeError(
                "a table needs an 8- or 16-bit index, and a power of two of entries within its "
                f"reach; given {x.dtype} and {size} entries"
            )
        return lookup(table, dtype, size, x)

    return look_up
