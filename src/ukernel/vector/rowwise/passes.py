"""Derives the passes over a row that a row-wise body needs, from its values' dependencies.

A reduction belongs to the first pass in which all that its operand depends on is known. So softmax
has one pass for the maximum, one for the sum, and a last one that writes the output.
"""

import contextlib
import functools
import itertools
import operator
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, cast

from ukernel.codegen.control import Variable, when
from ukernel.codegen.ir import Function
from ukernel.codegen.lanes import any_lane
from ukernel.codegen.memory import Pointer, pointer_parameters
from ukernel.codegen.spans import Span
from ukernel.codegen.targets import Target
from ukernel.codegen.values import Vec
from ukernel.codegen.views import View
from ukernel.process.lock import built_once, cached_property
from ukernel.vector.formula import rebuilt
from ukernel.vector.rowwise.order import LANES, Mean, Reduction, Search, Sum
from ukernel.vector.rowwise.reductions import Trace
from ukernel.vector.statements import constant
from ukernel.vector.tracing import naming_the_line, writing

_MAX_CACHED_BODIES = 1024
# The plain reductions and searches have fewer instructions than this, and a softmax has over 60.
_MAX_LIGHT_INSTRUCTIONS = 16


class Operand(NamedTuple):
    """An input or an output. One that is not a row has a single value for each row."""

    dtype: str
    is_row: bool


class Body(NamedTuple):
    """A row-wise formula's shape, as `Arguments.shape_of` gives it, and its operands.

    The last `constant_rows` of the inputs are the arrays among the formula's arguments. A body that
    `returns_totals` returns the results of its reductions, in place of what it computes from them.
    """

    shape: tuple[Any, ...]
    inputs: tuple[Operand, ...]
    outputs: tuple[Operand, ...]
    constant_rows: int
    returns_totals: bool = False

    def run(self, trace: Trace, data: Pointer, values: Sequence[Vec]) -> Trace:
        """Trace the body on a value for each input. `data` points to the formula's numbers."""
        given = len(values) - self.constant_rows
        with trace.running():
            returned = rebuilt(self.shape, data, values[given:])(*values[:given])
        trace.outputs = returned if isinstance(returned, tuple) else (returned,)
        if self.returns_totals:
            trace.outputs = tuple(itertools.starmap(trace.result_of, enumerate(trace.reductions)))
        return trace


class Pass(NamedTuple):
    """One pass over a row: the inputs that it reads, and the reductions that it finds, by number.

    If it `reads_only_elements`, its terms depend on no position, length or earlier result. If it
    `is_rare`, all its reductions are under `only_where`.
    """

    reads: frozenset[int]
    finds: tuple[int, ...]
    reads_only_elements: bool = False
    is_rare: bool = False


class Kept(NamedTuple):
    """The pass that stores a body's `kept` value, and the output that holds it until the last."""

    pass_number: int
    output: int


@dataclass(frozen=True, eq=False)
class Passes:
    """A body, the `reducing` passes that find its reductions, and the `last`, which writes rows.

    `passes[number]` is one of those. `instructions` is the length of the body in IR, which serves
    to estimate the time to run it and to compile it.
    """

    body: Body
    reductions: tuple[Reduction, ...]
    reducing: tuple[Pass, ...]
    last: Pass
    kept: Kept | None
    instructions: int

    @property
    def writes_rows(self) -> bool:
        """Whether any output is a row."""
        return any(output.is_row for output in self.body.outputs)

    @property
    def is_light(self) -> bool:
        """Whether the body is so short that loops around it cost much, and unrolling it little."""
        return self.instructions <= _MAX_LIGHT_INSTRUCTIONS

    @property
    def takes_any_order(self) -> bool:
        """Whether just one operand is a row, and its elements may be read in any order."""
        rows = sum(x.is_row for x in (*self.body.inputs, *self.body.outputs))
        if rows != 1 or self.depends_on_order:
            return False
        return all(each.reads_only_elements for each in self.reducing)

    @property
    def depends_on_order(self) -> bool:
        """Whether the order of the terms changes the result of any reduction."""
        return any(each.depends_on_order for each in self.reductions)

    @property
    def only_reduces(self) -> bool:
        """Whether there is one pass, of rows' elements alone, so that blocks are independent."""
        if len(self.reducing) != 1 or self.writes_rows or self[0].is_rare:
            return False
        return self[0].reads_only_elements and all(x.is_row for x in self.body.inputs)

    @cached_property
    def for_blocks(self) -> "Passes":
        """The one pass of a body that `only_reduces`, taking blocks as rows and giving totals."""
        totals = tuple(Sum(x.given) if isinstance(x, Mean) else x for x in self.reductions)
        outputs = tuple(Operand(each.result, False) for each in totals)
        body = self.body._replace(outputs=outputs, returns_totals=True)
        return replace(self, body=body, reductions=totals, last=Pass(frozenset(), ()))

    @cached_property
    def without_kept(self) -> "Passes":
        """The same passes, each of which computes the body's kept value again."""
        return self if self.kept is None else replace(self, kept=None)

    def sole_reduction(self, number: int) -> Reduction | None:
        """Return a pass's reduction if it does nothing else, in which case it may exit early."""
        finds = self[number].finds
        return self.reductions[finds[0]] if len(finds) == 1 and not self.keeps_in(number) else None

    def keeps_in(self, number: int) -> bool:
        """Whether a pass stores the kept value."""
        return self.kept is not None and self.kept.pass_number == number

    def follows(self, number: int) -> int | None:
        """Return the `Extreme` in whose best block a pass may start, if that is a search."""
        search = self.sole_reduction(number)
        return search.follows if isinstance(search, Search) else None

    def is_followed(self, k: int) -> bool:
        """Whether a later pass needs the place of reduction k's best block."""
        return k in map(self.follows, range(len(self.reducing)))

    @property
    def usual_count(self) -> int:
        """The number of passes over a row that needs no rare pass."""
        return sum(not each.is_rare for each in self.reducing) + self.writes_rows

    def __getitem__(self, number: int) -> Pass:
        return (*self.reducing, self.last)[number]


