import pytest

from ukernel.fusion import signatures
from ukernel.fusion.arrays import costs


@pytest.fixture(scope="module", autouse=True)
def real_signatures():
    """Their code is built once and holds `costs.LARGE`, so it must not see a test's value."""
    signatures.signer()


@pytest.fixture
def tracing_all(monkeypatch):
    """A cost model under which every step is deferred and every graph launched, however small."""
    monkeypatch.setattr(costs, "LARGE", 1)
    monkeypatch.setattr(costs, "PER_GRAPH", -1e9)
    for name in ("PER_CALL", "PER_GUARD", "PER_HELPER", "PER_STEP"):
        monkeypatch.setattr(costs, name, 0)
