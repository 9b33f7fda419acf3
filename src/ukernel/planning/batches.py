"""Going through the batch of an operator that has a signature, and the plan of a gufunc's loop."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from ukernel.core.sizes import Bool, Int
from ukernel.core.strided import Axis, Strided, merged_axes
from ukernel.planning.launch import Launch
from ukernel.planning.partition import coalesced, partition
from ukernel.runtime.prepared import NativeLoop, NeedsContiguous


def blocks_of(
    launch: Launch,
    arrays: Sequence[Strided],
    axes: Sequence[Axis],
    block: Sequence[Int | None],
    shared: Bool,
) -> Iterator[list[Strided]]:
    """`partition` for arrays whose batch is `axes`. Each block has the arrays' core axes last."""
    kept = axes[len(axes) - len(block) :]
    for addresses, lengths in partition(launch, [x.address for x in arrays], axes, block, shared):
        yield [
            replace(
                x,
                address=addresses[k],
                shape=(*lengths, *x.shape[x.ndim - x.core :]),
                strides=(*(axis.strides[k] for axis in kept), *x.strides[x.ndim - x.core :]),
            )
            for k, x in enumerate(arrays)
        ]


def batches(launch: Launch, arrays: Sequence[Strided], nanoseconds: Int) -> Iterator[list[Strided]]:
    """Go through a batch of any axes in as few steps as can be, giving (rows, core axes...)."""
    axes = coalesced(merged_axes(arrays))
    return blocks_of(launch, arrays, axes, [None], launch.is_worth_sharing(nanoseconds))


def plan_core_loop(
    loop: NativeLoop,
    dimensions: Sequence[Sequence[object]],
    takes_strides: bool,
    launch: Launch,
    *arrays: Strided,
) -> None:
    """Call a gufunc's loop. `dimensions` has the names of each operand's core dimensions."""
    sizes: dict[object, Int] = {}
    core_steps: list[Int] = []
    for array, names in zip(arrays, dimensions, strict=True):
        core = array.with_axes(range(array.ndim - array.core, array.ndim))
        if array.has_split_core or not (takes_strides or core.is_contiguous):
            raise NeedsContiguous
        sizes |= dict(zip(names, core.shape, strict=True))
        core_steps += core.strides
    nanoseconds = loop.nanoseconds(sum(array.size * array.itemsize for array in arrays))
    for batch in batches(launch, arrays, nanoseconds):
        dims = [batch[0].shape[0], *sizes.values()]
        steps = [*(x.strides[0] for x in batch), *core_steps]
        launch.call(loop.address, [x.address for x in batch], dims, steps, loop.data)
