import pytest

from ukernel.fusion.operators import Fused
from ukernel.registry import selectable
from ukernel.registry.table import TABLE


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
