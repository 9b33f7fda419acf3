"""Tracing at configure, with no data: the graph's steps, which become chains in a prologue."""

import contextlib
import functools
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn, cast

import numpy as np

from ukernel.core.dtypes import Array
from ukernel.core.errors import ValidationError
from ukernel.core.tensor_info import TensorInfo
from ukernel.fusion.arrays.callees import callee_of
from ukernel.fusion.arrays.guards import Guards
from ukernel.fusion.arrays.materializing import Observer
from ukernel.fusion.arrays.programs import Programs, as_steps
from ukernel.fusion.arrays.proxies import Proxy
from ukernel.fusion.arrays.sizing import SizedCall
from ukernel.fusion.arrays.values import Graph, Lazy, pending_under
from ukernel.fusion.configured.arguments import NumberProxy, Prologue, pinned
from ukernel.fusion.configured.calls import (
    ArrayCall,
    Conversion,
    Hole,
    PendingKernel,
    ShapeOf,
    flattened,
    read,
)
from ukernel.fusion.configured.shapes import ShapeInference
from ukernel.fusion.errors import OUTSIDE, Line, TracingError, cannot_fuse
from ukernel.fusion.graph import promotion, table
from ukernel.fusion.graph.calls import Options, Rule, TypedCall
from ukernel.fusion.graph.chain import Chain
from ukernel.fusion.graph.nodes import NUMBERS, ArrayLeaf, NumberLeaf, ancestors, kind_of, range_of
from ukernel.fusion.graph.steps import of_any_size, with_shape
from ukernel.fusion.lowering.operators import Chained
from ukernel.interop.numbers import NUMBER_TYPES, plain_range
from ukernel.runtime.oneshot import frozen
from ukernel.runtime.tracing import sized

#: Two values for an open size, on which NumPy is asked what a call gives.
SAMPLE_SIZES = (48, 72)
_RESULT = Rule(lambda x: promotion.astype(x, x.dtype), None)
# A kernel's exponent may be any number, and so may an array's: NumPy refuses those as it runs.
_POWERS = {x: Rule(functools.partial(promotion.power, x), x) for x in (operator.pow, np.power)}


@dataclass(frozen=True)
class FedChain:
    """A chain, and the positions in the prologue of the values that feed it.

    Where `numbers_are_plain`, a kernel would itself read each as NumPy does.
    """

    operator: Chained
    fed: tuple[TensorInfo, ...]
    positions: tuple[int, ...]
    conversions: tuple[Conversion, ...]
    numbers_are_plain: bool

    def call(self, **keywords: Any) -> ArrayCall:
        """The call of its kernel, which is to be configured with these keywords."""
        kernel = PendingKernel(self.operator, self.fed, keywords, self.conversions)
        return ArrayCall(kernel, tuple(map(Hole, range(len(self.fed)))), line=Line.current())


