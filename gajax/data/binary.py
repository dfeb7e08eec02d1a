"""Readers for the formats that are not text: xlsx, MAT, npz and WAV."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from datetime import datetime, timedelta
from io import BytesIO
from pathlib import Path
from typing import Any, BinaryIO
lazy from zipfile import ZipFile

import numpy as np
lazy import openpyxl
lazy from scipy.io import loadmat, wavfile

from gajax.data.arrays import from_mapping
from gajax.data.column import TextFormat, to_text
from gajax.data.layout import ReadOptions, Row, find_layout
from gajax.data.rows import create_table
from gajax.data.table import Table

_STRICT_NAMESPACE = re.compile(rb"http://purl\.oclc\.org/ooxml/(\w+)/")
_TRANSITIONAL = rb"http://schemas.openxmlformats.org/\1/2006/"
_SECONDS_PER_DAY = 86_400
_MAX_DURATION_DAYS = 3_653  # A larger number that is shown as a time has a hidden date.


@contextmanager
def _open_binary(file: Path, format_name: str, suggestion: str) -> Iterator[Any]:
    with file.open("rb") as stream:
        try:
            yield stream
        except Exception as error:  # On a corrupt file, the parsers raise nearly any type.
            raise ValueError(
                f"Cannot read {file.name} as {format_name} ({error}). {suggestion}"
            ) from error


def read_xlsx(file: Path, options: ReadOptions) -> Table:
    with _open_binary(file, "an xlsx workbook", "Save it again as xlsx or CSV.") as stream:
        values = _load_sheets(_convert_strict_workbook(stream))
        sheets = {title: _to_rows(cells, options.decimal) for title, cells in values.items()}
    title = _choose_sheet(sheets, options.sheet, file.name)
    rows = sheets[title][options.skip :]
    if not _count_data_rows(rows) and any(cell[:1] == "=" for row in rows for cell in row.cells):
        raise ValueError(
            f"The formulas in {file.name} have no saved values. Open the workbook in a "
            "spreadsheet, and save it again."
        )
    layout = find_layout(rows, options, file.name)
    text_format = TextFormat(options.decimal, ".", options.date_order, options.timezone)
    return create_table(rows, layout, text_format, file.name, (f"sheet: {title!r}",), "row")


def _convert_strict_workbook(stream: BinaryIO) -> BinaryIO:
    """Return a Strict Open XML workbook with the transitional namespaces that openpyxl reads."""
    with ZipFile(stream) as source:
        if b"//purl.oclc.org/ooxml/" not in source.read("_rels/.rels"):
            return stream
        with ZipFile(converted_workbook := BytesIO(), "w") as target:
            for name in source.namelist():
                target.writestr(name, _STRICT_NAMESPACE.sub(_TRANSITIONAL, source.read(name)))
    return converted_workbook


def _load_sheets(stream: Any) -> dict[str, list[list[Any]]]:
    """Return each sheet's values. A formula gives its cached value, or its text if it has none."""

    def load_cells(data_only: bool) -> dict[str, list[Any]]:
        workbook = openpyxl.load_workbook(stream, read_only=True, data_only=data_only)
        workbook._date_formats.clear()  # openpyxl's conversion rounds times to a millisecond.
        for sheet in workbook.worksheets:
            sheet.reset_dimensions()  # Some programs store a wrong size, which would truncate data.
        return {sheet.title: list(sheet.rows) for sheet in workbook.worksheets}

    def get_cell_value(formula_cell: Any, cached_cell: Any) -> Any:
        is_uncached = formula_cell.data_type == "f" and (
            cached_cell.value,
            cached_cell.data_type,
        ) == (None, "n")
        if is_uncached:
            return getattr(formula_cell.value, "text", formula_cell.value)
        is_time = (
            cached_cell.data_type == "n" and cached_cell.value is not None and cached_cell.is_date
        )
        return _convert_serial_time(cached_cell) if is_time else cached_cell.value

    sheets = load_cells(data_only=False)
    has_formulas = any(c.data_type == "f" for rows in sheets.values() for row in rows for c in row)
    cached_sheets = load_cells(data_only=True) if has_formulas else sheets
    return {
        title: [
            list(map(get_cell_value, *pair, strict=False))
            for pair in zip(rows, cached_sheets[title], strict=True)
        ]
        for title, rows in sheets.items()
    }


