"""Pruned evaluation of a pool on a long time series. It selects the same parents with less work.

Selection by rank needs only the D best. A sum of errors never decreases, so a chromosome is pruned
if its error on the first samples exceeds the total errors of D others. Duplicate chromosomes are
not evaluated again.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from gajax.ga.generation import Plan, State
from gajax.ga.selection import compute_ranks, find_smallest_indices, finite_or_inf, invert_ranks

SCREENING_RATIO = 64  # The ratio of all samples to those in the screening prefix.
_VECTOR_WIDTH = 16


def compute_pruned_errors(
    compute_errors: Callable[[jax.Array], jax.Array],
    compute_lower_bounds: Callable[[jax.Array], jax.Array],
    plan: Plan,
    previous: State,
    pool: jax.Array,
) -> jax.Array:
    """Return `compute_errors(pool)`, but inf for chromosomes that cannot be parents.

    `compute_lower_bounds` gives a lower bound of each error, and `previous` is the last generation.
    """
    population = plan.population
    lower_bounds = finite_or_inf(compute_lower_bounds(pool))
    duplicate_indices = _find_first_duplicates(pool, previous)
    min_width = -(-population // (5 * _VECTOR_WIDTH)) * _VECTOR_WIDTH
    widths = np.minimum(
        [0, min_width, 2 * min_width, population], population
    )  # Each is compiled, so there are few.

    def evaluate_batch(width: int, order: jax.Array) -> jax.Array:
        batch_errors = (
            finite_or_inf(compute_errors(pool[:, order[:width]])) if width else lower_bounds[:0]
        )
        return jnp.pad(batch_errors.astype(lower_bounds.dtype), (0, population - width))

    def copy_to_duplicates(errors: jax.Array) -> jax.Array:
        return jnp.concatenate([previous.errors, errors])[duplicate_indices]

    def evaluate_next_batch(carry: Any) -> Any:
        errors, is_pending, _ = carry
        estimates = copy_to_duplicates(
            jnp.where(is_pending, lower_bounds * SCREENING_RATIO, errors)
        )
        # A chromosome is evaluated while its estimate is among the D smallest, so the final
        # threshold is exact.
        threshold = estimates[find_smallest_indices(estimates, plan.parents, by_sorting=False)[-1]]
        is_needed = is_pending & (lower_bounds <= threshold)
        queue_ranks = compute_ranks(jnp.where(is_needed, lower_bounds, jnp.inf))
        width_index = jnp.sum(is_needed.sum() > np.array([0, min_width, 3 * min_width]))
        branches = [partial(evaluate_batch, int(width)) for width in widths]
        batch_errors = lax.switch(width_index, branches, invert_ranks(queue_ranks))
        is_done = is_pending & (queue_ranks < jnp.asarray(widths)[width_index])
        return (
            jnp.where(is_done, batch_errors[queue_ranks], errors),
            is_pending & ~is_done,
            width_index > 0,
        )

    is_pending = (duplicate_indices == population + jnp.arange(population)) & (
        lower_bounds < jnp.inf
    )
    initial_carry = jnp.full_like(lower_bounds, jnp.inf), is_pending, np.True_
    return copy_to_duplicates(
        lax.while_loop(lambda carry: carry[2] & carry[1].any(), evaluate_next_batch, initial_carry)[
            0
        ]
    )


def _find_first_duplicates(pool: jax.Array, previous: State) -> jax.Array:
    """Return the index of each chromosome's first occurrence in `previous.pool` + `pool`."""
    combined_pool, population = jnp.concatenate([previous.pool, pool], axis=1), pool.shape[1]
    current_indices = jnp.arange(population, 2 * population, dtype=jnp.int32)
    factors = np.cumprod(np.full((len(pool), 1), 0x9E3779B1, np.uint32), 0, np.uint32)
    hashes = jnp.sum(combined_pool * factors, 0, np.uint32)
    # An error of inf may belong to a pruned chromosome, so it cannot be reused.
    is_reusable = jnp.concatenate([previous.errors < jnp.inf, jnp.ones(population, bool)])
    indices = jnp.where(is_reusable, jnp.arange(2 * population, dtype=jnp.int32), 2 * population)

    def update_first_match(first_indices: jax.Array, candidate: Any) -> tuple[jax.Array, None]:
        return jnp.where(
            hashes[population:] == candidate[0],
            jnp.minimum(first_indices, candidate[1]),
            first_indices,
        ), None

    first_indices = lax.scan(update_first_match, current_indices, (hashes, indices))[0]
    return jnp.where(
        jnp.all(combined_pool[:, first_indices] == pool, axis=0), first_indices, current_indices
    )