class ChainRecorder(Guards):
    """Proxies go everywhere here, and refuse what needs their data.

    The `array` of a value that is at hand is a `NumberProxy`: its place in the prologue.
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
        #: How the kernels so far take each of the prologue's values.
        self.fed_infos: dict[int, list[TensorInfo]] = {}
        self.numbers_are_plain = True
        #: The calls that are not steps of the last chain.
        self.array_calls: list[Any] = []
        self._inference = ShapeInference(prologue)
        self._open_shapes: dict[Lazy, tuple[Any, ...]] = {}
        self._captured: dict[int, Lazy] = {}
        self._sample_shapes: dict[Lazy, list[Any]] = {}

    def input(self, position: int, info: TensorInfo) -> Proxy:
        """The proxy for one of the kernel's arrays."""
        self.inputs[position] = info
        self._inference.describe(position, info)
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
                are_plain &= is_plain(value, leaf.info)
                self.array_calls += [ShapeOf] if source.refuse else []
            elif type(value) is not TensorInfo:
                fed[key], feeds[key] = with_shape(leaf.info, np.shape(value)), _as_it_is
        for index, number in enumerate(graph.numbers):  # it may have decided a step: uint8 < 300
            if type(number) is NumberProxy and (True, index) not in used:
                pinned(number.noting(range_of, number))
        keys = sorted(groups)
        for key in keys:
            self.fed_infos.setdefault(key[0], []).append(fed[key])
        self.numbers_are_plain &= are_plain
        chain = Chain.of(results, [groups[key] for key in keys], constants)
        return FedChain(
            Chained(self.programs.name, chain),
            tuple(fed[key] for key in keys),
            tuple(position for position, _ in keys),
            tuple(feeds[key] for key in keys),
            are_plain,
        )

    def open_shape(self, x: Proxy) -> tuple[Any, ...]:
        """Its shape, with a proxy for each size that is open. Nothing is computed for this."""
        value = x.value
        if value not in self._open_shapes:
            sample = tuple(SAMPLE_SIZES[0] if n is None else n for n in value.shape)
            shape = NumberProxy(self.prologue, self._shape_of(value), sample, self._refuse_a_size)
            sizes = enumerate(value.shape)
            self._open_shapes[value] = tuple(shape[k] if n is None else n for k, n in sizes)
        return self._open_shapes[value]

    def _shape_of(self, value: Lazy) -> int:
        if value.array is not None:
            return self.prologue.add(ShapeOf(), [value.array.position])
        stage = self.fed_chain(Graph(pending_under([value]), [value]))
        feeds = zip(stage.positions, stage.conversions, stage.fed, strict=True)
        operands = [(np.zeros(sized(info)),) if make else k for k, make, info in feeds]
        return self.prologue.add(ShapeOf(stage.operator.chain), operands)

    def _refuse_a_size(self) -> NoReturn:
        self.refuse(
            "a size that is None, where Python needs its value",
            "use it only in arithmetic, shapes, slices and steps, or configure with that size",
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

    def _deferred(self, sized: SizedCall, sources: Sequence[Any]) -> Lazy:
        value = super()._deferred(sized, sources)
        with contextlib.suppress(ValidationError):  # open sizes need not all be alike
            samples = zip(*(self._sized(x) for x in sources if type(x) is Lazy), strict=True)
            self._sample_shapes[value] = [sized.call.extent(each).shape for each in samples]
        return value

    def compute(self, roots: Sequence[Lazy], outs: Sequence[Any] = ()) -> None:
        for root in roots:
            stage = self.fed_chain(Graph(pending_under([root]), [root]))
            info = TensorInfo(root.shape, root.dtype)
            root.set_array(self._noted(stage.call(), stage.positions, info))
            self.array_calls.append(len(stage.operator.chain.steps))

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

    limit_memory = reveal = flush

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

    def _sized(self, value: Lazy) -> list[Any]:
        """Its shape in each of the two samples."""
        usual = [tuple(n if size is None else size for size in value.shape) for n in SAMPLE_SIZES]
        return self._sample_shapes.get(value, usual)

    def _in_the_prologue(self, x: Proxy) -> NumberProxy:
        """Where its array is, which this computes if need be."""
        raise NotImplementedError

    def _noted(self, call: ArrayCall, positions: Sequence[int], info: TensorInfo) -> NumberProxy:
        position = self.prologue.add(call, list(positions))
        self._inference.describe(position, info)
        return NumberProxy(self.prologue, position, info)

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
        return Proxy in map(type, flattened([*args, *keywords.values()]))

    def _declined_with(self, error: TypeError) -> Any:
        if self.refusal is not None:
            raise error
        return NotImplemented


def _sign_of(exponent: Any) -> str:
    return "negative" if exponent < 0 else "not negative"


def _as_it_is(value: Any) -> Any:
    return value


def is_plain(number: Any, info: TensorInfo) -> bool:
    """Whether a kernel with such an input would read this number as NumPy does."""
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
