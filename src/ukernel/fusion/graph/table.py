"""The table of steps: for each call of NumPy's that the graph has, the rule that builds its nodes.

The tracer and the loop compiler both look calls up here. An entry takes the arguments of NumPy's
own function, and sorts them into operands and options. It raises `TypeError` for any that it does
not take, and NumPy then makes the call, or raises its own error.
"""

import functools
import math
import operator
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ukernel.fusion.errors import cannot_fuse
from ukernel.fusion.graph import promotion, reductions
from ukernel.fusion.graph.calls import Options, Rule
from ukernel.fusion.graph.nodes import NUMBERS, Node, Number, Operand


class Bound(NamedTuple):
    """A call that the table has. Its node is `rule.build(*operands, **dict(options))`."""

    rule: Rule
    operands: Sequence[Any]
    options: Options = ()


Entry = Callable[..., Bound]

#: Python's operators, by their names in `operator`, and the ufuncs that they are on arrays.
BINARY = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "truediv": np.divide,
    "floordiv": np.floor_divide,
    "mod": np.remainder,
    "pow": np.power,
    "matmul": np.matmul,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "lshift": np.left_shift,
    "rshift": np.right_shift,
}
COMPARISONS = {
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
    "eq": np.equal,
    "ne": np.not_equal,
}
UNARY = {"neg": np.negative, "pos": np.positive, "invert": np.invert, "abs": np.absolute}

_CASTINGS = ("no", "equiv", "safe", "same_kind", "unsafe")  # those that do not depend on values
_CLIP_TAKES_MIN_AND_MAX = np.lib.NumpyVersion(np.__version__) >= "2.1.0"


def bind(callee: object, args: Sequence[Any], keywords: Mapping[str, Any]) -> Bound | None:
    """The rule for a call of a function, a ufunc, an operator, or an array's method by its name.

    It is `None` if the table lacks the call, or some argument such as `out`.
    """
    if isinstance(callee, np.ufunc):
        entry: Entry | None = functools.partial(_ufunc, callee)
    else:
        entry = METHODS.get(callee) if isinstance(callee, str) else FUNCTIONS.get(id(callee))
    try:
        return entry(*args, **keywords) if entry else None
    except TypeError:
        return None


def python_operator(name: str) -> Callable[..., Any]:
    """The function for one of Python's operators, such as `add` or `iadd`."""
    return getattr(operator, name + "_" if name in ("and", "or") else name)  # type: ignore[no-any-return]


@functools.lru_cache(1024)
def ufunc_rule(function: np.ufunc) -> Rule | None:
    """The rule for one of NumPy's or SciPy's ufuncs. Another library's may do anything.

    If it has several results, the option `output` says which.
    """
    homes = np, sys.modules.get("scipy.special")
    if not any(getattr(home, function.__name__, None) is function for home in homes):
        return None

    def build(*operands: Operand, output: int | None = None, dtype: Any = None) -> Any:
        result = promotion.ufunc(function, *operands, dtype=dtype)
        return result if output is None else result[output]

    def one_output(*operands: Any, output: int, **options: Any) -> Any:
        return function(*operands, **options)[output]

    return Rule(build, function if function.nout == 1 else one_output)


def _ufunc(function: np.ufunc, *operands: Any, dtype: Any = None) -> Bound:
    rule = ufunc_rule(function)
    if rule is None or function.signature or len(operands) != function.nin:
        raise TypeError
    if function is np.power and dtype is None:
        return power(function, *operands)
    return Bound(rule, operands, () if dtype is None else (("dtype", dtype),))


def _power_rule(function: Callable[..., Any]) -> Rule:
    """`by` is an exponent that is part of the graph's structure, after its class."""

    def build(base: Operand, exponent: Any = None, by: Any = None) -> Node:
        node = promotion.power(function, base, exponent if by is None else Number(by[1]))
        step = getattr(node, "action", None)
        if getattr(step, "function", None) is np.power and node.dtype.kind == "i":
            what = "an exponent that is an array of signed integers"
            raise cannot_fuse(what, "NumPy refuses a negative one")
        return node

    def in_numpy(base: Any, exponent: Any = None, by: Any = None) -> Any:
        return function(base, exponent if by is None else by[1])

    return Rule(build, in_numpy)


_POWERS: dict[object, Rule] = {x: _power_rule(x) for x in (operator.pow, np.power)}


