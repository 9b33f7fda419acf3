"""The loop compiler: a loop of a fused function, or a whole small function, as native code.

It is an abstract interpreter of the syntax tree, on the same table of steps as the tracer.

| Stage | Modules |
|---|---|
| Simpler syntax, and live variables | `simplifying`, `syntax` |
| Types, and how they meet | `values`, `joins` |
| Numbers, text and iterables | `scalars`, `python_calls`, `text`, `iterables` |
| Arrays | `arrays/` |
| Expressions, statements and calls | `expressions`, `statements`, `control`, `calls` |
| The function being written, the passes, and linking | `emitter`, `compiler` |
| Choosing and running the code | `sites`, `variants` |
| Entry and exit | `boundary/` |
"""

from ukernel.fusion.loops.sites import LoopSite, compiled_function, pinned_function, wake_loops
from ukernel.fusion.loops.variants import loop_implementations

__all__ = ["LoopSite", "compiled_function", "loop_implementations", "pinned_function", "wake_loops"]
