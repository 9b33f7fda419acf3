"""Strings and bytes: their lengths and items, and what can be asked of a character."""

import functools
import operator
from typing import TypeGuard

from ukernel.codegen.memory import Index
from ukernel.codegen.values import Vec
from ukernel.fusion.loops.emitter import Emitter
from ukernel.fusion.loops.values import (
    Character,
    LoopValue,
    Opaque,
    Scalar,
    Unsupported,
    described,
    literal,
)
from ukernel.replay import python

_MAX_CODE = 0x10FFFF
_MAX_ALPHABET = 64


def is_text(x: LoopValue) -> TypeGuard[Opaque]:
    """Whether a value is a `str` or a `bytes` object."""
    return isinstance(x, Opaque) and type(x.sample) in (str, bytes)


def length_of(emitter: Emitter, x: Opaque) -> Vec:
    """`len(x)`."""
    fn, address = emitter.fn, emitter.address_of(x)
    if type(x.sample) is bytes:
        return python.length(address)
    return Vec(fn, "int64", None, fn.call("i64", "PyUnicode_GetLength", address, pure=True))


def item_at(emitter: Emitter, x: Opaque, position: Index) -> Scalar | Character:
    """An item, by a position that is in range."""
    fn, address = emitter.fn, emitter.address_of(x)
    if type(x.sample) is bytes:
        byte = (python.contents(address) + position).load("uint8")
        return Scalar(int, (byte.wrap("int64"),), low=0, high=255)
    code = fn.call("i32", "PyUnicode_ReadChar", address, emitter.word(position))
    return Character(Vec(fn, "uint32", None, code).wrap("int64"))


def code_of(emitter: Emitter, x: LoopValue, /) -> Scalar:
    """`ord(x)`. A string of another length than 1 is left to Python."""
    if is_text(x) and type(x.sample) is str:
        if not x.name and len(x.sample) == 1:
            return literal(emitter.fn, ord(x.sample))
        emitter.guard(length_of(emitter, x) == 1)
        x = item_at(emitter, x, 0)
    if not isinstance(x, Character):
        raise Unsupported(f"{described(x)} where a character is needed")
    return Scalar(int, (x.code,), low=0, high=_MAX_CODE)


def is_among(emitter: Emitter, x: Character, alphabet: Opaque) -> Vec:
    """`x in alphabet`, for a short string, on which the code is specialised."""
    if type(alphabet.sample) is not str or len(alphabet.sample) > _MAX_ALPHABET:
        raise Unsupported("a search in a long string, or in bytes")
    matches = (x.code == ord(letter) for letter in emitter.inputs.pinned(alphabet))
    return functools.reduce(operator.or_, matches, literal(emitter.fn, False).vec)
