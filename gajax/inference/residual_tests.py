"""Tests for structure in the residuals: one joint F test for each output and input."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from gajax.inference.distribution_functions import compute_f_p_value
from gajax.inference.linear_algebra import dot, project_out
from gajax.inference.linearization import Linearization
from gajax.inference.noise import NoiseModel, ResidualSeries, fit_most_persistent, fit_noise
from gajax.models.symbolic import SymbolicSystem
from gajax.objective import FitProblem
from gajax.records import Floats

FALSE_POSITIVE_RATE = 0.002  # For each kind of test, on a correct model.
MIN_EXPLAINED = 0.05  # The minimum fraction explained: on a long series any defect is significant.
MIN_PATTERN_DOF = 12
_MAX_SAMPLES = 1000
_MAX_LAGS = 8
_WINDOWS = np.array([16, 64, 256])  # Means over these many rows stand for the longer lags.
_POLYNOMIAL_DEGREE = 5


class ResidualPattern(NamedTuple):
    """A part of one output's residuals that an input explains."""

    output: str
    input: str | None  # None means the lagged residuals.
    explained_fraction: float


def is_f_significant(
    f_statistic: float, numerator_dof: int, denominator_dof: int, significance: float
) -> bool:
    """Return whether the p-value of `f_statistic` is below `significance`."""
    return (
        bool(f_statistic > 0 and denominator_dof > 0)
        and compute_f_p_value(f_statistic, numerator_dof, denominator_dof) < significance
    )


def find_patterns(linearization: Linearization, outputs: list[int]) -> Iterator[ResidualPattern]:
    """Yield, for each of `outputs`, the significant input that explains most of its residuals."""
    problem, system = linearization.problem, linearization.problem.system
    inputs = [
        n for n in system.inputs if n not in (*problem.description.constants, *system.sparse_inputs)
    ]
    if system.is_dynamic and len(inputs) > 1:
        inputs = [name for name in inputs if name != "t"]
    significance = FALSE_POSITIVE_RATE / max(len(inputs) * len(outputs), 1)
    for output in outputs:
        tests = (_test_input(linearization, output, name, significance) for name in inputs)
        if patterns := list(filter(None, tests)):
            yield max(patterns, key=lambda pattern: pattern.explained_fraction)
        elif problem.data.observer_gain is not None and (
            explained_fraction := _compute_autocorrelated_fraction(linearization, output)
        ):
            yield ResidualPattern(system.outputs[output], None, explained_fraction)


