import itertools

import numpy as np
import pytest

from gajax.inference.method_statistics import (
    MethodResult,
    apply_holm_correction,
    compute_quartiles,
    rank_with_ties,
    run_rank_tests,
)


def test_rank_test_matches_exact_permutation_test():
    first_losses, second_losses = np.array([1, 2, 4, 7.0]), np.array([3, 5, 6, 8, np.inf])
    pooled_losses = np.concatenate([first_losses, second_losses])

    def compute_effect(indices):
        return np.mean(pooled_losses[list(indices), None] < np.delete(pooled_losses, indices))

    effects = np.array([compute_effect(indices) for indices in itertools.combinations(range(9), 4)])
    tests = run_rank_tests({"a": first_losses, "b": second_losses})
    assert tests["a", "b"].effect == pytest.approx(0.8)
    assert tests["b", "a"].effect == pytest.approx(0.2)
    assert tests["a", "b"].p_value == pytest.approx(np.mean(np.abs(effects - 0.5) >= 0.3 - 1e-9))


def test_rounding_differences_count_as_ties():
    losses = np.array([np.inf, 1 + 1e-12, 2, 1, np.inf])
    assert rank_with_ties(losses, 1e-6).tolist() == [2, 0, 1, 0, 2]
    assert run_rank_tests({"a": np.ones(30), "b": np.ones(30)})["a", "b"] == (1, 0.5)


def test_paired_test_detects_difference_that_unpaired_test_does_not():
    first_losses = 10.0 ** np.arange(10)
    losses = {"a": first_losses, "b": first_losses * np.append(np.full(9, 1.01), 1)}
    assert run_rank_tests(losses)["a", "b"].p_value > 0.5
    assert run_rank_tests(losses, is_paired=True)["a", "b"] == pytest.approx((2 / 2**9, 0.95))


def test_holm_correction_matches_worked_example():
    assert apply_holm_correction([0.04, 0.01, 0.03, 0.6]) == pytest.approx([0.09, 0.04, 0.09, 0.6])


def test_failed_runs_count_in_the_quartiles():
    assert compute_quartiles(np.array([1, 2, 3, 4, np.inf])) == (2, 3, 4)
    assert compute_quartiles(np.array([1, 2, np.inf, np.inf])) == (1.5, np.inf, np.inf)


def test_success_interval_is_wilson_interval():
    method_result = MethodResult((), None, np.arange(20) < 15, 0.0, ())
    for endpoint in method_result.success_interval:
        assert abs(0.75 - endpoint) / np.sqrt(endpoint * (1 - endpoint) / 20) == pytest.approx(
            1.96, abs=1e-3
        )
