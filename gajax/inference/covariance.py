"""Sandwich covariance of the estimates, using a noise model fitted to the residuals."""

import math
from typing import NamedTuple

import numpy as np
lazy from scipy.special import chdtri

from gajax.inference.information import compute_observed_information
from gajax.inference.linear_algebra import dot
from gajax.inference.linearization import Linearization
from gajax.inference.noise import NoiseModel, ResidualSeries, fit_noise
from gajax.records import Floats

_MIN_JACKKNIFE_EXPERIMENTS = 6  # With this many, the jackknife needs no significance test.


class Covariance(NamedTuple):
    """The covariance of the free parameters, excluding the Jacobian's null space."""

    matrix: Floats
    degrees_of_freedom: Floats  # The degrees of freedom of each variance.
    method_description: str
    experiments_differ: bool = False


class OutputNoise(NamedTuple):
    """The residual series and fitted noise model of one output."""

    cells: slice
    series: ResidualSeries
    noise: NoiseModel

    @property
    def kurtosis_factor(self) -> float:
        """The factor by which heteroscedasticity reduces the effective sample size."""
        relative_variances = (self.noise.stds / self.noise.stds.max()) ** 2 * self.series.weights
        return float(np.mean(relative_variances**2) / np.mean(relative_variances) ** 2)


def compute_classical_covariance(linearization: Linearization) -> Covariance:
    """Return s²(JᵀWJ)⁻¹, as NIST and SciPy report it."""
    dof = np.full(len(linearization.values), float(linearization.degrees_of_freedom))
    basis = "classical: for white noise of constant variance, and exact initial values"
    return Covariance(
        linearization.loss_per_unit_chi2
        * linearization.inverse_information_root
        @ linearization.inverse_information_root.T,
        dof,
        basis,
    )


def fit_output_noises(linearization: Linearization) -> list[OutputNoise]:
    """Fit a noise model to each scored output."""
    output_noises: list[OutputNoise] = []
    if linearization.problem.likelihood.is_density:  # The likelihood specifies the noise.
        return output_noises
    for output in np.unique(linearization.cells.outputs[linearization.is_scored]):
        series = ResidualSeries.from_linearization(linearization, output)
        noise = fit_noise(series)
        # Too few samples to estimate this output's variance.
        if noise.degrees_of_freedom < min(3, linearization.degrees_of_freedom):
            stds = np.sqrt(linearization.loss_per_unit_chi2 / series.weights) + 1e-150
            noise = NoiseModel(
                stds, series.sample_indices, degrees_of_freedom=linearization.degrees_of_freedom
            )
        output_noises.append(
            OutputNoise(linearization.cells.get_output_slice(output), series, noise)
        )
    return output_noises


def compute_sandwich_covariance(
    linearization: Linearization, output_noises: list[OutputNoise]
) -> Covariance:
    """Propagate the noise of every scored or initial-value measurement to the estimates."""
    if linearization.problem.likelihood.is_density:
        return _invert_information(linearization)
    influence = compute_influence(linearization)
    effects = [
        output_noise.noise.to_innovation_influence(influence[output_noise.cells])
        for output_noise in output_noises
    ]
    matrix = (
        linearization.inverse_information_root
        @ _sum_innovation_covariances(linearization, output_noises, effects)
        @ linearization.inverse_information_root.T
    )
    covariance = Covariance(
        matrix, _compute_satterthwaite_dof(linearization, output_noises, influence, effects), ""
    )
    if len(linearization.problem.dataset.time_series) > 1:
        covariance = _add_jackknife_variance(
            linearization,
            covariance,
            max(output_noise.kurtosis_factor for output_noise in output_noises),
        )
    # Add the remaining distance to the optimum, as on a GA's grid or at a bound.
    optimum_offset = linearization.inverse_information_root @ linearization.optimum_offset
    return covariance._replace(
        matrix=covariance.matrix + np.outer(optimum_offset, optimum_offset),
        method_description=_describe_noise_assumptions(
            linearization, output_noises, covariance.experiments_differ
        ),
    )


