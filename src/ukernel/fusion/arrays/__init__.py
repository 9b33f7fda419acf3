"""The tracer, which defers a function's steps on large arrays, and computes them as graphs."""
