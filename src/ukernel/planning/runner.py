"""The runner for native code: it traces a plan, and has the interpreter replay the tape."""

from collections.abc import Sequence

from ukernel.core.strided import Strided
from ukernel.core.window import Window
from ukernel.planning.launch import FixedPlan
from ukernel.planning.recording import PlanRecording
from ukernel.runtime.compiler import Plan, Tracing
from ukernel.runtime.fast_path import Recording
from ukernel.runtime.runners import Runner, Terms

_PLANS_KEPT = 16


class NativeRunner(Runner):
    """Runs a plan."""

    is_a_plan = True

    def __init__(self, terms: Terms, plan: Plan, keepalive: object, tracing: Tracing) -> None:
        super().__init__(terms)
        self._plan, self._keepalive, self._tracing = plan, keepalive, tracing
        self._plans: dict[object, FixedPlan] = {}

    def record(self, recording: Recording, arrays: Sequence[Strided]) -> None:
        assert isinstance(recording, PlanRecording)
        recording.keep(self._keepalive)
        self._plan(recording, *arrays)

    def _run_as_is(self, arrays: Sequence[Strided], window: Window, threads: int) -> None:
        layout = window.bounds, threads, *[(x.shape, x.strides) for x in arrays]
        plan = self._plans.get(layout)
        if plan is None:
            if len(self._plans) >= _PLANS_KEPT:
                self._plans.clear()
            with self._tracing():
                plan = self._plans[layout] = FixedPlan(self._plan, arrays, window.bounds, threads)
        plan.run(arrays)
