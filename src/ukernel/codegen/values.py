"""`Vec`, the typed value that kernels are written with, and the operations on it.

Every operation rounds to its operands' dtype, as in NumPy, and gives the same bits on every
target. Nothing is reordered or contracted.
"""

import functools
import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import ClassVar, NoReturn, TypeAlias

import numpy as np

from ukernel.codegen.ir import Function, typed
from ukernel.codegen.targets import HALF_ARITHMETIC
from ukernel.core.dtypes import FLOATS, HALF_FLOATS, INTEGERS, bits, limits

Operand: TypeAlias = "Vec | int | float"

# 16-bit floats travel as integers: LLVM calls missing helpers for some of what it does to them.
_ELEMENT_TYPES = {"bool": "i1", "float32": "float", "float64": "double"} | {
    name: f"i{bits(name)}" for name in (*INTEGERS, *HALF_FLOATS)
}

# The instruction for (floats, signed integers, unsigned integers and masks).
_ARITHMETIC = {
    "+": ("fadd", "add", "add"),
    "-": ("fsub", "sub", "sub"),
    "*": ("fmul", "mul", "mul"),
    "/": ("fdiv", None, None),
    "&": (None, "and", "and"),
    "|": (None, "or", "or"),
    "^": (None, "xor", "xor"),
    "<<": (None, "shl", "shl"),
    ">>": (None, "ashr", "lshr"),
}
_COMPARISONS = {
    "==": ("fcmp oeq", "icmp eq", "icmp eq"),
    "!=": ("fcmp une", "icmp ne", "icmp ne"),
    "<": ("fcmp olt", "icmp slt", "icmp ult"),
    "<=": ("fcmp ole", "icmp sle", "icmp ule"),
    ">": ("fcmp ogt", "icmp sgt", "icmp ugt"),
    ">=": ("fcmp oge", "icmp sge", "icmp uge"),
}


@functools.cache
def llvm_type(dtype: str, lanes: int | None = None) -> str:
    """Return the IR type of a vector, or of a scalar if `lanes` is `None`."""
    if dtype not in _ELEMENT_TYPES:
        raise TypeError(f"vectors hold {', '.join(_ELEMENT_TYPES)}; given {dtype!r}")
    return shaped(_ELEMENT_TYPES[dtype], lanes)


def shaped(element: str, lanes: int | None) -> str:
    """Return the IR type of `lanes` of an IR element type."""
    return element if lanes is None else f"<{lanes} x {element}>"


def _operator(symbol: str, reflected: bool = False) -> Callable[["Vec", Operand], "Vec"]:
    def method(self: "Vec", other: Operand) -> "Vec":
        return _binary(symbol, other, self) if reflected else _binary(symbol, self, other)

    return method


