"""Reading what callers pass: Python numbers, labelled arrays and a dispatched call's arguments."""
