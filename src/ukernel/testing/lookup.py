"""Finding an operator by name, and the harness for its kind."""

import importlib
import sys

from ukernel.core.errors import ValidationError, summary, unknown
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
    """Import the libraries to whose functions a backend, or any, has added rows by name."""
    for implementation in waiting_implementations():
        if backend in (None, implementation.backend):
            _import_the_definer_of(implementation.operator)


def _import_the_definer_of(name: str) -> None:
    """The longest path of a module that starts the name, if there is one."""
    module = name
    while module := module.rpartition(".")[0]:
        try:
            importlib.import_module(module)
        except (Exception, SystemExit) as error:
            if isinstance(error, ModuleNotFoundError) and f"{module}.".startswith(f"{error.name}."):
                continue
            raise ValidationError(f"cannot import {module}: {summary(error)}") from error
        return


def harness_for(operator: AnyOperator) -> Harness:
    """What checks and times this operator's rows."""
    if isinstance(operator, Dispatched):
        return FunctionHarness(operator)
    return OperatorHarness(operator)
