"""Records what a function does to its arguments, as a chain of steps."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

import numpy as np

from ukernel.core.arrays import as_array
from ukernel.core.cpu import Cpu
from ukernel.core.dtypes import FLOATS, Array
from ukernel.core.errors import ValidationError
from ukernel.core.numbers import is_untyped, with_dtype_of
from ukernel.core.tensor_info import TensorInfo
from ukernel.ops import activations, arithmetic, conversion
from ukernel.ops.chain import ChainProblem, Step
from ukernel.runtime.checks import described
from ukernel.runtime.operator import Operator, Symbolic


class TracingError(ValidationError, TypeError):
    """A fused function did something to a traced value that a chain cannot hold."""


def _forward(operator: Operator[..., Any]) -> Callable[["Traced", Any], Any]:
    return lambda self, other: operator(self, other)


def _reflected(operator: Operator[..., Any]) -> Callable[["Traced", Any], Any]:
    return lambda self, other: operator(other, self)


_FOR_UFUNC = {
    np.add: arithmetic.add,
    np.subtract: arithmetic.subtract,
    np.multiply: arithmetic.multiply,
    np.divide: arithmetic.divide,
    np.power: arithmetic.power,
}


class Traced(Symbolic):
    """Stands for an array while a fused function is traced."""

    def __init__(self, trace: "Trace", position: int) -> None:
        self.trace, self.position = trace, position

    __add__, __radd__ = _forward(arithmetic.add), _reflected(arithmetic.add)
    __sub__, __rsub__ = _forward(arithmetic.subtract), _reflected(arithmetic.subtract)
    __mul__, __rmul__ = _forward(arithmetic.multiply), _reflected(arithmetic.multiply)
    __truediv__, __rtruediv__ = _forward(arithmetic.divide), _reflected(arithmetic.divide)
    __pow__, __rpow__ = _forward(arithmetic.power), _reflected(arithmetic.power)

    def __neg__(self) -> Any:
        return 0 - self if self.dtype.kind == "u" else self * -1

    def __pos__(self) -> Any:
        return self

    def __abs__(self) -> Any:
        return activations.abs(self)

    def _unsupported(self, *_: Any) -> NoReturn:
        raise TracingError("of Python's operators, a fused function may use + - * / ** and abs")

    __floordiv__ = __rfloordiv__ = __mod__ = __rmod__ = __matmul__ = __rmatmul__ = _unsupported
    __and__ = __or__ = __xor__ = __invert__ = __lshift__ = __rshift__ = __round__ = _unsupported

    def _branched(self, *_: Any) -> NoReturn:
        raise TracingError(
            "a fused function cannot branch on, compare or convert a traced value, which has no "
            "data; use uk.minimum, uk.maximum, uk.clamp or uk.prelu"
        )

    __bool__ = __float__ = __int__ = __index__ = __lt__ = __le__ = __gt__ = __ge__ = _branched
    __eq__ = __ne__ = _branched

    def _given_to_numpy(self, *_: Any, **__: Any) -> NoReturn:
        raise TracingError(
            "a traced value cannot be passed to NumPy, indexed or used as an array; "
            "a fused function may use only ukernel's elementwise operators and + - * /"
        )

    __array__ = __array_function__ = __getitem__ = __len__ = _given_to_numpy
    astype = sum = mean = max = min = clip = reshape = transpose = _given_to_numpy
    shape = ndim = size = T = property(_given_to_numpy)

    def __array_ufunc__(self, ufunc: Any, method: str, *args: Any, **kw: Any) -> Any:
        # `array * traced` arrives here, and cannot be told from `np.multiply(array, traced)`.
        if ufunc in _FOR_UFUNC and method == "__call__" and not kw and args[0] is not self:
            return _FOR_UFUNC[ufunc](*args)
        return self._given_to_numpy()

    @property
    def dtype(self) -> np.dtype[Any]:
        """The dtype of the array that this stands for."""
        return self.trace.info(self.position).dtype

    def apply(self, operator: Operator[..., Any], args: Sequence[Any], kw: dict[str, Any]) -> Any:
        return self.trace.record(operator, args, kw)


class Trace:
    """The steps so far. A Python number among the inputs takes its dtype where it is first used."""

    def __init__(self, inputs: Sequence[Any], cpu: Cpu) -> None:
        self._given, self._cpu = inputs, cpu
        self._infos = [None if is_untyped(value) else described(value) for value in inputs]
        self._nodes: list[Step | Array] = []

    def run(
        self, name: str, function: Callable[..., Any], params: Mapping[str, Any]
    ) -> ChainProblem:
        """Trace the function, and return the problem that it amounts to."""
        count = len(self._given)
        returned = function(*(Traced(self, position) for position in range(count)), **params)
        results = returned if isinstance(returned, tuple) else (returned,)
        if not results or not all(isinstance(x, Traced) and x.trace is self for x in results):
            raise TracingError(f"wanted results computed from the inputs; given {returned!r}")
        # An input that is returned as it is goes through a step too, in case it is also an output.
        results = tuple(
            conversion.cast(x, dtype=x.dtype) if x.position < count else x for x in results
        )
        steps: list[Any] = [self._nodes[x.position - count] for x in results]
        outputs = tuple(step.problem.output for step in steps)
        inputs = tuple(self.info(position) for position in range(count))
        for info in (*inputs, *outputs):
            _require_within(info, outputs[0])
        if len({info.shape for info in outputs}) > 1:
            raise TracingError(f"wanted results of one shape; given {', '.join(map(str, outputs))}")
        positions = tuple(x.position for x in results)
        return ChainProblem(name, inputs, outputs, params, self._cpu, (*self._nodes,), positions)

    def info(self, position: int, beside: TensorInfo | None = None) -> TensorInfo:
        """Describe a value, settling the dtype of a Python number if this is its first use."""
        known = self._infos[position]
        if known is None:
            floats = (info for info in self._infos if info and info.dtype_name in FLOATS)
            model = beside or next(floats, TensorInfo((), "float32"))
            known = self._infos[position] = described(with_dtype_of(model, self._given[position]))
        return known

    def record(self, operator: Operator[..., Any], args: Sequence[Any], kw: dict[str, Any]) -> Any:
        """Add a step, and return what stands for its result."""
        out, pin = kw.pop("out"), kw.pop("kernel")
        if pin is not None or not isinstance(out, TensorInfo | None):
            raise TracingError(f"in a chain, {operator.name} takes no kernel= and no array as out=")
        values, params = operator.signature.bind(args, kw)
        if any(isinstance(value, Traced) for value in params.values()):
            raise TracingError(f"a parameter of {operator.name} cannot be a traced value")
        if any(isinstance(value, Traced) and value.trace is not self for value in values):
            raise TracingError("a traced value has outlived the call that it was made for")
        if not operator.elementwise:
            raise TracingError(f"a chain holds elementwise operators; {operator.name} is not one")

        positions = self._place(values)
        problem = operator.problem(*map(self.info, positions), out=out, cpu=self._cpu, **params)
        if len(problem.outputs) > 1:
            raise TracingError(f"a step has one output; {operator.name} has several")
        # As outside a chain, a result is plain data unless out= says otherwise.
        result = problem.output if out else TensorInfo(problem.output.shape, problem.output.dtype)
        return Traced(self, self._append(Step(operator, problem, positions), result))

    def _place(self, values: Sequence[Any]) -> tuple[int, ...]:
        """The operands' positions. Constants become nodes, and Python numbers get a dtype."""
        placed = {
            k: value.position if isinstance(value, Traced) else self._constant(as_array(value))
            for k, value in enumerate(values)
            if not is_untyped(value)
        }
        typed = next(filter(None, (self._infos[position] for position in placed.values())), None)
        model = [self.info(position, typed) for position in placed.values()][0]  # noqa: RUF015
        return tuple(
            placed[k] if k in placed else self._constant(with_dtype_of(model, value))
            for k, value in enumerate(values)
        )

    def _constant(self, array: Array) -> int:
        info = TensorInfo(array.shape, array.dtype)
        return self._append(np.array(array, info.dtype, order="C"), info)

    def _append(self, node: Step | Array, info: TensorInfo) -> int:
        self._nodes.append(node)
        self._infos.append(info)
        return len(self._infos) - 1


def _require_within(info: TensorInfo, result: TensorInfo) -> None:
    sizes = zip(info.shape[::-1], result.shape[::-1], strict=False)
    if info.ndim > result.ndim or any(n not in (1, m) and None not in (n, m) for n, m in sizes):
        raise TracingError(f"wanted all values to broadcast to the result {result}; given {info}")
