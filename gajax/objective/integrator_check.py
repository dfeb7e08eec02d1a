"""Checks that the integration error is too small to bias a fit, and refines the integrator."""

import math
import warnings
from contextlib import suppress
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
lazy from scipy.integrate import ODEintWarning, odeint

from gajax import backend
from gajax.models.ode.system import ContinuousSystem
from gajax.models.system import Rows, System
from gajax.objective.fit_problem import FitProblem
from gajax.objective.simulation import Samples, Simulation
from gajax.records import Floats

# The allowed error, as fractions of the residual RMS and of the output's standard deviation.
_ERROR_TOLERANCES = 0.003, 1e-6
_ERROR_TOLERANCES_WITH_JUMPS = 0.1, 0.002  # Across a jump, halving the step only halves the error.
_STIFF_ERROR_RATIO = (
    10  # Above this error ratio, the step size probably limited the solution's rates.
)
_MIN_BOUND_RATIO = 1e6  # The upper bound of a rate over its lower bound.
# SciPy calls back for every evaluation, so it checks only the first rows, where fast transients
# occur.
_REFERENCE_ROWS, _REFERENCE_CALLS = 32, 400


def select_initial_integrator(problem: FitProblem) -> FitProblem:
    """Return `problem` with the integrator and step count to try first."""
    intervals, setup = problem.dataset.sample_intervals, problem.setup
    if setup.stiff is None and setup.integrator is None:
        is_stiff = has_intervals_over_decades(intervals, np.median(intervals))
        is_stiff |= not problem.system.has_jumps and _has_rates_over_decades(problem)
        return _set_initial_steps(problem.replace_options(stiff=bool(is_stiff)))
    return _set_initial_steps(problem)


def has_intervals_over_decades(intervals: Floats, median: Any) -> Any:
    """Return whether sample intervals, float[rows, ...] with NaN for none, suggest stiffness.

    Intervals that span several orders of magnitude indicate time scales that do too.
    """
    mean = np.nansum(intervals, axis=0) / (intervals > 0).sum(axis=0)
    return (np.fmax.reduce(intervals) > 1000 * np.fmin.reduce(intervals)) & (mean > 10 * median)


def compute_allowed_error(system: System, residual_rms: Any, output_units: Any) -> Any:
    """Return each output's negligible integration error, in NumPy or JAX."""
    residual_fraction, std_fraction = (
        _ERROR_TOLERANCES_WITH_JUMPS if system.has_jumps else _ERROR_TOLERANCES
    )
    return residual_fraction * residual_rms + std_fraction * output_units


def _has_rates_over_decades(problem: FitProblem) -> bool:
    """Return whether several rates have bounds so wide that fixed steps fail the fast ones."""
    excluded_names = {*problem.analysis.noise_parameters, *problem.analysis.structure.linear}
    bounds = [
        param.limits
        for _, name, param in problem.space.free
        if param.scale == "log" and name not in excluded_names
    ]
    return sum(upper >= _MIN_BOUND_RATIO * lower for lower, upper in bounds) > 1


def _set_initial_steps(problem: FitProblem) -> FitProblem:
    assert problem.integrator is not None
    return problem.replace_options(
        steps=problem.integrator.choose_initial_steps(problem.dataset.sample_intervals.size)
    )


