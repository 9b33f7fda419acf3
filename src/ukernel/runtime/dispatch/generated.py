"""Python code that is written for one dispatched function's signature.

A wrapper that takes `*args` and loops over them costs microseconds. One with the function's own
signature has Python do the binding, and reads of each argument only what the selectors do:

    def nanmean(x, axis=None):
        _uk_key = (_uk_scope().key, _uk_table.version, <what matters of x>, <what matters of axis>)
        _uk_call, _uk_next = _uk_chosen(_uk_key) or _uk_choose(_uk_key, {"x": x, "axis": axis})
        _uk_result = _uk_call(x, axis)
        return _uk_result if _uk_result is not _uk_declined else _uk_next(x, axis)
"""

import functools
import inspect
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from inspect import Parameter
from types import CodeType
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from ukernel.core.tensors import untraced
from ukernel.interop.calls import PLAIN_ARRAYS, Argument, is_like_an_array
from ukernel.registry.policy import current_scope
from ukernel.registry.profile.likeness import Outlined
from ukernel.registry.profile.measurements import Measurement
from ukernel.registry.table import TABLE
from ukernel.runtime import watching
from ukernel.selectors.base import CLASS, LAYOUT, RANK, Reads, Selector, reads_of
from ukernel.selectors.values import comparable, same_value

#: A dispatched function and its implementations may take and return anything.
Function: TypeAlias = Callable[..., Any]
Arguments: TypeAlias = dict[str, Any]

_MAX_CHOICES = 1024
# A warning's `stacklevel` does not count a frame whose file name has both of these words.
_UNSEEN = "<ukernel.dispatch, which warnings pass over as they do importlib._bootstrap>"
_HASHED_BY_VALUE = frozenset({bool, int, float, str, type(None)})
_NEVER_INPUTS = _HASHED_BY_VALUE | {tuple, dict, type, *np.sctypeDict.values()}
_STARS: dict[object, str] = {Parameter.VAR_POSITIONAL: "*", Parameter.VAR_KEYWORD: "**"}


class Choice(NamedTuple):
    """The `function` to call, and what to call with the same arguments if it declines.

    A choice serves all calls with the same key, or only those for which it `stands`.
    """

    function: Function
    on_decline: Function
    stands: Callable[[Arguments], bool] | None = None


