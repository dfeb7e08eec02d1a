"""Finds a steady state by integrating over growing intervals, with a convergence test after each.

Newton's method would fail on a conservation law, and could converge to an unstable state.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from gajax.models.ode.integrators import StateVector

_FIRST_INTERVAL, _GROWTH_FACTOR, _MAX_TIME = 1e-3, 10.0, 1e20
# A state is steady if its relative change over the last interval is below the first tolerance, and
# its fluxes cancel to the second. Rounding drifts along a conservation law, so a tighter balance
# allows a larger change.
_STEADY_TOLERANCES = (1e-7, 1e-9), (1e-3, 1e-13)
_PERTURBATION = 1e-6
# A steady candidate continues for this many intervals while others are not steady, so that nearby
# candidates are treated consistently. More would only add drift.
_MAX_STEADY_INTERVALS = 2


class SteadyStateSearch(NamedTuple):
    """The progress of each candidate toward a steady state."""

    end_time: jax.Array  # The end of the current interval.
    previous_state: jax.Array  # float[states, batch], at the start of the interval.
    peak: jax.Array  # Each state's maximum magnitude so far.
    steady_count: jax.Array  # The number of intervals for which it has been steady.

    @classmethod
    def from_state(cls, state: StateVector) -> SteadyStateSearch:
        x = lax.stop_gradient(jnp.stack(state))
        zeros = jnp.zeros_like(x[0])
        return cls(zeros + _FIRST_INTERVAL, x, jnp.abs(x), zeros)

    def update_convergence(
        self,
        rates: Callable[[StateVector], StateVector],
        state: StateVector,
        segment_end: Any,
        has_pending_event: Any,
    ) -> tuple[SteadyStateSearch, jax.Array]:
        """Return the search after a segment up to `segment_end`, and which candidates have no
        steady state.

        `has_pending_event` marks the candidates that cannot be steady yet.
        """
        x = lax.stop_gradient(jnp.stack(state))
        peak = jnp.maximum(self.peak, jnp.abs(x))
        magnitude = jnp.abs(x) + 1e-3 * peak + 1e-9 * peak.max(axis=0)
        # A perturbation measures the fluxes that cancel in each rate, independently of the time
        # unit.
        indices = np.arange(len(x))[:, None]
        perturbation = _PERTURBATION * (-1.0) ** indices * (1 + indices * 0.618034 % 1)
        net_rates, perturbed_rates = (
            jnp.stack(rates(tuple(point))) for point in (x, x + perturbation * magnitude)
        )
        state_change, fluxes = (
            jnp.abs(x - self.previous_state),
            jnp.abs(perturbed_rates - net_rates) / _PERTURBATION,
        )
        is_steady = jnp.stack(
            [
                (state_change <= change_tolerance * magnitude)
                & (jnp.abs(net_rates) <= flux_tolerance * fluxes)
                for change_tolerance, flux_tolerance in _STEADY_TOLERANCES
            ]
        ).any(axis=0)
        steady_count = jnp.where(
            is_steady.all(axis=0) & ~has_pending_event, self.steady_count + 1, 0
        )
        is_interval_complete = (segment_end >= self.end_time) & (
            self.steady_count < _MAX_STEADY_INTERVALS
        )
        has_diverged = ~jnp.isfinite(x).all(axis=0) | (
            is_interval_complete & (steady_count == 0) & (segment_end > _MAX_TIME)
        )
        steady_count = jnp.where(
            has_diverged,
            _MAX_STEADY_INTERVALS,
            jnp.where(is_interval_complete, steady_count, self.steady_count),
        )
        end_time = jnp.where(is_interval_complete, _GROWTH_FACTOR * self.end_time, self.end_time)
        end_time = jnp.where(
            steady_count < _MAX_STEADY_INTERVALS, end_time, lax.stop_gradient(segment_end)
        )
        return SteadyStateSearch(
            end_time, jnp.where(is_interval_complete, x, self.previous_state), peak, steady_count
        ), has_diverged
