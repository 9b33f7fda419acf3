"""The runner for native code: it traces a plan, and has the interpreter replay the tape."""

import contextlib
import math
from collections.abc import Callable, Sequence

from ukernel.core.errors import ValidationError
from ukernel.core.strided import Strided
from ukernel.core.window import Bounds, Window
from ukernel.planning.launch import FixedPlan, Launch, interpreter
from ukernel.planning.recording import Recording
from ukernel.planning.variants import Variants
from ukernel.process import float_mode
from ukernel.runtime import fast_path, watching
from ukernel.runtime.prepared import NeedsContiguous
from ukernel.runtime.runners import Runner, Sample, Terms, with_the_core_of

_PLANS_KEPT = 16


class NativeRunner(Runner):
    """Runs a plan."""

    is_native = True

    def __init__(
        self, terms: Terms, plan: Callable[..., None], keepalive: object, label: watching.Label
    ) -> None:
        super().__init__(terms)
        self._plan, self._keepalive, self._label = plan, keepalive, label
        self._plans: dict[object, FixedPlan] = {}
        self._variants = Variants()

    def precompile(self, samples: Sequence[Sample], threads: int) -> None:
        interpreter()

        def trace(arrays: Sequence[Strided], window: Bounds) -> None:
            FixedPlan(self._plan, arrays, window, Launch(threads, self._variants))

        def trace_all() -> None:
            for arrays, window in samples:
                with contextlib.suppress(ValidationError):  # such sizes will be refused
                    try:
                        trace(arrays, window)
                    except NeedsContiguous:
                        trace(list(map(_as_if_copied, arrays)), window)

        self._variants.rehearse(trace_all)

    def record(self, recording: fast_path.Recording, arrays: Sequence[Strided]) -> None:
        assert isinstance(recording, Recording)
        recording.keep(self._keepalive)
        recording.variants = self._variants
        self._plan(recording, *arrays)

    def _run_as_is(self, arrays: Sequence[Strided], window: Window, threads: int) -> None:
        layout = window.bounds, threads, *[(x.shape, x.strides) for x in arrays]
        plan = self._plans.get(layout)
        if plan is None:
            if len(self._plans) >= _PLANS_KEPT:
                self._plans.clear()
            with float_mode.standard(), watching.compiling(self._label):
                launch = Launch(threads, self._variants)
                plan = self._plans[layout] = FixedPlan(self._plan, arrays, window.bounds, launch)
        plan.run(arrays)


def _as_if_copied(array: Strided) -> Strided:
    shape = array.shape
    if array.has_split_core:
        shape = (*shape[: -array.core], math.prod(shape[-array.core :]))
    return with_the_core_of(array, Strided.packed(0, shape, array.dtype))
