"""Orders a dose and a sample at the same time, in long-form data whose row order does not."""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from gajax.data import Table
from gajax.equations.expression import Name
from gajax.equations.jumps import find_transitive_uses
from gajax.models.ode.jumps import Jumps
from gajax.models.ode.system import ContinuousSystem
from gajax.models.system import System
from gajax.records import Floats

# A sample below this fraction of its neighbor is lower by more than noise.
TROUGH_RATIO = 0.7


def order_simultaneous_rows(system: System, table: Table) -> Table:
    """Put each sample before the doses at its time, unless its neighbors show it to be a peak.

    This applies only to a table that is grouped by name. The returned table has a warning if the
    order affects a prediction and is not that of a chronological file.
    """
    jumps = system.jumps if isinstance(system, ContinuousSystem) else None
    if not (jumps and table.grouping):
        return table
    times = table.numbers("t")
    is_dose = np.zeros(len(table), bool)
    for name in (name for name in system.sparse_inputs if name in table.names):
        is_dose |= np.nan_to_num(table.numbers(name)) != 0
    dose_times = times[is_dose]
    # At one time: samples before the doses (0), the doses (1), then samples after them (2).
    ranks, ambiguous_rows = is_dose.astype(int), []
    for output in _find_dosed_outputs(system, jumps, table):
        values = table.get_raw_numbers(output)
        rows = np.flatnonzero(~np.isnan(values))
        is_tied = np.isin(times[rows], dose_times)
        is_peak = _find_peaks(times[rows], values[rows], dose_times)
        ranks[rows[is_tied & is_peak]] = 2
        ambiguous_rows += [(output, row) for row in rows[is_tied]]
    order = np.lexsort((ranks, times))
    ordered_table = replace(table.take_rows(order), grouping=None)
    is_file_order = table.grouping == "chronological" and (np.diff(order) > 0).all()
    if not ambiguous_rows or is_file_order:
        return ordered_table
    output, row = ambiguous_rows[0]
    peak_count = int(np.count_nonzero(ranks == 2))
    message = (
        f"{output!r} is measured at the time of a dose, t = {times[row]:g}, in "
        f"{table.locate_row(row)}, and the row order does not show which came first. Such samples "
        f"are fitted as troughs, before the dose ({len(ambiguous_rows) - peak_count}), or as peaks "
        f"({peak_count}), as their neighbors suggest. To specify the order, sort the rows by time, "
        "with each trough above its dose and each peak below."
    )
    return replace(ordered_table, warnings=(*table.warnings, message))


def _find_dosed_outputs(system: System, jumps: Jumps, table: Table) -> list[str]:
    """Return the outputs that a dose changes in its own row."""
    states = {dose.line.name for dose in jumps.doses if dose.delay is None}
    return [
        output
        for output in system.outputs
        if output in table.names
        and states & {use.name for use in find_transitive_uses([Name(output)], jumps.values)}
    ]


def _find_peaks(times: Floats, values: Floats, dose_times: Floats) -> NDArray[np.bool_]:
    """Return whether each sample, if it is at a dose's time, follows that dose.

    A peak is above the last sample since the previous dose, and not far below the first sample
    before the next dose. A sample with neither neighbor is a trough.
    """
    dose_counts = np.searchsorted(dose_times, times)  # Of the doses strictly before each sample.
    previous_indices = np.searchsorted(times, times) - 1
    next_indices = np.searchsorted(times, times, "right")
    has_previous = (previous_indices >= 0) & (dose_counts[previous_indices] == dose_counts)
    has_previous &= ~np.isin(times[previous_indices], dose_times)
    previous = np.where(
        has_previous, values[previous_indices], np.where(dose_counts == 0, 0, np.nan)
    )
    next_times = times.take(next_indices, mode="clip")
    has_next = (next_indices < len(times)) & ~np.isin(next_times, dose_times)
    has_next &= dose_counts.take(next_indices, mode="clip") == np.searchsorted(
        dose_times, times, "right"
    )
    next_values = np.where(has_next, values.take(next_indices, mode="clip"), np.nan)
    is_high = (values >= next_values) | (TROUGH_RATIO * values > previous)
    return is_high & ~(values <= previous) & ~(values < TROUGH_RATIO * next_values)
