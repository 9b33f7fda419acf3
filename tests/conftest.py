import pytest

from ukernel.registry.table import TABLE
from ukernel.runtime import define


@pytest.fixture
def scratch_table():
    """Forgets the rows and operators that a test registers."""
    TABLE.load()
    rows, catalogue = set(TABLE._rows.values()), dict(define._catalogue)
    yield
    TABLE.discard(lambda row: row not in rows)
    define._catalogue.clear()
    define._catalogue.update(catalogue)
