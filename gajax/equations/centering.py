"""Rewrites an equation so that columns with a large offset are measured from their center.

In sin(w*x + p) on Julian dates, p is the phase millions of cycles before the data, and no step in w
is small enough to preserve it. Substituting x - center for x gives the same curves, and p becomes
the phase within the data. The same applies to the factor of an exponential or a power, to a
polynomial's lower coefficients, and to the weights of a sine and its cosine. Those parameters
absorb the shift.
"""

import math
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from gajax.equations.algebra import add_nodes, divide_nodes, multiply_nodes, negate_node
from gajax.equations.equation import Equation
from gajax.equations.expression import Call, Name, Node, find_names, get_signed_terms, walk_tree
from gajax.equations.polynomials import (
    NodeClassifier,
    Polynomial,
    collect_parameter_powers,
    contains_name,
    inline_helpers,
    multiply_factors,
    raise_to_power,
    replace_lines,
)
from gajax.equations.rewriting import replace_nodes

Formulas = Mapping[str, Node]  # New parameter values as expressions in the old ones.


class ParameterTransform(NamedTuple):
    """An invertible change of parameters."""

    inverse: Formulas  # Computes the original parameters from the transformed ones.
    forward: Formulas


class CenteredEquation(NamedTuple):
    """A rewritten equation, with one additional fixed parameter for each center."""

    equation: Equation
    transforms: tuple[ParameterTransform, ...]
    centers: Mapping[str, Node]  # The variable for each center parameter.
    scaled_parameters: frozenset[str]  # Parameters that are only multiplied by a positive factor.
    # Large-offset variables in an exponent or angle whose shift no parameter absorbs.
    uncentered_variables: tuple[Node, ...]


class CenteringSite(NamedTuple):
    """A polynomial with a fitted non-constant coefficient, and the operation that contains it."""

    parent: Call
    argument: Node
    polynomial: Polynomial


@lru_cache(maxsize=128)
def find_centering_sites(
    equation: Equation, fixed_names: frozenset[str]
) -> tuple[CenteringSite, ...]:
    """Return the subexpressions that a column with a large offset could make ill-conditioned."""
    return tuple(_iterate_sites(inline_helpers(equation), fixed_names))


def _iterate_sites(equation: Equation, fixed_names: frozenset[str]) -> Iterator[CenteringSite]:
    roles = NodeClassifier(equation, fixed_names)
    for node in dict.fromkeys(
        node for line in equation.lines for node in walk_tree(line.expression)
    ):
        if not isinstance(node, Call) or node.operation in "-*/":
            continue
        argument = node if node.operation == "+" else node.arguments[-(node.operation == "^")]
        base = node.arguments[0] if node.operation == "^" else 1.0
        if roles.is_column(base):
            argument, base = multiply_nodes(argument, Call("log", (base,))), 1.0
        for polynomial in roles.find_polynomials(argument) if roles.is_constant(base) else ():
            coefficient_names = {
                use.name for use in find_names(Call("+", (base, *polynomial.coefficients[1:])))
            }
            if coefficient_names - fixed_names and not _has_location_parameter(
                polynomial, argument
            ):
                yield CenteringSite(node, argument, polynomial)


def _has_location_parameter(polynomial: Polynomial, argument: Node) -> bool:
    """Return whether the variable is already measured from a parameter, as in x - b."""
    other_terms = {term for _, term in get_signed_terms(add_nodes(polynomial.remainder))}
    polynomial_terms = tuple(
        multiply_nodes(float(sign), term)
        for sign, term in get_signed_terms(argument)
        if term not in other_terms
    )
    for node in walk_tree(Call("+", polynomial_terms)):
        terms = get_signed_terms(node)
        if len(terms) == 2 and terms[0][0] != terms[1][0]:
            for (_, first_term), (_, second_term) in (terms, terms[::-1]):
                if first_term == polynomial.variable and isinstance(second_term, Name):
                    return True
    return False


