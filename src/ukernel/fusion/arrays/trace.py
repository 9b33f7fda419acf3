"""One call of a fused function: deferring its steps, and deciding when they must be computed.

Arrays that are at hand stay real. Only one that has yet to be computed has a proxy.
"""

import contextvars
import functools
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

from ukernel.core.arrays import same_elements
from ukernel.core.dtypes import Array
from ukernel.fusion.arrays import costs, sizing
from ukernel.fusion.arrays.materializing import Materializer, Observer
from ukernel.fusion.arrays.programs import Programs
from ukernel.fusion.arrays.proxies import PROXY_CLASSES, Pack, Proxy, values_in
from ukernel.fusion.arrays.sizing import SIZED_CALLS, SizedCall
from ukernel.fusion.arrays.values import Lazy, arrays_read, pending_under, reads
from ukernel.fusion.errors import Line
from ukernel.fusion.graph import table
from ukernel.fusion.graph.calls import Options, Rule
from ukernel.fusion.graph.nodes import NUMBERS, kind_of
from ukernel.fusion.graph.steps import COSTLY

#: Pending steps are computed once their cost passes this. LLVM compiles them in about a second.
MAX_LOAD = 1200
#: A loop takes only so many arrays, so each new one adds this to the load.
_LOAD_OF_AN_ARRAY = 24
_ndarray = np.ndarray


