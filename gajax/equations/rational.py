"""Ratios of polynomials in s, or in 1/z, whose coefficients are expressions."""

from collections.abc import Mapping
from functools import reduce
from itertools import zip_longest
from typing import NamedTuple

from gajax.equations.algebra import add_nodes, divide_nodes, multiply_nodes
from gajax.equations.expression import Call, Node

Polynomial = tuple[Node, ...]  # Coefficients in ascending order of degree.
VARIABLE: Polynomial = (0.0, 1.0)
# Expanded, a product of n factors has 2^n terms.
MAX_FACTORS = 10


class Rational(NamedTuple):
    """A gain times powers of polynomials, stored in factored form so that equal factors cancel."""

    gain: Node
    powers: Mapping[Polynomial, int] = {}

    def multiply_by(self, other: Rational) -> Rational:
        powers = dict(self.powers)
        for factor, power in other.powers.items():
            powers[factor] = powers.get(factor, 0) + power
        return Rational(
            multiply_nodes(self.gain, other.gain), {f: n for f, n in powers.items() if n}
        )

    def raise_to_power(self, power: int) -> Rational:
        gain = self.gain
        if abs(power) != 1 and gain != 1:
            gain = Call("^", (gain, float(abs(power))))
        powers = {
            factor: factor_power * power for factor, factor_power in self.powers.items() if power
        }
        return Rational(divide_nodes(1.0, gain) if power < 0 else gain, powers)

    def add_rational(self, other: Rational) -> Rational:
        common_factor = find_common_factor([self, other])
        polynomials = (
            rational.multiply_by(common_factor.raise_to_power(-1)).to_polynomial()
            for rational in (self, other)
        )
        terms = [add_nodes(pair) for pair in zip_longest(*polynomials, fillvalue=0.0)]
        while len(terms) > 1 and terms[-1] == 0:
            terms.pop()
        return common_factor.multiply_by(
            Rational(1.0, {tuple(terms): 1}) if terms[1:] else Rational(terms[0])
        )

    def to_polynomial(self) -> Polynomial:
        """Return the expanded polynomial. No power may be negative."""
        factors = [f for f, power in self.powers.items() if f != VARIABLE for _ in range(power)]
        if len(factors) > MAX_FACTORS:
            raise ValueError(
                f"A transfer function may have at most {MAX_FACTORS} factors, but this one has "
                f"{len(factors)}. Write it as a ratio of two polynomials, or approximate the lags "
                "by a dead time."
            )
        shift: Polynomial = (0.0,) * self.powers.get(VARIABLE, 0)
        return shift + reduce(_multiply_polynomials, [(self.gain,), *factors])


def find_common_factor(rationals: list[Rational]) -> Rational:
    """Return each factor at its minimum power. Dividing `rationals` by it gives polynomials."""
    factors = dict.fromkeys(factor for rational in rationals for factor in rational.powers)
    min_powers = {
        factor: min(rational.powers.get(factor, 0) for rational in rationals) for factor in factors
    }
    return Rational(1.0, {factor: power for factor, power in min_powers.items() if power})


def _multiply_polynomials(left: Polynomial, right: Polynomial) -> Polynomial:
    terms: list[list[Node]] = [[] for _ in range(len(left) + len(right) - 1)]
    for i, left_coefficient in enumerate(left):
        for j, right_coefficient in enumerate(right if left_coefficient != 0 else ()):
            terms[i + j].append(multiply_nodes(left_coefficient, right_coefficient))
    return tuple(map(add_nodes, terms))
