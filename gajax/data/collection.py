"""A collection of many data sets with the same columns."""

import hashlib
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from gajax.data.coordinates import Coordinate
from gajax.data.experiments import load_experiments
from gajax.data.table import Table
from gajax.records import Floats

CENSORING_PREFIX = "side of "  # Prefix of the column that marks an output's censored values (<5).


@dataclass(frozen=True, eq=False)
class Collection:
    """The columns that a model reads, for every data set. The input arrays are not converted.

    Attributes:
        shape: The arrangement of the data sets, such as the shape of an image.
        columns: Arrays that broadcast to [*shape, samples]; or, with `starts`, the concatenated
            samples of all data sets.
        starts: int[data sets + 1]: the offset of each data set.
        unused: The names of the other columns.
        axes: The name of each axis of `shape`.
        labels: The label of each index, for the axes that have labels.
        read_errors: The error message of each data set that could not be read, by index.
    """

    shape: tuple[int, ...]
    columns: Mapping[str, Any]
    starts: Any = None
    unused: tuple[str, ...] = ()
    axes: tuple[str, ...] = ()
    labels: Mapping[str, Any] = field(default_factory=dict)
    read_errors: Mapping[int, str] = field(default_factory=dict)
    is_xarray: bool = False
    coordinates: Mapping[str, Coordinate] = field(default_factory=dict)  # Those of xarray data.

    def __len__(self) -> int:
        return math.prod(self.shape)

    @property
    def lengths(self) -> Any:
        """The row count of each data set."""
        if self.starts is not None:
            return np.diff(self.starts)
        shape = np.broadcast_shapes(*(column.shape[-1:] for column in self.columns.values()))
        return np.broadcast_to(shape, len(self))

    def gather_column(self, name: str, indices: Any, row_count: int) -> Floats:
        """Return column `name` as float[row_count, indices], with NaN where a sample is absent."""
        column, row_indices = self.columns[name], np.arange(row_count)[:, None]
        if self.starts is not None:
            offsets = self.starts[indices] + row_indices
            return np.where(
                offsets < self.starts[indices + 1], column.take(offsets, mode="clip"), np.nan
            )
        column = column.reshape((1,) * (len(self.shape) + 1 - column.ndim) + column.shape)
        axis_indices = np.unravel_index(indices, self.shape) if self.shape else ()
        selected_values = column[
            tuple(i if n > 1 else 0 for i, n in zip(axis_indices, column.shape, strict=False))
        ]
        numbers = np.ma.filled(selected_values.astype(np.float64, copy=False), np.nan)
        return np.broadcast_to(np.atleast_2d(numbers).T, (row_count, len(indices)))

    def get_table(self, index: int) -> Table:
        """Return the data set at `index` as the table that `fit` would read."""
        if index in self.read_errors:
            raise ValueError(self.read_errors[index])
        row_count = int(self.lengths[index])
        numbers = {
            name: self.gather_column(name, np.array([index]), row_count)[:, 0]
            for name in self.columns
        }
        censoring = {name: numbers.pop(CENSORING_PREFIX + name, None) for name in list(numbers)}
        (table,) = load_experiments(
            numbers | dict.fromkeys(self.unused, np.full(row_count, np.nan))
        )
        columns = (
            column
            if (column_censoring := censoring.get(column.name)) is None
            else replace(column, censoring=column_censoring.astype("i1"))
            for column in table.columns
        )
        return replace(table, source=f"data set {self.get_label(index)}", columns=tuple(columns))

    def get_label(self, index: int) -> str:
        """Return the axis labels of the data set at `index`, or else its indices."""
        axis_indices = (
            zip(self.axes, np.unravel_index(index, self.shape), strict=True) if self.shape else ()
        )
        labels = (self.labels[axis][i] if axis in self.labels else i for axis, i in axis_indices)
        return ", ".join(map(str, labels)) or "0"

    def compute_checksum(self) -> str:
        """Return the SHA-256 of the values, which are read in chunks."""
        digest = hashlib.sha256(repr(self.shape).encode())
        for name, column in sorted({**self.columns, "": self.lengths}.items()):
            digest.update(repr((name, column.shape)).encode())
            for chunk in iterate_chunks(column):
                digest.update(chunk.tobytes())
        return digest.hexdigest()


def iterate_chunks(column: Any) -> Iterator[Floats]:
    """Yield the values of `column` in order, as float64 chunks of bounded size."""
    if column.size <= 2**20 or len(column) == 1 == column.ndim:
        yield np.ascontiguousarray(np.ma.filled(column.astype(np.float64), np.nan))
        return
    chunk_length = 2**20 * len(column) // column.size
    for start in range(0, len(column), chunk_length or 1):
        yield from iterate_chunks(
            column[start : start + chunk_length] if chunk_length else column[start]
        )
