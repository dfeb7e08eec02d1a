"""Determines the time at which an ODE's initial values apply."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np

from gajax.data import Table
from gajax.models.ode.system import ContinuousSystem
from gajax.objective.options import FIRST_ROW, Setup
from gajax.records import Floats

# A first time within one experiment duration of 0 is relative to an event, such as a dose. Beyond
# this many durations, it is a calendar or clock time.
MAX_EXTRAPOLATION = 5


def find_start_time(
    system: ContinuousSystem,
    setup: Setup,
    tables: Sequence[Table],
    time_series: Sequence[Floats],
    min_duration: float = 0.0,
) -> float | str:
    """Return 0 if the initial values are written for that time, and else FIRST_ROW.

    `min_duration` is the length of an experiment before `rows=` cut off its end.
    """
    times = [series[:, system.get_column_index("t")] for series in time_series]
    if isinstance(setup.start_time, str):
        return setup.start_time
    if setup.start_time is not None:
        return _validate_start_time(system, setup.start_time, times)
    # Ignore experiments that begin with a steady state.
    times = [
        experiment_times[np.isfinite(experiment_times)]
        for experiment_times in times
        if np.isfinite(experiment_times[0])
    ]
    first_times = np.array([experiment_times[0] for experiment_times in times])
    if not times or first_times.min() < 0:
        return FIRST_ROW
    if not has_explicit_initial_values(system, time_series):
        return FIRST_ROW
    # An experiment with one sample has zero duration, so use that of all experiments.
    durations = np.array(
        [
            np.ptp(experiment_times) or np.ptp(np.concatenate(times)) or experiment_times[0]
            for experiment_times in times
        ]
    )
    durations = np.maximum(durations, min_duration)
    if (first_times > MAX_EXTRAPOLATION * durations).all():
        return FIRST_ROW
    is_clock = "t" in tables[0].names and tables[0].get_column("t").has_dates()
    if (first_times > (0 if is_clock else durations)).any():
        if setup.rows is not None and setup.rows.start and tables[0].is_selected is None:
            return FIRST_ROW  # The earlier rows could not be simulated.
        raise ValueError(
            f"The data begins at t = {first_times.max():g}, so the time of the initial values is "
            f"ambiguous. Pass start_time=0, or start_time={FIRST_ROW!r}."
        )
    return 0.0


def get_unsliced_duration(table: Table) -> float:
    """Return the time that `table` spanned before `rows=`, or 0 if that is not known."""
    if table.unsliced_rows is not None:
        with suppress(ValueError):
            times = replace(table, selection=table.unsliced_rows).numbers("t")
            return float(np.ptp(times[np.isfinite(times)]))
    return 0.0


def has_explicit_initial_values(system: ContinuousSystem, time_series: Sequence[Floats]) -> bool:
    """Return whether all initial values are written in terms of parameters and constant columns."""
    return system.start_columns is not None and all(
        name in system.inputs
        and name != "t"
        and is_constant_column(system.get_column_index(name), time_series)
        for name in system.start_columns
    )


def is_constant_column(column: int, time_series: Sequence[Floats]) -> bool:
    """Return whether `column` has a single value within each experiment."""
    return all((series[:, column] == series[0, column]).all() for series in time_series)


def _validate_start_time(
    system: ContinuousSystem, start_time: float, times: Sequence[Floats]
) -> float:
    first_times = np.array(
        [
            experiment_times[experiment_times > -np.inf].min(initial=np.inf)
            for experiment_times in times
        ]
    )
    if any(
        experiment_times[0] == -np.inf and start_time < first_time < np.inf
        for experiment_times, first_time in zip(times, first_times, strict=True)
    ):
        raise ValueError(
            "After a row at t = -inf the model continues from the next row, which is later than "
            f"start_time={start_time:g}. Add a row at t = {start_time:g}, with the inputs from "
            "then on."
        )
    if first_times.min() < start_time:
        raise ValueError(
            f"The model starts at t = {start_time:g}, but the data has t = {first_times.min():g}. "
            f"Exclude the earlier rows with rows=, or pass start_time={FIRST_ROW!r}."
        )
    if first_times.max() > start_time and any(
        system.get_initial_rows(name) for name in system.outputs
    ):
        raise ValueError(
            f"start_time={start_time:g} precedes the first row, from which the model reads its "
            f"initial values. Specify one for each state, such as {system.states[0]}(0) = "
            f"{system.states[0]}0."
        )
    return float(start_time)
