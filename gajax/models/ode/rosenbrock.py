"""The stiff integrator: Hairer and Wanner's RODAS4, an L-stable method with error control."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from gajax.models.ode.integrators import Derivatives, Integrator, StateVector
from gajax.models.ode.jacobian import TracedRates
from gajax.models.ode.sparse_lu import SparseLU
from gajax.records import Floats

_GAMMA = 0.25
_FIFTH_STAGE = 1.221224509226641, 6.019134481288629, 12.53708332932087, -0.687886036105895
# For each stage, the coefficients of the earlier stages in its state and in its right-hand side.
_TABLEAU = [
    ((), ()),
    ((1.544,), (-5.6688,)),
    ((0.9466785280815826, 0.2557011698983284), (-2.430093356833875, -0.2063599157091915)),
    (
        (3.314825187068521, 2.896124015972201, 0.9986419139977817),
        (-0.1073529058151375, -9.594562251023355, -20.47028614809616),
    ),
    (_FIFTH_STAGE, (7.496443313967647, -10.24680431464352, -33.99990352819905, 11.7089089320616)),
    (
        (*_FIFTH_STAGE, 1.0),
        (
            8.083246795921522,
            -7.981132988064893,
            -31.52159432874371,
            16.31930543123136,
            -6.058818238834054,
        ),
    ),
]
_STATE_COEFFICIENTS, _RHS_COEFFICIENTS = np.array(
    [[np.pad(c, (0, 5 - len(c))) for c in s] for s in _TABLEAU]
).swapaxes(0, 1)


class SharedStepTolerance(NamedTuple):
    """A tolerance for the first candidate, whose steps all take, so that differences are smooth."""

    tolerance: Any


class _ControllerState(NamedTuple):
    """The state of the step-size controller."""

    h: jax.Array  # float[batch]
    peaks: jax.Array  # float[states, batch]: each state's maximum magnitude so far.


class Rosenbrock(Integrator):
    """The adaptive integrator for stiff equations. Its resolution is a tolerance."""

    order, is_adaptive = 3, True  # The order at which the error falls with `steps`.

    def initialize_controller(self, state: StateVector) -> _ControllerState:
        return _ControllerState(jnp.full_like(state[0], jnp.inf), jnp.zeros_like(jnp.stack(state)))

    def integrate_interval(
        self,
        rates: Derivatives,
        state: StateVector,
        controller_state: Any,
        interval: Any,
        resolution: Any,
    ) -> tuple[StateVector, Any]:
        return _integrate_adaptively(
            rates, state, interval[0], interval[1], controller_state, resolution
        )

    def compute_resolution(self, steps: int, sample_interval: float) -> Floats:
        return np.array(1e-3 / steps**3)

    def choose_initial_steps(self, interval_count: int) -> int:
        return 8

    def describe_method(self, resolution: float) -> str:
        return f"stiff method at tolerance {resolution:.0e}"


def _integrate_adaptively(
    rates: Derivatives,
    state: StateVector,
    start: Any,
    end_time: Any,
    controller_state: _ControllerState,
    tolerance: Any,
) -> tuple[StateVector, _ControllerState]:
    zeros = jnp.zeros_like(state[0])
    x = [*state, start + zeros]  # Time is the last state.
    traced_rates = TracedRates(lambda *x: [*rates(x[:-1], x[-1]), zeros + 1], x)
    lu_plan = SparseLU(traced_rates.pattern)
    durations = end_time - start + zeros
    control_duration, controlled_slice, time_scale = lax.stop_gradient(durations), slice(None), 1.0
    if isinstance(tolerance, SharedStepTolerance):
        (tolerance,), controlled_slice = tolerance, slice(1)
        control_duration = jnp.max(
            jnp.where(control_duration > 0, control_duration, 0), keepdims=True
        )
    time_scale = durations / jnp.where(control_duration > 0, control_duration, 1)
    # A candidate that needs more steps than this between two samples counts as diverged.
    max_steps = 15 / jnp.cbrt(tolerance)

    def attempt_step(carry: Any) -> Any:
        x, (h, peaks), remaining_time, step_count = carry
        step_size = jnp.where(h < remaining_time, h, remaining_time)
        is_advancing = (remaining_time > 0) & (time_scale > 0)
        new_x, error = _take_step(
            traced_rates, lu_plan, x, jnp.where(is_advancing, step_size * time_scale, 1)
        )

        old_values, new_values, error = (
            lax.stop_gradient(a[:-1, controlled_slice]) for a in (x, new_x, error)
        )
        magnitude = jnp.maximum(jnp.abs(old_values), jnp.abs(new_values))
        # A state that starts at zero has no magnitude yet, so estimate one from its growth.
        max_magnitude, growth = (
            jnp.max(magnitude, axis=0),
            jnp.abs(new_values - old_values) * (control_duration / step_size),
        )
        min_magnitude = jnp.minimum(1e-6 * max_magnitude, 1e-3 * growth) + 1e-14 * max_magnitude
        allowed_error = (
            tolerance * (magnitude + tolerance * peaks + min_magnitude) + jnp.finfo(x.dtype).tiny
        )
        ratios = jnp.abs(error) / allowed_error
        error_ratio = jnp.max(jnp.where(ratios == ratios, ratios, jnp.inf), axis=0)
        error_ratio = jnp.where(is_advancing[controlled_slice], error_ratio, 0)
        is_accepted = (error_ratio <= 1) & (remaining_time > 0)
        proposed_step = step_size * jnp.clip(0.9 * lax.rsqrt(jnp.sqrt(error_ratio)), 0.05, 8)
        # A step that was truncated to end at a sample is a poor estimate of the next one.
        h = jnp.where(
            (remaining_time <= 0) | (is_accepted & (step_size < h) & (proposed_step < h)),
            h,
            proposed_step,
        )
        remaining_time = jnp.where(is_accepted, remaining_time - step_size, remaining_time)
        has_diverged = (h < 1e-18 * control_duration) | ~jnp.isfinite(old_values).all(axis=0)
        has_diverged = (remaining_time > 0) & (has_diverged | (step_count >= max_steps))
        x = jnp.where(has_diverged, jnp.nan, jnp.where(is_accepted & is_advancing, new_x, x))
        peaks = jnp.where(is_accepted, jnp.maximum(peaks, magnitude), peaks)
        return (
            x,
            _ControllerState(h, peaks),
            jnp.where(has_diverged, 0, remaining_time),
            step_count + 1,
        )

    control = _ControllerState(
        controller_state.h[controlled_slice], controller_state.peaks[:, controlled_slice]
    )
    carry = jnp.stack(x), control, control_duration, 0
    final_x, control, _, _ = lax.while_loop(lambda c: (c[2] > 0).any(), attempt_step, carry)
    return tuple(final_x[:-1]), _ControllerState(control.h + zeros, control.peaks + zeros)


def _take_step(traced_rates: TracedRates, lu_plan: SparseLU, x: jax.Array, h: jax.Array) -> Any:
    """Return the state after a step `h`, and its error. A poor pivot makes the step be rejected."""
    is_diagonal, inverse_step = (lu_plan.rows == lu_plan.columns)[:, None], 1 / h
    jacobian = traced_rates.compute_jacobian(x, lu_plan.rows, lu_plan.columns)
    factors = lu_plan.factor_matrix(jnp.where(is_diagonal, inverse_step / _GAMMA, 0) - jacobian)

    def combine_stages(coefficients: Any, stages: jax.Array) -> jax.Array:
        return sum((coefficients[n] * stages[n] for n in range(1, 5)), coefficients[0] * stages[0])

    def compute_stage(n: jax.Array, stages: jax.Array) -> jax.Array:
        state_coefficients, rhs_coefficients = (
            jnp.asarray(table, x.dtype)[n] for table in (_STATE_COEFFICIENTS, _RHS_COEFFICIENTS)
        )
        rhs = (
            traced_rates(x + combine_stages(state_coefficients, stages))
            + combine_stages(rhs_coefficients, stages) * inverse_step
        )
        return lax.dynamic_update_index_in_dim(
            stages, jnp.stack(lu_plan.solve_system(factors, list(rhs))), n, 0
        )

    stages = lax.fori_loop(
        np.uint32(0), np.uint32(6), compute_stage, jnp.zeros((6, *x.shape), x.dtype)
    )
    return x + combine_stages(_STATE_COEFFICIENTS[-1].tolist(), stages) + stages[-1], stages[-1]
