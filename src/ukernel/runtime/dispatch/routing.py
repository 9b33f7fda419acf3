"""Taking each call of a dispatched function to its implementation.

A `Router` selects, prepares the implementation, and has `generated.py` write the function that
remembers the choice. It has one such function for ordinary calls, one for each pin, and one for
each set of implementations that has declined a call.
"""

import functools
import inspect
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple, NoReturn

import numpy as np

from ukernel.core.cpu import Cpu
from ukernel.core.errors import Declined, ValidationError
from ukernel.core.tensor_info import TensorInfo
from ukernel.core.tensors import untraced
from ukernel.interop.calls import Argument, Call
from ukernel.registry.failures import BuildError, building
from ukernel.registry.implementations import REFERENCE, Implementation
from ukernel.registry.policy import Policy, current_policy
from ukernel.registry.profile.measurements import Measurement
from ukernel.registry.selectable import Selectable
from ukernel.registry.selection import Selection
from ukernel.runtime import watching
from ukernel.runtime.dispatch.generated import (
    Arguments,
    Choice,
    Function,
    Keys,
    fitted,
    remembering,
    unseen,
)
from ukernel.selectors.base import LAYOUT, NOTHING, PARAMETERS, RANK, SHAPE, STATE, Selector


class Route(NamedTuple):
    """What decides a call besides its arguments. With no `policy`, it follows the current one."""

    pin: str | None = None
    declined: frozenset[Implementation] = frozenset()
    policy: Policy | None = None


class Router:
    """The generated functions of one dispatched function, and what its implementations prepared.

    Ordinary calls go straight to the owner's `__call__`, which this sets. If the owner
    `takes_a_pin`, that also takes `kernel=`.
    """

    def __init__(self, owner: Selectable, signature: inspect.Signature, takes_a_pin: bool) -> None:
        self._owner, self._signature, self._takes_a_pin = owner, signature, takes_a_pin
        self._settings = {
            name
            for name, argument in signature.parameters.items()
            if argument.default is not argument.empty and argument.default is not None
        }
        self._start_afresh()

    def __reduce__(self) -> tuple[object, ...]:
        return getattr, (self._owner, "router")  # so that a `pinned` function can be pickled

    def described(self, args: Sequence[object], kwargs: Mapping[str, object]) -> Arguments:
        """The arguments by name, with descriptions in place of arrays and `TensorInfo`s."""
        try:
            bound = self._signature.bind(*args, **kwargs)
        except TypeError as error:
            raise ValidationError(f"{self._owner.name}: {error}") from None
        bound.apply_defaults()
        flat = self._flattened(bound.arguments)
        return {name: _description(name, value) for name, value in flat.items()}

    def problem(self, arguments: Arguments, cpu: Cpu) -> Call:
        """What selectors see of arguments that have been `described`."""
        return Call.of(self._owner.name, arguments, self._settings, cpu)

    def pinned(self, pin: str) -> Function:
        """The function with one implementation only."""
        return functools.partial(self._call_pinned, pin)

    def select_and_prepare(self, problem: Call, policy: Policy, route: Route) -> Selection:
        """A selection whose implementation is ready. Installed ones that fail are set aside."""
        while True:
            selection = self._owner.select(problem, policy, route.pin, route.declined)
            selection.log()
            try:
                with watching.compiling(watching.Label(selection, of_any_size=True)):
                    self._function_of(selection.chosen(), problem)
                return selection
            except BuildError as failure:
                selection.fall_back(failure)

    def kernel_caller(self, selection: Selection, policy: Policy, pin: str | None) -> Function:
        """A function that calls a selection's implementation, whatever the policy is by then."""
        chosen, route = selection.chosen(), Route(pin, policy=policy)

        def choose(arguments: Arguments) -> Choice:
            problem = self._problem_of_a_call(arguments, selection.problem.cpu)
            alone = Selection(problem, [chosen], policy, chosen.name, self._owner.new)
            try:
                return self._choice(alone, problem, route, watched_as=selection)
            except BuildError:  # for other dtypes or ranks than the kernel was configured with
                if pin is not None or not chosen.is_installed:
                    raise
            return Choice(functools.partial(self._call_by, route), _not_implemented, _never)

        keys = self._keys([chosen], measured=())
        name = self._owner.__name__
        return remembering(name, self._signature, keys, choose, follows_policy=False)

    def _start_afresh(self) -> None:
        self._prepared: dict[tuple[object, ...], Function] = {}
        self._by_pin: dict[str, Function] = {}
        self._by_route: dict[Route, Function] = {}
        self._install(self._first_call)

    def _install(self, call: Function) -> None:
        setattr(self._owner, "__call__", call)  # noqa: B010  # type checkers take it for a method

    @unseen
    def _first_call(self, /, *args: object, **kwargs: object) -> object:
        """The code is written on first use, when the implementations are known."""
        caller = self._caller(Route())
        self._install(caller)
        return caller(*args, **kwargs)

    @unseen
    def _call_pinned(self, pin: str, /, *args: object, **kwargs: object) -> object:
        if not isinstance(pin, str):
            self._owner.require_a_name(pin)
        caller = self._by_pin.get(pin) or self._by_pin.setdefault(pin, self._caller(Route(pin)))
        return caller(*args, **kwargs)

    @unseen
    def _call_by(self, route: Route, /, *args: object, **kwargs: object) -> object:
        caller = self._by_route.get(route) or self._by_route.setdefault(route, self._caller(route))
        return caller(*args, **kwargs)

    @untraced
    def _caller(self, route: Route) -> Function:
        """A function that chooses among the present implementations.

        They and the profile decide what its keys must hold, so it retires when either changes.
        """
        owner = self._owner
        implementations = set(owner.implementations(route.policy))
        measured = owner.measurements()

        def choose(arguments: Arguments) -> Choice:
            policy = route.policy or current_policy()
            problem = self._problem_of_a_call(arguments, policy.cpu())
            selection = self.select_and_prepare(problem, policy, route)
            choice = self._choice(selection, problem, route, watched_as=selection)
            is_same_table = implementations == set(owner.implementations(policy))
            if is_same_table and measured == owner.measurements():
                return choice
            self._start_afresh()
            return choice._replace(stands=_never)

        keys = self._keys(implementations, measured if route.pin is None else ())
        pinned = self.pinned if self._takes_a_pin and route == Route() else None
        return remembering(
            owner.__name__, self._signature, keys, choose, follows_policy=True, pinned=pinned
        )

    def _choice(
        self, selection: Selection, problem: Call, route: Route, watched_as: Selection
    ) -> Choice:
        """`watched_as` is the selection in which the implementation had rivals, and won."""
        chosen = selection.chosen()
        function = self._function_of(chosen, problem)
        if watching.is_on:
            label = watching.Label(watched_as, of_any_size=True)
            function = functools.partial(_timed, label, function)
        on_decline = self._after(chosen, problem, route)
        if selection.depends_on(_is_beyond_keys):
            return Choice(function, on_decline, stands=_never)
        if (recheck := selection.recheck) is None:
            return Choice(function, on_decline)
        cpu = problem.cpu
        return Choice(
            function, on_decline, lambda given: recheck(self._problem_of_a_call(given, cpu))
        )

    def _after(self, chosen: Implementation, problem: Call, route: Route) -> Function:
        """What to call if the chosen implementation returns `NotImplemented`."""
        if chosen.backend == REFERENCE:  # such as an `__add__`, of which that is the result
            return _not_implemented
        if route.pin is not None:
            return functools.partial(_refuse, chosen.label(problem))
        return functools.partial(self._call_by, route._replace(declined=route.declined | {chosen}))

    def _keys(
        self, implementations: Iterable[Implementation], measured: Sequence[Measurement]
    ) -> Keys:
        selectors, also = list(self._owner.new.values()), NOTHING
        for each in implementations:
            selectors += [each.when] if each.prefer is None else [each.when, each.prefer]
            # Its `prepare` is told the ranks, and it may be set aside for some of them.
            if not each.any_size or each.is_installed:
                also = RANK
        return Keys(selectors, also, measured)

    def _function_of(self, implementation: Implementation, problem: Call) -> Function:
        """What `prepare` returns. That serves many calls, so `prepare` sees what they share."""
        inputs = [(x.name, x.kind, x.dtype_name, x.ndim) for x in problem.inputs]
        key = implementation, problem.cpu, *inputs
        if (function := self._prepared.get(key)) is not None:
            return function
        simple = [condition for condition in implementation.conditions if not condition.parts]
        fixed = _FixedParameters(pair for condition in simple for pair in condition.values)
        contiguous = any(part.reads == LAYOUT and part.operand is None for part in simple)
        hidden = self._owner.new.keys() - implementation.takes
        with building(implementation, problem, "prepare"):
            function = implementation.prepare(problem.of_any_size(fixed, contiguous))
            if not callable(function):
                raise TypeError(f"it returned {function!r}, not a function")
            self._prepared[key] = function = fitted(function, self._signature, hidden)
        return function

    def _problem_of_a_call(self, arguments: Arguments, cpu: Cpu) -> Call:
        return self.problem(self._flattened(arguments), cpu)

    def _flattened(self, arguments: Arguments) -> Arguments:
        """The arguments, with each of `*args` and `**kwargs` under a name of its own."""
        flat: Arguments = {}
        for name, argument in self._signature.parameters.items():
            value = arguments[name]
            if argument.kind is argument.VAR_POSITIONAL:
                flat |= {f"{name}[{place}]": item for place, item in enumerate(value)}
            elif argument.kind is argument.VAR_KEYWORD:
                flat |= {f"**{key}" if key in flat else key: value[key] for key in value}
            else:
                flat[name] = value
        return flat


