"""The compiler that the runtime is given. This module implements `runtime.compiler.Compiler`."""

import functools
from collections.abc import Sequence

from ukernel.codegen.targets import best_target
from ukernel.core.cpu import Cpu
from ukernel.core.problem import Problem
from ukernel.core.strided import Strided
from ukernel.planning.batches import plan_core_loop
from ukernel.planning.elementwise import plan_elementwise
from ukernel.planning.launch import WORTH_SHARING, Launch
from ukernel.planning.recording import PlanRecording
from ukernel.planning.runner import NativeRunner
from ukernel.replay import entry, pool
from ukernel.replay.records import MAX_ARRAYS
from ukernel.runtime.compiler import Plan
from ukernel.runtime.cores import Dimensions
from ukernel.runtime.fast_path import FastPath, NoFastPath
from ukernel.runtime.prepared import NativeLoop

recording = PlanRecording
runner = NativeRunner


def fast_path() -> FastPath:
    return entry.Entry() if entry.is_available() else NoFastPath()


def can_record(operands: int) -> bool:
    # A one-shot call may pass two numbers besides: a scale and a zero point.
    return entry.is_available() and operands + 2 <= MAX_ARRAYS


def elementwise_plan(loop: NativeLoop, cpu: Cpu, outputs: int, takes_strides: bool) -> Plan:
    def plan(launch: Launch, *arrays: Strided) -> None:
        plan_elementwise(loop, best_target(cpu), outputs, takes_strides, launch, *arrays)

    return plan


def batch_plan(loop: NativeLoop, dimensions: Sequence[Dimensions], takes_strides: bool) -> Plan:
    return functools.partial(plan_core_loop, loop, dimensions, takes_strides)


def precompile_loop(loop: NativeLoop, problem: Problem, threads: int) -> None:
    if threads > 1:
        touched = (problem.output.size or 0) * sum([x.dtype.itemsize for x in problem.operands])
        if loop.nanoseconds(touched) >= WORTH_SHARING:
            pool.addresses()
