"""Plans as the steps of another plan, each on a frame of its own.

A step is traced by itself, for every size. Its paths become branches on its caller's tape, so they
never multiply the caller's own. The caller's prologue runs each path's prologue until one passes,
which gives the path and its workspace. The body then runs that path.
"""

import functools
import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import NamedTuple, TypeAlias, cast

from ukernel.core.sizes import Int, maybe, most
from ukernel.core.sizes.nodes import Op, SizeNode, Word
from ukernel.core.sizes.paths import NotOpen, Path, every_path
from ukernel.core.sizes.polynomials import Terms
from ukernel.core.sizes.proxies import plain, variable
from ukernel.core.sizes.ranges import Ranges
from ukernel.core.sizes.tape import WORD_BYTES, Tape, slot_word
from ukernel.core.strided import Strided
from ukernel.planning.launch import Launch
from ukernel.planning.recording import PlanRecording
from ukernel.runtime.runners import NotRecordable
from ukernel.runtime.tracing import NO_VALID_SIZES

StepOperand: TypeAlias = Strided | Int

_FALSE, _TRUE = 0, 2  # an operand that is a constant has twice its value


class _TracedPath(NamedTuple):
    """One tape of a step, and the operand that has its workspace's bytes after its prologue."""

    tape: Tape
    workspace: int


class _TracedStep(NamedTuple):
    """A step's paths, and the caller's slots that say which is taken.

    `arguments` are the instructions that give it its sizes. Its arrays' addresses go to the slots
    from `addresses` on, and its frame starts at the caller's slot `frame`.
    """

    paths: Sequence[_TracedPath]
    taken: range
    frame: int
    arguments: Sequence[Word]
    addresses: int


