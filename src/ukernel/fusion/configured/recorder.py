"""Tracing at configure: what is not one of the graph's steps becomes a call in the prologue."""

import contextlib
import functools
import operator
import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any, cast

import numpy as np

from ukernel.core.dtypes import FLOATS, name_of
from ukernel.core.tensor_info import TensorInfo
from ukernel.fusion.arrays.proxies import ARRAY_CLASSES, Method, Proxy
from ukernel.fusion.arrays.recipes import numpy_calls, selections
from ukernel.fusion.arrays.values import Lazy
from ukernel.fusion.configured import calls
from ukernel.fusion.configured.arguments import NumberProxy, Prologue, is_open, pinned
from ukernel.fusion.configured.calls import ArrayCall, Hole, KernelCall, PendingKernel, flattened
from ukernel.fusion.configured.chains import SAMPLE_SIZES, ChainRecorder, is_plain
from ukernel.fusion.configured.identity import questions_in
from ukernel.fusion.errors import Line, TracingError
from ukernel.fusion.graph.nodes import NUMBERS
from ukernel.fusion.graph.steps import rearranged, with_shape
from ukernel.fusion.lowering.operators import Fused
from ukernel.ops.products import matmul
from ukernel.runtime import checks
from ukernel.runtime.execution import Execution
from ukernel.runtime.operator import Operator

# NumPy's calls that a kernel can make again. Their results' shapes do not depend on the data.
_REPLAYED = """
    getitem matmul dot reshape ravel flatten broadcast_to flip roll pad take gradient concatenate
    stack vstack hstack dstack column_stack
""".split()  # noqa: SIM905
_OF_A_SHAPE = ["empty", "zeros", "ones", "arange"]  # likewise, if that shape is open
_VIEWS = ("getitem", "reshape", "ravel", "broadcast_to", "flip", "rearranged")
_ON_SIZES = (min, max, int, float)


