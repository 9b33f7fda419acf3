"""Picks the right micro-kernel for an array operation, says why, and runs it fast.

```python
kernel = uk.sigmoid.configure(x)  # the first implementation that matches wins
kernel.run(x, out=y)
print(uk.sigmoid.explain(x))  # every implementation's verdict
uk.sigmoid(x)  # configure (cached) and run
```

The built-in operators are attributes of this module. So are `__version__`, and the decorator
`hookimpl`, which marks a backend's function `ukernel_register(registry)`.
"""

from typing import TYPE_CHECKING

from ukernel import selectors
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
from ukernel.host.detection import define_feature, host_cpu
from ukernel.process.lock import imported as _import_module
from ukernel.registry.cases import Accuracy, Case
from ukernel.registry.implementations import Registry
from ukernel.registry.plugins import hookimpl
from ukernel.registry.policy import set_policy, use
from ukernel.registry.selectable import operators
from ukernel.registry.selection import Explanation
from ukernel.runtime.dispatch.function import Dispatched, dispatch
from ukernel.runtime.watching import Watch, watch

# A library that only dispatches needs none of these, so each is imported when it is asked for.
_ON_DEMAND = {
    "Kernel": "runtime.kernel",
    "Launch": "planning.launch",
    "NativeLoop": "runtime.prepared",
    "NeedsContiguous": "runtime.prepared",
    "Operator": "runtime.operator",
    "Planned": "runtime.prepared",
    "Report": "reporting",
    "Strided": "core.strided",
    "Tuning": "tuning",
    "Window": "core.window",
    "Windowed": "runtime.prepared",
    "clear_cache": "runtime.oneshot",
    "export": "exporting",
    "fuse": "fusion.function",
    "operator": "runtime.define",
    "report": "reporting",
    "tune": "tuning",
}

if TYPE_CHECKING:
    from ukernel import ops, testing, vector
    from ukernel.core.strided import Strided
    from ukernel.core.window import Window
    from ukernel.exporting import export
    from ukernel.fusion.function import fuse
    from ukernel.ops import *  # noqa: F403
    from ukernel.planning.launch import Launch
    from ukernel.reporting import Report, report
    from ukernel.runtime.define import operator
    from ukernel.runtime.kernel import Kernel
    from ukernel.runtime.oneshot import clear_cache
    from ukernel.runtime.operator import Operator
    from ukernel.runtime.prepared import NativeLoop, NeedsContiguous, Planned, Windowed
    from ukernel.tuning import Tuning, tune
else:

    def __getattr__(name: str) -> object:
        if name in ("ops", "testing", "vector"):
            return _import_module(f"ukernel.{name}")
        if name == "__all__":
            return [*_PUBLIC, *_import_module("ukernel.ops").__all__]
        # `from ukernel import toolkit` asks here first, while the operators may be half imported.
        if not name.startswith("_") and name != "toolkit":
            module = _import_module(f"ukernel.{_ON_DEMAND.get(name, 'ops')}")
            if name in _ON_DEMAND or name in module.__all__:
                return globals().setdefault(name, getattr(module, name))
        raise AttributeError(f"module 'ukernel' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return sorted({*globals(), *__getattr__("__all__")} - {"TYPE_CHECKING"})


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
    "export",
    "fuse",
    "hookimpl",
    "host_cpu",
    "operator",
    "operators",
    "report",
    "selectors",
    "set_policy",
    "testing",
    "tune",
    "use",
    "vector",
    "watch",
]
if TYPE_CHECKING:
    __all__ += ops.__all__
else:  # the operators' names would import them
    _PUBLIC = globals().pop("__all__")
