"""A model of one output's noise: its standard deviation by sample, and its autocorrelation.

Each feature is kept only if it is significant, so white noise gives the classical errors.
"""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
lazy from scipy.linalg.lapack import dtbtrs

from gajax.inference.linear_algebra import compute_column_norms, dot, project_out
from gajax.inference.linearization import Linearization
from gajax.records import Floats

MIN_NOISE_MODEL_DOF = 8  # With fewer, only a constant variance can be estimated.
_MAX_AR_ORDER = 20
_LARGE_SAMPLE_COUNT = (
    3000  # From this many samples on, a fit hardly biases its residuals' correlation.
)
_MAX_CORRELATION_SAMPLES = 50_000
_MAX_START_COLUMNS = 200
DEVIANCE_THRESHOLD = 3.84  # The deviance reduction required of one more parameter: a test at 5%.
_ONE_SIDED_THRESHOLD = 2.71  # For a nonnegative parameter.
_AUTOCORRELATION_THRESHOLD = 5.41  # A test at 2%, since the order was chosen on the same residuals.
# Candidate fractions of the variance that is proportional to the squared prediction.
PROPORTIONAL_FRACTIONS = np.array([0, 0.5, 0.8, 0.95, 0.99, 0.999, 0.9999])
# Too small a fraction costs more coverage than too large a one, so the largest within this deviance
# of the maximum-likelihood value is used.
PROPORTIONAL_DEVIANCE_MARGIN = 2.0


class ResidualSeries(NamedTuple):
    """One output's residuals in time order, with missing samples removed."""

    residuals: Floats
    regressors: Floats  # float[samples, :]: the directions that the fit projects out of the noise.
    predicted: Floats
    weights: Floats
    experiments: np.ndarray

    @classmethod
    def from_linearization(
        cls, linearization: Linearization, output: int, stride: int = 1
    ) -> ResidualSeries:
        """Create the series of `output`, with measured initial values as extra regressors."""
        cells, all_cells = linearization.cells, linearization.cells.get_output_slice(output)
        output_cells = slice(all_cells.start, all_cells.stop, stride)
        weights, experiments = linearization.weights[output_cells], cells.experiments[output_cells]
        is_scored = linearization.is_scored[output_cells]
        columns = [
            linearization.basis[output_cells]
            / np.where(is_scored, linearization.sqrt_weights[output_cells], 1)[:, None]
        ]
        experiment_count = len(linearization.problem.dataset.time_series)
        if (
            0
            < len(cells.initial_conditions) * experiment_count
            <= min(_MAX_START_COLUMNS, 2e7 / max(len(weights), 1))
        ):
            for sensitivity, start in zip(
                linearization.start_sensitivities.T, cells.initial_conditions, strict=True
            ):
                sensitivity, indices = sensitivity.copy(), cells.find_indices(*start)
                sensitivity[indices] += ~linearization.is_scored[indices]
                columns.append(
                    sensitivity[output_cells, None]
                    * (experiments[:, None] == np.arange(experiment_count))
                )
        if (
            is_scored.any() and not is_scored.all()
        ):  # A start is taken to be as noisy as the next scored sample.
            scored_rows = np.flatnonzero(is_scored)
            next_scored: np.ndarray = np.cumsum(is_scored) - is_scored
            weights = weights[scored_rows.take(next_scored, mode="clip")]
        return cls(
            linearization.residuals[output_cells],
            np.hstack(columns),
            linearization.predicted[output_cells],
            weights,
            experiments,
        )

    @property
    def sample_indices(self) -> np.ndarray:
        """Each sample's index within its experiment."""
        counts = np.bincount(self.experiments)
        return np.arange(len(self.experiments)) - (np.cumsum(counts) - counts)[self.experiments]


