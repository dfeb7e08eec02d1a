"""Converts tables into the validated arrays that a simulation reads."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

import numpy as np

from gajax.data import Table, infer_sample_interval
from gajax.models.ode.system import ContinuousSystem
from gajax.models.system import System
from gajax.objective.data_checks import (
    find_invalid_cells,
    find_invalid_samples,
    find_invalid_weights,
)
from gajax.objective.likelihoods import Likelihood
from gajax.objective.options import Setup
from gajax.objective.output_statistics import OutputStatistics
from gajax.records import Floats

PADDING_ROWS = 8  # Unscored rows after each experiment, into which an unrolled loop may overrun.


class DataSet:
    """The experiments of one fit, both separately and concatenated.

    Attributes:
        time_series: Each experiment's float[rows, inputs + outputs].
        training: `time_series` without the held-out rows.
        table: The concatenated `time_series`. Its length is rounded up, so that data sets of
            similar size share a compiled program.
        first_rows: The row of `table` at which each experiment begins.
        weights, held_out_weights: float[rows, outputs], aligned with `table`. Each sums to 1.
        row_ranges, full_row_ranges: `Samples.row_ranges`, without and with the held-out rows.
        missing_count: The number of missing samples.
    """

    def __init__(
        self,
        system: System,
        tables: Sequence[Table],
        time_series: list[Floats],
        setup: Setup,
        likelihood: Likelihood,
    ) -> None:
        self.system, self.tables, self.time_series = system, tables, time_series
        self.likelihood, self.outputs = likelihood, slice(len(system.inputs), None)
        labels = [table.label for table in tables]
        self.labels = labels if len(set(labels)) == len(labels) else [*map(str, range(len(labels)))]
        lengths = np.array([len(series) for series in time_series])
        training_lengths = np.array(
            [_count_training_rows(table, setup.holdout) for table in tables]
        )
        self.training = [
            series[:n] for series, n in zip(time_series, training_lengths, strict=True)
        ]

        # A model that starts before its first row gets an unscored row at the start time.
        leading_rows = [
            create_leading_rows(system, series, setup.start_time) for series in time_series
        ]
        early_row_counts = (
            np.array([len(rows) for rows in leading_rows]) if system.is_continuous else 0
        )
        max_leading_rows = max(map(len, leading_rows))
        end_rows = np.cumsum(max_leading_rows + lengths + PADDING_ROWS)
        self.first_rows = end_rows - lengths - PADDING_ROWS
        row_multiple = 1 << max(8, int(end_rows[-1]).bit_length() - 2)
        self._padded_row_count = -(-int(end_rows[-1]) // row_multiple) * row_multiple
        self.table = self.join_experiments(time_series)
        for first_row, rows in zip(self.first_rows, leading_rows, strict=True):
            self.table[first_row - len(rows) : first_row] = rows
        self.history_row_count = (
            0 if system.starts_at_rest else system.lead_rows
        )  # They supply lags.
        start_offset = self.history_row_count - early_row_counts

        def create_row_ranges(row_counts: Any) -> Any:
            counts = np.maximum(row_counts - start_offset, 0)
            return np.column_stack([self.first_rows + start_offset, counts, counts]).astype(
                np.int32
            )

        self.row_ranges, self.full_row_ranges = (
            create_row_ranges(training_lengths),
            create_row_ranges(lengths),
        )
        weights, self.missing_count = self._compute_weights(setup)
        training = self.join_experiments(
            [
                experiment_weights[:n]
                for experiment_weights, n in zip(weights, training_lengths, strict=True)
            ]
        )
        held_out = self.join_experiments(weights) - training
        self.weights = training / (training.sum() or 1)
        self.held_out_weights = held_out / (held_out.sum() or 1)
        self.scored_count, self.held_out_count = (
            int(np.count_nonzero(training)),
            int(np.count_nonzero(held_out)),
        )

    @property
    def measured(self) -> Floats:
        """The output columns of `table`."""
        return self.table[:, self.outputs]

    @cached_property
    def censoring(self) -> Floats | None:
        """Each measurement's censoring direction (-1 for <1, 1 for >1), or None if none has one."""
        names = self.system.outputs
        directions = [
            np.column_stack(
                [
                    table.censored(name)[1] if name in table.names else np.zeros(len(table))
                    for name in names
                ]
            )
            for table in self.tables
        ]
        return self.join_experiments(directions) if any(map(np.any, directions)) else None

    def join_experiments(self, experiment_arrays: Sequence[Any]) -> Floats:
        """Return the experiments' float[rows, :] `experiment_arrays` in the layout of `table`,
        zero-padded.
        """
        joined_array = np.zeros((self._padded_row_count, experiment_arrays[0].shape[1]))
        for first_row, experiment_array in zip(self.first_rows, experiment_arrays, strict=True):
            joined_array[first_row : first_row + len(experiment_array)] = experiment_array
        return joined_array

    def split_experiments(self, joined_array: Any) -> list[Any]:
        """Split an array in the layout of `table` into one array per experiment."""
        pairs = zip(self.first_rows, self.time_series, strict=True)
        return [joined_array[first_row : first_row + len(series)] for first_row, series in pairs]

    def truncate_row_ranges(self, max_rows: int) -> Any:
        """Return `row_ranges`, limited to the first `max_rows` rows of each experiment."""
        row_ranges = self.row_ranges.copy()
        row_ranges[:, 1:] = np.minimum(row_ranges[:, 1:], max_rows)
        return row_ranges

    @cached_property
    def statistics(self) -> OutputStatistics:
        """The magnitudes of the outputs in the training rows."""
        measured = np.concatenate(self.training)[:, self.outputs]
        return OutputStatistics.from_measurements(measured, self.likelihood.is_robust)

    @cached_property
    def sample_intervals(self) -> Floats:
        """The positive time intervals between the rows of an ODE. Replicates add none."""
        times = self.table[:, self.system.get_column_index("t")]
        times_by_experiment = (
            times[first_row : first_row + row_count]
            for first_row, row_count, _ in self.full_row_ranges
        )
        intervals = np.concatenate(
            [
                np.diff(experiment_times[np.isfinite(experiment_times)])
                for experiment_times in times_by_experiment
            ]
        )
        return intervals[intervals > 0] if intervals.any() else np.ones(1)

    def compute_row_step(self) -> float | None:
        """Return the time between rows for a discrete-time model. It must be uniform."""
        system = self.system
        if not system.is_discrete_time or "t" in system.inputs:  # Such a model reads t directly.
            return None
        return infer_sample_interval(self.tables, (*system.inputs, *system.outputs))

    def validate_samples(self, setup: Setup, likelihoods: Sequence[Likelihood]) -> None:
        """Raise ValueError if there is no sample to fit, or a sample cannot be scored."""
        self._validate_counts(setup)
        is_scored = self.weights + self.held_out_weights > 0
        arguments = self.system, likelihoods, self.table, is_scored, self.censoring
        for violation in find_invalid_samples(*arguments):
            violation.raise_first(self.system, self.table, self._locate_row)

    def _locate_row(self, row: int) -> str:
        experiment = int(np.searchsorted(self.first_rows, row, "right")) - 1
        return self.tables[experiment].locate_row(row - self.first_rows[experiment])

    def _validate_counts(self, setup: Setup) -> None:
        row_count = sum(map(len, self.time_series))
        for name, weights in zip(self.system.outputs, self.weights.T, strict=True):
            if not weights.any() and (not self.scored_count or setup.weights is None):
                raise ValueError(
                    f"There are {row_count} rows, but 0 usable samples of {name!r}, and at least 1 "
                    "is required. Each is missing, held out, zero-weighted or an initial value."
                )
        if setup.holdout and not self.held_out_count:
            raise ValueError(f"holdout={setup.holdout} of {row_count} rows holds out no sample.")

    def _compute_weights(self, setup: Setup) -> tuple[list[Floats], int]:
        """Return each experiment's weights (zero if unscored) and the number of missing samples."""
        system, weights = self.system, setup.weights
        if isinstance(weights, str) and weights == "balanced":
            units = self.statistics.units**-self.likelihood.power
            weights = dict(zip(system.outputs, units, strict=True))
        weights_by_experiment = _read_weights(weights, system.outputs, self.tables)
        missing_count = 0
        for experiment_weights, series, table in zip(
            weights_by_experiment, self.time_series, self.tables, strict=True
        ):
            is_missing = np.isnan(series[:, self.outputs])
            # An empty cell is not a missing sample in a row that holds a dose or another output.
            is_dose = (
                series[:, [*map(system.get_column_index, system.sparse_inputs)]] > -np.inf
            ).any(axis=1)
            is_expected = ~is_dose & (setup.long is None)
            if table.is_selected is not None:
                is_expected &= table.select_rows(table.is_selected)
                experiment_weights[~table.select_rows(table.is_selected)] = 0
            for output, name in enumerate(system.outputs):
                first_row = max(system.count_unscored_rows(name), setup.first_scored)
                experiment_weights[:first_row, output] = 0
                missing_count += int((is_missing[:, output] & is_expected)[first_row:].sum())
            experiment_weights[is_missing] = 0
            if weights is not None:
                _validate_weights(experiment_weights, table)
        return weights_by_experiment, missing_count


