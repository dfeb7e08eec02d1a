"""Detection of the table among the rows of a file or sheet: its names, units and extent.

A table is a run of numeric rows. Its header is the text above that spans the numeric columns.
"""

import re
from collections import Counter
from itertools import groupby
from typing import NamedTuple

from gajax.data.cells import classify_cells

SAMPLE_ROWS = 100  # The number of data rows used to infer the format.

# A spreadsheet's #N/A or #DIV/0! is a cell, not a comment.
_COMMENT = re.compile(r"#(?!N/A|[A-Z/0]+[!?])|%|//|```")
_UNIT = re.compile(
    r"[(\[].*[)\]]|.*[/°%^²³].*|-|units?|[pnuµμmckMG]?(?:s|m|g|V|A|W|N|J|K|Pa|Hz|[lL]|mol|bar|Ω)|C"
    r"|(?i:(?:micro|milli|kilo)?(?:se[ck](?:[ou]nd)?|volt|amp(?:ere)?|ohm|met(?:er|re)|watt|newton)"
    r"(?:s|en)?|min(?:ute)?s?|h|hours?|days?|deg(?:rees?)? ?[cf]?|rad|rpm|ppm|psi|dB|counts?|Nm"
    r"|celsius|kelvin|a\.?u\.?|unitless|arb)|TS|RN"
)
# How a logger reduces the samples of one interval, in the row below the units.
_AGGREGATION = re.compile(r"(?i:smp|sample|avg|min|max|tot|std|wvc|tm[nx]|sm[mn]|med|hst|cov)|")
_SENTENCE = re.compile(
    r"[a-z] (?:of|is|are|has|was|at|the|for) [a-z]|[a-z]{2} [a-z]+(?:ed|s)$|[a-z]{3}[.:!]$|^\W{3,}"
)


class ReadOptions(NamedTuple):
    """The options of `read`."""

    separator: str | None = None
    decimal: str | None = None
    header: bool | None = None
    skip: int = 0
    date_order: str | None = None
    encoding: str | None = None
    sheet: str | int | None = None
    table: int | None = None
    timezone: str | None = None


class Row:
    """One line's cells.

    Attributes:
        line: The 1-based line number.
        kinds: A letter for each cell: v for a value, w for words, and a space for a missing value.
        is_setting: Whether it resembles `rate = 5` or `Rate,5`. A table row rarely does.
    """

    __slots__ = ("cells", "has_values", "is_comment", "is_setting", "kinds", "line")

    def __init__(self, line: int, cells: list[str]) -> None:
        self.line, self.cells, self.kinds = line, cells, classify_cells(cells)
        self.is_comment = self.kinds[:1] == "w" and bool(_COMMENT.match(cells[0]))
        self.has_values = "v" in self.kinds and not self.is_comment
        self.is_setting = "w" in self.kinds and (self.kinds.count("v") < 2 or self.has_equals)

    @property
    def has_equals(self) -> bool:
        return any(re.match(r"[^=<>]+=|=$", cell) for cell in self.cells[:4])

    @property
    def width(self) -> int:
        """The number of cells up to the last non-empty one."""
        return max((i + 1 for i, cell in enumerate(self.cells) if cell), default=0)

    def get_kinds(self, field_indices: list[int]) -> str:
        """Return the `kinds` letters of the cells at `field_indices`."""
        return "".join(self.kinds[i : i + 1] or " " for i in field_indices)


class TableLayout(NamedTuple):
    names: list[str]  # One for each field; "" where the file gives none.
    units: list[str]
    first_line: int
    end_line: float  # Where the next table begins.
    field_count: int  # The most common number of fields in a data row.
    value_fields: list[int]  # The fields that mostly hold a number or a date.
    notes: tuple[str, ...]


def find_layout(
    rows: list[Row], options: ReadOptions, source: str, is_space_separated: bool = False
) -> TableLayout:
    """Return the layout of the table in `rows`.

    With `is_space_separated`, fields are separated by spaces, which a name may also contain.
    """
    nonempty_rows = [row for row in rows if any(row.cells)]
    rows = _select_table(nonempty_rows, options.table, source, is_space_separated)
    later_lines = (row.line for row in nonempty_rows if row.line > rows[-1].line)
    field_count, value_fields = _infer_data_shape(rows, source)
    start = _find_first_data_row(rows, field_count, value_fields)
    header_rows: list[Row] = []
    if options.header:
        header_rows = rows[:1] + [
            row for row in rows[1:2] if start > 1 and "v" not in row.get_kinds(value_fields)
        ]
    elif options.header is None:
        header_rows = _find_header_rows(rows, start, field_count, value_fields, is_space_separated)
    if header_rows or options.header is None:
        start = _find_data_start(rows, header_rows, start, field_count, value_fields)
    names, units, *_ = [
        _get_labels(row, field_count, is_space_separated) for row in header_rows
    ] + [[], []]
    if header_rows and not _has_matching_names(
        names, value_fields, field_count, is_space_separated
    ):
        _validate_title_row(header_rows[0], names, rows[start:], source)
        header_rows, names, units = [], [], []
    if not header_rows and options.header is None:
        _reject_prose(rows[start:], source)
    width = max(len(names), *(len(row.cells) for row in rows[start : start + 1]), field_count)
    first_line = rows[start].line if start < len(rows) else rows[-1].line + 1
    return TableLayout(
        names=names + [""] * (width - len(names)),
        units=[unit.strip("()[] ") for unit in (units + [""] * width)[:width]],
        first_line=first_line,
        end_line=next(later_lines, float("inf")),
        field_count=field_count,
        value_fields=value_fields,
        notes=_describe_header(
            [row for row in nonempty_rows if row.line < first_line], header_rows
        ),
    )


