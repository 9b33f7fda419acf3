"""The lifecycle: operators, configured kernels, and how a kernel runs."""
