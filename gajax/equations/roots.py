"""Vectorized scalar root finding that always keeps the root bracketed."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

# The initial bracket is searched for on these grids, from 1 upward and downward alternately.
_UPWARD_GRID = 2.0 ** np.array(
    [0, 1, 2, 3, 4, 6, 8, 11, 15, 20, 26, 33, 41, 50, 60, 80, 120, 200, 400, 900]
)
_DOWNWARD_GRID = np.array([*2.0 ** -np.array([0, 1, 2, 4, 7, 12, 20, 35, 70, 990]), -(2.0**-990)])
_DOWNWARD_GRID = np.append(_DOWNWARD_GRID, -(2.0 ** np.array([-35, -10, 0, 2, 5, 12, 30, 80, 900])))
_MAX_ITERATIONS = 100


class Bracket(NamedTuple):
    """State of Chandrupatla's method (1997). The root lies between `latest` and `opposite`.

    A function value of NaN counts as positive.
    """

    latest: jax.Array
    opposite: jax.Array
    previous: jax.Array  # The point that was dropped last.
    f_latest: jax.Array
    f_opposite: jax.Array
    f_previous: jax.Array

    @classmethod
    def from_endpoints(cls, a: Any, b: Any, fa: Any, fb: Any) -> Bracket:
        return cls(a, b, a, fa, fb, fa)

    @property
    def endpoints(self) -> tuple[jax.Array, jax.Array]:
        return jnp.minimum(self.latest, self.opposite), jnp.maximum(self.latest, self.opposite)

    def propose_point(self, midpoint: Any, lower: Any, upper: Any) -> jax.Array:
        """Return the next point: by inverse quadratic interpolation if safe, else `midpoint`."""
        a, b, c, fa, fb, fc = self
        xi, phi = (a - b) / (c - b), (fa - fb) / (fc - fb)
        is_safe = (phi**2 < xi) & ((1 - phi) ** 2 < 1 - xi)
        weight_b, weight_c = fa / (fb - fa) * (fc / (fb - fc)), fa / (fc - fa) * (fb / (fc - fb))
        point = a + weight_b * (b - a) + weight_c * (c - a)
        return jnp.clip(jnp.where(is_safe & (point == point), point, midpoint), lower, upper)

    def insert_point(self, point: Any, value: Any) -> Bracket:
        """Return the bracket narrowed by the function's `value` at the interior `point`."""
        a, b, _, fa, fb, _ = self
        has_same_sign = (value < 0) == (fa < 0)
        same_sign_bracket, opposite_sign_bracket = (
            Bracket(point, b, a, value, fb, fa),
            Bracket(point, a, b, value, fa, fb),
        )
        return select_pytree(has_same_sign, same_sign_bracket, opposite_sign_bracket)


def select_pytree(condition: Any, if_true: Any, if_false: Any) -> Any:
    """Apply `jnp.where` leafwise to the pytrees `if_true` and `if_false`."""
    return jax.tree.map(partial(jnp.where, condition), if_true, if_false)


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def find_root(function: Callable[..., Any], *arguments: jax.Array) -> jax.Array:
    """Return the x at which `function(x, *arguments)` is zero, or NaN. `arguments` share a shape.

    Of several roots, it prefers the one nearest to 1 at which the function is increasing.
    """
    zeros = jnp.zeros_like(arguments[0])
    bracket, sign = _find_bracket(lambda x: function(x + zeros, *arguments) + zeros, zeros)
    eps = 2 * float(jnp.finfo(zeros.dtype).eps)

    def is_active(bracket: Bracket) -> jax.Array:
        lower_bound, upper_bound = bracket.endpoints
        return (
            (upper_bound - lower_bound > 3 * eps * jnp.abs(upper_bound))
            & (bracket.f_latest != 0)
            & (lower_bound * jnp.sign(upper_bound) > 0)
        )

    def narrow_bracket(carry: tuple[Bracket, Any]) -> tuple[Bracket, Any]:
        bracket, iteration = carry
        lower_bound, upper_bound = bracket.endpoints
        midpoint = (
            jnp.sign(lower_bound) * jnp.sqrt(jnp.abs(lower_bound)) * jnp.sqrt(jnp.abs(upper_bound))
        )
        midpoint = jnp.where(
            upper_bound - lower_bound > jnp.abs(midpoint), midpoint, (lower_bound + upper_bound) / 2
        )
        point = bracket.propose_point(
            midpoint,
            lower_bound + eps * jnp.abs(lower_bound),
            upper_bound - eps * jnp.abs(upper_bound),
        )
        value = sign * function(point, *arguments)
        return select_pytree(
            is_active(bracket), bracket.insert_point(point, value), bracket
        ), iteration + 1

    final_bracket, _ = lax.while_loop(
        lambda carry: is_active(carry[0]).any() & (carry[1] < _MAX_ITERATIONS),
        narrow_bracket,
        (bracket, 0),
    )
    # A pole or the edge of the domain is bracketed as a root is, but the values there stay large.
    initial_magnitude = jnp.fmax(jnp.abs(bracket.f_latest), jnp.abs(bracket.f_opposite))
    is_root = (
        jnp.maximum(jnp.abs(final_bracket.f_latest), jnp.abs(final_bracket.f_opposite))
        <= initial_magnitude
    )
    is_zero = jnp.sign(final_bracket.latest) * final_bracket.opposite < 0
    return jnp.where(
        (is_root | (final_bracket.f_latest == 0)) & (sign != 0),
        jnp.where(is_zero, 0, final_bracket.latest),
        jnp.nan,
    )