class Keys:
    """What must be equal in two calls for these selectors and measurements to answer alike.

    An array's key has its dtype, and its rank, layout and range of sizes if anything reads them.
    `also` has more that is read. Another argument's key says which of the wanted values it has.
    """

    def __init__(
        self, selectors: Sequence[Selector], also: Reads, measured: Sequence[Measurement]
    ) -> None:
        self._reads = reads_of(selectors) | also
        sizes = {count for selector in selectors for count in selector.sizes}
        self._wanted: dict[str, list[object]] = defaultdict(list)
        for selector in selectors:
            for name, value in selector.values:
                self._wanted[name].append(comparable(value))
        for measurement in measured:
            self._reads |= RANK | LAYOUT
            sizes |= {end for span in measurement.spans for end in (span.start, span.stop) if end}
            for name, outline in measurement.problem["params"].items():
                is_plain = type(outline) in _HASHED_BY_VALUE
                self._wanted[name].append(outline if is_plain else Outlined(outline))
        self._sizes = sorted(sizes)
        # The parameters whose wanted values can all be looked up in a dict.
        self._hashed = {
            name: values
            for name, values in self._wanted.items()
            if {type(value) for value in values} <= _HASHED_BY_VALUE
        }
        leaves = [leaf for selector in selectors for leaf in selector.leaves()]
        self._by_class = {leaf.operand for leaf in leaves if leaf.reads == CLASS}

    def of(self, value: Any, name: str = "") -> tuple[object, ...]:
        """The key of any argument."""
        kind = type(value)
        if kind in PLAIN_ARRAYS:
            band = bisect_right(self._sizes, value.size)
            return kind, value.dtype, value.ndim, value.flags.num, band
        if info := Argument.reading(name, value):
            size = None if info.size is None else bisect_right(self._sizes, info.size)
            return kind, info.dtype_name, getattr(info.dtype, "isnative", True), info.ndim, size
        matches = [same_value(value, wanted) for wanted in self._wanted.get(name, ())]
        does_class_matter = is_like_an_array(value) or name in self._by_class
        return (kind if does_class_matter else None), *matches

    def source(self, argument: Parameter) -> str:
        """An expression that tells values apart as `of` does, but is quicker for the usual ones."""
        name = argument.name
        if any(wanted.startswith(f"{name}[") for wanted in self._wanted):
            key = f"_uk_key_of(_uk_item, '{name}[%d]' % _uk_k)"
            return f"(*[{key} for _uk_k, _uk_item in _uk_enumerate({name})],)"
        if argument.kind is Parameter.VAR_POSITIONAL:
            return f"(*[_uk_key_of(_uk_item) for _uk_item in {name}],)"
        if argument.kind is Parameter.VAR_KEYWORD:
            return f"(*[(_uk_k, _uk_key_of(_uk_v, _uk_k)) for _uk_k, _uk_v in {name}.items()],)"
        facts = [f"{name}.dtype"]
        if self._reads >= RANK:
            facts.append(f"{name}.ndim")
        if self._reads >= LAYOUT:
            facts.append(f"{name}.flags.num")
        if self._sizes:
            facts.append(f"_uk_bisect(_uk_sizes, {name}.size)")
        branches = [f"({', '.join(facts)}) if _uk_type({name}) is _uk_ndarray"]
        if name not in self._wanted and name not in self._by_class:
            branches.append(f"None if _uk_type({name}) in _uk_never_inputs")
        elif name in self._hashed and name not in self._by_class:
            branches.append(f"_uk_place_of_{name}({name}) if _uk_type({name}) in _uk_hashed")
        if argument.default is not Parameter.empty:  # so probably not an array
            branches.reverse()
        return " else ".join([*branches, f"_uk_key_of({name}, {name!r})"])

    def names(self) -> dict[str, object]:
        """The global names that the expressions from `source` use, without their prefix."""
        places: dict[str, object] = {
            f"place_of_{name}": {value: place for place, value in enumerate(values)}.get
            for name, values in self._hashed.items()
        }
        return places | {
            "key_of": self.of,
            "type": type,
            "enumerate": enumerate,
            "ndarray": np.ndarray,
            "bisect": bisect_right,
            "sizes": self._sizes,
            "never_inputs": _NEVER_INPUTS,
            "hashed": _HASHED_BY_VALUE,
        }


def remembering(
    name: str,
    signature: inspect.Signature,
    keys: Keys,
    choose: Callable[[Arguments], Choice],
    *,
    follows_policy: bool,
    pinned: Callable[[str], Function] | None = None,
) -> Function:
    """A function of this signature that calls what `choose` gives, and remembers that by key.

    If it `follows_policy`, it chooses again when the policy or the table changes. With `pinned`, it
    also takes `kernel=`, and then calls `pinned(kernel)`.
    """
    chosen: dict[Hashable, tuple[Function, Function]] = {}  # plain tuples unpack fastest
    provisional: dict[Hashable, Choice] = {}  # those that must be asked whether they still stand

    @untraced
    def choose_and_keep(key: Hashable, arguments: Arguments) -> tuple[Function, Function]:
        earlier = provisional.get(key)
        if earlier and earlier.stands and earlier.stands(arguments):
            return earlier.function, earlier.on_decline
        choice = choose(arguments)
        if len(chosen) + len(provisional) >= _MAX_CHOICES:
            chosen.clear()
            provisional.clear()
        if choice.stands is None:
            chosen[key] = choice.function, choice.on_decline
        else:
            provisional[key] = choice
        return choice.function, choice.on_decline

    arguments = list(signature.parameters.values())
    passed = _passing(arguments)
    key = ["_uk_scope().key", "_uk_table.version"] if follows_policy else []
    key += ["_uk_watching.is_on", *map(keys.source, arguments)]
    by_name = ", ".join(f"{argument.name!r}: {argument.name}" for argument in arguments)
    body = [
        f"_uk_key = ({''.join(f'{part}, ' for part in key)})",
        f"_uk_call, _uk_next = _uk_chosen(_uk_key) or _uk_choose(_uk_key, {{{by_name}}})",
        f"_uk_result = _uk_call({passed})",
        f"return _uk_result if _uk_result is not _uk_declined else _uk_next({passed})",
    ]
    if pinned is not None:
        body.insert(0, f"if kernel is not None: return _uk_pinned(kernel)({passed})")
        arguments.append(Parameter("kernel", Parameter.KEYWORD_ONLY, default=None))
    names = keys.names() | {
        "chosen": chosen.get,
        "choose": choose_and_keep,
        "declined": NotImplemented,
        "pinned": pinned,
        "scope": current_scope,
        "table": TABLE,
        "watching": watching,
    }
    return _defined(name, arguments, body, names)


