"""Bounded linear least squares: the minimizer of a quadratic model, for a batch of models."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from gajax.backend.tracing import inline_jit_calls, trace_loop
from gajax.solvers.quadratic import (
    ArrowheadQuadratic,
    Quadratic,
    create_quadratic,
    predict_loss_change,
)

# The relative diagonal regularization, so that rounding error cannot appear as a better fit.
RIDGE = 1e-13
_MAX_ITERATIONS = 20


@inline_jit_calls
def compute_bounded_step(
    model: Quadratic,
    damping: jax.Array,
    min_step: jax.Array,
    max_step: jax.Array,
    is_unbounded: bool = False,
) -> jax.Array:
    """Minimize `model` plus Σ damping·step², subject to `min_step` ≤ step ≤ `max_step`.

    This is the active-set method: move toward the minimizer until a value reaches its bound, fix
    it, and finally release one whose gradient points inward. Every iteration lowers the model.
    With `is_unbounded`, each value is unbounded or fixed by equal bounds, so one solve suffices.
    """
    if is_unbounded:
        return model.solve_step(damping, min_step == max_step, -model.gradient)
    if len(min_step) == 1:  # In one dimension, the bounded minimizer is the clipped unbounded one.
        return jnp.clip(
            model.solve_step(damping, min_step == max_step, -model.gradient), min_step, max_step
        )
    gradient, inverse_curvatures = model.gradient, 1 / (model.curvatures + damping)
    # Many experiments may each reach a bound, too many for one iteration each.
    updates_all_bounds = isinstance(model, ArrowheadQuadratic) and len(gradient) > _MAX_ITERATIONS

    def compute_reductions(step: jax.Array, current_gradient: jax.Array) -> jax.Array:
        """Return the loss reduction from moving each value alone, or 0 at an active bound."""
        is_at_active_bound = ((step <= min_step) & (current_gradient >= 0)) | (
            (step >= max_step) & (current_gradient <= 0)
        )
        return jnp.where(
            is_at_active_bound | ~(inverse_curvatures < jnp.inf),
            0,
            current_gradient * current_gradient * inverse_curvatures,
        )

    def run_iteration(carry: Any) -> Any:
        step, current_gradient, is_fixed, is_running, iteration = carry
        # Batch elements stay independent.
        direction = jnp.where(is_running, model.solve_step(damping, is_fixed, -current_gradient), 0)
        bound = jnp.where(direction < 0, min_step, max_step)
        max_fractions = jnp.where(direction == 0, jnp.inf, (bound - step) / direction)
        fraction = 1.0 if updates_all_bounds else jnp.minimum(jnp.min(max_fractions, axis=0), 1)
        is_blocked = max_fractions <= fraction
        step = jnp.where(is_blocked, bound, step + fraction * direction)
        current_gradient = gradient + model.multiply_hessian(step) + damping * step
        release_reductions = jnp.where(
            is_fixed & ~is_blocked.any(axis=0), compute_reductions(step, current_gradient), 0
        )
        is_released = (release_reductions > 0) & (
            updates_all_bounds | (release_reductions == jnp.max(release_reductions, axis=0))
        )
        is_running &= (is_blocked | is_released).any(axis=0)
        return (
            step,
            current_gradient,
            (is_fixed | is_blocked) & ~is_released,
            is_running,
            iteration + 1,
        )

    zeros = jnp.zeros_like(gradient)
    is_fixed = ((min_step >= 0) | (max_step <= 0)) & (compute_reductions(zeros, gradient) == 0)
    initial_carry = zeros, gradient, is_fixed, jnp.ones(gradient.shape[1], bool), 0
    return trace_loop(
        lax.while_loop,
        lambda carry: carry[3].any() & (carry[4] < _MAX_ITERATIONS),
        run_iteration,
        initial_carry,
    )[0]


def solve_linear(
    objective: Any,
    linear_indices: tuple[int, ...],
    values: jax.Array,
    data: Any,
    bounds: Any,
    is_unbounded: bool = False,
) -> tuple[jax.Array, jax.Array]:
    """Return `values` with the `linear_indices` parameters optimized, and the predicted losses."""
    losses, gram = objective.compute_gram(values, data, linear_indices)
    solution, loss_change = _minimize_model(
        create_quadratic(objective, gram, linear_indices),
        linear_indices,
        values,
        bounds,
        is_unbounded,
    )
    return solution, losses + loss_change


@inline_jit_calls
def _minimize_model(
    model: Quadratic,
    linear_indices: tuple[int, ...],
    values: jax.Array,
    bounds: Any,
    is_unbounded: bool,
) -> tuple[jax.Array, jax.Array]:
    min_step, max_step = (_take_rows(bound - values, linear_indices) for bound in bounds)
    ridge = RIDGE * model.curvatures
    step = compute_bounded_step(model, ridge, min_step, max_step, is_unbounded)
    loss_change = predict_loss_change(model, step) + jnp.sum(ridge * step * step, axis=0)
    is_linear = np.isin(np.arange(len(values)), linear_indices)
    solution = jnp.clip(values + _take_rows(step, np.maximum(np.cumsum(is_linear) - 1, 0)), *bounds)
    is_improved = loss_change < 0
    return jnp.where(is_linear[:, None] & is_improved, solution, values), jnp.where(
        is_improved, loss_change, 0
    )


def _take_rows(array: jax.Array, indices: Any) -> jax.Array:
    """Return `array[indices]`, without tracing and compiling bounds checks."""
    return array.at[np.array(indices, np.uint32)].get(mode="promise_in_bounds")
