"""Polynomials with integer coefficients, and intervals: what `Ranges` computes with."""

import math
from collections.abc import Mapping
from typing import NamedTuple, TypeAlias

#: The numbers of the unknowns that are multiplied, in order. The constant term has none.
Monomial: TypeAlias = tuple[int, ...]
#: Each monomial's coefficient, which is never 0.
Polynomial: TypeAlias = Mapping[Monomial, int]
Terms: TypeAlias = tuple[tuple[Monomial, int], ...]


class Interval(NamedTuple):
    """The integers from `low` to `high`. An end is an int, or an infinite float."""

    low: float = -math.inf
    high: float = math.inf

    def within(self, other: "Interval") -> "Interval":
        """The intersection."""
        return Interval(max(self.low, other.low), min(self.high, other.high))

    def plus(self, other: "Interval") -> "Interval":
        """What a sum can be."""
        return Interval(_sum(self.low, other.low), _sum(self.high, other.high))

    def times(self, other: "Interval") -> "Interval":
        """What a product can be."""
        if self.low >= 0 and other.low >= 0:  # as for nearly all sizes
            return Interval(_product(self.low, other.low), _product(self.high, other.high))
        ends = [_product(a, b) for a in self for b in other]
        return Interval(min(ends), max(ends))

    def scaled(self, factor: int, offset: int = 0) -> "Interval":
        """What factor·x + offset can be. The factor is not 0."""
        low, high = self if factor > 0 else (self.high, self.low)
        return Interval(
            -math.inf if type(low) is float else low * factor + offset,
            math.inf if type(high) is float else high * factor + offset,
        )

    def over(self, positive: "Interval") -> "Interval":
        """What a floor division by a positive number can be."""
        ends = [floor_quotient(a, b) for a in self for b in positive]
        return Interval(min(ends), max(ends))


def exactly(value: int) -> Interval:
    """The interval of one integer."""
    return Interval(value, value)


def constant(value: int) -> Polynomial:
    """The polynomial with no unknown."""
    return {(): value} if value else {}


def unknown(number: int) -> Polynomial:
    """The polynomial that is one unknown."""
    return {(number,): 1}


def added(p: Polynomial, q: Polynomial, factor: int = 1) -> Polynomial:
    """p + factor·q."""
    total = dict(p)
    for monomial, coefficient in q.items():
        total[monomial] = total.get(monomial, 0) + factor * coefficient
        if not total[monomial]:
            del total[monomial]
    return total


def multiplied(p: Polynomial, q: Polynomial) -> Polynomial:
    """p·q."""
    total: dict[Monomial, int] = {}
    for left, a in p.items():
        for right, b in q.items():
            monomial = tuple(sorted(left + right))
            total[monomial] = total.get(monomial, 0) + a * b
    return {monomial: coefficient for monomial, coefficient in total.items() if coefficient}


def divided(p: Polynomial, positive: Polynomial) -> Polynomial | None:
    """p // positive, if that is one term which divides each of p's, but perhaps its constant."""
    if len(positive) != 1:
        return None
    ((divisor, scale),) = positive.items()
    quotient = {}
    for monomial, coefficient in p.items():
        rest = without(monomial, divisor)
        if rest is None or (monomial and coefficient % scale):
            return None
        quotient[rest] = coefficient // scale
    return {monomial: coefficient for monomial, coefficient in quotient.items() if coefficient}


def without(monomial: Monomial, divisor: Monomial) -> Monomial | None:
    """monomial / divisor, if that is a monomial."""
    rest = list(monomial)
    for number in divisor:
        if number not in rest:
            return None
        rest.remove(number)
    return tuple(rest)


def normal_form(p: Polynomial) -> tuple[Terms, int, int]:
    """(terms, scale, offset), where p = scale·terms + offset, and p is not a constant.

    Polynomials that differ only in scale and offset have the same terms.
    """
    terms = sorted(term for term in p.items() if term[0])
    scale = math.gcd(*(coefficient for _, coefficient in terms))
    if terms[0][1] < 0:
        scale = -scale
    reduced = tuple([(monomial, coefficient // scale) for monomial, coefficient in terms])
    return reduced, scale, p.get((), 0)


# An int may be too large for a float, so it must never meet an infinity in arithmetic.


def _sum(a: float, b: float) -> float:
    if type(a) is float:
        return a
    return b if type(b) is float else a + b


def _product(a: float, b: float) -> float:
    if a == 0 or b == 0:
        return 0
    if type(a) is float or type(b) is float:
        return math.inf if (a > 0) == (b > 0) else -math.inf
    return a * b


def floor_quotient(a: float, positive: float) -> float:
    """a // positive, for the ends of intervals."""
    if type(a) is float:
        return a
    if type(positive) is float:
        return 0 if a >= 0 else -1
    return a // positive