def _count_training_rows(table: Table, holdout: float | None) -> int:
    """Return the number of rows above the last fraction `holdout` of the selected ones."""
    held_out_count = round(len(table.selected_rows) * holdout) if holdout else 0
    return int(table.selected_rows[-held_out_count]) if held_out_count else len(table)


def create_leading_rows(system: System, series: Any, start_time: Any) -> Any:
    """Return the rows to prepend to `series`: a zero history, or an ODE's start-time row."""
    if not isinstance(system, ContinuousSystem):
        return np.zeros((system.lead_rows if system.starts_at_rest else 0, series.shape[1]))
    is_late = (
        not isinstance(start_time, str | None)
        and series[0, system.get_column_index("t")] > start_time
    )
    return create_rows_before(system, series, [start_time] * bool(is_late), np)


def create_rows_before(system: ContinuousSystem, series: Any, times: Sequence[Any], xp: Any) -> Any:
    """Copy the first row's inputs, without doses, to `times` and, for a steady start, to -inf."""
    names = np.array([*system.inputs, *system.outputs])
    blank_columns = [
        *system.sparse_inputs,
        *(y for y in system.outputs if not system.get_initial_rows(y)),
    ]
    row = xp.where(np.isin(names, blank_columns), np.nan, series[:1])
    for dose in system.jumps.doses if system.jumps and len(times) else ():
        if set(dose.columns) - {"t"} and not set(dose.columns) & set(blank_columns):
            raise ValueError(
                f"Other lines read the column of {dose.line.text!r} too, so the model cannot start "
                "before its first row. Put the doses in a separate column, or pass "
                "start_time='first_row'."
            )
    times = [-np.inf] * bool(system.steady_starts) + [*times]
    return xp.concatenate([series[:0], *(xp.where(names == "t", time, row) for time in times)])