class Reader:
    """Traces a body inside a routine. `found` has the results of the passes so far."""

    def __init__(self, passes: Passes, data: Pointer, length: Vec) -> None:
        self.passes, self.length, self._data = passes, length, data
        self.found: dict[int, Vec] = {}

    def trace(self, values: Mapping[int, Vec], position: Vec, recalled: Vec | None = None) -> Trace:
        """Trace the body on these inputs, by number. Those that a pass does not read are 0."""

        def result_of(number: int, reduction: Reduction) -> Vec:
            return self.found.get(number, constant(0, reduction.result))

        body = self.passes.body
        given = [values.get(k, constant(0, x.dtype)) for k, x in enumerate(body.inputs)]
        return body.run(Trace(position, self.length, result_of, recalled), self._data, given)

    def trace_keeping(
        self, number: int, values: Mapping[int, Vec], position: Vec, kept: View | None, span: Span
    ) -> Trace:
        """Trace the body for a pass, which stores its kept value in `kept[span]` or loads it."""
        if kept is None or self.passes.kept is None or number < self.passes.kept.pass_number:
            return self.trace(values, position)
        if number > self.passes.kept.pass_number:
            return self.trace(values, position, recalled=kept[span])
        trace = self.trace(values, position)
        kept[span] = cast(Vec, trace.kept)
        return trace

    def needs(self, number: int, values: Mapping[int, Vec]) -> Vec:
        """Whether any of the current rows needs a pass. `values` are their per-row inputs."""
        if not self.passes[number].is_rare:
            return constant(True, "bool")
        conditions = self.trace(values, constant(0, "int64")).conditions
        wanted = (any_lane(cast(Vec, conditions[k])) for k in self.passes[number].finds)
        return functools.reduce(operator.or_, wanted)

    @contextlib.contextmanager
    def running_pass(
        self, number: int, values: Mapping[int, Vec], lanes: int | None
    ) -> Iterator[dict[int, Vec]]:
        """Enclose the code of a pass, which puts its results in the dictionary that is given.

        The code of a rare pass runs only if a row `needs` it. Otherwise its results are 0.
        """
        if not self.passes[number].is_rare:
            yield self.found
            return
        dtypes = {k: self.passes.reductions[k].result for k in self.passes[number].finds}
        variables = {k: Variable(constant(0, dtype, lanes)) for k, dtype in dtypes.items()}
        results: dict[int, Vec] = {}
        with when(self.needs(number, values), rarely=True):
            yield results
            for k, result in results.items():
                variables[k].value = result
        self.found |= {k: variable.value for k, variable in variables.items()}

    def per_row(self, values: Mapping[int, Vec]) -> dict[int, Vec]:
        """Compute the per-row outputs, by number, from the per-row inputs and the reductions."""
        outputs = self.passes.body.outputs
        if all(output.is_row for output in outputs):
            return {}
        results = self.trace(values, constant(0, "int64")).outputs
        return {k: results[k] for k, output in enumerate(outputs) if not output.is_row}


