"""Bounded Levenberg-Marquardt in float64, on a batch of starts. The batch axis is last."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from gajax.backend.tracing import inline_jit_calls
from gajax.ga import finite_or_inf
from gajax.solvers.least_squares import RIDGE, compute_bounded_step, solve_linear
from gajax.solvers.quadratic import DenseQuadratic, create_quadratic, predict_loss_change

_MAX_REJECTIONS = 7
# In log-scaled coordinates, so a factor of 20. The gradient of a rate that diverges vanishes.
_MAX_STEP_LENGTH = 3.0


class SolverConfig(NamedTuple):
    """The static arguments of a local solve."""

    objective: Any
    linear: tuple[int, ...] = ()  # The parameters that variable projection eliminates.
    # Whether steps are taken in `data.axes`, with uniform damping, as suits rates over decades.
    is_log_scaled: bool = False
    # Either flag removes an active-set loop from the program.
    is_linear_unbounded: bool = False
    is_unbounded: bool = False

    def solve_linear(self, values: Any, data: Any, bounds: Any) -> tuple[jax.Array, jax.Array]:
        """Return `values` with the linear parameters optimal, and the predicted losses."""
        return solve_linear(
            self.objective, self.linear, values, data, bounds, self.is_linear_unbounded
        )

    @property
    def block_shape(self) -> tuple[int, ...]:
        """The shape of one start's Gram matrices if each experiment has one, or else ()."""
        layout = getattr(getattr(self.objective, "layout", None), "by_experiment", None)
        return (len(layout[0]) + 1, len(layout[0]) + 1, len(layout)) if layout else ()

    def count_step_evaluations(self, parameter_count: int) -> int:
        """Return the evaluations in one step. Each derivative counts as one."""
        if self.block_shape:  # One pass differentiates every experiment.
            parameter_count = self.block_shape[0] - 1
        return 1 + parameter_count + (1 + self.linear_pass_count if self.linear else 0)

    @property
    def linear_pass_count(self) -> int:
        """The number of derivatives that `solve_linear` computes."""
        if self.block_shape:
            return len(set(self.linear) & set(self.objective.layout.by_experiment[0]))
        return len(self.linear)


class WeightDecay(NamedTuple):
    """A heavy-tailed prior about 0 that shapes each step. Acceptance uses the loss alone."""

    strength: Any  # A value costs this times the loss magnitude times log(width² + value²).
    widths: Any  # float[parameters, 1]


class StoppingCriteria(NamedTuple):
    """When a start stops. Each field is a scalar, or has one entry for each group.

    The batch is either one group of competing starts, or one start for each group.
    """

    max_iterations: Any
    tolerance: Any  # The minimum predicted reduction, as a fraction of the loss magnitude.
    target_loss: Any  # The whole group stops once one of its starts reaches it.
    cutoff_loss: Any  # Starts that cannot reach it are abandoned. NaN disables this.
    # The loss magnitude is `unit`, or the distance from `origin` if `unit` is 0.
    origin: Any = np.float64(0)
    unit: Any = np.float64(0)
    # A start is abandoned if this many steps at its mean reduction would not reach the group's
    # minimum, provided that it has taken more than `min_iterations`.
    lookahead: Any = np.float64(15)
    min_iterations: Any = np.int32(1)

    def get_magnitude(self, losses: jax.Array) -> jax.Array:
        """Return the loss scale that `tolerance` multiplies."""
        return jnp.where(self.unit > 0, self.unit, jnp.abs(losses - self.origin))


class Solutions(NamedTuple):
    """Each start's best point, which is never worse than the start."""

    values: Any  # float[parameters, *batch]
    losses: Any  # inf for a start that was not run.
    iterations: Any
    pivots: Any  # Near 1 if the linear parameters' columns are orthogonal, and 0 if collinear.


class SolverState(NamedTuple):
    """A resumable local solve. It begins with the fields of `Solutions`."""

    values: Any
    losses: Any
    iterations: Any
    pivots: Any
    gram: Any
    scales: Any  # The diagonal that `damping` multiplies.
    damping: Any
    mean_reduction: Any  # An exponential moving average of the loss reduction per step.
    rejection_count: Any
    trial: Any
    predicted_reduction: Any  # At `trial`.
    is_active: Any

    @property
    def solutions(self) -> Solutions:
        return Solutions(*self[: len(Solutions._fields)])


