"""Conversion of the `data` argument to one table for each experiment."""

import os
import sys
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from gajax.data.arrays import from_frame, from_mapping, get_modal_length
from gajax.data.cells import is_missing_cell
from gajax.data.column import Column, to_label
from gajax.data.files import read
from gajax.data.long_form import pivot_tables, sort_by_time
from gajax.data.table import Table

ColumnMapping = Mapping[str, str | int]


def load_experiments(
    data: Any,
    *,
    columns: ColumnMapping | Sequence[ColumnMapping] | None = None,
    rows: slice | None = None,
    by: str | None = None,
    long: Sequence[str] | None = None,
) -> list[Table]:
    """Return one table for each experiment in `data`.

    Args:
        data: A path, Table, DataFrame or dict of arrays, or a list of those.
        columns: {model name: column name or zero-based index}. A list of such dicts selects several
            experiments from the columns of one table, or has one dict for each item of `data`.
        rows: The rows to select in each experiment.
        by: A column whose values split a table into experiments, in order of first appearance.
        long: The column that names each row's variable, and the column of its value.
    """
    tables = _to_tables(data)
    pairs = _pair_column_mappings(tables if long is None else pivot_tables(tables, long), columns)
    experiments = []
    for index, (table, column_mapping) in enumerate(pairs):
        table = _add_complex_parts(
            _rename_columns(table, column_mapping) if column_mapping else table
        )
        if by is None:
            experiments.append(replace(table, label=str(index)) if index else table)
        else:
            # `by` may use the column's name from before or after the renaming.
            new_names = {old_name: new_name for new_name, old_name in column_mapping.items()}
            name = by if by in table.names else new_names.get(by, by)
            experiments += _split_experiments(
                table, name, prefix=f"{index}/" if len(pairs) > 1 else ""
            )
    if rows is not None:
        experiments = [_slice_rows(table, rows) for table in experiments]
    return [sort_by_time(table, long[0]) for table in experiments] if long else experiments


def drop_empty_rows(table: Table) -> Table:
    """Return `table` without its file's empty rows, which matter only where rows are counted."""
    if table.empty_rows is None:
        return table
    return table.drop_rows(table.select_rows(table.empty_rows))


def _to_tables(data: Any) -> list[Table]:
    if not isinstance(data, list | tuple):
        return [_to_table(data, "the data")]
    if not data:
        raise ValueError("The list of experiments is empty. Pass at least one.")
    return [_to_table(item, f"experiment {index}") for index, item in enumerate(data)]


def _to_table(data: Any, source: str) -> Table:
    if isinstance(data, Mapping):
        return from_mapping(data, source)
    if isinstance(data, Table):
        return data if data.label == "0" else replace(data, label="0")
    if isinstance(data, str | os.PathLike):
        return read(data)
    if "pandas" in sys.modules and isinstance(data, sys.modules["pandas"].DataFrame):
        return from_frame(data, source)
    if isinstance(data, np.ndarray) and data.dtype.names:
        return from_mapping({name: data[name] for name in data.dtype.names}, source)
    raise ValueError(
        f"Cannot use {source}, which is of type {type(data).__name__}. Pass a path, a DataFrame "
        'or a dict of arrays such as {"x": x, "y": y}, or a list of those.'
    )


