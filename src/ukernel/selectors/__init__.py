"""Predicates on a problem. They combine with `&`, `|` and `~`, and say why they fail."""

from ukernel.selectors.base import Selector, predicate
from ukernel.selectors.predicates import (
    always,
    array_type,
    contiguous,
    cpu,
    dtype,
    importable,
    ndim,
    param,
    quantized,
    size,
)

__all__ = [
    "Selector",
    "always",
    "array_type",
    "contiguous",
    "cpu",
    "dtype",
    "importable",
    "ndim",
    "param",
    "predicate",
    "quantized",
    "size",
]
