"""Goodness-of-fit statistics for each output, and the traces for plots."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
lazy from scipy.special import chdtrc

from gajax.inference.fit_summary import Score, Trace, Traces
from gajax.inference.information import compute_sample_costs, create_observation
from gajax.inference.linearization import Linearization, predict_candidates
from gajax.inference.residual_tests import FALSE_POSITIVE_RATE
from gajax.objective import FitProblem
from gajax.objective.distributions import Distribution, Normal
from gajax.objective.likelihoods import CrossEntropy, Observation
from gajax.objective.start_time import is_constant_column
from gajax.records import Floats

_MAX_POINTS = 4000  # For each output.
_MAX_EXPERIMENTS = 40
_MIN_OVERDISPERSION = 1.5  # A smaller χ² for each degree of freedom hardly changes an interval.


class Criteria(NamedTuple):
    """The information criteria, log-likelihood and χ² of the training samples."""

    aic: float
    bic: float
    log_likelihood: float
    chi_squared: float


def compute_criteria(problem: FitProblem, table: Floats) -> Criteria:
    """Return the `Criteria` for the predictions in table[rows, outputs + extras]."""
    dataset, likelihoods, sample_costs = (
        problem.dataset,
        problem.objective.likelihoods,
        compute_sample_costs(problem, table),
    )
    log_likelihood = 0.0
    # Outputs under one loss share its noise variance.
    for likelihood in dict.fromkeys(likelihoods):
        outputs = [
            i for i, output_likelihood in enumerate(likelihoods) if output_likelihood == likelihood
        ]
        rows, columns = np.nonzero(dataset.weights[:, outputs])
        cells = rows, np.array(outputs)[columns]
        sample = Observation(
            table[cells], dataset.measured[cells], problem.data.loss_scale[cells[1]]
        )
        weights = dataset.weights[cells] * dataset.scored_count
        log_likelihood += likelihood.compute_log_likelihood(sample_costs[cells], weights, sample)
    parameter_count, deviance = (
        len(problem.space) + problem.likelihood.implicit_parameter_count,
        -2 * log_likelihood,
    )
    bic = deviance + math.log(dataset.scored_count) * parameter_count
    return Criteria(
        deviance + 2 * parameter_count,
        bic,
        log_likelihood,
        _compute_chi_squared(problem, table, 1e-3),
    )


def _compute_chi_squared(problem: FitProblem, table: Floats, min_variance: float) -> float:
    is_fitted = any(entry.name in problem.analysis.noise_parameters for entry in problem.space.free)
    chi_squared = 0.0
    for output, likelihood in enumerate(problem.objective.likelihoods):
        if (
            is_fitted
            or not isinstance(likelihood, Distribution)
            or problem.data.censoring is not None
        ):
            return math.nan
        sample = create_observation(problem, table, output, problem.dataset.weights[:, output] > 0)
        chi_squared += float(np.sum(likelihood.standardize_residuals(sample, min_variance) ** 2))
    return chi_squared


def is_overdispersed(chi_squared: Any, dof: Any) -> Any:
    """Return whether `chi_squared` is significantly and far above `dof`. Both broadcast."""
    is_large = (dof > 0) & (chi_squared > _MIN_OVERDISPERSION * dof)
    if not np.any(is_large):  # SciPy takes longer to import than a fit takes to run.
        return is_large
    return is_large & (chdtrc(np.maximum(dof, 1), chi_squared) < FALSE_POSITIVE_RATE / 10)


def check_overdispersion(linearization: Linearization) -> Iterator[str]:
    """Yield a warning if the residual variance far exceeds what the likelihood specifies."""
    # Floor the variance at 1: a single count with a near-zero mean would dominate χ².
    dof, chi_squared = (
        linearization.sample_count - len(linearization.values),
        _compute_chi_squared(linearization.problem, linearization.table, 1.0),
    )
    ratio = chi_squared / max(dof, 1)
    if is_overdispersed(chi_squared, dof):
        yield (
            f"The data scatter {math.sqrt(ratio):.2g} times as much as their distribution allows "
            f"(χ² = {chi_squared:.4g} on {dof:,} degrees of freedom), so the "
            "standard errors are too small. Try another term in the model, or fit the noise scale."
        )


def compute_scores(
    problem: FitProblem, table: Floats, values: Floats | None = None
) -> Iterator[Score]:
    """Yield scores for the predictions in table[rows, outputs + extras], held-out rows included."""
    dataset, criteria = problem.dataset, compute_criteria(problem, table)
    partitions: list[tuple[Any, Floats, Floats]]
    partitions = [
        ("training", dataset.weights, table),
        ("held out", dataset.held_out_weights, table),
    ]
    if (
        problem.data.observer_gain is not None and values is not None
    ):  # One step ahead, even a poor model looks good.
        free_run = predict_candidates(
            problem, values[None], problem.held_out._replace(observer_gain=np.zeros(()))
        )
        partitions.append(
            ("free run", dataset.weights + dataset.held_out_weights, free_run[..., 0])
        )
    is_uncensored = True if problem.data.censoring is None else problem.data.censoring == 0
    for output, name in enumerate(problem.system.outputs):
        for partition, weights, predicted in partitions:
            is_used = ((weights > 0) & is_uncensored)[:, output]
            if not (sample_count := int(is_used.sum())):
                continue
            measured = dataset.measured[is_used, output]
            mean_square = np.mean((predicted[is_used, output] - measured) ** 2)
            rmse, data_std = (
                math.sqrt(np.nan_to_num(mean_square, nan=np.inf, posinf=np.inf)),
                measured.std(),
            )
            percent = float(100 * (1 - rmse / data_std)) if data_std else math.nan
            extra_fields = criteria._asdict() if partition == "training" else {}
            if isinstance(problem.likelihood, CrossEntropy):
                extra_fields["accuracy"] = compute_accuracy(
                    predicted[is_used], dataset.measured[is_used]
                )
            yield Score(name, partition, sample_count, rmse, percent, **extra_fields)


def compute_accuracy(probabilities: Floats, classes: Floats) -> float:
    if classes.shape[1] == 1:
        return float(np.mean((probabilities > 0.5) == (classes > 0.5)))
    return float(np.mean(probabilities.argmax(axis=1) == classes.argmax(axis=1)))


def select_x_column(problem: FitProblem) -> str | None:
    """Return the x-axis input: time, or a static model's only varying input, or None."""
    system, inputs = problem.system, problem.description.inputs
    experiments = problem.dataset.time_series
    if "t" in system.inputs and any(
        np.isfinite(x[:, system.get_column_index("t")]).any() for x in experiments
    ):
        return "t"
    noise_columns = [
        likelihood.scale_source
        for likelihood in problem.objective.likelihoods
        if isinstance(likelihood, Distribution)
    ]
    inputs = tuple(
        name
        for name in inputs
        if system.get_column_index(name) not in noise_columns and name not in system.noise_inputs
    )
    inputs = tuple(name for name in inputs if name not in system.sparse_inputs)
    if len(inputs) > 1:
        inputs = tuple(
            n for n in inputs if not is_constant_column(system.get_column_index(n), experiments)
        )
    return inputs[0] if len(inputs) == 1 and not system.is_discrete_time else None


