"""Interval arithmetic: bounds on an expression while one variable covers a range."""

import math
from collections.abc import Callable
from functools import reduce
from itertools import product
from typing import Any

import jax
import jax.numpy as jnp

from gajax.equations.expression import Call, Name, Node, evaluate_expression, walk_tree
from gajax.equations.functions import OPERATIONS

# Each has its only interior extremum where its first argument is zero.
_EVEN = {name for name, function in OPERATIONS.items() if function.symmetry == "even"} | {"^"}
# The argument of a maximum. Minima lie halfway between the maxima.
_PEAKS = {"sin": math.pi / 2, "cos": 0.0}


def compute_bounds(
    node: Node, variable: Name, lower: jax.Array, upper: jax.Array, look_up: Callable[[Name], Any]
) -> tuple[jax.Array, jax.Array]:
    """Return a lower and an upper bound on `node`, for `variable` from `lower` to `upper`.

    `look_up` gives every other name. The bounds hold for elementary functions, and are tight if
    `variable` occurs once. A special function is treated as monotonic on each side of zero.
    """

    def compute_extremes(node: Node) -> list[Any]:
        """Return [lower bound, upper bound], or [value] for a constant."""
        if node == variable:
            return [lower, upper]
        if variable not in walk_tree(node):
            return [evaluate_expression(node, look_up, before_jump=True)]
        assert isinstance(node, Call)
        operation, samples = node.operation, [*map(compute_extremes, node.arguments)]
        apply = OPERATIONS[operation].apply
        if operation in ("+", "min", "max"):
            return [
                apply(*(extremes_of_argument[endpoint_index] for extremes_of_argument in samples))
                for endpoint_index in (0, -1)
            ]
        if operation in ("==", "!="):
            (a, b), zeros = samples, jnp.zeros_like(lower)
            samples = [[a[0] - b[-1] + zeros, a[-1] - b[0] + zeros], [0.0]]
        first_sample, last_sample = samples[0][0], samples[0][-1]
        if operation in _PEAKS:
            peak = _PEAKS[operation] + math.pi * jnp.ceil(
                (first_sample - _PEAKS[operation]) / math.pi
            )
            samples[0] += [jnp.minimum(peak, last_sample), jnp.minimum(peak + math.pi, last_sample)]
        elif (operation in _EVEN or operation in ("==", "!=")) and len(samples[0]) > 1:
            samples[0].append(jnp.clip(0.0, first_sample, last_sample))
        values = [apply(*arguments) for arguments in product(*samples)]
        bounds = [reduce(jnp.minimum, values), reduce(jnp.maximum, values)]
        if operation == "/" and len(samples[1]) > 1:
            has_pole = (samples[1][0] <= 0) & (samples[1][1] >= 0)
        elif operation == "tan":
            has_pole = jnp.round(first_sample / math.pi) < jnp.round(last_sample / math.pi)
        else:
            return bounds
        return [jnp.where(has_pole, -jnp.inf, bounds[0]), jnp.where(has_pole, jnp.inf, bounds[1])]

    extremes = compute_extremes(node)
    return extremes[0], extremes[-1]