class Steps:
    """Adds steps to a plan that is being traced for every size, outside any loop or branch.

    They use the same memory for their own work. So the plan must take its own memory before it
    makes this, and call `finish` after the last step.
    """

    def __init__(self, launch: Launch) -> None:
        launch.may_use_workers |= maybe(launch.threads > 1)  # in the loops of any step
        assert launch.tape.ranges is not None
        self._launch, self._tape, self._ranges = launch, launch.tape, launch.tape.ranges
        self._workspace = launch.memory(0)
        self._needs: list[Int] = [0]
        self._traced: dict[Hashable, _TracedStep] = {}
        self._frame = range(0)

    def add(self, plan: Callable[..., None], *operands: StepOperand) -> None:
        """Run `plan(launch, *operands)`. An equal plan on the same layouts is traced only once."""
        unknowns: dict[int, SizeNode] = {}

        def terms_of(size: Int) -> Terms:
            polynomial, nodes = self._ranges.expanded(plain(size))
            unknowns.update(nodes)
            return tuple(sorted(polynomial.items()))

        threads = terms_of(self._launch.threads)
        layouts = tuple(tuple(map(terms_of, _sizes_of(x))) for x in operands)
        arrays = [x for x in operands if isinstance(x, Strided)]
        key = plan, layouts, *[x.dtype for x in arrays]
        if key not in self._traced:
            self._traced[key] = self._trace(plan, operands, layouts, threads, unknowns)
        step, tape = self._traced[key], self._tape

        words = [*step.arguments, *_move(step.frame, self._launch.word(self._workspace))]
        for slot, array in enumerate(arrays, step.frame + step.addresses):
            words += _move(slot, self._launch.word(array.address))
        for path, slot in zip(step.paths, step.taken, strict=True):
            run = _on_a_frame(step.frame, slot, [*path.tape.prologue.words, *path.tape.body.words])
            words += _when(slot_word(slot), [*run, *_require(slot, _TRUE)])
        tape.body.words += words

    def finish(self) -> None:
        """Reserve the memory that the most demanding step needs."""
        self._launch.memory(functools.reduce(most, self._needs))

    def _trace(
        self,
        plan: Callable[..., None],
        operands: Sequence[StepOperand],
        layouts: Sequence[Sequence[Terms]],
        threads: Terms,
        unknowns: dict[int, SizeNode],
    ) -> _TracedStep:
        """The step's sizes are the same polynomials as its caller's, in variables of its own."""
        first_size = 0

        def trace(path: Path) -> _TracedPath:
            nonlocal first_size
            ranges = Ranges()
            tape = Tape(ranges, path)
            launch = PlanRecording(1, tape, self._launch.destination)
            launch.kept, launch.recipes = self._launch.kept, self._launch.recipes
            first_size, sizes = tape.next_slot, {}
            for number, node in unknowns.items():
                sizes[number] = variable(tape, tape.prologue, tape.reserve())
                if math.isfinite(low := self._ranges.interval(node).low):
                    ranges.declare(cast("SizeNode", sizes[number]), int(low))

            def size_from(terms: Terms) -> Int:
                return sum(math.prod(map(sizes.__getitem__, m)) * factor for m, factor in terms)

            launch.threads = size_from(threads)
            pairs = zip(operands, layouts, strict=True)
            plan(launch, *[_rebuilt(launch, x, list(map(size_from, terms))) for x, terms in pairs])
            workspace = launch.word(launch.workspace_bytes)
            launch.close()
            return _TracedPath(tape, workspace)

        try:
            paths = [traced for _, traced in every_path(trace)]
        except NotOpen as obstacle:
            raise NotRecordable(str(obstacle)) from None
        if not paths:
            raise NotRecordable(NO_VALID_SIZES)

        frame = self._frame_of(max(path.tape.slot_count for path in paths))
        arguments: list[Word] = []
        for slot, node in enumerate(unknowns.values(), frame + first_size):
            arguments += _move(slot, self._tape.word(node))
        first = self._tape.reserve(len(paths))
        taken = range(first, first + len(paths))
        step = _TracedStep(paths, taken, frame, arguments, first_size + len(unknowns))
        self._choose_a_path(step)
        return step

    def _choose_a_path(self, step: _TracedStep) -> None:
        """Add to the prologue what finds the step's path and its memory, or fails."""
        tape = self._tape
        is_unserved, need = tape.reserve(), tape.reserve()
        words = [*step.arguments, *_move(is_unserved, _TRUE)]
        for path, slot in zip(step.paths, step.taken, strict=True):
            size = _in_the_callers_frame(path.workspace, step.frame)
            served = _when(slot_word(slot), [*_move(need, size), *_move(is_unserved, _FALSE)])
            attempt = _on_a_frame(step.frame, slot, path.tape.prologue.words)
            words += *_move(slot, _FALSE), *_when(slot_word(is_unserved), [*attempt, *served])
        tape.prologue.words += *words, *_require(is_unserved, _FALSE)
        self._needs.append(variable(tape, tape.prologue, need))

    def _frame_of(self, slots: int) -> int:
        """Steps run one at a time, so they share their slots. The room doubles as it is needed."""
        if slots > len(self._frame):
            count = max(slots, 2 * len(self._frame))
            first = self._tape.reserve(count)
            self._frame = range(first, first + count)
        return self._frame.start


def _sizes_of(operand: StepOperand) -> tuple[Int, ...]:
    return (*operand.shape, *operand.strides) if isinstance(operand, Strided) else (operand,)


def _rebuilt(launch: Launch, operand: StepOperand, sizes: Sequence[Int]) -> StepOperand:
    """An operand with these sizes. An array's address is in the step's next slot."""
    if not isinstance(operand, Strided):
        return sizes[0]
    shape, strides = tuple(sizes[: operand.ndim]), tuple(sizes[operand.ndim :])
    address = launch.variable(launch.tape.body)
    return replace(operand, address=address, shape=shape, strides=strides, source=None)


def _in_the_callers_frame(operand: int, frame: int) -> int:
    """A step's operand, as its caller names it. Odd operands are slots, and others constants."""
    return slot_word(frame + operand // 2) if operand % 2 else operand


def _move(slot: int, operand: int) -> list[Word]:
    return [Op.ADD, slot, operand, 0]


def _require(slot: int, operand: int) -> list[Word]:
    return [Op.REQUIRE_EQUAL, 0, slot_word(slot), operand]


def _when(condition: int, words: Sequence[Word]) -> list[Word]:
    return [Op.BRANCH, WORD_BYTES * (3 + len(words)), condition, *words]


def _on_a_frame(frame: int, result: int, words: Sequence[Word]) -> list[Word]:
    return [Op.STEP, WORD_BYTES * (4 + len(words)), frame, result, *words]
