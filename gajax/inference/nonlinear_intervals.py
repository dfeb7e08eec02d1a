"""Finds the parameters whose linearized intervals are inaccurate, and profiles those.

The test costs two simulations for each parameter: at each end of its linearized interval, with
the other parameters at their linearly predicted values, the loss must rise as a quadratic does.
"""

from functools import cache

import numpy as np

from gajax.inference.fit_summary import compute_t_quantiles, get_profile_interval
from gajax.inference.linear_algebra import dot
from gajax.inference.linearization import Linearization
from gajax.inference.profile import trace_profile
from gajax.inference.refits import Refitter
from gajax.objective.problem import BATCH_SIZE
from gajax.records import Floats
lazy from gajax.inference.diagnosis import Diagnosis

_TEST_LEVEL, _PROFILE_LEVEL = 0.95, 0.99
_TEST_TOLERANCE = 0.1  # The relative error of a deviate above which a parameter is profiled.
_END_TOLERANCE = 0.15  # The error of an end, in half-widths, above which the profile replaces it.
# Profiles may take this fraction of the search's evaluations, or this many row evaluations.
_BUDGET_FRACTION, _MIN_ROW_BUDGET = 0.25, 2e7
_STIFF_ROW_COST, _ODE_ROW_COST = 1000, 30
_BOUNDARY_VARIANCE = 0.02  # Below this variance, a count's mean is at the edge of its range.
_DEVIATE_GRID = np.linspace(-2, 2, 17)  # In units of the tested quantile.


