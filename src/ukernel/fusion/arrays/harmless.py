"""What is known neither to write to an array nor to run code that might, given plain arguments."""

import builtins
import cmath
import functools
import inspect
import math
import types
from collections.abc import Iterable
from typing import Any

import numpy as np

from ukernel.core.quantization import Quantization
from ukernel.core.tensor_info import TensorInfo
from ukernel.fusion.graph.nodes import NUMBERS

_SCALARS = {*NUMBERS, *np.sctypeDict.values()} - {np.object_, np.void}
_DTYPES = {type(np.dtype(kind)) for kind in _SCALARS}
#: Classes whose operators, attributes and items run none of the program's code.
CLASSES = frozenset(
    {*_SCALARS, *_DTYPES, type(None), type(...), str, bytes, slice, range, type, types.ModuleType}
    | {tuple, list, dict, set, frozenset, np.ndarray, np.finfo, np.iinfo, np.errstate, np.ufunc}
    | {Quantization, TensorInfo}
    | {type(view) for view in (vars(math).keys(), vars(math).values(), vars(math).items())}
)
_CONTAINERS = (tuple, list, set, frozenset)
_LONGEST_SEARCHED = 64

_OF_PYTHON = """
    len range zip enumerate reversed min max abs round pow divmod int float bool complex str repr
    tuple list dict set slice sorted any all sum isinstance issubclass callable hasattr getattr
"""
_OF_NUMPY = """
    dtype finfo iinfo errstate issubdtype can_cast promote_types result_type isscalar iterable ndim
    shape size iscomplexobj isrealobj zeros ones empty full eye identity arange linspace logspace
    geomspace indices meshgrid zeros_like ones_like empty_like full_like array asarray asanyarray
    ascontiguousarray asfortranarray atleast_1d atleast_2d atleast_3d copy astype real imag reshape
    ravel transpose swapaxes moveaxis expand_dims squeeze broadcast_to broadcast_arrays
    broadcast_shapes flip fliplr flipud rot90 roll pad tile repeat concatenate stack vstack hstack
    dstack column_stack split append diag diagonal trace tril triu triu_indices tril_indices take
    take_along_axis where nonzero flatnonzero argwhere select clip round around sum prod mean var
    std min max amin amax ptp any all argmin argmax nansum nanmean nanvar nanstd nanmin nanmax
    count_nonzero average median percentile quantile cumsum cumprod diff gradient sort argsort
    partition argpartition searchsorted digitize unique bincount histogram dot inner outer vdot
    tensordot einsum kron cross convolve correlate cov corrcoef interp polyval sinc angle isclose
    allclose array_equal
"""
_OF_MATH = [x for module in (math, cmath) for x in vars(module).values() if inspect.isbuiltin(x)]
_FUNCTIONS = [
    *(getattr(builtins, name) for name in _OF_PYTHON.split()),
    *(getattr(np, name) for name in _OF_NUMPY.split()),
    *(
        getattr(np.linalg, name)
        for name in ("norm", "solve", "inv", "det", "cholesky", "eigh", "svd")
    ),
    *_OF_MATH,
    *_SCALARS,
    Quantization,
    TensorInfo,
    np.lib.stride_tricks.sliding_window_view,
]
#: By identity.
FUNCTIONS = frozenset(map(id, _FUNCTIONS))
#: Those that loops over single elements call.
OF_NUMBERS = frozenset(map(id, (*_OF_MATH, min, max, abs, round, int, float, range)))
#: An array's.
METHODS = frozenset(_OF_NUMPY.split()) - {"sort", "partition"} | {
    "item",
    "tolist",
    "flatten",
    "view",
    "conj",
}
#: Those that take no `out` by position, however many arrays they are given.
_WITH_NO_OUT = frozenset(
    map(
        id,
        (
            zip,
            min,
            max,
            np.where,
            np.meshgrid,
            np.interp,
            np.einsum,
            np.select,
            np.broadcast_arrays,
        ),
    )
)


def may_write(function: Any, args: tuple[Any, ...], keywords: dict[str, Any]) -> bool:
    """Whether one of the above has been given somewhere to write, or code to run."""
    if keywords and not {"out", "overwrite_input"}.isdisjoint(keywords):
        return True
    if id(function) not in _WITH_NO_OUT and np.ndarray in map(type, args[2:]):
        return True
    return not are_plain((*args, *keywords.values()))


def are_plain(values: Iterable[Any], depth: int = 3) -> bool:
    """Whether these hold nothing of an unknown class."""
    for value in values:
        kind = type(value)
        if kind not in CLASSES or (kind is np.ndarray and value.dtype.hasobject):
            return False
        if kind in _CONTAINERS and not (
            depth and len(value) <= _LONGEST_SEARCHED and are_plain(value, depth - 1)
        ):
            return False
    return True


@functools.lru_cache(4096)
def is_a_plain_attribute(kind: Any, name: str) -> bool:
    """Whether reading it runs no code, as a property would."""
    if (
        name.startswith("__")
        or hasattr(kind, "__getattr__")
        or inspect.isfunction(kind.__getattribute__)
    ):
        return False
    found = inspect.getattr_static(kind, name, None)
    is_a_field = type(found).__name__ in ("member_descriptor", "_tuplegetter")
    return is_a_field or inspect.isfunction(found) or not hasattr(type(found), "__get__")