class _Block(NamedTuple):
    """A run of numeric rows, which may be a table."""

    start: int  # The index of the first text row above it.
    first_row: Row  # The row of names, or else the first data row.
    data_rows: list[Row]


def _select_table(
    rows: list[Row], table_index: int | None, source: str, is_space_separated: bool
) -> list[Row]:
    """Return the rows of the only table, or of table `table_index`, with the surrounding text."""
    blocks = _find_blocks(rows, is_space_separated)
    # One row of numbers above a table, or a few rows with labels, are settings or a summary.
    tables = [
        block
        for block in blocks
        if len(block.data_rows) > (4 if block.data_rows[0].kinds[0] == "w" else 1)
    ]
    if tables:
        width = len(tables[-1].data_rows[0].cells)
        later_blocks = (block for block in blocks if block.start > tables[-1].start)
        tables += [block for block in later_blocks if block.data_rows[0].kinds == "v" * width]
    if table_index is None and len(tables) > 1:
        table_list = "; ".join(
            f"table {i} ({', '.join(first_row.cells)[:40]!r}) at line {first_row.line}"
            for i, (_, first_row, _) in enumerate(tables[:8])
        )
        raise ValueError(
            f"{source} contains {len(tables)} tables: {table_list}. Select one with "
            "gajax.read(path, table=0)."
        )
    if table_index and table_index >= len(tables):
        raise ValueError(
            f"{source} has no table {table_index}. The maximum index is {max(len(tables) - 1, 0)}."
        )
    if not tables:
        return rows
    selected_table = tables[table_index or 0]
    end_row = next(
        (block.start for block in blocks if block.start > selected_table.start), len(rows)
    )
    return rows[0 if selected_table is blocks[0] else selected_table.start : end_row]


def _find_blocks(rows: list[Row], is_space_separated: bool) -> list[_Block]:
    """Return the first run of numeric rows, and each later run that has names above it."""
    text_rows: list[Row] = []
    blocks: list[_Block] = []
    row_index = 0
    for has_values, group in groupby(rows, lambda row: row.has_values):
        run = list(group)
        row_index += len(run)
        if not has_values:
            text_rows = run
        elif data_rows := [row for row in run if not row.is_setting]:
            value_fields = [i for i, kind in enumerate(data_rows[0].kinds) if kind == "v"]
            name_rows = [
                row
                for row in text_rows
                if _is_names_row(row, len(data_rows[0].cells), value_fields, is_space_separated)
            ]
            if blocks:
                # With one field, only a blank line distinguishes a new name from an invalid cell.
                is_separated = (
                    len(value_fields) > 1 or text_rows[0].line > blocks[-1].data_rows[-1].line + 1
                )
                is_new = bool(name_rows) and is_separated
            else:
                is_new = bool(name_rows) or data_rows[-1].kinds.startswith("vv")
            if is_new:
                blocks.append(
                    _Block(
                        row_index - len(run) - len(text_rows),
                        (name_rows[-1:] or data_rows)[0],
                        data_rows,
                    )
                )
            elif blocks:
                blocks[-1].data_rows.extend(data_rows)
    return blocks


def _infer_data_shape(rows: list[Row], source: str) -> tuple[int, list[int]]:
    """Return the most common field count, and the indices of the fields that hold values."""
    data_rows = [row for row in rows if row.has_values]
    if not data_rows:
        cause = "has no rows of numbers" if rows else "is empty"
        raise ValueError(f"{source} {cause}. Provide a table with one column per variable.")
    if len(table_rows := [row for row in data_rows if not row.is_setting]) > 1:
        data_rows = table_rows
    # Numeric rows weigh more, so that a short table outweighs the prose above it.
    weights: Counter[int] = Counter()
    for row in reversed(data_rows):
        weights[len(row.cells)] += 1 if "w" in row.kinds else 5
    field_count = weights.most_common(1)[0][0]
    kinds = [row.kinds for row in data_rows if len(row.cells) == field_count]
    numeric_kinds = [row_kinds for row_kinds in kinds if "w" not in row_kinds]
    columns = enumerate(zip(*(numeric_kinds if len(numeric_kinds) > 1 else kinds), strict=True))
    return field_count, [
        i
        for i, column_kinds in columns
        if column_kinds.count("v") >= max(1, column_kinds.count("w"))
    ]


