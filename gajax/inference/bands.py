"""Confidence and prediction bands around a fitted model, on any data."""

from typing import Literal

import numpy as np

from gajax.inference import linearization
from gajax.inference.diagnosis import Diagnosis
from gajax.inference.fit_summary import compute_t_quantiles
from gajax.inference.information import create_observation
from gajax.inference.linearization import Linearization
from gajax.objective import FitProblem
from gajax.objective.distributions import Distribution
from gajax.records import Floats

Interval = Literal["confidence", "prediction"]


def compute_bands(
    diagnosis: Diagnosis,
    problem: FitProblem,
    values: Floats,
    interval: Interval,
    confidence_level: float,
) -> tuple[Floats, Floats]:
    """Return the lower and upper limits, float[rows, outputs], for the rows of `problem`."""
    local_model, covariance = diagnosis.linearization, diagnosis.sandwich_covariance
    if local_model is None or covariance is None:
        raise ValueError(
            f"This fit has no bands, as it has no standard errors: {diagnosis.skip_reason}."
        )
    table, jacobian = linearization.compute_jacobian(problem, values, problem.held_out)
    index_by_key = {key: i for i, key in enumerate(local_model.problem.space.keys)}
    shared_indices = [i for i, key in enumerate(problem.space.keys) if key in index_by_key]
    output_count = len(problem.system.outputs)
    gradients = np.zeros((len(table), output_count, len(index_by_key)))
    gradients[..., [index_by_key[problem.space.keys[i]] for i in shared_indices]] = jacobian[
        :, :output_count
    ][..., shared_indices]

    lower, upper = np.empty((2, len(table), output_count))
    with np.errstate(all="ignore"):
        noise_stds = np.column_stack(
            [
                _estimate_noise_stds(diagnosis, local_model, problem, table, y, confidence_level)
                for y in range(output_count)
            ]
        )
        start_variances = _compute_start_variances(problem, values, table, noise_stds)
        for output, likelihood in enumerate(problem.objective.likelihoods):
            gradient = gradients[:, output]
            variance = np.sum((gradient @ diagnosis.band_root) ** 2, axis=1)
            error = np.sqrt(np.maximum(variance, 0) + start_variances[:, output])
            error[
                local_model.has_null_component(gradient) | (local_model.degrees_of_freedom < 1)
            ] = np.inf
            contributions = (gradient * np.hypot.reduce(diagnosis.band_root, axis=1)) ** 2 + 1e-300
            dof = contributions.sum(axis=1) / (
                contributions @ (1 / np.maximum(covariance.degrees_of_freedom, 1))
            )
            sample, quantile = (
                create_observation(problem, table, output, slice(None)),
                compute_t_quantiles(confidence_level, dof),
            )
            if not isinstance(likelihood, Distribution):
                error = (
                    error if interval == "confidence" else np.hypot(error, noise_stds[:, output])
                )
                limits = [sample.predicted + sign * quantile * error for sign in (-1, 1)]
            elif interval == "confidence":
                limits = [
                    likelihood.shift_prediction(sample, sign * quantile * error) for sign in (-1, 1)
                ]
            else:
                if (
                    local_model.variance_correction > 1
                ):  # The maximum-likelihood scale is biased low.
                    scale, *other_arguments = sample.arguments or (1.0,)
                    sample = sample._replace(
                        arguments=(scale * local_model.variance_correction**0.5, *other_arguments)
                    )
                probabilities = (1 - confidence_level) / 2, (1 + confidence_level) / 2
                limits = [
                    likelihood.compute_quantile(probability, sample, error, dof)
                    for probability in probabilities
                ]
            lower[:, output], upper[:, output] = limits
    return lower, upper


def _estimate_noise_stds(
    diagnosis: Diagnosis,
    local_model: Linearization,
    problem: FitProblem,
    table: Floats,
    output: int,
    confidence_level: float,
) -> Floats:
    """Return the standard deviation of a new measurement on each row, or a robust equivalent."""
    fitted_problem, predicted = local_model.problem, table[:, output]
    likelihood = fitted_problem.objective.likelihoods[output]
    if isinstance(likelihood, Distribution):
        sample = create_observation(problem, table, output, slice(None))
        return likelihood.compute_quantile(0.841, sample, np.zeros(len(table)), 1e9) - predicted
    cells = local_model.cells.get_output_slice(output)
    is_scored, residuals = local_model.is_scored[cells], local_model.raw_residuals[cells]
    if not is_scored.any():
        return np.full(len(table), np.nan)
    if (fitted_problem.data.observer_gain is None) != (problem.data.observer_gain is None):
        # One-step residuals are smaller than free-run ones, so recompute them in the requested
        # mode.
        observer_gain = np.array(float(problem.data.observer_gain is not None))
        predictions = linearization.predict_candidates(
            fitted_problem,
            local_model.values[None],
            fitted_problem.data._replace(observer_gain=observer_gain),
        )
        residuals = (
            predictions[local_model.cells.rows[cells], output, 0] - local_model.measured[cells]
        )
        return np.full(len(table), np.sqrt(np.mean(residuals[is_scored] ** 2)))
    if likelihood.is_robust:
        quantile = np.quantile(np.abs(residuals[is_scored]), confidence_level)
        return np.full(len(table), quantile / compute_t_quantiles(confidence_level, np.array(1e9)))
    output_noise = next(
        output_noise for output_noise in diagnosis.output_noises if output_noise.cells == cells
    )
    # The variance is a constant plus a multiple of the squared prediction.
    unit, variances = (
        fitted_problem.dataset.statistics.rms[output] or 1.0,
        output_noise.noise.stds**2,
    )
    terms = np.column_stack([np.ones(len(variances)), (local_model.predicted[cells] / unit) ** 2])
    constant_variance, proportional_variance = np.linalg.lstsq(
        terms / variances[:, None], np.ones(len(variances))
    )[0]
    if constant_variance < 0 or proportional_variance < 0:
        constant_variance, proportional_variance = variances.mean(), 0.0
    return np.sqrt(constant_variance + proportional_variance * (predicted / unit) ** 2)


def _compute_start_variances(
    problem: FitProblem, values: Floats, table: Floats, noise_stds: Floats
) -> Floats:
    """Return the variance that noise in measured initial values adds to each prediction."""
    dataset, variances = problem.dataset, np.zeros_like(noise_stds)
    experiments = np.maximum(
        np.searchsorted(dataset.first_rows, np.arange(len(table)), "right") - 1, 0
    )
    for rows, output in linearization.find_measured_starts(problem):
        sensitivity = linearization.compute_start_sensitivity(
            problem, values, problem.held_out, table, rows, output
        )
        start_stds = noise_stds[np.maximum(rows, dataset.row_ranges[:, 0]), output]
        variances += (sensitivity * start_stds[experiments, None]) ** 2
    return variances
