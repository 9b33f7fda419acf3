"""`uk.fuse`: from a function of arrays to a chain of steps, and the ways in which a chain runs."""
