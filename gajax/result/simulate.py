"""Simulation of a fitted model on new data."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, get_args

import numpy as np
lazy import pandas as pd

from gajax import backend
from gajax.data import Table, load_experiments
from gajax.inference.bands import Interval, compute_bands
from gajax.inference.diagnosis import Diagnosis
from gajax.models.system import System
from gajax.objective.dataset import has_steady_rows
from gajax.objective.fit_problem import FitProblem
from gajax.objective.nonfinite_diagnostics import explain_missing_steady_state, find_unsteady_rows
from gajax.objective.options import FIRST_ROW, READ_OPTIONS
from gajax.objective.row_selection import select_simulated_rows
from gajax.objective.simulation import Simulation
from gajax.objective.start_time import is_constant_column
from gajax.parameters import Param
from gajax.records import FitWarning, Floats
from gajax.runs import require_solution, run_calibration_fit
from gajax.validation import check_count

_OPTIONS = (*READ_OPTIONS, "dt", "initial", "prediction", "between", "start_time")
_SAMPLE_RATE_TOLERANCE = 0.02
_STEADY_STATE_STEPS = (
    32  # For the stiff method, where only the new rows need it and no fit has checked it.
)


def simulate_model(
    fitted_problem: FitProblem,
    params: Mapping[str, float],
    get_diagnosis: Callable[[], Diagnosis],
    data: Any,
    *,
    warmup: int | None = None,
    interval: Interval | None = None,
    level: float = 0.95,
    hidden: bool = False,
    **options: Any,
) -> pd.DataFrame:
    """Return the outputs of a fitted model on `data`. `Fit.simulate` documents the options."""
    check_count("warmup", warmup, 1, optional=True)
    if interval not in (None, *get_args(Interval)):
        raise ValueError(f"interval must be one of {get_args(Interval)}, not {interval!r}.")
    if interval and warmup:
        raise ValueError(
            f"interval={interval!r} does not account for initial values refitted by warmup. "
            "Remove warmup or interval."
        )
    problem = create_simulation_problem(fitted_problem, data, is_restarted=bool(warmup), **options)
    if (
        problem.setup.initial == "fitted"
        and not warmup
        and not _has_same_start(problem, fitted_problem)
    ):
        problem = problem.replace_options(initial="measured")
    refitted_names = _get_warmup_parameters(fitted_problem) if warmup else []
    values = map_fitted_values(
        problem, fitted_problem, params, [*refitted_names, *problem.setup.dropped_starts]
    )
    if refitted_names and warmup:
        experiment_outputs = [
            _compute_output_columns(*refit, hidden)
            for refit in _refit_initial_values(
                problem, fitted_problem, values, refitted_names, warmup
            )
        ]
        return to_frame(
            problem,
            {
                name: np.concatenate([outputs[name] for outputs in experiment_outputs])
                for name in experiment_outputs[0]
            },
        )
    _warn_of_reused_start(problem, fitted_problem)
    missing_columns = [
        n for n in problem.system.noise_inputs if n not in problem.dataset.tables[0].names
    ]
    if (
        interval == "prediction"
        and set(missing_columns) - problem.dataset.tables[0].constants.keys()
    ):
        raise ValueError(
            f"A prediction band requires the column {missing_columns[0]!r} for the noise model."
        )
    columns = _compute_output_columns(problem, values, hidden)
    if rows := find_unsteady_rows(problem, values):
        raise ValueError(explain_missing_steady_state(problem, min(rows), "at its fitted values"))
    if interval:
        limits = [
            np.vstack(problem.dataset.split_experiments(limit))
            for limit in compute_bands(get_diagnosis(), problem, values, interval, level)
        ]
        for output, name in enumerate(problem.system.outputs):
            for suffix, limit in zip(("lower", "upper"), limits, strict=True):
                columns[f"{name}_{suffix}"] = np.where(
                    _get_initial_row_mask(problem), np.nan, limit[:, output]
                )
    return to_frame(problem, columns)


def _compute_output_columns(
    problem: FitProblem, values: Floats, include_hidden: bool
) -> dict[str, Floats]:
    system = problem.system
    columns = dict(
        zip(system.outputs, np.vstack(problem.predict_experiments(values)).T, strict=True)
    )
    extended_system = system.expose_hidden_values() if include_hidden else system
    if extended_system.extras == system.extras:
        return columns
    observer = problem.objective.observer and replace(
        problem.objective.observer, system=extended_system
    )
    objective = replace(problem.objective, system=extended_system, observer=observer)
    table = backend.call_program(
        Simulation.compute_predictions, objective, values[:, None], problem.held_out
    )
    table = np.where(
        _get_initial_row_mask(problem),
        np.nan,
        np.vstack(problem.dataset.split_experiments(table[..., 0])).T,
    )
    named_columns = zip((*system.outputs, *extended_system.extras), table, strict=True)
    return columns | {
        name: column for name, column in named_columns if name in system.hidden and "`" not in name
    }


def _get_initial_row_mask(problem: FitProblem) -> np.ndarray:
    """Return a mask of the rows that only initialize the model's lags."""
    dataset = problem.dataset
    return np.concatenate(
        [
            np.arange(len(time_series)) < dataset.history_row_count
            for time_series in dataset.time_series
        ]
    )


