"""How one result differs from another, whether it is an array or any other object."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Number

import numpy as np

from ukernel.core import dtypes
from ukernel.core.dtypes import Array, is_inexact
from ukernel.registry.cases import Accuracy
from ukernel.selectors.values import same_value
from ukernel.testing.values import disagreement, distance, not_finite, slack_of

EXACTLY = Accuracy(signed_zeros=True)

_MAX_DEPTH = 16  # an object can hold itself


@dataclass(frozen=True)
class Difference:
    """What a result has in place of the reference's. Wrong elements of an array are counted."""

    description: str
    #: The index of the first wrong element.
    index: tuple[int, ...] = ()
    #: The number of elements that are beyond the bound.
    elements: int = 0
    #: The number of those that are not finite, in the result or in the reference.
    not_finite: int = 0
    #: The largest error among the rest, and its unit, which is empty for integers.
    max_error: int = 0
    unit: str = ""

    def __str__(self) -> str:
        return self.description


def array_difference(
    given: Array,
    wanted: Array,
    accuracy: Accuracy,
    inputs: Sequence[Array] = (),
    *,
    whose: str = "",
    ignored: Array | None = None,
) -> Difference | None:
    """How two arrays of one dtype and shape differ, if they do outside the mask `ignored`.

    `whose` follows an index in the description, as in " of output 1".
    """
    is_numeric = dtypes.name_of(given.dtype) in dtypes.ALL
    if is_numeric:
        wrong = disagreement(given, wanted, accuracy, *inputs)
    else:  # NaT and the like are not equal to themselves
        wrong = np.asarray((given != wanted) & ((given == given) | (wanted == wanted)))
    if ignored is not None:
        wrong = np.asarray(wrong & ~ignored)
    count = int(np.count_nonzero(wrong))
    if not count:
        return None
    index = tuple(map(int, np.unravel_index(np.argmax(wrong), wrong.shape)))
    what = f"{given[index]!s} at {list(index)}{whose}, where the reference has {wanted[index]!s}"
    counted = f"({count} of {wrong.size} elements wrong)"
    if not is_numeric or given.dtype.kind == "b":
        return Difference(f"{what} {counted}", index, count)

    ours, theirs = given[wrong], wanted[wrong]
    finite = ~(not_finite(ours) | not_finite(theirs))
    errors = distance(ours[finite], theirs[finite])
    unit = " ULP" if is_inexact(given) else ""
    if finite[0]:
        slack = np.broadcast_to(slack_of(accuracy, wanted, inputs), wanted.shape)[index]
        what += f": it is off by {errors[0]:,}{unit}, and {_bound(accuracy, float(slack), unit)}"
    max_error = int(errors.max(initial=0))
    return Difference(f"{what} {counted}", index, count, count - errors.size, max_error, unit)


def _bound(accuracy: Accuracy, slack: float, unit: str) -> str:
    if not unit:  # integers have only the slack
        return f"the bound is {slack:.3g}"
    absolute = f" or an absolute error of {slack:.3g}" if slack > 0 else ""
    return f"the bound is {accuracy.ulps:,}{unit}{absolute}"


def difference(
    given: object, wanted: object, accuracy: Accuracy, inputs: Sequence[Array] = (), path: str = ""
) -> Difference | None:
    """What `given` has where `wanted` has something else, or `None` if they agree.

    A Python number may stand for the NumPy scalar of its dtype. Otherwise classes must be equal.
    `path` says where these two lie in the whole results.
    """
    if given is wanted or path.count("[") > _MAX_DEPTH:
        return None
    if _is_a_scalar(given) and _is_a_scalar(wanted):
        given, wanted = np.asarray(given), np.asarray(wanted)
    if _outline(given) != _outline(wanted):
        where = f" as {path}" if path else ""
        return Difference(f"{_outline(given)}{where}, where the reference has {_outline(wanted)}")
    whose = f" of {path}" if path else ""
    if _is_an_array(given):
        return array_difference(
            np.asarray(given), np.asarray(wanted), accuracy, inputs, whose=whose
        )
    ours, theirs = _parts(given), _parts(wanted)
    if ours is None or theirs is None or ours.keys() != theirs.keys():
        if same_value(given, wanted):
            return None
        return Difference(f"{given!r}{whose}, not the reference's {wanted!r}")
    differences = (
        difference(ours[key], theirs[key], accuracy, inputs, f"{path or 'item '}[{key!r}]")
        for key in theirs
    )
    return next(filter(None, differences), None)


def is_finite(value: object, depth: int = 0) -> bool:
    """Whether there is no NaN or infinity anywhere in a value."""
    if _is_a_scalar(value) or _is_an_array(value):
        return not not_finite(np.asarray(value)).any()
    parts = _parts(value) if depth < _MAX_DEPTH else None
    return parts is None or all(is_finite(part, depth + 1) for part in parts.values())


def _is_a_scalar(value: object) -> bool:
    return isinstance(value, np.generic | int | float | complex)


def _is_an_array(value: object) -> bool:
    return isinstance(value, np.ndarray) and not isinstance(value, np.ma.MaskedArray)


def _outline(value: object) -> str:
    """What must be equal before it makes sense to compare the contents."""
    kind = type(value).__name__
    if isinstance(value, np.ndarray):
        subclass = "" if kind == "ndarray" else f"{kind} of "
        return f"{subclass}{value.dtype}{list(value.shape)}"
    return f"a {kind} of {len(value)}" if isinstance(value, list | tuple) else f"a {kind}"


def _parts(value: object) -> Mapping[object, object] | None:
    """What a container or an object holds, or `None` for a value that is compared whole."""
    if isinstance(value, Mapping):
        return value
    if isinstance(value, list | tuple):
        return dict(enumerate(value))
    if isinstance(value, np.ma.MaskedArray):
        return {"mask": np.ma.getmaskarray(value), "data": value.filled(0)}
    if isinstance(value, Number | str | bytes | set | frozenset | type):
        return None
    if hasattr(value, "toarray"):  # sparse arrays that are equal can be stored differently
        return {"data": value.toarray()}
    if hasattr(value, "__array__"):
        return {"data": np.asarray(value)}
    try:
        recipe = value.__reduce_ex__(2)  # an object's state, as `copy` finds it
    except TypeError:
        return None
    return None if isinstance(recipe, str) else dict(enumerate(recipe[1:3]))
