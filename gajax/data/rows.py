"""Construction of a table from the rows below the header, excluding rows that are not data."""

import re
from collections.abc import Sequence
from dataclasses import replace
from itertools import compress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gajax.data.cells import parse_number
from gajax.data.column import Column, TextFormat, to_text
from gajax.data.layout import Row, TableLayout, format_line_note
from gajax.data.table import Table
from gajax.data.time_axis import find_spacer_rows

_TOTAL = re.compile(r"(?:grand )?(?:totals?|sum|summe|mean|average):?", re.IGNORECASE)
_STATISTIC = re.compile(
    rf"{_TOTAL.pattern}|(?:avg|mittelwert|median|(?:min|max)(?:imum)?|count|n|sem?|var(?:iance)?"
    r"|s\.?d|std|st(?:d|andard)?[ ._]*(?:dev(?:iation)?|err(?:or)?))[.:]?",
    re.IGNORECASE,
)
# A row such as "peaks=4,5,6" or "Peak: 2.5", split at its separators.
_SETTING = re.compile(r"[^ <>]=| = |: [-+.\d]|:$")
_LABEL_SEARCH_RADIUS = 500  # Searched on each side of a row for others with its label.


def create_table(
    rows: list[Row],
    layout: TableLayout,
    text_format: TextFormat,
    source: str,
    notes: tuple[str, ...],
    line_label: str = "line",
) -> Table:
    body = [row for row in rows if layout.first_line <= row.line < layout.end_line]
    footer_index = _find_footer_index(body, layout, text_format.inferred_decimal)
    # A row of separators is a missing sample. In a file of one column, so is an empty line.
    min_cell_count = 0 if len(layout.names) == 1 else 2
    data_rows = [
        row
        for row in body[:footer_index]
        if (any(row.cells) or len(row.cells) >= min_cell_count) and not row.is_comment
    ]
    table = _create_table_from_cells(data_rows, layout, text_format, source, line_label)
    if (is_empty := np.array([not any(row.cells) for row in data_rows])).any():
        data_rows = list(compress(data_rows, ~find_spacer_rows(table, is_empty)))
        table = _create_table_from_cells(data_rows, layout, text_format, source, line_label)
        table = replace(table, empty_rows=np.array([not any(row.cells) for row in data_rows]))
    data_lines = {row.line for row in data_rows}
    notes += (
        *layout.notes,
        *format_line_note(
            "not data", [r.line for r in body if r.line not in data_lines and any(r.cells)]
        ),
        *format_line_note(
            "blank",
            [r.line for r in body[:footer_index] if r.line not in data_lines and not r.width],
        ),
        *format_line_note("missing samples", [row.line for row in data_rows if not any(row.cells)]),
    )
    return replace(table, layout_notes=notes)


def _create_table_from_cells(
    data_rows: list[Row], layout: TableLayout, text_format: TextFormat, source: str, line_label: str
) -> Table:
    cells = np.array([_normalize_fields(row, layout, source) for row in data_rows], object)
    arrays = list(cells.reshape(len(data_rows), len(layout.names)).T)
    lines = np.array([row.line for row in data_rows], np.intp)
    return assemble_table(arrays, lines, layout, text_format, source, (), line_label)


def assemble_table(
    arrays: Sequence[NDArray[Any]],
    lines: NDArray[np.intp] | range,
    layout: TableLayout,
    text_format: TextFormat,
    source: str,
    notes: tuple[str, ...],
    line_label: str = "line",
) -> Table:
    """Return a table of `arrays`, one for each field, with the names and units in `layout`.

    Trailing empty fields are extra separators if they have no name, and constants if they have a
    number in the row of units, such as an oscilloscope's sample interval.
    """
    column_count = len(arrays)
    constants: dict[str, float] = {}
    while column_count and _is_empty(arrays[column_count - 1]):
        name, unit = layout.names[column_count - 1], layout.units[column_count - 1]
        if name and (number := parse_number(unit, text_format.inferred_decimal)) is None:
            break
        constants |= {name: number} if name and number is not None else {}
        column_count -= 1
    columns = tuple(
        Column(layout.names[i] or f"c{i + 1}", arrays[i], layout.units[i] or None, text_format)
        for i in range(column_count)
    )
    return Table(
        source=source,
        names=tuple(column.name for column in columns),
        columns=columns,
        constants=constants,
        stored_row_count=len(lines),
        lines=lines,
        line_label=line_label,
        layout_notes=notes,
    )


def find_statistic_label(cells: Sequence[object]) -> str | None:
    """Return the cell, such as "Total", that may mark a row as computed from the others."""
    return next(filter(_STATISTIC.fullmatch, map(to_text, cells)), None)