class _FixedParameters(dict[str, object]):
    """The parameters that an implementation's `when` fixes. Reading any other is an error."""

    def __missing__(self, name: str) -> NoReturn:
        raise LookupError(
            f"{name} may differ from call to call, so read it in the function that prepare returns"
        )

    def get(self, name: str, default: object = None) -> object:
        return self[name]  # a default would be taken for the value


def _description(name: str, value: object) -> object:
    if isinstance(value, TensorInfo):
        return Argument(name, np.ndarray, value.shape, value.dtype, value.contiguous)
    return Argument.reading(name, value) or value


@unseen
def _timed(label: watching.Label, function: Function, /, *args: object, **kwargs: object) -> object:
    started, result = watching.clock(), None
    try:
        return (result := function(*args, **kwargs))
    finally:
        if result is not NotImplemented or label.backend == REFERENCE:  # a decline is no call
            watching.note(label, started)


def _is_beyond_keys(selector: Selector) -> bool:
    """Whether a selector reads what no key holds, and is not a predicate, which is asked anyway."""
    return any(
        part.reads & (SHAPE | PARAMETERS) and not part.reads >= STATE
        for part in selector.conditions
    )


def _never(arguments: Arguments) -> bool:
    return False


def _not_implemented(*args: object, **kwargs: object) -> object:
    return NotImplemented


def _refuse(label: str, /, *args: object, **kwargs: object) -> NoReturn:
    raise Declined(f"{label} returned NotImplemented, but it is pinned, so no other may run")
