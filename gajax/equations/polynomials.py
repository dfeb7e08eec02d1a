"""Decomposes an expression into a polynomial in the data, with coefficients that NumPy computes."""

import math
import operator
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import replace
from functools import lru_cache, reduce
from typing import Any, NamedTuple

import numpy as np

from gajax.equations.algebra import add_nodes, divide_nodes, multiply_nodes, negate_node
from gajax.equations.equation import Equation
from gajax.equations.expression import (
    Call,
    Line,
    Name,
    Node,
    find_names,
    get_signed_terms,
    walk_tree,
)
from gajax.equations.jumps import JUMP_KINDS
from gajax.equations.rewriting import replace_nodes

_MAX_HELPER_NODES = 200  # Nested helpers could otherwise double in size at each line.
_MAX_POWER = 16

# Scalars do not justify compilation. Each operation supports complex-step differentiation.
_NUMPY_OPERATIONS: dict[str, Callable[..., Any]] = {
    "+": lambda *terms: reduce(operator.add, terms),
    "-": np.negative,
    "*": np.multiply,
    "/": np.divide,
    "^": np.power,
    "abs": lambda x: x * np.sign(np.real(x)),
    **{
        name: getattr(np, name)
        for name in ("exp", "expm1", "log", "log2", "log10", "log1p", "sqrt", "sin", "cos", "tan")
    },
}

Powers = dict[int, Node]  # The coefficient of each power of one variable.


def evaluate_with_numpy(node: Node, values: Mapping[str, Any]) -> Any:
    """Evaluate `node` with NumPy, taking names from `values`. Lags are ignored."""
    if isinstance(node, Call):
        return _NUMPY_OPERATIONS[node.operation](
            *(evaluate_with_numpy(child, values) for child in node.arguments)
        )
    return values[node.name] if isinstance(node, Name) else node


def is_evaluable(node: Node, names: Collection[str]) -> bool:
    """Return whether `evaluate_with_numpy` can evaluate `node` from `names` alone."""
    return all(
        child.operation in _NUMPY_OPERATIONS if isinstance(child, Call) else child.name in names
        for child in walk_tree(node)
        if isinstance(child, Call | Name)
    )


def contains_name(node: Node, name: str) -> bool:
    """Return whether `node` uses `name`."""
    return any(use.name == name for use in find_names(node))


def multiply_factors(*factors: Node) -> Node:
    """Return the product of one or more `factors`."""
    return reduce(multiply_nodes, factors)


def raise_to_power(node: Node, power: float) -> Node:
    """Return the expression for `node` raised to the literal `power`."""
    if power < 0:
        return divide_nodes(1.0, raise_to_power(node, -power))
    return node if power == 1 else Call("^", (node, float(power))) if power else 1.0


def replace_lines(equation: Equation, lines: Iterable[Line], variant: Any) -> Equation:
    """Return `equation` with new `lines`. `variant` distinguishes it from the original."""
    lines = list(lines)
    values, rates, starts = (
        tuple(line for line in lines if line.kind == kind) for kind in ("value", "rate", "start")
    )
    jumps = tuple(line for line in lines if line.kind in JUMP_KINDS)
    defined_names = {line.name for line in lines}
    return replace(
        equation,
        values=values,
        rates=rates,
        starts=starts,
        jumps=jumps,
        hidden=tuple(name for name in equation.hidden if name in defined_names),
        uses=tuple(
            use for line in (*values, *rates, *jumps) for use in find_names(line.expression)
        ),
        variant=(equation.variant, variant),
    )


@lru_cache(maxsize=128)
def inline_helpers(equation: Equation) -> Equation:
    """Return `equation` with helper lines that use only columns and parameters inlined."""
    external_names = {*equation.inputs, *equation.parameters}
    inlinable_names = set(equation.hidden) - {*equation.noise_arguments, *equation.innovations}
    inlinable_names -= {line.name for line in equation.starts}
    helpers: dict[Node, Node] = {}

    def get_helper_expression(node: Node) -> Node | None:
        return helpers.get(node._replace(timed=False)) if isinstance(node, Name) else None

    lines = []
    for line in equation.lines:
        expression = replace_nodes(line.expression, get_helper_expression)
        lines.append(line._replace(expression=expression))
        is_helper = line.kind == "value" and line.name in inlinable_names and not line.lead
        is_short = sum(1 for _ in walk_tree(expression)) <= _MAX_HELPER_NODES
        if (
            is_helper
            and is_short
            and all(use.name in external_names for use in find_names(expression))
        ):
            helpers[Name(line.name)] = expression
    used_names = {use.name for line in lines for use in find_names(line.expression)}
    remaining_lines = (
        line for line in lines if line.name in used_names or Name(line.name) not in helpers
    )
    return replace_lines(equation, remaining_lines, "written out")


