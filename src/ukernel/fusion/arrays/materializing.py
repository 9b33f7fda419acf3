"""Computing pending values: as one graph where that repays its launch, and otherwise in NumPy."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ukernel.core.dtypes import Array
from ukernel.core.errors import BackendError, is_an_interruption
from ukernel.fusion.arrays import costs, joins
from ukernel.fusion.arrays.programs import GraphProgram, Programs
from ukernel.fusion.arrays.values import Graph, Lazy, packed_strides, pending_under, strides_of
from ukernel.fusion.graph import primitives, savings
from ukernel.fusion.graph.steps import COSTLY
from ukernel.fusion.source.hooks import Sites

_TOO_LARGE_TO_STORE = 1 << 24  # elements of a broadcast value
_COMPILING_BUDGET = 2000  # the cost of the graphs that one call may compile, in a few seconds
_MIN_CHARGE = 160  # since any graph takes some tenths of a second
_MANY_PROGRAMS = 64  # beyond which a function's graphs are compiled only if they recur

Targets = dict[Lazy, Array | None]


class Observer:
    """What `explain` and `watch` are told of a call."""

    #: The cost of the graphs that the call may compile.
    budget: float = _COMPILING_BUDGET

    def note_exit(self, reason: str, advice: str) -> None:
        """The function leaves the graph on the present line."""

    def note_loop(self, outcome: str) -> None:
        """The loop on the present line does not run in the tracer."""

    def note_function(self, path: str, sites: Sites) -> None:
        """The tracer enters a function in this file, which has these loops."""

    def run(self, program: GraphProgram, inputs: Sequence[Any], out: Any, pin: str | None) -> Any:
        """Run one graph."""
        return program.operator(*inputs, out=out, kernel=pin)


class Materializer(costs.Ledger):
    """The part of a call that runs things. With a `pin`, every step runs on that implementation."""

    __slots__ = ("budget", "observer", "pin", "programs", "threshold")

    def __init__(self, programs: Programs, pin: str | None, observer: Observer | None) -> None:
        super().__init__()
        self.programs, self.pin, self.observer = programs, pin, observer
        #: The bytes from which a step is deferred.
        self.threshold = 0 if pin else costs.LARGE
        self.budget = observer.budget if observer else _COMPILING_BUDGET

    def compute(self, roots: Sequence[Lazy], outs: Sequence[Array | None] = ()) -> None:
        """Give these pending values their arrays, which are the `outs` if there are any."""
        targets: Targets = dict(zip(roots, outs, strict=True)) if outs else dict.fromkeys(roots)
        for value in roots:
            if value.call is None:
                self._assemble(value, targets.pop(value))
        if not (targets := {x: out for x, out in targets.items() if x.array is None}):
            return
        steps = pending_under(targets)
        saving, is_exact = 0.0, True
        for step in steps:
            saving += step.saving
            is_exact = is_exact and step.call.has_numpys_bits
            if step.cost >= COSTLY and step not in targets and _is_worth_storing(step):
                targets[step] = None

        self.gain -= saving  # it was credited on the hope that nothing would be stored
        net_saving = saving - costs.PER_GRAPH
        for value, out in targets.items():
            if out is None:
                net_saving -= savings.of_bytes(value.nbytes)
        debt = self.price_of_other_bits() if self.has_numpys_bits and not is_exact else 0
        if net_saving <= max(debt, 0) and not self.pin:
            self._step_by_step(steps, targets, keeps_bits=False)
            return
        self.gain += net_saving
        self.has_numpys_bits &= is_exact
        if not self._run_as_one(steps, targets):
            self._step_by_step(steps, targets, keeps_bits=len(steps) > 1)

    def array_of(self, source: Any) -> Any:
        """The array of a value, which is computed if need be. Any other source is as it is."""
        if type(source) is not Lazy:
            return source
        if source.array is None:
            self.compute([source])
        return source.array

    def _run_as_one(self, steps: Sequence[Lazy], targets: Targets) -> bool:
        """Returns whether the graph has run. It has not if there is no code for it."""
        graph = Graph(steps, list(targets))
        program = self._program_for(graph)
        if program is None or program.is_broken:
            return False
        try:
            self._run(program, graph, list(targets.values()))
        except BackendError as error:
            if (self.pin and len(steps) == 1) or is_an_interruption(error):
                raise
            program.is_broken = not self.pin
            return False
        return True

    def _program_for(self, graph: Graph) -> GraphProgram | None:
        programs = self.programs
        if (program := programs.get(graph.key)) is not None:
            if program.fits(graph):
                return program
            self.budget -= _MIN_CHARGE
            return programs.add(graph.key, program.loosened(graph))
        if len(graph.steps) > 1 and not any(x.is_broadcast for x in graph.steps):
            is_restless = programs.made > _MANY_PROGRAMS and not programs.has_recurred(graph.key)
            if self.budget <= 0 or is_restless:
                return None
        self.budget -= max(sum(x.call.cost for x in graph.steps), _MIN_CHARGE)
        return programs.add(graph.key, GraphProgram(programs.name, graph))

    def _run(self, program: GraphProgram, graph: Graph, outs: list[Array | None]) -> None:
        roots, arrays, boxes = graph.roots, graph.arrays, None
        if has_joins := Lazy in map(type, arrays):
            arrays = [x if joins.is_joined(x) else self.array_of(x) for x in arrays]
        results = [x.empty() if out is None else out for x, out in zip(roots, outs, strict=True)]
        if has_joins and program.operator.chain.keeps_places:
            boxes = joins.boxes(arrays, results)
        if boxes:
            for parts in boxes:
                self._launch(program, parts[: len(arrays)], graph, parts[len(arrays) :])
        else:
            arrays = list(map(self.array_of, arrays)) if has_joins else arrays
            self._launch(program, arrays, graph, results)
        for value, array in zip(roots, results, strict=True):
            value.set_array(array)

    def _launch(
        self, program: GraphProgram, arrays: list[Array], graph: Graph, results: list[Array]
    ) -> None:
        inputs, out = program.inputs(arrays, graph.numbers), program.outputs(results)
        if self.observer:
            self.observer.run(program, inputs, out, self.pin)
        elif self.pin:
            program.operator(*inputs, out=out, kernel=self.pin)
        else:
            program.operator(*inputs, out=out)

    def _step_by_step(self, steps: list[Lazy], targets: Targets, *, keeps_bits: bool) -> None:
        """In NumPy. To keep the bits that the graph would give, inexact steps run on their bodies.

        It empties `steps`, so that each result is freed after its last use.
        """
        steps.reverse()
        with np.errstate(all="ignore"):  # deferred steps give no warnings, wherever they run
            while steps:
                step = steps.pop()
                if step.array is not None:  # a join or a selection has needed it
                    continue
                call = step.call
                is_ours = (keeps_bits and not call.has_numpys_bits) or call.in_numpy is None
                if not (is_ours and self._run_as_one([step], {step: None})):
                    self._in_numpy(step, is_kept=step.is_owned or targets.get(step, 0) is None)
        for value, out in targets.items():
            if out is not None:
                out[...] = value.array

    def _in_numpy(self, value: Lazy, *, is_kept: bool) -> None:
        """One that `is_kept` becomes the function's array, so it needs its own memory and order."""
        operands = [
            self.array_of(x)[()] if type(x) is Lazy and x.is_scalar else self.array_of(x)
            for x in value.sources
        ]
        result = np.asarray(value.call.in_numpy(*operands))
        is_new = result.flags.owndata and not any(result is x for x in operands)
        if is_kept and not (is_new and _is_laid_out_for(value, result)):
            array = value.empty()
            array[...] = result
            result = array
        value.set_array(result)

    def _assemble(self, value: Lazy, out: Array | None) -> None:
        """Compute a selection or a join."""
        if value.array is not None:
            return
        if value.places is None:
            whole, mask = map(self.array_of, value.sources)
            self.gain += savings.of_a_mask(mask, by_indices=True)
            value.set_array(primitives.selected(whole, mask))
        elif joins.is_a_part(value):
            corner = tuple(-k for k in value.places[0])
            value.set_array(self.array_of(value.sources[0])[joins.box_at(corner, value.shape)])
        else:
            self._join(value, value.empty() if out is None else out)
        if out is not None and value.array is not out:
            out[...] = value.array

    def _join(self, value: Lazy, array: Array) -> None:
        self.gain -= value.saving
        pending, places = [], []
        for piece, place in joins.pieces_in(value, array):
            if type(piece) is Lazy and piece.array is None and piece.call:
                pending.append(piece.twin())  # the piece itself must not share this memory
                places.append(place)
            else:
                place[...] = self.array_of(piece)
        if pending:
            self.compute(pending, places)
        value.set_array(array)


def _is_worth_storing(value: Lazy) -> bool:
    """Whether the function may use a costly value again, which would then be computed twice."""
    if not value.is_owned:
        return False
    if not value.is_broadcast:
        return True
    return value.size < _TOO_LARGE_TO_STORE and not value.call.has_numpys_bits


def _is_laid_out_for(value: Lazy, array: Array) -> bool:
    if value.order is None:
        return bool(array.flags.c_contiguous)
    return strides_of(array) == [step * array.itemsize for step in packed_strides(value)]
