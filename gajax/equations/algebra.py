"""Arithmetic on expression trees that simplifies the literals 0 and 1."""

from collections.abc import Callable, Iterable, Mapping
from graphlib import CycleError, TopologicalSorter
from itertools import islice
from typing import NamedTuple

from gajax.equations.expression import (
    Call,
    Line,
    Name,
    Node,
    find_names,
    get_signed_terms,
    walk_tree,
)
from gajax.equations.rewriting import replace_nodes
from gajax.equations.tokens import truncate_text

MAX_NODE_COUNT = 20_000  # Per line, after inlining.


class Relation(NamedTuple):
    """An unsolved statement whose left side is more than a single name."""

    left: Node
    right: Node
    text: str
    lead: int = 0  # As in `Line`.

    @property
    def residual(self) -> Node:
        """The expression `left - right`, which the statement sets to zero."""
        return add_nodes([self.left, negate_node(self.right)])


def negate_node(node: Node) -> Node:
    if isinstance(node, Call) and node.operation == "-":
        return node.arguments[0]
    return -node if isinstance(node, float) else Call("-", (node,))


def add_nodes(nodes: Iterable[Node]) -> Node:
    terms = [
        term if sign > 0 else negate_node(term)
        for node in nodes
        for sign, term in get_signed_terms(node)
    ]
    constant = sum((term for term in terms if isinstance(term, float)), 0.0)
    terms = [term for term in terms if not isinstance(term, float)] + [constant] * (constant != 0)
    return Call("+", tuple(terms)) if len(terms) > 1 else next(iter(terms), 0.0)


def multiply_nodes(left: Node, right: Node) -> Node:
    if isinstance(left, float) and isinstance(right, float):
        return left * right
    for factor, other_factor in ((left, right), (right, left)):
        if factor in (0, 1, -1):
            return (
                0.0 if factor == 0 else other_factor if factor == 1 else negate_node(other_factor)
            )
    return Call("*", (left, right))


def divide_nodes(numerator: Node, denominator: Node) -> Node:
    if numerator == 0 or denominator in (1, -1):
        return multiply_nodes(numerator, denominator)
    return 1.0 if numerator == denominator else Call("/", (numerator, denominator))


def replace_names(node: Node, get_replacement: Callable[[Name], Node | None]) -> Node:
    """Return `node` with each name replaced by `get_replacement(name)`, unless that is None."""
    return replace_nodes(
        node, lambda child: get_replacement(child) if isinstance(child, Name) else None
    )


def validate_node_count(node: Node, text: str) -> None:
    """Raise ValueError if `node`, with shared subtrees expanded, exceeds MAX_NODE_COUNT nodes."""
    if next(islice(walk_tree(node), MAX_NODE_COUNT, None), None) is not None:
        raise ValueError(
            f"When expanded, {truncate_text(text)!r} has more than {MAX_NODE_COUNT:,} operations. "
            "Use fewer factors or stages, or real first-order equations."
        )


def inline_lines(lines: Mapping[str, Line], is_selected: Callable[[Line], bool]) -> dict[str, Node]:
    """Return the expressions of the lines that pass `is_selected`, inlined into one another."""
    dependencies = {
        name: {use.name for use in find_names(line.expression) if not use.lag} & lines.keys()
        for name, line in lines.items()
    }
    inlined_lines: dict[str, Node] = {}
    try:
        for name in TopologicalSorter(dependencies).static_order():
            expression = replace_names(
                lines[name].expression, lambda use: inlined_lines.get(use.name)
            )
            validate_node_count(expression, lines[name].text)
            if is_selected(lines[name]._replace(expression=expression)):
                inlined_lines[name] = expression
    except CycleError:  # Nothing is inlined, and later validation handles the cycle.
        return {}
    return inlined_lines


def solve_linear(residual: Node, unknown: str) -> Node | None:
    """Solve `residual` = 0 for the current value of `unknown`; return None if it is not linear."""

    def is_unknown(use: Name) -> bool:
        return use._replace(timed=False) == Name(unknown)

    def split_affine(node: Node) -> tuple[Node, Node] | None:
        """Return the unknown's coefficient and the constant in `node`, or None if nonlinear."""
        if not any(map(is_unknown, find_names(node))):
            return 0.0, node
        if not isinstance(node, Call):
            return 1.0, 0.0
        affine_forms = [
            affine_form
            for affine_form in map(split_affine, node.arguments)
            if affine_form is not None
        ]
        if len(affine_forms) < len(node.arguments):
            return None
        coefficients, constants = zip(*affine_forms, strict=True)
        if node.operation == "+":
            return add_nodes(coefficients), add_nodes(constants)
        if node.operation == "-":
            return negate_node(coefficients[0]), negate_node(constants[0])
        if node.operation == "*" and 0 in coefficients:
            return add_nodes(
                [
                    multiply_nodes(coefficients[0], constants[1]),
                    multiply_nodes(constants[0], coefficients[1]),
                ]
            ), multiply_nodes(*constants)
        if node.operation == "/" and coefficients[1] == 0:
            return divide_nodes(coefficients[0], constants[1]), divide_nodes(
                constants[0], constants[1]
            )
        return None

    coefficient, constant = split_affine(residual) or (0.0, 0.0)
    return (
        None if coefficient == 0 else divide_nodes(add_nodes([negate_node(constant)]), coefficient)
    )
