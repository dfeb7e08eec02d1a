"""Locates the time at which a reset's condition becomes true.

Each segment is one step, so that a brief crossing is detected. A step that crosses is retried at
other lengths, until the bracket is within `CROSSING_TOLERANCE`. Within that, state and time are
interpolated, which gives them the derivatives of the implicit function theorem.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from gajax.equations.roots import Bracket, select_pytree

CROSSING_TOLERANCE = 1e-6  # As a fraction of a step.
# The state ends this fraction of the tolerance past a root, so that its condition holds.
_OVERSHOOT = 1e-4
ARMED = -1.0  # A reset's latch. Any other value is the time from which it may be armed again.
# A candidate whose conditions trigger more often would delay the batch, and counts as diverged.
INITIAL_CROSSING_BUDGET, CROSSING_BUDGET_PER_ROW = 500, 2


class ConditionValue(NamedTuple):
    """The truth value and signed distance of a condition at one time."""

    holds: jax.Array
    excess: jax.Array  # It passes through zero where the condition turns true.


def rearm_latches(
    latches: Sequence[jax.Array], condition_values: Sequence[ConditionValue], time: Any
) -> list[jax.Array]:
    """Return `latches`, with those armed whose conditions are false again at `time`."""
    pairs = zip(latches, condition_values, strict=True)
    return [
        jnp.where(~condition_value.holds & (time >= latch), ARMED, latch)
        for latch, condition_value in pairs
    ]


class EventLocator(NamedTuple):
    """The state of each candidate's search for a crossing."""

    bracket: Bracket
    is_locating: jax.Array
    is_near: jax.Array  # Whether the next segment has minimal length, next to a crossing.

    @classmethod
    def from_zeros(cls, zeros: jax.Array) -> EventLocator:
        return cls(Bracket.from_endpoints(*[zeros] * 4), zeros != 0, zeros != 0)

    def propose_end_time(
        self, start: Any, latest_time: Any, step: Any, is_located: jax.Array
    ) -> jax.Array:
        """Return the end time of the segment that begins at `start`, which is at most
        `latest_time`.
        """
        tolerance, (lower_bound, upper_bound) = CROSSING_TOLERANCE * step, self.bracket.endpoints
        length = jnp.where(self.is_near, tolerance, step)
        default_end = jnp.where(
            start + length * (1 + 1e-9) < latest_time, start + length, latest_time
        )
        trial_time = self.bracket.propose_point(
            (lower_bound + upper_bound) / 2,
            lower_bound + tolerance / 5,
            upper_bound - tolerance / 5,
        )
        trial_time = jnp.where(is_located | self.has_converged(step), lower_bound, trial_time)
        return jnp.where(self.is_locating, jnp.maximum(trial_time, start), default_end)

    def has_converged(self, step: Any) -> jax.Array:
        """Return whether each candidate's bracket is within the crossing tolerance of `step`."""
        lower_bound, upper_bound = self.bracket.endpoints
        return self.is_locating & (upper_bound - lower_bound <= CROSSING_TOLERANCE * step / 2)

    def update_bracket(
        self,
        interval: tuple[Any, Any],
        step: Any,
        is_located: jax.Array,
        is_armed: jax.Array,
        start_values: ConditionValue,
        end_values: ConditionValue,
    ) -> tuple[EventLocator, jax.Array, jax.Array, jax.Array]:
        """Update the search from the condition values at both ends of the segment `interval`.

        `is_armed` is bool[conditions, batch]. Return the locator, the candidates that accept the
        segment, the fraction of it that they accept, and the conditions that trigger.
        """
        start, end_time = lax.stop_gradient(interval)
        # A state that diverges after its threshold also counts as a crossing.
        has_crossed = is_armed & (
            end_values.holds | (jnp.isnan(end_values.excess) & ~jnp.isnan(start_values.excess))
        )
        smallest_normal = jnp.finfo(end_time.dtype).tiny

        def compute_max_excess(condition_value: ConditionValue, has_crossed: Any) -> jax.Array:
            excess = lax.stop_gradient(
                jnp.max(jnp.where(is_armed, condition_value.excess, -jnp.inf), axis=0)
            )
            return jnp.where(
                has_crossed,
                jnp.maximum(excess, smallest_normal),
                jnp.minimum(excess, -smallest_normal),
            )

        is_minimal = end_time <= start + 1.01 * CROSSING_TOLERANCE * step
        is_trial = self.is_locating & ~is_located
        is_accepted = ~is_trial & (is_minimal | ~has_crossed.any(axis=0))
        value = compute_max_excess(end_values, has_crossed.any(axis=0))
        new_bracket = Bracket.from_endpoints(
            end_time, start, value, compute_max_excess(start_values, False)
        )
        bracket = select_pytree(is_trial, self.bracket.insert_point(end_time, value), new_bracket)

        is_triggered = has_crossed & is_accepted
        excess_change = end_values.excess - start_values.excess
        fractions = -start_values.excess / jnp.where(excess_change > 0, excess_change, 1)
        # jnp.clip would halve the derivative where a segment begins or ends exactly at the root.
        fractions = jnp.where(fractions < 0, 0, jnp.where(fractions > 1, 1, fractions))
        fraction = jnp.max(
            jnp.where(is_triggered, jnp.where(excess_change > 0, fractions, 1), 0), axis=0
        )
        fraction += lax.stop_gradient(jnp.minimum(_OVERSHOOT, 1 - fraction))
        has_fired = is_triggered.any(axis=0)
        locator = EventLocator(bracket, ~is_accepted, is_accepted & (is_located | has_fired))
        return locator, is_accepted, jnp.where(has_fired, fraction, 1), is_triggered
