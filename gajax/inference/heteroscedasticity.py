"""Tests of a least-squares fit for proportional noise, and for noise fed back to an input."""

import math
from typing import NamedTuple

import numpy as np

from gajax.inference.linear_algebra import dot, project_out
from gajax.inference.linearization import Linearization
from gajax.inference.noise import compute_partial_autocorrelations
from gajax.inference.residual_tests import is_f_significant
from gajax.inference.scores import select_x_column
from gajax.objective import FitProblem
from gajax.records import Floats

_MIN_DOF = 5
_MIN_RELATIVE_NOISE = (
    1e-3  # Smaller relative errors come from printing a few digits, not from noise.
)
_NOISE_FLOORS = np.geomspace(1e-4, 1, 13)  # As fractions of the largest output.
# The deviance reductions that proportional noise must achieve over constant variance.
_SCREENING_DEVIANCE, SIGNIFICANT_DEVIANCE = 6.0, 12.0
# At this reduction, a sample's noise is typically a third of the constant-variance estimate.
_DECISIVE_DEVIANCE_PER_SAMPLE = 2.0
_FEEDBACK_SIGNIFICANCE = 1e-4
_MAX_ROWS, _INPUT_LAGS, _NOISE_LAGS, _MAX_AR_ORDER = 5000, 10, 3, 8


class ProportionalNoise(NamedTuple):
    """Noise with variance proportional to predicted² + floor², fitted to one output's residuals."""

    floor: float
    deviance: float  # Minus twice the log-likelihood, up to a constant.
    scaled_residuals: Floats  # The residuals divided by sqrt(predicted² + floor²).

    @classmethod
    def from_residuals(cls, residuals: Floats, predicted: Floats) -> ProportionalNoise:
        noise_floors = _NOISE_FLOORS * (np.abs(predicted).max() or 1)
        stride = len(residuals) // _MAX_ROWS + 1
        relative_variances = predicted[::stride] ** 2 + noise_floors[:, None] ** 2
        log_mean_squares = np.log(
            np.mean(residuals[::stride] ** 2 / relative_variances, axis=1) + 1e-300
        )
        deviances = len(residuals) * (log_mean_squares + np.log(relative_variances).mean(axis=1))
        noise_floor = float(noise_floors[deviances.argmin()])
        return cls(
            noise_floor, float(deviances.min()), residuals / np.hypot(predicted, noise_floor)
        )


def compute_homoscedastic_deviance(residuals: Floats) -> float:
    """Return the deviance of `residuals` under constant variance, up to a constant."""
    return len(residuals) * math.log(np.mean(residuals**2) + 1e-300)


def may_be_proportional(linearization: Linearization) -> bool:
    """Return whether the residuals justify a trial fit with relative weights."""
    # A complex output's noise scales with its modulus, not with each component.
    is_complex = any(name.endswith(".imag") for name in linearization.problem.system.outputs)
    if linearization.problem.data.observer_gain is not None or is_complex:
        return False
    for output in range(len(linearization.problem.system.outputs)):
        output_cells = linearization.cells.get_output_slice(output)
        is_scored = linearization.is_scored[output_cells]
        residuals, predicted, measured = (
            x[output_cells][is_scored]
            for x in (linearization.raw_residuals, linearization.predicted, linearization.measured)
        )
        if (
            len(residuals)
            < linearization.basis.shape[1] / len(linearization.problem.system.outputs) + _MIN_DOF
        ):
            return False
        noise_std = math.sqrt(np.mean(residuals**2))
        # Constant-variance noise would give small values both signs. An unweighted fit ignores
        # those values, which masks the deviance test.
        is_one_sided = (
            np.ptp(np.sign(measured)) == 0 and np.sum(np.abs(measured) < 2 * noise_std) >= 3
        )
        if (
            not is_one_sided
            and compute_homoscedastic_deviance(residuals)
            - ProportionalNoise.from_residuals(residuals, predicted).deviance
            < _SCREENING_DEVIANCE
        ):
            return False
    return True