def _pair_column_mappings(tables: list[Table], columns: Any) -> list[tuple[Table, ColumnMapping]]:
    if columns is None or isinstance(columns, Mapping):
        return [(table, columns or {}) for table in tables]
    is_list = isinstance(columns, list | tuple) and len(columns) > 0
    if not is_list or not all(isinstance(column_mapping, Mapping) for column_mapping in columns):
        raise ValueError(
            f'columns={columns!r} must be a dict such as {{"u": "Heater 1"}}, or a list of dicts.'
        )
    if len(tables) not in (1, len(columns)):
        raise ValueError(
            f"There are {len(tables)} experiments but {len(columns)} dicts in columns=. Pass a "
            "single dict, or one per experiment."
        )
    return list(zip(tables * (len(columns) // len(tables)), columns, strict=True))


def _rename_columns(table: Table, column_mapping: ColumnMapping) -> Table:
    scalars = {
        new_name: old_name
        for new_name, old_name in column_mapping.items()
        if old_name in table.constants
    }
    constants = {
        name: value
        for name, value in table.constants.items()
        if name not in column_mapping and name not in scalars.values()
    } | {new_name: table.constants[str(old_name)] for new_name, old_name in scalars.items()}

    selected_indices = {
        new_name: _resolve_column_index(table, old_name)
        for new_name, old_name in column_mapping.items()
        if new_name not in scalars
    }
    named_columns = []
    for index, (name, column) in enumerate(zip(table.names, table.columns, strict=True)):
        new_names = [
            new_name
            for new_name, selected_index in selected_indices.items()
            if selected_index == index
        ]
        if new_names or name not in column_mapping:
            named_columns += [(new_name, column) for new_name in new_names or [name]]

    stored_row_count = table.stored_row_count
    if (
        selected_indices and table.selection is None
    ):  # Explicitly selected columns determine the length.
        stored_row_count = get_modal_length(
            [table.columns[index] for index in selected_indices.values()]
        )
    return replace(
        table,
        names=tuple(name for name, _ in named_columns),
        columns=tuple(column for _, column in named_columns),
        constants=constants,
        stored_row_count=stored_row_count,
    )


def _add_complex_parts(table: Table) -> Table:
    """Add the columns Z.real and Z.imag for each complex column Z."""
    component_columns = {}
    for name, column in zip(table.names, table.columns, strict=True):
        if column.is_complex() and f"{name}.real" not in table.names:
            values, is_invalid = column.parsed[:2]
            for component_name, get_part in (("real", np.real), ("imag", np.imag)):
                numbers = np.where(np.isnan(values), np.nan, get_part(values))
                if is_invalid is not None and is_invalid.any():  # Keep the cell for the message.
                    numbers = np.where(is_invalid, column.stored, numbers.astype(object))
                component_columns[f"{name}.{component_name}"] = Column(
                    f"{column.name}.{component_name}", numbers, column.unit
                )
    if not component_columns:
        return table
    return replace(
        table,
        names=(*table.names, *component_columns),
        columns=(*table.columns, *component_columns.values()),
    )


def _resolve_column_index(table: Table, column: str | int) -> int:
    if isinstance(column, str):
        return table.get_column_index(column.strip())
    if not isinstance(column, int | np.integer) or not 0 <= column < len(table.names):
        raise ValueError(
            f"There is no column at index {column!r} in {table.source}. Specify a name, or an "
            f"index from 0 to {len(table.names) - 1}."
        )
    return int(column)


def _split_experiments(table: Table, by: str, prefix: str) -> list[Table]:
    table = drop_empty_rows(table)  # They belong to no experiment.
    keys = table.select_rows(table.get_column(by).stored)
    stored_rows = table.stored_rows
    groups: dict[str, list[int]] = {}
    for row, key in enumerate(keys):
        label = to_label(key)
        if is_missing_cell(label):
            raise ValueError(
                f"Column {by!r} is empty in {table.locate_row(row)}, so by={by!r} cannot assign "
                "that row to an experiment. Fill in the cell."
            )
        groups.setdefault(label, []).append(row)
    return [
        replace(table, label=prefix + label, selection=stored_rows[row_indices])
        for label, row_indices in groups.items()
    ] or [table]


def _slice_rows(table: Table, rows: slice) -> Table:
    try:
        start, stop, step = rows.indices(len(table))
    except AttributeError, TypeError, ValueError:
        raise ValueError(
            f"rows={rows!r} must be a slice of integers, such as rows=slice(100, None)."
        ) from None
    sliced_table = table.take_rows(np.arange(start, stop, step))
    return replace(sliced_table, unsliced_rows=table.stored_rows[:: 1 if step > 0 else -1])
