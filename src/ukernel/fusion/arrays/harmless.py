"""The calls that may run while steps are pending, since they write to no array.

Given only plain arguments, they run none of the program's code either.
"""

import abc
import builtins
import cmath
import functools
import inspect
import math
import operator
import types
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from ukernel.core.quantization import Quantization
from ukernel.core.tensor_info import TensorInfo
from ukernel.fusion.graph import table
from ukernel.fusion.graph.nodes import NUMBERS

_SCALARS = {*NUMBERS, *np.sctypeDict.values()} - {np.object_, np.void}
_DTYPES = {type(np.dtype(kind)) for kind in _SCALARS}
_DICT_VIEWS = {type(x) for x in (vars(math).keys(), vars(math).values(), vars(math).items())}
#: Classes whose operators, attributes and items run none of the program's code.
CLASSES = frozenset(
    {*_SCALARS, *_DTYPES, type(None), type(...), str, bytes, slice, range, type, types.ModuleType}
    | {
        tuple,
        list,
        dict,
        set,
        frozenset,
        np.ndarray,
        np.finfo,
        np.iinfo,
        np.errstate,
        np.ufunc,
        types.UnionType,
    }
    | {abc.ABCMeta, Quantization, TensorInfo}
    | _DICT_VIEWS
)
_CONTAINERS: tuple[type, ...] = (tuple, list, set, frozenset, dict, *_DICT_VIEWS)
_MAX_SEARCHED = 64  # items of a container, beyond which it is taken to hold anything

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
    *map(table.python_operator, table.BINARY | table.COMPARISONS | table.UNARY),
    operator.getitem,
    *_OF_MATH,
    *_SCALARS,
    Quantization,
    TensorInfo,
    np.lib.stride_tricks.sliding_window_view,
]
_FUNCTION_IDS = frozenset(map(id, _FUNCTIONS))
_ARRAY_METHODS = frozenset(_OF_NUMPY.split()) - {"sort", "partition"}
_ARRAY_METHODS |= {"item", "tolist", "flatten", "view"}
_WITH_HARMLESS_METHODS = (list, dict, str, tuple, set, int, float)
#: Those that only move an object, so that it does not matter what else the container holds.
_MOVING_METHODS = frozenset({"append", "insert", "items", "keys", "values"})
#: The parameters by which a function is given somewhere to write, or code to run.
_WRITING_PARAMETERS = frozenset({"out", "overwrite_input", "key"})


def is_harmless(function: Any) -> bool:
    """Whether a function is on the list. Its arguments may still make it write: see `may_write`."""
    if id(function) in _FUNCTION_IDS:
        return True
    if type(function) is types.BuiltinMethodType:
        owner = function.__self__
        if isinstance(owner, np.generic) or type(owner) is np.ndarray:
            return function.__name__ in _ARRAY_METHODS
        return type(owner) in _WITH_HARMLESS_METHODS
    return type(function) is np.ufunc and table.ufunc_rule(function) is not None


def may_write(function: Any, args: Sequence[Any], keywords: Mapping[str, Any]) -> bool:
    """Whether a harmless function has been given somewhere to write, or code to run."""
    if not _WRITING_PARAMETERS.isdisjoint(keywords) or not are_plain((*args, *keywords.values())):
        return True
    if type(function) is np.ufunc:
        return len(args) > function.nin
    if id(function) in _FUNCTION_IDS:
        if (count := _count_before_out(function)) is not None:
            return len(args) > count
        return np.ndarray in map(type, args[2:])  # in C, `out` comes third at the earliest
    owner = function.__self__
    if type(owner) is np.ndarray:  # only an array can be a method's `out`
        return owner.dtype.hasobject or np.ndarray in map(type, args)
    return function.__name__ not in _MOVING_METHODS and not are_plain([owner])


@functools.cache
def _count_before_out(function: Any) -> float | None:
    """How many arguments a function takes by position before any that writes, if it says."""
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        return None
    positional = [x.name for x in parameters if x.kind <= x.POSITIONAL_OR_KEYWORD]
    return next((k for k, name in enumerate(positional) if name in _WRITING_PARAMETERS), math.inf)


def are_plain(values: Iterable[Any], depth: int = 3) -> bool:
    """Whether these hold nothing of an unknown class."""
    for value in values:
        kind: type = type(value)
        if kind not in CLASSES or (kind is np.ndarray and value.dtype.hasobject):
            return False
        if kind in _CONTAINERS:
            if not depth or len(value) > _MAX_SEARCHED:
                return False
            if not are_plain([*value, *value.values()] if kind is dict else value, depth - 1):
                return False
    return True


@functools.lru_cache(4096)
def is_a_plain_attribute(kind: Any, name: str) -> bool:
    """Whether reading it runs no code, as a property would."""
    if kind in CLASSES:
        return True
    if (
        name.startswith("__")
        or hasattr(kind, "__getattr__")
        or inspect.isfunction(kind.__getattribute__)
    ):
        return False
    found = inspect.getattr_static(kind, name, None)
    is_a_field = type(found).__name__ in ("member_descriptor", "_tuplegetter")
    return is_a_field or inspect.isfunction(found) or not hasattr(type(found), "__get__")
