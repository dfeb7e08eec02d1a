"""Parent selection: by rank, as in the paper, or by the roulette wheel that it argues against."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from gajax.ga import prng

# Counting takes N^2 comparisons, but in vector registers. Past this size a sort is faster.
_MAX_COUNTING_SIZE = 2048
_MAX_LOOP_FREE_SIZE = 32  # Up to this size it needs no loop, and compiles faster.


def finite_or_inf(errors: jax.Array) -> jax.Array:
    """Replace NaN and -inf in `errors` by +inf, so that a diverging chromosome ranks last."""
    return jnp.where(jnp.isfinite(errors), errors, jnp.inf)


def select_by_rank(errors: jax.Array, count: int, by_sorting: bool = False) -> jax.Array:
    """Return the indices of the `count` smallest `errors`, best first. Ties keep pool order.

    `by_sorting` gives the same result with a sort, which is faster on accelerators.
    """
    return find_smallest_indices(finite_or_inf(errors), count, by_sorting)


def find_smallest_indices(errors: jax.Array, index_count: int, by_sorting: bool) -> jax.Array:
    """Return `select_by_rank`'s result for `errors` that are already finite or +inf."""
    if by_sorting or len(errors) > _MAX_COUNTING_SIZE:
        # A CPU compares integers faster, but a TPU has no float64 whose bits could be read.
        keys = errors if by_sorting else _to_sort_keys(errors)
        return lax.sort_key_val(keys, jnp.arange(len(errors), dtype=jnp.int32))[1][:index_count]
    if len(errors) <= _MAX_LOOP_FREE_SIZE:
        keys, indices = _to_sort_keys(errors), np.arange(len(errors), dtype=np.int32)
        is_smaller = keys < keys[:, None] + (indices < indices[:, None])
        is_selected = is_smaller.sum(axis=1, dtype=jnp.int32) == indices[:index_count, None]
        return (is_selected * indices).sum(axis=1, dtype=jnp.int32)
    return invert_ranks(compute_ranks(errors))[:index_count]


def compute_ranks(errors: jax.Array) -> jax.Array:
    """Return the zero-based rank of each of `errors`, by counting. Ties keep pool order."""
    keys, indices = _to_sort_keys(errors), jnp.arange(len(errors), dtype=jnp.int32)

    def count_smaller(
        rank: jax.Array, competitor: tuple[jax.Array, jax.Array]
    ) -> tuple[jax.Array, None]:
        key, index = competitor
        return rank + (key < keys + (index < indices)), None

    return lax.scan(count_smaller, jnp.zeros_like(indices), (keys, indices))[0]


def invert_ranks(ranks: jax.Array) -> jax.Array:
    """Return the index that has each rank: the inverse of the permutation `ranks`."""

    def store_index(order: jax.Array, entry: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, None]:
        rank, index = entry
        return lax.dynamic_update_index_in_dim(order, index, rank, 0), None

    indices = jnp.arange(len(ranks), dtype=jnp.int32)
    return lax.scan(store_index, indices, (ranks.astype(jnp.uint32), indices))[0]


def select_by_roulette(key: jax.Array, errors: jax.Array, count: int) -> jax.Array:
    """Draw `count` indices with the probabilities (2.6), with replacement.

    A non-finite error has probability 0. If all probabilities are 0, the draw is uniform.
    """
    is_finite = jnp.isfinite(errors)
    fitness = jnp.where(is_finite, jnp.max(jnp.where(is_finite, errors, -jnp.inf)) - errors, 0)
    # Errors near the largest float would overflow their sum.
    scale = jnp.where(jnp.max(fitness) > 2.0**64, 2.0**-40, 1)
    fitness = jnp.where(jnp.max(fitness) > 0, fitness * scale, 1)
    _, cumulative_fitness = lax.scan(
        lambda running_sum, value: (running_sum + value,) * 2, jnp.zeros_like(fitness[0]), fitness
    )
    thresholds = (
        ((prng.draw_words(key, (count,)) >> 8) + 1).astype(cumulative_fitness.dtype)
        * 2.0**-24
        * cumulative_fitness[-1]
    )
    return jnp.searchsorted(cumulative_fitness, thresholds, side="left").astype(jnp.int32)


def _to_sort_keys(errors: jax.Array) -> jax.Array:
    """Return integers ordered like `errors`. Adding 1 turns < into <=, which breaks ties."""
    integer_dtype = jnp.dtype(f"int{8 * errors.dtype.itemsize}")
    bits = lax.bitcast_convert_type(errors, integer_dtype)
    return jnp.where(bits < 0, -(bits & jnp.iinfo(integer_dtype).max), bits)
