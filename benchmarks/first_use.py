"""What a new process pays. This module imports no peer, so that such a process starts quickly."""

import os
import subprocess
import sys

import numpy as np

import ukernel as uk
from benchmarks.task import Task
from benchmarks.timing import once

_IMPORTS = """
from time import perf_counter
start = perf_counter()
import numpy
between = perf_counter()
import ukernel
from ukernel.selectors import cpu, dtype
function = ukernel.dispatch(lambda x: 1)
function.implementation("mine", when=dtype("float32") & ~cpu("sve"))(lambda x: 2)
assert function(numpy.ones(3, "float32")) == 2
print(between - start, perf_counter() - between)
"""


def import_seconds() -> tuple[float, ...]:
    """Importing NumPy; and then importing ukernel, and making a first dispatched call."""
    return tuple(map(float, subprocess.check_output([sys.executable, "-c", _IMPORTS]).split()))


def start_up() -> float:
    """Load the backends and LLVM, through a kernel that no case uses. Returns the seconds."""
    x = np.arange(64, dtype=np.uint32)
    return once(lambda: uk.minimum(x, x))


def first_use(operator: uk.Operator, *description: object) -> tuple[float, float, float]:
    """The seconds of start-up, of a task's first `configure`, and of that kernel's first run."""
    os.environ["UKERNEL_CACHE"] = "off"
    with uk.use(threads=1):
        started, task, kernels = start_up(), Task(operator, *description), []
        configured = once(lambda: kernels.append(task.configure()))
    task.spoil()  # so that the run pays for no page faults
    return started, configured, once(task.call(*kernels))