def power(function: Callable[..., Any], base: Any, exponent: Any, /) -> Bound:
    """`operator.pow` or `np.power`, which differ in their short cuts."""
    if type(exponent) in (int, float) and exponent in promotion.SHORT_POWERS:
        return Bound(_POWERS[function], [base], (("by", (type(exponent), exponent)),))
    return Bound(_POWERS[function], [base, exponent])


def _filled(like: Node, value: Operand, dtype: Any) -> Node:
    if getattr(value, "ndim", 0):
        raise cannot_fuse("full_like", "it is supported for one value")
    return promotion.full_like(like, value, dtype)


def _select_in_numpy(*operands: Any) -> Any:
    count = len(operands) // 2
    return np.select(operands[:count], operands[count:-1], operands[-1])


WHERE = Rule(promotion.where, np.where)
FILL = Rule(_filled, np.full_like, "like")
#: A new array in any dtype, by the order that was asked for.
COPIES = {
    "K": Rule(promotion.astype, lambda x, **how: x.astype(**how), "like"),
    "C": Rule(promotion.astype, lambda x, **how: x.astype(order="C", **how), "C"),
}
#: The parts of complex numbers. NumPy gives them as views, so they have no entries.
PARTS: dict[Any, Rule] = {
    part: Rule(functools.partial(promotion.part_of, part), part) for part in (np.real, np.imag)
}
_CLIP = Rule(promotion.clip, np.clip)
_SELECT = Rule(promotion.select, _select_in_numpy, "C")
_NAN_TO_NUM = Rule(promotion.nan_to_num, np.nan_to_num, "like")
_ANGLE = Rule(promotion.angle, np.angle)
_RINT, _ROUND = Rule(promotion.rounded, np.round, "K"), Rule(promotion.rounded, np.round, "A")


def _clip(a: Any, a_min: Any = ..., a_max: Any = ..., **newer: Any) -> Bound:
    if a_min is ... and a_max is ... and _CLIP_TAKES_MIN_AND_MAX:
        return _clip_method(a, **newer)
    if a_min is ... or a_max is ... or newer:
        raise TypeError
    return _clip_method(a, a_min, a_max)


def _clip_method(a: Any, /, min: Any = None, max: Any = None) -> Bound:
    if min is None and max is None:
        raise TypeError
    return Bound(_CLIP, [a, min, max])


def _round(a: Any, decimals: int = 0) -> Bound:
    places = operator.index(decimals)
    return Bound(_ROUND if places else _RINT, [a], (("decimals", places),))


def _select(condlist: Any, choicelist: Any, default: Any = 0) -> Bound:
    are_lists = {type(condlist), type(choicelist)} <= {list, tuple}
    if not are_lists or len(condlist) != len(choicelist):
        raise TypeError
    return Bound(_SELECT, [*condlist, *choicelist, default])


def _nan_to_num(x: Any, *, nan: Any = 0.0, posinf: Any = None, neginf: Any = None) -> Bound:
    options = ("nan", nan), ("posinf", posinf), ("neginf", neginf)
    for _, value in options:
        # Options are compared by ==, which takes −0 for 0.
        if value is None:
            continue
        if type(value) not in NUMBERS or (value == 0 and math.copysign(1, value) < 0):
            raise TypeError
    return Bound(_NAN_TO_NUM, [x], options)


def _full_like(a: Any, fill_value: Any, dtype: Any = None) -> Bound:
    return Bound(FILL, [a, fill_value], (("dtype", dtype),))


def astype(a: Any, /, dtype: Any, order: str = "K", casting: str = "unsafe") -> Bound:
    """The method `astype`, where it makes a new array."""
    if order not in COPIES or casting not in _CASTINGS:
        raise TypeError
    return Bound(COPIES[order], [a], (("dtype", dtype), ("casting", casting)))


def _is_an_axis(value: object) -> bool:
    """Options are compared by ==, so 1.0 must not pass for an axis that has been seen."""
    if type(value) is tuple:
        return all(type(x) is int or isinstance(x, np.integer) for x in value)
    return type(value) is int or isinstance(value, np.integer)


