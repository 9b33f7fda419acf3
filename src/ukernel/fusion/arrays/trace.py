"""One call of a fused function: its steps, and what settles them.

Arrays that are at hand stay real. Only a value that has yet to be computed has a stand-in.
"""

import operator
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np

from ukernel.core.arrays import same_elements
from ukernel.core.dtypes import Array
from ukernel.core.errors import ValidationError, summary
from ukernel.fusion.arrays.materializing import Settling
from ukernel.fusion.arrays.programs import Program, Programs
from ukernel.fusion.arrays.proxies import Pack, StandIn
from ukernel.fusion.arrays.values import (
    Graph,
    Value,
    arrays_read,
    is_in_c_order,
    pending_under,
    strides_of,
)
from ukernel.fusion.errors import Line
from ukernel.fusion.graph import calls, promotion
from ukernel.fusion.graph.calls import KNOWN, Options, Rule, TypedCall
from ukernel.fusion.graph.nodes import NUMBERS, kind_of
from ukernel.fusion.graph.steps import COSTLY

#: Pending steps settle at this cost, which LLVM compiles in some tenths of a second.
MOST_PENDING = 144
_COST_OF_AN_ARRAY = 2  # so that a graph has no more than a loop can take
_ndarray = np.ndarray
_PENDING = 1 << 62

COPY = Rule(promotion.astype, lambda x, **how: x.astype(**how), "like")


