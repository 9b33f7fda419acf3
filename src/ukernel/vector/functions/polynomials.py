"""Evaluating polynomials in an order whose steps do not all wait for each other."""

from itertools import zip_longest

from ukernel.codegen.operations import fma
from ukernel.codegen.values import Operand, Vec, alike


def estrin(x: Vec, *coefficients: Operand) -> Vec:
    """c₀ + c₁·x + c₂·x² + …, by Estrin's scheme: terms are joined in pairs, and then those are.

    A long body runs at the speed of its longest chain of steps, which this shortens from n to
    log₂ n. It rounds more often than Horner's rule, so it is for terms that are small corrections.
    """
    _, *terms = alike(x, *coefficients)
    while len(terms) > 1:
        pairs = zip_longest(terms[::2], terms[1::2])
        terms = [even if odd is None else fma(odd, x, even) for even, odd in pairs]
        x = x * x
    return terms[0]


def odd_series(x: Vec, first: float, *others: float) -> Vec:
    """x + c₀·x³ + c₁·x⁵ + …"""
    z = x * x
    return fma(x * z, fma(z, estrin(z, *others), first), x)
