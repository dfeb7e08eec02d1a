"""A bounded quasi-Newton solver, with exact derivatives or finite differences.

The loss magnitude is used only to estimate rounding error, so adding a constant to the loss
changes nothing else.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from gajax.solvers import curvature

LOSS_ROUNDING = 4 * np.finfo(float).eps  # The relative rounding error of a loss.
_MIN_STEP = 1e-14  # In `units`, as are the difference steps.
_DIFFERENCE_STEPS = 1e-5, 1e-12  # The initial step, and the exclusive minimum.
_MAX_TRIALS = 12
_MAX_DIFFERENCE_BATCH = 32

# float[dimension, batch] to float[batch]; inf if undefined.
LossFunction = Callable[[jax.Array], jax.Array]


class QuasiNewtonState(NamedTuple):
    """The state between iterations. Steps and the gradient (`slope`) are scaled by `units`."""

    point: Any
    loss: Any
    units: Any  # float[dimension]: the scale of each axis, or 0 for a fixed axis.
    slope: Any
    last_step: Any
    curvature: Any
    difference: Any
    blind: Any  # Consecutive steps whose loss reduction was below the rounding error.
    iterations: Any
    pace: Any  # An exponentially weighted sum of the recent loss reductions.
    is_running: Any
    is_undefined: Any  # Whether it stopped because no gradient was available.


def init_state(point: Any, loss: float, units: Any) -> QuasiNewtonState:
    """Return the state before the first iteration, at `point` with its `loss`."""
    zero, zeros = np.int32(0), np.zeros(len(point))
    return QuasiNewtonState(
        *(point, np.float64(loss), units, zeros, zeros, curvature.init_hessian(len(point))),
        *(np.float64(_DIFFERENCE_STEPS[0]), zero, zero, np.float64(0)),
        is_running=np.bool_(np.isfinite(loss) and units.any()),
        is_undefined=np.False_,
    )


def run_iterations(
    compute_losses: LossFunction,
    compute_gradient: Callable[[jax.Array], jax.Array] | None,
    gradient_cost: int,
    bounds: tuple[jax.Array, jax.Array],
    state: QuasiNewtonState,
    cutoff_loss: jax.Array,
    evaluation_budget: jax.Array,
) -> tuple[QuasiNewtonState, jax.Array]:
    """Iterate within `evaluation_budget`, and return the new state and the evaluation count.

    If `compute_gradient` is None, finite differences are used. The solver stops if it converges too
    slowly to reach `cutoff_loss`.
    """

    def run_iteration(
        carry: tuple[QuasiNewtonState, jax.Array],
    ) -> tuple[QuasiNewtonState, jax.Array]:
        previous, evaluation_count = carry
        gradient = (
            compute_gradient(previous.point)
            if compute_gradient
            else _estimate_gradient(compute_losses, bounds, previous)
        )
        gradient = jnp.where(previous.units > 0, gradient * previous.units, 0)
        step_limits = [
            jnp.where(previous.units > 0, (bound - previous.point) / previous.units, 0)
            for bound in bounds
        ]
        model, step = previous.curvature.update_hessian(
            previous.last_step, gradient - previous.slope
        ).propose_step(gradient, step_limits)
        updated_state = previous._replace(slope=gradient, curvature=model)
        point, loss, trial_count = _run_line_search(
            compute_losses, bounds, step_limits, updated_state, _replace_nonfinite(step, 0)
        )
        updated_state = _update_state(
            updated_state, point, loss, cutoff_loss, has_gradient=compute_gradient is not None
        )
        return updated_state, evaluation_count + gradient_cost + trial_count

    def should_continue(carry: tuple[QuasiNewtonState, jax.Array]) -> jax.Array:
        return carry[0].is_running & (
            carry[1] + get_iteration_cost(gradient_cost) <= evaluation_budget
        )

    initial_carry: tuple[QuasiNewtonState, Any] = state, np.int32(0)
    return lax.while_loop(should_continue, run_iteration, initial_carry)


def get_iteration_cost(gradient_cost: int) -> int:
    """Return the maximum evaluations in one iteration, if a gradient takes `gradient_cost`."""
    return gradient_cost + _MAX_TRIALS


def _estimate_gradient(
    compute_losses: LossFunction, bounds: Any, state: QuasiNewtonState
) -> jax.Array:
    """Return the three-point finite-difference gradient, one-sided at a bound."""
    point, dimension = state.point, len(state.point)
    step_sizes = jnp.maximum(state.difference * state.units, 4 * LOSS_ROUNDING * jnp.abs(point))
    probe_values = point + jnp.array([[-1], [1]]) * step_sizes
    probe_values = jnp.where(
        (probe_values < bounds[0]) | (probe_values > bounds[1]),
        3 * point - 2 * probe_values,
        probe_values,
    )
    batch_size = max(n for n in range(1, _MAX_DIFFERENCE_BATCH + 1) if 2 * dimension % n == 0)

    def evaluate_probes(probes: tuple[jax.Array, jax.Array]) -> jax.Array:
        return compute_losses(
            jnp.where(jnp.arange(dimension)[:, None] == probes[0], probes[1], point[:, None])
        )

    axes = np.tile(np.arange(dimension), 2).reshape(-1, batch_size)
    probe_losses = lax.map(evaluate_probes, (axes, probe_values.reshape(-1, batch_size))).reshape(
        2, dimension
    )
    (first_offset, second_offset), (first_quotient, second_quotient) = (
        probe_values - point,
        (probe_losses - state.loss) / (probe_values - point),
    )
    gradient = (first_quotient * second_offset - second_quotient * first_offset) / (
        second_offset - first_offset
    )
    return _replace_nonfinite(
        gradient, _replace_nonfinite(first_quotient, _replace_nonfinite(second_quotient, 0))
    )


def _replace_nonfinite(values: jax.Array, fallback: Any) -> jax.Array:
    return jnp.where(jnp.isfinite(values), values, fallback)


def _run_line_search(
    compute_losses: LossFunction,
    bounds: Any,
    step_limits: Any,
    state: QuasiNewtonState,
    direction: jax.Array,
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Search along `direction` by quadratic interpolation. Return the point, loss and trial count.

    The search is nearly exact, so a quadratic is minimized in about one step for each dimension.
    """
    descent_rate = -jnp.sum(state.slope * direction)
    max_lengths = jnp.where(
        direction == 0,
        jnp.inf,
        jnp.where(direction < 0, step_limits[0], step_limits[1]) / direction,
    )
    max_length = jnp.maximum(jnp.min(max_lengths), 1)
    rounding = LOSS_ROUNDING * jnp.abs(state.loss)

    def get_trial_point(length: jax.Array) -> jax.Array:
        step = length * direction
        point = jnp.where(step <= step_limits[0], bounds[0], state.point + step * state.units)
        point = jnp.where(step >= step_limits[1], bounds[1], point)
        return jnp.where(direction == 0, state.point, jnp.clip(point, *bounds))

    def run_trial(carry: Any) -> Any:
        length, best_length, min_loss, trial_count, _ = carry
        loss = compute_losses(get_trial_point(length)[:, None])[0]
        # If the reduction is below the rounding error, accept the step on the gradient alone.
        is_below_rounding = (
            (length * descent_rate <= 4 * rounding)
            & (loss <= state.loss + rounding)
            & (best_length == 0)
        )
        is_better = (loss < min_loss) | is_below_rounding
        quadratic_term = loss - state.loss + length * descent_rate
        factor = jnp.clip(
            jnp.where(quadratic_term > 0, length * descent_rate / (2 * quadratic_term), 10),
            1e-3,
            100,
        )
        factor = jnp.minimum(jnp.where(loss < jnp.inf, factor, 0.2), max_length / length)
        is_done = jnp.where(
            is_better, is_below_rounding | (jnp.abs(factor - 1) < 0.02), best_length > 0
        )
        best_length, min_loss = (
            jnp.where(is_better, length, best_length),
            jnp.where(is_better, loss, min_loss),
        )
        return length * factor, best_length, min_loss, trial_count + 1, is_done

    initial_carry: Any = 1.0, 0.0, state.loss, np.int32(0), ~(descent_rate > 0)
    _, best_length, loss, trial_count, _ = lax.while_loop(
        lambda carry: ~carry[-1] & (carry[-2] < _MAX_TRIALS), run_trial, initial_carry
    )
    return get_trial_point(best_length), loss, trial_count


