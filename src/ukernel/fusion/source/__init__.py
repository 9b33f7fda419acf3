"""Finding a function's source, and rewriting it so that the tracer sees each of its operations."""
