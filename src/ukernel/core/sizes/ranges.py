"""What is known of open sizes, from which comparisons are proved. It may fail, but never guesses.

A node is rewritten as a polynomial. Its unknowns are the tape's variables, and the operations that
a polynomial cannot express, such as a minimum or a quotient. A fact is an interval for a
polynomial. A condition is a number like any other, and is proved when its interval is 0 or 1 alone.
"""

import math
from collections.abc import Sequence
from typing import TypeAlias

from ukernel.core.sizes import polynomials
from ukernel.core.sizes.nodes import Op, Operand, SizeNode, operands_first
from ukernel.core.sizes.polynomials import (
    Interval,
    Monomial,
    Polynomial,
    Terms,
    added,
    constant,
    exactly,
    floor_quotient,
    normal_form,
    unknown,
)

_Definition: TypeAlias = tuple[Op, tuple[Terms, ...]]

# A longer product is an unknown of its own. Otherwise each axis could double the number of terms.
_MAX_TERMS = 16
_ANY = Interval()


class _Unknowns:
    """The operations that stand as unknowns. What is noted here holds on every side of a branch.

    Their numbers are negative, since a variable's is its node's.
    """

    def __init__(self) -> None:
        self.numbers: dict[_Definition, int] = {}
        self.definitions: dict[int, tuple[Op, Sequence[Polynomial]]] = {}
        #: Facts that follow from the definitions, such as min(a, b) - a <= 0.
        self.identities: dict[Terms, Interval] = {}

    def number(self, op: Op, operands: Sequence[Polynomial]) -> int:
        key = op, tuple([tuple(sorted(p.items())) for p in operands])
        if key not in self.numbers:
            number = self.numbers[key] = -1 - len(self.numbers)
            self.definitions[number] = op, operands
            self._note_identities(unknown(number), op, operands)
        return self.numbers[key]

    def _note_identities(self, result: Polynomial, op: Op, operands: Sequence[Polynomial]) -> None:
        if op in (Op.MIN, Op.MAX):
            gap = Interval(high=0) if op is Op.MIN else Interval(low=0)
            for operand in filter(any, operands):
                _narrow(self.identities, added(result, operand, -1), gap)
        elif op is Op.DIVIDE and (divisor := _positive_constant(operands[1])):
            remainder = added(operands[0], result, -divisor)
            _narrow(self.identities, remainder, Interval(0, divisor - 1))


