"""How one result differs from another, whatever they are made of."""

from collections.abc import Mapping, Sequence
from numbers import Number
from typing import Any

import numpy as np

from ukernel.core import dtypes
from ukernel.core.dtypes import Array
from ukernel.registry.cases import Accuracy
from ukernel.selectors.values import same_value
from ukernel.testing.values import disagreement

_DEEPEST = 16  # objects can hold themselves


def first_wrong_element(
    given: Array, wanted: Array, accuracy: Accuracy, inputs: Sequence[Any], of: str = ""
) -> tuple[str, tuple[int, ...]] | None:
    """A description of the first element that is not close enough, and its index."""
    if dtypes.name_of(given.dtype) in dtypes.ALL:
        wrong = disagreement(given, wanted, accuracy, *inputs)
    else:
        wrong = np.asarray((given != wanted) & ((given == given) | (wanted == wanted)))
    if not wrong.any():
        return None
    at = tuple(map(int, np.argwhere(wrong)[0]))
    what = f"{given[at]!s} at {list(at)}{of}, where the reference has {wanted[at]!s}"
    return f"{what} ({wrong.sum()} of {wrong.size} elements wrong)", at


def difference(
    given: Any, wanted: Any, accuracy: Accuracy, inputs: Sequence[Any] = (), path: str = ""
) -> str:
    """What `given` has where `wanted` has something else; empty if they agree.

    A Python number may stand for the NumPy scalar of its dtype. Otherwise classes must be equal.
    """
    of = f" of {path}" if path else ""
    if given is wanted or path.count("[") > _DEEPEST:
        return ""
    if all(isinstance(value, np.generic | int | float | complex) for value in (given, wanted)):
        given, wanted = np.asarray(given), np.asarray(wanted)
    if _outline(given) != _outline(wanted):
        where = f" as {path}" if path else ""
        return f"{_outline(given)}{where}, where the reference has {_outline(wanted)}"
    if isinstance(given, np.ndarray) and not isinstance(given, np.ma.MaskedArray):
        wrong = first_wrong_element(np.asarray(given), np.asarray(wanted), accuracy, inputs, of)
        return wrong[0] if wrong else ""
    ours, theirs = _parts(given), _parts(wanted)
    if ours is None or theirs is None or ours.keys() != theirs.keys():
        return "" if same_value(given, wanted) else f"{given!r}{of}, not the reference's {wanted!r}"
    differences = (
        difference(ours[key], theirs[key], accuracy, inputs, f"{path or 'item '}[{key!r}]")
        for key in theirs
    )
    return next(filter(None, differences), "")


def _outline(value: Any) -> str:
    """What must be equal before it makes sense to compare the contents."""
    kind = type(value).__name__
    if isinstance(value, np.ndarray):
        return f"{'' if kind == 'ndarray' else kind + ' of '}{value.dtype}{list(value.shape)}"
    return f"a {kind} of {len(value)}" if isinstance(value, list | tuple) else f"a {kind}"


def _parts(value: Any) -> Mapping[Any, Any] | None:
    """What a container or an object holds; `None` for a value that is compared whole."""
    if isinstance(value, Mapping):
        return value
    if isinstance(value, list | tuple):
        return dict(enumerate(value))
    if isinstance(value, np.ma.MaskedArray):
        return {"mask": np.ma.getmaskarray(value), "data": value.filled(0)}
    if hasattr(value, "toarray"):  # sparse arrays that are equal can be stored differently
        return {"data": value.toarray()}
    if hasattr(value, "__array__") and not isinstance(value, type):
        return {"data": np.asarray(value)}
    if isinstance(value, Number | str | bytes | set | frozenset | type):
        return None
    try:
        recipe = value.__reduce_ex__(2)  # an object's state, as `copy` finds it
    except TypeError:
        return None
    return None if isinstance(recipe, str) else dict(enumerate(recipe[1:3]))