class Tracer(Materializer):
    """A method that returns `NotImplemented` has changed no array, and leaves the call to NumPy."""

    __slots__ = (
        "arrays_seen",
        "has_made_proxies",
        "has_selections",
        "load",
        "pending",
        "why_declined",
    )
    #: Whether there are real arrays behind the values, as there are not at configure.
    has_data = True

    def __init__(self, programs: Programs, pin: str | None, observer: Observer | None) -> None:
        super().__init__(programs, pin, observer)
        #: Weak references to the proxies that may have no array yet.
        self.pending: list[weakref.ref[Proxy]] = []
        #: The cost of the pending steps, and by identity the arrays that they read.
        self.load = 0
        self.arrays_seen: dict[int, weakref.ref[Array]] = {}
        self.has_made_proxies = self.has_selections = False
        self.why_declined = ""

    def apply(self, rule: Rule, operands: Sequence[Any], options: Options = ()) -> Any:
        """The result of a step: a proxy, or if the step is small, its array."""
        key: list[object] = [rule, options, self.has_data]
        sources = []
        for x in operands:
            if type(x) is Proxy:
                x = x.source()
            kind = type(x)
            if kind is Lazy:
                strides = x.array.strides if type(x.array) is _ndarray else None
                key.append((x.kind, x.shape, x.order, strides))
            elif kind is _ndarray:
                key.append((x.dtype, x.shape, x.strides))
            elif kind is float:
                key.append(float)
            elif kind in (list, tuple) and NUMBERS.issuperset(map(type, x)):
                x = np.array(x)
                key.append((x.dtype, x.shape, list))
            else:
                key.append(self._kind_of_a_number(x))
            sources.append(x)
        try:
            sized = SIZED_CALLS.get(tuple(key))
        except TypeError:  # an operand or an option that cannot be looked up
            return NotImplemented
        if sized is None:
            sized = sizing.learn(tuple(key), sources)
        if isinstance(sized, str):
            self.why_declined = sized
            return NotImplemented
        if sized.nbytes < self.threshold:
            return sized.call.in_numpy(*sources) if sized.call.in_numpy else NotImplemented
        errstate = _ERRSTATE.get(None)
        if errstate is not None and self.has_data and _does_more_than_warn(errstate):
            return NotImplemented
        return self.proxy(self._deferred(sized, sources))

    def power(self, function: Callable[..., Any], base: Any, exponent: Any) -> Any:
        """`**` or `np.power`."""
        return self.apply(*table.power(function, base, exponent))

    def proxy(self, value: Lazy) -> Proxy:
        """A proxy for a new array that has this value."""
        self.gain += value.saving
        self.cost += costs.PER_STEP
        self.has_made_proxies = True
        proxy = Proxy(self, value)
        value.owner = weakref.ref(proxy)
        self.pending.append(value.owner)
        return proxy

    def assembled(self, value: Lazy) -> Proxy:
        """The same for a join or a selection, whose arrays no step has read."""
        for source in value.sources:
            self._note_read(source)
        return self.proxy(value)

    def view(self, base: Proxy, value: Lazy, function: Callable[[Any], Any]) -> Proxy:
        """A proxy for `function(base)`, which is a view that has this value."""
        base.has_views = True
        proxy = Proxy(self, value, base, function)
        self.pending.append(weakref.ref(proxy))
        return proxy

    def packed(self, x: Any) -> Any:
        """A tuple, list or dict that has just been made."""
        inside = x.values() if type(x) is dict else x
        return x if PROXY_CLASSES.isdisjoint(map(type, inside)) else Pack(x)

    def materialize(self, x: Any, why: str = "") -> Any:
        """The array for a proxy, or the container for a pack. Anything else is left as it is."""
        if type(x) is not Proxy and type(x) is not Pack:
            return x
        if values := values_in(x):
            if self.observer and why:
                self.observer.note_exit(why, "keep them in the graph, as with np.where")
            if len(self.arrays_seen) > 1 and not set(values).issuperset(self.live_values()):
                self.limit_memory()
            self.compute_all(values)
            self.live_values()
        return x.opened() if isinstance(x, Pack) else x.source()

    def flush(self) -> None:
        """Compute all that is pending, since code that we do not know is about to run."""
        if self.pending:
            self.compute_all(self.live_values())
            self.live_values()  # so that each view is made before its base can be reshaped

    def limit_memory(self) -> None:
        """Before an array is allocated, compute what keeps others alive for its sake alone."""
        # Nothing here may hold an array, since `keeps_too_much` counts the references to it.
        arrays = (reference() for reference in self.arrays_seen.values())
        if costs.could_be_too_much(arrays) and costs.keeps_too_much(self.live_values()):
            self.flush()

    def compute_all(self, values: Sequence[Lazy]) -> None:
        """Compute those that are pending, in as few loops as can be."""
        if roots := [x for x in dict.fromkeys(values) if x.array is None]:
            self.compute(roots)

    def live_values(self) -> list[Lazy]:
        """The pending values that the function still has a proxy for. The others are forgotten."""
        references, values = [], []
        for reference in self.pending:
            if (x := reference()) is not None and x.is_pending():
                references.append(reference)
                if x.base is None:
                    values.append(x.value)
        self.pending = references
        if not references:
            self.load, self.arrays_seen = 0, {}
        return values

    def before_writing(self, target: Array) -> None:
        """Compute the values that read this memory."""
        if self.pending:
            self.load += COSTLY  # looking costs too, in a loop over elements
            self.compute_all([x for x in self.live_values() if reads(x, target)])

    def write(self, target: Any, value: Lazy) -> None:
        """`target[...] = value`, for a value of its shape and dtype.

        One that the function has no proxy for is stored straight there. Any other is an array of
        its own, and is copied.
        """
        self.before_writing(target)
        if value.array is None and not value.is_owned and _can_go_straight(value, target):
            self.compute([value.twin()], [target])
        else:
            target[...] = self.array_of(value)
        self.live_values()

    def target(self, x: Any) -> Any:
        """What to `write` to, for an array or a proxy."""
        return self.materialize(x)

    def item(self, x: Any, index: Any) -> Any:
        """`x[index]`."""
        raise NotImplementedError

    def _note_read(self, source: object) -> bool:
        """Note an array that a pending value keeps alive. Returns whether it is a new one."""
        if type(source) is not _ndarray:
            return False
        known = self.arrays_seen.get(id(source))
        if known is not None and known() is source:
            return False
        self.arrays_seen[id(source)] = weakref.ref(source)
        return True

    def _deferred(self, sized: SizedCall, sources: Sequence[Any]) -> Lazy:
        """A new step."""
        call = sized.call
        value = Lazy(sources, sized.shape, call.dtype, sized.order, call, call.kind)
        cost, reach = call.cost, 1
        self.load += cost
        for x in sources if self.has_data else ():
            if type(x) is Lazy and x.array is None:
                cost, size = cost + x.cost, x.reach
            elif type(x) is _ndarray or type(x) is Lazy:
                size = x.size
                if self._note_read(x.array if type(x) is Lazy else x):
                    self.load += _LOAD_OF_AN_ARRAY
            else:
                continue
            if size > reach:
                reach = size
        value.cost = cost if cost < MAX_LOAD else MAX_LOAD  # shared steps count again and again
        value.reach, value.saving = reach, sized.saving
        if self.observer:
            value.line = Line.current()
        return value

    def _kind_of_a_number(self, x: Any) -> Any:
        """Anything else gets a kind that cannot be looked up."""
        if type(x) is int and x.bit_length() > 64:  # it may be too large for a float
            return []
        return kind_of(x) if type(x) in NUMBERS or x is None else []


def _can_go_straight(value: Lazy, target: Array) -> bool:
    """Whether a loop can store a value in an array that it may be reading."""
    if 0 in target.strides or not (target.flags.writeable and target.ndim):
        return False
    shared = [array for array in arrays_read(value) if np.may_share_memory(array, target)]
    if not shared:
        return True
    steps = pending_under([value], only_steps=False)
    keeps_places = all(x.call and x.call.is_elementwise for x in steps)
    return keeps_places and all(same_elements(array, target) for array in shared)


def _errstate_variable() -> contextvars.ContextVar[Any]:
    with np.errstate(all="ignore"):
        (variable,) = contextvars.copy_context()
    return variable


# Asking `np.geterr` at each step would take as long as the rest of it.
_ERRSTATE = contextvars.Context().run(_errstate_variable)


@functools.lru_cache(16)
def _does_more_than_warn(errstate: Hashable) -> bool:
    """Whether the present `np.errstate`, which is this one, rules out deferring a step."""
    return not {"ignore", "warn"}.issuperset(np.geterr().values())
