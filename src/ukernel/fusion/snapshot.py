"""A fused function as it is at configure, for a kernel that never runs it again."""

import functools
import traceback
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ukernel.core.dtypes import FLOATS, Array
from ukernel.core.errors import ValidationError, summary
from ukernel.core.numbers import NUMBER_TYPES, Numbers, plain_range
from ukernel.core.tensor_info import TensorInfo
from ukernel.fusion.actions import with_shape
from ukernel.fusion.arguments import Argument, Tape, settled
from ukernel.fusion.chain import Chain
from ukernel.fusion.errors import Line, TracingError
from ukernel.fusion.nodes import NUMBERS, ArrayLeaf, Node, Number, NumberLeaf, ancestors, as_chain
from ukernel.fusion.results import as_steps
from ukernel.fusion.tracing import Trace, range_of, read
from ukernel.runtime import checks
from ukernel.runtime.kernel import Kernel

Feed = tuple[int, Callable[[Any], Any] | None]


@dataclass(frozen=True)
class Snapshot:
    """`arguments` describe the function's inputs, and `fed` the chain's.

    Each of the `feeds` is a position on the `tape`, and the function that makes data of that value.
    Where `numbers_are_plain`, a kernel would itself read each as NumPy does.
    """

    chain: Chain
    scalars: bool
    arguments: tuple[TensorInfo, ...]
    fed: tuple[TensorInfo, ...]
    tape: Tape
    feeds: tuple[Feed, ...]
    numbers_are_plain: bool

    @property
    def is_direct(self) -> bool:
        """Whether the chain's inputs are simply the arguments."""
        positions = [position for position, _ in self.feeds]
        is_in_order = positions == list(range(len(self.arguments)))
        return is_in_order and self.numbers_are_plain and not self.tape.guards

    def outputs(self, *arguments: TensorInfo, **params: Any) -> tuple[TensorInfo, ...]:
        """The function's `infer`, for arrays of other sizes."""
        pairs = zip(self.feeds, self.fed, strict=True)
        return self.chain.outputs(*(info if make else arguments[k] for (k, make), info in pairs))


def snapshot(
    function: Callable[..., Any], values: Sequence[Any], params: Mapping[str, Any]
) -> Snapshot:
    """Trace a function on arrays or their descriptions, numbers and lists."""
    known: dict[Hashable, Any] = {}
    tape, trace, plain = Tape(len(values)), Trace(known), Trace(known)
    is_data = [type(x) in NUMBERS or Numbers.of(x) is not None for x in values]
    stand_ins = [Argument(tape, k, x) if is_data[k] else x for k, x in enumerate(values)]
    try:
        results = _traced(function, trace, stand_ins, params)
    except Exception:
        if not any(is_data):
            raise
        results = []
    _guard_unused_flags(trace, tape, values)
    if any(is_data):  # stand-ins for numbers can be told from them, so the real ones have a say
        plain.origins = trace.origins
        expected = _traced(function, plain, values, params)
        if results != expected or repr(trace.numbers) != repr(plain.numbers):
            guards = [(k, values[k], Line("", 0)) for k in range(len(values)) if is_data[k]]
            tape, trace, results, plain.origins = Tape(len(values), [], guards), plain, expected, {}
    arrays = [k for k in range(len(values)) if not is_data[k]]
    return _frozen(trace, tape, values, arrays, results)


def _guard_unused_flags(trace: Trace, tape: Tape, values: Sequence[Any]) -> None:
    """A bool that seems unused may have been tested by `is`, which no stand-in can see."""
    used = {origin.position for origin in trace.origins.values()}
    used |= {k for _, operands in tape.calls for k in operands if type(k) is int}
    for position, value in enumerate(values):
        if type(value) is bool and position not in used:
            tape.guards.append((position, value, Line("", 0)))


def _traced(
    function: Callable[..., Any], trace: Trace, values: Sequence[Any], params: Mapping[str, Any]
) -> list[Node]:
    def stand_in(value: Any) -> Any:
        if type(value) in (Argument, *NUMBERS) or Numbers.of(value) is not None:
            return value
        if isinstance(value, str):
            why = "make that argument keyword-only, or give it a default"
            raise TracingError(f"cannot configure with {value!r} as an input: {why}")
        info = checks.described(value if isinstance(value, TensorInfo) else read(value))
        return trace.stand_in(trace.described(info))

    given = list(map(stand_in, values))
    try:
        returned = function(*given, **params)
    except (TypeError, ValueError, ArithmeticError) as error:
        if isinstance(error, ValidationError):
            raise
        line = Line.first_among(reversed(list(traceback.walk_tb(error.__traceback__))))
        raise TracingError(f"the function raises {summary(error)}{line.quoted()}") from error
    items = (
        returned if type(returned) is not Argument and isinstance(returned, tuple) else [returned]
    )
    if not items or not all(isinstance(x, np.ndarray | np.generic) for x in items):
        raise TracingError(f"a kernel returns an array or a tuple of arrays; given {returned!r}")
    operands = [trace.operand(item) for item in items]
    return [trace.step(_as_result, x).node if isinstance(x, Number) else x for x in operands]


def _as_result(scalar: Number) -> Node:
    node = scalar.as_dtype(scalar.sample.dtype)
    node.is_scalar = True
    return node


