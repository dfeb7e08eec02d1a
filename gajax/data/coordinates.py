"""The coordinates of xarray data as NumPy arrays, so that results can keep and serialize them."""

from collections.abc import Hashable, Mapping, Sequence
from importlib import import_module
from typing import Any, NamedTuple

import numpy as np
lazy import pandas as pd


class Coordinate(NamedTuple):
    """One coordinate variable."""

    values: Any  # Times with a zone are in UTC.
    dimensions: tuple[str, ...]
    timezone: str | None
    is_level: bool  # Whether it is a level of its dimension's MultiIndex.


def read_coordinates(data: Any, dimensions: Sequence[Hashable]) -> dict[str, Coordinate]:
    """Return the coordinates of `data` that vary along none but these dimensions."""
    coordinates = {}
    for name, variable in data.coords.items():
        is_multi_index = isinstance(data.indexes.get(name), pd.MultiIndex)
        if not set(variable.dims) <= set(dimensions) or (is_multi_index and name in dimensions):
            continue
        if (timezone := getattr(variable.dtype, "tz", None)) is None:
            values = variable.values
        else:
            times = pd.to_datetime(np.ravel(variable.data), utc=True).tz_localize(None)
            values, timezone = times.to_numpy().reshape(variable.shape), str(timezone)
        names = tuple(map(str, variable.dims))
        coordinates[str(name)] = Coordinate(values, names, timezone, is_multi_index)
    return coordinates


def create_data_array(
    array: Any,
    name: str,
    dimensions: Sequence[str],
    labels: Mapping[str, Any],
    coordinates: Mapping[str, Coordinate],
) -> Any:
    """Return `array` as an `xarray.DataArray`. `labels` serve if there are no `coordinates`."""
    variables: dict[str, Any] = {} if coordinates else dict(labels)
    coordinate_labels: dict[str, list[str]] = {}
    for key, (values, names, timezone, is_level) in coordinates.items():
        if timezone is not None and len(names) == 1:
            values = pd.DatetimeIndex(values, tz="UTC").tz_convert(timezone)
        variables[key] = names, values
        if is_level:
            coordinate_labels.setdefault(names[0], []).append(key)
    return (
        import_module("xarray")
        .DataArray(array, variables, dimensions, name)
        .set_index(coordinate_labels)
    )
