"""The passes that a row-wise body needs, worked out from what each of its values depends on."""

import functools
import itertools
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from ukernel.codegen.control import Variable, when
from ukernel.codegen.ir import Function, names_in
from ukernel.codegen.lanes import any_lane
from ukernel.codegen.memory import Pointer, pointer_parameters
from ukernel.codegen.targets import Target
from ukernel.codegen.values import Vec
from ukernel.process.lock import built_once
from ukernel.vector.formula import rebuilt
from ukernel.vector.rowwise.order import LANES, Mean, Reduction, Search, Sum
from ukernel.vector.rowwise.reductions import Trace
from ukernel.vector.statements import constant
from ukernel.vector.tracing import naming_the_line, writing

_BODIES_KEPT = 1024


class Operand(NamedTuple):
    """An input or an output. One that is not a row has a single value for each row."""

    dtype: str
    is_row: bool


class Body(NamedTuple):
    """A formula's shape and its operands. Its `arrays` constants are the last of the inputs.

    One that `is_raw` returns the results of its reductions, and not what it makes of them.
    """

    shape: tuple[Any, ...]
    inputs: tuple[Operand, ...]
    outputs: tuple[Operand, ...]
    arrays: int
    is_raw: bool = False

    def run(self, trace: Trace, data: Pointer, values: Sequence[Vec]) -> Trace:
        given = len(values) - self.arrays
        with trace.running():
            returned = rebuilt(self.shape, data, values[given:])(*values[:given])
        trace.outputs = returned if isinstance(returned, tuple) else (returned,)
        if self.is_raw:
            trace.outputs = tuple(itertools.starmap(trace.result_of, enumerate(trace.reductions)))
        return trace


class Pass(NamedTuple):
    """One walk along a row: the inputs that it reads, and the reductions that it finds.

    If it `is_plain`, its terms depend on nothing but the rows' elements. If it `is_rare`, all its
    reductions are under `only_where`.
    """

    reads: frozenset[int]
    finds: tuple[int, ...]
    is_plain: bool = False
    is_rare: bool = False


@dataclass(frozen=True, eq=False)
class Passes:
    """A body, the `reducing` passes that find its reductions, and the `last`, which writes rows.

    `kept` is the pass that stores the value which the body wants kept, and the output that holds
    it. `steps` counts the body's instructions.
    """

    body: Body
    reductions: tuple[Reduction, ...]
    reducing: tuple[Pass, ...]
    last: Pass
    kept: tuple[int, int] | None
    steps: int

    @property
    def writes_rows(self) -> bool:
        return any(output.is_row for output in self.body.outputs)

    @property
    def takes_any_order(self) -> bool:
        """Whether the order of the one row's elements changes nothing."""
        rows = sum(x.is_row for x in (*self.body.inputs, *self.body.outputs))
        return rows == 1 and not self.rounds and all(each.is_plain for each in self.reducing)

    @property
    def rounds(self) -> bool:
        """Whether any of the reductions does."""
        return any(each.rounds for each in self.reductions)

    @property
    def only_reduces(self) -> bool:
        """Whether it is one plain pass over rows alone, so that any part of them may go first."""
        is_one = len(self.reducing) == 1 and self[0].is_plain and not self[0].is_rare
        return is_one and not self.writes_rows and all(x.is_row for x in self.body.inputs)

    @functools.cached_property
    def for_blocks(self) -> "Passes":
        """The same one pass, for rows that are blocks. Its outputs are their totals."""
        totals = tuple(Sum(x.given) if isinstance(x, Mean) else x for x in self.reductions)
        outputs = tuple(Operand(each.result, False) for each in totals)
        body = self.body._replace(outputs=outputs, is_raw=True)
        return replace(self, body=body, reductions=totals, last=Pass(frozenset(), ()))

    def lone(self, number: int) -> Reduction | None:
        """A pass's reduction, if it does nothing else, and so may stop when that is settled."""
        finds, keeps = self[number].finds, self.kept and self.kept[0] == number
        return self.reductions[finds[0]] if len(finds) == 1 and not keeps else None

    def follows(self, number: int) -> int | None:
        """The reduction in whose best block a pass may start."""
        search = self.lone(number)
        return search.follows if isinstance(search, Search) else None

    def is_followed(self, k: int) -> bool:
        """Whether a pass wants the place of this reduction's best block."""
        return k in map(self.follows, range(len(self.reducing)))

    @property
    def usual(self) -> int:
        """How many times an ordinary row is walked along."""
        return sum(not each.is_rare for each in self.reducing) + self.writes_rows

    def __getitem__(self, number: int) -> Pass:
        return (*self.reducing, self.last)[number]


