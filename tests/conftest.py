import os
import tempfile

import pytest

import ukernel as uk
from ukernel.fusion.operators import Fused
from ukernel.registry import profile, selectable
from ukernel.registry.table import TABLE

# Tests, and the Pythons that they start, must not meet the developer's own profile.
_EMPTY_FOLDER = tempfile.TemporaryDirectory()
os.environ["UKERNEL_PROFILE"] = os.path.join(_EMPTY_FOLDER.name, "profile.json")  # noqa: PTH118


def pytest_collection_modifyitems(items):
    """The quick set has time to put one width of vector through the kit. CI checks the other."""
    for item in items:
        is_avx2 = item.name.startswith("test_simd[") and "-avx2_" in item.name
        if is_avx2 and "avx512f" in uk.host_cpu().features:
            item.add_marker(pytest.mark.slow)


@pytest.fixture
def scratch_table():
    """Forgets the rows and operators that a test registers."""
    catalogue = selectable.operators()
    holders = [*catalogue.values(), Fused]
    rows = {row for holder in holders for row in holder.own_rows.values()}
    yield
    for holder in holders:
        TABLE.discard(holder, lambda row: row not in rows)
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