def has_steady_rows(tables: Sequence[Table]) -> bool:
    """Return whether any row has an infinite time, which denotes a steady state."""
    with suppress(ValueError):  # An invalid column is reported when a model reads it.
        return any("t" in table.names and np.isinf(table.numbers("t")).any() for table in tables)
    return False


def read_time_series(
    system: System,
    table: Table,
    dt: float | None,
    for_fit: bool = True,
    gathers_initial_values: bool = False,
) -> Floats:
    """Return `table` as float[rows, inputs + outputs]. Output columns are required if `for_fit`."""
    names = (*system.inputs, *system.outputs)
    columns = []
    for name in names:
        if name not in table.names and name in table.constants:
            columns.append(np.full(len(table), table.constants[name]))
        elif name not in table.names and name == "t" and dt:
            columns.append(np.arange(len(table)) * dt)
        elif (
            name not in table.names
            and name in (*system.outputs, *system.noise_inputs)
            and not for_fit
        ):
            columns.append(np.full(len(table), np.nan))
        else:
            columns.append(
                table.censored(name)[0] if name in system.outputs else table.numbers(name)
            )
    series = np.stack(columns, axis=1)

    min_rows = 1 if system.starts_at_rest else system.lead_rows + 1
    if len(series) < min_rows:
        raise ValueError(
            f"There are {len(series)} rows in {table.source}, and the model requires at least "
            f"{min_rows}"
            + (f": {min_rows - 1} for its history and one to predict." if min_rows > 1 else ".")
        )
    if gathers_initial_values:
        _gather_initial_values(system, table, series)
    for violation in find_invalid_cells(system, series, for_fit=for_fit):
        violation.raise_first(system, series, table.locate_row)
    return series


