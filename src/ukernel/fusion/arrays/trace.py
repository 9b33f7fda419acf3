"""One call of a fused function: deferring its steps, and deciding when they must be computed.

Arrays that are at hand stay real. Only one that has yet to be computed has a proxy.
"""

import contextvars
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

from ukernel.core.arrays import same_elements
from ukernel.core.dtypes import Array
from ukernel.core.errors import ValidationError, is_an_interruption, summary
from ukernel.fusion.arrays import costs
from ukernel.fusion.arrays.materializing import Materializer, Observer
from ukernel.fusion.arrays.programs import Programs
from ukernel.fusion.arrays.proxies import Pack, Proxy, values_in
from ukernel.fusion.arrays.values import (
    Lazy,
    arrays_read,
    is_in_c_order,
    pending_under,
    reads,
    strides_of,
)
from ukernel.fusion.errors import Line
from ukernel.fusion.graph import table
from ukernel.fusion.graph.calls import Extent, Options, Rule, TypedCall, sample_for
from ukernel.fusion.graph.nodes import NUMBERS, kind_of
from ukernel.fusion.graph.steps import COSTLY

#: Pending steps are computed once their cost passes this. LLVM compiles them in about a second.
MAX_LOAD = 1200
#: A loop takes only so many arrays, so each new one adds this to the load.
_LOAD_OF_AN_ARRAY = 24
_MAX_CALLS_KEPT = 4096
_ndarray = np.ndarray

# By rule, options and the kinds of the operands. For one that the graph lacks, it has the reason.
_calls: dict[Hashable, TypedCall | str] = {}


