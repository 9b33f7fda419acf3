"""One module per suite. Its `run(wanted)` yields tables of the cases whose label is wanted."""