def _convert_serial_time(cell: Any) -> float | str | datetime:
    """Return a cell that counts days as seconds, clock text or a date, as its format says."""
    days, number_format = cell.value, re.sub(r'".*?"|\[\$.*?\]', "", cell.number_format)
    shows_date = bool(re.search("[dy]", number_format, re.IGNORECASE))
    if days < 0 or openpyxl.styles.numbers.is_timedelta_format(number_format):
        return round(days * _SECONDS_PER_DAY, 9)
    if days < (1 if shows_date else _MAX_DURATION_DAYS):
        minutes, nanoseconds = divmod(round(days * _SECONDS_PER_DAY * 1e9), 60 * 10**9)
        seconds = f"{nanoseconds / 1e9:012.9f}".rstrip("0").rstrip(".")
        return f"{minutes // 60:02}:{minutes % 60:02}:{seconds}"
    # With the 15 digits that spreadsheets keep, a date is exact to 5 microseconds.
    time_of_day = timedelta(seconds=round(days % 1 * _SECONDS_PER_DAY, 5))
    return openpyxl.utils.datetime.from_excel(int(days), cell.parent.parent.epoch) + time_of_day


def _to_rows(cells: list[list[Any]], decimal: str | None) -> list[Row]:
    rows = [[_format_cell(cell, decimal) for cell in row] for row in cells]
    width = max(map(len, rows), default=0)
    first_column = next((i for i in range(width) if any(row[i : i + 1] > [""] for row in rows)), 0)
    return [
        Row(line, (row + [""] * width)[first_column:width])
        for line, row in enumerate(rows, start=1)
    ]


def _format_cell(cell: object, decimal: str | None) -> str:
    """Return `cell` as text. A float is padded so that it cannot parse as grouped thousands."""
    text = to_text(cell)
    if not isinstance(cell, float):
        return text
    return text.replace(".", decimal or ".") + "0" * (text[-4:-3] == "." and "e" not in text)


def _choose_sheet(sheets: dict[str, list[Row]], sheet: str | int | None, source: str) -> str:
    titles = list(sheets)
    if sheet is None:
        row_counts = {title: _count_data_rows(rows) for title, rows in sheets.items()}
        data_sheets = [title for title in titles if row_counts[title] > 1]
        if len(data_sheets) > 1:
            raise ValueError(
                f"{source} has several sheets with numeric data: "
                f"{', '.join(map(repr, data_sheets))}. Select one with gajax.read(path, "
                f'sheet="{data_sheets[0]}").'
            )
        return max(titles, key=row_counts.__getitem__)
    if isinstance(sheet, int) and 0 <= sheet < len(titles):
        return titles[sheet]
    if sheet not in titles:
        title_list = ", ".join(map(repr, titles))
        raise ValueError(f"{source} has no sheet {sheet!r}. Its sheets are {title_list}.")
    return str(sheet)


def _count_data_rows(rows: list[Row]) -> int:
    return sum(row.has_values for row in rows)


def load_mat(file: Path) -> dict[str, Any]:
    with _open_binary(file, "a MAT file", "In MATLAB, save it with save(name, '-v7').") as stream:
        variables = loadmat(stream, simplify_cells=True)
    return {name: value for name, value in variables.items() if not name.startswith("__")}


def load_npz(file: Path) -> dict[str, Any]:
    suggestion = "Save arrays of numbers with numpy.savez(path, x=x, y=y)."
    with (
        _open_binary(file, "an npz file", suggestion) as stream,
        np.load(stream, allow_pickle=False) as archive,
    ):
        return dict(archive)


def read_mat(file: Path) -> Table:
    return _from_variables(load_mat(file), file)


def read_npz(file: Path) -> Table:
    return _from_variables(load_npz(file), file)


