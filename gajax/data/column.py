"""A stored column, and its lazy conversion to numbers."""

import re
from dataclasses import dataclass, replace
from datetime import timedelta
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gajax.data.cells import (
    COMPLEX,
    DATE,
    has_thousands_separator,
    infer_decimal_mark,
    is_missing_cell,
    is_value,
    parse_number,
    split_limit,
)
from gajax.data.dates import DATE_ORDERS, has_timezone, parse_dates, to_utc

_INTEGRAL_FLOAT = re.compile(r"^(-?\d+)\.0+$")
_BOOLEAN_DIGITS = {"True": "1", "TRUE": "1", "true": "1", "False": "0", "FALSE": "0", "false": "0"}
# Error messages for non-numeric cells, by the regular expression that they match.
_CELL_ERRORS = {
    r"=.+": "a formula with no saved value. Open the workbook in a spreadsheet, and save it again.",
    r"\d\d?:\d\d(\.\d+)?": "which is ambiguous: h:mm or m:ss. Write times in full, as 21:00:00.",
    r"(?i)[<>≤≥].*|b[lq][lq]|n\.?d\.?": "which has no censoring limit. Specify one, as in <0.05.",
}


class TextFormat(NamedTuple):
    """The number and date formats of a file, as specified or inferred."""

    decimal: str | None = None  # As specified by the user.
    inferred_decimal: str = "."  # As inferred from the first rows of the file.
    date_order: str | None = None
    timezone: str | None = None
    is_decimal_confirmed: bool = False  # Whether some number confirms `inferred_decimal`.


class ParsedColumn(NamedTuple):
    values: NDArray[Any]  # Numbers, datetime64 or timedelta64.
    is_invalid: NDArray[np.bool_] | None = None
    error_message: str = ""  # Completes "Column 'y' has 'high' in line 3 of run.csv, ...".
    date_orders: tuple[str, ...] = ()
    censoring: NDArray[np.int8] | None = None  # If any cell is a limit: -1 for <1, and 1 for >1.
    is_timezone_naive: bool = False


@dataclass(frozen=True, eq=False)
class Column:
    name: str
    stored: NDArray[Any]
    unit: str | None = None
    text_format: TextFormat = TextFormat()  # noqa: RUF009 (immutable)
    censoring: NDArray[np.int8] | None = None  # Censoring directions of stored numbers.

    @cached_property
    def parsed(self) -> ParsedColumn:
        """The column parsed in full, so that all row ranges share a decimal mark and date order."""
        kind = self.stored.dtype.kind
        if kind in "biufcmM":
            is_timezone_naive = kind == "M" and self.text_format.timezone is None
            return ParsedColumn(
                self.stored, censoring=self.censoring, is_timezone_naive=is_timezone_naive
            )
        cells = self.to_strings()
        if self.has_dates():
            return _parse_dates(cells, self.text_format)
        return (
            _parse_complex(cells) if self.is_complex() else _parse_numbers(cells, self.text_format)
        )

    def to_strings(self) -> list[str]:
        return [to_text(cell) for cell in self.stored.tolist()]

    def has_dates(self) -> bool:
        """Return whether the column holds dates as text or as Python objects."""
        if self.stored.dtype.kind not in "OUST" or self.stored.ndim != 1:
            return False
        return bool(DATE.fullmatch(next(filter(is_value, map(to_text, self.stored)), "")))

    def has_times(self) -> bool:
        """Return whether the column holds dates, clock times or durations, in any form."""
        return self.stored.dtype.kind in "mM" or self.has_dates()

    def is_complex(self) -> bool:
        if self.stored.dtype.kind not in "OUST" or self.stored.ndim != 1:
            return self.stored.dtype.kind == "c"
        cells = [to_text(cell) for cell in self.stored[:20]]
        return 2 * sum(bool(COMPLEX.fullmatch(cell)) for cell in cells) > sum(map(is_value, cells))

    def format_date_note(self) -> str | None:
        if not self.has_dates() or not self.parsed.date_orders:
            return None
        orders = " or ".join(DATE_ORDERS[order] for order in self.parsed.date_orders)
        return f"dates in {self.name!r}: {orders}"


def mask_column(column: Column, is_selected: NDArray[np.bool_]) -> Column:
    """Return a numeric column with a missing value wherever `is_selected` is False."""
    values, is_invalid, *_ = parsed_column = column.parsed
    if (
        is_invalid is not None and (is_invalid & is_selected).any()
    ):  # Keep the cell for the error message.
        return replace(column, stored=np.where(is_selected, column.stored.astype(object), ""))
    censoring = None if parsed_column.censoring is None else parsed_column.censoring * is_selected
    return Column(
        column.name, np.where(is_selected, values, np.nan), column.unit, censoring=censoring
    )


