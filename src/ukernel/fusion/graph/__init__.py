"""The typed graph, and the table of steps that says what each of NumPy's calls means in it."""
