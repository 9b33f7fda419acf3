"""A fused function as it is at configure, for a kernel that never runs it again."""

import itertools
import traceback
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ukernel.core.dtypes import FLOATS
from ukernel.core.errors import ValidationError, is_an_interruption, summary
from ukernel.core.tensor_info import TensorInfo
from ukernel.fusion.arguments import NumberProxy, Prologue
from ukernel.fusion.arrays.callees import callee_of
from ukernel.fusion.arrays.values import Graph, pending_under
from ukernel.fusion.errors import Line, TracingError
from ukernel.fusion.graph.chain import Chain
from ukernel.fusion.graph.nodes import NUMBERS
from ukernel.fusion.recorder import Feed, Recorder, read
from ukernel.fusion.source.copies import copies_of
from ukernel.interop.numbers import Numbers
from ukernel.runtime import checks
from ukernel.runtime.kernel import Kernel
from ukernel.runtime.oneshot import frozen


@dataclass(frozen=True)
class Snapshot:
    """`arguments` describe the function's inputs, and `fed` the chain's.

    Each of the `feeds` is a position in the `prologue`, and what makes data of that value.
    Where `numbers_are_plain`, a kernel would itself read each as NumPy does. Unless it
    `is_one_chain`, the prologue has views, joins or earlier kernels too.
    """

    chain: Chain
    scalars: bool
    arguments: tuple[TensorInfo, ...]
    fed: tuple[TensorInfo, ...]
    prologue: Prologue
    feeds: tuple[Feed, ...]
    numbers_are_plain: bool
    is_one_chain: bool

    @property
    def is_direct(self) -> bool:
        """Whether the chain's inputs are simply the arguments."""
        positions = [position for position, _ in self.feeds]
        is_in_order = positions == list(range(len(self.arguments)))
        return (
            is_in_order
            and self.numbers_are_plain
            and self.is_one_chain
            and not self.prologue.guards
        )

    def outputs(self, *arguments: TensorInfo, **params: Any) -> tuple[TensorInfo, ...]:
        """The function's `infer`, for arrays of other sizes."""
        pairs = zip(self.feeds, self.fed, strict=True)
        return self.chain.outputs(
            *(info if make or k >= len(arguments) else arguments[k] for (k, make), info in pairs)
        )


def snapshot(
    function: Callable[..., Any], values: Sequence[Any], params: Mapping[str, Any], name: str = ""
) -> Snapshot:
    """Trace a function on arrays or their descriptions, numbers and lists."""
    is_data = [type(x) in NUMBERS or Numbers.of(x) is not None for x in values]
    recorder, graph = Recorder(name, Prologue(len(values)), function), None
    try:
        graph = _traced(function, recorder, values, params, is_data)
    except Exception as error:
        if not any(is_data) or is_an_interruption(error):
            raise
    prologue = recorder.prologue
    if any(is_data):  # proxies for numbers can be told from them, so the real ones have a say
        plain = Recorder(name, Prologue(len(values)), function, recorder.exponents)
        expected = _traced(function, plain, values, params, [False] * len(values))
        if graph is None or recorder.outline(graph) != plain.outline(expected):
            recorder, graph, prologue = plain, expected, plain.prologue
            prologue.guards += [
                (k, values[k], Line("", 0)) for k in range(len(values)) if is_data[k]
            ]
    assert graph is not None
    return _frozen(recorder, graph, values)


def activation_key(function: Callable[..., Any]) -> object:
    """What is equal only while a function would do the same to one float32 array."""
    recorder = Recorder("", Prologue(1), function)
    graph = _traced(function, recorder, [TensorInfo([None], "float32")], {}, [False])
    return graph.key, frozen(
        [x for x in (*graph.numbers, *graph.arrays) if type(x) is not NumberProxy]
    )


