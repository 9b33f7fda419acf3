"""Tracing a function at configure, with no data. What is not a step goes in a prologue."""

import contextlib
import functools
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn, cast

import numpy as np

from ukernel.core.arrays import as_array
from ukernel.core.dtypes import Array
from ukernel.core.errors import ValidationError
from ukernel.core.tensor_info import TensorInfo
from ukernel.fusion.arguments import NumberProxy, Prologue, pinned
from ukernel.fusion.arrays import numpy_calls, selections
from ukernel.fusion.arrays.callees import callee_of
from ukernel.fusion.arrays.guards import Guards
from ukernel.fusion.arrays.materializing import Observer
from ukernel.fusion.arrays.programs import Programs, as_steps
from ukernel.fusion.arrays.proxies import Method, Proxy
from ukernel.fusion.arrays.values import Graph, Lazy, pending_under
from ukernel.fusion.errors import OUTSIDE, Line, TracingError, cannot_fuse
from ukernel.fusion.graph import promotion, table
from ukernel.fusion.graph.calls import Extent, Options, Rule, TypedCall
from ukernel.fusion.graph.chain import Chain
from ukernel.fusion.graph.nodes import NUMBERS, ArrayLeaf, NumberLeaf, ancestors, kind_of, range_of
from ukernel.fusion.graph.steps import of_any_size, rearranged, with_shape
from ukernel.fusion.lowering.operators import Chained, Fused
from ukernel.interop.numbers import NUMBER_TYPES, plain_range
from ukernel.runtime.oneshot import frozen

Feed = tuple[int, Callable[[Any], Any] | None]

# The calls that NumPy makes again at each run. Their results' shapes do not depend on the data.
_REPLAYED = """
    getitem matmul dot reshape ravel flatten broadcast_to flip roll pad take gradient concatenate
    stack vstack hstack dstack column_stack
""".split()  # noqa: SIM905
_SAMPLE_SIZES = (48, 72)  # for one that is open
_RESULT = Rule(lambda x: promotion.astype(x, x.dtype), None)
# A kernel's exponent may be any number, and so may an array's: NumPy refuses those as it runs.
_POWERS = {x: Rule(functools.partial(promotion.power, x), x) for x in (operator.pow, np.power)}


@dataclass
class FedChain:
    """A chain, and how the prologue's values feed it. An earlier one is a call in the prologue."""

    operator: Chained
    fed: tuple[TensorInfo, ...]
    feeds: tuple[Feed, ...]
    numbers_are_plain: bool
    run: Any = None

    @property
    def chain(self) -> Chain:
        return self.operator.chain

    def __call__(self, *values: Any) -> Any:
        return self.run(
            *[make(x) if make else x for x, (_, make) in zip(values, self.feeds, strict=True)]
        )