class Tracer(Materializer):
    """A method that returns `NotImplemented` has changed no array, and leaves the call to NumPy."""

    __slots__ = ("arrays_seen", "has_selections", "load", "pending", "why_declined")
    #: Whether there are real arrays behind the values, as there are not at configure.
    has_data = True

    def __init__(self, programs: Programs, pin: str | None, observer: Observer | None) -> None:
        super().__init__(programs, pin, observer)
        #: Weak references to the proxies that may have no array yet.
        self.pending: list[weakref.ref[Proxy]] = []
        #: The cost of the pending steps, and by identity the bytes of the arrays that they read.
        self.load = 0
        self.arrays_seen: dict[int, int] = {}
        self.has_selections = False
        self.why_declined = ""

    def apply(self, rule: Rule, operands: Sequence[Any], options: Options = ()) -> Any:
        """The result of a step: a proxy, or if the step is small, its array."""
        key: tuple[Any, ...] = (rule, options)
        sources: list[Any] = []
        arrays: list[Any] = []
        shapes: list[Any] = []
        is_large = has_an_axis = False
        for x in operands:
            kind = type(x)
            if kind is Proxy:
                kind = type(x := x.source())
            if kind is Lazy or kind is _ndarray:
                is_large = is_large or kind is Lazy or x.nbytes >= self.threshold
                has_an_axis = has_an_axis or x.shape != ()
            elif kind in (list, tuple) and NUMBERS.issuperset(map(type, x)):
                x = np.array(x)
            else:
                key += (kind if kind is float else self._kind_of_a_number(x),)
                sources.append(x)
                continue
            key += (x.kind if kind is Lazy else (x.dtype, x.ndim),)
            sources.append(x)
            arrays.append(x)
            shapes.append(x.shape)
        # With no axis there is nothing to fuse, and Python's own rules for numbers apply.
        if not (has_an_axis if self.has_data else shapes):
            return NotImplemented
        try:
            call = _calls.get(key) or _learn(key, sources)
            if type(call) is not TypedCall:
                return self._decline(str(call))
            extent = call.extents.get(tuple(shapes)) or call.extent(tuple(shapes))
        except TypeError:  # an operand or an option that cannot be looked up
            return NotImplemented
        except ValidationError as error:
            return self._decline(str(error))

        if self.has_data:
            if not call.has_body:
                return self._decline("it has no vector body")
            if not is_large and extent.size * call.dtype.itemsize < self.threshold:
                return call.in_numpy(*sources) if call.in_numpy and extent.size else NotImplemented
            if not extent.size or _errors_must_be_seen():
                return NotImplemented
        return self.proxy(self._deferred(call, sources, arrays, extent))

    def power(self, function: Callable[..., Any], base: Any, exponent: Any) -> Any:
        """`**` or `np.power`."""
        return self.apply(*table.power(function, base, exponent))

    def proxy(self, value: Lazy) -> Proxy:
        """A proxy for a new array that has this value."""
        self.gain += value.saving
        self.cost += costs.PER_STEP
        proxy = Proxy(self, value)
        value.owner = weakref.ref(proxy)
        self.pending.append(value.owner)
        return proxy

    def view(self, base: Proxy, value: Lazy, function: Callable[[Any], Any]) -> Proxy:
        """A proxy for `function(base)`, which is a view that has this value."""
        base.has_views = True
        proxy = Proxy(self, value, base, function)
        self.pending.append(weakref.ref(proxy))
        return proxy

    def materialize(self, x: Any, why: str = "") -> Any:
        """The array for a proxy, or the container for a pack. Anything else is left as it is."""
        if type(x) is not Proxy and type(x) is not Pack:
            return x
        if values := values_in(x):
            if self.observer and why:
                self.observer.note_exit(why, "keep them in the graph, as with np.where")
            self.limit_memory()
            self.compute_all(values)
            self.live_values()
        return x.source() if type(x) is Proxy else x.opened()

    def flush(self) -> None:
        """Compute all that is pending, since code that we do not know is about to run."""
        if self.pending:
            self.compute_all(self.live_values())
            self.live_values()  # so that each view is made before its base can be reshaped

    def limit_memory(self) -> None:
        """Before an array is allocated, compute what keeps others alive for its sake alone."""
        could_be_too_much = sum(self.arrays_seen.values()) > costs.MAX_KEPT_BYTES
        if could_be_too_much and costs.keeps_too_much(self.live_values()):
            self.flush()

    def compute_all(self, values: Sequence[Lazy]) -> None:
        """Compute those that are pending, in as few loops as can be."""
        if roots := list(dict.fromkeys(x for x in values if x.array is None)):
            self.compute(roots)

    def live_values(self) -> list[Lazy]:
        """The pending values that the function still has a proxy for. The others are forgotten."""
        proxies = [x for reference in self.pending if (x := reference()) is not None]
        proxies = [x for x in proxies if x.is_pending()]
        self.pending = list(map(weakref.ref, proxies))
        if not proxies:
            self.load, self.arrays_seen = 0, {}
        return [x.value for x in proxies if x.base is None]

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

    def _deferred(
        self, call: TypedCall, sources: Sequence[Any], arrays: Sequence[Any], extent: Extent
    ) -> Lazy:
        """A new step. `arrays` are those of its sources that are not numbers."""
        value = Lazy(sources, extent.shape, call.dtype, call=call, kind=call.kind)
        cost, reach, is_in_order = call.cost, 1, call.keeps_c_order
        self.load += cost
        for x in arrays if self.has_data else ():
            if type(x) is Lazy and x.array is None:
                cost, size = cost + x.cost, x.reach
                is_in_order = is_in_order and x.order is None
            else:
                array = x if type(x) is _ndarray else x.array
                size = array.size
                is_in_order = is_in_order and (array.flags.c_contiguous or is_in_c_order(array))
                if (identity := id(array)) not in self.arrays_seen:
                    owner = array.base if type(array.base) is _ndarray else array
                    self.arrays_seen[identity] = owner.nbytes
                    self.load += _LOAD_OF_AN_ARRAY
            if size > reach:
                reach = size
        if self.has_data and not is_in_order and len(extent.shape) > 1:
            value.order = call.order(list(map(strides_of, arrays)))
        value.cost = cost if cost < MAX_LOAD else MAX_LOAD  # shared steps count again and again
        value.reach, value.saving = reach, extent.saving
        if self.observer:
            value.line = Line.current()
        return value

    def _decline(self, why: str) -> Any:
        self.why_declined = why
        return NotImplemented

    def _kind_of_a_number(self, x: Any) -> Any:
        """Anything else gets a kind that cannot be looked up."""
        if type(x) is int and x.bit_length() > 64:  # it may be too large for a float
            return []
        return kind_of(x) if type(x) in NUMBERS or x is None else []


def _learn(key: tuple[Any, ...], sources: Sequence[Any]) -> TypedCall | str:
    rule, options, *kinds = key
    call: TypedCall | str
    try:
        call = TypedCall(rule, options, list(map(sample_for, kinds, sources, range(len(kinds)))))
        # NumPy keeps another byte order in some results, and not in others.
        call.has_body &= all(x.dtype.isnative for x in sources if type(x) is _ndarray)
    except ValidationError as error:
        call = str(error).partition("\n")[0]
    except Exception as error:  # NumPy's own call will raise it, if it is an error there too
        if is_an_interruption(error):
            raise
        call = f"the function raises {summary(error)}"
    if len(_calls) >= _MAX_CALLS_KEPT:
        _calls.clear()
    _calls[key] = call
    return call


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
_last_errstate: tuple[object, bool] = None, False


def _errors_must_be_seen() -> bool:
    """Whether the present `np.errstate` does more than warn, so that no step may be deferred."""
    global _last_errstate
    state, (seen, verdict) = _ERRSTATE.get(None), _last_errstate
    if state is not seen:
        verdict = not {"ignore", "warn"}.issuperset(np.geterr().values())
        _last_errstate = state, verdict
    return verdict