class Ranges:
    """The facts that hold at one point of a trace."""

    def __init__(self) -> None:
        self._unknowns = _Unknowns()
        self._facts: dict[Terms, Interval] = {}
        #: For a variable, an earlier one that it is known to equal.
        self._aliases: dict[int, int] = {}
        # These two follow from the facts, and are forgotten when there is a new one.
        self._polynomials: dict[int, Polynomial] = {}
        self._intervals: dict[Monomial, Interval] = {}

    def copy(self) -> "Ranges":
        """The same facts, to which a side of a branch can add its own."""
        other = Ranges()
        other._unknowns = self._unknowns
        other._facts, other._aliases = dict(self._facts), dict(self._aliases)
        other._polynomials, other._intervals = dict(self._polynomials), dict(self._intervals)
        return other

    def interval(self, value: Operand) -> Interval:
        """The values that a node can have, and perhaps more."""
        return self._interval(self._polynomial(value))

    def expanded(self, value: Operand) -> tuple[Polynomial, dict[int, SizeNode]]:
        """A node as a polynomial, and for each of its unknowns a node that has that value."""
        polynomial, seen = self._polynomial(value), set[int]()
        nodes: dict[int, SizeNode] = {}
        for node in operands_first(value, seen.__contains__) if isinstance(value, SizeNode) else ():
            seen.add(node.number)
            match list(self._polynomial(node).items()):
                case [((number,), 1)]:
                    nodes.setdefault(number, node)
        return polynomial, {number: nodes[number] for term in polynomial for number in term}

    def declare(self, variable: SizeNode, low: int) -> None:
        """Note the least value of a new variable, on which nothing that is known can depend."""
        self._facts[(((variable.number,), 1),)] = Interval(low=low)

    def assume(self, condition: Operand, holds: bool) -> None:
        """Note the truth of a condition, and what follows from it."""
        if not isinstance(condition, SizeNode):
            return
        truth, op, (a, b) = self._polynomial(condition), condition.op, condition.operands
        if not any(truth):
            return
        if op is Op.SUBTRACT:  # 1 - b, a negation
            self.assume(b, not holds)
        elif op is (Op.MIN if holds else Op.MAX):  # both are true, or both are false
            self.assume(a, holds)
            self.assume(b, holds)
        elif op in (Op.MIN, Op.MAX):  # one of them is, so the other matters if one is known
            for one, other in (a, b), (b, a):
                if self.interval(one) == exactly(not holds):
                    self.assume(other, holds)
        else:
            difference = added(self._polynomial(a), self._polynomial(b), -1)
            if op is Op.LESS:
                self._bound(difference, Interval(high=-1) if holds else Interval(low=0))
            elif holds:
                self._equate(difference)
            else:
                low, high = self._interval(difference)
                self._bound(difference, Interval(low or 1, high or -1))
        self._bound(truth, exactly(int(holds)))
        self._polynomials, self._intervals = {}, {}

    def _equate(self, difference: Polynomial) -> None:
        self._bound(difference, exactly(0))
        terms, _, offset = normal_form(difference)
        match terms:
            case ((earlier,), 1), ((later,), -1) if earlier >= 0 and offset == 0:
                self._aliases[later] = earlier
                self._bound(unknown(earlier), self._interval_of_unknown(later))

    def _bound(self, p: Polynomial, interval: Interval) -> None:
        """Note a fact, and pass it on to the unknowns where that is simple."""
        if not any(p):
            return
        terms, (low, high) = _narrow(self._facts, p, interval)
        match terms:
            case (((number,), 1),) if number < 0:
                self._bound_operands(number, Interval(low, high))
            case (((_,), 1),):
                pass
            case _ if high < math.inf and self._are_all_growing(terms):
                for monomial, coefficient in terms:
                    for number in monomial:
                        rest = polynomials.without(monomial, (number,)) or ()
                        if (factor := self._interval_of_monomial(rest).low) > 0:
                            limit = high // (coefficient * factor)
                            self._bound(unknown(number), Interval(high=limit))

    def _are_all_growing(self, terms: Terms) -> bool:
        return all(coefficient > 0 and self._is_natural(m) for m, coefficient in terms)

    def _is_natural(self, monomial: Monomial) -> bool:
        return all(self._interval_of_unknown(number).low >= 0 for number in monomial)

    def _bound_operands(self, number: int, interval: Interval) -> None:
        op, operands = self._unknowns.definitions[number]
        if op is Op.DIVIDE and (divisor := _positive_constant(operands[1])):
            self._bound(operands[0], interval.scaled(divisor).plus(Interval(0, divisor - 1)))
        elif op in (Op.MIN, Op.MAX):
            each = Interval(low=interval.low) if op is Op.MIN else Interval(high=interval.high)
            if each != _ANY:
                for operand in operands:
                    self._bound(operand, each)

    def _polynomial(self, value: Operand) -> Polynomial:
        if not isinstance(value, SizeNode):
            return constant(value)
        if value.number not in self._polynomials:
            for node in operands_first(value, self._polynomials.__contains__):
                self._polynomials[node.number] = self._rewritten(node)
        return self._polynomials[value.number]

    def _rewritten(self, node: SizeNode) -> Polynomial:
        if node.op is None or node.op is Op.LAZY_SELECT:
            number = node.number
            while number in self._aliases:
                number = self._aliases[number]
            return self._unknown_or_constant(number)
        operands = [self._polynomial(operand) for operand in node.operands]
        if (simple := self._simplified(node.op, operands)) is not None:
            return simple
        if node.op in (Op.LESS, Op.EQUAL):
            difference = added(operands[0], operands[1], -1)
            is_reversed = node.op is Op.EQUAL and normal_form(difference)[1] < 0
            operands = [added({}, difference, -1 if is_reversed else 1)]
        return self._unknown_or_constant(self._unknowns.number(node.op, operands))

    def _unknown_or_constant(self, number: int) -> Polynomial:
        low, high = self._interval_of_unknown(number)
        return constant(int(low)) if low == high else unknown(number)

    def _simplified(self, op: Op, operands: Sequence[Polynomial]) -> Polynomial | None:
        """An operation as a polynomial in its operands' unknowns, if it is one."""
        if op is Op.SELECT:
            condition, if_true, if_false = operands
            if any(condition) and if_true != if_false:
                return None
            return if_true if condition else if_false
        p, q = operands
        if op in (Op.ADD, Op.SUBTRACT):
            return added(p, q, 1 if op is Op.ADD else -1)
        if op is Op.MULTIPLY:
            is_short = min(len(p), len(q)) <= 1 or len(p) * len(q) <= _MAX_TERMS
            return polynomials.multiplied(p, q) if is_short else None
        if op is Op.DIVIDE:
            if self._interval(q).low <= 0:
                return None
            return constant(1) if p == q else polynomials.divided(p, q)
        difference = added(p, q, -1)
        low, high = self._interval(difference)
        if op is Op.LESS:
            is_decided = high < 0 or low >= 0
            return constant(int(high < 0)) if is_decided else None
        if op is Op.EQUAL:
            if low == high or low > 0 or high < 0:
                return constant(int(low == high == 0))
            _, scale, offset = normal_form(difference)
            return constant(0) if offset % scale else None
        smaller, larger = (p, q) if high <= 0 else (q, p)
        if high <= 0 or low >= 0:
            return smaller if op is Op.MIN else larger
        return None

    def _interval(self, p: Polynomial) -> Interval:
        if not any(p):
            return exactly(p.get((), 0))
        found = self._termwise(p)
        if len(p) - (() in p) == 1:  # the facts about a single term are in its own interval
            return found
        if any(len(monomial) > 1 for monomial in p):
            low = self._termwise(self._reduced(p)).low
            high = -self._termwise(self._reduced(added({}, p, -1))).low
            found = found.within(Interval(low, high))
        terms, scale, offset = normal_form(p)
        for table in self._facts, self._unknowns.identities:
            if terms in table:
                found = found.within(table[terms].scaled(scale, offset))
        return found

    def _reduced(self, p: Polynomial) -> Polynomial:
        """One that is no greater, where terms are set off against their multiples.

        That shows that m·n - n >= 0 if m >= 1.
        """
        terms = dict(p)
        for negative in [m for m, coefficient in p.items() if m and coefficient < 0]:
            for positive in [m for m in terms if len(m) > len(negative) and terms[m] > 0]:
                rest = polynomials.without(positive, negative) if terms[negative] < 0 else None
                if rest is not None and self._is_natural(positive):
                    factor = int(self._interval_of_monomial(rest).low)
                    terms[negative] += terms.pop(positive) * factor
        return terms

    def _termwise(self, p: Polynomial) -> Interval:
        total = exactly(p.get((), 0))
        for monomial, coefficient in p.items():
            if monomial and coefficient:
                total = total.plus(self._interval_of_monomial(monomial).scaled(coefficient))
        return total

    def _interval_of_monomial(self, monomial: Monomial) -> Interval:
        if (found := self._intervals.get(monomial)) is not None:
            return found
        if len(monomial) > 1:  # a stride's factors are those of the next stride, and one more
            first, rest = (self._interval_of_monomial(x) for x in (monomial[:1], monomial[1:]))
            found = first.times(rest)
        elif monomial and monomial[0] < 0:
            found = self._by_definition(*self._unknowns.definitions[monomial[0]])
        else:
            found = _ANY if monomial else exactly(1)
        if (fact := self._facts.get(((monomial, 1),))) is not None:
            found = found.within(fact)
        self._intervals[monomial] = found
        return found

    def _interval_of_unknown(self, number: int) -> Interval:
        return self._interval_of_monomial((number,))

    def _by_definition(self, op: Op, operands: Sequence[Polynomial]) -> Interval:
        if op in (Op.LESS, Op.EQUAL):
            return Interval(0, 1)
        a, b = map(self._interval, operands[-2:])
        if op is Op.MULTIPLY:
            return a.times(b)
        if op is Op.DIVIDE:
            return a.over(b) if b.low > 0 else _ANY
        if op is Op.SELECT:
            return Interval(min(a.low, b.low), max(a.high, b.high))
        if op is Op.MIN:
            return Interval(min(a.low, b.low), min(a.high, b.high))
        is_absolute_value = not added(operands[0], operands[1])
        return Interval(max(a.low, b.low, 0 if is_absolute_value else a.low), max(a.high, b.high))


def _narrow(
    facts: dict[Terms, Interval], p: Polynomial, interval: Interval
) -> tuple[Terms, Interval]:
    """Add to a table that p is within the interval. Returns the entry."""
    terms, scale, offset = normal_form(p)
    low, high = interval.scaled(1, -offset).scaled(1 if scale > 0 else -1)
    low, high = -floor_quotient(-low, abs(scale)), floor_quotient(high, abs(scale))
    facts[terms] = facts.get(terms, _ANY).within(Interval(low, high))
    return terms, facts[terms]


def _positive_constant(p: Polynomial) -> int:
    """Its value if it is one, and else 0."""
    return 0 if any(p) else max(p.get((), 0), 0)
