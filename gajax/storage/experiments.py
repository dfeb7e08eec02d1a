"""The data that a result stores: the values of the columns used, and the names of the others."""

import hashlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from gajax.data import Table
from gajax.data.column import Column
from gajax.objective import FitProblem
from gajax.records import Floats


class StoredColumn(NamedTuple):
    """One column that the fit read."""

    title: str  # Its name before any renaming.
    unit: str | None
    values: Floats
    sides: np.ndarray | None = None  # The censoring directions, if any; see Table.censored.


class Experiment(NamedTuple):
    """One experiment, after `columns`, `rows` and `by` have been applied."""

    source: str
    label: str
    names: tuple[str, ...]
    columns: dict[str, StoredColumn]
    constants: dict[str, float]
    is_selected: np.ndarray | None = None  # bool[rows], if some are only simulated.

    def to_table(self) -> Table:
        """Return a `Table` that gives the same fit as the original data."""
        stored_columns = [
            self.columns.get(name, StoredColumn(name, None, np.zeros(0))) for name in self.names
        ]
        return Table(
            source=self.source,
            names=self.names,
            label=self.label,
            constants=self.constants,
            columns=tuple(
                Column(column.title, column.values, column.unit, censoring=column.sides)
                for column in stored_columns
            ),
            stored_row_count=max(len(column.values) for column in stored_columns),
            is_selected=self.is_selected,
        )


def extract_experiments(problem: FitProblem) -> tuple[Experiment, ...]:
    """Return a copy of the data that `problem` read, independent of the user's arrays."""
    model_columns, weights = (
        (*problem.system.inputs, *problem.system.outputs),
        problem.setup.weights,
    )
    weight_values = weights.values() if isinstance(weights, Mapping) else [weights]
    # The diagnostics read a time column even if the model does not.
    extra_columns = [
        name
        for name in (*weight_values, "t")
        if isinstance(name, str) and name not in model_columns
    ]
    experiments = []
    for table, time_series in zip(problem.dataset.tables, problem.dataset.time_series, strict=True):
        values_by_name = dict(zip(model_columns, time_series.T, strict=True))
        for name in extra_columns:
            with suppress(ValueError):
                values_by_name[name] = table.numbers(name)
        columns = {
            name: StoredColumn(
                table.get_original_name(name), table.unit(name), values, _get_censoring(table, name)
            )
            for name, values in values_by_name.items()
            if name in table.names
        }
        constants = {
            name: value for name, value in table.constants.items() if name in model_columns
        }
        is_selected = None if table.is_selected is None else table.select_rows(table.is_selected)
        experiments.append(
            Experiment(table.source, table.label, table.names, columns, constants, is_selected)
        )
    return tuple(experiments)


def _get_censoring(table: Table, name: str) -> np.ndarray | None:
    censoring = table.censored(name)[1]
    return censoring if censoring.any() else None


def hash_experiments(experiments: Sequence[Experiment]) -> str:
    """Return the SHA-256 of the values and names in `experiments`, ignoring their source files."""
    hasher = hashlib.sha256()
    for experiment in experiments:
        for name, values in sorted(_collect_arrays(experiment).items()):
            hasher.update(f"{experiment.label!r} {name!r} {values.size}".encode())
            hasher.update(np.where(np.isnan(values), np.nan, values).astype("<f8").tobytes())
    return hasher.hexdigest()


def describe_data_changes(
    old_experiments: Sequence[Experiment], new_experiments: Sequence[Experiment]
) -> Iterator[str]:
    """Yield the first difference between the `old_experiments` and `new_experiments` experiments in
    each column.
    """
    labels = (
        [experiment.label for experiment in old_experiments],
        [experiment.label for experiment in new_experiments],
    )
    if labels[0] != labels[1]:
        yield f"the data had the experiments {labels[0]!s:.60}, and now has {labels[1]!s:.60}"
        return
    for old_experiment, new_experiment in zip(old_experiments, new_experiments, strict=True):
        old_arrays, new_arrays = _collect_arrays(old_experiment), _collect_arrays(new_experiment)
        for name in dict.fromkeys([*old_arrays, *new_arrays]):
            if change := _describe_column_change(old_arrays.get(name), new_arrays.get(name)):
                yield f"the data's {name!r} in {new_experiment.source} {change}"


def _collect_arrays(experiment: Experiment) -> dict[str, Floats]:
    constants = {name: np.array([value]) for name, value in experiment.constants.items()}
    columns = experiment.columns.items()
    censoring = {
        f"{name} (limits)": column.sides + 0.0
        for name, column in columns
        if column.sides is not None
    }
    return (
        constants | censoring | {name: column.values for name, column in experiment.columns.items()}
    )


def _describe_column_change(old_column: Floats | None, new_column: Floats | None) -> str | None:
    if old_column is None or new_column is None:
        return "is new" if old_column is None else "is gone"
    if len(old_column) != len(new_column):
        return f"had {len(old_column):,} rows, and now has {len(new_column):,}"
    rows = np.flatnonzero(
        (old_column != new_column) & ~(np.isnan(old_column) & np.isnan(new_column))
    )
    return (
        f"was {old_column[rows[0]]} in row {rows[0]}, and is now {new_column[rows[0]]}"
        if rows.size
        else None
    )