class Recorder(Guards):
    """Proxies go everywhere here, and refuse what needs their data.

    The `array` of a value that is at hand is an `NumberProxy`: its place in the prologue.
    """

    has_data = False

    def __init__(
        self, name: str, prologue: Prologue, function: Any, exponents: Sequence[Any] = ()
    ) -> None:
        home = getattr(callee_of(function).function, "__globals__", None)
        super().__init__(Programs(name), home=home, observer=Observer())  # so steps get their lines
        self.threshold, self.prologue, self.exponents = 0, prologue, list(exponents)
        self.refusal: TracingError | None = None
        self.inputs: dict[int, TensorInfo] = {}
        self.fed_positions: set[int] = set()
        self.array_calls: list[Any] = []
        self._borrowed: set[int] = set()  # places in the prologue that share an input's memory
        self._captured: dict[int, Lazy] = {}
        self._sample_shapes: dict[Lazy, list[Any]] = {}

    def input(self, position: int, info: TensorInfo) -> Proxy:
        """The proxy for one of the kernel's arrays."""
        self.inputs[position] = info
        self._borrowed.add(position)
        kind = of_any_size(info) if info.quant or info.weak else None
        return Proxy(
            self,
            Lazy.at_hand(NumberProxy(self.prologue, position, info), info.shape, info.dtype, kind),
        )

    def as_a_step(self, result: Any) -> Lazy:
        """One of the function's results, as a pending value of its own."""
        if type(result) is not Proxy:
            is_noted = type(result) is NumberProxy
            sample = result.value if is_noted else result
            array = np.array(sample)
            kind = array.dtype, None if isinstance(sample, np.generic) else array.ndim
            result = Proxy(
                self, Lazy.at_hand(result if is_noted else array, array.shape, array.dtype, kind)
            )
        value: Lazy = (
            result.value if result.value.array is None else self.apply(_RESULT, [result]).value
        )
        return value

    def outline(self, graph: Graph) -> object:
        """All that two traces must agree on, for the numbers to have been only data."""
        numbers = [repr(getattr(x, "value", x)) for x in graph.numbers]
        return (
            [(x.rule, x.options) if isinstance(x, TypedCall) else x for x in graph.key],
            numbers,
            self.array_calls,
        )

    def fed_chain(self, graph: Graph) -> FedChain:
        results = as_steps(graph.results())
        groups: dict[tuple[int, str], list[Any]] = {}
        feeds: dict[tuple[int, str], Any] = {}
        constants, fed, used, are_plain = {}, {}, set(), True
        for leaf in (x for x in ancestors(results) if isinstance(x, ArrayLeaf | NumberLeaf)):
            is_a_number = isinstance(leaf, NumberLeaf)
            source = (graph.numbers if is_a_number else graph.arrays)[leaf.index]
            used.add((is_a_number, leaf.index))
            if type(source) is not NumberProxy:
                constants[leaf] = (
                    leaf.convert(source)
                    if isinstance(leaf, NumberLeaf)
                    else np.array(source, leaf.dtype, order="C")
                )
                continue
            key, value = (source.position, str(leaf.info)), source.value
            groups.setdefault(key, []).append(leaf)
            fed[key], feeds[key] = value, None
            if isinstance(leaf, NumberLeaf):
                fed[key] = leaf.info
                feeds[key] = functools.partial(
                    _as_data, leaf.info, leaf.convert, isinstance(value, float | np.floating)
                )
                are_plain &= _is_plain(value, leaf.info)
            elif type(value) is not TensorInfo:
                fed[key], feeds[key] = with_shape(leaf.info, np.shape(value)), _as_it_is
        for index, number in enumerate(graph.numbers):  # it may have decided a step: uint8 < 300
            if type(number) is NumberProxy and (True, index) not in used:
                pinned(number.noting(range_of, number))
        keys = sorted(groups)
        self.fed_positions |= {position for position, _ in keys}
        chain = Chain.of(results, [groups[key] for key in keys], constants)
        return FedChain(
            Chained(self.programs.name, chain),
            tuple(fed[key] for key in keys),
            tuple((key[0], feeds[key]) for key in keys),
            are_plain,
        )

    def refuse(self, what: str, why: str = OUTSIDE) -> NoReturn:
        self.refusal = self.refusal or cannot_fuse(what, why)
        raise self.refusal

    def apply(self, rule: Rule, operands: Sequence[Any], options: Options = ()) -> Any:
        if {Proxy, Lazy}.isdisjoint(map(type, operands)):
            return NotImplemented
        options = tuple(
            (name, pinned(x)) if type(x) in (NumberProxy, tuple) else (name, x)
            for name, x in options
        )
        return super().apply(rule, list(map(self._operand, operands)), options)

    def _deferred(
        self, call: TypedCall, sources: Sequence[Any], arrays: Sequence[Any], extent: Extent
    ) -> Lazy:
        value = super()._deferred(call, sources, arrays, extent)
        with contextlib.suppress(ValidationError):  # open sizes need not all be alike
            samples = zip(*map(self._sized, arrays), strict=True)
            self._sample_shapes[value] = [call.extent(each).shape for each in samples]
        return value

    def compute(self, roots: Sequence[Lazy], outs: Sequence[Any] = ()) -> None:
        for root in roots:
            stage = self.fed_chain(Graph(pending_under([root]), [root]))
            root.set_array(
                self._noted(stage, [k for k, _ in stage.feeds], TensorInfo(root.shape, root.dtype))
            )
            self.array_calls.append(len(stage.chain.steps))

    def materialize(self, x: Any, why: str = "") -> Any:
        if type(x) is Proxy:
            self.refuse(why or "a use of an array's values")
        return x

    def concrete(self, x: Any) -> Any:
        return x

    packed = unpackable = writable = concrete

    def concrete_index(self, index: Any) -> Any:
        return index

    def owner(self, x: Any, name: str) -> Any:
        return x

    receiver = owner

    def iterations(self, x: Any, guards: int, unpacks: bool, owner: int = 0) -> Iterator[Any]:
        return cast(Iterator[Any], iter(x))

    def flush(self) -> None:
        """Nothing that a later run reads can change now."""

    limit_memory = flush

    def power(self, function: Callable[..., Any], base: Any, exponent: Any) -> Any:
        """An exponent that is one of the kernel's numbers is data, whatever it is now."""
        is_short = type(exponent) in (int, float) and exponent in promotion.SHORT_POWERS
        if is_short and repr(exponent) not in self.exponents:
            return self.apply(*table.power(function, base, exponent))
        result = self.apply(_POWERS[function], [base, exponent])
        if type(exponent) is NumberProxy and result is not NotImplemented:
            self.exponents.append(repr(exponent.value))
            if result.dtype.kind == "i" and type(exponent.value) in NUMBERS:
                pinned(exponent.noting(_sign_of, exponent))  # NumPy refuses a negative one
        return result

    def store(self, box: list[Any], x: Any, index: Any) -> None:
        value = box.pop()
        if type(x) is not Proxy:
            if type(x) is np.ndarray and _has_a_proxy([value, index]):
                self.refuse(
                    "a write to a real array", "make it with np.zeros_like or np.empty_like"
                )
            x[index] = value
        elif not (
            selections.is_a_mask_for(x, index) and self._stored_under_a_mask(value, x, index)
        ):
            self._replay(operator.setitem, (self.target(x), index, value), {})

    def update(self, name: str, x: Any, y: Any) -> Any:
        if type(x) is not Proxy and type(y) is not Proxy:
            return getattr(operator, f"__i{name}__")(x, y)
        result = self.operate(name, (x, y))
        if not isinstance(x, np.ndarray):
            return result
        if numpy_calls.into(self, x, result) is NotImplemented:
            raise TypeError(f"cannot write {result!r} in place to {x!r}")
        return x

    def target(self, x: Any) -> Any:
        if type(x) is not Proxy:
            self.refuse("a write to a real array", "write y = y + x in place of y += x or out=y")
        if self._in_the_prologue(x).position in self._borrowed:
            self.refuse("a change to an argument", "write x = x + y in place of x += y")
        self.compute_all(self.live_values())
        return x

    def write(self, target: Any, value: Lazy) -> None:
        self._replay(operator.setitem, (target, ..., Proxy(self, value)), {})

    def _outside(
        self, function: Any, args: Sequence[Any], keywords: Mapping[str, Any]
    ) -> Callable[[], Any]:
        if type(function) is Method:
            function, args = getattr(np.ndarray, function.name), (function.owner, *args)
        name = getattr(function, "__name__", "")
        module = getattr(function, "__module__", None) or "numpy"
        is_ours = (
            module.startswith(("numpy", "_operator"))
            or isinstance(function, np.ufunc)
            or hasattr(function, "definition")
        )
        if not (is_ours and _has_a_proxy([*args, *keywords.values()])):
            return functools.partial(function, *args, **keywords)
        if isinstance(function, Fused) and function.lifecycle_keywords.isdisjoint(keywords):
            return functools.partial(function.__wrapped__, *args, **keywords)  # type: ignore[attr-defined]
        if name == "getitem" and type(args[0]) not in (np.ndarray, Proxy):
            return functools.partial(function, *args)
        has_a_mask = any(
            getattr(x, "dtype", None) == np.bool_ for x in _flat(args[1:]) if type(x) is Proxy
        )
        if name in _REPLAYED and "out" not in keywords and not (name == "getitem" and has_a_mask):
            result = self._replay(function, args, keywords)
            return lambda: result
        if self.why_declined:
            self.refusal = self.refusal or TracingError(self.why_declined + Line.current().quoted())
        return self.refuse(f"{name} with these arguments")

    def _replay(self, function: Any, args: Sequence[Any], keywords: Mapping[str, Any]) -> Any:
        """Note a call for NumPy to make at each run. Samples show what it will give."""
        operands: list[NumberProxy] = []
        proxies: list[Proxy] = []

        def outlined(x: Any) -> Any:
            if type(x) in (list, tuple):
                return type(x)(map(outlined, x))
            if type(x) is slice:
                return slice(*map(pinned, (x.start, x.stop, x.step)))
            if type(x) is not Proxy:
                return x.copy() if type(x) is np.ndarray else pinned(x)
            operands.append(self._in_the_prologue(x))
            proxies.append(x)
            return _Hole(len(operands) - 1)

        call = functools.partial(
            _filled_in,
            function,
            outlined(tuple(args)),
            {k: outlined(x) for k, x in keywords.items()},
        )
        self.array_calls.append(function)
        samples = [[np.zeros(self._sized(x.value)[k], x.dtype) for x in proxies] for k in range(2)]
        first, second = (call(*arrays) for arrays in samples)
        if first is None:
            return self._noted(call, [x.position for x in operands], None)
        if not isinstance(first, np.ndarray | np.generic):
            self.refuse(f"{function.__name__} that gives several arrays")
        shape = [a if a == b else None for a, b in zip(first.shape, second.shape, strict=True)]
        place = self._noted(call, [x.position for x in operands], TensorInfo(shape, first.dtype))
        if any(
            x.position in self._borrowed and np.may_share_memory(first, y)
            for x, y in zip(operands, samples[0], strict=True)
        ):
            self._borrowed.add(place.position)
        kind = first.dtype, None if isinstance(first, np.generic) else first.ndim
        value = Lazy.at_hand(place, tuple(shape), first.dtype, kind)
        self._sample_shapes[value] = [first.shape, second.shape]
        return Proxy(self, value)

    def _sized(self, value: Lazy) -> list[Any]:
        """Its shape in each of the two samples."""
        usual = [tuple(n if size is None else size for size in value.shape) for n in _SAMPLE_SIZES]
        return self._sample_shapes.get(value, usual)

    def _in_the_prologue(self, x: Proxy) -> NumberProxy:
        if x.base is not None:  # a view must share its base's memory from now on
            order = (
                dict(x.value.call.options)["order"]
                if x.value is not x.base.value
                else range(x.ndim)
            )
            x.value, x.base = self._replay(rearranged, (x.base, tuple(order)), {}).value, None
        self.compute_all([x.value])
        return cast(NumberProxy, x.value.array)

    def _noted(
        self, function: Callable[..., Any], positions: list[Any], info: TensorInfo | None
    ) -> NumberProxy:
        self.prologue.calls.append((function, positions))
        return NumberProxy(self.prologue, self.prologue.count + len(self.prologue.calls) - 1, info)

    def _operand(self, x: Any) -> Any:
        """An array that is not an input is copied, since the function may yet change it."""
        if (
            type(x) is Proxy
            and x.base is not None
            and x.base.value.array is not None
            and self.array_calls
        ):
            self._in_the_prologue(x)
        if type(x) is NumberProxy and type(x.value) not in NUMBERS:
            sample = np.array(x.value)
            return Lazy.at_hand(x, sample.shape, sample.dtype)
        if type(x) in (Proxy, Lazy, NumberProxy, *NUMBERS) or x is None:
            return x
        array = read(pinned(x))
        value = self._captured.get(id(x))
        if value is None or frozen(value.array) != frozen(array):
            value = self._captured[id(x)] = Lazy.at_hand(array.copy(), array.shape, array.dtype)
        return value

    def _kind_of_a_number(self, x: Any) -> Any:
        return kind_of(x.value if type(x) is NumberProxy else x)

    def _is_for_a_recipe(self, args: Sequence[Any], keywords: Mapping[str, Any]) -> bool:
        return _has_a_proxy([*args, *keywords.values()])

    def _declined_with(self, error: TypeError) -> Any:
        if self.refusal is not None:
            raise error
        return NotImplemented


