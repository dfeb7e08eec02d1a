"""Converts the traced checks to each data set's errors and status, on the host."""

from typing import Any

import numpy as np
lazy from scipy.special import betainc

from gajax.inference.batched.checks import Checks
from gajax.inference.batched.solutions import BatchSolutions, Status
from gajax.inference.identifiability import CHI2_THRESHOLD
from gajax.inference.residual_tests import FALSE_POSITIVE_RATE, MIN_EXPLAINED, MIN_PATTERN_DOF
from gajax.inference.scores import is_overdispersed
from gajax.inference.warnings import find_active_bounds
from gajax.parameters import Space
from gajax.records import Floats


def store_checks(
    solutions: BatchSolutions,
    indices: Any,
    checks: Checks,
    *,
    space: Space,
    values: Floats,
    sample_counts: Floats,
    neighbor_gaps: Floats,
    has_converged: Any,
) -> Any:
    """Store `values` and their `checks` at `indices`. Return a mask of suspected local minima.

    `neighbor_gaps` is float[parameters, indices]: the loss increase if an integer changes by 1.
    """
    is_tied = neighbor_gaps <= CHI2_THRESHOLD * checks.loss_per_unit_chi2
    errors = np.where(space.is_integer[:, None], np.where(is_tied, np.inf, 0), checks.errors)
    has_failed = ~np.isfinite(checks.losses)
    is_patterned = (checks.is_patterned > 0) | _has_pattern(checks.pattern_tests)
    degrees_of_freedom = sample_counts - len(space)
    conditions = {
        Status.NO_FINITE_LOSS: has_failed,
        Status.INACCURATE_INTEGRATION: checks.integration_error_ratio > 1,
        Status.NOT_FIXED: np.isinf(errors).any(axis=0),
        Status.NOT_CONVERGED: ~has_converged,
        Status.AT_A_BOUND: find_active_bounds(space, values.T, 0).any(axis=1),
        Status.PATTERNED_RESIDUALS: is_patterned,
        Status.OVERDISPERSED: is_overdispersed(checks.chi_squared, degrees_of_freedom),
    }
    solutions.status[indices] = np.select(list(conditions.values()), list(conditions), Status.OK)
    solutions.values[:, indices] = np.where(has_failed, np.nan, values + 0.0)
    solutions.errors[:, indices] = np.where(has_failed, np.nan, errors)
    solutions.losses[indices] = losses = np.where(has_failed, np.inf, checks.losses)
    solutions.degrees_of_freedom[indices] = checks.degrees_of_freedom
    rows, columns = np.triu_indices(len(space), 1)
    covariances = checks.covariance[rows, columns]
    solutions.correlations[:, indices] = covariances / errors[rows] / errors[columns]
    reduced_chi2 = checks.chi_squared / np.maximum(degrees_of_freedom, 1)
    solutions.ranking_losses[indices] = np.where(np.isnan(reduced_chi2), losses, reduced_chi2)
    solutions.is_autocorrelated[indices] = checks.is_autocorrelated > 0
    return has_failed | is_patterned | (checks.is_suspect > 0)


def _has_pattern(tests: Floats | None) -> Any:
    """Return whether any of `Checks.pattern_tests` is significant."""
    if tests is None:
        return False
    fractions, added_counts, residual_dofs = np.moveaxis(tests, 1, 0)
    is_candidate = (fractions > MIN_EXPLAINED) & (added_counts > 0)
    is_candidate &= added_counts + residual_dofs >= MIN_PATTERN_DOF
    p_values = np.ones_like(fractions)
    p_values[is_candidate] = betainc(
        residual_dofs[is_candidate] / 2,
        added_counts[is_candidate] / 2,
        np.maximum(1 - fractions[is_candidate], 0),
    )
    return (p_values < FALSE_POSITIVE_RATE / len(tests)).any(axis=0)
