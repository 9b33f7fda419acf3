"""Arrays that are made of pieces of others, as `roll`, `pad` and `concatenate` make them.

A *joined* value has its pieces as sources, and the corner of each among its `places`. A part of one
has it as its only source, with a corner before the part's own. A loop over such values runs once
for each box in which they are all single pieces, so that they need not be copied together.
"""

import functools
import itertools
import math
import operator
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from ukernel.core.dtypes import Array
from ukernel.fusion.arrays.values import Lazy
from ukernel.fusion.graph import savings
from ukernel.fusion.graph.calls import Order

Corner = tuple[int, ...]
Box = tuple[slice, ...]

_BYTES_PER_VIEW = 4000  # that NumPy copies while Python takes one array's part of one box
_VIEWS_PER_LAUNCH = 12


class _Outline(NamedTuple):
    """An operand without its data: a join's `pieces` at its `corners`, or the array `number`."""

    shape: Corner
    number: int = -1
    pieces: tuple["_Outline", ...] = ()
    corners: tuple[Corner, ...] = ()


def joined(pieces: Sequence[Any], corners: Sequence[Corner], shape: Corner, order: Order) -> Lazy:
    """The value that has these arrays or values, of one dtype, at these corners in C order."""
    value = Lazy(pieces, shape, pieces[0].dtype, order)
    value.places, value.reach = tuple(corners), value.size
    value.saving = savings.of_bytes(value.nbytes) if len(pieces) > 1 else 0.0
    return value


def is_joined(source: Any) -> bool:
    """Whether a source is a join that has yet to be computed."""
    return type(source) is Lazy and source.array is None and source.places is not None


def boxes(inputs: Sequence[Any], outputs: Sequence[Array]) -> list[list[Array]]:
    """For each box, its part of every input and output. There are none if copying is quicker."""
    shape, pending = outputs[0].shape, list(filter(is_joined, inputs))
    if any(x.shape != shape for x in (*pending, *outputs)):
        return []
    arrays: list[Array] = []
    known: dict[int, _Outline] = {}
    try:
        outlines = tuple([_outline(x, arrays, known) for x in (*inputs, *outputs)])
    except LookupError:
        return []
    spared = sum({_whole(value): value.nbytes for value in pending}.values())
    per_box = (len(outlines) + _VIEWS_PER_LAUNCH) * _BYTES_PER_VIEW
    indices = _indices_of_boxes(outlines, max_boxes=spared // max(per_box, 1))
    return [[arrays[number][index] for number, index in box] for box in indices]


def box_at(corner: Corner, shape: Corner) -> Box:
    """The index of the box that has this corner and shape."""
    return tuple(map(slice, corner, map(operator.add, corner, shape)))


def is_a_part(value: Lazy) -> bool:
    """Whether it is a box within one other value, and so a view of that once it is computed."""
    return len(value.sources) == 1 and is_joined(value) and type(value.sources[0]) is Lazy


def pieces_in(value: Lazy, array: Array) -> Iterator[tuple[Any, Array]]:
    """Each piece, with its place in an array of the value's shape."""
    for piece, corner in zip(value.sources, value.places, strict=True):
        yield piece, array[box_at(corner, piece.shape)]


def _whole(value: Lazy) -> Lazy:
    return _whole(value.sources[0]) if is_a_part(value) else value


def _outline(source: Any, arrays: list[Array], known: dict[int, _Outline]) -> _Outline:
    """It adds to the `arrays`, and raises `LookupError` if some piece is not at hand."""
    if (outline := known.get(id(source))) is not None:
        return outline
    if type(source) is not Lazy or source.array is not None:
        outline = _Outline(source.shape, len(arrays))
        arrays.append(source.array if type(source) is Lazy else source)
    elif source.places is None:
        raise LookupError
    else:
        pieces = tuple([_outline(x, arrays, known) for x in source.sources])
        outline = _Outline(source.shape, -1, pieces, source.places)
    known[id(source)] = outline
    return outline


@functools.lru_cache(256)
def _indices_of_boxes(operands: tuple[_Outline, ...], max_boxes: int) -> list[list[Any]]:
    """For each box and operand, an array's number and an index. The last operand is an output."""
    shape = operands[-1].shape
    cuts = [{0, n} for n in shape]
    for operand in operands:
        _add_cuts(operand, (0,) * len(shape), cuts)
    spans = [
        list(itertools.pairwise(sorted(k for k in each if 0 <= k <= n)))
        for each, n in zip(cuts, shape, strict=True)
    ]
    if math.prod(map(len, spans)) > max_boxes:
        return []
    ends = (zip(*box, strict=True) for box in itertools.product(*spans))
    return [[_part_of(x, starts, stops) for x in operands] for starts, stops in ends]


def _add_cuts(outline: _Outline, origin: Corner, cuts: Sequence[set[int]]) -> None:
    for axis, start in enumerate(origin):
        cuts[axis].add(start)
    for piece, corner in zip(outline.pieces, outline.corners, strict=True):
        _add_cuts(piece, tuple(map(operator.add, origin, corner)), cuts)


def _part_of(outline: _Outline, starts: Corner, stops: Corner) -> tuple[int, Any]:
    """What a box needs of a join, or of an array that is broadcast against it."""
    shape = tuple(map(operator.sub, stops, starts))
    while outline.pieces:  # they are in C order, so it is the last that starts in time
        pieces = zip(reversed(outline.pieces), reversed(outline.corners), strict=True)
        outline, corner = next(x for x in pieces if all(map(operator.le, x[1], starts)))
        starts = tuple(map(operator.sub, starts, corner))
    own = zip(box_at(starts, shape)[len(shape) - len(outline.shape) :], outline.shape, strict=True)
    return outline.number, (*(slice(None) if n == 1 else cut for cut, n in own), ...)
