"""The shapes on which a kernel's plan is traced at configure, so that `run` compiles nothing."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeAlias

from ukernel.core.errors import ValidationError
from ukernel.core.tensor_info import TensorInfo

Infos: TypeAlias = Sequence[TensorInfo]

_MIDDLING, _LONG, _LARGE = 70, 30_000, 1 << 22  # an integer product cannot be deeper than 2¹⁵
_FEW = 3
_MOST_ELEMENTS = 1 << 45  # so that a plan's arithmetic stays within a word
_MOST_APART = 6  # open sizes; of more, those at one place from the end are taken to be equal


def spanning(
    inputs: Infos, stated: Iterable[int], outputs_for: Callable[[Infos], Infos]
) -> Iterator[Infos]:
    """Valid operands whose open sizes are the least that they can be, few, middling and large.

    An open size may have to be one of those that the parameters have `stated`.
    """
    places = [
        (k, axis)
        for k, x in enumerate(inputs)
        for axis in range(-x.ndim, 0)
        if x.shape[axis] is None
    ]
    names = places if len(places) <= _MOST_APART else [axis for _, axis in places]
    apart: list[Any] = list(dict.fromkeys(names))

    def operands(sizes: Sequence[int]) -> Infos:
        each = (sizes[apart.index(name)] for name in names)
        given = [_with_sizes(info, each) for info in inputs]
        try:
            found: Any = [*given, *outputs_for(given)]
        except ValidationError:
            return []
        is_sized = not any(None in info.shape for info in found)
        return found if is_sized and max(math.prod(x.shape) for x in found) < _MOST_ELEMENTS else []

    least = next(
        (n for n in (*range(1, _MIDDLING), *stated) if not apart or operands([n] * len(apart))), 1
    )
    choices = sorted({1, least, _MIDDLING, _LARGE, _LONG if len(apart) > 1 else 1})
    kinds = choices, (1, _FEW), (_FEW, _MIDDLING)
    samples = (sizes for kind in kinds for sizes in itertools.product(kind, repeat=len(apart)))
    for sizes in dict.fromkeys(samples):
        if (len(apart) <= 4 or len(set(sizes)) <= 2) and (found := operands(sizes)):
            yield found


def _with_sizes(info: TensorInfo, sizes: Iterator[int]) -> TensorInfo:
    shape = [next(sizes) if size is None else size for size in info.shape]
    return TensorInfo(shape, info.dtype, info.quant, contiguous=info.contiguous, weak=info.weak)