def _warn_of_reused_start(problem: FitProblem, fitted_problem: FitProblem) -> None:
    names = [
        n
        for n in _get_initial_value_names(fitted_problem)
        if n in problem.space.params and n not in problem.setup.dropped_starts
    ]
    # A time grid for the fitted experiment is not a new time series.
    experiments, system = problem.dataset.time_series, problem.system
    is_measured = any(
        np.isfinite(time_series[:, problem.dataset.outputs]).any() for time_series in experiments
    )
    if (
        names
        and (is_measured or _has_varying_input(system, experiments))
        and not _has_same_start(problem, fitted_problem)
    ):
        source = fitted_problem.dataset.tables[0].source
        warnings.warn(
            f"This run takes the start that was fitted to the training data, {source} "
            f"({', '.join(names)}). For new data, refit that with warmup=, or pass "
            "initial='rest'.",
            FitWarning,
            stacklevel=4,
        )


def _has_varying_input(system: System, experiments: list[Floats]) -> bool:
    inputs = (name for name in system.inputs if name not in ("t", *system.noise_inputs))
    return not all(
        is_constant_column(system.get_column_index(name), experiments) for name in inputs
    )


def _has_same_start(problem: FitProblem, fitted_problem: FitProblem) -> bool:
    """Return whether both problems have the same experiments and rows, so fitted starts apply."""
    pairs = zip(problem.dataset.time_series, fitted_problem.dataset.time_series, strict=False)
    return problem.dataset.labels == fitted_problem.dataset.labels and all(
        (
            (new_values[:row_count] == old_values[:row_count]) | np.isnan(new_values[:row_count])
        ).all()
        for new_values, old_values in pairs
        for row_count in [min(len(new_values), len(old_values))]
    )


def _get_initial_value_names(fitted_problem: FitProblem) -> list[str]:
    """Return the names of the free parameters that only set an initial value."""
    names = fitted_problem.system.starting_parameters or ()
    return [name for name in names if not fitted_problem.space.params[name].is_fixed]


def _get_warmup_parameters(fitted_problem: FitProblem) -> list[str]:
    if fitted_problem.system.starting_parameters is None and fitted_problem.system.is_dynamic:
        raise ValueError(
            "warmup requires a model defined by equations to identify its initial values."
        )
    return _get_initial_value_names(fitted_problem)


