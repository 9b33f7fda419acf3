"""The built-in backends. They are entry points, like any other."""
