"""Runs a `NativeLoop` on arrays: through plans where there is a compiler, else NumPy's iterator."""

import ctypes
import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ukernel.codegen import fastcall, walker
from ukernel.codegen.targets import best_target
from ukernel.core.dtypes import Array
from ukernel.core.problem import Problem
from ukernel.runtime.loops import NativeLoop
from ukernel.runtime.plans import Planner

_PLANS_KEPT = 8
_WORTH_RELEASING_THE_GIL = 500  # elements, as in NumPy

_Loop = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 4)
_Plan = tuple[bytes, Callable[[], Array], object]


class NativeRunner:
    """One kernel's loop, with plans for the layouts that it has lately seen."""

    def __init__(self, loop: NativeLoop, problem: Problem, repeats_inputs: bool) -> None:
        self._loop, self._problem, self._repeats_inputs = loop, problem, repeats_inputs
        fits = len(problem.operands) + len(loop.constants) < walker.MOST_REGISTERS
        self._entries = fastcall.entries() if fits else None
        self._plans: dict[object, _Plan] = {}
        self._admitted: list[_Plan] = []

    def __call__(self, *arrays: Array, touched: int) -> None:
        """Run on inputs and outputs that are checked, aligned and not empty."""
        if self._entries:
            plan = self._plan(arrays, touched)  # held whole: another thread may drop it
            self._entries.launch(plan[0], *arrays)
        else:
            self._iterate(arrays)

    def entry(self, on_miss: Callable[..., Any]) -> Callable[..., Any]:
        """A cheap `run` for the layouts that are admitted, which calls `on_miss` for the rest."""
        if not self._entries:
            return on_miss
        return self._entries.run(_Binding((on_miss, self._admitted, self._loop)))

    def admit(self, arrays: Sequence[Array], touched: int) -> None:
        """Let the cheap call take arrays laid out like these, which have passed every check."""
        if self._entries and len(self._problem.outputs) == 1:
            plan = self._plan(arrays, touched)
            others = [other for other in self._admitted if other[0] != plan[0]]
            self._admitted[:] = [plan, *others[: _PLANS_KEPT - 1]]

    def _plan(self, arrays: Sequence[Array], touched: int) -> _Plan:
        layout = touched, *[(array.shape, array.strides) for array in arrays]
        plan = self._plans.get(layout)
        if plan is None:
            if len(self._plans) >= 2 * _PLANS_KEPT:
                self._plans.clear()
            plan = self._plans[layout] = self._new_plan(arrays, touched)
        return plan

    def _new_plan(self, arrays: Sequence[Array], touched: int) -> _Plan:
        problem, constants, out = self._problem, self._loop.constants, arrays[-1]
        counts = len(problem.inputs), len(problem.outputs)
        planner = Planner(self._loop, best_target(problem.cpu), [*arrays, *constants], *counts)
        steps = planner.steps(self._repeats_inputs, touched)
        registers = [*[0] * len(arrays), *(constant.ctypes.data for constant in constants), 0]
        header = fastcall.Header(
            inputs=len(problem.inputs),
            registers=len(registers),
            scratch_bytes=planner.scratch_bytes,
            releases_gil=out.size > _WORTH_RELEASING_THE_GIL,
            can_allocate=out.flags.c_contiguous,
            step_bytes=8 * len(steps),
        )
        allocate = functools.partial(np.empty, out.shape, problem.output.dtype)
        return fastcall.encode(header, registers, steps, arrays), allocate, planner.patterns

    def _iterate(self, arrays: Sequence[Array]) -> None:
        count = len(self._problem.inputs)
        inputs, outputs = [*arrays[:count], *self._loop.constants], arrays[count:]
        operands = [array.view(f"V{array.itemsize}") for array in (*inputs, *outputs)]
        modes: Any = [["readonly", "contig"]] * len(inputs)
        modes += [["writeonly", "contig"]] * len(outputs)
        steps = (ctypes.c_ssize_t * (2 * len(operands)))(*(array.itemsize for array in operands))
        function = _Loop(self._loop.address)
        with np.nditer(operands, ["external_loop", "buffered", "grow_inner"], modes) as runs:
            for _ in runs:
                run = runs[:]
                addresses = (ctypes.c_void_p * len(run))(*(array.ctypes.data for array in run))
                dims = (ctypes.c_ssize_t * 3)(len(run[0]), 1, 0)
                function(addresses, dims, steps, self._loop.data)


class _Binding(tuple[Any, list[Any], Any]):
    """The `self` of a cheap `run`. Python pickles that `run` as this object's attribute."""

    def __reduce__(self) -> Any:
        return self[0].__self__.__reduce__()