def _refit_initial_values(
    problem: FitProblem,
    fitted_problem: FitProblem,
    values: Floats,
    names: list[str],
    warmup_rows: int,
) -> list[tuple[FitProblem, Floats]]:
    """Return each experiment's problem, with initial values fitted to its first `warmup_rows`."""
    space, results = problem.space, []
    indices_by_experiment = space.layout.by_experiment or [range(len(space))] * len(
        problem.dataset.tables
    )
    for table, indices in zip(problem.dataset.tables, indices_by_experiment, strict=True):
        bounds = dict(space.params)
        bounds |= {name: replace(bounds[name], per_experiment=False) for name in names}
        fixed_indices = (i for i in indices if space.free[i].name not in names)
        bounds |= {space.free[i].name: Param(values[i], values[i]) for i in fixed_indices}
        weights = "balanced" if fitted_problem.setup.weights is not None else None
        setup = replace(problem.setup, bounds=bounds, weights=weights)
        warmup_problem = FitProblem(setup, [table.take_rows(slice(warmup_rows))], fitted_problem)
        if warmup_problem.description.scored < len(names):
            raise ValueError(
                f"The first {warmup_rows} rows of {table.source} have "
                f"{warmup_problem.description.scored} measured outputs to fit {len(names)} "
                "initial values. Increase warmup."
            )
        full_problem = FitProblem(setup, [table], fitted_problem)
        results.append((full_problem, _fit_values(warmup_problem)))
    return results


def _fit_values(problem: FitProblem) -> Floats:
    search_result = run_calibration_fit(problem, 2)
    if search_result.outcome.interrupted:
        raise KeyboardInterrupt
    require_solution(problem, search_result.runs)
    return np.asarray(search_result.get_best_values(problem))


def create_simulation_problem(
    fitted_problem: FitProblem, data: Any, is_restarted: bool = False, **options: Any
) -> FitProblem:
    """Return a problem with the fitted model on `data`, with no weights or held-out rows."""
    if unknown_options := options.keys() - set(_OPTIONS):
        raise TypeError(
            f"simulate has no option {min(unknown_options)!r}. Valid options: "
            f"{', '.join(_OPTIONS)}."
        )
    raw_tables = load_experiments(data)
    is_long = set(fitted_problem.setup.long or ()) <= set(raw_tables[0].names)
    long = options.get("long", fitted_problem.setup.long if is_long else None)
    read_options = {
        "long": long,
        "columns": _filter_column_mapping(
            fitted_problem.setup.columns, load_experiments(raw_tables, long=long)[0]
        ),
        "by": fitted_problem.setup.by if fitted_problem.setup.by in raw_tables[0].names else None,
        "rows": None,
    }
    read_options |= {name: options[name] for name in read_options if name in options}
    tables = load_experiments(
        raw_tables if isinstance(data, list | tuple) else raw_tables[0], **read_options
    )
    if options.get("initial") == "rest":
        options["dropped_starts"] = tuple(_get_initial_value_names(fitted_problem))
    if read_options["rows"] is not None:
        setup = replace(fitted_problem.setup, **options | read_options)
        if is_restarted or _starts_at_selected_row(fitted_problem):
            setup = replace(setup, start_time=options.get("start_time", FIRST_ROW))
        elif "start_time" not in options:
            setup = replace(setup, start_time=None)
        system, _ = setup.bind_model(*fitted_problem.roles)
        tables = [select_simulated_rows(system, setup, t, is_fitting=False) for t in tables]
    is_start_resolved = "start_time" in options or not isinstance(
        fitted_problem.setup.start_time, float
    )
    if not is_start_resolved:  # Only the rows show whether the fit's starting time holds for them.
        first_row_problem = create_problem_on_tables(
            fitted_problem, tables, **options | read_options | {"start_time": FIRST_ROW}
        )
        options["start_time"] = (
            FIRST_ROW if is_restarted else _resolve_start_time(first_row_problem, fitted_problem)
        )
    problem = create_problem_on_tables(fitted_problem, tables, **options | read_options)
    fitted_step, new_step = fitted_problem.setup.row_step, problem.dataset.compute_row_step()
    if fitted_step and new_step and abs(new_step / fitted_step - 1) > _SAMPLE_RATE_TOLERANCE:
        raise ValueError(
            f"The discrete-time model was fitted with a sample interval of {fitted_step:.4g}, but "
            f"{tables[0].source} has {new_step:.4g}. Resample the data to the fitted interval."
        )
    return problem


