"""A kernel's tapes for a library: the number of threads is open, and each address is a symbol."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

from ukernel.core.dtypes import Array
from ukernel.core.errors import ValidationError
from ukernel.core.sizes import Int, changes_in_a_run, usually
from ukernel.core.sizes.nodes import Op, SizeNode, Symbol, Word
from ukernel.core.sizes.paths import NotOpen, Path, every_path
from ukernel.core.sizes.proxies import variable
from ukernel.core.sizes.ranges import Ranges
from ukernel.core.sizes.tape import Tape
from ukernel.core.strided import Strided
from ukernel.exporting.constants import CONSTANTS, Constants
from ukernel.planning.destination import AddressOf, Destination
from ukernel.planning.launch import Callee
from ukernel.planning.recording import PlanRecording
from ukernel.runtime.prepared import NeedsContiguous
from ukernel.runtime.runners import NotRecordable
from ukernel.runtime.tracing import CallTracer, described, sized

CHANGE_THE_STEP = "Every step must be native: rewrite that one, or move it out of the function."
_FIX_THE_SIZES = "configure it with fixed sizes in place of None"
_USE_THE_VECTOR_LANGUAGE = "write it in the vector language, with planner.keep for its arrays"


class NotExportable(Exception):
    """The message has the reason, and the way out."""


@dataclasses.dataclass(frozen=True)
class LibrarySymbol(Symbol):
    """An address that the interpreter reads as an operand, or else as it is."""

    name: str
    is_operand: bool

    def address(self) -> int:
        raise TypeError(f"{self.name} has no address until its library is loaded")


class _Head(NamedTuple):
    """`struct uk_tape`."""

    slots: int
    threads_slot: int
    workspace: int
    prologue: int
    body: int
    end: int


class _Library(Destination):
    """A shared library, in which an array's address is an offset among the constants."""

    def __init__(self, constants: Constants) -> None:
        self._constants = constants

    def begin(self, tape: Tape) -> Int:
        slot = tape.reserve()
        tape.current.words += Op.ADD, slot, LibrarySymbol(CONSTANTS, is_operand=True), 0
        return variable(tape, tape.current, slot)

    def constant(self, base: Int, array: Array) -> Strided:
        address = base + self._constants.offset_of(array)
        return dataclasses.replace(Strided.of(array), address=address)

    def data_for(self, base: Int, function: Symbol | int, arrays: Sequence[Int], data: Int) -> Int:
        if not isinstance(function, Callee):
            raise NotExportable(
                f"it calls native code that only this process has; {_USE_THE_VECTOR_LANGUAGE}"
            )
        if isinstance(data, AddressOf):
            data = base + self._constants.offset_of(data.array)
        # Every address that holds elsewhere is worked out from one that the run is given.
        if not all(changes_in_a_run(x) or x == 0 for x in (*arrays, data)):
            raise NotExportable(
                f"it passes an address that holds only in this process; {_USE_THE_VECTOR_LANGUAGE}"
            )
        return data

    def max_helpers(self, threads: Int) -> Int:
        return threads - 1

    def pool(self) -> tuple[Word, Word]:
        share = LibrarySymbol("uk_share", is_operand=False)
        return share, LibrarySymbol("uk_pool", is_operand=False)


class ExportedTape(NamedTuple):
    """A `struct uk_tape` with all that follows it, and the size of its frame."""

    words: list[Word]
    slots: int


def tapes_of(tracer: CallTracer, constants: Constants) -> list[ExportedTape]:
    """Tapes that together serve all valid sizes, on any number of threads."""
    if not tracer.runner.is_a_plan:
        raise NotExportable(
            "it runs in Python; operator.explain(...) says why no implementation in generated "
            "code takes these dtypes and parameters"
        )
    library = _Library(constants)
    try:
        found = every_path(lambda path: _trace(tracer, path, library))
    except NotOpen as error:
        raise NotExportable(f"{error}; {_FIX_THE_SIZES}") from error
    except NotRecordable as error:
        raise NotExportable(f"{error}\n{CHANGE_THE_STEP}") from error
    except NeedsContiguous as error:
        raise NotExportable(f"its plan needs a copy in Python; {_FIX_THE_SIZES}") from error
    if not found:
        raise NotExportable(f"its inputs alone give no valid sizes; {_FIX_THE_SIZES}")
    return [tape for _, tape in found]


def _trace(tracer: CallTracer, path: Path, library: _Library) -> ExportedTape:
    problem, ranges = tracer.site.problem, Ranges()
    tape = Tape(ranges, path)
    recording = PlanRecording(1, tape, library)
    threads_slot = tape.next_slot
    recording.threads = threads = recording.variable(tape.prologue)
    assert isinstance(threads, SizeNode)
    ranges.declare(threads, low=1)

    inputs = [recording.array(info.shape, info.dtype, None) for info in problem.inputs]
    infos = tracer.outputs_for(
        [described(*x, None) for x in zip(problem.inputs, inputs, strict=True)], []
    )
    if any(size is None for info in infos for size in info.shape):
        raise ValidationError("the inputs do not give the outputs' sizes")
    outputs = [recording.new_output(sized(info), info.dtype) for info in infos]
    recording.window = [(0, size) for size in outputs[0].shape]
    if any(usually(array.size != 0) for array in outputs):
        tracer.runner.record(recording, tracer.arranged(inputs, outputs))
        tape.require_innermost(tape.body)

    arrays = [recording.word(array.address) >> 1 for array in (*inputs, *outputs)]
    arrays += [recording.word(size) for array in outputs for size in array.shape]
    workspace = recording.word(recording.workspace_bytes)
    recording.close()
    prologue = len(_Head._fields) + len(arrays)
    body = prologue + len(tape.prologue.words)
    end = body + len(tape.body.words)
    head = _Head(tape.slot_count, threads_slot, workspace, prologue, body, end)
    return ExportedTape([*head, *arrays, *tape.prologue.words, *tape.body.words], head.slots)