def _find_first_data_row(rows: list[Row], field_count: int, value_fields: list[int]) -> int:
    for index, row in enumerate(rows):
        is_numeric = "v" in row.get_kinds(value_fields) and "w" not in row.get_kinds(value_fields)
        if is_numeric and len(row.cells) >= field_count and not row.is_comment:
            return index
    return next(i for i, row in enumerate(rows) if "v" in row.kinds)


def _spans_value_fields(
    row: Row, field_count: int, value_fields: list[int], is_space_separated: bool
) -> bool:
    """Return whether `row` has text in most of the `value_fields`."""
    if is_space_separated and not row.is_comment:
        return (
            "v" not in row.kinds
            and len(_get_labels(row, field_count, is_space_separated)) == field_count
        )
    kinds = row.get_kinds(value_fields)
    is_text = "v" not in kinds and 2 * kinds.count("w") > len(kinds)
    return is_text and (not row.is_comment or row.cells[0] == "#")


def _is_names_row(
    row: Row, field_count: int, value_fields: list[int], is_space_separated: bool
) -> bool:
    """Return whether `row` names each of `value_fields` distinctly, and is not a sentence."""
    labels = _get_labels(row, field_count, is_space_separated)
    names = {labels[i] for i in value_fields if i < len(labels)} - {""}
    is_complete = _spans_value_fields(row, field_count, value_fields, is_space_separated) and len(
        names
    ) == len(value_fields)
    return is_complete and not any(
        map(_SENTENCE.search, [" ".join(labels)] if is_space_separated else names)
    )


def _is_units_row(row: Row, value_fields: list[int]) -> bool:
    units = [row.cells[i] for i in value_fields if i < len(row.cells) and row.cells[i]]
    # "Time (s)" or "flow l/min" is a name that carries its unit.
    unit_count = sum(
        bool(_UNIT.fullmatch(unit)) and not re.match(r"(?!deg|Deg)\w{3,}.*[ (]", unit)
        for unit in units
    )
    return 2 * unit_count > len(units)


def _is_aggregation_row(row: Row) -> bool:
    """Return whether a row reads like `,,Min,Avg`: a time stamp has no aggregation."""
    return not row.cells[0] and all(map(_AGGREGATION.fullmatch, row.cells))


def _find_header_rows(
    rows: list[Row], start: int, field_count: int, value_fields: list[int], is_space_separated: bool
) -> list[Row]:
    """Return the row of names, followed by the row of units if there is one."""
    spanning_indices = [
        i
        for i in range(start)
        if _spans_value_fields(rows[i], field_count, value_fields, is_space_separated)
    ]
    if not spanning_indices:
        return _find_numeric_header(rows, start)
    if start > 2 and start - 3 in spanning_indices and _is_aggregation_row(rows[start - 1]):
        return rows[start - 3 : start - 1]
    first_index = spanning_indices[-1]
    while (
        first_index
        and "v" not in rows[first_index - 1].kinds
        and spanning_indices[-1] - first_index < 4
    ):
        first_index -= 1
    text_rows = [rows[i] for i in spanning_indices if i >= first_index]
    # Rows of units, repeated comments and sentences are not the row of names.
    unit_rows = [
        row
        for row in rows[first_index:start]
        if _is_units_row(row, value_fields) and row.line > text_rows[0].line
    ]
    if len(text_rows) == 3 and text_rows[1] in unit_rows:
        text_rows.pop()
    text_rows = [row for row in text_rows if row not in unit_rows]
    name_rows = [
        row
        for row in text_rows
        if _is_names_row(row, field_count, value_fields, is_space_separated)
    ] or text_rows
    return [name_rows[-1], *[row for row in unit_rows if row.line > name_rows[-1].line][:1]]


def _find_numeric_header(rows: list[Row], start: int) -> list[Row]:
    """Return the row above the data, which may be a comment or have numbers as names."""
    while start and not rows[start - 1].is_comment and "w" not in rows[start - 1].kinds:
        start -= 1
    if start > 1 and _are_labeled_alike(rows[start - 2], rows[start - 1]):
        return []  # A group with a text label, in a file with no names.
    if start:
        return [] if rows[start - 1].has_equals else [rows[start - 1]]
    # An empty corner above a full first column: the other cells are names, even as numbers.
    has_empty_corner = (
        len(rows) > 2 and not rows[0].cells[0] and all(row.cells[0] for row in rows[1:])
    )
    return rows[:has_empty_corner]


