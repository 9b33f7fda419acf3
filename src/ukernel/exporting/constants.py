"""A library's weights and tables, as one file in which each distinct array is stored once."""

import ctypes
import hashlib
from collections.abc import Iterator
from pathlib import Path

from numpy.lib.array_utils import byte_bounds

from ukernel.codegen.alignment import CACHE_LINE
from ukernel.core.dtypes import Array
from ukernel.core.errors import ValidationError
from ukernel.planning.destination import DataBlock

#: The symbol at the start of the constants.
CONSTANTS = "uk_constants"

_MAX_BYTES = 2000 << 20  # code reaches its data by 32-bit offsets
_POINTER_BYTES = 8


class Constants:
    """The contents of `path`, which grows as arrays are added."""

    def __init__(self, path: Path) -> None:
        self.size, self._path = 0, path
        self._by_contents: dict[object, int] = {}
        self._by_place: dict[tuple[int, int], tuple[int, Array]] = {}
        #: For each word that is an address, the offset that it points to.
        self._pointers: dict[int, int] = {}
        path.touch()

    def offset_of(self, array: Array) -> int:
        """Where an array's first element is. It keeps its strides."""
        if not array.size:
            return 0
        low, high = place = byte_bounds(array)
        if place not in self._by_place:  # the array is held, so that no other takes its place
            self._by_place[place] = self._stored(array, low, high), array
        return self._by_place[place][0] + int(array.ctypes.data) - low

    def release_arrays(self) -> None:
        """Let go of the arrays so far, which stay in the file."""
        self._by_place.clear()

    def assembly(self) -> str:
        """The source that includes the file, with a relocation in place of each address."""
        head = [
            '.section .data.rel.ro,"aw"',
            f".balign {CACHE_LINE}",
            f".globl {CONSTANTS}",
            f".hidden {CONSTANTS}",
            f"{CONSTANTS}:",
        ]
        return "\n".join([*head, *self._pieces(), f".zero {CACHE_LINE}", ""])

    def _pieces(self) -> Iterator[str]:
        start = 0
        for stop in [*sorted(self._pointers), self.size]:
            if stop > start:
                yield f'.incbin "{self._path.name}", {start}, {stop - start}'
            if stop in self._pointers:
                yield f".quad {CONSTANTS} + {self._pointers[stop]}"
            start = stop + _POINTER_BYTES

    def _stored(self, array: Array, low: int, high: int) -> int:
        contents = memoryview((ctypes.c_char * (high - low)).from_address(low)).cast("B")
        pointers = {}
        if isinstance(array, DataBlock):
            pointers = {place: self.offset_of(table) for place, table in array.tables.items()}
            contents = memoryview(bytearray(contents))
            for place in pointers:
                contents[place : place + _POINTER_BYTES] = bytes(_POINTER_BYTES)
        key = hashlib.sha256(contents).digest(), *pointers.items()
        if key not in self._by_contents:
            self._by_contents[key] = start = self.size
            self._pointers |= {start + place: table for place, table in pointers.items()}
            self._append(contents)
        return self._by_contents[key]

    def _append(self, contents: memoryview) -> None:
        padding = bytes(-len(contents) % CACHE_LINE)
        self.size += len(contents) + len(padding)
        if self.size > _MAX_BYTES:
            raise ValidationError(
                f"its constants take over {_MAX_BYTES >> 20} MB; export it in parts, for fewer "
                "targets, or with narrower weights"
            )
        with self._path.open("ab") as file:
            file.writelines([contents, padding])
