"""The subset search compared with brute force, and the noise estimators."""

import itertools

import numpy as np
import pytest
from scipy.signal import lfilter

from gajax.discovery import noise
from gajax.discovery.genetic_proposals import generate_offspring
from gajax.discovery.library import Library
from gajax.discovery.regression import Criterion, Regression


@pytest.mark.parametrize("seed", range(3))
def test_beam_search_finds_best_subset_of_each_size(seed):
    random = np.random.default_rng(seed)
    columns = np.vander(random.uniform(1, 2, 60), 4)[:, :, None] * random.normal(size=(60, 1, 3))
    columns = columns.reshape(60, 12) * 10.0 ** random.integers(-5, 5, 12)
    target = columns[:, [0, 4, 7, 9]] / columns[:, [0, 4, 7, 9]].std(axis=0) @ [1, -1, 2, 1]
    target += 0.01 * random.normal(size=60)
    augmented_matrix = np.column_stack([columns, target])
    regression = Regression(augmented_matrix.T @ augmented_matrix, base_count=1)
    scores = regression.search_subsets([], Criterion(1, 1e-300, np.zeros(11)), 5)

    def solve_subset(subset):
        design = columns[:, [0, *(i + 1 for i in subset)]]
        values, (loss,), *_ = np.linalg.lstsq(design / design.std(axis=0), target)
        return loss, values / design.std(axis=0)

    for subset_size in range(6):
        best_subset = min(
            itertools.combinations(range(11), subset_size),
            key=lambda subset: solve_subset(subset)[0],
        )
        assert scores[best_subset] == pytest.approx(np.log(solve_subset(best_subset)[0]), abs=1e-5)
        np.testing.assert_allclose(
            np.concatenate(regression.solve_subset(best_subset)), solve_subset(best_subset)[1], 1e-5
        )


def test_crossover_combines_sums_of_two_parents():
    library = Library("x' = terms(x, y, degree=3); y' = terms(x, y, degree=3)")
    offspring = generate_offspring(library, [(1, 11), (8, 18)], np.zeros(2, np.uint32), 0)
    assert {(1, 8, 11, 18), (), (1, 11)} & set(offspring) == {(1, 8, 11, 18), (), (1, 11)}
    assert set(itertools.chain(*offspring)) > {1, 8, 11, 18}


@pytest.mark.parametrize("is_proportional", [False, True])
def test_noise_std_is_recovered(is_proportional):
    noiseless = np.linspace(0.5, 10, 2000)[:, None]
    noise_std = 0.05 * noiseless if is_proportional else np.full_like(noiseless, 0.3)
    measured = noiseless + noise_std * np.random.default_rng(0).normal(size=noiseless.shape)
    variances = noise.estimate_variances(
        noiseless, measured, np.ones_like(noiseless, bool), measured.std(axis=0)
    )
    np.testing.assert_allclose(np.sqrt(variances), noise_std, rtol=0.1)


@pytest.mark.parametrize("pole", [0, 0.6])
def test_autocorrelation_reduces_effective_sample_size(pole):
    residuals = lfilter([1], [1, -pole], np.random.default_rng(0).normal(size=50_000))
    fraction = noise.estimate_independent_fraction(residuals[:, None])
    assert fraction == pytest.approx((1 - pole) / (1 + pole), rel=0.06)
