"""Random integers that are the same on every backend and under every JAX setting."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.random import threefry_2x32

MAX_CHOICES = 2**16


class HashStream(NamedTuple):
    """A key for short runs. Its words come from a simple hash, which fuses into its consumer.

    Threefry needs a separate loop for each draw, and would take half of an era's compile time.
    """

    key: Any  # uint32[2]
    first_counter: Any  # uint32: the counter of the first word.


def _mix_bits(word: jax.Array) -> jax.Array:
    """Apply the MurmurHash3 finalizer to `word`, so that each input bit affects all output bits."""
    for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35)):
        word = lax.mul(_xor_shift(word, shift), np.uint32(factor))
    return _xor_shift(word, 16)


def _xor_shift(word: jax.Array, shift: int) -> jax.Array:
    return lax.bitwise_xor(word, lax.shift_right_logical(word, np.uint32(shift)))


def draw_words(key: Any, shape: tuple[int, ...]) -> jax.Array:
    """Draw uniform uint32 words from a typed or raw (uint32[2]) Threefry key or a `HashStream`."""
    if isinstance(key, HashStream):
        counters = lax.add(
            lax.iota(np.uint32, math.prod(shape)), lax.add(key.first_counter, key.key[0])
        )
        return _mix_bits(lax.bitwise_xor(_mix_bits(counters), key.key[1])).reshape(shape)
    # jax.random.bits changes with jax_threefry_partitionable, and discards half of each block.
    if jnp.issubdtype(key.dtype, jax.dtypes.prng_key):
        key = jax.random.key_data(key)
    counters = jnp.arange(math.prod(shape), dtype=jnp.uint32)
    return threefry_2x32((key[0], key[1]), counters).reshape(shape)


def split(key: jax.Array, count: int, index: jax.Array | int = 0) -> jax.Array:
    """Return the `index`-th set of `count` raw keys, uint32[count, 2], derived from `key`."""
    if jnp.issubdtype(key.dtype, jax.dtypes.prng_key):
        key = jax.random.key_data(key)
    counters = [jnp.full(count, index, jnp.uint32), jnp.arange(count, dtype=jnp.uint32)]
    return threefry_2x32((key[0], key[1]), jnp.stack(counters)).T


def map_to_range(word: jax.Array, choice_count: jax.typing.ArrayLike) -> jax.Array:
    """Map `word` onto 0..choice_count-1 (at most MAX_CHOICES), uniformly to within 2^-32."""
    # floor(word * choice_count / 2^32) in 16-bit halves, as 64-bit integers may be disabled.
    choice_count = jnp.asarray(choice_count, jnp.uint32)
    return ((word >> 16) * choice_count + (((word & 0xFFFF) * choice_count) >> 16)) >> 16
