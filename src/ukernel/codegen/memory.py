"""Addresses, loads and stores. Only 64-bit targets exist, so a word is 8 bytes."""

from dataclasses import dataclass
from typing import TypeAlias

from ukernel.codegen.alignment import CACHE_LINE
from ukernel.codegen.ir import Function, Value, typed
from ukernel.codegen.values import Vec, constant, llvm_type
from ukernel.core.dtypes import bits

Index: TypeAlias = Vec | int


def word(fn: Function, value: Index) -> Vec:
    """Return an int64 value, making a constant of a Python int."""
    return value if isinstance(value, Vec) else constant(fn, value, "int64")


@dataclass(frozen=True, slots=True)
class Pointer:
    """An address. Adding to it moves it by bytes. No alignment is assumed."""

    fn: Function
    ref: str

    @property
    def type(self) -> str:
        return "ptr"

    def __add__(self, offset: Index) -> "Pointer":
        distance = typed(word(self.fn, offset))
        return Pointer(self.fn, self.fn.compute(f"getelementptr i8, ptr {self.ref}, {distance}"))

    def load(self, dtype: str, lanes: int | None = None) -> Vec:
        ref = self.fn.emit(f"load {llvm_type(dtype, lanes)}, ptr {self.ref}, align 1")
        return Vec(self.fn, dtype, lanes, ref)

    def unchanging(self, dtype: str) -> Vec:
        """Load a value that nothing writes while the function runs. The load can be hoisted."""
        ref = self.fn.compute(f"load {llvm_type(dtype)}, ptr {self.ref}, align 1")
        return Vec(self.fn, dtype, None, ref)

    def store(self, value: Value) -> None:
        self.fn.store(value, self.ref, ", align 1")

    def stream(self, value: Vec) -> None:
        """Store whole, aligned registers around the caches: a non-temporal store."""
        # LLVM has no such store for float16, so the bits are hidden behind a fence, as float32.
        fn = self.fn
        lanes = (value.lanes or 1) * bits(value.dtype) // 32
        kind = llvm_type("float32", lanes)
        floats = fn.emit(f"bitcast {typed(value)} to {kind}")
        hidden = fn.call(kind, f"llvm.arithmetic.fence.v{lanes}f32", f"{kind} {floats}")
        hint = f"align {fn.target.width}, !nontemporal !{{i32 1}}"
        fn.write(f"store {kind} {hidden}, ptr {self.ref}, {hint}")

    def prefetch(self) -> None:
        """Ask for this line to be cached. It is only a hint, which never faults."""
        self.fn.call("void", "llvm.prefetch.p0", self, "i32 0", "i32 3", "i32 1")

    def word(self, index: Index = 0) -> Vec:
        """Load entry `index` of an array of int64."""
        return (self + index * 8).load("int64")

    def pointer(self, index: Index = 0) -> "Pointer":
        """Load entry `index` of an array of addresses."""
        return Pointer(self.fn, self.fn.emit(f"load ptr, ptr {(self + index * 8).ref}, align 1"))

    def number(self) -> Vec:
        """Return the address as an int64, to compare. Converting it back could miscompile."""
        return Vec(self.fn, "int64", None, self.fn.compute(f"ptrtoint ptr {self.ref} to i64"))


def choose(condition: Vec, if_true: Pointer, if_false: Pointer) -> Pointer:
    """Select one of two addresses."""
    fn = condition.fn
    ref = fn.compute(f"select {typed(condition)}, {typed(if_true)}, {typed(if_false)}")
    return Pointer(fn, ref)


def stack(fn: Function, size: int) -> Pointer:
    """Allocate `size` bytes that last until the function returns."""
    alignment = CACHE_LINE if size >= CACHE_LINE else 8
    with fn.prologue():
        return Pointer(fn, fn.emit(f"alloca [{size} x i8], align {alignment}"))


def pointer_parameters(fn: Function, count: int) -> list[Pointer]:
    """Return the function's first `count` parameters, which must be addresses."""
    return [Pointer(fn, f"%p{index}") for index in range(count)]
