"""Typed values that write LLVM IR, the loops built from them, and their compilation."""