def _frozen(
    trace: Trace, tape: Tape, values: Sequence[Any], arrays: Sequence[int], results: list[Node]
) -> Snapshot:
    """`arrays` are the positions of the arguments that are the trace's first arrays."""
    results = as_steps(results)
    leaves = [x for x in ancestors(results) if isinstance(x, ArrayLeaf | NumberLeaf)]
    positions = {(ArrayLeaf, index): position for index, position in enumerate(arrays)}
    sources = positions | {key: origin.position for key, origin in trace.origins.items()}
    inputs: dict[tuple[int, str], list[Any]] = {}
    constants: dict[Node, Array] = {}
    for leaf in leaves:
        if (position := sources.get((type(leaf), leaf.index))) is not None:
            inputs.setdefault((position, str(leaf.info)), []).append(leaf)
        elif isinstance(leaf, NumberLeaf):
            constants[leaf] = leaf.convert(trace.numbers[leaf.index])
        else:
            constants[leaf] = np.array(trace.arrays[leaf.index], leaf.dtype, order="C")
    _check_the_unused(trace, tape, sources, {(type(leaf), leaf.index) for leaf in leaves})

    ordered = [(position, inputs[position, info]) for position, info in sorted(inputs)]
    firsts = [(position, leaf) for position, (leaf, *_) in ordered]
    fed = [(position, _described(trace, leaf)) for position, leaf in firsts]
    known = dict(reversed(fed)) | dict(zip(arrays, trace.arrays, strict=False))
    floats = [info.dtype for info in known.values() if info.dtype_name in FLOATS]
    return Snapshot(
        chain=as_chain(results, [group for _, group in ordered], constants),
        scalars=any(x.is_scalar for x in results),
        arguments=tuple(
            known.get(k) or TensorInfo(np.shape(x), floats[0] if floats else np.asarray(x).dtype)
            for k, x in enumerate(values)
        ),
        fed=tuple(info for _, info in fed),
        tape=tape,
        feeds=tuple((k, None if k in arrays else _feeder(trace, leaf)) for k, leaf in firsts),
        numbers_are_plain=all(
            _is_plain(trace.numbers[leaf.index], leaf.info)
            for _, leaf in firsts
            if isinstance(leaf, NumberLeaf)
        ),
    )


def _check_the_unused(trace: Trace, tape: Tape, sources: Mapping[Any, int], used: set[Any]) -> None:
    """What is no operand of any step may still have settled one, as in `uint8 < 300`."""
    for key, position in sources.items():
        if key in used:
            continue
        if origin := trace.origins.get(key):
            settled(origin.noting(range_of, origin))
        else:
            tape.calls.append((_require_like, [position, (position,), (trace.arrays[key[1]],)]))


def _require_like(value: Any, position: int, info: TensorInfo) -> None:
    array = read(value)
    checks.require(f"input {position}", info, array.dtype, array.shape)


def _described(trace: Trace, leaf: ArrayLeaf | NumberLeaf) -> TensorInfo:
    given = trace.arrays[leaf.index] if isinstance(leaf, ArrayLeaf) else leaf.info
    return given if isinstance(given, TensorInfo) else with_shape(leaf.info, given.shape)


def _feeder(trace: Trace, leaf: ArrayLeaf | NumberLeaf) -> Callable[[Any], Any]:
    if isinstance(leaf, ArrayLeaf):
        return functools.partial(_as_data, leaf.info, None, False)
    was_a_float = isinstance(trace.numbers[leaf.index], float | np.floating)
    return functools.partial(_as_data, leaf.info, leaf.convert, was_a_float)


def _is_plain(number: Any, info: TensorInfo) -> bool:
    has_another_dtype = type(number) not in NUMBER_TYPES and number.dtype != info.dtype
    return not has_another_dtype and plain_range(number, info) is not None


def _as_data(
    info: TensorInfo, convert: Callable[[Any], Array] | None, takes_fractions: bool, value: Any
) -> Any:
    """The kernel itself checks what needs no conversion of NumPy's, or cannot have one."""
    is_a_fraction = info.dtype.kind in "iu" and isinstance(value, float | np.floating)
    if convert is None or type(value) not in NUMBERS or (is_a_fraction and not takes_fractions):
        return value
    try:
        return convert(value)
    except (OverflowError, TypeError, ValueError) as error:
        raise ValidationError(f"this kernel takes that number as {info.dtype}: {error}") from None


class Feeding:
    """Takes the place of a kernel's `Execution`, to compute its inputs from the arguments."""

    def __init__(self, kernel: Kernel, tape: Tape, feeds: Sequence[Feed]) -> None:
        self._kernel, self._tape, self._feeds = kernel, tape, feeds
        self.assembly = kernel.execution.assembly

    def entry(self) -> Callable[..., Any]:
        return self

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        return self._kernel.run(*self._inputs(arguments), **options)

    def window(self, *arguments: Any) -> Any:
        return self._kernel.window(*(self._inputs(arguments) if arguments else ()))

    def __reduce__(self) -> Any:
        return Feeding, (self._kernel, self._tape, self._feeds)

    def _inputs(self, arguments: Sequence[Any]) -> list[Any]:
        if len(arguments) != self._tape.count:
            raise ValidationError(f"wanted {self._tape.count} inputs; given {len(arguments)}")
        values = self._tape.replayed(arguments)
        return [make(values[k]) if make else values[k] for k, make in self._feeds]


class FedKernel(Kernel):
    """A chain's kernel that takes the function's arguments."""

    def __reduce__(self) -> Any:
        return fed_kernel, self.execution.__reduce__()[1]


def fed_kernel(kernel: Kernel, tape: Tape, feeds: Sequence[Feed]) -> Kernel:
    """`kernel`, with its inputs computed from the arguments."""
    feeding: Any = Feeding(kernel, tape, feeds)
    return FedKernel(kernel.name, kernel.backend, kernel.problem, feeding)
