"""Plain values that describe a problem. Nothing here selects, compiles or runs."""