def refine_integrator(
    problem: FitProblem, values: Floats | None, may_switch: bool, is_final: bool = False
) -> tuple[FitProblem | None, float]:
    """Return a problem with a finer integrator, and the error at `values` over the allowed error.

    The problem is None if the error is acceptable, or the step count is at its limit. `values` is
    None if no candidate was finite. `is_final` means that `values` come from a complete search,
    which should not be discarded twice.
    """
    system, step_count = problem.system, problem.setup.steps or 1
    assert isinstance(system, ContinuousSystem)
    error_ratio = math.inf if values is None else _compute_error_ratio(problem, system, values)
    if error_ratio <= 1:
        return None, error_ratio
    integrator = system.scheme.integrator
    required_steps = int(integrator.refine_steps(step_count, error_ratio, system.has_jumps))
    max_steps = integrator.get_max_steps(system.has_jumps)
    may_switch &= problem.setup.integrator is None and not integrator.is_adaptive
    # An adaptive method chatters at a jump, so there it replaces only a method that diverges.
    exceeds_limit = required_steps > max_steps or (
        is_final and error_ratio > _STIFF_ERROR_RATIO and not system.has_jumps
    )
    if (
        exceeds_limit
        and may_switch
        and (not system.has_jumps or _is_near_instability(problem, values))
    ):
        return _set_initial_steps(problem.replace_options(stiff=True)), error_ratio
    if step_count >= max_steps or (integrator.is_adaptive and values is None):
        return None, error_ratio
    return problem.replace_options(steps=min(required_steps, max_steps)), error_ratio


def prepare_integrator_check(problem: FitProblem) -> None:
    """Start compiling the integrator check while the search runs."""
    values = np.zeros((len(problem.space), 1))
    backend.compile_ahead(Simulation.compute_predictions, problem.objective, values, problem.data)


def format_integrator_warnings(problem: FitProblem, error_ratio: float) -> list[str]:
    """Return a warning if `error_ratio`, the error over the allowed error, exceeds 1."""
    warning = (
        f"The integrator's error is {error_ratio:.2g} times what can be neglected, and may bias "
        f"the parameters. Raise steps (now {problem.setup.steps})"
    )
    is_stiff = problem.integrator and problem.integrator.is_adaptive
    return [warning + ("." if is_stiff else ", or try stiff=True.")] * (error_ratio > 1)


def check_interrupted_fit(problem: FitProblem, values: Floats) -> list[str]:
    """Return the integrator warnings of an interrupted fit, checked only against finer steps."""
    assert isinstance(problem.system, ContinuousSystem)
    try:
        return format_integrator_warnings(
            problem, _compute_error_ratio(problem, problem.system, values, with_scipy=False)
        )
    except KeyboardInterrupt:
        return ["The integrator's error was not checked, so the loss may be wrong. Resume the fit."]


def _is_near_instability(problem: FitProblem, values: Floats | None) -> bool:
    """Return whether the solution `values` is at the stability limit of the step size."""
    if values is None:
        return True
    data = problem.data._replace(resolution=np.multiply(problem.data.resolution or 0, 3))
    residuals = np.abs(problem.predict_outputs(values, data) - problem.dataset.measured)
    return not (residuals < 1e3 * problem.dataset.statistics.units)[data.weights > 0].all()


def _compute_error_ratio(
    problem: FitProblem, system: ContinuousSystem, values: Floats, with_scipy: bool = True
) -> float:
    """Return the error over the allowed error, against finer steps and SciPy's first rows."""
    data, dataset = problem.data, problem.dataset
    predicted, refined_predictions = (
        problem.predict_outputs(values, samples)
        for samples in (data, problem.create_reference_data(data))
    )
    is_scored = data.weights > 0

    def compute_rms(differences: Floats, mask: Any) -> Floats:
        squares = np.where(mask, differences, 0) ** 2
        return np.sqrt(squares.sum(axis=0) / np.maximum(mask.sum(axis=0), 1))

    with np.errstate(all="ignore"):
        residual_rms = compute_rms(predicted - dataset.measured, is_scored)
        allowed_error = compute_allowed_error(system, residual_rms, dataset.statistics.units)
        error_ratio = np.max(
            compute_rms(predicted - refined_predictions, is_scored) / allowed_error
        )
        is_smooth = data.observer_gain is None and not (system.has_jumps or system.is_switched)
        if error_ratio <= 1 and with_scipy and is_smooth:
            reference = _integrate_with_scipy(problem, system, values)
            rows = slice(data.row_ranges[0, 0], data.row_ranges[0, 0] + len(reference))
            weight = math.sqrt(len(reference) / len(dataset.sample_intervals))
            error = compute_rms(predicted[rows] - reference, is_scored[rows]) * min(weight, 1)
            error_ratio = max(error_ratio, np.max(error / allowed_error))
    return math.inf if np.isnan(error_ratio) else float(error_ratio)


