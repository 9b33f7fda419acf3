"""Registering an elementwise vector body, as one implementation for each target."""

import functools
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping
from dataclasses import dataclass
from numbers import Real
from typing import Any, TypeVar, Unpack

import numpy as np

from ukernel.codegen.elementwise import Body
from ukernel.codegen.jit import Program, obstacle
from ukernel.codegen.targets import HALF_ARITHMETIC, TARGETS, Target
from ukernel.core.dtypes import FLOATS, INTEGERS, short_name
from ukernel.core.errors import RegistrationError, ValidationError
from ukernel.core.problem import Problem
from ukernel.interop.numbers import data_beside
from ukernel.registry.implementations import ImplementationOptions, Named, Registry
from ukernel.registry.table import TABLE
from ukernel.runtime.prepared import NativeLoop
from ukernel.selectors import Selector, cpu, dtype, quantized
from ukernel.selectors.base import HOST
from ukernel.vector.formula import Compiled, Formula

_Body = TypeVar("_Body", bound=Body)


@dataclass(frozen=True)
class VectorKernel:
    """The `prepare` of an elementwise implementation that is generated from a formula."""

    target: Target
    formula: Callable[[Any], Formula]

    def __call__(self, problem: Problem) -> NativeLoop:
        return self._compiled(problem).loop()

    def body_to_inline(self, problem: Problem) -> Formula:
        """The formula, for another kernel to inline."""
        return self.formula(problem)

    def programs(self, problem: Problem) -> list[Program]:
        """The code for a problem, whether or not this CPU can run it."""
        return [self._compiled(problem).program]

    def _compiled(self, problem: Problem) -> Compiled:
        inputs = [info.dtype_name for info in problem.inputs]
        outputs = [info.dtype_name for info in problem.outputs]
        return Compiled(self.target, self.formula(problem), inputs, outputs)


def targets(capabilities: Collection[str] = ()) -> Iterator[tuple[Target, Selector]]:
    """The targets that a kernel should be built for, best first, with their selectors."""
    for target in TARGETS:
        if target.capabilities.issubset(capabilities):
            yield target, _can_run(target)


@functools.cache
def _can_run(target: Target) -> Selector:
    compiler = Selector(
        "llvmlite", lambda _: not obstacle(), lambda _: obstacle() or "llvmlite works here", HOST
    )
    return cpu(*target.features, arch=target.arch) & compiler


def for_each_target(
    registry: Registry,
    capabilities: Collection[str],
    add: Callable[[Registry, Target, Selector], None],
) -> None:
    """Call `add(registry, target, its selector)` for each of the `targets`.

    A `Rows` puts that off until it is added to a real registry, since plugins may add targets.
    """
    if isinstance(registry, Rows):
        registry.defer(lambda real: for_each_target(real, capabilities, add))
        return
    for target, can_run in targets(capabilities):
        add(registry, target, can_run)


def reusable(options: Mapping[str, object]) -> dict[str, Any]:
    """Options for several implementations. The first would use up a generator, such as of cases."""
    return {name: tuple(x) if isinstance(x, Iterator) else x for name, x in options.items()}


def add_rows(
    registry: Registry,
    operator: Named,
    name: str,
    when: Selector,
    formula: Callable[[Any], Formula],
    *,
    capabilities: Collection[str] = (),
    then: Selector | None = None,
    any_size: bool = False,
    **options: Unpack[ImplementationOptions],
) -> None:
    """Add the implementation `<target>_<name>` for each target.

    `formula(problem)` says what it computes. `then` is a further condition, which is tested only
    once the CPU is known to suit. `any_size` says that the formula does not depend on the problem's
    sizes, so that one-shot calls can share it. The other options are those of `registry.add`.
    """
    shared = reusable(options)

    def add(registry: Registry, target: Target, can_run: Selector) -> None:
        registry.add(
            operator,
            f"{target.name}_{name}",
            when=when & can_run if then is None else when & can_run & then,
            prepare=VectorKernel(target, formula),
            any_size=any_size,
            **shared,
        )

    for_each_target(registry, capabilities, add)