class Trace(Settling):
    """`pending` has weak references to the stand-ins, and `load` the cost of their steps.

    A method that returns `NotImplemented` has done nothing, and leaves the call to NumPy.
    """

    __slots__ = ("exits", "load", "pending")
    has_data = True

    def __init__(self, programs: Programs, least: int, pin: str | None = None) -> None:
        Settling.__init__(self, programs, least, pin)
        self.pending: list[weakref.ref[StandIn]] = []
        self.load = 0
        #: If anyone asks, each line where the function has left the graph, and why.
        self.exits: dict[tuple[Line, str], None] | None = None

    def apply(self, meaning: Rule, operands: Sequence[Any], options: Options = ()) -> Any:
        """The result of a step: a stand-in, or if it is small, the array."""
        key, sources, arrays, shapes, largest = [meaning, options], [], [], [], 0
        for x in operands:
            kind: Any = type(x)
            if kind is StandIn:
                kind = type(x := x.source())
            elif kind is list or kind is tuple:
                if not NUMBERS.issuperset(map(type, x)):
                    return NotImplemented
                x, kind = np.array(x), _ndarray
            sources.append(x)
            if kind is _ndarray:
                key.append((x.dtype, x.ndim))
                largest = x.nbytes if x.nbytes > largest else largest
            elif kind is Value:
                key.append(x.kind)
                largest = _PENDING
            else:
                key.append(kind if kind is float else self._kind_of_a_number(x))
                continue
            arrays.append(x)
            shapes.append(x.shape)
        try:
            call = KNOWN.get(tuple(key)) or self._learn(tuple(key), sources)
            if type(call) is str:
                return self._decline(call)
            shape, size = call.shapes.get(tuple(shapes)) or call.shape_and_size(tuple(shapes))  # type: ignore[union-attr]
        except TypeError:  # an option that is an array
            return NotImplemented
        except ValidationError as error:
            return self._decline(str(error))
        assert not isinstance(call, str)
        run = self._run or self.runner()
        if run is operator.call or not arrays or (not size and self.has_data):
            return NotImplemented
        if largest < self.least > size * call.itemsize and type(call.kind) is tuple:
            if call.is_numpys:
                return run(call.in_numpy, *sources)
            return self._at_once(call, sources, arrays, shape)
        return self.stand_in(self.value_of(call, sources, arrays, shape))

    def value_of(
        self, call: TypedCall, sources: Sequence[Any], arrays: Sequence[Any], shape: Any
    ) -> Value:
        """A new pending value. `arrays` are those of the sources that are not numbers."""
        cost, load, reach, is_in_order = call.cost, call.cost, 1, True
        for x in arrays if self.has_data else ():
            if type(x) is Value and x.array is None:
                cost, size = cost + x.cost, x.reach
                is_in_order = is_in_order and x.order is None
            else:
                x = x.array if type(x) is Value else x
                load, size = load + _COST_OF_AN_ARRAY, x.size
                is_in_order = is_in_order and (x.ndim < 2 or is_in_c_order(x))
            reach = size if size > reach else reach
        value = Value(call, sources, shape, None, call.dtype, call.kind)
        if len(shape) > 1 and self.has_data and not (is_in_order and call.keeps_c_order):
            value.order = call.order(list(map(strides_of, arrays)))
        value.cost, value.reach = cost if cost < MOST_PENDING else MOST_PENDING, reach
        self.load += load
        if self.exits is not None:
            value.line = Line.current()
        return value

    def stand_in(self, value: Value) -> StandIn:
        """For a new array, which has this value."""
        if self.load > MOST_PENDING:
            self.settle()
            self.load = value.call.cost if value.call else 0
        stand_in = StandIn(self, value)
        value.owner = weakref.ref(stand_in)
        self.pending.append(value.owner)
        return stand_in

    def real(self, x: Any, why: str = "") -> Any:
        """The array for a stand-in, or the container for a pack. Anything else is left as it is."""
        if type(x) is StandIn:
            if type(source := x.source()) is not Value:
                return source
            self.leave(why)
            self.compute_all(values_in(x) if x.base is not None else [source])
            self._alive()
            return source.array if type(source := x.source()) is Value else source
        if type(x) is Pack:
            if not x.is_settled:
                self.compute_all(values_in(x))
                keys = list(x.items) if type(x.items) is dict else range(len(x.items))
                items = list(x.items) if type(x.items) is tuple else x.items
                for k in keys:
                    items[k] = self.real(items[k])
                x.items, x.is_settled = tuple(items) if type(x.items) is tuple else items, True
            return x.items
        return x

    def settle(self) -> None:
        """Compute all that is pending, since code that we do not know is about to run."""
        if self.pending:
            self.compute_all(self._alive())
            self.pending = []
        self.load, self._run = 0, None

    def compute_all(self, values: Sequence[Value]) -> None:
        """Those that are pending, in as few loops as can be."""
        if roots := list(dict.fromkeys(x for x in values if x.array is None)):
            self.compute(roots)

    def before_writing(self, target: Array, but: Value | None = None) -> None:
        """Compute the values that read this memory."""
        self.load += COSTLY  # looking costs too, in a loop over elements
        if self.load > MOST_PENDING and but is None:
            return self.settle()
        return self.compute_all([x for x in self._alive() if x is not but and _reads(x, target)])

    def write(self, target: Array, source: Any, is_spent: bool = False) -> None:
        """`target[...] = source`, for a stand-in or an array of its shape and dtype.

        One that `is_spent` is never read again.
        """
        is_alone = type(source) is StandIn and source.base is None and not source.has_views
        if self.pending:
            self.before_writing(target, but=source.value if is_alone else None)
        value = source.source() if type(source) is StandIn else source
        if type(value) is Value and value.array is None and _can_go_straight(value, target):
            self.compute([value.twin()], [target])
            if is_spent:
                value.settle_as(target)
            elif is_alone:  # which has lost its own sources, if the function still has a use for it
                copy = self.apply(COPY, [target], (("dtype", target.dtype),))
                source.value = (
                    copy.value
                    if type(copy) is StandIn
                    else Value.at_hand(copy, target.shape, target.dtype)
                )
                source.value.order, source.value.owner = value.order, value.owner
        else:
            target[...] = self.real(source)

    def item(self, x: Any, index: Any) -> Any:
        """`x[index]`."""
        raise NotImplementedError

    def leave(self, why: str) -> None:
        """Note that the function leaves the graph on the present line."""
        if self.exits is not None and why:
            self.exits[Line.current(), why] = None

    def shown(self, result: Any) -> Any:
        """A result as code with no guards must get it."""
        return result

    def target(self, x: Any) -> Any:
        """What to `write` to, for an array or a stand-in."""
        return self.real(x)

    def with_exponent(self, result: Any, exponent: Any) -> Any:
        """A power whose exponent is data."""
        return result

    def may_change(self, number: Any) -> bool:
        """Whether a kernel must take a number as data, for all that it looks like a constant."""
        return False

    def _alive(self) -> list[Value]:
        references, values = [], []
        for reference in self.pending:
            if (x := reference()) is not None and x.value.array is None:
                references.append(reference)
                values.append(x.value)
        self.pending = references
        return values

    def _at_once(self, call: TypedCall, sources: list[Any], arrays: list[Any], shape: Any) -> Any:
        """A small step whose bits are its body's."""
        program = self.programs.get(call)
        numbers = [] if len(arrays) == len(sources) else [x for x in sources if type(x) in NUMBERS]
        if program is None or (inputs := program.inputs(arrays, numbers)) is None:
            apart = [x.view() if type(x) is _ndarray else x for x in sources]
            value = Value(call, apart, shape, None, call.node.dtype, call.kind)
            graph = Graph([value], [value])
            program = program.loosened(graph) if program else Program(self.programs.name, graph)
            inputs = self.programs.add(call, program).inputs(arrays, numbers) or []
        if len(shape) < 2 or all(map(is_in_c_order, arrays)):
            result = program.operator(*inputs)
            return result if shape or not call.node.is_scalar else result[()]
        order = call.order(list(map(strides_of, arrays)))
        return program.operator(
            *inputs, out=Value(call, (), shape, order, call.node.dtype, None).empty()
        )

    def _learn(self, key: tuple[Any, ...], sources: Sequence[Any]) -> TypedCall | str:
        meaning, options, *kinds = key
        call: TypedCall | str
        try:
            call = TypedCall(
                meaning, options, list(map(calls.sample_for, kinds, sources, range(len(kinds))))
            )
        except Exception as error:  # NumPy's own call will raise it, if it is an error there too
            is_ours = isinstance(error, ValidationError)
            call = (
                str(error).partition("\n")[0]
                if is_ours
                else f"the function raises {summary(error)}"
            )
        calls.remember(key, call)
        return call

    def _decline(self, why: str) -> Any:
        return NotImplemented

    def _kind_of_a_number(self, x: Any) -> Any:
        """Anything else gets a kind that cannot be looked up."""
        return kind_of(x) if type(x) in NUMBERS or x is None else []


def values_in(x: Any) -> list[Value]:
    """Those that must be computed for a stand-in, or for all in a pack, to be real."""
    if type(x) is StandIn:
        x.source()
        return [x.value] if x.base is None else values_in(x.base)
    if type(x) is Pack and not x.is_settled:
        items = x.items.values() if type(x.items) is dict else x.items
        return [value for item in items for value in values_in(item)]
    return []


def _reads(value: Value, target: Array) -> bool:
    return any(np.may_share_memory(array, target) for array in arrays_read(value))


def _can_go_straight(value: Value, target: Array) -> bool:
    """Whether a loop can store a value in an array that it may be reading."""
    if 0 in target.strides or not (target.flags.writeable and target.ndim):
        return False
    shared = [array for array in arrays_read(value) if np.may_share_memory(array, target)]
    if not shared:
        return value.call is not None or len(value.sources) > 1
    keeps_places = all(
        x.call and x.call.is_elementwise for x in pending_under([value], into_joins=True)
    )
    return keeps_places and all(same_elements(array, target) for array in shared)
