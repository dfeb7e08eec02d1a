"""Conversion of `fit_each`'s `data` to a `Collection`: arrays, tables, files, or xarray."""

import os
import sys
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from gajax.data import Table, drop_empty_rows, infer_sample_interval, load_experiments, read
from gajax.data.collection import CENSORING_PREFIX, Collection
from gajax.data.coordinates import read_coordinates
from gajax.data.files import read_arrays
from gajax.equations.syntax import parse_equation
from gajax.objective import Setup
from gajax.objective.row_selection import select_simulated_rows
from gajax.records import Floats

HEADER = "header"  # In `wide`, it selects the numeric headers of the other columns.


class DataRequirements(NamedTuple):
    """The columns that a model reads from its data, and how it interprets the rows."""

    names: Sequence[str]
    outputs: Sequence[str] = ()
    counts_rows: bool = False  # Whether each row is one time step.
    uses_time: bool = True  # With `counts_rows`, whether the model also reads the time column.
    select_rows: Callable[[Table], Table] = lambda table: table  # `select_simulated_rows`


# Takes the names of the columns and of the constants.
RequirementsFunction = Callable[[Sequence[str], Sequence[str]], DataRequirements]


def read_collection(setup: Setup, data: Any, wide: Any, along: Any) -> tuple[Setup, Collection]:
    """Read `data`. Return `setup` without the options that reading applied, and the data sets."""
    weights, weight_arrays = _extract_weight_arrays(setup.weights)

    def get_requirements(names: Sequence[str], constants: Sequence[str]) -> DataRequirements:
        system, _ = setup.bind_model(
            [name for name in names if name not in weight_arrays], constants
        )
        has_implicit_time = bool(setup.dt) and "t" not in names
        used_names = [
            name
            for name in (*system.inputs, *system.outputs)
            if name != "t" or not has_implicit_time
        ]
        weight_values = weights.values() if isinstance(weights, Mapping) else [weights]
        used_names += [
            name for name in weight_values if isinstance(name, str) and weights != "balanced"
        ]
        counts_rows = system.is_discrete_time or has_implicit_time
        select_rows = partial(select_simulated_rows, system, setup)
        uses_time = "t" in system.inputs
        return DataRequirements(
            [*dict.fromkeys(used_names)], system.outputs, counts_rows, uses_time, select_rows
        )

    xarray, by, columns, rows = sys.modules.get("xarray"), setup.by, setup.columns, setup.rows
    is_xarray = xarray is not None and isinstance(data, xarray.DataArray | xarray.Dataset)
    if along is not None and not is_xarray:
        raise ValueError(
            "along= applies only to xarray data. For arrays, store the samples on the last axis."
        )
    if is_xarray and (by is not None or wide is not None):
        raise ValueError("by= and wide= apply only to a table. Remove them, or specify along=.")
    if setup.long is not None and (is_xarray or wide is not None):
        raise ValueError(
            "long= applies only to tables with one row per measurement, not to xarray data or "
            "wide=."
        )
    if isinstance(data, str | os.PathLike):
        is_table = by is not None or wide is not None or setup.long is not None
        data = read(data) if is_table else read_arrays(data) or read(data)
    is_split = by is not None or isinstance(columns, list | tuple) or isinstance(data, list | tuple)
    if is_xarray:
        collection = from_xarray(
            _to_xarray_dataset(data, setup), along, columns, rows, get_requirements, weight_arrays
        )
    elif wide is not None:
        collection = from_wide(data, wide, by, columns, rows, get_requirements, weight_arrays)
    elif not (is_split or setup.long) and (arrays := extract_arrays(data)) is not None:
        collection = from_arrays(
            rename_arrays(arrays, columns) | weight_arrays, get_requirements, rows
        )
    elif weight_arrays:
        raise ValueError("For tables, weights must be the name of a column, not an array.")
    elif is_split:
        collection = from_tables(*read_tables(data, **setup.read_options), get_requirements)
    else:
        load_experiments(data)  # Raises a more specific error if `data` is not a table.
        raise ValueError(
            "The data is one table. Specify the column that identifies its data sets with by=, "
            "or if it has one data set per row, specify wide=. For a single data set, use fit."
        )
    return replace(setup, columns=None, rows=None, by=None, long=None, weights=weights), collection


