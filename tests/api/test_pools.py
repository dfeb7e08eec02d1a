import itertools

import numpy as np
import pytest
from cases import ARX, NOISY, B, simulate_arx

import gajax
from gajax.api.pools import pools

GRID = gajax.Param(0, 1.5, bits=4, encoding="unsigned")


def test_pools_returns_final_populations_and_diversity(tmp_path):
    method = gajax.GA(population=12, parents=4, patience=6, extinction_after=4)
    fit = gajax.fit(ARX, NOISY, bounds=GRID, method=method, seeds=3)
    fit.save(tmp_path / "fit.gajax")
    result = pools(tmp_path / "fit.gajax")
    assert len({run.steps for run in fit.runs}) > 1
    for i, run in enumerate(fit.runs):
        population = np.column_stack([result.params["a"][i], result.params["b"][i]])
        residuals = [
            np.subtract(simulate_arx(*params, NOISY["u"]), NOISY["y"])[1:] for params in population
        ]
        np.testing.assert_allclose(result.losses[i], np.mean(np.square(residuals), axis=1))
        assert result.losses[i].min() == pytest.approx(run.loss)
        pairs = itertools.combinations(np.rint(population * 10).astype(int), 2)
        mean_hamming_distance = np.mean(
            [
                np.bitwise_count(first_chromosome ^ second_chromosome).sum()
                for first_chromosome, second_chromosome in pairs
            ]
        )
        assert result.diversity[i, run.steps - 1] == pytest.approx(mean_hamming_distance / 8)
        assert np.isfinite(result.diversity[i]).sum() == run.steps


def test_pools_rejects_non_ga_fit():
    with pytest.raises(ValueError, match="pools requires a fit by GA"):
        pools(gajax.fit(ARX, NOISY, bounds=B))
