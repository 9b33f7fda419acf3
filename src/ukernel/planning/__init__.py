"""Tracing a plan into a tape: launches, recordings, packing strided data and dividing work."""
