"""From a graph to code that runs: its stages, their loops, and the operator that selects them."""