def _extract_weight_arrays(weights: Any) -> tuple[Any, dict[str, Any]]:
    """Return `weights` with each array replaced by a column name, and the arrays by that name."""
    arrays = {}

    def register_array(value: Any, name: str) -> Any:
        if isinstance(value, str | None) or np.ndim(value) == 0:
            return value
        arrays[name] = _to_array(value)
        return name

    if isinstance(weights, Mapping):
        return {
            output: register_array(output_weights, f"weights of {output}")
            for output, output_weights in weights.items()
        }, arrays
    return register_array(weights, "the weights"), arrays


def _to_xarray_dataset(data: Any, setup: Setup) -> Any:
    """Return `data` as an xarray Dataset. A DataArray becomes the model's output variable."""
    if hasattr(data, "data_vars"):
        return data
    is_renamed = isinstance(setup.columns, Mapping) and data.name in setup.columns.values()
    name = data.name
    if setup.outputs and not is_renamed:
        name = setup.outputs if isinstance(setup.outputs, str) else setup.outputs[0]
    elif isinstance(setup.model, str) and not is_renamed:
        defined_names = {
            line.name for line in parse_equation(setup.model, tuple(map(str, data.coords)))[0]
        }
        if name not in defined_names and len(defined_names) > 1:
            raise ValueError(
                f"The DataArray is ambiguous: it can match any of {sorted(defined_names)}. Select "
                "one with outputs=."
            )
        name = name if name in defined_names else defined_names.pop()
    return data.to_dataset(name=name or "y")


def from_arrays(
    arrays: Mapping[Any, Any], get_requirements: RequirementsFunction, rows: slice | None
) -> Collection:
    """Return the collection of `arrays`, whose last axis is samples and the others data sets."""
    arrays = dict(arrays)
    for name, array in list(arrays.items()):
        if array.dtype.kind == "c":
            arrays = {f"{name}.real": array.real, f"{name}.imag": array.imag} | arrays
    names = [name for name, array in arrays.items() if array.ndim]
    requirements = get_requirements(names, [name for name in arrays if name not in names])
    used_names = requirements.names
    columns = {name: _to_numeric_array(name, arrays) for name in used_names}
    try:
        *shape, sample_count = np.broadcast_shapes(*(column.shape for column in columns.values()))
    except ValueError:
        shapes = ", ".join(f"{name!r} {column.shape}" for name, column in columns.items())
        raise ValueError(
            f"The shapes {shapes} do not broadcast. Store the samples along the last axis, and "
            "pass one scalar per data set as values[..., None]."
        ) from None
    if rows is not None:
        columns = _select_samples(columns, sample_count, rows, requirements)
    axes = ("record",) if len(shape) == 1 else tuple(f"axis {i}" for i in range(len(shape)))
    unused_names = tuple(name for name in names if name not in used_names)
    return Collection(tuple(shape), columns, unused=unused_names, axes=axes)


def _select_samples(
    columns: Mapping[str, Any], sample_count: int, rows: slice, requirements: DataRequirements
) -> dict[str, Any]:
    """Apply `rows=` along the last axis, as `fit` would to each data set."""
    template = {name: np.ones(sample_count) for name in columns}
    if "t" in columns and columns["t"].size and columns["t"].shape[-1] == sample_count:
        template["t"] = np.fmax.reduce(columns["t"].reshape(-1, sample_count))
    table = requirements.select_rows(load_experiments(template, rows=rows)[0])
    indices = rows if table.is_selected is None else table.stored_rows  # A slice copies nothing.
    selected_columns = {
        n: x[..., indices] if x.shape[-1] == sample_count else x for n, x in columns.items()
    }
    if table.is_selected is not None:
        selected_columns |= {
            name: selected_columns[name] * table.numbers(name) for name in requirements.outputs
        }
    return selected_columns