def _starts_at_selected_row(fitted_problem: FitProblem) -> bool:
    """Return whether the fit's initial values hold at a row after the data's first."""
    rows, start_time = fitted_problem.setup.rows, fitted_problem.setup.start_time
    is_extended = any(table.selected_rows[0] for table in fitted_problem.dataset.tables)
    return bool(rows and rows.start) and not (is_extended or isinstance(start_time, float))


def create_problem_on_tables(
    fitted_problem: FitProblem, tables: Sequence[Table], **options: Any
) -> FitProblem:
    """Return a problem with the fitted model on `tables`, with no weights or held-out rows."""
    defaults: dict[str, Any] = {"weights": None, "holdout": None, "first_scored": 0}
    if (
        fitted_problem.integrator
        and not fitted_problem.integrator.is_adaptive
        and has_steady_rows(tables)
    ):
        defaults["steps"] = _STEADY_STATE_STEPS
    return FitProblem(replace(fitted_problem.setup, **defaults | options), tables, fitted_problem)


def _resolve_start_time(problem: FitProblem, fitted_problem: FitProblem) -> float | str | None:
    """Return the fit's start time if `problem` continues the fitted experiment, else None."""
    column = fitted_problem.system.get_column_index("t")
    last_time = max(time_series[-1, column] for time_series in fitted_problem.dataset.time_series)
    first_times = [time_series[0, column] for time_series in problem.dataset.time_series]
    if not np.isfinite(first_times).all():
        return None
    start = float(fitted_problem.setup.start_time or 0)
    is_same_experiment = not _has_varying_input(
        fitted_problem.system, problem.dataset.time_series
    ) or _has_same_start(problem, fitted_problem)
    return (
        start
        if is_same_experiment
        and start <= min(first_times)
        and max(first_times) - start <= 100 * (last_time - start)
        else None
    )


def _filter_column_mapping(columns: Any, table: Table) -> Any:
    """Return the renamings in `columns` that apply to `table`, which may lack the outputs."""
    if columns is None:
        return None
    if not isinstance(columns, Mapping):
        return [
            filtered_mapping
            for filtered_mapping in (_filter_column_mapping(mapping, table) for mapping in columns)
            if filtered_mapping
        ] or None
    available_columns = {*table.names, *table.constants, *range(len(table.names))}
    return {name: column for name, column in columns.items() if column in available_columns}


def map_fitted_values(
    problem: FitProblem,
    fitted_problem: FitProblem,
    params: Mapping[str, float],
    skipped_names: list[str],
) -> Floats:
    """Return the fitted values in the order of `problem`, whose experiments must be fitted ones."""
    labels, fitted_labels = problem.dataset.labels, fitted_problem.dataset.labels
    by_position = problem.setup.by is None and labels != fitted_labels
    for key, name, param in problem.space.free:
        if name not in skipped_names and (
            key not in params or (param.per_experiment and by_position)
        ):
            raise ValueError(
                f"{name!r} was fitted for each of the experiments {fitted_labels}, and this data "
                f"has {labels}. Pass the same experiments, or label them in the column used for "
                "by=. An initial value can be refitted with warmup=."
            )
    return np.array([params.get(key, 0.0) for key in problem.space.keys])


def to_frame(problem: FitProblem, columns: Mapping[str, Floats]) -> pd.DataFrame:
    """Return `columns` with one row for each selected row of the data, in the data's order."""
    tables = problem.dataset.tables
    lengths = np.array([len(table) for table in tables])
    stored_rows = np.concatenate([table.stored_rows for table in tables])
    order = np.arange(len(stored_rows))
    is_one_table = set.intersection(*(set(map(id, table.columns)) for table in tables))
    if problem.setup.by is not None and is_one_table:
        order = np.argsort(stored_rows, kind="stable")  # Experiments may interleave.
    elif problem.setup.long is not None:  # Its rows were sorted by time.
        order = np.lexsort((stored_rows, np.repeat(np.arange(len(tables)), lengths)))
    offsets = np.cumsum(lengths) - lengths
    selected_rows = np.concatenate(
        [t.selected_rows + n for t, n in zip(tables, offsets, strict=True)]
    )
    order = order[np.isin(order, selected_rows)]
    return pd.DataFrame({name: column[order] for name, column in columns.items()})
