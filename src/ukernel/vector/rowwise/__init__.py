"""Row-wise kernels: from a body that reads like its formula, to code for every layout.

`rows` registers a body, which is written with `reductions`. `passes` works out the passes over a
row that it needs, and `order` fixes the order of their terms. `plans` and `strategies` choose how
to run those passes on a layout, along rows, across them, or for `short` ones.
"""