def _gather_initial_values(system: System, table: Table, series: Floats) -> None:
    """Move each measured initial value into the first row, from a row with identical inputs."""
    inputs = series[:, : len(system.inputs)]
    has_same_inputs = np.where(
        np.isin(system.inputs, system.sparse_inputs), inputs != inputs, inputs == inputs[0]
    )
    has_same_inputs = np.logical_and.accumulate(
        has_same_inputs.all(axis=1) | (np.arange(len(series)) == 0)
    )
    for name in (y for y in system.outputs if system.get_initial_rows(y) and y in table.names):
        column = series[:, system.get_column_index(name)]
        row = int(np.argmax(column == column))
        if has_same_inputs[row] and not table.censored(name)[1][row]:
            column[[0, row]] = column[[row, 0]]


def _read_weights(weights: Any, outputs: Sequence[str], tables: Sequence[Table]) -> list[Floats]:
    """Return each experiment's float[rows, outputs] from the `weights` option of `fit`."""
    by_output = weights if isinstance(weights, Mapping) else dict.fromkeys(outputs, weights)
    if unknown_names := [name for name in by_output if name not in outputs]:
        raise ValueError(
            f"weights names {unknown_names[0]!r}, but the outputs are {list(outputs)}."
        )
    columns = [_read_output_weights(by_output.get(name), tables) for name in outputs]
    return [
        np.stack(experiment_columns, axis=1) for experiment_columns in zip(*columns, strict=True)
    ]


def _read_output_weights(weights: Any, tables: Sequence[Table]) -> list[Floats]:
    lengths = [len(table) for table in tables]
    if weights is None:
        return [np.ones(length) for length in lengths]
    if isinstance(weights, str):
        weights_by_experiment = [table.numbers(weights) for table in tables]
    elif np.ndim(weights) == 0:
        weights_by_experiment = [np.full(length, weights, np.float64) for length in lengths]
    elif len(tables) == 1 and np.shape(weights) == tables[0].selected_rows.shape:
        weights_by_experiment = [np.zeros(lengths[0])]
        weights_by_experiment[0][tables[0].selected_rows] = weights
    else:
        lengths = [len(table.selected_rows) for table in tables]
        raise ValueError(
            f"The weights have shape {np.shape(weights)}, for experiments of {lengths} rows. An "
            "array must have one weight for each row of one experiment; otherwise, pass a column "
            "name."
        )
    return weights_by_experiment


def _validate_weights(weights: Floats, table: Table) -> None:
    """Raise ValueError if a weight is negative or not finite."""
    if (is_invalid := find_invalid_weights(weights)).any():
        row, output = np.argwhere(is_invalid)[0]
        raise ValueError(
            f"The weight in {table.locate_row(row)} is {weights[row, output]}. It must be >= 0."
        )