@lru_cache(maxsize=128)
def center_equation(
    equation: Equation,
    fixed: frozenset[str],
    offset_variables: frozenset[Node],
    movable: frozenset[str],
    per_experiment: frozenset[str],
) -> CenteredEquation:
    """Center the `offset_variables` wherever `movable` parameters can absorb the shift."""
    rewriter = _Rewriter(inline_helpers(equation), movable, per_experiment)
    # Each transform changes at least one parameter.
    for _ in range(2 * len(equation.parameters) + 1):
        fixed_names = fixed.union(rewriter.centers.values())
        sites = [
            site
            for site in _iterate_sites(rewriter.equation, fixed_names)
            if site.polynomial.variable in offset_variables
        ]
        if not any(map(rewriter.center_site, sites)):
            break
    transforms, centers = tuple(rewriter.transforms), {n: v for v, n in rewriter.centers.items()}
    centered_equation = replace(
        rewriter.equation,
        parameters=(*equation.parameters, *centers),
        variant=(equation.variant, rewriter.equation.lines),
    )
    scaled_parameters = {
        name for transform in transforms for name in transform.inverse
    } - rewriter.shifted_parameters
    uncentered_variables = (
        site.polynomial.variable
        for site in sites
        if site.parent.operation in ("exp", "^", "sin", "cos")
    )
    return CenteredEquation(
        centered_equation,
        transforms,
        centers,
        frozenset(scaled_parameters),
        tuple(dict.fromkeys(uncentered_variables)),
    )


