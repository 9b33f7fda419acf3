"""Labelled arrays, which pandas and xarray line up by label where ukernel goes by position."""

import functools
from collections.abc import Hashable, Iterable, Sequence
from typing import NamedTuple

from ukernel.core.errors import ValidationError
from ukernel.core.tensors import Foreign


class _Labels(NamedTuple):
    """One axis: its name in xarray, and its pandas index. Either may be absent."""

    name: Hashable | None
    index_: Foreign


@functools.lru_cache(256)
def is_labelled_class(kind: type) -> bool:
    """Whether objects of this class have labels along their axes."""
    return hasattr(kind, "dims") or (hasattr(kind, "axes") and hasattr(kind, "reindex"))


def require_aligned(operands: Iterable[tuple[object, Sequence[Hashable]]]) -> None:
    """Each operand comes with a key for each axis. Axes with one key must have equal labels."""
    seen: dict[Hashable, list[_Labels]] = {}
    for value, keys in operands:
        for key, labels in zip(keys, _labels_of(value), strict=False):
            for other in seen.setdefault(key, []):
                _require_equal(other, labels)
            seen[key].append(labels)


def keys_by_broadcasting(*ndims: int) -> list[range]:
    """A key for each axis of operands that are paired from their last axes back."""
    return [range(-ndim, 0) for ndim in ndims]


def _labels_of(value: Foreign) -> list[_Labels]:
    kind: type = type(value)
    if not is_labelled_class(kind):
        return []
    if hasattr(kind, "dims"):
        indexes = getattr(value, "indexes", {})
        return [_Labels(name, indexes.get(name)) for name in value.dims]
    return [_Labels(None, index) for index in value.axes]


def _require_equal(a: _Labels, b: _Labels) -> None:
    way_out = "or pass .to_numpy() to go by position"
    if None not in (a.name, b.name) and a.name != b.name:
        raise ValidationError(
            f"the dimensions {a.name!r} and {b.name!r} would be paired by position; "
            f"line them up with xarray.broadcast or .transpose, {way_out}"
        )
    if a.index_ is not None and b.index_ is not None and not a.index_.equals(b.index_):
        raise ValidationError(
            "the operands have different labels, which would be ignored; "
            f"line them up with .align or .reindex_like, {way_out}"
        )
