"""Densely sampled model curves and confidence bands, for plots."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from gajax.data import load_experiments
from gajax.inference.bands import compute_bands
from gajax.inference.diagnosis import Diagnosis
from gajax.inference.fit_summary import Traces
from gajax.inference.scores import compute_x_positions, select_x_column
from gajax.models.ode.system import ContinuousSystem
from gajax.objective import FitProblem
from gajax.objective.start_time import is_constant_column
from gajax.records import Floats
from gajax.result.simulate import create_problem_on_tables

_POINT_COUNT = 220  # With padding, this fits the smallest compiled table.
_MAX_SAMPLES, _MAX_EXPERIMENTS = 5000, 12


def add_model_curves(curves: Traces, diagnosis: Diagnosis, params: Mapping[str, float]) -> Traces:
    """Return `curves` with a smooth model curve, if any, and a 95% band on each trace."""
    fitted_problem = diagnosis.problem
    assert isinstance(fitted_problem, FitProblem)
    x_name, dataset = select_x_column(fitted_problem), fitted_problem.dataset
    if (
        not curves.is_line
        or dataset.scored_count > _MAX_SAMPLES
        or len(dataset.time_series) > _MAX_EXPERIMENTS
    ):
        return curves
    problem, values = (
        _create_dense_problem(fitted_problem, x_name) if x_name else fitted_problem,
        fitted_problem.space.to_values(params),
    )
    predicted = problem.predict_experiments(values)
    limits = [predicted, predicted]
    if diagnosis.linearization is not None:
        limits = [
            problem.dataset.split_experiments(limit)
            for limit in compute_bands(diagnosis, problem, values, "confidence", 0.95)
        ]

    def create_curve(output: int, experiment: int) -> Floats:
        time_series = problem.dataset.time_series[experiment]
        x = compute_x_positions(fitted_problem, x_name, time_series)
        points: Floats = np.array(
            [x, *(arrays[experiment][:, output] for arrays in (predicted, *limits))]
        )
        points = points[:, problem.dataset.history_row_count :]
        return points[:, np.argsort(points[0], stable=True)]

    traces = (
        trace._replace(
            curve=create_curve(
                fitted_problem.system.outputs.index(trace.output),
                dataset.labels.index(trace.experiment),
            )
        )
        for trace in curves.traces
    )
    return curves._replace(traces=tuple(traces))


def _create_dense_problem(fitted_problem: FitProblem, x_name: str) -> FitProblem:
    """Return the problem on a fine grid of `x_name`, if all other inputs are constant."""
    system, dataset = fitted_problem.system, fitted_problem.dataset
    other_columns = (
        system.get_column_index(name)
        for name in system.inputs
        if name not in (x_name, *system.noise_inputs)
    )
    if (
        system.is_discrete_time
        or fitted_problem.data.observer_gain is not None
        or fitted_problem.max_row_count >= _POINT_COUNT
    ):
        return fitted_problem
    if (
        isinstance(system, ContinuousSystem)
        and x_name == "t"
        and (system.jumps or system.scheme.has_steady_rows)
    ):
        return _insert_grid_rows(fitted_problem, system)
    if (
        not all(is_constant_column(column, dataset.time_series) for column in other_columns)
        or system.sparse_inputs
    ):
        return fitted_problem
    experiments = []
    for time_series in dataset.time_series:
        x = time_series[:, system.get_column_index(x_name)]
        start = fitted_problem.setup.start_time if x_name == "t" else None
        grid = _create_grid(
            np.append(x[np.isfinite(x)], [start] if isinstance(start, float) else [])
        )
        columns = dict(zip((*system.inputs, *system.outputs), time_series[0], strict=True))
        output_columns = {
            y: np.append(columns[y], np.full(len(grid) - 1, np.nan)) for y in system.outputs
        }
        experiments.append(
            {n: np.full(len(grid), v) for n, v in columns.items()} | output_columns | {x_name: grid}
        )
    return _create_problem_from_columns(fitted_problem, experiments)


def _insert_grid_rows(fitted_problem: FitProblem, system: ContinuousSystem) -> FitProblem:
    """Return the problem with extra rows, which repeat the previous inputs and have no dose."""
    doses, names = system.jumps.doses if system.jumps else (), (*system.inputs, *system.outputs)
    if system.scheme.interpolates or not all({*x.columns} & {*system.sparse_inputs} for x in doses):
        return fitted_problem
    experiments = []
    for time_series in fitted_problem.dataset.time_series:
        times = time_series[:, system.get_column_index("t")]
        finite_times = times[np.isfinite(times)]
        grid = (
            np.union1d(_create_grid(finite_times), finite_times)[1:]
            if finite_times.size
            else finite_times
        )
        indices = np.searchsorted(times, grid)  # Before the rows at that time, to show each jump.
        new_rows = time_series[indices - 1]
        new_rows[:, [*map(system.get_column_index, (*system.sparse_inputs, *system.outputs))]] = (
            np.nan
        )
        new_rows[:, system.get_column_index("t")] = grid
        experiments.append(
            dict(zip(names, np.insert(time_series, indices, new_rows, axis=0).T, strict=True))
        )
    return _create_problem_from_columns(fitted_problem, experiments)


def _create_problem_from_columns(
    fitted_problem: FitProblem, experiments: list[dict[str, Floats]]
) -> FitProblem:
    pairs = zip(load_experiments(experiments), fitted_problem.dataset.labels, strict=True)
    return create_problem_on_tables(
        fitted_problem, [replace(table, label=label) for table, label in pairs]
    )


def _create_grid(x: Floats) -> Floats:
    """Return a grid over `x`, with geometric points too if it spans a wide positive range."""
    positive_x = x[x > 0]
    if x.min() < 0 or not positive_x.size or positive_x.max() < 30 * positive_x.min():
        return np.linspace(x.min(), x.max(), _POINT_COUNT)
    min_positive = positive_x.min() / (10 if x.min() == 0 else 1)
    geometric_grid = np.geomspace(min_positive, x.max(), _POINT_COUNT // 2)
    return np.sort(np.append(geometric_grid, np.linspace(x.min(), x.max(), _POINT_COUNT // 2)))
