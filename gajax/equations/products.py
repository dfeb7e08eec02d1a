"""A sum of products whose factors are traced, so that one program runs any choice of terms."""

from functools import partial, reduce
from operator import mul
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import SymbolicZero

FUNCTION_NAME = "sum of products"  # Written in backticks in an equation.


def _select_factors(factors: jax.Array, arguments: Any) -> list[jax.Array]:
    """Return one term's factors, selected from `arguments` by the 1-based indices in `factors`."""
    selected_factors = []
    for indices in factors:
        value = jnp.ones_like(indices)
        for index, argument in enumerate(arguments, 1):
            value = jnp.where(indices == index, argument, value)
        selected_factors.append(value)
    return selected_factors


@jax.custom_jvp
def _compute_sum_of_products(
    coefficients: jax.Array, factors: jax.Array, *arguments: Any
) -> jax.Array:
    """Return Σ coefficient·factor·factor..., from float[terms, batch], float[terms, degree, batch].

    A factor of 1 selects the first argument, 2 the second, and 0 none.
    """

    def add_term(partial_sum: jax.Array, term: Any) -> tuple[jax.Array, None]:
        return partial_sum + reduce(mul, _select_factors(term[1], arguments), term[0]), None

    return lax.scan(add_term, jnp.zeros_like(coefficients[0]), (coefficients, factors))[0]


@partial(_compute_sum_of_products.defjvp, symbolic_zeros=True)
def _compute_jvp(primals: Any, tangents: Any) -> Any:
    # Compute each argument's derivative once. JAX would reselect the factors for every tangent.
    coefficients, factors, *arguments = primals
    argument_tangents = {
        i: t for i, t in enumerate(tangents[2:], 1) if not isinstance(t, SymbolicZero)
    }
    zeros = jnp.zeros_like(coefficients[0])
    coefficient_tangents = (
        jnp.zeros_like(coefficients) if isinstance(tangents[0], SymbolicZero) else tangents[0]
    )

    def add_term(carry: Any, term: Any) -> tuple[Any, None]:
        (value, tangent, derivatives), (coefficient, coefficient_tangent, indices) = carry, term
        selected_factors = _select_factors(indices, arguments)
        product = reduce(mul, selected_factors)
        for i, index in enumerate(indices):
            cofactor = reduce(mul, selected_factors[:i] + selected_factors[i + 1 :], coefficient)
            derivatives = {
                n: derivative + jnp.where(index == n, cofactor, 0)
                for n, derivative in derivatives.items()
            }
        return (
            value + coefficient * product,
            tangent + coefficient_tangent * product,
            derivatives,
        ), None

    initial_carry = zeros, zeros, dict.fromkeys(argument_tangents, zeros)
    value, tangent, derivatives = lax.scan(
        add_term, initial_carry, (coefficients, coefficient_tangents, factors)
    )[0]
    # An argument that is not in use may be NaN.
    return value, sum(
        (jnp.where(s == 0, 0, s * argument_tangents[n]) for n, s in derivatives.items()), tangent
    )


sum_of_products = jax.jit(
    _compute_sum_of_products
)  # So it is traced once, and not for each stage of an integrator.
