"""The plan of a copy between any two layouts, a tile at a time."""

from dataclasses import replace

from ukernel.codegen.targets import Target
from ukernel.core.sizes import Bool, surely
from ukernel.core.strided import Strided, merged_axes
from ukernel.planning.launch import Launch
from ukernel.planning.partition import coalesced
from ukernel.planning.tiling import SHORT_ROW, Tiling, is_packed, specialised_if_strided, tilings

_SOURCE, _SINK = range(2)  # their places among an axis's strides
_BYTES_PER_NANOSECOND = 16
_CROWDING = 1024  # bytes; the cache lines of rows that are a multiple of this apart share a set


def plan_copy(launch: Launch, target: Target, source: Strided, sink: Strided) -> None:
    """Copy an array to another of the same shape and item size."""
    if (source.ndim, source.itemsize) != (sink.ndim, sink.itemsize):
        raise TypeError(
            f"a copy needs arrays of one shape and dtype; given {source.dtype} with {source.ndim} "
            f"axes and {sink.dtype} with {sink.ndim}. To convert, use planner.elementwise"
        )
    if surely(sink.size == 0):
        return
    arrays = [replace(x, core=0) for x in (source, sink)]
    with specialised_if_strided(launch, arrays):
        axes = coalesced(merged_axes(arrays))
        shared = launch.is_worth_sharing(sink.size * sink.itemsize // _BYTES_PER_NANOSECOND)
        for tiling in tilings(launch, arrays, axes, inputs=1, joins=axes[-1].length < SHORT_ROW):
            can_go_straight: Bool = surely(is_packed(tiling.columns, _SINK, sink.itemsize))
            if can_go_straight and tiling.is_cut:  # a transposition writes down the columns
                can_go_straight = tiling.rows.strides[_SINK] % _CROWDING != 0
            for goes_straight in launch.cases(can_go_straight):
                copy = _straight if goes_straight else _through_a_buffer
                copy(launch, target, tiling, source, sink, shared)


def _straight(
    launch: Launch, target: Target, tiling: Tiling, source: Strided, sink: Strided, shared: Bool
) -> None:
    """The sink's rows are contiguous, so the source is packed into them."""
    pitch = tiling.rows.strides[_SINK]
    packer = tiling.packer(launch, target, _SOURCE, source.dtype, pitch, unpacks=False)
    for starts, rows, width in tiling.strips(launch, [source.address, sink.address], shared):
        for (read, write), height in tiling.tiles(launch, starts, rows):
            packer.copy(read, write, height, width)


def _through_a_buffer(
    launch: Launch, target: Target, tiling: Tiling, source: Strided, sink: Strided, shared: Bool
) -> None:
    """Each tile is packed into a buffer, and is unpacked from there into the sink."""
    pitch = tiling.pitch(sink.itemsize)
    packer = tiling.packer(launch, target, _SOURCE, source.dtype, pitch, unpacks=False)
    unpacker = tiling.packer(launch, target, _SINK, sink.dtype, pitch, unpacks=True)
    for starts, rows, width in tiling.strips(launch, [source.address, sink.address], shared):
        buffer = tiling.buffer(launch, sink.itemsize)
        for (read, write), height in tiling.tiles(launch, starts, rows):
            packer.copy(read, buffer, height, width)
            unpacker.copy(buffer, write, height, width)
