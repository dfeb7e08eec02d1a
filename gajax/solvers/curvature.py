"""Two quasi-Newton Hessian approximations. Each proposes a step, and is updated from it.

`step_limits` is the pair of the minimum and the maximum step along each axis.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

MAX_DENSE_DIMENSION = 128
_HISTORY_LENGTH = 12
_INITIAL_STEP = 0.1


def init_hessian(dimension: int) -> DenseBFGS | LimitedMemoryBFGS:
    """Return the initial Hessian approximation: BFGS or L-BFGS, depending on `dimension`."""
    if dimension <= MAX_DENSE_DIMENSION:
        return DenseBFGS(np.zeros((dimension, dimension)), np.zeros(dimension))
    return LimitedMemoryBFGS(
        np.zeros((_HISTORY_LENGTH, dimension)), np.zeros((_HISTORY_LENGTH, dimension)), np.int32(0)
    )


def _is_at_active_bound(gradient: jax.Array, step_limits: Any) -> jax.Array:
    return jnp.where(gradient > 0, step_limits[0] >= 0, step_limits[1] <= 0)


def _compute_initial_step_length(gradient: jax.Array, step_limits: Any) -> jax.Array:
    return _INITIAL_STEP / jnp.maximum(
        jnp.max(jnp.abs(gradient) * ~_is_at_active_bound(gradient, step_limits)), 1e-300
    )


class DenseBFGS(NamedTuple):
    """BFGS on a root of the inverse Hessian, which halves the digits lost to conditioning."""

    root: Any  # All zeros before the first step.
    heading: Any  # `root @ heading` is the last proposed step.

    def propose_step(self, gradient: jax.Array, step_limits: Any) -> tuple[DenseBFGS, jax.Array]:
        """Return the updated model and a step to its minimum, fixing each axis that hits a bound.

        Clipping the step at the bounds instead would move it out of an ill-conditioned basin.
        """
        dimension = len(gradient)
        initial_root = jnp.sqrt(_compute_initial_step_length(gradient, step_limits)) * jnp.eye(
            dimension
        )
        root = jnp.where(self.root.any(), self.root, initial_root)
        target, is_fixed = (
            -jnp.sum(gradient[:, None] * root, 0),
            _is_at_active_bound(gradient, step_limits),
        )

        def advance_to_bound(carry: Any) -> Any:
            root_step, step, projector, is_free, _ = (
                carry  # `projector` maps onto the free subspace.
            )
            remaining_step = jnp.sum(projector * (target - root_step), 1)
            direction = jnp.where(is_free, jnp.sum(root * remaining_step, 1), 0)
            limit = jnp.where(direction < 0, step_limits[0], step_limits[1])
            fractions = jnp.where(
                direction != 0, jnp.maximum((limit - step) / direction, 0), jnp.inf
            )
            fractions = jnp.where(is_fixed & is_free, -1, fractions)
            axis, fraction = jnp.argmin(fractions), jnp.clip(jnp.min(fractions), 0, 1)
            is_blocking = (jnp.arange(dimension) == axis) & (fraction < 1)
            step = jnp.where(is_blocking & ~is_fixed, limit, step + fraction * direction)
            normal_vector = jnp.sum(projector * root[axis], 1)
            projector -= (
                normal_vector[:, None]
                * normal_vector
                / jnp.maximum(jnp.sum(normal_vector**2), 1e-300)
            )
            return (
                root_step + fraction * remaining_step,
                step,
                projector,
                is_free & ~is_blocking,
                fraction < 1,
            )

        initial_carry = (
            jnp.zeros(dimension),
            jnp.zeros(dimension),
            jnp.eye(dimension),
            jnp.ones(dimension, bool),
            True,
        )
        root_step, step, *_ = lax.while_loop(
            lambda carry: carry[-1], advance_to_bound, initial_carry
        )
        return DenseBFGS(root, root_step), step

    def update_hessian(self, step: jax.Array, gradient_difference: jax.Array) -> DenseBFGS:
        """Return the BFGS update for `step`, a multiple of the proposed step."""
        step_curvature, transformed_difference = (
            jnp.sum(step * gradient_difference),
            jnp.sum(gradient_difference[:, None] * self.root, 0),
        )
        # BFGS quickly corrects steps that are too long, but not steps that are too short.
        scale = jnp.sqrt(jnp.clip(step_curvature / jnp.sum(transformed_difference**2), 1, 4))
        normalized_step = self.heading / jnp.sqrt(step_curvature * jnp.sum(self.heading**2))
        root = scale * self.root + step[:, None] * (
            normalized_step - scale * transformed_difference / step_curvature
        )
        return self._replace(root=jnp.where(jnp.isfinite(root).all(), root, self.root))


class LimitedMemoryBFGS(NamedTuple):
    """L-BFGS, whose cost is linear in the dimension."""

    steps: Any  # float[history, dimension]: a ring buffer of the latest steps,
    turns: Any  # and of their gradient differences.
    count: Any

    def propose_step(
        self, gradient: jax.Array, step_limits: Any
    ) -> tuple[LimitedMemoryBFGS, jax.Array]:
        """Return the model and the two-loop recursion's step, on the axes with no active bound."""
        is_free, pair_count = (
            ~_is_at_active_bound(gradient, step_limits),
            jnp.minimum(self.count, _HISTORY_LENGTH),
        )

        def get_correction_pair(age: Any) -> tuple[jax.Array, jax.Array, jax.Array]:
            index = (self.count - 1 - age) % _HISTORY_LENGTH
            step, gradient_difference = self.steps[index] * is_free, self.turns[index] * is_free
            step_curvature = jnp.sum(step * gradient_difference)
            return (
                step,
                gradient_difference,
                jnp.where(step_curvature > 1e-290, 1 / step_curvature, 0),
            )

        def run_backward_step(age: jax.Array, carry: Any) -> Any:
            (direction, alphas), (step, gradient_difference, rho) = carry, get_correction_pair(age)
            alpha = rho * jnp.sum(step * direction)
            return direction - alpha * gradient_difference, lax.dynamic_update_index_in_dim(
                alphas, alpha, age, 0
            )

        def run_forward_step(iteration: jax.Array, direction: jax.Array) -> jax.Array:
            step, gradient_difference, rho = get_correction_pair(pair_count - 1 - iteration)
            return direction + step * (
                alphas[pair_count - 1 - iteration] - rho * jnp.sum(gradient_difference * direction)
            )

        initial_carry = -gradient * is_free, jnp.zeros(_HISTORY_LENGTH)
        direction, alphas = lax.fori_loop(np.int32(0), pair_count, run_backward_step, initial_carry)
        _, gradient_difference, rho = get_correction_pair(0)
        initial_scale = jnp.where(
            rho > 0,
            1 / rho / jnp.sum(gradient_difference**2),
            _compute_initial_step_length(gradient, step_limits),
        )
        direction = lax.fori_loop(
            np.int32(0), pair_count, run_forward_step, initial_scale * direction
        )
        return self, jnp.where(_is_at_active_bound(-direction, step_limits), 0, direction)

    def update_hessian(self, step: jax.Array, gradient_difference: jax.Array) -> LimitedMemoryBFGS:
        """Store `step` and `gradient_difference` if their dot product is positive."""
        index, is_convex = self.count % _HISTORY_LENGTH, jnp.sum(gradient_difference * step) > 0

        def store_row(buffer: jax.Array, row: jax.Array) -> jax.Array:
            row = jnp.where(is_convex, row, buffer[index])
            return lax.dynamic_update_index_in_dim(buffer, row, index, 0)

        buffers = store_row(self.steps, step), store_row(self.turns, gradient_difference)
        return LimitedMemoryBFGS(*buffers, self.count + is_convex)
