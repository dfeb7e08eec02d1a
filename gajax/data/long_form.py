"""Long-form tables: one row per measurement, with a column that names the measured variable."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, Literal

import numpy as np

from gajax.data.cells import is_missing_cell
from gajax.data.column import mask_column, to_label
from gajax.data.table import Table

_MAX_VARIABLE_NAMES = 500


def pivot_tables(tables: Sequence[Table], long: Any) -> list[Table]:
    """Return `tables` with a column for each variable. `long` is (name column, value column)."""
    is_pair = isinstance(long, list | tuple) and len(long) == 2
    if not is_pair or not all(isinstance(name, str) for name in long):
        raise ValueError(
            "long must name two columns, the variable name column and the value column, as in "
            f'long=("species", "value"), not {long!r}.'
        )
    table_labels = [_to_labels(table.get_column(long[0]).stored) for table in tables]
    names = [
        name
        for name in dict.fromkeys(np.concatenate(table_labels).tolist())
        if not is_missing_cell(name)
    ]
    if len(names) > _MAX_VARIABLE_NAMES:
        raise ValueError(
            f"Column {long[0]!r} has {len(names):,} distinct names. In long=, specify the "
            "variable name column first, then the value column."
        )
    return [
        _pivot_table(table, labels, names, *long)
        for table, labels in zip(tables, table_labels, strict=True)
    ]


def _to_labels(cells: np.ndarray) -> np.ndarray:
    return np.array([to_label(cell) for cell in cells.tolist()], str)


def _pivot_table(
    table: Table, labels: np.ndarray, names: list[str], name_column: str, value_column: str
) -> Table:
    column = table.get_column(value_column)
    is_unlabeled = ~np.isin(labels, names) & ~np.isnan(column.parsed.values)
    if (unlabeled_rows := table.select_rows(is_unlabeled)).any():
        raise ValueError(
            f"Column {name_column!r} is empty in "
            f"{table.locate_row(int(unlabeled_rows.argmax()))}, so the value in that row has no "
            "variable name. Fill in the cell, or remove the value."
        )
    if conflicting_names := set(names) & (set(table.names) - {value_column}):
        raise ValueError(
            f"Column {name_column!r} contains the name {min(conflicting_names)!r}, which is also "
            f"a column of {table.source}. Rename one of them."
        )
    new_columns = {name: replace(mask_column(column, labels == name), name=name) for name in names}
    existing_columns = [
        new_columns.pop(name, existing_column)
        for name, existing_column in zip(table.names, table.columns, strict=True)
    ]
    return replace(
        table,
        names=(*table.names, *new_columns),
        columns=(*existing_columns, *new_columns.values()),
    )


def sort_by_time(table: Table, key: str) -> Table:
    """Sort the rows by time, if the rows of each name in column `key` are in time order.

    Otherwise the table probably needs `by`, which the model's own check reports.
    """
    unsliced_table = table
    if table.unsliced_rows is not None:
        unsliced_table = replace(table, selection=table.unsliced_rows)
    for candidate in unsliced_table, replace(table, unsliced_rows=None):
        with suppress(ValueError):  # A missing or invalid time is reported when a model reads it.
            times, rows = candidate.numbers("t"), candidate.stored_rows
            labels = _to_labels(table.get_column(key).stored[rows])
            times_by_name = (times[(labels == name) & (times == times)] for name in set(labels))
            if any(
                (variable_times[1:] < variable_times[:-1]).any() for variable_times in times_by_name
            ):
                continue
            grouping: Literal["chronological", "sorted"] | None = None
            if (times[1:] < times[:-1]).any():
                grouping = "sorted"
            elif np.count_nonzero(labels[1:] != labels[:-1]) < len(set(labels)):
                grouping = "chronological"
            rows = rows[np.argsort(times, stable=True)]
            return replace(
                candidate,
                selection=rows[np.isin(rows, table.stored_rows)],
                unsliced_rows=None if candidate.unsliced_rows is None else rows,
                grouping=grouping,
            )
    return table
