"""Makes a runner of whatever an implementation's `prepare` returned."""

import contextlib
import ctypes
import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ukernel.core.dtypes import Array
from ukernel.core.errors import BackendError, ValidationError
from ukernel.core.parameters import outlined
from ukernel.core.problem import Problem
from ukernel.core.tensor_info import TensorInfo, broadcasts_to
from ukernel.process import float_mode
from ukernel.registry.failures import building
from ukernel.registry.implementations import Implementation
from ukernel.runtime import watching
from ukernel.runtime.compiler import compiler
from ukernel.runtime.cores import Cores, Dimensions
from ukernel.runtime.prepared import NativeLoop, NeedsContiguous, Planned, Returning, Windowed
from ukernel.runtime.runners import (
    NotRecordable,
    PythonRunner,
    ReturningRunner,
    Runner,
    Terms,
    checked,
)
from ukernel.runtime.watching import Label
from ukernel.selectors.base import LAYOUT, SHAPE, SIZE, Reads

_Loop = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 4)


@dataclass(frozen=True)
class Site:
    """An implementation, and the problem that it was chosen for."""

    implementation: Implementation
    problem: Problem
    cores: Cores | None
    watched_as: Label

    @property
    def label(self) -> str:
        """The implementation, for a message."""
        return self.implementation.label(self.problem)

    @property
    def is_elementwise(self) -> bool:
        """Whether the operator has a batch and nothing else."""
        return self.cores is not None and not self.cores.signature

    @contextlib.contextmanager
    def tracing(self) -> Iterator[None]:
        """Enclose the tracing and compiling of the plan, whose failure is the implementation's."""
        signals = NeedsContiguous, NotRecordable, ValidationError
        with (
            float_mode.standard(),  # the code outlives the caller's mode
            watching.compiling(self.watched_as),
            building(self.implementation, self.problem, "its plan", passing=signals),
        ):
            yield

    def takes_strides(self) -> bool:
        """Whether the implementation may be given arrays that are not contiguous."""
        return self._accepts(LAYOUT, lambda info: dataclasses.replace(info, contiguous=False))

    def terms(
        self,
        *,
        axes: Sequence[int] | None = None,
        in_place: bool = False,
        constants: Sequence[Array] = (),
        assembly: Callable[[], str] | None = None,
    ) -> Terms:
        """The terms for running it. With `axes` it divides its own work; else the runtime does."""
        terms = Terms(
            label=self.label,
            inputs=len(self.problem.inputs),
            find_batch=functools.partial(self._batch, constants) if axes is None else dict,
            own_axes=None if axes is None else self._own_axes(axes),
            in_place=in_place or self.is_elementwise,
            assembly=assembly,
        )
        if not self.implementation.any_size:
            _ = terms.batch  # now, since its selectors may be anyone's code, which no run calls
        return terms

    def _batch(self, constants: Sequence[Array]) -> dict[int, int]:
        """The axes that may be cut. If a selector depends on a size, that axis is left whole."""
        if self.cores is None:
            return {}
        ndim, fixed = self.problem.output.ndim, self.problem.fixed_axes()
        constants = [*constants, *self._broadcast_parameters()]
        fixed |= {axis for x in constants for axis in range(-x.ndim, 0) if x.shape[axis] != 1}

        def takes_parts(axis: int) -> bool:
            def opened(info: TensorInfo) -> TensorInfo:
                # With core dimensions, an operand's axes need not line up with the output's.
                sizes = enumerate(info.shape, -info.ndim)
                shape = [n if self.is_elementwise and k != axis else None for k, n in sizes]
                return dataclasses.replace(info, shape=tuple(shape))

            return axis not in fixed and self._accepts(SIZE | SHAPE, opened)

        axes = enumerate(self.cores.batch_axes(self.problem))
        return {axis: place for place, axis in axes if takes_parts(axis - ndim)}

    def _broadcast_parameters(self) -> list[Array]:
        """The parameters that may be paired with elementwise inputs, as a gain per channel is."""
        values = outlined(self.problem.params).values() if self.is_elementwise else ()
        shape = self.problem.output.shape
        return [x for x in values if type(x) is np.ndarray and broadcasts_to(x.shape, shape)]

    def _own_axes(self, axes: Sequence[int]) -> tuple[int, ...]:
        output = self.problem.output
        seen = self.cores.as_prepared(self.problem) if self.cores else self.problem
        ndim = seen.output.ndim
        if not all(-ndim <= axis < ndim for axis in axes):
            raise BackendError(f"{self.label} cuts axes {axes}; the output has {ndim}")
        # If `axis` or `keepdims` has moved axes, the caller's windows do not fit what it sees.
        same_axis = seen.params.get("axis") == self.problem.params.get("axis")
        was_moved = ndim != output.ndim or not same_axis
        return () if was_moved else tuple(axis % ndim for axis in axes)

    def _accepts(self, facts: Reads, change: Callable[[TensorInfo], TensorInfo]) -> bool:
        """Whether the selector would also match if any one operand, or all, were changed so."""
        if not self.implementation.when.reads & facts:
            return True
        problem, count = self.problem, len(self.problem.inputs)
        for changed in (None, *range(len(problem.operands))):
            infos = tuple(
                change(info) if changed in (None, k) else info
                for k, info in enumerate(problem.operands)
            )
            variant = dataclasses.replace(problem, inputs=infos[:count], outputs=infos[count:])
            if not self.implementation.when(variant):
                return False
        return True


