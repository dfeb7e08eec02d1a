"""The training loss, on all rows or on batches, and its gradient by the cheapest method."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from gajax.methods.gradient.batches import Batches

# The losses, their gradients, and the model's states at the end of chained windows.
type LossEvaluation = tuple[jax.Array, jax.Array, tuple[jax.Array, ...]]


class TrainingLoss(NamedTuple):
    """The static configuration of the training loss. Values are float[free parameters, lanes]."""

    objective: Any  # With loops of fixed length, if it has reverse derivatives.
    derivative: str | None = "reverse"  # Or "forward", or none at all.
    batches: Batches | None = None
    # Whether a lane's rows are vectorized, which turns its sums into matrix products. Otherwise the
    # lanes are vectorized and the rows are a loop, which is far faster for a small model.
    is_wide: bool = False
    is_dynamic: bool = False

    def compute_full_loss(self, values: jax.Array, data: Any, windows: Any) -> jax.Array:
        """Return the losses on all rows of `data`. A static model has one window for each row."""
        if not self.is_wide or self.is_dynamic:
            return self.objective.compute_losses(values, data)
        return self._compute_vectorized_windows(values, data, windows, None)[
            0
        ] + self.compute_prior(values, data)

    def compute_loss_and_gradient(
        self, values: jax.Array, data: Any, windows: Any, keys: Any, steps: Any, states: Any
    ) -> LossEvaluation:
        """Evaluate the batch of each seed's step, or all rows if there are no batches.

        `keys` is uint32[2, seeds] and `steps` int[seeds]. The lanes of a seed are adjacent.
        """
        if self.batches is None:
            return self.differentiate_loss(
                lambda x: (self.compute_full_loss(x, data, windows), ()), values
            )
        window_count = windows.shape[1]
        batch_windows = windows[:, self.batches.select_windows(keys, steps, window_count)]
        batch_windows = batch_windows.repeat(values.shape[1] // len(steps), -1)
        return self.differentiate_loss(
            lambda x: self.compute_batch_loss(x, data, batch_windows, window_count, states), values
        )

    def compute_batch_loss(
        self, values: jax.Array, data: Any, batch_windows: Any, window_count: int, states: Any
    ) -> Any:
        """Estimate the loss from `batch_windows`, int[2, batch, lanes]. Also return the states."""
        if self.is_wide:
            losses, states = self._compute_vectorized_windows(values, data, batch_windows, states)
        else:  # Each lane reads a different row.
            rows = (
                data.row_ranges[:, 0][batch_windows[0]] - data.row_ranges[0, 0] + batch_windows[1]
            )

            def scan_batch_rows(advance: Any, carry: Any, _: Any) -> Any:
                return lax.scan(lambda carry, n: (advance(carry, n), None), carry, rows)[0]

            losses = self.objective.run_custom_loop(values, data, 0, scan_batch_rows)
        return losses * (window_count / batch_windows.shape[1]) + self.compute_prior(
            values, data
        ), states

    def differentiate_loss(
        self, compute_losses: Callable[[jax.Array], Any], values: jax.Array
    ) -> Any:
        """Return (losses, gradients, auxiliary) of a function that returns (losses, auxiliary)."""
        if self.derivative is None:
            losses, auxiliary = compute_losses(values)
            return losses, jnp.zeros_like(values), auxiliary
        if self.derivative == "reverse":
            losses, pullback, auxiliary = jax.vjp(compute_losses, values, has_aux=True)
            return losses, pullback(jnp.ones_like(losses))[0], auxiliary

        def compute_directional_derivative(axis: jax.Array) -> Any:
            tangent = jnp.broadcast_to(axis[:, None], values.shape)
            return jax.jvp(compute_losses, (values,), (tangent,), has_aux=True)

        return jax.vmap(compute_directional_derivative, out_axes=(None, 0, None))(
            jnp.eye(len(values), dtype=values.dtype)
        )

    def compute_prior(self, values: jax.Array, data: Any) -> jax.Array:
        """Return the prior term: the part of the loss that depends on no data row."""
        return replace(self.objective, length=0).compute_losses(values, data)

    def _compute_vectorized_windows(
        self, values: jax.Array, data: Any, windows: Any, states: Any
    ) -> Any:
        def compute_lane_loss(values: jax.Array, windows: Any, states: Any) -> Any:
            compute_windows = jax.vmap(partial(self.compute_window_loss, values[:, None], data))
            losses, states = compute_windows(windows[0], windows[1], states)
            return losses.sum(), states

        window_axis = -1 if windows.ndim == 3 else None
        return jax.vmap(compute_lane_loss, (0, window_axis, -1), (0, -1))(values.T, windows, states)

    def compute_window_loss(
        self, values: jax.Array, data: Any, experiment: Any, offset: Any, saved_state: Any
    ) -> Any:
        """Return one lane's loss on one window, continuing from the leaves in `saved_state`."""
        batches = self.batches

        def scan_window_rows(advance: Any, carry: Any, row_count: jax.Array) -> Any:
            if batches is None or not self.is_dynamic:
                return None, (advance(carry, offset)[1], saved_state)

            def advance_row(carry: Any, n: jax.Array) -> Any:
                state, loss_sum = advance(carry, jnp.minimum(n, row_count - 1))
                return (state, jnp.where(n < row_count, loss_sum, carry[1])), None

            if saved_state:
                carry = _restore_model_state(advance, carry, saved_state, offset > 0), carry[1]
            rows = offset + jnp.arange(batches.length, dtype=np.int32)
            state, loss_sum = self.objective.scan_rows(advance_row, carry, rows)
            return None, (loss_sum, tuple(jax.tree.leaves(state)) if batches.is_chained else ())

        return self.objective.run_custom_loop(values, data, experiment, scan_window_rows)


def _restore_model_state(advance: Any, carry: Any, saved_state: Any, is_resumed: jax.Array) -> Any:
    """Return `saved_state` if it is finite and `is_resumed`. Loop-invariant leaves stay initial."""
    (leaves, structure), loss_sum = jax.tree.flatten(carry[0]), carry[1]

    def advance_leaves(*leaves: Any) -> Any:
        return advance((jax.tree.unflatten(structure, leaves), loss_sum), np.int32(0))[0]

    jaxpr = jax.make_jaxpr(advance_leaves)(*leaves).jaxpr
    varying_flags = [
        output_variable is not input_variable
        for input_variable, output_variable in zip(jaxpr.invars, jaxpr.outvars, strict=True)
    ]
    for saved_leaf in saved_state:
        is_resumed &= jnp.isfinite(saved_leaf).all()
    restored_leaves = [
        jnp.where(is_resumed, saved_leaf, initial_leaf) if is_varying else initial_leaf
        for initial_leaf, saved_leaf, is_varying in zip(
            leaves, saved_state, varying_flags, strict=True
        )
    ]
    return jax.tree.unflatten(structure, restored_leaves)
