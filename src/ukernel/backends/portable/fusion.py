"""Rows for every fused operator: a table, or else its steps one by one."""

import functools
from collections.abc import Callable
from typing import Any

from ukernel.backends.portable.tables import look_up
from ukernel.ops.chain import ONE_BYTE_IN
from ukernel.ops.fusion import Fused
from ukernel.selectors import always


def _stepwise(problem: Any) -> Any:
    return problem.windowed(lambda _: None)


def register(add: Callable[..., None]) -> None:
    chain_table = functools.partial(look_up, lambda problem: problem.table())
    add(Fused, "numpy_fused_lut", when=ONE_BYTE_IN, prepare=chain_table)
    add(Fused, "stepwise", when=always(), prepare=_stepwise, any_size=False)