@functools.singledispatch
def runner_for(prepared: object, site: Site) -> Runner:
    """The runner for what `prepare` returned."""
    if not callable(prepared):
        raise BackendError(f"{site.label} must prepare a function; it gave {prepared!r}")
    terms = site.terms(assembly=getattr(prepared, "assembly", None))
    return PythonRunner(terms, checked(prepared, terms), site.takes_strides())


@runner_for.register
def _returning(prepared: Returning, site: Site) -> Runner:
    return ReturningRunner(site.terms(), prepared.compute, site.takes_strides())


@runner_for.register
def _windowed(prepared: Windowed, site: Site) -> Runner:
    terms = site.terms(axes=prepared.axes, assembly=prepared.assembly)
    return PythonRunner(terms, checked(prepared.run, terms), site.takes_strides(), prepared.cost)


@runner_for.register
def _planned(prepared: Planned, site: Site) -> Runner:
    if (native := compiler()) is None:
        raise BackendError(f"{site.label} has a plan, which needs llvmlite")
    terms = site.terms(axes=prepared.axes, in_place=prepared.in_place, assembly=prepared.assembly)
    return native.runner(terms, prepared.plan, prepared, site.tracing)


@runner_for.register
def _native_loop(loop: NativeLoop, site: Site) -> Runner:
    if site.cores is None:
        raise BackendError(
            f"{site.label} is a NativeLoop, but the operator is not elementwise, "
            "and has no signature"
        )
    problem, takes_strides = site.problem, site.takes_strides()
    terms = site.terms(constants=loop.constants, assembly=loop.assembly)
    inputs, outputs = len(problem.inputs), len(problem.outputs)
    dimensions = site.cores.dimensions(inputs, outputs)
    if (native := compiler()) is None:
        if site.is_elementwise:
            return PythonRunner(terms, functools.partial(_iterate, loop, inputs), True, loop.cost)
        iterate = functools.partial(_iterate_cores, loop, dimensions)
        return PythonRunner(terms, iterate, takes_strides, loop.cost)
    if site.is_elementwise:
        plan = native.elementwise_plan(loop, problem.cpu, outputs, takes_strides)
    else:
        plan = native.batch_plan(loop, dimensions, takes_strides)
    return native.runner(terms, plan, loop, site.tracing)


def _iterate(loop: NativeLoop, count: int, *arrays: Array) -> None:
    """Run an elementwise loop through NumPy's buffers, where there is no compiler."""
    inputs, outputs = [*arrays[:count], *loop.constants], arrays[count:]
    operands = [array.view(f"V{array.itemsize}") for array in (*inputs, *outputs)]
    modes: Any = [["readonly", "contig"]] * len(inputs) + [["writeonly", "contig"]] * len(outputs)
    steps = [array.itemsize for array in operands] + [0] * len(operands)
    with np.nditer(operands, ["external_loop", "buffered", "grow_inner"], modes) as runs:
        for _ in runs:
            _call(loop, runs[:], [len(runs[0]), 1, 0], steps)


def _iterate_cores(loop: NativeLoop, dimensions: Sequence[Dimensions], *arrays: Array) -> None:
    """Run a loop with core dimensions on the last axis of the batch, where there is no compiler."""
    batch = arrays[-1].shape[: arrays[-1].ndim - len(dimensions[-1])]
    for index in np.ndindex(batch[:-1]):
        parts = [array[index] if batch else array[None] for array in arrays]
        sizes = {
            name: size
            for part, names in zip(parts, dimensions, strict=True)
            for name, size in zip(names, part.shape[1:], strict=True)
        }
        steps = [x.strides[0] for x in parts] + [step for x in parts for step in x.strides[1:]]
        _call(loop, parts, [len(parts[0]), *sizes.values()], steps)


def _call(loop: NativeLoop, arrays: Sequence[Array], dims: list[int], steps: list[int]) -> None:
    lists = [array.ctypes.data for array in arrays], dims, steps
    _Loop(loop.address)(*[(ctypes.c_ssize_t * len(each))(*each) for each in lists], loop.data)
