"""Genes: the binary encoding of integers (Section II-B).

A pool is uint32[genes, chromosomes]. A gene's bits fill the low end of its word, first bit highest.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, get_args

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike
from numpy.typing import NDArray

Encoding = Literal["unsigned", "gray", "ones_complement"]
MAX_BITS = 32


@dataclass(frozen=True, init=False)
class Genome:
    """The length and encoding of each gene. Hashable, so it can be a static argument."""

    bits: tuple[int, ...]
    encodings: tuple[Encoding, ...]

    def __init__(self, bits: Sequence[int], encodings: Encoding | Sequence[Encoding] = "gray"):
        gene_encodings = (
            (encodings,) * len(bits) if isinstance(encodings, str) else tuple(encodings)
        )
        if not len(bits) or min(bits) < 1 or max(bits) > MAX_BITS:
            raise ValueError(f"A genome requires genes of 1 to {MAX_BITS} bits, not {list(bits)}.")
        if len(gene_encodings) != len(bits) or not set(gene_encodings) <= set(get_args(Encoding)):
            raise ValueError(
                f"encodings must be one of {get_args(Encoding)}, or one for each gene, not "
                f"{encodings!r}."
            )
        object.__setattr__(self, "bits", tuple(int(length) for length in bits))
        object.__setattr__(self, "encodings", gene_encodings)

    @property
    def lengths(self) -> NDArray[np.uint32]:
        """uint32[genes, 1]: the number of bits in each gene."""
        return np.array(self.bits, np.uint32)[:, None]

    @property
    def max_gene_bytes(self) -> int:
        """The number of bytes in the longest gene."""
        return -(-max(self.bits) // 8)

    @property
    def masks(self) -> NDArray[np.uint32]:
        """uint32[genes, 1]: each gene with all its bits set."""
        return np.uint32(0xFFFFFFFF) >> (32 - self.lengths)

    def has_encoding(self, encoding: Encoding) -> NDArray[np.bool_]:
        """Return bool[genes, 1]: whether each gene has `encoding`."""
        return np.array([gene_encoding == encoding for gene_encoding in self.encodings])[:, None]


def decode(pool: jax.Array, genome: Genome, dtype: DTypeLike = jnp.float32) -> jax.Array:
    """Return the integer that each gene of `pool` encodes, as dtype[genes, chromosomes].

    B bits give 0 to 2^B - 1, or ±(2^(B-1) - 1) in one's complement.
    """
    magnitude = pool
    if "gray" in genome.encodings:
        binary_genes = pool
        for shift in (1, 2, 4, 8, 16):
            if shift < max(genome.bits):
                binary_genes = binary_genes ^ (binary_genes >> shift)
        magnitude = jnp.where(genome.has_encoding("gray"), binary_genes, pool)
    if "ones_complement" not in genome.encodings:
        return magnitude.astype(dtype)
    is_negative = genome.has_encoding("ones_complement") & (pool > genome.masks >> 1)
    absolute_value = jnp.where(is_negative, pool ^ genome.masks, magnitude).astype(dtype)
    return jnp.where(is_negative & (absolute_value > 0), -absolute_value, absolute_value)


def encode(levels: ArrayLike, genome: Genome) -> jax.Array:
    """Invert `decode`, for integer `levels` [genes, chromosomes]. Zero becomes all zeros."""
    levels = jnp.asarray(levels)
    magnitude = jnp.abs(levels).astype(jnp.uint32)
    binary_genes = jnp.where(levels < 0, magnitude ^ genome.masks, magnitude)
    return jnp.where(genome.has_encoding("gray"), magnitude ^ (magnitude >> 1), binary_genes)


def unpack(pool: jax.Array, genome: Genome) -> jax.Array:
    """Return `pool` in the paper's form: bool[chromosomes, bits], with the genes concatenated."""
    gene_index, bit_position = _get_bit_positions(genome)
    return ((pool[gene_index] >> bit_position) & 1).astype(bool).T


def pack(bits: ArrayLike, genome: Genome) -> jax.Array:
    """Invert `unpack`: convert bool[chromosomes, bits] to uint32[genes, chromosomes]."""
    gene_index, bit_position = _get_bit_positions(genome)
    shifted_bits = jnp.asarray(bits, jnp.uint32).T << bit_position
    return jax.ops.segment_sum(shifted_bits, gene_index, len(genome.bits))


def _get_bit_positions(genome: Genome) -> tuple[NDArray[np.int32], NDArray[np.uint32]]:
    gene_index = np.repeat(np.arange(len(genome.bits), dtype=np.int32), genome.bits)
    bit_position = np.concatenate(
        [np.arange(length, dtype=np.uint32)[::-1] for length in genome.bits]
    )
    return gene_index, bit_position[:, None]