@dataclass(frozen=True, eq=False)
class NoiseModel:
    """An autoregressive process of unit variance, times a standard deviation for each sample."""

    stds: Floats
    sample_indices: np.ndarray
    reflections: tuple[float, ...] = ()  # The partial autocorrelations.
    # Descriptions of how it differs from constant-variance white noise.
    features: tuple[str, ...] = ()
    degrees_of_freedom: int = 0

    @cached_property
    def _bands(self) -> Floats:
        """The whitening matrix in LAPACK's lower band form, from the Levinson-Durbin recursion."""
        order = len(self.reflections)
        filters, innovation_stds = np.eye(1, order + 1).repeat(order + 1, 0), np.ones(order + 1)
        for n, reflection in enumerate(self.reflections, 1):
            filters[n, : n + 1] = filters[n - 1, : n + 1] - reflection * filters[n - 1, n::-1]
            innovation_stds[n] = innovation_stds[n - 1] * math.sqrt(1 - reflection**2)
        scaled_filters, filter_orders = (
            filters / innovation_stds[:, None],
            np.minimum(self.sample_indices, order),
        )
        row_indices = np.arange(len(filter_orders)) + np.arange(order + 1)[:, None]
        return scaled_filters[
            filter_orders.take(row_indices, mode="wrap"), np.arange(order + 1)[:, None]
        ]

    def whiten(self, noise: Floats) -> Floats:
        """Transform the columns of noise[samples, :] to unit-variance innovations."""
        scaled_noise = noise / self.stds[:, None]
        if not self.reflections:
            return scaled_noise
        whitened_values = scaled_noise * self._bands[0, :, None]
        for lag, band in enumerate(self._bands[1:], 1):
            whitened_values[lag:] += band[:-lag, None] * scaled_noise[:-lag]
        return whitened_values

    def unwhiten(self, whitened_values: Floats) -> Floats:
        """Transform unit-variance innovations to noise from this model: the inverse of `whiten`."""
        return self.stds[:, None] * self._solve_banded(whitened_values, "N")

    def to_innovation_influence(self, noise_influence: Floats) -> Floats:
        """Convert estimates' derivatives by each noise sample to derivatives by each innovation."""
        return self._solve_banded(self.stds[:, None] * noise_influence, "T")

    def _solve_banded(self, right_hand_side: Floats, transpose_mode: str) -> Floats:
        if not self.reflections or not right_hand_side.size:
            return right_hand_side
        return dtbtrs(self._bands, right_hand_side, uplo="L", trans=transpose_mode)[0]

    def compute_innovations(self, series: ResidualSeries) -> tuple[Floats, int]:
        """Return the generalized least-squares innovations of `series`, and their dof."""
        whitened_values = self.whiten(np.column_stack([series.regressors, series.residuals]))
        innovations, rank = project_out(whitened_values[:, :-1], whitened_values[:, -1])
        return innovations, len(innovations) - rank

    def fit_scale(self, series: ResidualSeries) -> NoiseModel:
        """Return this model with its overall standard deviation estimated from `series`."""
        innovations, dof = self.compute_innovations(series)
        scale = math.sqrt(dot(innovations, innovations) / max(dof, 1))
        return replace(self, stds=self.stds * max(scale, 1e-150), degrees_of_freedom=dof)

    def replace_lag_one(self, reflection: float) -> NoiseModel:
        """Return this model with its lag-1 partial autocorrelation set to `reflection`."""
        return replace(self, reflections=(reflection, *self.reflections[1:]))


def fit_noise(series: ResidualSeries) -> NoiseModel:
    """Return the simplest noise model that is consistent with the residuals in `series`."""
    noise = NoiseModel(series.weights**-0.5, series.sample_indices)
    innovations, dof = noise.compute_innovations(series)
    if dof >= MIN_NOISE_MODEL_DOF and innovations.any():
        variance_model = _fit_variance_model(noise, series, innovations * noise.stds, dof)
        innovations = (
            innovations
            if variance_model is noise
            else variance_model.compute_innovations(series)[0]
        )
        noise = _fit_autocorrelation(variance_model, series, innovations, dof)
    return noise.fit_scale(series)


def _fit_variance_model(
    noise: NoiseModel, series: ResidualSeries, residuals: Floats, dof: int
) -> NoiseModel:
    """Select variances that are constant, grow with the output, or differ between experiments."""
    squares, squared_predictions = residuals**2, series.predicted**2
    squared_predictions = squared_predictions / (squared_predictions.mean() or 1)
    candidates: list[tuple[tuple[str, ...], Floats]]
    candidates = [((), 1 / series.weights)] if np.ptp(series.weights) else []
    candidates += [
        (
            ("grows with the output",) if fraction else (),
            1 - fraction + fraction * squared_predictions,
        )
        for fraction in PROPORTIONAL_FRACTIONS
    ]
    is_long = len(squares) >= _LARGE_SAMPLE_COUNT
    deviances = np.array(
        [
            _compute_deviance(squares, x) if is_long else _compute_reml_deviance(series, x)
            for _, x in candidates
        ]
    )
    is_proportional = np.array([bool(features) for features, _ in candidates])
    index = int(np.argmin(deviances + get_growth_penalty(dof, np) * is_proportional))
    if is_proportional[index]:
        index = int(
            np.flatnonzero(deviances <= deviances[index] + PROPORTIONAL_DEVIANCE_MARGIN)[-1]
        )
    features, variances = candidates[index]

    if extra_experiment_count := np.count_nonzero(noise.sample_indices == 0) - 1:
        scaled_squares, groups = squares / variances, series.experiments
        # Shrink toward the pooled variance, with a weight of two samples.
        experiment_variances = (np.bincount(groups, scaled_squares) + 2 * scaled_squares.mean()) / (
            np.bincount(groups) + 2
        )
        deviance_reduction = _compute_deviance(squares, variances) - _compute_deviance(
            squares, variances * experiment_variances[groups]
        )
        if deviance_reduction > extra_experiment_count + 2 * math.sqrt(2 * extra_experiment_count):
            features, variances = (
                (*features, "differs between experiments"),
                variances * experiment_variances[groups],
            )
    if variances is candidates[0][1]:
        return noise
    return replace(noise, stds=np.sqrt(variances), features=features)


