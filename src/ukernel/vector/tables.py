"""Lookup tables, shared between the kernels that need the same one."""

import weakref
from collections.abc import Callable, Hashable

import numpy as np

from ukernel.core.dtypes import Array
from ukernel.process import float_mode
from ukernel.process.lock import BUILD_LOCK

_tables: "weakref.WeakValueDictionary[Hashable, Array]" = weakref.WeakValueDictionary()


def shared_table(key: Hashable, build: Callable[[], Array]) -> Array:
    """The read-only table for `key`. It is built once, and freed with its last user."""
    with BUILD_LOCK:
        table = _tables.get(key)
        if table is None:
            with np.errstate(all="ignore"), float_mode.standard():
                table = _tables[key] = np.array(build(), order="C")
            table.flags.writeable = False
        return table
