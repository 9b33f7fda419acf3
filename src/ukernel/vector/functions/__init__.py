"""Transcendental functions on vectors of floats. 16-bit floats are computed in float32.

The polynomials are minimax fits, of the kind that `scripts/fit.py` makes. `scripts/sweep.py`
measures the results on every float32, and `scripts/hard_cases.py` in float64.
"""
