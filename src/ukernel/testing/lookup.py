"""Finding an operator by name, its implementations, and the harness for its kind."""

import importlib
import sys

from ukernel.core.errors import ValidationError, summary, unknown
from ukernel.registry.implementations import Implementation
from ukernel.registry.policy import current_policy
from ukernel.registry.selectable import operators, waiting_implementations
from ukernel.runtime.dispatch.function import Dispatched
from ukernel.runtime.operator import Operator
from ukernel.testing.functions import FunctionHarness
from ukernel.testing.harness import Harness
from ukernel.testing.operators import OperatorHarness
from ukernel.testing.samples import AnyOperator


def find_operator(name: str) -> AnyOperator:
    """An operator by name, whose module is imported if need be. A fused one goes by its path."""
    if name not in operators():
        _import_the_definer_of(name)
    module, _, attribute = name.rpartition(".")
    found = operators().get(name) or getattr(sys.modules.get(module), attribute, None)
    if not isinstance(found, Operator | Dispatched):
        raise ValidationError(unknown("operator", name, operators()))
    return found


def import_for_waiting(backend: str | None = None) -> None:
    """Import the libraries to whose functions a backend, or any, has added anything by name."""
    for implementation in waiting_implementations():
        if backend in (None, implementation.backend):
            _import_the_definer_of(implementation.operator)


def _import_the_definer_of(name: str) -> None:
    """Import the module with the longest path that the name starts with, if there is one."""
    module = name
    while module := module.rpartition(".")[0]:
        try:
            importlib.import_module(module)
        except (Exception, SystemExit) as error:
            if isinstance(error, ModuleNotFoundError) and f"{module}.".startswith(f"{error.name}."):
                continue  # what is missing is this module, and not one that it imports
            raise ValidationError(f"cannot import {module}: {summary(error)}") from error
        return


def every_implementation(operator: AnyOperator) -> dict[str, Implementation]:
    """An operator's implementations by name, whatever the policy leaves out."""
    return {each.name: each for each in operator.implementations(current_policy().allowing_all())}


def harness_for(operator: AnyOperator, varies_defaults: bool = False) -> Harness:
    """The harness that checks and times this operator's implementations."""
    if isinstance(operator, Dispatched):
        return FunctionHarness(operator, varies_defaults)
    return OperatorHarness(operator)