def _from_variables(variables: Mapping[str, Any], file: Path) -> Table:
    arrays = dict(flatten_variables(variables))
    ignored_names = [name for name, array in arrays.items() if array is None]
    notes = tuple(f"ignored {name!r}: not a number, a vector or a matrix" for name in ignored_names)
    return from_mapping({k: v for k, v in arrays.items() if v is not None}, file.name, notes)


def flatten_variables(
    variables: Mapping[str, Any], prefix: str = "", splits_matrices: bool = True
) -> Iterator[tuple[str, Any]]:
    """Yield (name, array) pairs: `s.field` for a struct, and `m.1`, `m.2`, ... for a matrix.

    These names cannot collide with a variable's.
    """
    for name, value in variables.items():
        if isinstance(value, Mapping):
            yield from flatten_variables(value, f"{prefix}{name}.", splits_matrices)
            continue
        if _is_nested(value):
            yield from flatten_variables(_index_elements(value), f"{prefix}{name}.")
            continue
        is_numeric = isinstance(value, np.ndarray | complex | float | int)
        array = np.squeeze(value) if is_numeric else np.empty(0)
        if array.ndim == 0 and array.dtype.kind == "c":
            yield from flatten_variables(
                {"real": array.real, "imag": array.imag}, f"{prefix}{name}."
            )
        elif array.ndim >= 2 and not splits_matrices:
            yield prefix + name, value
        elif array.ndim == 2 and array.size:
            vectors = array.T if len(array) >= len(array.T) else array
            yield from ((f"{prefix}{name}.{i}", v) for i, v in enumerate(vectors, start=1))
        else:
            is_usable = array.size and (array.ndim == 1 or array.dtype.kind in "biuf")
            yield prefix + name, array if is_usable and array.ndim < 2 else None


def _is_nested(value: Any) -> bool:
    """Return whether `value` is a struct array, or a cell array that holds arrays."""
    is_sequence = isinstance(value, list) or (
        isinstance(value, np.ndarray) and value.ndim == 1 and value.dtype == object
    )
    return is_sequence and any(isinstance(x, Mapping) or np.size(x) > 1 for x in value)


def _index_elements(elements: Sequence[Any]) -> dict[str, Any]:
    """Return a column for each scalar field of a struct array, and other elements by number."""
    if not all(isinstance(element, Mapping) for element in elements):
        return {str(number): element for number, element in enumerate(elements, start=1)}
    variables: dict[str, Any] = {}
    for field in elements[0]:
        values = [element[field] for element in elements]
        if any(isinstance(x, list | Mapping) or np.size(x) > 1 for x in values):
            variables |= {f"{number}.{field}": x for number, x in enumerate(values, start=1)}
        else:  # An empty field is a missing value.
            variables[field] = np.array([x if np.size(x) else None for x in values], object)
    return variables


def read_wav(file: Path) -> Table:
    with _open_binary(file, "a WAV file", "Export it again, as uncompressed PCM.") as stream:
        header, file_size = stream.peek(8)[:8], file.stat().st_size
        declared_size = 8 + int.from_bytes(header[4:], "little" if header[:4] == b"RIFF" else "big")
        # A program that writes to a pipe cannot know the size, and declares the maximum.
        if header[:4] in (b"RIFF", b"RIFX") and file_size + 8 < declared_size < 0x7FFF0000:
            raise ValueError(f"it is truncated, at {file_size:,} of its {declared_size:,} bytes")
        sample_rate, samples = wavfile.read(stream)
    signal = samples.astype(np.float64)
    if samples.dtype.kind in "iu":
        full_scale = 2.0 ** (8 * samples.dtype.itemsize - 1)
        signal = signal / full_scale - (samples.dtype.kind == "u")  # Unsigned silence is mid-range.
    channels = (
        {"y": signal} if signal.ndim == 1 else {f"y{i}": y for i, y in enumerate(signal.T, 1)}
    )
    arrays = {"t": np.arange(len(signal)) / sample_rate} | channels
    table = from_mapping(arrays, file.name, (f"sample rate: {sample_rate} Hz",))
    return replace(table, columns=(replace(table.columns[0], unit="s"), *table.columns[1:]))