def solve_locally(
    config: SolverConfig, data: Any, bounds: Any, starts: Any, is_free: Any, criteria: Any
) -> Solutions:
    """Minimize from `starts`, float[parameters, batch]. See `advance_solver`."""
    state, step_count = init_solver(config, starts), jnp.max(criteria.max_iterations)
    return advance_solver(config, data, bounds, state, is_free, criteria, step_count).solutions


def init_solver(config: SolverConfig, starts: Any) -> SolverState:
    """Return the state before the first step, in NumPy or JAX. A start with NaN is not run."""
    xp, (parameter_count, batch_size) = starts.__array_namespace__(), starts.shape
    zeros, counts = xp.zeros(batch_size), xp.zeros(batch_size, dtype=xp.int32)
    return SolverState(
        values=starts,
        losses=zeros + np.inf,
        iterations=counts,
        pivots=zeros + 1,
        gram=xp.zeros(
            (*(config.block_shape or (parameter_count + 1, parameter_count + 1)), batch_size)
        ),
        scales=xp.zeros_like(starts),
        damping=zeros + 1e-2,
        mean_reduction=zeros,
        rejection_count=counts,
        trial=starts,
        predicted_reduction=zeros + 1,
        is_active=~xp.isnan(starts).any(axis=0),
    )


def advance_solver(
    config: SolverConfig,
    data: Any,
    bounds: tuple[Any, Any],
    state: SolverState,
    is_free: Any,
    criteria: StoppingCriteria,
    step_count: Any,
    weight_decay: WeightDecay | None = None,
) -> SolverState:
    """Take up to `step_count` steps. The result does not depend on their division among calls.

    `bounds` is (lower, upper), each float[parameters]. A value stays at its start unless
    `is_free`, which broadcasts to bool[parameters, batch].
    """
    lower, upper = (jnp.where(is_free, bound[:, None], state.values) for bound in bounds)

    def take_step(carry: tuple[SolverState, Any]) -> tuple[SolverState, Any]:
        state, remaining_steps = carry
        state = _accept_step(config, state, *_evaluate_trial(config, state, data, (lower, upper)))
        if config.is_log_scaled:
            state = _propose_log_scaled_step(config.objective, state, data.axes, lower, upper)
        else:
            state = _propose_step(config, state, criteria, weight_decay, lower, upper)
        is_active = state.is_active & _should_continue(state, criteria)
        return state._replace(is_active=is_active), remaining_steps - 1

    def has_work(carry: tuple[SolverState, Any]) -> jax.Array:
        return jnp.any(carry[0].is_active) & (carry[1] > 0)

    return lax.while_loop(has_work, take_step, (state, step_count))[0]


def _evaluate_trial(
    config: SolverConfig, state: SolverState, data: Any, bounds: Any
) -> tuple[jax.Array, ...]:
    """Return the trial points, their losses and their Gram matrices."""
    trial = state.trial
    if config.is_log_scaled:  # The stiff integrator skips a candidate of NaN.
        trial = jnp.where(state.is_active, trial, jnp.nan)
    if config.linear:
        trial, _ = config.solve_linear(trial, data, bounds)
    return trial, *config.objective.compute_gram(trial, data, tuple(range(len(trial))))


@inline_jit_calls
def _accept_step(
    config: SolverConfig, state: SolverState, trial: jax.Array, losses: jax.Array, gram: jax.Array
) -> SolverState:
    """Accept each trial that lowers the loss, and update the damping by Nielsen's rule."""
    losses = finite_or_inf(losses)
    is_accepted, is_first = state.is_active & (losses < state.losses), state.iterations == 0
    reduction = jnp.where(is_accepted & ~is_first, state.losses - losses, 0)
    rejection_count = jnp.where(is_accepted, 0, state.rejection_count + 1)
    factor = jnp.maximum(0.1, 1 - (2 * reduction / state.predicted_reduction - 1) ** 3)
    factor = jnp.where(is_accepted, factor, 2 << rejection_count)
    smoothing = 0.8 if config.is_log_scaled else 0.5  # Uniform damping often crosses a plateau.
    mean_reduction = jnp.where(is_accepted, smoothing, 0.9) * state.mean_reduction
    return state._replace(
        values=jnp.where(is_accepted, trial, state.values),
        losses=jnp.where(is_accepted, losses, state.losses),
        gram=jnp.where(is_accepted, gram, state.gram),
        damping=jnp.where(is_first, state.damping, jnp.maximum(state.damping * factor, 1e-15)),
        mean_reduction=mean_reduction + (1 - smoothing) * reduction,
        rejection_count=rejection_count,
        iterations=state.iterations + state.is_active,
    )


