"""`Table`, the common representation of all input data."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray
lazy import pandas as pd

from gajax.data.column import Column, describe_cell_error, to_text
from gajax.data.dates import find_dst_transitions, unwrap_clock_times

_UNIT_IN_NAME = re.compile(r"\S\s*(?:\(([^():]{1,16})\)|\[([^][:]{1,16})\])$")
_CENSORED_INPUT_ERROR = (
    "which is a limit, and only an output can be censored. Replace it with a number."
)
_COMPLEX_VALUE_ERROR = (
    "which is complex. Write a complex equation, with 1j for the imaginary unit, or give the "
    "real part, the imaginary part or the magnitude."
)
_MISSING_TIMEZONE_ERROR = (
    "where even steps jump by an hour, as at a change of daylight saving. Name the zone, as in "
    'gajax.read(path, timezone="Europe/Berlin"), or gajax.read(path, timezone="UTC") for a clock '
    "that is never changed. In a DataFrame, use tz_localize."
)


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Table:
    """Named columns of one experiment. Create one with `gajax.read`.

    A column is validated only when it is accessed, so an invalid unused column raises no error.

    Attributes:
        source: The name of the data in messages, such as "run.csv".
        names: The column names, in order.
        label: The value of the `by` column, or else the experiment's index in its list.
        constants: The scalars of a MAT file, an npz file or a dict.
    """

    source: str
    names: tuple[str, ...]
    label: str = "0"
    constants: Mapping[str, float] = field(default_factory=dict)
    columns: tuple[Column, ...]
    stored_row_count: int  # The length that a stored column must have.
    selection: NDArray[np.intp] | None = None  # The stored rows in use; None is all of them.
    # The stored rows before `rows=` selected some, until a model decides which it simulates.
    unsliced_rows: NDArray[np.intp] | None = None
    # The stored rows that `rows=` selected, if `selection` has others that are only simulated.
    is_selected: NDArray[np.bool_] | None = None
    # Set for long-form rows that are grouped by name: whether the file is also in time order.
    grouping: Literal["chronological", "sorted"] | None = None
    warnings: tuple[str, ...] = ()  # Ambiguities in the rows, for the fit to report.
    lines: NDArray[np.intp] | range | None = None  # Each stored row's line number in its file.
    empty_rows: NDArray[np.bool_] | None = None  # The stored rows that the file left empty.
    line_label: str = "row"
    layout_notes: tuple[str, ...] = ()

    def __len__(self) -> int:
        return self.stored_row_count if self.selection is None else len(self.selection)

    def __repr__(self) -> str:
        return f"<Table of {self.source}: {len(self)} rows, columns {list(self.names)}>"

    @property
    def stored_rows(self) -> NDArray[np.intp]:
        """The index of each row among the stored ones."""
        return self.select_rows(np.arange(self.stored_row_count))

    @property
    def selected_rows(self) -> NDArray[np.intp]:
        """The indices of the rows that `rows=` selected."""
        if self.is_selected is None:
            return np.arange(len(self))
        return np.flatnonzero(self.select_rows(self.is_selected))

    @property
    def notes(self) -> tuple[str, ...]:
        """How the file was read: separator, decimal mark, skipped lines and date order."""
        return (
            *self.layout_notes,
            *filter(None, (column.format_date_note() for column in self.columns)),
        )

    def numbers(self, name: str) -> NDArray[np.float64]:
        """Return column `name` as a new float64 array, with NaN for missing values.

        Dates become seconds since the first date.
        """
        numbers, censoring = self.censored(name)
        self._reject_rows(name, censoring != 0, _CENSORED_INPUT_ERROR)
        return numbers

    def censored(self, name: str) -> tuple[NDArray[np.float64], NDArray[np.int8]]:
        """Return column `name`, with 5 for "<5", and its censoring: -1 for "<", 1 for ">", or 0."""
        numbers, censoring = self.get_raw_numbers(name), self.get_column(name).parsed.censoring
        self._reject_rows(name, self.find_dst_transitions(name), _MISSING_TIMEZONE_ERROR)
        return numbers, np.zeros(len(self), np.int8) if censoring is None else self.select_rows(
            censoring
        ).copy()

    def get_raw_numbers(self, name: str) -> NDArray[np.float64]:
        """Return column `name` as numbers, ignoring censoring and daylight saving transitions."""
        column = self.get_column(name)
        values = self.select_rows(column.parsed.values)
        if column.parsed.is_invalid is not None:
            self._reject_rows(name, self.select_rows(column.parsed.is_invalid))
        if values.dtype.kind == "c":
            self._reject_rows(name, np.ones(len(self), bool), _COMPLEX_VALUE_ERROR)
        if values.dtype.kind == "M":
            valid_times = values[~np.isnat(values)]
            return (values - (valid_times[0] if len(valid_times) else values)) / np.timedelta64(
                1, "s"
            )
        if values.dtype.kind == "m":
            seconds = values / np.timedelta64(1, "s")
            return unwrap_clock_times(seconds) if column.has_dates() else seconds
        return values.real.astype(np.float64)

    def find_dst_transitions(self, name: str) -> NDArray[np.bool_]:
        """Return a mask of rows where naive dates in `name` seem to cross a DST transition."""
        parsed_column = self.get_column(name).parsed
        if not parsed_column.is_timezone_naive:
            return np.zeros(len(self), bool)
        return find_dst_transitions(self.select_rows(parsed_column.values))

    def drop_rows(self, rows: NDArray[np.bool_]) -> Table:
        """Return the table without the rows in the mask `rows`."""
        return self.take_rows(~rows) if rows.any() else self

    def take_rows(self, rows: slice | NDArray[Any]) -> Table:
        """Return the table of the rows that a slice, a mask or an index array selects."""
        return replace(self, selection=self.stored_rows[rows])

    def unit(self, name: str) -> str | None:
        """Return the unit from a units row or a name like "Time (s)". For dates, add the epoch."""
        column = self.columns[self.get_column_index(name)]
        if column.has_times():
            return self._format_time_unit(column)
        unit_match = _UNIT_IN_NAME.search(column.name)
        return column.unit or (unit_match[1] or unit_match[2] if unit_match else None)

    def get_original_name(self, name: str) -> str:
        """Return the name that column `name` had before `columns=` renamed it."""
        return self.columns[self.get_column_index(name)].name

    def locate_row(self, row: int | np.integer) -> str:
        """Return the source location of the zero-based `row`, such as "line 17 of run.csv"."""
        stored_index = row if self.selection is None else int(self.selection[row])
        line_number = stored_index if self.lines is None else self.lines[stored_index]
        return f"{self.line_label} {line_number} of {self.source}"

    def to_frame(self) -> pd.DataFrame:
        """Return a DataFrame of `numbers` for each column. Non-numeric columns keep their cells."""
        arrays = {
            index: self._get_numbers_or_cells(index)
            for index, column in enumerate(self.columns)
            if column.stored.shape == (self.stored_row_count,)
        }
        return pd.DataFrame(arrays).set_axis([self.names[i] for i in arrays], axis="columns")

    def get_column_index(self, name: str) -> int:
        """Return the zero-based index of column `name`. Raise ValueError if missing or repeated."""
        match_count = self.names.count(name)
        if match_count == 0:
            raise ValueError(
                f"There is no column {name!r} in {self.source}. "
                f"Its columns are {', '.join(map(repr, self.names))}."
            )
        index = self.names.index(name)
        if match_count > 1:
            raise ValueError(
                f"There are {match_count} columns named {name!r} in {self.source}. Rename them, or "
                f"select one by index: columns={{{name!r}: {index}}}."
            )
        return index

    def get_column(self, name: str) -> Column:
        """Return the stored column `name`. Raise ValueError unless it has one value per row."""
        column = self.columns[self.get_column_index(name)]
        if column.stored.shape != (self.stored_row_count,):
            shapes = ", ".join(
                f"{table_column.name!r} {table_column.stored.shape}"
                for table_column in self.columns
            )
            raise ValueError(
                f"Column {column.name!r} of {self.source} has shape {column.stored.shape}. "
                f"Columns must be one-dimensional and of equal length. The shapes are {shapes}."
            )
        return column

    def select_rows(self, stored_array: NDArray[Any]) -> NDArray[Any]:
        """Return this table's rows of `stored_array`, which has an entry for each stored row."""
        return stored_array if self.selection is None else stored_array[self.selection]

    def _reject_rows(
        self, name: str, rows: NDArray[np.bool_], error_message: str | None = None
    ) -> None:
        if rows.any():
            column, row = self.columns[self.get_column_index(name)], int(rows.argmax())
            cell = to_text(self.select_rows(column.stored)[row])
            error_message = error_message or describe_cell_error(cell, column.parsed)
            raise ValueError(
                f"Column {column.name!r} has {cell!r} in {self.locate_row(row)}, {error_message}"
            )

    def _get_numbers_or_cells(self, index: int) -> NDArray[Any]:
        column = self.columns[index]
        try:
            return replace(self, names=(column.name,), columns=(column,)).numbers(column.name)
        except ValueError:
            return self.select_rows(column.stored)

    def _format_time_unit(self, column: Column) -> str:
        times = self.select_rows(column.parsed.values)
        valid_indices = np.flatnonzero(~np.isnat(times))
        if times.dtype.kind == "m" or not len(valid_indices):
            return "s"
        # The date order is ambiguous, so use the file's text.
        if len(column.parsed.date_orders) > 1:
            return f"s since {to_text(self.select_rows(column.stored)[valid_indices[0]])}"
        return f"s since {pd.Timestamp(times[valid_indices[0]])}"