def _update_state(
    previous: QuasiNewtonState,
    point: jax.Array,
    loss: jax.Array,
    cutoff_loss: jax.Array,
    has_gradient: bool,
) -> QuasiNewtonState:
    dimension, iterations = len(point), previous.iterations + 1
    step = _replace_nonfinite((point - previous.point) / previous.units, 0)
    has_moved = jnp.max(jnp.abs(step)) > _MIN_STEP
    stall_count = jnp.where(
        previous.loss - loss > LOSS_ROUNDING * jnp.abs(loss), 0, previous.blind + 1
    )
    is_stalled = ~has_moved | (stall_count > (min(3 * dimension, 100) + 5 if has_gradient else 1))
    # Near a kink or high curvature, a large difference step is inaccurate.
    difference_step = jnp.where(is_stalled, previous.difference / 100, previous.difference)
    may_retry = (difference_step > _DIFFERENCE_STEPS[1]) & (not has_gradient) & previous.slope.any()
    recent_reduction = 0.4 * previous.pace + (previous.loss - loss)
    cannot_reach_cutoff = (
        (loss - cutoff_loss > 100 * (dimension + 2) * recent_reduction)
        & (iterations > 3)
        & (stall_count == 0)
    )
    max_iterations = (4 + dimension) * (60 if has_gradient else 25)
    is_undefined = ~jnp.isfinite(previous.slope).all() | (
        ~previous.slope.any() & (previous.iterations == 0)
    )
    return previous._replace(
        point=point,
        loss=loss,
        last_step=step * ~is_stalled,
        difference=difference_step,
        blind=stall_count * ~is_stalled,
        iterations=iterations,
        pace=recent_reduction,
        is_running=(~is_stalled | may_retry) & ~cannot_reach_cutoff & (iterations < max_iterations),
        is_undefined=is_undefined & has_gradient,
    )