class _Rewriter:
    def __init__(
        self, equation: Equation, movable: frozenset[str], per_experiment: frozenset[str]
    ) -> None:
        self.equation, self.movable, self.per_experiment = equation, movable, per_experiment
        self.transforms: list[ParameterTransform] = []
        self.centers: dict[Node, str] = {}
        self.shifted_parameters: set[str] = set()  # Parameters whose sign may change.

    def center_site(self, site: CenteringSite) -> bool:
        """Center `site`, or reparameterize it for centering; return whether anything changed."""
        parent, argument, (variable, coefficients, _) = site
        name = self.centers.get(variable, f"`middle{len(self.centers)}")
        center = Name(name)
        centered_node = add_nodes(
            site.polynomial.create_terms(Call("+", (variable, negate_node(center))))
        )
        absorbers = [self._find_absorber(site, k) for k in range(len(coefficients) - 1)]
        if not all(absorbers[1:]):
            return False
        # The increment of each lower coefficient that preserves the polynomial.
        increments = [
            _compute_coefficient_increment(coefficients, k, negate_node(center))
            for k in range(len(absorbers))
        ]
        inverse = {
            absorber[0]: add_nodes([Name(absorber[0]), divide_nodes(increment, absorber[1])])
            for absorber, increment in zip(absorbers, increments, strict=True)
            if absorber
        }
        shifted_parameters, replacements = set(inverse), {argument: centered_node}
        if not absorbers[0]:
            extra_formulas: Formulas | None = None
            if parent.operation in ("sin", "cos"):
                replacements = {
                    Call(f, (argument,)): Call(f, (centered_node,)) for f in ("sin", "cos")
                }
                extra_formulas = self._compute_rotation(argument, increments[0])
                shifted_parameters |= set(extra_formulas or ())
            elif parent.operation in ("exp", "^"):
                replacements, log_factor = _center_exponential(
                    site, centered_node, center, increments[0]
                )
                extra_formulas = self._compute_scaling(parent, log_factor)
                if extra_formulas is None:
                    return self._reparameterize_factor(parent)
            if not extra_formulas or extra_formulas.keys() & inverse.keys():
                return False
            inverse |= extra_formulas
        if not all(
            self._is_confined_to(absorber[0], replacements) for absorber in absorbers if absorber
        ):
            return False
        negate_center = {center: negate_node(center)}.get
        forward = {
            parameter: replace_nodes(formula, negate_center)  # type: ignore[arg-type]
            for parameter, formula in inverse.items()
        }
        if not self._apply_transform(replacements, ParameterTransform(inverse, forward)):
            return False
        self.centers[variable], self.shifted_parameters = (
            name,
            self.shifted_parameters | shifted_parameters,
        )
        return True

    def _apply_transform(
        self, replacements: Mapping[Node, Node], transform: ParameterTransform
    ) -> bool:
        """Apply `transform`, or return False if a shared parameter would vary by experiment."""
        for name, formula in transform.inverse.items():
            dependencies = {use.name for use in find_names(formula)}
            if name not in self.per_experiment and dependencies & self.per_experiment:
                return False
        lines = self.equation.lines
        new_lines = (
            line._replace(expression=replace_nodes(line.expression, replacements.get))
            for line in lines
        )
        self.equation = replace_lines(self.equation, new_lines, None)
        self.transforms.append(transform)
        return True

    def _is_confined_to(self, name: str, nodes: Mapping[Node, Node]) -> bool:
        replace_with_zero = dict.fromkeys(nodes, 0.0).get
        lines = self.equation.lines
        return not any(
            contains_name(replace_nodes(line.expression, replace_with_zero), name) for line in lines
        )

    def _find_absorber(self, site: CenteringSite, k: int) -> tuple[str, Node] | None:
        """Return a parameter that affects only the `k`-th coefficient, and its factor there."""
        _, coefficients, remainder = site.polynomial
        other_terms = add_nodes([*remainder, *coefficients[:k], *coefficients[k + 1 :]])
        for name in dict.fromkeys(use.name for use in find_names(coefficients[k])):
            powers = collect_parameter_powers(coefficients[k], name)
            is_affine = name in self.movable and 1 in powers and powers.keys() <= {0, 1}
            is_exclusive = is_affine and not contains_name(other_terms, name)
            if is_exclusive and self._is_confined_to(name, {site.argument: 0.0}):
                return name, powers[1]
        return None

    def _iterate_calls(self) -> Iterator[Call]:
        nodes = (node for line in self.equation.lines for node in walk_tree(line.expression))
        return (node for node in nodes if isinstance(node, Call))

    def _compute_rotation(self, angle: Node, phase_shift: Node) -> Formulas | None:
        """Return formulas by which a and b in a*sin(angle) + b*cos(angle) absorb `phase_shift`."""
        sinusoids = [Call(name, (angle,)) for name in ("sin", "cos")]
        use_counts = Counter(
            use.name for line in self.equation.lines for use in find_names(line.expression)
        )
        if sum(node in sinusoids for node in self._iterate_calls()) != 2:
            return None
        for node in self._iterate_calls():
            weighted_terms: dict[Node, tuple[int, Name, Counter[Node]]] = {}
            for sign, term in get_signed_terms(node):
                factors = _flatten_product(term)
                names = [f for f in factors if isinstance(f, Name) and f.name in self.movable]
                single_use_names = [name for name in names if use_counts[name.name] == 1]
                for sinusoid in set(sinusoids).intersection(factors) if single_use_names else ():
                    weighted_terms[sinusoid] = (
                        sign,
                        single_use_names[0],
                        Counter(factors) - Counter([sinusoid, single_use_names[0]]),
                    )
            if len(weighted_terms) == 2:
                (sign, a, sin_factors), (other_sign, b, cos_factors) = map(
                    weighted_terms.__getitem__, sinusoids
                )
                sin, cos = (
                    Call(f, (multiply_nodes(float(sign * other_sign), phase_shift),))
                    for f in ("sin", "cos")
                )
                if sin_factors == cos_factors and a != b:
                    return {
                        a.name: add_nodes(
                            [multiply_nodes(a, cos), negate_node(multiply_nodes(b, sin))]
                        ),
                        b.name: add_nodes([multiply_nodes(a, sin), multiply_nodes(b, cos)]),
                    }
        return None

    def _compute_scaling(self, factor: Call, log_factor: Node) -> Formulas | None:
        """Return formulas by which parameters cancel a scaling of `factor` by exp(`log_factor`).

        This is dimensional analysis in which only `factor` and the parameters may have a unit.
        """
        names = [name for name in self.equation.parameters if name in self.movable]
        keys: list[Node] = [*map(Name, names), factor]
        units, dimensionless = dict(zip(keys, np.eye(len(keys)), strict=True)), np.zeros(len(keys))
        constraints: list[np.ndarray] = []

        def infer_unit(node: Node) -> np.ndarray:
            if node in units or not isinstance(node, Call):
                if isinstance(node, Name):
                    constraints.extend(
                        units.get(use, dimensionless) for use in find_names(node)[1:]
                    )
                elif isinstance(node, Call):
                    constraints.extend(map(infer_unit, node.arguments))
                return units.get(node, dimensionless)
            argument_units, exponent = (
                [infer_unit(argument) for argument in node.arguments],
                node.arguments[-1],
            )
            if node.operation in "*/":
                return np.asarray(
                    argument_units[0] + argument_units[1] * (1 if node.operation == "*" else -1)
                )
            if node.operation == "sqrt" or (node.operation == "^" and isinstance(exponent, float)):
                return argument_units[0] * (exponent if isinstance(exponent, float) else 0.5)
            if node.operation in ("+", "-", "abs", "min", "max"):
                argument_units = [
                    p
                    for p, argument in zip(argument_units, node.arguments, strict=True)
                    if argument != 0
                ]
                constraints.extend(
                    argument_unit - argument_units[0] for argument_unit in argument_units
                )
                return argument_units[0] if argument_units else dimensionless
            constraints.extend(argument_units)
            return dimensionless

        for line in self.equation.lines:
            constraints.append(infer_unit(line.expression))
        matrix = np.array(constraints)
        powers = np.linalg.lstsq(matrix[:, :-1], matrix[:, -1])[0].round(12)
        if not np.allclose(matrix[:, :-1] @ powers, matrix[:, -1]):
            return None
        return {
            name: multiply_nodes(
                Name(name), Call("exp", (multiply_nodes(float(power), log_factor),))
            )
            for name, power in zip(names, powers, strict=True)
            if power
        }

    def _reparameterize_factor(self, exponential: Call) -> bool:
        """Replace a factor of `exponential` such as (K/N0 - 1) by one parameter that can scale."""
        roles = NodeClassifier(self.equation, ())
        for node in self._iterate_calls():
            factor = next((argument for argument in node.arguments if argument != exponential), 0.0)
            if node.operation != "*" or exponential not in node.arguments:
                continue
            for name in (use.name for use in find_names(factor) if roles.is_constant(factor)):
                powers = collect_parameter_powers(factor, name)
                if name in self.movable and powers.keys() in ({0, 1}, {0, -1}):
                    power = sum(powers)
                    monomial = divide_nodes(
                        add_nodes([Name(name), negate_node(powers[0])]), powers[power]
                    )
                    transform = ParameterTransform(
                        {name: raise_to_power(monomial, power)}, {name: factor}
                    )
                    if self._is_confined_to(name, {factor: 0.0}):
                        self.shifted_parameters.add(name)
                        return self._apply_transform({factor: Name(name)}, transform)
        return False


