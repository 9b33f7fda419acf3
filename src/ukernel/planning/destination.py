"""Where a tape is to run. All that a tape holds of a machine enters it here."""

from collections.abc import Mapping, Sequence

import numpy as np

from ukernel.core.dtypes import Array
from ukernel.core.sizes import Int
from ukernel.core.sizes.nodes import Symbol, Word
from ukernel.core.sizes.tape import Tape
from ukernel.core.strided import Strided
from ukernel.host.cores import cpus_in_affinity
from ukernel.replay import pool


class DataBlock(np.ndarray[tuple[int, ...], np.dtype[np.uint8]]):
    """A call's data, in which some words are addresses."""

    #: The array that each of those points to, by its offset in bytes.
    tables: Mapping[int, Array]


class AddressOf(int):
    """The address of an array, which remembers the array."""

    array: Array

    def __new__(cls, array: Array) -> "AddressOf":
        address = super().__new__(cls, array.ctypes.data)
        address.array = array
        return address


class Destination:
    """This process, in which an address is a plain int. An exported library has a subclass."""

    def begin(self, tape: Tape) -> Int:
        """Start a frame. Returns the `base` for the addresses of its constants."""
        return 0

    def constant(self, base: Int, array: Array) -> Strided:
        """An array that the tape's calls read."""
        return Strided.of(array)

    def data_for(self, base: Int, function: Symbol | int, arrays: Sequence[Int], data: Int) -> Int:
        """The address of a call's data. This is also the place to refuse a call."""
        return data

    def max_helpers(self, threads: Int) -> Int:
        """The most workers that may share a loop with the caller."""
        return min(threads, cpus_in_affinity()) - 1

    def pool(self) -> tuple[Word, Word]:
        """The addresses of the function that shares a loop, and of the pool."""
        return pool.addresses()


THIS_PROCESS = Destination()
