"""Backends that are loaded into this process, by the code that loads the installed ones."""

import sys
import types
from importlib.metadata import EntryPoint

import pytest

import ukernel as uk
from ukernel.registry import failures, plugins
from ukernel.registry.table import TABLE


@pytest.fixture
def installed(scratch_table, monkeypatch):
    """`installed(name, register)` loads a backend whose hook calls `register(registry)`."""
    uk.operators()
    known = plugins.discovered().plugins
    before = list(known)

    def install(name, register):
        module = types.ModuleType(f"{name}_backend")
        module.ukernel_register = uk.hookimpl(lambda registry: register(registry))
        monkeypatch.setitem(sys.modules, module.__name__, module)
        plugin = plugins.Plugin(EntryPoint(name, module.__name__, "ukernel"), "1.2")
        known.append(plugin)
        TABLE._left_out.append(plugin)
        uk.operators()

    yield install
    known[:] = before
    failures._set_aside.clear()