def _compute_coefficient_increment(coefficients: tuple[Node, ...], k: int, shift: Node) -> Node:
    """Return what adding `shift` to the variable adds to the polynomial's `k`-th coefficient."""
    higher_terms = list(enumerate(coefficients))[k + 1 :]
    return add_nodes(
        multiply_factors(float(math.comb(j, k)), c, raise_to_power(shift, j - k))
        for j, c in higher_terms
    )


def _center_exponential(
    site: CenteringSite, centered_node: Node, center: Name, increment: Node
) -> tuple[dict[Node, Node], Node]:
    """Return the centered form of an exponential or power, and the log of its scale factor."""
    parent, base = site.parent, site.parent.arguments[0]
    if parent.operation == "exp":
        return {parent: Call("exp", (centered_node,))}, increment
    if site.argument != parent.arguments[1]:  # x^n, whose center is that of log(x).
        ratio = Call("/", (base, Call("exp", (center,))))
        return {parent: Call("^", (ratio, parent.arguments[1]))}, increment
    return {parent: Call("^", (base, centered_node))}, multiply_nodes(
        increment, Call("log", (base,))
    )


def _flatten_product(node: Node) -> list[Node]:
    if isinstance(node, Call) and node.operation == "*":
        return [factor for argument in node.arguments for factor in _flatten_product(argument)]
    return [node]