class Recorder(ChainRecorder):
    """Also takes views, writes, NumPy's joins, and the runs of other kernels."""

    def __init__(
        self, name: str, prologue: Prologue, function: Any, exponents: Sequence[Any] = ()
    ) -> None:
        super().__init__(name, prologue, function, exponents)
        #: Which of `type`, `is` and `try` the code that has run may have used.
        self.questions: set[str] = set()
        self.read_by_numpy: set[int] = set()
        self._borrowed: set[int] = set()  # places that share an input's or a constant's memory
        self._blank: dict[Lazy, tuple[Any, ...]] = {}  # from `empty_like`, with their shapes

    def input(self, position: int, info: TensorInfo) -> Proxy:
        self._borrowed.add(position)
        return super().input(position, info)

    def require_no_type_test(self, function: Any) -> None:
        """Refuse a function that is to run with no guards, if it would see a proxy's own class."""
        if "type" in questions_in(function):
            self.refuse("type() in a function whose source cannot be traced", "write isinstance")

    def call(self, function: Any, /, *args: Any, **keywords: Any) -> Callable[[], Any]:
        """Python's own functions ask a proxy for what it cannot give, so they are answered here."""
        first: Any = args[0] if args else None
        if function is type and len(args) == 1 and type(first) in (Proxy, NumberProxy):
            result = first.__class__ if type(first) is Proxy else first.checked_type()
        elif function is len and type(first) is Proxy and first.ndim:
            result = first.shape[0]
        elif any(function is x for x in _ON_SIZES) and any(map(is_open, args)) and not keywords:
            size = next(filter(is_open, args))
            result = size.noting(function, *args)
        else:
            result = NotImplemented
        if result is not NotImplemented:
            return lambda: result
        ready = super().call(function, *args, **keywords)
        if function is np.empty_like and type(first) is Proxy and "shape" not in keywords:
            self._blank[ready().value] = first.shape
        return ready

    def compute(self, roots: Sequence[Lazy], outs: Sequence[Any] = ()) -> None:
        for root in roots:
            if root in self._blank:
                empty = self._replay(np.empty, (self._blank[root], root.dtype), {})
                root.set_array(empty.value.array)
            else:
                super().compute([root])

    def item(self, x: Any, index: Any) -> Any:
        if type(x) in ARRAY_CLASSES and any(map(is_open, flattened(index))):
            return self._outside(operator.getitem, (x, index), {})()
        return super().item(x, index)

    def store(self, box: list[Any], x: Any, index: Any) -> None:
        value = box.pop()
        if type(x) is not Proxy:
            if type(x) is np.ndarray and _has_a_proxy([value, index]):
                self.refuse(
                    "a write to a real array", "make it with np.zeros_like or np.empty_like"
                )
            x[index] = value
            return
        if not self._stored_as_a_choice(value, x, index):
            self._replay(operator.setitem, (self.target(x), index, value), {}, gives_an_array=False)

    def _stored_as_a_choice(self, value: Any, x: Proxy, mask: Any) -> bool:
        """`x[mask] = value`, where each element or row that the mask selects gets the same."""
        if not (type(mask) in ARRAY_CLASSES and mask.dtype == np.bool_ and 0 < mask.ndim <= x.ndim):
            return False
        row_axes, is_a_number = x.ndim - mask.ndim, type(value) in NUMBERS
        is_a_row = (
            type(value) in ARRAY_CLASSES and value.dtype == x.dtype and value.ndim <= row_axes
        )
        if not (is_a_number or is_a_row) or not (row_axes or selections.is_a_mask_for(x, mask)):
            return False
        if row_axes:
            self._replay(calls.require_a_mask_for, (x, mask), {}, gives_an_array=False)
            mask = self.item(mask, (..., *[None] * row_axes))
        if is_a_number:
            return self._stored_under_a_mask(value, x, mask)
        chosen = numpy_calls.chosen(self, mask, value, x)
        return numpy_calls.replaced(self, x, chosen) is not NotImplemented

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
        self._replay(operator.setitem, (target, ..., Proxy(self, value)), {}, gives_an_array=False)

    def _entered(
        self, function: Any, args: Sequence[Any], keywords: Mapping[str, Any]
    ) -> Callable[[], Any] | None:
        self.questions |= questions_in(function)
        return super()._entered(function, args, keywords)

    def _outside(
        self, function: Any, args: Sequence[Any], keywords: Mapping[str, Any]
    ) -> Callable[[], Any]:
        given = flattened([*args, *keywords.values()])
        if type(function) is Method:
            function, args = getattr(np.ndarray, function.name), (function.owner, *args)
        elif _is_an_arrays_method(function) and any(map(is_open, given)):
            function, args = getattr(np.ndarray, function.__name__), (function.__self__, *args)
        name, has_a_proxy = getattr(function, "__name__", ""), _has_a_proxy([*args, *given])
        is_of_a_size = any(map(is_open, given)) and name in (*_REPLAYED, *_OF_A_SHAPE)
        is_pythons = name == "getitem" and type(args[0]) not in ARRAY_CLASSES
        if is_pythons or not (has_a_proxy or is_of_a_size):
            return functools.partial(function, *args, **keywords)
        if isinstance(function, Fused) and function.lifecycle_keywords.isdisjoint(keywords):
            function = function.__wrapped__  # type: ignore[attr-defined]
        if (execution := calls.execution_of(function)) is not None:
            result = self._kernel_run(execution, args, **keywords)
        elif isinstance(function, Operator) and not isinstance(function, Fused):
            result = self._operator_call(function, args, keywords)
        elif _is_numpys(function) or isinstance(function, Fused):
            result = self._numpy_call(function, args, keywords)
        else:
            self.require_no_type_test(function)
            return functools.partial(function, *args, **keywords)
        return lambda: result

    def _numpy_call(self, function: Any, args: Sequence[Any], keywords: Mapping[str, Any]) -> Any:
        name = function.__name__
        if name == "matmul" and not keywords and _suits_our_product(*args):
            return self._operator_call(matmul, args, {})
        masks = (x for x in flattened(args[1:]) if type(x) is Proxy and x.dtype == np.bool_)
        is_a_selection = name == "getitem" and next(masks, None) is not None
        names = _REPLAYED if _has_a_proxy([*args, *keywords.values()]) else _REPLAYED + _OF_A_SHAPE
        if name in names and "out" not in keywords and not is_a_selection:
            return self._replay(function, args, keywords)
        if self.why_declined:
            self.refusal = self.refusal or TracingError(self.why_declined + Line.current().quoted())
        return self.refuse(f"{name} with these arguments")

    def _kernel_run(
        self, execution: Any, args: Sequence[Any], out: Any = None, window: Any = None
    ) -> Any:
        """Another kernel's run."""
        problem = execution.problem
        if window is not None:
            self.refuse("a kernel's run on a window", "give that to the function's own kernel")
        if len(args) != len(problem.inputs):
            raise TypeError(f"wanted {len(problem.inputs)} inputs; given {len(args)}")
        given = () if out is None else checks.listed_outputs(out, len(problem.outputs))
        inputs = [
            _fitted(f"input {k}", *pair)
            for k, pair in enumerate(zip(problem.inputs, args, strict=True))
        ]
        outputs = [_fitted("out", *pair) for pair in zip(problem.outputs, given, strict=False)]
        if isinstance(execution, Execution):
            outputs = list(execution.tracer.outputs_for(inputs, outputs))
        call = KernelCall(execution)
        return self._kernel_call(call, args, inputs, outputs or problem.outputs, out)

    def _operator_call(
        self, function: Operator[..., Any], args: Sequence[Any], keywords: Mapping[str, Any]
    ) -> Any:
        """An operator that no chain can hold, as a kernel of its own."""
        options = dict(keywords)
        out, pin = options.pop("out", None), options.pop("kernel", None)
        args, options = function.signature.split(args, options)
        if _has_a_proxy(list(options.values())):
            self.refuse(f"{function.name} with a parameter that is not a constant")
        options = {name: calls.mapped(_as_it_is_now, x) for name, x in options.items()}
        if out is not None and not _has_a_proxy([out]):
            if type(flattened(out)[0]) is not TensorInfo:
                self.target(out)
            options["out"], out = out, None
        elif out is not None:
            options["out"] = calls.mapped(_described, out)
        problem = function.problem(*map(_described, args), **options)
        call = PendingKernel(function, problem.inputs, options | {"kernel": pin})
        return self._kernel_call(call, args, problem.inputs, problem.outputs, out)

    def _kernel_call(
        self,
        kernel: KernelCall | PendingKernel,
        args: Sequence[Any],
        inputs: Sequence[TensorInfo],
        outputs: Sequence[TensorInfo],
        out: Any,
    ) -> Any:
        for target in () if out is None else checks.listed_outputs(out):
            self.target(target)
        for x, info in zip(args, inputs, strict=True):
            if type(x) is NumberProxy:
                self.fed_infos.setdefault(x.position, []).append(info)
                self.numbers_are_plain &= type(x.value) in NUMBERS and is_plain(x.value, info)
        call, operands = self._with_holes(kernel, args, {} if out is None else {"out": out})
        self.array_calls.append([str(info) for info in outputs])
        positions = [x.position for x in operands]
        if out is not None:
            self.prologue.add(call, positions)
            return checks.listed_outputs(out)[0] if len(outputs) == 1 else out
        infos = [TensorInfo(info.shape, info.dtype) for info in outputs]
        if len(infos) == 1:
            return self._proxy_at(self._noted(call, positions, infos[0]))
        every = self.prologue.add(call, positions)
        takes = (ArrayCall(calls.output_of, (Hole(0), k)) for k in range(len(infos)))
        return tuple(
            self._proxy_at(self._noted(x, [every], info))
            for x, info in zip(takes, infos, strict=True)
        )

    def _with_holes(
        self, function: Any, args: Sequence[Any], keywords: Mapping[str, Any]
    ) -> tuple[ArrayCall, list[NumberProxy]]:
        """A call for the prologue, and its operands. Only a kernel takes a number as data."""
        operands: list[NumberProxy] = []
        takes_numbers = type(function) in (KernelCall, PendingKernel)

        def hollowed(x: Any) -> Any:
            if type(x) is Proxy:
                operands.append(self._in_the_prologue(x))
            elif is_open(x) or (takes_numbers and type(x) is NumberProxy):
                operands.append(x)
            else:
                return _as_it_is_now(x)
            return Hole(len(operands) - 1)

        holes = calls.mapped(hollowed, tuple(args))
        named = {name: calls.mapped(hollowed, x) for name, x in keywords.items()}
        return ArrayCall(function, holes, named, Line.current()), operands

    def _replay(
        self,
        function: Any,
        args: Sequence[Any],
        keywords: Mapping[str, Any],
        gives_an_array: bool = True,
    ) -> Any:
        """Note one of NumPy's calls. If a plan cannot make it, samples show what it will give."""
        call, operands = self._with_holes(function, args, keywords)
        positions = [x.position for x in operands]
        self.array_calls.append(function)
        self.read_by_numpy.update(positions)
        given = [
            x for x in flattened([*args, *keywords.values()]) if type(x) is Proxy or is_open(x)
        ]
        result = self._inference.result_of(call, operands)
        samples: list[Any] = []
        # Open sizes are all alike in a sample, which a call that a plan can make need not accept.
        with contextlib.suppress(*() if result is NotImplemented else (ValueError, IndexError)):
            samples = [call(*[self._sample(x, k) for x in given]) for k in range(2)]
        if not gives_an_array:
            self.prologue.add(call, positions)
            return None
        if result is NotImplemented:
            first, second = samples
            if not isinstance(first, np.ndarray | np.generic):
                self.refuse(f"{function.__name__} that gives several arrays")
            sizes = zip(first.shape, second.shape, strict=True)
            result = TensorInfo([a if a == b else None for a, b in sizes], first.dtype)

        place = self._noted(call, positions, result)
        is_a_copy = function is operator.getitem and _has_an_array(args[1])
        if function.__name__ in _VIEWS and not is_a_copy:
            sources = [x.position for x in operands if not is_open(x)]
            if not sources or sources[0] in self._borrowed:
                self._borrowed.add(place.position)
        is_a_scalar = isinstance(samples[0], np.generic) if samples else not result.ndim
        proxy = self._proxy_at(place, is_a_scalar)
        if samples:
            self._sample_shapes[proxy.value] = [x.shape for x in samples]
        return proxy

    def _sample(self, x: Any, number: int) -> Any:
        if type(x) is Proxy:
            return np.zeros(self._sized(x.value)[number], x.dtype)
        return x.value + number * (SAMPLE_SIZES[1] - SAMPLE_SIZES[0])

    def _proxy_at(self, place: NumberProxy, is_a_scalar: bool = False) -> Proxy:
        info = place.value
        kind = info.dtype, None if is_a_scalar else info.ndim
        return Proxy(self, Lazy.at_hand(place, info.shape, info.dtype, kind))

    def _in_the_prologue(self, x: Proxy) -> NumberProxy:
        if x.base is not None:  # a view must share its base's memory from now on
            is_moved = x.value is not x.base.value
            order = dict(x.value.call.options)["order"] if is_moved else range(x.ndim)
            x.value, x.base = self._replay(rearranged, (x.base, tuple(order)), {}).value, None
        self.compute_all([x.value])
        return cast(NumberProxy, x.value.array)


