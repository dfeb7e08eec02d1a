"""The frequency response of a fit: of a complex equation, or of a linearized dynamic model."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
lazy from matplotlib import pyplot
lazy from matplotlib.figure import Figure

from gajax.objective import FitProblem
from gajax.report import frequency_plots
from gajax.report.frequency_plots import Response
from gajax.result import export
from gajax.result.linearize import linearize_model

_POINT_COUNT = 600
_MAX_EXPERIMENTS = 20


def plot_response(
    kind: str, problem: FitProblem, params: Mapping[str, float], figure: Figure | None
) -> Figure:
    """Draw the frequency response. `kind` is "bode" or "nyquist"."""
    system = problem.system
    if any(name.endswith(".real") for name in system.outputs):
        name = _find_frequency_column(problem)
        responses = list(_compute_measured_responses(problem, params, name))
    elif system.is_dynamic or system.lead_rows:
        name, responses = _compute_linearized_responses(problem, params)
    else:
        raise ValueError("A frequency response requires a dynamic model, or a complex equation.")
    if figure is None:
        figure = pyplot.figure(layout="constrained")
    if kind == "bode":
        return frequency_plots.draw_bode(responses, name, figure)
    return frequency_plots.draw_nyquist(responses, figure)


def _find_frequency_column(problem: FitProblem) -> str:
    """Return the name of the real input with the most distinct values."""
    time_series, system = problem.dataset.time_series[0], problem.system
    names = [name for name in system.inputs if not name.endswith((".real", ".imag"))]
    if not names:
        raise ValueError("A frequency response requires a frequency column in the equation.")
    return max(
        names, key=lambda name: len(np.unique(time_series[:, system.get_column_index(name)]))
    )


def _compute_measured_responses(
    problem: FitProblem, params: Mapping[str, float], frequency_name: str
) -> Iterator[Response]:
    system, dataset = problem.system, problem.dataset
    for label, time_series in list(zip(dataset.labels, dataset.time_series, strict=True))[
        :_MAX_EXPERIMENTS
    ]:
        time_series = time_series[
            np.argsort(time_series[:, system.get_column_index(frequency_name)])
        ]
        columns = dict(zip((*system.inputs, *system.outputs), time_series.T, strict=True))
        frequencies = columns[frequency_name]
        is_finite = np.isfinite(frequencies)
        create_grid: Any = np.geomspace if frequencies[0] > 0 else np.linspace
        grid = create_grid(frequencies[0], frequencies[is_finite][-1], _POINT_COUNT)
        inputs = {
            name: np.interp(grid, frequencies[is_finite], columns[name][is_finite])
            for name in system.inputs
        }
        model = export.create_model_function(problem, params, label)(inputs)
        for name, measured in export.add_complex_columns(columns).items():
            if measured.dtype.kind == "c" and name in model:
                title = name if len(dataset.labels) == 1 else f"{name} [{label}]"
                yield Response(title, grid, model[name], frequencies, measured)


def _compute_linearized_responses(
    problem: FitProblem, params: Mapping[str, float]
) -> tuple[str, list[Response]]:
    """Return the axis label, and the responses over the frequency range that the data resolve."""
    model = linearize_model(problem, params, None, None, None)
    if not model.input_names:
        raise ValueError("A frequency response requires an input, and this model has none.")
    dataset, dt = problem.dataset, getattr(model, "dt", None)
    sample_interval = float(np.median(dataset.sample_intervals) if dt is None else dt)
    row_count = max(map(len, dataset.time_series))
    frequencies = np.geomspace(
        0.2 / (sample_interval * row_count), 0.5 / sample_interval, _POINT_COUNT
    )
    # Above that, the dead time dominates the phase.
    if delay := max(model.dead_times.values(), default=0):
        frequencies = np.geomspace(frequencies[0], min(frequencies[-1], 2 / delay), _POINT_COUNT)
    values = model.response(frequencies)
    responses = [
        Response(f"{output}/{name}", frequencies, values[:, i, j])
        for i, output in enumerate(model.output_names)
        for j, name in enumerate(model.input_names)
        if values[:, i, j].any()
    ]
    unit = "a sample" if dt is True else "a unit of time"
    return f"frequency (cycles to {unit})", responses
