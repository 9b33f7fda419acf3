"""From the calls that a function makes, of NumPy and of operators, to the steps that they are."""