def collect_powers(
    node: Node, variable: Node, is_constant: Callable[[Node], bool]
) -> Powers | None:
    """Return the coefficient of each integer power of `variable` in `node`, or None."""
    if node == variable:
        return {1: 1.0}
    if is_constant(node):
        return {0: node}
    if not isinstance(node, Call) or node.operation not in "+-*/^":
        return None
    exponent = _get_integer_exponent(node)
    arguments = node.arguments[:1] if node.operation == "^" else node.arguments
    argument_powers = [
        power_map
        for child in arguments
        if (power_map := collect_powers(child, variable, is_constant))
    ]
    if len(argument_powers) < len(arguments) or (node.operation == "^" and not exponent):
        return None
    if node.operation == "+":
        return _collect_terms(term for power_map in argument_powers for term in power_map.items())
    if node.operation == "-":
        return {power: negate_node(factor) for power, factor in argument_powers[0].items()}
    if node.operation == "/" or exponent < 0:
        if len(argument_powers[-1]) > 1:
            return None
        argument_powers[-1] = {
            -power: raise_to_power(factor, -1) for power, factor in argument_powers[-1].items()
        }
    if (
        len(argument_powers[0]) > 1 and abs(exponent) > 3
    ):  # Its coefficients would be too long to write.
        return None
    return reduce(_multiply_polynomials, argument_powers * (abs(exponent) or 1))


def collect_parameter_powers(node: Node, name: str) -> Powers:
    """Return the coefficient of each integer power of `name` in `node`; {} if not of that form."""
    return (
        collect_powers(
            node, Name(name), lambda subexpression: not contains_name(subexpression, name)
        )
        or {}
    )


def _get_integer_exponent(node: Call) -> int:
    exponent = node.arguments[-1]
    is_integer = node.operation == "^" and isinstance(exponent, float) and exponent.is_integer()
    return int(exponent) if is_integer and abs(exponent) <= _MAX_POWER else 0  # type: ignore[arg-type]


def _multiply_polynomials(left: Powers, right: Powers) -> Powers:
    return _collect_terms(
        (i + j, multiply_nodes(a, b)) for i, a in left.items() for j, b in right.items()
    )


def _collect_terms(terms: Iterable[tuple[int, Node]]) -> Powers:
    factors_by_power: dict[int, list[Node]] = {}
    for power, factor in terms:
        factors_by_power.setdefault(power, []).append(factor)
    return {power: add_nodes(factors) for power, factors in factors_by_power.items()}


class Polynomial(NamedTuple):
    """remainder + Σ coefficients[k]·variable^k, where `variable` is data, such as x or 1/T."""

    variable: Node
    coefficients: tuple[Node, ...]  # Expressions in parameters and numbers; 0 if absent.
    remainder: tuple[Node, ...]

    def create_terms(self, variable: Node) -> list[Node]:
        """Return the polynomial's terms as expressions in `variable`."""
        pairs = enumerate(self.coefficients)
        return [
            *self.remainder,
            *(multiply_nodes(c, raise_to_power(variable, k)) for k, c in pairs if c != 0),
        ]


class NodeClassifier:
    """Classifies the subexpressions of an equation as data or as constants."""

    def __init__(self, equation: Equation, fixed_names: Collection[str]) -> None:
        self.inputs, self.constants = set(equation.inputs), {*equation.parameters, *fixed_names}
        self.known_names = self.inputs | set(fixed_names)

    def is_constant(self, node: Node) -> bool:
        """Return whether `node` contains only parameters and numbers."""
        return is_evaluable(node, self.constants)

    def is_column(self, node: Node) -> bool:
        """Return whether `node` is a function of columns, other than a product or integer power."""
        if isinstance(node, Call) and (node.operation in "-*/" or _get_integer_exponent(node)):
            return False
        return is_evaluable(node, self.known_names) and not self.is_constant(node)

    def find_polynomials(self, node: Node) -> list[Polynomial]:
        """Return each decomposition of `node` into a polynomial in one column and a remainder."""
        terms = [t if sign > 0 else negate_node(t) for sign, t in get_signed_terms(node)]
        polynomials = []
        for column in dict.fromkeys(self._find_columns(node)):
            term_powers = [collect_powers(term, column, self.is_constant) for term in terms]
            powers = _collect_terms(
                pair for power_map in term_powers if power_map for pair in power_map.items()
            )
            step = math.gcd(*powers) * (-1 if min(powers, default=0) < 0 else 1)
            if step and all(power // step >= 0 for power in powers):
                degree = max(power // step for power in powers)
                coefficients = tuple(powers.get(k * step, 0.0) for k in range(degree + 1))
                remainder = tuple(
                    term
                    for term, power_map in zip(terms, term_powers, strict=True)
                    if not power_map
                )
                polynomials.append(
                    Polynomial(raise_to_power(column, step), coefficients, remainder)
                )
        return polynomials

    def _find_columns(self, node: Node) -> Iterable[Node]:
        if self.is_column(node):
            yield node
        elif isinstance(node, Call) and (node.operation in "+-*/" or _get_integer_exponent(node)):
            for argument in node.arguments:
                yield from self._find_columns(argument)