def get_growth_penalty(dof: Any, xp: Any) -> Any:
    """Return the deviance reduction required of proportional noise, in NumPy or JAX (`xp`).

    It is lowest for small `dof`, where a false negative costs the most coverage.
    """
    return xp.clip(dof / 10, _ONE_SIDED_THRESHOLD, DEVIANCE_THRESHOLD)


def _compute_reml_deviance(series: ResidualSeries, variances: Floats) -> float:
    """Return minus twice the restricted log-likelihood of white noise with relative `variances`.

    Unlike `_compute_deviance`, it accounts for the small residuals of high-leverage samples.
    """
    columns = np.column_stack([series.regressors, series.residuals])
    norms = compute_column_norms(columns * np.sqrt(series.weights)[:, None])
    scale = np.sqrt(variances / np.mean(variances * series.weights))
    columns = columns[:, norms > 0] / norms[norms > 0] / scale[:, None]
    gram = dot(columns.T, columns) + 1e-10 * np.eye(columns.shape[1])
    full_log_determinant, regressor_log_determinant = (
        np.linalg.slogdet(gram)[1],
        np.linalg.slogdet(gram[:-1, :-1])[1],
    )
    dof = len(columns) - columns.shape[1] + 1
    return float(
        dof * (full_log_determinant - regressor_log_determinant)
        + regressor_log_determinant
        + 2 * np.log(scale).sum()
    )


def _compute_deviance(squares: Floats, variances: Floats) -> float:
    return len(squares) * math.log(np.mean(squares / variances)) + float(np.log(variances).sum())