def to_text(cell: object) -> str:
    """Return `cell` as it would appear in a text file. Floats round-trip exactly."""
    if isinstance(cell, str):
        return cell.strip()
    if isinstance(cell, bytes):
        return cell.decode(errors="replace").strip()
    if isinstance(cell, timedelta):
        return str(cell.total_seconds())
    if isinstance(cell, np.floating):
        return str(float(cell))
    return "" if cell is None else str(cell)


def to_label(cell: object) -> str:
    """Return `cell` as a group label, in which 3.0 becomes "3"."""
    return _INTEGRAL_FLOAT.sub(r"\1", to_text(cell))


def _parse_dates(cells: list[str], text_format: TextFormat) -> ParsedColumn:
    times, orders, is_ambiguous = parse_dates(cells, text_format.date_order)
    is_present = np.array([not is_missing_cell(cell) for cell in cells])
    if is_ambiguous:
        suggested_calls = " or ".join(f'gajax.read(path, date_order="{order}")' for order in orders)
        return ParsedColumn(
            times,
            is_present,
            f"whose order of day and month is unclear. Use {suggested_calls}.",
            orders,
        )
    error_message = "which is not a date in the column's format. Correct or clear the cell."
    is_timezone_naive = times.dtype.kind == "M" and not has_timezone(
        cells[int(is_present.argmax())]
    )
    if is_timezone_naive and text_format.timezone:
        times, is_timezone_naive = to_utc(times, text_format.timezone), False
        error_message = (
            f"which is not a valid, unique time in {text_format.timezone}. Correct the cell."
        )
    return ParsedColumn(
        times,
        is_present & np.isnat(times),
        error_message,
        orders,
        is_timezone_naive=is_timezone_naive,
    )


def _parse_complex(cells: list[str]) -> ParsedColumn:
    values, is_invalid = np.full(len(cells), complex(np.nan, np.nan)), np.zeros(len(cells), bool)
    for row, cell in enumerate(cells):
        try:
            if not is_missing_cell(cell):
                values[row] = complex(re.sub(r"i(?=\)?$)", "j", cell.replace(" ", "")))
        except ValueError:
            is_invalid[row] = True
    return ParsedColumn(
        values, is_invalid, "which is not a number such as 1.5-2j. Correct the cell."
    )


def _parse_numbers(cells: list[str], text_format: TextFormat) -> ParsedColumn:
    cells = [_BOOLEAN_DIGITS.get(cell, cell) for cell in cells]
    joined_text = "".join(cells)
    censoring = None
    if any(symbol in joined_text for symbol in "<>≤≥"):
        limits = [(0, cell) if is_missing_cell(cell) else split_limit(cell) for cell in cells]
        censoring = np.array([direction for direction, _ in limits], np.int8)
        # A bare "<" must remain an error, and not become a missing value.
        cells = [
            number_text if is_value(number_text) else cell
            for cell, (_, number_text) in zip(cells, limits, strict=True)
        ]
    decimal = text_format.decimal
    is_grouped = not (decimal or text_format.is_decimal_confirmed) and has_thousands_separator(
        cells
    )
    if decimal is None and (
        "," in joined_text or text_format.inferred_decimal == "," or is_grouped
    ):
        decimal = infer_decimal_mark(cells)
        # No cell determines the decimal mark, so a mark that the rest of the file does not use is
        # ambiguous.
        symbol = "." if text_format.inferred_decimal == "," else ","
        symbol = symbol if symbol in joined_text or not is_grouped else text_format.inferred_decimal
        is_ambiguous = [symbol in cell and is_value(cell) for cell in cells]
        if decimal is None and any(is_ambiguous):
            error_message = (
                f"where {symbol!r} may mark decimals or thousands. "
                'Use gajax.read(path, decimal=",") or gajax.read(path, decimal=".").'
            )
            return ParsedColumn(np.full(len(cells), np.nan), np.array(is_ambiguous), error_message)
    decimal = decimal or text_format.inferred_decimal
    numbers = [np.nan if is_missing_cell(cell) else parse_number(cell, decimal) for cell in cells]
    symbol = " with a decimal comma" if decimal == "," else ""
    error_message = (
        f"which is not a number{symbol}. Correct the cell, or leave it empty if it is missing."
    )
    is_invalid = np.array([number is None for number in numbers], bool)
    return ParsedColumn(
        np.array(numbers, np.float64), is_invalid, error_message, censoring=censoring
    )


def describe_cell_error(cell: str, parsed_column: ParsedColumn) -> str:
    """Return why `cell` is invalid and how to correct it, as the end of an error message."""
    messages = (
        message
        for pattern, message in _CELL_ERRORS.items()
        if re.fullmatch(pattern, cell) and not is_value(cell)
    )
    return next(messages, parsed_column.error_message)
