"""Slots, in which native code describes the values that are to become Python's objects.

A slot's first word is a code, which says how the routine `box` is to make an object of the rest.
"""

from collections.abc import Callable, Mapping
from types import NoneType

import numpy as np

from ukernel.codegen.ir import typed
from ukernel.codegen.memory import Index, Pointer, word
from ukernel.codegen.spans import is_known
from ukernel.codegen.values import Vec
from ukernel.fusion.loops.values import (
    MAX_RANK,
    NUMPY_NUMBERS,
    ArrayView,
    Character,
    Items,
    LoopValue,
    Mixed,
    Opaque,
    PerhapsUnbound,
    Scalar,
    field_names,
)

# The codes of slots. That of a NumPy scalar also has its type's number and its field's offset.
UNSET, OBJECT, OWNED_OBJECT, TUPLE, LIST, ARRAY, CHARACTER = range(7)
NONE_CODE, BOOL_CODE, INT_CODE, FLOAT_CODE, COMPLEX_CODE, NUMPY_SCALAR_CODE = range(7, 13)

#: Where a slot has each field of a number. An imaginary part follows its real part.
FIELD_OFFSETS = {field_names(kind)[0]: 8 + 8 * k for k, kind in enumerate(NUMPY_NUMBERS[:11])}
FIELD_OFFSETS |= {f"float{n}" + " imag": FIELD_OFFSETS[f"float{n}"] + n // 8 for n in (32, 64)}
#: The code of each type of number.
TYPE_CODES: dict[type, int] = {
    NoneType: NONE_CODE,
    bool: BOOL_CODE,
    int: INT_CODE,
    float: FLOAT_CODE,
    complex: COMPLEX_CODE,
    **{
        kind: NUMPY_SCALAR_CODE
        | np.dtype(kind).num << 8
        | FIELD_OFFSETS[field_names(kind)[0]] << 16
        for kind in NUMPY_NUMBERS
    },
}

# Offsets that an array's slot shares with a buffer's entry in the pool. The first holds the rank
# and the number of the dtype.
FORMAT, DATA, SHAPE = 8, 16, 24
STRIDES = SHAPE + 8 * MAX_RANK
_OWN = STRIDES + 8 * MAX_RANK
# Those of an array's slot alone, of a buffer's entry alone, and of a sequence's or object's slot.
BASE, BUFFER, IS_VIEW, IS_WRITEABLE = range(_OWN, _OWN + 32, 8)
SIZE, CAPACITY, MEMORY, ESCAPED = range(_OWN, _OWN + 32, 8)
POINTER, COUNT = 8, 16
SLOT_BYTES = _OWN + 32


class SlotWriter:
    """Writes a loop's side of the slots. Those of tuples' `items` are apart from the others."""

    def __init__(
        self, slots: Pointer, items: Pointer, address_of: Callable[[Opaque], Pointer]
    ) -> None:
        self._slots, self._items, self._address_of = slots, items, address_of
        self.item_count = 0

    def write(self, index: int, value: LoopValue) -> None:
        """Describe a value in a slot."""
        self.describe(self.at(index), value)

    def written(self, value: LoopValue) -> Pointer:
        """A new slot that describes a value."""
        slot = self._items + self.item_count * SLOT_BYTES
        self.item_count += 1
        self.describe(slot, value)
        return slot

    def at(self, index: int) -> Pointer:
        """Where a slot is."""
        return self._slots + index * SLOT_BYTES

    def describe(self, slot: Pointer, value: LoopValue, is_bound: Vec | None = None) -> None:
        """Fill a slot. An exit is reached from many places, so this shares no computed value."""
        code: Index
        contents: Mapping[int, Index | Pointer]
        match value:
            case PerhapsUnbound():
                return self.describe(slot, value.value, value.is_bound)
            case Scalar():
                offsets = (FIELD_OFFSETS[name] for name in field_names(value.type))
                code = TYPE_CODES[value.type]
                contents = dict(zip(offsets, value.parts, strict=True))
            case Mixed():
                code = value.tag
                contents = {FIELD_OFFSETS[name]: x for name, x in value.fields.items()}
            case Character():
                code, contents = CHARACTER, {FIELD_OFFSETS["int64"]: value.code}
            case Opaque():
                code, contents = OBJECT, {POINTER: self._address_of(value)}
            case Items():
                first = self._items + self.item_count * SLOT_BYTES
                self.item_count += len(value.items)
                for k, item in enumerate(value.items):
                    self.describe(first + k * SLOT_BYTES, item)
                code = LIST if value.is_list else TUPLE
                contents = {POINTER: first, COUNT: len(value.items)}
            case _:
                assert isinstance(value, ArrayView), "an array is computed before it can escape"
                code, contents = ARRAY, _array_slot(value)
        tag = word(slot.fn, code)
        if is_bound is not None:
            choice = f"select {typed(is_bound)}, {typed(tag)}, i64 {UNSET}"
            tag = Vec(slot.fn, "int64", None, slot.fn.emit(choice))
        store_all(slot, {0: tag, **contents})
        return None


def store_all(start: Pointer, contents: Mapping[int, Index | Pointer]) -> None:
    """Store values at their offsets."""
    fn = start.fn
    for offset, x in contents.items():
        if isinstance(x, Vec) and x.dtype == "bool":
            x = Vec(fn, "uint8", None, fn.emit(f"zext {typed(x)} to i8"))
        (start + offset).store(word(fn, x) if isinstance(x, int) else x)


def array_format(array: ArrayView) -> dict[int, Index | Pointer]:
    """An array's dtype, shape and strides, by their offsets."""
    return {
        FORMAT: array.dtype.num << 8 | len(array.shape),
        **{SHAPE + 8 * axis: size for axis, size in enumerate(array.shape)},
        **{STRIDES + 8 * axis: stride for axis, stride in enumerate(array.strides)},
    }


def _array_slot(array: ArrayView) -> dict[int, Index | Pointer]:
    """An array that is no view is its base or its buffer, so the rest need not be said."""
    owner: dict[int, Index | Pointer] = {
        BASE: array.base,
        BUFFER: array.buffer,
        IS_VIEW: array.is_view,
    }
    if is_known(array.is_view, 0):
        return owner
    view: dict[int, Index | Pointer] = {
        DATA: array.data,
        IS_WRITEABLE: int(array.is_writeable),
    }
    return {**owner, **view, **array_format(array)}
