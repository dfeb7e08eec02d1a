"""The operators of Section II-B, on packed pools. They use integer arithmetic only."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from numpy.typing import NDArray

from gajax.ga import prng
from gajax.ga.encoding import Genome

_SLOT_CAPACITY = 2**24  # The number of 32-bit words that map to each entry of a mutation table.


def random_pool(key: jax.Array, genome: Genome, size: int) -> jax.Array:
    """Draw `size` chromosomes of uniform random bits."""
    return prng.draw_words(key, (len(genome.bits), size)) & genome.masks


def pair_up(key: jax.Array, num_parents: int, num_pairs: int) -> tuple[jax.Array, jax.Array]:
    """Return the indices of two distinct parents for each of `num_pairs` uniform random pairs."""
    first_word, second_word = prng.draw_words(key, (2, num_pairs))
    return select_pair(first_word, second_word, num_parents)


def select_pair(
    first_word: jax.Array, second_word: jax.Array, parent_count: int
) -> tuple[jax.Array, jax.Array]:
    """Return the indices of two distinct parents, selected by two random words."""
    first_index, second_index = (
        prng.map_to_range(first_word, parent_count),
        prng.map_to_range(second_word, parent_count - 1),
    )
    return first_index, second_index + (second_index >= first_index)


def crossover(key: jax.Array, first: jax.Array, second: jax.Array, genome: Genome) -> jax.Array:
    """Cross pools of P parents into 2P children, each gene at its own splice in 1..B-1.

    Child i has the heads of first[:, i] and the tails of second[:, i]; child P + i has the rest.
    """
    tail_mask = create_tail_mask(prng.draw_words(key, first.shape), genome.lengths)
    swapped_bits = (first ^ second) & tail_mask
    return jnp.concatenate([first ^ swapped_bits, second ^ swapped_bits], axis=1)


def create_tail_mask(word: jax.Array, length: Any) -> jax.Array:
    """Return the mask of a `length`-bit gene's bits after the splice that `word` selects."""
    return (jnp.uint32(1) << (1 + prng.map_to_range(word, length - 1))) - 1


@lru_cache(maxsize=64)
def mutation_table(probability: float) -> NDArray[np.uint32]:
    """Build the table for `mutate` from the flip probability P_m, on the host.

    This is Walker's alias table for the 256 flip patterns of eight bits, so one random word covers
    eight bits at any P_m. Each probability is exact to 2^-32, and none is rounded to zero.
    """
    if not 0 <= probability <= 1:
        raise ValueError(f"The mutation probability must be from 0 to 1, not {probability}.")
    flip_counts = np.bitwise_count(np.arange(256)).astype(int)
    probabilities = probability**flip_counts * (1 - probability) ** (8 - flip_counts)
    weights = np.maximum(np.rint(probabilities * 2.0**32), 0 < probability < 1).astype(np.int64)
    weights[np.argmax(weights)] += 2**32 - weights.sum()

    table = np.arange(256, dtype=np.uint32)  # A full slot is its own alias.
    underfull, overfull = (
        list(np.flatnonzero(weights < _SLOT_CAPACITY)),
        list(np.flatnonzero(weights > _SLOT_CAPACITY)),
    )
    while underfull:
        slot, alias = underfull.pop(), overfull[-1]
        table[slot] = weights[slot] << 8 | alias
        weights[alias] -= _SLOT_CAPACITY - weights[slot]
        if weights[alias] <= _SLOT_CAPACITY:
            overfull.pop()
        if weights[alias] < _SLOT_CAPACITY:
            underfull.append(alias)
    table.flags.writeable = False
    return table


def mutate(key: jax.Array, pool: jax.Array, genome: Genome, table: ArrayLike) -> jax.Array:
    """Flip each bit independently, with the probability that `mutation_table` was given."""
    words = prng.draw_words(key, (genome.max_gene_bytes, *pool.shape))
    return pool ^ (create_flip_mask(list(words), table) & genome.masks)


def create_flip_mask(words: Sequence[jax.Array], table: ArrayLike) -> jax.Array:
    """Return the flip mask, a byte for each of `words`. `table` is a `mutation_table`."""
    flip_mask = jnp.zeros_like(words[0])
    for word in words:
        slot = word & 0xFF
        entry = jnp.asarray(table).at[slot].get(mode="promise_in_bounds")
        flip_mask = (flip_mask << 8) | jnp.where(word >> 8 < entry >> 8, slot, entry & 0xFF)
    return flip_mask


def immigrate(
    key: jax.Array, survivor: jax.Array, genome: Genome, size: int, survives: ArrayLike = True
) -> jax.Array:
    """Return the pool after extinction: `survivor`, uint32[genes], then `size` - 1 random ones.

    Where `survives` is false, all chromosomes are random.
    """
    is_survivor = (np.arange(size) == 0) & jnp.asarray(survives)
    return jnp.where(is_survivor[None], survivor[:, None], random_pool(key, genome, size))


def reencode_zeros(pool: jax.Array, genome: Genome) -> jax.Array:
    """Swap the two zeros, all zeros and all ones, of each one's-complement gene."""
    is_zero = genome.has_encoding("ones_complement") & ((pool == 0) | (pool == genome.masks))
    return jnp.where(is_zero, pool ^ genome.masks, pool)