def compute_profiles(diagnosis: Diagnosis) -> dict[str, Floats]:
    """Return `Uncertainty.profiles`: a table for each parameter whose interval needs one."""
    linearization, covariance = diagnosis.centered_linearization, diagnosis.sandwich_covariance
    if linearization is None or covariance is None or linearization.degrees_of_freedom < 1:
        return {}
    problem, space = diagnosis.problem, diagnosis.problem.space
    errors = np.asarray(np.hypot.reduce(diagnosis.covariance_root, axis=1))
    radii: Floats = errors * compute_t_quantiles(_TEST_LEVEL, covariance.degrees_of_freedom)
    is_smooth = (
        (linearization.jacobian_norms > 0)
        & ~((diagnosis.centering_jacobian != 0) @ linearization.is_in_null_space)
        & (errors > 0)
    )
    indices = np.flatnonzero(is_smooth & np.isfinite(radii) & ~space.is_integer)
    if not indices.size or linearization.residual_sum_of_squares <= problem.tolerances.negligible:
        return {}
    # Each row moves one parameter by its radius, and the others by their regression on it.
    gradients = diagnosis.centering_jacobian[indices] @ linearization.inverse_information_root
    norms = np.hypot.reduce(gradients, axis=1)
    directions = gradients / norms[:, None] * (radii[indices] / norms)[:, None]
    discrepancies = _test_linearization(
        diagnosis, linearization, indices, directions, radii[indices]
    )
    if is_at_boundary(linearization):
        discrepancies += 1
    discrepancies[diagnosis.is_unidentifiable[indices]] += 1

    @cache
    def get_refitter(is_transformed: bool) -> tuple[Diagnosis, Refitter]:
        name = (
            space.keys[int(np.argmax(diagnosis.centered.is_transformed))]
            if is_transformed
            else None
        )
        target = diagnosis.get_refit_diagnosis(name)
        return target, Refitter(target, "profile")

    profiles, budget = {}, _get_evaluation_budget(diagnosis, linearization)
    for position in np.argsort(-discrepancies, stable=True).tolist():
        index = int(indices[position])
        is_transformed = bool(diagnosis.centered) and bool(diagnosis.centered.is_transformed[index])
        bounds, value = (space.lower[index], space.upper[index]), diagnosis.values[index]
        quantile = radii[index] / errors[index]
        if discrepancies[position] <= _TEST_TOLERANCE:
            if not is_transformed:
                continue
            # Only the change of variables from the centered problem can be nonlinear.
            points = linearization.values + np.outer(
                _DEVIATE_GRID, linearization.inverse_information_root @ directions[position]
            )
            values = [
                diagnosis.centered.to_original_near(x, linearization.values)[index] for x in points
            ]
            shifts = np.array(values) - values[len(values) // 2]
            if not (np.diff(shifts) >= 0).all():
                continue
            table = np.array([value + shifts, quantile * _DEVIATE_GRID])
        elif budget <= 0:
            profiles[space.keys[index]] = np.zeros((2, 0))
            continue
        else:
            target, refitter = get_refitter(is_transformed)
            budget += refitter.evaluation_count
            profile = trace_profile(target, refitter, index, _PROFILE_LEVEL)
            budget -= refitter.evaluation_count
            table = np.array([profile.values, profile.deviates])
        linear_interval = np.clip([value - radii[index], value + radii[index]], *bounds)
        error = np.abs(get_profile_interval(table, quantile, bounds) - linear_interval).max()
        if (
            diagnosis.is_unidentifiable[index]
            or not error <= _END_TOLERANCE * np.ptp(linear_interval) / 2
        ):
            profiles[space.keys[index]] = table
    return {key: profiles[key] for key in space.keys if key in profiles}


def is_at_boundary(linearization: Linearization) -> bool:
    """Return whether counts whose mean is at the edge of its range dominate the information.

    Fisher's information is unbounded there, although the log-likelihood is only linear.
    """
    is_count = np.array(
        [getattr(x, "is_count", False) for x in linearization.problem.objective.likelihoods]
    )
    if not is_count.any():
        return False
    is_extreme = linearization.weights * _BOUNDARY_VARIANCE > linearization.cells.weights / 2
    basis = linearization.basis[is_extreme & is_count[linearization.cells.outputs]]
    return bool(basis.size) and bool(np.linalg.norm(basis, 2) ** 2 > 0.5)


def _test_linearization(
    diagnosis: Diagnosis,
    linearization: Linearization,
    indices: np.ndarray,
    directions: Floats,
    radii: Floats,
) -> Floats:
    """Return, for each of `indices`, the larger relative error of the deviates at its two ends.

    `directions` is float[indices, rank], in units of `linearization.parameter_steps`.
    """
    space, values = diagnosis.problem.space, diagnosis.values[indices]
    distances = np.array([space.lower[indices] - values, space.upper[indices] - values])
    fractions = np.clip(distances / radii, -1, 1)
    step_vectors = (fractions[..., None] * directions).reshape(-1, directions.shape[1])
    ratios = np.concatenate(
        [
            _compare_with_quadratic(linearization, step_vectors[i : i + BATCH_SIZE])
            for i in range(0, len(step_vectors), BATCH_SIZE)
        ]
    )
    errors = np.nan_to_num(np.abs(np.sqrt(np.maximum(ratios, 0)) - 1), nan=np.inf, posinf=np.inf)
    errors = np.where(np.abs(fractions) > 0.05, errors.reshape(2, -1), 0).max(axis=0)
    if linearization.problem.likelihood.is_density and diagnosis.active_bounds.any():
        errors += 1  # At a bound a likelihood has a slope, and its interval is one-sided.
    return np.asarray(errors)


def _compare_with_quadratic(linearization: Linearization, step_vectors: Floats) -> Floats:
    """Return the profile's increase at each of steps[:, rank], over that of the linearization."""
    candidates = linearization.values + step_vectors @ linearization.inverse_information_root.T
    expected = np.sum(step_vectors**2, axis=1)
    shifts = (
        linearization.compute_prediction_shifts(candidates) * linearization.sqrt_weights[:, None]
    )
    if linearization.problem.likelihood.is_density:
        increases = linearization.compute_loss_changes(candidates)
    else:
        increases = np.sum(
            shifts * (shifts + 2 * (linearization.sqrt_weights * linearization.residuals)[:, None]),
            axis=0,
        )
    increases -= 2 * step_vectors @ linearization.optimum_offset
    # One Gauss-Newton step in the other parameters corrects for the curvature of the profile.
    gradients = dot(linearization.basis.T, shifts - dot(linearization.basis, step_vectors.T)).T
    parallel_component = np.sum(gradients * step_vectors, axis=1) ** 2 / expected
    return np.asarray((increases - np.sum(gradients**2, axis=1) + parallel_component) / expected)


def _get_evaluation_budget(diagnosis: Diagnosis, linearization: Linearization) -> float:
    integrator = linearization.problem.integrator
    row_cost = (
        1 if integrator is None else _STIFF_ROW_COST if integrator.is_adaptive else _ODE_ROW_COST
    )
    search_evaluations = sum(run.evaluations for run in diagnosis.runs)
    # A GA's evaluations are many and cheap, so they do not raise the budget.
    budget = 0 if diagnosis.is_on_grid else _BUDGET_FRACTION * search_evaluations
    return max(budget, _MIN_ROW_BUDGET / (row_cost * linearization.sample_count))
