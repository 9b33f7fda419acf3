"""Whether an optional package is there, found out without importing it."""

import functools
import importlib.util


@functools.cache
def is_installed(package: str) -> bool:
    """Whether `import package` would find something."""
    try:
        return importlib.util.find_spec(package) is not None
    except (ImportError, ValueError):
        return False
