"""Puts a schedule's steps on a tape. Its temporaries share one workspace by their lifetimes."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from ukernel.core.sizes import Int, most, surely
from ukernel.fusion.configured.moves import KernelPlan
from ukernel.fusion.configured.schedule import Buffer, Placed, ScheduledStep, obstacle_at
from ukernel.planning.launch import Launch
from ukernel.planning.steps import StepOperand, Steps
from ukernel.runtime.prepared import NeedsContiguous
from ukernel.runtime.runners import NotRecordable


@dataclass(eq=False)
class _Region:
    """A part of the workspace, which holds one temporary at a time."""

    size: Int
    last_use: int


def plan_steps(launch: Launch, scheduled: Sequence[ScheduledStep]) -> None:
    """Lay out the memory, and add the steps in order."""
    addresses, steps = _addresses(launch, scheduled), Steps(launch)

    def located(x: Placed | Int) -> StepOperand:
        if not isinstance(x, Placed):
            return x
        return replace(x.layout, address=addresses[x.buffer] + x.layout.address)

    for plan, operands, call in scheduled:
        arrays = list(map(located, operands))
        try:
            try:
                steps.add(plan, *arrays)
            except NeedsContiguous:
                assert isinstance(plan, KernelPlan)
                steps.add(replace(plan, packs=True), *arrays)
        except (NotRecordable, NeedsContiguous) as obstacle:
            raise obstacle_at(call, str(obstacle) or "its layout needs Python") from None
    steps.finish()


def _addresses(launch: Launch, scheduled: Sequence[ScheduledStep]) -> dict[Buffer, Int]:
    last_uses = {buffer: number for number, buffer in _uses(scheduled)}
    addresses: dict[Buffer, Int] = {}
    homes: dict[Buffer, _Region] = {}
    for number, buffer in _uses(scheduled):
        if buffer in addresses or buffer in homes:
            continue
        if buffer.constant is not None:
            addresses[buffer] = launch.keep(buffer.constant).address
        elif buffer.address is not None:
            addresses[buffer] = buffer.address
        else:
            free = [x for x in dict.fromkeys(homes.values()) if x.last_use < number]
            home = homes[buffer] = _best_fit(free, buffer.size) or _Region(buffer.size, number)
            home.size, home.last_use = _greater(home.size, buffer.size), last_uses[buffer]
    starts = {region: launch.memory(region.size) for region in dict.fromkeys(homes.values())}
    return addresses | {buffer: starts[region] for buffer, region in homes.items()}


def _uses(scheduled: Sequence[ScheduledStep]) -> Iterator[tuple[int, Buffer]]:
    for number, step in enumerate(scheduled):
        yield from ((number, x.buffer) for x in step.operands if isinstance(x, Placed))


def _best_fit(free: Sequence[_Region], size: Int) -> _Region | None:
    """The smallest that is surely large enough; or else the largest, which then has to grow."""
    enough = [region for region in free if surely(region.size >= size)]
    best = None
    for region in enough or free:
        if best is None or surely(region.size < best.size if enough else region.size > best.size):
            best = region
    return best


def _greater(a: Int, b: Int) -> Int:
    return a if surely(a >= b) else b if surely(b >= a) else most(a, b)