def _fit_autocorrelation(
    noise: NoiseModel, series: ResidualSeries, residuals: Floats, dof: int
) -> NoiseModel:
    sample_count = len(residuals)
    max_order = min(
        _MAX_AR_ORDER, max(dof // 10, 1), int(noise.sample_indices.max()), 10**7 // sample_count
    )
    reflections = compute_partial_autocorrelations(
        residuals[:_MAX_CORRELATION_SAMPLES],
        noise.sample_indices[:_MAX_CORRELATION_SAMPLES],
        max_order,
    )
    orders = np.arange(max_order + 1)
    # Heteroscedasticity inflates the test statistic by this factor.
    squares = residuals[:_MAX_CORRELATION_SAMPLES] ** 2
    inflation = max(float(np.mean(squares[1:] * squares[:-1]) / np.mean(squares) ** 2), 1)
    deviances = (
        min(dof, _MAX_CORRELATION_SAMPLES)
        / inflation
        * np.append(0, np.cumsum(np.log1p(-(reflections**2))))
    )
    # BIC tests for autocorrelation. AIC, which underfits less, selects the order.
    is_autocorrelated = (
        np.argmin(deviances + orders * max(math.log(sample_count), DEVIANCE_THRESHOLD)) > 0
    )
    order = int(np.argmin(deviances + 2 * orders)) if is_autocorrelated else 0
    features = (*noise.features, "is correlated in time")
    colored_noise = replace(
        noise, reflections=tuple(reflections[:order].tolist()), features=features
    )
    max_bias = (
        2 * (sample_count - dof) / sample_count
    )  # The most correlation that the fit can have removed.
    if (
        sample_count >= _LARGE_SAMPLE_COUNT
        or not max_order
        or not (order or reflections[0] + max_bias > 1.5 / sample_count**0.5)
    ):
        return colored_noise if order else noise

    colored_noise = _fit_lag_one(colored_noise, series, dof)
    white_deviance = _compute_ar_deviances(noise, series, np.zeros(1))
    colored_deviance = _compute_ar_deviances(
        colored_noise, series, np.array(colored_noise.reflections[:1])
    )
    threshold = get_autocorrelation_penalty(dof, np)
    return (
        colored_noise if white_deviance[0] - colored_deviance[0] > inflation * threshold else noise
    )


def get_autocorrelation_penalty(dof: Any, xp: Any) -> Any:
    """Return the deviance reduction required of autocorrelated noise, in NumPy or JAX (`xp`).

    The test has little power at small `dof`, and a false negative costs more than a false positive.
    """
    return xp.clip(dof / 10, DEVIANCE_THRESHOLD, _AUTOCORRELATION_THRESHOLD)


def compute_partial_autocorrelations(
    residuals: Floats, sample_indices: np.ndarray, order: int
) -> Floats:
    """Return `order` partial autocorrelations by Burg's method, from pairs within an experiment."""
    forward, backward, reflections = residuals, residuals, np.zeros(order)
    for lag in range(order):
        is_same_experiment = sample_indices[lag + 1 :] > lag
        forward, backward = forward[1:] * is_same_experiment, backward[:-1] * is_same_experiment
        power = dot(forward, forward) + dot(backward, backward)
        reflection = min(max(2 * dot(forward, backward) / (power or 1), -0.9999), 0.999999)
        forward, backward = forward - reflection * backward, backward - reflection * forward
        reflections[lag] = reflection
    return reflections


def _fit_lag_one(noise: NoiseModel, series: ResidualSeries, dof: int) -> NoiseModel:
    """Estimate the lag-1 correlation by restricted maximum likelihood."""
    min_correlation = noise.reflections[0] if noise.reflections else 0.0
    max_correlation = max(
        _compute_max_autocorrelation(noise, dof), min_correlation + 0.1 * (1 - min_correlation)
    )
    grid = np.linspace(math.atanh(min_correlation) - 0.1, math.atanh(max_correlation), 10)
    deviances = _compute_ar_deviances(noise, series, np.tanh(grid))
    center_index = min(max(int(np.argmin(deviances)), 1), len(grid) - 2)
    left, center, right = deviances[center_index - 1 : center_index + 2]
    curvature = left - 2 * center + right
    shift = (
        np.clip((left - right) / (2 * curvature), -1, 1) if curvature > 0 else np.sign(left - right)
    )
    return noise.replace_lag_one(math.tanh(grid[center_index] + shift * (grid[1] - grid[0])))


def _compute_max_autocorrelation(noise: NoiseModel, dof: int) -> float:
    """Return the largest lag-1 correlation that is distinguishable from a model's slow terms."""
    return 1 - 1 / max(min(int(noise.sample_indices.max()) + 2, dof / 5), 1.5)


def fit_most_persistent(noise: NoiseModel, series: ResidualSeries) -> NoiseModel:
    """Return the AR(1) model with the largest correlation that is consistent with `series`."""
    grid = np.tanh(
        np.linspace(
            0, math.atanh(_compute_max_autocorrelation(noise, noise.degrees_of_freedom)), 16
        )
    )
    noise = replace(noise, reflections=())
    deviances = _compute_ar_deviances(noise, series, grid)
    return noise.replace_lag_one(
        float(grid[np.flatnonzero(deviances <= deviances.min() + DEVIANCE_THRESHOLD)[-1]])
    )


def _compute_ar_deviances(
    noise: NoiseModel, series: ResidualSeries, correlations: Floats
) -> Floats:
    """Return minus twice the restricted log-likelihood at each lag-1 value r in `correlations`.

    After an experiment's first sample, whitened columns are (intercept + r·slope)/√(1 - r²), so one
    pass over the samples serves every r.
    """
    columns = np.column_stack([series.regressors, series.residuals])
    norms = compute_column_norms(columns / noise.stds[:, None])
    columns, base_model = columns[:, norms > 0] / norms[norms > 0], noise.replace_lag_one(0.0)
    intercept, is_later, column_count = (
        base_model.whiten(columns),
        noise.sample_indices > 0,
        columns.shape[1],
    )
    lag_coefficient = (0.8 * noise.replace_lag_one(0.6).whiten(columns) - intercept) / 0.6
    stacked_columns, first_rows = (
        np.hstack([intercept, lag_coefficient])[is_later],
        intercept[~is_later],
    )
    sums, r = dot(stacked_columns.T, stacked_columns), correlations[:, None, None]
    cross_terms = sums[:column_count, column_count:] + sums[column_count:, :column_count]
    grams = (
        sums[:column_count, :column_count]
        + r * cross_terms
        + r * r * sums[column_count:, column_count:]
    ) / (1 - r * r)
    # With the ridge, a collinear column only adds a constant.
    grams += dot(first_rows.T, first_rows) + 1e-10 * np.eye(column_count)
    full_log_determinant, regressor_log_determinant = (
        np.linalg.slogdet(grams)[1],
        np.linalg.slogdet(grams[:, :-1, :-1])[1],
    )
    noise_log_determinant = (
        is_later.sum() * np.log1p(-(correlations**2)) - 2 * np.log(base_model._bands[0]).sum()
    )
    return (
        (len(columns) - column_count + 1) * (full_log_determinant - regressor_log_determinant)
        + regressor_log_determinant
        + noise_log_determinant
    )