@dataclass(frozen=True, slots=True, eq=False)
class Vec:
    """A vector of one dtype in a kernel that is being traced, or a scalar if `lanes` is `None`.

    It holds floats, integers or a mask, and `dtype` is that dtype's name. Python's operators work
    lane by lane, on operands of one dtype. A Python number takes the dtype of the value beside it.

    - `+ - *`, `x**2`, unary `-` and `abs` wrap on integers. `/` is only for floats.
    - `//` and `%` are for integers, as in Python, and are slow on vectors. `x // 0` is 0, and `x %
      0` is x.
    - `& | ^ ~` take integers or masks. `<<` and `>>` take integers, and a shift must be less than
      the dtype's bits.
    - Comparisons give masks. A vector has no truth value, so choose with `where`.
    """

    fn: Function
    dtype: str
    lanes: int | None
    ref: str

    _convert: ClassVar[Callable[["Vec", str], "Vec"]]  # set by conversions.py, which needs Vec

    __add__, __radd__ = _operator("+"), _operator("+", reflected=True)
    __sub__, __rsub__ = _operator("-"), _operator("-", reflected=True)
    __mul__, __rmul__ = _operator("*"), _operator("*", reflected=True)
    __truediv__, __rtruediv__ = _operator("/"), _operator("/", reflected=True)
    __and__, __rand__ = _operator("&"), _operator("&", reflected=True)
    __or__, __ror__ = _operator("|"), _operator("|", reflected=True)
    __xor__, __rxor__ = _operator("^"), _operator("^", reflected=True)
    __lshift__, __rshift__ = _operator("<<"), _operator(">>")
    __lt__, __le__ = _operator("<"), _operator("<=")
    __gt__, __ge__ = _operator(">"), _operator(">=")
    __array_ufunc__ = None

    def __eq__(self, other: Operand) -> "Vec":  # type: ignore[override]
        return _binary("==", self, other)

    def __ne__(self, other: Operand) -> "Vec":  # type: ignore[override]
        return _binary("!=", self, other)

    def __floordiv__(self, other: Operand) -> "Vec":
        return _floor_divide(self, other)

    def __mod__(self, other: Operand) -> "Vec":
        return self - _floor_divide(self, other) * other

    def __pow__(self, exponent: Operand) -> "Vec":
        if isinstance(exponent, Vec) or exponent != 2:
            raise TypeError("** only squares; use vector.sqrt, vector.power or repeated products")
        return self * self

    def __invert__(self) -> "Vec":
        return self ^ -1

    def __neg__(self) -> "Vec":
        if self.dtype in HALF_FLOATS:
            return (self.view("uint16") ^ 0x8000).view(self.dtype)
        return self.emit(f"fneg {typed(self)}") if self.is_float else 0 - self

    def __abs__(self) -> "Vec":
        if self.dtype in HALF_FLOATS:
            return (self.view("uint16") & 0x7FFF).view(self.dtype)
        return intrinsic("fabs", self) if self.is_float else where(self < 0, -self, self)

    def __bool__(self) -> NoReturn:
        raise TypeError("a vector has no truth value to branch on; use where(mask, a, b)")

    @property
    def type(self) -> str:
        """The IR type."""
        return llvm_type(self.dtype, self.lanes)

    @property
    def is_float(self) -> bool:
        """Whether the dtype is a floating-point one."""
        return self.dtype in FLOATS

    @property
    def is_signed(self) -> bool:
        """Whether the dtype is a signed integer."""
        return self.dtype.startswith("int")

    def to(self, dtype: str) -> "Vec":
        """Convert as `uk.cast` does: round once to nearest, and saturate integers."""
        return Vec._convert(self, dtype)

    def wrap(self, dtype: str) -> "Vec":
        """Convert integers or masks to an integer dtype, keeping the low bits."""
        if self.is_float or dtype not in INTEGERS:
            raise TypeError(f"wrap converts between integers; given {self.dtype} to {dtype}")
        if llvm_type(dtype) == llvm_type(self.dtype):
            return self.view(dtype)
        extend = "sext" if self.is_signed else "zext"
        return self.cast("trunc" if bits(dtype) < bits(self.dtype) else extend, dtype)

    def view(self, dtype: str) -> "Vec":
        """View the same bits as another dtype of the same size."""
        if "bool" in (dtype, self.dtype) or bits(dtype) != bits(self.dtype):
            raise TypeError(f"view needs a dtype of the same size; given {self.dtype} to {dtype}")
        return self.cast("bitcast", dtype)

    def cast(self, instruction: str, dtype: str) -> "Vec":
        """Apply one of LLVM's conversion instructions."""
        x = self._padded() if instruction in ("trunc", "fptrunc") else self
        converted = x.emit(f"{instruction} {typed(x)} to {llvm_type(dtype, x.lanes)}", dtype)
        return converted._unpadded(self.lanes)

    def _padded(self) -> "Vec":
        """This with a power of two of lanes. For Arm, LLVM may abort on narrowing any other."""
        if self.lanes is None or self.lanes.bit_count() == 1:
            return self
        poison = [self.lanes] * ((1 << self.lanes.bit_length()) - self.lanes)
        return self.pick([*range(self.lanes), *poison])

    def _unpadded(self, lanes: int | None) -> "Vec":
        """This with the number of lanes that it had before `_padded`."""
        return self if lanes is None or lanes == self.lanes else self.pick(range(lanes))

    def emit(self, instruction: str, dtype: str | None = None) -> "Vec":
        """Return the result of a pure instruction, which has as many lanes as this value."""
        return Vec(self.fn, dtype or self.dtype, self.lanes, self.fn.compute(instruction))

    def spread(self, lanes: int | None) -> "Vec":
        """Broadcast a scalar to `lanes`. A vector is returned as it is."""
        if self.lanes == 1 and lanes not in (None, 1):
            return self.pick([0] * lanes)
        if self.lanes is not None or lanes is None:
            return self
        single = self.fn.compute(f"insertelement <1 x {self.type}> poison, {typed(self)}, i32 0")
        return Vec(self.fn, self.dtype, 1, single).pick([0] * lanes)

    def pick(self, indices: Sequence[int], more: "Vec | None" = None) -> "Vec":
        """Shuffle: take these lanes from the concatenation of this vector and `more`."""
        second = f"{self.type} poison" if more is None else typed(more)
        mask = f"<{len(indices)} x i32> <{', '.join(f'i32 {index}' for index in indices)}>"
        ref = self.fn.compute(f"shufflevector {typed(self)}, {second}, {mask}")
        return Vec(self.fn, self.dtype, len(indices), ref)