def _reduction(rule: Rule, names: Sequence[str]) -> Entry:
    """`names` are those of its arguments after the array. `keepdims` may be keyword-only."""
    positional = [name for name in names if not name.startswith("*")]
    known = {name.lstrip("*") for name in names}

    def entry(a: Any, /, *args: Any, **keywords: Any) -> Bound:
        given = dict(zip(positional, args, strict=False), **keywords) if args else keywords
        if len(given) < len(args) + len(keywords) or not known.issuperset(keywords):
            raise TypeError
        options = []
        for name, value in given.items():
            if value is None and name in ("axis", "dtype", "out", "ord"):
                continue
            if name == "out" or (name == "axis" and not _is_an_axis(value)):
                raise TypeError
            if name == "keepdims" and type(value) not in (bool, int):
                raise TypeError
            options.append((name, value))
        return Bound(rule, [a], tuple(options))

    return entry


_SUM = "axis", "dtype", "out", "keepdims"
_EXTREME = "axis", "out", "keepdims"
_VARIANCE = "axis", "dtype", "out", "ddof", "keepdims"
_POSITION = "axis", "out", "*keepdims"
# For each of NumPy's reductions, what builds its nodes, and the names of its arguments.
_REDUCTIONS: dict[Any, tuple[Callable[..., Node], tuple[str, ...]]] = {
    np.sum: (reductions.total, _SUM),
    np.prod: (reductions.product, _SUM),
    np.mean: (reductions.mean, _SUM),
    np.nansum: (reductions.nansum, _SUM),
    np.nanmean: (reductions.nanmean, _SUM),
    np.var: (reductions.var, _VARIANCE),
    np.std: (reductions.std, _VARIANCE),
    np.nanvar: (reductions.nanvar, _VARIANCE),
    np.nanstd: (reductions.nanstd, _VARIANCE),
    np.max: (reductions.highest, _EXTREME),
    np.amax: (reductions.highest, _EXTREME),
    np.min: (reductions.lowest, _EXTREME),
    np.amin: (reductions.lowest, _EXTREME),
    np.nanmax: (reductions.nanmax, _EXTREME),
    np.nanmin: (reductions.nanmin, _EXTREME),
    np.ptp: (reductions.spread, _EXTREME),
    np.any: (reductions.any_of, _EXTREME),
    np.all: (reductions.all_of, _EXTREME),
    np.argmax: (reductions.argmax, _POSITION),
    np.argmin: (reductions.argmin, _POSITION),
    np.count_nonzero: (reductions.count_nonzero, ("axis", "*keepdims")),
    np.linalg.norm: (reductions.norm, ("ord", "axis", "keepdims")),
}
# The layouts of their results, where not "K". Those that are "like" start with a copy.
_ORDERS: dict[Any, Any] = {
    **dict.fromkeys([np.argmax, np.argmin], "C"),
    **dict.fromkeys([np.nansum, np.nanmean, np.nanvar, np.nanstd, np.count_nonzero], "like"),
}
#: Their rules, by NumPy's function.
REDUCTIONS = {
    function: Rule(
        functools.partial(reductions.reducing, build), function, _ORDERS.get(function, "K")
    )
    for function, (build, _) in _REDUCTIONS.items()
}

_FUNCTIONS: dict[Any, Entry] = {
    **{x: _reduction(REDUCTIONS[x], names) for x, (_, names) in _REDUCTIONS.items()},
    **{
        python_operator(name): functools.partial(_ufunc, function)
        for name, function in (BINARY | COMPARISONS | UNARY).items()
    },
    operator.pow: functools.partial(power, operator.pow),
    abs: lambda x, /: _ufunc(np.absolute, x),
    np.where: lambda condition, x, y, /: Bound(WHERE, [condition, x, y]),
    np.select: _select,
    np.clip: _clip,
    np.round: _round,
    np.around: _round,
    np.nan_to_num: _nan_to_num,
    np.angle: lambda z: Bound(_ANGLE, [z]),
    np.full_like: _full_like,
    np.zeros_like: lambda a, dtype=None: _full_like(a, 0, dtype),
    np.ones_like: lambda a, dtype=None: _full_like(a, 1, dtype),
}
#: By the identity of the function, since not all that can be called can be hashed.
FUNCTIONS = {id(function): entry for function, entry in _FUNCTIONS.items()}

#: An array's methods, by name.
METHODS: dict[str, Entry] = {
    **{
        name: _FUNCTIONS[getattr(np, name)]
        for name in ("sum", "prod", "mean", "var", "std", "max", "min", "argmax", "argmin", "round")
    },
    # These two take a dtype after the axis, which their functions do not.
    "any": _reduction(REDUCTIONS[np.any], ("axis", "*keepdims")),
    "all": _reduction(REDUCTIONS[np.all], ("axis", "*keepdims")),
    "clip": _clip_method,
    "astype": astype,
}
