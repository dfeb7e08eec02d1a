"""The fast path for large text files: parsing with pandas, provided that every row is regular."""

from __future__ import annotations

import os
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
lazy import pandas as pd

from gajax.data.cells import MISSING_MARKERS, NAN_MARKERS, is_number
from gajax.data.layout import TableLayout
from gajax.data.rows import find_statistic_label

_TAIL_BYTES = 256


class Dialect(NamedTuple):
    encoding: str
    separator: str
    decimal: str


def read_regular_file(
    file: Path, dialect: Dialect, layout: TableLayout, sample_rows: list[list[str]]
) -> list[NDArray[Any]] | None:
    """Return an array per field with an entry per line, or None if any line is irregular."""
    if "16" not in dialect.encoding and _has_nul(file):  # pandas truncates a cell at a NUL.
        return None
    numeric_fields = [
        i
        for i in layout.value_fields
        if any(is_number(cells[i]) for cells in sample_rows if i < len(cells))
    ]
    # With type inference, pandas gives one column's chunks different dtypes, and warns.
    dtypes = {i: float if i in numeric_fields else object for i in range(len(layout.names))}
    frame = _read_frame(file, dialect, layout.first_line, dtypes)
    if frame is None or not layout.field_count <= frame.shape[1] <= len(layout.names):
        return None
    row_count = len(frame) - _count_trailing_blank_rows(file, frame)
    arrays = [np.asarray(column)[:row_count] for _, column in frame.items()]
    numeric_arrays = [arrays[i] for i in numeric_fields]
    if not row_count or not numeric_arrays:
        return None
    if _has_comments(arrays[0]) or find_statistic_label([array[-1] for array in arrays]):
        return None
    # pandas pads a blank or short line with NaN, so a NaN in the last column may indicate one.
    if np.isnan(numeric_arrays[-1]).any():
        has_blank_row = np.logical_and.reduce([np.isnan(array) for array in numeric_arrays]).any()
        if has_blank_row or not _has_every_separator(file, dialect, layout, row_count=row_count):
            return None
    return arrays + [np.full(row_count, np.nan)] * (len(layout.names) - len(arrays))


def _has_nul(file: Path) -> bool:
    with file.open("rb") as stream:
        return any(b"\0" in block for block in iter(partial(stream.read, 1 << 18), b""))


def _read_frame(file: Path, dialect: Dialect, first_line: int, dtypes: Any) -> pd.DataFrame | None:
    try:
        return pd.read_csv(
            file,
            sep=r"\s+" if dialect.separator == " " else dialect.separator,
            decimal=dialect.decimal,
            encoding=dialect.encoding,
            header=None,
            skiprows=first_line - 1,
            skip_blank_lines=False,
            skipinitialspace=True,
            keep_default_na=False,
            na_values=sorted(MISSING_MARKERS | NAN_MARKERS),
            dtype=dtypes,
        )
    except ValueError:
        return None


def _count_trailing_blank_rows(file: Path, frame: pd.DataFrame) -> int:
    """Count blank lines at the end of `file`. In `frame` they resemble all-NaN samples."""
    with file.open("rb") as stream:
        stream.seek(-_TAIL_BYTES, os.SEEK_END)
        lines = stream.read().replace(b"\0", b"").splitlines()[:0:-1]
    blank_row_count = 0
    for line in lines[: len(frame)]:
        if line.strip(b" \t,;|") or not frame.iloc[-1 - blank_row_count].isna().all():
            break
        blank_row_count += 1
    return blank_row_count


def _has_comments(first_field: NDArray[Any]) -> bool:
    is_text = first_field.dtype.kind == "O"
    return is_text and bool(np.isin(first_field.astype("U1"), ["#", "%", "/"]).any())


def _has_every_separator(file: Path, dialect: Dialect, layout: TableLayout, row_count: int) -> bool:
    if dialect.separator == " ":  # Padding makes spaces uncountable.
        return False
    body = file.read_bytes().split(b"\n", layout.first_line - 1)[-1]
    return body.count(dialect.separator.encode()) == row_count * (len(layout.names) - 1)
