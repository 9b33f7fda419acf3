"""Arrays that are made of pieces of others, as `roll`, `pad` and `concatenate` make them.

A *joined* value has its pieces as sources, and the corner of each among its `places`. A part of one
has it as its only source, with a corner before the part's own. A loop over such values runs once
for each box in which they are all single pieces, so that they need not be copied together.
"""

import itertools
import math
import operator
from collections.abc import Iterator, Sequence
from typing import Any

from ukernel.core.dtypes import Array
from ukernel.fusion.arrays.values import Lazy
from ukernel.fusion.graph import savings
from ukernel.fusion.graph.calls import Order

Corner = tuple[int, ...]

_BYTES_PER_VIEW = 12_000  # that NumPy copies while Python finds one array's part of one box


def joined(pieces: Sequence[Any], corners: Sequence[Corner], shape: Corner, order: Order) -> Lazy:
    """The value that has these arrays or values, of one dtype, at these corners in C order."""
    value = Lazy(pieces, shape, pieces[0].dtype, order=order)
    value.places, value.reach = corners, value.size
    value.saving = savings.of_bytes(value.nbytes) if len(pieces) > 1 else 0.0
    return value


def is_joined(source: Any) -> bool:
    """Whether a source is a join that has yet to be computed."""
    return type(source) is Lazy and source.array is None and source.places is not None


def boxes(arrays: Sequence[Any], shape: Corner) -> list[tuple[Corner, Corner]]:
    """The corner and the shape of each box. There are none if copying would be quicker."""
    pending, cuts = list(filter(is_joined, arrays)), [{0, n} for n in shape]
    for value in pending:
        if value.shape != shape or not _add_cuts(value, (0,) * len(shape), cuts):
            return []
    spans = [
        list(itertools.pairwise(sorted(k for k in each if 0 <= k <= n)))
        for each, n in zip(cuts, shape, strict=True)
    ]
    wholes = {id(_whole(value)): value.nbytes for value in pending}
    if math.prod(map(len, spans)) * (len(arrays) + 2) * _BYTES_PER_VIEW > sum(wholes.values()):
        return []
    return [
        (tuple(start for start, _ in box), tuple(stop - start for start, stop in box))
        for box in itertools.product(*spans)
    ]


def part_of(source: Any, corner: Corner, shape: Corner) -> Array:
    """What a box needs of an array that is broadcast against it, or of a joined value."""
    while type(source) is Lazy and source.array is None:
        if len(source.sources) == 1:
            source, origin = source.sources[0], source.places[0]
        else:  # the pieces are in C order, so it is the last that starts in time
            pieces = zip(reversed(source.sources), reversed(source.places), strict=True)
            source, origin = next(x for x in pieces if all(map(operator.le, x[1], corner)))
        corner = tuple(map(operator.sub, corner, origin))
    array = source.array if type(source) is Lazy else source
    if not array.ndim:
        return array  # type: ignore[no-any-return]
    box = map(slice, corner, map(operator.add, corner, shape))
    if array.ndim < len(shape) or 1 in array.shape:
        own = zip([*box][-array.ndim :], array.shape, strict=True)
        box = (slice(None) if n == 1 else cut for cut, n in own)  # type: ignore[assignment]
    return array[tuple(box)]  # type: ignore[no-any-return]


def is_a_part(value: Lazy) -> bool:
    """Whether it is a box within one other value, and so a view of that once it is computed."""
    return len(value.sources) == 1 and is_joined(value) and type(value.sources[0]) is Lazy


def pieces_in(value: Lazy, array: Array) -> Iterator[tuple[Any, Array]]:
    """Each piece, with its place in an array of the value's shape."""
    for piece, corner in zip(value.sources, value.places, strict=True):
        box: Any = [slice(k, k + n) for k, n in zip(corner, piece.shape, strict=True)]
        yield piece, array[tuple(box)]


def _whole(value: Lazy) -> Lazy:
    return _whole(value.sources[0]) if is_a_part(value) else value


def _add_cuts(source: Any, origin: Corner, cuts: Sequence[set[int]]) -> bool:
    """Returns whether every piece is at hand."""
    for axis, start in enumerate(origin):
        cuts[axis].add(start)
    if not is_joined(source):
        return type(source) is not Lazy or source.array is not None
    return all(
        _add_cuts(piece, tuple(map(sum, zip(origin, corner, strict=True))), cuts)
        for piece, corner in zip(source.sources, source.places, strict=True)
    )