def _test_input(
    linearization: Linearization, output: int, name: str, significance: float
) -> ResidualPattern | None:
    all_cells = linearization.cells.get_output_slice(output)
    stride = -(-(all_cells.stop - all_cells.start) // _MAX_SAMPLES)
    output_cells = slice(all_cells.start, all_cells.stop, stride)
    sqrt_weights = linearization.sqrt_weights[output_cells, None]
    residual_dof = np.count_nonzero(sqrt_weights) - linearization.basis.shape[1]
    if residual_dof < MIN_PATTERN_DOF:
        return None
    test_regressors = _create_test_regressors(
        linearization, name, output_cells, residual_dof // 3
    ) * (sqrt_weights > 0)
    # Correlated or heteroscedastic noise causes false positives. Fit a noise model only if the
    # cheap white-noise test is significant.
    weighted_residuals = linearization.residuals[output_cells] * sqrt_weights[:, 0]
    if not _compute_explained_fraction(
        linearization.basis[output_cells],
        test_regressors * sqrt_weights,
        weighted_residuals,
        significance,
    ):
        return None
    series = ResidualSeries.from_linearization(linearization, output, stride)
    augmented_series = series._replace(regressors=np.hstack([series.regressors, test_regressors]))
    base_regressors, residuals = series.regressors, series.residuals[:, None]

    def is_significant_under(noise: NoiseModel, significance: float) -> bool:
        whitened_arrays = [
            noise.whiten(array) for array in (base_regressors, test_regressors, residuals)
        ]
        return (
            _compute_explained_fraction(
                whitened_arrays[0],
                whitened_arrays[1],
                whitened_arrays[2][:, 0],
                significance,
                min_fraction=0,
            )
            > 0
        )

    fitted_noise = fit_noise(augmented_series)
    if not is_significant_under(fitted_noise, significance):
        return None
    # Strongly autocorrelated noise resembles a smooth pattern. The worst case is rare, so it is
    # tested at a higher significance level.
    if not is_significant_under(
        fit_most_persistent(fitted_noise, augmented_series), 5 * significance
    ):
        return None
    sqrt_weights = np.sqrt(series.weights)[:, None]
    explained_fraction = _compute_explained_fraction(
        base_regressors * sqrt_weights,
        test_regressors * sqrt_weights,
        (residuals * sqrt_weights)[:, 0],
        1.0,
    )
    return (
        ResidualPattern(linearization.problem.system.outputs[output], name, explained_fraction)
        if explained_fraction
        else None
    )


def _compute_explained_fraction(
    base_regressors: Floats,
    test_regressors: Floats,
    residuals: Floats,
    significance: float,
    min_fraction: float = MIN_EXPLAINED,
) -> float:
    """Return the fraction of `residuals` that `test_regressors` explain, or 0 if insignificant."""
    base_residuals, base_rank = project_out(base_regressors, residuals)
    full_residuals, rank = project_out(np.hstack([base_regressors, test_regressors]), residuals)
    added_rank, residual_dof = rank - base_rank, len(residuals) - rank
    base_rss, full_rss = (
        float(dot(base_residuals, base_residuals)),
        float(dot(full_residuals, full_residuals)),
    )
    if added_rank < 1 or residual_dof < 1 or not base_rss - full_rss > min_fraction * base_rss:
        return 0.0
    f_statistic = (base_rss - full_rss) / added_rank / max(full_rss / residual_dof, 1e-300)
    return (
        1 - full_rss / base_rss
        if is_f_significant(f_statistic, added_rank, residual_dof, significance)
        else 0.0
    )


def _create_test_regressors(
    linearization: Linearization, name: str, output_cells: slice, max_columns: int
) -> Floats:
    """Return up to `max_columns` columns of terms in input `name` that the model may lack."""
    problem, rows = linearization.problem, linearization.cells.rows[output_cells]
    column = problem.data.table[:, problem.system.get_column_index(name)]
    column = np.where(np.isinf(column), np.nan, column)  # The time of a steady state.
    current_values = column[rows]
    min_value, max_value = np.fmin.reduce(current_values), np.fmax.reduce(current_values)
    column = np.nan_to_num((2 * column - (min_value + max_value)) / (max_value - min_value or 1))
    if name == "t" or not (problem.system.is_dynamic or problem.system.lead_rows):
        return np.vander(
            column[rows], min(_POLYNOMIAL_DEGREE + 1, 3 + max_columns // 8), increasing=True
        )
    first_rows = problem.dataset.first_rows[linearization.cells.experiments[output_cells], None]
    if _may_depend_on_innovation(problem, name):
        rows = np.maximum(rows - 1, first_rows[:, 0])
    lagged_values = column[np.maximum(rows[:, None] - np.arange(_MAX_LAGS + 1), first_rows)]
    sums, window_starts = np.cumsum(column), np.maximum(rows[:, None] - _WINDOWS, first_rows)
    means = sums[rows, None] - sums[window_starts]
    terms = [
        np.ones((len(rows), 1)),
        lagged_values[:, :3],
        lagged_values[:, :3] ** 2,
        lagged_values[:, 3:],
        means,
    ]
    return np.hstack(terms)[:, :max_columns]


def _may_depend_on_innovation(problem: FitProblem, name: str) -> bool:
    """Return whether a one-step prediction precedes input `name`, which feedback may then set."""
    system = problem.system
    uses = (
        system.equation.uses
        if isinstance(system, SymbolicSystem) and system.is_discrete_time
        else ()
    )
    is_read = any(use.name == name and not (use.lag or use.lag_parameter) for use in uses)
    return problem.data.observer_gain is not None and not is_read


def _compute_autocorrelated_fraction(linearization: Linearization, output: int) -> float:
    """Return the fraction of the one-step residuals that their last four lags explain."""
    output_cells = linearization.cells.get_output_slice(output)
    weighted_residuals = (
        linearization.residuals[output_cells] * linearization.sqrt_weights[output_cells]
    )[:_MAX_SAMPLES]
    if len(weighted_residuals) < 3 * MIN_PATTERN_DOF:
        return 0.0
    lagged_residuals = np.lib.stride_tricks.sliding_window_view(weighted_residuals[:-1], 4)
    return _compute_explained_fraction(
        linearization.basis[output_cells][4 : len(weighted_residuals)],
        lagged_residuals,
        weighted_residuals[4:],
        FALSE_POSITIVE_RATE,
    )