def body(
    operator: Any,
    *dtypes: str,
    when: Selector | None = None,
    registry: Registry | None = None,
    name: str | None = None,
    arguments: Callable[[Problem], Mapping[str, object]] | None = None,
    kind: type[Formula] = Formula,
    **options: Any,
) -> Callable[[_Body], _Body]:
    """Implement an elementwise operator on every target, with the decorated function of vectors.

    It takes the inputs, then the parameters by name. Numbers arrive as vectors of the inputs'
    dtype, and strings as they are; or `arguments(problem)` gives them, as for a `Formula` of
    this `kind`. The implementations have the function's name, or `name`. A backend passes its
    `registry`. `options` go to `add_rows`.
    """
    if not getattr(operator, "elementwise", False):
        raise RegistrationError(f"a vector body needs an elementwise operator; given {operator!r}")
    if not dtypes or not set(dtypes) <= {*FLOATS, *INTEGERS}:
        raise RegistrationError(f"wanted the names of float or integer dtypes; given {dtypes}")
    options = reusable(options)

    def decorate(function: _Body) -> _Body:
        def formula(problem: Problem) -> Formula:
            return kind(function, **(arguments or _arguments)(problem))

        for each in dtypes:
            suits = plain(each) if arguments else plain(each) & _PARAMETERS_FIT
            add_rows(
                registry or TABLE.local,
                operator,
                f"{short_name(each)}_{name or function.__name__}",
                suits if when is None else suits & when,
                formula,
                capabilities=[HALF_ARITHMETIC] if each == "float16" else [],
                any_size=True,
                **options,
            )
        return function

    return decorate


class Rows(Registry):
    """A `registry=` for decorators that run on import, before a backend's hook has the real one."""

    def __init__(self) -> None:
        self._deferred: list[Callable[[Registry], object]] = []

    def add(self, *arguments: Any, **options: Any) -> None:
        """Keep an implementation for `add_to`."""
        self.defer(lambda registry: registry.add(*arguments, **options))

    def defer(self, register: Callable[[Registry], object]) -> None:
        """Keep a function for `add_to` to call with the real registry."""
        self._deferred.append(register)

    def add_to(self, registry: Registry) -> None:
        """Add all that was kept, for the targets that exist by now."""
        for register in self._deferred:
            register(registry)


@functools.cache
def plain(name: str) -> Selector:
    """A selector for inputs of this dtype that are not quantized."""
    return dtype(name) & ~quantized() if name in INTEGERS else dtype(name)


def _arguments(problem: Problem) -> dict[str, object]:
    return {name: _argument(value, problem) for name, value in problem.params.items()}


def _argument(value: object, problem: Problem) -> object:
    """A number as run-time data of the first operand's dtype. Anything else stays as it is."""
    if not isinstance(value, Real) or isinstance(value, bool):
        return value
    return data_beside(problem.operands[0], value.item() if hasattr(value, "item") else value)


def compilable(names: Collection[str] | None = None) -> Selector:
    """A selector for problems in which these parameters, or all, can be a body's arguments."""

    def found(problem: Problem) -> str:
        for name, value in problem.params.items():
            if (names is None or name in names) and not isinstance(value, Hashable | np.ndarray):
                return f"{name} is a {type(value).__name__}; pass a tuple or an array"
        return ""

    return Selector("parameters that can be compiled", lambda problem: not found(problem), found)


def _misfit(problem: Problem) -> str:
    """Why the inputs' dtype cannot hold one of the parameters; empty if it holds them all."""
    for name, value in problem.params.items():
        try:
            _argument(value, problem)
        except ValidationError as error:
            return f"for {name} {error}"
    return ""


_PARAMETERS_FIT = compilable() & Selector(
    "parameters that it holds", lambda problem: not _misfit(problem), _misfit
)
