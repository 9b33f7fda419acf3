"""A fused function as it is at configure, for a kernel that never runs it again."""

import itertools
import traceback
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ukernel.core.dtypes import FLOATS
from ukernel.core.errors import ValidationError, is_an_interruption, summary
from ukernel.core.tensor_info import TensorInfo
from ukernel.fusion.arrays.callees import callee_of
from ukernel.fusion.arrays.values import Graph, pending_under
from ukernel.fusion.configured.arguments import NumberProxy, Prologue, pinned
from ukernel.fusion.configured.calls import read
from ukernel.fusion.configured.chains import FedChain, is_plain
from ukernel.fusion.configured.identity import identity_of, questions_in
from ukernel.fusion.configured.kernels import Script, kernel_for
from ukernel.fusion.configured.recorder import Recorder
from ukernel.fusion.errors import Line, TracingError
from ukernel.fusion.graph.chain import Chain
from ukernel.fusion.graph.nodes import NUMBERS
from ukernel.fusion.lowering.operators import Chained
from ukernel.fusion.source.copies import copies_of
from ukernel.interop.numbers import SCALAR_TYPES, Numbers
from ukernel.runtime import checks
from ukernel.runtime.kernel import Kernel
from ukernel.runtime.oneshot import frozen


@dataclass(frozen=True)
class Snapshot:
    """A function's `script` and its `last` chain, which is all that it has if it `is_one_chain`."""

    script: Script
    last: FedChain
    is_one_chain: bool

    @property
    def chain(self) -> Chain:
        """The last chain's steps."""
        return self.last.operator.chain

    @property
    def is_direct(self) -> bool:
        """Whether the chain's inputs are simply the arguments."""
        is_in_order = self.last.positions == tuple(range(len(self.script.arguments)))
        is_plain = self.last.numbers_are_plain and not self.script.prologue.guards
        return is_in_order and is_plain and self.is_one_chain

    def outputs(self, *arguments: TensorInfo, **params: Any) -> tuple[TensorInfo, ...]:
        """The function's `infer`, for arrays of other sizes."""
        feeds = zip(self.last.positions, self.last.conversions, self.last.fed, strict=True)
        return self.chain.outputs(
            *(info if make or k >= len(arguments) else arguments[k] for k, make, info in feeds)
        )

    def configured(self, outputs: tuple[TensorInfo, ...], pin: str | None) -> Kernel:
        """Its kernel. `pin` names the last chain's implementation."""
        if self.is_direct:
            return self.last.operator.configure(*self.last.fed, out=outputs, kernel=pin)
        return kernel_for(replace(self.script, last=self.last.call(out=outputs, kernel=pin)))


def snapshot(
    function: Callable[..., Any], values: Sequence[Any], params: Mapping[str, Any], name: str = ""
) -> Snapshot:
    """Trace a function on arrays or their descriptions, numbers and lists."""
    is_data = [type(x) in NUMBERS or Numbers.of(x) is not None for x in values]
    recorder, graph = Recorder(name, Prologue(len(values)), function), None
    try:
        graph = _traced(function, recorder, values, params, is_data)
        recorder.prologue.may_catch = "try" in recorder.questions
        for position, value in enumerate(values):
            if is_data[position] and recorder.questions & {"type", "is"}:
                number = NumberProxy(recorder.prologue, position, value)
                pinned(number.noting(identity_of, number))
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
        recorder.questions |= questions_in(function)
        if isinstance(guarded, str):
            recorder.require_no_type_test(function)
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
    scalars = any(x.is_scalar for x in graph.roots)
    last = replace(last, operator=Chained(last.operator.name, last.operator.chain, scalars))
    fed = {k: infos for k, infos in recorder.fed_infos.items() if k < len(values)}
    known = {k: infos[0] for k, infos in fed.items()} | recorder.inputs
    floats = [info.dtype for info in known.values() if info.dtype_name in FLOATS]
    arguments = tuple(
        known.get(k) or TensorInfo(np.shape(x), floats[0] if floats else np.asarray(x).dtype)
        for k, x in enumerate(values)
    )
    pairs = enumerate(zip(values, arguments, strict=True))
    numbers = {k: x for k, (x, info) in pairs if type(x) in SCALAR_TYPES and is_plain(x, info)}
    arrays = [k for k in recorder.inputs if k in recorder.read_by_numpy or k not in fed]
    obstacle = ""
    if prologue.guards:
        line = prologue.guards[0][2]
        obstacle = f"its path depends on a number, which Python checks at each run{line.quoted()}"
    elif not recorder.numbers_are_plain or any(
        len({*fed[k]}) > 1 for k in fed.keys() - recorder.inputs
    ):
        obstacle = "Python converts a number for it at each run; pass an array with no axes"
    name = last.operator.name
    script = Script(
        name, arguments, tuple(arrays), numbers, prologue, last.call(), last.positions, obstacle
    )
    return Snapshot(script, last, is_one_chain=not recorder.array_calls)
