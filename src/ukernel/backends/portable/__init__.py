"""Rows in plain NumPy that beat the reference, for CPUs with no vector target."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from ukernel.backends.im2col import convolve
from ukernel.core.dtypes import FLOATS, HALF_FLOATS, INTEGERS, QUANTIZED, Array
from ukernel.core.problem import Problem
from ukernel.ops import activations, arithmetic
from ukernel.ops.chain import ONE_BYTE_IN
from ukernel.ops.conversion import cast
from ukernel.ops.convolution import Layer, conv2d
from ukernel.ops.fusion import Fused
from ukernel.ops.unary import ACTIVATIONS, PER_TENSOR
from ukernel.registry.plugins import hookimpl
from ukernel.registry.rows import Registry
from ukernel.selectors import always, dtype, param, quantized

PRIORITY = -200
_CHUNK = 1 << 14  # `take` first widens its indices to 8 bytes each

_FLOATS = dtype(*FLOATS)
_PLAIN = ~quantized()
_NEVER_OVERFLOWS = _FLOATS | dtype(*INTEGERS) & _PLAIN & param(overflow="wrap")
_IEEE = ("float16", "float32", "float64")

# NumPy's own loops, and where they meet the specification.
_LOOPS: list[tuple[Any, Callable[..., object], Any]] = [
    (arithmetic.add, np.add, _NEVER_OVERFLOWS),
    (arithmetic.subtract, np.subtract, _NEVER_OVERFLOWS),
    (arithmetic.multiply, np.multiply, _NEVER_OVERFLOWS),
    (arithmetic.divide, np.divide, _FLOATS),
    (arithmetic.minimum, lambda a, b, out: np.minimum(a, b, out=out), _PLAIN),
    (arithmetic.maximum, lambda a, b, out: np.maximum(a, b, out=out), _PLAIN),
    (activations.relu, lambda x, out: np.maximum(x, x.dtype.type(0), out=out), _PLAIN),
    (activations.abs, np.abs, _FLOATS),
    (activations.square, np.square, _FLOATS),
    (activations.sqrt, np.sqrt, _FLOATS),
    (cast, lambda x, out: np.copyto(out, x), dtype(*_IEEE) & dtype(*_IEEE, operand="out")),
]


@hookimpl
def ukernel_register(registry: Registry) -> None:
    add = functools.partial(registry.add, priority=PRIORITY, any_size=True)
    for operator, loop, when in _LOOPS:
        add(operator, f"numpy_{operator.name}", when=when, prepare=functools.partial(_as_is, loop))
    has_a_table = dtype(*HALF_FLOATS) | dtype(*QUANTIZED) & PER_TENSOR
    for operator, activation in ACTIVATIONS.items():
        prepare = functools.partial(_look_up, activation.table)
        add(
            operator,
            f"numpy_{operator.name}_lut",
            when=has_a_table,
            prepare=prepare,
            takes=operator.new,
        )
    add(conv2d, "numpy_conv2d_im2col", when=dtype("float32"), prepare=_convolve)
    chain_table = functools.partial(_look_up, lambda problem: problem.table())
    add(Fused, "numpy_fused_lut", when=ONE_BYTE_IN, prepare=chain_table)
    add(
        Fused,
        "stepwise",
        when=always(),
        prepare=lambda problem: problem.windowed(lambda _: None),
        any_size=False,
    )


def _as_is(loop: Callable[..., object], problem: Problem) -> Callable[..., object]:
    return loop


def _look_up(table_for: Callable[[Any], Array], problem: Problem) -> Callable[[Array, Array], None]:
    table = table_for(problem)

    def run(x: Array, out: Array) -> None:
        operands = [x.view(f"u{x.itemsize}"), out.view(f"u{out.itemsize}")]
        modes: Any = [["readonly"], ["writeonly"]]
        with np.nditer(operands, ["external_loop", "buffered"], modes, buffersize=_CHUNK) as chunks:
            for indices, results in chunks:
                table.view(results.dtype).take(indices, out=results, mode="wrap")

    return run


def _convolve(problem: Problem) -> Callable[[Array, Array], None]:
    return convolve(Layer.of(problem.params))
