"""Lookup tables, shared between the kernels that need the same one."""

from ukernel.ops.tables import shared_table

__all__ = ["shared_table"]
