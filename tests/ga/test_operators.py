from collections import Counter
from fractions import Fraction

import jax
import numpy as np
import pytest
import reference_ga
from scipy import stats

from gajax import ga
from gajax.ga import prng

KEY = jax.random.key(7)


def matches_distribution(counts, probabilities):
    counts, expected = np.ravel(counts), np.ravel(probabilities) * np.sum(counts)
    is_rare = expected < 5
    if is_rare.any():
        counts = np.append(counts[~is_rare], counts[is_rare].sum())
        expected = np.append(expected[~is_rare], expected[is_rare].sum())
    return stats.chisquare(counts, expected).pvalue > 1e-4


def test_crossover_gives_complementary_children_with_uniform_independent_splices():
    genome, pair_count = ga.Genome([4, 6]), 6000
    first_parents = np.tile(np.array([1, 0, 1, 1, 0, 0, 1, 0, 1, 1], bool), (pair_count, 1))
    pool = ga.crossover(
        KEY, ga.pack(first_parents, genome), ga.pack(~first_parents, genome), genome
    )
    children = np.asarray(ga.unpack(pool, genome))
    counts = Counter()
    for first_child, second_child in zip(children[:pair_count], children[pair_count:], strict=True):
        gene_lists = (
            reference_ga.split_genes(c, genome.bits)
            for c in (first_parents[0], ~first_parents[0], first_child, second_child)
        )
        counts[
            tuple(
                reference_ga.find_crossover_points(*genes)[0]
                for genes in zip(*gene_lists, strict=True)
            )
        ] += 1
    assert set(counts) == {(i, j) for i in range(1, 4) for j in range(1, 6)}
    assert matches_distribution(list(counts.values()), np.full(15, 1 / 15))


def test_all_pairs_of_different_parents_are_equally_likely():
    counts = np.zeros((7, 7))
    np.add.at(counts, tuple(map(np.asarray, ga.pair_up(KEY, 7, 50_000))), 1)
    assert counts.trace() == 0
    assert matches_distribution(counts[~np.eye(7, dtype=bool)], np.full(42, 1 / 42))


@pytest.mark.parametrize("rate", [0, 1e-4, 0.01, 0.25, 0.5, 0.9, 1])
def test_mutation_table_holds_the_exact_probabilities(rate):
    words = Counter()
    for slot, entry in enumerate(ga.mutation_table(rate).tolist()):
        words[slot] += entry >> 8
        words[entry & 255] += 2**24 - (entry >> 8)
    for pattern in range(256):
        flips = pattern.bit_count()
        exact_probability = Fraction(rate) ** flips * (1 - Fraction(rate)) ** (8 - flips)
        assert abs(words[pattern] - exact_probability * 2**32) <= (
            256 if exact_probability > 0.3 else 2
        )
        assert (words[pattern] > 0) == (exact_probability > 0)


@pytest.mark.parametrize("rate", [0.01, 0.2, 0.5])
def test_mutation_flips_bits_independently(rate):
    genome = ga.Genome([13, 32, 3])
    pool = ga.random_pool(KEY, genome, 60_000)
    mutated_pool = ga.mutate(jax.random.key(8), pool, genome, ga.mutation_table(rate))
    assert (mutated_pool <= genome.masks).all()
    flips = np.asarray(ga.unpack(mutated_pool, genome) != ga.unpack(pool, genome))
    assert matches_distribution(flips.sum(axis=0), np.full(48, 1 / 48))
    assert matches_distribution(
        np.bincount(flips.sum(1), minlength=49), stats.binom(48, rate).pmf(range(49))
    )


def test_immigrant_bits_are_uniform_and_survivor_is_first():
    genome = ga.Genome([5, 17])
    pool = ga.immigrate(KEY, np.array([3, 99], np.uint32), genome, 20_000)
    assert pool[:, 0].tolist() == [3, 99]
    assert np.abs(ga.unpack(pool, genome).mean(axis=0) - 0.5).max() < 0.015


def test_only_ones_complement_zeros_are_reencoded():
    genome = ga.Genome([4, 4, 4], ["ones_complement", "gray", "unsigned"])
    pool = np.array([[0, 15, 5], [0, 15, 5], [0, 15, 5]], np.uint32)
    reencoded_pool = ga.reencode_zeros(pool, genome)
    assert reencoded_pool.tolist() == [[15, 0, 5], [0, 15, 5], [0, 15, 5]]
    assert (ga.decode(reencoded_pool, genome) == ga.decode(pool, genome)).all()


@pytest.mark.parametrize("by_sorting", [False, True])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_ranking_keeps_ties_in_order_and_failures_last(by_sorting, dtype):
    special_values = [np.nan, -np.nan, np.inf, -np.inf, 0.0, -0.0, 1e38, -1e38]
    rng = np.random.default_rng(0)
    errors = rng.permutation(
        [*special_values, *special_values, *rng.integers(-4, 4, 50), *rng.normal(size=30)]
    )
    with jax.enable_x64(True):
        selected_indices = ga.select_by_rank(errors.astype(dtype), len(errors), by_sorting)
    assert selected_indices.tolist() == reference_ga.rank_errors(errors)


@pytest.mark.parametrize(
    ("errors", "weights"),
    [
        ([1, 2, 4, np.nan, 5, -np.inf], [4, 3, 1, 0, 0, 0]),
        ([3, 3, 3], [1, 1, 1]),
        ([np.nan, np.inf], [1, 1]),
        ([0, 0, 0, 3e38], [1, 1, 1, 0]),
    ],
)
def test_roulette_follows_equation_2_6(errors, weights):
    selected_indices = ga.select_by_roulette(KEY, np.array(errors, np.float32), 20_000)
    counts, weights = np.bincount(selected_indices, minlength=len(errors)), np.array(weights)
    assert not counts[weights == 0].any()
    assert matches_distribution(counts[weights > 0], weights[weights > 0] / weights.sum())


def test_random_streams_are_uniform_and_uncorrelated():
    def draw_signed_bits(key, first):
        words = np.asarray(
            prng.draw_words(prng.HashStream(np.uint32(key), np.uint32(first)), (4096,))
        )
        return 2.0 * np.unpackbits(words.view(np.uint8)).reshape(-1, 32) - 1

    bit_matrix = np.hstack(
        [
            draw_signed_bits([0, 0], 0),
            draw_signed_bits([0, 1], 0),
            draw_signed_bits([0, 0], 1),
            draw_signed_bits([0, 0], 2**21),
        ]
    )
    bit_matrix = np.column_stack([bit_matrix, np.ones(len(bit_matrix))])
    assert np.abs(bit_matrix.T @ bit_matrix - 4096 * np.eye(129)).max() < 5 * np.sqrt(4096)
