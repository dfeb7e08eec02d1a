"""Accumulates normal equations without storing a Jacobian.

With v = (a residual's derivatives, the residual), they are the sum of weight·v·vᵀ over the samples,
as float[P + 1, P + 1, batch].
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

# Adding each v·vᵀ as it comes would spend most of the time loading and storing the matrix.
_BUFFER_SIZE = 8
_MAX_UNBUFFERED_SIZE = 5  # Up to this matrix size, buffering costs more compile time than it saves.


class Accumulator(NamedTuple):
    """The accumulated loss and normal matrix."""

    loss: jax.Array
    matrix: jax.Array

    def add_row(self, derivatives: jax.Array, residual: jax.Array, weight: Any) -> Accumulator:
        """Return the accumulator with one weighted residual and its `derivatives` added."""
        v = lax.optimization_barrier(_create_weighted_vector(derivatives, residual, weight))
        return Accumulator(self.loss, self.matrix + v[:, None] * v[None])


class PendingRows(NamedTuple):
    """The accumulated loss, and a buffer of weighted vectors not yet added to the matrix."""

    loss: jax.Array
    vectors: jax.Array  # float[buffer size, P + 1, batch]
    vector_count: Any

    def add_row(self, derivatives: jax.Array, residual: jax.Array, weight: Any) -> PendingRows:
        """Return the buffer with one weighted residual and its `derivatives` appended."""
        v = _create_weighted_vector(derivatives, residual, weight)
        vectors = lax.dynamic_update_index_in_dim(self.vectors, v, self.vector_count, 0)
        return PendingRows(self.loss, vectors, self.vector_count + 1)


def _create_weighted_vector(derivatives: jax.Array, residual: jax.Array, weight: Any) -> jax.Array:
    """Return sqrt(weight)·(derivatives, residual), with zero for nonfinite entries."""
    v = jnp.concatenate([derivatives, residual[None]]) * jnp.sqrt(weight)
    return jnp.where(jnp.isfinite(v), v, 0)


def accumulate_rows(
    terms_per_row: int, advance: Callable[..., Any], carry: Any, row_count: jax.Array
) -> Any:
    """Update `carry`, `(state, (loss, matrix))`, by `row_count` calls of `advance(carry, n)`."""
    state, (loss, matrix) = carry
    if len(matrix) <= _MAX_UNBUFFERED_SIZE:
        carry = state, Accumulator(loss, matrix)
        state, accumulator = lax.fori_loop(
            np.int32(0), row_count, lambda n, c: advance(c, n), carry
        )
        return state, tuple(accumulator)
    rows_per_batch = max(1, _BUFFER_SIZE // terms_per_row)

    def accumulate_batch(batch_index: jax.Array, carry: Any) -> Any:
        state, (loss, matrix) = carry
        batch = PendingRows(
            loss, jnp.zeros((rows_per_batch * terms_per_row, *matrix.shape[1:])), np.uint32(0)
        )
        first_row, end_row = (
            batch_index * rows_per_batch,
            jnp.minimum((batch_index + 1) * rows_per_batch, row_count),
        )
        state, batch = lax.fori_loop(first_row, end_row, lambda n, c: advance(c, n), (state, batch))
        return state, (batch.loss, sum((v[:, None] * v[None] for v in batch.vectors), matrix))

    return lax.fori_loop(
        np.int32(0), (row_count + rows_per_batch - 1) // rows_per_batch, accumulate_batch, carry
    )
