"""Detecting this machine: its CPU's features, its name and its cores."""
