"""Exports a fitted model as an equation with its values, or as a JAX function."""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from gajax import backend
from gajax.equations.explicit_form import is_implicit_initial_value
from gajax.equations.printing import substitute_numbers
from gajax.models.ode.system import ContinuousSystem
from gajax.objective import FitProblem
from gajax.objective.dataset import PADDING_ROWS, create_rows_before
from gajax.objective.options import SHIFT_SUFFIX
from gajax.objective.simulation import Simulation

ModelFunction = Callable[..., dict[str, Any]]


def get_experiment_indices(problem: FitProblem, experiment: object) -> list[int]:
    """Return the indices of the parameters of `experiment` among the free parameters."""
    by_experiment = problem.space.layout.by_experiment
    if by_experiment is None:
        return list(range(len(problem.space)))
    if str(experiment) not in problem.dataset.labels:
        raise ValueError(
            "Some parameters were fitted for each experiment. Select one of "
            f"{problem.dataset.labels} with experiment=, not {experiment!r}."
        )
    return list(by_experiment[problem.dataset.labels.index(str(experiment))])


def format_equation(
    problem: FitProblem, params: Mapping[str, float], digits: int | None, experiment: object
) -> str:
    """Return the equation with each parameter replaced by its value."""
    if not isinstance(problem.setup.model, str):
        raise ValueError(
            "This model is Python code, with no equation. Use .function() or .table()."
        )
    space = problem.space
    # Initial values that the text omits need no experiment, as they can be refitted.
    free_entries = [
        entry
        for entry in space.free
        if not (
            entry.name.endswith(SHIFT_SUFFIX)
            or (is_implicit_initial_value(entry.name) and entry.param.per_experiment)
        )
    ]
    if experiment is not None or any(entry.param.per_experiment for entry in free_entries):
        free_entries = [space.free[index] for index in get_experiment_indices(problem, experiment)]
    entries = free_entries + [entry for entry in space.entries if entry.param.is_fixed]
    values = {
        entry.name: params[entry.key]
        if digits is None
        else float(f"{params[entry.key]:.{digits}g}")
        for entry in entries
    }
    return substitute_numbers(problem.setup.model, values)


def create_model_function(
    problem: FitProblem, fitted_params: Mapping[str, float], experiment: object
) -> ModelFunction:
    """Return the model's free run as a function: in float64, or if traced, the caller's precision.

    `Fit.function` documents its arguments.
    """
    if problem.setup.initial == "fitted" and experiment is None:
        problem = problem.replace_options(initial="measured", guess=None)
    space, system = problem.space, problem.system
    indices = get_experiment_indices(problem, experiment)
    keys = [space.keys[index] for index in indices]
    constants = {
        name: problem.dataset.tables[0].constants[name] for name in problem.description.constants
    }

    def evaluate_model(columns: Mapping[str, Any], params: Mapping[str, Any] | None = None) -> Any:
        if unknown_names := [name for name in params or () if name not in space.keys]:
            raise ValueError(f"{unknown_names[0]!r} is not one of the free parameters, {keys}.")
        merged_params = {**fitted_params, **(params or {})}
        input_columns = {**constants, **_split_complex_columns(columns)}
        leaves = jax.tree.leaves([list(input_columns.values()), list(merged_params.values())])
        xp: Any = jnp if any(isinstance(leaf, jax.core.Tracer) for leaf in leaves) else np
        if xp is jnp and jnp.result_type(float) == jnp.float32:
            _check_single_precision(problem, fitted_params)
        values = xp.array([merged_params[key] for key in keys], float).reshape(-1, 1)
        time_series, shape = _stack_columns(problem, input_columns, xp)
        outputs = _simulate_time_series(
            problem, values, time_series, input_columns.get("t", [0, problem.setup.dt or 0]), xp
        )
        return add_complex_columns(
            {y: outputs[:, i].reshape(shape) for i, y in enumerate(system.outputs)}
        )

    return evaluate_model


def add_complex_columns(outputs: Any) -> Any:
    """Add Z to the dict or DataFrame `outputs` for each pair Z.real and Z.imag, and return it."""
    for name in [name[:-5] for name in outputs if name.endswith(".real")]:
        if f"{name}.imag" in outputs:
            outputs[name] = outputs[f"{name}.real"] + 1j * outputs[f"{name}.imag"]
    return outputs


def _split_complex_columns(columns: Mapping[str, Any]) -> dict[str, Any]:
    return dict(columns.items()) | {
        f"{name}.{component}": getattr(np, component)(column)
        for name, column in columns.items()
        if getattr(getattr(column, "dtype", None), "kind", "") == "c"
        for component in ("real", "imag")
    }


def _check_single_precision(problem: FitProblem, fitted_params: Mapping[str, float]) -> None:
    """Raise ValueError if float32 cannot resolve a fitted value or a column, such as Unix times."""
    limits = np.finfo(np.float32)
    unrepresentable_names = [
        name
        for name, x in fitted_params.items()
        if x and not limits.tiny < abs(x) < float(limits.max)
    ]
    table = np.concatenate(problem.dataset.time_series)
    for name, column in zip(problem.system.inputs, table.T, strict=False):
        column = column[np.isfinite(column)]
        if column.size and 0 < np.ptp(column) < 1000 * float(limits.eps) * np.abs(column).max():
            unrepresentable_names.append(name)
    if unrepresentable_names:
        raise ValueError(
            "Under jit, grad or vmap, JAX computes in float32, which cannot resolve "
            f"{unrepresentable_names[0]!r}. "
            'Call jax.config.update("jax_enable_x64", True) first.'
        )


