"""Proposes term subsets by crossover and mutation of good ones, with one bit per term."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from gajax import backend, ga
from gajax.discovery.library import Library, Subset
from gajax.ga.encoding import MAX_BITS

_PARENT_COUNT = 16
_PAIR_COUNT = 64


def generate_offspring(
    library: Library, parents: Sequence[Subset], key: Any, generation: int
) -> list[Subset]:
    """Return subsets from crossover and mutation of the leading `parents`. No gene spans sums."""
    indices_by_sum = (
        np.flatnonzero(library.sum_indices == sum_index) for sum_index in range(len(library.sums))
    )
    genes = [
        gene
        for term_indices in indices_by_sum
        for gene in np.array_split(term_indices, -(-len(term_indices) // MAX_BITS))
    ]
    genome = ga.Genome([len(gene) for gene in genes], "unsigned")
    bits = np.zeros((_PARENT_COUNT, len(library)), bool)
    for i, chromosome in enumerate(bits):
        chromosome[list(parents[i % len(parents)])] = True
    mutation_table = ga.mutation_table(1 / len(library))
    bits = backend.call_program(
        _apply_genetic_operators, genome, key, np.int32(generation), bits, mutation_table
    )
    return [tuple(np.flatnonzero(chromosome).tolist()) for chromosome in bits]


def _apply_genetic_operators(
    genome: ga.Genome, key: Any, generation: Any, bits: Any, mutation_table: Any
) -> jax.Array:
    pairing_key, crossover_key, mutation_key = ga.split(key, 3, generation)
    population = ga.pack(bits, genome)
    first_parents, second_parents = ga.pair_up(pairing_key, _PARENT_COUNT, _PAIR_COUNT)
    population = ga.crossover(
        crossover_key, population[:, first_parents], population[:, second_parents], genome
    )
    return ga.unpack(ga.mutate(mutation_key, population, genome, mutation_table), genome)
