"""Predicates on a problem. They combine with `&`, `|` and `~`, and say why they fail."""

from ukernel.selectors.base import Selector, predicate
from ukernel.selectors.predicates import (
    always,
    contiguous,
    cpu,
    dtype,
    importable,
    param,
    quantized,
    size,
)

__all__ = [
    "Selector",
    "always",
    "contiguous",
    "cpu",
    "dtype",
    "importable",
    "param",
    "predicate",
    "quantized",
    "size",
]
