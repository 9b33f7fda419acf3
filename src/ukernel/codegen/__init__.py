"""Typed values that write LLVM IR, the loops built from them, and their compilation."""

from ukernel.codegen import conversions  # noqa: F401 (it completes Vec)