def constant(fn: Function, value: float, dtype: str, lanes: int | None = None) -> Vec:
    """Return a number that is fixed in the code."""
    if dtype in HALF_FLOATS:
        return constant(fn, value, "float64", lanes).to(dtype)
    if dtype in FLOATS:
        with np.errstate(over="ignore"):
            text = "0x" + struct.pack(">d", np.dtype(dtype).type(value)).hex()
    else:
        size = 1 if dtype == "bool" else bits(dtype)
        lowest, highest = -(2 ** (size - 1)), 2**size - 1  # as a signed or an unsigned number
        if not isinstance(value, int | np.integer) or not lowest <= value <= highest:
            raise TypeError(f"{value!r} is not a value of {dtype}; convert the vector with .to()")
        text = str(int(value) % (1 << size))
    return Vec(fn, dtype, lanes, text if lanes is None else f"splat ({llvm_type(dtype)} {text})")


def lane_numbers(fn: Function, dtype: str, lanes: int) -> Vec:
    """Return the vector 0, 1, 2 and so on."""
    elements = ", ".join(typed(constant(fn, lane, dtype)) for lane in range(lanes))
    return Vec(fn, dtype, lanes, f"<{elements}>")


def alike(*operands: Operand, lanes: int | None = None) -> list[Vec]:
    """Broadcast the operands to one width. Python numbers take the dtype of the others."""
    values = [operand for operand in operands if isinstance(operand, Vec)]
    if len(operands) == len(values) == 2 and not lanes:
        a, b = values
        if a.dtype == b.dtype and a.lanes == b.lanes:  # a shortcut that speeds up tracing
            return values
    if len({value.dtype for value in values}) != 1:
        given = " and ".join(value.dtype for value in values) or "only Python numbers"
        raise TypeError(f"wanted vectors of one dtype; given {given}; convert with .to()")
    fn, dtype = values[0].fn, values[0].dtype
    widths = {value.lanes for value in values if value.lanes}
    if len(widths - {1}) > 1:
        raise TypeError(f"wanted vectors of one width; given {sorted(widths)} lanes")
    lanes = max(widths | {lanes or 0}) or None
    return [
        x.spread(lanes) if isinstance(x, Vec) else constant(fn, x, dtype, lanes) for x in operands
    ]


def intrinsic(name: str, *operands: Operand) -> Vec:
    """Call one of LLVM's portable intrinsics, whose operands and result have one type."""
    values = alike(*operands)
    first = values[0]
    element = ("f" if first.is_float else "i") + str(bits(first.dtype))
    suffix = element if first.lanes is None else f"v{first.lanes}{element}"
    if first.dtype == "float16":
        half = shaped("half", first.lanes)
        halves = [f"{half} {_as_half(x)}" for x in values]
        ref = first.fn.call(half, f"llvm.{name}.{suffix}", *halves, pure=True)
        return first.emit(f"bitcast {half} {ref} to {first.type}")
    ref = first.fn.call(first.type, f"llvm.{name}.{suffix}", *values, pure=True)
    return Vec(first.fn, first.dtype, first.lanes, ref)


