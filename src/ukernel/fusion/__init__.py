"""`uk.fuse`: running a NumPy function with its steps joined into loops, and its loops compiled."""