def _invert_information(linearization: Linearization) -> Covariance:
    """Return the inverse Fisher information, plus the variance from measured initial values."""
    problem, cells, parameter_steps = (
        linearization.problem,
        linearization.cells,
        linearization.inverse_information_root,
    )
    basis_covariance = np.eye(parameter_steps.shape[1])
    # With outliers or censored samples, use the observed information.
    if problem.data.censoring is not None or any(
        k.is_robust for k in problem.objective.likelihoods
    ):
        information = compute_observed_information(
            problem, linearization.values, linearization.table, linearization.jacobian
        )
        eigenvalues, eigenvectors = np.linalg.eigh(
            parameter_steps.T @ information @ parameter_steps
        )
        basis_covariance = (
            eigenvectors / np.where(eigenvalues > 0.05, eigenvalues, 1) @ eigenvectors.T
        )
    basis_covariance = basis_covariance * linearization.loss_per_unit_chi2
    influence = compute_influence(linearization)
    for start in cells.initial_conditions:
        indices = cells.find_indices(*start)
        indices = indices[~linearization.is_scored[indices]]
        next_scored = np.flatnonzero(linearization.is_scored)
        next_scored = next_scored.take(np.searchsorted(next_scored, indices), mode="clip")
        effects = (
            influence[indices]
            * np.sqrt(linearization.loss_per_unit_chi2 / linearization.weights[next_scored])[
                :, None
            ]
        )
        basis_covariance += effects.T @ effects
    basis = "from the likelihood" + ", with a noisy measured initial value" * bool(
        cells.initial_conditions
    )
    dof = np.full(len(parameter_steps), float(linearization.degrees_of_freedom))
    return Covariance(
        parameter_steps
        @ (basis_covariance + np.outer(linearization.optimum_offset, linearization.optimum_offset))
        @ parameter_steps.T,
        dof,
        basis,
    )


def compute_influence(linearization: Linearization) -> Floats:
    """Return d(estimates)/d(measurements) as float[cells, rank], in units of `parameter_steps`."""
    cells, experiment_count = linearization.cells, len(linearization.problem.dataset.time_series)
    direct_influence = linearization.basis * linearization.sqrt_weights[:, None]
    influence = direct_influence.copy() if cells.initial_conditions else direct_influence
    for effect, start in zip(
        linearization.start_sensitivities.T, cells.initial_conditions, strict=True
    ):
        for column, influence_column in zip(direct_influence.T, influence.T, strict=True):
            influence_column[cells.find_indices(*start)] -= np.bincount(
                cells.experiments, column * effect, experiment_count
            )
    return influence


def _sum_innovation_covariances(
    linearization: Linearization, output_noises: list[OutputNoise], effects: list[Floats]
) -> Floats:
    """Return the covariance due to the innovations, which may be correlated across outputs."""
    total_covariance = np.sum([dot(effect.T, effect) for effect in effects], axis=0)
    if len(output_noises) == 1:
        return total_covariance
    innovations = np.zeros((len(output_noises), len(linearization.problem.data.weights)))
    rows = [linearization.cells.rows[output_noise.cells] for output_noise in output_noises]
    for output_innovations, output_rows, output_noise in zip(
        innovations, rows, output_noises, strict=True
    ):
        output_innovations[output_rows] = output_noise.noise.compute_innovations(
            output_noise.series
        )[0]
    innovations /= np.linalg.norm(innovations, axis=1, keepdims=True) + 1e-150
    for i, j in zip(*np.triu_indices(len(output_noises), 1), strict=True):
        _, left, right = np.intersect1d(rows[i], rows[j], True, return_indices=True)
        if len(left) >= 20:
            cross_covariance = dot(innovations[i], innovations[j]) * dot(
                effects[i][left].T, effects[j][right]
            )
            total_covariance = total_covariance + cross_covariance + cross_covariance.T
    return total_covariance