def is_native_half(x: Vec) -> bool:
    """Whether x is float16, on a target that can compute in it."""
    return x.dtype == "float16" and HALF_ARITHMETIC in x.fn.target.capabilities


def _as_half(x: Vec) -> str:
    """Return the name of x as LLVM's `half`, in place of the integers that carry it."""
    return x.fn.compute(f"bitcast {typed(x)} to {shaped('half', x.lanes)}")


def in_float32(operation: Callable[..., Vec]) -> Callable[..., Vec]:
    """Let an operation take 16-bit floats, by doing it in float32 and rounding the result."""

    @functools.wraps(operation)
    def widened(*operands: Operand) -> Vec:
        dtype = next((x.dtype for x in operands if isinstance(x, Vec)), "float32")
        if dtype not in FLOATS:
            raise TypeError(f"{operation.__name__} takes floats; given {dtype}")
        if dtype not in HALF_FLOATS:
            return operation(*operands)
        return operation(*(x.to("float32") for x in alike(*operands))).to(dtype)

    return widened


def where(mask: Vec, if_true: Operand, if_false: Operand) -> Vec:
    """Select between two values, lane by lane.

    At least one of the two must be a `Vec`, which gives the result its dtype.
    """
    if mask.dtype != "bool":
        raise TypeError(f"where needs a mask, such as x > 0; given {mask.dtype}")
    a, b = alike(if_true, if_false, lanes=mask.lanes)
    return a.emit(f"select {typed(mask)}, {typed(a)}, {typed(b)}")


def _floor_divide(left: Vec, right: Operand) -> Vec:
    """Divide integers as Python's `//` does. A zero divisor gives 0, where the CPU would trap."""
    a, b = alike(left, right)
    if a.dtype not in INTEGERS:
        raise TypeError(f"// and % take integers; given {a.dtype}")
    if type(right) is int and 0 < right <= limits(a.dtype)[1] and right.bit_count() == 1:
        return a >> (right.bit_length() - 1)  # a shift rounds down too, and needs no correction
    if not a.is_signed:
        return where(b == 0, 0, a.emit(f"udiv {typed(a)}, {where(b == 0, 1, b).ref}"))
    would_trap = (b == 0) | (b == -1)
    truncated = a.emit(f"sdiv {typed(a)}, {where(would_trap, 1, b).ref}")
    rest = a - truncated * b
    special = a * b  # 0 for a divisor of 0, and the wrapped negation for one of −1
    rounded_up = (rest != 0) & ((rest ^ b) < 0)
    return where(would_trap, special, truncated - rounded_up.wrap(a.dtype))


def _binary(symbol: str, left: Operand, right: Operand) -> Vec:
    a, b = alike(left, right)
    compares = symbol in _COMPARISONS
    for_floats, for_signed, for_unsigned = _COMPARISONS[symbol] if compares else _ARITHMETIC[symbol]
    for_integers = for_signed if a.is_signed else for_unsigned
    instruction = for_floats if a.is_float else for_integers
    if instruction is None:
        raise TypeError(f"{symbol} does not take {a.dtype} vectors")
    if symbol in ("<<", ">>") and isinstance(right, int) and not 0 <= right < bits(a.dtype):
        raise TypeError(f"cannot shift {a.dtype} by {right}")
    if a.dtype not in HALF_FLOATS:
        return a.emit(f"{instruction} {typed(a)}, {b.ref}", "bool" if compares else None)
    if is_native_half(a):
        half = shaped("half", a.lanes)
        x, y = _as_half(a), _as_half(b)
        result = a.emit(f"{instruction} {half} {x}, {y}", "bool" if compares else None)
        return result if compares else a.emit(f"bitcast {half} {result.ref} to {a.type}")
    # float32 has over twice the digits, so rounding twice gives what rounding once would.
    result = _binary(symbol, a.to("float32"), b.to("float32"))
    return result if compares else result.to(a.dtype)