def _find_footer_index(body: list[Row], layout: TableLayout, decimal: str) -> int:
    """Return the index of the footer: blank rows, remarks, settings and summary statistics."""
    end_index = len(body)
    while end_index and _is_footer(body, end_index - 1, layout, decimal):
        end_index -= 1
    # A single row of the table's shape directly after the data is a sample with an invalid cell.
    well_formed_rows = [row for row in body[end_index:] if _matches_layout(row, layout)]
    is_sample = well_formed_rows == body[end_index : end_index + 1] and bool(well_formed_rows)
    return end_index + (is_sample and not find_statistic_label(well_formed_rows[0].cells))


def _is_footer(body: list[Row], index: int, layout: TableLayout, decimal: str) -> bool:
    """Return whether `body[index]` is not data, given that no row below it is."""
    row = body[index]
    if row.is_comment or not any(row.cells):
        return True
    if (label := find_statistic_label(row.cells)) and _is_summary(body, index, label, decimal):
        return True
    if not _matches_layout(row, layout):
        return row.kinds[0] == "w" or row.kinds.count("w") > row.kinds.count("v")
    if row.kinds[0] != "w" or 0 not in layout.value_fields:
        return False
    # A label among numbers names a group, unless the row has no number, or is a name and one
    # value in a block that an empty line separates from the table.
    if row.kinds.rstrip() != "wv":
        return not row.has_values
    preceding_rows = (
        x
        for x in reversed(body[max(index - _LABEL_SEARCH_RADIUS, 0) : index])
        if x.kinds[:1] != "w"
    )
    is_separated = not any(next(preceding_rows, row).cells)
    return is_separated and not _is_repeated_label(row.cells[0], body, index)


def _is_repeated_label(label: str, body: list[Row], index: int) -> bool:
    neighboring_rows = body[max(index - _LABEL_SEARCH_RADIUS, 0) : index + _LABEL_SEARCH_RADIUS]
    return sum(label in row.cells for row in neighboring_rows) > 1


def _is_summary(body: list[Row], index: int, label: str, decimal: str) -> bool:
    """Return whether the row with this label holds a statistic of the rows above it."""
    if _is_repeated_label(label, body, index):
        return False
    row = body[index]
    preceding_rows = [x for x in body[:index] if x.has_values and not find_statistic_label(x.cells)]
    label_field = row.cells.index(label)
    has_labels = any(
        preceding_row.get_kinds([label_field]) == "w" for preceding_row in preceding_rows
    )
    if _TOTAL.fullmatch(label) and not (has_labels and row.has_values):
        return True
    for field in (field for field, kind in enumerate(row.kinds) if kind == "v"):
        cells = (
            preceding_row.cells[field]
            for preceding_row in preceding_rows
            if field < len(preceding_row.cells)
        )
        numbers = [x for cell in cells if (x := parse_number(cell, decimal)) is not None]
        if len(numbers) > 1 and _is_statistic(row.cells[field], np.array(numbers), decimal):
            return True
    return False


def _is_statistic(cell: str, numbers: NDArray[np.float64], decimal: str) -> bool:
    """Return whether `cell` is a common statistic of `numbers`, to the digits that it shows."""
    if (value := parse_number(cell, decimal)) is None:
        return False
    value_count, deviation = len(numbers), numbers.std(ddof=1)
    statistics: list[float] = [numbers.sum(), numbers.mean(), float(np.median(numbers))]
    statistics += [numbers.min(), numbers.max(), numbers.std()]
    statistics += [value_count, deviation, deviation**2, deviation / value_count**0.5]
    rounding = 0.5 * 10.0 ** -len(cell.partition(decimal)[2])
    return bool(np.isclose(statistics, value, rtol=1e-3, atol=rounding).any())


def _matches_layout(row: Row, layout: TableLayout) -> bool:
    is_setting = "w" in row.get_kinds(layout.value_fields) and (
        _SETTING.search(" ".join(row.cells)) or row.cells[0].endswith(":")
    )
    is_filled = row.width > min(1, layout.field_count - 1)
    has_valid_width = is_filled and layout.field_count <= len(row.cells) <= len(layout.names)
    return has_valid_width and not (row.is_comment or is_setting)


def _normalize_fields(row: Row, layout: TableLayout, source: str) -> list[str]:
    column_count = len(layout.names)
    if len(row.cells) == column_count:
        return row.cells
    # With a missing or extra field, the assignment of values to columns is ambiguous.
    min_field_count = max(layout.value_fields, default=0) + 1
    if any(row.cells[column_count:]) or (any(row.cells) and len(row.cells) < min_field_count):
        raise ValueError(
            f"Line {row.line} of {source} has {len(row.cells)} fields, but the table has "
            f"{layout.field_count}. Correct that line, or comment it out with #."
        )
    return (row.cells + [""] * column_count)[:column_count]


def _is_empty(array: NDArray[Any]) -> bool:
    is_nan = array != array
    return bool((is_nan if array.dtype.kind == "f" else is_nan | (array == "")).all())