class _Probe:
    """A trace of a body on dummy values, which shows what each of its values depends on."""

    def __init__(self, target: Target, body: Body) -> None:
        self._fn = Function(target, "probe", "ptr")
        (self._memory,) = pointer_parameters(self._fn, 1)
        self._inputs = [self._memory.load(x.dtype, LANES) for x in body.inputs]
        self._position = self._memory.load("int64", LANES)
        length = self._memory.load("int64")
        self._results: list[Vec] = []
        with writing(self._fn), naming_the_line(body.shape[1]):
            trace = Trace(self._position, length, self._new_result)
            self.trace = body.run(trace, self._memory, self._inputs)
            _check_returned(self.trace.outputs, body.outputs)
        self.instructions = len(self._fn.lines())
        self._roots = {x.ref for x in (*self._inputs, self._position, length, *self._results)}
        pairs = zip(self._inputs, body.inputs, strict=True)
        self._rows = {value.ref for value, operand in pairs if operand.is_row}

    def inputs_of(self, *values: Vec) -> frozenset[int]:
        """Return the numbers of the inputs that these values depend on."""
        sources = frozenset[str]().union(*map(self._sources, values))
        return frozenset(k for k, x in enumerate(self._inputs) if x.ref in sources)

    def first_pass_for(self, value: Vec, pass_numbers: Sequence[int]) -> int:
        """Return the first pass that can compute a value, given the pass of each reduction."""
        pairs = zip(pass_numbers, self._results, strict=False)
        sources = self._sources(value)
        needed = [number for number, result in pairs if result.ref in sources]
        return max(needed, default=-1) + 1

    def varies_along_the_row(self, value: Vec) -> bool:
        return bool(self._sources(value) & {*self._rows, self._position.ref})

    def needs_only_elements(self, value: Vec) -> bool:
        return self._sources(value) <= self._rows

    def needs_rows_besides(self, kept: Vec, values: Sequence[Vec]) -> bool:
        """Whether any of the values depends on a row other than by way of the `kept` value."""
        roots = {*self._roots, kept.ref}
        return any(self._fn.sources(value, roots) & self._rows for value in values)

    def _sources(self, value: Vec) -> frozenset[str]:
        return self._fn.sources(value, self._roots)

    def _new_result(self, number: int, reduction: Reduction) -> Vec:
        self._results.append(self._memory.load(reduction.result))
        return self._results[-1]


def _derive(target: Target, body: Body) -> Passes:
    probe = _Probe(target, body)
    trace = probe.trace
    pass_numbers: list[int] = []  # of each reduction
    for operand, condition in zip(trace.operands, trace.conditions, strict=True):
        number = probe.first_pass_for(operand, pass_numbers)
        if condition is not None:
            if probe.varies_along_the_row(condition):
                raise TypeError("only_where needs one value for each row; given a whole row")
            number = max(number, probe.first_pass_for(condition, pass_numbers))
        pass_numbers.append(number)
    for k, (value, output) in enumerate(zip(trace.outputs, body.outputs, strict=True)):
        if not output.is_row and probe.varies_along_the_row(value):
            raise TypeError(f"output {k} has one value for each row, but the body returns a row")

    reducing = tuple(
        _reducing_pass(probe, tuple(k for k, own in enumerate(pass_numbers) if own == number))
        for number in range(max(pass_numbers, default=-1) + 1)
    )
    last = Pass(probe.inputs_of(*trace.outputs), finds=())
    kept = _where_to_keep(probe, body, reducing, pass_numbers)
    return Passes(body, tuple(trace.reductions), reducing, last, kept, probe.instructions)


derive = built_once(_derive, _MAX_CACHED_BODIES)


def _reducing_pass(probe: _Probe, finds: tuple[int, ...]) -> Pass:
    trace = probe.trace
    terms = [trace.operands[k] for k in finds]
    conditions = [mask for k in finds if (mask := trace.conditions[k]) is not None]
    searches = any(isinstance(trace.reductions[k], Search) for k in finds)
    return Pass(
        reads=probe.inputs_of(*terms, *conditions),
        finds=finds,
        reads_only_elements=not searches and all(map(probe.needs_only_elements, terms)),
        is_rare=len(conditions) == len(finds),
    )


def _where_to_keep(
    probe: _Probe, body: Body, reducing: Sequence[Pass], pass_numbers: Sequence[int]
) -> Kept | None:
    """Find a pass and an output to store the body's kept value. Without them it is recomputed."""
    trace = probe.trace
    if trace.kept is None:
        return None
    holder = Operand(trace.kept.dtype, is_row=True)
    number = probe.first_pass_for(trace.kept, pass_numbers)
    if holder not in body.outputs or number >= len(reducing) or reducing[number].is_rare:
        return None
    if not probe.inputs_of(trace.kept) <= reducing[number].reads:
        return None
    # The output may be an input, which the later passes then must not need.
    later = [x for x, own in zip(trace.operands, pass_numbers, strict=True) if own > number]
    if probe.needs_rows_besides(trace.kept, [*later, *trace.outputs]):
        return None
    return Kept(number, body.outputs.index(holder))


def _check_returned(returned: Sequence[object], outputs: Sequence[Operand]) -> None:
    if len(returned) != len(outputs) or not all(isinstance(x, Vec) for x in returned):
        given = ", ".join("a vector" if isinstance(x, Vec) else repr(x) for x in returned)
        raise TypeError(f"the body must return {len(outputs)} vector(s); it returned {given}")
