"""Reader for delimited text. It detects the separator and the decimal mark, then reads the rows."""

import csv
import io
import re
from collections.abc import Iterable
from contextlib import suppress
from itertools import islice, zip_longest
from pathlib import Path
from typing import NamedTuple

lazy from charset_normalizer import from_bytes

from gajax.data.cells import LIMIT_PREFIX, has_thousands_separator, infer_decimal_mark, is_number
from gajax.data.column import TextFormat
from gajax.data.fast_csv import Dialect, read_regular_file
from gajax.data.layout import SAMPLE_ROWS, ReadOptions, Row, TableLayout, find_layout
from gajax.data.rows import assemble_table, create_table
from gajax.data.table import Table

_HEAD_BYTES = 1 << 15
_DELETE_DIGITS = str.maketrans("", "", "0123456789")
_MAX_SCANNED_LINES = 20_000  # For detecting the separator.
_SECTION = re.compile(r"(?:\$\w+:|<<[\w ]+>>|\[[\w ]+\])\s*$")
_SEPARATOR_NAMES = {"\t": "tab", ";": "semicolon", ",": "comma", "|": "bar", " ": "spaces"}


class _DetectedFormat(NamedTuple):
    """The rows, layout and format detected from some lines of a file."""

    rows: list[Row]
    layout: TableLayout
    sample: list[list[str]]
    dialect: Dialect
    spelling: TextFormat
    notes: tuple[str, ...]


def read_text(file: Path, options: ReadOptions) -> Table:
    """Read `file`: with pandas if it is long and matches its first lines, or else row by row."""
    lines, encoding, is_complete = _read_head(file, options)
    if not is_complete:
        with suppress(ValueError):  # Detection may succeed on the full file.
            if (table := _read_with_pandas(file, lines, encoding, options)) is not None:
                return table
        with file.open(encoding=encoding, errors="replace") as stream:
            lines = list(stream)
    rows, layout, _, _, text_format, notes = _detect_format(
        lines, encoding, options, file.name, True
    )
    return create_table(rows, layout, text_format, file.name, notes)


def _read_with_pandas(
    file: Path, head_lines: list[str], encoding: str, options: ReadOptions
) -> Table | None:
    _, layout, sample, dialect, text_format, notes = _detect_format(
        head_lines, encoding, options, file.name, False
    )
    # pandas would count a quoted name that spans two lines as one line.
    has_multiline_name = any(line.count('"') % 2 for line in head_lines[: layout.first_line - 1])
    if has_multiline_name or any(map(has_thousands_separator, zip_longest(*sample, fillvalue=""))):
        return None
    if (arrays := read_regular_file(file, dialect, layout, sample)) is None:
        return None
    line_numbers = range(layout.first_line, layout.first_line + len(arrays[0]))
    return assemble_table(
        arrays, line_numbers, layout, text_format, file.name, notes + layout.notes
    )


def _detect_format(
    lines: list[str], encoding: str, options: ReadOptions, source: str, is_complete: bool
) -> _DetectedFormat:
    lines = [line.replace("\0", " ") for line in lines]  # Some loggers write NUL bytes.
    if options.table is None:
        lines = _isolate_data_section(lines)
    separator = options.separator or _find_separator(lines[options.skip :], options.decimal)
    rows = _split_rows(lines, separator, options.skip, source, is_strict=is_complete)
    layout = find_layout(rows, options, source, is_space_separated=separator == " ")
    body_rows = (row for row in rows if layout.first_line <= row.line < layout.end_line)
    data_rows = (
        row for row in body_rows if row.has_values and "w" not in row.get_kinds(layout.value_fields)
    )
    sample = [row.cells for row in islice(data_rows, SAMPLE_ROWS)]
    numbers = [cell for cells in sample for cell in cells if is_number(cell)]
    detected_decimal = infer_decimal_mark(numbers)
    # Spreadsheets write semicolons when the comma is the decimal mark.
    decimal = options.decimal or detected_decimal or ("," if separator == ";" else ".")
    is_unambiguous = bool(detected_decimal) or separator == ","
    text_format = TextFormat(
        options.decimal, decimal, options.date_order, options.timezone, is_unambiguous
    )
    notes = (
        f"encoding: {encoding}",
        f"separator: {_SEPARATOR_NAMES.get(separator, separator)}",
        f"decimal mark: {'comma' if decimal == ',' else 'point'}",
    )
    return _DetectedFormat(
        rows, layout, sample, Dialect(encoding, separator, decimal), text_format, notes
    )