def unseen(function: Function) -> Function:
    """Hide a function between a caller and an implementation, so that no warning points at it."""
    function.__code__ = function.__code__.replace(co_filename=_UNSEEN)
    return function


def fitted(function: Function, signature: inspect.Signature, hidden: Collection[str]) -> Function:
    """Adapt `function`, if need be, so that it can be called with every argument of `signature`.

    It is not passed the `hidden` ones. This raises `TypeError` if it cannot take the others.
    """
    arguments = list(signature.parameters.values())
    offered = [argument for argument in arguments if argument.name not in hidden]
    by_keyword = list(map(_by_keyword_if_optional, offered))
    if misfit := _misfit(function, offered):
        if _misfit(function, by_keyword):
            name = getattr(function, "__name__", function)
            raise TypeError(f"the function must take {signature}; {name} does not: {misfit}")
        offered = by_keyword
    elif len(offered) == len(arguments):
        return function
    call = [f"return _uk_function({_passing(offered)})"]
    return _defined("adapter", arguments, call, {"function": function})


def _by_keyword_if_optional(argument: Parameter) -> Parameter:
    if argument.kind is Parameter.POSITIONAL_OR_KEYWORD and argument.default is not Parameter.empty:
        return argument.replace(kind=Parameter.KEYWORD_ONLY)
    return argument


def _misfit(function: Function, arguments: Sequence[Parameter]) -> str:
    """Why the function cannot be passed these arguments; empty if it can, as far as is known."""
    try:
        signature = inspect.signature(function, follow_wrapped=False)
    except (TypeError, ValueError):  # much compiled code has no signature
        return ""
    named = [argument for argument in arguments if argument.kind not in _STARS]
    positional = [a.name for a in named if a.kind is not Parameter.KEYWORD_ONLY]
    keywords = {a.name: a.name for a in named if a.kind is Parameter.KEYWORD_ONLY}
    bind = signature.bind if len(named) == len(arguments) else signature.bind_partial
    try:
        bound = bind(*positional, **keywords).arguments
    except TypeError as error:
        return str(error)
    for theirs, ours in bound.items():
        if theirs != ours and ours in positional and ours in signature.parameters:
            return f"it has {theirs} in the place of {ours}"
    return ""


def _passing(arguments: Sequence[Parameter]) -> str:
    """The source text that passes these arguments on."""
    return ", ".join(
        f"{a.name}={a.name}" if a.kind is a.KEYWORD_ONLY else _STARS.get(a.kind, "") + a.name
        for a in arguments
    )


def _defined(
    name: str, arguments: Sequence[Parameter], body: Sequence[str], names: Mapping[str, object]
) -> Function:
    """The function with these arguments and lines. Its globals are `names`, behind a prefix."""
    bare = [Parameter(argument.name, argument.kind) for argument in arguments]
    source = "\n    ".join([f"def function{inspect.Signature(bare)}:", *body])
    namespace: dict[str, Any] = {f"_uk_{key}": value for key, value in names.items()}
    exec(_compiled(source), namespace)
    function: Function = namespace.pop("function")
    function.__name__ = function.__qualname__ = name
    function.__code__ = function.__code__.replace(co_name=name)
    optional = [argument for argument in arguments if argument.default is not Parameter.empty]
    function.__defaults__ = tuple(a.default for a in optional if a.kind is not a.KEYWORD_ONLY)
    function.__kwdefaults__ = {a.name: a.default for a in optional if a.kind is a.KEYWORD_ONLY}
    return function


@functools.lru_cache(256)
def _compiled(source: str) -> CodeType:
    return compile(source, _UNSEEN, "exec")
