"""Going through the axes of a batch in a plan, and the plan of a loop with core dimensions."""

from collections.abc import Iterator, Sequence
from typing import Any

from ukernel.core.sizes import most
from ukernel.core.strided import Axis, Strided, merged_axes
from ukernel.planning.launch import Launch
from ukernel.process.threads import CHUNKS_PER_THREAD
from ukernel.runtime.prepared import NativeLoop, NeedsContiguous

_WHOLE_LINES = 64  # elements; threads do not write to one cache line


def each_place(
    launch: Launch, arrays: Sequence[Strided], axes: Sequence[Axis], inner: int, nanoseconds: Any
) -> Iterator[tuple[list[Any], list[Axis]]]:
    """Loop over all but the last `inner` axes, on several threads if the work is long enough.

    Gives each array's address, and the inner axes. One of those may be a part of what it was,
    with a length that cannot be compared.
    """
    for addresses, part in _parts(launch, [x.address for x in arrays], axes, nanoseconds):
        outer = len(axes) - inner
        for moved in along(launch, addresses, part[:outer]):
            yield moved, part[outer:]


def along(launch: Launch, addresses: Sequence[Any], axes: Sequence[Axis]) -> Iterator[list[Any]]:
    """The addresses at each place along these axes."""
    if not axes:
        yield list(addresses)
        return
    for index in launch.repeat(axes[0].length):
        yield from along(launch, moved_by(addresses, axes[0], index), axes[1:])


def moved_by(addresses: Sequence[Any], axis: Axis, count: Any) -> list[Any]:
    """The addresses, `count` places on along an axis."""
    return [at + count * stride for at, stride in zip(addresses, axis.strides, strict=True)]


def plan_core_loop(
    loop: NativeLoop,
    dimensions: Sequence[Sequence[object]],
    takes_strides: bool,
    launch: Launch,
    *arrays: Strided,
) -> None:
    """Call a gufunc's loop. `dimensions` are the names of each operand's core dimensions."""
    sizes: dict[object, Any] = {}
    core_steps: list[Any] = []
    for array, names in zip(arrays, dimensions, strict=True):
        core = array.with_axes(range(array.ndim - array.core, array.ndim))
        if array.has_split_core or not (takes_strides or core.is_contiguous):
            raise NeedsContiguous
        sizes |= dict(zip(names, core.shape, strict=True))
        core_steps += core.strides
    time = loop.nanoseconds(sum(array.size * array.itemsize for array in arrays))
    for addresses, (batch,) in each_place(launch, arrays, merged_axes(arrays), 1, time):
        dims, steps = [batch.length, *sizes.values()], [*batch.strides, *core_steps]
        launch.call(loop.address, addresses, dims, steps, loop.data)


def _parts(
    launch: Launch, addresses: Sequence[Any], axes: Sequence[Axis], nanoseconds: Any
) -> Iterator[tuple[list[Any], list[Axis]]]:
    if not launch.is_worth_sharing(nanoseconds):
        yield list(addresses), list(axes)
        return
    parts = launch.threads * CHUNKS_PER_THREAD
    long_enough = (k for k, axis in enumerate(axes) if axis.length >= parts)
    cut = next(long_enough, None)
    cut = max(range(len(axes)), key=lambda k: axes[k].length) if cut is None else cut
    length, strides = axes[cut]
    each = (length + (parts - 1)) // parts
    if length >= 8 * parts * _WHOLE_LINES:
        each = (each + (_WHOLE_LINES - 1)) // _WHOLE_LINES * _WHOLE_LINES
    for first, count in launch.blocks(length, most(each, 1), shared=True):
        part = [*axes[:cut], Axis(count, strides), *axes[cut + 1 :]]
        yield moved_by(addresses, axes[cut], first), part
