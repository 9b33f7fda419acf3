"""Replaying a recorded run in machine code: the fast path, the tape's interpreter and the pool."""