def read(value: Any) -> Array:
    """Anything like an array, as one."""
    if isinstance(value, np.matrix):
        raise cannot_fuse("a np.matrix", "its * is a matrix product; pass np.asarray of it")
    try:
        return as_array(value)
    except ValidationError as error:
        raise cannot_fuse(f"a {type(value).__name__}", str(error)) from None


@dataclass(frozen=True)
class _Hole:
    number: int


def _filled_in(function: Any, args: Any, keywords: dict[str, Any], *arrays: Any) -> Any:
    def filled(x: Any) -> Any:
        if type(x) in (list, tuple):
            return type(x)(map(filled, x))
        return read(arrays[x.number]) if type(x) is _Hole else x

    return function(*filled(args), **{name: filled(x) for name, x in keywords.items()})


def _flat(values: Sequence[Any]) -> list[Any]:
    return [y for x in values for y in (_flat(x) if type(x) in (list, tuple) else [x])]


def _has_a_proxy(values: Sequence[Any]) -> bool:
    return Proxy in map(type, _flat(values))


def _sign_of(exponent: Any) -> str:
    return "negative" if exponent < 0 else "not negative"


def _as_it_is(value: Any) -> Any:
    return value


def _is_plain(number: Any, info: TensorInfo) -> bool:
    has_another_dtype = type(number) not in NUMBER_TYPES and number.dtype != info.dtype
    return not has_another_dtype and plain_range(number, info) is not None


def _as_data(
    info: TensorInfo, convert: Callable[[Any], Array], takes_fractions: bool, value: Any
) -> Any:
    """The kernel itself checks what needs no conversion of NumPy's, or cannot have one."""
    is_a_fraction = info.dtype.kind in "iu" and isinstance(value, float | np.floating)
    if type(value) not in NUMBERS or (is_a_fraction and not takes_fractions):
        return value
    try:
        return convert(value)
    except (OverflowError, TypeError, ValueError) as error:
        raise ValidationError(f"this kernel takes that number as {info.dtype}: {error}") from None
