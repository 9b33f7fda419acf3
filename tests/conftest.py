import os
import tempfile

import pytest

from ukernel.core.features import DEFINED
from ukernel.fusion.lowering.operators import Fused
from ukernel.host.detection import host_without
from ukernel.registry import selectable
from ukernel.registry.profile import current as profile
from ukernel.registry.table import TABLE
from ukernel.runtime.compiler import poisoned_workspaces

# Tests, and the Pythons that they start, must not meet the developer's own profile.
_EMPTY_FOLDER = tempfile.TemporaryDirectory()
os.environ["UKERNEL_PROFILE"] = os.path.join(_EMPTY_FOLDER.name, "profile.json")  # noqa: PTH118
# Nor their cache of code. The processes of one run share a new one.
os.environ["UKERNEL_CACHE"] = os.environ.setdefault(
    "UKERNEL_TEST_CACHE", _EMPTY_FOLDER.name + "/code"
)


@pytest.fixture(scope="session", autouse=True)
def stale_memory_is_nan():
    """So that a kernel which reads what it has not written gives a wrong result."""
    with poisoned_workspaces():
        yield


@pytest.fixture
def scratch_table():
    """Forgets the implementations and operators that a test registers."""
    catalogue = selectable.operators()
    holders = [*catalogue.values(), Fused]
    for holder in holders:
        TABLE.complete(holder)
    known = {each for holder in holders for each in holder.own_implementations.values()}
    by_name, backends, features = TABLE.by_name(), dict(TABLE._backends), dict(DEFINED)
    yield
    TABLE._by_name, TABLE._backends = by_name, backends
    if features != DEFINED:
        DEFINED.clear()
        DEFINED.update(features)
        host_without.cache_clear()
    for holder in holders:
        TABLE.discard(holder, lambda each: each not in known)
    selectable._catalogue.clear()
    selectable._catalogue.update(catalogue)


@pytest.fixture
def profile_file(tmp_path, monkeypatch):
    """The path of a profile for this test alone. It is read at the next selection."""
    path = tmp_path / "config" / "profile.json"
    monkeypatch.setenv("UKERNEL_PROFILE", str(path))
    profile.adopt(None)
    yield path
    profile.adopt(None)