class _CallLimitError(Exception):
    """Raised when SciPy exceeds `_REFERENCE_CALLS` evaluations."""


def _integrate_with_scipy(problem: FitProblem, system: ContinuousSystem, values: Floats) -> Floats:
    """Return the outputs from LSODA, for as many first rows as `_REFERENCE_CALLS` allows."""
    first_row, row_count, _ = problem.data.row_ranges[0]
    data = problem.data._replace(
        table=problem.data.table[: first_row + _REFERENCE_ROWS + 1], weights=None
    )
    times = data.table[first_row:, system.get_column_index("t")][: min(row_count, _REFERENCE_ROWS)]
    call_count, state_count = 0, len(system.states)
    evaluate_point = backend.bind_program(
        _evaluate_at_point, problem.objective, (values, data), np.zeros(state_count + 2)
    )

    def evaluate_system(state: Floats, time: float, row: int) -> Floats:
        nonlocal call_count
        if (call_count := call_count + 1) > _REFERENCE_CALLS:
            raise _CallLimitError
        return evaluate_point(np.concatenate([state, [time, row]]))

    with (
        backend.pin_jax_config(),
        suppress(_CallLimitError, ODEintWarning),
        warnings.catch_warnings(action="error", category=ODEintWarning),
    ):
        state = evaluate_system(np.zeros(state_count), 0, first_row)[state_count : 2 * state_count]
        outputs = [evaluate_system(state, 0, first_row)[2 * state_count :]]
        for row, interval in enumerate(np.diff(times), first_row):
            tolerance = 1e-10 * np.maximum(
                np.abs(state), 1e-6 * problem.dataset.statistics.units.min()
            )
            compute_rates = lambda x, time, row=row: evaluate_system(x, time, row)[:state_count]  # noqa: E731
            if interval:
                state = odeint(
                    compute_rates, state, [0, interval], rtol=1e-9, atol=tolerance, tcrit=[interval]
                )[-1]
            outputs.append(evaluate_system(state, 0, row + 1)[2 * state_count :])
    return np.array(outputs)[:, : len(system.outputs)]


def _evaluate_at_point(
    objective: Simulation, fit_arguments: tuple[jax.Array, Samples], point: jax.Array
) -> jax.Array:
    """Return the rates, initial state and outputs at `point`, which is (*state, time, row)."""
    system, (values, data) = objective.system, fit_arguments
    assert isinstance(system, ContinuousSystem)
    params = objective.layout.split_by_name(
        objective.layout.select_experiment(values[:, None], 0), data.fixed
    )
    state, time, row = tuple(point[:-2, None]), point[-2], point[-1].astype(jnp.int32)
    rows = Rows(data.table, row, jnp.zeros(1), None, data.row_ranges[0, 0])
    delays = system.compute_dead_times(params, rows)
    row_indices = jnp.arange(len(data.table), dtype=jnp.int32)
    offsets = jnp.where(
        (row_indices >= rows.first_row) & (row_indices <= row),
        system.compute_elapsed_time(row_indices, rows),
        jnp.inf,
    )
    sources = tuple(
        rows.first_row - 1 + jnp.sum(offsets + delay <= time, keepdims=True) for delay in delays
    )
    arguments = params, state, system.create_input_resolver(rows, time, delays, sources)
    output_arrays = (
        *system.compute_rates(*arguments),
        *system.compute_initial_states(params, rows),
        *system.compute_outputs(*arguments),
    )
    return jnp.concatenate([output_array + rows.zeros for output_array in output_arrays])
