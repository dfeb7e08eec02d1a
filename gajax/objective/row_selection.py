"""Chooses the rows to simulate: those that `rows=` selects, and those that they depend on."""

from contextlib import suppress
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from gajax.data import Table, drop_empty_rows, infer_sample_interval
from gajax.data.column import mask_column
from gajax.models.ode.system import ContinuousSystem
from gajax.models.system import System
from gajax.objective.dataset import read_time_series
from gajax.objective.dose_order import order_simultaneous_rows
from gajax.objective.options import FIRST_ROW, Setup
from gajax.objective.start_time import MAX_EXTRAPOLATION


def select_simulated_rows(
    system: System, setup: Setup, table: Table, *, is_fitting: bool = True
) -> Table:
    """Return `table` with the unselected rows that its simulation needs, their outputs blank.

    `is_fitting` is False if the parameters are known, so that no initial value can adapt to the
    first selected row.
    """
    if table.unsliced_rows is None:
        return order_simultaneous_rows(system, table)
    is_selected = np.zeros(table.stored_row_count, bool)
    is_selected[table.stored_rows] = True
    unsliced_table = replace(table, selection=table.unsliced_rows, unsliced_rows=None)
    if not (system.is_discrete_time or setup.dt):
        unsliced_table = drop_empty_rows(unsliced_table)
    unsliced_table = order_simultaneous_rows(system, unsliced_table)
    indices = np.flatnonzero(unsliced_table.select_rows(is_selected))
    selected_table = unsliced_table.take_rows(indices)
    if not indices.size or (system.is_discrete_time and (np.diff(indices) > 1).any()):
        return selected_table  # For a difference equation, a slice's step sets the sample rate.

    first_index = _find_first_row(system, setup, unsliced_table, indices, is_fitting)
    has_inputs = system.is_continuous and set(system.inputs) != {"t"}
    inner_indices = np.arange(indices[0], indices[-1] + 1) if has_inputs else indices
    simulated_indices = np.concatenate([np.arange(first_index, indices[0]), inner_indices])
    if len(simulated_indices) == len(indices):
        return selected_table
    extended_table = _blank_outputs(
        system, unsliced_table.take_rows(simulated_indices), is_selected
    )
    if not system.sparse_inputs:  # With doses, an unreadable row is an error: none may be lost.
        try:
            read_time_series(
                system, extended_table, setup.dt, is_fitting, setup.gathers_initial_values
            )
            if system.is_discrete_time and "t" not in system.inputs:
                infer_sample_interval([extended_table], (*system.inputs, *system.outputs))
        except ValueError:  # `rows=` excludes rows that the model cannot run through.
            return selected_table
    return extended_table


def _find_first_row(
    system: System, setup: Setup, table: Table, indices: NDArray[np.intp], is_fitting: bool
) -> int:
    """Return the index in `table` at which the simulation of the rows at `indices` starts."""
    first_selected = int(indices[0])
    uses_outputs = setup.prediction != "free_run" or system.has_innovations
    kind = system.get_initial_state_kind()
    if setup.start_time == FIRST_ROW or kind == "measured":
        return first_selected
    if uses_outputs and not system.sparse_inputs:
        return first_selected
    times = np.arange(float(len(table)))
    first_index = 0
    if isinstance(system, ContinuousSystem) and "t" in table.names:
        with suppress(ValueError):  # An invalid time is reported when the rows are read.
            times = table.take_rows(np.arange(indices[-1] + 1)).numbers("t")
        # Where the time decreases, the rows above belong to another experiment.
        is_excluded = np.diff(times[: first_selected + 1]) < 0
        if isinstance(setup.start_time, int | float):
            earlier_times = times[:first_selected]
            is_excluded |= np.isfinite(earlier_times) & (earlier_times < setup.start_time)
        first_index = int(np.flatnonzero(is_excluded).max(initial=-1)) + 1
    if kind == "fitted" and is_fitting and setup.start_time is None:
        # The state at the first selected row is then unknown, and needs no history. Initial
        # values still refer to the experiment's start, unless that is too far to extrapolate.
        skipped_time = times[first_selected] - times[first_index]
        is_far = skipped_time > MAX_EXTRAPOLATION * (times[indices[-1]] - times[first_selected])
        if is_far or any(map(system.get_initial_rows, system.outputs)):
            return first_selected
    return first_index


def _blank_outputs(system: System, table: Table, is_selected: NDArray[np.bool_]) -> Table:
    """Keep only the outputs of selected rows, and those that initialize the state."""
    columns = list(table.columns)
    for name in (name for name in system.outputs if name in table.names):
        is_kept = is_selected.copy()
        is_kept[table.stored_rows[list(system.get_initial_rows(name))]] = True
        columns[table.get_column_index(name)] = mask_column(table.get_column(name), is_kept)
    return replace(table, columns=tuple(columns), is_selected=is_selected)