@find_root.defjvp
def _compute_root_jvp(function: Callable[..., Any], primals: Any, tangents: Any) -> Any:
    """Return the root and its tangent, by the implicit function theorem."""
    x = find_root(function, *primals)
    derivative = jax.jvp(lambda x: function(x, *primals), (x,), (jnp.ones_like(x),))[1]
    return x, -jax.jvp(partial(function, x), primals, tangents)[1] / derivative


def _find_bracket(function: Callable[[Any], jax.Array], zeros: jax.Array) -> tuple[Bracket, Any]:
    """Return the best grid interval, and the sign that makes `function` negative at a valid end."""
    limits = jnp.finfo(zeros.dtype)
    magnitudes = np.clip(
        np.abs([_UPWARD_GRID, _DOWNWARD_GRID]), 4 * float(limits.tiny), float(limits.max) / 4
    )
    grid = jnp.asarray(
        np.copysign(magnitudes, [_UPWARD_GRID, _DOWNWARD_GRID]).T.ravel(), zeros.dtype
    )

    def test_next_interval(carry: Any) -> Any:
        n, (f_previous, f_other_direction), best_bracket, sign, best_priority = carry
        point, previous_point = grid[n] + zeros, grid[n - 2] + zeros
        value = function(point)
        (lower_bound, f_low), (upper_bound, f_high) = select_pytree(
            point < previous_point,
            ((point, value), (previous_point, f_previous)),
            ((previous_point, f_previous), (point, value)),
        )
        is_increasing, is_decreasing = (f_low < 0) & (f_high >= 0), (f_low >= 0) & (f_high < 0)
        # The function may cross zero upward next to a region where it is undefined.
        leaves_domain, enters_domain = (
            (f_low < 0) & (f_high != f_high),
            (f_low != f_low) & (f_high > 0),
        )
        priority = jnp.where(
            is_increasing, 3, jnp.where(is_decreasing, 2, leaves_domain | enters_domain)
        )
        orientation = jnp.where(enters_domain, -1.0, 1.0) + zeros
        candidate = (
            Bracket.from_endpoints(
                lower_bound, upper_bound, orientation * f_low, orientation * f_high
            ),
            orientation,
        )
        best_bracket, sign = select_pytree(
            priority > best_priority, candidate, (best_bracket, sign)
        )
        return (
            n + 1,
            (f_other_direction, value),
            best_bracket,
            sign,
            jnp.maximum(priority, best_priority),
        )

    f_one = function(1.0)
    empty_bracket = Bracket.from_endpoints(*[zeros] * 4)
    initial_carry = (
        np.uint32(2),
        (f_one, f_one),
        empty_bracket,
        zeros,
        jnp.zeros(zeros.shape, jnp.result_type(0)),
    )
    final_carry = lax.while_loop(
        lambda x: (x[0] < len(grid)) & (x[4] < 3).any(), test_next_interval, initial_carry
    )
    return final_carry[2], final_carry[3]
