"""Picks the right micro-kernel for an array operation, says why, and runs it fast.

kernel = uk.sigmoid.configure(x)    # the first matching row wins
kernel.run(x, out=y)
print(uk.sigmoid.explain(x))        # every row's verdict
uk.sigmoid(x)                       # configure (cached) and run
"""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING

from ukernel import ops, selectors, vector
from ukernel.core.cpu import Cpu
from ukernel.core.errors import (
    BackendError,
    BackendWarning,
    ProfileWarning,
    RegistrationError,
    Status,
    ValidationError,
)
from ukernel.core.problem import Problem
from ukernel.core.quantization import Quantization
from ukernel.core.tensor_info import TensorInfo
from ukernel.core.version import __version__ as __version__
from ukernel.core.window import Window
from ukernel.fusion.function import fuse
from ukernel.native.launch import Launch, NeedsContiguous
from ukernel.native.loops import NativeLoop, Planned
from ukernel.native.strided import Strided
from ukernel.ops import *  # noqa: F403
from ukernel.registry.plugins import hookimpl
from ukernel.registry.policy import use
from ukernel.registry.rows import Registry
from ukernel.registry.selectable import operators
from ukernel.registry.selection import Explanation
from ukernel.runtime.cases import Accuracy, Case
from ukernel.runtime.define import operator
from ukernel.runtime.dispatch import Dispatched, dispatch
from ukernel.runtime.kernel import Kernel
from ukernel.runtime.loops import Windowed
from ukernel.runtime.oneshot import clear_cache
from ukernel.runtime.operator import Operator
from ukernel.runtime.watching import Watch, watch
from ukernel.selectors.host import define_feature, host_cpu

if TYPE_CHECKING:
    from ukernel import testing
    from ukernel.reporting import Report, report
    from ukernel.tuning import Tuning, tune
else:
    # These bring in multiprocessing and more, which a program that only computes can do without.
    def __getattr__(name: str) -> object:
        if name == "testing":
            return _import_module("ukernel.testing")
        if name in ("Report", "report"):
            return getattr(_import_module("ukernel.reporting"), name)
        if name in ("Tuning", "tune"):
            return getattr(_import_module("ukernel.tuning"), name)
        raise AttributeError(f"module 'ukernel' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__} - {"TYPE_CHECKING"})


__all__ = [
    "Accuracy",
    "BackendError",
    "BackendWarning",
    "Case",
    "Cpu",
    "Dispatched",
    "Explanation",
    "Kernel",
    "Launch",
    "NativeLoop",
    "NeedsContiguous",
    "Operator",
    "Planned",
    "Problem",
    "ProfileWarning",
    "Quantization",
    "RegistrationError",
    "Registry",
    "Report",
    "Status",
    "Strided",
    "TensorInfo",
    "Tuning",
    "ValidationError",
    "Watch",
    "Window",
    "Windowed",
    "clear_cache",
    "define_feature",
    "dispatch",
    "fuse",
    "hookimpl",
    "host_cpu",
    "operator",
    "operators",
    "report",
    "selectors",
    "testing",
    "tune",
    "use",
    "vector",
    "watch",
]
__all__ += ops.__all__
