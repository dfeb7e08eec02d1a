"""First-order autoregressive noise for many series at once, by restricted likelihood.

Missing samples are removed. `inference.noise` also has higher orders, for one series.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from gajax.backend.vector_math import log
from gajax.inference.noise import get_autocorrelation_penalty
from gajax.solvers.quadratic import eliminate_unknowns

_GRID_SIZE = 10


class Autoregression(NamedTuple):
    """A fitted AR(1) noise model. Each field is float[batch]."""

    autocorrelation: Any  # 0 unless it is significant.
    squares: Any  # The sum of the squared innovations, scaled to the noise's variance.
    white_squares: Any  # That sum at an autocorrelation of 0.
    log_variance_error: Any  # The standard error that it gives the logarithm of a mean's variance.


def fit_autoregression(vectors: Any, is_scored: Any, prior: Any, dof: Any) -> Autoregression:
    """Fit the noise in the last column of vectors[rows, columns, batch], given the other columns.

    `prior` is added to their normal equations. `dof` is the residuals' degrees of freedom.
    """

    def add_row(sums: Any, row: Any) -> Any:
        (gram, lagged_gram, first_row, previous, has_previous), (vector, is_used) = sums, row
        first_row = jnp.where(has_previous, first_row, vector)
        gram, lagged_gram = (
            gram + _compute_outer_product(vector, vector),
            lagged_gram + _compute_outer_product(vector, previous),
        )
        previous = jnp.where(is_used, vector, previous)
        return (gram, lagged_gram, first_row, previous, has_previous | is_used), None

    zeros, zero_row = jnp.zeros_like(prior), jnp.zeros_like(vectors[0])
    initial_carry = zeros, zeros, zero_row, zero_row, jnp.zeros_like(is_scored[0])
    gram, lagged_gram, first_row, last_row, _ = lax.scan(
        add_row, initial_carry, (vectors, is_scored)
    )[0]
    lagged_gram, interior = (
        lagged_gram + lagged_gram.swapaxes(0, 1),
        gram
        - _compute_outer_product(first_row, first_row)
        - _compute_outer_product(last_row, last_row),
    )
    sample_count, regressor_count = is_scored.sum(axis=0), len(gram) - 1

    def compute_deviance(_: None, r: Any) -> Any:
        whitened_gram = (gram - r * lagged_gram + r * r * interior) / (1 - r * r) + prior
        reduced_gram, pivots = eliminate_unknowns(whitened_gram, range(regressor_count))
        diagonal = jnp.stack([whitened_gram[i, i] for i in range(regressor_count)])
        log_determinant = sum(log(jnp.where(pivots > 1e-13, pivots * diagonal, 1)))
        deviance = (
            dof * log(reduced_gram[-1, -1]) + log_determinant + (sample_count - 1) * log(1 - r * r)
        )
        return None, (deviance, reduced_gram[-1, -1])

    # A correlation near the series' length cannot be told from the model's slow terms.
    max_correlation = 1 - 1 / jnp.maximum(jnp.minimum(sample_count + 1, dof / 5), 1.5)
    spacing = jnp.arctanh(max_correlation) / (_GRID_SIZE - 1)
    grid = np.arange(_GRID_SIZE)[:, None] * spacing
    deviances, squares = lax.scan(compute_deviance, None, jnp.tanh(grid))[1]

    # The minimum of the parabola through the lowest point and its neighbors.
    center_index = jnp.clip(jnp.argmin(deviances, axis=0), 1, _GRID_SIZE - 2)

    def get_neighbors(table: Any) -> list[jax.Array]:
        indices = np.arange(_GRID_SIZE)[:, None]
        return [jnp.where(indices == center_index + k, table, 0).sum(axis=0) for k in (-1, 0, 1)]

    left, center, right = get_neighbors(deviances)
    curvature = left - 2 * center + right
    shift = jnp.where(curvature > 0, (left - right) / (2 * curvature), jnp.sign(left - right))
    shift = jnp.clip(shift, -1, 1)
    deviance_reduction = deviances[0] - (
        center + shift * (right - left) / 2 + shift**2 * curvature / 2
    )
    r = jnp.tanh((center_index + shift) * spacing)
    left, center, right = get_neighbors(log(squares))
    derivative = (right - left) / 2
    log_squares = center + shift * derivative + shift**2 * (left - 2 * center + right) / 2
    # A mean's variance is the noise's times (1 + r)/(1 - r), whose logarithm is 2*atanh(r).
    error = (2 + derivative / spacing) * lax.rsqrt(dof * (1 - r * r) + 1)
    is_significant = deviance_reduction > get_autocorrelation_penalty(dof, jnp)
    return Autoregression(jnp.where(is_significant, r, 0), jnp.exp(log_squares), squares[0], error)


def compute_correlated_gram(vectors: Any, is_scored: Any, autocorrelation: Any) -> jax.Array:
    """Return the sum over rows i and j of vectors[i] ⊗ vectors[j] * autocorrelation^|i - j|."""

    def add_row(sums: Any, row: Any) -> Any:
        (gram, history), (vector, is_used) = sums, row
        gram += _compute_outer_product(vector, vector / 2 + autocorrelation * history)
        return (gram, jnp.where(is_used, vector + autocorrelation * history, history)), None

    initial_carry = (
        _compute_outer_product(0 * vectors[0], 0 * vectors[0]),
        jnp.zeros_like(vectors[0]),
    )
    half_gram = lax.scan(add_row, initial_carry, (vectors, is_scored))[0][0]
    return half_gram + half_gram.swapaxes(0, 1)


def _compute_outer_product(left: Any, right: Any) -> jax.Array:
    return left[:, None] * right
