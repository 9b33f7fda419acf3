"""The fused functions through which the kit tests an implementation that serves all of them.

`fusion/` provides them, and is looked up by name, so that the kit stands without it.
"""

from typing import Protocol, cast

from ukernel.process.lock import imported
from ukernel.registry.cases import Case
from ukernel.registry.implementations import Implementation, Named
from ukernel.testing.samples import AnyOperator


class SampleChains(Protocol):
    """Sample fused functions, and their cases."""

    #: What holds the implementations that every fused function shares.
    Fused: Named

    def sample_for(self, implementation: Implementation) -> tuple[AnyOperator, list[Case]]:
        """The first sample that the implementation takes on some machine, and its cases."""

    def samples_for(self, operator: AnyOperator) -> list[Case] | None:
        """The cases of a sample, or `None` for any other operator."""


def sample_chains() -> SampleChains:
    """The samples. This imports the fusion code."""
    return cast("SampleChains", imported("ukernel.fusion.samples"))
