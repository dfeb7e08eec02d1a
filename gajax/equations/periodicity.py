"""Finds the terms of an equation that are periodic in a column, and their parameters."""

import math
from functools import lru_cache, partial
from typing import NamedTuple

from gajax.equations.algebra import add_nodes, multiply_nodes
from gajax.equations.equation import Equation
from gajax.equations.expression import Call, Node, find_names, walk_tree
from gajax.equations.polynomials import (
    NodeClassifier,
    collect_parameter_powers,
    contains_name,
    inline_helpers,
)
from gajax.equations.rewriting import replace_nodes


class PeriodicTerm(NamedTuple):
    """A function with period 2π in its angle, angular_frequency*variable + offset + other terms."""

    variable: Node  # Data, such as t or 1/wavelength.
    angular_frequency: Node
    offset: Node
    is_modulated: bool  # Whether its angle contains, or is part of, another periodic term.


class Periodicity(NamedTuple):
    """An equation's periodic terms, and each pure phase parameter's coefficient in their angles."""

    terms: tuple[PeriodicTerm, ...] = ()
    phases: tuple[tuple[str, tuple[Node, ...]], ...] = ()


def get_periodic_angle(node: Node) -> Node | None:
    """Return the angle in which the call `node` has period 2π, or None if it is not periodic."""
    if not isinstance(node, Call) or node.operation not in ("sin", "cos", "mod"):
        return None
    if node.operation == "mod":
        return multiply_nodes(2 * math.pi, Call("/", node.arguments))
    return node.arguments[0]


@lru_cache(maxsize=128)
def find_periodicity(equation: Equation, fixed_names: frozenset[str]) -> Periodicity:
    """Return the periodic terms and phase parameters of `equation`, from its form alone."""
    equation = inline_helpers(equation)
    roles, periodic_terms = NodeClassifier(equation, fixed_names), []

    def strip_offsets(node: Node, is_nested: bool = False) -> Node | None:
        angle = get_periodic_angle(node)
        for variable, coefficients, remainder in roles.find_polynomials(angle) if angle else ():
            if len(coefficients) == 2:
                is_modulated = is_nested or any(
                    map(get_periodic_angle, walk_tree(add_nodes(remainder)))
                )
                periodic_terms.append(
                    PeriodicTerm(variable, coefficients[1], coefficients[0], is_modulated)
                )
                non_offset_terms = add_nodes([coefficients[1], *remainder])
                return replace_nodes(non_offset_terms, partial(strip_offsets, is_nested=True))
        return None

    stripped_expressions = [
        replace_nodes(line.expression, strip_offsets) for line in equation.lines
    ]
    offset_names = dict.fromkeys(
        use.name for term in periodic_terms for use in find_names(term.offset)
    )
    non_phase_names, phases = (
        {use.name for use in find_names(add_nodes(stripped_expressions))} | fixed_names,
        [],
    )
    for name in (name for name in offset_names if name not in non_phase_names):
        offset_powers = [
            collect_parameter_powers(term.offset, name)
            for term in periodic_terms
            if contains_name(term.offset, name)
        ]
        if all(powers.keys() - {0} == {1} for powers in offset_powers):
            phases.append((name, tuple(powers[1] for powers in offset_powers)))
    return Periodicity(tuple(dict.fromkeys(periodic_terms)), tuple(phases))