def _has_a_proxy(values: Sequence[Any]) -> bool:
    return Proxy in map(type, flattened(list(values)))


def _has_an_array(index: Any) -> bool:
    items = index if type(index) is tuple else (index,)
    return any(type(x) in (Proxy, np.ndarray, list) for x in items)


def _is_an_arrays_method(function: Any) -> bool:
    return type(function) is types.BuiltinMethodType and type(function.__self__) is np.ndarray


def _is_numpys(function: Any) -> bool:
    module = getattr(function, "__module__", None) or "numpy"  # an array's methods have none
    return module.startswith(("numpy", "_operator")) or isinstance(function, np.ufunc)


def _as_it_is_now(x: Any) -> Any:
    """A constant. An array is copied, since the function may yet change it."""
    return x.copy() if type(x) is np.ndarray else pinned(x)


def _described(x: Any) -> Any:
    """An operand as `configure` takes it."""
    if type(x) is not Proxy:
        return x.value if type(x) is NumberProxy else x
    kind, shape = x.value.kind, x.value.shape
    return with_shape(kind, shape) if type(kind) is TensorInfo else TensorInfo(shape, x.dtype)


def _fitted(role: str, info: TensorInfo, x: Any) -> TensorInfo:
    """A kernel's operand, with any more sizes that are known of this one."""
    if type(x) not in ARRAY_CLASSES:
        return info
    shape = x.value.shape if type(x) is Proxy else x.shape
    checks.require(role, info, x.dtype, shape)
    sizes = zip(shape, info.shape, strict=True)
    return with_shape(info, tuple(size if fixed is None else fixed for size, fixed in sizes))


def _suits_our_product(a: Any, b: Any) -> bool:
    """Whether `uk.matmul` gives what NumPy's does, but for the last bits."""
    if not all(type(x) in ARRAY_CLASSES and name_of(x.dtype) in FLOATS for x in (a, b)):
        return False
    return (
        a.dtype == b.dtype
        and a.ndim + b.ndim > 2
        and bool(matmul.validate(*map(_described, (a, b))))
    )
