"""Tables from data that is already in memory: dicts of arrays and DataFrames."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
lazy import pandas as pd

from gajax.data.column import Column, TextFormat
from gajax.data.table import Table


def from_mapping(arrays: Mapping[Any, Any], source: str, notes: tuple[str, ...] = ()) -> Table:
    """Return a table of `arrays`. Real scalars become constants, and other values columns."""
    return _from_items(arrays.items(), source, notes)


def from_frame(frame: pd.DataFrame, source: str) -> Table:
    """Return a table of `frame`. Its index is appended last, so no column's position changes."""
    items: list[tuple[Any, Any]] = list(frame.items())
    index = frame.index
    for level, name in enumerate(index.names):
        if name is None and index.dtype.kind in "mM":
            name = "t"
        if name is not None and name not in frame.columns:
            items.append((name, index.get_level_values(level)))
    return _from_items(items, source, ())


def get_modal_length(columns: Sequence[Column]) -> int:
    """Return the most common length in `columns`, which ignores an unused column's length."""
    lengths = [len(column.stored) for column in columns if column.stored.ndim]
    return max(set(lengths), key=lambda length: (lengths.count(length), length), default=0)


def _from_items(items: Iterable[tuple[Any, Any]], source: str, notes: tuple[str, ...]) -> Table:
    columns, constants = [], {}
    for key, values in items:
        name, array = str(key).strip(), _to_array(values)
        if array.ndim == 0 and array.dtype.kind in "biuf":
            constants[name] = float(array)
        else:
            is_vector = array.ndim > 1 and array.size in array.shape
            text_format = TextFormat(timezone="UTC" if _has_timezone(values) else None)
            columns.append(
                Column(name, array.reshape(-1) if is_vector else array, None, text_format)
            )
    return Table(
        source=source,
        names=tuple([column.name for column in columns]),
        columns=tuple(columns),
        constants=constants,
        stored_row_count=get_modal_length(columns),
        layout_notes=notes,
    )


def _has_timezone(values: Any) -> bool:
    return bool(getattr(getattr(values, "dtype", None), "tz", None))


def _to_array(values: Any) -> NDArray[Any]:
    if type(values) is np.ndarray:
        return values
    if isinstance(values, np.ma.MaskedArray):
        return np.array(values.tolist(), object)  # Masked entries become None.
    if _has_timezone(values):  # Dates with a zone become UTC.
        return np.asarray(values.array.tz_convert(None))
    try:
        return np.asarray(values.to_numpy() if hasattr(values, "to_numpy") else values)
    except ValueError:  # Rows of unequal length: an error only if the column is used.
        return np.fromiter(values, object)