@inline_jit_calls
def _propose_step(
    config: SolverConfig,
    state: SolverState,
    criteria: StoppingCriteria,
    weight_decay: WeightDecay | None,
    lower: jax.Array,
    upper: jax.Array,
) -> SolverState:
    """Compute the next trial with Marquardt's damping."""
    model = create_quadratic(config.objective, state.gram, tuple(range(len(lower))))
    if weight_decay is not None and isinstance(model, DenseQuadratic):
        strength = weight_decay.strength * criteria.get_magnitude(state.losses)
        model = model.add_weight_decay(
            strength / (weight_decay.widths**2 + state.values**2), state.values
        )
    curvatures, pivots = model.curvatures, state.pivots
    if config.linear:  # They are undamped, which gives Kaufman's step for variable projection.
        reduced_curvatures, min_pivots = model.eliminate_parameters(config.linear)
        is_linear = np.isin(np.arange(len(lower)), config.linear)[:, None]
        curvatures = jnp.where(is_linear, 0, jnp.maximum(reduced_curvatures, RIDGE * curvatures))
        pivots = min_pivots if len(config.linear) > 1 else pivots
    # A scale decays by at most half in a step, or a parameter whose curvature vanishes diverges.
    scales = jnp.maximum(curvatures, 0.5 * state.scales)
    damping = state.damping * scales + 1e-15 * model.curvatures
    limits = lower - state.values, upper - state.values
    step = compute_bounded_step(model, damping, *limits, config.is_unbounded)
    return state._replace(
        scales=scales,
        trial=jnp.clip(state.values + step, lower, upper),
        predicted_reduction=-predict_loss_change(model, step),
        pivots=pivots,
    )


def _propose_log_scaled_step(
    objective: Any, state: SolverState, axes: Any, lower: jax.Array, upper: jax.Array
) -> SolverState:
    """Compute the next trial with Levenberg's damping.

    Marquardt's damping would move the insensitive parameters furthest.
    """
    model = create_quadratic(objective, state.gram, tuple(range(len(lower))))
    model, points = (
        model.rescale_axes(axes.compute_jacobian(state.values)),
        axes.to_points(state.values),
    )
    min_step, max_step = axes.to_points(lower) - points, axes.to_points(upper) - points
    initial_damping = jnp.sqrt(jnp.sum(model.gradient**2, axis=0)) / _MAX_STEP_LENGTH
    scale = jnp.where(state.iterations == 1, initial_damping / state.damping, state.scales[0])

    def shorten_step(carry: Any) -> Any:
        damping, step, is_too_long = carry
        diagonal = damping * scale + 1e-15 * model.curvatures
        step = jnp.where(
            is_too_long, compute_bounded_step(model, diagonal, min_step, max_step), step
        )
        is_too_long &= jnp.max(jnp.abs(step), axis=0) > _MAX_STEP_LENGTH
        return jnp.where(is_too_long, 4 * damping, damping), step, is_too_long & (damping < 1e30)

    carry = state.damping, jnp.zeros_like(points), state.is_active
    damping, step, _ = lax.while_loop(lambda carry: carry[2].any(), shorten_step, carry)
    stepped_values = jnp.where(step == 0, state.values, axes.to_values(points + step))
    trial = jnp.where(step <= min_step, lower, jnp.where(step >= max_step, upper, stepped_values))
    return state._replace(
        scales=scale + jnp.zeros_like(points),
        damping=damping,
        trial=jnp.clip(trial, lower, upper),
        predicted_reduction=-predict_loss_change(model, step),
    )


@inline_jit_calls
def _should_continue(state: SolverState, criteria: StoppingCriteria) -> jax.Array:
    is_one_group = jnp.size(criteria.cutoff_loss) == 1
    min_loss = jnp.min(state.losses) if is_one_group else state.losses
    deficit = state.losses - jnp.minimum(min_loss, criteria.cutoff_loss)
    rate = jnp.maximum(state.mean_reduction, state.predicted_reduction * (state.iterations < 4))
    is_behind = (deficit > criteria.lookahead * rate) & (state.iterations > criteria.min_iterations)
    # Rounding can make a lightly damped step predict an increase. More damping corrects that.
    threshold = criteria.tolerance * criteria.get_magnitude(state.losses)
    return (
        (jnp.abs(state.predicted_reduction) > threshold)
        & ~is_behind
        & (min_loss > criteria.target_loss)
        & (state.rejection_count < _MAX_REJECTIONS)
        & (state.iterations < criteria.max_iterations)
    )
