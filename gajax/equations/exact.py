"""Arithmetic that the compiler cannot fuse or reorder, so that rounding is machine-independent."""

from collections.abc import Callable
from functools import reduce
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from gajax.equations.expression import Call, Name, Node, walk_tree

Rounding = Callable[[Any], Any]


def create_rounding_barrier(zero: jax.Array) -> Rounding:
    """Return a function that forces rounding to float64. `zero` must be opaque to the compiler."""

    def force_rounding(value: Any) -> jax.Array:
        bits = lax.bitcast_convert_type(jnp.asarray(value, jnp.float64), jnp.int64) ^ zero
        value = lax.bitcast_convert_type(bits, jnp.float64)
        return jnp.where(jnp.abs(value) < 1e-290, 0, value)  # Only some devices keep denormals.

    return force_rounding


def find_inexact_operation(node: Node) -> str | None:
    """Return the first operation in `node` other than +, -, * or a small integer power, or None."""
    for child in walk_tree(node):
        if not isinstance(child, Call) or child.operation in ("+", "-", "*"):
            continue
        if child.operation != "^" or child.arguments[1] not in range(1, 17):
            return child.operation
    return None


def evaluate_exactly(node: Node, get_value: Callable[[Name], Any], force_rounding: Rounding) -> Any:
    """Compute an expression from left to right, rounding after each operation."""
    if not isinstance(node, Call):
        return get_value(node) if isinstance(node, Name) else node
    values = [evaluate_exactly(argument, get_value, force_rounding) for argument in node.arguments]
    if node.operation == "-":
        return -values[0]
    if node.operation == "+":
        return reduce(lambda a, b: force_rounding(a + b), values)
    factors = [values[0]] * int(values[1]) if node.operation == "^" else values
    return reduce(lambda a, b: force_rounding(a * b), factors)