def _to_numeric_array(name: str, arrays: Mapping[str, Any]) -> Any:
    if name not in arrays:
        raise ValueError(
            f"There is no array {name!r} in the data. Available arrays: {list(arrays)}."
        )
    array = arrays[name]
    if array.dtype.kind in "biuf":
        return np.atleast_1d(array)
    # Convert dates, or cells such as None, as `fit` would for each data set.
    rows = array.reshape(-1, array.shape[-1] if array.ndim else 1)
    tables = load_experiments([{name: row} for row in rows])
    return np.reshape([table.numbers(name) for table in tables], array.shape or 1)


def from_tables(
    tables: Sequence[Table | str], labels: Any, axis: str, get_requirements: RequirementsFunction
) -> Collection:
    """Return a collection with a data set per table. A string in `tables` is a read error."""
    valid_tables = [table for table in tables if isinstance(table, Table)]
    if not valid_tables:
        raise ValueError(tables[0])
    # Use the most common set of columns, so that one malformed table cannot turn a column into a
    # parameter.
    counts = Counter((table.names, tuple(table.constants)) for table in valid_tables)
    names, constants = max(counts, key=lambda layout: (counts[layout], len(layout[0]), layout))
    used_names, outputs, counts_rows, uses_time, select_rows = get_requirements(names, constants)

    segments_by_name: dict[str, list[Any]] = {
        name: [] for name in (*used_names, *(CENSORING_PREFIX + y for y in outputs))
    }
    read_errors, lengths = {}, np.zeros(len(tables) + 1, np.int64)
    for index, table in enumerate(tables):
        try:
            if isinstance(table, str):
                raise ValueError(table)
            table = select_rows(table)
            if not counts_rows:
                table = drop_empty_rows(table)
            elif not uses_time:
                infer_sample_interval(
                    [table], used_names
                )  # Raises if the rows are unevenly spaced.
            table_columns = dict(
                pair for name in used_names for pair in _read_column(table, name, name in outputs)
            )
        except ValueError as error:
            read_errors[index] = str(error)
            continue
        lengths[index + 1] = len(table)
        for name, segments in segments_by_name.items():
            segments.append(table_columns[name] if name in table_columns else np.zeros(len(table)))
    if len(read_errors) == len(tables):
        raise ValueError(read_errors[0])
    concatenated_columns = {
        name: np.concatenate([*segments, [0]]) for name, segments in segments_by_name.items()
    }
    return Collection(
        shape=(len(tables),),
        columns={
            name: column
            for name, column in concatenated_columns.items()
            if name in used_names or column.any()
        },
        starts=np.cumsum(lengths),
        unused=tuple(name for name in dict.fromkeys(names) if name not in used_names),
        axes=(axis,),
        labels={axis: np.array(labels, str)} if labels else {},
        read_errors=read_errors,
    )


def _read_column(table: Table, name: str, is_output: bool) -> list[tuple[str, Any]]:
    if name in table.constants and name not in table.names:
        return [(name, np.full(len(table), table.constants[name]))]
    if is_output:
        return list(zip((name, CENSORING_PREFIX + name), table.censored(name), strict=True))
    return [(name, table.numbers(name))]


def read_tables(data: Any, **options: Any) -> tuple[Any, Any, str]:
    """Return the tables in `data`, their labels, and the name of the label axis."""
    by, columns = options["by"], options["columns"]
    paths = data if isinstance(data, list | tuple) and isinstance(columns, Mapping | None) else ()
    if by is not None or not paths or not all(isinstance(p, str | os.PathLike) for p in paths):
        tables = load_experiments(data, **options)
        if by is not None:
            return tables, [table.label for table in tables], by
        is_named = bool(paths) and all(isinstance(item, Table) for item in paths)
        return tables, is_named and [x.source for x in tables], "file" if is_named else "record"
    results: list[Table | str] = []
    for path in paths:
        try:
            results += load_experiments(path, **options)
        except ValueError as error:
            if not os.path.isfile(os.path.expanduser(path)):
                raise
            results.append(str(error))
    return results, [os.fspath(path) for path in paths], "file"


