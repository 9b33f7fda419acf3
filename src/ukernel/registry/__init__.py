"""The table of rows, how it is filled, and how a row is chosen from it."""