def _isolate_data_section(lines: list[str]) -> list[str]:
    """If exactly one section is marked as the data, comment out the other sections' numbers."""
    markers = [i for i, line in enumerate(lines) if line[:1] in "$<[" and _SECTION.match(line)]
    data_markers = [i for i in markers if lines[i].strip("$:<>[] \t\n").lower() == "data"]
    if len(data_markers) != 1:
        return lines
    (marker,) = data_markers
    end_index = next((i for i in markers if i > marker), len(lines))
    preamble = ["//\n" if line.lstrip()[:1].isdigit() else line for line in lines[:marker]]
    heading, data = lines[marker], lines[marker + 1 : end_index]
    if heading[0] != "[":  # These formats have no other name for their column.
        heading = heading.strip("$:<> \t\n") + "\n"
    if lines[marker][0] == "$" and data and len(data[0].split()) == 2 > len(data[-1].split()):
        data[0] = "//\n"  # The range of channels.
    return [*preamble, heading, *data, *["//\n"] * (len(lines) - end_index)]


def _read_head(file: Path, options: ReadOptions) -> tuple[list[str], str, bool]:
    """Return the first lines of `file`, their encoding, and whether they are the entire file."""
    with file.open("rb") as stream:
        head_bytes = stream.read(_HEAD_BYTES)
        # End at a line break, so no character is split. UTF-16 has one more byte in its line
        # ending.
        head_bytes += b"".join(stream.readline() for _ in range(options.skip + 1))
        head_bytes += stream.read(len(head_bytes) % 2 if stream.peek(1).startswith(b"\0") else 0)
        is_complete = not stream.peek(1)
    encodings = [options.encoding] if options.encoding else ["utf_8", "utf_16", "cp1252"]
    # Numeric columns match no language, so disable the library's text plausibility check.
    matches = from_bytes(
        head_bytes, cp_isolation=encodings, threshold=10, preemptive_behaviour=False
    )
    match = max(matches, key=lambda match: match.encoding == "utf_8", default=None)
    if match is None or 4 * str(match).rstrip("\0").count("\0") >= max(1, len(str(match))):
        raise ValueError(
            f"{file.name} is not text in {' or '.join(encodings)}. Save it as UTF-8 CSV, or "
            'specify its encoding, as in gajax.read(path, encoding="shift_jis").'
        )
    encoding = "utf_8_sig" if match.bom and match.encoding == "utf_8" else match.encoding
    return list(io.StringIO(str(match), newline=None)), encoding.replace("_", "-"), is_complete


def _split_rows(
    lines: Iterable[str], separator: str, skip: int, source: str, is_strict: bool
) -> list[Row]:
    """Return `lines` as rows of stripped cells. With `is_strict`, an unclosed quote is an error."""
    lines = islice(lines, skip, None)
    if separator == " ":
        normalized_lines = (
            LIMIT_PREFIX.sub(lambda match: match[0].strip(), line) for line in lines
        )
        lines = (line.replace("\t", " ").strip() + "\n" for line in normalized_lines)
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    rows, line = [], skip + 1
    try:
        for cells in reader:
            rows.append(Row(line, [cell.strip() for cell in cells]))
            line = skip + reader.line_num + 1
        # An unclosed quote makes the rest of the file one last cell.
        if is_strict and rows and line - rows[-1].line > 1 and cells[-1].endswith("\n"):
            line = rows[-1].line
            raise csv.Error("a quote is never closed")
    except csv.Error as error:
        raise ValueError(
            f"Cannot split line {line} of {source}: {error}. Check the quotes on that line."
        ) from None
    return rows


def _find_separator(lines: list[str], decimal: str | None) -> str:
    """Return the separator that yields the most values on the lines densest in digits."""

    def compute_digit_density(line: str) -> float:
        is_comment = "=" in line or line.startswith(("#", "%", "//"))
        digit_count = len(line) - len(line.translate(_DELETE_DIGITS))
        return digit_count / len(line.strip()) / (10 if is_comment else 1)

    lines_with_digits = filter(re.compile(r"\d").search, lines)
    sample = sorted(
        islice(lines_with_digits, _MAX_SCANNED_LINES), key=compute_digit_density, reverse=True
    )[:30]
    sample = [
        line
        for line in sample
        if 2 * compute_digit_density(line) >= compute_digit_density(sample[:3][-1])
    ]

    def score_separator(separator: str) -> tuple[bool, int, int, int]:
        split_rows = [
            row for line in sample for row in _split_rows([line], separator, 0, "", False)
        ]
        row_kinds = [row.kinds for row in split_rows]
        split_count = sum(len(kinds) > 1 and "v" in kinds for kinds in row_kinds)
        # Commas and spaces occur inside numbers and dates; tabs and semicolons do not.
        is_unambiguous = separator in "\t;" and 2 * split_count > len(row_kinds)
        # If the separator is the decimal mark, an unquoted "1,5" is one number.
        value_counts = [
            min(kinds.count("v"), 1 if separator == decimal else len(kinds)) for kinds in row_kinds
        ]
        table_value_count = sum(
            n for n, row in zip(value_counts, split_rows, strict=True) if not row.is_setting
        )
        return is_unambiguous, table_value_count, sum(value_counts), -"".join(row_kinds).count("w")

    return max(_SEPARATOR_NAMES, key=score_separator)
