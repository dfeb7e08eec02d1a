"""`read`: option validation, and dispatch to the reader for a file's format."""

import os
from pathlib import Path
from typing import Any
from zoneinfo import ZoneInfo

from gajax.data.binary import (
    flatten_variables,
    load_mat,
    load_npz,
    read_mat,
    read_npz,
    read_wav,
    read_xlsx,
)
from gajax.data.dates import DATE_ORDERS
from gajax.data.layout import ReadOptions
from gajax.data.table import Table
from gajax.data.text import read_text

_ARRAY_READERS = {".mat": read_mat, ".npz": read_npz, ".wav": read_wav}
_VARIABLE_LOADERS = {".mat": load_mat, ".npz": load_npz}
_UNSUPPORTED_SUFFIXES = {
    ".xls",
    ".xlsb",
    ".ods",
    ".parquet",
    ".h5",
    ".hdf5",
    ".npy",
    ".json",
    ".zip",
    ".gz",
}


def read(
    path: str | os.PathLike[str],
    *,
    separator: str | None = None,
    decimal: str | None = None,
    header: bool | None = None,
    skip: int = 0,
    date_order: str | None = None,
    encoding: str | None = None,
    sheet: str | int | None = None,
    table: int | None = None,
    timezone: str | None = None,
) -> Table:
    """Read a CSV, TSV, space-separated, xlsx, MAT, npz or WAV file.

    The layout is inferred from the file and reported in `Table.notes`. The options are for files
    whose layout is ambiguous, and an error then names the one to use.

    Args:
        path: The file. Any extension other than .xlsx, .xlsm, .mat, .npz and .wav means text.
        separator: The character between fields; " " means any run of spaces and tabs.
        decimal: "." or ",". The other mark then groups thousands.
        header: True if the first row after `skip` holds the names; False if no row does, which
            gives the names c1, c2, ...
        skip: The number of lines to ignore at the top.
        date_order: "dmy", "mdy" or "ymd", for dates like 01/02/03.
        encoding: The text encoding, if not UTF-8, UTF-16 with a byte-order mark or Windows-1252.
        sheet: A workbook sheet's name or zero-based index.
        table: The zero-based index of a table, in a file or sheet that holds several.
        timezone: The time zone of dates that specify none, such as "Europe/Berlin".
    """
    options = ReadOptions(
        separator, decimal, header, skip, date_order, encoding, sheet, table, timezone
    )
    _validate_options(options)
    if not isinstance(path, str | os.PathLike):
        raise ValueError(f"gajax.read requires the path of a file, not a {type(path).__name__}.")
    file = Path(os.path.expanduser(path))
    try:
        return _read_by_suffix(file, options)
    except FileNotFoundError:
        raise ValueError(
            f"There is no file {str(file)!r}. Check the name; the current directory is "
            f"{Path.cwd()}."
        ) from None
    except OSError as error:
        raise ValueError(
            f"Cannot open {str(file)!r}: {error.strerror or error}. Specify a readable file."
        ) from error


def read_arrays(path: str | os.PathLike[str]) -> dict[str, Any] | None:
    """Return the arrays of a MAT or npz file with their shapes, or None if none has two axes."""
    file = Path(os.path.expanduser(path))
    if not (load := _VARIABLE_LOADERS.get(file.suffix.lower())) or not file.is_file():
        return None
    variables = flatten_variables(load(file), splits_matrices=False)
    arrays = {name: array for name, array in variables if array is not None}
    return arrays if any(array.ndim > 1 for array in arrays.values()) else None


def _read_by_suffix(file: Path, options: ReadOptions) -> Table:
    suffix = file.suffix.lower()
    if suffix in _UNSUPPORTED_SUFFIXES:
        raise ValueError(
            f"Cannot read {suffix} files such as {file.name}. Save it as CSV, xlsx, MAT or npz, "
            "or load it with pandas and pass the DataFrame."
        )
    if suffix in _ARRAY_READERS:
        _reject_options(file, options, *ReadOptions._fields)
        return _ARRAY_READERS[suffix](file)
    if suffix in (".xlsx", ".xlsm"):
        _reject_options(file, options, "separator", "encoding")
        return read_xlsx(file, options)
    _reject_options(file, options, "sheet")
    return read_text(file, options)


def _reject_options(file: Path, options: ReadOptions, *names: str) -> None:
    for name in names:
        if getattr(options, name) != getattr(ReadOptions(), name):
            raise ValueError(
                f"{name}= does not apply to the file format of {file.name}. Remove the option."
            )


def _validate_options(options: ReadOptions) -> None:
    separator, decimal, header, skip, date_order, _, _, table, timezone = options
    is_character = isinstance(separator, str) and len(separator) == 1 and separator not in '"\r\n'
    rules = {
        "separator": (separator is None or is_character, 'one character, such as ";" or " "'),
        "decimal": (decimal in (None, ".", ","), '"." or ","'),
        "header": (header is None or isinstance(header, bool), "True or False (see also skip=)"),
        "skip": (isinstance(skip, int) and skip >= 0, "a number of lines, 0 or more"),
        "date_order": (date_order in (None, *DATE_ORDERS), '"dmy", "mdy" or "ymd"'),
        "table": (table is None or (isinstance(table, int) and table >= 0), "a zero-based index"),
        "timezone": (
            timezone is None or _is_timezone(timezone),
            'a time zone name such as "Europe/Berlin" or "UTC"',
        ),
    }
    for name, (is_valid, expected) in rules.items():
        if not is_valid:
            raise ValueError(f"{name}={getattr(options, name)!r} must be {expected}.")


def _is_timezone(name: str) -> bool:
    try:
        return name == "UTC" or bool(ZoneInfo(name))
    except KeyError, OSError, TypeError, ValueError:
        return False
