"""Computing pending values: as one graph where that pays, or else a step at a time."""

import contextvars
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ukernel.core.dtypes import Array
from ukernel.core.errors import BackendError
from ukernel.fusion.arrays import joins
from ukernel.fusion.arrays.programs import Program, Programs
from ukernel.fusion.arrays.values import Graph, Value, pending_under
from ukernel.fusion.graph.steps import COSTLY

#: Below this many bytes, NumPy does an exact step sooner than it can be noted.
WORTH_DEFERRING = 1 << 18
_WORTH_A_LOOP = 1 << 18  # elements, for a single step that NumPy could do
_TOO_LARGE_TO_STORE = 1 << 24  # elements of a spread value
_COMPILING_BUDGET = 288  # the cost of the graphs that one call may compile; it is about a second
_LEAST_CHARGE = 24
_MANY_PROGRAMS = 64


def _errstate() -> tuple[contextvars.ContextVar[Any], Any]:
    with np.errstate(all="ignore"):
        ((variable, quiet),) = contextvars.copy_context().items()
    return variable, quiet


# Entering `np.errstate` for each step would cost as much as the step.
_ERRSTATE, _QUIET = contextvars.Context().run(_errstate)
_modes: list[tuple[object, bool]] = [(None, False)]


class Settling:
    """The part of a call that runs things. `least` is the bytes from which steps are deferred."""

    __slots__ = ("_budget", "_quietly", "_run", "_state", "least", "pin", "programs")

    def __init__(self, programs: Programs, least: int, pin: str | None) -> None:
        self.programs, self.least, self.pin = programs, least, pin
        self._budget = _COMPILING_BUDGET
        self._run: Any = None  # it is `None` whenever the `errstate` may have changed
        self._state: Any = ...
        self._quietly: Any = None

    def runner(self) -> Callable[..., Any]:
        """What calls NumPy with no warnings. Under an `errstate` that raises, `operator.call`."""
        state = _ERRSTATE.get(None)
        if state is not self._state:
            seen, is_strict = _modes[0]
            if state is not seen:
                is_strict = not {"ignore", "warn"}.issuperset(np.geterr().values())
                _modes[0] = state, is_strict
            context = contextvars.copy_context()
            context.run(_ERRSTATE.set, _QUIET)
            self._state, self._quietly = state, operator.call if is_strict else context.run
        self._run = self._quietly
        return self._quietly  # type: ignore[no-any-return]

    def compute(self, roots: Sequence[Value], outs: Sequence[Array | None] = ()) -> None:
        """Give these pending values their arrays, which are the `outs` if there are any."""
        targets = dict(zip(roots, outs or [None] * len(roots), strict=True))
        for value in roots:
            if value.call is None:
                self._join(value, targets.pop(value))
        if not (roots := [x for x in targets if x.array is None]):
            return None
        steps = pending_under(roots)
        if len(steps) > len(roots):
            roots += [x for x in steps if x.cost >= COSTLY and x not in targets and _is_wanted(x)]
        if (
            len(steps) == 1
            and steps[0].call.is_numpys
            and self.least
            and steps[0].size < _WORTH_A_LOOP
        ):
            return self._in_numpy(steps[0], targets[roots[0]])
        graph = Graph(steps, roots)
        if program := self._program_for(graph):
            try:
                return self._as_one(program, graph, [targets.get(x) for x in roots])
            except BackendError:  # it has too many arrays or stages for one plan
                if len(steps) == 1:
                    raise
        del graph
        for k, step in enumerate(steps):
            steps[k] = None  # type: ignore[call-overload]
            if step.call.is_numpys:
                self._in_numpy(step, None)
            else:
                self.compute([step])
        for value, out in targets.items():
            if out is not None:
                out[...] = value.array
        return None

    def run(self, program: Program, inputs: Sequence[Any], out: Any) -> Any:
        """One graph's results."""
        if self.pin is None:
            return program.operator(*inputs, out=out)
        return program.operator(*inputs, out=out, kernel=self.pin)

    def _program_for(self, graph: Graph) -> Program | None:
        programs = self.programs
        if (program := programs.get(graph.key)) is not None:
            return program
        if len(graph.steps) > 1 and not any(x.is_spread for x in graph.steps):
            is_restless = programs.made > _MANY_PROGRAMS and not programs.has_recurred(graph.key)
            if self._budget <= 0 or is_restless:
                return None
        self._budget -= max(sum(x.call.cost for x in graph.steps), _LEAST_CHARGE)
        return programs.add(graph.key, Program(programs.name, graph))

    def _as_one(self, program: Program, graph: Graph, outs: list[Array | None]) -> None:
        roots, boxes = graph.roots, None
        if Value in map(type, graph.arrays):
            if program.operator.chain.keeps_places and len({x.shape for x in roots}) == 1:
                boxes = joins.boxes(graph.arrays, roots[0].shape)
            if not boxes:
                graph.arrays = list(map(self._at_hand, graph.arrays))
        if (inputs := program.inputs(graph.arrays, graph.numbers)) is None:
            self._budget -= _LEAST_CHARGE
            program = self.programs.add(graph.key, program.loosened(graph))
            inputs = program.inputs(graph.arrays, graph.numbers) or []
        if len(roots) == 1 and outs[0] is None and roots[0].order is None and not boxes:
            return roots[0].settle_as(self.run(program, inputs, None))
        arrays = [x.empty() if out is None else out for x, out in zip(roots, outs, strict=True)]
        for box in boxes or ():
            parts = [joins.part_of(x, *box) for x in (*inputs, *arrays)]
            self.run(program, parts[: len(inputs)], tuple(parts[len(inputs) :]))
        if not boxes:
            self.run(program, inputs, tuple(arrays))
        for value, array in zip(roots, arrays, strict=True):
            value.settle_as(array)
        return None

    def _in_numpy(self, value: Value, out: Array | None) -> None:
        operands = list(map(self._at_hand, value.sources))
        result = np.asarray((self._run or self.runner())(value.call.in_numpy, *operands))
        is_new = result.flags.owndata and value.call.meaning.order != "like"
        if out is None and not is_new and not _is_laid_out_for(value, result):
            out = value.empty()
        if out is not None:
            out[...] = result
        value.settle_as(result if out is None else out)

    def _join(self, value: Value, out: Array | None) -> None:
        if value.array is not None:
            return None
        if joins.is_a_part(value) and out is None:
            whole = self._at_hand(value.sources[0])
            return value.settle_as(
                joins.part_of(whole, tuple(-k for k in value.places[0]), value.shape)
            )
        array, pending, places = value.empty() if out is None else out, [], []
        for piece, place in joins.pieces_in(value, array):
            if type(piece) is Value and piece.array is None and piece.call:
                pending.append(piece.twin())  # the piece itself must not share this memory
                places.append(place)
            else:
                place[...] = self._at_hand(piece)
        if pending:
            self.compute(pending, places)
        return value.settle_as(array)

    def _at_hand(self, source: Any) -> Any:
        if type(source) is not Value:
            return source
        if source.array is None:
            self.compute([source])
        return source.array


def _is_wanted(value: Value) -> bool:
    """Whether the function will use a value again, which is then better stored."""
    if value.owner is None or value.owner() is None:
        return False
    return not value.is_spread or (value.size < _TOO_LARGE_TO_STORE and not value.call.is_numpys)


def _is_laid_out_for(value: Value, array: Array) -> bool:
    return array.flags.owndata and (value.order is None) == array.flags.c_contiguous
