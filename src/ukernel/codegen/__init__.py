"""The code generator: typed values that emit LLVM IR, control flow over them, and the JIT.

Start with `ir` (a function under construction) and `values` (`Vec`). `ukernel.vector` is the public
language that is built on this package.
"""

from ukernel.codegen import conversions  # noqa: F401 (importing it defines Vec.to)