def from_wide(
    data: Any,
    wide: Any,
    by: str | None,
    columns: Any,
    rows: slice | None,
    get_requirements: RequirementsFunction,
    weight_arrays: Any,
) -> Collection:
    """Return the collection of a table with one data set per row.

    The columns that `wide` does not name hold one scalar for each data set.
    """
    if not isinstance(wide, Mapping) or not wide:
        raise ValueError(f'wide must be a dict such as {{"y": "A:H", "x": doses}}, not {wide!r}.')
    tables = load_experiments(data, columns=columns)
    if len(tables) != 1:
        raise ValueError(
            f"wide= requires one table, not {len(tables)}. Concatenate the tables, or fit each "
            "separately."
        )
    table = drop_empty_rows(tables[0])
    sample_columns = {
        name: _resolve_wide_columns(table, specification) for name, specification in wide.items()
    }
    headers = [column_names for column_names in sample_columns.values() if column_names]
    if not headers:
        raise ValueError('wide= specifies no columns. Pass a column range, as in {"y": "A:H"}.')
    read_errors: dict[int, str] = {}
    scalar_names = [
        name
        for name in table.names
        if name != by and not any(name in column_names for column_names in headers)
    ]
    requirements = get_requirements(
        [*wide, *(name for name in scalar_names if name not in wide)], [*table.constants]
    )
    used_names, outputs = requirements.names, requirements.outputs
    arrays = {name: np.asarray(value) for name, value in table.constants.items()} | weight_arrays
    for name in used_names:
        if column_names := sample_columns.get(name, [name] if name in table.names else []):
            cells = [
                _parse_cells(table, column_name, name in outputs, read_errors)
                for column_name in column_names
            ]
            arrays[name], arrays[CENSORING_PREFIX + name] = np.stack(cells, axis=-1)
        elif name in wide:
            arrays[name] = np.asarray(headers[0] if isinstance(wide[name], str) else wide[name])
    if len(read_errors) == len(table) > 0:
        raise ValueError(read_errors[0])
    required_names = [
        *used_names,
        *(CENSORING_PREFIX + y for y in outputs if np.any(arrays.get(CENSORING_PREFIX + y, 0))),
    ]
    labels = (
        {by: np.array(table.select_rows(np.array(table.get_column(by).to_strings())))} if by else {}
    )
    return replace(
        from_arrays(arrays, lambda *_: requirements._replace(names=required_names), rows),
        unused=tuple(name for name in dict.fromkeys(scalar_names) if name not in used_names),
        axes=(by or "record",),
        labels=labels,
        read_errors=read_errors,
    )


def _resolve_wide_columns(table: Table, specification: Any) -> list[str]:
    """Return the column names that an entry of `wide` selects, or [] if it specifies numbers."""
    if not isinstance(specification, str):
        is_named = np.ndim(specification) == 1 and all(
            isinstance(name, str) for name in specification
        )
        return (
            [table.names[table.get_column_index(name)] for name in specification]
            if is_named
            else []
        )
    if specification == HEADER:
        return []
    splits = [
        (specification[:i].strip(), specification[i + 1 :].strip())
        for i, character in enumerate(specification)
        if character == ":"
    ]
    if not splits:
        raise ValueError(f'In wide=, {specification!r} must be "FIRST:LAST", or {HEADER!r}.')
    first_name, last_name = next(
        (split for split in splits if {*split} <= {*table.names, ""}), splits[0]
    )
    positions = (
        table.get_column_index(first_name or table.names[0]),
        table.get_column_index(last_name or table.names[-1]),
    )
    if positions[0] > positions[1]:
        raise ValueError(
            f'In wide=, {first_name!r} comes after {last_name!r}. Swap them to form "FIRST:LAST".'
        )
    return list(table.names[positions[0] : positions[1] + 1])


def _parse_cells(table: Table, name: str, is_output: bool, read_errors: dict[int, str]) -> Floats:
    """Return float[2, rows]: the values and censoring directions of the column `name`.

    A non-numeric cell adds an entry to `read_errors` for its row only.
    """
    parsed_values, stored_rows = np.zeros((2, len(table))), table.stored_rows
    invalid_mask = table.get_column(name).parsed.is_invalid
    is_invalid = (
        np.zeros(len(table), bool) if invalid_mask is None else table.select_rows(invalid_mask)
    )
    for indices in np.flatnonzero(~is_invalid), *np.flatnonzero(is_invalid)[:, None]:
        try:
            pairs = _read_column(replace(table, selection=stored_rows[indices]), name, is_output)
            parsed_values[: len(pairs), indices] = [numbers for _, numbers in pairs]
        except ValueError as error:
            read_errors.update(dict.fromkeys(indices.tolist(), str(error)))
    return parsed_values