def compute_x_positions(problem: FitProblem, x_name: str | None, time_series: Floats) -> Floats:
    """Return the x coordinate of each row. Steady states lie just beyond the finite times."""
    if x_name is None:
        return np.arange(len(time_series), dtype=float)
    x = time_series[:, problem.system.get_column_index(x_name)]
    if not np.isinf(x).any():
        return x
    all_x = np.concatenate(problem.dataset.time_series)[:, problem.system.get_column_index(x_name)]
    finite_x = all_x[np.isfinite(all_x)]
    margin = 0.1 * (np.ptp(finite_x) or 1)
    return np.nan_to_num(x, neginf=finite_x.min() - margin, posinf=finite_x.max() + margin)


def create_traces(problem: FitProblem, predicted: Floats) -> Traces:
    """Return a trace of each output against `select_x_column`, or else against the row index."""
    system, x_name, censoring = problem.system, select_x_column(problem), problem.data.censoring
    first_rows = problem.dataset.first_rows
    experiments = list(
        zip(problem.dataset.labels, first_rows, problem.dataset.time_series, strict=True)
    )[:_MAX_EXPERIMENTS]
    traces = []
    for output, name in enumerate(system.outputs):
        for label, first_row, time_series in experiments:
            rows = slice(first_row, first_row + len(time_series))
            is_held_out = problem.held_out.weights[rows, output] > 0
            indices = np.flatnonzero(is_held_out | (problem.data.weights[rows, output] > 0))
            x = compute_x_positions(problem, x_name, time_series)
            indices = indices[np.argsort(x[indices], stable=True)]
            measured, model_values = (
                time_series[:, system.get_column_index(name)],
                predicted[rows, output],
            )
            indices = indices[
                _downsample_indices(
                    measured[indices], model_values[indices], _MAX_POINTS // len(experiments)
                )
            ]
            trace = Trace(
                name,
                label,
                x[indices],
                measured[indices],
                model_values[indices],
                is_held_out[indices],
            )
            likelihood = problem.objective.likelihoods[output]
            if type(likelihood) is Normal and not problem.analysis.noise_parameters:
                trace = trace._replace(
                    errors=create_observation(
                        problem, predicted, output, first_row + indices
                    ).arguments[0]
                )
            traces.append(
                trace
                if censoring is None
                else trace._replace(sides=censoring[first_row + indices, output])
            )
    x_label = _format_axis_label(problem, x_name) if x_name else "row"
    if x_name and any(
        np.isinf(time_series[:, system.get_column_index(x_name)]).any()
        for *_, time_series in experiments
    ):
        x_label += ", with steady states beyond the ends"
    return Traces(
        x_label=x_label,
        y_labels=tuple(_format_axis_label(problem, name) for name in system.outputs),
        is_line=system.is_discrete_time or x_name is not None,
        traces=tuple(traces),
        experiment_label=problem.setup.by or "experiment",
    )


def _downsample_indices(measured: Floats, predicted: Floats, max_points: int) -> np.ndarray:
    """Return indices that keep the extrema of the data and of the residuals in each bin."""
    point_count = len(measured)
    if point_count <= max_points:
        return np.arange(point_count)
    bin_width = -(-4 * point_count // max_points)
    bin_starts = np.arange(0, point_count, bin_width)
    selected_indices = [np.array([0, point_count - 1])]
    for series in (measured, measured - predicted):
        bins = np.pad(series, (0, -point_count % bin_width), "edge").reshape(-1, bin_width)
        selected_indices += [bin_starts + bins.argmin(axis=1), bin_starts + bins.argmax(axis=1)]
    return np.unique(np.concatenate(selected_indices))


def _format_axis_label(problem: FitProblem, name: str) -> str:
    table = problem.dataset.tables[0]
    if name not in table.names:
        return name
    title, unit = table.get_original_name(name), table.unit(name)
    return title if not unit or unit in title else f"{title} ({unit})"
