import itertools

import numpy as np
from scipy import stats

from gajax.inference.distribution_functions import compute_f_p_value
from gajax.inference.fit_summary import compute_t_quantiles


def test_student_quantiles_match_scipy():
    degrees_of_freedom = np.array(
        [1, 1.3, 2, 3.7, 10, 58, 999, 9999, 10_001, 1e6, 1e9, np.inf, np.nan]
    )
    for confidence_level in (0.001, 0.1, 0.5, 0.68, 0.95, 0.999, 1 - 1e-9):
        expected = stats.t.isf((1 - confidence_level) / 2, degrees_of_freedom)
        np.testing.assert_allclose(
            compute_t_quantiles(confidence_level, degrees_of_freedom), expected, rtol=1e-9
        )


def test_f_survival_function_matches_scipy():
    ratios, degrees_of_freedom = (0, 0.01, 0.9, 1, 1.2, 4, 60, np.inf), (1, 2, 7, 300, 10**6)
    cases = list(itertools.product(ratios, degrees_of_freedom, degrees_of_freedom))
    actual, expected = (
        [compute_f_p_value(*case) for case in cases],
        [stats.f.sf(*case) for case in cases],
    )
    np.testing.assert_allclose(actual, expected, rtol=1e-7, atol=1e-280)