def from_xarray(
    data: Any,
    along: Any,
    columns: Any,
    rows: slice | None,
    get_requirements: RequirementsFunction,
    weight_arrays: Any,
) -> Collection:
    """Return the collection of an xarray Dataset, whose samples run over the dimensions `along`.

    By default those are the dimensions that the model names, or else the last.
    """
    if weight_arrays:
        raise ValueError("For xarray data, weights must be the name of a variable, not an array.")
    variables = rename_arrays({str(name): data[name].variable for name in data.variables}, columns)
    names = [name for name, variable in variables.items() if variable.ndim]
    requirements = get_requirements(names, [name for name in variables if name not in names])
    used_names, outputs = requirements.names, requirements.outputs
    if missing_names := [name for name in used_names if name not in variables]:
        raise ValueError(
            f"There is no {missing_names[0]!r} in the data. Available variables: {list(variables)}."
        )
    dims = list(
        dict.fromkeys(dim for name in (*outputs, *used_names) for dim in variables[name].dims)
    )
    if along is None:
        inputs = [variables[name] for name in used_names if name not in outputs]
        along = {variable.dims[0] for variable in inputs if variable.ndim == 1} or dims[-1:]
    along = {along} if isinstance(along, str) else set(along)
    if not along or not along <= set(dims):
        raise ValueError(f"along must be a subset of the dimensions {dims}, not {sorted(along)}.")
    sample_sizes = {dim: data.sizes[dim] for dim in dims if dim in along}
    axes = [dim for dim in dims if dim not in along]
    arrays = {}
    for name in used_names:
        batch_sizes = {dim: variables[name].sizes.get(dim, 1) for dim in axes}
        arrays[name] = (
            variables[name]
            .set_dims(batch_sizes | sample_sizes)
            .values.reshape(*batch_sizes.values(), -1)
        )
    return replace(
        from_arrays(arrays, lambda *_: requirements, rows),
        axes=tuple(map(str, axes)),
        labels={str(dim): data[dim].values for dim in axes if dim in data.coords},
        is_xarray=True,
        coordinates=read_coordinates(data, axes),
    )


def rename_arrays(arrays: Mapping[str, Any], columns: Any) -> dict[str, Any]:
    """Return `arrays` with the names that the mapping `columns` assigns."""
    if not isinstance(columns, Mapping | None):
        raise ValueError(f'columns must be a dict such as {{"t": "time"}}, not {columns!r}.')
    if missing_names := [
        old_name for old_name in (columns or {}).values() if old_name not in arrays
    ]:
        raise ValueError(
            f"There is no array {missing_names[0]!r} in the data. Available arrays: {list(arrays)}."
        )
    unchanged_arrays = {
        name: array for name, array in arrays.items() if name not in (columns or {}).values()
    }
    return unchanged_arrays | {
        new_name: arrays[old_name] for new_name, old_name in (columns or {}).items()
    }


def extract_arrays(data: Any) -> Mapping[str, Any] | None:
    """Return the arrays of a dict, or of a table with multidimensional columns; otherwise None."""
    if isinstance(data, Table):
        if all(column.stored.ndim < 2 for column in data.columns):
            return None
        arrays = {
            name: column.stored for name, column in zip(data.names, data.columns, strict=True)
        }
        data = {**data.constants, **arrays}
    if not isinstance(data, Mapping):
        return None
    return {str(name).strip(): _to_array(values) for name, values in data.items()}


def _to_array(values: Any) -> Any:
    """Return `values` as an array. Lists of unequal length are padded with NaN."""
    try:
        return np.asanyarray(values)
    except ValueError:
        padded_values = np.full((len(values), max(map(np.size, values))), np.nan)
        for row, row_values in zip(padded_values, values, strict=True):
            row[: np.size(row_values)] = row_values
        return padded_values