def _compute_satterthwaite_dof(
    linearization: Linearization,
    output_noises: list[OutputNoise],
    influence: Floats,
    effects: list[Floats],
) -> Floats:
    """Return Satterthwaite's degrees of freedom, given uncertain variances and autocorrelations."""

    def compute_variances(effect: Floats) -> Floats:
        return np.einsum(
            "ij,jk,ik->i",
            linearization.inverse_information_root,
            dot(effect.T, effect),
            linearization.inverse_information_root,
        )

    total_variances, variance_of_variance = np.zeros((2, len(linearization.values)))
    for output_noise, effect in zip(output_noises, effects, strict=True):
        cells, series, noise = output_noise
        output_variances = compute_variances(effect)
        total_variances = total_variances + output_variances
        variance_of_variance = (
            variance_of_variance
            + 2
            * output_variances** 2
            * output_noise.kurtosis_factor
            / max(noise.degrees_of_freedom, 1)
        )
        if noise.reflections:
            lag_one = noise.reflections[0]
            reduced_lag_one = math.tanh(
                math.atanh(lag_one) - (noise.degrees_of_freedom * (1 - lag_one**2) + 1) ** -0.5
            )
            perturbed_noise = noise.replace_lag_one(reduced_lag_one).fit_scale(series)
            variance_of_variance += (
                output_variances
                * np.log(
                    compute_variances(perturbed_noise.to_innovation_influence(influence[cells]))
                    / output_variances
                )
            ) ** 2
    dof = np.nan_to_num(
        2 * total_variances**2 / variance_of_variance, nan=linearization.degrees_of_freedom
    )
    return np.clip(dof, min(2, linearization.degrees_of_freedom), linearization.degrees_of_freedom)


def _add_jackknife_variance(
    linearization: Linearization, covariance: Covariance, kurtosis_factor: float
) -> Covariance:
    """Inflate the variances that the leave-one-experiment-out jackknife estimates to be larger."""
    shifts = _compute_jackknife_shifts(linearization)
    experiment_count = len(shifts)
    if experiment_count < 2:
        return covariance
    shifts -= shifts.mean(axis=0)
    jackknife_covariance = shifts.T @ shifts * (experiment_count - 1) / experiment_count
    expected, jackknife_variances = covariance.matrix.diagonal(), jackknife_covariance.diagonal()
    effective_dof = (experiment_count - 1) / kurtosis_factor
    is_significant = jackknife_variances > expected * chdtri(effective_dof, 0.03) / effective_dof
    is_wider = (
        jackknife_variances > expected
        if experiment_count >= _MIN_JACKKNIFE_EXPERIMENTS
        else is_significant
    )
    if not is_wider.any():
        return covariance
    combined_covariance = covariance.matrix + jackknife_covariance
    scales = np.sqrt(
        np.where(is_wider, jackknife_variances, expected)
        / (combined_covariance.diagonal() + 1e-300)
    )
    dof = np.where(is_wider, experiment_count - 1, covariance.degrees_of_freedom)
    return Covariance(
        combined_covariance * np.outer(scales, scales), dof, "", bool(is_significant.any())
    )


def _compute_jackknife_shifts(linearization: Linearization) -> Floats:
    """Return the first-order jackknife shifts, float[experiments, free parameters]."""
    experiments, indices_by_experiment = (
        linearization.cells.experiments,
        linearization.problem.space.layout.by_experiment,
    )
    weighted_residuals = linearization.sqrt_weights * linearization.residuals - dot(
        linearization.basis, linearization.optimum_offset
    )
    shared_indices = (
        set.intersection(*map(set, indices_by_experiment)) if indices_by_experiment else set()
    )
    shifts = []
    for experiment in np.unique(experiments[linearization.is_scored]):
        cell_indices = np.flatnonzero(experiments == experiment)
        basis = linearization.basis[cell_indices]
        eigenvalues, eigenvectors = np.linalg.eigh(np.eye(basis.shape[1]) - basis.T @ basis)
        # Skip directions that only this experiment identifies: they have no jackknife variance.
        eigenvectors, eigenvalues = (
            eigenvectors[:, eigenvalues > 1e-6],
            eigenvalues[eigenvalues > 1e-6],
        )
        shift = (
            linearization.inverse_information_root
            @ eigenvectors
            @ (weighted_residuals[cell_indices] @ basis @ eigenvectors / eigenvalues)
        )
        if indices_by_experiment:
            shift[list(set(indices_by_experiment[experiment]) - shared_indices)] = 0
        shifts.append(shift)
    return np.array(shifts)


def _describe_noise_assumptions(
    linearization: Linearization, output_noises: list[OutputNoise], experiments_differ: bool
) -> str:
    features = dict.fromkeys(
        feature for output_noise in output_noises for feature in output_noise.noise.features
    )
    descriptions = [f"noise that {' and '.join(features)}" if features else "white noise"]
    descriptions += (
        ["a noisy measured initial value"] if linearization.cells.initial_conditions else []
    )
    descriptions += ["the scatter between experiments"] if experiments_differ else []
    return f"allow for {', and for '.join(descriptions)}"
