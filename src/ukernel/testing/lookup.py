"""Finding an operator by name, and the harness for its kind."""

import sys

from ukernel.core.errors import ValidationError, unknown
from ukernel.registry.selectable import operators
from ukernel.runtime.dispatch import Dispatched
from ukernel.runtime.operator import Operator
from ukernel.runtime.samples import AnyOperator
from ukernel.testing.functions import FunctionHarness
from ukernel.testing.harness import Harness
from ukernel.testing.operators import OperatorHarness


def find_operator(name: str) -> AnyOperator:
    """An operator by name. A fused one goes by its path, in a module that has been imported."""
    module, _, attribute = name.rpartition(".")
    found = operators().get(name) or getattr(sys.modules.get(module), attribute, None)
    if not isinstance(found, Operator | Dispatched):
        raise ValidationError(unknown("operator", name, operators()))
    return found


def harness_for(operator: AnyOperator) -> Harness:
    """What checks and times this operator's rows."""
    if isinstance(operator, Dispatched):
        return FunctionHarness(operator)
    return OperatorHarness(operator)
