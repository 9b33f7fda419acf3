"""Implementations of every fused function: a lookup table, or else one step after another."""

import functools
from collections.abc import Callable

from ukernel.backends.portable.tables import look_up
from ukernel.toolkit import ONE_BYTE_IN, WORTH_A_TABLE, Fused, chain_table, stepwise


def register(add: Callable[..., None]) -> None:
    tabulated = functools.partial(look_up, chain_table)
    add(Fused, "numpy_fused_lut", when=ONE_BYTE_IN, prefer=WORTH_A_TABLE, prepare=tabulated)
    add(Fused, "stepwise", prepare=stepwise)
