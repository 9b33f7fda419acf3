"""The partitioner: it divides a plan's work into chunks for threads, and those into blocks.

Every plan goes through its axes with `partition`. Where the cuts fall is arithmetic on the tape, so
one trace serves every size.
"""

import math
from collections.abc import Iterator, Sequence

from ukernel.core.sizes import Bool, Int, least, maybe, most, select
from ukernel.core.strided import Axis
from ukernel.planning.launch import Launch
from ukernel.process.threads import CHUNKS_PER_THREAD

#: Run-time decisions look at only so many axes, which bounds a tape and the time to trace it.
MAX_OPEN_AXES = 6


def partition(
    launch: Launch,
    addresses: Sequence[Int],
    axes: Sequence[Axis],
    block: Sequence[Int | None] = (),
    shared: Bool = False,
) -> Iterator[tuple[list[Int], list[Int]]]:
    """Loop over the blocks of these axes, giving each operand's address and the block's lengths.

    `block` has the greatest length of a block along each of the last axes, where `None` means no
    limit. The axes before those are taken one place at a time. If the work is `shared`, threads
    take chunks of whole blocks, and an axis that has no limit may be cut anywhere.
    """
    outer = len(axes) - len(block)
    limits = [*[1] * outer, *block]
    for starts, chunk in _chunks(launch, addresses, axes, limits, shared):
        for here, lengths in _blocks(launch, starts, chunk, limits):
            yield here, lengths[outer:]


def moved_by(addresses: Sequence[Int], axis: Axis, count: Int) -> list[Int]:
    """The operands' addresses, `count` places further along an axis."""
    return [at + count * stride for at, stride in zip(addresses, axis.strides, strict=True)]


def length_of(axes: Sequence[Axis]) -> Int:
    """The number of places that these axes span together."""
    return math.prod(axis.length for axis in axes)


def ceil_div(total: Int, size: Int) -> Int:
    """The number of pieces of `size` that cover `total`."""
    return (total + (size - 1)) // size


def round_up(total: Int, size: Int) -> Int:
    """The lowest multiple of `size` that is at least `total`."""
    return ceil_div(total, size) * size


def swapped_if(condition: Bool, a: Axis, b: Axis) -> list[Axis]:
    """Two axes, which change places at run time if a condition holds."""

    def selected(if_true: Axis, if_false: Axis) -> Axis:
        pairs = zip(if_true.strides, if_false.strides, strict=True)
        strides = tuple(select(condition, *pair) for pair in pairs)
        return Axis(select(condition, if_true.length, if_false.length), strides)

    return [selected(b, a), selected(a, b)]


def hoist(launch: Launch, *sizes: Int) -> None:
    """Put sizes on the tape here. In a branch inside a loop, every iteration would compute them."""
    for size in sizes:
        launch.word(size)


def coalesced(axes: Sequence[Axis]) -> list[Axis]:
    """Merge neighbouring axes at run time, where only then it is known whether their strides allow.

    That is so for the slices of a window. The inner axis of a pair takes over the outer one's
    places, and leaves it a length of 1. No stride changes.
    """
    first = max(len(axes) - MAX_OPEN_AXES, 0)
    result = list(axes[: first + 1])
    for inner in axes[first + 1 :]:
        outer = result.pop()
        can_merge: Bool = True
        for pitch, stride in zip(outer.strides, inner.strides, strict=True):
            can_merge = can_merge & (pitch == stride * inner.length)
        if maybe(can_merge):
            inner = inner._replace(length=inner.length * select(can_merge, outer.length, 1))
            outer = outer._replace(length=select(can_merge, 1, outer.length))
        result += [outer, inner]
    return result


def _chunks(
    launch: Launch,
    addresses: Sequence[Int],
    axes: Sequence[Axis],
    limits: Sequence[Int | None],
    shared: Bool,
) -> Iterator[tuple[list[Int], list[Axis]]]:
    """Cut the work into a few nearly equal chunks for each thread.

    The outermost axis is cut first, since that keeps a chunk's memory together. Further axes are
    cut only if it has too few blocks.
    """
    if launch.threads == 1 or not maybe(shared):
        yield list(addresses), list(axes)
        return
    units = [1 if limit is None else limit for limit in limits]
    blocks = [ceil_div(axis.length, unit) for axis, unit in zip(axes, units, strict=True)]
    wanted = select(shared, CHUNKS_PER_THREAD * launch.threads, 1)
    # Among many axes, the work lies along the outermost or, once they are coalesced, the innermost.
    cut = [k for k in range(len(axes)) if min(k, len(axes) - 1 - k) < MAX_OPEN_AXES]
    pieces = {}
    for k in cut:
        pieces[k] = most(least(blocks[k], wanted), 1)
        wanted = ceil_div(wanted, pieces[k])

    for number in launch.repeat(math.prod(pieces.values()), shared):
        starts, chunk = list(addresses), list(axes)
        for k in reversed(cut):
            piece = number
            if k > 0:
                number, piece = divmod(number, pieces[k])
            first = piece * blocks[k] // pieces[k] * units[k]
            stop = least((piece + 1) * blocks[k] // pieces[k] * units[k], axes[k].length)
            starts = moved_by(starts, axes[k], first)
            chunk[k] = axes[k]._replace(length=stop - first)
        yield starts, chunk


def _blocks(
    launch: Launch, addresses: Sequence[Int], axes: Sequence[Axis], limits: Sequence[Int | None]
) -> Iterator[tuple[list[Int], list[Int]]]:
    """Nested loops over the blocks of one chunk."""
    if not axes:
        yield list(addresses), []
        return
    for first, length in _spans(launch, axes[0].length, limits[0]):
        starts = moved_by(addresses, axes[0], first)
        for here, lengths in _blocks(launch, starts, axes[1:], limits[1:]):
            yield here, [length, *lengths]


def _spans(launch: Launch, length: Int, limit: Int | None) -> Iterator[tuple[Int, Int]]:
    """(first, count) for each block along one axis."""
    if limit is None:
        yield 0, length
    elif type(limit) is int and limit == 1:
        for index in launch.repeat(length):
            yield index, 1
    else:
        yield from launch.blocks(length, limit)
