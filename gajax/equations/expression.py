"""The expression tree of a parsed equation, and its evaluation."""

from collections.abc import Callable, Iterator
from typing import Any, Literal, NamedTuple

import jax.numpy as jnp

from gajax.equations.complex_arithmetic import Complex, to_complex
from gajax.equations.functions import COMPLEX_OPERATIONS, OPERATIONS, ROOT_OPERATION, divide_exactly

type Node = float | Name | Call


class Name(NamedTuple):
    """A parameter, column or computed quantity, perhaps at an earlier time."""

    name: str
    lag: int = 0  # u[k-2]
    lag_parameter: str | None = None  # u[k-n]; it adds to `lag`.
    # u(t - delay). For t itself, the value is whether the delay has elapsed since the first row.
    delay: Node | None = None
    timed: bool = False  # Written with brackets, so it cannot be a parameter.


class Call(NamedTuple):
    """An operator or a function. A chain of + and - is one sum."""

    operation: str
    arguments: tuple[Node, ...]


class Line(NamedTuple):
    """One statement: a quantity's value, rate of change, starting value, noise, or `jumps`.

    The expression of a noise line, y ~ normal(mu, s), is a call of one of the `DISTRIBUTIONS`.
    """

    kind: Literal["value", "rate", "start", "noise", "dose", "reset"]
    name: str
    expression: Node
    text: str
    lead: int = 0  # The 1 of x[k+1] = ..., which has been added to every lag on the right.


def evaluate_expression(
    node: Node, look_up: Callable[[Name], Any], before_jump: bool = False
) -> Any:
    """Evaluate `node` with JAX, calling `look_up` for the value of each name."""
    if isinstance(node, Name):
        return look_up(node)
    if isinstance(node, Call) and node.operation == ROOT_OPERATION:
        return _evaluate_root(*node.arguments, look_up=look_up)
    if isinstance(node, Call):
        function = OPERATIONS[node.operation]
        before_jump |= (
            function.is_discontinuous
        )  # Last-bit rounding matters only before a discontinuity.
        arguments = [
            evaluate_expression(argument, look_up, before_jump) for argument in node.arguments
        ]
        if any(isinstance(argument, Complex) for argument in arguments):
            return COMPLEX_OPERATIONS[node.operation](*map(to_complex, arguments))
        is_exact = before_jump and node.operation == "/"
        return (divide_exactly if is_exact else function.apply)(*arguments)
    return node


def _evaluate_root(unknown: Node, residual: Node, *, look_up: Callable[[Name], Any]) -> Any:
    """Solve `residual` = 0 for `unknown`. Subexpressions without it are evaluated once."""
    invariants: dict[Name, Any] = {}

    def hoist_invariants(node: Node) -> Node:
        if isinstance(node, Call) and unknown in walk_tree(node):
            return Call(node.operation, tuple(map(hoist_invariants, node.arguments)))
        if node == unknown or not isinstance(node, Call | Name):
            return node
        invariants[name := Name(f"`{len(invariants)}")] = evaluate_expression(node, look_up)
        return name

    reduced_residual = hoist_invariants(residual)

    def compute_residual(x: Any, *values: Any) -> Any:
        invariant_values = dict(zip(invariants, values, strict=False))
        return evaluate_expression(reduced_residual, lambda use: invariant_values.get(use, x))

    values = [*invariants.values()] or [0.0]
    dtype = jnp.result_type(*values)
    return OPERATIONS[ROOT_OPERATION].apply(
        compute_residual, *(x.astype(dtype) for x in jnp.broadcast_arrays(*values))
    )


def walk_tree(node: Node) -> Iterator[Node]:
    """Yield `node` and all its descendants, in source order."""
    yield node
    if isinstance(node, Call):
        for argument in node.arguments:
            yield from walk_tree(argument)
    elif isinstance(node, Name):
        if node.lag_parameter is not None:
            yield Name(node.lag_parameter)
        if node.delay is not None:
            yield from walk_tree(node.delay)


def find_names(node: Node) -> list[Name]:
    """Return every use of a name in `node`, in source order."""
    return [child for child in walk_tree(node) if isinstance(child, Name)]


def get_signed_terms(node: Node, sign: int = 1) -> list[tuple[int, Node]]:
    """Return the (sign, term) pairs of a sum. Any other `node` is a sum of one term."""
    if isinstance(node, Call) and node.operation in ("+", "-"):
        term_sign = -sign if node.operation == "-" else sign
        return [
            term for argument in node.arguments for term in get_signed_terms(argument, term_sign)
        ]
    return [(sign, node)]
