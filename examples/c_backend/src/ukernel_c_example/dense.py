"""`uk.dense` over weights that are packed once, at configure. dense.c has the kernel."""

import math

import numpy as np

import ukernel as uk
from ukernel_c_example import _loops

PANEL = 16  # outputs that one call of the kernel computes
MULTIPLY_ADDS_PER_NANOSECOND = 32


def pack(weights, bias):
    """Panels of (1 + depth, PANEL): the bias, then the weights transposed. Zeros pad the last."""
    outputs, depth = weights.shape
    panels = math.ceil(outputs / PANEL)
    padded = np.zeros((panels * PANEL, 1 + depth), np.float32)
    padded[:outputs, 0] = 0 if bias is None else bias
    padded[:outputs, 1:] = weights
    return padded.reshape(panels, PANEL, 1 + depth).swapaxes(1, 2).copy()


def unpack(packed, outputs, dtype):
    """The weights, exactly as they were given."""
    panels, height, _ = packed.shape
    return packed.swapaxes(1, 2).reshape(panels * PANEL, height)[:outputs, 1:].astype(dtype)


def prepare_dense(problem):
    weights = problem.params["weights"]
    (outputs, depth), dtype = weights.shape, weights.dtype
    packed = pack(weights, problem.params["bias"])
    # The kernel now drops its own copy of the weights, and asks for them only to be pickled.
    problem.take_over("weights", lambda: unpack(packed, outputs, dtype))

    def plan(launch, x, out):  # traced, and then replayed with no Python
        if not (x.is_contiguous and out.is_contiguous):
            raise uk.NeedsContiguous
        panels, rows = launch.keep(packed), math.prod(x.shape[:-1])
        shared = launch.is_worth_sharing(rows * depth * outputs // MULTIPLY_ADDS_PER_NANOSECOND)
        for first, columns in launch.blocks(outputs, PANEL, shared):
            panel, part = panels.at(0, first // PANEL), out.sliced(-1, first, columns)
            launch.call(
                _loops.dense_panel,
                [x.address, panel.address, part.address],
                dims=[rows, depth, columns],
                steps=[depth * x.itemsize, outputs * out.itemsize],
            )

    return uk.Planned(plan)