def _traced(
    function: Callable[..., Any],
    recorder: Recorder,
    values: Sequence[Any],
    params: Mapping[str, Any],
    may_change: Sequence[bool],
) -> Graph:
    def proxy(position: int, value: Any) -> Any:
        if type(value) in NUMBERS or Numbers.of(value) is not None:
            return (
                NumberProxy(recorder.prologue, position, value) if may_change[position] else value
            )
        if isinstance(value, str):
            why = "make that argument keyword-only, or give it a default"
            raise TracingError(f"cannot configure with {value!r} as an input: {why}")
        return recorder.input(
            position, checks.described(value if isinstance(value, TensorInfo) else read(value))
        )

    callee = callee_of(function)
    args = (*callee.args, *itertools.starmap(proxy, enumerate(values)))
    keywords, copies = {**callee.keywords, **params}, copies_of(callee.function)
    guarded = (
        copies if isinstance(copies, str) else copies.guarded(callee.function, keywords.values())
    )
    try:
        if isinstance(guarded, str):
            returned = callee.function(*args, **keywords)
        else:
            returned = guarded(*args, **keywords, _uk_=recorder)
    except (TypeError, ValueError, ArithmeticError, IndexError) as error:
        if isinstance(error, ValidationError):
            raise
        line = Line.first_among(reversed(list(traceback.walk_tb(error.__traceback__))))
        raise TracingError(f"the function raises {summary(error)}{line.quoted()}") from error
    finally:
        if recorder.refusal is not None:  # which the function's own `except` may have caught
            raise recorder.refusal
    items = (
        returned
        if type(returned) is not NumberProxy and isinstance(returned, tuple)
        else [returned]
    )
    if not items or not all(isinstance(x, np.ndarray | np.generic) for x in items):
        raise TracingError(f"a kernel returns an array or a tuple of arrays; given {returned!r}")
    roots = [recorder.as_a_step(item) for item in items]
    return Graph(pending_under(roots), roots)


def _frozen(recorder: Recorder, graph: Graph, values: Sequence[Any]) -> Snapshot:
    prologue, last = recorder.prologue, recorder.fed_chain(graph)
    known = (
        dict(zip((k for k, _ in reversed(last.feeds)), reversed(last.fed), strict=True))
        | recorder.inputs
    )
    floats = [info.dtype for info in known.values() if info.dtype_name in FLOATS]
    _check_the_unused(recorder, values)
    return Snapshot(
        chain=last.chain,
        scalars=any(x.is_scalar for x in graph.roots),
        arguments=tuple(
            known.get(k) or TensorInfo(np.shape(x), floats[0] if floats else np.asarray(x).dtype)
            for k, x in enumerate(values)
        ),
        fed=last.fed,
        prologue=prologue,
        feeds=last.feeds,
        numbers_are_plain=last.numbers_are_plain,
        is_one_chain=not recorder.array_calls,
    )


def _check_the_unused(recorder: Recorder, values: Sequence[Any]) -> None:
    """A bool that seems unused may have been tested by `is`, which no proxy can see."""
    prologue = recorder.prologue
    used = recorder.fed_positions | {
        k for _, operands in prologue.calls for k in operands if type(k) is int
    }
    for position, value in enumerate(values):
        if type(value) is bool and position not in used:
            prologue.guards.append((position, value, Line("", 0)))
        if position in recorder.inputs and position not in recorder.fed_positions:
            prologue.calls.append(
                (_require_like, [position, (position,), (recorder.inputs[position],)])
            )


def _require_like(value: Any, position: int, info: TensorInfo) -> None:
    array = read(value)
    checks.require(f"input {position}", info, array.dtype, array.shape)


class Feeding:
    """Takes the place of a kernel's `Execution`, to compute its inputs from the arguments."""

    is_native = False

    def __init__(self, kernel: Kernel, prologue: Prologue, feeds: Sequence[Feed]) -> None:
        self._kernel, self._tape, self._feeds = kernel, prologue, feeds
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


def fed_kernel(kernel: Kernel, prologue: Prologue, feeds: Sequence[Feed]) -> Kernel:
    """`kernel`, with its inputs computed from the arguments."""
    feeding: Any = Feeding(kernel, prologue, feeds)
    return FedKernel(kernel.name, kernel.backend, kernel.problem, feeding)