def _stack_columns(
    problem: FitProblem, columns: Mapping[str, Any], xp: Any
) -> tuple[Any, tuple[int, ...]]:
    """Return `columns` as float[rows, inputs + outputs], and the original shape of one column."""
    system = problem.system
    dt = None if "t" in columns else problem.setup.dt
    required_names = [name for name in system.inputs if not (name == "t" and dt)]
    required_names = [name for name in required_names if name not in system.noise_inputs]
    required_names += [name for name in system.outputs if system.get_initial_rows(name)]
    if missing_names := [name for name in required_names if name not in columns]:
        raise ValueError(
            f"The model requires the column {missing_names[0]!r}. Pass a dict with "
            f"{required_names}; for an output, only the initial rows are read."
        )
    arrays = {
        n: xp.asarray(columns[n], float) for n in (*system.inputs, *system.outputs) if n in columns
    }
    input_shapes = [arrays[name].shape for name in system.inputs if name in arrays]
    shape = np.broadcast_shapes(*input_shapes) or np.broadcast_shapes(
        *(c.shape for c in arrays.values())
    )
    row_count = math.prod(shape)
    if (system.is_dynamic or system.lead_rows) and (
        len(shape) != 1 or row_count <= system.lead_rows
    ):
        raise ValueError(
            f"The columns have shape {shape}, but this model is dynamic: pass one experiment, "
            f"with more than {system.lead_rows} rows."
        )
    if dt:
        arrays["t"] = (xp.arange(row_count) * dt).reshape(shape)
    table = [xp.broadcast_to(arrays.get(name, np.nan), shape).ravel() for name in system.inputs]
    for name in system.outputs:
        initial_values = arrays.get(name, xp.zeros(0)).ravel()[:row_count]
        table.append(
            xp.pad(initial_values, (0, row_count - initial_values.size), constant_values=np.nan)
        )
    return xp.stack(table, axis=1), shape


def _simulate_time_series(
    problem: FitProblem, values: Any, time_series: Any, times: Any, xp: Any
) -> Any:
    """Return the outputs, float[rows, outputs]. Rows that only initialize lags repeat the data."""
    system, start_time = problem.system, problem.setup.start_time
    leading_rows = xp.zeros(
        (system.lead_rows if system.starts_at_rest else 0, time_series.shape[1])
    )
    if isinstance(system, ContinuousSystem):  # It may start before its first row.
        is_concrete = not isinstance(times, jax.core.Tracer)
        if (
            is_concrete
            and np.isinf(np.asarray(times, float)).any()
            and not system.scheme.has_steady_rows
        ):
            raise ValueError(
                "The fitted data had no steady-state rows, so the exported function does not "
                "support them. Use simulate."
            )
        starts_before_data = isinstance(start_time, float) and not (
            is_concrete and np.asarray(times)[0] <= start_time
        )
        start_times = (
            [xp.minimum(time_series[0, system.get_column_index("t")], start_time)]
            if starts_before_data
            else []
        )
        leading_rows = create_rows_before(system, time_series, start_times, xp)
    table = xp.pad(xp.concatenate([leading_rows, time_series]), ((0, PADDING_ROWS), (0, 0)))
    row_count = len(leading_rows) + len(time_series) - system.lead_rows
    data = problem.data._replace(
        table=table,
        weights=xp.zeros((len(table), len(system.outputs))),
        row_ranges=xp.array([[system.lead_rows, row_count, row_count]], np.int32),
        observer_gain=None,
        censoring=None,
    )
    layout = replace(problem.space.layout, by_experiment=None)
    objective = replace(problem.objective, layout=layout)
    if xp is np:
        predicted = backend.call_program(Simulation.compute_predictions, objective, values, data)
    else:
        objective = replace(
            objective, length=row_count, steps=_count_integration_steps(problem, times)
        )
        predicted = objective.compute_predictions(values, jax.tree.map(jnp.asarray, data))
    initial_row_count = max(system.lead_rows - len(leading_rows), 0)
    outputs = predicted[
        len(leading_rows) + initial_row_count : len(leading_rows) + len(time_series),
        : len(system.outputs),
        0,
    ]
    return xp.concatenate([time_series[:initial_row_count, len(system.inputs) :], outputs])


def _count_integration_steps(problem: FitProblem, times: Any) -> int | None:
    """Return an ODE's steps per row if `times` is concrete, as reverse-mode derivatives need."""
    is_concrete = not isinstance(times, jax.core.Tracer)
    if not (problem.integrator and problem.system.is_reversible and is_concrete):
        return None
    start = [problem.setup.start_time] if isinstance(problem.setup.start_time, float) else []
    max_interval = np.diff([*start, *np.asarray(times, float)]).max(initial=0)
    return int(problem.integrator.count_steps(max_interval, problem.data.resolution))