class Reader:
    """Traces a body inside a routine. `found` has the results of the passes so far."""

    def __init__(self, passes: Passes, data: Pointer, length: Vec) -> None:
        self.passes, self.length, self._data = passes, length, data
        self.found: dict[int, Vec] = {}

    def trace(self, values: Mapping[int, Vec], position: Vec, recalled: Vec | None = None) -> Trace:
        """The body on these inputs, by number. Zeros stand in for the others."""

        def result_of(number: int, reduction: Reduction) -> Vec:
            return self.found.get(number, constant(0, reduction.result))

        body = self.passes.body
        given = [values.get(k, constant(0, x.dtype)) for k, x in enumerate(body.inputs)]
        return body.run(Trace(position, self.length, result_of, recalled), self._data, given)

    def needs(self, number: int, values: Mapping[int, Vec]) -> Vec:
        """Whether any row at hand needs a pass. `values` are the inputs that are not rows."""
        if not self.passes[number].is_rare:
            return constant(True, "bool")
        conditions: Any = self.trace(values, constant(0, "int64")).conditions
        wanted = (any_lane(conditions[k]) for k in self.passes[number].finds)
        return functools.reduce(operator.or_, wanted)

    def finding(
        self, number: int, values: Mapping[int, Vec], lanes: int | None
    ) -> Iterator[dict[int, Vec]]:
        """Gives, once, a place for a pass's results. The loop's body runs if it `needs` to."""
        if not self.passes[number].is_rare:
            yield self.found
            return
        dtypes = {k: self.passes.reductions[k].result for k in self.passes[number].finds}
        held = {k: Variable(constant(0, dtype, lanes)) for k, dtype in dtypes.items()}
        results: dict[int, Vec] = {}
        with when(self.needs(number, values), rarely=True):
            yield results
            for k, result in results.items():
                held[k].value = result
        self.found |= {k: variable.value for k, variable in held.items()}

    def per_row(self, values: Mapping[int, Vec]) -> dict[int, Vec]:
        """The outputs that are not rows, by number, from the inputs that are not."""
        outputs = self.passes.body.outputs
        if all(output.is_row for output in outputs):
            return {}
        results = self.trace(values, constant(0, "int64")).outputs
        return {k: results[k] for k, output in enumerate(outputs) if not output.is_row}


def _derive(target: Target, body: Body) -> Passes:
    fn = Function(target, "probe", "ptr")
    (nowhere,) = pointer_parameters(fn, 1)
    inputs = [nowhere.load(x.dtype, LANES) for x in body.inputs]
    position, length, results = nowhere.load("int64", LANES), nowhere.load("int64"), []

    def result_of(number: int, reduction: Reduction) -> Vec:
        results.append(nowhere.load(reduction.result))
        return results[-1]

    with writing(fn), naming_the_line(body.shape[1]):
        trace = body.run(Trace(position, length, result_of), nowhere, inputs)
        _check_returned(trace.outputs, body.outputs)
    sources = _sources(fn, [*inputs, position, length, *results])

    def inputs_of(*values: Vec) -> frozenset[int]:
        return frozenset(
            k for k, x in enumerate(inputs) if any(x.ref in sources(v) for v in values)
        )

    numbers: list[int] = []  # the pass of each reduction

    def pass_of(value: Vec) -> int:
        earlier = (n for n, x in zip(numbers, results, strict=False) if x.ref in sources(value))
        return max(earlier, default=-1) + 1

    rows = {x.ref for x, given in zip(inputs, body.inputs, strict=True) if given.is_row}
    for operand, condition in zip(trace.operands, trace.conditions, strict=True):
        if condition is not None and sources(condition) & {*rows, position.ref}:
            raise TypeError("only_where needs one value for each row; given a whole row")
        numbers.append(max(pass_of(operand), 0 if condition is None else pass_of(condition)))
    for k, (value, output) in enumerate(zip(trace.outputs, body.outputs, strict=True)):
        if not output.is_row and sources(value) & {*rows, position.ref}:
            raise TypeError(f"output {k} has one value for each row, but the body returns a row")

    reducing = []
    for number in range(max(numbers, default=-1) + 1):
        finds = tuple(k for k, own in enumerate(numbers) if own == number)
        terms = [trace.operands[k] for k in finds]
        searches = any(isinstance(trace.reductions[k], Search) for k in finds)
        is_plain = not searches and all(sources(term) <= rows for term in terms)
        conditions = [x for k in finds if (x := trace.conditions[k]) is not None]
        is_rare = len(conditions) == len(finds)
        reducing.append(Pass(inputs_of(*terms, *conditions), finds, is_plain, is_rare))
    kept = None
    if trace.kept is not None and (holder := Operand(trace.kept.dtype, True)) in body.outputs:
        number = pass_of(trace.kept)
        # The output may be an input, which later passes then must not need.
        besides = _sources(fn, [*inputs, *results, trace.kept])
        later = [x for x, own in zip(trace.operands, numbers, strict=True) if own > number]
        is_enough = not any(besides(x) & rows for x in (*later, *trace.outputs))
        always_runs = number < len(reducing) and not reducing[number].is_rare
        if is_enough and always_runs and inputs_of(trace.kept) <= reducing[number].reads:
            kept = number, body.outputs.index(holder)
    last = Pass(inputs_of(*trace.outputs), ())
    return Passes(body, tuple(trace.reductions), tuple(reducing), last, kept, len(fn.lines()))


derive = built_once(_derive, _BODIES_KEPT)


def _check_returned(returned: Sequence[object], outputs: Sequence[Operand]) -> None:
    if len(returned) != len(outputs) or not all(isinstance(x, Vec) for x in returned):
        given = ", ".join("a vector" if isinstance(x, Vec) else repr(x) for x in returned)
        raise TypeError(f"the body must return {len(outputs)} vector(s); it returned {given}")


def _sources(fn: Function, roots: Sequence[Vec]) -> Callable[[Vec], frozenset[str]]:
    """A function that gives the names of the roots from which a value is computed."""
    found = {root.ref: frozenset([root.ref]) for root in roots}
    given = set(found)
    for line in fn.lines():
        names = names_in(line)
        changed = names[-1:] if line.startswith("store") else names[:1] if line[0] == "%" else []
        for name in set(changed) - given:
            found[name] = frozenset().union(*(found.get(each, ()) for each in names))
    return lambda value: found.get(value.ref, frozenset())
