"""Activations of 8- and 16-bit data, whose results are read from lookup tables."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

import ukernel as uk
from ukernel.selectors import dtype
from ukernel.toolkit import ACTIVATIONS, HALF_FLOATS, PER_TENSOR, QUANTIZED, Array

_CHUNK = 1 << 14  # elements; `take` widens its indices to 8 bytes each, which should stay in cache


def look_up(
    table_for: Callable[[Any], Array], problem: uk.Problem
) -> Callable[[Array, Array], None]:
    """Prepare a function that looks each element's bits up in the table `table_for(problem)`."""
    table = table_for(problem)

    def run(x: Array, out: Array) -> None:
        operands = [x.view(f"u{x.itemsize}"), out.view(f"u{out.itemsize}")]
        modes: Any = [["readonly"], ["writeonly"]]
        with np.nditer(operands, ["external_loop", "buffered"], modes, buffersize=_CHUNK) as chunks:
            for indices, results in chunks:
                table.view(results.dtype).take(indices, out=results, mode="wrap")

    return run


def register(add: Callable[..., None]) -> None:
    has_a_table = dtype(*HALF_FLOATS) | dtype(*QUANTIZED) & PER_TENSOR
    for operator, activation in ACTIVATIONS.items():
        name = f"numpy_{operator.name}_lut"
        prepare = functools.partial(look_up, activation.table)
        add(operator, name, when=has_a_table, prepare=prepare, takes=operator.new)
