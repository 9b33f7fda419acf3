"""Implementations of every fused function: the steps' own vector bodies, joined into one loop."""

from collections.abc import Callable
from typing import Any

import ukernel as uk
from ukernel.backends.simd.activations import look_up
from ukernel.backends.simd.registration import add_plans, add_rows
from ukernel.toolkit import (
    ELEMENTWISE,
    HAS_BODIES,
    ONE_BYTE_IN,
    WORTH_A_TABLE,
    Fused,
    chain_formula,
    chain_plan,
    chain_table,
)
from ukernel.vector import BYTE_TABLES, HALF_ARITHMETIC, Formula, Lookup, Vec


def _look_up_a_mask(x: Vec, table: Callable[[Vec], Vec]) -> Vec:
    return table(x) != 0


def _tabulated(problem: Any) -> Formula:
    table = chain_table(problem)
    if table.dtype == bool:
        return Formula(_look_up_a_mask, table=Lookup(table.view("uint8")))
    return Formula(look_up, table=Lookup(table))


def register(registry: uk.Registry) -> None:
    add_rows(
        registry,
        Fused,
        "fused_lut",
        ONE_BYTE_IN,
        _tabulated,
        capabilities=[BYTE_TABLES],
        prefer=WORTH_A_TABLE,
    )
    add_rows(
        registry,
        Fused,
        "fused",
        ELEMENTWISE,
        chain_formula,
        capabilities=[BYTE_TABLES, HALF_ARITHMETIC],
        then=HAS_BODIES,
    )
    add_plans(registry, Fused, "fused_stages", ~ELEMENTWISE & HAS_BODIES, chain_plan)