def is_white_noise(
    problem: FitProblem, output: int, scaled_residuals: Floats, deviance_reduction: float
) -> bool:
    """Return whether `scaled_residuals` are uncorrelated and larger than rounding error.

    `deviance_reduction` is relative to constant variance. A large one relaxes the test.
    """
    dataset, x_name = problem.dataset, select_x_column(problem)
    rows = np.flatnonzero(dataset.weights[:, output])
    if x_name:
        x = dataset.table[rows, problem.system.get_column_index(x_name)]
        scaled_residuals = scaled_residuals[
            np.lexsort([x, np.searchsorted(dataset.first_rows, rows, "right")])
        ]
    sum_of_squares = dot(scaled_residuals, scaled_residuals)
    z_threshold = (
        2.5 if deviance_reduction > _DECISIVE_DEVIANCE_PER_SAMPLE * len(scaled_residuals) else 1.3
    )
    is_white = dot(scaled_residuals[1:], scaled_residuals[:-1]) < sum_of_squares * max(
        0.2, z_threshold / math.sqrt(len(scaled_residuals))
    )
    return bool(is_white and sum_of_squares > len(scaled_residuals) * _MIN_RELATIVE_NOISE**2)


def select_feedback_noise_order(linearization: Linearization) -> int | None:
    """Return the whitening filter order if colored noise Granger-causes an input, else None."""
    problem, system = linearization.problem, linearization.problem.system
    if (
        not system.is_dynamic
        or problem.data.observer_gain is not None
        or not problem.description.inputs
    ):
        return None
    orders = []
    for output in range(len(system.outputs)):
        output_cells = linearization.cells.get_output_slice(output)
        is_scored = linearization.is_scored[output_cells]
        rows, residuals = (
            array[output_cells][is_scored][:_MAX_ROWS]
            for array in (linearization.cells.rows, linearization.raw_residuals)
        )
        sum_of_squares, sample_count = dot(residuals, residuals), len(residuals)
        if (
            sample_count < 10 * _INPUT_LAGS
            or not abs(dot(residuals[1:], residuals[:-1])) > 4 * sum_of_squares / sample_count**0.5
        ):
            continue
        sample_indices = (
            rows
            - problem.dataset.row_ranges[
                linearization.cells.experiments[output_cells][is_scored][:sample_count], 0
            ]
        )
        if _has_granger_causality(problem, rows, residuals, sample_indices):
            reflections = compute_partial_autocorrelations(
                residuals, np.minimum(sample_indices, np.arange(sample_count)), _MAX_AR_ORDER
            )
            orders.append(
                int(
                    np.argmin(
                        sample_count * np.cumsum(np.log1p(-(reflections**2)))
                        + 2 * np.arange(_MAX_AR_ORDER)
                    )
                )
                + 1
            )
    return max(orders, default=None)


def _has_granger_causality(
    problem: FitProblem, rows: np.ndarray, residuals: Floats, sample_indices: np.ndarray
) -> bool:
    """Return whether `residuals` Granger-cause an input, given the inputs' past values."""
    columns = [problem.system.get_column_index(name) for name in problem.description.inputs]
    inputs, noise = problem.dataset.table[:, columns], np.zeros(len(problem.dataset.table))
    noise[rows], rows = residuals, rows[sample_indices >= _INPUT_LAGS]
    lagged_inputs = inputs[rows[:, None] - np.arange(1, _INPUT_LAGS + 1)].reshape(len(rows), -1)
    base_regressors = np.column_stack([np.ones(len(rows)), lagged_inputs])
    lagged_residuals = noise[rows[:, None] - np.arange(_NOISE_LAGS + 1)]
    nested_designs = (
        base_regressors,
        np.hstack([base_regressors, lagged_residuals[:, 1:]]),
        np.hstack([base_regressors, lagged_residuals]),
    )
    residual_dof = len(rows) - nested_designs[-1].shape[1]
    for current_input in inputs[rows].T if residual_dof > 3 * _INPUT_LAGS else ():
        base_rss, lagged_rss, full_rss = (
            float(np.sum(project_out(x, current_input)[0] ** 2)) for x in nested_designs
        )
        # The current residual has the most power, but a missing model term would also correlate
        # with it.
        tests = (full_rss, _NOISE_LAGS + 1, _FEEDBACK_SIGNIFICANCE), (lagged_rss, _NOISE_LAGS, 0.05)
        if base_rss > 1e-10 * dot(current_input, current_input) and all(
            is_f_significant(
                (base_rss - rss) / added_count / max(rss / residual_dof, 1e-300),
                added_count,
                residual_dof,
                significance,
            )
            for rss, added_count, significance in tests
        ):
            return True
    return False
