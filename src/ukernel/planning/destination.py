"""Where a tape is to run. All that a tape holds of a machine enters it here."""

from collections.abc import Sequence

from ukernel.core.dtypes import Array
from ukernel.core.sizes import Int
from ukernel.core.sizes.nodes import Symbol, Word
from ukernel.core.sizes.tape import Tape
from ukernel.core.strided import Strided
from ukernel.host.cores import cpus_in_affinity
from ukernel.replay import pool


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