def _are_labeled_alike(row: Row, other_row: Row) -> bool:
    """Return whether two rows of numbers have the same shape and the same text label."""
    is_data = row.has_values and not row.has_equals and row.kinds == other_row.kinds
    return is_data and any(
        kind == "w" and cell == other_cell
        for kind, cell, other_cell in zip(row.kinds, row.cells, other_row.cells, strict=True)
    )


def _find_data_start(
    rows: list[Row], header_rows: list[Row], start: int, field_count: int, value_fields: list[int]
) -> int:
    """Return the first data row's index. It may precede `start` if it has missing or bad cells."""
    if not header_rows:
        while start and not (row := rows[start - 1]).is_comment:
            neighbors = rows[max(start - 2, 0) : start - 1] + rows[start : start + 1]
            is_group = len(row.cells) == field_count and any(
                _are_labeled_alike(row, neighbor) for neighbor in neighbors
            )
            if "w" in row.kinds and not is_group:
                break
            start -= 1
        return start
    first_index = rows.index(header_rows[-1]) + 1
    for index, row in enumerate(rows[first_index:start], first_index):
        kinds = row.get_kinds(value_fields)
        is_group = _are_labeled_alike(row, rows[index + 1])
        is_prose = kinds.count("w") > kinds.count("v") and not is_group
        is_text = "w" in kinds and (is_prose or len(row.cells) != field_count)
        if not (is_text or row.is_comment or (row.kinds.strip() == "w" and row.width == 1)):
            return index
    return max(first_index, start)


def _get_labels(row: Row, field_count: int, is_space_separated: bool) -> list[str]:
    cells = list(row.cells)
    if row.is_comment and (is_space_separated or cells[0] != "#"):
        cells[0] = cells[0].lstrip("#%/` ")
    if not is_space_separated:
        return cells
    cells = list(filter(None, cells))
    if len(cells) > field_count:
        # Drop a prefix such as "Data:", and keep "Time (s)" together.
        cells = re.findall(r"\S+(?: [(\[].*?[)\]])?", re.sub(r"^\S+: ", "", " ".join(cells)))
    return cells


def _has_matching_names(
    names: list[str], value_fields: list[int], field_count: int, is_space_separated: bool
) -> bool:
    if is_space_separated:
        return len(names) == field_count
    return len(names) > max(value_fields, default=0) and any(names)


def _validate_title_row(row: Row, names: list[str], data_rows: list[Row], source: str) -> None:
    if not data_rows or row.is_comment:
        return
    # A single name above "1,5" may be the header of one column with decimal commas.
    could_be_decimals = all(
        cell.lstrip("-").isdigit() for data_row in data_rows for cell in data_row.cells
    )
    is_one_column = len(names) == 1 and could_be_decimals and len(data_rows[0].cells) == 2
    if len(names) > 1 or is_one_column:
        decimal_suggestion = (
            'If its numbers have decimal commas, use gajax.read(path, decimal=","). '
        )
        raise ValueError(
            f"Line {row.line} of {source} has {len(names)} names, but line {data_rows[0].line} "
            f"has {len(data_rows[0].cells)} fields. {decimal_suggestion * is_one_column}To ignore "
            f"the names, use gajax.read(path, skip={data_rows[0].line - 1}, header=False)."
        )


def _reject_prose(data_rows: list[Row], source: str) -> None:
    table_rows = [row for row in data_rows if row.has_values and not row.is_setting]
    kinds = "".join(row.kinds for row in (table_rows or data_rows)[:SAMPLE_ROWS])
    if kinds.count("w") > kinds.count("v"):
        raise ValueError(
            f"{source} is not a table: it has no header, and line {data_rows[0].line} and later "
            "lines contain more text than numeric fields. Save the numbers as columns under one "
            "header row, or use gajax.read(path, header=False) if the text fields are data."
        )


def _describe_header(preamble_rows: list[Row], header_rows: list[Row]) -> tuple[str, ...]:
    notes = [
        f"{label}: line {row.line}"
        for label, row in zip(("names", "units"), header_rows, strict=False)
    ]
    skipped_lines = [row.line for row in preamble_rows if row not in header_rows]
    return (
        *(notes or ["names: none found, so c1, c2, ..."]),
        *format_line_note("skipped", skipped_lines),
    )


def format_line_note(label: str, lines: list[int]) -> list[str]:
    """Return a note such as "skipped: lines 1, 2" in a list, which is empty if `lines` is."""
    if not lines:
        return []
    line_list = ", ".join(map(str, lines[:5])) + (f" and {len(lines) - 5} more" * (len(lines) > 5))
    return [f"{label}: line{'s' * (len(lines) > 1)} {line_list}"]
